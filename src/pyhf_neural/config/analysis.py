"""The analysis file as a whole: its top level, and the checks that span its sections."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, SerializeAsAny, ValidationInfo, WrapValidator, model_validator

from pyhf_neural.aliases import PathLike
from pyhf_neural.config.base import Settings
from pyhf_neural.config.cabinetry import with_cabinetry
from pyhf_neural.config.learned import LearnedSystematic
from pyhf_neural.config.measurement import Unfolding
from pyhf_neural.config.objects import ObjectSpec, layout_of
from pyhf_neural.config.ordinary import OrdinarySystematic
from pyhf_neural.config.regions import Region
from pyhf_neural.config.sources import File, NormFactor, SampleConfig, Source
from pyhf_neural.config.yamlfile import read_yaml
from pyhf_neural.errors import UserError, about, unknown

ORDINARY_KEYS = {"up", "envelope", "replicas", "hessian", "samples"}
FOR_REGIONS = {"regions", "effect", "per_region", "categories", "prune", "band", "replace", "control"}
LEARNED_KEYS = {"alternative", "alternatives", "model", "control"}


def _by_its_keys(content: Any, _: Any, info: ValidationInfo) -> LearnedSystematic | OrdinarySystematic:
    keys = set(content) if isinstance(content, dict) else set()
    kind = OrdinarySystematic if keys & ORDINARY_KEYS and not keys & LEARNED_KEYS else LearnedSystematic
    return kind.model_validate(content, context=info.context)


Systematic = Annotated[SerializeAsAny[LearnedSystematic | OrdinarySystematic], WrapValidator(_by_its_keys)]


class Luminosity(Settings):
    """The long form of `luminosity`."""

    value: PositiveFloat | None = None
    """The integrated luminosity in 1/pb. With `eras`, it is their sum."""
    uncertainty: float = Field(default=0.0, ge=0, lt=1)
    """Its relative uncertainty."""


class Analysis(Settings):
    """The top level of an analysis file."""

    luminosity: PositiveFloat = 1.0
    """The integrated luminosity in 1/pb, which multiplies every simulated weight, and gives cross-sections in pb.
    Write `{value: 140000, uncertainty: 0.0083}` to give its uncertainty too."""
    luminosity_uncertainty: float = Field(default=0.0, ge=0, lt=1)
    """The luminosity's relative uncertainty, which becomes a `lumi` modifier."""
    eras: dict[str, PositiveFloat] = {}
    """The luminosity of each era in 1/pb, such as `{2017: 41500, 2018: 59800}`, for sources that name an `era`."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """On one machine, the same seed gives the same result."""
    layout: str | None = None
    """A file layout, such as `nanoaod`, which sets the tree, the generator weight and the objects."""
    tree: str | None = None
    """The tree of every source that names none."""
    objects: dict[str, ObjectSpec] = {}
    """Where the four-vectors are that a reweighter reads, in place of the layout's."""
    cabinetry: File | None = None
    """A cabinetry config. cabinetry builds the workspace, and the regions, samples and data are taken from it. Entries
    under `regions` and `samples` then only add keys, such as `blind` or `label`."""
    workspace: File | None = None
    """Your own workspace, in place of one built from `samples` and `data`."""
    regions: dict[str, Region] = {}
    """The regions, by name."""
    samples: dict[str, SampleConfig] = {}
    """The simulated processes, by name."""
    data: Source | None = None
    """The recorded events. Without them, every result is an expected one."""
    normfactors: dict[str, NormFactor] = {}
    """Starting values, bounds and regions of the samples' normfactors, by name."""
    poi: str | None = None
    """The parameter of interest. The default is `mu`, or else the first normfactor."""
    patchset: File | None = None
    """A pyhf patchset of signals for a background-only `workspace`. Each patch gets a limit."""
    benchmark: str | None = None
    """The signal of a grid, by its patch's or sample's name, that the fit and its plots use. The default is the
    first."""
    systematics: dict[str, Systematic] = {}
    """Ordinary and learned systematics, by name."""
    unfolding: Unfolding | None = None
    """The training of an unfolder, and the spectra to measure with it."""

    @model_validator(mode="before")
    @classmethod
    def _total_luminosity(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        content = dict(content)
        if isinstance(content.get("luminosity"), dict):
            if "luminosity_uncertainty" in content:
                raise ValueError("give the luminosity's uncertainty once, under 'luminosity'")
            with about("luminosity"):
                given = Luminosity.parse(content.pop("luminosity"))
            if given.value is None and not content.get("eras"):
                raise ValueError("the luminosity needs a value")
            content |= {"luminosity_uncertainty": given.uncertainty}
            content |= {"luminosity": given.value} if given.value else {}
        if isinstance(eras := content.get("eras"), dict) and eras:
            with about("eras"):
                total = sum(Luminosity.parse({"value": each}).value or 0 for each in eras.values())
            stated = Luminosity.parse({"value": content.setdefault("luminosity", total)}).value or 0
            if not math.isclose(stated, total, rel_tol=1e-9):
                raise ValueError(f"the eras add up to {total:g}, but the luminosity is {stated:g}. Leave it out")
        return content

    @property
    def predictions(self) -> dict[str, SampleConfig]:
        """Those that are events, and not histograms."""
        listed = self.unfolding.predictions if self.unfolding else {}
        return {name: each for name, each in listed.items() if isinstance(each, SampleConfig)}

    @property
    def simulations(self) -> dict[str, SampleConfig]:
        return self.samples | self.predictions

    @property
    def learned(self) -> dict[str, LearnedSystematic]:
        """With an entry for each of a systematic's `alternatives`."""
        return dict(self._learned_entries())

    def _learned_entries(self) -> Iterator[tuple[str, LearnedSystematic]]:
        for name, systematic in self.systematics.items():
            if isinstance(systematic, LearnedSystematic):
                yield from systematic.entries(name).items()

    @property
    def ordinary(self) -> dict[str, OrdinarySystematic]:
        return {name: each for name, each in self.systematics.items() if isinstance(each, OrdinarySystematic)}

    @property
    def has_channels(self) -> bool:
        """Whether there is a workspace of detector-level regions."""
        return bool(self.regions or self.workspace)

    @property
    def is_built_here(self) -> bool:
        return not (self.workspace or self.cabinetry)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        layout_of(self.layout)
        problems = [*self._unknown_names(), *self._clashes(), *self._unusable_keys(), *self._missing_eras()]
        if problems:
            raise ValueError("\n".join(map(str, problems)))
        return self

    def _unknown_names(self) -> Iterator[UserError]:
        factors = [factor for sample in self.samples.values() for factor in sample.normfactor]
        yield from (unknown("normfactor", name, factors, "'normfactors'") for name in self.normfactors.keys() - factors)
        for group in (self.samples, self.systematics, self.normfactors):
            for owner, item in group.items():
                for region in (region for region in item.regions if region not in self.regions):
                    yield unknown("region", region, self.regions, f"'{owner}'")
        varied = [(name, each.sample, self.simulations) for name, each in self.learned.items()]
        varied += [(name, sample, self.samples) for name, each in self.ordinary.items() for sample in each.samples]
        for name, sample, known in varied:
            if sample not in known:
                hint = " Its events are needed: give its files under 'samples'." * (not self.is_built_here)
                yield UserError(f"{unknown('sample', sample, known, f'systematic {name!r}')}{hint}")

    def _clashes(self) -> Iterator[str]:
        for name in self.samples.keys() & self.predictions.keys():
            yield f"'{name}' names both a sample and a prediction"
        systematics = [*self.ordinary, *(name for name, _ in self._learned_entries())]
        for group in (list(self.samples), systematics, list(self.regions)):
            if len({name.casefold() for name in group}) < len(group):
                yield f"some of {', '.join(group)} are the same but for case, and would share a file on some systems"
        if self.regions and not self.workspace and all(region.validation for region in self.regions.values()):
            yield "every region is a validation region, so there is nothing to fit"
        points = {name: sample.point for name, sample in self.samples.items() if sample.point}
        if len({tuple(sorted(point)) for point in points.values()}) > 1:
            yield f"the points of {', '.join(points)} must all have the same coordinates"
        if points and self.patchset:
            yield "give a grid of signals either as a patchset or as samples with a point"
        if self.benchmark and not self.patchset and self.benchmark not in points:
            yield str(unknown("benchmark", self.benchmark, points))

    def _unusable_keys(self) -> Iterator[str]:
        if self.workspace and self.cabinetry:
            yield "give either a workspace or a cabinetry config"
        if self.patchset and self.is_built_here:
            yield "a patchset belongs to a workspace or a cabinetry config of your own. Give samples a 'point' instead"
        if self.is_built_here:
            for name in (name for name, region in self.regions.items() if not region.observable):
                yield f"region '{name}' needs an observable and bins"
        else:
            own = any(sample.normfactor or sample.normsys for sample in self.samples.values())
            if own or self.luminosity_uncertainty or self.poi or self.normfactors:
                yield "your own workspace sets poi, normfactor, normsys and the luminosity's uncertainty: remove them"
            if self.workspace and self.data and not any(each.control for each in self.learned.values()):
                yield "your own workspace holds the data: remove 'data'"
        for name, prediction in self.predictions.items():
            if unusable := prediction.model_fields_set & {
                "point",
                "data_driven",
                "staterror",
                "region_cuts",
                "regions",
            }:
                yield f"'{min(unusable)}' has no effect on the prediction '{name}'"
        for name, systematic in self.learned.items():
            has_objects = self.objects or self.layout or systematic.objects
            trained = all(side.model for side in systematic.sides.values())
            if systematic.method == "dsnn" and not (has_objects or trained or systematic.observables):
                yield f"systematic '{name}' needs 'objects' or 'layout', to say where the four-vectors are"
            if systematic.sample in self.predictions and (unusable := systematic.model_fields_set & FOR_REGIONS):
                yield f"systematic '{name}' acts on a prediction, where '{min(unusable)}' is not available"

    def _missing_eras(self) -> Iterator[str]:
        for name, sample in self.samples.items():
            eras = {leaf.era for leaf in sample.leaves}
            if None not in eras and not sample.regions and (absent := self.eras.keys() - eras):
                yield (
                    f"sample '{name}' has no part for era '{min(absent)}', so its yield would be too low. "
                    "Add one, or limit the sample to the regions of its eras"
                )


def load_analysis(path: PathLike) -> Analysis:
    """Read and check an analysis file. Paths inside are relative to it."""
    content, folder = read_yaml(Path(path)), Path(path).absolute().parent
    with about(path):
        return Analysis.parse(with_cabinetry(content, folder) if content.get("cabinetry") else content, folder=folder)
