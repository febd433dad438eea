"""A last correction to the draws' weights, so that the simulation closes when it is reweighted like the data.

The gain was learnt under the training's prior, and weights that are normalised over a few draws follow a new prior
only in part. Both leave a small gap between the reweighted simulation's draws and its truth. The correction
exp(phi(truth) . gamma) closes that gap in every descriptor, as far as the gap stands out from the simulation's noise.
"""

from dataclasses import dataclass

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.events.rows import Table
from pyhf_neural.unfold.model import shares
from pyhf_neural.unfold.table import Simulation
from pyhf_neural.unfold.whole.descriptors import Descriptors
from pyhf_neural.unfold.whole.prior import EventPrior, picked
from pyhf_neural.unfold.whole.shrinkage import Shrinkage, inverse

# Weights are normalised over at most this many draws, which is also how many of each simulated event are kept.
GROUP = 4
# The gap is measured on about this many events, and its noise on the second number of them.
GAP_ROWS, NOISE_ROWS = 40_000, 8000
WAVE_WIDTHS, FIRMNESS = (0.01, 0.005), 1.0
REACH = 1.0
NOISE_FLOOR, CAUTION = 1e-3, 0.5


@dataclass(frozen=True)
class Traits(Table):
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


def calibrate(
    descriptors: Descriptors,
    table: Simulation,
    codes: Array,
    weights: Array,
    traits: Traits,
    weighed_by: tuple[EventPrior, int] | None,
) -> Array:
    """gamma, with the log of an overall factor last, for a table with these truth `codes` and `weights`.

    `traits` are those of the draws of its reco events. `weighed_by` is the prior and the size of a group of draws, or
    None for the training's own prior.
    """
    rows, weight = picked(weights / weights.sum(), GAP_ROWS if weighed_by else len(table))
    seen, true = table.passes_reco[rows], weight * table.passes_truth[rows]
    kept = GROUP // weighed_by[1] * weighed_by[1] if weighed_by else GROUP
    traits = traits[(np.cumsum(table.passes_reco) - 1)[rows[seen]]]
    traits = Traits(*(each[:, :kept] for each in vars(traits).values()))
    drawn = weight[seen, None] * (
        uncalibrated(weighed_by[0], traits, weighed_by[1]) if weighed_by else traits.gain / np.float32(kept)
    )
    indicators = descriptors.indicators(traits.codes.reshape(drawn.size, -1))
    target = descriptors.basis.T @ (descriptors.indicators(codes[rows]).T @ true) / true.sum()

    # Each event's truth less its draws gives the noise, in the means' own terms.
    stride = -(-len(rows) // NOISE_ROWS)
    some, place = np.arange(0, len(rows), stride), np.cumsum(seen) - 1
    truth = descriptors.features(codes[rows[some]]) - target.astype(np.float32)
    difference = truth * (true[some, None] / true.sum()).astype(np.float32)
    spread = (truth.T @ difference).astype(float) / (true[some].sum() / true.sum())
    found = place[some[seen[some]]]
    for draw in range(kept):
        waves = descriptors.features(traits.codes[found, draw]) - target.astype(np.float32)
        difference[seen[some]] -= waves * (drawn[found, draw, None] / true.sum()).astype(np.float32)
    noise = (difference.T @ difference).astype(float) * (true @ true) / (true[some] @ true[some])
    noise += (CAUTION * spread + NOISE_FLOOR * np.eye(len(noise))) * (true @ true) / true.sum() ** 2
    weighted = spread @ inverse(noise)

    shrinkage = Shrinkage.of([each.shape[1] for each in descriptors.waves], WAVE_WIDTHS, 0, 1, FIRMNESS)
    gamma, strengths, fisher = np.zeros(len(target)), shrinkage.first_strengths, weighted @ spread
    corrected = drawn.ravel()
    for rounds in (5, 1):
        gap = target - descriptors.basis.T @ (indicators.T @ corrected.astype(np.float32)) / corrected.sum()
        gamma, _, strengths, _ = shrinkage.solve(fisher, weighted @ (gap + spread @ gamma), strengths, rounds)
        corrected = drawn.ravel() * np.exp(indicators @ (descriptors.basis @ gamma).astype(np.float32))
    # The yield is taken from all events, since picking some of them would add noise to it.
    fiducial = weights @ table.passes_truth / (weights @ table.passes_reco)
    return np.append(gamma, np.log(fiducial * weight[seen].sum() / corrected.sum()))
