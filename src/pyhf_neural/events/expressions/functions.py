"""The arithmetic that an expression may use, and the names by which ROOT, C++ and numpy call it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array


def wrap(angle: Array) -> Array:
    """An angle in [-pi, pi]. Those already inside keep their exact value."""
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))


def _special(name: str) -> Callable[[Array], Array]:
    def function(x: Array) -> Array:
        # scipy.special takes longer to import than most samples take to read.
        from scipy import special

        return getattr(special, name)(x)

    return function


_NUMPY = (
    "sqrt cbrt log log10 log2 log1p exp exp2 expm1 sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh "
    "arcsinh arccosh arctanh ceil floor trunc rint hypot copysign fmod minimum maximum negative square"
)

#: For each operation on doubles, its function and its number of arguments.
ARITHMETIC: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), getattr(np, name).nin) for name in _NUMPY.split()},
    **{name: (_special(name), 1) for name in ("erf", "erfc", "gamma", "gammaln")},
    "+": (np.add, 2),
    "-": (np.subtract, 2),
    "*": (np.multiply, 2),
    "/": (np.divide, 2),
    "//": (np.floor_divide, 2),
    "^": (lambda base, exponent: base**exponent, 2),
    "abs": (np.abs, 1),
    "sign": (lambda x: np.where(x < 0, -1.0, 1.0), 1),
    "signum": (np.sign, 1),
    "wrap": (wrap, 1),
    "float": (np.positive, 1),
}

#: Operations that can't turn finite numbers into NaN or infinity, short of an overflow.
ALWAYS_DEFINED = {"+", "-", "*", "negative", "abs", "minimum", "maximum", "square", "hypot", "sin", "cos", "wrap"}

#: What TTree::Draw gives where an operation has no result. It is 0 for all but the square root.
ROOT_FALLBACKS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("/", "log", "log10", "arccos", "arcsin", "arccosh", "arctanh"), lambda *_: 0.0),
    "sqrt": lambda x: np.sqrt(np.abs(x)),
}

COMPARE = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}

REDUCTIONS = {"sum", "product", "length", "largest", "smallest", "any", "all"}

#: The operation for each function's name, in lower case and without a namespace, and number of arguments.
CALLS: dict[tuple[str, int], str] = {
    **{(name, count): name for name, (_, count) in ARITHMETIC.items() if name.isidentifier()},
    **{(f"a{name}", 1): f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{(name, 1): name for name in ("isnan", "isinf", "isfinite", "any", "all", "sum", "length", "passes")},
    **{(name, 1): "abs" for name in ("fabs", "absolute")},
    **{(name, 1): "rint" for name in ("round", "nint")},
    **{(name, 1): "length" for name in ("length$", "len", "num", "count")},
    **{(name, 1): "largest" for name in ("max$", "max")},
    **{(name, 1): "smallest" for name in ("min$", "min")},
    **{(name, 2): "^" for name in ("pow", "power")},
    **{(name, 2): "minimum" for name in ("min", "fmin")},
    **{(name, 2): "maximum" for name in ("max", "fmax")},
    ("sum$", 1): "sum",
    ("prod", 1): "product",
    ("maxif$", 2): "largest",
    ("minif$", 2): "smallest",
    ("alt$", 2): "otherwise",
    ("where", 3): "where",
    ("atan2", 2): "arctan2",
    ("sign", 2): "copysign",
    ("sq", 1): "square",
    ("neg", 1): "negative",
    ("int", 1): "trunc",
    ("double", 1): "float",
    ("tgamma", 1): "gamma",
    ("lgamma", 1): "gammaln",
    ("finite", 1): "isfinite",
    ("phi_mpi_pi", 1): "wrap",
    ("logical_and", 2): "&&",
    ("logical_or", 2): "||",
    ("logical_not", 1): "!",
}

NAMESPACES = ("tmath::", "tvector2::", "std::", "np.", "numpy.", "ak.", "math.")

CONSTANTS = {
    **dict.fromkeys(("pi", "M_PI", "np.pi", "numpy.pi", "math.pi"), np.pi),
    **dict.fromkeys(("true", "True", "kTRUE"), True),
    **dict.fromkeys(("false", "False", "kFALSE"), False),
}

#: Constants that ROOT writes as calls, such as TMath::Pi().
CONSTANT_CALLS = {"pi": np.pi, "twopi": 2 * np.pi, "piover2": np.pi / 2, "e": np.e, "sqrt2": np.sqrt(2)}
