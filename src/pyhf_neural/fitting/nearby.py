"""Fits that lie close to a known minimum, made without a Hessian of their own.

They take quasi-Newton steps (L-BFGS: Nocedal and Wright, Numerical Optimization) that start from the known
minimum's covariance, so a step costs one gradient. A fit that meets a bound or goes uphill is left to Newton's method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.hessian import BlockCovariance
from pyhf_neural.fitting.likelihood import BinnedLikelihood
from pyhf_neural.fitting.minimiser import TOLERANCE
from pyhf_neural.fitting.newton import Minima, within

# Most such fits need 2 to 6 steps. One that needs more than this is cheaper with its own Hessian.
MAX_NEARBY_STEPS = 14


def _dot(left: Array, right: Array) -> Array:
    return np.einsum("fi,fi->f", left, right)


class Pinned(NamedTuple):
    """For each fit, the `indices` of the parameters that it fixes, and how all others follow each of them."""

    indices: Array
    follow: Array

    @classmethod
    def of(cls, covariance: BlockCovariance, indices: Array) -> "Pinned":
        fits, count = indices.shape
        columns = covariance.columns(indices.ravel()).reshape(fits, count, len(covariance.variances))
        among = np.take_along_axis(columns, indices[:, None], axis=2)
        # A parameter that the covariance holds has a column of zeros, and nothing follows it.
        np.einsum("fii->fi", among)[:] += covariance.variances[indices] == 0
        return cls(indices, np.linalg.solve(among, columns))

    def take(self, rows: Array) -> "Pinned":
        return Pinned(self.indices[rows], self.follow[rows])

    def response(self, shifts: Array) -> Array:
        """The move of all parameters, to first order, when the pinned ones move by `shifts`."""
        return (shifts[:, None] @ self.follow)[:, 0]

    def undone(self, moves: Array) -> Array:
        """These moves, with the pinned parameters brought back and the others following."""
        return moves - self.response(np.take_along_axis(moves, self.indices, axis=1))


def _direction(gradient: Array, history: list[tuple[Array, ...]], inverse: Callable[[Array], Array]) -> Array:
    """The two-loop recursion. Each entry of `history` is a step, the gradient's change, and 1 over their product."""
    vector, shares = -gradient, []
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, vector))
        vector = vector - shares[-1][:, None] * change
    vector = inverse(vector)
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        vector += (share - weight * _dot(change, vector))[:, None] * step
    return vector


def settle(
    likelihood: BinnedLikelihood, x: Array, low: Array, high: Array, covariance: BlockCovariance, pinned: Pinned
) -> Minima:
    """Fits that don't converge here come back with the best point that they reached."""
    result, rows, history = Minima.unfinished(x), np.arange(len(x)), list[tuple[Array, ...]]()
    free = (covariance.variances > 0) & (low < high)
    step, gradient = np.zeros((2, *x.shape))
    for count in range(1, MAX_NEARBY_STEPS + 1):
        value = likelihood.at(x)
        before, gradient = gradient, likelihood.gradient(value)
        if count > 1:
            product = _dot(step, change := (gradient - before) * free)
            history.append((step, change, np.divide(1, product, out=np.zeros(len(x)), where=product > 0)))

        def inverse(vector: Array, pinned: Pinned = pinned, free: Array = free) -> Array:
            return pinned.undone(covariance.times(vector * free / 2)) * free

        step = _direction(gradient * free, history, inverse)
        edm, lower = -_dot(gradient, step) / 2, value.deviance < result.deviance[rows]
        inside = (within(x + step, low, high) == x + step).all(axis=1)
        # A parameter that was on its bound at the known minimum must still be pressed against it.
        stuck = (~free & (((x > low) & (gradient > 1e-9)) | ((x < high) & (gradient < -1e-9)))).any(axis=1)
        done = lower & inside & (edm < TOLERANCE)
        found = Minima(
            x + step * done[:, None], value.deviance - edm * done, edm, done & ~stuck, np.full(len(x), count)
        )
        result.put(rows[lower], found.take(lower))
        if not (going := lower & inside & ~done).any():
            break
        x = x + step
        if not going.all():
            rows, x, low, high, free, step, gradient = (a[going] for a in (rows, x, low, high, free, step, gradient))
            likelihood, pinned = likelihood.take(going), pinned.take(going)
            history = [tuple(part[going] for part in entry) for entry in history]
    return result
