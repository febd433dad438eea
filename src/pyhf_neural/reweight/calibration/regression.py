"""A penalised logistic regression between the samples, by Newton's method.

With terms t, the log ratio is f = t . c, and p = sigmoid(f + log(N1 / N0)) is the chance that an event is the
alternative's. The fit maximises sum [w1 log p + w0 log(1 - p)] / dispersion - (c - centre)^T prior (c - centre) / 2.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import expit

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.reweight.arrays import blocks
from pyhf_neural.reweight.training_set import TrainingSet

LOG_FACTOR_BOUND = 7.0  # Factors lie within exp(+-7). One event of such a weight already ruins a histogram.
CONVERGED = 0.05  # Twice the log-likelihood that is left to gain, where 1 is one standard deviation.
MOST_STEPS = 100
# The information only steers the steps and scales the band, so this many rows of it are enough.
INFORMATION_ROWS = 80_000
HELD = 1e12  # The prior precision of a coefficient that is not to move.
# Paired samples can agree exactly. The model's own precision then sets the errors, at about 1% of the difference.
SMALLEST_DISPERSION = 1e-4


def residuals(data: TrainingSet, logit: Array) -> tuple[Array, Array]:
    """Each row's first derivative of the log-likelihood in its log ratio, and minus the second."""
    odds = math.log(data.sizes[1] / data.sizes[0])
    chance, both = expit(logit.astype(float) + odds), data.weights.sum(axis=0)
    return data.weights[1] - both * chance, both * chance * (1 - chance)


def dispersion_of(data: TrainingSet, logit: Array) -> float:
    """The residuals' variance over that of independent unweighted events. It is near 1 unless samples are paired."""
    residual, information = residuals(data, logit)
    return max(float(residual @ residual / abs(information.sum())), SMALLEST_DISPERSION * data.independence, 1e-10)


def gain_of(data: TrainingSet, logit: Array) -> float:
    """The log-likelihood gain per event over no reweighting, in nats, with both samples counting alike."""
    nominal, alternative = data.shares
    return float(math.log(2) - (nominal @ np.logaddexp(0, logit) + alternative @ np.logaddexp(0, -logit)) / 2)


def normalising_shift(data: TrainingSet, logit: Array) -> float:
    """What to add to the rows' log factors, for the nominal sample's mean factor to be 1 once they are bounded."""
    shift = 0.0
    for _ in range(MOST_STEPS):
        mean = data.shares[0] @ np.exp(np.clip(logit.astype(float) + shift, -LOG_FACTOR_BOUND, LOG_FACTOR_BOUND))
        if mean <= 0:
            break
        if abs(mean - 1) < 1e-7:
            return shift
        shift -= math.log(mean)
    raise UserError("The factors can't be normalised: negative weights cancel the nominal sample where it is needed.")


def inverse_root(information: Array, prior: Array) -> Array:
    """R with R R^T = (information + prior)^-1. Noise from negative weights can't count as negative information."""
    values, vectors = np.linalg.eigh(information / np.sqrt(np.outer(prior, prior)))
    return vectors / np.sqrt(np.maximum(values, 0) + 1) / np.sqrt(prior)[:, None]


class Regression:
    """`terms` gives some rows' terms, (terms, rows). They are many, so they are made anew for each pass."""

    def __init__(self, terms: Callable[[slice], Array], data: TrainingSet, dispersion: float) -> None:
        self.terms, self.data, self.dispersion = terms, data, dispersion
        self.blocks = blocks(len(data))

    def logit(self, coefficients: Array) -> Array:
        """The log ratio of every row, for one set of coefficients or for each of its columns."""
        return np.concatenate([self.terms(rows).T @ coefficients.astype(np.float32) for rows in self.blocks])

    def sums(self, weights: Array) -> Array:
        """The sum of the terms times one weight for each row, or for each column of weights."""
        return np.sum([self.terms(rows) @ weights[rows].astype(np.float32) for rows in self.blocks], 0, dtype=float)

    def products(self, weights: Array) -> Array:
        """The sum of weight * t t^T over the rows."""
        chosen = blocks(min(len(weights), INFORMATION_ROWS))
        total = np.zeros(())
        for rows in chosen:
            # As a matrix times its own transpose, it takes half the time.
            scaled, negative = self.terms(rows) * np.sqrt(abs(weights[rows]), dtype=np.float32), weights[rows] < 0
            against = scaled[:, negative]
            total = total + (scaled @ scaled.T - 2 * against @ against.T).astype(float)
        return total * abs(weights).sum() / abs(weights[: chosen[-1].stop]).sum()

    def derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient and information."""
        residual, information = residuals(self.data, self.logit(coefficients))
        return self.sums(residual) / self.dispersion, self.products(information) / self.dispersion

    def _objective(self, logit: Array, offset: Array, prior: Array) -> float:
        odds = logit + math.log(self.data.sizes[1] / self.data.sizes[0])
        likelihood = self.data.weights[1] @ odds - self.data.weights.sum(axis=0) @ np.logaddexp(0, odds)
        return float(likelihood / self.dispersion - prior @ offset**2 / 2)

    def fit(
        self, centre: Array, prior: Array, *, start: Array | None = None, information: Array | None = None
    ) -> Array:
        """The best coefficients, under a Gaussian prior with that centre and precision."""
        best, last = (centre if start is None else start).astype(float), math.inf
        logit = self.logit(best).astype(float)
        root = None if information is None else inverse_root(information, prior)
        for _ in range(MOST_STEPS):
            residual, curvature = residuals(self.data, logit)
            root = inverse_root(self.products(curvature) / self.dispersion, prior) if root is None else root
            whitened = root.T @ (self.sums(residual) / self.dispersion - prior * (best - centre))
            if (distance := whitened @ whitened) < CONVERGED:
                return best + root @ whitened
            step, before = root @ whitened, self._objective(logit, best - centre, prior)
            change = self.logit(step).astype(float)
            # No log ratio moves by more than 2 at once, and the step is halved until it improves the fit.
            length = min(1.0, 2 / abs(change).max())
            while self._objective(logit + length * change, best + length * step - centre, prior) < before:
                if (length := length / 2) < 1e-6:
                    # Nothing is left to gain beyond rounding, as with paired samples that agree exactly.
                    return best
            best, logit = best + length * step, logit + length * change
            # The information is costly, so it is renewed only when convergence slows.
            root, last = None if distance > last / 2 else root, distance
        raise UserError("The calibration of the factors doesn't converge. Look for a few events with extreme weights.")
