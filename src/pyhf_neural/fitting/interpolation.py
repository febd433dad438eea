"""pyhf's interpolation codes, with their first and second derivatives in the parameter alpha.

The formulas are those of HistFactory (Cranmer et al., CERN-OPEN-2012-016), in the form that pyhf evaluates.
"""

from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array

# Where a code has a kink or a jump. The optimizer treats these as bounds that it may cross.
BREAKS = {"code0": [0.0], "code1": [0.0], "code2": [-1.0, 1.0], "code4": [], "code4p": []}
# A factor is a polynomial of degree 6 at most. `powers @ _DERIVATIVE[k]` are the k-th derivatives of its powers.
_TERMS = 7
_DERIVATIVE = [np.linalg.matrix_power(np.diag(np.arange(1.0, _TERMS), 1), order) for order in range(3)]
# code4 is the polynomial through 1 at 0 that meets both exponentials at +-1, with two derivatives.
_CODE4 = np.linalg.inv(np.array([side ** np.arange(_TERMS) @ each for side in (1, -1) for each in _DERIVATIVE])[:, 1:])


class Codes(NamedTuple):
    """The interpolation codes of a model. The defaults are pyhf's.

    Beyond +-1, code2 is a straight line whose height differs between releases of pyhf. `offsets` holds what is added
    there to its odd part, below -1 and above +1, and then the same for its even part.
    """

    histosys: str = "code4p"
    normsys: str = "code4"
    offsets: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)


def histosys(codes: Codes, alpha: Array) -> tuple[Array, Array]:
    """The weights (odd, even) of a shift: a yield moves by odd * (hi - lo) / 2 + even * ((hi + lo) / 2 - nominal)."""
    size = abs(alpha)
    if codes.histosys == "code4p":
        square = alpha * alpha
        return alpha, np.where(size > 1, size, square * (15 / 8 + square * (square * (3 / 8) - 10 / 8)))
    if codes.histosys == "code2":
        odd, even = (np.where(alpha < 0, *codes.offsets[pair : pair + 2]) for pair in (0, 2))
        return np.where(size > 1, alpha + odd, alpha), np.where(size > 1, 2 * size + even, alpha * alpha)
    return alpha, size


def even_derivative(codes: Codes, alpha: Array, order: int) -> Array:
    """The first or second derivative of the even weight. The odd weight always has a slope of 1."""
    inner = np.minimum(np.maximum(alpha, -1), 1)
    square = inner * inner
    if codes.histosys == "code4p":
        if order == 1:
            return inner * (30 / 8 + square * (square * (18 / 8) - 5))
        return 30 / 8 + square * (square * (90 / 8) - 15)
    if codes.histosys == "code2":
        return 2 * inner if order == 1 else 2.0 * (square < 1)
    return np.where(alpha > 0, 1.0, -1.0) if order == 1 else np.zeros_like(alpha)


class TemplateFactors:
    """The factor by which each parameter scales each template: a normsys, a normfactor, lumi, or just 1.

    `lo` and `hi` are (parameters, templates), with 1 where there is no normsys. `linear` marks, in the same shape,
    where the factor is the parameter itself.
    """

    def __init__(self, code: str, lo: Array, hi: Array, linear: Array) -> None:
        self.up, self.down = np.log(hi), -np.log(lo)
        ends = np.stack([hi - 1, hi * self.up, hi * self.up**2, lo - 1, lo * self.down, lo * self.down**2], axis=1)
        self.polynomials = np.concatenate([~linear[:, None], _CODE4 @ ends], axis=1)
        self.polynomials[:, 1] += linear
        # From this |alpha| on, a factor is the exponential hi ** alpha or lo ** -alpha.
        self.exponential_from = np.where(linear.any(axis=1), np.inf, 1.0 if code == "code4" else 0.0)

    @staticmethod
    def powers(alpha: Array) -> Array:
        """(fits, parameters, 7), from alpha ** 0 to alpha ** 6."""
        powers = np.empty((_TERMS, *alpha.shape))
        powers[0], powers[1] = 1, alpha
        np.multiply(alpha, alpha, out=powers[2])
        np.multiply(powers[1:3], powers[2], out=powers[3:5])
        np.multiply(powers[3:5], powers[2], out=powers[5:7])
        return powers.transpose(1, 2, 0).copy()

    def __call__(self, powers: Array, order: int) -> Array:
        """The factors or their derivatives, as (fits, parameters, templates)."""
        alpha, terms = powers[..., 1], powers @ _DERIVATIVE[order] if order else powers
        values = (terms.transpose(1, 0, 2) @ self.polynomials).transpose(1, 0, 2)
        fits, parameters = (abs(alpha) >= self.exponential_from).nonzero()
        if len(fits):
            outer = alpha[fits, parameters, None]
            rate = np.where(outer > 0, self.up[parameters], self.down[parameters])
            values[fits, parameters] = np.exp(rate * outer) * rate**order
        return values
