"""Small helpers for covariance matrices, whose entries may differ by many orders of magnitude."""

import numpy as np

from pyhf_neural.aliases import Array


def widths(covariance: Array) -> Array:
    """The standard deviations, with 1 in place of 0 so that they can divide."""
    return np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))


def correlation(covariance: Array) -> Array:
    return covariance / widths(covariance) / widths(covariance)[:, None]


def modes(covariance: Array, smallest: float = 1e-12) -> Array:
    """Rows whose outer products add up to the covariance, largest first."""
    values, vectors = np.linalg.eigh(correlation(covariance))
    kept = values > smallest
    return (vectors[:, kept] * np.sqrt(values[kept]) * widths(covariance)[:, None]).T[::-1]
