"""A smooth log weight over truth cells, fitted so that a response matrix turns it into the observed counts.

It maximises the Poisson likelihood less a penalty on the differences of B-spline coefficients (Eilers and Marx,
Statistical Science 11, 89). The penalties' strengths maximise the evidence (Wood and Fasiolo, Biometrics 73, 1071).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.interpolate import BSpline

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.objects.moments import ACROSS

# Truth cells along one coordinate, and the splines' numbers of coefficients.
ROWS, KNOTS, CROSSED_KNOTS = 192, 64, (14, 14)
# Keeps the exponential finite during a line search. No fit ends near it.
LIMIT = 25.0
# The constants below were tuned on a peaked validation spectrum.
# A strength is shared with neighbours within LOCALITY knots, and a little with all others.
LOCALITY, POOLING = 1.0, 0.002
WEAKEST, STRONGEST = 0.3, 1e5
# A prior on each strength: a feature must stand out from the noise before its penalty relaxes.
RELUCTANCE = 0.15


@cache
def splines(count: int, points: int) -> Array:
    """Cubic B-splines at the centres of equal bins."""
    knots = np.arange(-3, count + 1) / (count - 3)
    return BSpline.design_matrix((np.arange(points) + 0.5) / points, knots, 3).toarray()


class Smoothness(NamedTuple):
    """A basis, the differences of its coefficients to penalise, and which of those share a strength."""

    basis: Array
    differences: Array
    sharing: Array
    tolerance: float


@cache
def along_one() -> Smoothness:
    # Neighbours share a strength, so a peak may be sharp while the rest stays smooth.
    position = np.arange(KNOTS - 2)
    sharing = np.exp(-0.5 * ((position[:, None] - position) / LOCALITY) ** 2) + POOLING / KNOTS
    return Smoothness(splines(KNOTS, ROWS), np.diff(np.eye(KNOTS), 2, axis=0), sharing, 0.02)


@cache
def crossed() -> Smoothness:
    rows, columns = (np.eye(count) for count in CROSSED_KNOTS)
    groups = [
        np.kron(rows.mean(0, keepdims=True), np.diff(columns, axis=0)),
        np.kron(np.diff(rows, axis=0), np.diff(columns, axis=0)),
    ]
    basis = np.kron(splines(len(rows), ROWS), splines(len(columns), ACROSS))
    return Smoothness(basis, np.vstack(groups), linalg.block_diag(*(np.ones((len(g), len(g))) for g in groups)), 0.5)


class SplineFit(NamedTuple):
    """`influence` is d coefficients / d counts, (reco cells, coefficients), and `open` is H^-1 P H^-1."""

    coefficients: Array
    influence: Array
    open: Array
    chi2: float
    ndf: float


def match_counts(
    response: sparse.csr_array, simulated: Array, offset: Array, counts: Array, smooth: Smoothness
) -> SplineFit:
    """Maximise the penalised Poisson likelihood of `counts`, and with it the evidence for the penalties' strengths."""
    used = simulated > 1e-6
    response, simulated, counts = response[used], simulated[used], np.maximum(counts[used], 0)
    basis, differences, sharing, _ = smooth
    offset = offset + np.log(max(counts.sum(), 1e-9) / (response @ np.exp(offset)).sum())
    theta, strength = np.zeros(basis.shape[1]), np.full(len(differences), 20.0)

    def predict(theta: Array) -> tuple[Array, Array]:
        weights = np.exp(np.clip(offset + basis @ theta, -LIMIT, LIMIT))
        return weights, np.maximum(response @ weights, 1e-12)

    weights, expected = predict(theta)
    for iteration in range(40):
        penalty = differences.T @ (strength[:, None] * differences) + 0.01 * np.eye(len(theta))
        # A cell counts for less where the simulation has fewer entries than the data.
        trust = 1 / (1 + expected / simulated)
        jacobian = response @ (weights[:, None] * basis)
        fisher = jacobian.T @ ((trust / expected)[:, None] * jacobian)
        covariance = np.linalg.inv(fisher + penalty)
        gradient = jacobian.T @ (trust * (counts / expected - 1)) - penalty @ theta
        step = covariance @ gradient
        for size in 0.5 ** np.arange(20):
            trial = theta + size * step
            weights, new = predict(trial)
            gain = trust @ (counts * np.log(new / expected) - new + expected)
            if gain >= (trial @ penalty @ trial - theta @ penalty @ theta) / 2:
                break
        theta, expected = trial, new
        if iteration > 3 and gradient @ step < smooth.tolerance:
            break
        # Fellner and Schall's update: each strength is its share of the degrees of freedom over its square.
        freedom = strength * ((differences @ (np.linalg.inv(penalty) - covariance)) * differences).sum(1)
        strength = np.clip(
            (sharing @ freedom + RELUCTANCE) / (sharing @ (differences @ theta) ** 2 + 1e-6), WEAKEST, STRONGEST
        )
    filled = expected > 5
    chi2 = (trust * (counts - expected) ** 2 / expected)[filled].sum()
    influence = np.zeros((len(used), len(theta)))
    influence[used] = (trust / expected)[:, None] * jacobian @ covariance
    return SplineFit(
        theta, influence, covariance @ penalty @ covariance, chi2, max(filled.sum() - (covariance * fisher).sum(), 1)
    )
