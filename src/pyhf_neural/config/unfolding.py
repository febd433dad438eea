"""Settings of an unfolder: where its truth and reco objects are, and how it is trained."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pyhf_neural.config.base import Count, OneOrMany, Settings
from pyhf_neural.config.objects import ObjectSpec

Kind = Literal["log", "linear", "angle", "mass"]
FOUR_VECTOR: dict[str, Kind] = {"pt": "log", "eta": "linear", "phi": "angle", "mass": "mass"}
PER_OBJECT_KEYS = ("truth", "reco", "truth_cut", "reco_cut", "smear", "event", "moments")


def _as_prefix(spec: Any) -> Any:
    return {"prefix": spec} if isinstance(spec, str) else spec


class Smearing(Settings):
    """An ATLAS-like Gaussian detector, which makes reco jets from truth jets."""

    response: tuple[float, float] = (0.6, 0.00639)
    """With these as a and b, the mean of reco over true pT is a + b sqrt(pT - response_start)."""
    response_start: float = 20
    """The response is constant below this true pT, in GeV."""
    resolution: tuple[float, float, float] = (11.09, 0.504, 0.0009)
    """With these as N, S and C, the width of reco over true pT is sqrt(N / pT^2 + S / pT + C)."""
    eta_width: tuple[float, float, float] = (5.6e-8, -1.12e-4, 0.06)
    """The resolution in eta is a parabola in the true pT. These are its coefficients, highest power first."""
    phi_width: tuple[float, float, float] = (8.4e-8, -1.68e-4, 0.09)
    """The resolution in phi is a parabola in the true pT. These are its coefficients, highest power first."""
    angular_plateau: float = 1000
    """Both angular resolutions are constant above this true pT, in GeV."""
    mass_width: float = Field(default=0.2, ge=0)
    """The mass is scaled like the pT, and its logarithm is then smeared by this much."""
    min_pt: float = Field(default=5, gt=0)
    """A jet whose reco pT is below this, in GeV, is missed."""
    max_eta: float = Field(default=4.5, gt=0)
    """A jet whose reco abs(eta) is above this is missed."""


class Match(Settings):
    """How lists of truth and reco objects pair up."""

    dr: float = Field(default=0.3, gt=0)
    """Objects closer than this in eta and phi are partners. The closest pairs are taken first."""
    index: str | None = None
    """A per-object model can instead use this reco branch, which gives each object's place in the truth list."""


class Feature(Settings):
    """A quantity other than a four-vector, as an expression at each level."""

    truth: str
    """The expression at truth level."""
    reco: str
    """The expression at detector level."""
    kind: Kind = "linear"
    """Use `log` for a positive quantity with a long tail, `angle` for a periodic one, and `mass` for a mass that
    goes with the first feature as its pT. Counts and constants are recognised without being declared."""
    missing: float | None = -99
    """This value, like NaN, says that nothing was there."""


class Margin(Settings):
    """How far beyond a collection's `cut` objects are still read, so that migration across the cut is modelled."""

    pt: float = Field(ge=0)
    """The lowest pT, in GeV."""
    eta: float = Field(ge=0)
    """The largest abs(eta)."""


class Collection(Settings):
    """One kind of object in a whole event. One without an eta, such as MET, has a single value in each event."""

    truth: ObjectSpec = ObjectSpec()
    """The truth branches. A plain name is their prefix. A layout gives them for electron, muon, jet and met."""
    reco: ObjectSpec = ObjectSpec()
    """The reco branches. A plain name is their prefix. A layout gives them for electron, muon, jet and met."""
    cut: str | None = None
    """Only objects that pass this count in selections and observables, at both levels. It is an expression in `pt`,
    `eta`, `phi`, `mass` and the extras."""
    truth_cut: str | None = None
    """Truth objects that fail this are ignored altogether. It may also read the file's branches."""
    reco_cut: str | None = None
    """Reco objects that fail this are ignored altogether. It may also read the file's branches."""
    extra: OneOrMany[str] = []
    """Further branches of each object, by what follows the prefix, such as `btag`. The network reads those that
    exist at detector level, and unfolds those that exist at truth level."""
    margin: Margin | None = None
    """Reco objects that fail `cut` inform the network if they lie within this margin. The training sets it from
    what its files hold. To keep them from the network, repeat the cut as `reco_cut`."""
    listed: bool | None = None
    """Whether the truth branches hold a list in each event. The training finds this out."""

    _prefixes = field_validator("truth", "reco", mode="before")(_as_prefix)


class UnfolderSettings(Settings):
    """With `collections` or a `selection`, whole events are unfolded. Without, each object is unfolded on its own."""

    collections: dict[str, Collection] = {}
    """The objects of a whole event, by name. A collection `jet` gives expressions `jet_pt`, `jet_eta` and so on, in
    GeV and by falling pT. With a layout, the default is those of its collections that the files have at both levels."""
    selection: str | None = None
    """Whole events must pass this at detector level to be data, and at truth level to be fiducial."""
    truth_selection: str | None = None
    """Fiducial events must also pass this. It may read only the collections and features."""
    reco_selection: str | None = None
    """Data must also pass this. It may read any branch, such as a trigger."""
    truth: ObjectSpec = ObjectSpec(prefix=["truth"])
    """The truth objects of a per-object model. A plain name is their prefix."""
    reco: ObjectSpec = ObjectSpec(prefix=["reco"])
    """The reco objects of a per-object model. A plain name is their prefix."""
    features: dict[str, Feature] = {}
    """A per-object model unfolds these in place of four-vectors. A whole-event model unfolds them beside its
    collections, with one value in each event."""
    truth_cut: str | None = None
    """A per-object model counts only the truth objects that pass this."""
    reco_cut: str | None = None
    """A per-object model reads only the reco objects that pass this."""
    match: Match = Match()
    """How truth and reco objects pair up."""
    smear: Smearing | None = None
    """A per-object model can make its reco jets by smearing the truth jets. `{}` gives the default detector."""
    event: str | None = None
    """Where each row holds one object, rows that agree in this branch are one event. The default is `event`."""
    preset: Literal["default", "paper"] = "default"
    """`paper` is the per-object network and sampler of arXiv:2406.01507."""
    moments: Literal["spectrum", "six", "none"] | None = None
    """What a per-object model learns from the data: a fitted prior (`spectrum`, the default), the published six
    moments of pT (the default of the `paper` preset), or nothing."""
    steps: Count | None = None
    """The number of training steps of each network. By default it grows with the simulation's size."""

    _prefixes = field_validator("truth", "reco", mode="before")(_as_prefix)

    @field_validator("collections", mode="before")
    @classmethod
    def _by_name(cls, collections: Any) -> Any:
        return {str(name): {} for name in collections} if isinstance(collections, list | tuple) else collections

    @property
    def whole_events(self) -> bool:
        return bool(self.collections or self.selection or self.truth_selection or self.reco_selection)

    @property
    def kinds(self) -> dict[str, Kind]:
        """What a per-object model unfolds."""
        return {name: feature.kind for name, feature in self.features.items()} or FOUR_VECTOR

    @property
    def conditioning(self) -> str:
        return self.moments or ("six" if self.preset == "paper" else "spectrum")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if reserved := {"entry", "weight"} & set(self.features):
            raise ValueError(f"a feature can't be called {reserved.pop()}, which is a column of the output")
        if self.whole_events:
            self._check_whole_events()
        else:
            self._check_per_object()
        return self

    def _check_whole_events(self) -> None:
        for key in PER_OBJECT_KEYS:
            if getattr(self, key) != UnfolderSettings.model_fields[key].default:
                raise ValueError(f"'{key}' belongs to a per-object model, not to one of whole events")
        if self.preset == "paper" or self.match.index:
            raise ValueError("the paper preset and matching by index work object by object, not on whole events")
        for name in [*self.collections, *self.features]:
            if not name.isidentifier():
                raise ValueError(f"expressions must be able to name '{name}': use letters, digits and underscores")
        for name, feature in self.features.items():
            if feature.kind == "mass":
                raise ValueError(f"the event feature '{name}' has no pT to go with, so its kind must be log or linear")

    def _check_per_object(self) -> None:
        if next(iter(self.kinds.values())) not in {"log", "linear"}:
            raise ValueError("the first feature must be of kind log or linear")
        if self.features and self.smear:
            raise ValueError("smearing needs four-vectors, so it can't be used with features")
        if self.preset == "paper" and self.moments == "spectrum":
            raise ValueError("the paper's network takes six moments or none")
        if self.truth.extra or self.reco.extra:
            raise ValueError("to unfold more than four-vectors, list every quantity under features")
