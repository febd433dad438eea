"""One part of a sample: files that share a weight, a cut and a normalisation. The rules for those are here."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import generator_weights
from pyhf_neural.errors import UserError
from pyhf_neural.events import expressions
from pyhf_neural.events.chunk import Chunk
from pyhf_neural.events.expressions.binding import Binder, Substitutions
from pyhf_neural.events.expressions.names import find_branch
from pyhf_neural.events.expressions.syntax import Node
from pyhf_neural.events.formats import open_file
from pyhf_neural.events.locations import locate
from pyhf_neural.events.sources import Arrays, EventSource, WithFriends


class Factor(Protocol):
    """Something that multiplies each event's weight."""

    @property
    def expressions(self) -> list[str]: ...

    def __call__(self, chunk: Chunk) -> Array: ...


def _is_name(thing: Any) -> bool:
    return isinstance(thing, str | os.PathLike)


def open_sources(events: Any, tree: str | None, preferred_tree: str | None) -> list[EventSource]:
    """The sources for a name, a list of names, or arrays. A tree after a colon wins over `tree`."""
    names = [events] if _is_name(events) else events
    if not isinstance(names, list | tuple):
        return [Arrays.of(events)]
    if not names or not all(map(_is_name, names)):
        raise UserError("A list of events must hold one or more file names. Join arrays with Sample.joined.")
    sources = [open_file(location, own or tree, preferred_tree) for location, own in locate(names)]
    files = Counter((at.resolve() if isinstance(at, Path) else at, name) for s in sources for at, name in s.files)
    for (location, _), count in files.items():
        if count > 1:
            raise UserError(f"{location} is listed twice, which would count its events twice.")
    return sources


def with_friends(sources: list[EventSource], friends: Any) -> list[EventSource]:
    """Pair each file with one file of each friend, in the order of their names."""
    columns = []
    for friend in friends if isinstance(friends, list | tuple) else [friends]:
        if isinstance(friend, str) and friend.startswith(":"):
            found = [open_file(location, friend[1:]) for source in sources for location, _ in source.files]
        else:
            found = open_sources(friend, None, sources[0].files[0][1] if sources[0].files else None)
        if len(found) != len(sources):
            raise UserError(f"{len(sources)} file(s) have a friend of {len(found)}. Each file needs one of its own.")
        for source, other in zip(sources, found, strict=True):
            if source.size != other.size:
                raise UserError(
                    f"{source.name} has {source.size} entries, but its friend {other.name} has {other.size}."
                )
        columns.append(found)
    return [WithFriends(main, others) for main, *others in zip(sources, *columns, strict=True)] if columns else sources


@dataclass(frozen=True, eq=False)
class Normalisation:
    """A cross-section, and what was said about the sum that shares it out. Copies of a sample share `sums`."""

    cross_section: float
    sum_of_weights: float | None
    generator_weight: str | None
    sums: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Part:
    sources: Sequence[EventSource]
    recorded: bool | None = None
    #: The weight that the user gave, and the one that a layout or a trained model offers.
    given_weight: str | None = None
    offered_weight: str | None = None
    #: A variation's weight, which takes the nominal one's place everywhere but in the normalisation.
    varied_weight: str | None = None
    factors: tuple[str | Factor, ...] = ()
    cuts: tuple[str, ...] = ()
    scale: float = 1.0
    normalisation: Normalisation | None = None
    substitutions: Substitutions = ()
    head: int | None = None

    @property
    def filled(self) -> Sequence[EventSource]:
        """The sources that hold events. An empty file often lacks the branches too."""
        return [source for source in self.sources if source.size] or self.sources[:1]

    def size_of(self, source: EventSource) -> int:
        return source.size if self.head is None else min(source.size, self.head)

    @property
    def weight(self) -> str:
        return self.varied_weight or self.nominal_weight

    @property
    def nominal_weight(self) -> str:
        """The one rule: the given weight, else 1 for recorded data, else the offered one, else `weight`, else 1."""
        if self.given_weight or self.recorded:
            return self.given_weight or "1"
        offered = self.offered_weight
        if offered and ";" in offered:
            raise UserError(f"The training's parts had different weights ({offered}). Give the sample's 'weight'.")
        if offered and offered != "1":
            if self._in_all_files(offered):
                return offered
            # Recorded data lack all of a generator weight. To lack a part of it is a mistake.
            names = {each.value for each in expressions.parse(offered).walk() if each.operation == "name"}
            if self.recorded is False or any(find_branch(name, self.filled[0].branches) for name in names):
                raise UserError(
                    f"{self.filled[0].name} lacks branches of the usual weight, '{offered}'. "
                    "Give the sample's 'weight', which is 1 for unweighted events."
                )
        return "weight" if self._in_all_files("weight") else "1"

    @property
    def must_be_unweighted(self) -> bool:
        """Whether a branch called `weight` would be ignored without the user having said so."""
        return bool(self.recorded) and not (self.given_weight or self.varied_weight)

    def _in_all_files(self, weight: str) -> bool:
        has = {can_evaluate([weight], source.branches): source for source in self.filled}
        if len(has) > 1:
            raise UserError(
                f"{has[True].name} has the weight '{weight}', but {has[False].name} doesn't. "
                "Give the sample's 'weight', or make a part of each kind of file."
            )
        return True in has

    def generator_weight(self) -> str:
        """The factor of the nominal weight that comes from the generator, without scale factors."""
        if self.normalisation and self.normalisation.generator_weight:
            return self.normalisation.generator_weight
        weight, available = self.nominal_weight, self.filled[0].branches
        binder = Binder(available, self.filled[0].name)
        factors = [each for each in _factors(binder.bind(weight)) if expressions.branches_of(each)]
        # A model offers its training's whole weight, which may hold scale factors.
        usual = [text for text in (*generator_weights(), "weight") if can_evaluate([text], available)]
        for text in usual:
            names = expressions.branches(text, available, "")
            reading = [each for each in factors if names & expressions.branches_of(each)]
            # Delphes' Event.Weight is a list of one, and so may be written without its [0].
            if reading in ([binder.bind(text)], [binder.bind(text.removesuffix("[0]"))]):
                return text
        if not factors:
            return "1"
        if not usual and len(factors) == 1 and factors[0].operation == "branch":
            return factors[0].value
        raise UserError(
            f"Cannot tell which part of the weight '{weight}' of {self.filled[0].name} is the generator's, whose sum "
            "shares out the cross-section. Give 'generator_weight' or 'sum_of_weights'."
        )

    def recorded_sum(self) -> float | None:
        """The generated events' sum of weights as the files record it, or None if they hold all those events."""
        stated = self.normalisation.generator_weight if self.normalisation else None
        # A file in which the skim left no event still counts.
        sums = [source.generated for source in self.sources]
        if any(each is not None for each in sums):
            if None in sums:
                raise _unknown_sum(self.sources[sums.index(None)], "has no Runs/genEventSumw, where other files have")
            if self.generator_weight() != "genWeight":
                raise _unknown_sum(self.sources[0], "records the sum of genWeight, which is not a factor of the weight")
            return float(sum(each or 0 for each in sums))
        for source in () if stated else self.filled:
            for kind, marks in SKIMMED_FORMATS.items():
                if all(find_branch(mark, source.branches) for mark in marks):
                    raise _unknown_sum(source, f"is {kind}, and may hold only some of the generated events")
        return None


#: Formats that are often skimmed, by the branches that give them away.
SKIMMED_FORMATS = {
    "NanoAOD without its Runs tree": ("genWeight", "luminosityBlock"),
    "an ATLAS derivation": ("EventInfoAuxDyn.mcEventWeights",),
}


def _unknown_sum(source: EventSource, reason: str) -> UserError:
    return UserError(
        f"{source.name} {reason}. Give 'sum_of_weights', the sum of generator weights before any skim, "
        "so that the cross-section can be shared out."
    )


def _factors(tree: Node) -> list[Node]:
    """The factors of a product. A divisor stays in the list as a quotient, so that it equals no branch."""
    if tree.operation == "*":
        return [factor for each in tree.arguments for factor in _factors(each)]
    if tree.operation == "/":
        return [*_factors(tree.arguments[0]), Node("reciprocal", tree.arguments[1:], None, tree.depth)]
    return [tree]


def can_evaluate(texts: Iterable[str], available: Mapping[str, Any], substitutions: Substitutions = ()) -> bool:
    try:
        for text in texts:
            expressions.branches(text, available, "", substitutions)
    except UserError:
        return False
    return True
