"""A whole-event model: its training, and how it draws and weighs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import MAX_SLOTS
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.whole import EventSide
from pyhf_neural.learning.modelfile import restore, state_of
from pyhf_neural.learning.training import across_cores, device, isolated, seeded
from pyhf_neural.unfold.model import Draws, Model, Parts
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.table import FEWEST_ROWS, Simulation, pooled
from pyhf_neural.unfold.whole.calibration import GROUP, Traits, calibrate, group_size, uncalibrated
from pyhf_neural.unfold.whole.composition import Composition
from pyhf_neural.unfold.whole.descriptors import Descriptors, describe
from pyhf_neural.unfold.whole.posterior import EventPosterior, Shape
from pyhf_neural.unfold.whole.prior import Coded, EventPrior, Means, MomentFitter, Vocabulary
from pyhf_neural.unfold.whole.reading import read_events, read_training
from pyhf_neural.unfold.whole.tokens import Tokeniser

BLOCK = 8192, 32_768
# The seed of the simulation's own draws, which no user's draws share.
OWN_SEED = 2**40


@dataclass(frozen=True)
class EventDraws(Draws):
    """With each draw's descriptors, and each process's probability."""

    codes: Array
    membership: Array


def _own_draws(posterior: EventPosterior, descriptors: Descriptors, table: Simulation) -> tuple[Array, Array]:
    """The codes of GROUP draws of each reco event, and whether they pass the truth selection."""

    def draw(rows: Array) -> tuple[Array, Array]:
        content = posterior.draw(table.reco[rows], rows * MAX_SLOTS, GROUP, OWN_SEED)
        codes, passes = descriptors.codes(content), descriptors.side.passes(content)
        return codes.reshape(len(rows), GROUP, -1), passes.reshape(len(rows), GROUP)

    seen = np.flatnonzero(table.passes_reco)
    blocks = np.array_split(seen, -(-len(seen) * GROUP // BLOCK[1]))
    codes, passes = zip(*across_cores(draw, blocks, label=None), strict=True)
    return np.concatenate(codes), np.concatenate(passes)


def _traits(composition: Composition, codes: Array, passes: Array) -> Traits:
    membership, gain = composition(codes)
    return Traits(codes, membership.astype(np.float16), (gain * passes).astype(np.float16))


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
        cells = descriptors.indicators(descriptors.codes(descriptors.side.unpack(reco))).T @ weight.astype(float)
        return Means(*Means.sums(weight, self.posterior.tokeniser.outside(reco)), descriptors.basis.T @ cells)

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
        content, descriptors = self.posterior.draw(reco, keys, draws, seed), self.vocabulary.truth
        codes, passes = descriptors.codes(content), descriptors.side.passes(content)
        membership, gain = self.vocabulary.composition(codes)
        parts = descriptors.side.pack(content), passes, gain * passes, codes, membership
        return EventDraws(*(part.reshape(len(reco), draws, *part.shape[1:]) for part in parts))

    @isolated()
    def _correction(self, prior: EventPrior, group: int) -> Array:
        if group not in prior.corrections:
            traits = self.traits
            if not self._is_own(prior.table):
                own = _own_draws(self.posterior, self.vocabulary.truth, prior.table)
                traits = _traits(self.vocabulary.composition, *own)
            prior.corrections[group] = calibrate(prior, traits, group)
        return prior.corrections[group]

    def weigh(self, drawn: Draws, prior: Prior) -> Array:
        assert isinstance(drawn, EventDraws)
        assert isinstance(prior, EventPrior)
        group = group_size(drawn.gain.shape[1])
        correction = self._correction(prior, group)
        factor = np.exp(self.vocabulary.truth.evaluate(correction[:-1], drawn.codes) + correction[-1])
        return uncalibrated(prior, Traits(drawn.codes, drawn.membership, drawn.gain), group) * factor

    def checked(self, truth: Array) -> dict[str, Array]:
        descriptors = self.vocabulary.truth
        found = describe(descriptors.side, descriptors.leading, descriptors.side.unpack(truth))
        return {name: found[name][0] for name in descriptors.edges}

    def stored(self) -> tuple[Json, Parts]:
        vocabulary = self.vocabulary
        descriptors = {"truth": vocabulary.truth.to_json(), "reco": vocabulary.reco.to_json()}
        parts = {"network": state_of(self.posterior), "composition": state_of(vocabulary.composition)}
        parts |= {"coded": self.coded._asdict(), "traits": vars(self.traits)}
        return self.posterior.to_json() | {"descriptors": descriptors}, parts


def assemble(posterior: EventPosterior, table: Simulation, seed: int) -> EventModel:
    """Everything that is learnt after the posterior."""
    settings, rng = posterior.tokeniser.settings, torch.Generator(device()).manual_seed(seed)
    truth = Descriptors.learn(EventSide(settings, "truth"), table.truth)
    reco = Descriptors.learn(EventSide(settings, "reco"), table.reco[table.passes_reco])
    processes = int(table.process.max()) + 1
    with seeded(seed):
        composition = Composition(truth, processes).to(device())
    vocabulary = Vocabulary(truth, reco, composition, processes)
    coded, (codes, passes) = vocabulary.code(table), _own_draws(posterior, truth, table)
    if processes > 1:
        used = table.passes_reco & ~table.held_out
        composition.learn_processes(coded.truth[used], table.process[used], table.weight[used], rng)
    # A miss has no draws of its own, so it borrows its neighbour's and gives them no weight.
    used, place = ~table.held_out, np.maximum(np.cumsum(table.passes_reco) - 1, 0)[~table.held_out]
    below = (table.weight * table.passes_reco)[used, None] * passes[place]
    composition.learn_gain(coded.truth[used], codes[place], (table.weight * table.passes_truth)[used], below, rng)
    return EventModel(settings, table, posterior, vocabulary, coded, _traits(composition, codes, passes))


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
    truth, reco = (
        Descriptors.from_json(EventSide(settings, level), header["descriptors"][level]) for level in ("truth", "reco")
    )
    processes = len(header["processes"])
    with seeded(0):
        posterior = EventPosterior(Tokeniser.from_json(settings, header["tokeniser"]), Shape(**header["shape"]))
        composition = Composition(truth, processes)
    restore(posterior, parts["network"])
    restore(composition, parts["composition"])
    vocabulary = Vocabulary(truth, reco, composition.to(device()), processes)
    coded, traits = Coded(**parts["coded"]), Traits(**parts["traits"])
    return EventModel(settings, table, posterior.to(device()), vocabulary, coded, traits)
