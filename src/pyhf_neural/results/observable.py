"""What a spectrum counts: one or two axes, for the objects or events that pass a cut."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple, Self

import hist
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.binning import MAX_SPECTRUM_BINS
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import bin_index, expression_of

Functions = Mapping[str, Callable[[Any], Any]]
Observed = Mapping[str, Array]
"""The values of some expressions, one for each row, with NaN where a row has none."""


class Axis(NamedTuple):
    """With `overflow`, the last bin also holds everything above it."""

    expression: str
    edges: Array
    label: str | None = None
    unit: str | None = None
    overflow: bool = False

    @classmethod
    def of(cls, axis: Any, overflow: bool = False) -> Self:
        """From a hist axis that is named after its expression. A label such as `$H_T$ [GeV]` also gives the unit."""
        if not hasattr(axis, "edges"):
            raise UserError(f'Give bins as an axis, such as hist.axis.Variable([20, 50], name="pt"), not as {axis!r}.')
        expression, edges = expression_of(axis), np.array(axis.edges, dtype=float)
        if not np.isfinite(edges).all():
            raise UserError(f"The edges of '{expression}' must be finite. Ask for 'overflow' to count what lies above.")
        label = getattr(axis, "label", expression)
        if label == expression:
            return cls(expression, edges, overflow=overflow)
        with_unit = re.fullmatch(r"(.+?) +\[([^\[\]]+)\]", label)
        return cls(expression, edges, with_unit[1] if with_unit else label, with_unit and with_unit[2], overflow)

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def title(self) -> str:
        return self.label or self.expression

    def bin_of(self, values: Array) -> Array:
        """The bin of each value. It is `size` for one that lies outside, or is absent."""
        return bin_index(self.edges, np.minimum(values, self.edges[-2]) if self.overflow else values)

    def as_hist(self) -> Any:
        label = f"{self.title} [{self.unit}]" if self.unit else self.title
        return hist.axis.Variable(self.edges, name=self.expression, label=label)


@dataclass(frozen=True)
class Observable:
    """Bins are flattened with the last axis fastest. Without axes there is one bin, which counts everything.

    `merge` allows sparse bins to be joined to their neighbours.
    """

    axes: list[Axis]
    cut: str | None = None
    merge: bool = False

    def __post_init__(self) -> None:
        if len(self.axes) > 2:
            raise UserError(f"A spectrum has one or two axes, not {len(self.axes)}.")
        if self.size > MAX_SPECTRUM_BINS:
            raise UserError(f"A spectrum may have {MAX_SPECTRUM_BINS} bins, not {self.size}.")
        if self.merge and len(self.axes) != 1:
            raise UserError("Only the bins of a spectrum with one axis can be merged. Choose wider bins instead.")

    @classmethod
    def of(cls, axes: Any, cut: str | None = None, *, overflow: bool = False, merge: bool = False) -> "Observable":
        """From a hist axis, or a tuple of two."""
        if isinstance(axes, Observable):
            return axes
        listed = axes if isinstance(axes, tuple | list) else [axes]
        return cls([Axis.of(axis, overflow) for axis in listed], cut, merge)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def expressions(self) -> list[str]:
        return [*(axis.expression for axis in self.axes), *filter(None, [self.cut])]

    @property
    def volumes(self) -> Array:
        """Each bin's width, or its area."""
        return np.array([prod(widths) for widths in product(*(np.diff(axis.edges) for axis in self.axes))], dtype=float)

    @property
    def bin_labels(self) -> list[str]:
        def ranges(axis: Axis) -> list[str]:
            listed = [f"{low:.4g} < {axis.expression} < {high:.4g}" for low, high in pairwise(axis.edges)]
            return [*listed[:-1], f"{axis.edges[-2]:.4g} < {axis.expression}"] if axis.overflow else listed

        return [", ".join(parts) or "all" for parts in product(*map(ranges, self.axes))]


def slices_of(observables: Sequence[Observable]) -> list[slice]:
    """Where each observable's bins lie among those of all."""
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *(each.size for each in observables)]).tolist())]


def observe(side: Any, expressions: Sequence[str], values: Array, functions: Functions) -> dict[str, Array]:
    """Evaluate expressions on the rows of one side. A name in `functions` stands for that function."""
    wanted = list(dict.fromkeys(expressions))
    return dict(zip(wanted, side.observe_all([functions.get(text, text) for text in wanted], values), strict=True))
