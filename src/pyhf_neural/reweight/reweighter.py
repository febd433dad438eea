"""The Reweighter: train, save, load and apply. Only training and the published methods import torch."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.config.objects import Layout, layout_of
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import Binning
from pyhf_neural.events.objects import infer
from pyhf_neural.events.sample import Sample, as_sample
from pyhf_neural.results.closure import Closure, training_notes, training_table
from pyhf_neural.results.variation import Variation
from pyhf_neural.reweight.domain import Census
from pyhf_neural.reweight.factors import Factors
from pyhf_neural.reweight.stored import load_reweighter, save_reweighter
from pyhf_neural.reweight.templates import Template, variations

log = logging.getLogger(__name__)

UNTRAINED = "This Reweighter is not trained. Call fit(), or use Reweighter.load()."
CHECKED_EVENTS = 5000  # Enough to tell one process from another.


class Reweighter(Shown):
    """Learns the per-event factors that turn a nominal sample into an alternative one.

    Parameters
    ----------
    objects
        Where the four-vectors are, as in an analysis file: `{"jet": {"prefix": "Jet"}}`. Without `objects`, `layout`
        and `observables`, every prefix with a pT branch is a collection.
    layout
        A file layout, such as "nanoaod", which gives the tree, the weight and the objects.
    seed
        On one machine, the same seed gives the same model.
    **settings
        `observables` lists expressions that the model reads, beside any objects. `method`, `preset` and `steps` are
        as in an analysis file.

    Examples
    --------
    The alternative's x is shifted by 0.5, so the true factor is exp(0.5 x - 0.125): 0.5, 0.9 and 1.5 here.

    >>> import numpy as np, pyhf_neural as pn
    >>> rng = np.random.default_rng(1)
    >>> nominal, alternative = {"x": rng.normal(0, 1, 9000)}, {"x": rng.normal(0.5, 1, 9000)}
    >>> reweighter = pn.Reweighter(observables=["x"], steps=100).fit(nominal, alternative)
    >>> reweighter({"x": [-1.0, 0.0, 1.0]}).round(1)
    array([0.5, 0.9, 1.5])
    """

    def __init__(
        self, objects: Mapping[str, Any] | None = None, *, layout: str | None = None, seed: int = 0, **settings: Any
    ) -> None:
        self.layout, self.settings, self.seed = layout_of(layout, objects), ReweighterSettings.parse(settings), seed
        if self.settings.method == "bdt" or (objects is not None and not objects and self.settings.observables):
            self.layout = self.layout.model_copy(update={"objects": {}})
        self.summary: Json = {}
        self._factors: Factors | None = None
        self._alternative_weight = self.layout.weight

    @property
    def factors(self) -> Factors:
        """The trained model, in the form that is applied to chunks of events."""
        if self._factors is None:
            raise UserError(UNTRAINED)
        return self._factors

    @property
    def yield_ratio(self) -> float:
        """The alternative's sum of weights over the nominal's. The factors leave it out."""
        return self._training_summary()["yield_ratio"]

    @property
    def selection(self) -> str | None:
        """The cut that the nominal sample had in training. Events that fail it are not reweighted."""
        return self.factors.domain.selection

    @property
    def notes(self) -> list[str]:
        """What a reviewer should be told about the training."""
        return training_notes(self._training_summary())

    def _training_summary(self) -> Json:
        if self._factors is None:
            raise UserError(UNTRAINED)
        return self.summary

    def _with(self, factors: Factors) -> Self:
        other = copy.copy(self)
        other._factors = factors
        return other

    def table(self) -> Table:
        title = f"Reweighter ({self.settings.method}, {self.settings.preset})"
        return training_table(title if self.summary else f"{title}, untrained", self.summary)

    def sample(self, events: Any) -> Sample:
        """Files or arrays as a Sample, with the tree and the nominal weight of the training as its defaults."""
        return as_sample(events, layout=self.layout)

    def _alternative(self, events: Any, subtract: Sequence[Any] = ()) -> list[Sample]:
        if not isinstance(subtract, list | tuple):
            raise UserError("Give the samples to subtract as a list.")
        own = Layout(tree=self.layout.tree, weight=self._alternative_weight)
        return [as_sample(events, layout=own), *(self.sample(each).scaled(-1) for each in subtract)]

    def fit(self, nominal: Any, alternative: Any, *, cut: str | None = None, subtract: Sequence[Any] = ()) -> Self:
        """Train the model, and return it.

        Parameters
        ----------
        nominal, alternative
            Each a `Sample`, files or arrays. They may be the same events with other weights. Normalise them alike,
            since the ratio of their sums of weights is the `yield_ratio`. The alternative may be recorded data.
        cut
            A selection for all samples, such as a control region. With any cut of the nominal sample's own, it
            becomes the model's `selection`.
        subtract
            Backgrounds to take away from the alternative, each normalised to its luminosity.

        Raises
        ------
        UserError
            If a sample has fewer than 200 effective events, or the factors would make any feature's histogram worse.
        """
        from pyhf_neural.reweight.training import train_model

        own = self.sample(nominal).selected(cut)
        target = [each.selected(cut) for each in self._alternative(alternative, subtract)]
        with about(own):
            objects = self.layout.objects or ({} if self.settings.observables else infer(own.branches))
        self._factors, summary = train_model(own, target, objects, self.settings, self.seed)
        self.summary = summary | {"selection": own.cut, "weight": own.weight, "alternative_weight": target[0].weight}
        self.layout = Layout(tree=own.tree or self.layout.tree, weight=own.parts[0].weight, objects=objects)
        self._alternative_weight = target[0].parts[0].weight
        for note in self.notes:
            log.warning("%s", note)
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which holds the model, what it reads, its selection and its weights."""
        header = {"settings": self.settings.model_dump(), "seed": self.seed, "summary": self.summary}
        header |= {"tree": self.layout.tree, "weight": self.layout.weight}
        save_reweighter(path, header | {"alternative_weight": self._alternative_weight}, self.factors)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a model file. That runs no code from the file."""
        header, factors = load_reweighter(path)
        reweighter = cls(seed=header["seed"], **header["settings"])
        reweighter.layout = Layout(tree=header["tree"], weight=header["weight"], objects=factors.reader.slots.specs)
        reweighter._factors, reweighter.summary = factors, header["summary"]
        reweighter._alternative_weight = header.get("alternative_weight")
        return reweighter

    def through(self, branches: Mapping[str, str]) -> Self:
        """A copy that reads other branches, such as the truth branches of a detector-level sample.

        Events whose truth fails the model's `selection`, the fakes, keep their weight.

        Parameters
        ----------
        branches
            For every branch that the model or its selection reads, or for its prefix, the name to read instead.
            `{"Jet": "GenJet"}` turns `Jet_pt` into `GenJet_pt`, and `nJet` into `nGenJet`.
        """
        return self._with(self.factors.through(branches))

    def extrapolated(self) -> Self:
        """A copy that reweights any event, whatever its selection and process: a control region's, in a signal region.

        Each feature is held within its training range, so a trend is not continued beyond it.
        """
        return self._with(replace(self.factors, domain=self.factors.domain.everywhere()))

    def chunks(self, events: Any) -> Iterator[Array]:
        """As calling the reweighter, but piece by piece."""
        factors, census, sample = self.factors, Census(), self.sample(events).unweighted()
        factors.require_selection(sample)
        for part, counted in sample.map(factors.counted, factors.expressions, label="Reweighting"):
            census += counted
            yield part
        factors.check(census, sample)
        if census.unselected:
            log.warning(
                "%d event(s) fail the model's selection, '%s'. Their factor is 1.", census.unselected, self.selection
            )
        if census.outside:
            log.info("%d event(s) lie beyond the training range. Their factors are bounded.", census.outside)

    def __call__(self, events: Any) -> Array:
        """One factor for each event. It multiplies the event's weight, and averages to 1 on the nominal sample."""
        return np.concatenate([np.zeros(0), *self.chunks(events)])

    def inputs(self, events: Any, name: Literal["objects", "observables"] = "objects") -> Array:
        """An input of the ONNX model: `objects` (events, slots, columns), or `observables` (events, observables)."""
        reader = self.factors.reader
        if name not in (parts := {"objects": reader.objects, "observables": reader.flat}):
            raise unknown("input", name, parts)
        tables = self.sample(events).unweighted().map(reader, reader.expressions, label="Reading")
        nothing = np.zeros((0, reader.object_columns + len(reader.observables) + bool(reader.event)), np.float32)
        return np.ascontiguousarray(parts[name](np.concatenate([nothing, *tables])))

    def reweighted(self, events: Any) -> Sample:
        """The sample with the full effect in its weights: the factors times `yield_ratio`, inside the selection."""
        factors, sample = replace(self.factors, scale=self.yield_ratio), self.sample(events)
        # The factors are applied lazily, so whether the model suits these events is settled now.
        factors.require_selection(sample)
        counts = sample.unweighted().thinned(CHECKED_EVENTS).map(factors.read, factors.expressions, label="Checking")
        factors.check(sum((census for *_, census in counts), Census()), sample)
        return sample.times(factors)

    def variation(
        self, nominal: Any, axis: Any, *, cut: str | None = None, category: str | None = None, alternative: Any = None
    ) -> Variation:
        """The nominal and the reweighted template of one observable.

        Parameters
        ----------
        nominal
            The events to reweight.
        axis
            A `hist` axis whose name is the observable's expression.
        cut
            The region.
        category
            Only events that pass this cut are reweighted.
        alternative
            With it, closure is tested, and the two-point template is given beside the learned one.
        """
        return self.variations(nominal, {"": Template(Binning(axis, cut), category)}, alternative=alternative)[""]

    def variations(
        self, nominal: Any, templates: Mapping[str, Template], *, alternative: Any = None
    ) -> dict[str, Variation]:
        """As `variation`, for many templates in one pass over the files."""
        target = None if alternative is None else self._alternative(alternative)[0]
        factors, independence = replace(self.factors, scale=self.yield_ratio), self.summary.get("independence", 1.0)
        return variations(factors, self.sample(nominal), templates, target, independence)

    def closure(
        self,
        nominal: Any,
        alternative: Any,
        *,
        observables: Sequence[str] = (),
        categories: Mapping[str, str] | None = None,
        subtract: Sequence[Any] = (),
    ) -> Closure:
        """Compare the reweighted sample with the alternative, inside the model's selection.

        Parameters
        ----------
        nominal, alternative, subtract
            As for `fit`. The training samples will do, since no event's factor comes from a classifier that saw it.
        observables
            Expressions to compare, beside every input of the model.
        categories
            Cuts by name. The comparison is made overall, by the number of objects, and in each of these.
        """
        from pyhf_neural.reweight.closure import closure

        sides = [[self.sample(nominal)], self._alternative(alternative, subtract)]
        method, training = self.settings.method.upper(), self.summary | {"notes": self.notes}
        return closure(self.factors, sides, observables, categories or {}, method, training, self.seed)
