"""The analysis file. docs/analysis-file.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, model_validator

from pyhf_neural.aliases import PathLike
from pyhf_neural.config.base import Count, OneOrMany, Settings
from pyhf_neural.config.binning import Edges
from pyhf_neural.config.objects import ObjectSpec, layout_of
from pyhf_neural.config.reweighting import Effect, ReweighterSettings
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.config.yamlfile import read_yaml
from pyhf_neural.errors import about, unknown


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


File = Annotated[Path, AfterValidator(_beside_the_file)]


class Source(Settings):
    """Events on disk. A bare name, pattern or list stands for `files`."""

    files: OneOrMany[File] = Field(min_length=1)
    tree: str | None = None
    weight: str | None = None
    cut: str | None = None
    scale: PositiveFloat = 1.0
    cross_section: PositiveFloat | None = None
    sum_of_weights: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_files(cls, content: Any) -> Any:
        return {"files": content} if isinstance(content, str | list | Path) else content

    @model_validator(mode="after")
    def _sum_has_a_use(self) -> Self:
        if self.sum_of_weights and not self.cross_section:
            raise ValueError("sum_of_weights needs a cross_section")
        return self


class SampleConfig(Source):
    normfactor: str | None = None
    normsys: dict[str, tuple[PositiveFloat, PositiveFloat]] = {}
    regions: OneOrMany[str] = []


class Region(Settings):
    observable: str
    bins: Edges
    cut: str | None = None
    blind: bool = False


class Side(Settings):
    """One side of a systematic: an alternative sample to learn from, a trained model, or both."""

    alternative: Source | None = None
    model: File | None = None

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.alternative or self.model):
            raise ValueError("give an alternative sample, or a trained model")
        return self


class Systematic(Side, ReweighterSettings):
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


class Analysis(Settings):
    luminosity: PositiveFloat = 1.0
    luminosity_uncertainty: float = Field(default=0.0, ge=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**31)
    poi: str | None = None
    layout: str | None = None
    tree: str | None = None
    objects: dict[str, ObjectSpec] = {}
    regions: dict[str, Region] = {}
    samples: dict[str, SampleConfig] = {}
    data: Source | None = None
    workspace: File | None = None
    systematics: dict[str, Systematic] = {}
    unfolding: Unfolding | None = None

    @property
    def predictions(self) -> dict[str, SampleConfig]:
        return self.unfolding.predictions if self.unfolding else {}

    @property
    def simulations(self) -> dict[str, SampleConfig]:
        return self.samples | self.predictions

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        layout_of(self.layout)
        if shared := set(self.samples) & set(self.predictions):
            raise ValueError(f"'{min(shared)}' names both a sample and a prediction")
        for group in (self.samples, self.systematics, self.regions):
            if len({name.casefold() for name in group}) < len(group):
                raise ValueError(
                    f"some of {', '.join(group)} differ only in case, and would share a file on some systems"
                )
        listed: list[tuple[str, SampleConfig | Systematic]] = [*self.samples.items(), *self.systematics.items()]
        for owner, item in listed:
            for region in item.regions:
                if region not in self.regions:
                    raise unknown("region", region, self.regions, f"'{owner}'")
        for name, systematic in self.systematics.items():
            self._check_systematic(name, systematic)
        if self.workspace:
            own = [name for name, sample in self.samples.items() if sample.normfactor or sample.normsys]
            if self.data or self.luminosity_uncertainty or self.poi or own:
                raise ValueError(
                    "your own workspace sets data, poi, normfactor, normsys and luminosity_uncertainty: remove them"
                )
        return self

    def _check_systematic(self, name: str, systematic: Systematic) -> None:
        if systematic.sample not in self.simulations:
            raise unknown("sample", systematic.sample, self.simulations, f"systematic '{name}'")
        if systematic.method == "dsnn" and not (
            self.objects or self.layout or all(side.model for side in systematic.sides.values())
        ):
            raise ValueError(f"systematic '{name}' needs 'objects' or 'layout', to say where the four-vectors are")
        unusable = systematic.model_fields_set & {
            "regions",
            "effect",
            "per_region",
            "categories",
            "prune",
            "band",
            "replace",
        }
        if systematic.sample in self.predictions and unusable:
            raise ValueError(f"systematic '{name}' acts on a prediction, where '{min(unusable)}' is not available")


def load_analysis(path: PathLike) -> Analysis:
    """Paths inside are relative to the file."""
    content = read_yaml(Path(path))
    with about(path):
        return Analysis.parse(content, folder=Path(path).absolute().parent)
