"""Least squares with a Gaussian prior on the coefficients, whose width for each observable the data choose.

theta minimises (y - J theta)^T C^-1 (y - J theta) + sum_g lambda_g sum_k (theta_gk / a_k)^2. A wave's typical
amplitude a_k falls with its frequency. Each strength lambda_g maximises the evidence (MacKay, Neural Computation 4,
415), so an observable in which the data show no difference, or can resolve none, stays as it is simulated.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from pyhf_neural.aliases import Array

# The first waves of an observable share one strength, and the others another: a slope says nothing of a peak.
SMOOTH_WAVES = 3
FALL = 1.0


class ShrunkFit(NamedTuple):
    """`covariance` is the inverse of the Hessian, and `freedom` the effective number of coefficients."""

    theta: Array
    covariance: Array
    strengths: Array
    freedom: float


@dataclass(frozen=True)
class Shrinkage:
    """Each coefficient's group and amplitude, and each group's expected width. That expectation weighs as much as
    `firmness` well-measured coefficients."""

    group: Array
    amplitude: Array
    widths: Array
    firmness: float

    @classmethod
    def of(cls, counts: list[int], widths: tuple[float, float], free: int, free_width: float, firmness: float) -> Self:
        """For observables with `counts` waves, and then `free` coefficients that form one group."""
        wave = np.concatenate([np.arange(count) for count in counts])
        fine = wave >= SMOOTH_WAVES
        group = np.r_[2 * np.repeat(np.arange(len(counts)), counts) + fine, np.full(free, 2 * len(counts))]
        amplitude = np.r_[(np.where(fine, SMOOTH_WAVES + 1, 1) / (wave + 1)) ** FALL, np.ones(free)]
        return cls(group, amplitude, np.r_[np.tile(widths, len(counts)), free_width], firmness)

    @property
    def first_strengths(self) -> Array:
        return self.widths**-2.0

    def penalty(self, strengths: Array) -> Array:
        return strengths[self.group] / self.amplitude**2

    def solve(self, fisher: Array, score: Array, strengths: Array, rounds: int) -> ShrunkFit:
        """With J^T C^-1 J and J^T C^-1 y. The strengths are updated `rounds` times."""
        while True:
            penalty = self.penalty(strengths)
            covariance = inverse(fisher + np.diag(penalty))
            theta, measured = covariance @ score, 1 - penalty * covariance.diagonal()
            if not rounds:
                return ShrunkFit(theta, covariance, strengths, measured.sum())
            freedom, size = (
                np.bincount(self.group, x, len(strengths)) for x in (measured, (theta / self.amplitude) ** 2)
            )
            strengths, rounds = (freedom + self.firmness) / (size + self.firmness * self.widths**2), rounds - 1


def inverse(matrix: Array) -> Array:
    """Of a positive definite matrix."""
    upper = linalg.lapack.dpotri(linalg.cholesky(matrix, check_finite=False))[0]
    return upper + np.triu(upper, 1).T
