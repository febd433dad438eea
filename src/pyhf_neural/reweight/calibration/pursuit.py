"""The first stage of a calibration: the score's slope, and the few bumps that are significant beside it."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.calibration.bumps import Bump
from pyhf_neural.reweight.calibration.regression import HELD, Regression, dispersion_of, residuals
from pyhf_neural.reweight.calibration.scan import RESONANCE, FeatureScan, Variable
from pyhf_neural.reweight.training_set import TrainingSet

MOST_BUMPS = 20  # Each costs time when the model is applied.
# On average, at most this many bumps of each of the scan's families are accepted by chance. A false one
# among the many of the last family has a z of 5, and would add more noise than a slight true difference is worth.
FALSE_BUMPS = np.array([0.2, 0.7, 0.005])
# A feature that already has a bump is searched again with a lower threshold in z, and a mass lowest near it.
AGAIN_Z, NEAR_Z, NEAR = 3.5, 2.5, 5.0
# A bump was chosen for being large, so its prior shrinks it by the factor 1 / (1 + SHRINK / z^2).
SHRINK = 2.0


class SparseFit(NamedTuple):
    """`terms` (terms, rows) are 1, the score and the bumps, with their `coefficients` and `prior` precisions."""

    terms: Array
    coefficients: Array
    prior: Array
    bumps: list[Bump]

    @classmethod
    def plain(cls, score: Array, slope: float) -> Self:
        """The score times a slope. A slope of 0 stays 0 in any fit."""
        terms = np.array([np.ones_like(score), score], dtype=np.float32)
        return cls(terms, np.array([0.0, slope]), np.array([1.0, 1.0 if slope else HELD]), [])

    @property
    def logit(self) -> Array:
        return self.coefficients.astype(np.float32) @ self.terms

    def refitted(self, data: TrainingSet) -> "SparseFit":
        regression = Regression(lambda rows: self.terms[:, rows], data, dispersion_of(data, self.logit))
        return self._replace(coefficients=regression.fit(0 * self.prior, self.prior, start=self.coefficients))


def pursue(fit: SparseFit, data: TrainingSet, scan: FeatureScan) -> SparseFit:
    """Matching pursuit: add the bump that is furthest above its threshold, refit, and repeat until none is."""
    fit = fit.refitted(data)
    tests = scan.tests(*residuals(data, fit.logit))
    by_family = -ndtri(np.minimum(FALSE_BUMPS / (2 * scan.counts), ndtr(-NEAR_Z)))

    def thresholds(variable: Variable) -> Array:
        needed = by_family[variable.families]
        for bump in (bump for bump in fit.bumps if bump.rows == variable.rows):
            similar = abs(np.log(variable.widths / bump.width)) < np.log(NEAR)
            near = (
                similar & (variable.families == RESONANCE) & (abs(variable.centres - bump.centre) < NEAR * bump.width)
            )
            needed = np.minimum(needed, np.where(near, NEAR_Z, AGAIN_Z))
        return needed

    while len(fit.bumps) < MOST_BUMPS:
        residual, information = residuals(data, fit.logit)
        if (found := tests.furthest_above(thresholds, residual)) is None:
            break
        term = found.bump(scan.values, scan.exists)
        spread = abs(information) @ (term - information @ term / information.sum()) ** 2
        precision = SHRINK * spread / dispersion_of(data, fit.logit) / found.z**2
        grown = np.vstack([fit.terms, term]), np.append(fit.coefficients, 0), np.append(fit.prior, precision)
        fit = SparseFit(*grown, [*fit.bumps, found.bump]).refitted(data)
    return fit
