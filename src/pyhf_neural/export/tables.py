"""Factors and unfolded draws, written piece by piece as Parquet or as a ROOT tree."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import as_sample
from pyhf_neural.storage import atomic, protecting

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter
    from pyhf_neural.unfold.unfolder import Unfolder

SUFFIXES = {".parquet", ".pq", ".parq", ".root", ""}


def _arrow(part: dict[str, Any]) -> pa.Table:
    return pa.table(
        {
            name: ak.to_arrow(values, list_to32=True, extensionarray=False) if isinstance(values, ak.Array) else values
            for name, values in part.items()
        }
    )


def _refuse_an_ntuple(path: Path) -> None:
    """An earlier output may be replaced, but other events under the same name are a slip that would lose them."""
    is_ours = True
    # What can't be read holds nothing to lose.
    with suppress(OSError, ValueError):
        if path.suffix.lower() == ".root":
            with uproot.open({path: None}) as file:
                is_ours = set(file.keys(cycle=False)) <= {"Factors", "Unfolded"}
        else:
            is_ours = (names := pq.read_schema(path).names) == ["factor"] or names[:2] == ["entry", "weight"]
    if not is_ours:
        raise UserError(f"{path} holds other events, and would be overwritten. Choose another output, or delete it.")


def _write(path: PathLike, tree: str, parts: Iterable[dict[str, Any]]) -> int:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} would be written as Parquet or as a ROOT tree, so it must end in .parquet or .root.")
    _refuse_an_ntuple(Path(path))
    waiting, rows = iter(parts), 0
    with atomic(path) as partial:
        first = next(waiting)
        if Path(path).suffix.lower() == ".root":
            with partial.open("w+b") as handle, uproot.recreate(handle) as file:
                written = file.mktree(tree, {name: ak.type(values).content for name, values in first.items()})
                for part in chain([first], waiting):
                    if size := len(next(iter(part.values()))):
                        written.extend(part)
                        rows += size
        else:
            # Random floats don't repeat or compress, and trying takes longer than making them.
            with pq.ParquetWriter(
                partial, _arrow(first).schema, use_dictionary=False, compression="none", write_statistics=False
            ) as writer:
                for table in map(_arrow, chain([first], waiting)):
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
    """Write the columns of `Unfolder.unfold` piece by piece, and return the number of rows.

    Parameters
    ----------
    unfolder : Unfolder
        A trained one.
    data : files, arrays or Sample
        They are unfolded as one data set.
    path : path
        A Parquet file or, if the name ends in .root, a ROOT file with the tree `Unfolded`.
    draws, seed : int
        As for `Unfolder.unfold`.
    """
    sample = unfolder.sample(data)
    with protecting(sample.paths):
        return _write(path, "Unfolded", unfolder.chunks(sample, draws=draws, seed=seed))
