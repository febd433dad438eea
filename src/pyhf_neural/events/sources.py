"""ROOT, Parquet and NumPy files and in-memory arrays, as pieces that can be read independently."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError, reading, unknown

CHUNK = 100_000
Columns = dict[str, Any]


def expand(patterns: list[PathLike]) -> list[Path]:
    """The files that some names or wildcard patterns stand for."""
    paths: list[Path] = []
    for pattern in (Path(pattern).expanduser() for pattern in patterns):
        # Folders that exist are taken literally, so that brackets in their names are not wildcards.
        root = next(parent for parent in (pattern, *pattern.parents) if parent.exists())
        rest = str(pattern.relative_to(root))
        found = [root] if root == pattern else sorted(root / name for name in glob.glob(rest, root_dir=root))  # noqa: PTH207
        if not found:
            raise UserError(f"No file matches {pattern}.")
        paths += found
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise UserError(f"{path} is listed twice, which would count its events twice.")
        seen.add(path.resolve())
    return [path.absolute() for path in paths]


def _flatten(data: Any, prefix: str = "") -> Columns:
    """Columns by name. A record's fields are named as in NanoAOD: `Jet.pt` becomes `Jet_pt`."""
    if isinstance(data, ak.Array):
        if not data.fields:
            return {prefix: data}
        data = {name: data[name] for name in data.fields}
    elif isinstance(data, pa.Table | pa.RecordBatch):
        return _flatten({name: _from_arrow(data[name]) for name in data.column_names}, prefix)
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
        elif not isinstance(values, ak.Array | Mapping):
            values = np.asarray(values)
        columns |= _flatten(values, f"{prefix}_{name}" if prefix else str(name))
    return columns


def _from_arrow(column: Any) -> Any:
    return column.to_numpy(zero_copy_only=False) if pa.types.is_primitive(column.type) else ak.from_arrow(column)


@dataclass(frozen=True)
class Piece:
    """A range of entries of one source: the unit of work that a cluster receives."""

    source: "Source"
    start: int
    stop: int


class Source:
    """A table of events. It holds no open file, so it can be sent to a worker."""

    name: str
    size: int
    branches: Mapping[str, Any]

    def pieces(self, names: set[str]) -> list[Piece]:
        return [Piece(self, start, min(start + CHUNK, self.size)) for start in range(0, self.size, CHUNK)]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        """Yield the number of entries and the named columns, for one or more consecutive chunks."""
        raise NotImplementedError


class Arrays(Source):
    def __init__(self, data: Any, first: int = 0) -> None:
        self.name, self.branches, self.first = "the arrays", _flatten(data), first
        sizes = {len(values): name for name, values in self.branches.items()}
        if len(sizes) > 1:
            raise UserError("Arrays differ in length: " + ", ".join(f"{n} has {s}" for s, n in sizes.items()) + ".")
        self.size = next(iter(sizes), 0)

    def pieces(self, names: set[str]) -> list[Piece]:
        # Each piece carries only its own rows and columns to a worker.
        return [
            Piece(Arrays({name: self.branches[name][p.start : p.stop] for name in names}, p.start), p.start, p.stop)
            for p in super().pieces(names)
        ]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        yield stop - start, {name: self.branches[name][start - self.first : stop - self.first] for name in names}


class NumpyFile(Source):
    def __init__(self, path: Path) -> None:
        arrays = Arrays(np.load(path, mmap_mode="r"))
        self.name, self.size, self.branches = str(path), arrays.size, dict.fromkeys(arrays.branches)

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        with reading(self.name):
            yield from Arrays(np.load(self.name, mmap_mode="r")).read(names, start, stop)


class ParquetFile(Source):
    def __init__(self, path: Path) -> None:
        with pq.ParquetFile(path) as file:
            self.name, self.size = str(path), file.metadata.num_rows
            self.starts = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))])
            empty = file.schema_arrow.empty_table()
        self.branches = {name: top for top in empty.column_names for name in _flatten(empty.select([top]))}

    def pieces(self, names: set[str]) -> list[Piece]:
        # A row group can only be read from its start, so pieces are whole groups.
        _, first = np.unique(self.starts[:-1] // CHUNK, return_index=True)
        edges = [*self.starts[first].tolist(), self.size]
        return [Piece(self, edges[i], edges[i + 1]) for i in range(len(first)) if edges[i + 1] > edges[i]]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        groups = np.flatnonzero((self.starts[:-1] >= start) & (self.starts[:-1] < stop)).tolist()
        tops = sorted({self.branches[name] for name in names})
        with reading(self.name), pq.ParquetFile(self.name, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(CHUNK, row_groups=groups, columns=tops):
                yield batch.num_rows, _flatten(batch)


class RootFile(Source):
    def __init__(self, path: Path, tree: str | None) -> None:
        with uproot.open(path) as file:
            trees = file.keys(cycle=False, filter_classname=["TTree", "TNtuple*", "ROOT::*RNTuple"])
            if tree is None:
                if len(trees) != 1 and "Events" not in trees:
                    raise UserError(f"{path} has {len(trees)} trees ({', '.join(trees)}). Name one with 'tree'.")
                tree = trees[0] if len(trees) == 1 else "Events"
            if tree not in trees:
                raise unknown("tree", tree, trees, str(path))
            self.name, self.tree, self.size = str(path), tree, file[tree].num_entries
            self.branches = {key.rsplit("/", 1)[-1]: key for key in file[tree].keys()}  # noqa: SIM118

    def pieces(self, names: set[str]) -> list[Piece]:
        # Opening a file parses all its branches, which would otherwise be repeated for every chunk.
        step = 2 * CHUNK
        return [Piece(self, start, min(start + step, self.size)) for start in range(0, self.size, step)]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        with reading(self.name), uproot.open(self.name, array_cache=None) as file:
            tree = file[self.tree]
            columns = {name: tree[self.branches[name]].array(entry_start=start, entry_stop=stop) for name in names}
        for low in range(0, stop - start, CHUNK):
            yield min(CHUNK, stop - start - low), {name: values[low : low + CHUNK] for name, values in columns.items()}


def open_file(path: Path, tree: str | None) -> Source:
    with reading(path):
        if path.suffix.lower() in {".parquet", ".pq", ".parq"}:
            return ParquetFile(path)
        return NumpyFile(path) if path.suffix.lower() == ".npy" else RootFile(path, tree)
