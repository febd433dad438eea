"""A search of every feature for a difference between the samples, at every scale.

Each row i has a residual e_i, its alternative weight minus what the current factors predict. If the factors are
right, then for any function t of the features, z = sum t_i e_i / sqrt(sum t_i^2 e_i^2) is a standard normal variable:
the score test of t. A histogram of the residuals gives z for hundreds of functions of one feature at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.calibration.bumps import SHAPES, Bump, shape_of
from pyhf_neural.reweight.features.catalogue import describe, pools
from pyhf_neural.reweight.features.kinematics import LOGARITHMIC
from pyhf_neural.reweight.features.table import Features, FeatureValues

CELLS = 256  # Equally filled cells of a feature. The narrowest bump spans about four.
SAMPLED = 50_000  # Entries that place the cells.
GRID = 16 * CELLS
FEWEST_EVENTS = 60  # In a bump, from two equal samples. With fewer, z would not be normal.


# The candidates come in families, each corrected for its own number, so that the few likely ones don't drown among
# the rest: trends over a feature's whole range, bumps in the mass of a possible resonance, and all other bumps.
FAMILIES = TREND, RESONANCE, OTHER = range(3)
WIDEST_RESONANCE = 0.08  # Relative to its mass. A wider bump holds several pairs of most events.


class Candidate(NamedTuple):
    z: float
    bump: Bump
    family: int


def _candidates(ordered: Array, size: float) -> tuple[Array, Array, Array]:
    """The shapes (by their index), centres and widths to try, for a feature's sorted values from `size` events."""

    def quantile(share: Array) -> Array:
        return ordered[(np.clip(share, 0.001, 0.999) * len(ordered)).astype(int)].astype(float)

    mean, spread = float(ordered.mean(dtype=float)), float(ordered.std(dtype=float))
    peak, step = SHAPES.index("peak"), SHAPES.index("step")
    found, share = [np.array([[step, mean, spread], [step, mean, 3 * spread], [peak, mean, spread]])], 0.5
    while share * size >= FEWEST_EVENTS and share >= 4 / CELLS:
        # Bumps whose central two widths hold this share of the entries, a third of that apart.
        middle = np.linspace(0, 1, round(3 / share) + 1)
        places = np.column_stack([quantile(middle), (quantile(middle + share / 2) - quantile(middle - share / 2)) / 2])
        places = places[(places[:, 1] > 1e-4 * spread) & np.diff(places, axis=0, prepend=np.inf).any(axis=1)]
        # Steps of all widths are much alike, so only the wide ones are tried.
        found += [np.insert(places, 0, shape, axis=1) for shape in range(len(SHAPES)) if shape != step or share > 0.1]
        share /= 2
    shapes, centres, widths = np.concatenate(found).T
    return shapes.astype(int), centres, widths


class Variable:
    """One feature or pool of features: which cells each row fills, and the candidate bumps' values in each cell."""

    def __init__(self, rows: Sequence[int], values: Array, exists: Array, size: float, family: int) -> None:
        self.rows = tuple(rows)
        own, there = values[list(rows)].T, exists[list(rows)].T > 0
        entries = own[there]
        # The rows are shuffled, so the first ones are a fair sample.
        ordered = np.sort(entries[:SAMPLED])
        edges = np.unique(ordered[(np.arange(1, CELLS) * len(ordered)) // CELLS])
        # Looking a value up on a fine even grid takes a tenth of the time of a search among the edges.
        low, high = float(edges[0]), float(edges[-1] if len(edges) > 1 else ordered[-1])
        pitch = (high - low or low - float(ordered[0])) / GRID
        cell_at = np.searchsorted(edges, low + pitch * np.arange(-1, GRID + 2) + pitch / 2).astype(np.int32)
        cell_at[-1] = len(edges) + 1
        cell = cell_at[np.clip((entries - low) * (1 / pitch) + 1.5, 0, GRID + 2).astype(np.int32)]
        counts = np.bincount(cell, minlength=len(edges) + 2)
        means = np.bincount(cell, entries, len(counts)) / np.maximum(counts, 1)
        starts = np.concatenate([[0], np.cumsum(there.sum(axis=1))]).astype(np.int32)
        self.fill = sparse.csc_array((np.ones(len(cell), np.float32), cell, starts), shape=(len(counts), len(own)))

        # Each candidate has a shape, a centre and a width. The first three are the trends.
        self.shapes, self.centres, self.widths = _candidates(ordered, size * min(1, len(entries) / len(own)))
        self.families = np.where(np.arange(len(self.shapes)) < 3, TREND, family)
        position = ((means - self.centres[:, None]) / self.widths[:, None]).astype(np.float32)
        self.table = np.empty_like(position)
        for index, shape in enumerate(SHAPES):
            self.table[self.shapes == index] = shape_of(shape, position[self.shapes == index])

    def candidate(self, index: int, z: float) -> Candidate:
        saturates = bool(self.families[index] == RESONANCE and self.widths[index] < WIDEST_RESONANCE)
        bump = Bump(
            self.rows, SHAPES[self.shapes[index]], float(self.centres[index]), float(self.widths[index]), saturates
        )
        return Candidate(float(z), bump, int(self.families[index]))

    def variance(self, squares: Array, mean: Array) -> Array:
        """The variance of each candidate's score about the candidate's mean, given each row's variance."""
        cells = self.fill @ squares
        if len(self.rows) == 1:
            second = self.table**2 @ cells
        else:
            # One event fills several cells of a pool, so these are correlated.
            second = ((self.table @ (self.fill.multiply(squares) @ self.fill.T).toarray()) * self.table).sum(axis=1)
        return second - 2 * mean * (self.table @ cells) + mean**2 * squares.sum()


class ScoreTests:
    """The tests of all candidates, with the variances of one set of residuals."""

    def __init__(self, variables: list[Variable], residual: Array, information: Array) -> None:
        squares = (residual**2).astype(np.float32)
        share = (information / information.sum()).astype(np.float32)
        expected = share * squares.sum()
        self.variables, self.means, self.errors = variables, [], []
        for variable in variables:
            mean = variable.table @ (variable.fill @ share).astype(float)
            seen, usual = (variable.variance(each, mean) for each in (squares, expected))
            # Where a small sample fluctuates down, its own sum of squares is too small. A constant has none at all.
            self.errors.append(np.sqrt(np.maximum(np.maximum(seen, usual), 1e-5 * squares.sum() + 1e-8)))
            self.means.append(mean)

    def _scores(self, residual: Array) -> Iterator[tuple[Variable, Array]]:
        single, total = residual.astype(np.float32), residual.sum()
        for variable, mean, error in zip(self.variables, self.means, self.errors, strict=True):
            yield variable, abs(variable.table @ (variable.fill @ single) - mean * total) / error

    def best(self, residual: Array) -> Iterator[Candidate]:
        """For each variable, the candidate of each family with the largest |z|."""
        for variable, z in self._scores(residual):
            for family in np.unique(variable.families):
                index = int(np.argmax(np.where(variable.families == family, z, -1)))
                yield variable.candidate(index, z[index])

    def furthest_above(self, thresholds: Callable[[Variable], Array], residual: Array) -> Candidate | None:
        """The candidate whose z^2 exceeds its threshold's square by most, if any does."""
        found, most = None, 0.0
        for variable, z in self._scores(residual):
            margin = z**2 - thresholds(variable) ** 2
            if margin[index := int(margin.argmax())] > most:
                found, most = variable.candidate(index, z[index]), margin[index]
        return found


class FeatureScan:
    """The candidate bumps of some events' features, each feature taken alone and in its pool."""

    def __init__(self, features: Features, of_events: FeatureValues, size: float) -> None:
        self.features, self.values, self.exists = features, of_events.raw, of_events.exists
        values, exists = self.values, self.exists
        pooled = pools(features.reader.slots, features.event)
        in_pools = {row for rows in pooled for row in rows}
        self.variables = []
        for rows in (*([row] for row in range(len(values))), *pooled):
            if self._can_test(rows, size):
                # A resonance can be in any pair, so its pool is the likely place, and not one pair of the pool.
                likely = features.event[rows[0]].is_invariant_mass and (len(rows) > 1 or rows[0] not in in_pools)
                self.variables.append(Variable(rows, values, exists, size, RESONANCE if likely else OTHER))

    def _can_test(self, rows: list[int], size: float) -> bool:
        """Whether enough events have these features, and they vary."""
        there = self.exists[rows, :SAMPLED] > 0
        entries = self.values[rows, :SAMPLED].T[there.T][:SAMPLED]
        enough = size * there.any(axis=0).mean() >= FEWEST_EVENTS
        return bool(enough and np.ptp(entries) > 1e-5 * abs(entries).max())

    @property
    def counts(self) -> Array:
        """The number of candidates in each family, or 1 where it has none."""
        families = np.concatenate([variable.families for variable in self.variables])
        return np.maximum(np.bincount(families, minlength=len(FAMILIES)), 1)

    def tests(self, residual: Array, information: Array) -> ScoreTests:
        return ScoreTests(self.variables, residual, information)

    def describe(self, bump: Bump) -> str:
        """A bump in the analyst's terms, such as "a shift near 123 in mass(jet1 + jet2)"."""
        feature, reader = self.features.event[bump.rows[0]], self.features.reader
        centre = np.exp(bump.centre) if feature.kind in LOGARITHMIC else bump.centre
        name = describe(feature, reader.slots, reader.observables)
        return f"a {bump.shape} near {centre:.4g} in {name}" + (" and its like" if len(bump.rows) > 1 else "")
