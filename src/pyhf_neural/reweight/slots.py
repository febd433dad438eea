"""The fixed table of objects and observables that a reweighter reads."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.base import Settings
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.errors import UserError
from pyhf_neural.events.objects import read_objects
from pyhf_neural.events.sample import Chunk
from pyhf_neural.reweight.arrays import blocks

MAX_LEVELS = 8  # An extra with up to this many integer values, such as a flavour, is a category and not a number.
KEPT_WHOLE = 0.999  # The share of events whose objects all get a slot. The others lose their softest.
# An observable that an event lacks, as past the end of a list. Flat ntuples customarily mark one so too.
ABSENT = -99.0
EVENT_FOLDS = 4  # The published BDT splits its events by their number modulo 4.


class SlottedCollection(Settings):
    """`levels` lists, for each extra feature that is a small set of integers, the values seen in training."""

    name: str
    spec: ObjectSpec
    slots: int
    levels: list[list[float]]

    @property
    def has_eta(self) -> bool:
        return bool(self.spec.eta or self.spec.pz)

    @classmethod
    def learn(cls, name: str, spec: ObjectSpec, tables: list[Array]) -> Self:
        counts = np.concatenate([(table[..., 0] > 0).sum(axis=1) for table in tables])
        slots = min(counts.max(), spec.max or max(1, np.ceil(np.quantile(counts, KEPT_WHOLE))))
        extras = np.concatenate([table[table[..., 0] > 0][:, 4:] for table in tables])
        seen = [np.unique(column) for column in extras.T]
        levels: list[list[float]] = [
            v.tolist() if len(v) <= MAX_LEVELS and (v == np.round(v)).all() else [] for v in seen
        ]
        return cls(name=name, spec=spec, slots=int(slots), levels=levels)


class Slots(Settings):
    """Events as (entries, slots, 4 + extras): each collection in turn, by falling pT, padded with zeros."""

    collections: list[SlottedCollection]

    @classmethod
    def learn(cls, specs: Mapping[str, ObjectSpec], chunks: list[dict[str, Array]]) -> Self:
        found = [SlottedCollection.learn(name, spec, [chunk[name] for chunk in chunks]) for name, spec in specs.items()]
        if found and not any(collection.slots for collection in found):
            raise UserError("No event has any object.")
        return cls(collections=[collection for collection in found if collection.slots])

    @property
    def specs(self) -> dict[str, ObjectSpec]:
        return {collection.name: collection.spec for collection in self.collections}

    @property
    def owners(self) -> list[tuple[SlottedCollection, int]]:
        """Each slot's collection, and its rank in pT there."""
        return [(collection, rank) for collection in self.collections for rank in range(collection.slots)]

    @property
    def names(self) -> list[str]:
        return [owner.name + (str(rank + 1) if owner.slots > 1 else "") for owner, rank in self.owners]

    @property
    def largest(self) -> list[int]:
        """The slots of the collection that has the most, which is usually the jets."""
        most = max(self.collections, key=lambda collection: collection.slots, default=None)
        return [slot for slot, (owner, _) in enumerate(self.owners) if owner is most]

    @property
    def width(self) -> int:
        return 4 + max((len(collection.levels) for collection in self.collections), default=0)


def read_tables(specs: Mapping[str, ObjectSpec], chunk: Chunk) -> dict[str, Array]:
    """Each collection as (entries, its longest list, 4 + extras), by falling pT."""
    found = {name: read_objects(chunk, spec) for name, spec in specs.items()}
    return {name: objects.leading(objects.present.shape[1]) for name, objects in found.items()}


def read_observables(observables: Sequence[str], event: str | None, chunk: Chunk) -> Array:
    columns = [chunk.values(text, absent=ABSENT) for text in observables]
    for text, values in zip(observables, columns, strict=True):
        chunk.require(abs(values) < np.finfo(np.float32).max, text)
    columns += [chunk.values(event) % EVENT_FOLDS] if event else []
    return np.array(columns, dtype=np.float32).reshape(len(columns), len(chunk)).T


class Reader(Settings):
    """Turns events into a model's inputs: one row of single-precision numbers for each.

    A row holds every slot's columns, then the observables, and last, for the BDT, the fold of the `event` number.
    """

    slots: Slots
    observables: list[str] = []
    event: str | None = None

    @property
    def expressions(self) -> list[str]:
        objects = [text for spec in self.slots.specs.values() for text in spec.expressions]
        return [*objects, *self.observables, *filter(None, [self.event])]

    @property
    def object_columns(self) -> int:
        return len(self.slots.owners) * self.slots.width

    def __call__(self, chunk: Chunk) -> Array:
        return self.join(read_tables(self.slots.specs, chunk), read_observables(self.observables, self.event, chunk))

    def join(self, tables: Mapping[str, Array], flat: Array) -> Array:
        # Column by column in memory, which is how features are computed.
        inputs, start = np.zeros((self.object_columns + flat.shape[1], len(flat)), dtype=np.float32), 0
        objects = inputs[: self.object_columns].reshape(len(self.slots.owners), self.slots.width, len(flat))
        for collection in self.slots.collections:
            table = tables[collection.name][:, : collection.slots]
            for rows in blocks(len(table)):
                objects[start : start + table.shape[1], : table.shape[2], rows] = table[rows].transpose(1, 2, 0)
            start += collection.slots
        inputs[self.object_columns :] = flat.T
        return inputs.T

    def objects(self, inputs: Array) -> Array:
        """The objects in some inputs, (events, slots, columns)."""
        return inputs[:, : self.object_columns].reshape(len(inputs), len(self.slots.owners), self.slots.width)

    def flat(self, inputs: Array) -> Array:
        """The observables in some inputs, (events, observables)."""
        return inputs[:, self.object_columns : self.object_columns + len(self.observables)]

    def named(self, inputs: Array) -> dict[str, Array]:
        """Each input by name, NaN where an event lacks it."""
        objects, flat = self.objects(inputs), self.flat(inputs)
        return dict(zip(self.observables, np.where(flat == ABSENT, np.nan, flat).T, strict=True)) | {
            f"{name} {field}": np.where(objects[:, slot, 0] > 0, objects[:, slot, column], np.nan)
            for slot, (name, (owner, _)) in enumerate(zip(self.slots.names, self.slots.owners, strict=True))
            for column, field in enumerate(["pT", "eta", "phi", "mass", *owner.spec.extra])
        }

    def categories(self, inputs: Array) -> dict[str, Array]:
        """The events with each number of objects in the largest collection."""
        if not self.slots.collections:
            return {}
        counts, name = (
            (self.objects(inputs)[:, self.slots.largest, 0] > 0).sum(axis=1),
            self.slots.owners[self.slots.largest[0]][0].name,
        )
        return {f"{count} {name}": counts == count for count in range(min(len(self.slots.largest), 5) + 1)}
