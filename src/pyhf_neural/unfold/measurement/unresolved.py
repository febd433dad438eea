"""The prior's uncertainty: what the result misses of true structure that the detector can't resolve."""

from functools import reduce

import numpy as np
from scipy import linalg, sparse
from scipy.interpolate import BSpline

from pyhf_neural.aliases import Array
from pyhf_neural.results.response import Cells
from pyhf_neural.unfold.measurement.counting import Tally, grouping
from pyhf_neural.unfold.measurement.reference import Weighted

# What counts as smooth: cubic splines with this many coefficients along one axis, or along each of two.
TREND = {1: 7, 2: 4}
# Narrow structure must improve chi2 by this much. Noise does so in about 1 of 50 spectra with 30 resolutions.
SIGNIFICANT = 12.0
MOST_PEAKS = 8
# A reco cell takes part in the search if the data or the simulation expect this many entries in it.
FEWEST_IN_CELL = 5


def positive_part(matrix: Array, width: Array) -> Array:
    """A symmetric matrix without its negative eigenvalues, measured in units of `width`."""
    units = np.outer(*[np.where(width > 0, width, 1)] * 2)
    values, vectors = np.linalg.eigh(matrix / units)
    return (vectors * np.maximum(values, 0)) @ vectors.T * units


def open_directions(weighted: Weighted) -> Array:
    """D' V D, where V is the covariance of the prior's parameters that the data leave open."""
    gain = weighted.estimator.gain
    return gain.T @ weighted.estimator.prior.open @ gain


def graininess(weighted: Weighted, event_weight: float) -> Array:
    """The truth of a finite data set fluctuates on scales that the result smooths away.

    This is how far the variance of result less truth exceeds that of the result itself, direction by direction.
    """
    roots = np.sqrt(abs(weighted.weights) * event_weight)
    about_truth = weighted.about_truth(roots)[1]
    return positive_part(about_truth - weighted.tally(roots).squares, np.sqrt(about_truth.diagonal()))


def narrow_structure(weighted: Weighted, data: Tally) -> Array:
    """Peaks and dips as narrow as the resolution may be narrower still, and the result would smooth those.

    They are sought in each spectrum's reco histogram, above the training processes and a smooth trend. One of size a
    may lie in any truth cell f that looks alike, with probability p_f, and adds a^2 sum p_f (A - B)_f (A - B)_f'.
    B sorts the cells into the bins.
    """
    reference, counter, table = weighted.reference, weighted.reference.counter, weighted.table
    simulated, parts = weighted.tally(weighted.weights), []
    by_process = (grouping(table.process, table.weight * reference.thinned.boost) @ reference.true).toarray()
    for index, response in enumerate(weighted.responses):
        span, reco_span, (fine, classes) = counter.truth.spans[index], counter.reco.spans[index], response.cells.shape
        truth = response.truth.sum(axis=1)
        folded = (grouping(reference.cells[:, index] // classes, weighted.weights, fine) @ reference.measured).toarray()
        smearing = (folded[:, reco_span] / np.where(truth > 0, truth, np.inf)[:, None]).T
        observed, expected = data.reco[reco_span], simulated.reco[reco_span]
        per_entry = data.reco_variance[reco_span].sum() / max(abs(observed).sum(), abs(expected).sum())
        variance = np.maximum(data.reco_variance[reco_span], per_entry * expected) + simulated.reco_variance[reco_span]
        used = np.maximum(observed, expected) >= FEWEST_IN_CELL * per_entry
        scale = used / np.sqrt(np.where(used, variance, 1))
        smooth = smearing @ _smooth_shapes(response.cells, truth, by_process[:, span])
        # Fakes from cells without truth are not in `smearing`.
        smooth = np.column_stack([smooth, expected - smearing @ truth])
        spread = _peak_variances(scale * observed, scale[:, None] * smooth, scale[:, None] * smearing)
        missed = response.marginal - response.membership
        parts.append((missed * spread) @ missed.T)
    return linalg.block_diag(*parts)


def _smooth_shapes(cells: Cells, truth: Array, by_process: Array) -> Array:
    """(fine cells, shapes): the training's spectrum times splines, and each process, all tilted like the data."""
    continuous = [axis for axis in cells.fine if axis.size]
    bases = [_splines(axis.size + 2, TREND[len(continuous)]) if axis.size else np.eye(2) for axis in cells.fine]
    splines: Array = reduce(np.kron, bases) if bases else np.ones((1, 1))
    pooled = by_process.sum(axis=0)
    filled = (truth > 0) & (pooled > 0)
    trend = np.exp(splines @ np.linalg.lstsq(splines[filled], np.log(truth[filled] / pooled[filled]), rcond=1e-3)[0])
    return (trend * filled)[:, None] * np.column_stack([pooled[:, None] * splines, by_process.T])


def _splines(cells: int, count: int) -> Array:
    """The lowest cell, which also holds the rows without a value, has a coefficient of its own."""
    knots = np.arange(-3, count + 1) / (count - 3)
    inner = BSpline.design_matrix((np.arange(cells - 1) + 0.5) / (cells - 1), knots, 3).toarray()
    return sparse.block_diag([np.ones((1, 1)), inner]).toarray()


def _peak_variances(observed: Array, smooth: Array, peaks: Array) -> Array:
    """Matching pursuit, on columns in units of the noise. Returns a^2 p_f summed over the peaks that it finds."""
    sizes, found = np.linalg.norm(smooth, axis=0), list[int]()
    smooth, lengths = smooth[:, sizes > 0] / sizes[sizes > 0], np.linalg.norm(peaks, axis=0)
    for _ in range(MOST_PEAKS):
        known = linalg.orth(np.column_stack([smooth, peaks[:, found] / lengths[found]]), rcond=1e-3)
        left, candidates = observed - known @ (known.T @ observed), peaks - known @ (known.T @ peaks)
        squares = (candidates**2).sum(axis=0)
        # A candidate that the known shapes nearly make has no size of its own.
        gains = np.divide(
            (left @ candidates) ** 2, squares, out=np.zeros(len(squares)), where=squares > 0.02 * lengths**2
        )
        if gains.max(initial=0) < SIGNIFICANT:
            break
        found.append(int(gains.argmax()))
    if not found:
        return np.zeros(peaks.shape[1])
    shapes = peaks / np.where(lengths > 0, lengths, np.inf)
    amplitudes = np.linalg.lstsq(np.column_stack([shapes[:, found], smooth]), observed, rcond=1e-3)[0][: len(found)]
    alike = (shapes[:, found].T @ shapes) ** 4
    return (amplitudes / lengths[found]) ** 2 @ (alike / alike.sum(axis=1, keepdims=True))
