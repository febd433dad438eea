"""Twice the negative log-likelihood of a model, with its gradient and Hessian, for many fits at once.

Fits work with the deviance, which is twice_nll less its value for a model that meets every measurement exactly:

    D = sum over Poisson terms of 2 * (mean - n - n * log(mean / n))  +  sum over Gaussian terms of ((x - a) / sigma)^2
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln, xlogy

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.hessian import BlockHessian
from pyhf_neural.fitting.model import BinnedModel
from pyhf_neural.fitting.rates import RatesAt

# A mean below this is 0: it lies between any real yield and what `rates.TINY` leaves of one.
NOTHING = 1e-45


class Evaluation(NamedTuple):
    """The likelihood at `x`. `means` are those of all Poisson terms: the bins, then the shapesys constraints."""

    x: Array
    deviance: Array
    means: Array
    point: RatesAt

    def take(self, rows: Array) -> "Evaluation":
        return Evaluation(self.x[rows], self.deviance[rows], self.means[rows], RatesAt(*(a[rows] for a in self.point)))


@dataclass(frozen=True)
class BinnedLikelihood:
    """One row of `counts` and of Gaussian `centres` for each fit. `used` weighs the Poisson terms, as a rule by 1 or 0.

    With a `floor`, a Poisson term continues as a parabola below a mean of floor * n. That makes the deviance finite
    where yields are negative, and leads a fit back from there.
    """

    model: BinnedModel
    counts: Array
    centres: Array
    used: Array
    floor: float = 0.0

    @classmethod
    def of(cls, model: BinnedModel, data: Array, bins: Array | None = None) -> Self:
        """`data` is (fits, measurements). `bins` masks the bins that enter."""
        centres = np.zeros((len(data), model.parameters.size))
        centres[:, model.constrained] = data[:, model.bins :]
        counts = np.concatenate([data[:, : model.bins], centres[:, model.poisson]], axis=1)
        used = np.ones(counts.shape[1])
        used[: model.bins] = 1 if bins is None else bins
        return cls(model, counts * used, centres, used)

    def take(self, rows: Array | slice) -> Self:
        return type(self)(self.model, self.counts[rows], self.centres[rows], self.used, self.floor)

    def saturated(self, parameters: Array) -> Array:
        """twice_nll less the deviance, counting the constraints of the parameters in this mask."""
        model = self.model
        poisson = xlogy(self.counts, self.counts) - self.counts - gammaln(self.counts + 1)
        counted = np.concatenate([np.ones(model.bins), parameters[model.poisson]])
        sigma = model.parameters.scale[(model.precision > 0) & parameters]
        return np.log(2 * np.pi * sigma**2).sum() - 2 * poisson @ counted

    def at(self, x: Array) -> Evaluation:
        """Infinite where a bin with data expects nothing. As in pyhf, an empty bin may expect less than 0."""
        model, point = self.model, self.model.rates.at(x)
        means = point.expected
        if len(model.poisson):
            means = np.concatenate([means, (model.parameters.scale * x)[:, model.poisson]], axis=1)
        filled = self.counts > 0
        # This form stays precise with 1e9 counts, where n log(n) would swamp what a step gains.
        ratio = np.divide(means, self.counts, out=np.ones(means.shape), where=filled)
        if self.floor:
            below = np.minimum(ratio / self.floor - 1, 0)
            logarithm = np.log(np.maximum(ratio, self.floor)) + below - below * below / 2
        else:
            logarithm = np.log(ratio, out=np.full(means.shape, -np.inf), where=ratio > NOTHING)
        terms = np.where(filled, self.counts * (ratio - 1 - logarithm), means)
        gap = x - self.centres
        deviance = 2 * (terms @ self.used) + (gap * gap) @ model.precision / 2
        # Overflow far from the data must read as a bad point, and never as a good one.
        return Evaluation(x, np.where(np.isfinite(deviance), deviance, np.inf), means, point)

    def _pulls(self, value: Evaluation) -> tuple[Array, Array]:
        """The first derivative of the deviance by each mean, and the mean as the second derivative takes it."""
        means = np.maximum(value.means, np.where(self.counts > 0, self.floor * self.counts, 1.0))
        ratio = self.counts / means
        if self.floor:
            ratio = ratio * (2 - value.means / means)
        return 2 * self.used * (1 - ratio), means

    def _with_constraints(self, gradient: Array, value: Evaluation, pull: Array) -> Array:
        model = self.model
        gradient += model.precision * (value.x - self.centres)
        if len(model.poisson):
            gradient[:, model.poisson] += pull[:, model.bins :] * model.parameters.scale[model.poisson]
        return gradient

    def gradient(self, value: Evaluation) -> Array:
        pull = self._pulls(value)[0]
        gradient = self.model.rates.gradient(value.point, pull[:, : self.model.bins, None])
        return self._with_constraints(gradient, value, pull)

    def bends(self, value: Evaluation) -> Array:
        """To first order, what each systematic's even part adds to the deviance at +-1."""
        return self.model.rates.bends(value.point, self._pulls(value)[0][:, : self.model.bins])

    def derivatives(self, value: Evaluation, exact: Array) -> tuple[Array, BlockHessian]:
        """The gradient, and the Hessian or, for fits that aren't `exact`, its expectation (never indefinite)."""
        model, rates, blocks, bins = self.model, self.model.rates, self.model.rates.blocks, self.model.bins
        pull, means = self._pulls(value)
        weight = 2 * self.used / means * np.where(exact[:, None] | bool(self.floor), self.counts / means, 1)
        slopes = rates.slopes(value.point)
        by_wide, by_own = slopes.wide.sum(axis=2), slopes.own.sum(axis=3)
        gradient = blocks.join((pull[:, None, :bins] @ by_wide)[:, 0], blocks.summed(pull[:, :bins, None] * by_own))
        weighted, weighted_own = by_wide * weight[:, :bins, None], by_own * weight[:, :bins, None]
        wide = weighted.swapaxes(1, 2) @ by_wide
        cross, local = weighted_own[..., None] * by_wide[:, :, None], weighted_own[..., None] * by_own[:, :, None]
        if exact.any():
            parts = rates.curvature(value.point, slopes, pull[:, :bins] * exact[:, None])
            for total, part in zip((wide, cross, local), parts, strict=True):
                total += part
        local, diagonal = blocks.summed(local), model.precision[None]
        if len(model.poisson):
            diagonal = diagonal.repeat(len(pull), axis=0)
            diagonal[:, model.poisson] = weight[:, bins:] * model.parameters.scale[model.poisson] ** 2
        for matrix, part in zip((wide, local), blocks.split(diagonal), strict=True):
            np.einsum("...ii->...i", matrix)[:] += part
        return self._with_constraints(gradient, value, pull), BlockHessian(blocks, wide, blocks.summed(cross), local)
