"""Whether two samples differ in shape, and how large a difference could have gone unnoticed."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, expit, log_ndtr, ndtri, ndtri_exp

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.calibration.bumps import Bump
from pyhf_neural.reweight.calibration.regression import residuals
from pyhf_neural.reweight.calibration.scan import TREND, FeatureScan
from pyhf_neural.reweight.training_set import TrainingSet

# The chance of a false alarm that each of the scan's families may have, and last the classifier's test. Bonferroni's
# correction is conservative for such correlated tests, so the real rate is well below their sum.
ALARMS = np.array([0.011, 0.004, 0.002, 0.001])
POWER = 0.9  # A difference of the size that is reported as detectable is found this often.
# Histograms that check the result: their number of bins, and the chance of a false alarm in any of them.
CHECK_BINS, CHECK_ALARM = 8, 1e-4


class Difference(NamedTuple):
    """`significance` is in standard deviations, after the correction for the number of tests.

    `bump` is the most significant function of one feature, if that beat the classifier. `detectable` is the
    root-mean-square of ratio - 1 that a trend along one feature needs, to be found with a chance of POWER.
    """

    found: bool
    significance: float
    classifier: float
    bump: Bump | None
    detectable: float


def classifier_z(data: TrainingSet, logit: Array) -> float:
    """By how many standard errors the samples' held-out scores differ.

    Each pair of events enters twice, since each helped to train the other's classifier. That can double the variance.
    """
    (nominal, alternative), score = data.shares, expit(logit.astype(float))
    terms = (alternative - nominal) * (score - (nominal + alternative) @ score / 2)
    return float(terms.sum() / math.sqrt(2 * terms @ terms + 1e-20))


def find_difference(scan: FeatureScan, data: TrainingSet, logit: Array) -> Difference:
    """The best of the classifier's test and of every feature's, each weighted by its share of ALARMS."""
    residual, information = residuals(data, np.zeros(len(data)))
    counts, level, classifier = np.append(scan.counts, 1), ALARMS.sum(), classifier_z(data, logit)
    tests: list[tuple[float, Bump | None, int]] = [(classifier, None, -1)]
    tests += scan.tests(residual, information).best(residual)
    log_p = [log_ndtr(-z) + math.log(2 * counts[family] * level / ALARMS[family]) for z, _, family in tests]
    best = int(np.argmin(log_p))
    needed = -ndtri(ALARMS[TREND] / (2 * counts[TREND])) + ndtri(POWER)
    return Difference(
        found=bool(log_p[best] < math.log(level)),
        significance=float(abs(ndtri_exp(min(log_p[best], 0) - math.log(2)))),
        classifier=classifier,
        bump=tests[best][1],
        detectable=float(needed * np.linalg.norm(data.shares[1] - data.shares[0])),
    )


def most_harmed(scaled: Array, data: TrainingSet, factors: Array) -> tuple[int, float, float] | None:
    """A feature whose histogram the factors take further from the alternative's, beyond statistics, if there is one.

    Returns its row in `scaled` (features, rows), and its chi2 before and after.
    """
    nominal, alternative = data.shares
    before, after = alternative - nominal, alternative - factors * nominal
    harmed = []
    for row, values in enumerate(scaled):
        index = np.minimum(CHECK_BINS * expit(1.7 * values), CHECK_BINS - 1).astype(np.intp)
        old, new, *variances = (np.bincount(index, each, CHECK_BINS) for each in (before, after, before**2, after**2))
        variance = np.maximum(*variances) + 1e-20
        chi2 = [float((each**2 / variance).sum()) for each in (old, new)]
        if chdtrc(CHECK_BINS, max(chi2[1] - chi2[0], 0)) < CHECK_ALARM / len(scaled):
            harmed.append((row, chi2[0], chi2[1]))
    return max(harmed, key=lambda each: each[2] - each[1], default=None)
