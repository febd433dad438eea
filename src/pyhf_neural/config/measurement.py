"""The `unfolding` section of an analysis file."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    SerializeAsAny,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from pyhf_neural.config.base import Count, OneOrMany, Settings
from pyhf_neural.config.binning import Edges
from pyhf_neural.config.ordinary import Change
from pyhf_neural.config.sources import File, ParameterName, SampleConfig, Source
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import unknown

Rates = dict[ParameterName, tuple[PositiveFloat, PositiveFloat]]


class AxisConfig(Settings):
    """One axis of a spectrum."""

    observable: str
    """An expression in the truth-level objects or branches, such as `Sum$(jet_pt)`."""
    bins: Edges
    """The edges, or `{start, stop, count}` with an optional `log: true`."""
    label: str | None = None
    """The observable's name in plots and tables. Text between `$` signs is mathematics."""
    unit: str | None = None
    """The observable's unit, such as `GeV`."""
    overflow: bool = False
    """Makes the last bin also hold everything above it. Otherwise that is left out."""


class SpectrumConfig(AxisConfig):
    """A spectrum. It has the keys of an axis, and these."""

    by: AxisConfig | None = None
    """A second axis, for a double-differential spectrum."""
    cut: str | None = None
    """A truth-level expression that narrows the fiducial region for this spectrum."""
    merge: bool = False
    """Joins bins with fewer than 20 effective entries to their neighbours. Without it, the bins stay as they are, and
    a fit refuses sparse ones."""


class Sides(Settings):
    """A variation of a background or of a prediction."""

    up: Change
    """The sample with the parameter at +1."""
    down: Change | None = None
    """The sample with the parameter at -1. Without it, `up` is mirrored."""


class DetectorConfig(Settings):
    """A variation of the detector. A systematic of the regions with the same name shares its parameter."""

    up: Change | None = None
    """How the simulation changes with the parameter at +1. A change by `weight`, `factor`, `branches`, `tree` or
    `{file}` also acts on the simulated backgrounds."""
    down: Change | None = None
    """The same at -1. Without it, `up` is mirrored."""
    nominal: Source | None = None
    """The simulation that is changed, with truth and reco branches. The default is the training's files. It is
    reweighted to look like the data."""
    varied: Source | None = None
    """In place of `up`: the whole varied simulation or, without `nominal`, the data under the variation."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.up) == bool(self.varied) or (self.down and not self.up):
            raise ValueError("give either 'up', with an optional 'down', or 'varied'")
        if any(side and side.is_other_sample for side in (self.up, self.down)) and not self.nominal:
            raise ValueError("other files need a 'nominal' simulation of the same process to be compared with")
        return self


class BackgroundConfig(Source):
    """A background to subtract. It has the keys of a source, and these."""

    normsys: Rates = {}
    """Uncertainties of its rate, as `{name: [down, up]}`."""
    variations: dict[ParameterName, Sides] = {}
    """Uncertainties of its shape and rate, by name."""
    data_driven: bool = False
    """Says that its weights already give numbers of events, so that neither the luminosity nor a detector variation
    applies."""


def _numbered(backgrounds: Any) -> Any:
    """Let backgrounds go without names, as a source or a list of sources."""
    if isinstance(backgrounds, dict) and not backgrounds.keys() & {"files", "parts"}:
        return backgrounds
    listed = backgrounds if isinstance(backgrounds, list | tuple) else [backgrounds]
    return {f"background_{index}": each for index, each in enumerate(listed, start=1)}


class StoredHistogram(Settings):
    """A histogram in a file."""

    file: File
    """A ROOT or YODA file."""
    name: str
    """The histogram's name in it."""


class HistogramsConfig(Settings):
    """A prediction as histograms in the published bins."""

    histograms: dict[str, StoredHistogram] = Field(min_length=1)
    """One for each spectrum, by its name."""
    holds: Literal["events", "pb", "pb per unit"]
    """What a bin holds: a number of events, a cross-section, or a cross-section divided by the bin's width."""
    normfactor: OneOrMany[ParameterName] = []
    """The name of a free parameter that scales it in the fit."""
    normsys: Rates = {}
    """Uncertainties of its rate, as `{name: [down, up]}`."""
    variations: dict[ParameterName, Annotated[list[dict[str, StoredHistogram]], Field(min_length=1, max_length=2)]] = {}
    """By name, `[up]` or `[down, up]`, each like `histograms`."""


class EventsConfig(SampleConfig):
    """A prediction as truth-level events. It has the keys of a sample, and this one."""

    variations: dict[ParameterName, Sides] = {}
    """Its own uncertainties, such as scale variations, by name."""

    @model_validator(mode="after")
    def _no_keys_of_regions(self) -> Self:
        if unusable := self.model_fields_set & {"regions", "point", "region_cuts"}:
            raise ValueError(f"'{min(unusable)}' has no meaning for a prediction")
        return self


def _by_its_keys(content: Any, _: Any, info: ValidationInfo) -> EventsConfig | HistogramsConfig:
    """So that an error speaks of only the form that was meant."""
    kind = HistogramsConfig if isinstance(content, dict) and "histograms" in content else EventsConfig
    return kind.model_validate(content, context=info.context)


AnyPrediction = Annotated[SerializeAsAny[EventsConfig | HistogramsConfig], WrapValidator(_by_its_keys)]


class GridConfig(Settings):
    """Predictions that depend on a parameter. It has either `points`, or `constant`, `linear` and `values`."""

    points: dict[float, AnyPrediction] = {}
    """A prediction at each of three or more values, such as masses."""
    constant: AnyPrediction | None = None
    """The prediction with the coupling at 0."""
    linear: AnyPrediction | None = None
    """The term that the coupling multiplies. Its weights may be negative."""
    quadratic: AnyPrediction | None = None
    """The term that the coupling's square multiplies."""
    values: Edges | None = None
    """The couplings that get a patch, written like bin edges. The interval is sought within their range."""
    normfactor: ParameterName | None = None
    """A name, to let the rate float, so that only the shape counts."""
    normsys: Rates = {}
    """Uncertainties of the rate, as `{name: [down, up]}`."""
    plus: OneOrMany[str] = []
    """Those of the `predictions` that add to it."""
    spectra: OneOrMany[str] = []
    """The spectra to fit, if not all."""

    @property
    def templates(self) -> list[EventsConfig | HistogramsConfig]:
        return [*self.points.values(), *filter(None, [self.constant, self.linear, self.quadratic])]

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        terms = [self.constant, self.linear, self.values]
        if (any(terms) or self.quadratic) if self.points else not all(terms):
            raise ValueError("give either points, or constant, linear and values")
        if any(each.normfactor or each.normsys or each.variations for each in self.templates):
            raise ValueError("normfactor and normsys belong to the whole grid, and its members take no variations")
        return self


class Publication(Settings):
    """What HEPData shows beside the tables."""

    comment: str | None = None
    """The abstract. The default lists the observables."""
    reaction: str | None = None
    """The reaction in HEPData's notation, such as `P P --> TOP TOPBAR X`."""
    energy: PositiveFloat | None = None
    """The centre-of-mass energy in GeV."""
    qualifiers: dict[str, str] = {}
    """Further conditions that every table states, such as the jet algorithm."""


class Unfolding(UnfolderSettings):
    """The `unfolding` section. It has the keys of an unfolder's training, and these."""

    train: OneOrMany[Source] = []
    """The simulated processes to train on. A bare pattern gives one process for each file."""
    model: File | None = None
    """A trained unfolder, in place of `train`."""
    data: Source | None = None
    """The recorded events. Only their reco branches are read."""
    background: Annotated[dict[str, BackgroundConfig], BeforeValidator(_numbered)] = {}
    """The backgrounds to subtract, by name."""
    detector: dict[ParameterName, DetectorConfig] = {}
    """Variations of the detector, by name."""
    generators: dict[ParameterName, Source] = {}
    """Simulations from other generators, by name. Each is reweighted like the data and unfolded, and the amount by
    which it misses its own truth is an uncertainty."""
    spectra: dict[str, SpectrumConfig] = {}
    """The spectra to measure, by name. Their correlations are kept."""
    predictions: dict[str, AnyPrediction] = {}
    """Truth-level samples that add up to the measured spectra. They are fitted if one has a `normfactor`."""
    compare: dict[str, AnyPrediction] = {}
    """Complete predictions, such as those of several generators. Each is drawn, and gets a chi2."""
    grids: dict[ParameterName, GridConfig] = {}
    """Parameters to fit, by name. Each gets an interval and a pyhf patchset."""
    draws: Count = 8
    """The number of draws for each data event or object. It must be even."""
    unbinned: bool = False
    """Also writes `unbinned.parquet`, from which a reader can histogram any observable with its uncertainties."""
    publication: Publication = Publication()
    """What HEPData shows beside the tables."""
    channel: str = "unfolded"
    """The name of the spectra's channel in the workspace."""
    poi: str | None = None
    """The parameter of interest. The default is `mu`, or else the first normfactor."""
    combine: bool = False
    """Fits the spectra together with the regions, which is right only if they share no events."""

    @property
    def is_fitted(self) -> bool:
        return bool(self.predictions) and (self.combine or any(each.normfactor for each in self.predictions.values()))

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.train) == bool(self.model):
            raise ValueError("give either files to train on, or a trained model")
        if self.model and (ignored := self.model_fields_set & set(UnfolderSettings.model_fields)):
            raise ValueError(f"'{min(ignored)}' is set when a model is trained, so it can't be given with one")
        if bool(self.data) != bool(self.spectra) or (
            not self.data and (self.predictions or self.compare or self.grids)
        ):
            raise ValueError("a measurement needs both data and spectra")
        for name, each in self.detector.items():
            if self.model and each.up and not each.nominal:
                raise ValueError(f"with a trained model, the detector variation '{name}' needs a 'nominal' simulation")
        for name, grid in self.grids.items():
            for other in set(grid.plus) - set(self.predictions):
                raise unknown("prediction", other, self.predictions, f"grid '{name}'")
            for spectrum in set(grid.spectra) - set(self.spectra):
                raise unknown("spectrum", spectrum, self.spectra, f"grid '{name}'")
        return self
