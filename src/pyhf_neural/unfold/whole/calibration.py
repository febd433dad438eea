"""Corrections to the draws' weights, so that the simulation closes: as it is, and when it is reweighted like the data.

The posterior has flaws, and weights that are normalised over a few draws follow a new prior only in part. Both leave a
small gap between the simulation's draws and its truth. The correction exp(phi(truth) . gamma) closes that gap in every
fiducial descriptor, as far as the gap stands out from the simulation's noise.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.events.rows import RowArrays
from pyhf_neural.unfold.model import shares
from pyhf_neural.unfold.table import Simulation
from pyhf_neural.unfold.whole.descriptors import CODES, Descriptors
from pyhf_neural.unfold.whole.prior import EventPrior, picked
from pyhf_neural.unfold.whole.shrinkage import Shrinkage, inverse

log = logging.getLogger(__name__)

# Weights are normalised over at most this many draws, which is also how many of each simulated event are kept.
GROUP = 4
# The gap is measured on about this many events, and its noise on the second number of them.
GAP_ROWS, NOISE_ROWS = 40_000, 8000
# The constants below were tuned on a validation process, and on training processes that were left out in turn.
# The expected size of an observable's smooth and fine waves in the correction.
WAVE_WIDTHS, FIRMNESS = (0.01, 0.005), 1.0
# The prior changes a draw's log weight by at most this within its event. Larger ratios belong to rare responses, such
# as a hard jet that is missed, whose rates depend on the process in ways that no weight of the truth can follow.
REACH = 1.5
# A gap's variance is raised by CAUTION times that of an independent sample, since a few large weights can dominate it.
NOISE_FLOOR, CAUTION = 1e-3, 0.8
# The reweighted simulation's yield and the draws' own count equally when the former has this effective size. Data say
# nothing of missed events, so the weights of those are an extrapolation, and the further the fewer events remain.
YIELD_EVENTS = 15_000
# To move more than this share of the draws, an observable would need weights that spoil all the others.
LARGEST_GAP = 0.2
# Newton steps change the draws' log weights by at most LARGEST_STEP, as a root mean square.
MOST_STEPS, LARGEST_STEP, SETTLED = 5, 0.3, 0.05


@dataclass(frozen=True)
class Traits(RowArrays):
    """What is needed to weigh draws, as (events, draws, ...): their loose and fiducial codes, each process's
    probability, and the gain, which is 0 outside the truth selection."""

    loose: Array
    codes: Array
    membership: Array
    gain: Array


def group_size(draws: int) -> int:
    return max(size for size in range(1, GROUP + 1) if draws % size == 0)


def uncalibrated(prior: EventPrior, traits: Traits, group: int) -> Array:
    """Bayes' theorem within each group of an event's draws, times the gain."""
    events, draws = traits.gain.shape
    log_weight = prior.log_weight(traits.loose, traits.membership).reshape(events, draws // group, group)
    log_weight = REACH * np.tanh((log_weight - log_weight.mean(axis=-1, keepdims=True)) / REACH)
    return traits.gain * shares(log_weight).reshape(events, draws) * (group / draws)


@dataclass(frozen=True)
class TruthAndDraws:
    """Simulated events' fiducial truth beside their own draws. `true` and `drawn` are weights, with `true` adding up
    to 1. `seen` marks the events that have draws, and `draws` is (those events, draws, columns)."""

    descriptors: Descriptors
    truth: Array
    true: Array
    seen: Array
    draws: Array
    drawn: Array

    @cached_property
    def _indicators(self) -> sparse.csr_array:
        return self.descriptors.indicators(self.draws.reshape(self.drawn.size, -1))

    @cached_property
    def _true_cells(self) -> Array:
        return self.descriptors.indicators(self.truth).T @ self.true

    @cached_property
    def out_of_reach(self) -> Array:
        """The observables whose truth lies where too few draws do, such as an exact momentum balance."""
        drawn = self._indicators.T @ (self.drawn.ravel() / self.drawn.sum()).astype(np.float32)
        apart = abs(self._true_cells - drawn).reshape(len(self.descriptors.edges), -1).sum(axis=1) / 2
        # Sampling alone sets two histograms apart by less than the root of bins over events.
        noise = np.sqrt(CODES * (self.true @ self.true))
        return apart / np.array(list(self.descriptors.widths.values())) > LARGEST_GAP + noise

    def _covariances(self, target: Array) -> tuple[Array, Array]:
        """That of the waves over events, and that of the gap in their means, from each event's truth less its draws."""
        some = np.arange(0, len(self.true), -(-len(self.true) // NOISE_ROWS))
        true, seen, centre = self.true[some].astype(np.float32), self.seen[some], target.astype(np.float32)
        truth, found = self.descriptors.features(self.truth[some]) - centre, (np.cumsum(self.seen) - 1)[some[seen]]
        difference = truth * true[:, None]
        truth *= np.sqrt(abs(true) / abs(true).sum())[:, None]
        for codes, weight in zip(self.draws[found].swapaxes(0, 1), self.drawn[found].T, strict=True):
            difference[seen] -= (self.descriptors.features(codes) - centre) * weight[:, None].astype(np.float32)
        spread = (truth.T @ truth).astype(float) + NOISE_FLOOR * np.eye(len(target))
        return spread, ((difference.T @ difference) / (true @ true) + CAUTION * spread) * (self.true @ self.true)

    def correction(self, total: float) -> Array:
        """gamma, and last the log of the factor that makes the draws' weights add up to `total`."""
        counts = [waves.shape[1] for waves in self.descriptors.waves]
        basis, used = self.descriptors.basis, np.repeat(~self.out_of_reach, counts)
        target, shrinkage = basis.T @ self._true_cells, Shrinkage.of(counts, WAVE_WIDTHS, 0, 1, FIRMNESS)
        # A wave that is not used gets no derivative and no correlation, so it stays at 0 and pulls on no other.
        spread, noise = (matrix * np.outer(used, used) for matrix in self._covariances(target))
        weighted = spread @ inverse(noise + np.diag(~used))
        gamma, strengths, fisher = np.zeros(len(target)), shrinkage.first_strengths, weighted @ spread
        weight, rounds = self.drawn.ravel().astype(float), 5
        for _ in range(MOST_STEPS):
            gap = target - basis.T @ (self._indicators.T @ (weight / weight.sum()).astype(np.float32))
            solution = shrinkage.solve(fisher, weighted @ (gap + spread @ gamma), strengths, rounds)
            change = self._indicators @ (basis @ (solution.theta - gamma)).astype(np.float32)
            size = float(np.sqrt(np.cov(change, aweights=abs(weight), ddof=0)))
            length = min(1, LARGEST_STEP / (size + 1e-12))
            gamma, weight = gamma + length * (solution.theta - gamma), weight * np.exp(length * change)
            strengths, rounds = solution.strengths, 1
            if size < SETTLED:
                break
        return np.append(gamma, np.log(total / weight.sum()))


def polish(descriptors: Descriptors, table: Simulation, codes: Array, traits: Traits) -> Array:
    """The correction under the training's own prior, from the rows that are not held out.

    `codes` are the table's fiducial ones, and `traits` those of the draws of its reco events.
    """
    weight = table.weight * ~table.held_out / (table.weight @ (table.passes_truth & ~table.held_out))
    drawn = weight[table.passes_reco, None] * traits.gain / GROUP
    comparison = TruthAndDraws(descriptors, codes, weight * table.passes_truth, table.passes_reco, traits.codes, drawn)
    if sharp := list(compress(descriptors.edges, comparison.out_of_reach)):
        log.warning(
            "The simulated truth is sharper than the draws in: %s. Take these from a spectrum, which corrects for "
            "that, and not from the draws themselves.",
            "; ".join(sharp),
        )
    return comparison.correction(1)


def calibrate(prior: EventPrior, traits: Traits, group: int) -> Array:
    """The correction under a data set's prior. `traits` are those of the draws of the prior's own reco events."""
    table, shares_of_all = prior.table, prior.weights / (prior.weights @ prior.table.passes_truth)
    rows, weight = picked(shares_of_all, GAP_ROWS)
    seen, true = table.passes_reco[rows], weight * table.passes_truth[rows]
    traits = traits[(np.cumsum(table.passes_reco) - 1)[rows[seen]]]
    traits = Traits(*(each[:, : GROUP // group * group] for each in vars(traits).values()))
    drawn = weight[seen, None] / true.sum() * uncalibrated(prior, traits, group)
    # The simulation's yield is taken from all events, since picking some of them would add noise to it.
    simulated = weight[seen].sum() / true.sum() / (shares_of_all @ table.passes_reco)
    trust = 1 / (1 + YIELD_EVENTS * (shares_of_all @ shares_of_all) / shares_of_all.sum() ** 2)
    codes, descriptors = prior.coded.fiducial[rows], prior.vocabulary.fiducial
    comparison = TruthAndDraws(descriptors, codes, true / true.sum(), seen, traits.codes, drawn)
    return comparison.correction(simulated**trust * drawn.sum() ** (1 - trust))
