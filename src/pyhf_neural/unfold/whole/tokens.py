"""Events as the networks see them: one token for each reco object, one for the event, and spares for missed objects.

A token's truth is a residual from its `base`, in these coordinates:
an object has log pT, eta, phi, log(mass / pT + 0.01) and its extras; MET has its components along and across the
measured MET; and the event's own token has the features. A discrete quantity's coordinate is its level's rank.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.events.objects import Objects, wrap
from pyhf_neural.events.whole import COUNTED, ETA, EXTRAS, MASS, PHI, PT, Content, EventSide, is_transverse, ordered
from pyhf_neural.events.whole import resized as with_slots
from pyhf_neural.unfold.matching import match_by_distance
from pyhf_neural.unfold.quantities import Regularities, refuse_placeholder
from pyhf_neural.unfold.transforms import MASS_FLOOR

Values = TypeVar("Values")

KINEMATICS = 4
# Spare tokens cover all but this share of the events. The weights of the draws make up for the rest.
UNCOVERED = 0.002
# Added to every residual, since a lepton's direction can be measured exactly, and no density fits a spike.
RESOLUTION_FLOOR = 1e-3
# Up to FEW_LEVELS, a level is blurred so little that a well-measured one, such as a flavour, is never mistaken.
FEW_LEVELS, LEVEL_BLUR = 8, 0.12
RANK_KNOTS = 33
FREQUENCIES = (1.5, 3.0, 6.0)


class Tokens(NamedTuple, Generic[Values]):
    """Arrays of (events, slots, ...). `present` and `base` include the spare slots, which come last."""

    present: Values
    inputs: Values
    vectors: Values
    base: Values


@dataclass(frozen=True)
class Kind:
    """What the training found of one collection, or of the event's features.

    `regular`, `low` and `high` describe the truth's kinematics and extras. `scaling` has the mean, width, lowest and
    highest value of each reco input, and `knots` the quantiles of each reco extra.
    No event had more than `most` reco objects.
    """

    regular: Regularities
    low: Array
    high: Array
    scaling: Array
    knots: list[Array]
    spares: int
    most: int

    def to_json(self) -> Json:
        arrays = {name: getattr(self, name).tolist() for name in ("low", "high", "scaling")}
        return arrays | {
            "regular": self.regular.to_json(),
            "knots": [each.tolist() for each in self.knots],
            "spares": self.spares,
            "most": self.most,
        }

    @classmethod
    def from_json(cls, content: Json) -> Self:
        low, high, scaling = (np.array(content[name]) for name in ("low", "high", "scaling"))
        knots = [np.array(each) for each in content["knots"]]
        return cls(
            Regularities.from_json(content["regular"]), low, high, scaling, knots, content["spares"], content["most"]
        )


def _blocks(content: Content) -> list[Array]:
    """Each collection, and then the event as one object of no momentum whose extras are the features."""
    event = np.pad(content.features[:, None], ((0, 0), (0, 0), (EXTRAS, 0)))
    return [*content.objects.values(), event]


def _raw_inputs(block: Array) -> Array:
    pt = np.maximum(block[..., PT], 1e-3)
    ratio = block[..., MASS] / pt
    kinematics = [np.log(pt + 1), abs(block[..., ETA]), np.log(ratio + MASS_FLOOR), ratio == 0]
    return np.concatenate([np.stack(kinematics, axis=-1), block[..., COUNTED:]], axis=-1, dtype=np.float32)


def _partners(truth: Array, reco: Array, limit: float) -> tuple[Array, Array]:
    """The truth of each reco slot, all zeros if it is spurious, and the counted truth objects that were missed."""
    partner = match_by_distance(Objects(truth, truth[..., PT] > 0), Objects(reco, reco[..., PT] > 0), limit)
    events, slots = np.nonzero(partner >= 0)
    matched, missed = np.zeros((*partner.shape, truth.shape[-1]), dtype=np.float32), truth * truth[..., [COUNTED]]
    matched[events, slots] = truth[events, partner[events, slots]]
    missed[events, partner[events, slots]] = 0
    return matched, ordered(missed)


@dataclass(frozen=True)
class Tokeniser:
    """`kinds` has one entry for each collection and a last one for the event. `unit` is a typical pT."""

    settings: UnfolderSettings
    kinds: list[Kind]
    unit: float

    @classmethod
    def learn(cls, settings: UnfolderSettings, truth: Array, reco: Array) -> Self:
        sides = EventSide(settings, "truth"), EventSide(settings, "reco")
        blocks = [_blocks(side.unpack(values)) for side, values in zip(sides, (truth, reco), strict=True)]
        features, kinds = list(settings.features.values()), []
        for spec, true, seen in zip([*sides[0].specs.values(), None], *blocks, strict=True):
            spares, most = 0, int((seen[..., PT] > 0).sum(axis=1).max())
            if spec and not is_transverse(spec):
                missed = _partners(true, seen, settings.match.dr)[1][..., PT] > 0
                spares = int((missed.mean(axis=0) > UNCOVERED).sum())
            true, seen = (block[block[..., PT] > 0] if spec else block[:, 0] for block in (true, seen))
            for i, feature in enumerate([] if spec else features):
                refuse_placeholder(true[:, EXTRAS + i], feature.truth)
                refuse_placeholder(seen[:, EXTRAS + i], feature.reco)
            true, raw = np.delete(true, COUNTED, axis=-1), _raw_inputs(seen)
            positive = [PT] if spec else [KINEMATICS + i for i, each in enumerate(features) if each.kind == "log"]
            scaling = np.array([raw.mean(0), np.where(np.ptp(raw, axis=0) > 0, raw.std(0), 1), raw.min(0), raw.max(0)])
            knots = [np.unique(np.quantile(each, np.linspace(0, 1, RANK_KNOTS))) for each in seen[:, EXTRAS:].T]
            kinds.append(
                Kind(Regularities.find(true, positive), true.min(0), true.max(0), scaling, knots, spares, most)
            )
        pt = np.concatenate([block[..., PT].ravel() for block in blocks[1]])
        return cls(settings, kinds, float(np.median(pt[pt > 0])))

    def to_json(self) -> Json:
        return {"kinds": [kind.to_json() for kind in self.kinds], "unit": self.unit}

    @classmethod
    def from_json(cls, settings: UnfolderSettings, content: Json) -> Self:
        return cls(settings, [Kind.from_json(kind) for kind in content["kinds"]], content["unit"])

    # What each slot is.

    @cached_property
    def truth(self) -> EventSide:
        return EventSide(self.settings, "truth")

    @cached_property
    def reco(self) -> EventSide:
        return EventSide(self.settings, "reco")

    @cached_property
    def transverse(self) -> list[bool]:
        """For each kind, whether it lacks an eta. Such a token is in every event, at both levels."""
        return [*map(is_transverse, self.truth.specs.values()), True]

    @cached_property
    def slot_kinds(self) -> Array:
        reco = np.repeat(np.arange(len(self.kinds)), [*(spec.max or 1 for spec in self.reco.specs.values()), 1])
        return np.r_[reco, np.repeat(np.arange(len(self.kinds)), [kind.spares for kind in self.kinds])]

    @property
    def spares(self) -> int:
        return sum(kind.spares for kind in self.kinds)

    @property
    def size(self) -> int:
        """The number of coordinates of a token."""
        return max(len(kind.low) for kind in self.kinds)

    @property
    def input_size(self) -> int:
        return KINEMATICS + 1 + 2 * max(len(kind.knots) for kind in self.kinds) + 4 * len(FREQUENCIES) + 3

    @cached_property
    def free(self) -> Array:
        """(kinds, coordinates): those that are drawn."""
        free = np.zeros((len(self.kinds), self.size), dtype=bool)
        for index, kind in enumerate(self.kinds):
            free[index, : len(kind.low)] = [column not in kind.regular.ties for column in range(len(kind.low))]
            if self.transverse[index] and index < len(self.kinds) - 1:
                free[index, :KINEMATICS] = [True, True, False, False]
        return free

    def _extras(self, index: int) -> list[tuple[str, int | None]]:
        """Each truth extra's kind of feature, and its twin's place among the reco extras."""
        if index == len(self.kinds) - 1:
            return [(feature.kind, i) for i, feature in enumerate(self.settings.features.values())]
        truth, reco = (list(list(side.specs.values())[index].extra) for side in (self.truth, self.reco))
        return [("linear", reco.index(name) if name in reco else None) for name in truth]

    # Values to coordinates, and back.

    def _extra_coordinate(self, index: int, extra: int, values: Array) -> Array:
        levels = self.kinds[index].regular.levels.get(KINEMATICS + extra)
        if levels is not None:
            return np.interp(values, levels, np.arange(len(levels)))
        return np.log(np.where(values > 0, values, 1)) if self._extras(index)[extra][0] == "log" else values

    def _coordinates(self, index: int, block: Array, extras: list[int | None]) -> Array:
        """For objects with an eta. `extras` gives the place in `block` of each of the truth's extras."""
        points, pt = np.zeros((*block.shape[:-1], self.size), dtype=np.float32), np.maximum(block[..., PT], 1e-3)
        points[..., PT], points[..., MASS] = np.log(pt), np.log(block[..., MASS] / pt + MASS_FLOOR)
        points[..., ETA], points[..., PHI] = block[..., ETA], block[..., PHI]
        for extra, place in enumerate(extras):
            if place is not None:
                points[..., KINEMATICS + extra] = self._extra_coordinate(index, extra, block[..., EXTRAS + place])
        return points

    def _inputs(self, kind: Kind, block: Array) -> Array:
        mean, width, low, high = kind.scaling.astype(np.float32)
        # Beyond the training's range the network reads the edge, so it never extrapolates.
        scaled = (np.clip(_raw_inputs(block), low, high) - mean) / width
        waves = np.concatenate([frequency * scaled[..., :2] for frequency in FREQUENCIES], axis=-1)
        # A detector is nearly symmetric, so these start out weak.
        oriented = np.stack([np.tanh(block[..., ETA]), np.cos(block[..., PHI]), np.sin(block[..., PHI])], axis=-1) / 4
        ranks = [
            np.interp(block[..., [EXTRAS + i]], knots, np.linspace(-2, 2, len(knots)))
            for i, knots in enumerate(kind.knots)
        ]
        inputs = np.concatenate([np.sin(waves) / 2, np.cos(waves) / 2, oriented, scaled, *ranks], -1, dtype=np.float32)
        return np.pad(inputs, ((0, 0), (0, self.input_size - inputs.shape[-1])))

    def outside(self, reco: Array) -> Array:
        """Which events hold something beyond the training's range, or fill all of a collection's slots."""
        found = np.zeros(len(reco), dtype=bool)
        for kind, block, transverse in zip(self.kinds, _blocks(self.reco.unpack(reco)), self.transverse, strict=True):
            raw, there = _raw_inputs(block), (block[..., PT] > 0) | transverse
            found |= (((raw < kind.scaling[2]) | (raw > kind.scaling[3])).any(axis=-1) & there).any(axis=1)
            found |= there[:, -1] & (not transverse) & (kind.most < block.shape[1])
        return found

    def tokens(self, reco: Array) -> Tokens[Array]:
        blocks, present, inputs, bases = _blocks(self.reco.unpack(reco)), [], [], []
        vectors = np.concatenate([block[..., :KINEMATICS] for block in blocks], axis=1)
        for index, (kind, block) in enumerate(zip(self.kinds, blocks, strict=True)):
            present.append(there := (block[..., PT] > 0) | self.transverse[index])
            inputs.append(np.zeros((*there.shape, self.input_size), dtype=np.float32))
            inputs[-1][there] = self._inputs(kind, block[there])
            bases.append(self._coordinates(index, block, [twin for _, twin in self._extras(index)]))
            if self.transverse[index]:
                bases[-1][..., PT] = block[..., PT] / self.unit
        # A missed object tends to lie where the measured momenta fail to balance.
        lacking = np.arctan2(*(-(vectors[..., PT] * part(vectors[..., PHI])).sum(axis=1) for part in (np.sin, np.cos)))
        for _ in range(self.spares):
            present.append(np.ones((len(reco), 1), dtype=bool))
            bases.append(np.zeros((len(reco), 1, self.size), dtype=np.float32))
            bases[-1][:, 0, PT], bases[-1][:, 0, PHI] = np.log(self.unit), lacking
        return Tokens(np.hstack(present), np.hstack(inputs), vectors, np.hstack(bases))

    def residuals(self, truth: Array, reco: Array, base: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """For training: which slots have a truth, (events, slots), and its residual, (events, slots, coordinates)."""
        exists, residuals = np.zeros(base.shape[:2], dtype=bool), np.zeros_like(base)
        pairs = zip(_blocks(self.truth.unpack(truth)), _blocks(self.reco.unpack(reco)), strict=True)
        for index, (true, seen) in enumerate(pairs):
            slots, extras = self.slot_kinds == index, self._extras(index)
            if not self.transverse[index]:
                matched, missed = _partners(true, seen, self.settings.match.dr)
                true = np.hstack([matched, with_slots(missed, self.kinds[index].spares)])
            points = self._coordinates(index, true, list(range(len(extras))))
            if self.transverse[index]:
                turn = true[..., PHI] - seen[..., PHI]
                points[..., 0], points[..., 1] = (true[..., PT] / self.unit * part(turn) for part in (np.cos, np.sin))
            # A mass of exactly 0 is a spike. It is spread below zero, where `events` takes it back.
            points[..., MASS] -= 0.1 * (true[..., MASS] == 0) * abs(rng.standard_normal(true.shape[:2]))
            gap = points - base[:, slots]
            gap[..., :KINEMATICS] += RESOLUTION_FLOOR * rng.standard_normal((*gap.shape[:2], KINEMATICS))
            gap[..., PHI] = wrap(gap[..., PHI])
            for column, (kind, _) in enumerate(extras, KINEMATICS):
                if (levels := self.kinds[index].regular.levels.get(column)) is not None:
                    few, shape = len(levels) <= FEW_LEVELS, gap.shape[:2]
                    gap[..., column] += rng.normal(0, LEVEL_BLUR, shape) if few else rng.uniform(-0.5, 0.5, shape)
                elif kind == "angle":
                    gap[..., column] = wrap(gap[..., column])
            exists[:, slots] = (true[..., PT] > 0) | self.transverse[index]
            residuals[:, slots] = gap * self.free[index]
        return exists, residuals * exists[..., None]

    def _values(self, index: int, points: Array) -> Array:
        """(tokens, coordinates) to the kinematics and extras, inside the range that the training's truth covers."""
        kind = self.kinds[index]
        values = points[:, : len(kind.low)].copy()
        if self.transverse[index]:
            values[:, PT] = self.unit * np.hypot(points[:, 0], points[:, 1])
            values[:, PHI] += np.arctan2(points[:, 1], points[:, 0])
        else:
            values[:, PT] = np.exp(_reflected(points[:, PT], np.log(kind.low[PT]), np.inf))
            values[:, ETA] = _reflected(points[:, ETA], kind.low[ETA], kind.high[ETA])
            values[:, MASS] = np.maximum(np.exp(points[:, MASS]) - MASS_FLOOR, 0) * values[:, PT]
        values[:, PHI] = wrap(values[:, PHI])
        for column, (feature, _) in enumerate(self._extras(index), KINEMATICS):
            x, low, high = points[:, column], kind.low[column], kind.high[column]
            if (levels := kind.regular.levels.get(column)) is not None:
                values[:, column] = levels[np.clip(np.rint(x), 0, len(levels) - 1).astype(int)]
            elif feature == "log":
                values[:, column] = np.exp(_reflected(x, np.log(low), np.inf))
            else:
                values[:, column] = wrap(x) if feature == "angle" else _reflected(x, low, high)
        return kind.regular.restore(values)

    def events(self, size: int, event: Array, slot: Array, points: Array) -> Content:
        """`size` drawn events, from the event, the slot and the coordinates of each token that has a truth."""
        objects, features = {}, np.zeros((size, len(self.settings.features)), dtype=np.float32)
        for index, name in enumerate([*self.settings.collections, None]):
            rows = np.flatnonzero(self.slot_kinds[slot] == index)
            values, where = self._values(index, points[rows]), event[rows]
            if name is None:
                features[where] = values[:, KINEMATICS:]
                break
            values = np.insert(values, COUNTED, 1, axis=-1)
            values[:, COUNTED] = self.truth.counted(name, values[:, None])[:, 0]
            order = np.lexsort((-values[:, PT], -values[:, COUNTED], where))
            values, where = values[order], where[order]
            place = np.arange(len(where)) - np.searchsorted(where, where)
            objects[name] = np.zeros((size, place.max(initial=0) + 1, values.shape[1]), dtype=np.float32)
            objects[name][where, place] = values
        return Content(objects, features)


def _reflected(x: Array, low: float, high: float) -> Array:
    """Reflection leaves no spike at an edge, as clipping would."""
    x = np.where(x < low, 2 * low - x, x)
    return np.maximum(np.where(x > high, 2 * high - x, x), low)
