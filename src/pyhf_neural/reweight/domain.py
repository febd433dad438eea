"""Which events a model is valid for: those of its selection, its units and its process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.events.expressions import parse
from pyhf_neural.events.expressions.binding import COUNTERS
from pyhf_neural.events.expressions.functions import CONSTANTS
from pyhf_neural.reweight.features.catalogue import describe
from pyhf_neural.reweight.features.table import SCALING_EVENTS, Features
from pyhf_neural.reweight.memory import PRIME, Keys
from pyhf_neural.reweight.slots import ABSENT, Reader
from pyhf_neural.reweight.training_set import TrainingSet

OTHER_UNIT = 100  # GeV and MeV are 1000 apart, so a typical value that is off by this factor has another unit.
# No selection that keeps a share e of some events moves their mean by a squared Mahalanobis distance of more than
# 1 / e - 1. So events that are further away than this are not a selection of 5% or more of the training's.
OTHER_PROCESS = 19.0
CENSUS_EVENTS, FEWEST_JUDGED = 400, 30  # Of each chunk, and in all.
OWN_EVENTS = 0.1  # A sample with this share of training events is of the training's process.
SMALLEST_VARIANCE = 0.01  # Of any combination of scaled features, so that one that was constant can't dominate.


def _magnitudes(reader: Reader, inputs: Array) -> Array:
    """(1 + observables, events): the hardest object's pT, and the observables. NaN where an event has none."""
    hardest, flat = reader.objects(inputs)[..., 0].max(axis=1, initial=0), reader.flat(inputs).T
    return np.vstack([np.where(hardest > 0, hardest, np.nan), np.where(flat == ABSENT, np.nan, flat)])


def _typical(values: Array) -> float:
    """The median size of the values that are neither 0 nor NaN, or 0 if there are none."""
    sizes = abs(values[abs(values) > 0])
    return float(np.median(sizes)) if len(sizes) else 0.0


def _profile(features: Features, inputs: Array) -> Array:
    """The scaled features, and which slots are filled, since a slot that always was has no scaled feature."""
    return np.vstack([features(inputs).scaled, features.reader.objects(inputs)[..., 0].T > 0]).astype(np.float32)


@dataclass(frozen=True)
class Census:
    """What is known of the events that a model was applied to. Those of several chunks add up.

    `shift` is the sum of their whitened profiles, estimated from a sample, and `noise` that estimate's variance.
    """

    events: int = 0
    unselected: int = 0
    outside: int = 0
    judged: int = 0
    known: int = 0
    shift: Array = field(default_factory=lambda: np.zeros(()))
    noise: float = 0.0

    def __add__(self, other: "Census") -> "Census":
        return Census(*(mine + getattr(other, name) for name, mine in vars(self).items()))


@dataclass(frozen=True)
class Process:
    """The training events' mean profile, the matrix that whitens it, and their keys."""

    features: Features
    keys: Keys
    known: Array
    mean: Array
    whitening: Array

    @classmethod
    def learn(cls, features: Features, data: TrainingSet) -> Self:
        profile, member = _profile(features, data.inputs[:SCALING_EVENTS]), data.weights[:, :SCALING_EVENTS] != 0
        # Each sample counts half, however many events it has.
        weight = (member / np.maximum(member.sum(axis=1, keepdims=True), 1)).mean(axis=0)
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(profile, aweights=weight)))
        whitening = (vectors / np.sqrt(values + SMALLEST_VARIANCE)) @ vectors.T
        keys = Keys.learn(features.reader, data.inputs)
        known = np.unique(keys(data.inputs) % PRIME).astype(np.int32)
        return cls(features, keys, known, (profile @ weight).astype(np.float32), whitening.astype(np.float32))

    def census(self, inputs: Array) -> Census:
        some = inputs[:: 1 + len(inputs) // CENSUS_EVENTS]
        whitened = self.whitening @ (_profile(self.features, some) - self.mean[:, None])
        keys = (self.keys(some) % PRIME).astype(np.int32)
        known = self.known[np.minimum(np.searchsorted(self.known, keys), len(self.known) - 1)] == keys
        noise = len(inputs) ** 2 * float(whitened.var(axis=1).sum()) / max(len(some) - 1, 1)
        return Census(judged=len(some), known=int(known.sum()), shift=len(inputs) * whitened.mean(axis=1), noise=noise)

    def check(self, census: Census, subject: object) -> None:
        """Refuse events that are plainly not of the training's kind. Its own events pass, however they were picked."""
        if census.judged < FEWEST_JUDGED or census.known > OWN_EVENTS * census.judged:
            return
        # Twice the noise is taken off, so that a small sample's fluctuations don't count.
        distance = (census.shift @ census.shift - 2 * census.noise) / census.events**2
        if distance > OTHER_PROCESS:
            reader, row = self.features.reader, int(np.argmax(abs(np.linalg.solve(self.whitening, census.shift))))
            names = [describe(each, reader.slots, reader.observables) for each in self.features.event]
            raise UserError(
                f"{subject} is not of the process that the model was trained on: the mean event is "
                f"{distance**0.5:.1f} standard deviations away, most of all in {[*names, *reader.slots.names][row]}. "
                "Train a model for this sample. If it is a narrow selection of the same process, "
                "ask to 'extrapolate' (in Python, use `extrapolated()`)."
            )


@dataclass(frozen=True)
class Domain:
    """`ranges` has the lowest, typical and highest value in training of the hardest pT and of each observable.

    A version 1 file has no `selection` and no `process`.
    """

    selection: str | None
    ranges: Array
    process: Process | None

    @classmethod
    def learn(cls, selection: str | None, features: Features, data: TrainingSet) -> Self:
        return cls(selection, cls.ranges_of(features.reader, data.inputs), Process.learn(features, data))

    @staticmethod
    def ranges_of(reader: Reader, inputs: Array) -> Array:
        return np.array(
            [[np.fmin.reduce(row), _typical(row), np.fmax.reduce(row)] for row in _magnitudes(reader, inputs)]
        )

    def everywhere(self) -> "Domain":
        return replace(self, selection=None, process=None)

    def census(self, reader: Reader, inputs: Array, origin: str) -> Census:
        """Count some selected events, and refuse them if they are in another unit."""
        if not len(inputs):
            return Census()
        magnitudes = _magnitudes(reader, inputs)[: len(self.ranges)]
        names = ["the hardest object's pT", *(f"'{text}'" for text in reader.observables)]
        for name, values, (low, usual, high) in zip(names, magnitudes, self.ranges, strict=False):
            here = _typical(values[:: 1 + len(values) // CENSUS_EVENTS])
            if usual and (here > max(high, -low, OTHER_UNIT * usual) or 0 < here < min(low, usual / OTHER_UNIT)):
                raise UserError(
                    f"{origin}: {name} is typically {here:.4g}, against {usual:.4g} in training. "
                    "Is one in MeV and the other in GeV?"
                )
        outside = ((magnitudes < self.ranges[:, :1]) | (magnitudes > self.ranges[:, 2:])).any(axis=0)
        counted = Census(events=len(inputs), outside=int(outside.sum()))
        return counted + self.process.census(inputs) if self.process else counted

    def stored(self) -> tuple[Json, dict[str, dict[str, Array]]]:
        arrays, parts = {"ranges": self.ranges}, {}
        if process := self.process:
            arrays |= {"known": process.known, "mean": process.mean, "whitening": process.whitening}
            parts = {"domain keys": process.keys._asdict()}
        return {"selection": self.selection}, parts | {"domain": arrays}

    @classmethod
    def restored(cls, features: Features | None, header: Json, parts: Mapping[str, Mapping[str, Array]]) -> Self:
        if header["format_version"] == 1:
            return cls(None, parts["ratio"].get("learner.hardest", np.zeros(0)).reshape(-1, 3), None)
        arrays = dict(parts["domain"])
        ranges = arrays.pop("ranges")
        process = Process(features, Keys(**parts["domain keys"]), **arrays) if features and arrays else None
        return cls(header["selection"], ranges, process)


def renamed(text: str, names: Mapping[str, str]) -> str:
    """An expression with each branch, or its prefix, replaced as `names` says. None may be left over."""

    def other(name: str) -> str:
        for old in sorted(names, key=len, reverse=True):
            if found := re.fullmatch(rf"(n?){re.escape(old)}((?:[_.].*)?)", name):
                return found[1] + names[old] + found[2]
        raise UserError(
            f"The model reads '{name}', and no branch was given in its place. "
            "Give one for it or for its prefix, even if the name is the same."
        )

    if re.fullmatch(r"[A-Za-z_][\w.]*", text):
        return other(text)
    read = {node.value for node in parse(text).walk() if node.operation == "name"} - {
        *CONSTANTS,
        *COUNTERS,
        "Iteration$",
    }
    return re.sub(r"(?<![\w.$])[A-Za-z_][\w.$]*", lambda word: other(word[0]) if word[0] in read else word[0], text)
