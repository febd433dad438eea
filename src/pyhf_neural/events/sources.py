"""Tables of events, in memory or in files, as pieces that can be read independently."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from pyhf_neural.errors import UserError, reading
from pyhf_neural.events.expressions.names import without_colons
from pyhf_neural.events.locations import Location

#: Entries in memory at a time: enough to hide Python's overhead, and few enough to stay near the processor's cache.
CHUNK = 100_000
Columns = dict[str, Any]


def flatten(data: Any, prefix: str = "") -> Columns:
    """Columns by name. A record's fields are named as in NanoAOD: `Jet.pt` becomes `Jet_pt`."""
    if isinstance(data, ak.Array | ak.contents.Content):
        # Going through the layouts leaves out coffea's behaviours, which check every collection that is touched.
        layout = data.layout if isinstance(data, ak.Array) else data
        if not layout.fields:
            return {prefix: ak.Array(layout)} if prefix and not layout.is_record else {}
        data = {name: layout[name] for name in layout.fields}
    elif isinstance(data, pa.Table | pa.RecordBatch):
        return flatten({name: _from_arrow(data[name]) for name in data.column_names}, prefix)
    elif isinstance(data, np.ndarray):
        if data.dtype.names is None:
            return {prefix or "tensor": data}
        data = {name: data[name] for name in data.dtype.names}
    elif not hasattr(data, "items"):
        raise UserError(f"Cannot read events from a {type(data).__name__}. Pass file names, or arrays by name.")
    columns: Columns = {}
    for name, values in data.items():
        if isinstance(values, list | tuple):
            values = ak.Array(values)
        elif not isinstance(values, ak.Array | ak.contents.Content | Mapping):
            values = values if np.ma.isMaskedArray(values) else np.asarray(values)
            if values.dtype.kind == "O" and values.ndim == 1 and isinstance(next(iter(values), 0), list | np.ndarray):
                # A pandas frame holds lists as objects.
                values = ak.from_iter(values)
        more = flatten(values, column_name(prefix, str(name)))
        if twice := columns.keys() & more.keys():
            raise UserError(f"Two columns would both be called '{min(twice)}'. Rename one.")
        columns |= more
    return columns


def column_name(record: str, field: str) -> str:
    return without_colons(f"{record}_{field}" if record else field)


def _from_arrow(column: Any) -> Any:
    # Arrow's own to_numpy imports pandas, which takes longer than reading most files.
    layout = ak.from_arrow(column, highlevel=False)
    layout = layout.project() if layout.is_option and not column.null_count else layout
    return np.asarray(layout.data) if layout.is_numpy else layout


@dataclass(frozen=True)
class Piece:
    """A range of entries of one source: the unit of work that a cluster receives."""

    source: "EventSource"
    start: int
    stop: int


class EventSource:
    """A table of events. It holds no open file, so it can be sent to a worker."""

    name: str
    size: int
    branches: Mapping[str, Any]
    #: The files that it reads, each with its tree.
    files: Sequence[tuple[Location, str | None]] = ()
    #: Entries at which reading can start without decompressing what comes before. None stands for any entry.
    starts: Sequence[int] | None = None
    #: The sum of generator weights before any skim, where the file records it.
    generated: float | None = None

    @property
    def key(self) -> Hashable:
        """Equal for sources that hold the same table."""
        return tuple(self.files) or id(self)

    def pieces(self, names: set[str], size: int) -> list[Piece]:
        """The first `size` entries, in ranges of about a chunk, or as near to that as the file's blocks allow."""
        starts = np.arange(0, size, CHUNK) if self.starts is None else np.array([0, *self.starts])
        starts = starts[starts < size]
        edges = [*starts[np.unique(starts // CHUNK, return_index=True)[1]].tolist(), size]
        return [Piece(self, start, stop) for start, stop in pairwise(edges)]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        """Yield the number of entries and the named columns, for one or more consecutive chunks."""
        raise NotImplementedError


def in_chunks(columns: Columns, size: int) -> Iterator[tuple[int, Columns]]:
    """Equal chunks, so that a piece which is a little longer than a chunk leaves no small remainder."""
    edges = np.linspace(0, size, max(1, round(size / CHUNK)) + 1).astype(int).tolist()
    for low, high in pairwise(edges):
        yield high - low, {name: values[low:high] for name, values in columns.items()}


class Arrays(EventSource):
    """Columns in memory, of which the first row is entry `first`."""

    def __init__(self, columns: Columns, size: int, first: int = 0) -> None:
        self.name, self.branches, self.size, self.first = "the arrays", columns, size, first

    @classmethod
    def of(cls, data: Any) -> "Arrays":
        with reading("the arrays"):
            columns = flatten(data)
        if not columns:
            raise UserError("The arrays have no named columns. Pass them by name, as in {'HT': values}.")
        for name, values in columns.items():
            if isinstance(values, np.ndarray) and values.ndim == 0:
                raise UserError(f"'{name}' is a single value, not an array with one value per event.")
        sizes = {len(values): name for name, values in columns.items()}
        if len(sizes) > 1:
            raise UserError("Arrays differ in length: " + ", ".join(f"{n} has {s}" for s, n in sizes.items()) + ".")
        return cls(columns, next(iter(sizes)))

    def pieces(self, names: set[str], size: int) -> list[Piece]:
        # Each piece carries only its own rows and columns to a worker.
        return [
            Piece(Arrays(self._rows(names, p.start, p.stop), p.stop - p.start, p.start), p.start, p.stop)
            for p in super().pieces(names, size)
        ]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        yield stop - start, self._rows(names, start, stop)

    def _rows(self, names: set[str], start: int, stop: int) -> Columns:
        return {name: self.branches[name][start - self.first : stop - self.first] for name in names}


class WithFriends(EventSource):
    """A table with more columns from others that hold the same events in the same order."""

    def __init__(self, main: EventSource, friends: Sequence[EventSource]) -> None:
        self.main, self.friends = main, friends
        self.name, self.size, self.generated = main.name, main.size, main.generated
        self.files = [file for source in (main, *friends) for file in source.files]
        self.branches = {name: None for source in (main, *friends) for name in source.branches}

    @property
    def key(self) -> Hashable:
        return tuple(source.key for source in (self.main, *self.friends))

    def pieces(self, names: set[str], size: int) -> list[Piece]:
        own = (names | {"event"}) & self.main.branches.keys()
        return [Piece(WithFriends(p.source, self.friends), p.start, p.stop) for p in self.main.pieces(own, size)]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        # Event numbers, where both have them, show whether the order is the same.
        names = names | {"event"}
        extra = [
            (friend, _joined(friend, names & friend.branches.keys(), start, stop))
            for friend in self.friends
            if (names - {"event"}) & friend.branches.keys() or "event" in friend.branches
        ]
        low = 0
        for size, columns in self.main.read(names & self.main.branches.keys(), start, stop):
            for friend, more in extra:
                for name, values in more.items():
                    values = values[low : low + size]
                    if columns.setdefault(name, values) is not values and not _same(columns[name], values):
                        raise UserError(
                            f"'{name}' differs between {self.name} and its friend {friend.name}. "
                            "A friend holds the same events in the same order, and new values need a new name."
                        )
            low += size
            yield size, columns


def _joined(source: EventSource, names: set[str], start: int, stop: int) -> Columns:
    chunks = [columns for _, columns in source.read(names, start, stop)]
    return chunks[0] if len(chunks) == 1 else {name: ak.concatenate([c[name] for c in chunks]) for name in names}


def _same(first: Any, second: Any) -> bool:
    return ak.array_equal(
        first, second, equal_nan=True, dtype_exact=False, same_content_types=False, check_regular=False
    )
