"""One pass over a sample's files, for one or several ways of selecting and weighting its events."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events import expressions
from pyhf_neural.events.chunk import Chunk
from pyhf_neural.events.expressions.binding import Substitutions
from pyhf_neural.events.expressions.evaluation import Evaluator
from pyhf_neural.events.expressions.names import find_branch
from pyhf_neural.events.parts import Factor, Normalisation, Part
from pyhf_neural.events.sources import EventSource, Piece
from pyhf_neural.parallel import parallel_map, portable

Result = TypeVar("Result")


@dataclass(frozen=True)
class Treatment:
    """How a part's entries are selected and weighted, with every default settled. A worker receives this."""

    cuts: tuple[str, ...]
    factors: tuple[str | Factor, ...]
    scale: float
    substitutions: Substitutions
    stride: int
    must_be_unweighted: bool

    @classmethod
    def of(cls, part: Part, scale: float = 1.0, stride: int = 1) -> "Treatment":
        scale *= part.scale
        if part.normalisation:
            scale *= part.normalisation.cross_section / generated_sum(part, part.normalisation)
        return cls(part.cuts, (part.weight, *part.factors), scale, part.substitutions, stride, part.must_be_unweighted)

    def needs(self, source: EventSource, wanted: Sequence[str]) -> set[str]:
        """The branches to read."""
        texts = [*wanted, *self.cuts]
        for factor in self.factors:
            texts += [factor] if isinstance(factor, str) else factor.expressions
        names = {"weight"} & source.branches.keys() if self.must_be_unweighted else set()
        for text in dict.fromkeys(texts):
            names |= expressions.branches(text, source.branches, source.name, self.substitutions)
        for name in (name for replacements in self.substitutions for name in replacements):
            if not find_branch(name, source.branches):
                raise unknown("branch", name, source.branches, source.name)
        return names

    def select(self, everything: Chunk) -> Chunk:
        chunk = replace(everything, substitutions=self.substitutions, memory={})
        if self.stride > 1:
            chunk = chunk.where(chunk.row % self.stride == 0)
        for cut in self.cuts:
            chunk = chunk.where(chunk.passes(cut))
        return chunk

    def weigh(self, chunk: Chunk) -> Chunk:
        if not len(chunk):
            return chunk
        if self.must_be_unweighted and "weight" in chunk.evaluator.columns and (chunk.values("weight") != 1).any():
            raise UserError(
                f"{chunk.origin} holds recorded data, but its branch 'weight' is not always 1. "
                "Give the sample's 'weight': 1 to count each event once, or the branch's name to use it."
            )
        weight = np.full(len(chunk), self.scale)
        for factor in self.factors:
            if isinstance(factor, str):
                weight *= chunk.values(factor)
            else:
                weight *= factor(chunk)
        chunk.require(np.isfinite(weight), "the weight")
        return replace(chunk, weight=weight)


@dataclass(frozen=True)
class ReadingTask:
    piece: Piece
    #: The branches to read, and all that the file has.
    names: set[str]
    branches: frozenset[str]
    part: int
    #: The numbers of the file's first entry within the sample and within the part, and the part's length.
    first_row: int
    first_entry: int
    entries: int


def read_parts(
    parts: Sequence[Part],
    treatments: Sequence[Sequence[Treatment]],
    function: Callable[[list[Chunk]], Result],
    wanted: Sequence[str],
    label: str,
) -> Iterator[Result]:
    """Apply a function to each range of entries, with one chunk for each of that part's treatments."""
    tasks, row = [], 0
    for index, part in enumerate(parts):
        entry, entries = 0, sum(source.size for source in part.sources)
        for source in part.filled:
            names = {name for treatment in treatments[index] for name in treatment.needs(source, wanted)}
            size, branches = part.size_of(source), frozenset(source.branches)
            tasks += [
                ReadingTask(each, names, branches, index, row, entry, entries) for each in source.pieces(names, size)
            ]
            row, entry = row + size, entry + source.size
    for results in parallel_map(portable(partial(_read_piece, function, treatments)), tasks, label=label):
        yield from results


def _read_piece(
    function: Callable[[list[Chunk]], Result], treatments: Sequence[Sequence[Treatment]], task: ReadingTask
) -> Iterator[Result]:
    source, start = task.piece.source, task.piece.start
    for size, columns in source.read(task.names, start, task.piece.stop):
        counters = {"LocalEntry$": start, "Entry$": task.first_entry + start, "Entries$": task.entries}
        evaluator = Evaluator(columns, size, counters)
        everything = Chunk(source.name, task.branches, evaluator, task.first_row + start, task.part, np.ones(size))
        start += size
        selections: dict[str, Chunk] = {}
        chunks = []
        for treatment in treatments[task.part]:
            key = repr((treatment.cuts, treatment.substitutions, treatment.stride))
            if key not in selections:
                selections[key] = treatment.select(everything)
            chunks.append(treatment.weigh(selections[key]))
        if any(map(len, chunks)):
            yield function(chunks)


def generated_sum(part: Part, normalisation: Normalisation) -> float:
    """The sum of generator weights of all generated events, by which a cross-section is divided."""
    total = normalisation.sum_of_weights or part.recorded_sum()
    if total is None:
        weight = part.generator_weight()
        if weight not in normalisation.sums:
            whole = Part(part.sources, given_weight=weight)
            sums = read_parts([whole], [[Treatment.of(whole)]], _sum_of_weights, [], "Summing weights")
            normalisation.sums[weight] = float(sum(sums))
        total = normalisation.sums[weight]
    if not 0 < total < np.inf:
        raise UserError(
            f"The weights of {part.sources[0].name} add up to {total:g}, so they can't be scaled to a cross-section."
        )
    return total


def _sum_of_weights(chunks: list[Chunk]) -> float:
    return chunks[0].weight.sum()
