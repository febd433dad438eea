"""Both samples as one table, in which an event that they share is one row with two weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array

# More equal rows than this are not one event, but a common value of discrete inputs.
MOST_REPEATS = 20
MOST_EVENTS = 500_000  # Of each sample. Training takes about 5 kB of memory for each.


def effective_size(weight: Array) -> float:
    """The number of unweighted events that are worth as much: (sum w)^2 / sum w^2."""
    return float(weight.sum() ** 2 / (weight**2).sum())


def _thinned(weights: Array) -> tuple[Array, Array]:
    """A random choice of rows that leaves each sample about MOST_EVENTS, and their weights, scaled up to match."""
    member = weights != 0
    chance = (member * np.minimum(MOST_EVENTS / member.sum(axis=1, keepdims=True), 1)).max(axis=0)
    kept = np.random.default_rng(1).random(len(chance)) < chance
    return kept, weights[:, kept] / chance[kept]


@dataclass(frozen=True)
class TrainingSet:
    """`weights` is (2, rows), for the nominal and the alternative. Each adds up to its effective number of events.

    Where both samples hold the same events, their fluctuations cancel within a row. Every sum of squares over rows
    then gives the true, much smaller variance, with no special case for paired samples.
    """

    inputs: Array
    weights: Array

    @classmethod
    def of(cls, inputs: list[Array], weights: list[Array]) -> Self:
        table, first_size = np.concatenate(inputs), len(inputs[0])
        rows = np.ascontiguousarray(table.reshape(len(table), -1) + np.float32(0))  # Adding 0 turns -0.0 into 0.0.
        _, identity, counts = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True, return_counts=True)
        repeated, position = counts[identity] > MOST_REPEATS, np.arange(len(table))
        if np.array_equal(inputs[0], inputs[1]):
            position %= first_size
        _, first, row = np.unique(
            np.where(repeated, len(counts) + position, identity), return_index=True, return_inverse=True
        )
        # Shuffled, so that any slice is a fair subsample.
        order = np.random.default_rng(0).permutation(len(first))
        merged = [
            np.bincount(own, weight / abs(weight).mean(), len(first))[order]
            for own, weight in zip(np.split(row, [first_size]), weights, strict=True)
        ]
        kept, thinned = _thinned(np.array(merged))
        scaled = np.array([each * effective_size(each) / each.sum() for each in thinned])
        return cls(table[first[order][kept]], scaled)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def sizes(self) -> Array:
        return self.weights.sum(axis=1)

    @property
    def size(self) -> float:
        """The size of two equal samples that would measure a difference as well: the harmonic mean of `sizes`."""
        return float(2 / (1 / self.sizes).sum())

    @property
    def shares(self) -> Array:
        """Weights that add up to 1 in each sample."""
        return self.weights / self.sizes[:, None]

    @property
    def independence(self) -> float:
        """The variance of a difference between the samples, over that for independent ones. Pairing lowers it."""
        nominal, alternative = self.shares
        return float(((alternative - nominal) ** 2).sum() / (self.shares**2).sum())
