"""A sample: events from files or arrays, with their cut and weights, read chunk by chunk."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

from pyhf_neural.config.objects import Layout, layout_of
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events.chunk import Chunk
from pyhf_neural.events.expressions import both
from pyhf_neural.events.locations import Location, fingerprint
from pyhf_neural.events.parts import Factor, Normalisation, Part, can_evaluate, open_sources, with_friends
from pyhf_neural.events.reading import Treatment, generated_sum, read_parts

__all__ = ["Chunk", "Factor", "Sample", "as_sample", "map_together"]

Result = TypeVar("Result")


class Sample:
    """Events from files or arrays, with their cut and weights. Nothing but the files' headers is read until needed.

    Parameters
    ----------
    events
        A file name, pattern or URL, or a list of them; `file.root:Tree` names the tree. Or arrays by name, as a
        dict, an awkward array, a pandas frame or an Arrow table.
    weight
        An expression for each event's weight. The default is the layout's generator weight, else a branch called
        `weight`, else 1.
    cut
        An expression that the events must pass.
    tree
        The TTree or RNTuple, where a file has several.
    scale
        A factor on every weight, such as the luminosity in 1/pb.
    cross_section
        In pb. Every weight is multiplied by it, and divided by the sum of generator weights of all generated
        events. That sum is read from NanoAOD's `Runs` tree, or else taken over all entries, before the cut.
    sum_of_weights
        That sum, for files that hold only some of the generated events and don't record it.
    generator_weight
        The factor of `weight` that comes from the generator, where that is not plain.
    recorded
        True for recorded data, which count once each. False for simulation, which must then have the layout's
        weight. By default the sample takes the weight that its files have.
    layout
        The name of a file layout, such as "nanoaod", which gives the default tree and weight.
    friends
        More columns for the same events: patterns with one file for each of the sample's, `":Tree"` for another
        tree of the same files, or arrays.

    Examples
    --------
    >>> from pyhf_neural import Sample
    >>> events = {"Jet_pt": [[80.0, 35.0], [45.0], []], "weight": [2.0, 1.0, 1.0], "sf": [0.9, 0.9, 1.0]}
    >>> sample = Sample(events, weight="weight * sf", cut="Jet_pt[0] > 50", cross_section=10)
    >>> sample.total()
    4.5
    >>> sample.substituted({"Jet_pt": "1.2 * Jet_pt"}).total()
    6.75
    """

    def __init__(
        self,
        events: Any,
        *,
        weight: str | None = None,
        cut: str | None = None,
        tree: str | None = None,
        scale: float = 1.0,
        cross_section: float | None = None,
        sum_of_weights: float | None = None,
        generator_weight: str | None = None,
        recorded: bool | None = None,
        layout: str | Layout | None = None,
        friends: Any = (),
    ) -> None:
        layout = layout if isinstance(layout, Layout) else layout_of(layout)
        normalisation = _normalisation(cross_section, sum_of_weights, _text(generator_weight), recorded)
        sources = with_friends(open_sources(events, tree, layout.tree), friends)
        part = Part(sources, recorded, _text(weight), layout.weight, cuts=_cuts(cut), normalisation=normalisation)
        self._parts, self.scale, self.stride = [part], _finite(scale), 1

    @classmethod
    def joined(cls, samples: Iterable[Any]) -> "Sample":
        """One sample of several parts, each with its own files, weight, cut and normalisation.

        Examples
        --------
        >>> from pyhf_neural import Sample
        >>> low = Sample({"HT": [120.0, 180.0]}, cross_section=30)
        >>> high = Sample({"HT": [250.0, 300.0, 700.0, 900.0]}, cross_section=2)
        >>> Sample.joined([low, high]).selected("HT > 150").total()
        17.0
        """
        parts = [as_sample(each) for each in samples]
        if not parts:
            raise UserError("A sample needs at least one part.")
        if len({bool(each.recorded) for each in parts}) > 1:
            raise UserError("A sample's parts must be all recorded data, or all simulation.")
        if any(each.stride > 1 for each in parts):
            raise UserError("Thin a sample after joining its parts, so that all lose the same share.")
        whole = parts[0]._with([replace(p, scale=p.scale * each.scale) for each in parts for p in each._parts])
        whole.scale = 1.0
        return whole

    def __repr__(self) -> str:
        first, *more = (source for part in self._parts for source in part.filled)
        return first.name + (f" and {len(more)} more file(s)" if more else "")

    def __len__(self) -> int:
        """The number of entries, before the cut."""
        return sum(part.size_of(source) for part in self._parts for source in part.sources)

    @property
    def parts(self) -> list["Sample"]:
        """Each part as a sample of its own."""
        return [self._with([part]) for part in self._parts]

    @property
    def recorded(self) -> bool:
        """Whether the events are recorded data."""
        return bool(self._parts[0].recorded)

    @property
    def weight(self) -> str:
        """The weight's expression. Those of parts that differ are separated by semicolons."""
        weights = (
            " * ".join(f"({text})" for text in (part.weight, *texts)) if texts else part.weight
            for part in self._parts
            for texts in [[factor for factor in part.factors if isinstance(factor, str)]]
        )
        return "; ".join(dict.fromkeys(weights))

    @property
    def weight_given(self) -> bool:
        """Whether the weight was given, rather than found by default."""
        return all(part.given_weight or part.varied_weight for part in self._parts)

    @property
    def cut(self) -> str | None:
        """The cut that every event passes. For parts with different cuts, that is any one of them."""
        cuts = list(dict.fromkeys(reduce(both, part.cuts, None) for part in self._parts))
        if len(cuts) == 1 or None in cuts:
            return None if None in cuts else cuts[0]
        return " || ".join(f"({cut})" for cut in cuts)

    @property
    def branches(self) -> list[str]:
        """The branches that all files have."""
        first, *others = (source.branches for part in self._parts for source in part.filled)
        common = set(first).intersection(*others)
        return [name for name in first if name in common]

    @property
    def tree(self) -> str | None:
        """The first file's tree."""
        return next((tree for _, tree in self._parts[0].filled[0].files), None)

    @property
    def files(self) -> list[Location]:
        """Every file that is read, friends included: a path, or a URL as text."""
        sources = (source for part in self._parts for source in part.sources)
        return list(dict.fromkeys(location for source in sources for location, _ in source.files))

    @property
    def paths(self) -> list[Path]:
        """The local ones of `files`."""
        return [location for location in self.files if isinstance(location, Path)]

    @property
    def input_key(self) -> Hashable:
        """Equal for samples that read the same entries, whatever their weights and cuts, and so can share a pass."""
        return tuple((*(source.key for source in part.sources), part.head) for part in self._parts)

    @property
    def sum_of_weights(self) -> float | None:
        """The sum of generator weights that `cross_section` is divided by, or None without a cross-section."""
        part, *more = self._parts
        if more:
            raise UserError("Each of a sample's parts has a sum of weights of its own.")
        return None if part.normalisation is None else generated_sum(part, part.normalisation)

    def description(self) -> list[Any]:
        """All that decides the sample's events and weights, as JSON but for the local files, which are paths."""
        return [self.scale, self.stride, *map(_description, self._parts)]

    def _with(self, parts: list[Part]) -> "Sample":
        other = copy.copy(self)
        other._parts = parts
        return other

    def _each(self, change: Callable[[Part], dict[str, Any]]) -> "Sample":
        return self._with([replace(part, **change(part)) for part in self._parts])

    def changed(self, **changes: Any) -> "Sample":
        """A copy with another `weight`, `cut` or `scale`. The normalisation stays that of the nominal weight."""
        other, fields = copy.copy(self), dict[str, Any]()
        for name, value in changes.items():
            if name == "weight":
                fields["varied_weight"] = _text(value)
            elif name == "cut":
                fields["cuts"] = _cuts(value)
            elif name == "scale":
                other.scale = _finite(value)
            else:
                raise unknown("setting", name, ["weight", "cut", "scale"])
        return other._each(lambda _: fields)

    def selected(self, cut: str | None) -> "Sample":
        """The events that also pass `cut`."""
        return self._each(lambda part: {"cuts": part.cuts + _cuts(cut)})

    def scaled(self, factor: float) -> "Sample":
        """The sample with every weight multiplied by a number."""
        return self.changed(scale=self.scale * factor)

    def times(self, factor: str | Factor) -> "Sample":
        """The sample with every weight multiplied by an expression, or by a model's factors."""
        return self._each(lambda part: {"factors": (*part.factors, factor)})

    def unweighted(self) -> "Sample":
        """The same events, each with a weight of 1."""
        plain = {"varied_weight": "1", "factors": (), "scale": 1.0, "normalisation": None}
        return self._each(lambda _: plain).changed(scale=1.0)

    def substituted(self, replacements: Mapping[str, str]) -> "Sample":
        """A variation in which every expression reads a replacement, such as `Jet_pt_up`, where it names a branch.

        That holds for the cut, the weight, observables and a model's inputs, but not for the normalisation.
        """
        texts = {name: str(text) for name, text in replacements.items()}
        return self._each(lambda part: {"substitutions": (*part.substitutions, texts)}) if texts else self

    def head(self, entries: int) -> "Sample":
        """Only the first entries of each file. The weights are not scaled up."""
        if entries < 1:
            raise UserError("The head of a file is at least one entry.")
        return self._each(lambda part: {"head": min(entries, part.head or entries)})

    def thinned(self, most: int) -> "Sample":
        """Every nth entry, so that about `most` remain. The weights are not scaled up."""
        other = copy.copy(self)
        other.stride = max(1, -(-len(self) // most))
        return other

    def has(self, wanted: Iterable[str]) -> bool:
        """Whether every file has the branches that some expressions read."""
        texts = list(wanted)
        return all(
            can_evaluate(texts, source.branches, part.substitutions) for part in self._parts for source in part.filled
        )

    def total(self) -> float:
        """The sum of weights after the cut."""
        return float(sum(self.map(lambda chunk: chunk.weight.sum(), [], label="Summing weights")))

    def map(self, function: Callable[[Chunk], Result], wanted: Sequence[str], *, label: str) -> Iterator[Result]:
        """Apply a function to every chunk, in order, reading only what the `wanted` expressions need."""
        return map_together([self], partial(_on_only_chunk, function), wanted, label=label)


def map_together(
    samples: Sequence[Sample], function: Callable[[list[Chunk]], Result], wanted: Sequence[str], *, label: str
) -> Iterator[Result]:
    """Read the files of samples with one `input_key` once. The function gets a chunk of each, which may be empty."""
    if len({each.input_key for each in samples}) != 1:
        raise ValueError("Samples that are read together must have the same input_key.")
    treatments = [
        [Treatment.of(each._parts[index], each.scale, each.stride) for each in samples]
        for index in range(len(samples[0]._parts))
    ]
    return read_parts(samples[0]._parts, treatments, function, wanted, label)


def as_sample(
    events: Any,
    *,
    layout: str | Layout | None = None,
    tree: str | None = None,
    weight: str | None = None,
    recorded: bool | None = None,
) -> Sample:
    """Let the API take files and arrays wherever it takes a Sample, which takes what it has not said itself."""
    if not isinstance(events, Sample):
        return Sample(events, layout=layout, tree=tree, weight=weight, recorded=recorded)
    offered = (layout if isinstance(layout, Layout) else layout_of(layout)).weight
    if recorded and any(part.normalisation and part.recorded is None for part in events._parts):
        raise UserError(f"{events} is used as recorded data, which have no cross-section.")
    return events._each(
        lambda part: {
            "offered_weight": part.offered_weight or offered,
            "given_weight": part.given_weight or _text(weight),
            "recorded": recorded if part.recorded is None else part.recorded,
        }
    )


def _on_only_chunk(function: Callable[[Chunk], Result], chunks: list[Chunk]) -> Result:
    return function(chunks[0])


def _text(expression: Any) -> str | None:
    """An expression as text, so that `weight=1` works."""
    if expression is not None and not isinstance(expression, str | int | float):
        raise UserError(f"A weight or a cut is an expression, not a {type(expression).__name__}. Add it as a column.")
    return None if expression is None else str(expression).strip() or None


def _cuts(cut: str | None) -> tuple[str, ...]:
    return (text,) if (text := _text(cut)) else ()


def _finite(scale: Any) -> float:
    if isinstance(scale, str) or not math.isfinite(scale):
        raise UserError(f"A sample's scale must be a finite number, not {scale!r}.")
    return float(scale)


def _normalisation(
    cross_section: float | None, sum_of_weights: float | None, generator_weight: str | None, recorded: bool | None
) -> Normalisation | None:
    if cross_section is None:
        if sum_of_weights is not None or generator_weight is not None:
            raise UserError("sum_of_weights and generator_weight need a cross_section.")
        return None
    if recorded:
        raise UserError("Recorded data have no cross_section.")
    for name, value in (("cross_section", cross_section), ("sum_of_weights", sum_of_weights)):
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{name} must be a positive number, not {value}.")
    return Normalisation(cross_section, sum_of_weights, generator_weight)


def _description(part: Part) -> dict[str, Any]:
    if not all(source.files for source in part.sources) or not all(isinstance(f, str) for f in part.factors):
        raise TypeError("A sample with arrays in memory, or with a model's factors, has no stable description.")
    normalisation = part.normalisation
    return {
        "files": [
            [[at if isinstance(at, Path) else f"{at} {fingerprint(at)}", tree] for at, tree in source.files]
            for source in part.sources
        ],
        "recorded": bool(part.recorded),
        "weight": [part.weight, part.must_be_unweighted, *part.factors],
        "cuts": part.cuts,
        "scale": part.scale,
        "normalisation": normalisation
        and [
            normalisation.cross_section,
            normalisation.sum_of_weights,
            normalisation.generator_weight,
            part.nominal_weight,
        ],
        "substitutions": [sorted(each.items()) for each in part.substitutions],
        "head": part.head,
    }
