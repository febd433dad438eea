"""ROOT, Parquet and NumPy files as sources. Each file's metadata are parsed once, until the file changes."""

import atexit
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache, reduce
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from pyhf_neural.errors import UserError, reading, unknown
from pyhf_neural.events import sources
from pyhf_neural.events.locations import Location, fingerprint, open_binary
from pyhf_neural.events.sources import Arrays, Columns, EventSource, column_name, flatten, in_chunks

#: ROOT files that stay open. Parsing a NanoAOD tree takes a quarter of a second, and holds some 20 MB.
OPEN_FILES = 16
TREE_CLASSES = ["TTree", "TNtuple*", "ROOT::*RNTuple"]
#: Trees that are read when a file has several and none is named: NanoAOD's, PHYSLITE's two, and Delphes'.
USUAL_TREES = ("Events", "CollectionTree", "EventData", "Delphes")


class StoredSource(EventSource):
    """A source in one file, as the file was when `stamp` was taken."""

    def __init__(self, location: Location, stamp: str, tree: str | None = None) -> None:
        self.location, self.stamp, self.name, self.files = location, stamp, str(location), [(location, tree)]

    def read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        if isinstance(self.location, Path) and fingerprint(self.location) != self.stamp:
            raise UserError(f"{self.name} has changed since its sample was made. Make the sample again.")
        with reading(self.name):
            yield from self._read(names, start, stop)

    def _read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        raise NotImplementedError


class NumpyFile(StoredSource):
    def __init__(self, location: Location, stamp: str) -> None:
        super().__init__(location, stamp)
        if not isinstance(location, Path):
            raise UserError(f"{location}: a NumPy file must be on a local disk.")
        arrays = Arrays.of(np.load(location, mmap_mode="r"))
        self.size, self.branches = arrays.size, dict.fromkeys(arrays.branches)

    def _read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        return Arrays.of(np.load(self.name, mmap_mode="r")).read(names, start, stop)


class ParquetFile(StoredSource):
    def __init__(self, location: Location, stamp: str) -> None:
        super().__init__(location, stamp)
        with open_binary(location) as stream, pq.ParquetFile(stream) as file:
            groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            self.size, self.starts = sum(groups), np.cumsum([0, *groups]).tolist()
            paths = iter([file.schema.column(i).path for i in range(file.metadata.num_columns)])
            self.branches = {}
            for top in file.schema_arrow:
                # Only the needed fields of a record are read, but Arrow can't build an extension type from a part.
                whole = "extension<" in str(top.type) or isinstance(top.type, pa.BaseExtensionType)
                for name in _leaves(top.type, column_name("", top.name)):
                    path = next(paths)
                    self.branches[name] = top.name if whole else path

    def _read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        starts = np.array(self.starts)
        groups = np.flatnonzero((starts[1:] > start) & (starts[:-1] < stop)).tolist()
        paths, position = sorted({self.branches[name] for name in names}), int(starts[groups[0]])
        with (
            open_binary(self.location) as stream,
            pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(sources.CHUNK, row_groups=groups, columns=paths, use_threads=False):
                low, high = max(start - position, 0), min(stop - position, batch.num_rows)
                if high > low:
                    columns = flatten(batch.slice(low, high - low))
                    yield high - low, {name: columns[name] for name in names}
                if (position := position + batch.num_rows) >= stop:
                    return


def _leaves(kind: Any, name: str) -> Iterator[str]:
    """The column that each of an Arrow type's leaves becomes, in the file's order."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, name)
    elif not kind.num_fields:
        yield name
    else:
        for child in map(kind.field, range(kind.num_fields)):
            yield from _leaves(child.type, column_name(name, child.name) if pa.types.is_struct(kind) else name)


class _OpenFiles:
    """The ROOT files that were used last. uproot keeps the parsed trees of an open file."""

    def __init__(self) -> None:
        self.files: OrderedDict[tuple[Location, str], Any] = OrderedDict()
        # Held while a file is in use, so that another thread of a worker can't close it.
        self.lock = threading.RLock()
        atexit.register(self.keep, 0)

    def get(self, location: Location, stamp: str) -> Any:
        key = location, stamp
        if key not in self.files:
            self.keep(OPEN_FILES - 1)
            # In a dictionary, a colon in the name is not taken for the start of a tree's name.
            self.files[key] = uproot.open({location: None}, array_cache=None)
        self.files.move_to_end(key)
        return self.files[key]

    def keep(self, count: int) -> None:
        while len(self.files) > count:
            self.files.popitem(last=False)[1].close()


_OPEN = _OpenFiles()


class RootFile(StoredSource):
    """A TTree or an RNTuple. `tree` must be in the file; `preferred` is taken if it is."""

    def __init__(self, location: Location, stamp: str, tree: str | None, preferred: str | None) -> None:
        with _OPEN.lock:
            file = _OPEN.get(location, stamp)
            trees = file.keys(cycle=False, filter_classname=TREE_CLASSES)
            self.tree = tree or _only_tree(trees, preferred, location)
            if self.tree.partition(";")[0] not in trees:
                raise unknown("tree", self.tree, trees, str(location))
            super().__init__(location, stamp, self.tree)
            table = file[self.tree]
            self.size = table.num_entries
            self.branches, self.starts = (_ttree_index if isinstance(table, uproot.TTree) else _rntuple_index)(table)
            if "Runs" in trees and "genWeight" in self.branches:
                # Some NanoAOD versions end the name with an underscore.
                sums = [name for name in file["Runs"].keys() if name.rstrip("_") == "genEventSumw"]  # noqa: SIM118
                self.generated = float(np.sum(np.asarray(file["Runs"][sums[0]].array()))) if sums else None

    def _read(self, names: set[str], start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        with _OPEN.lock:
            table = _OPEN.get(self.location, self.stamp)[self.tree]
            columns = {name: table[self.branches[name]].array(entry_start=start, entry_stop=stop) for name in names}
        return in_chunks(columns, stop - start)


def _only_tree(trees: list[str], preferred: str | None, location: Location) -> str:
    for candidates in ([preferred], trees if len(trees) == 1 else USUAL_TREES):
        if len(found := [name for name in trees if name in candidates]) == 1:
            return found[0]
    if not trees:
        raise UserError(f"{location} holds no TTree or RNTuple.")
    raise UserError(f"{location} has {len(trees)} trees ({', '.join(trees)}). Name one with 'tree'.")


def _ttree_index(tree: Any) -> tuple[dict[str, str], list[int]]:
    """The branches that hold values, and where baskets start. ROOT ends all baskets at a cluster's end."""
    leaves = {key: branch for key, branch in tree.iteritems(recursive=True) if not branch.branches}
    short = [key.rsplit("/", 1)[-1] for key in leaves]
    shared = {name for name, count in zip(*np.unique(short, return_counts=True), strict=True) if count > 1}
    # Split objects may have members of one name, which only their parent tells apart.
    names = {key.replace("/", ".") if name in shared else name: key for name, key in zip(short, leaves, strict=True)}
    # Delphes' `Jet.Tau[5]` is indexed as Jet.Tau[0][1].
    names = {re.sub(r"(\[\w+\])+$", "", name): key for name, key in names.items()}
    return names, next((branch.entry_offsets for branch in leaves.values()), [0])


def _rntuple_index(ntuple: Any) -> tuple[dict[str, str], list[int]]:
    """The fields that hold values, named as a record's fields are elsewhere, and where clusters start."""
    # uproot searches all fields for the children of each, which takes seconds for NanoAOD. Only records need that.
    fields, with_members = ntuple.field_records, set()
    for index, field in enumerate(fields):
        top = index
        while fields[top].parent_field_id != top:
            top = fields[top].parent_field_id
        if top != index and not re.fullmatch(r"_\d+", field.field_name):
            with_members.add(fields[top].field_name)
    keys = []
    for name in ntuple.keys(recursive=False):
        if not name.startswith("_collection"):
            keys += [each.path for each in ntuple[name].values(recursive=True)] if name in with_members else [name]
    keys = [key for key in keys if key]
    records = {key.rpartition(".")[0] for key in keys}
    names = {reduce(column_name, key.split("."), ""): key for key in keys if key not in records}
    return names, [cluster.num_first_entry for cluster in ntuple.cluster_summaries]


@lru_cache(maxsize=4096)
def _source(location: Location, stamp: str, tree: str | None, preferred: str | None) -> EventSource:
    suffix = PurePosixPath(str(location).partition("?")[0] if isinstance(location, str) else location).suffix.lower()
    with reading(location):
        if suffix in {".parquet", ".pq", ".parq"}:
            return ParquetFile(location, stamp)
        return NumpyFile(location, stamp) if suffix == ".npy" else RootFile(location, stamp, tree, preferred)


def open_file(location: Location, tree: str | None = None, preferred: str | None = None) -> EventSource:
    return _source(location, fingerprint(location), tree, preferred)
