"""What is done to the templates of an ordinary systematic before they become modifiers."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyhf_neural.aliases import Array

# The share of a replica set's variance that its parameters carry, in each sample and region. The uncertainty that is
# lost, 0.5%, is far below the 7% to which 100 replicas determine it.
VARIANCE_KEPT = 0.99


def _running_median(values: Array, width: int) -> Array:
    """The ends, which have no full window, stay."""
    result = values.copy()
    if len(values) >= width:
        result[width // 2 : -(width // 2)] = np.median(sliding_window_view(values, width), axis=1)
    return result


def _353qh(values: Array) -> Array:
    """Running medians of 3, 5 and 3 bins, a parabola through flat peaks and valleys, and a weighted running mean."""
    three = _running_median(values, 3)
    for end, step in ((0, 1), (-1, -1)):
        extrapolated = 3 * three[end + step] - 2 * three[end + 2 * step]
        three[end] = np.median([extrapolated, values[end], three[end + step]])
    five = _running_median(three, 5)
    five[1], five[-2] = np.median(three[:3]), np.median(three[-3:])
    medians = _running_median(five, 3)
    curve = medians.copy()
    for i in range(2, len(values) - 2):
        left, right = medians[i - 2] - medians[i], medians[i + 2] - medians[i]
        if medians[i - 1] == medians[i] == medians[i + 1] and left * right > 0:
            step, far, near = (-1, right, left) if abs(right) > abs(left) else (1, left, right)
            curve[i], curve[i + step] = medians[i] - far / 2 + near / 6, medians[i] + (near - far) / 2
    return np.r_[curve[0], np.convolve(curve, [0.25, 0.5, 0.25], "valid"), curve[-1]]


def smoothed(nominal: Array, varied: Array) -> Array:
    """`varied` with its ratio to the nominal smoothed, and its total kept.

    The method is "353QH, twice" (J. Friedman, CERN School of Computing 1974), as in ROOT's TH1::Smooth: the residuals
    of the first smoothing are smoothed too, and added back. Bins without a positive nominal have no ratio, and stay.
    """
    filled, result = nominal > 0, varied.copy()
    if filled.sum() < 3:
        return result
    ratio = varied[filled] / nominal[filled]
    smooth = _353qh(ratio)
    smooth += _353qh(ratio - smooth)
    # The second pass can overshoot below 0, which a ratio that was nowhere negative must not.
    smooth = nominal[filled] * (np.maximum(smooth, 0) if ratio.min() >= 0 else smooth)
    if smooth.sum() > 0:
        result[filled] = smooth * varied[filled].sum() / smooth.sum()
    return result


def symmetrised(nominal: Array, up: Array, down: Array, how: str) -> tuple[Array, Array]:
    """Mirror images about the nominal: by half the sides' difference, or by the `largest` shift in each bin."""
    shift = (up - down) / 2
    if how == "largest":
        # Sides that coincide give no direction, so they keep their own.
        direction = np.sign(np.where(up == down, up - nominal, up - down))
        shift = direction * np.maximum(abs(up - nominal), abs(down - nominal))
    return nominal + shift, nominal - shift


def principal_shifts(nominals: Sequence[Array], deviations: Sequence[Array]) -> list[Array]:
    """Few independent shifts with the covariance of many.

    Each template has its `deviations` D, (members, bins). Their joint covariance is D^T D over the bins of all
    templates. Rotating the members by the singular vectors of D leaves it unchanged, and gathers it in the first rows,
    of which as many are returned as every template needs. Templates count by their relative change, so that a small
    signal is not lost beside a large background.
    """
    scaled = []
    for nominal, deviation in zip(nominals, deviations, strict=True):
        width = np.sqrt(abs(nominal) * abs(nominal).sum())
        scaled.append(np.divide(deviation, width, out=np.zeros(deviation.shape), where=width > 0))
    rotation, _, directions = np.linalg.svd(np.hstack(scaled), full_matrices=False)
    # The sign of a singular vector is arbitrary. Fix it, so that results repeat.
    rotation *= np.sign(np.take_along_axis(directions, abs(directions).argmax(axis=1)[:, None], axis=1)).T
    carried = [np.cumsum(((rotation.T @ each) ** 2).sum(axis=1)) for each in scaled]
    count = 1 + max(np.searchsorted(each, VARIANCE_KEPT * each[-1]) for each in carried)
    return [rotation.T[:count] @ deviation for deviation in deviations]
