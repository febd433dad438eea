"""Cuts, weights and observables in ROOT's syntax.

formulate parses the text, and the tree is evaluated here with a fixed table of numpy functions, so
an expression can't run code. As in ROOT, all arithmetic is in double precision.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import awkward as ak
import formulate
import numpy as np
from formulate import AST

from pyhf_neural.errors import UserError, unknown

MAX_LENGTH = 10_000
MAX_DEPTH = 200

CONSTANTS = {"pi": np.pi, "true": 1.0, "false": 0.0}
COMPARISONS = {
    "lt": np.less,
    "lte": np.less_equal,
    "gt": np.greater,
    "gte": np.greater_equal,
    "eq": np.equal,
    "neq": np.not_equal,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.fmod,
    "pow": np.power,
    "neg": np.negative,
    "pos": np.positive,
    "and": np.logical_and,
    "or": np.logical_or,
    "inv": np.logical_not,
    **COMPARISONS,
}
_UFUNCS = "sqrt abs log log10 exp sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arctanh ceil floor"
FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {
    **{(name, getattr(np, name).nin): getattr(np, name) for name in _UFUNCS.split()},
    **{(name, 2): np.minimum for name in ("min", "tmath_min")},
    **{(name, 2): np.maximum for name in ("max", "tmath_max")},
    ("pow", 2): np.power,
    ("where", 3): np.where,
    ("sum", 1): lambda lists: ak.sum(_lists(lists), axis=1),
    ("length", 1): lambda lists: ak.num(_lists(lists), axis=1),
    ("min", 1): lambda lists: ak.fill_none(ak.min(_lists(lists), axis=1), np.nan),
    ("max", 1): lambda lists: ak.fill_none(ak.max(_lists(lists), axis=1), np.nan),
}


def _lists(values: Any) -> ak.Array:
    if getattr(values, "ndim", 0) < 2:
        raise TypeError("it treats a single number per entry as a list")
    return ak.Array(values)


def _children(node: Any) -> tuple[Any, ...]:
    if isinstance(node, AST.BinaryOperator):
        return node.left, node.right
    if isinstance(node, AST.UnaryOperator):
        return (node.operand,)
    if isinstance(node, AST.Matrix):
        return (node.var,)
    return tuple(node.arguments) if isinstance(node, AST.Call) else ()


def _walk(node: Any, depth: int = 0) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise UserError(f"An expression is nested more than {MAX_DEPTH} deep.")
    yield node
    for child in _children(node):
        yield from _walk(child, depth + 1)


def _check(node: Any, text: str) -> None:
    if isinstance(node, AST.Call) and (node.function, len(node.arguments)) not in FUNCTIONS:
        raise UserError(f"'{text}': {node.function} with {len(node.arguments)} argument(s) is not supported.")
    if isinstance(node, AST.Matrix) and not all(
        isinstance(index, AST.Literal) and isinstance(index.value, int) for index in node.indices
    ):
        raise UserError(f"'{text}': an index must be a whole number, counted from 0.")
    if isinstance(node, AST.BinaryOperator):
        if node.operator not in OPERATORS:
            raise UserError(f"'{text}' must be a single expression.")
        # ROOT reads 20 < x < 50 as (20 < x) < 50, which every event passes.
        if node.operator in COMPARISONS and getattr(node.left, "operator", None) in COMPARISONS:
            raise UserError(f"'{text}' chains comparisons. Write a < x && x < b.")


@lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    if len(text) > MAX_LENGTH:
        raise UserError(f"An expression is longer than {MAX_LENGTH} characters.")
    try:
        tree = formulate.from_root(text)
    except (formulate.ParseError, ValueError, SyntaxError, RecursionError) as error:
        reason = "\n".join(line for line in str(error).split("Here is the Lark")[0].splitlines() if line.strip())
        raise UserError(f"Cannot parse '{text[:200]}' (the syntax is ROOT's: && || !). {reason[:500]}") from error
    for node in _walk(tree):
        _check(node, text)
    return tree


def branches(text: str, available: Collection[str], where: str) -> set[str]:
    """The branches that an expression reads. A branch wins over a constant of the same name."""
    if text in available:
        return {text}
    names = {node.name for node in _walk(parse(text)) if isinstance(node, AST.Symbol)}
    for name in sorted(names):
        if name not in available and name not in CONSTANTS:
            raise unknown("branch", name, available, where)
    return {name for name in names if name in available}


def reads_lists(text: str) -> bool:
    """Whether the expression indexes or reduces a list."""
    reducers = {("sum", 1), ("length", 1), ("min", 1), ("max", 1)}
    return any(
        isinstance(node, AST.Matrix)
        or (isinstance(node, AST.Call) and (node.function, len(node.arguments)) in reducers)
        for node in _walk(parse(text))
    )


def evaluate(text: str, columns: Mapping[str, Any]) -> Any:
    """A number, or an array with one value or list per entry. An index past a list's end gives NaN."""
    try:
        with np.errstate(all="ignore"):
            return _double(columns[text]) if text in columns else _evaluate(parse(text), columns)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot evaluate '{text}': {str(error).splitlines()[0]}") from error


def _double(values: Any) -> Any:
    if not isinstance(values, ak.Array):
        return np.asarray(values, dtype=np.float64)
    values = ak.values_astype(values, np.float64)
    return ak.to_numpy(ak.fill_none(values, np.nan)) if values.ndim == 1 else values


def _evaluate(node: Any, columns: Mapping[str, Any]) -> Any:
    if isinstance(node, AST.Literal):
        return _double(float(str(node.value)))
    if isinstance(node, AST.Symbol):
        return _double(columns[node.name] if node.name in columns else CONSTANTS[node.name])
    values = [_evaluate(child, columns) for child in _children(node)]
    if isinstance(node, AST.Matrix):
        result = values[0]
        for index in node.indices:
            position = index.value  # type: ignore[attr-defined]
            result = _double(ak.firsts(_lists(result)[:, position : position + 1]))
        return result
    if any(value.ndim > 1 for value in values):
        # A number per entry broadcasts over that entry's list, which numpy would do the other way round.
        values = [value if value.ndim == 0 else ak.from_regular(value, axis=None) for value in values]
        values = [float(value) if value.ndim == 0 else value for value in values]
    function = FUNCTIONS[node.function, len(values)] if isinstance(node, AST.Call) else OPERATORS[node.operator]
    return _double(function(*values))
