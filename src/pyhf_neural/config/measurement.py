"""The `unfolding` section of an analysis file."""

from typing import Self

from pydantic import model_validator

from pyhf_neural.config.base import Count, OneOrMany, Settings
from pyhf_neural.config.binning import Edges
from pyhf_neural.config.sources import File, SampleConfig, Source
from pyhf_neural.config.unfolding import UnfolderSettings


class AxisConfig(Settings):
    observable: str
    bins: Edges


class SpectrumConfig(AxisConfig):
    by: AxisConfig | None = None
    cut: str | None = None


class Detector(Settings):
    """The data under a detector variation or, with `nominal`, a simulation with and without it."""

    varied: Source
    nominal: Source | None = None


class Unfolding(UnfolderSettings):
    train: OneOrMany[Source] = []
    model: File | None = None
    data: Source | None = None
    background: OneOrMany[Source] = []
    detector: dict[str, Detector] = {}
    spectra: dict[str, SpectrumConfig] = {}
    predictions: dict[str, SampleConfig] = {}
    draws: Count = 16
    channel: str = "unfolded"
    poi: str | None = None
    combine: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.train) == bool(self.model):
            raise ValueError("give either files to train on, or a trained model")
        if self.model and (ignored := self.model_fields_set & set(UnfolderSettings.model_fields)):
            raise ValueError(f"'{min(ignored)}' is set when a model is trained, so it can't be given with one")
        if bool(self.data) != bool(self.spectra) or (self.predictions and not self.data):
            raise ValueError("a measurement needs both data and spectra")
        return self
