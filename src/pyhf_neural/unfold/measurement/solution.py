"""The unfolded values of a data set, and every source of their covariance that needs no varied sample."""

from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import modes, widths
from pyhf_neural.results.budget import STATISTICAL, agreement
from pyhf_neural.results.spectrum import FEWEST_ENTRIES
from pyhf_neural.unfold.measurement import unresolved
from pyhf_neural.unfold.measurement.counting import Tally, summed
from pyhf_neural.unfold.measurement.reference import Weighted
from pyhf_neural.unfold.measurement.unfamiliar import response_modes

# Overtraining becomes an uncertainty once it is this unlikely to be noise: three standard deviations.
OVERTRAINED = 0.0027


class Solution(NamedTuple):
    """`entries` is each bin's effective count, as observed or as the reweighted simulation expects it."""

    values: Array
    sources: dict[str, Array]
    entries: Array

    @property
    def covariance(self) -> Array:
        return np.sum(list(self.sources.values()), axis=0)


def solve(weighted: Weighted, data: Tally, backgrounds: list[Tally], event_weight: float) -> Solution:
    """values = sum over data of n_e + sum over the simulation of w (t - n).

    The second sum cancels whatever the networks and the corrections for fakes and misses get wrong on simulation that
    looks like the data. `backgrounds` have negative weights, and `event_weight` is the data's sum w^2 / sum w.
    """
    total, simulation = summed([data, *backgrounds]), weighted.about_folded(weighted.weights)[1]
    expected = weighted.squares(np.sqrt(abs(weighted.weights) * event_weight))
    observed_entries, expected_entries = entries(data.frozen, data.poisson), expected_entries_of(weighted, event_weight)
    # A sparse bin that fluctuates down would claim too small a variance, and an empty one none at all.
    floor = np.maximum(expected.diagonal(), event_weight**2) * (observed_entries < FEWEST_ENTRIES)
    # Beyond its noise about A, the finite simulation also makes the prior's own spectrum fluctuate.
    noisy_prior = unresolved.positive_part(weighted.about_truth(weighted.weights)[1] - simulation, widths(simulation))
    sources = {
        "data": data.squares - data.sampling + np.diag(np.maximum(floor - data.squares.diagonal(), 0)),
        "sampling": data.sampling,
        "background": total.squares - data.squares,
        "simulation": simulation,
        "training": _training(weighted, total),
        "process": _process(weighted) + _unfamiliar(weighted),
        "prior": unresolved.open_directions(weighted) + unresolved.narrow_structure(weighted, total) + noisy_prior,
    }
    other = np.sum([part for name, part in sources.items() if name not in STATISTICAL], axis=0)
    sources["prior"] += unresolved.graininess(weighted, event_weight, sources["data"] + sources["sampling"], other)
    return Solution(total.frozen + weighted.correction, sources, np.maximum(observed_entries, expected_entries))


def entries(values: Array, variances: Array) -> Array:
    return np.divide(np.maximum(values, 0) ** 2, variances, out=np.zeros(len(values)), where=variances > 0)


def expected_entries_of(weighted: Weighted, event_weight: float) -> Array:
    """The number of data entries that the reweighted simulation expects in each truth bin."""
    return np.maximum((weighted.weights * weighted.table.passes_reco) @ weighted.true, 0) / event_weight


def overtraining(weighted: Weighted) -> tuple[Array, Array, Array] | None:
    """How much better the networks unfold the rows that they were trained on than those held out.

    Returns the difference, its covariance, and the held-out rows' effective entries by bin. None without such rows.
    """
    weights, held = weighted.weights, weighted.table.held_out
    if min(weights[held].sum(), weights[~held].sum()) <= 0:
        return None
    own, other = (weights * rows * weights.sum() / weights[rows].sum() for rows in (held, ~held))
    difference, covariance = weighted.about_truth(own - other)
    return difference, covariance, entries(own @ weighted.true, own**2 @ weighted.true)


def _training(weighted: Weighted, data: Tally) -> Array:
    """The networks' flaws cancel between data and simulation, except on the difference between those two.

    Another training has other flaws of the same size, so the shift is the relative flaw times that difference.
    Overtraining does not cancel, and counts in full where it is significant.
    """
    true = weighted.weights @ weighted.true
    drawn = true - weighted.correction
    larger = np.maximum(abs(true), abs(drawn))
    shift = np.divide(weighted.correction, larger, out=np.zeros(len(true)), where=larger > 0) * (data.frozen - drawn)
    covariance = np.outer(shift, shift)
    if found := overtraining(weighted):
        difference, noise, held_entries = found
        tested = held_entries >= FEWEST_ENTRIES
        if tested.any() and agreement(difference[tested], noise[np.ix_(tested, tested)]).p_value < OVERTRAINED:
            covariance += np.outer(difference * tested, difference * tested)
    return covariance


def _unfamiliar(weighted: Weighted) -> Array:
    counter, weights = weighted.reference.counter, weighted.weights.astype(np.float32)
    changes = response_modes(counter.model, weighted.estimator.prior, weighted.reference.thinned, weights).T * weights
    shifts = changes @ weighted.influence - changes @ weighted.true
    return shifts.T @ shifts


def _process(weighted: Weighted) -> Array:
    table = weighted.table
    found = [weighted.about_folded(weighted.weights * (table.process == each)) for each in np.unique(table.process)]
    residuals, noise = np.array([each[0] for each in found]), np.sum([each[1] for each in found], axis=0)
    true = np.array([(weighted.weights * (table.process == each)) @ weighted.true for each in np.unique(table.process)])
    return between_processes(residuals, true, noise) * np.outer(true.sum(axis=0), true.sum(axis=0))


def between_processes(residuals: Array, yields: Array, noise: Array) -> Array:
    """The relative covariance of the training processes about A, beyond what their statistics explain.

    `residuals` and `yields` are (processes, bins), and `noise` is the covariance of the residuals' sum.
    """
    (processes, bins), total = residuals.shape, yields.sum(axis=0)
    total, root = np.where(total > 0, total, np.inf), modes(noise, 1e-6)
    whitened = residuals / widths(noise) @ np.linalg.pinv(root / widths(noise))
    _, singular, directions = np.linalg.svd(whitened, full_matrices=False)
    concentration = np.clip(((yields / total) ** 2).sum(axis=0), 1 / processes, 1)
    # Pure noise reaches the Marchenko-Pastur edge, set by how many processes effectively contribute.
    edge = (1 + np.sqrt(bins * concentration.max())) ** 2
    excess = np.sqrt(np.maximum(singular**2 - edge, 0))[:, None] * (directions @ root) / total / np.sqrt(concentration)
    return excess.T @ excess
