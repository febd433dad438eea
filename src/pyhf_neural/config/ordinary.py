"""Systematics whose templates are filled from events: other weights, other branches, or other files."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from pyhf_neural.config.base import OneOrMany, Settings
from pyhf_neural.config.reweighting import Effect
from pyhf_neural.config.sources import Location, ParameterName

MOST_MEMBERS = 2000


class Change(Settings):
    """How one side of a variation differs from the nominal sample. What it doesn't name stays the same."""

    weight: str | None = None
    """Another weight, in place of the sample's. The normalisation to a cross-section stays the nominal one."""
    factor: str | None = None
    """An expression or a number that multiplies the sample's weight, such as `sf_up / sf`."""
    branches: dict[str, str] = {}
    """What to read in place of some branches, such as `{Jet_pt: Jet_pt_jesUp}` or `{Jet_pt: 1.02 * Jet_pt}`. It acts on
    cuts, observables and weights alike, so events move between bins and regions."""
    cut: str | None = None
    """Another cut, in place of the sample's own."""
    tree: str | None = None
    """Another tree. In the same files, it holds the same generated events, and keeps the nominal normalisation."""
    friends: OneOrMany[Location] | None = None
    """Other friend trees. They must be given, if only as `[]`, when a sample with friends changes its tree or files."""
    files: OneOrMany[Location] = []
    """Other files. `{sample}` stands for the sample's name. `{file}` stands for the name of each nominal file, as in
    `jes_up/{file}`; such files hold the same generated events, and keep the nominal normalisation."""
    scale: PositiveFloat | None = None
    """The `scale` of other files. It must be given if the sample has one."""
    cross_section: PositiveFloat | None = None
    """The cross-section of other files, if it is not the sample's."""
    sum_of_weights: PositiveFloat | None = None
    """The generated sum of weights of other files. It must be given if the sample has one."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("say what changes: weight, factor, branches, cut, tree or files")
        if not self.is_other_sample and (self.scale or self.cross_section or self.sum_of_weights):
            raise ValueError("scale, cross_section and sum_of_weights describe other files. To rescale, use 'factor'")
        return self

    @property
    def is_other_sample(self) -> bool:
        """Whether its files hold other generated events than the nominal ones."""
        return bool(self.files) and not all("{file}" in str(name) for name in self.files)


def _ranges(members: Any) -> Any:
    """Expand `1-100`."""
    found: list[Any] = []
    for each in members if isinstance(members, list | tuple) else [members]:
        span = re.fullmatch(r"(\d{1,4}) *- *(\d{1,4})", str(each))
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"the range {each} must rise")
        found += range(int(span[1]), int(span[2]) + 1) if span else [each]
    return found


def _distinct(members: list[int]) -> list[int]:
    if len(set(members)) < len(members):
        raise ValueError(f"member {max(members, key=members.count)} is listed twice")
    return members


class WeightSet(Settings):
    """Many alternative weights of the same events. A bare expression or list stands for `factors`."""

    factors: OneOrMany[str] = []
    """Factors on the sample's weight: one branch with a list per event, such as `LHEPdfWeight`, or several
    expressions."""
    weights: OneOrMany[str] = []
    """The same, for whole weights that take the place of the sample's."""
    members: Annotated[
        list[NonNegativeInt], BeforeValidator(_ranges), AfterValidator(_distinct), Field(max_length=MOST_MEMBERS)
    ] = []
    """Which entries of the list to use, counted from 0, such as `[0, 1, 3, 5, 7, 8]` or `1-100`. The default is all."""

    @model_validator(mode="before")
    @classmethod
    def _bare_factors(cls, content: Any) -> Any:
        return {"factors": content} if isinstance(content, str | list) else content

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.factors) == bool(self.weights):
            raise ValueError("give either factors or weights")
        return self


class OrdinarySystematic(Settings):
    """A systematic that is filled from events. It has one of `up`, `envelope`, `replicas` and `hessian`."""

    up: Change | None = None
    """The sample with the parameter at +1."""
    down: Change | None = None
    """The sample with the parameter at -1. Without it, `up` is mirrored."""
    envelope: WeightSet | None = None
    """Weights whose largest and smallest yield in each bin, the nominal included, are the two sides. This is the usual
    treatment of `LHEScaleWeight`."""
    replicas: WeightSet | None = None
    """Monte Carlo replicas. Their covariance over all bins, regions and samples becomes a few independent parameters,
    called `<name>_0`, `<name>_1` and so on."""
    hessian: WeightSet | None = None
    """As `replicas`, for symmetric Hessian eigenvectors, whose shifts from the nominal add in quadrature."""
    samples: OneOrMany[str] = []
    """The samples that it varies, if not all simulated ones. `sample` means the same."""
    regions: OneOrMany[str] = []
    """The regions in which it acts, if not all."""
    parameter: ParameterName | None = None
    """The parameter's name, if not the systematic's. Systematics of different samples or regions that share it are
    correlated."""
    per_region: bool = False
    """Gives each region a parameter of its own."""
    per_sample: bool = False
    """Gives each sample a parameter of its own."""
    effect: Effect = "full"
    """`acceptance` leaves out the change of the sample's total before the regions' cuts. `shape` leaves out the change
    of its total in each region."""
    smooth: bool = False
    """Smooths the ratio to the nominal with "353QH, twice", as ROOT and cabinetry do, and keeps its total."""
    symmetrise: Literal["none", "average", "largest"] = "none"
    """Makes the sides mirror images: with half their difference, or with the larger of their shifts in each bin."""
    prune: float = Field(default=0.0, ge=0, lt=1)
    """Drops a rate or shape effect on a sample that is below this fraction in every bin of a region."""
    replace: bool = False
    """Replaces the modifiers of this name that a sample already has, which are otherwise an error."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any) -> Any:
        if isinstance(content, dict) and "sample" in content and "samples" not in content:
            content = {("samples" if key == "sample" else key): value for key, value in content.items()}
        return cls.only_known_keys(content)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(each is not None for each in (self.up, self.envelope, self.replicas, self.hessian)) != 1:
            raise ValueError("give one of up, envelope, replicas and hessian, or an alternative to learn from")
        if self.down and not self.up:
            raise ValueError("down needs an up")
        others = any(side.is_other_sample and "{sample}" not in str(side.files) for side in self.sides.values())
        if others and len(self.samples) != 1:
            raise ValueError("other files vary one sample: name it, or put {sample} or {file} in the files' names")
        return self

    @property
    def sides(self) -> dict[str, Change]:
        return {name: side for name, side in (("up", self.up), ("down", self.down)) if side}

    @property
    def weight_set(self) -> WeightSet | None:
        return self.envelope or self.replicas or self.hessian
