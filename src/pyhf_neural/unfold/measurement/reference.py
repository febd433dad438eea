"""The simulation, reweighted like the data and unfolded just as they are: its correction, A and the migration."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.events.rows import Rows, group_events
from pyhf_neural.parallel import parallel_map
from pyhf_neural.results.response import Migration, Response
from pyhf_neural.unfold.measurement.counting import (
    Counted,
    Counter,
    Estimator,
    Tally,
    block_rows,
    blocks,
    by_event,
    event_blocks,
    grouping,
)
from pyhf_neural.unfold.table import Simulation

if TYPE_CHECKING:
    from pyhf_neural.unfold.prior import Prior

# Simulated rows much lighter than the data's are thinned out, up to this many for each data row. That adds at most
# a sixth to the variance, and typically 4% to the uncertainty.
ROWS_PER_DATA_ROW = 6
# Small data sets still get enough rows for A, and each process enough to be unfolded as a test.
FEWEST_ROWS, ROWS_PER_PROCESS = 20_000, 3000
# In a class with few simulated rows, A leans on the whole fine cell as if it had this many more from there.
LEANING = 2
# A covariance is estimated from at least this many rows, which gives a bin's variance to about 10% or better.
COVARIANCE_ROWS, COVARIANCE_ROWS_PER_BIN = 100_000, 200


@dataclass(frozen=True)
class Thinned:
    """Some of the training's events: `rows` of its table, which each stand for `boost` times their weight."""

    table: Simulation
    rows: Array
    boost: Array

    @classmethod
    def of(cls, simulation: Simulation, weights: Array, data_rows: float, seed: int) -> Self:
        """An event is kept with a probability in proportion to its weight under the prior, up to 1."""
        sizes = np.bincount(simulation.event)
        typical = np.bincount(simulation.event, abs(weights))[simulation.event] / sizes[simulation.event]
        wanted = max(FEWEST_ROWS, ROWS_PER_DATA_ROW * data_rows)
        floor = ROWS_PER_PROCESS / np.bincount(simulation.process)[simulation.process]
        chance = np.minimum(np.maximum(wanted * typical / typical.sum(), floor), 1) * (simulation.weight != 0)
        rows = np.flatnonzero(np.random.default_rng(seed).random(len(sizes))[simulation.event] < chance)
        table = simulation[rows]
        return cls(replace(table, event=group_events(table.event)[1]), rows, 1 / chance[rows])

    def weights(self, prior: "Prior") -> Array:
        return prior.weights[self.rows] * self.boost

    @cached_property
    def seen(self) -> tuple[Array, Rows]:
        """Where the rows lie that pass at detector level, and those rows."""
        used = np.flatnonzero(self.table.passes_reco)
        return used, Rows(self.table.reco[used], self.table.weight[used], self.table.event[used], self.rows[used])


@dataclass(frozen=True)
class Reference:
    """For each row of `thinned`, with a weight of 1: its draws and its truth by fine cell, and its reco by reco cell.

    `cells` has each row's cell of A, for each observable. A fake counts where its first fiducial draw lies, and has
    a cell of -1 without one. A user's function thus never sees an event outside the fiducial region.
    """

    counter: Counter
    thinned: Thinned
    draws: sparse.csr_array
    true: sparse.csr_array
    measured: sparse.csr_array
    cells: Array

    @classmethod
    def of(cls, counter: Counter, thinned: Thinned, draws: int, seed: int) -> Self:
        table = thinned.table
        seen, rows = thinned.seen
        step = block_rows(rows.values, draws)
        jobs = [rows[start : start + step] for start in range(0, len(rows), step)]
        parts = list(parallel_map(partial(_unfolded, counter, draws, seed), jobs, label="Unfolding the simulation"))
        spread, stand_in = grouping(seen, np.ones(len(seen)), len(table)), table.truth.copy()
        fake = ~table.passes_truth[seen]
        stand_in[seen[fake]] = np.concatenate([counted.first for counted, _ in parts])[fake]
        placed, cells = table.passes_truth.copy(), np.full((len(table), len(counter.truth.cells)), -1, np.int32)
        placed[seen] |= np.concatenate([counted.has_one for counted, _ in parts])
        cells[placed] = np.column_stack(counter.truth.index(stand_in[placed], classes=True))
        return cls(
            counter,
            thinned,
            draws=spread @ sparse.vstack([counted.draws for counted, _ in parts], format="csr"),
            true=counter.truth.counts(table.truth, table.passes_truth[:, None]),
            measured=spread @ sparse.vstack([measured for _, measured in parts], format="csr"),
            cells=cells,
        )

    @cached_property
    def drawn(self) -> sparse.csr_array:
        """(rows, bins)."""
        return self.draws @ self.counter.truth.binning

    @cached_property
    def missing(self) -> sparse.csr_array:
        """(rows, bins): what a row's draws lack to give its truth."""
        return self.true @ self.counter.truth.binning - self.drawn

    def estimator(self, prior: "Prior", weights: Array) -> Estimator:
        """D = sum over rows of w (t - n) dlog(w)/dtheta."""
        used = np.flatnonzero(weights)
        parts = (used[rows] for rows in blocks(len(used)))
        gain = sum(
            (self.missing[rows].T * weights[rows]).astype(np.float32) @ prior.directions(self.thinned.table[rows])
            for rows in parts
        )
        return Estimator(self.counter, prior, np.asarray(gain, dtype=float).T)

    def smaller(self, rows_per_process: int, seed: int) -> "Reference":
        """About so many rows of each process, at most."""
        table, thinned = self.thinned.table, self.thinned
        # Rows that stand for many are kept first, which evens out the boosts.
        sizes = np.bincount(table.process, thinned.boost)[table.process]
        chance = np.minimum(rows_per_process * thinned.boost / sizes, 1)
        rows = np.flatnonzero(np.random.default_rng(seed).random(table.event[-1] + 1)[table.event] < chance)
        thinned = Thinned(table[rows], thinned.rows[rows], (thinned.boost / chance)[rows])
        parts = (each[rows] for each in (self.draws, self.true, self.measured, self.cells))
        return Reference(self.counter, thinned, *parts)


def _unfolded(counter: Counter, draws: int, seed: int, rows: Rows) -> tuple[Counted, sparse.csr_array]:
    return counter.unfolded(rows.values, rows.key, draws, seed), counter.measured(rows.values)


@dataclass(frozen=True)
class Weighted:
    """The reference under one prior. `influence` is (rows, bins), for a weight of 1."""

    reference: Reference
    estimator: Estimator
    weights: Array
    influence: Array

    @classmethod
    def of(cls, reference: Reference, prior: "Prior", weights: Array) -> Self:
        estimator, table = reference.estimator(prior, weights), reference.thinned.table
        influence, seen = np.zeros((len(table), estimator.gain.shape[1]), np.float32), np.flatnonzero(table.passes_reco)
        for rows in (seen[block] for block in blocks(len(seen))):
            influence[rows] = estimator.influence(table.reco[rows], reference.draws[rows])
        return cls(reference, estimator, weights, influence)

    @property
    def table(self) -> Simulation:
        return self.reference.thinned.table

    @cached_property
    def correction(self) -> Array:
        """What the simulation's draws lack to give its truth, by bin."""
        return self.weights @ self.reference.missing

    @cached_property
    def true(self) -> sparse.csr_array:
        """(rows, bins)."""
        return self.reference.true @ self.reference.counter.truth.binning

    def _squares(self, weights: Array, rows_of: Callable[[Array], Array]) -> Array:
        """The sum over events of the outer product of their weighted rows. Of many events, it takes every nth."""
        used, bins = np.flatnonzero(weights), self.influence.shape[1]
        stride = max(1, len(used) // max(COVARIANCE_ROWS, COVARIANCE_ROWS_PER_BIN * bins))
        used, squares = used[self.table.event[used] % stride == 0], np.zeros((bins, bins))
        for block in event_blocks(self.table.event[used], block_rows(self.influence, 1)):
            events = by_event(self.table.event[used[block]], weights[used[block]]) @ rows_of(used[block])
            squares += events.T @ events
        return stride * squares

    def squares(self, weights: Array) -> Array:
        """The covariance of the influence's sum."""
        return self._squares(weights, lambda rows: self.influence[rows])

    def total(self, weights: Array) -> Array:
        return np.einsum("r,rb->b", weights.astype(float), self.influence)

    def about_truth(self, weights: Array) -> tuple[Array, Array]:
        """The sum of influence less truth, and its covariance."""
        squares = self._squares(weights, lambda rows: self.influence[rows] - self.true[rows].toarray())
        return self.total(weights) - weights @ self.true, squares

    def about_folded(self, weights: Array) -> tuple[Array, Array]:
        """The same, with the truth passed through A."""
        columns = [each.matrix.reshape(len(each.matrix), -1).T for each in self.responses]
        true, cells = weights * self.table.passes_truth, self.reference.cells

        def residual(rows: Array) -> Array:
            folded = np.hstack([each[cell] for each, cell in zip(columns, cells[rows].T, strict=True)])
            return self.influence[rows] - self.table.passes_truth[rows, None] * folded

        folded = [
            np.bincount(cell + 1, true, len(each) + 1)[1:] @ each for each, cell in zip(columns, cells.T, strict=True)
        ]
        return self.total(weights) - np.concatenate(folded), self._squares(weights, residual)

    def tally(self, weights: Array) -> Tally:
        """The simulation with these weights, taken as data."""
        reference, events = self.reference, by_event(self.table.event, weights)
        frozen, squares = events @ reference.drawn, self.squares(weights)
        reco, nothing = reference.counter.reco_sums(events @ reference.measured), np.zeros((0, len(squares)))
        poisson = (frozen * frozen).sum(axis=0)
        return Tally(
            frozen.sum(axis=0), self.total(weights), squares, 0 * squares, poisson, *reco, nothing, nothing[:, 0]
        )

    @cached_property
    def reco(self) -> tuple[Array, Array, Array]:
        """As in a Tally."""
        return self.reference.counter.reco_sums(by_event(self.table.event, self.weights) @ self.reference.measured)

    @cached_property
    def responses(self) -> list[Response]:
        """A is the mean influence of what comes from each truth cell, fakes included, per true row there."""
        binner, true, found = self.reference.counter.truth, self.weights * self.table.passes_truth, []
        for observable, cells, part, cell in zip(
            binner.observables, binner.cells, binner.parts, self.reference.cells.T, strict=True
        ):
            size = prod(cells.shape)
            unfolded = (grouping(cell, self.weights, size) @ self.influence[:, part]).T.reshape(-1, *cells.shape)
            truth, squares = (grouping(cell, each, size).sum(axis=1).reshape(cells.shape) for each in (true, true**2))
            matrix = _per_true_row(unfolded, truth, squares, cells.membership(observable))
            # Fakes with no cell, or with no true row in theirs, scale with the total.
            left = self.total(self.weights)[part] - np.einsum("bfc,fc->b", matrix, truth)
            matrix += left[:, None, None] / truth.sum()
            found.append(Response(observable, cells, matrix, truth))
        return found

    @cached_property
    def migrations(self) -> list[Migration]:
        counter, found = self.reference.counter, []
        reco = self.reference.measured @ counter.reco.binning
        for part in counter.truth.parts:
            size = part.stop - part.start
            # Outside the bins, a row has no entry, and so gets the last index.
            row, column = (size - (each[:, part] @ (size - np.arange(size))).astype(int) for each in (reco, self.true))
            counts = np.bincount(row * (size + 1) + column, self.weights, (size + 1) ** 2).reshape(size + 1, -1)
            counts[-1, -1] = 0
            found.append(Migration(counts))
        return found


def _per_true_row(unfolded: Array, truth: Array, squares: Array, membership: Array) -> Array:
    """(bins, fine cells, classes), `unfolded` over `truth`, with what sparse and empty cells need."""
    total, in_bin = truth.sum(axis=1), membership @ truth.sum(axis=1)
    filled = np.where(total > 0, total, np.inf)
    # A cell without simulation takes the mean of its bin.
    of_bin = (unfolded.sum(axis=2) * (total > 0)) @ membership.T / np.where(in_bin > 0, in_bin, np.inf)
    pooled = np.where(total > 0, unfolded.sum(axis=2) / filled, of_bin @ membership)[..., None]
    few = np.where(total > 0, LEANING * squares.sum(axis=1) / filled, 1)[:, None]
    return (unfolded * (total > 0)[:, None] + few * pooled) / (np.maximum(truth, 0) + few)
