"""An event's observables as one-byte codes, on which a smooth function is a sum of waves."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Self

import numpy as np
from scipy import linalg, sparse

from pyhf_neural.aliases import Array, Json
from pyhf_neural.events.whole import COUNTED, PT, Content, EventSide
from pyhf_neural.unfold.whole.observables import BALANCE, describe

CODES = 96
ABSENT = CODES
# A collection's leading objects are those that this share of the events have, up to MOST_LEADING.
COMMON, MOST_LEADING = 0.02, 5
# The waves on an observable, and on a mass, an object's pT or a feature, which can have a peak or an edge. The prior
# needs only what the data can resolve, while corrections to the draws need all that the simulated truth shows.
COARSE, FINE = (5, 16), (8, 36)
# A quantity with no more values than this has one code for each.
FEW_VALUES = 12


def _loosened(content: Content) -> Content:
    """With the objects in the margin counted too."""
    objects = {}
    for name, block in content.objects.items():
        block = block[:, : max(1, int(block[..., PT].any(axis=0).sum()))]
        objects[name] = block[np.arange(len(block))[:, None], np.argsort(-block[..., PT], axis=1, kind="stable")]
        objects[name][..., COUNTED] = objects[name][..., PT] > 0
    return Content(objects, content.features)


def _edges(values: Array) -> Array:
    """Halfway between equally filled bins and equal ones on a softened log scale, so that tails are resolved too."""
    levels = np.unique(values)
    if len(levels) <= FEW_VALUES:
        return (levels[1:] + levels[:-1]) / 2
    quantiles = np.unique(np.quantile(values, np.linspace(0.0005, 0.9995, 500)))
    scaled = np.arcsinh((quantiles - np.median(values)) / values.std())
    if len(quantiles) < 2:
        return quantiles
    place = np.searchsorted(np.sort(values), quantiles) / len(values) + (scaled - scaled[0]) / np.ptp(scaled)
    return np.unique(np.interp(np.linspace(0, 2, CODES + 1)[1:-1], place, quantiles))


@dataclass(frozen=True)
class Descriptors:
    """`edges` has each observable's bins, `widths` its number of columns, and `filling` its share in each code.

    The prior's descriptors are `loose`: they also count the objects in the margin, because nature makes no step at an
    analysis's cut, and data could hardly measure one. The others describe the fiducial event, and have finer waves.
    """

    side: EventSide
    loose: bool
    leading: dict[str, int]
    edges: dict[str, Array]
    widths: dict[str, int]
    filling: dict[str, Array]

    @classmethod
    def learn(cls, side: EventSide, values: Array, *, loose: bool) -> Self:
        content = _loosened(side.unpack(values)) if loose else side.unpack(values)
        leading = {
            name: int(np.clip((block[..., COUNTED].mean(axis=0) > COMMON).sum(), 1, MOST_LEADING))
            for name, block in content.objects.items()
        }
        edges, widths, filling = {}, {}, {}
        for name, columns in describe(side, leading, content).items():
            pooled = np.concatenate(columns)
            if len(pooled := pooled[np.isfinite(pooled)]) and len(found := _edges(pooled).astype(np.float32)):
                edges[name], widths[name] = found, len(columns)
                filling[name] = np.bincount(np.searchsorted(found, pooled), minlength=len(found) + 1) / len(pooled)
        return cls(side, loose, leading, edges, widths, filling)

    def to_json(self) -> Json:
        listed = {
            key: {name: each.tolist() for name, each in getattr(self, key).items()} for key in ("edges", "filling")
        }
        return listed | {"loose": self.loose, "leading": self.leading, "widths": self.widths}

    @classmethod
    def from_json(cls, side: EventSide, content: Json) -> Self:
        edges, filling = (
            {name: np.array(each, dtype) for name, each in content[key].items()}
            for key, dtype in (("edges", np.float32), ("filling", float))
        )
        return cls(side, content["loose"], content["leading"], edges, content["widths"], filling)

    def codes(self, content: Content) -> Array:
        """(events, columns)."""
        found = describe(self.side, self.leading, _loosened(content) if self.loose else content)
        codes = np.empty((len(self.owners), len(content)), dtype=np.uint8)
        columns = ((edges, column) for name, edges in self.edges.items() for column in found[name])
        for row, (edges, column) in zip(codes, columns, strict=True):
            # NaN sorts last, so it falls beyond this padding.
            row[:] = np.searchsorted(np.pad(edges, (0, CODES - len(edges)), constant_values=np.inf), column)
        return np.ascontiguousarray(codes.T)

    def of(self, values: Array) -> Array:
        """The codes of rows."""
        return self.codes(self.side.unpack(values))

    @cached_property
    def owners(self) -> Array:
        """Each column's observable."""
        return np.repeat(np.arange(len(self.widths)), list(self.widths.values()))

    @cached_property
    def waves(self) -> list[Array]:
        """For each observable, (codes, waves): cosines over its bins, less their mean in the training."""
        settings, tables = self.side.settings, []
        peaked = ("mass", "mt", *settings.features, *(f"{name}_pt" for name in settings.collections))
        for name, filling in self.filling.items():
            count = min(len(filling) - 1, (COARSE if self.loose else FINE)[name.startswith(peaked)])
            table = np.cos(np.pi * np.outer((np.arange(len(filling)) + 0.5) / len(filling), np.arange(1, count + 1)))
            table = (table - filling @ table) / np.sqrt(self.widths[name])
            # The data can't resolve the true momentum balance, and a fit would misuse it to mimic other differences.
            if self.loose and self.side.name == "truth" and name.startswith(BALANCE):
                table[:] = 0
            tables.append(np.pad(table, ((0, CODES + 1 - len(table)), (0, 0))).astype(np.float32))
        return tables

    @cached_property
    def basis(self) -> sparse.csr_array:
        """All the waves, as (observables x codes, parameters)."""
        return sparse.csr_array(linalg.block_diag(*self.waves))

    def indicators(self, codes: Array) -> sparse.csr_array:
        """(events, observables x codes). Times `basis` it is `features`, but it is far smaller."""
        cells = (codes + (self.owners * (CODES + 1)).astype(np.int32)).ravel()
        starts = np.arange(0, len(cells) + 1, codes.shape[1], dtype=np.int32)
        return sparse.csr_array((np.ones(len(cells), np.float32), cells, starts), (len(codes), self.basis.shape[0]))

    def features(self, codes: Array) -> Array:
        """Every wave's value, as (events, parameters)."""
        columns = np.ascontiguousarray(codes.T)
        parts = (
            reduce(add, (table.take(column, axis=0) for column in columns[self.owners == index]))
            for index, table in enumerate(self.waves)
        )
        return np.concatenate(list(parts), axis=1)

    def evaluate(self, coefficients: Array, codes: Array) -> Array:
        """`features(codes) @ coefficients`, for codes of (..., columns)."""
        table = (self.basis @ coefficients).astype(np.float32)
        return (self.indicators(codes.reshape(-1, codes.shape[-1])) @ table).reshape(codes.shape[:-1])

    def factor(self, coefficients: Array, codes: Array) -> Array:
        """The exponential of the waves' sum, plus a constant that is the last coefficient."""
        return np.exp(self.evaluate(coefficients[:-1], codes) + np.float32(coefficients[-1]))
