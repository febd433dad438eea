"""What an unfolder reads: rows of numbers, each an object or a whole event, at truth or at detector level."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self, TypeVar

import awkward as ak
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import Feature, UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events import expressions
from pyhf_neural.events.objects import pad, wrap
from pyhf_neural.events.sample import Chunk, Sample

Result = TypeVar("Result")
Quantity = str | Callable[[ak.Array], Any]

MAX_SLOTS = 4096


@dataclass(frozen=True)
class RowArrays:
    """Arrays that share their first axis."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Rows(RowArrays):
    """`key` is unique within a sample, however it is chunked: the entry times MAX_SLOTS, plus an object's place."""

    values: Array
    weight: Array
    event: Array
    key: Array

    @property
    def entry(self) -> Array:
        return self.key // MAX_SLOTS


@dataclass(frozen=True)
class Side(ABC):
    """One level of a file, "truth" or "reco": how to read it into rows, and what the numbers in a row mean."""

    settings: UnfolderSettings
    name: str

    @property
    @abstractmethod
    def unit(self) -> str:
        """What a row is, for messages."""

    @property
    @abstractmethod
    def expressions(self) -> list[str]:
        """What is read from every file."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """What an observable may read."""

    @abstractmethod
    def resolved(self, sample: Sample) -> Self:
        """The same side, with prefixes replaced by the branches that they stand for."""

    @abstractmethod
    def wanted(self, sample: Sample) -> list[str]:
        """`expressions`, and whatever else this sample's rows need."""

    @abstractmethod
    def rows(self, wanted: Sequence[str], chunk: Chunk) -> Rows:
        """The rows that pass this level's cuts and selection."""

    @abstractmethod
    def named(self, values: Array, names: Sequence[str]) -> dict[str, Any]:
        """Some of `names`, as columns."""

    @abstractmethod
    def columns(self, values: Array) -> dict[str, Any]:
        """The columns of an output file."""

    @abstractmethod
    def describing(self, values: Array) -> dict[str, Array]:
        """A few quantities that the detector's response depends on, the most important first."""

    def stream(self, sample: Sample, function: Callable[[Rows], Result], *, label: str = "Reading") -> Iterator[Result]:
        """Apply a function to the rows of each chunk, in order."""
        side = self.resolved(sample)
        wanted = side.wanted(sample)
        return sample.map(partial(_apply, side, wanted, function), wanted, label=label)

    def read(self, sample: Sample) -> Rows:
        """A whole sample, ordered by event, with events numbered from 0."""
        parts = list(self.stream(sample, _unchanged))
        if not sum(map(len, parts)):
            raise self.nothing_in(sample)
        rows = Rows.concatenate(parts)
        order, numbers = group_events(rows.event)
        return replace(rows[order], event=numbers)

    def nothing_in(self, sample: Sample) -> UserError:
        return UserError(f"{sample} has no {self.name} {self.unit} that passes the unfolder's cuts.")

    def observe(self, quantity: Quantity, values: Array) -> Array:
        """An expression, or a function of an awkward array, for each row. It is NaN where it is absent."""
        return self.observe_all([quantity], values)[0]

    def observe_all(self, quantities: Sequence[Quantity], values: Array) -> list[Array]:
        needed = {name for quantity in quantities for name in self._reads(quantity)}
        named = self.named(values, sorted(needed))
        return [_one_per_row(quantity, named, len(values)) for quantity in quantities]

    def _reads(self, quantity: Quantity) -> set[str]:
        if callable(quantity):
            return set(self.names)
        return expressions.branches(quantity, self.names, f"the unfolded {self.unit}s")


def _apply(side: Side, wanted: Sequence[str], function: Callable[[Rows], Result], chunk: Chunk) -> Result:
    return function(side.rows(wanted, chunk))


def _unchanged(rows: Rows) -> Rows:
    return rows


def _one_per_row(quantity: Quantity, named: Mapping[str, Any], size: int) -> Array:
    if callable(quantity):
        label, returned = getattr(quantity, "__name__", "function"), quantity(ak.Array(named))
        if np.isscalar(returned) or len(returned) != size:
            raise UserError(f"The observable '{label}' must return one number for each of its {size} rows.")
        result = expressions.evaluate("result", {"result": ak.Array(returned)})
    else:
        label, result = quantity, expressions.evaluate(quantity, named)
    if result.ndim > 1:
        raise UserError(f"'{label}' is a list per event. Pick one value, with [0], Sum$() or Max$().")
    return np.broadcast_to(result, size)


def read_features(chunk: Chunk, features: Mapping[str, Feature], level: str) -> tuple[Array, Array]:
    """Values as (entries, slots, features), and where they are present. They must be absent all together or not."""
    tables = []
    for feature in features.values():
        table = pad(chunk.raw(getattr(feature, level)), len(chunk))[0]
        tables.append(np.where(table == feature.missing, np.nan, table))
    if len({table.shape for table in tables}) > 1:
        raise UserError(f"{chunk.origin}: the {level} features hold different numbers of values in an entry.")
    present = ~np.logical_and.reduce([np.isnan(table) for table in tables])
    for i, (table, feature) in enumerate(zip(tables, features.values(), strict=True)):
        text = getattr(feature, level)
        if (bad := (~np.isfinite(table) & present).any(axis=1)).any():
            raise UserError(
                f"{chunk.origin}: '{text}' is NaN, infinite or the placeholder {feature.missing} in entry "
                f"{chunk.entry[np.argmax(bad)]}. Features can only be absent all together, as NaN or placeholders."
            )
        if feature.kind == "log" and (table <= 0).any():
            raise UserError(f"{chunk.origin}: '{text}' is not always positive, so its kind must be linear.")
        tables[i] = wrap(table) if feature.kind == "angle" else table
    return np.where(present[..., None], np.stack(tables, axis=-1), 0), present


def group_events(event: Array) -> tuple[Array | slice, Array]:
    """The order that brings each event's rows together, and the events' numbers from 0 in that order."""
    order = slice(None) if (event[1:] >= event[:-1]).all() else np.argsort(event, kind="stable")
    ordered = event[order]
    return order, np.cumsum(np.concatenate([[False], ordered[1:] != ordered[:-1]]))
