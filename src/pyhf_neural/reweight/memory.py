"""A model's memory of its training events, so that each gets the factor of classifiers that never saw it."""

from typing import NamedTuple, Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.arrays import Values, beside, cast, library
from pyhf_neural.reweight.slots import Reader

# Keys are sums of digits * multipliers. With 36 bits, 20 bits and 64 terms, they never overflow.
DIGIT_BITS, MULTIPLIER_BITS, MOST_COLUMNS = 36, 20, 64
PRIME = 2**31 - 1


class Keys(NamedTuple):
    """A hash of an event's pT values and observables, the same in any file, order, padding or ONNX runtime."""

    columns: Array
    scales: Array
    multipliers: Array

    @classmethod
    def learn(cls, reader: Reader, inputs: Array) -> Self:
        every = np.arange(inputs.shape[1])
        columns = np.concatenate([reader.flat(every[None])[0], reader.objects(every[None])[0, :, 0]])[:MOST_COLUMNS]
        # A power of 2 scales exactly, and this one keeps every bit of all but the smallest values.
        largest = np.maximum(abs(inputs[:, columns]).max(axis=0, initial=0), 1e-20)
        scales = np.exp2(DIGIT_BITS - np.ceil(np.log2(largest))).astype(np.float32)
        multipliers = np.random.default_rng(0).integers(2 ** (MULTIPLIER_BITS - 1), 2**MULTIPLIER_BITS, len(columns))
        return cls(columns, scales[:, None], multipliers[:, None])

    def __call__(self, inputs: Values) -> Values:
        digits = library(inputs).clip(
            inputs.T[self.columns] * beside(inputs, self.scales), -(2.0**DIGIT_BITS), 2.0**DIGIT_BITS
        )
        return (cast(digits, "int64") * beside(inputs, self.multipliers)).sum(0)


def bucket_of(keys: Values, buckets: int) -> Values:
    return keys % PRIME % buckets


class Memory(NamedTuple):
    """A hash table from keys to `shifts` of the log factor, in plain array operations that ONNX can hold.

    The keys of a bucket lie together from `starts[bucket]`, and `window` counts up to the size of the fullest.
    """

    starts: Array
    window: Array
    keys: Array
    shifts: Array

    @classmethod
    def of(cls, keys: Array, shifts: Array) -> Self:
        """Rows that share a key get the mean of their shifts."""
        keys, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
        buckets = 2 * len(keys) + 1
        bucket = bucket_of(keys, buckets)
        order, sizes = np.argsort(bucket), np.bincount(bucket, minlength=buckets)
        depth, means = max(int(sizes.max()), 1), np.bincount(which, shifts, len(keys)) / counts
        padded = (np.pad(each[order], (0, depth)) for each in (keys, means.astype(np.float32)))
        return cls((np.cumsum(sizes) - sizes).astype(np.int32), np.arange(depth)[:, None], *padded)

    def __call__(self, keys: Values) -> Values:
        """Each key's shift, which is 0 for a new event."""
        starts, window, known, shifts = (beside(keys, each) for each in self)
        places = starts[bucket_of(keys, len(self.starts))] + window
        return (shifts[places] * (known[places] == keys)).sum(0)
