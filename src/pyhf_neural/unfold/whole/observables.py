"""The observables that describe an event, chosen by rule from its collections.

They are the counts, the leading objects' kinematics, the masses, distances and summed pT of their pairs, the masses
of triplets, and the event's totals.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import combinations
from operator import add
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.events.objects import wrap
from pyhf_neural.events.whole import COUNTED, ETA, EXTRAS, MASS, PHI, PT, Content, EventSide, is_transverse

Columns = dict[str, list[Array]]

# Only the first few leading objects are described in more than their pT, and paired with other collections.
DETAILED, MOST_PAIRED = 3, 7
BALANCE = "pT of all objects and"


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


def _combinations(name: str, slots: list[Leader]) -> Iterator[tuple[str, list[Array]]]:
    pairs = [(a.momentum + b.momentum).mass + a.mark + b.mark for a, b in combinations(slots, 2)]
    triplets = [(a.momentum + b.momentum + c.momentum, c.mark) for a, b, c in combinations(slots, 3)]
    masses = np.array([each.mass + mark for each, mark in triplets])
    hardest = np.argmax([np.where(mark == 0, each.pt, -1) for each, mark in triplets], axis=0)
    yield f"mass of any two of {name}", pairs
    yield f"mass of any three of {name}", list(masses)
    yield f"mass of the lightest two of {name}", [np.fmin.reduce(pairs)]
    yield f"mass of the hardest three of {name}", [masses[hardest, np.arange(len(hardest))]]


def _all_slots(side: EventSide, leading: dict[str, int], content: Content) -> dict[str, list[Leader]]:
    return {
        name: _slots(name, content.objects[name], is_transverse(spec), leading[name])
        for name, spec in side.specs.items()
    }


def _singles(side: EventSide, leading: dict[str, int], slots: dict[str, list[Leader]], features: Array) -> Columns:
    found = {name: [features[:, i]] for i, name in enumerate(side.settings.features)}
    for name, spec in side.specs.items():
        # No weight of the truth can move an extra that has no truth, such as a b tag, except by distorting the rest.
        unfolded = side.settings.collections[name].truth.extra
        extras = {i: extra for i, extra in enumerate(spec.extra) if extra in unfolded}
        found |= _collection(name, slots[name], leading[name], extras)
    return found


def describe(side: EventSide, leading: dict[str, int], content: Content) -> Columns:
    """Each observable's columns, NaN where absent. One with several columns, such as any pair's mass, pools them."""
    slots = _all_slots(side, leading, content)
    found = _singles(side, leading, slots, content.features)
    for name in (name for name in slots if leading[name] > 2):
        found |= _combinations(name, slots[name][: leading[name]])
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
            missing = slots[name][0].momentum
            found[f"{BALANCE} {name}"] = [(visible + missing).pt]
            found[f"mass of all objects and {name}"] = [(visible + missing).mass]
    if len(slots) > 1:
        # A heavy resonance shows in these, whatever it decays to.
        found["summed pT of everything"] = [reduce(add, (slot.momentum.pt for each in slots.values() for slot in each))]
        hardest = (slot.momentum for name, each in slots.items() for slot in each[: min(2, leading[name])])
        found["mass of the leading objects"] = [reduce(add, hardest).mass]
    return found


def single_quantities(side: EventSide, leading: dict[str, int], content: Content) -> dict[str, Array]:
    """The features, and each collection's count, summed pT and leading objects."""
    found = _singles(side, leading, _all_slots(side, leading, content), content.features)
    return {name: columns[0] for name, columns in found.items()}
