"""What an expression evaluates to, and the operations on lists. All of it is plain numpy on flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import awkward as ak
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError


@dataclass(frozen=True)
class Values:
    """A constant, a number per entry, or a list per entry.

    `data` is flat. `offsets` says where each list starts, with one array for each level of nesting. The masks
    have the shape of `data`, and are None where nothing is marked. An `absent` value doesn't exist, like the
    second jet of an event with one. A `broken` value comes from a NaN or an infinity.
    """

    data: Array
    offsets: tuple[Array, ...] = ()
    absent: Array | None = None
    broken: Array | None = None

    @property
    def counts(self) -> Array:
        return np.diff(self.offsets[0])

    @property
    def inner(self) -> "Values":
        """The elements of all lists, one after the other."""
        return replace(self, offsets=self.offsets[1:])

    def take(self, positions: Array) -> "Values":
        """The entries at some positions."""
        if self.offsets:
            return _ranges(self.inner, self.offsets[0][positions], self.counts[positions])
        absent, broken = (None if mask is None else mask[positions] for mask in (self.absent, self.broken))
        return Values(self.data[positions], (), absent, broken)

    def exported(self) -> Any:
        """In double precision, with NaN for what is absent: a numpy array, or an awkward one for lists."""
        data = numeric(self.data)
        if self.absent is not None:
            data = np.where(self.absent, np.nan, data)
        if self.broken is not None:
            data = np.where(self.broken & np.isfinite(data), np.nan, data)
        if not self.offsets:
            return data
        layout = ak.contents.NumpyArray(data)
        for offsets in reversed(self.offsets):
            layout = ak.contents.ListOffsetArray(ak.index.Index64(offsets), layout)
        return ak.Array(layout)


def numeric(data: Array) -> Array:
    if data.dtype.kind not in "biuf":
        raise UserError("it computes with something that is not a number.")
    return np.asarray(data, dtype=np.float64)


def marked(mask: Array) -> Array | None:
    return mask if mask.any() else None


def union(*masks: Array | None) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(np.logical_or, present) if present else None


def build(data: Any, offsets: tuple[Array, ...], absent: Array | None, broken: Array | None) -> Values:
    """Values whose masks may come from a constant, and so may need spreading."""
    data = np.asarray(data)
    absent, broken = (None if mask is None else np.broadcast_to(mask, data.shape) for mask in (absent, broken))
    return Values(data, offsets, absent, broken)


def _starts(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def _ranges(elements: Values, starts: Array, counts: Array) -> Values:
    """Lists of `counts` consecutive elements from `starts`."""
    offsets = _starts(counts)
    taken = elements.take(np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1]))
    return replace(taken, offsets=(offsets, *taken.offsets))


def from_column(column: Any) -> Values:
    """A column as it was read. In a list, None is an absent object, and so is the NaN that pads a fixed length."""
    offsets, fixed_length = [], False
    while isinstance(column, ak.Array) and column.ndim > 1:
        layout = column.layout
        fixed_length = layout.is_regular or layout.is_numpy
        if isinstance(layout, ak.contents.ListOffsetArray):
            starts = np.asarray(layout.offsets.data, dtype=np.int64)
            offsets.append(starts - starts[0])
            column = ak.Array(layout.content[starts[0] : starts[-1]])
        else:
            offsets.append(_starts(np.ma.filled(ak.to_numpy(ak.num(column, axis=1)), 0)))
            column = ak.flatten(column, axis=1)
    if isinstance(column, ak.Array):
        if column.fields:
            raise UserError(f"it reads whole objects. Name one of their fields, such as {column.fields[0]}.")
        column = ak.to_numpy(column)
    nothing = marked(np.ma.getmaskarray(column).ravel()) if np.ma.isMaskedArray(column) else None
    data = np.asarray(column)
    while data.ndim > 1:
        offsets.append(np.arange(len(data) + 1) * data.shape[1])
        data, fixed_length = data.reshape(len(data) * data.shape[1], *data.shape[2:]), True
    if data.dtype.kind == "O":
        data = data.astype(str if all(isinstance(each, str) for each in data) else np.float64)
    if nothing is not None and not offsets:
        # pandas writes NaN to Parquet as null, so outside a list the two can't be told apart.
        data, nothing = np.where(nothing, np.nan, data), None
    broken = marked(~np.isfinite(data)) if data.dtype.kind == "f" else None
    if broken is not None and fixed_length:
        nothing = union(nothing, np.isnan(data))
    if broken is not None and nothing is not None:
        broken = marked(broken & ~nothing)
    return Values(data, tuple(offsets), nothing, broken)


def aligned(operands: Sequence[Values]) -> tuple[list[Values], tuple[Array, ...]]:
    """Operands of one shape, and its offsets: a number per entry is repeated for each element of a list."""
    offsets = max((each.offsets for each in operands), key=len)
    result = []
    for each in operands:
        if not all(a is b or np.array_equal(a, b) for a, b in zip(each.offsets, offsets, strict=False)):
            raise UserError("it combines lists of different lengths. Pick one element of the shorter, with [0].")
        flat = replace(each, offsets=())
        for level in offsets[len(each.offsets) :] if each.data.ndim else ():
            flat = flat.take(parents(level))
        result.append(flat)
    return result, offsets


def parents(offsets: Array) -> Array:
    """For each element, the list that it is in."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def as_lists(values: Values, size: int) -> Values:
    """One level of lists. As in ROOT, a single number is a list of one, and nested lists are run together."""
    if values.offsets:
        return replace(values, offsets=(reduce(lambda outer, inner: inner[outer], values.offsets),))
    return build(np.broadcast_to(values.data, size), (np.arange(size + 1),), values.absent, values.broken)


def positions_within(lists: Values) -> Values:
    offsets = lists.offsets[0]
    return Values(np.arange(offsets[-1]) - np.repeat(offsets[:-1], lists.counts), (offsets,))


def _pick(lists: Values, positions: Array, exists: Array) -> Values:
    """Elements by their position among all elements. Those that don't exist are absent, or an empty list."""
    elements = lists.inner
    positions = np.where(exists, positions, 0)
    if elements.offsets:
        counts = np.append(elements.counts, 0)[positions] * exists
        return _ranges(elements.inner, elements.offsets[0][positions], counts)
    if not len(elements.data):
        return Values(np.zeros(len(exists), dtype=elements.data.dtype), (), ~exists)
    taken = elements.take(positions)
    broken = None if taken.broken is None else marked(taken.broken & exists)
    return Values(taken.data, (), union(taken.absent, marked(~exists)), broken)


def _require_lists(values: Values) -> None:
    if not values.offsets:
        raise UserError("it treats a single number per entry as a list.")


def element(lists: Values, position: int) -> Values:
    """`lists[2]`. A negative position counts from the end."""
    if position == 0 and not lists.offsets:
        # Delphes stores one-per-event objects as lists of one, which coffea unpacks.
        return lists
    _require_lists(lists)
    offsets = lists.offsets[0]
    if position < 0:
        return _pick(lists, offsets[1:] + position, lists.counts >= -position)
    return _pick(lists, offsets[:-1] + position, lists.counts > position)


def sliced(lists: Values, start: int | None, stop: int | None) -> Values:
    """`lists[1:3]`, by Python's rules."""
    _require_lists(lists)
    counts = lists.counts

    def place(end: int) -> Array:
        return np.minimum(end, counts) if end >= 0 else np.maximum(counts + end, 0)

    low, high = place(start or 0), counts if stop is None else place(stop)
    return _ranges(lists.inner, lists.offsets[0][:-1] + low, np.maximum(high - low, 0))


def indexed(lists: Values, index: Values, size: int) -> Values:
    """`lists[nJet - 1]`, `lists[Jet_genJetIdx]` or `lists[Jet_pt > 30]`. A negative index points at nothing."""
    _require_lists(lists)
    if len(index.offsets) > 1:
        raise UserError("an index is a list of lists.")
    if index.offsets and index.data.dtype.kind == "b":
        return masked(lists, index)
    entry = parents(index.offsets[0]) if index.offsets else np.arange(size)
    position = np.broadcast_to(np.trunc(numeric(index.data)), entry.shape)
    exists = (position >= 0) & (position < lists.counts[entry])
    if index.absent is not None:
        exists &= ~index.absent
    picked = _pick(lists, lists.offsets[0][entry] + np.where(exists, position, 0).astype(np.int64), exists)
    if index.broken is not None:
        if picked.offsets:
            raise UserError("an index is NaN or infinite.")
        absent = None if picked.absent is None else picked.absent & ~index.broken
        picked = build(picked.data, (), absent, union(picked.broken, index.broken))
    return replace(picked, offsets=(*index.offsets, *picked.offsets))


def masked(lists: Values, keep: Values) -> Values:
    """The elements for which `keep` is true. Where `keep` is broken, the element stays, and is broken too."""
    if not np.array_equal(lists.offsets[0], keep.offsets[0]):
        raise UserError("a mask and its list differ in length.")
    kept = keep.data if keep.absent is None else keep.data & ~keep.absent
    if keep.broken is not None:
        (_, spread), _ = aligned([lists, keep])
        lists, kept = replace(lists, broken=union(lists.broken, spread.broken)), kept | keep.broken
    taken = lists.inner.take(np.flatnonzero(kept))
    return replace(taken, offsets=(_starts(kept)[lists.offsets[0]], *taken.offsets))


def reduced(operation: str, lists: Values) -> Values:
    """One number from each list. Absent elements don't count. As in ROOT, an empty list's extremes are 0."""
    if lists.absent is not None:
        lists = masked(lists, Values(~lists.absent, lists.offsets))
    offsets = lists.offsets[0]
    broken = None if lists.broken is None else np.diff(_starts(lists.broken)[offsets]) > 0
    if operation == "length":
        return Values(lists.counts, (), None, broken)
    if operation in {"any", "all"} or (operation == "sum" and lists.data.dtype.kind == "b"):
        true = np.diff(_starts(lists.data != 0)[offsets])
        data = true if operation == "sum" else true > 0 if operation == "any" else true == lists.counts
        return Values(data, (), None, broken)
    function = {"sum": np.add, "product": np.multiply, "largest": np.maximum, "smallest": np.minimum}[operation]
    data, filled = np.full(len(offsets) - 1, float(operation == "product")), np.flatnonzero(lists.counts)
    data[filled] = function.reduceat(numeric(lists.data), offsets[filled])
    return Values(data, (), None, broken)
