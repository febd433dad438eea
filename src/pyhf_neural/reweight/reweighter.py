"""The Reweighter: train, save, load and apply."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.histograms import Binning
from pyhf_neural.events.objects import infer, resolve
from pyhf_neural.events.sample import Chunk, Sample, as_sample
from pyhf_neural.learning.modelfile import load_model, restore, save_model, state_of
from pyhf_neural.learning.training import across_cores, device, isolated
from pyhf_neural.results.closure import Closure
from pyhf_neural.results.variation import Variation
from pyhf_neural.reweight.calibration import SIGNIFICANT, Ratio, calibrate
from pyhf_neural.reweight.closure import closure
from pyhf_neural.reweight.deepsets import DeepSets
from pyhf_neural.reweight.learner import BLOCK, Labelled, Learner
from pyhf_neural.reweight.slots import Slots, read_tables
from pyhf_neural.reweight.templates import Template, variations
from pyhf_neural.reweight.trees import MISSING, Trees

log = logging.getLogger(__name__)

FEWEST_EVENTS = 200
CLOSURE_EVENTS = 300_000


@dataclass(frozen=True)
class Factors:
    """A Ratio as a Sample's `factor`."""

    ratio: Ratio
    scale: float = 1.0

    @property
    def expressions(self) -> list[str]:
        return self.ratio.learner.expressions

    def of(self, inputs: Array) -> Array:
        blocks = torch.as_tensor(inputs, device=self.ratio.root.device).split(BLOCK)
        return self.scale * torch.cat(across_cores(self.ratio, blocks)).double().cpu().numpy()

    def __call__(self, chunk: Chunk) -> Array:
        return self.of(self.ratio.learner.read(chunk))

    def counted(self, chunk: Chunk) -> tuple[Array, int]:
        inputs = self.ratio.learner.read(chunk)
        return self.of(inputs), int(self.ratio.learner.outside(inputs).sum())


class Reweighter(Shown):
    """Learns the per-event factors that turn a nominal sample into an alternative one.

    `objects` and `layout` say where the four-vectors are, as in an analysis file; without either, every
    prefix with a pT branch is a collection. `settings` are `method`, `preset`, `observables` and `steps`.
    """

    def __init__(
        self, objects: Mapping[str, Any] | None = None, *, layout: str | None = None, seed: int = 0, **settings: Any
    ) -> None:
        self.layout, self.settings, self.seed = layout_of(layout, objects), ReweighterSettings.parse(settings), seed
        self.summary: Json = {}
        self._ratio: Ratio | None = None

    @property
    def ratio(self) -> Ratio:
        if self._ratio is None:
            raise UserError("This Reweighter is not trained. Call fit(), or use Reweighter.load().")
        return self._ratio

    @property
    def yield_ratio(self) -> float:
        """The alternative's sum of weights over the nominal's. The factors leave it out."""
        return self.summary["yield_ratio"]

    def table(self) -> Table:
        rows = [
            (name.replace("_", " "), value) for name, value in self.summary.items() if isinstance(value, float | int)
        ]
        return Table(
            f"Reweighter ({self.settings.method}, {self.settings.preset})" + ("" if rows else ", untrained"),
            ["quantity", "value"],
            rows,
        )

    def sample(self, events: Any) -> Sample:
        return as_sample(events, tree=self.layout.tree, weight=self.layout.weight)

    def _read(self, samples: list[Sample]) -> tuple[Learner, list[Array], list[Array]]:
        """The untrained learner, and each sample's inputs and weights."""
        learner: Learner
        if self.settings.method == "bdt":
            learner = Trees(self.settings.observables, "event" if all(s.has(["event"]) for s in samples) else None)
            read, wanted = learner.read, learner.expressions
        else:
            with about(samples[0]):
                specs = self.layout.objects or infer(samples[0].branches)
                specs = {name: resolve(spec, samples[0].branches) for name, spec in specs.items()}
            read, wanted = partial(read_tables, specs), [text for spec in specs.values() for text in spec.expressions]  # type: ignore[assignment]
        chunks = [
            list(sample.map(lambda chunk: (read(chunk), chunk.weight), wanted, label="Reading")) for sample in samples
        ]
        weights = [np.concatenate([np.zeros(0), *(weight for _, weight in parts)]) for parts in chunks]
        for sample, weight in zip(samples, weights, strict=True):
            if (effective := _effective(weight) if weight.sum() > 0 else 0) < FEWEST_EVENTS:
                raise UserError(
                    f"{sample} has {len(weight)} events, which with their weights count as {effective:.0f}. "
                    f"Training needs at least {FEWEST_EVENTS}."
                )
        tables: list[list[Any]] = [[table for table, _ in parts] for parts in chunks]
        if self.settings.method == "dsnn":
            slots = Slots.learn(specs, tables[0] + tables[1])
            tables = [[slots.join(table) for table in parts] for parts in tables]
            learner = DeepSets(slots, self.settings.preset == "paper")
        return learner, [np.concatenate(parts) for parts in tables], weights

    @isolated()
    def fit(self, nominal: Any, alternative: Any) -> Self:
        samples = [self.sample(nominal), self.sample(alternative)]
        learner, inputs, weights = self._read(samples)
        label = np.arange(sum(map(len, weights))) >= len(weights[0])
        scaled = np.concatenate([weight * (_effective(weight) / weight.sum()) for weight in weights])
        data = Labelled(*map(torch.from_numpy, (np.concatenate(inputs), label, scaled)))
        scores, curves = learner.learn(data, self.settings.steps, self.seed)
        ratio, factors, significance = calibrate(learner, scores, data)
        self._ratio = ratio.eval().to(device())
        self.layout = self.layout.model_copy(
            update={"tree": samples[0].tree or self.layout.tree, "weight": samples[0].weight}
        )

        on_nominal, on_alternative = np.split(factors.double().numpy(), [len(weights[0])])
        beyond = on_alternative >= np.partition(on_nominal, -3)[-3]
        self.summary = {
            "yield_ratio": weights[1].sum() / weights[0].sum(),
            "nominal_events": len(weights[0]),
            "alternative_events": len(weights[1]),
            "significance": significance,
            "factor_spread": float(on_nominal.std()),
            "effective_fraction": _effective(weights[0] * on_nominal) / _effective(weights[0]),
            "uncovered_fraction": weights[1][beyond].sum() / weights[1].sum() if on_nominal.std() > 0 else 0.0,
            "curves": curves,
        }
        for note in self.notes:
            log.warning("%s", note)
        return self

    @property
    def notes(self) -> list[str]:
        """What a reviewer should be told about the training."""
        summary, notes = self.summary, []
        if summary["significance"] <= SIGNIFICANT:
            notes.append(f"No difference in shape was found between the samples ({summary['significance']:.1f} sigma).")
        if summary["uncovered_fraction"] > 0.01:
            notes.append(
                f"{summary['uncovered_fraction']:.1%} of the alternative lies where the nominal sample has no events, "
                f"and no factor can reach it. The effective size falls to {summary['effective_fraction']:.1%}."
            )
        return notes

    def save(self, path: PathLike) -> None:
        header = {"settings": self.settings.model_dump(), "seed": self.seed, "summary": self.summary}
        header |= {"tree": self.layout.tree, "weight": self.layout.weight, "learner": self.ratio.learner.header()}
        save_model(path, "reweighter", header, {"ratio": state_of(self.ratio)})

    @classmethod
    @isolated()
    def load(cls, path: PathLike) -> Self:
        header, parts = load_model(path, "reweighter")
        reweighter, state = cls(seed=header["seed"], **header["settings"]), parts["ratio"]
        learner = (Trees if reweighter.settings.method == "bdt" else DeepSets)(**header["learner"])
        ratio = Ratio(learner, len(state["root"]))
        restore(ratio, state)
        reweighter._ratio, reweighter.summary = ratio.to(device()), header["summary"]
        objects = learner.slots.specs if isinstance(learner, DeepSets) else {}
        reweighter.layout = reweighter.layout.model_copy(
            update={"tree": header["tree"], "weight": header["weight"], "objects": objects}
        )
        return reweighter

    def chunks(self, events: Any) -> Iterator[Array]:
        """As calling the reweighter, but piece by piece."""
        factors, outside = Factors(self.ratio), 0
        sample = as_sample(events, tree=self.layout.tree, weight="1").changed(weight="1", factor=None)
        for part, count in sample.map(factors.counted, factors.expressions, label="Reweighting"):
            outside += count
            yield part
        if outside:
            log.info("%d event(s) lie beyond the training range. Their factors are bounded.", outside)

    def __call__(self, events: Any) -> Array:
        """One factor per event. It multiplies the event's weight, and averages to 1 on the nominal training sample."""
        return np.concatenate([np.zeros(0), *self.chunks(events)])

    def inputs(self, events: Any) -> Array:
        """What the classifier reads. For the DSNN, that is the ONNX model's input: (events, slots, features)."""
        learner, sample = self.ratio.learner, as_sample(events, tree=self.layout.tree, weight="1")
        return np.concatenate(list(sample.map(learner.read, learner.expressions, label="Reading")))

    def reweighted(self, events: Any) -> Sample:
        """The sample with the full effect applied to its weights: the factors, times `yield_ratio`."""
        return self.sample(events).changed(factor=Factors(self.ratio, self.yield_ratio))

    def variation(
        self, nominal: Any, axis: Any, *, cut: str | None = None, category: str | None = None, alternative: Any = None
    ) -> Variation:
        """The templates of the observable that `axis` is named after, for the events that pass `cut`.

        With `category`, only events that pass it are reweighted. With `alternative`, closure is tested too.
        """
        return self.variations(nominal, {"": Template(Binning(axis, cut), category)}, alternative=alternative)[""]

    def variations(
        self, nominal: Any, templates: Mapping[str, Template], *, alternative: Any = None
    ) -> dict[str, Variation]:
        target = None if alternative is None else self.sample(alternative)
        return variations(self.ratio, self.yield_ratio, self.sample(nominal), templates, target)

    def closure(
        self,
        nominal: Any,
        alternative: Any,
        *,
        observables: Sequence[str] = (),
        categories: Mapping[str, str] | None = None,
    ) -> Closure:
        """Compare every input and the given observables, overall, by object count and in the given categories."""
        factors, learner, cuts = Factors(self.ratio), self.ratio.learner, dict(categories or {})

        def columns(chunk: Chunk) -> tuple[Array, ...]:
            values = [chunk.values(text, absent=MISSING) for text in observables]
            return learner.read(chunk), chunk.weight, *values, *(chunk.passes(cut) for cut in cuts.values())

        wanted = [*learner.expressions, *observables, *cuts.values()]
        parts = [
            list(self.sample(events).thinned(CLOSURE_EVENTS).map(columns, wanted, label="Reading"))
            for events in (nominal, alternative)
        ]
        if not all(parts):
            raise UserError("Closure needs events in both samples.")
        inputs, weight, *rest = map(np.concatenate, zip(*parts[0], *parts[1], strict=True))
        label = np.arange(len(weight)) >= sum(len(part[1]) for part in parts[0])
        named = {
            text: np.where(values == MISSING, np.nan, values) for text, values in zip(observables, rest, strict=False)
        }
        inside = learner.categories(inputs) | dict(zip(cuts, rest[len(observables) :], strict=True))
        method = self.settings.method.upper()
        training = self.summary | {"notes": self.notes}
        return closure(
            method, named | learner.named_inputs(inputs), inside, label, weight, factors.of(inputs), training, self.seed
        )


def _effective(weight: Array) -> float:
    return float(weight.sum() ** 2 / (weight**2).sum())
