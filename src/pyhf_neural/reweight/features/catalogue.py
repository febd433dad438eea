"""Which features the default reweighter computes from an event's objects."""

from itertools import combinations
from typing import Any, NamedTuple

from pyhf_neural.reweight.slots import Slots

# Pairs and triplets grow fast in number, so they are formed only of the leading objects, the "anchors".
MOST_ANCHORS, MOST_PER_COLLECTION = 9, 6


class Body(NamedTuple):
    """An object or a sum of objects, by their slots. It exists where the slots in `needs` are filled."""

    slots: tuple[int, ...]
    needs: tuple[int, ...]


class FeatureSpec(NamedTuple):
    """A quantity of one body, an angle between two, or the mass of the hardest of several.

    `column` picks an observable or an extra, and `level` one of an extra's values.
    """

    kind: str
    bodies: tuple[Body, ...] = ()
    column: int = 0
    level: float = 0.0

    @classmethod
    def from_json(cls, content: list[Any]) -> "FeatureSpec":
        kind, bodies, column, level = content
        return cls(kind, tuple(Body(*map(tuple, body)) for body in bodies), column, level)

    @property
    def is_invariant_mass(self) -> bool:
        return self.kind in {"mass", "mass of hardest"} and len(self.bodies[0].slots) > 1

    @property
    def needs(self) -> frozenset[int]:
        """The slots that an event must fill to have this feature."""
        return frozenset(
            slot for body in self.bodies[: 1 if self.kind == "mass of hardest" else 2] for slot in body.needs
        )


def _of(*slots: int) -> Body:
    return Body(slots, slots)


def anchors_of(slots: Slots) -> list[int]:
    ranks = [rank for _, rank in slots.owners]
    leading = [slot for slot in sorted(range(len(ranks)), key=ranks.__getitem__) if ranks[slot] < MOST_PER_COLLECTION]
    return sorted(leading[:MOST_ANCHORS])


def own_features(slots: Slots, slot: int) -> list[FeatureSpec]:
    """What is known of one object by itself."""
    collection, body = slots.owners[slot][0], (_of(slot),)
    kinds = ["pt", *(["eta", "abs eta", "mass", "mass/pt"] if collection.has_eta else [])]
    features = [FeatureSpec("present", (Body((slot,), ()),)), *(FeatureSpec(kind, body) for kind in kinds)]
    for column, levels in enumerate(collection.levels, start=4):
        features += [FeatureSpec("level", body, column, level) for level in levels] or [
            FeatureSpec("extra", body, column)
        ]
    return features


def object_features(slots: Slots) -> list[FeatureSpec]:
    """The inputs of Phi: each own feature, pT first, for every slot of the largest collection in turn."""
    by_slot = [own_features(slots, slot)[1:] for slot in slots.largest if len(slots.largest) > 1]
    return [feature for kind in zip(*by_slot, strict=True) for feature in kind]


def catalogue(slots: Slots, observables: int) -> list[FeatureSpec]:
    """The observables, the anchors' own features, and the masses, pT and angles of their pairs and sums."""
    features = [FeatureSpec("observable", column=column) for column in range(observables)]
    if not slots.collections:
        return features
    owners, anchors = [owner for owner, _ in slots.owners], anchors_of(slots)
    for slot in anchors:
        features += own_features(slots, slot) + [FeatureSpec(kind, (_of(slot),)) for kind in ("cos phi", "sin phi")]

    # The largest collection is usually the jets, and the rest a boson's decay products.
    jets = slots.largest
    rest = tuple(slot for slot in range(len(owners)) if slot not in jets)
    leading = [slot for slot in jets if slot in anchors]
    others = [slot for slot in anchors if slot not in jets]
    pairs = [_of(*pair) for pair in combinations(anchors, 2)]
    sums = [
        Body(group, ()) for group in dict.fromkeys([tuple(range(len(owners))), tuple(jets), rest]) if len(group) > 1
    ]
    visible = tuple(slot for slot, owner in enumerate(owners) if owner.has_eta)
    sums += [Body(visible, ())] if len(visible) > 2 else []
    sums += [_of(*leading[:count]) for count in (2, 3) if count <= len(leading)]
    triplets = [_of(*triplet) for triplet in combinations(leading[:5], 3)]
    # A boosted particle's decay products are often the pair or triplet with the highest pT.
    for group in ([_of(*pair) for pair in combinations(leading[:5], 2)], triplets):
        features += [FeatureSpec("mass of hardest", tuple(group))] if len(group) > 1 else []
    for other in others:
        triplets += [_of(*sorted((other, *pair))) for pair in combinations(leading[:3], 2)]
    for pair in combinations(others, 2):
        triplets += [_of(*sorted((*pair, jet))) for jet in leading[:2]]
    triplets += [_of(*triplet) for triplet in combinations(others, 3)]
    triplets += [_of(*leading[:4])] if len(leading) > 3 else []

    features += [FeatureSpec("mass", (body,)) for body in [*pairs, *triplets, *sums]]
    features += [FeatureSpec("pt", (body,)) for body in [*(p for p in pairs if p.slots != rest), *sums]]
    features += [FeatureSpec(kind, (body,)) for kind in ("scalar pt", "abs eta") for body in sums]
    angles = [(_of(a), _of(b)) for a, b in combinations(anchors, 2)]
    if len(leading) > 1:
        dijet = _of(*leading[:2])
        angles += [(dijet, _of(slot)) for slot in anchors if slot not in leading[:2]]
        angles += [(Body(rest, ()), other) for other in (dijet, *map(_of, leading[:3])) if len(rest) > 1]
    for ends in angles:
        has_eta = all(any(owners[slot].has_eta for slot in body.slots) for body in ends)
        features += [FeatureSpec(kind, ends) for kind in ["dphi", *(["deta", "dR"] if has_eta else [])]]
    return sorted(dict.fromkeys(features), key=lambda feature: feature.kind)


def pools(slots: Slots, features: list[FeatureSpec]) -> list[list[int]]:
    """Groups of features that are one quantity of different objects, such as the masses of all pairs of jets.

    A resonance's decay products can have any rank in pT, so its peak is spread over such a group.
    """
    names, groups = [owner.name for owner, _ in slots.owners], dict[object, list[int]]()
    for index, feature in enumerate(features):
        if feature.bodies and all(body.slots == body.needs for body in feature.bodies):
            kinds = tuple(tuple(names[slot] for slot in body.slots) for body in feature.bodies)
            groups.setdefault((feature.kind, kinds, feature.column, feature.level), []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _name(body: Body, slots: Slots) -> str:
    if len(body.slots) > 4:
        return "all " + " + ".join(dict.fromkeys(slots.owners[slot][0].name for slot in body.slots))
    return " + ".join(slots.names[slot] for slot in body.slots)


def describe(feature: FeatureSpec, slots: Slots, observables: list[str]) -> str:
    if feature.kind == "observable":
        return observables[feature.column]
    if feature.kind == "mass of hardest":
        group = feature.bodies[0].slots
        return f"mass of the hardest {slots.owners[group[0]][0].name} {'pair' if len(group) == 2 else 'triplet'}"
    bodies = ", ".join(_name(body, slots) for body in feature.bodies)
    if feature.kind in {"extra", "level"}:
        extra = list(slots.owners[feature.bodies[0].slots[0]][0].spec.extra)[feature.column - 4]
        return f"{extra}({bodies})" + (f" == {feature.level:g}" if feature.kind == "level" else "")
    return f"{feature.kind}({bodies})"
