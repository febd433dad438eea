"""The fine cells in which a measurement counts, at truth and at detector level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import Side
from pyhf_neural.results.observable import Axis, Functions, Observable, observe, slices_of
from pyhf_neural.results.response import Cells

# A spectrum's bins are split into about this many cells, but each into 2 to 8 parts. A resolution is then a few cells
# wide, even where the bins are several resolutions wide.
FINE_CELLS, FEWEST_PARTS, MOST_PARTS = 80, 2, 8
# The simulation's quantiles split wide bins further, and the range outside the bins: so many for one axis, and for two.
QUANTILES = {1: 60, 2: 12}
# A class needs this many simulated rows in an average cell, so that A is not mostly noise, and A this many entries
# at most, so that a spectrum's file stays small.
ROWS_PER_CELL, LARGEST_MATRIX = 30, 300_000
CLASS_SHARES = (0.15, 0.45, 0.8)


@dataclass(frozen=True)
class Binner:
    """Sorts the rows of one side into the fine cells of several observables, which lie side by side."""

    side: Side
    observables: Sequence[Observable]
    cells: Sequence[Cells]
    functions: Functions

    @classmethod
    def of(cls, side: Side, observables: Sequence[Observable], functions: Functions, examples: Array) -> Self:
        """`examples` are rows that are distributed like the data."""
        texts = [axis.expression for each in observables for axis in each.axes]
        observed = observe(side, texts, examples, functions)
        return cls(side, observables, [_fine_cells(each, observed) for each in observables], functions)

    def with_classes(self, examples: Array, rows: float) -> Self:
        """Split the cells by what else the response depends on, as far as `rows` simulated ones allow."""
        describing, split = self.side.describing(examples), []
        for observable, cells in zip(self.observables, self.cells, strict=True):
            room = min(rows / ROWS_PER_CELL, LARGEST_MATRIX / observable.size)
            for text, values in describing.items():
                edges = np.unique(np.nanquantile(values, CLASS_SHARES))
                if text not in observable.expressions and prod(cells.shape) * (len(edges) + 1) <= room:
                    cells = Cells(cells.fine, [*cells.classes, Axis(text, edges)])
            split.append(cells)
        return replace(self, cells=split)

    @cached_property
    def spans(self) -> list[slice]:
        """Where each observable's fine cells lie."""
        ends = np.cumsum([0, *(cells.shape[0] for cells in self.cells)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def parts(self) -> list[slice]:
        """Where each observable's bins lie."""
        return slices_of(self.observables)

    @cached_property
    def binning(self) -> sparse.csr_array:
        """(fine cells, bins): 1 where a cell lies in a bin."""
        blocks = [cells.membership(each).T for cells, each in zip(self.cells, self.observables, strict=True)]
        return sparse.block_diag([sparse.csr_array(block) for block in blocks], format="csr")

    def index(self, values: Array, *, classes: bool = False) -> list[Array]:
        """For each observable, the cell of each row."""
        listed = self.cells if classes else [Cells(cells.fine, []) for cells in self.cells]
        observed = observe(self.side, [text for each in listed for text in each.expressions], values, self.functions)
        return [cells.index(observed, len(values)) for cells in listed]

    def counts(self, values: Array, weight: Array) -> sparse.csr_array:
        """(rows, fine cells). `weight` is (rows, K), where `values` holds K consecutive entries for each row."""
        filled = np.flatnonzero(weight)
        found = self.index(values[filled]) if len(filled) else [filled] * len(self.cells)
        columns = np.concatenate([index + span.start for index, span in zip(found, self.spans, strict=True)])
        rows, entries = (np.tile(each, len(found)) for each in (filled // weight.shape[1], weight.ravel()[filled]))
        return sparse.csr_array((entries.astype(float), (rows, columns)), shape=(len(weight), self.spans[-1].stop))


def _fine_cells(observable: Observable, observed: dict[str, Array]) -> Cells:
    count = max(len(observable.axes), 1)
    parts = int(np.clip((FINE_CELLS / observable.size) ** (1 / count), FEWEST_PARTS, MOST_PARTS))
    fine = [_subdivided(axis, observed[axis.expression], parts, QUANTILES[count]) for axis in observable.axes]
    return Cells([*fine, *([Axis(f"({observable.cut}) != 0", np.array([0.5]))] if observable.cut else [])], [])


def _subdivided(axis: Axis, values: Array, parts: int, quantiles: int) -> Axis:
    values = values[np.isfinite(values)]
    if not len(values):
        raise UserError(f"'{axis.expression}' is undefined for every simulated object or event.")
    inner = np.interp(np.arange(axis.size * parts + 1) / parts, np.arange(axis.size + 1), axis.edges)
    # From the lowest 1% to the highest 0.1%, and denser toward the ends, where a spectrum changes fastest.
    extra = np.unique(np.quantile(values, expit(np.linspace(-4.5, 7, quantiles))))
    spacing = np.gradient(extra) if len(extra) > 1 else 0
    apart = abs(extra[:, None] - inner).min(axis=1) > 0.4 * spacing
    return Axis(axis.expression, np.unique(np.concatenate([inner, extra[apart]])))
