"""pyhf's interpolation codes, each as a value with its first and second derivative in alpha."""

import numpy as np
from numpy.polynomial import polynomial

from pyhf_neural.aliases import Array

# Where a code has a kink or a jump. The optimizer treats these as bounds that it may cross.
BREAKS = {"code0": [0.0], "code1": [0.0], "code2": [-1.0, 1.0], "code4": [], "code4p": []}
_POWERS = np.arange(7)


def _derivatives(coefficients: Array) -> Array:
    """Polynomials of degree 6 along the first axis, stacked with their first two derivatives."""
    stack = np.zeros((3, *coefficients.shape))
    for order in range(3):
        stack[order, : 7 - order] = polynomial.polyder(coefficients, order)
    return stack


_CODE4P = _derivatives(np.array([0, 0, 15, 0, -10, 0, 3]) / 8)
# code4 is the polynomial through 1 at 0 that meets both exponentials at +-1, with two derivatives.
_CODE4 = np.linalg.inv(
    np.concatenate([_derivatives(np.eye(7)).transpose(0, 2, 1) @ side**_POWERS for side in (1, -1)])[:, 1:]
)


def histosys(code: str, alpha: Array) -> tuple[Array, Array]:
    """A yield shifts by odd * (hi - lo) / 2 + even * ((hi + lo) / 2 - nominal). `odd` has slope 1; `even` is (3, n)."""
    size = abs(alpha)
    even = np.array([size, np.where(alpha > 0, 1.0, -1.0), 0 * alpha])
    if code == "code4p":
        return alpha, np.where(size > 1, even, _CODE4P @ np.vander(alpha, 7, increasing=True).T)
    if code == "code2":
        # As pyhf evaluates it, which is not continuous at +-1.
        even[0] -= alpha > 1
        return alpha - (alpha > 1), np.where(size > 1, 2 * even, [alpha**2, 2 * alpha, 2 + 0 * alpha])
    return alpha, even


class Normsys:
    """Many normsys factors at once."""

    def __init__(self, code: str, lo: Array, hi: Array) -> None:
        self.up, self.down = np.log(hi), -np.log(lo)
        ends = np.array([hi - 1, hi * self.up, hi * self.up**2, lo - 1, lo * self.down, lo * self.down**2])
        self.inner = _derivatives(np.vstack([np.ones(len(hi)), _CODE4 @ ends])) if code == "code4" else None

    def __call__(self, alpha: Array) -> Array:
        if self.inner is not None:
            inner = np.einsum("dpn,np->dn", self.inner, np.vander(alpha, 7, increasing=True))
            if not len(alpha) or abs(alpha).max() < 1:
                return inner
        rate = np.where(alpha > 0, self.up, self.down)
        value = np.exp(rate * alpha)
        outer = np.array([value, rate * value, rate * rate * value])
        return outer if self.inner is None else np.where(abs(alpha) < 1, inner, outer)
