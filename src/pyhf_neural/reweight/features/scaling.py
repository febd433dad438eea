"""Features on a common scale, and bounded, so that no event gets a wild factor."""

from typing import NamedTuple, Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.arrays import Values, beside, library

REACH = 5.0  # In standard deviations. Few events lie further out, and they would dominate the training.


class Scaling(NamedTuple):
    """Each field is (features, 1). A feature stays within its training range, and one that never varied is 0."""

    low: Array
    high: Array
    centre: Array
    inverse_width: Array

    @classmethod
    def learn(cls, values: Array, exists: Array) -> Self:
        """From features (features, events), and whether each event has them."""
        count = np.maximum(exists.sum(axis=1, keepdims=True, dtype=float), 1)
        low = values.min(axis=1, keepdims=True, where=exists > 0, initial=np.inf).astype(float)
        high = values.max(axis=1, keepdims=True, where=exists > 0, initial=-np.inf).astype(float)
        low, high = np.where(low <= high, low, 0), np.where(low <= high, high, 0)
        centre = (values * exists).sum(axis=1, keepdims=True, dtype=float) / count
        width = np.sqrt((exists * (values - centre) ** 2).sum(axis=1, keepdims=True) / count)
        # Below this, the spread is rounding in single precision.
        varies = high - low > 1e-5 * np.maximum(abs(low), abs(high))
        bounds = np.maximum(low, centre - REACH * width), np.minimum(high, centre + REACH * width)
        return cls(*(each.astype(np.float32) for each in (*bounds, centre, varies / np.where(varies, width, 1))))

    def pick(self, rows: Array) -> "Scaling":
        return Scaling(*(field[rows] for field in self))

    def __call__(self, values: Values, exists: Values) -> Values:
        """The scaled features. One that an event lacks is 0, the mean."""
        low, high, centre, inverse_width = (beside(values, field) for field in self)
        xp = library(values)
        scaled = xp.minimum(xp.maximum(values, low), high)
        scaled -= centre
        scaled *= inverse_width
        scaled *= exists
        return scaled
