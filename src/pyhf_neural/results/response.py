"""An observable of unfolded objects, and the matrix A that takes its true spectrum to the expected unfolded one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.config.binning import MAX_SPECTRUM_BINS
from pyhf_neural.errors import UserError
from pyhf_neural.events.expressions import reads_lists
from pyhf_neural.events.histograms import bin_index, expression_of
from pyhf_neural.events.jets import observe

SHORTHANDS = {
    "HT": "Sum$(pt)",
    "mjj": "sqrt((e[0] + e[1])**2 - (px[0] + px[1])**2 - (py[0] + py[1])**2 - (pz[0] + pz[1])**2)",
}


class Axis(NamedTuple):
    expression: str
    edges: Array


def values_of(
    expressions: Sequence[str], values: Array, names: Sequence[str], event: Array | None, events: int
) -> Iterator[Array]:
    """Each expression per object or, given each object's event, per event with lists by falling first feature."""
    counts = None
    if event is not None:
        values, counts = values[np.lexsort((-values[:, 0], event))], np.bincount(event, minlength=events)
    return (
        observe(text if text in names else SHORTHANDS.get(text, text), values, names, counts) for text in expressions
    )


@dataclass(frozen=True)
class Observable:
    """One or more axes, for the objects or events that pass `cut`. Bins are flattened with the last axis fastest."""

    axes: list[Axis]
    cut: str | None = None

    @classmethod
    def of(cls, axes: Any, cut: str | None = None) -> "Observable":
        """From a hist axis that is named after its expression, or a tuple of them."""
        if isinstance(axes, Observable):
            return axes
        listed = axes if isinstance(axes, tuple | list) else [axes]
        observable = cls([Axis(expression_of(axis), np.array(axis.edges)) for axis in listed], cut)
        if observable.size > MAX_SPECTRUM_BINS:
            raise UserError(f"A spectrum may have {MAX_SPECTRUM_BINS} bins, not {observable.size}.")
        return observable

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.edges) - 1 for axis in self.axes)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def expressions(self) -> list[str]:
        return [*(axis.expression for axis in self.axes), *filter(None, [self.cut])]

    @property
    def per_event(self) -> bool:
        return any(reads_lists(SHORTHANDS.get(text, text)) for text in self.expressions)

    def bins(self, values: Array, names: Sequence[str], event: Array, events: int) -> Array:
        """The bin of each object, or of each event. Outside, it is `size`."""
        found = list(values_of(self.expressions, values, names, event if self.per_event else None, events))
        index, inside = np.zeros(len(found[0]), dtype=int), found[-1] != 0 if self.cut else True
        for axis, column, count in zip(self.axes, found, self.shape, strict=False):
            position = bin_index(axis.edges, column)
            index, inside = index * count + position, inside & (position < count)
        return np.where(inside, index, self.size)


@dataclass(frozen=True)
class Cells:
    """Truth cells: `fine` axes subdivide the observable's, and `classes` split by what else the response depends on.

    Every axis has a cell below its first edge and one above its last, so that all migration is counted.
    """

    fine: list[Axis]
    classes: list[Axis]
    per_event: bool

    @property
    def shape(self) -> tuple[int, int]:
        return prod(len(axis.edges) + 1 for axis in self.fine), prod(len(axis.edges) + 1 for axis in self.classes)

    def index(self, values: Array, names: Sequence[str], event: Array, events: int) -> Array:
        axes, index = [*self.fine, *self.classes], np.zeros((), dtype=int)
        found = values_of([axis.expression for axis in axes], values, names, event if self.per_event else None, events)
        for axis, column in zip(axes, found, strict=True):
            index = index * (len(axis.edges) + 1) + np.searchsorted(
                axis.edges, np.nan_to_num(column, nan=-np.inf), side="right"
            )
        return index

    def counts(self, values: Array, names: Sequence[str], event: Array, events: int, weight: Array) -> sparse.csr_array:
        """(events, cells). `weight` is per object, or per event for an event observable."""
        rows = np.arange(events) if self.per_event else event
        return sparse.csr_array(
            (weight, (rows, self.index(values, names, event, events))), shape=(events, prod(self.shape))
        )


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
        """(bins, fine cells): 1 where a fine cell lies in a bin."""
        result = np.ones((1, 1))
        for axis, fine in zip(self.observable.axes, self.cells.fine, strict=False):
            inside = bin_index(axis.edges, np.concatenate([[-np.inf], fine.edges]))
            result = np.kron(result, inside == np.arange(len(axis.edges) - 1)[:, None])
        return np.kron(result, [0, 1]) if self.observable.cut else result

    def rebinning(self, histogram: Any) -> Array:
        """(fine cells, the histogram's bins with both flow bins), for a histogram at least as fine as the cells."""
        if len(self.cells.fine) > 1 or len(histogram.axes) > 1:
            raise UserError("For a spectrum with a cut or two axes, give the prediction as truth-level events.")
        fine, edges = self.cells.fine[0].edges, np.array(histogram.axes[0].edges)
        if histogram.axes[0].extent != len(edges) + 1:
            raise UserError("The prediction needs its underflow and overflow bins, since events migrate from them.")
        cell = np.searchsorted(fine, edges + 1e-9 * np.ptp(fine), side="right")
        if not np.isin(np.arange(1, len(fine) + 1), cell).all():
            raise UserError("The prediction's bins are too coarse or too few. Fill it on `truth_axis`, or give events.")
        below = np.array([np.interp(fine, edges, np.arange(len(edges)) > i) for i in range(len(edges) - 1)])
        overlap = np.diff(np.pad(below, ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1))), axis=1)
        return np.vstack([np.eye(len(fine) + 1)[0], overlap, np.eye(len(fine) + 1)[-1]]).T

    def to_json(self) -> dict[str, Any]:
        axes = {"axes": self.observable.axes, "truth_axes": self.cells.fine, "class_axes": self.cells.classes}
        listed = {key: [axis._asdict() for axis in each] for key, each in axes.items()}
        return listed | {"cut": self.observable.cut, "A": self.matrix, "truth": self.truth}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        axes, fine, classes = (
            [Axis(a["expression"], np.array(a["edges"])) for a in content[key]]
            for key in ("axes", "truth_axes", "class_axes")
        )
        observable = Observable(axes, content["cut"])
        return cls(
            observable, Cells(fine, classes, observable.per_event), np.array(content["A"]), np.array(content["truth"])
        )
