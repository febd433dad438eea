"""Factors and unfolded objects, written piece by piece as Parquet or as a ROOT tree."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import as_sample
from pyhf_neural.storage import atomic, protecting

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter
    from pyhf_neural.unfold.unfolder import Unfolder


def _write(path: PathLike, tree: str, parts: Iterable[dict[str, Array]]) -> int:
    waiting, rows = iter(parts), 0
    with atomic(path) as partial:
        first = next(waiting)
        if Path(path).suffix.lower() == ".root":
            with partial.open("w+b") as handle, uproot.recreate(handle) as file:
                written = file.mktree(tree, {name: values.dtype for name, values in first.items()})
                for part in chain([first], waiting):
                    if size := len(next(iter(part.values()))):
                        written.extend(part)
                        rows += size
        else:
            # Random floats don't repeat or compress, and trying takes longer than making them.
            with pq.ParquetWriter(
                partial, pa.table(first).schema, use_dictionary=False, compression="none", write_statistics=False
            ) as writer:
                for table in map(pa.table, chain([first], waiting)):
                    writer.write_table(table)
                    rows += len(table)
    return rows


def write_factors(reweighter: "Reweighter", events: Any, path: PathLike) -> int:
    """One `factor` per entry, in order. A name ending in .root gives the friend tree `Factors`. Returns the rows."""
    sample = as_sample(events, tree=reweighter.layout.tree, weight="1")
    if sample.cut:
        raise UserError("Factors line up with a file's entries, so the sample must have no cut.")
    with protecting(sample.paths):
        return _write(path, "Factors", ({"factor": part} for part in chain([np.zeros(0)], reweighter.chunks(sample))))


def write_unfolded(unfolder: "Unfolder", data: Any, path: PathLike, *, draws: int = 8, seed: int = 0) -> int:
    """The columns of `Unfolder.unfold`. A name ending in .root gives the tree `Unfolded`. Returns the rows."""
    sample = unfolder.sample(data)
    with protecting(sample.paths):
        return _write(path, "Unfolded", unfolder.chunks(sample, draws=draws, seed=seed))
