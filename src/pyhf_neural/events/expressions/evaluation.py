"""Evaluation of bound trees on columns. As in ROOT, arithmetic is in double precision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.expressions import values as lists
from pyhf_neural.events.expressions.functions import ALWAYS_DEFINED, ARITHMETIC, COMPARE, REDUCTIONS, ROOT_FALLBACKS
from pyhf_neural.events.expressions.syntax import Node
from pyhf_neural.events.expressions.values import Values, aligned, build, marked, numeric, union

BITWISE = {"&": np.bitwise_and, "|": np.bitwise_or, "<<": np.left_shift, ">>": np.right_shift, "%": np.fmod}

# Keeping these would cost more memory than redoing them costs time.
NOT_KEPT = {"+", "-", "*", "/", "negative", "square", "constant"}


class Context(NamedTuple):
    """Where in an expression a node stands."""

    #: Inside a comparison, a division by zero and the like give ROOT's numbers. Elsewhere they are errors.
    in_condition: bool = False
    #: Inside Alt$, a condition on an absent object is itself absent, so that Alt$ can replace it.
    in_alt: bool = False


OUTERMOST = Context()


class Evaluator:
    """Evaluates trees on the same columns, and keeps the results. `counters` are the first entry's Entry$ etc."""

    def __init__(self, columns: Mapping[str, Any], size: int, counters: Mapping[str, int]) -> None:
        self.columns, self.size, self.counters = columns, size, counters
        self.kept: dict[tuple[Node, Context], Values] = {}

    def __call__(self, tree: Node, context: Context = OUTERMOST) -> Values:
        key = tree, OUTERMOST if _is_stored(tree) else context
        if (result := self.kept.get(key)) is None:
            result = self._compute(*key)
            if tree.operation not in NOT_KEPT:
                self.kept[key] = result
        return result

    def _compute(self, tree: Node, context: Context) -> Values:
        operation = tree.operation
        if not tree.arguments:
            return self._leaf(tree)
        operands = [self(each, _inside(operation, place, context)) for place, each in enumerate(tree.arguments)]
        if operation in {"&&", "||", "!", "where", "passes", *REDUCTIONS}:
            for argument, values in zip(tree.arguments[: 1 if operation == "where" else None], operands, strict=False):
                if _flips_bits(argument) and (values.data < 0).any():
                    raise UserError("~ flips the bits of a whole number, so ~0 and ~1 are both true. Write ! instead.")
        if operation in REDUCTIONS:
            return lists.reduced(operation, lists.as_lists(operands[0], self.size))
        match operation:
            case "element":
                return lists.element(operands[0], tree.value)
            case "slice":
                return lists.sliced(operands[0], *tree.value)
            case "index":
                return lists.indexed(operands[0], operands[1], self.size)
            case "iteration":
                return lists.positions_within(lists.as_lists(max(operands, key=lambda v: len(v.offsets)), self.size))
            case "passes":
                return _as_cut(operands[0], tree.arguments[0].operation)
        flat, offsets = aligned(operands)
        return replace(_elementwise(tree, flat, bool(offsets), context), offsets=offsets)

    def _leaf(self, tree: Node) -> Values:
        if tree.operation == "branch":
            return lists.from_column(self.columns[tree.value])
        if tree.operation == "constant":
            return Values(np.asarray(tree.value))
        first = self.counters[tree.value]
        return Values(np.asarray(first) if tree.value == "Entries$" else np.arange(first, first + self.size))


def _is_stored(tree: Node) -> bool:
    """Whether the tree only picks stored numbers, which are the same in every context."""
    if tree.operation in {"element", "slice", "unpadded"}:
        return all(_is_stored(each) for each in tree.arguments)
    return tree.operation == "branch"


def _flips_bits(tree: Node) -> bool:
    return tree.operation == "~" or (tree.operation in {"&", "|"} and any(map(_flips_bits, tree.arguments)))


def _inside(operation: str, place: int, context: Context) -> Context:
    """The context of an operation's argument."""
    if operation in {*COMPARE, "&&", "||", "!"} or (operation, place) in {("where", 0), ("only", 1)}:
        return context._replace(in_condition=True)
    if operation in {"isnan", "isinf", "isfinite"}:
        return context._replace(in_condition=False)
    if operation in REDUCTIONS:
        return context._replace(in_alt=False)
    return context._replace(in_alt=True) if (operation, place) == ("otherwise", 0) else context


def _elementwise(tree: Node, operands: list[Values], in_lists: bool, context: Context) -> Values:
    operation, first, last = tree.operation, operands[0], operands[-1]
    absent, broken = union(*(each.absent for each in operands)), union(*(each.broken for each in operands))
    if operation in ARITHMETIC:
        return _arithmetic(tree, [numeric(each.data) for each in operands], absent, broken, context)
    conditions = [each.data.dtype.kind == "b" for each in operands]
    if operation in {"&", "|", "~"} and all(conditions):
        operation = {"&": "&&", "|": "||", "~": "!"}[operation]
    passed_on = absent if context.in_alt else None
    if operation in COMPARE:
        result = _compare(operation, first.data, last.data)
        return build(result if absent is None else result & ~absent, (), passed_on, _unless(broken, absent))
    match operation:
        case "!":
            return build(~_truth(first), (), passed_on, broken)
        case "&&" | "||":
            left, right = _truth(first), _truth(last)
            if broken is not None:
                # One sound side can settle it, so `n > 1 && x > 0` passes over the NaN that x holds when n is 1.
                for side, truth in ((first, left), (last, right)):
                    broken = _unless(broken, _unless(truth == (operation == "||"), side.broken))
            return build(left & right if operation == "&&" else left | right, (), passed_on, broken)
        case "where":
            chosen = _choose(_truth(first), operands[1], last)
            undecided = first.absent if context.in_alt else None
            return build(chosen.data, (), union(chosen.absent, undecided), union(chosen.broken, first.broken))
        case "otherwise":
            return _choose(np.asarray(False) if first.absent is None else first.absent, last, first)
        case "only":
            left_out = union(first.absent, _unless(~_truth(last), last.broken))
            return build(np.broadcast_arrays(first.data, last.data)[0], (), left_out, broken)
        case "unpadded":
            # Padding is a negative pT or, in a list, a pT of 0.
            padding = marked(last.data <= 0 if in_lists else last.data < 0)
            return build(first.data, (), union(absent, padding), _unless(broken, padding))
        case "isnan" | "isinf" | "isfinite":
            return Values(np.asarray(getattr(np, operation)(first.exported())))
        case "~":
            return build(~_whole(first.data), (), absent, broken)
    return _bitwise(operation, first, last, any(conditions), context)


def _unless(mask: Array | None, exception: Array | None) -> Array | None:
    return mask if mask is None or exception is None else marked(mask & ~exception)


def _truth(values: Values) -> Array:
    """An absent value is false."""
    truth = values.data if values.data.dtype.kind == "b" else numeric(values.data) != 0
    return truth if values.absent is None else truth & ~values.absent


def _compare(operation: str, left: Array, right: Array) -> Array:
    kinds = {left.dtype.kind, right.dtype.kind}
    # Whole numbers stay whole, since a double can't hold every event number.
    exact = kinds <= set("biu") or kinds == {"U"}
    return COMPARE[operation](left, right) if exact else COMPARE[operation](numeric(left), numeric(right))


def _choose(condition: Array, if_true: Values, if_false: Values) -> Values:
    def mask(first: Array | None, second: Array | None) -> Array | None:
        if first is None and second is None:
            return None
        return marked(np.where(condition, False if first is None else first, False if second is None else second))

    sides = [side.data for side in (if_true, if_false)]
    data = np.where(condition, *(sides if sides[0].dtype == sides[1].dtype else map(numeric, sides)))
    return build(data, (), mask(if_true.absent, if_false.absent), mask(if_true.broken, if_false.broken))


def _arithmetic(tree: Node, data: list[Array], absent: Array | None, broken: Array | None, context: Context) -> Values:
    result = ARITHMETIC[tree.operation][0](*data)
    undefined = None if tree.operation in ALWAYS_DEFINED else _unless(marked(~np.isfinite(result)), absent)
    if undefined is None or not context.in_condition:
        broken = union(broken, undefined)
    elif tree.operation in ROOT_FALLBACKS and tree.value is None:
        result = np.where(undefined, ROOT_FALLBACKS[tree.operation](*data), result)
    else:
        return build(result, (), union(absent, _unless(marked(np.isnan(result)), broken)), _unless(broken, absent))
    return build(result, (), absent, _unless(broken, absent))


def _whole(data: Array) -> Array:
    return (data if data.dtype.kind in "biu" else numeric(data)).astype(np.int64)


def _bitwise(operation: str, left: Values, right: Values, has_condition: bool, context: Context) -> Values:
    """Operations on whole numbers. As in ROOT, the operands lose their fractions first."""
    absent, broken = union(left.absent, right.absent), union(left.broken, right.broken)
    first, second = (_whole(side.data) for side in (left, right))
    if absent is not None and not context.in_alt and (operation == "|" or (operation == "&" and has_condition)):
        # These stand for `or` and `and`, in which an absent flag is false.
        first, second = (
            data if side.absent is None else data * ~side.absent for data, side in ((first, left), (second, right))
        )
        neither = left.absent is not None and right.absent is not None and not has_condition
        absent = marked(left.absent & right.absent) if neither else None  # type: ignore[operator]
    if operation == "%":
        broken = union(broken, marked(second == 0))
        if left.data.dtype == np.uint64:
            first, second = left.data, np.abs(second).astype(np.uint64)
    return build(BITWISE[operation](first, second), (), absent, _unless(broken, absent))


def _as_cut(values: Values, operation: str) -> Values:
    """True or false. TTree::Draw would weight each event by the value, so anything like a weight is refused."""
    if values.data.dtype.kind != "b":
        data, unsound = numeric(values.data), union(values.absent, values.broken)
        other = (data != 0) & (data != 1)
        others = data[other if unsound is None else other & ~unsound]
        # A count, or the bits of a flag, is plainly meant as "not zero".
        counts = operation in {"+", "sum"} or (
            values.data.dtype.kind in "iu" and operation not in {"constant", "where"}
        )
        if len(others) and not (counts and ((others > 0) & (others % 1 == 0)).all()):
            raise UserError(
                f"a cut is true or false, but this gives {others[0]:g}. "
                "Move a weight to 'weight', or compare with something, as in x != 0."
            )
    return build(_truth(values), values.offsets, None, values.broken)
