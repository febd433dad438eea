"""A sample: events from files or arrays, with their cut and weights, read chunk by chunk."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events import expressions
from pyhf_neural.events.sources import Arrays, Columns, Piece, Source, expand, open_file
from pyhf_neural.parallel import parallel_map, portable

Result = TypeVar("Result")


@dataclass(frozen=True)
class Chunk:
    """Some entries of one file: `entry` counts within the file, and `row` within the whole sample."""

    origin: str
    columns: Columns
    entry: Array
    row: Array
    weight: Array

    def __len__(self) -> int:
        return len(self.entry)

    def where(self, keep: Array) -> "Chunk":
        if keep.all():
            return self
        columns = {name: values[keep] for name, values in self.columns.items()}
        return Chunk(self.origin, columns, self.entry[keep], self.row[keep], self.weight[keep])

    def raw(self, expression: str) -> Any:
        """One value or one list per entry, unchecked."""
        values = expressions.evaluate(expression, self.columns)
        return np.full(len(self), values) if values.ndim == 0 else values

    def values(self, expression: str, *, absent: float | None = None) -> Array:
        """One finite number per entry. `absent` stands in where an entry has none, as past the end of a list."""
        values = self.raw(expression)
        if values.ndim > 1:
            raise UserError(f"'{expression}' is a list per entry. Pick one value, with [0], Sum$() or Max$().")
        if absent is not None:
            values = np.where(np.isnan(values), absent, values)
        self.require(np.isfinite(values), expression)
        return values

    def passes(self, cut: str | None) -> Array:
        if cut is None:
            return np.ones(len(self), dtype=bool)
        # A comparison with NaN is false, which would drop a corrupt event without a word.
        for name in expressions.branches(cut, self.columns, self.origin):
            if self.columns[name].ndim == 1:
                self.values(name)
        return self.values(cut) != 0

    def require(self, good: Array, expression: str) -> None:
        if not good.all():
            raise UserError(
                f"{self.origin}: '{expression}' is NaN, infinite or absent in entry {self.entry[np.argmin(good)]}."
            )


class Factor(Protocol):
    """Something that multiplies each event's weight."""

    @property
    def expressions(self) -> list[str]: ...

    def __call__(self, chunk: Chunk) -> Array: ...


class Sample:
    """Events from file names or patterns, or from arrays by name (dict, awkward, pandas or Arrow).

    `weight` is an expression; without it, a branch called `weight` is used where there is one. `scale`
    multiplies every weight. With `cross_section`, the weights are first scaled to add up to it, over
    all entries before `cut`; give `sum_of_weights` where the files hold only some of the generated events.
    """

    def __init__(
        self,
        events: Any,
        *,
        weight: str | None = None,
        cut: str | None = None,
        tree: str | None = None,
        scale: float = 1.0,
        cross_section: float | None = None,
        sum_of_weights: float | None = None,
    ) -> None:
        names = [events] if isinstance(events, str | os.PathLike) else events
        self.paths = expand(list(names)) if isinstance(names, list | tuple) else []
        sources = [open_file(path, tree) for path in self.paths] or [Arrays(events)]
        self.sources: list[Source] = [source for source in sources if source.size] or sources[:1]
        if weight is None:
            weight = "weight" if any("weight" in source.branches for source in self.sources) else "1"
        self.weight, self.scale, self.stride = weight, 1.0, 1
        self.cut: str | None = None
        self.factor: Factor | None = None
        if cross_section is not None:
            total = self.total() if sum_of_weights is None else sum_of_weights
            if total <= 0:
                raise UserError(
                    f"The weights of {self} add up to {total:g}, so they can't be scaled to a cross-section."
                )
            scale *= cross_section / total
        self.cut, self.scale = cut, scale

    def __repr__(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0].name + (f" and {more} more file(s)" if more else "")

    def __len__(self) -> int:
        return sum(source.size for source in self.sources)

    @property
    def branches(self) -> list[str]:
        return list(self.sources[0].branches)

    @property
    def tree(self) -> str | None:
        return getattr(self.sources[0], "tree", None)

    def changed(self, **changes: Any) -> "Sample":
        """A copy with another `weight`, `cut`, `scale` or `factor`."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def selected(self, cut: str | None) -> "Sample":
        """The events that also pass `cut`."""
        return self.changed(cut=f"({self.cut}) && ({cut})" if self.cut and cut else self.cut or cut)

    def thinned(self, most: int) -> "Sample":
        """Every nth entry, so that about `most` remain. The weights are not scaled up."""
        return self.changed(stride=max(1, -(-len(self) // most)))

    def has(self, wanted: Iterable[str]) -> bool:
        try:
            self._needed(self.sources[0], wanted)
        except UserError:
            return False
        return True

    def total(self) -> float:
        return float(sum(self.map(lambda chunk: chunk.weight.sum(), [], label="Summing weights")))

    def map(self, function: Callable[[Chunk], Result], wanted: Sequence[str], *, label: str) -> Iterator[Result]:
        """Apply a function to every chunk, in order, reading only what the `wanted` expressions need."""
        tasks, first_row = [], 0
        for source in self.sources:
            needed = self._needed(source, wanted)
            tasks += [(piece, needed, first_row) for piece in source.pieces(needed)]
            first_row += source.size
        work = partial(_process, function, self.changed(sources=[]))
        for results in parallel_map(portable(work), tasks, label=label):
            yield from results

    def _needed(self, source: Source, wanted: Iterable[str]) -> set[str]:
        texts = [*wanted, self.weight, self.cut or "1", *(self.factor.expressions if self.factor else [])]
        return {name for text in texts for name in expressions.branches(text, source.branches, source.name)}


def _process(
    function: Callable[[Chunk], Result], sample: Sample, task: tuple[Piece, set[str], int]
) -> Iterator[Result]:
    piece, needed, first_row = task
    start = piece.start
    for size, columns in piece.source.read(needed, piece.start, piece.stop):
        entry = np.arange(start, start + size)
        start += size
        chunk = Chunk(piece.source.name, columns, entry, entry + first_row, np.ones(size))
        chunk = chunk.where(chunk.passes(sample.cut) & (chunk.row % sample.stride == 0))
        if len(chunk):
            chunk.weight[:] = (
                chunk.values(sample.weight) * sample.scale * (sample.factor(chunk) if sample.factor else 1)
            )
            yield function(chunk)


def as_sample(events: Any, *, tree: str | None = None, weight: str | None = None) -> Sample:
    """Let the API take files and arrays wherever it takes a Sample."""
    return events if isinstance(events, Sample) else Sample(events, tree=tree, weight=weight)
