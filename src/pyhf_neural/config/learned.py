"""A systematic that a reweighter learns."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from pyhf_neural.config.base import OneOrMany, Settings
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.reweighting import Effect, ReweighterSettings
from pyhf_neural.config.sources import File, Source


class LearnedSide(Settings):
    """One side of a learned systematic: an alternative sample to learn from, a trained model, or both."""

    alternative: Source | None = None
    """The other generator's events. They take the nominal's tree, cut, weight and cross-section unless they have their
    own. A `scale` or `sum_of_weights` of the nominal's must be given again, since it may not suit other files."""
    model: File | None = None
    """A trained model to use. Nothing is trained then, and an `alternative` only tests its closure."""

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.alternative or self.model):
            raise ValueError("give an alternative sample, or a trained model")
        return self


def _as_side(content: Any) -> Any:
    is_side = isinstance(content, LearnedSide) or (
        isinstance(content, dict) and content.keys() & LearnedSide.model_fields.keys()
    )
    return content if is_side else {"alternative": content}


class Control(Settings):
    """A control region, in which the sample is reweighted to the recorded data minus the other processes."""

    cut: str
    """The expression that selects the control region. It may share no event with a fitted or a blind region."""
    subtract: OneOrMany[str]
    """The samples to take away from the data, at their nominal normalisation. Write `[]` for none."""


class LearnedSystematic(LearnedSide, ReweighterSettings):
    """A systematic whose templates come from a reweighter. It needs `alternative`, `alternatives`, `model` or
    `control`."""

    sample: str
    """The sample, or the prediction of an unfolded spectrum, that varies."""
    alternatives: dict[str, Annotated[LearnedSide, BeforeValidator(_as_side)]] = {}
    """Several alternatives, by name: each a source, or `{model: file}`. Each gets a model and the independent
    parameter `<systematic>_<name>`."""
    control: Control | None = None
    """Learn from the data in a control region, and carry the factors to the other regions."""
    down: LearnedSide | None = None
    """The `alternative` or `model` for the parameter at -1. Without it, the variation is mirrored, as far
    as every yield then stays positive."""
    nominal: Source | None = None
    """Events to train on in place of the sample's own, such as the nominal generator's at particle level."""
    truth: dict[str, str] = {}
    """Applies a particle-level model through the sample's truth branches. For each branch or prefix that the model
    reads, it gives the sample's name, as in `{Jet: GenJet, MET: GenMET}`."""
    objects: dict[str, ObjectSpec] | None = None
    """The objects that the model reads, in place of the analysis' `objects` or `layout`. With `{}`, it reads only
    `observables`."""
    extrapolate: bool = False
    """Applies the model to every event, even outside the selection and the process that it was trained on."""
    closure: OneOrMany[str] = []
    """More expressions for the closure plots. The model doesn't read them."""
    parameter: str | None = None
    """The nuisance parameter, if not the systematic's name. Systematics of several samples can share one."""
    regions: OneOrMany[str] = []
    """The regions that it acts in, if not all of the sample's."""
    effect: Effect = "full"
    """With `acceptance`, the ratio of the inclusive yields is left out, which suits a sample whose normalisation
    floats. With `shape`, each region also keeps its yield."""
    per_region: bool = False
    """Gives each region a parameter of its own."""
    categories: dict[str, str] = {}
    """Cuts by name that share no event, such as flavours. Each gets a parameter that reweights only its events."""
    prune: float = Field(default=0.0, ge=0, lt=1)
    """Leaves out a `normsys` or `histosys` whose largest relative effect is below this."""
    band: bool = False
    """Adds the learned ratio's statistical uncertainty, as the parameters `<systematic>_band_<i>`."""
    nonclosure: bool = True
    """Where a template differs from the alternative's at p < 0.05, adds the excess as the parameter
    `<systematic>_nonclosure_<region>`."""
    replace: bool = False
    """Replaces the sample's modifiers of this name, which are otherwise an error."""

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        origins = {"alternative": self.alternative, "alternatives": self.alternatives, "control": self.control}
        given = [key for key, value in origins.items() if value]
        if not (given or self.model):
            raise ValueError("give an alternative sample, several alternatives, a control region, or a trained model")
        clashes = {
            "alternatives": ("alternative", "control", "model", "down"),
            "control": ("alternative", "down", "nominal", "truth"),
        }
        for key in given:
            for other in (other for other in clashes.get(key, ()) if getattr(self, other)):
                raise ValueError(f"'{key}' and '{other}' don't go together. Make them separate systematics")
        if self.objects == {} and not self.observables:
            raise ValueError("with no objects, the model needs observables to read")
        if self.truth and not (
            self.nominal or all(side.model for side in self.alternatives.values() or self.sides.values())
        ):
            raise ValueError("'truth' needs the 'nominal' particle-level events to train on, or a trained 'model'")
        return self

    @property
    def sides(self) -> dict[str, LearnedSide]:
        return {"up": self, "down": self.down} if self.down else {"up": self}

    def entries(self, name: str) -> dict[str, Self]:
        """This systematic by its name, or one for each of its `alternatives`."""
        own: dict[str, Any] = {"alternatives": {}}
        return {
            f"{name}_{key}": self.model_copy(update=own | dict(side) | {"parameter": f"{self.parameter or name}_{key}"})
            for key, side in self.alternatives.items()
        } or {name: self}
