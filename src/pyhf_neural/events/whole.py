"""Whole events: a row holds each collection's objects in a fixed number of slots, and then the event's features.

A slot holds pT, eta, phi, mass, whether the object passes its collection's cut, and its extras. Those that pass
come first, by falling pT. An empty slot is all zeros.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import awkward as ak
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.unfolding import FOUR_VECTOR, Collection
from pyhf_neural.errors import UserError, about
from pyhf_neural.events import expressions
from pyhf_neural.events.jets import components
from pyhf_neural.events.objects import pad, read_objects, resolve
from pyhf_neural.events.rows import MAX_SLOTS, Rows, Side, read_features
from pyhf_neural.events.sample import Chunk, Sample

PT, ETA, PHI, MASS, COUNTED, EXTRAS = range(6)
IN_GEV = {"pt", "mass", "e", "px", "py", "pz"}


@dataclass(frozen=True)
class Content:
    """Events unpacked: each collection as (events, slots, fields), and the features as (events, features)."""

    objects: dict[str, Array]
    features: Array

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Any) -> "Content":
        return Content({name: block[rows] for name, block in self.objects.items()}, self.features[rows])


def is_transverse(spec: ObjectSpec) -> bool:
    """Whether the object, like MET, has no direction along the beam."""
    return not (spec.eta or spec.pz)


def ordered(block: Array) -> Array:
    """Counted objects first, then by falling pT. Stored pT is often rounded, so eta breaks ties."""
    if block.shape[1] < 2:
        return block
    order = np.lexsort((block[..., ETA], -block[..., PT], -block[..., COUNTED]), axis=1)
    return block[np.arange(len(block))[:, None], order]


def resized(block: Array, slots: int) -> Array:
    return np.pad(block[:, :slots], ((0, 0), (0, max(slots - block.shape[1], 0)), (0, 0)))


class EventSide(Side):
    unit = "event"

    @cached_property
    def specs(self) -> dict[str, ObjectSpec]:
        return {name: getattr(collection, self.name) for name, collection in self.settings.collections.items()}

    @property
    def expressions(self) -> list[str]:
        features = [getattr(feature, self.name) for feature in self.settings.features.values()]
        return [*(text for spec in self.specs.values() for text in spec.expressions), *features]

    @property
    def selections(self) -> list[str]:
        return [text for text in (self.settings.selection, getattr(self.settings, f"{self.name}_selection")) if text]

    def resolved(self, sample: Sample) -> Self:
        collections = {}
        for name, collection in self.settings.collections.items():
            with about(f"The {self.name} level of the collection '{name}'"):
                spec = _resolve(self.specs[name], collection.extra, sample)
            collections[name] = collection.model_copy(update={self.name: spec})
        return replace(self, settings=self.settings.model_copy(update={"collections": collections}))

    def wanted(self, sample: Sample) -> list[str]:
        readers = [(self._private_cut(name), [*FOUR_VECTOR, *spec.extra]) for name, spec in self.specs.items()]
        if self.name == "reco":
            readers.append((self.settings.reco_selection, self._own_names))
        branches: set[str] = set()
        for text, own in readers:
            branches |= expressions.branches(text, [*own, *sample.branches], str(sample)) - set(own) if text else set()
        return [*self.expressions, *sorted(branches)]

    def _private_cut(self, name: str) -> str | None:
        return getattr(self.settings.collections[name], f"{self.name}_cut")

    # Reading.

    def content(self, chunk: Chunk) -> tuple[Content, Array]:
        """Every entry, with as many slots as this chunk needs, and whether it passes this level's selection."""
        passes, features = np.ones(len(chunk), dtype=bool), np.zeros((len(chunk), 0))
        if self.settings.features:
            features, present = read_features(chunk, self.settings.features, self.name)
            if features.shape[1] > 1:
                raise UserError("An event's features need one value each. Pick one, with [0], Sum$() or Max$().")
            passes = present[:, 0]
            features = np.where(present, features[:, 0], np.nan)
        content = Content({name: self._objects(name, chunk) for name in self.specs}, features.astype(np.float32))
        return content, passes & self.passes(content, chunk if self.name == "reco" else None)

    def _objects(self, name: str, chunk: Chunk) -> Array:
        spec, margin = self.specs[name], self.settings.collections[name].margin
        objects = read_objects(chunk, spec)
        if is_transverse(spec) and (objects.present.sum(axis=1) > 1).any():
            raise UserError(f"{chunk.origin}: '{name}' has no eta, so it must have one value in each event.")
        block = np.insert(objects.values, COUNTED, 0, axis=-1).astype(np.float32)
        if cut := self._private_cut(name):
            block[~self._passing(name, cut, block, chunk)] = 0
        block[..., COUNTED] = self.counted(name, block)
        if margin is not None and not is_transverse(spec):
            near = (block[..., PT] >= margin.pt) & (abs(block[..., ETA]) <= margin.eta)
            block[~near & (block[..., COUNTED] == 0)] = 0
        return ordered(block)[:, : max(1, (block[..., PT] > 0).sum(axis=1).max(initial=0))]

    def counted(self, name: str, block: Array) -> Array:
        """Which of a collection's slots hold an object that passes its cut."""
        cut = self.settings.collections[name].cut
        return self._passing(name, cut, block, None) if cut else block[..., PT] > 0

    def _passing(self, name: str, cut: str, block: Array, chunk: Chunk | None) -> Array:
        present = block[..., PT] > 0
        places = dict(zip(FOUR_VECTOR, range(4), strict=True))
        places |= {extra: EXTRAS + i for i, extra in enumerate(self.specs[name].extra)}
        available, columns = [*places, *(chunk.branches if chunk else ())], {}
        for field in expressions.branches(cut, available, f"the {self.name} level of '{name}'"):
            table = pad(chunk.raw(field), len(chunk))[0] if chunk and field not in places else block[..., places[field]]
            if table.shape[1] not in {1, present.shape[1]}:
                raise UserError(f"'{field}' does not have one value for each {self.name} object of '{name}'.")
            columns[field] = np.broadcast_to(table, present.shape)[present]
        present[present.copy()] = np.abs(expressions.evaluate(cut, columns)) > 0
        return present

    def passes(self, content: Content, chunk: Chunk | None = None) -> Array:
        """This level's selection. With a chunk, it may also read that chunk's branches."""
        passes = np.ones(len(content), dtype=bool)
        own = self._own_names if self.name == "reco" else self.names
        for text in self.selections:
            names = expressions.branches(text, [*own, *(chunk.branches if chunk else ())], f"the {self.name} events")
            columns = {
                name: chunk.raw(name) if chunk and name not in own else self._makers[name](content) for name in names
            }
            result = expressions.evaluate(text, columns)
            if result.ndim > 1:
                raise UserError(f"The selection '{text}' is a list per event. Use [0], Sum$() or Length$().")
            passes &= np.abs(result) > 0
        return passes

    def rows(self, wanted: Sequence[str], chunk: Chunk) -> Rows:
        content, passes = self.content(chunk)
        row = chunk.row[passes]
        return Rows(self.pack(content[passes]), chunk.weight[passes], row, row * MAX_SLOTS)

    # The layout of a row.

    def pack(self, content: Content) -> Array:
        blocks = [resized(content.objects[name], spec.max or 1) for name, spec in self.specs.items()]
        flat = [block.reshape(len(block), block.shape[1] * block.shape[2]) for block in blocks]
        return np.concatenate([*flat, content.features], axis=1, dtype=np.float32)

    def unpack(self, values: Array) -> Content:
        objects, start = {}, 0
        for name, spec in self.specs.items():
            slots, width = spec.max or 1, EXTRAS + len(spec.extra)
            objects[name] = values[:, start : (start := start + slots * width)].reshape(len(values), slots, width)
        return Content(objects, values[:, start:])

    # Columns.

    @cached_property
    def _own_names(self) -> list[str]:
        names = [f"{name}_{field}" for name, spec in self.specs.items() for field in _fields(spec)]
        return [*names, *self.settings.features]

    @cached_property
    def _truth_branches(self) -> dict[str, Callable[[Content], Any]]:
        """Each truth branch in the training's own form and unit. At detector level it stands for its twin."""
        makers: dict[str, Callable[[Content], Any]] = {}
        owners = Counter(text for each in self.settings.collections.values() for text in each.truth.expressions)
        for name, collection in self.settings.collections.items():
            for key, texts in collection.truth.fields.items():
                field = key.removeprefix("extra:")
                if key != field and field not in self.specs[name].extra:
                    continue
                # A branch that several collections share, like the leptons of all flavours, can't stand for one.
                if all(_is_branch(text) and owners[text] == 1 for text in texts):
                    for slot, text in enumerate(texts):
                        makers[text] = partial(self._branch, name, field, None if collection.listed else slot)
                else:
                    makers[f"{name}_{field}"] = partial(self._column, name, field)
        for i, (name, feature) in enumerate(self.settings.features.items()):
            makers[feature.truth if _is_branch(feature.truth) else name] = partial(_feature, i)
        return makers

    @cached_property
    def _makers(self) -> dict[str, Callable[[Content], Any]]:
        makers: dict[str, Callable[[Content], Any]] = dict(self._truth_branches)
        for name, spec in self.specs.items():
            makers |= {f"{name}_{field}": partial(self._column, name, field) for field in _fields(spec)}
        return makers | {name: partial(_feature, i) for i, name in enumerate(self.settings.features)}

    @property
    def names(self) -> list[str]:
        return list(self._makers)

    def _field(self, name: str, field: str, objects: Array) -> Array:
        if field in self.specs[name].extra:
            return objects[..., EXTRAS + list(self.specs[name].extra).index(field)]
        return components(objects[..., PT], objects[..., ETA], objects[..., PHI], objects[..., MASS], [field])[field]

    def _list(self, name: str, field: str, content: Content) -> ak.Array:
        block = content.objects[name]
        counted = block[..., COUNTED] > 0
        return ak.unflatten(self._field(name, field, block)[counted], counted.sum(axis=1))

    def _column(self, name: str, field: str, content: Content) -> Any:
        if is_transverse(self.specs[name]):
            return np.ascontiguousarray(self._field(name, field, content.objects[name][:, 0]))
        return self._list(name, field, content)

    def _branch(self, name: str, field: str, slot: int | None, content: Content) -> Any:
        spec = self.settings.collections[name].truth
        scale = 1000 if spec.unit == "MeV" and field in IN_GEV else 1
        if slot is None:
            return self._list(name, field, content) if scale == 1 else self._list(name, field, content) * scale
        objects = resized(content.objects[name], slot + 1)[:, slot]
        there = (objects[:, COUNTED] > 0) | is_transverse(spec)
        return np.where(there, scale * self._field(name, field, objects), spec.missing)

    def named(self, values: Array, names: Sequence[str]) -> dict[str, Any]:
        content = self.unpack(values)
        return {name: self._makers[name](content) for name in names}

    def columns(self, values: Array) -> dict[str, Any]:
        content = self.unpack(values)
        return {name: make(content) for name, make in self._truth_branches.items()}

    def describing(self, values: Array) -> dict[str, Array]:
        objects, found = self.unpack(values).objects, {}
        for name in sorted(objects, key=lambda name: -objects[name].shape[1]):
            pt = objects[name][..., PT] * objects[name][..., COUNTED]
            if is_transverse(self.specs[name]):
                found[f"{name}_pt"] = pt[:, 0]
            else:
                found[f"Sum$({name}_pt)"] = pt.sum(axis=1)
        return found


def _feature(index: int, content: Content) -> Array:
    return np.ascontiguousarray(content.features[:, index])


def _fields(spec: ObjectSpec) -> list[str]:
    return [*(("pt", "phi") if is_transverse(spec) else FOUR_VECTOR), *spec.extra]


def _is_branch(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][\w.:/]*", text))


def _resolve(spec: ObjectSpec, extras: Sequence[str], sample: Sample) -> ObjectSpec:
    """A level takes those of the collection's extras that it has. One that is resolved has no prefix, and stays."""
    for extra in extras if spec.prefix else ():
        with_extra = spec.model_copy(update={"extra": {extra: []} | spec.extra})
        if sample.has(resolve(with_extra, sample.branches).extra[extra]):
            spec = spec.model_copy(update={"extra": spec.extra | {extra: with_extra.extra[extra]}})
    return resolve(spec, sample.branches)


def check_collections(collections: Mapping[str, Collection]) -> None:
    """For resolved collections."""
    for name, collection in collections.items():
        if is_transverse(collection.truth) != is_transverse(collection.reco):
            raise UserError(f"The collection '{name}' has an eta at one level only.")
        if is_transverse(collection.truth) and (collection.cut or collection.truth_cut or collection.reco_cut):
            raise UserError(f"'{name}' has one value in each event, so a cut on it belongs in the selection.")
        for extra in set(collection.extra) - set(collection.truth.extra) - set(collection.reco.extra):
            raise UserError(f"The collection '{name}' has no branch for its extra '{extra}' at either level.")
