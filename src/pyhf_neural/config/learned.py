"""A systematic that a reweighter learns."""

from typing import Self

from pydantic import Field, model_validator

from pyhf_neural.config.base import OneOrMany, Settings
from pyhf_neural.config.reweighting import Effect, ReweighterSettings
from pyhf_neural.config.sources import File, Source


class Side(Settings):
    """One side of a systematic: an alternative sample to learn from, a trained model, or both."""

    alternative: Source | None = None
    model: File | None = None

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.alternative or self.model):
            raise ValueError("give an alternative sample, or a trained model")
        return self


class LearnedSystematic(Side, ReweighterSettings):
    sample: str
    parameter: str | None = None
    down: Side | None = None
    regions: OneOrMany[str] = []
    effect: Effect = "full"
    per_region: bool = False
    categories: dict[str, str] = {}
    prune: float = Field(default=0.0, ge=0, lt=1)
    band: bool = False
    nonclosure: bool = True
    replace: bool = False

    @property
    def sides(self) -> dict[str, Side]:
        return {"up": self, "down": self.down} if self.down else {"up": self}
