"""The fixed table of objects that a reweighter reads, and each event's key."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pyhf_neural.aliases import Array
from pyhf_neural.config.base import Settings
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.errors import UserError
from pyhf_neural.events.objects import read_objects
from pyhf_neural.events.sample import Chunk

MAX_LEVELS = 8
KEPT_WHOLE = 0.999


class Collection(Settings):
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

    collections: list[Collection]

    @classmethod
    def learn(cls, specs: Mapping[str, ObjectSpec], chunks: list[dict[str, Array]]) -> Self:
        found = [Collection.learn(name, spec, [chunk[name] for chunk in chunks]) for name, spec in specs.items()]
        if not any(collection.slots for collection in found):
            raise UserError("No event has any object.")
        return cls(collections=[collection for collection in found if collection.slots])

    @property
    def specs(self) -> dict[str, ObjectSpec]:
        return {collection.name: collection.spec for collection in self.collections}

    @property
    def owners(self) -> list[tuple[Collection, int]]:
        """Each slot's collection, and its rank in pT there."""
        return [(collection, rank) for collection in self.collections for rank in range(collection.slots)]

    @property
    def names(self) -> list[str]:
        return [owner.name + (str(rank + 1) if owner.slots > 1 else "") for owner, rank in self.owners]

    @property
    def width(self) -> int:
        return 4 + max(len(collection.levels) for collection in self.collections)

    def join(self, tables: Mapping[str, Array]) -> Array:
        parts = []
        for collection in self.collections:
            table = tables[collection.name][:, : collection.slots]
            parts.append(
                np.pad(table, ((0, 0), (0, collection.slots - table.shape[1]), (0, self.width - table.shape[2])))
            )
        return np.concatenate(parts, axis=1)


def read_tables(specs: Mapping[str, ObjectSpec], chunk: Chunk) -> dict[str, Array]:
    found = {name: read_objects(chunk, spec) for name, spec in specs.items()}
    return {name: objects.leading(objects.present.shape[1]) for name, objects in found.items()}


def event_keys(objects: Tensor) -> Tensor:
    """A 42-bit hash of each event's pT values, the same in any file, order or padding.

    It is integer arithmetic that never overflows, so an ONNX runtime gets the very same keys.
    """
    prime = 4_398_046_511_093
    digits = (objects[..., 0].clamp(max=1e8) * 4096).to(torch.int64)
    key = digits[:, 0]
    for slot in [*range(digits.shape[1]), 0, 0]:
        key = torch.remainder(key * 1_664_543 + digits[:, slot], prime)
    return key
