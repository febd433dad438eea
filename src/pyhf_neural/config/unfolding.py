"""Settings of an unfolder: where its pairs are, and how it is trained."""

from typing import Literal, Self

from pydantic import Field, model_validator

from pyhf_neural.config.base import Count, Settings
from pyhf_neural.config.objects import ObjectSpec

Kind = Literal["log", "linear", "angle", "mass"]
FOUR_VECTOR: dict[str, Kind] = {"pt": "log", "eta": "linear", "phi": "angle", "mass": "mass"}


class Smearing(Settings):
    """An ATLAS-like Gaussian detector. docs/unfolding.md gives the formulas."""

    response: tuple[float, float] = (0.6, 0.00639)
    response_start: float = 20
    resolution: tuple[float, float, float] = (11.09, 0.504, 0.0009)
    eta_width: tuple[float, float, float] = (5.6e-8, -1.12e-4, 0.06)
    phi_width: tuple[float, float, float] = (8.4e-8, -1.68e-4, 0.09)
    angular_plateau: float = 1000
    mass_width: float = Field(default=0.2, ge=0)
    min_pt: float = Field(default=5, gt=0)
    max_eta: float = Field(default=4.5, gt=0)


class Match(Settings):
    """How lists of truth and reco objects pair up: by distance, or by a reco branch that indexes the truth list."""

    dr: float = Field(default=0.3, gt=0)
    index: str | None = None


class Feature(Settings):
    """A quantity to unfold in place of four-vectors, as an expression on each side."""

    truth: str
    reco: str
    kind: Kind = "linear"


class UnfolderSettings(Settings):
    truth: ObjectSpec = ObjectSpec(prefix=["truth"])
    reco: ObjectSpec = ObjectSpec(prefix=["reco"])
    features: dict[str, Feature] = {}
    truth_cut: str | None = None
    reco_cut: str | None = None
    match: Match = Match()
    smear: Smearing | None = None
    event: str | None = None
    preset: Literal["default", "paper"] = "default"
    moments: Literal["spectrum", "six", "none"] | None = None
    steps: Count | None = None

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: feature.kind for name, feature in self.features.items()} or FOUR_VECTOR

    @property
    def conditioning(self) -> str:
        return self.moments or ("six" if self.preset == "paper" else "spectrum")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if next(iter(self.kinds.values())) not in {"log", "linear"}:
            raise ValueError("the first feature must be of kind log or linear")
        if self.features and self.smear:
            raise ValueError("smearing needs four-vectors, so it can't be used with features")
        if self.preset == "paper" and self.moments == "spectrum":
            raise ValueError("the paper's network takes six moments or none")
        if self.truth.extra or self.reco.extra:
            raise ValueError("to unfold more than four-vectors, list every quantity under features")
        if reserved := {"entry", "weight"} & set(self.features):
            raise ValueError(f"a feature can't be called {reserved.pop()}, which is a column of the output")
        return self
