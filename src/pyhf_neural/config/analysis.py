"""The analysis file. docs/analysis-file.md describes every key."""

from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from pyhf_neural.aliases import PathLike
from pyhf_neural.config.base import Settings
from pyhf_neural.config.binning import Edges
from pyhf_neural.config.learned import LearnedSystematic
from pyhf_neural.config.measurement import Unfolding
from pyhf_neural.config.objects import ObjectSpec, layout_of
from pyhf_neural.config.sources import File, SampleConfig, Source
from pyhf_neural.config.yamlfile import read_yaml
from pyhf_neural.errors import about, unknown


class Region(Settings):
    observable: str
    bins: Edges
    cut: str | None = None
    blind: bool = False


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
    systematics: dict[str, LearnedSystematic] = {}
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
        listed: list[tuple[str, SampleConfig | LearnedSystematic]] = [*self.samples.items(), *self.systematics.items()]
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

    def _check_systematic(self, name: str, systematic: LearnedSystematic) -> None:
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
