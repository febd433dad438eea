"""Quantities that no density fits: those that are constant, on a grid, or tied to others.

They are found in the simulated truth. Training spreads them out, and finished draws are put back.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError

# A value counts as a level when the sample repeats it this often on average.
REPEATS = 10
MOST_UNEVEN_LEVELS, MOST_LEVELS = 64, 10_000
# Single precision leaves a tie exact to about 1e-7 of a value. Real scatter is far above this.
TIE_TOLERANCE = 1e-4
ROWS_FOR_TIES = 20_000
# The relative scatter that a tied quantity is trained with. Any would do, since its draws are replaced.
TIE_BLUR = 0.02
# A placeholder is a repeated extreme value, further from all others than this many of their standard deviations.
PLACEHOLDER_GAP, PLACEHOLDER_SHARE = 2.0, 0.001


def find_levels(column: Array) -> Array:
    """The values that a discrete quantity takes, with a grid's gaps filled. Empty for a continuous one."""
    seen = np.unique(column).astype(float)
    if len(seen) == 1:
        return seen
    if len(seen) * REPEATS > len(column):
        return np.zeros(0)
    place = (seen - seen[0]) / np.median(np.diff(seen))
    count = round(place[-1]) + 1
    grid = np.linspace(seen[0], seen[-1], min(count, MOST_LEVELS))
    on_grid = 1 < count <= MOST_LEVELS and abs(snap(seen, grid) - seen).max() < 0.01 * (grid[1] - grid[0])
    if on_grid and 2 * len(seen) > count:
        return grid
    return seen if len(seen) <= MOST_UNEVEN_LEVELS or (seen == seen.round()).all() else np.zeros(0)


def snap(column: Array, levels: Array) -> Array:
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)]


def refuse_placeholder(column: Array, text: str) -> None:
    """A value such as -999 among measurements would be unfolded as one."""
    for extreme in (column.min(), column.max()):
        others = column[column != extreme]
        repeated = len(column) - len(others) > max(2, PLACEHOLDER_SHARE * len(column))
        continuous = repeated and len(np.unique(others[:1000])) > MOST_UNEVEN_LEVELS
        if continuous and abs(others - extreme).min() > PLACEHOLDER_GAP * others.std():
            raise UserError(
                f"'{text}' is exactly {extreme:g} in {1 - len(others) / len(column):.1%} of the rows, far from all "
                "its other values. If that marks an absent value, give it as the feature's 'missing'."
            )


@dataclass(frozen=True)
class Tie:
    """A column as a linear function of the earlier ones, or its logarithm as one of their logarithms."""

    logarithmic: bool
    inputs: list[int]
    coefficients: list[float]

    def __call__(self, values: Array) -> Array:
        inputs = values[..., self.inputs].astype(float)
        linear = (np.log(inputs) if self.logarithmic else inputs) @ self.coefficients[1:] + self.coefficients[0]
        return np.exp(linear) if self.logarithmic else linear

    @classmethod
    def find(cls, values: Array, column: int, free: list[int], positive: list[int]) -> Self | None:
        """`free` are the columns that it may depend on, and `positive` those of them that stay positive in draws."""
        target = values[:, column].astype(float)
        if np.ptp(target) == 0:
            return cls(False, [], [float(target[0])])
        for logarithmic, inputs in ((False, free), (True, positive)):
            if not inputs or (logarithmic and target.min() <= 0):
                continue
            x, y = (np.log(each) if logarithmic else each for each in (values[:, inputs].astype(float), target))
            design = np.column_stack([np.ones(len(x)), x])
            coefficients = np.linalg.lstsq(design, y)[0]
            if abs(design @ coefficients - y).max() < TIE_TOLERANCE * y.std():
                return cls(logarithmic, inputs, coefficients.tolist())
        return None


@dataclass(frozen=True)
class Regularities:
    """The `levels` of the discrete columns and the `ties` of the dependent ones. A constant is a tie to nothing."""

    levels: dict[int, Array]
    ties: dict[int, Tie]

    @classmethod
    def find(cls, values: Array, positive: list[int]) -> Self:
        """`values` is (rows, columns). `positive` lists the columns that are unfolded as logarithms."""
        levels, ties, some = {}, {}, values[:: max(1, len(values) // ROWS_FOR_TIES)]
        for column in range(values.shape[1]):
            free = [i for i in range(column) if i not in ties]
            tie = Tie.find(some, column, free, [i for i in free if i in positive])
            # A rare exception may be missing from the rows that were fitted.
            if tie and abs(tie(values) - values[:, column]).max() <= 100 * TIE_TOLERANCE * some[:, column].std():
                ties[column] = tie
            if len(found := find_levels(values[:, column])):
                levels[column] = found
        return cls(levels, ties)

    def spread(self, values: Array, rng: np.random.Generator) -> Array:
        """Each discrete or tied value moves to a random place among those that `restore` takes back to it."""
        values = values.copy()
        for column in self.ties:
            size = np.where(abs(values[:, column]) < np.finfo(np.float32).tiny, 1, values[:, column])
            values[:, column] += TIE_BLUR * size * rng.standard_normal(len(values))
        for column, levels in self.levels.items():
            if column not in self.ties:
                middles = (levels[1:] + levels[:-1]) / 2
                # A positive quantity stays positive, since it may be unfolded as a logarithm.
                lowest = max(2 * levels[0] - middles[0], levels[0] / 2 if levels[0] > 0 else -np.inf)
                edges = np.r_[lowest, middles, 2 * levels[-1] - middles[-1]]
                place = np.searchsorted(edges, values[:, column]) - rng.random(len(values))
                values[:, column] = np.interp(place, np.arange(len(edges)), edges)
        return values

    def restore(self, values: Array) -> Array:
        """Put draws, (..., columns), on their grids and ties, in place."""
        for column in sorted(self.levels.keys() | self.ties.keys()):
            if column in self.ties:
                values[..., column] = self.ties[column](values)
            if column in self.levels:
                values[..., column] = snap(values[..., column], self.levels[column])
        return values

    def to_json(self) -> Json:
        return {
            "levels": {column: levels.tolist() for column, levels in self.levels.items()},
            "ties": {column: vars(tie) for column, tie in self.ties.items()},
        }

    @classmethod
    def from_json(cls, content: Json) -> Self:
        return cls(
            {int(column): np.array(levels) for column, levels in content["levels"].items()},
            {int(column): Tie(**tie) for column, tie in content["ties"].items()},
        )
