"""The sources of a spectrum's uncertainty, and the chi2 of a difference under them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import chdtrc

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import correlation, widths

STATISTICAL = ("data", "sampling")
LUMINOSITY = "luminosity"
# A direction whose variance is below this share of its bins' own is fixed by a constraint, such as a common total.
# Rounding to ten digits, as in a HEPData table, stays well below it.
CONSTRAINED = 1e-7


class Shift(NamedTuple):
    """What the expected spectrum gains if a source lies at +1 sigma (`up`) or at -1 sigma (`down`), while the analysis
    stays nominal. `kind` is "detector", "generator", "background" or "luminosity"."""

    kind: str
    up: Array
    down: Array

    @property
    def covariance(self) -> Array:
        """The mean square of both sides, which stays right where they have the same sign."""
        return (np.outer(self.up, self.up) + np.outer(self.down, self.down)) / 2

    def mapped(self, function: Callable[[Array], Array]) -> "Shift":
        return Shift(self.kind, function(self.up), function(self.down))


class Agreement(NamedTuple):
    """A chi2 test of one spectrum against another."""

    chi2: float
    ndf: int
    p_value: float


def agreement(difference: Array, covariance: Array) -> Agreement:
    """chi2 = d' C^+ d, with as many degrees of freedom as C has unconstrained directions."""
    values, vectors = linalg.eigh(correlation(covariance))
    free = values > CONSTRAINED
    chi2 = float((((difference / widths(covariance)) @ vectors[:, free]) ** 2 / values[free]).sum())
    return Agreement(chi2, int(free.sum()), float(chdtrc(free.sum(), chi2)) if free.any() else 1.0)


def normalising(values: Array, parts: list[slice]) -> tuple[Array, Array]:
    """Each part divided by its own total, and the Jacobian of that."""
    totals = np.concatenate([np.full(part.stop - part.start, values[part].sum()) for part in parts])
    same = linalg.block_diag(*(np.ones((part.stop - part.start,) * 2) for part in parts))
    return values / totals, (np.eye(len(values)) - same * (values / totals)[:, None]) / totals[:, None]
