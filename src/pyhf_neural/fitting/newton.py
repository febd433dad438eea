"""Newton's method within bounds, for a batch of fits at once.

Each step solves H d = -g for the parameters that no bound holds, and is halved until the deviance falls. Far from the
minimum H is the expected Hessian (Fisher scoring), which is never indefinite, and near it the exact one. A fit has
converged when its estimated distance to the minimum, edm = -g d / 2, is below the tolerance with the exact Hessian,
and no direction curves downwards (Nocedal and Wright, Numerical Optimization).
"""

from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.hessian import BlockHessian
from pyhf_neural.fitting.likelihood import BinnedLikelihood, Evaluation

# Published workspaces need about 6 steps, and up to 20 far from their data. A slower fit is better made in stages.
MAX_STEPS = 40
# Halving this often shrinks a step to the last digit of a double.
MAX_HALVINGS = 52
# A step that crosses bounds is solved again with those parameters held: once, or in a slow fit this often. The line
# search clips what is left.
MAX_PASSES = 6
# Below this distance from the minimum, the exact Hessian beats its expectation.
NEAR = 3.0
# The fraction of its predicted gain that a step must deliver: the usual constant of the Armijo rule.
ARMIJO = 1e-4
# A slope that changes by less than this fraction on the way to a bound counts as constant.
STRAIGHT = 1e-4
# Scoring converges slowly where the model misfits the data, so after so many steps it takes only every fourth.
SLOW = 8
# Evaluating this many numbers costs little more than the calls themselves, so small fits try several halvings at once.
FREE_NUMBERS, MOST_AT_ONCE = 4000, 6
# The relative rounding error of a deviance, summed over many bins.
PRECISION = 1e-13


class Minima(NamedTuple):
    """One row a fit. `edm` is the estimated distance to the minimum, and `deviance` infinite if no start was valid."""

    x: Array
    deviance: Array
    edm: Array
    converged: Array
    steps: Array

    @classmethod
    def unfinished(cls, x: Array) -> "Minima":
        fits = len(x)
        return cls(x.copy(), np.full(fits, np.inf), np.full(fits, np.inf), np.zeros(fits, bool), np.zeros(fits, int))

    def take(self, rows: Array | slice) -> "Minima":
        return Minima(*(column[rows] for column in self))

    def put(self, rows: Array | slice, others: "Minima") -> None:
        for column, values in zip(self, others, strict=True):
            column[rows] = values


def within(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


def _bounded_step(
    x: Array, gradient: Array, hessian: BlockHessian, low: Array, high: Array, passes: int
) -> tuple[Array, Array, dict[int, Array]]:
    """The step, the edm and any saddles. A parameter that would cross its bound goes there, and the rest adapt."""
    free = ((x > low) | (gradient < 0)) & ((x < high) | (gradient > 0)) & (low < high)
    down, up, wide = low - x, high - x, hessian.blocks.wide
    # Where a parameter acts only on empty bins, the deviance is a straight line in it, and falls right to its bound.
    slide = np.where(gradient > 0, down, up)
    straight = free & (abs(hessian.diagonal() * slide) < STRAIGHT * abs(gradient))
    free &= ~straight
    first, saddles = hessian.step(gradient, free)
    step = (first := np.where(straight, slide, first)).copy()
    for _ in range(passes):
        crossing = (step < down) | (step > up)
        if not crossing.any():
            break
        rows = np.flatnonzero(crossing.any(axis=1))
        crossing, reachable = crossing[rows], within(step[rows], down[rows], up[rows])
        # Wide parameters are strongly correlated, so only the first to arrive stays: the others may then turn back.
        fraction = np.divide(reachable, step[rows], out=np.ones(reachable.shape), where=crossing)[:, :wide]
        crossing[:, :wide] &= fraction <= fraction.min(axis=1, keepdims=True, initial=1)
        free[rows] &= ~crossing
        held, part = np.where(free[rows], 0, reachable), hessian.take(rows)
        step[rows] = held + part.step(gradient[rows] + part.times(held), free[rows])[0]
        uphill = rows[np.vecdot(gradient[rows], step[rows]) >= 0]
        if len(uphill):
            step[uphill], down[uphill], up[uphill] = first[uphill], -np.inf, np.inf
    return step, -np.vecdot(gradient, first) / 2, saddles


def _line_search(
    likelihood: BinnedLikelihood, value: Evaluation, gradient: Array, step: Array, low: Array, high: Array, last: Array
) -> tuple[Evaluation, Array]:
    """The next point, and which fits moved. A fit on its `last` step gets one try."""

    def attempt(rows: Array | slice, move: Array, slack: float) -> tuple[Evaluation, Array]:
        start, before, lows, highs = value.x[rows], value.deviance[rows], low[rows], high[rows]
        # Rounding must not leave a parameter a hair's breadth from the bound that it was sent to.
        x, near = start + move, 1e-12 * abs(move)
        x = np.where(x <= lows + near, lows, np.where(x >= highs - near, highs, x))
        trial = likelihood.take(rows).at(x)
        gain = np.minimum(np.vecdot(gradient[rows], x - start), 0)
        return trial, trial.deviance < before + ARMIJO * gain + slack * (1 + abs(before))

    trial, moved = attempt(slice(None), step, PRECISION)
    if moved.all():
        return trial, moved
    x, rows, halvings = np.where(moved[:, None], trial.x, value.x), np.flatnonzero(~moved & ~last), 0
    while len(rows) and halvings < MAX_HALVINGS:
        count = max(1, min(MOST_AT_ONCE, FREE_NUMBERS // (len(rows) * (trial.point.rate[0].size + len(x[0])))))
        sizes = 0.5 ** np.arange(halvings + 1, halvings + 1 + count)
        trial, good = attempt(rows.repeat(count), (step[rows, None] * sizes[:, None]).reshape(-1, len(x[0])), 0)
        longest = good.reshape(-1, count).argmax(axis=1) + count * np.arange(len(rows))
        found = good[longest]
        if len(rows) == len(x) and found.all():
            return trial.take(longest), found
        x[rows[found]], moved[rows[found]] = trial.x[longest[found]], True
        rows, halvings = rows[~found], halvings + count
    return likelihood.at(x), moved


def _off_saddle(likelihood: BinnedLikelihood, value: Evaluation, way: Array, low: Array, high: Array) -> Array | None:
    """For one fit, a lower point along a direction of negative curvature."""
    sizes = np.outer([1, -1], 0.25 ** np.arange(-1, 5)).reshape(-1, 1)
    trial = likelihood.take(np.zeros(len(sizes), dtype=int)).at(within(value.x + sizes * way, low, high))
    lowest = trial.deviance.argmin()
    return trial.x[lowest] if trial.deviance[lowest] < value.deviance[0] - 1e-7 else None


def descend(
    likelihood: BinnedLikelihood,
    x: Array,
    low: Array,
    high: Array,
    tolerance: float,
    near: bool,
    steps: int = MAX_STEPS,
) -> Minima:
    """The nearest minima. A parameter whose bounds are equal is fixed. `near` says that the starts are good."""
    result, value = Minima.unfinished(x), likelihood.at(x)
    rows, exact, going = np.arange(len(x)), (value.deviance < NEAR) | near, np.isfinite(value.deviance)
    for count in range(1, steps + 1):
        if not going.any():
            break
        if not going.all():
            rows, exact, low, high = rows[going], exact[going], low[going], high[going]
            likelihood, value = likelihood.take(going), value.take(going)
        gradient, hessian = likelihood.derivatives(value, exact)
        step, edm, saddles = _bounded_step(value.x, gradient, hessian, low, high, MAX_PASSES if count > SLOW else 1)
        close = edm < tolerance + PRECISION * abs(value.deviance)
        value, moved = _line_search(likelihood, value, gradient, step, low, high, close)
        converged = exact & close
        for fit in [fit for fit in saddles if converged[fit]]:
            one = np.array([fit])
            lower = _off_saddle(likelihood.take(one), value.take(one), saddles[fit], low[fit], high[fit])
            if lower is not None:
                value.x[fit], converged[fit], moved[fit] = lower, False, True
                value = likelihood.at(value.x)
        going = ~converged & (moved | ~exact) & np.isfinite(value.deviance) & (count < steps)
        if not going.all():
            result.put(rows, Minima(value.x, value.deviance, edm, converged, np.full(len(rows), count)))
        exact = ~moved | (edm < NEAR) | (count > SLOW and count % 4 > 0)
    return result
