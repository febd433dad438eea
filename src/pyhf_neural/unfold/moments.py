"""What an unfolder knows about a whole data set. Everything here adds up over chunks."""

from dataclasses import dataclass, fields
from math import comb
from typing import Self

import numpy as np
import torch

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.space import Space

ORDERS = np.arange(1, 7)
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
        return cls(low, np.maximum(high, low + 1e-6))

    def bins(self, points: Array, axis: int, count: int) -> Array:
        position = (points[:, axis] - self.low[axis]) / (self.high[axis] - self.low[axis])
        return np.clip(position * count, 0, count - 1).astype(np.int64)

    def cells(self, points: Array, axis: int, rows: int) -> Array:
        """Bins of the first coordinate, crossed with those of another."""
        return self.bins(points, 0, rows) * ACROSS + self.bins(points, axis, ACROSS)

    def reco_cells(self, points: Array, axes: list[int]) -> list[Array]:
        return [self.bins(points, 0, FINE), *(self.cells(points, axis, COARSE) for axis in axes[1:])]


@dataclass(frozen=True)
class Moments:
    """Weighted sums over reco objects.

    `powers` are those of the first feature, from the 0th to the 6th. `spectrum` is the first coordinate in
    fine bins, and `crossed` has each other open coordinate against it. `sizes` counts the objects, and sums
    their squared weights, their absolute weights, and those of the ones outside the training range.
    """

    powers: Array
    spectrum: Array
    crossed: Array
    sizes: Array

    @classmethod
    def of(cls, values: Array, weight: Array, space: Space, grid: Grid) -> Self:
        with torch.no_grad():
            points = space.coordinates(torch.as_tensor(values, device=space.low.device))
            outside = space.outside(points).cpu().numpy()
        fine, *crossed = grid.reco_cells(points.cpu().numpy(), space.open)
        terms = np.vander(values[:, 0].astype(float), 7, increasing=True)
        return cls(
            powers=weight @ terms,
            spectrum=np.bincount(fine[~outside], weight[~outside], FINE),
            crossed=np.array([np.bincount(cells[~outside], weight[~outside], COARSE * ACROSS) for cells in crossed]),
            sizes=np.array(
                [len(weight), np.square(weight, dtype=float).sum(), abs(weight).sum(), abs(weight[outside]).sum()]
            ),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def effective(self) -> float:
        return float(self.powers[0] ** 2 / self.sizes[1])

    @property
    def outside(self) -> float:
        return float(self.sizes[3] / self.sizes[2])

    @property
    def six(self) -> Array:
        """The mean and the 2nd to 6th central moments, each scaled to the unit of the mean."""
        raw = self.powers / self.powers[0]
        central = [sum(comb(n, k) * raw[k] * (-raw[1]) ** (n - k) for k in range(n + 1)) for n in ORDERS[1:]]
        # The root of an odd moment near zero would magnify its noise, so below the width's power it is linear.
        size = np.maximum(np.abs(central), max(central[0], 1e-30) ** (ORDERS[1:] / 2))
        return np.array([raw[1], *central / size ** (1 - 1 / ORDERS[1:])])
