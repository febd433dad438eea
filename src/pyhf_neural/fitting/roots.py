"""Where rising functions cross zero, for many functions at once. Each value costs a fit, so few are asked for."""

from collections.abc import Callable

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.problem import FitError

# A root is found once a step moves it by less than this fraction. The step itself then gains a few more digits.
ROOT_PRECISION = 1e-4
# Before a root is bracketed, a guess grows by this factor at most.
GROWTH = 10.0
# Enough to grow or shrink a guess by 1e20 and then bisect to the precision.
MAX_ROUNDS = 80


def crossings(function: Callable[[Array, Array], Array], at_zero: Array, guess: Array, limit: Array) -> Array:
    """For each function, the t > 0 at which it is 0, or infinity if it is still negative at its `limit`.

    `function(rows, t)` gives the values of some of the functions, which may be infinite. `at_zero` has their negative
    values at 0. The method is the secant's, with bisection where that leaves the bracket or is slow.
    """
    roots, rows = np.full(len(guess), np.inf), np.arange(len(guess))
    t, last, last_value = np.minimum(guess, limit), np.zeros(len(guess)), at_zero
    low, high = np.zeros(len(guess)), np.full(len(guess), np.inf)
    for _ in range(MAX_ROUNDS):
        value = function(rows, t)
        low, high = np.where(value < 0, t, low), np.where(value < 0, high, t)
        with np.errstate(divide="ignore", invalid="ignore"):
            secant = t - value * (t - last) / (value - last_value)
            middle = np.where(low > 0, np.sqrt(low * high), high / GROWTH)
        inside = (low <= secant) & (secant <= high) & np.isfinite(last_value)
        progress = inside & (abs(value) < 0.7 * abs(last_value))
        after = np.where(np.isfinite(high), np.where(progress | (last == 0) & inside, secant, middle), GROWTH * t)
        after = np.minimum(np.where(inside & np.isinf(high), np.minimum(secant, after), after), limit[rows])
        found = (
            inside & (abs(secant - t) < ROOT_PRECISION * t) & (abs(value) < 10 * ROOT_PRECISION * abs(at_zero[rows]))
        )
        # A bracket that closes without a root holds a jump, such as the edge of what the model can describe.
        closed = high - low < 1e-2 * ROOT_PRECISION * t
        roots[rows[closed]], roots[rows[found]] = t[closed], secant[found]
        going = ~found & ~closed & (low < limit[rows])
        if not going.any():
            return roots
        rows, last, last_value, t, low, high = (each[going] for each in (rows, t, value, after, low, high))
    raise FitError("The search for the end of an interval did not converge: the profile likelihood is not smooth.")
