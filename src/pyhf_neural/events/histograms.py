"""Binning, and histograms of samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import hist
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Chunk, Sample


def bin_index(edges: Array, values: Array) -> Array:
    """Bins include their lower edge. Outside the edges, and for NaN, the index is the number of bins."""
    index = np.searchsorted(edges, values, side="right") - 1
    return np.where(index < 0, len(edges) - 1, index)


def expression_of(axis: Any) -> str:
    if not getattr(axis, "name", ""):
        raise UserError('An axis needs its observable as its name: hist.axis.Regular(14, 20, 300, name="mJJ").')
    return str(axis.name)


def make_axis(expression: str, edges: Any) -> hist.axis.Variable:
    return hist.axis.Variable(edges, name=expression)


@dataclass(frozen=True)
class Binning:
    """An observable's axis, for the events that pass a cut. Events beyond the edges are left out."""

    axis: Any
    cut: str | None = None

    @property
    def expressions(self) -> list[str]:
        return [expression_of(self.axis), self.cut or "1"]

    def index(self, chunk: Chunk) -> Array:
        inside = chunk.passes(self.cut)
        index = np.full(len(chunk), len(self.axis))
        index[inside] = bin_index(self.axis.edges, chunk.where(inside).values(expression_of(self.axis)))
        return index

    def sums(self, index: Array, weight: Array) -> Array:
        """The sums of weights and of their squares, (2, bins)."""
        return np.array([np.bincount(index, power, len(self.axis) + 1)[:-1] for power in (weight, weight**2)])


def as_hist(axis: Any, sums: Array) -> hist.Hist:
    histogram = hist.Hist(axis, storage=hist.storage.Weight())
    histogram[...] = np.stack(list(sums), axis=-1)
    return histogram


def _fill(binnings: Mapping[str, Binning], chunk: Chunk) -> dict[str, Array]:
    return {name: binning.sums(binning.index(chunk), chunk.weight) for name, binning in binnings.items()}


def histograms(sample: Sample, binnings: Mapping[str, Binning]) -> dict[str, hist.Hist]:
    """All regions in one pass over the files."""
    sums = {name: np.zeros((2, len(binning.axis))) for name, binning in binnings.items()}
    wanted = [text for binning in binnings.values() for text in binning.expressions]
    for part in sample.map(partial(_fill, binnings), wanted, label="Filling histograms"):
        for name in sums:
            sums[name] += part[name]
    return {name: as_hist(binnings[name].axis, sums[name]) for name in sums}


def yields(histogram: Any) -> Array:
    """The values of anything that follows UHI, or of a plain list, checked and flattened."""
    values = np.asarray(histogram.values() if hasattr(histogram, "axes") else histogram, dtype=float).ravel()
    if not np.isfinite(values).all():
        raise UserError(f"Bin {np.argmin(np.isfinite(values))} is NaN or infinite.")
    return values


def variances(histogram: Any) -> Array:
    found = histogram.variances() if hasattr(histogram, "variances") else None
    if found is None:
        raise UserError("The histogram has no variances, and sqrt(N) is wrong for weighted events. Use Weight storage.")
    return yields(found)
