"""What each event adds to each bin. The event is the statistical unit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.events.rows import Rows
from pyhf_neural.parallel import parallel_map
from pyhf_neural.unfold.measurement.cells import Binner

if TYPE_CHECKING:
    from pyhf_neural.unfold.model import Model
    from pyhf_neural.unfold.prior import Prior

# The sizes of blocks, in numbers, which keep each array near 100 MB.
BLOCK_NUMBERS, KEPT_NUMBERS = 20_000_000, 10_000_000
BLOCK_ROWS = 20_000


def event_blocks(event: Array, size: int) -> list[slice]:
    """Ranges of about `size` rows that keep events whole."""
    starts = np.unique(np.searchsorted(event, event[::size])).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(event)])]


def blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS))


def grouping(group: Array, weight: Array, count: int | None = None) -> sparse.csr_array:
    """(groups, rows): the matrix that adds up the weighted rows of each group. A group of -1 is none."""
    shape, rows = (int(group.max(initial=-1)) + 1 if count is None else count, len(group)), np.flatnonzero(group >= 0)
    return sparse.csr_array((weight[rows].astype(float), (group[rows], rows)), shape=shape)


def by_event(event: Array, weight: Array) -> sparse.csr_array:
    """For rows that are ordered by event."""
    return grouping(np.cumsum(np.diff(event, prepend=event[:1]) != 0), weight)


def block_rows(values: Array, draws: int) -> int:
    return max(1, min(BLOCK_ROWS, BLOCK_NUMBERS // (draws * values.shape[1])))


class Counted(NamedTuple):
    """For rows of weight 1, (rows, fine cells): their weighted draws, and half the difference between two halves of
    those. `first` is each row's first fiducial draw, if it `has_one`."""

    draws: sparse.csr_array
    noise: sparse.csr_array
    first: Array
    has_one: Array


@dataclass(frozen=True)
class Counter:
    """Unfolds with a frozen prior, which makes the counts linear in the events."""

    model: "Model"
    prior: "Prior"
    truth: Binner
    reco: Binner

    def unfolded(self, values: Array, keys: Array, draws: int, seed: int) -> Counted:
        drawn = self.model.draw(values, keys, draws, seed, self.prior)
        weight = self.model.weigh(drawn, self.prior)
        # Each half of the draws becomes a row of its own.
        halves = self.truth.counts(drawn.values.reshape(len(values) * draws, -1), weight.reshape(2 * len(values), -1))
        first = drawn.values[np.arange(len(values)), drawn.passes.argmax(axis=1)]
        return Counted(halves[::2] + halves[1::2], halves[::2] - halves[1::2], first, drawn.passes.sum(axis=1) > 0)

    def measured(self, values: Array) -> sparse.csr_array:
        """(rows, reco cells)."""
        return self.reco.counts(values, np.ones((len(values), 1)))

    def reco_sums(self, events: sparse.csr_array) -> tuple[Array, Array, Array]:
        """From (events, reco cells): each cell's sum and variance, and the covariance of the bins."""
        binned = events @ self.reco.binning
        return events.sum(axis=0), (events * events).sum(axis=0), (binned.T @ binned).toarray()


class Tally(NamedTuple):
    """Sums over a sample's events.

    `frozen` adds up the draws in the bins, and `linear` each event's whole influence. `squares` is the covariance of
    `linear`, of which `sampling` comes from the finite number of draws. `poisson` is the variance of `frozen`. At
    detector level, `reco` and `reco_variance` are by cell, and `reco_squares` is the covariance of the bins. `kept`
    holds the influence of a share of the events, and `shares` how many each stands for.
    """

    frozen: Array
    linear: Array
    squares: Array
    sampling: Array
    poisson: Array
    reco: Array
    reco_variance: Array
    reco_squares: Array
    kept: Array
    shares: Array


def summed(tallies: Sequence[Tally]) -> Tally:
    columns = list(zip(*tallies, strict=True))
    return Tally(*(np.sum(each, axis=0) for each in columns[:-2]), *map(np.concatenate, columns[-2:]))


@dataclass(frozen=True)
class Estimator:
    """The influence of an event on the result: its own draws, and its pull on the prior.

        i_e = n_e + D' psi_e

    psi_e is the change of the prior's parameters for one more such event. `gain`, D, is the change of the result
    with those parameters, (parameters, bins).
    """

    counter: Counter
    prior: "Prior"
    gain: Array

    def influence(self, values: Array, draws: sparse.csr_array) -> Array:
        """(rows, bins), for rows of weight 1."""
        result = (draws @ self.counter.truth.binning).toarray()
        for rows in blocks(len(values)):
            pull = self.prior.influence(values[rows])
            result[rows] += pull @ self.gain.astype(pull.dtype)
        return result

    def _block(self, draws: int, seed: int, stride: int, rows: Rows) -> Tally:
        counted = self.counter.unfolded(rows.values, rows.key, draws, seed)
        events, binning = by_event(rows.event, rows.weight), self.counter.truth.binning
        linear = events @ self.influence(rows.values, counted.draws)
        frozen, noise, kept = events @ (counted.draws @ binning), events @ (counted.noise @ binning), linear[::stride]
        return Tally(
            frozen.sum(axis=0),
            linear.sum(axis=0),
            linear.T @ linear,
            (noise.T @ noise).toarray(),
            (frozen * frozen).sum(axis=0),
            *self.counter.reco_sums(events @ self.counter.measured(rows.values)),
            kept=kept.astype(np.float32),
            shares=np.full(len(kept), len(linear) / len(kept)),
        )

    def tally(self, rows: Rows, draws: int, seed: int) -> Tally:
        stride = -(-len(rows) * self.gain.shape[1] // KEPT_NUMBERS)
        jobs = [rows[block] for block in event_blocks(rows.event, block_rows(rows.values, draws))]
        parts = parallel_map(partial(self._block, draws, seed, stride), jobs, label="Unfolding")
        total = next(parts)
        for part in parts:
            total = summed([total, part])
        return total
