"""Cuts, weights and observables, in the syntax of ROOT's TTree::Draw or of uproot and cabinetry.

`syntax` parses the text, `binding` ties its names to branches, and `evaluation` computes it with a fixed table of
numpy functions, so an expression can't run code. docs/reference/expressions.md states the rules.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pyhf_neural.errors import UserError
from pyhf_neural.events.expressions.binding import COUNTERS, SUBSCRIPTS, Binder, Substitutions, is_reduction
from pyhf_neural.events.expressions.evaluation import Evaluator
from pyhf_neural.events.expressions.syntax import Node, is_condition, parse
from pyhf_neural.events.expressions.values import Values

__all__ = ["both", "branches", "branches_of", "compute", "evaluate", "parse", "reads_lists"]


def branches(text: str, available: Collection[str], where: str, substitutions: Substitutions = ()) -> set[str]:
    """The branches that an expression reads. A branch wins over a constant of the same name."""
    return branches_of(Binder(available, where, substitutions).bind(text))


def branches_of(tree: Node) -> set[str]:
    return {each.value for each in tree.walk() if each.operation == "branch"}


def reads_lists(text: str) -> bool:
    """Whether the expression indexes or reduces a list."""
    return any(each.operation in SUBSCRIPTS or is_reduction(each) for each in parse(text).walk())


def both(first: str | None, second: str | None) -> str | None:
    """The cut that both cuts pass. A weight that is written into either is still noticed."""
    if not (first and second):
        return first or second
    return " && ".join(f"({cut})" if is_condition(parse(cut)) else f"passes({cut})" for cut in (first, second))


def compute(evaluator: Evaluator, tree: Node, text: str) -> Values:
    try:
        with np.errstate(all="ignore"):
            return evaluator(tree)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot evaluate '{text[:200]}': {str(error).splitlines()[0]}") from error


def evaluate(text: str, columns: Mapping[str, Any]) -> Any:
    """A number, or an array with one value or list per entry. What is absent or undefined is not finite."""
    tree = Binder(columns, "").bind(text)
    size = len(columns[next(iter(branches_of(tree) or columns))]) if columns else 1
    evaluator = Evaluator(columns, size, dict.fromkeys(COUNTERS, 0) | {"Entries$": size})
    return compute(evaluator, tree, text).exported()
