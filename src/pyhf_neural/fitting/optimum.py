"""The best fit of a problem: its uncertainties, and the refits around it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting import minimiser, roots
from pyhf_neural.fitting.hessian import IDLE, BlockCovariance, BlockHessian
from pyhf_neural.fitting.nearby import Pinned, settle
from pyhf_neural.fitting.newton import Minima, within
from pyhf_neural.fitting.problem import FitError, Problem

# A refit this far below the best fit has found another minimum. It is a hundred times the fits' tolerance.
UNDERCUT = 1e-4
# Work that meets a deeper minimum starts again from there, at most so often.
MOST_RESTARTS = 10
# An interval without a bound is given up this many first guesses away.
FARTHEST = 1e6

Answer = TypeVar("Answer")


class DeeperMinimum(Exception):
    """A refit ended below the best fit, which therefore was not the best. Its one argument is that refit."""


def check_above(found: Minima, deviance: float) -> None:
    if found.deviance.min() < deviance - UNDERCUT - minimiser.WALL_PRECISION * abs(deviance):
        raise DeeperMinimum(found.take(found.deviance.argmin(axis=0, keepdims=True)))


def settled(work: Callable[[], Answer], restart: Callable[[Minima], None]) -> Answer:
    """Do the work. Each time that it meets a deeper minimum, `restart` gets that fit, and the work begins again."""
    for _ in range(MOST_RESTARTS):
        try:
            return work()
        except DeeperMinimum as deeper:
            restart(*deeper.args)
    raise FitError("The likelihood has so many minima that the deepest could not be found.")


class Optimum:
    """One converged fit. `poi` is a parameter whose uncertainty must exist, even if it changes nothing."""

    def __init__(
        self,
        problem: Problem,
        found: Minima,
        poi: int | None = None,
        derivatives: tuple[Array, BlockHessian] | None = None,
    ) -> None:
        self.problem, self.found, self.poi, self._known = problem, found, poi, derivatives
        self.x, self.deviance = found.x[0], float(found.deviance[0])
        self.at_bound = ((self.x == problem.low) | (self.x == problem.high)) & problem.free

    @cached_property
    def _derivatives(self) -> tuple[Array, BlockHessian]:
        if self._known is not None:
            return self._known
        likelihood = self.problem.likelihood()
        gradient, hessian = likelihood.derivatives(likelihood.at(self.x[None]), np.array([True]))
        return gradient[0], hessian

    @cached_property
    def idle(self) -> Array:
        """Free parameters that change nothing, such as the factor of an empty sample."""
        gradient, hessian = self._derivatives
        idle = self.problem.free & (abs(hessian.diagonal()[0]) <= IDLE) & (abs(gradient) <= IDLE)
        return idle & (np.arange(len(idle)) != self.poi)

    def _inverse(self, free: Array) -> BlockCovariance | None:
        return self._derivatives[1].covariances((free & ~self.idle)[None])[0]

    @cached_property
    def _full(self) -> BlockCovariance | None:
        return self._inverse(self.problem.free)

    @cached_property
    def _inner(self) -> BlockCovariance | None:
        """With the parameters that are on a bound held there, which is how the minimum responds to a small change."""
        return self._inverse(self.problem.free & ~self.at_bound) if self.at_bound.any() else self._full

    @cached_property
    def profiled(self) -> Array:
        """Parameters on a bound whose uncertainty the Hessian can't give, as in a region without events."""
        return self.at_bound & ~self.idle & (self._full is None)

    @cached_property
    def covariance(self) -> BlockCovariance:
        """Twice the inverse of the full Hessian. `profiled` parameters get the width of their profile."""
        if self._full is not None:
            return self._full
        (gradient, hessian), problem = self._derivatives, self.problem
        silent = self.profiled & (abs(gradient) <= IDLE) & (abs(hessian.diagonal()[0]) <= IDLE)
        if self._inner is None or silent.any():
            share = silent if silent.any() else hessian.flattest((problem.free & ~self.idle & ~self.at_bound)[None])
            names = [problem.model.parameters.names[i] for i in np.flatnonzero(share > 0.2 * share.max())[:6]]
            raise FitError(
                f"The data don't determine {', '.join(map(repr, names))}: the likelihood is flat along them. "
                "Fix or constrain one."
            )
        # A per-bin parameter hardly moves the others, so its own parabola is its profile. There may be thousands.
        widths = np.where(self.profiled, self._parabola_widths, 0)
        if len(wide := np.flatnonzero(self.profiled[: problem.model.rates.wide])):
            sides = np.where(self.x[wide] == problem.low[wide], 1, -1)
            widths[wide] = abs(self.interval_ends(wide, sides, 1.0)[0] - self.x[wide])
        extra = BlockCovariance.independent(hessian.blocks, widths)
        return replace(self._inner, wide=self._inner.wide + extra.wide, local=self._inner.local + extra.local)

    @property
    def uncertainties(self) -> Array:
        return np.sqrt(self.covariance.variances)

    def uncertainty(self, index: int) -> float:
        """As in `uncertainties`, without the profiles of other parameters."""
        known = self._full or (self._inner if self._inner and not self.at_bound[index] else self.covariance)
        return float(np.sqrt(known.variances[index]))

    @property
    def _parabola_widths(self) -> Array:
        """How far each parameter can move alone until slope * t + curvature * t^2 / 2 is 1."""
        slope, curvature = abs(self._derivatives[0]), abs(self._derivatives[1].diagonal()[0])
        return 2 / (slope + np.sqrt(slope**2 + 2 * curvature) + IDLE)

    def restarted(self, deeper: Minima) -> "Optimum":
        return Optimum(self.problem, self.problem.minimum(deeper.x[0]), self.poi)

    def holding(self, held: Array) -> "Optimum":
        """The same minimum, with the parameters in this mask fixed where they are."""
        return Optimum(self.problem.bounded(held, self.x[held], self.x[held]), self.found, self.poi, self._derivatives)

    def variance_lost(self, poi: int, held: Array) -> float:
        """What the POI's variance loses when these parameters are fixed."""
        total = self.covariance.variances[poi]
        if self.profiled[poi]:
            side = np.array([1 if self.x[poi] == self.problem.low[poi] else -1])
            rest = (self.holding(held).interval_ends(np.array([poi]), side, 1.0)[0][0] - self.x[poi]) ** 2
        else:
            rest = self.holding(held | self.profiled).uncertainty(poi) ** 2
        # Fixing parameters can't widen an uncertainty, so anything below 0 is rounding.
        return max(float(total - rest), 0.0)

    def refit(self, indices: Array, values: Array, data: Array | None = None) -> Minima:
        """Fits that each fix the parameters in a row of `indices` at a row of `values`, or have a row of other `data`.

        Each starts where the covariance expects it to end, and they share that covariance as their curvature.
        """
        problem, indices = self.problem, np.broadcast_to(indices, values.shape)
        likelihood, (low, high) = problem.likelihood(data, len(values)), problem.bounds(indices, values)
        found = Minima.unfinished(within(self.x, low, high))
        with np.errstate(all="ignore"):
            for rows in minimiser.light_batches(likelihood, len(values)) if self._inner else ():
                assert self._inner is not None
                pinned = Pinned.of(self._inner, indices[rows])
                start = within(self.x + pinned.response(values[rows] - self.x[indices[rows]]), low[rows], high[rows])
                found.put(rows, settle(likelihood.take(rows), start, low[rows], high[rows], self._inner, pinned))
            left = np.flatnonzero(~found.converged)
            found.put(left, minimiser.nearest_minima(likelihood.take(left), found.x[left], low[left], high[left]))
            minimiser.rescue(likelihood, found, low, high)
            minimiser.deepen(likelihood, found, low, high)
        problem.checked(likelihood, found, low, high, np.broadcast_to(self.x, low.shape))
        if data is None:
            check_above(found, self.deviance)
        return found

    def rise(self, indices: Array, values: Array) -> Array:
        """The profile likelihood above the best fit. What is left below 0 is within the fits' tolerance."""
        return np.maximum(self.refit(indices, values).deviance - self.deviance, 0)

    def interval_ends(self, indices: Array, sides: Sequence[int] | Array, level: float) -> tuple[Array, Array]:
        """Where each parameter's profile has risen by `level` on its side, -1 or 1, and whether a bound came first."""
        signs, centres = np.asarray(sides), self.x[indices]
        bounds = np.where(signs > 0, self.problem.high[indices], self.problem.low[indices])
        widths = self._parabola_widths[indices]
        if self._inner is not None:
            widths = np.where(self.at_bound | self.idle, self._parabola_widths, self._inner.variances**0.5)[indices]
        distances, open_ = np.full(len(indices), np.inf), np.flatnonzero(bounds != centres)

        def excess(rows: Array, distance: Array) -> Array:
            rows = open_[rows]
            return (
                np.sqrt(self.rise(indices[rows, None], (centres[rows] + signs[rows] * distance)[:, None]) / level) - 1
            )

        if len(open_):
            limit = np.minimum(abs(bounds - centres), FARTHEST * widths)[open_]
            distances[open_] = roots.crossings(excess, -np.ones(len(open_)), widths[open_] * level**0.5, limit)
        ends = np.where(np.isinf(distances), bounds, centres + signs * distances)
        for index in indices[np.isinf(ends)]:
            raise FitError(f"The data put no limit on '{self.problem.model.parameters.names[index]}'. Give it bounds.")
        return ends, np.isinf(distances)
