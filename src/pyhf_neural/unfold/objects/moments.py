"""What a per-object model knows about a whole data set. Everything here adds up over chunks."""

from dataclasses import dataclass
from math import comb
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.prior import Summary

ORDERS = np.arange(1, 7)
# Reco bins: FINE for one coordinate alone, and COARSE for the first times ACROSS for another.
FINE, COARSE, ACROSS = 128, 16, 24


@dataclass(frozen=True)
class Grid:
    """Equal bins in each coordinate. The outermost bins also take what lies beyond."""

    low: Array
    high: Array

    @classmethod
    def learn(cls, points: Array) -> Self:
        low, high = np.quantile(points, [0.0005, 0.9995], axis=0)
        low[0], high[0] = points[:, 0].min(), points[:, 0].max()
        return cls(low, np.maximum(high, low + 1e-6 * np.maximum(abs(low), 1)))

    def bins(self, points: Array, axis: int, count: int) -> Array:
        position = (points[:, axis] - self.low[axis]) / (self.high[axis] - self.low[axis])
        return np.clip(position * count, 0, count - 1).astype(np.int32)

    def cells(self, points: Array, axis: int, rows: int) -> Array:
        """Bins of the first coordinate, crossed with those of another."""
        return self.bins(points, 0, rows) * ACROSS + self.bins(points, axis, ACROSS)


@dataclass(frozen=True)
class Moments(Summary):
    """`powers` are the weighted sums of the first feature's 0th to 6th power. `spectra` has each of the prior's
    coordinates in fine bins, and `crossed` each but the first against the first."""

    powers: Array
    spectra: Array
    crossed: Array

    @classmethod
    def of(cls, first: Array, points: Array, weight: Array, outside: Array, grid: Grid, axes: list[int]) -> Self:
        inside = weight * ~outside
        return cls(
            *cls.sums(weight, outside),
            powers=cls.powers_of(first, weight),
            spectra=np.array([np.bincount(grid.bins(points, axis, FINE), inside, FINE) for axis in axes]),
            crossed=np.array([np.bincount(grid.cells(points, a, COARSE), inside, COARSE * ACROSS) for a in axes[1:]]),
        )

    @staticmethod
    def powers_of(values: Array, weight: Array) -> Array:
        return weight @ np.vander(values.astype(float), 7, increasing=True)

    @property
    def six(self) -> Array:
        return self.six_of(self.powers)

    @staticmethod
    def six_of(powers: Array) -> Array:
        """The mean and the 2nd to 6th central moments, each scaled to the unit of the mean."""
        raw = powers / powers[0]
        central = [sum(comb(n, k) * raw[k] * (-raw[1]) ** (n - k) for k in range(n + 1)) for n in ORDERS[1:]]
        # The root of an odd moment near zero would magnify its noise, so below the width's power it is linear.
        size = np.maximum(np.abs(central), max(central[0], 1e-30) ** (ORDERS[1:] / 2))
        return np.array([raw[1], *central / size ** (1 - 1 / ORDERS[1:])])
