"""The prior's uncertainty: what the result misses of true structure that the detector can't resolve."""

import numpy as np
from scipy import linalg
from scipy.optimize import brentq

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import widths
from pyhf_neural.results.budget import CONSTRAINED
from pyhf_neural.results.response import Cells
from pyhf_neural.unfold.measurement.counting import Tally, grouping
from pyhf_neural.unfold.measurement.reference import Weighted

# What counts as smooth: the training's spectrum times a polynomial of one of these degrees, for one axis and for two.
DEGREES = {1: (1, 2, 4, 7), 2: (1, 2, 4)}
# What a peak must gain in chi2, which noise does in about 1 of 50 spectra that are 30 resolutions wide. And what each
# coefficient of a smooth shape must gain, which is about Akaike's 2: where both explain the data, it is cheaper.
PEAK_COST, SMOOTH_COST = 12.0, 2.5
MOST_PEAKS = 8
# The bin that holds the peak gets less than half of its probability, which this factor on the variance makes up for.
DILUTION = 2.0
# A lone peak of five standard deviations is preferred to smooth shapes unless they fit better by this much.
CLEAR, CLEAR_BONUS = 25.0, 18.0
# A peak that the other shapes make, but for this share of its square, has no size of its own.
DISTINCT = 0.01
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


def graininess(weighted: Weighted, event_weight: float, statistical: Array, other: Array) -> Array:
    """The truth of a finite data set fluctuates on scales that the result smooths away.

    In those directions, result less truth has more variance than the result itself. For each spectrum, just so much
    of that excess is added that chi2 against the data set's own truth has its number of bins as expectation.
    """
    roots = np.sqrt(abs(weighted.weights) * event_weight)
    about_truth, own, parts = weighted.about_truth(roots)[1], weighted.squares(roots), []
    for part in weighted.reference.counter.truth.parts:
        covariance, actual = (statistical + other)[part, part], (about_truth + other)[part, part]
        excess = positive_part((about_truth - own)[part, part], widths(covariance))
        parts.append(_needed(excess, covariance, actual) * excess)
    return linalg.block_diag(*parts)


def _needed(excess: Array, covariance: Array, actual: Array) -> float:
    """The share a, up to 1, at which trace((covariance + a excess)^-1 actual) is the number of bins."""
    units = np.outer(widths(covariance), widths(covariance))
    gains, vectors = linalg.eigh(excess / units, covariance / units + CONSTRAINED * np.eye(len(units)))
    variances = ((actual / units @ vectors) * vectors).sum(axis=0)

    def surplus(share: float) -> float:
        return float((variances / (1 + share * abs(gains))).sum() - len(gains))

    return 0.0 if surplus(0) <= 0 else 1.0 if surplus(1) >= 0 else brentq(surplus, 0, 1)


def narrow_structure(weighted: Weighted, data: Tally) -> Array:
    """Peaks and dips as narrow as the resolution may be narrower still, and the result would smooth those.

    They are sought in each spectrum's reco histogram, above the training processes and a smooth trend. One of size a
    may lie in any truth cell f that looks alike, with probability p_f, and adds a^2 sum p_f (A - B)_f (A - B)_f'.
    B sorts the cells into the bins.
    """
    reference, counter, table = weighted.reference, weighted.reference.counter, weighted.table
    (simulated, simulated_variance, _), parts = weighted.reco, []
    by_process = (grouping(table.process, table.weight * reference.thinned.boost) @ reference.true).toarray()
    for index, response in enumerate(weighted.responses):
        span, reco_span, (fine, classes) = counter.truth.spans[index], counter.reco.spans[index], response.cells.shape
        truth = response.truth.sum(axis=1)
        folded = (grouping(reference.cells[:, index] // classes, weighted.weights, fine) @ reference.measured).toarray()
        smearing = (folded[:, reco_span] / np.where(truth > 0, truth, np.inf)[:, None]).T
        observed, expected = data.reco[reco_span], simulated[reco_span]
        per_entry = data.reco_variance[reco_span].sum() / max(abs(observed).sum(), abs(expected).sum())
        variance = np.maximum(data.reco_variance[reco_span], per_entry * expected) + simulated_variance[reco_span]
        used = np.maximum(observed, expected) >= FEWEST_IN_CELL * per_entry
        scale = used / np.sqrt(np.where(used, variance, 1))
        fits = []
        for degree in DEGREES.get(len(response.observable.axes), ()):
            smooth = smearing @ _smooth_shapes(response.cells, truth, by_process[:, span], degree)
            # Fakes from cells without truth are not in `smearing`.
            smooth = np.column_stack([smooth, expected - smearing @ truth])
            fits.append(_peaks(scale * observed, scale[:, None] * smooth, scale[:, None] * smearing))
        spread = min(fits, key=lambda fit: fit[0])[1] if fits else np.zeros(fine)
        missed = response.marginal - response.membership
        parts.append((missed * spread) @ missed.T)
    return linalg.block_diag(*parts)


def _smooth_shapes(cells: Cells, truth: Array, by_process: Array, degree: int) -> Array:
    """(fine cells, shapes): the training's spectrum times polynomials, and each process, all tilted like the data."""
    polynomials, pooled = _polynomials(cells, degree), by_process.sum(axis=0)
    filled = (truth > 0) & (pooled > 0)
    tilt = np.linalg.lstsq(polynomials[filled], np.log(truth[filled] / pooled[filled]), rcond=1e-3)[0]
    return (np.exp(polynomials @ tilt) * filled)[:, None] * np.column_stack(
        [pooled[:, None] * polynomials, by_process.T]
    )


def _polynomials(cells: Cells, degree: int) -> Array:
    """In the cells' numbers. The lowest cell, which also holds the rows without a value, has a term of its own."""
    terms, orders = np.ones((1, 1)), np.zeros(1)
    for axis in cells.fine:
        own = degree if axis.size else 0
        inner = np.polynomial.legendre.legvander(np.linspace(-1, 1, axis.size + 1), own)
        terms, orders = np.kron(terms, linalg.block_diag(1, inner)), np.add.outer(orders, np.r_[0, : own + 1]).ravel()
    return terms[:, orders <= degree]


def _peaks(observed: Array, smooth: Array, peaks: Array) -> tuple[float, Array]:
    """Matching pursuit, on columns in units of the noise. Returns the fit's cost, and a^2 p_f summed over peaks."""
    sizes, found, first_gain = np.linalg.norm(smooth, axis=0), list[int](), 0.0
    smooth, lengths = smooth[:, sizes > 0] / sizes[sizes > 0], np.linalg.norm(peaks, axis=0)
    shapes = peaks / np.where(lengths > 0, lengths, np.inf)
    while True:
        known = linalg.orth(np.column_stack([smooth, shapes[:, found]]), rcond=DISTINCT / 10)
        left, candidates = observed - known @ (known.T @ observed), shapes - known @ (known.T @ shapes)
        squares = (candidates**2).sum(axis=0)
        gains = np.divide((left @ candidates) ** 2, squares, out=np.zeros(len(squares)), where=squares > DISTINCT)
        if gains.max(initial=0) < PEAK_COST or len(found) == MOST_PEAKS:
            break
        found, first_gain = [*found, int(gains.argmax())], first_gain or gains.max()
    cost = left @ left + PEAK_COST * len(found) + SMOOTH_COST * (known.shape[1] - len(found))
    # A clear bump that one peak explains counts as a peak, even if a wavy smooth shape explains it as well.
    cost -= CLEAR_BONUS * (len(found) == 1 and first_gain > CLEAR)
    fitted = np.linalg.lstsq(np.column_stack([shapes[:, found], smooth]), observed, rcond=DISTINCT / 10)[0]
    # Cells whose reco shapes overlap by 92% are half as likely.
    alike = (shapes[:, found].T @ shapes) ** 8
    return cost, DILUTION * (fitted[: len(found)] / lengths[found]) ** 2 @ (alike / alike.sum(axis=1, keepdims=True))
