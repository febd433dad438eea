"""Twice the negative log-likelihood of a pyhf model, with its gradient and Hessian."""

from typing import NamedTuple

import numpy as np
import pyhf
from scipy.special import gammaln, xlogy

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.rates import Point, Rates, Unsupported

NOTHING = 1e-50


class Constraints:
    """For each auxiliary measurement: its parameter, and either a Gaussian width or a Poisson factor."""

    def __init__(self, model: pyhf.Model) -> None:
        config, rows = model.config, []
        for name in config.auxdata_order:
            group = config.param_set(name)
            if group.pdf_type not in {"normal", "poisson"}:
                raise Unsupported(f"'{name}' has a custom constraint")
            poisson = group.pdf_type == "poisson"
            scales = group.factors if poisson else getattr(group, "sigmas", [1.0] * group.n_parameters)
            rows += [(config.par_slice(name).start + i, poisson, scale) for i, scale in enumerate(scales)]
        table = np.array(rows, dtype=float).reshape(-1, 3)
        self.is_poisson = table[:, 1] > 0
        self.parameter = table[:, 0].astype(int)
        self.normal, self.sigma = self.parameter[~self.is_poisson], table[~self.is_poisson, 2]
        self.poisson, self.factor = self.parameter[self.is_poisson], table[self.is_poisson, 2]
        self.widths = np.zeros(config.npars)
        self.widths[self.normal], self.widths[self.poisson] = self.sigma, self.factor**-0.5


class Value(NamedTuple):
    """`deviance` is twice_nll less its value for a model that fits every measurement exactly."""

    x: Array
    deviance: float
    point: Point
    means: Array


class Likelihood:
    def __init__(self, rates: Rates, constraints: Constraints, data: Array) -> None:
        self.rates, self.constraints = rates, constraints
        auxiliary = data[rates.bins :]
        self.centres = auxiliary[~constraints.is_poisson]
        self.counts = np.concatenate([data[: rates.bins], auxiliary[constraints.is_poisson]])
        self.filled = self.counts > 0
        self.seen = self.counts[self.filled]
        self.precision = 2 / constraints.sigma**2

    @property
    def saturated(self) -> float:
        poisson = (xlogy(self.counts, self.counts) - self.counts - gammaln(self.counts + 1)).sum()
        return float(np.log(2 * np.pi * self.constraints.sigma**2).sum() - 2 * poisson)

    def at(self, x: Array) -> Value:
        """Infinite where a bin with data expects nothing. As in pyhf, an empty bin may expect less than 0."""
        point = self.rates.at(x)
        means = np.concatenate([point.expected, self.constraints.factor * x[self.constraints.poisson]])
        expected = means[self.filled]
        if not expected.min(initial=1) > NOTHING:
            return Value(x, np.inf, point, means)
        # This form stays precise with 1e9 counts, where n log(n) would swamp what a step gains.
        excess = expected / self.seen - 1
        poisson = self.seen @ (excess - np.log(expected / self.seen)) + means[~self.filled].sum()
        gap = x[self.constraints.normal] - self.centres
        return Value(x, 2 * poisson + (gap * gap) @ self.precision / 2, point, means)

    def derivatives(self, value: Value, *, exact: bool = True) -> tuple[Array, Array]:
        """The gradient, and the Hessian or else its expectation, which is never indefinite."""
        constraints, bins = self.constraints, self.rates.bins
        means = np.where(self.filled, value.means, np.maximum(value.means, 1.0))
        ratio = self.counts / means
        pull, weight = 2 - 2 * ratio, 2 * ratio / means if exact else 2 / means
        slopes = self.rates.slopes(value.point)
        gradient = pull[:bins] @ slopes.jacobian
        scaled = slopes.jacobian * np.sqrt(weight[:bins, None])
        hessian = scaled.T @ scaled
        if exact:
            hessian += self.rates.curvature(value.point, slopes, pull[:bins])
        diagonal = hessian.ravel()[:: len(gradient) + 1]
        gradient[constraints.normal] += self.precision * (value.x[constraints.normal] - self.centres)
        diagonal[constraints.normal] += self.precision
        gradient[constraints.poisson] += pull[bins:] * constraints.factor
        diagonal[constraints.poisson] += weight[bins:] * constraints.factor**2
        return gradient, hessian
