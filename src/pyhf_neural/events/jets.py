"""The objects to unfold, as a flat table with one row each, and observables of them or of their events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import awkward as ak
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.unfolding import FOUR_VECTOR, UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events import expressions
from pyhf_neural.events.objects import Objects, pad, read_objects, resolve, wrap
from pyhf_neural.events.sample import Chunk, Sample

CARTESIAN = ("e", "px", "py", "pz")
MAX_SLOTS = 4096


@dataclass(frozen=True)
class Table:
    """Arrays that share their first axis."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Jets(Table):
    """`key` is unique within a sample, however it is chunked: its entry times MAX_SLOTS, plus its place in the list."""

    values: Array
    weight: Array
    event: Array
    key: Array


def columns(values: Array, names: Sequence[str], wanted: Sequence[str] | set[str] = CARTESIAN) -> dict[str, Array]:
    """Features by name. Four-vectors also get those of `e`, `px`, `py` and `pz` that are wanted."""
    named = {name: values[..., i] for i, name in enumerate(names)}
    if list(names) == list(FOUR_VECTOR):
        pt, eta, phi, mass = named.values()
        derived = {
            "e": lambda: np.hypot(pt * np.cosh(eta, dtype=float), mass),
            "px": lambda: pt * np.cos(phi, dtype=float),
            "py": lambda: pt * np.sin(phi, dtype=float),
            "pz": lambda: pt * np.sinh(eta, dtype=float),
        }
        named |= {name: formula() for name, formula in derived.items() if name in wanted}
    return named


def observe(expression: str, values: Array, names: Sequence[str], counts: Array | None = None) -> Array:
    """An expression of each row or, given how many consecutive rows each event has, of each event's lists."""
    available = [*names, *(CARTESIAN if list(names) == list(FOUR_VECTOR) else ())]
    wanted = expressions.branches(expression, available, "the unfolded objects")
    named: Mapping[str, Any] = columns(values, names, wanted)
    if counts is not None:
        named = {name: ak.unflatten(np.ascontiguousarray(named[name]), counts) for name in wanted}
    result = expressions.evaluate(expression, named)
    if result.ndim > 1:
        raise UserError(f"'{expression}' is a list per event. Pick one value, with [0], Sum$() or Max$().")
    return np.broadcast_to(result, len(values if counts is None else counts))


@dataclass(frozen=True)
class Side:
    """How to read the truth or the reco objects of a file."""

    settings: UnfolderSettings
    name: str

    @property
    def spec(self) -> ObjectSpec:
        return getattr(self.settings, self.name)

    @property
    def expressions(self) -> list[str]:
        return [getattr(feature, self.name) for feature in self.settings.features.values()] or self.spec.expressions

    def resolved(self, sample: Sample) -> "Side":
        if self.settings.features:
            return self
        spec = resolve(self.spec, sample.branches)
        return Side(self.settings.model_copy(update={self.name: spec}), self.name)

    def event(self, sample: Sample) -> list[str]:
        """The branch that groups rows into events, if there is one."""
        if self.settings.event:
            return [self.settings.event]
        return ["event"] if sample.has(["event"]) else []

    def objects(self, chunk: Chunk) -> Objects:
        if not self.settings.features:
            return self.selected(read_objects(chunk, self.spec))
        tables = [pad(chunk.raw(text), len(chunk))[0] for text in self.expressions]
        present = ~np.logical_and.reduce([np.isnan(table) for table in tables])
        for i, (table, text, kind) in enumerate(
            zip(tables, self.expressions, self.settings.kinds.values(), strict=True)
        ):
            chunk.require((np.isfinite(table) | ~present).all(axis=1), text)
            if kind == "log" and (table <= 0).any():
                raise UserError(f"{chunk.origin}: '{text}' is not always positive, so its kind must be linear.")
            tables[i] = wrap(table) if kind == "angle" else table
        return self.selected(Objects(np.where(present[..., None], np.stack(tables, axis=-1), 0), present))

    def selected(self, objects: Objects) -> Objects:
        cut = getattr(self.settings, f"{self.name}_cut")
        if cut is None:
            return objects
        present = objects.present.copy()
        present[objects.present] = observe(cut, objects.values[objects.present], list(self.settings.kinds)) != 0
        return Objects(objects.values, present)

    def jets(self, event: Sequence[str], chunk: Chunk) -> Jets:
        objects = self.objects(chunk)
        entry, slot = np.nonzero(objects.present)
        events = event_numbers(chunk, event, self.expressions[0])[entry]
        values = objects.values[entry, slot].astype(np.float32)
        return Jets(values, chunk.weight[entry], events, chunk.row[entry] * MAX_SLOTS + slot)

    def read(self, sample: Sample) -> Jets:
        """A whole sample, ordered by event, with events numbered from 0."""
        event = self.event(sample)
        parts = list(sample.map(lambda chunk: self.jets(event, chunk), [*self.expressions, *event], label="Reading"))
        if not sum(map(len, parts)):
            raise UserError(f"{sample} has no {self.name} object.")
        jets = Jets.concatenate(parts)
        order, numbers = group_events(jets.event)
        jets = jets[order]
        return Jets(jets.values, jets.weight, numbers, jets.key)


def event_numbers(chunk: Chunk, event: Sequence[str], first_feature: str) -> Array:
    """An entry with lists of objects is an event. Single objects belong together when file and event number agree."""
    if not event or chunk.raw(first_feature).ndim > 1:
        return chunk.row
    name = event[0]
    exact = name in chunk.columns and (numbers := np.asarray(chunk.columns[name])).dtype.kind in "iu"
    file_start = chunk.row[0] - chunk.entry[0]
    return (numbers if exact else chunk.values(name)).astype(np.int64) ^ (file_start << 34)


def group_events(event: Array) -> tuple[Array | slice, Array]:
    """The order that brings each event's rows together, and the events' numbers from 0 in that order."""
    order = slice(None) if (event[1:] >= event[:-1]).all() else np.argsort(event, kind="stable")
    ordered = event[order]
    return order, np.cumsum(np.concatenate([[False], ordered[1:] != ordered[:-1]]))
