"""Events on disk, as an analysis file names them."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, ValidationInfo, model_validator

from pyhf_neural.config.base import OneOrMany, Settings

# A power, a product, a function call, a spaced operator, or a number as a term. `W+jets` and `mu(ttH)` are names.
FORMULA = re.compile(r"[*^]|\b(sqrt|pow|exp|log|abs|sin|cos)\(|\s[-+/]\s|^[-+(]?[\d.]+($|[-+/])|[+/][\d.]+\)?$|^-")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


def _located(name: str | Path, info: ValidationInfo) -> str | Path:
    """A URL, or the `:tree` of a friend in the same file, stays text."""
    return name if "://" in str(name) or str(name).startswith(":") else _beside_the_file(Path(name), info)


def _both(one: str | None, other: str | None) -> str | None:
    """`passes` refuses a weight that was written into a cut, which a plain && would lose."""
    return f"passes({one}) && passes({other})" if one and other else one or other


def _a_name(name: str) -> str:
    if FORMULA.search(name):
        raise ValueError(
            f"'{name}' reads as a formula or a number, but HistFactory can only scale a sample by a named parameter. "
            "Give a name, or a list of names to multiply. A fixed number goes under 'scale'"
        )
    return name


def _factors(sides: tuple[float, float]) -> tuple[float, float]:
    if max(sides) < 0.5 or min(sides) > 2:
        raise ValueError(f"{list(sides)} are factors on the rate. For 6%, write [0.94, 1.06]")
    return sides


File = Annotated[Path, AfterValidator(_beside_the_file)]
Location = Annotated[
    str | Path,
    BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name),
    AfterValidator(_located),
]
ParameterName = Annotated[str, AfterValidator(_a_name)]


class Source(Settings):
    """Events on disk. A bare name, pattern or list of them stands for `files`."""

    files: OneOrMany[Location] = []
    """Names, patterns or URLs of ROOT, Parquet or NumPy files, whose events add up."""
    parts: list["Source"] = []
    """In place of `files`: sources that add up, each with its own normalisation, such as slices in HT or eras. A part
    takes `tree`, `weight`, `generator_weight` and `era` from here unless it sets its own. Both cuts and both scales
    apply."""
    tree: str | None = None
    """The tree's name, if a ROOT file has several and none is called `Events`."""
    friends: OneOrMany[Location] = []
    """Friend trees, whose entries line up with those of `files`: a pattern such as `sf/*.root:Factors`, or `:name`
    for another tree of the same file."""
    weight: str | None = None
    """An expression for each event's weight. Simulation defaults to the layout's generator weight, or else to a branch
    called `weight`. Recorded data count once each."""
    cut: str | None = None
    """An expression that selects the events."""
    scale: PositiveFloat = 1.0
    """A number that multiplies every weight."""
    cross_section: PositiveFloat | None = None
    """The cross-section that all generated events share, in pb."""
    sum_of_weights: PositiveFloat | None = None
    """The sum of generator weights over all generated events, for skimmed files that don't record it."""
    generator_weight: str | None = None
    """The part of `weight` that the generator assigned, whose sum `cross_section` is divided by."""
    era: str | None = None
    """One of the analysis' `eras`, whose luminosity then applies in place of the total."""

    @model_validator(mode="before")
    @classmethod
    def _bare_files(cls, content: Any) -> Any:
        return {"files": content} if isinstance(content, str | list | Path) else content

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.files) == bool(self.parts):
            raise ValueError("give either files or parts")
        if self.sum_of_weights and not self.cross_section:
            raise ValueError("sum_of_weights needs a cross_section")
        if len({leaf.era is None for leaf in self.leaves}) > 1:
            raise ValueError("some parts name an era and some don't. List a part once for each era that it serves")
        if self.parts and (self.cross_section or self.friends):
            raise ValueError("with parts, give cross_section and friends for each part")
        return self

    @property
    def leaves(self) -> list["Source"]:
        """The sources with files that make up this one, each with what it takes from those above it."""
        if not self.parts:
            return [Source.model_construct(**{name: getattr(self, name) for name in Source.model_fields})]
        return [
            leaf.model_copy(
                update={key: getattr(leaf, key) or getattr(self, key) for key in INHERITED}
                | {
                    "cut": _both(self.cut, leaf.cut),
                    "scale": self.scale * leaf.scale,
                }
            )
            for part in self.parts
            for leaf in part.leaves
        ]


INHERITED = ("tree", "weight", "generator_weight", "era")


class SampleConfig(Source):
    """A simulated process. It has the keys of a source, and these."""

    normfactor: OneOrMany[ParameterName] = []
    """The name of a free parameter that scales the sample, or a list of several, which multiply."""
    normsys: dict[ParameterName, Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_factors)]] = {}
    """Uncertainties of the rate, as `{name: [down, up]}`. For 6%, write `[0.94, 1.06]`."""
    regions: OneOrMany[str] = []
    """The regions that the sample appears in, if not all."""
    label: str | None = None
    """The sample's name in plots. Text between `$` signs is mathematics."""
    point: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")], float] = {}
    """Makes the sample one of a grid of signals, such as `{mass: 500}`. Each point is tested on its own, and samples
    with the same point are tested together."""
    data_driven: bool = False
    """The sample is made of weighted data, such as fakes from an inverted selection. It is not scaled by the
    luminosity or its uncertainty, and only systematics that name it act on it."""
    staterror: bool = True
    """With `false`, the sample's MC statistics are left out of the regions' `staterror`. Use that for a signal whose
    nominal strength is far from the fitted one, since HistFactory weighs each sample by its nominal yield."""
    region_cuts: bool = True
    """With `false`, only the sample's own cut applies, not the regions'. A sample's `Filter` does so in cabinetry."""


class NormFactor(Settings):
    """The settings of a free parameter that samples name under `normfactor`."""

    start: float = 1.0
    """The value before the fit, and the one that expected results assume."""
    bounds: tuple[float, float] | None = None
    """The allowed range. By default it is wide enough not to bind: from 0, or for the parameter of interest from the
    negative value short of which every yield stays positive."""
    fixed: bool = False
    """Keeps the parameter at `start`."""
    regions: OneOrMany[str] = []
    """The regions in which it scales its samples, if not all."""

    @model_validator(mode="after")
    def _starts_inside(self) -> Self:
        if self.bounds and not (self.bounds[0] <= self.start <= self.bounds[1] and self.bounds[0] < self.bounds[1]):
            raise ValueError(f"the start, {self.start:g}, must lie within rising bounds, not {list(self.bounds)}")
        return self
