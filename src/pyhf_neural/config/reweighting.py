"""Settings of a reweighter."""

from typing import Literal, Self

from pydantic import model_validator

from pyhf_neural.config.base import Count, OneOrMany, Settings

Effect = Literal["full", "acceptance", "shape"]


class ReweighterSettings(Settings):
    """What a reweighter reads, and how it is trained."""

    method: Literal["dsnn", "bdt"] = "dsnn"
    """The Deep Sets network, or the published baseline: AdaBoost, which reads only `observables`."""
    preset: Literal["default", "paper"] = "default"
    """With `paper`, the network is the published one. It reads only objects, and is not calibrated."""
    observables: OneOrMany[str] = []
    """Expressions with one value per event that the model reads, beside any objects. A value of -99 or NaN marks an
    event that has none."""
    steps: Count | None = None
    """The training steps of each network, or the number of trees. The default follows the samples' size."""

    @model_validator(mode="after")
    def _inputs_suit_the_method(self) -> Self:
        if self.method == "bdt" and not self.observables:
            raise ValueError("the BDT reads observables, so list some")
        if self.method == "dsnn" and self.preset == "paper" and self.observables:
            raise ValueError("the published network reads no observables. To compare some, list them under 'closure'")
        return self
