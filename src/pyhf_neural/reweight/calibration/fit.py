"""From a classifier's held-out scores to factors, with their covariance.

The log factor is a + b * score + smooth functions of every feature + the bumps that a scan finds. Fitting it removes
the bias that a classifier's penalties leave in the spectra, and its covariance is the ratio's statistical uncertainty.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.arrays import Values, library
from pyhf_neural.reweight.calibration.pursuit import SparseFit
from pyhf_neural.reweight.calibration.regression import (
    HELD,
    Regression,
    dispersion_of,
    gain_of,
    inverse_root,
    residuals,
)
from pyhf_neural.reweight.training_set import TrainingSet

HARMONICS = 4
# The band's prior precision of each smooth coefficient, per feature, so that their total variance is fixed. This value
# gives the right coverage on toys with a known ratio.
BAND_STIFFNESS = 5.0
# A classifier's bias grows with the difference that it has learned. So the smooth terms' prior precision is at most
# this, in nats, over the classifier's gain. The value is the best on splits of the W+jets training files.
STIFFNESS_GAIN = 0.15


def basis(logit: Values, scaled: Values, bumps: Sequence[Values] = ()) -> Values:
    """The terms (terms, events): 1, the score, each scaled feature, cosines of each one's rank, and the bumps."""
    xp = library(logit)
    # For a normal variable, (1 + tanh(0.85 z)) / 2 is close to its rank. Chebyshev's recursion gives the higher orders.
    waves = [1.0, xp.cos(math.pi / 2 * (1 + xp.tanh(0.85 * scaled)))]
    for _ in range(HARMONICS - 1):
        waves.append(2 * waves[1] * waves[-1] - waves[-2])
    smooth = [0.7 * scaled, *(waves[order] / order for order in range(1, HARMONICS + 1))]
    return xp.concatenate([xp.ones_like(logit)[None], logit[None], *smooth, *(bump[None] for bump in bumps)])


def _tightening(scaled: Array) -> Array:
    """How the prior precision of the smooth terms differs between them.

    Correlated features share one penalty, so that ten copies of a variable can't follow noise ten times as well as one.
    The classifier is good at trends and poor at fine structure, so higher harmonics get more room.
    """
    some = scaled[:, :20_000] - scaled[:, :20_000].mean(axis=1, keepdims=True)
    some /= np.maximum(np.linalg.norm(some, axis=1, keepdims=True), 1e-30)
    echoes = np.maximum(((some @ some.T).astype(float) ** 2).sum(axis=1), 1)
    return np.concatenate([order * echoes**2 for order in (5.0, *(k**-2.0 for k in range(1, HARMONICS + 1)))])


def _likeliest_stiffness(gradient: Array, information: Array, prior: Array, smooth: Array) -> float:
    """The factor on the smooth terms' prior precision that has the highest marginal likelihood (empirical Bayes)."""
    free = ~smooth
    through = np.linalg.solve(information[np.ix_(free, free)] + np.diag(prior[free]), information[np.ix_(free, smooth)])
    left = information[np.ix_(smooth, smooth)] - information[np.ix_(smooth, free)] @ through
    values, vectors = np.linalg.eigh(left / np.sqrt(np.outer(prior[smooth], prior[smooth])))
    values, projected = np.maximum(values, 0), vectors.T @ (gradient[smooth] / np.sqrt(prior[smooth]))
    factors = np.geomspace(0.1, 1e4, 51)[:, None]
    evidence = (projected**2 / (values + factors) - np.log1p(values / factors)).sum(axis=1)
    return float(factors[evidence.argmax(), 0])


class Calibration(NamedTuple):
    """`coefficients` has a column for each fold, fitted without its events, and a last one for new events.

    `held_out` is each row's log factor from its own fold's column.
    """

    coefficients: Array
    held_out: Array


class Calibrator:
    """Adds the smooth terms of the features in `scaled` (features, rows) to a fit of the score and the bumps."""

    def __init__(self, data: TrainingSet, start: SparseFit, scaled: Array) -> None:
        self.data, self.scaled, self.dispersion = data, scaled, dispersion_of(data, start.logit)
        self.gain, count = gain_of(data, start.logit), (1 + HARMONICS) * len(scaled)
        self.regression = self._regression(start)
        self.smooth = np.insert(np.zeros(len(start.prior), dtype=bool), 2, np.ones(count, dtype=bool))
        self.loose = np.insert([1.0, 1.0, *start.prior[2:]], 2, np.full(count, BAND_STIFFNESS * len(scaled)))
        self.start = np.insert(start.coefficients, 2, np.zeros(count))
        self.gradient, self.information = self.regression.derivatives(self.start)

    def _regression(self, start: SparseFit) -> Regression:
        def terms(rows: slice) -> Array:
            return basis(start.terms[1, rows], self.scaled[:, rows], list(start.terms[2:, rows]))

        return Regression(terms, self.data, self.dispersion)

    def unchanged(self, folds: int) -> Calibration:
        """The starting point as it is."""
        logit = self.regression.logit(self.start)
        return Calibration(np.repeat(self.start[:, None], folds + 1, axis=1), logit)

    def fitted(self, fold: Array, folds: int) -> Calibration:
        # The slope is held. Given the spectra, a held-out score runs against its own fold's fluctuations, so a joint
        # fit would shrink it far too much.
        centre, prior = np.zeros(len(self.start)), self.loose.copy()
        centre[1], prior[1] = self.start[1], HELD
        prior[self.smooth] *= _tightening(self.scaled)
        likeliest = _likeliest_stiffness(self.gradient, self.information, prior, self.smooth)
        prior[self.smooth] *= min(likeliest, max(1, STIFFNESS_GAIN / max(self.gain, 1e-9)))
        best = self.regression.fit(centre, prior, start=self.start, information=self.information)

        # One Newton step takes a fold's events out of their own calibration.
        logit = self.regression.logit(best)
        by_fold = residuals(self.data, logit)[0][:, None] * (fold[:, None] == np.arange(folds))
        others = inverse_root(self.information * (1 - 1 / folds), prior)
        steps = others @ (others.T @ self.regression.sums(by_fold)) / self.dispersion
        coefficients = np.column_stack([best[:, None] - steps, best])
        held_out = np.take_along_axis(self.regression.logit(coefficients), fold[:, None], axis=1)[:, 0]
        return Calibration(coefficients, held_out)

    def band(self, logit: Array) -> Array:
        """At some log factors, a root of the sandwich covariance A^-1 (S + prior) A^-1, with A = I + prior.

        I is the information, and S the sum of squares of the rows' gradients, so it holds for unequal, negative and
        paired weights. The prior is looser than the fit's, to cover what the penalties hold back.
        """
        scatter = self.regression.products(residuals(self.data, logit)[0] ** 2) / self.dispersion**2
        root = inverse_root(self.information, self.loose)
        values, vectors = np.linalg.eigh(root.T @ (scatter + np.diag(self.loose)) @ root)
        return (root @ (vectors * np.sqrt(np.maximum(values, 0)))).astype(np.float32)
