"""A whole-event model: its training, and how it draws and weighs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import MAX_SLOTS
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.whole import COUNTED, PT, EventSide
from pyhf_neural.learning.modelfile import restore, state_of
from pyhf_neural.learning.training import across_cores, device, isolated, seeded
from pyhf_neural.unfold.model import Draws, Model, Parts
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.table import FEWEST_ROWS, Simulation, pooled
from pyhf_neural.unfold.whole.calibration import GROUP, Traits, calibrate, group_size, polish, uncalibrated
from pyhf_neural.unfold.whole.composition import Composition
from pyhf_neural.unfold.whole.descriptors import Descriptors
from pyhf_neural.unfold.whole.observables import describe, single_quantities
from pyhf_neural.unfold.whole.posterior import EventPosterior, Shape
from pyhf_neural.unfold.whole.prior import Coded, EventPrior, Means, MomentFitter, Vocabulary, blur_of
from pyhf_neural.unfold.whole.reading import read_events, read_training
from pyhf_neural.unfold.whole.tokens import Tokeniser

BLOCK = 8192, 32_768
# The seed of the simulation's own draws, which no user's draws share.
OWN_SEED = 2**40
# Data have a tighter skim than the training if no object is within SOFTEST of the margin, where so many are expected.
SOFTEST, PLAINLY_MISSING = 1.3, 25
LEVELS = {"truth": "truth", "fiducial": "truth", "reco": "reco"}


@dataclass(frozen=True)
class EventDraws(Draws):
    """With the rest of each draw's `Traits`."""

    loose: Array
    codes: Array
    membership: Array


def _own_draws(posterior: EventPosterior, truth: Descriptors, fiducial: Descriptors, table: Simulation) -> Traits:
    """GROUP draws of each reco event, with no process yet, and a gain of 1 where they pass the truth selection."""

    def draw(rows: Array) -> Traits:
        content = posterior.draw(table.reco[rows], rows * MAX_SLOTS, GROUP, OWN_SEED)
        parts = truth.codes(content), fiducial.codes(content), np.ones((len(content), 0)), truth.side.passes(content)
        return Traits(*(part.reshape(len(rows), GROUP, *part.shape[1:]) for part in parts))

    seen = np.flatnonzero(table.passes_reco)
    return Traits.concatenate(across_cores(draw, np.array_split(seen, -(-len(seen) // BLOCK[0]))))


def _completed(traits: Traits, composition: Composition) -> Traits:
    return replace(
        traits, membership=composition.membership(traits.loose), gain=traits.gain * composition.gains(traits.codes)
    )


@dataclass(frozen=True)
class EventModel(Model):
    """`coded` describes the simulation, and `traits` the draws of its reco events."""

    settings: UnfolderSettings
    simulation: Simulation
    posterior: EventPosterior
    vocabulary: Vocabulary
    coded: Coded
    traits: Traits
    block = BLOCK

    def read_simulation(self, sample: Sample) -> Simulation:
        return read_events(sample, self.settings)

    def summarise(self, reco: Array, weight: Array) -> Means:
        descriptors = self.vocabulary.reco
        cells = descriptors.indicators(descriptors.of(reco)).T @ weight.astype(float)
        return Means(
            *Means.sums(weight, self.posterior.tokeniser.outside(reco)),
            descriptors.basis.T @ cells,
            self._softest(reco).sum(axis=0),
        )

    def _softest(self, reco: Array) -> Array:
        """(events, collections): the number of objects that fail their cut, and lie just above the margin."""
        blocks, counts = self.vocabulary.reco.side.unpack(reco).objects, []
        for name, collection in self.settings.collections.items():
            pt, limit = blocks[name][..., PT], SOFTEST * collection.margin.pt if collection.margin else 0
            counts.append(((pt > 0) & (pt < limit) & (blocks[name][..., COUNTED] == 0)).sum(axis=1))
        return np.column_stack(counts)

    def check_data(self, prior: Prior) -> None:
        summary, seen = prior.summary, self.simulation.passes_reco
        assert isinstance(summary, Means)
        expected = prior.weights[seen] @ self._softest(self.simulation.reco[seen]) * summary.effective / summary.total
        collections = self.settings.collections.items()
        for (name, collection), found, usual in zip(collections, summary.softest, expected, strict=True):
            if collection.margin and not found and usual > PLAINLY_MISSING:
                raise UserError(
                    f"The model reads '{name}' objects from {collection.margin.pt:.3g} GeV, even those that fail their "
                    f"cut, but the data hold none so soft, where about {usual:.0f} are expected. Keep the same "
                    "objects in both, or train with the data's threshold as the collection's reco_cut."
                )

    @cached_property
    def _fitter(self) -> MomentFitter:
        return MomentFitter(self.vocabulary, self.simulation, self.coded)

    def _is_own(self, table: Simulation) -> bool:
        return table.truth is self.simulation.truth

    def _fit_prior(self, summary: Summary, table: Simulation, start: Prior | None) -> EventPrior:
        assert isinstance(summary, Means)
        if table is self.simulation:
            fitter = self._fitter
        else:
            coded = self.coded if self._is_own(table) else self.vocabulary.code(table)
            fitter = MomentFitter(self.vocabulary, table, coded)
        return fitter.fit(summary, start.solution if isinstance(start, EventPrior) else None)

    def _draw(self, reco: Array, keys: Array, draws: int, seed: int, prior: Prior) -> EventDraws:
        content, vocabulary = self.posterior.draw(reco, keys, draws, seed), self.vocabulary
        loose, codes, side = vocabulary.truth.codes(content), vocabulary.fiducial.codes(content), vocabulary.truth.side
        passes, composition = side.passes(content), vocabulary.composition
        parts = (
            side.pack(content),
            passes,
            passes * composition.gains(codes),
            loose,
            codes,
            composition.membership(loose),
        )
        return EventDraws(*(part.reshape(len(reco), draws, *part.shape[1:]) for part in parts))

    @isolated()
    def _correction(self, prior: EventPrior, group: int) -> Array:
        if group not in prior.corrections:
            traits, vocabulary = self.traits, self.vocabulary
            if not self._is_own(prior.table):
                own = _own_draws(self.posterior, vocabulary.truth, vocabulary.fiducial, prior.table)
                traits = _completed(own, vocabulary.composition)
            prior.corrections[group] = calibrate(prior, traits, group)
        return prior.corrections[group]

    def weigh(self, drawn: Draws, prior: Prior) -> Array:
        assert isinstance(drawn, EventDraws)
        assert isinstance(prior, EventPrior)
        group = group_size(drawn.gain.shape[1])
        factor = self.vocabulary.fiducial.factor(self._correction(prior, group), drawn.codes)
        return uncalibrated(prior, Traits(drawn.loose, drawn.codes, drawn.membership, drawn.gain), group) * factor

    def checked(self, truth: Array) -> dict[str, Array]:
        # Not the masses and balances of several objects, which can be exact constraints that no sampler matches.
        side = self.vocabulary.fiducial.side
        return single_quantities(side, self.vocabulary.fiducial.leading, side.unpack(truth))

    def described(self, truth: Array) -> dict[str, Array]:
        descriptors = self.vocabulary.fiducial
        found = describe(descriptors.side, descriptors.leading, descriptors.side.unpack(truth))
        return {name: found[name][0] for name in descriptors.edges}

    def stored(self) -> tuple[Json, Parts]:
        vocabulary = self.vocabulary
        descriptors = {name: getattr(vocabulary, name).to_json() for name in LEVELS}
        parts = {"network": state_of(self.posterior), "composition": state_of(vocabulary.composition)}
        parts |= {"coded": self.coded._asdict(), "traits": vars(self.traits), "prior": {"blur": vocabulary.blur}}
        return self.posterior.to_json() | {"descriptors": descriptors}, parts


def assemble(posterior: EventPosterior, table: Simulation, seed: int) -> EventModel:
    """Everything that is learnt after the posterior."""
    sides, rng = (posterior.tokeniser.truth, posterior.tokeniser.reco), torch.Generator(device()).manual_seed(seed)
    truth, fiducial = (Descriptors.learn(sides[0], table.truth, loose=loose) for loose in (True, False))
    reco, processes = (
        Descriptors.learn(sides[1], table.reco[table.passes_reco], loose=True),
        int(table.process.max()) + 1,
    )
    with seeded(seed):
        composition = Composition(truth, fiducial, processes).to(device())
    own = _own_draws(posterior, truth, fiducial, table)
    vocabulary = Vocabulary(truth, fiducial, reco, composition, processes, blur_of(truth, own.loose))
    coded, used = vocabulary.code(table), ~table.held_out
    if processes > 1:
        rows = table.passes_reco & used
        composition.learn_processes(coded.truth[rows], table.process[rows], table.weight[rows], rng)
    rows = table.passes_truth & used
    composition.learn_efficiency(coded.fiducial[rows], table.passes_reco[rows], table.weight[rows], rng)
    composition.polish[:] = torch.from_numpy(polish(fiducial, table, coded.fiducial, _completed(own, composition)))
    return EventModel(posterior.tokeniser.settings, table, posterior, vocabulary, coded, _completed(own, composition))


def learn_events(samples: Sequence[Sample], settings: UnfolderSettings, seed: int) -> tuple[EventModel, list[float]]:
    """The model, and its diffusion's loss curve."""
    tables, settings = read_training(samples, settings)
    table = pooled(tables, [str(sample) for sample in samples], seed)
    if (both := (table.passes_truth & table.passes_reco).sum()) < FEWEST_ROWS:
        raise UserError(
            f"{both} events pass the selection at both levels, and training needs {FEWEST_ROWS}. "
            f"{table.passes_truth.sum()} pass at truth level and {table.passes_reco.sum()} at detector level."
        )
    seen = table[table.passes_reco]
    tokeniser, used = Tokeniser.learn(settings, seen.truth, seen.reco), seen[~seen.held_out]
    with seeded(seed):
        posterior = EventPosterior(tokeniser, Shape.for_events(len(used))).to(device())
    rng = torch.Generator(device()).manual_seed(seed)
    curve = posterior.learn(used.truth, used.reco, used.weight, settings.steps, rng)
    return assemble(posterior, table, seed), curve


def load_events(settings: UnfolderSettings, table: Simulation, header: Json, parts: Parts) -> EventModel:
    truth, fiducial, reco = (
        Descriptors.from_json(EventSide(settings, level), header["descriptors"][name]) for name, level in LEVELS.items()
    )
    processes = len(header["processes"])
    with seeded(0):
        posterior = EventPosterior(Tokeniser.from_json(settings, header["tokeniser"]), Shape(**header["shape"]))
        composition = Composition(truth, fiducial, processes)
    restore(posterior, parts["network"])
    restore(composition, parts["composition"])
    vocabulary = Vocabulary(truth, fiducial, reco, composition.to(device()), processes, parts["prior"]["blur"])
    coded, traits = Coded(**parts["coded"]), Traits(**parts["traits"])
    return EventModel(settings, table, posterior.to(device()), vocabulary, coded, traits)
