"""A model with its data and bounds: what every fit of one workspace shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import minimiser
from pyhf_neural.fitting.likelihood import NOTHING, BinnedLikelihood
from pyhf_neural.fitting.model import ROUNDING, BinnedModel
from pyhf_neural.fitting.newton import Minima, within

# An empty bin with this many events is a wall that keeps its yield above 0, and changes nothing else.
WALL = 1e-30
# The tolerance of a fit that only has to show which valley it ends in.
ROUGH = 1e-2


class FitError(UserError):
    """A fit that has no trustworthy result. The message names the bin or the parameter at fault."""


@dataclass(frozen=True)
class Problem:
    """`data` has the bins, then the auxiliary measurements. Only the bins in the mask `bins` are fitted.

    A parameter whose `low` and `high` are equal is fixed. pyhf's likelihood rewards a negative yield in an empty bin,
    and so does this one, unless it is `physical`.
    """

    model: BinnedModel
    data: Array
    bins: Array
    low: Array
    high: Array
    physical: bool = False

    @classmethod
    def of(cls, model: BinnedModel, observations: Sequence[Json], bins: Array) -> Self:
        """The bins that aren't fitted hold 0, so that their data can't reach any result."""
        parameters, counts = model.parameters, np.zeros(model.bins)
        for each in observations:
            if each["name"] in model.channels:
                counts[model.channels[each["name"]].bins] = each["data"]
        if not (good := (parameters.low <= parameters.start) & (parameters.start <= parameters.high)).all():
            raise UserError(f"'{parameters.names[np.argmin(good)]}' starts outside its bounds.")
        low, high = np.where(parameters.fixed, parameters.start, [parameters.low, parameters.high])
        return cls(model, np.concatenate([counts * bins, parameters.auxiliary[model.constrained]]), bins, low, high)

    def __post_init__(self) -> None:
        if not (good := self.data[: self.model.bins] >= 0).all():
            raise FitError(f"The data in {self.model.bin_name(int(np.argmin(good)))} are negative or NaN.")

    @property
    def free(self) -> Array:
        return self.low < self.high

    @property
    def start(self) -> Array:
        return within(self.model.parameters.start, self.low, self.high)

    def bounded(self, where: Array | int, low: Array | float, high: Array | float) -> Self:
        """With other bounds for some parameters."""
        lows, highs = self.low.copy(), self.high.copy()
        lows[where], highs[where] = low, high
        return replace(self, low=lows, high=highs)

    def with_data(self, data: Array) -> Self:
        return replace(self, data=data)

    def likelihood(self, data: Array | None = None, fits: int = 1) -> BinnedLikelihood:
        """For each row of `data`, or else for so many fits to the problem's own."""
        return BinnedLikelihood.of(self.model, self.data[None].repeat(fits, 0) if data is None else data, self.bins)

    def bounds(self, indices: Array, values: Array) -> tuple[Array, Array]:
        """For fits that each fix the parameters in a row of `indices` at a row of `values`. NaN leaves one free."""
        low, high = (end[None].repeat(len(values), axis=0) for end in (self.low, self.high))
        fits, columns = (~np.isnan(values)).nonzero()
        where = fits, np.broadcast_to(indices, values.shape)[fits, columns]
        low[where] = high[where] = values[fits, columns]
        return low, high

    def minimum(self, start: Array | None = None) -> Minima:
        """One fit, which must succeed."""
        start = self.start if start is None else start
        return self.required(self.profile(start[None], np.zeros(0, dtype=int), np.zeros((1, 0))))

    def best_fit(self, poi: int | None, start: Array | None = None) -> Minima:
        """As `minimum`, with one more try if the POI ends on a bound of 0.

        Without a signal, the signal's systematics do nothing, and can hide a deeper minimum in which they reshape it.
        So the POI is held two sigma up, and then let go.
        """
        found, likelihood = self.minimum(start), self.likelihood()
        if poi is None or not found.x[0, poi] == self.low[poi] == 0 < self.high[poi]:
            return found
        expected_hessian = likelihood.derivatives(likelihood.at(found.x), np.array([False]))[1]
        if (covariance := expected_hessian.covariances(self.free[None])[0]) is None:
            return found
        held = self.bounds(np.array([poi]), np.array([[min(2 * covariance.variances[poi] ** 0.5, self.high[poi])]]))
        with np.errstate(all="ignore"):
            other = minimiser.nearest_minima(likelihood, found.x, *held, ROUGH)
            other = minimiser.nearest_minima(likelihood, other.x, self.low[None], self.high[None], ROUGH)
        if other.x[0, poi] > 0 and other.converged[0]:
            minimiser.keep_deeper(found, np.array([0]), self.minimum(other.x[0]))
        return found

    def profile(
        self,
        starts: Array,
        indices: Array,
        values: Array,
        data: Array | None = None,
        *,
        walking: bool = False,
        twice: bool = False,
    ) -> Minima:
        """Fits with some parameters fixed, as in `bounds`. Where no model can give the data, the deviance is infinite.

        `walking` is as for `minimise`. With `twice`, each fit is also made from the initial values.
        """
        likelihood, (low, high) = self.likelihood(data, len(starts)), self.bounds(indices, values)
        spare = self.start[None].repeat(len(starts), axis=0) if twice else None
        found = minimiser.minimise(likelihood, starts, low, high, walking=walking, spare=spare)
        return self.checked(likelihood, found, low, high, starts)

    def checked(self, likelihood: BinnedLikelihood, found: Minima, low: Array, high: Array, starts: Array) -> Minima:
        """These fits, made again from their `starts` where yields are not physical. A failed one raises an error."""
        if self.physical and (likelihood.counts == 0).any():
            self._keep_positive(likelihood, found, low, high, starts)
        for fit in np.flatnonzero(~found.converged & np.isfinite(found.deviance)):
            one, x = likelihood.take(slice(fit, fit + 1)), found.x[fit]
            gradient, hessian = one.derivatives(one.at(x[None]), np.array([False]))
            inside = ((x > low[fit]) | (gradient[0] < 0)) & ((x < high[fit]) | (gradient[0] > 0))
            worst = np.argmax(inside * gradient[0] ** 2 / (abs(hessian.diagonal()[0]) + NOTHING))
            raise FitError(
                f"A fit stopped an estimated {found.edm[fit]:.2g} above the minimum of twice_nll, "
                f"with '{self.model.parameters.names[worst]}' still moving, at {x[worst]:.4g}."
            )
        return found

    def _keep_positive(
        self, likelihood: BinnedLikelihood, found: Minima, low: Array, high: Array, starts: Array
    ) -> None:
        """Put a wall in each empty bin whose yield went negative, and refit, until there is none."""
        counts, rows = likelihood.counts.copy(), np.flatnonzero(np.isfinite(found.deviance))
        with np.errstate(all="ignore"):
            while len(rows):
                parts = minimiser.light_batches(likelihood, len(rows))
                means = np.concatenate([likelihood.take(rows[part]).at(found.x[rows[part]]).means for part in parts])
                negative = (means < -ROUNDING) & (likelihood.used > 0)
                counts[rows] += WALL * negative
                rows = rows[negative.any(axis=1)]
                again = minimiser.along_walls(
                    replace(likelihood, counts=counts).take(rows), starts[rows], low[rows], high[rows]
                )
                found.put(rows, again)
                rows = rows[np.isfinite(again.deviance)]

    def required(self, found: Minima, when: str = "") -> Minima:
        """These fits to the problem's own data, or the error that names the bin that makes one impossible."""
        for x in found.x[np.isinf(found.deviance)]:
            likelihood = self.likelihood()
            counts, means = likelihood.counts[0], likelihood.at(x[None]).means[0]
            index = int(np.argmax(np.where(counts > 0, ~(means > NOTHING * counts), means < 0) * likelihood.used))
            if index >= self.model.bins:
                raise FitError("A shapesys parameter is fixed at or below 0, where its constraint is infinite.")
            mean = means[index] * (abs(means[index]) > 1e-40) + 0.0
            raise FitError(
                f"There are {counts[index]:g} events in {self.model.bin_name(index)}, "
                f"where the model predicts {mean:.3g}{when}."
            )
        return found
