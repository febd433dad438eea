"""Objects that are unfolded one by one: a row is one four-vector, or one value of each feature."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.unfolding import FOUR_VECTOR
from pyhf_neural.errors import UserError
from pyhf_neural.events import expressions
from pyhf_neural.events.objects import Objects, read_objects, resolve
from pyhf_neural.events.rows import MAX_SLOTS, Quantity, Rows, Side, read_features
from pyhf_neural.events.sample import Chunk, Sample

CARTESIAN = ("e", "px", "py", "pz")
EVENT_SHORTHANDS = ("HT", "mjj")
# Event numbers repeat in other runs, so these branches join them where a file has them.
RUN_BRANCHES = ("run", "runNumber", "luminosityBlock")
# An odd 64-bit multiplier (from the golden ratio), which spreads runs and files far apart.
SPREAD = np.int64(-0x61C8864680B583EB)


def components(pt: Array, eta: Array, phi: Array, mass: Array, wanted: Sequence[str]) -> dict[str, Array]:
    """Those of a four-vector's components that are wanted. The Cartesian ones are in double precision."""
    formulas = {
        "e": lambda: np.hypot(pt * np.cosh(eta, dtype=float), mass),
        "px": lambda: pt * np.cos(phi, dtype=float),
        "py": lambda: pt * np.sin(phi, dtype=float),
        "pz": lambda: pt * np.sinh(eta, dtype=float),
    }
    polar = {"pt": pt, "eta": eta, "phi": phi, "mass": mass}
    return {name: polar[name] if name in polar else formulas[name]() for name in wanted}


class ObjectSide(Side):
    unit = "object"

    @property
    def spec(self) -> ObjectSpec:
        return getattr(self.settings, self.name)

    @property
    def expressions(self) -> list[str]:
        return [getattr(feature, self.name) for feature in self.settings.features.values()] or self.spec.expressions

    @property
    def _four_vector(self) -> bool:
        return list(self.settings.kinds) == list(FOUR_VECTOR)

    @property
    def names(self) -> list[str]:
        return [*self.settings.kinds, *(CARTESIAN if self._four_vector else ())]

    def resolved(self, sample: Sample) -> Self:
        if self.settings.features:
            return self
        return replace(self, settings=self.settings.model_copy(update={self.name: resolve(self.spec, sample.branches)}))

    def wanted(self, sample: Sample) -> list[str]:
        if not self.settings.event and not sample.has(["event"]):
            return self.expressions
        return [*self.expressions, self.settings.event or "event", *(run for run in RUN_BRANCHES if sample.has([run]))]

    def named(self, values: Array, names: Sequence[str]) -> dict[str, Any]:
        features = {name: values[..., i] for i, name in enumerate(self.settings.kinds)}
        return components(**features, wanted=names) if self._four_vector else {name: features[name] for name in names}

    def columns(self, values: Array) -> dict[str, Any]:
        return self.named(values, self.names)

    def describing(self, values: Array) -> dict[str, Array]:
        first, found = next(iter(self.settings.kinds)), {}
        for i, (name, kind) in enumerate(self.settings.kinds.items()):
            if kind == "mass":
                found[f"{name} / {first}"] = values[:, i] / values[:, 0]
            elif name == "eta":
                found["abs(eta)"] = abs(values[:, i])
            elif kind != "angle":
                found[name] = values[:, i]
        return found

    def _reads(self, quantity: Quantity) -> set[str]:
        is_text = isinstance(quantity, str) and quantity not in self.names
        if is_text and (quantity in EVENT_SHORTHANDS or expressions.reads_lists(str(quantity))):
            raise UserError(
                f"'{quantity}' is an observable of a whole event, but this model unfolds each object on its own, and "
                "knows nothing of their correlations or of missed objects. Train a whole-event model, with "
                "'collections' and 'selection'."
            )
        return super()._reads(quantity)

    def objects(self, chunk: Chunk) -> Objects:
        if self.settings.features:
            return self.selected(Objects(*read_features(chunk, self.settings.features, self.name)))
        return self.selected(read_objects(chunk, self.spec))

    def selected(self, objects: Objects) -> Objects:
        cut = getattr(self.settings, f"{self.name}_cut")
        if cut is None:
            return objects
        present = objects.present.copy()
        present[objects.present] = np.abs(self.observe(cut, objects.values[objects.present])) > 0
        return Objects(objects.values, present)

    def rows(self, wanted: Sequence[str], chunk: Chunk) -> Rows:
        objects = self.objects(chunk)
        entry, slot = np.nonzero(objects.present)
        values = objects.values[entry, slot].astype(np.float32)
        return Rows(values, chunk.weight[entry], self.events(wanted, chunk)[entry], chunk.row[entry] * MAX_SLOTS + slot)

    def events(self, wanted: Sequence[str], chunk: Chunk) -> Array:
        """An entry with lists of objects is an event. Single objects belong together if file, run and event agree."""
        labels = wanted[len(self.expressions) :]
        if not labels or chunk.raw(self.expressions[0]).ndim > 1:
            return chunk.row
        number = np.full(len(chunk), chunk.row[0] - chunk.entry[0], dtype=np.int64)
        for name in reversed(labels):
            exact = name in chunk.columns and (stored := np.asarray(chunk.columns[name])).dtype.kind in "iu"
            number = number * SPREAD + (stored if exact else chunk.values(name)).astype(np.int64)
        return number
