"""Settings of a reweighter."""

from typing import Literal, Self

from pydantic import model_validator

from pyhf_neural.config.base import Count, OneOrMany, Settings

Effect = Literal["full", "acceptance", "shape"]


class ReweighterSettings(Settings):
    method: Literal["dsnn", "bdt"] = "dsnn"
    preset: Literal["default", "paper"] = "default"
    observables: OneOrMany[str] = []
    steps: Count | None = None

    @model_validator(mode="after")
    def _bdt_has_inputs(self) -> Self:
        if self.method == "bdt" and not self.observables:
            raise ValueError("the BDT reads observables, so list some")
        return self
