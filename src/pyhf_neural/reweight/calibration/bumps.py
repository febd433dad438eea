"""Narrow structures in one feature: the terms that a network is slow to find."""

from typing import NamedTuple

import numpy as np

from pyhf_neural.reweight.arrays import Values, library

SHAPES = ("peak", "shift", "step")
# Where one pair in a peak gives a ratio of r, two give 2 r - 1 and not r^2. For r near 4, that is r to this power.
SATURATION = 1.3


def shape_of(shape: str, position: Values) -> Values:
    """A Gaussian, its derivative, which is what a moved peak leaves in a ratio, or a smooth step. Each is
    at most 1."""
    xp = library(position)
    if shape == "step":
        return xp.tanh(position)
    # Further out, the exponential would be a subnormal number, which is slow.
    near = xp.clip(position, -8, 8)
    gaussian = xp.exp(-0.5 * near * near)
    return gaussian if shape == "peak" else 1.65 * near * gaussian


class Bump(NamedTuple):
    """A shape in one feature, or summed over a pool of them. `rows` are their rows in the table of features.

    An event holds one resonance, even if two of its pairs have the right mass. So that kind of sum `saturates`.
    """

    rows: tuple[int, ...]
    shape: str
    centre: float
    width: float
    saturates: bool = False

    def __call__(self, values: Values, exists: Values) -> Values:
        rows = np.array(self.rows)
        total = (shape_of(self.shape, (values[rows] - self.centre) * (1 / self.width)) * exists[rows]).sum(0)
        return library(total).clip(total, -SATURATION, SATURATION) if self.saturates else total
