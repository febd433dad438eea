"""Fills every histogram of a run that is not yet stored, reading each input file once."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import awkward as ak
import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.ordinary import WeightSet
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.histograms import Binning, expression_of
from pyhf_neural.events.sample import Chunk, Sample, map_together
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import read_json, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fill:
    """One sample's histograms in some regions, under its own weights or under each member of a `weight_set`.

    A `nominal` fill also records what the checks of a run need, such as which of the `selections` share events.
    """

    sample: Sample
    binnings: Mapping[str, Binning]
    weight_set: WeightSet | None = None
    nominal: bool = False
    selections: Mapping[str, str] = field(default_factory=dict)

    @property
    def expressions(self) -> list[str]:
        own = [*self.weight_set.factors, *self.weight_set.weights] if self.weight_set else []
        return [
            *own,
            *self.selections.values(),
            *(text for binning in self.binnings.values() for text in binning.expressions),
        ]

    @property
    def description(self) -> list[Any]:
        regions = {name: _key(binning) for name, binning in self.binnings.items()}
        return [self.sample, regions, self.weight_set, self.selections]

    def sums(self, chunk: Chunk) -> dict[str, Array]:
        """Everything here adds up over chunks.

        `yields` is (members, bins of all regions in turn), and `totals` each member's sum before the regions' cuts.
        """
        rows, bins = chunk.remembered(tuple(map(_key, self.binnings.values())), partial(self._entries, chunk))
        size, weight = sum(len(binning.axis) for binning in self.binnings.values()), chunk.weight[rows]
        if self.weight_set:
            factors = _members(chunk, self.weight_set)
            matrix = sparse.coo_array((weight, (bins, rows)), shape=(size, len(chunk))).tocsr()
            return {"yields": (matrix @ factors).T, "totals": chunk.weight @ factors}
        sums = {"yields": np.bincount(bins, weight, size)[None], "totals": chunk.weight.sum(keepdims=True)}
        return sums | ({"squares": np.bincount(bins, weight**2, size)} | self._checks(chunk) if self.nominal else {})

    def _indices(self, chunk: Chunk) -> list[Array]:
        return [chunk.remembered(_key(each), partial(each.index, chunk)) for each in self.binnings.values()]

    def _entries(self, chunk: Chunk) -> tuple[Array, Array]:
        """The row and the bin of each event in each of its regions."""
        rows, bins, start = [], [], 0
        for binning, index in zip(self.binnings.values(), self._indices(chunk), strict=True):
            rows.append(np.flatnonzero(index < len(binning.axis)))
            bins.append(start + index[rows[-1]])
            start += len(binning.axis)
        return np.concatenate(rows), np.concatenate(bins)

    def _checks(self, chunk: Chunk) -> dict[str, Array]:
        """How many events each pair of regions shares, and the count and summed logarithm of each observable."""
        inside = np.array([chunk.passes(cut) for cut in self.selections.values()], np.float32).reshape(-1, len(chunk))
        magnitudes = []
        for binning in self.binnings.values():
            values = chunk.values(expression_of(binning.axis), where=chunk.passes(binning.cut))
            magnitudes.append([(values > 0).sum(), np.log(values[values > 0]).sum()])
        return {"shared": (inside @ inside.T).astype(float), "magnitudes": np.array(magnitudes)}


def _key(binning: Binning) -> tuple[Any, ...]:
    return (*binning.expressions, binning.underflow, binning.overflow, *binning.axis.edges.tolist())


def _members(chunk: Chunk, weights: WeightSet) -> Array:
    """(events, members). Whole weights are factors on a sample that was given a weight of 1."""
    tables = []
    for text in weights.factors or weights.weights:
        values = chunk.raw(text)
        if values.ndim > 1:
            counts = ak.to_numpy(ak.num(values))
            if counts.min() != counts.max() or not counts[0]:
                raise UserError(f"{chunk.origin}: '{text}' has {counts.min()} to {counts.max()} members per event.")
            values = ak.to_numpy(ak.flatten(values))
        tables.append(values.reshape(len(chunk), -1))
        chunk.require(np.isfinite(tables[-1]).all(axis=1), text)
    table = np.hstack(tables)
    if max(weights.members, default=0) >= table.shape[1]:
        raise UserError(f"{chunk.origin} has {table.shape[1]} members, so there is no member {max(weights.members)}.")
    return table[:, weights.members] if weights.members else table


@dataclass(frozen=True)
class Filled:
    """The sums of one Fill. `yields` is (members, bins) by region. An empty sample has one member."""

    yields: dict[str, Array]
    totals: Array
    squares: dict[str, Array] = field(default_factory=dict)
    shared: list[tuple[str, str]] = field(default_factory=list)
    typical: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, fill: Fill, sums: Json) -> "Filled":
        names, ends = list(fill.binnings), np.cumsum([len(binning.axis) for binning in fill.binnings.values()])

        def by_region(key: str, empty: Array) -> dict[str, Array]:
            return dict(zip(names, np.split(np.array(sums.get(key, empty)), ends[:-1], axis=-1), strict=True))

        cuts = list(fill.selections)
        magnitudes = zip(names, sums.get("magnitudes", ()), strict=False)
        return cls(
            by_region("yields", np.zeros((1, ends[-1]))),
            np.array(sums.get("totals", [0.0])),
            by_region("squares", np.zeros(ends[-1])),
            [(cuts[i], cuts[j]) for i, j in np.argwhere(np.triu(sums["shared"] if cuts and sums else [[0]], 1))],
            {name: float(np.exp(logs / count)) for name, (count, logs) in magnitudes if count},
        )


@dataclass(frozen=True)
class Job:
    """One step of a run: some Fills, stored together in one file."""

    step: str
    file: str
    fills: Sequence[Fill]

    @property
    def depends(self) -> list[Any]:
        return [fill.description for fill in self.fills]


def _sums(fills: Sequence[tuple[str, Fill]], chunks: Sequence[Chunk]) -> list[Json]:
    found = []
    for (subject, fill), chunk in zip(fills, chunks, strict=True):
        with about(subject):
            found.append(fill.sums(chunk) if len(chunk) else {})
    return found


def fill_together(fills: Sequence[tuple[str, Fill]]) -> list[Json]:
    """The sums of Fills that read the same files, in one pass. Each comes with its name for error messages."""
    wanted = [text for _, fill in fills for text in fill.expressions]
    totals: list[Json] = [{} for _ in fills]
    for parts in map_together([fill.sample for _, fill in fills], partial(_sums, fills), wanted, label="Filling"):
        for (subject, _), total, part in zip(fills, totals, parts, strict=True):
            for key, values in part.items():
                if key in total and total[key].shape != values.shape:
                    raise UserError(f"{subject}: the files hold different numbers of members.")
                total[key] = total.get(key, 0) + values
    return totals


def run_jobs(jobs: Sequence[Job], steps: Steps) -> dict[str, list[Filled]]:
    """The results by step. Only jobs whose inputs or settings changed read any events."""
    stale = [job for job in jobs if not steps.is_done(job.step, job.depends)]
    log.info("Filling %d of %d sets of histograms", len(stale), len(jobs))
    passes, sums = defaultdict(list), dict[int, Json]()
    for job in stale:
        for fill in job.fills:
            passes[fill.sample.input_key].append((job.step[0].upper() + job.step[1:], fill))
    for fills in passes.values():
        sums |= {id(fill): each for (_, fill), each in zip(fills, fill_together(fills), strict=True)}
    results = {}
    for job in jobs:
        write = partial(write_json, content=[sums.get(id(fill)) for fill in job.fills], indent=None)
        stored = read_json(steps.file(job.step, job.depends, f"histograms/{job.file}.json", write, quiet=True))
        results[job.step] = [Filled.of(fill, each) for fill, each in zip(job.fills, stored, strict=True)]
    return results
