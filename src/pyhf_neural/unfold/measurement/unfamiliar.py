"""The uncertainty of the detector's response for data that no reweighting of the simulation describes.

A response depends on things that the truth doesn't record, such as a jet's flavour. For a process unlike the
training's it differs in ways that the reco spectra can't tell from another truth. What they do show is a misfit: the
part of the difference that no truth explains. The response is taken to be uncertain by an amount that follows it.
"""

from typing import TYPE_CHECKING

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.table import Simulation

if TYPE_CHECKING:
    from pyhf_neural.unfold.model import Model
    from pyhf_neural.unfold.prior import Prior

# The strain, in resolutions, tends to LARGEST, and has half that at a misfit of HALFWAY. These and the relative sizes
# below were set so that the covariance covers the truth for training processes that are left out, and for a W'.
LARGEST, HALFWAY = 0.7, 0.2
WIDTH, SLOPE, RATE = 0.5, 0.5, 0.3
# Below this, the strain adds less than a percent to any uncertainty.
NEGLIGIBLE = 0.005
QUANTILES = 101


def noise(prior: "Prior", weights: Array) -> float:
    """The variance of a standardised mean's difference between the data and the reweighted simulation."""
    return float(1 / prior.summary.effective + (weights**2).sum() / weights.sum() ** 2)


def strain(prior: "Prior") -> float:
    """From the misfit: the reco match's excess chi2, per event."""
    misfit = max(prior.chi2 - prior.ndf, 0) * noise(prior, prior.weights)
    size = LARGEST * misfit**2 / (misfit**2 + HALFWAY**2)
    return size if size > NEGLIGIBLE else 0.0


def response_modes(model: "Model", prior: "Prior", table: Simulation, weights: Array, seed: int) -> Array:
    """Independent one-sigma relative changes of each simulated row's weight, (rows, modes).

    For each quantity that the model describes, rows are favoured whose draw lies above their truth (a scale), far
    from it (a resolution), or above it only at high values (a slope). Two more modes change the misses and the fakes.
    """
    if not (size := strain(prior)):
        return np.zeros((len(table), 0), dtype=np.float32)
    both = np.flatnonzero(table.passes_reco & table.passes_truth)
    drawn = model.draw(table.reco[both], both, 1, seed, prior).values[:, 0]
    columns = []
    for true, found in zip(model.checked(table.truth[both]).values(), model.checked(drawn).values(), strict=True):
        if len(levels := np.unique(np.quantile(true[np.isfinite(true)], np.linspace(0, 1, QUANTILES)))) > 1:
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
