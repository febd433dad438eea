"""Newton's method within bounds, for a Likelihood."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.likelihood import Likelihood, Value

MAX_STEPS = 500
FLAT = 1e-10
# Below this distance from the minimum, the exact Hessian beats its expectation.
NEAR = 3.0
STRAINED = 2.5


class Minimum(NamedTuple):
    """`edm` is the estimated distance to the minimum, in twice_nll. `step` is the last one that was proposed."""

    value: Value
    edm: float
    steps: int
    step: Array


def eigen(hessian: Array) -> tuple[Array, Array]:
    """Eigenvalues of the Hessian scaled to a unit diagonal, and their directions in the parameters' own units."""
    size = abs(hessian.diagonal())
    scale = np.where(size > 1e-40, size, 1) ** -0.5
    values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
    return values, vectors * scale[:, None]


def _solve(hessian: Array, gradient: Array) -> tuple[Array, Array | None]:
    """A step downhill and, where the Hessian has one, a direction of negative curvature."""
    factor, step, failed = dposv(hessian, -gradient)
    if not failed and (factor.diagonal() ** 2 > FLAT * hessian.diagonal()).all():
        return step, None
    values, vectors = eigen(hessian)
    step = -vectors @ (gradient @ vectors / np.maximum(abs(values), 1e-7))
    return step, vectors[:, 0] if values[0] < -1e-6 else None


def _bounded_step(x: Array, gradient: Array, hessian: Array, low: Array, high: Array) -> tuple[Array, Array | None]:
    """Follow the quadratic model downhill, holding each parameter at its bound once it gets there."""
    free = np.flatnonzero(((x > low) | (gradient < 0)) & ((x < high) | (gradient > 0)) & (low < high))
    step, saddle = np.zeros(len(x)), None
    while len(free):
        part = hessian if len(free) == len(x) else hessian.take(free, 0).take(free, 1)
        move, direction = _solve(part, gradient[free])
        if direction is not None:
            saddle = np.zeros(len(x))
            saddle[free] = direction
        room = np.where(move > 0, high[free], low[free]) - x[free] - step[free]
        fraction = np.divide(room, move, out=np.ones(len(free)), where=abs(move) > abs(room))
        reach = max(fraction.min(), 0)
        step[free] += reach * move
        if reach == 1:
            break
        gradient = gradient + hessian[:, free] @ (reach * move)
        free = free[fraction > reach]
    return step, saddle


def _search(likelihood: Likelihood, value: Value, step: Array, slope: float, low: Array, high: Array) -> Value | None:
    size = 1.0
    for _ in range(60):
        x = value.x + size * step
        # Rounding must not leave a parameter a hair's breadth from the bound that it was sent to.
        near = 1e-12 * abs(step)
        trial = likelihood.at(np.where(x <= low + near, low, np.where(x >= high - near, high, x)))
        if trial.deviance < value.deviance + 1e-4 * size * slope:
            return trial
        size /= 2
    return None


def _descend(likelihood: Likelihood, value: Value, low: Array, high: Array, tolerance: float) -> Minimum:
    exact, edm = value.deviance < NEAR, np.inf
    for count in range(1, MAX_STEPS + 1):
        gradient, hessian = likelihood.derivatives(value, exact=exact)
        step, saddle = _bounded_step(value.x, gradient, hessian, low, high)
        slope = float(gradient @ step)
        edm = -slope / 2
        if exact and edm < tolerance:
            ways = (
                []
                if saddle is None
                else [_search(likelihood, value, way, -1e-3, low, high) for way in (saddle, -saddle)]
            )
            lower = [way for way in ways if way is not None and way.deviance < value.deviance - 1e-7]
            if not lower:
                last = likelihood.at(np.clip(value.x + step, low, high))
                return Minimum(last if last.deviance <= value.deviance else value, max(edm, 0), count, step)
            value = min(lower, key=lambda way: way.deviance)
            continue
        trial = _search(likelihood, value, step, slope, low, high) if edm >= tolerance else None
        if trial is None and exact:
            break
        value, exact = trial or value, trial is None or edm < NEAR or (count > 10 and count % 4 > 0)
    return Minimum(value, edm, count, step)


def _across_breaks(likelihood: Likelihood, value: Value, low: Array, high: Array, tolerance: float) -> Minimum:
    """Minimise within one smooth piece at a time, and step over any kink that a parameter ends on."""
    breaks = {
        index: np.array(sorted(points)) for index, points in likelihood.rates.breaks.items() if low[index] < high[index]
    }
    best = None
    for _ in range(MAX_STEPS):
        inner_low, inner_high, x = low.copy(), high.copy(), value.x.copy()
        for index, points in breaks.items():
            x[index] += 1e-12 * (x[index] in points) * (1 if x[index] < high[index] else -1)
            inner_low[index] = (points[points < x[index]] + 1e-12).max(initial=low[index])
            inner_high[index] = (points[points > x[index]] - 1e-12).min(initial=high[index])
        start = likelihood.at(np.clip(x, inner_low, inner_high)) if breaks else value
        if not np.isfinite(start.deviance):
            break
        found = _descend(likelihood, start, inner_low, inner_high, tolerance)
        if best is not None and found.value.deviance > best.value.deviance - tolerance:
            break
        best, x = found, found.value.x
        across = 1.0 * ((x == inner_high) & (x < high)) - ((x == inner_low) & (x > low))
        if not across.any():
            break
        value = likelihood.at(x + 2e-12 * across)
    assert best is not None
    return best


def _other_valleys(likelihood: Likelihood, value: Value, low: Array, high: Array) -> Iterator[Value]:
    """Starts with one systematic's sign flipped, where that may lead to another minimum."""

    def moved(index: int, factor: float) -> Value:
        x = value.x.copy()
        x[index] = np.clip(factor * x[index], low[index], high[index])
        return likelihood.at(x)

    rates, size = likelihood.rates, abs(value.x) * (low < high)
    for index in rates.two_faced[size[rates.two_faced] > 0.1]:
        flipped = moved(index, -1)
        if flipped.deviance < moved(index, 0).deviance:
            yield flipped
    # Large pulls mean that the model is strained, and may be less so another way.
    strained = rates.curved[size[rates.curved] > STRAINED]
    for index in strained[np.argsort(-size[strained])[:4]]:
        if np.isfinite((flipped := moved(index, -1)).deviance):
            yield flipped


def minimise(likelihood: Likelihood, start: Value, low: Array, high: Array, tolerance: float) -> Minimum:
    """A parameter whose bounds are equal is fixed. The result has converged if its `edm` is below `tolerance`."""
    with np.errstate(over="ignore", invalid="ignore"):
        best = _across_breaks(likelihood, start, low, high, tolerance)
        for _ in range(len(low)):
            others = (
                _across_breaks(likelihood, each, low, high, tolerance)
                for each in _other_valleys(likelihood, best.value, low, high)
            )
            deeper = next(
                (each for each in others if each.edm < tolerance and each.value.deviance < best.value.deviance - 1e-5),
                None,
            )
            if deeper is None:
                break
            best = deeper
        return best
