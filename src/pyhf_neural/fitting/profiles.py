"""Profile-likelihood scans, intervals and contours.

By Wilks' theorem, the region where twice_nll is less than a chi2 quantile above its minimum covers the true values with
that quantile's probability. The chi2 has one degree of freedom for an interval, and two for a contour.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.optimum import Optimum

# A scan reaches this many times as far as the interval, and a contour's grid this many times as far as its widest line.
SCAN_REACH, GRID_REACH = 2.5, 1.15


def _indices(best: Optimum, names: Sequence[str]) -> Array:
    indices = np.array([best.problem.model.parameters.index(name) for name in names], dtype=int)
    for name, index in zip(names, indices, strict=True):
        if not best.problem.free[index]:
            raise UserError(f"'{name}' is fixed, so it has no profile.")
    return indices


def _both_ends(best: Optimum, indices: Array, level: float) -> tuple[Array, Array]:
    ends, at_bound = best.interval_ends(indices.repeat(2), np.tile([-1, 1], len(indices)), level)
    return ends.reshape(-1, 2), at_bound.reshape(-1, 2)


def intervals(best: Optimum, names: Sequence[str], confidence: float, statistical: Sequence[str]) -> list[Json]:
    """The statistical part is the interval with the constrained parameters fixed at their best values.

    The systematic part is what the total has beyond it, in quadrature.
    """
    parameters, indices, level = best.problem.model.parameters, _indices(best, names), chdtri(1, 1 - confidence)
    ends, at_bound = _both_ends(best, indices, level)
    held, rows = parameters.constrained & ~parameters.matching(statistical), []
    for number, (name, index) in enumerate(zip(names, indices, strict=True)):
        centre, others = best.x[index], held & (np.arange(parameters.size) != index)
        total, alone = ends[number] - centre, _both_ends(best.holding(others), index[None], level)[0][0] - centre
        # With fewer free parameters the profile can only be steeper, so anything below 0 is rounding.
        rest = np.sqrt(np.maximum(total**2 - alone**2, 0)) * [-1, 1] + 0.0
        errors = {"total": total.tolist(), "statistical": alone.tolist(), "systematic": rest.tolist()}
        where = {"interval": ends[number].tolist(), "at_bound": at_bound[number].tolist()}
        rows.append({"parameter": name, "best": float(centre), **where, "errors": errors})
    return rows


def _axis(best: Optimum, index: int, ends: Array, reach: float, points: int) -> Array:
    centre = best.x[index]
    low, high = np.clip(centre + reach * (ends - centre), best.problem.low[index], best.problem.high[index])
    return np.linspace(low, high, points)


def curve(best: Optimum, name: str, interval: Sequence[float], points: int) -> tuple[list[float], list[float]]:
    """Values around the interval, and the profile at each. Those where the model can't give the data are left out."""
    indices = _indices(best, [name])
    values = _axis(best, indices[0], np.array(interval), SCAN_REACH, points)
    rise = best.rise(indices, values[:, None])
    return values[np.isfinite(rise)].tolist(), rise[np.isfinite(rise)].tolist()


def contour(best: Optimum, names: Sequence[str], confidences: Sequence[float], points: int) -> Json:
    """The profile on a grid. Each parameter's own profile bounds the widest line, and so sets the grid's range."""
    from contourpy import contour_generator

    if names[0] == names[1]:
        raise UserError(f"A contour needs two parameters, and got '{names[0]}' twice.")
    indices, levels = _indices(best, names), chdtri(2, 1 - np.array(confidences))
    ends = _both_ends(best, indices, levels.max())[0]
    x, y = (_axis(best, index, each, GRID_REACH, points) for index, each in zip(indices, ends, strict=True))
    grid = np.stack(np.meshgrid(x, y), axis=-1)
    rise = best.rise(indices, grid.reshape(-1, 2)).reshape(points, points)
    # A line is traced through the root of the rise, which grows nearly linearly from the minimum.
    tracer = contour_generator(x, y, np.ma.masked_invalid(np.sqrt(rise)), line_type="Separate")
    lines = []
    for level in levels:
        traced = [_sharpened(best, indices, np.asarray(line), level) for line in tracer.lines(np.sqrt(level))]
        lines.append([line.tolist() for line in traced])
    return {
        "best": best.x[indices].tolist(),
        "x": x.tolist(),
        "y": y.tolist(),
        "delta_twice_nll": np.where(np.isfinite(rise), rise, np.array(None)).tolist(),
        "levels": levels.tolist(),
        "lines": lines,
    }


def _sharpened(best: Optimum, indices: Array, line: Array, level: float) -> Array:
    """Refit on the line, and move each point along its ray from the minimum to make up for the grid's coarseness."""
    centre, rise = best.x[indices], best.rise(indices, line)
    factor = np.sqrt(np.divide(level, rise, out=np.ones(len(rise)), where=np.isfinite(rise) & (rise > 0)))
    # A point that would leave the bounds stays where it is.
    moved = centre + factor[:, None] * (line - centre)
    inside = ((best.problem.low[indices] <= moved) & (moved <= best.problem.high[indices])).all(axis=1)
    return np.where(inside[:, None], moved, line)
