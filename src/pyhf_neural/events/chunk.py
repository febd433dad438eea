"""The entries of a sample that are in memory at one time, and the values of expressions on them."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.expressions import branches_of, compute
from pyhf_neural.events.expressions.binding import Binder, Substitutions
from pyhf_neural.events.expressions.evaluation import Evaluator
from pyhf_neural.events.expressions.syntax import Node, node
from pyhf_neural.events.expressions.values import Values, as_lists, build, element

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some entries of one file, with their weights.

    Expressions are evaluated on all the entries that were read, once, and every selection or variation of the
    chunk takes its share of the result. Only the selected entries must have sound values. Results are shared, so
    don't change them in place.
    """

    origin: str
    #: All of the file's branches, of which the evaluator holds those that were read.
    branches: Collection[str]
    evaluator: Evaluator
    #: The position of the first entry that was read, within the whole sample.
    first_row: int
    #: Which of the sample's parts the file belongs to.
    part: int
    weight: Array
    #: The selected entries among those that were read, or None for all.
    positions: Array | None = None
    substitutions: Substitutions = ()
    memory: dict[Hashable, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.weight)

    @cached_property
    def _places(self) -> Array:
        return np.arange(len(self)) if self.positions is None else self.positions

    @cached_property
    def entry(self) -> Array:
        """Each entry's number within its file."""
        return self._places + self.evaluator.counters["LocalEntry$"]

    @cached_property
    def row(self) -> Array:
        """Each entry's number within the whole sample."""
        return self._places + self.first_row

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        """The branches as they are stored, without substitutions."""
        stored = self.evaluator.columns
        return stored if self.positions is None else {name: each[self.positions] for name, each in stored.items()}

    def where(self, keep: Array) -> "Chunk":
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        positions = kept if self.positions is None else self.positions[kept]
        return replace(self, weight=self.weight[kept], positions=positions, memory={})

    def substituted(self, replacements: Mapping[str, str]) -> "Chunk":
        """The same entries and weights, where every expression reads the replacements instead of the branches."""
        return replace(self, substitutions=(*self.substitutions, replacements), memory={})

    def remembered(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do some work once for all chunks that differ only in their weights."""
        if key not in self.memory:
            self.memory[key] = work()
        return self.memory[key]

    def raw(self, expression: str) -> Any:
        """One value or one list per entry, unchecked. What is absent is NaN."""
        return self.remembered(
            ("raw", expression), lambda: self._selected(self._tree(expression), expression).exported()
        )

    def evaluated(self, expression: str) -> Values:
        """As `raw`, but as flat arrays in the stored precision. A constant stays a single number."""
        with about(self.origin):
            values = compute(self.evaluator, self._tree(expression), expression)
        return values if self.positions is None or values.data.ndim == 0 else values.take(self.positions)

    def values(self, expression: str, *, absent: float | None = None, where: Array | None = None) -> Array:
        """One finite number per entry, or per entry that `where` marks.

        `absent` stands in where an entry has no value: past the end of a list, or where a branch holds NaN.
        """
        if where is not None:
            return self.where(where).values(expression, absent=absent)

        def work() -> Array:
            tree = self._tree(expression)
            values = self._single(self._selected(tree, expression), expression, "[0], Sum$() or Max$()").exported()
            if absent is not None:
                values = np.where(np.isnan(values), absent, values)
            self._require_sound(~np.isfinite(values), tree, expression)
            return values

        return self.remembered(("values", expression, absent), work)

    def passes(self, cut: str | None) -> Array:
        """Which entries pass a cut. It is an error if a NaN or an infinity would decide that."""
        if cut is None:
            return np.ones(len(self), dtype=bool)

        def work() -> Array:
            tree = node("passes", self._tree(cut))
            values = self._single(self._selected(tree, cut), cut, "[0], any() or all()")
            if values.broken is not None:
                self._require_sound(values.broken, tree, cut)
            return values.data

        return self.remembered(("passes", cut), work)

    def require(self, good: Array, expression: str) -> None:
        if not good.all():
            raise UserError(
                f"{self.origin}: '{expression}' is NaN, infinite or absent in entry {self.entry[np.argmin(good)]}."
            )

    def _tree(self, text: str) -> Node:
        return Binder(self.branches, self.origin, self.substitutions).bind(text)

    def _selected(self, tree: Node, text: str) -> Values:
        with about(self.origin):
            values = compute(self.evaluator, tree, text)
        if values.data.ndim == 0:
            return build(np.full(len(self), values.data), (), values.absent, values.broken)
        return values if self.positions is None else values.take(self.positions)

    def _single(self, values: Values, text: str, remedies: str) -> Values:
        """Lists that all hold one value, like Delphes' MissingET.MET, stand for that value."""
        if not values.offsets:
            return values
        values = as_lists(values, len(self))
        if (values.counts != 1).any():
            raise UserError(f"'{text}' is a list per entry. Pick one value, with {remedies}.")
        return element(values, 0)

    def _require_sound(self, bad: Array, tree: Node, text: str) -> None:
        """Name the branch that is to blame, if there is one."""
        if not bad.any():
            return
        first = self.where(np.arange(len(self)) == np.argmax(bad))
        if first._selected(tree, text).broken is not None:
            for name in sorted(branches_of(tree)):
                branch = first._selected(node("branch", value=name), name)
                if branch.broken is not None:
                    first.require(np.array([not branch.broken.any()]), name)
        self.require(~bad, text)
