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
    """An observable's axis, for the events that pass a cut.

    Events beyond the edges are left out, unless `underflow` or `overflow` adds them to the outer bin.
    """

    axis: Any
    cut: str | None = None
    underflow: bool = False
    overflow: bool = False

    @property
    def expressions(self) -> list[str]:
        return [expression_of(self.axis), self.cut or "1"]

    @property
    def selection(self) -> str:
        """A cut that passes exactly the events that lie in a bin."""
        observable, edges = expression_of(self.axis), self.axis.edges
        cuts = [f"passes({self.cut or 1})"]
        cuts += [] if self.underflow else [f"(({observable}) >= {float(edges[0])!r})"]
        cuts += [] if self.overflow else [f"(({observable}) < {float(edges[-1])!r})"]
        return " && ".join(cuts)

    def index(self, chunk: Chunk) -> Array:
        """Each event's bin, or the number of bins where it has none."""
        inside, edges = chunk.passes(self.cut), np.array(self.axis.edges)
        edges[0], edges[-1] = -np.inf if self.underflow else edges[0], np.inf if self.overflow else edges[-1]
        index = np.full(len(chunk), len(self.axis))
        index[inside] = bin_index(edges, chunk.values(expression_of(self.axis), where=inside))
        return index

    def sums(self, index: Array, weight: Array) -> Array:
        """The sums of weights and of their squares, (2, bins)."""
        return np.array([np.bincount(index, power, len(self.axis) + 1)[:-1] for power in (weight, weight**2)])


def as_hist(axis: Any, sums: Any) -> hist.Hist:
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
    if getattr(histogram, "kind", "COUNT") != "COUNT":
        raise UserError("The histogram is a profile, whose bins hold means, not yields.")
    values = np.asarray(histogram.values() if hasattr(histogram, "axes") else histogram, dtype=float).ravel()
    if not np.isfinite(values).all():
        raise UserError(f"Bin {np.argmin(np.isfinite(values))} is NaN or infinite.")
    return values


def variances(histogram: Any) -> Array:
    found = histogram.variances() if hasattr(histogram, "variances") else None
    if found is None:
        raise UserError("The histogram has no variances, and sqrt(N) is wrong for weighted events. Use Weight storage.")
    return yields(found)


def _same_axis(one: Any, other: Any) -> bool:
    first, second = list(one), list(other)
    if one.traits.discrete or other.traits.discrete or len(first) != len(second):
        return first == second
    # To a ten-thousandth of a bin, since ROOT files may hold edges in single precision.
    return bool((abs(np.subtract(first, second)) <= 1e-4 * np.diff(first)).all())


def check_same_bins(by_name: Mapping[str, Any]) -> None:
    """Histograms are joined bin by bin, so their edges and categories must agree. Plain lists have only a length."""
    binned = [(name, each.axes) for name, each in by_name.items() if hasattr(each, "axes")]
    for name, axes in binned[1:]:
        first, first_axes = binned[0]
        names = [[getattr(axis, "name", "") for axis in each] for each in (first_axes, axes)]
        swapped = names[0] != names[1] and sorted(names[0]) == sorted(names[1])
        if swapped or len(axes) != len(first_axes) or not all(map(_same_axis, first_axes, axes)):
            raise UserError(f"'{name}' and '{first}' have different bins: {_shown(axes)} and {_shown(first_axes)}.")
    sizes = {len(yields(each)): name for name, each in by_name.items()}
    if len(sizes) > 1:
        raise UserError("The bins differ: " + ", ".join(f"'{name}' has {size}" for size, name in sizes.items()) + ".")


def _shown(axes: Any) -> str:
    def bins(axis: Any) -> list[Any]:
        return (
            list(axis) if axis.traits.discrete else [float(edge) for edge in (axis[0][0], *np.array(list(axis))[:, 1])]
        )

    return " by ".join(f"{getattr(axis, 'name', '')} {bins(axis)}".strip()[:200] for axis in axes)
