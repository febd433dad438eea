"""The matrix A, which takes a true spectrum to the expected unfolded one, and the detector's own migration."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.results.observable import Axis, Observable, Observed


@dataclass(frozen=True)
class Cells:
    """Truth cells: `fine` axes subdivide the observable's, and `classes` split by what else the response depends on.

    Every axis has a cell below its first edge and one above its last, so that all migration is counted. The lowest
    cell also takes the rows for which the axis has no value, such as events without a third jet.
    """

    fine: list[Axis]
    classes: list[Axis]

    @property
    def shape(self) -> tuple[int, int]:
        return prod(axis.size + 2 for axis in self.fine), prod(axis.size + 2 for axis in self.classes)

    @property
    def expressions(self) -> list[str]:
        return [axis.expression for axis in (*self.fine, *self.classes)]

    def index(self, observed: Observed, rows: int) -> Array:
        index = np.zeros(rows, dtype=int)
        for axis in (*self.fine, *self.classes):
            values = observed[axis.expression]
            position = np.where(np.isnan(values), 0, np.searchsorted(axis.edges, values, side="right"))
            index = index * (axis.size + 2) + position
        return index

    def membership(self, observable: Observable) -> Array:
        """(bins, fine cells): 1 where a fine cell lies in a bin."""
        result = np.ones((1, 1))
        for axis, fine in zip(observable.axes, self.fine, strict=False):
            inside = axis.bin_of(np.concatenate([[-np.inf], fine.edges]))
            result = np.kron(result, inside == np.arange(axis.size)[:, None])
        return np.kron(result, [0, 1]) if observable.cut else result


@dataclass(frozen=True)
class Response:
    """`matrix` is A, (bins, fine cells, classes). `truth` is the spectrum that the simulation was reweighted to."""

    observable: Observable
    cells: Cells
    matrix: Array
    truth: Array

    @property
    def marginal(self) -> Array:
        """A for fine cells alone, with the classes mixed as in the data."""
        total = self.truth.sum(axis=1, keepdims=True)
        share = np.divide(self.truth, total, out=np.full(self.truth.shape, 1 / self.truth.shape[1]), where=total > 0)
        return np.einsum("bfc,fc->bf", self.matrix, share)

    @property
    def membership(self) -> Array:
        return self.cells.membership(self.observable)

    def rebinning(self, histogram: Any) -> Array | None:
        """(fine cells, a histogram's bins with both flow bins), if the histogram is at least as fine as the cells."""
        if len(self.cells.fine) != 1 or len(histogram.axes) != 1:
            return None
        fine, edges = self.cells.fine[0].edges, np.array(histogram.axes[0].edges)
        cell = np.searchsorted(fine, edges + 1e-9 * np.ptp(fine), side="right")
        if histogram.axes[0].extent != len(edges) + 1 or not np.isin(np.arange(1, len(fine) + 1), cell).all():
            return None
        below = np.array([np.interp(fine, edges, np.arange(len(edges)) > i) for i in range(len(edges) - 1)])
        overlap = np.diff(np.pad(below, ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1))), axis=1)
        return np.vstack([np.eye(len(fine) + 1)[0], overlap, np.eye(len(fine) + 1)[-1]]).T


@dataclass(frozen=True)
class Migration:
    """The simulation, reweighted like the data, by reco bin (rows) and truth bin (columns).

    The last row holds what is not reconstructed in any bin, and the last column what lies in no truth bin. A share is
    NaN where its bin is empty.
    """

    counts: Array

    @property
    def purity(self) -> Array:
        """The share of each reco bin that comes from the same truth bin."""
        return _share(self.counts.diagonal(), self.counts.sum(axis=1))[:-1]

    @property
    def efficiency(self) -> Array:
        """The share of each truth bin that is reconstructed in any bin."""
        return _share(self.counts[:-1].sum(axis=0), self.counts.sum(axis=0))[:-1]

    @property
    def fakes(self) -> Array:
        """The share of each reco bin that comes from no truth bin."""
        return _share(self.counts[:, -1], self.counts.sum(axis=1))[:-1]

    @property
    def matrix(self) -> Array:
        """(reco bins, truth bins): the probability to be reconstructed in a bin, given the truth bin."""
        return _share(self.counts, self.counts.sum(axis=0))[:-1, :-1]


def _share(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.full(part.shape, np.nan), where=whole > 0)
