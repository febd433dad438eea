"""Narrow structures in one feature: the terms that a network is slow to find."""

from typing import NamedTuple

import numpy as np

from pyhf_neural.reweight.arrays import Values, library

SHAPES = ("peak", "shift", "step")


def shape_of(shape: str, position: Values) -> Values:
    """A Gaussian, its derivative, which is what a moved peak leaves in a ratio, or a smooth step."""
    xp = library(position)
    if shape == "step":
        return xp.tanh(position)
    # Further out, the exponential would be a subnormal number, which is slow.
    near = xp.clip(position, -8, 8)
    gaussian = xp.exp(-0.5 * near * near)
    return gaussian if shape == "peak" else 1.65 * near * gaussian


class Bump(NamedTuple):
    """A shape in one feature, or summed over a pool of them. `rows` are their rows in the table of features."""

    rows: tuple[int, ...]
    shape: str
    centre: float
    width: float

    def __call__(self, values: Values, exists: Values) -> Values:
        rows = np.array(self.rows)
        return (shape_of(self.shape, (values[rows] - self.centre) * (1 / self.width)) * exists[rows]).sum(0)
