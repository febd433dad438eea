"""The arithmetic of a systematic: its `normsys` and `histosys`, its mirrored side, and where yields stay positive."""

from collections.abc import Sequence

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError

REACH = 5.0  # pyhf's default bounds for a normsys or histosys are [-5, 5].
DEEPEST = 0.999 / REACH  # A histosys is linear beyond 1, so a bin that falls by this share just stays positive.
# cabinetry's mirror of a normsys, 2 - hi, would reach 0. From here on it continues as 1 / hi.
LARGEST_MIRRORED = 1.9
# The values at which a parameter's range is tested, which makes bounds multiples of 0.05.
ALPHAS = np.round(np.linspace(-REACH, REACH, 201), 2)


def histosys(name: str, lo: Array, hi: Array) -> Json:
    return {"name": name, "type": "histosys", "data": {"lo_data": lo.tolist(), "hi_data": hi.tolist()}}


def mirrored(nominal: Array, up: Array, *, keep_total: bool = True, room: Array | None = None) -> Array:
    """2 * nominal - up, limited so that no bin reaches 0 within the parameter's range.

    If no bin falls by more than `room`, the mirror is exact.
    """
    shift = nominal - up
    if room is not None and (-shift <= room).all():
        return nominal + shift
    lowered, raised = np.clip(shift, -DEEPEST * abs(nominal), 0), np.maximum(shift, 0)
    if keep_total and raised.any():
        raised = raised * -lowered.sum() / raised.sum()
    return nominal + lowered + raised


def split(name: str, nominal: Array, up: Array, down: Array | None, *, room: Array | None = None) -> list[Json]:
    """A normsys for the yield and a histosys for the shape, as cabinetry has. Without `down`, `up` is mirrored."""
    for label, side in (("nominal", nominal), ("varied", up), ("varied", down)):
        if side is not None and side.sum() <= 0:
            raise UserError(f"its {label} yields add up to {side.sum():g}, which is not positive.")
    hi = float(up.sum() / nominal.sum())
    if down is None:
        lo = 2 - hi if hi < LARGEST_MIRRORED else (2 - LARGEST_MIRRORED) * LARGEST_MIRRORED / hi
        shape = histosys(name, mirrored(nominal, up / hi, room=room), up / hi)
    else:
        lo = float(down.sum() / nominal.sum())
        shape = histosys(name, down / lo, up / hi)
    return [{"name": name, "type": "normsys", "data": {"lo": lo, "hi": hi}}, *([shape] if len(nominal) > 1 else [])]


def carried(target: Array, nominal: Array, varied: Array) -> Array:
    """`target` times varied / nominal. A bin that `lacks_ratio` takes that of the totals."""
    if len(nominal) != len(target) or len(varied) != len(target):
        raise UserError(f"the workspace has {len(target)} bins, and the variation {len(varied)}.")
    if nominal.sum() <= 0 or varied.sum() <= 0:
        raise UserError(
            f"its yields add up to {nominal.sum():g} (nominal) and {varied.sum():g} (varied). Both must be positive."
        )
    overall = np.full(len(target), varied.sum() / nominal.sum())
    return target * np.divide(varied, nominal, out=overall, where=~lacks_ratio(nominal, varied))


def lacks_ratio(nominal: Array, varied: Array) -> Array:
    """The bins whose nominal is empty, or whose sign changes through negative weights."""
    return (nominal == 0) | (np.sign(nominal) * np.sign(varied) < 0)


def _shift(nominal: Array, lo: Array, hi: Array) -> Array:
    """What a histosys adds at each of ALPHAS, (alphas, bins): HistFactory's interpolation code 4, pyhf's `code4p`."""
    alpha = ALPHAS[:, None]
    bend = np.where(abs(alpha) < 1, alpha**2 * (15 - 10 * alpha**2 + 3 * alpha**4) / 8, abs(alpha))
    return alpha * (hi - lo) / 2 + bend * ((hi + lo) / 2 - nominal)


def _factor(lo: float, hi: float) -> Array:
    """A normsys at each of ALPHAS, as pyhf's `code4`: exponential beyond 1, and inside the polynomial of degree 6
    that joins it with the same value, slope and curvature."""
    ends, power = np.array([[1.0], [-1.0]]), np.arange(1, 7)
    value, rate = np.array([hi, lo]), np.log([hi, 1 / lo])
    conditions = np.vstack([ends**power, power * ends ** (power - 1), power * (power - 1) * ends**power])
    coefficients = np.linalg.solve(conditions, np.concatenate([value - 1, value * rate, value * rate**2]))
    inside = 1 + ALPHAS[:, None] ** power @ coefficients
    return np.where(abs(ALPHAS) < 1, inside, np.where(ALPHAS > 0, hi, lo) ** abs(ALPHAS))


def positive_range(samples: Sequence[tuple[Array, list[Json]]]) -> tuple[float, float]:
    """The range of one parameter in which the sum of some samples stays positive, in the bins where it starts so.

    Each sample is its nominal yields, and its modifiers of that parameter.
    """
    risky, shapes, norms = np.zeros(len(samples[0][0]), dtype=bool), [], []
    for nominal, modifiers in samples:
        data = {modifier["type"]: modifier["data"] for modifier in modifiers}
        shape = data.get("histosys", {"lo_data": nominal, "hi_data": nominal})
        shapes.append(np.array([nominal, shape["lo_data"], shape["hi_data"]]))
        norms.append(_factor(**data["normsys"]) if "normsys" in data else np.ones(len(ALPHAS)))
        risky |= (REACH * abs(shapes[-1] - nominal).max(axis=0) > nominal) | (norms[-1].min() <= 0)
    start = np.sum([nominal for nominal, _ in samples], axis=0)
    risky &= start > 0
    if not risky.any():
        return -REACH, REACH
    total = sum(
        norm[:, None] * (shape[0, risky] + _shift(*shape[:, risky])) for norm, shape in zip(norms, shapes, strict=True)
    )
    # Relative to the normalisation, so that rounding doesn't count as positive, nor a small normsys as zero.
    good, middle = (
        (total > 1e-9 * abs(np.array(norms)).min(axis=0)[:, None] * start[risky]).all(axis=1),
        len(ALPHAS) // 2,
    )
    lower, upper = (np.argmin(np.append(side, False)) - 1 for side in (good[middle::-1], good[middle:]))
    return float(ALPHAS[middle - lower]), float(ALPHAS[middle + upper])
