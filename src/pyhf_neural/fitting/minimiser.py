"""From any start to the lowest minimum that can be found: out of negative yields, across kinks, and between valleys."""

from dataclasses import replace

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting import interpolation
from pyhf_neural.fitting.likelihood import BinnedLikelihood
from pyhf_neural.fitting.newton import Minima, descend, within

TOLERANCE = 1e-6
# Fits are batched until their largest array has this many numbers, which is about the size of a processor's cache.
BATCH_NUMBERS = 300_000
# Means, as fractions of the data, below which the likelihood is softened to lead a fit out of negative yields.
FLOORS = (1e-1, 1e-3, 1e-6)
# A fit in stages first counts no bin for more than FIRST_COUNT events. Each stage is harder by a factor that takes a
# few Newton steps. Walls thin out until they add this fraction to the deviance.
FIRST_COUNT, STAGE, WALL_PRECISION = 10.0, 10.0, 1e-7
# A wall of so many events moves a fit by a tenth of a sigma at most, and so leaves it in its valley.
THIN = 1e-2
# An error of this size in a test statistic moves a limit by a part in a thousand.
COARSEST = 5e-3
MORE_DESCENTS = 4
# How far a parameter stays from a kink, so that it is plainly on one side.
BESIDE = 1e-12
MAX_CROSSINGS = 100
# Another minimum counts as deeper from this gain in deviance on, which is ten times the tolerance.
DEEPER = 1e-5
# A pull beyond this says that the model is strained, and may be less so with the opposite sign.
STRAINED = 2.5
# At most so many other valleys are tried at a time for each fit, the most promising first, in so many rounds.
MOST_VALLEYS, MAX_ROUNDS = 6, 20
FIRST_STEPS = 2
# Where a systematic's other valley is looked for. Beyond +-1 the even part is a straight line.
_PLACES = np.array([0.3, 0.6, 1.0, 1.5, 2.5]) * np.array([[1], [-1]])


def batches(count: int, numbers_each: int) -> list[slice]:
    size = max(1, BATCH_NUMBERS // max(numbers_each, 1))
    return [slice(start, start + size) for start in range(0, count, size)]


def light_batches(likelihood: BinnedLikelihood, count: int) -> list[slice]:
    """For work that needs no Hessian."""
    rates = likelihood.model.rates
    return batches(count, max(rates.has_own.size, rates.nominal.size, rates.even_factors.size, 7 * rates.wide))


def heavy_batches(likelihood: BinnedLikelihood, count: int) -> list[slice]:
    rates = likelihood.model.rates
    return batches(count, (rates.nominal.size + rates.wide) * (rates.wide + rates.blocks.slots))


def _valid_starts(likelihood: BinnedLikelihood, low: Array, high: Array) -> Array:
    """Starts at which every bin with data expects some, wherever such a start exists."""
    initial = within(likelihood.model.parameters.start, low, high)
    # A factor that starts at 0 hides the effect of every other parameter on its sample.
    x = within(np.where((initial == low) & (low < high), np.minimum(low + 1, (low + high) / 2), initial), low, high)
    for floor in FLOORS:
        if not len(rows := np.flatnonzero(np.isinf(likelihood.at(x).deviance))):
            break
        softened = replace(likelihood.take(rows), floor=floor)
        x[rows] = descend(softened, x[rows], low[rows], high[rows], 1e-2, near=False).x
    return x


def _across_kinks(
    likelihood: BinnedLikelihood, x: Array, low: Array, high: Array, tolerance: float, near: bool
) -> Minima:
    """Minimise within one smooth piece at a time, and step over any kink that a parameter ends on."""
    breaks, wide = likelihood.model.rates.breaks[:, None], likelihood.model.rates.wide
    if not len(breaks):
        return descend(likelihood, x, low, high, tolerance, near)
    best, rows = Minima.unfinished(x), np.arange(len(x))
    for _ in range(MAX_CROSSINGS):
        outer_low, outer_high, at = low[rows], high[rows], x[:, :wide]
        # A parameter that starts on a kink takes the piece above it, if its bounds allow.
        below = (breaks < at) | ((breaks == at) & (at < outer_high[:, :wide]))
        inner_low, inner_high = outer_low.copy(), outer_high.copy()
        inner_low[:, :wide] = np.where(below, breaks + BESIDE, -np.inf).max(axis=0)
        inner_high[:, :wide] = np.where(~below & (breaks >= at), breaks - BESIDE, np.inf).min(axis=0)
        inner_low, inner_high = within(inner_low, outer_low, outer_high), within(inner_high, outer_low, outer_high)
        found = descend(likelihood.take(rows), within(x, inner_low, inner_high), inner_low, inner_high, tolerance, near)
        better = found.deviance < best.deviance[rows] - tolerance
        best.put(rows[better], found.take(better))
        up, down = (found.x == inner_high) & (found.x < outer_high), (found.x == inner_low) & (found.x > outer_low)
        again = better & (up | down).any(axis=1)
        rows, x = rows[again], (found.x + 2 * BESIDE * (1.0 * up - down))[again]
        if not len(rows):
            break
    return best


def _in_stages(
    likelihood: BinnedLikelihood, x: Array, low: Array, high: Array, tolerance: float, most: float, least: float
) -> Minima:
    """Fit an easier likelihood first, and follow its minimum while it turns into the real one.

    Two things make Newton's steps jam. Bins with very many events make a valley narrow, which is slow where it curves,
    so they first count for less. And the term -2 n log(mean) of a nearly empty bin is a thin wall, so that bin first
    gets more events. With n raised to t in k bins, the deviance is at most 2 k t above its minimum (the barrier
    method: Boyd and Vandenberghe, Convex Optimization). In the first stage, bins count for at `most`
    and at `least` so many events.
    """
    result = Minima.unfinished(x)
    rows, largest = np.flatnonzero(np.isfinite(likelihood.at(x).deviance)), likelihood.counts.max(axis=0)
    while len(rows):
        part = likelihood.take(rows)
        raised, used = (part.counts > 0) & (part.counts < least), part.used / np.maximum(largest / most, 1)
        easier = replace(part, counts=np.where(raised, least, part.counts), used=used)
        found = _across_kinks(easier, result.x[rows], low[rows], high[rows], tolerance, near=False)
        for _ in range(MORE_DESCENTS):
            if len(slow := np.flatnonzero(~found.converged)):
                bounds = low[rows[slow]], high[rows[slow]]
                found.put(slow, _across_kinks(easier.take(slow), found.x[slow], *bounds, tolerance, near=True))
        gap, deviance = 2 * least * raised.sum(axis=1), part.at(found.x).deviance
        # If a thinner wall is beyond the precision of doubles, the last stage stands, provided that it was close.
        stands = ~found.converged & result.converged[rows] & (result.edm[rows] < COARSEST) & np.isinf(most)
        rows, gap, found = rows[~stands], gap[~stands], found._replace(deviance=deviance).take(~stands)
        result.put(rows, found._replace(edm=found.edm + gap))
        if most < largest.max():
            most *= STAGE
        else:
            rows, most, least = rows[gap > tolerance + WALL_PRECISION * abs(found.deviance)], np.inf, least / STAGE
    return result


def nearest_minima(
    likelihood: BinnedLikelihood, x: Array, low: Array, high: Array, tolerance: float = TOLERANCE, near: bool = False
) -> Minima:
    result = Minima.unfinished(x)
    for rows in heavy_batches(likelihood, len(x)):
        start = within(x[rows], low[rows], high[rows])
        result.put(rows, _across_kinks(likelihood.take(rows), start, low[rows], high[rows], tolerance, near))
    return result


def _other_valleys(
    likelihood: BinnedLikelihood, x: Array, before: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """The fits that may have another valley, and a start in it, with one systematic on its other side.

    The deviance is convex in the yields, so it lies above its tangent. Moving a systematic from alpha to a, and
    refitting whatever enters linearly, can therefore gain no more than

        -bend * (even(a) - even(alpha) - even'(alpha) * (a - alpha)) - (a - alpha)^2

    where `bend` is what its even part adds to the deviance at +-1. Only where that is positive is a refit worth trying.
    """
    rates = likelihood.model.rates
    index = rates.systematics
    alpha, bend = x[:, index], likelihood.bends(likelihood.at(x))[:, index]
    free, places = (low < high)[:, index], _PLACES.ravel()
    # The even weight curves by 15 / 4 at most, so a weaker bend can't outweigh the constraint, unless at a kink.
    fits, columns = (free & (bend < (0 if len(rates.breaks) else -8 / 15))).nonzero()
    at = alpha[fits, columns, None]
    rise = interpolation.histosys(rates.codes, places)[1] - interpolation.histosys(rates.codes, at)[1]
    rise -= interpolation.even_derivative(rates.codes, at, 1) * (places - at)
    gains = (-bend[fits, columns, None] * rise - (places - at) ** 2) * (places * at <= 0)
    promise, target = np.zeros(alpha.shape), -alpha
    promise[fits, columns] = gains.max(axis=1)
    target[fits, columns] = np.where(abs(at[:, 0]) > 0.3, -at[:, 0], places[gains.argmax(axis=1)])
    promise = np.where(free & (abs(alpha) > STRAINED), np.maximum(promise, abs(alpha)), promise)
    # If one systematic changed its side on the way here from `before`, turning it back leads back there.
    turned = alpha * before[:, index] < 0
    promise[turned & (turned.sum(axis=1, keepdims=True) == 1)] = 0
    if not (promise > DEEPER).any():
        return fits[:0], x[:0]
    chosen = np.argsort(-promise, axis=1)[:, :MOST_VALLEYS]
    fits, ranks = (np.take_along_axis(promise, chosen, axis=1) > DEEPER).nonzero()
    starts, columns = x[fits], chosen[fits, ranks]
    flipped, side, kept = index[columns], target[fits, columns], []
    starts[np.arange(len(fits)), flipped] = side
    # Most of these starts roll straight back, which their first steps show.
    for rows in heavy_batches(likelihood, len(fits)):
        ends = low[fits[rows]], high[fits[rows]]
        found = descend(likelihood.take(fits[rows]), within(starts[rows], *ends), *ends, TOLERANCE, False, FIRST_STEPS)
        starts[rows], at = found.x, found.x[np.arange(len(found.x)), flipped[rows]]
        kept.append((at * side[rows] > 0) & np.isfinite(found.deviance))
    return fits[np.concatenate(kept)], starts[np.concatenate(kept)]


def keep_deeper(best: Minima, fits: Array, others: Minima) -> Array:
    """Put each of `others` in the place of its fit if it is deeper, or the first to converge. Returns those fits."""
    gains = others.converged & (others.deviance < best.deviance[fits] + np.where(best.converged[fits], -DEEPER, DEEPER))
    order = np.flatnonzero(gains)[np.argsort(others.deviance[gains])]
    improved, first = np.unique(fits[order], return_index=True)
    best.put(improved, others.take(order[first]))
    return improved


def deepen(likelihood: BinnedLikelihood, best: Minima, low: Array, high: Array, tolerance: float = TOLERANCE) -> None:
    """Move each of these minima to a deeper valley, for as long as one is found."""
    rows, before = np.flatnonzero(np.isfinite(best.deviance)), best.x
    for _ in range(MAX_ROUNDS):
        parts = [rows[part] for part in light_batches(likelihood, len(rows))]
        found = [
            _other_valleys(likelihood.take(part), best.x[part], before[part], low[part], high[part]) for part in parts
        ]
        if not any(len(starts) for _, starts in found):
            break
        fits = np.concatenate([part[fits] for part, (fits, _) in zip(parts, found, strict=True)])
        starts, before = np.concatenate([starts for _, starts in found]), best.x.copy()
        rows = keep_deeper(best, fits, nearest_minima(likelihood.take(fits), starts, low[fits], high[fits], tolerance))


def rescue(likelihood: BinnedLikelihood, best: Minima, low: Array, high: Array, tolerance: float = TOLERANCE) -> None:
    """Begin again, in stages and from the initial values, each fit that was impossible or did not converge."""
    failed = np.flatnonzero(~best.converged)
    for rows in (failed[part] for part in heavy_batches(likelihood, len(failed))):
        part, bounds = likelihood.take(rows), (low[rows], high[rows])
        again = _in_stages(part, _valid_starts(part, *bounds), *bounds, tolerance, FIRST_COUNT, 1.0)
        better = again.converged | (again.deviance <= best.deviance[rows])
        best.put(rows[better], again.take(better))


def along_walls(likelihood: BinnedLikelihood, x: Array, low: Array, high: Array) -> Minima:
    """Fits that will end against a wall. Each is tried within the valley of its start, and afresh."""
    best, fresh = Minima.unfinished(x), Minima.unfinished(x)
    for rows in heavy_batches(likelihood, len(x)):
        bounds = low[rows], high[rows]
        best.put(rows, _in_stages(likelihood.take(rows), within(x[rows], *bounds), *bounds, TOLERANCE, np.inf, THIN))
    rescue(likelihood, fresh, low, high)
    keep_deeper(fresh, np.arange(len(x)), best)
    return fresh


def minimise(
    likelihood: BinnedLikelihood,
    x: Array,
    low: Array,
    high: Array,
    tolerance: float = TOLERANCE,
    *,
    walking: bool = False,
    spare: Array | None = None,
) -> Minima:
    """Fit each row of the likelihood from its start `x`. A parameter whose bounds are equal is fixed.

    Fits that are `walking` start close to their minima, and stay in their valleys. With a `spare` start for each fit,
    both are tried.
    """
    with np.errstate(all="ignore"):
        if spare is None:
            best = nearest_minima(likelihood, x, low, high, tolerance, walking)
        else:
            fits, twice = np.arange(len(x)), np.tile(np.arange(len(x)), 2)
            both = nearest_minima(
                likelihood.take(twice), np.concatenate([x, spare]), low[twice], high[twice], tolerance
            )
            keep_deeper(best := both.take(fits), fits, both.take(fits + len(x)))
        rescue(likelihood, best, low, high, tolerance)
        if not walking:
            deepen(likelihood, best, low, high, tolerance)
        return best
