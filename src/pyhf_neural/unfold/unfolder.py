"""The Unfolder: train, save, load and apply."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial, reduce
from operator import add
from typing import Any, Self

import numpy as np

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.jets import MAX_SLOTS, Jets, Side, columns
from pyhf_neural.events.sample import Chunk, Sample, as_sample
from pyhf_neural.learning.modelfile import load_model, restore, save_model, state_of
from pyhf_neural.learning.training import device, seeded
from pyhf_neural.parallel import portable
from pyhf_neural.results.response import Observable
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.unfold.measurement.counting import Counter
from pyhf_neural.unfold.measurement.spectra import Measurement
from pyhf_neural.unfold.model import Conditioning, Model
from pyhf_neural.unfold.moments import Moments
from pyhf_neural.unfold.pairs import Pairs, read_pairs
from pyhf_neural.unfold.training import learn_model

log = logging.getLogger(__name__)

MAX_DRAWS = 10_000
DRAWS_IN_MEMORY = 1_000_000


class Unfolder:
    """A conditional diffusion model of truth given reco.

    `settings` are the training keys of an analysis file's `unfolding` section: `truth`, `reco`, `features`,
    `truth_cut`, `reco_cut`, `match`, `smear`, `event`, `preset`, `moments` and `steps`.
    """

    def __init__(self, *, layout: str | None = None, seed: int = 0, **settings: Any) -> None:
        self.layout, self.seed = layout, seed
        self.settings = UnfolderSettings.parse(layout_of(layout).unfolding | settings)
        self.tree = layout_of(layout).tree
        self.weight = layout_of(layout).weight
        self.loss: list[float] = []
        self._trained: tuple[Model, Pairs] | None = None

    def __repr__(self) -> str:
        state = f"trained on {len(self.pairs):,} objects" if self._trained else "untrained"
        return f"Unfolder({', '.join(self.settings.kinds)}; {self.settings.preset} preset; {state})"

    def _state(self) -> tuple[Model, Pairs]:
        if self._trained is None:
            raise UserError("This Unfolder is not trained. Call fit(), or use Unfolder.load().")
        return self._trained

    @property
    def model(self) -> Model:
        return self._state()[0]

    @property
    def pairs(self) -> Pairs:
        return self._state()[1]

    def sample(self, events: Any, *, tree: str | None = None, weight: str | None = None) -> Sample:
        """Events in the training's layout. Recorded data have no generator weight, and then count once each."""
        sample = Sample(events, tree=tree, weight=weight) if tree else as_sample(events, tree=self.tree, weight=weight)
        use_weight = (
            sample is not events
            and weight is None
            and self.weight != "1"
            and self.weight is not None
            and sample.has([self.weight])
        )
        return sample.changed(weight=self.weight) if use_weight else sample

    def fit(self, *processes: Any) -> Self:
        """Train on simulated pairs: one process for a dedicated unfolder, several for a generalised one."""
        if not processes:
            raise UserError("Training needs at least one process.")
        samples = [self.sample(process) for process in processes]
        settings = Side(self.settings, "truth").resolved(samples[0]).settings
        if not settings.smear or samples[0].has([f"{prefix}_pt" for prefix in settings.reco.prefix]):
            settings = Side(settings, "reco").resolved(samples[0]).settings
        model, pairs, self.loss = learn_model(read_pairs(samples, settings, self.seed), settings, self.seed)
        self.settings, self._trained = settings, (model, pairs)
        self.tree, self.weight = samples[0].tree or self.tree, samples[0].weight
        return self

    def save(self, path: PathLike) -> None:
        header = {"settings": self.settings.model_dump(), "shape": self.model.shape}
        header |= {name: getattr(self, name) for name in ("seed", "tree", "weight", "loss")}
        parts = {"network": state_of(self.model), "pairs": asdict(self.pairs), **self.model.arrays()}
        save_model(path, "unfolder", header, parts)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header, parts = load_model(path, "unfolder")
        unfolder = cls(seed=header["seed"], **header["settings"])
        unfolder.tree, unfolder.weight, unfolder.loss = header["tree"], header["weight"], header["loss"]
        with seeded(0):
            model = Model(unfolder.settings, **header["shape"])
        restore(model, parts["network"])
        model.restore_arrays(parts)
        unfolder._trained = model.to(device()), Pairs(**parts["pairs"])
        return unfolder

    def reco(self, sample: Sample) -> Side:
        return Side(self.settings, "reco").resolved(sample)

    def condition(self, data: Any, *, background: Sequence[Any] = ()) -> Conditioning:
        """The moments of a whole data set, less its backgrounds. `concerns` lists how it is unlike the training."""
        parts: list[Moments] = []
        for sample in self._signed(data, background):
            side = self.reco(sample)
            parts += sample.map(partial(_moments, self.model, side), side.expressions, label="Taking moments")
        if not sum(part.sizes[0] for part in parts):
            raise UserError(f"{self.sample(data)} has no reco object.")
        with about(self.sample(data)):
            conditioning = self.model.condition(reduce(add, parts))
        for concern in conditioning.concerns:
            log.warning("%s: %s", self.sample(data), concern)
        return conditioning

    def _signed(self, data: Any, background: Sequence[Any]) -> list[Sample]:
        return [self.sample(data), *(sample.changed(scale=-sample.scale) for sample in map(self.sample, background))]

    def chunks(
        self, data: Any, *, draws: int = 8, seed: int = 0, conditioning: Conditioning | None = None
    ) -> Iterator[dict[str, Array]]:
        """As `unfold`, but piece by piece, for data that don't fit in memory."""
        if not 1 <= draws <= MAX_DRAWS:
            raise UserError(f"The number of draws must be between 1 and {MAX_DRAWS}, not {draws}.")
        sample = self.sample(data)
        side = self.reco(sample)
        job = partial(_unfolded, self.model, side, conditioning or self.condition(sample), draws, seed)
        for parts in sample.map(portable(job), side.expressions, label="Unfolding"):
            yield from parts

    def unfold(
        self, data: Any, *, draws: int = 8, seed: int = 0, conditioning: Conditioning | None = None
    ) -> dict[str, Array]:
        """One row per draw, of `entry`, `weight` and the features. The weights sum to the truth-level yield."""
        parts = list(self.chunks(data, draws=draws, seed=seed, conditioning=conditioning))
        if not parts:
            raise UserError(f"{self.sample(data)} has no reco object.")
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def spectrum(
        self,
        data: Any,
        axes: Any,
        *,
        cut: str | None = None,
        background: Sequence[Any] = (),
        variations: Mapping[str, Any] | None = None,
        draws: int = 16,
        seed: int = 0,
        conditioning: Conditioning | None = None,
    ) -> Spectrum:
        """The unfolded spectrum, with its covariance and the matrix A.

        `axes` is a hist axis named after its expression, a tuple of them, or a dict of several spectra. Each of
        `variations` is the data under a detector variation, or a pair of simulations (nominal, varied).
        """
        if draws % 2 or not 2 <= draws <= MAX_DRAWS:
            raise UserError(f"A spectrum needs an even number of draws, between 2 and {MAX_DRAWS}, not {draws}.")
        named = axes if isinstance(axes, Mapping) else {"spectrum": axes}
        observables = {name: Observable.of(each, cut) for name, each in named.items()}
        conditioning = conditioning or self.condition(data, background=background)

        def read(events: Any) -> Jets:
            sample = self.sample(events)
            return self.reco(sample).read(sample)

        measurement = Measurement(Counter(self.model, conditioning, list(observables.values()), draws), read, seed)
        spectrum = measurement.spectrum(list(observables), self._signed(data, background), variations or {}, self.pairs)
        provenance = {"seed": seed, "draws": draws, "training_seed": self.seed, "training_objects": len(self.pairs)}
        return replace(spectrum, tree=self.tree, provenance=provenance)


def _moments(model: Model, side: Side, chunk: Chunk) -> Moments:
    jets = side.jets([], chunk)
    return model.moments(jets.values, jets.weight)


def _unfolded(
    model: Model, side: Side, conditioning: Conditioning, draws: int, seed: int, chunk: Chunk
) -> Iterator[dict[str, Array]]:
    found, step = side.jets([], chunk), DRAWS_IN_MEMORY // draws
    for start in range(0, len(found), step):
        jets = found[start : start + step]
        drawn = model.draw(jets.values, jets.key, conditioning, draws, seed)
        features = columns(drawn.values.reshape(-1, jets.values.shape[1]), list(side.settings.kinds))
        yield {
            "entry": np.repeat(jets.key // MAX_SLOTS, draws),
            "weight": (jets.weight[:, None] * drawn.weights).ravel(),
            **features,
        }
