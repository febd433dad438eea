"""The observables in which the prior may differ from the simulation, chosen by rule from the collections.

They are the counts, the leading objects' kinematics, the masses, distances and summed pT of their pairs, the masses
of triplets, and the event's totals. Each is stored as a one-byte code, on which a function is a sum of waves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations
from operator import add
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from pyhf_neural.aliases import Array, Json
from pyhf_neural.events.objects import wrap
from pyhf_neural.events.whole import COUNTED, ETA, EXTRAS, MASS, PHI, PT, Content, EventSide, is_transverse

CODES = 96
ABSENT = CODES
# A collection's leading objects are those that this share of the events have, up to MOST_LEADING.
COMMON, MOST_LEADING = 0.02, 5
# Only the first few of them are described in more than their pT, and paired with other collections.
DETAILED, MOST_PAIRED = 3, 7
# The waves on an observable, and on a mass, which can have a resonance or an edge. The prior needs only what the
# data can resolve, while corrections to the draws need all that the simulated truth shows.
COARSE, FINE = (5, 16), (8, 36)
# A quantity with no more values than this has one code for each.
FEW_VALUES = 12


class Momentum(NamedTuple):
    """An absent object's is zero."""

    x: Array
    y: Array
    z: Array
    e: Array

    def __add__(self, other: "Momentum") -> "Momentum":  # type: ignore[override]
        return Momentum(*map(add, self, other))

    @property
    def pt(self) -> Array:
        return np.sqrt(self.x * self.x + self.y * self.y)

    @property
    def mass(self) -> Array:
        return np.sqrt(np.maximum(self.e * self.e - self.z * self.z - self.x * self.x - self.y * self.y, 0))


class Leader(NamedTuple):
    """One slot of a collection. `mark` is 0 where it holds a counted object and else NaN, to be added to a result."""

    name: str
    fields: Array
    momentum: Momentum
    mark: Array
    transverse: bool


def _slots(name: str, block: Array, transverse: bool, least: int) -> list[Leader]:
    used = max(least, int(block[..., COUNTED].any(axis=0).sum()))
    fields = np.zeros((block.shape[2], used, len(block)), dtype=np.float32)
    fields[:, : block.shape[1]] = block[:, :used].T
    pt, mass = fields[PT] * fields[COUNTED], fields[MASS] * fields[COUNTED]
    z = pt * np.sinh(fields[ETA])
    momenta = zip(pt * np.cos(fields[PHI]), pt * np.sin(fields[PHI]), z, np.sqrt(pt**2 + z**2 + mass**2), strict=True)
    marks = np.where((fields[COUNTED] > 0) | transverse, np.float32(0), np.float32(np.nan))
    return [
        Leader(name if transverse else f"{name}[{i}]", fields[:, i], Momentum(*momentum), marks[i], transverse)
        for i, momentum in enumerate(momenta)
    ]


def _distance(a: Leader, b: Leader) -> Array:
    turn, mark = wrap(a.fields[PHI] - b.fields[PHI]), a.mark + b.mark
    return mark + (
        abs(turn) if a.transverse or b.transverse else np.sqrt(turn**2 + (a.fields[ETA] - b.fields[ETA]) ** 2)
    )


def _pair(a: Leader, b: Leader) -> Iterator[tuple[str, list[Array]]]:
    both, mark = a.momentum + b.momentum, a.mark + b.mark
    if a.transverse or b.transverse:
        flat = both._replace(z=0 * both.z, e=a.momentum.pt + b.momentum.pt)
        yield f"mt({a.name}, {b.name})", [flat.mass + mark]
        yield f"dphi({a.name}, {b.name})", [_distance(a, b)]
    else:
        yield f"mass({a.name} + {b.name})", [both.mass + mark]
        yield f"dR({a.name}, {b.name})", [_distance(a, b)]
    yield f"pt({a.name} + {b.name})", [both.pt + mark]


def _collection(
    name: str, slots: list[Leader], leading: int, extras: dict[int, str]
) -> Iterator[tuple[str, list[Array]]]:
    if not slots[0].transverse:
        yield f"Length$({name}_pt)", [reduce(add, (slot.fields[COUNTED] for slot in slots))]
    for i, slot in enumerate(slots[:leading]):
        place = "" if slot.transverse else f"[{i}]"
        yield f"{name}_pt{place}", [slot.fields[PT] + slot.mark]
        if i < DETAILED and not slot.transverse:
            yield f"abs({name}_eta{place})", [abs(slot.fields[ETA]) + slot.mark]
            yield f"{name}_mass{place}", [slot.fields[MASS] + slot.mark]
    for i, extra in extras.items():
        yield f"{name}_{extra}", [slot.fields[EXTRAS + i] + slot.mark for slot in slots[:leading]]
    if leading > 1:
        yield f"Sum$({name}_pt)", [reduce(add, (slot.fields[PT] * slot.fields[COUNTED] for slot in slots))]
    if leading > 2:
        pairs = [(a.momentum + b.momentum).mass + a.mark + b.mark for a, b in combinations(slots[:leading], 2)]
        triplets = [(a.momentum + b.momentum + c.momentum, c.mark) for a, b, c in combinations(slots[:leading], 3)]
        masses = np.array([each.mass + mark for each, mark in triplets])
        hardest = np.argmax([np.where(mark == 0, each.pt, -1) for each, mark in triplets], axis=0)
        yield f"mass of any two of {name}", pairs
        yield f"mass of any three of {name}", list(masses)
        yield f"mass of the lightest two of {name}", [np.fmin.reduce(pairs)]
        yield f"mass of the hardest three of {name}", [masses[hardest, np.arange(len(hardest))]]


def describe(side: EventSide, leading: dict[str, int], content: Content) -> dict[str, list[Array]]:
    """Each observable's columns, NaN where absent. One with several columns, such as any pair's mass, pools them."""
    slots = {
        name: _slots(name, content.objects[name], is_transverse(spec), leading[name])
        for name, spec in side.specs.items()
    }
    found = {name: [content.features[:, i]] for i, name in enumerate(side.settings.features)}
    for name, spec in side.specs.items():
        # No weight of the truth can move an extra that has no truth, such as a b tag, except by distorting the rest.
        unfolded = side.settings.collections[name].truth.extra
        extras = {i: extra for i, extra in enumerate(spec.extra) if extra in unfolded}
        found |= _collection(name, slots[name], leading[name], extras)
    ranked = [slots[name][i] for i in range(DETAILED) for name in slots if i < leading[name]]
    for a, b in combinations(ranked[:MOST_PAIRED], 2):
        found |= _pair(a, b)
    lists = [name for name in slots if not slots[name][0].transverse]
    for one, other in combinations(lists, 2):
        gaps = [_distance(a, b) for a in slots[one][: leading[one]] for b in slots[other][: leading[other]]]
        found[f"smallest dR({one}, {other})"] = [np.fmin.reduce(gaps)]
    if lists:
        visible = reduce(add, (slot.momentum for name in lists for slot in slots[name]))
        found |= {"mass of all objects": [visible.mass], "pT of all objects": [visible.pt]}
        for name in (name for name in slots if name not in lists):
            found[f"pT of all objects and {name}"] = [(visible + slots[name][0].momentum).pt]
    return found


def _loosened(content: Content) -> Content:
    """With the objects in the margin counted too."""
    objects = {}
    for name, block in content.objects.items():
        block = block[:, : max(1, int(block[..., PT].any(axis=0).sum()))]
        objects[name] = block[np.arange(len(block))[:, None], np.argsort(-block[..., PT], axis=1, kind="stable")]
        objects[name][..., COUNTED] = objects[name][..., PT] > 0
    return Content(objects, content.features)


def _edges(values: Array) -> Array:
    """Halfway between equally filled bins and equal ones on a softened log scale, so that tails are resolved too."""
    levels = np.unique(values)
    if len(levels) <= FEW_VALUES:
        return (levels[1:] + levels[:-1]) / 2
    quantiles = np.unique(np.quantile(values, np.linspace(0.0005, 0.9995, 500)))
    scaled = np.arcsinh((quantiles - np.median(values)) / values.std())
    if len(quantiles) < 2:
        return quantiles
    place = np.searchsorted(np.sort(values), quantiles) / len(values) + (scaled - scaled[0]) / np.ptp(scaled)
    return np.unique(np.interp(np.linspace(0, 2, CODES + 1)[1:-1], place, quantiles))


@dataclass(frozen=True)
class Descriptors:
    """`edges` has each observable's bins, `widths` its number of columns, and `filling` its share in each code.

    The prior's descriptors are `loose`: they also count the objects in the margin, because nature makes no step at an
    analysis's cut, and data could hardly measure one. The others describe the fiducial event, and have finer waves.
    """

    side: EventSide
    loose: bool
    leading: dict[str, int]
    edges: dict[str, Array]
    widths: dict[str, int]
    filling: dict[str, Array]

    @classmethod
    def learn(cls, side: EventSide, values: Array, *, loose: bool) -> Self:
        content = _loosened(side.unpack(values)) if loose else side.unpack(values)
        leading = {
            name: int(np.clip((block[..., COUNTED].mean(axis=0) > COMMON).sum(), 1, MOST_LEADING))
            for name, block in content.objects.items()
        }
        edges, widths, filling = {}, {}, {}
        for name, columns in describe(side, leading, content).items():
            pooled = np.concatenate(columns)
            if len(pooled := pooled[np.isfinite(pooled)]) and len(found := _edges(pooled).astype(np.float32)):
                edges[name], widths[name] = found, len(columns)
                filling[name] = np.bincount(np.searchsorted(found, pooled), minlength=len(found) + 1) / len(pooled)
        return cls(side, loose, leading, edges, widths, filling)

    def to_json(self) -> Json:
        listed = {
            key: {name: each.tolist() for name, each in getattr(self, key).items()} for key in ("edges", "filling")
        }
        return listed | {"loose": self.loose, "leading": self.leading, "widths": self.widths}

    @classmethod
    def from_json(cls, side: EventSide, content: Json) -> Self:
        edges, filling = (
            {name: np.array(each, dtype) for name, each in content[key].items()}
            for key, dtype in (("edges", np.float32), ("filling", float))
        )
        return cls(side, content["loose"], content["leading"], edges, content["widths"], filling)

    def codes(self, content: Content) -> Array:
        """(events, columns)."""
        found = describe(self.side, self.leading, _loosened(content) if self.loose else content)
        codes = np.empty((len(self.owners), len(content)), dtype=np.uint8)
        columns = ((edges, column) for name, edges in self.edges.items() for column in found[name])
        for row, (edges, column) in zip(codes, columns, strict=True):
            # NaN sorts last, so it falls beyond this padding.
            row[:] = np.searchsorted(np.pad(edges, (0, CODES - len(edges)), constant_values=np.inf), column)
        return np.ascontiguousarray(codes.T)

    def of(self, values: Array) -> Array:
        """The codes of rows."""
        return self.codes(self.side.unpack(values))

    @cached_property
    def owners(self) -> Array:
        """Each column's observable."""
        return np.repeat(np.arange(len(self.widths)), list(self.widths.values()))

    @cached_property
    def waves(self) -> list[Array]:
        """For each observable, (codes, waves): cosines over its bins, less their mean in the training."""
        tables = []
        for name, filling in self.filling.items():
            count = min(len(filling) - 1, (COARSE if self.loose else FINE)[name.startswith(("mass", "mt"))])
            table = np.cos(np.pi * np.outer((np.arange(len(filling)) + 0.5) / len(filling), np.arange(1, count + 1)))
            table = (table - filling @ table) / np.sqrt(self.widths[name])
            tables.append(np.pad(table, ((0, CODES + 1 - len(table)), (0, 0))).astype(np.float32))
        return tables

    @cached_property
    def basis(self) -> sparse.csr_array:
        """All the waves, as (observables x codes, parameters)."""
        return sparse.csr_array(linalg.block_diag(*self.waves))

    def indicators(self, codes: Array) -> sparse.csr_array:
        """(events, observables x codes). Times `basis` it is `features`, but it is far smaller."""
        cells = (codes + (self.owners * (CODES + 1)).astype(np.int32)).ravel()
        starts = np.arange(0, len(cells) + 1, codes.shape[1], dtype=np.int32)
        return sparse.csr_array((np.ones(len(cells), np.float32), cells, starts), (len(codes), self.basis.shape[0]))

    def features(self, codes: Array) -> Array:
        """Every wave's value, as (events, parameters)."""
        columns = np.ascontiguousarray(codes.T)
        parts = (
            reduce(add, (table.take(column, axis=0) for column in columns[self.owners == index]))
            for index, table in enumerate(self.waves)
        )
        return np.concatenate(list(parts), axis=1)

    def evaluate(self, coefficients: Array, codes: Array) -> Array:
        """`features(codes) @ coefficients`, for codes of (..., columns)."""
        table = (self.basis @ coefficients).astype(np.float32)
        return (self.indicators(codes.reshape(-1, codes.shape[-1])) @ table).reshape(codes.shape[:-1])

    def factor(self, coefficients: Array, codes: Array) -> Array:
        """The exponential of the waves' sum, plus a constant that is the last coefficient."""
        return np.exp(self.evaluate(coefficients[:-1], codes) + np.float32(coefficients[-1]))
