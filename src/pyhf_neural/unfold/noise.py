"""Random numbers that depend only on a row's key and the seed, so that chunking changes no result."""

import numpy as np

from pyhf_neural.aliases import Array


def _mix(x: Array) -> Array:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def uniforms(keys: Array, count: int, seed: int) -> Array:
    """(keys, count) numbers in (0, 1), from SplitMix64 (Steele, Lea and Flood, OOPSLA 2014)."""
    stream = _mix(keys.astype(np.uint64) + _mix(np.array([seed + 1], dtype=np.uint64)))
    bits = _mix(stream[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return ((bits >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23
