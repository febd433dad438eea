"""A model's features: which they are, and their scale."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.reweight.arrays import Values, blocks
from pyhf_neural.reweight.features.catalogue import FeatureSpec, catalogue, object_features
from pyhf_neural.reweight.features.kinematics import Kinematics
from pyhf_neural.reweight.features.scaling import Scaling
from pyhf_neural.reweight.slots import Reader

SCALING_EVENTS = 30_000  # Enough for each feature's mean and width.


class FeatureValues(NamedTuple):
    """Some events' features, with the events along the last axis.

    `raw`, `exists` and `scaled` are (features, events). The objects of the largest collection have scaled features
    (features, slots, events), and `filled` (slots, events) is 1 where there is one. There may be no such slots.
    """

    raw: Values
    exists: Values
    scaled: Values
    objects: Values
    filled: Values


class Features:
    """Computes the features of the `event`, and those of each object, from a Reader's inputs."""

    def __init__(self, reader: Reader, event: list[FeatureSpec], objects: list[FeatureSpec], scaling: Scaling) -> None:
        self.reader, self.event, self.objects, self.scaling = reader, event, objects, scaling
        self.kinematics = Kinematics(reader.slots, [*event, *objects])
        self.slots = len(reader.slots.largest) if objects else 0

    @classmethod
    def learn(cls, reader: Reader, inputs: Array) -> Self:
        """The whole catalogue, scaled to some shuffled events."""
        event, objects = catalogue(reader.slots, len(reader.observables)), object_features(reader.slots)
        return cls(
            reader,
            event,
            objects,
            Scaling.learn(*Kinematics(reader.slots, [*event, *objects])(inputs[:SCALING_EVENTS])),
        )

    def pick(self, rows: Array, *, objects: bool) -> "Features":
        """Only some of the event's features, with or without the objects'."""
        scaling = self.scaling.pick(np.concatenate([rows, len(self.event) + np.arange(len(self.objects) * objects)]))
        return Features(self.reader, [self.event[row] for row in rows], self.objects * objects, scaling)

    def __call__(self, inputs: Values) -> FeatureValues:
        raw, exists = self.kinematics(inputs)
        scaled, count = self.scaling(raw, exists), len(self.event)
        objects = scaled[count:].reshape(len(self.objects) // max(self.slots, 1), self.slots, inputs.shape[0])
        return FeatureValues(raw[:count], exists[:count], scaled[:count], objects, exists[count : count + self.slots])

    def of_all(self, inputs: Array) -> FeatureValues:
        """As calling it, for more events than make a block."""
        whole = FeatureValues(*(np.empty((*each.shape[:-1], len(inputs)), np.float32) for each in self(inputs[:1])))
        for rows in blocks(len(inputs)):
            for table, part in zip(whole, self(inputs[rows]), strict=True):
                table[..., rows] = part
        return whole

    def stored(self) -> tuple[Json, dict[str, Array]]:
        return {"event": self.event, "objects": self.objects}, self.scaling._asdict()

    @classmethod
    def restored(cls, reader: Reader, header: Json, arrays: Mapping[str, Array]) -> Self:
        event, objects = ([FeatureSpec.from_json(each) for each in header[key]] for key in ("event", "objects"))
        return cls(reader, event, objects, Scaling(**arrays))
