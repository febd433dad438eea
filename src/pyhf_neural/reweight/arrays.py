"""A model is applied with numpy, and trained and exported with torch. Its formulas are written once, for both."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.parallel import one_blas_thread

# A numpy array or a torch tensor.
Values = Any
# Events at a time. More would push a block's features out of the processor's cache.
BLOCK = 2048


def library(values: Values) -> Any:
    """numpy or torch, whose functions have the same names."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def cast(values: Values, dtype: str) -> Values:
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(getattr(library(values), dtype))


def beside(values: Values, constant: Values) -> Values:
    """A constant in the library of `values`."""
    if isinstance(values, np.ndarray) or not isinstance(constant, np.ndarray):
        return constant
    return library(values).asarray(constant, device=values.device)


def silu(values: Values) -> Values:
    """x * sigmoid(x)."""
    if not isinstance(values, np.ndarray):
        return library(values).nn.functional.silu(values)
    half = 0.5 * values
    result = np.tanh(half)
    result += 1
    result *= half
    return result


def blocks(size: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, size, BLOCK)]


def in_blocks(function: Callable[[Array], Array], rows: Array) -> Array:
    """A function of one number for each row, applied block by block."""
    with one_blas_thread():
        return np.concatenate([np.zeros(0, np.float32), *(function(rows[block]) for block in blocks(len(rows)))])
