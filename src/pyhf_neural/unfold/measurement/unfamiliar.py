"""The uncertainty of the detector's response for data that are unlike every training process.

A response depends on things that the truth doesn't record, such as a jet's flavour. For an unknown process it differs
in ways that the reco spectra can't tell from another truth. So it is taken to be uncertain by an amount, the strain,
that grows with how unfamiliar the data are.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.measurement.reference import Thinned
from pyhf_neural.unfold.table import Simulation

if TYPE_CHECKING:
    from pyhf_neural.unfold.model import Model
    from pyhf_neural.unfold.prior import Prior

# The strain, in resolutions, tends to LARGEST. It has half that if the prior lies FAR from the training's processes,
# or leaves a misfit of POOR. These and the relative sizes below were set so that the covariance covers the truth for
# training processes that are left out, and for a W'. Those lie at distances of 0.8 to 1.5, and known ones at 0.01.
LARGEST, FAR, POOR = 0.65, 0.6, 0.2
WIDTH, SLOPE, RATE = 0.5, 0.5, 0.3
# Below this, the strain adds less than a percent to any uncertainty.
NEGLIGIBLE = 0.005
QUANTILES = 101


def noise(prior: "Prior", weights: Array) -> float:
    """The variance of a standardised mean's difference between the data and the reweighted simulation."""
    return float(1 / prior.summary.effective + (weights**2).sum() / weights.sum() ** 2)


def distance(table: Simulation, weights: Array) -> float:
    """The Kullback-Leibler divergence of the reweighted simulation from the same mixture of its processes."""
    used = (weights != 0) & (table.weight != 0)
    process, new, old = table.process[used], abs(weights[used]), abs(table.weight[used])
    mixed = old * np.bincount(process, new)[process] / np.bincount(process, old)[process]
    return float(new @ np.log(new / mixed) / new.sum())


def strain(model: "Model", prior: "Prior", table: Simulation, weights: Array) -> float:
    """The misfit is the reco match's excess chi2 per event. The distance counts only for whole events: a single
    object's spectrum says little about what kind of object it is."""
    misfit = max(prior.chi2 - prior.ndf, 0) * noise(prior, prior.weights)
    unfamiliar = misfit / POOR + (distance(table, weights) / FAR if model.settings.whole_events else 0)
    size = LARGEST * unfamiliar**2 / (1 + unfamiliar**2)
    return size if size > NEGLIGIBLE else 0.0


def response_modes(model: "Model", prior: "Prior", thinned: Thinned, weights: Array) -> Array:
    """Independent one-sigma relative changes of each simulated row's weight, (rows, modes).

    For each quantity that the model describes, rows are favoured whose draw lies above their truth (a scale), far
    from it (a resolution), or above it only at high values (a slope). Two more modes change the misses and the fakes.
    """
    table = replace(thinned.table, weight=thinned.table.weight * thinned.boost)
    if not (size := strain(model, prior, table, weights)):
        return np.zeros((len(table), 0), dtype=np.float32)
    both = np.flatnonzero(table.passes_reco & table.passes_truth)
    drawn = model.draw(table.reco[both], both, 1, 0, prior).values[:, 0]
    columns = []
    for true, found in zip(model.described(table.truth[both]).values(), model.described(drawn).values(), strict=True):
        if (
            np.isfinite(true).any()
            and len(levels := np.unique(np.quantile(true[np.isfinite(true)], np.linspace(0, 1, QUANTILES)))) > 1
        ):
            # Ranks scaled to a unit variance, so that no tail dominates. An absent quantity has no residual.
            true, found = (
                np.interp(each, levels, np.linspace(-(3**0.5), 3**0.5, len(levels))) for each in (true, found)
            )
            there = np.isfinite(true + found)
            residual = np.where(there, found - true, 0)
            residual = np.tanh(residual / (residual.std() or 1))
            columns += [residual, WIDTH * residual**2, SLOPE * residual * np.where(there, true, 0)]
    matched = np.array(columns, dtype=np.float32).reshape(len(columns), len(both)).T
    modes = np.zeros((len(table), len(columns) + 2), dtype=np.float32)
    modes[both, :-2] = matched - weights[both] @ matched / weights[both].sum()
    modes[:, -2:] = RATE * np.column_stack([~table.passes_reco, ~table.passes_truth])
    return size * modes
