"""The text of an expression as a tree. One grammar holds ROOT's spellings and those of uproot and cabinetry.

Where the two languages read the same text differently, the text is refused. Nothing here runs user code.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from pyhf_neural.errors import UserError

MAX_LENGTH = 10_000
# Trees are walked by recursion, a few frames a level, and Python allows 1,000 frames.
MAX_DEPTH = 200

# From the loosest binding to the tightest. The order is C's, which ROOT follows.
GRAMMAR = r"""
?start: choice
?choice: either | either "?" choice ":" choice -> choose
?either: both | either OR both -> binary
?both: negation | both AND negation -> binary
?negation: bit_or | NOT negation -> unary
?bit_or: bit_and | bit_or BIT_OR bit_and -> bitwise
?bit_and: comparison | bit_and BIT_AND comparison -> bitwise
?comparison: shift | comparison COMPARE shift -> compare
?shift: sum | shift SHIFT sum -> binary
?sum: product | sum SIGN product -> binary
?product: signed | product TIMES signed -> binary
?signed: power | (SIGN | INVERT) signed -> unary
?power: item | item POWER signed -> power
?item: NUMBER -> number
     | TEXT -> text
     | NAME -> name
     | QUOTED -> quoted
     | "(" choice ")" -> group
     | NAME "(" [argument ("," argument)*] ")" -> call
     | item "[" [subscript ("," subscript)*] "]" -> index
?argument: choice | NAME "=" signed -> keyword
?subscript: choice | [either] ":" [either] -> slice

OR.2: "||" | /or\b/
AND.2: "&&" | /and\b/
NOT.2: /not\b/
BIT_OR: "|"
BIT_AND: "&"
SHIFT.2: "<<" | ">>"
COMPARE: /[<>=!]=|[<>]/
SIGN: "+" | "-"
POWER.2: "**" | "^"
TIMES: /\/\/|[*\/%]/
INVERT: "!" | "~"
NUMBER: /0[xX][0-9a-fA-F]+|0[bB][01]+|([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
NAME: /@?[^\W\d]\w*((@?\.+|::(?=[^\W\d]))\w+)*\$?/
QUOTED: /`[^`]+`/
TEXT: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_SAME = {"and": "&&", "or": "||", "not": "!", "**": "^"}


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on other nodes. A name or a number has no arguments, and is held in `value`."""

    operation: str
    arguments: tuple["Node", ...]
    value: Any
    depth: int

    def walk(self) -> Iterator["Node"]:
        """Each distinct node of the tree, once."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (current := waiting.pop())
            waiting += [each for each in dict.fromkeys(current.arguments) if each not in seen]
            seen.update(current.arguments)


@lru_cache(maxsize=1 << 16, typed=True)
def node(operation: str, *arguments: Node, value: Any = None) -> Node:
    """Equal trees are one object, so that a part which several expressions share is evaluated once."""
    depth = 1 + max((each.depth for each in arguments), default=0)
    if depth > MAX_DEPTH:
        raise UserError(f"it is nested more than {MAX_DEPTH} deep.")
    return Node(operation, arguments, value, depth)


def number(value: float) -> Node:
    return node("constant", value=value)


def is_condition(tree: Node) -> bool:
    """Whether the tree is true or false, whatever the branches hold."""
    if tree.operation in {"group", "&", "|", "~"}:
        return all(is_condition(each) for each in tree.arguments)
    return tree.operation in {*COMPARISONS, "&&", "||", "!"}


class _Builder:
    """lark calls the method that a rule names, with what the rule matched."""

    def number(self, parts: list[Any]) -> Node:
        text = parts[0].lower()
        if not (text.isdigit() or text.startswith(("0x", "0b"))):
            return number(float(text))
        whole = int(text, 10 if text.isdigit() else 0) if len(text) <= 66 else 2**64
        return number(whole if whole < 2**64 else float(text if text.isdigit() else "inf"))

    def text(self, parts: list[Any]) -> Node:
        return node("constant", value=str(parts[0][1:-1]))

    def name(self, parts: list[Any]) -> Node:
        return node("name", value=str(parts[0]))

    def quoted(self, parts: list[Any]) -> Node:
        return node("name", value=str(parts[0][1:-1]))

    def group(self, parts: list[Any]) -> Node:
        return node("group", *parts)

    def choose(self, parts: list[Any]) -> Node:
        return node("where", *parts)

    def unary(self, parts: list[Any]) -> Node:
        sign, operand = str(parts[0]), parts[1]
        if sign == "+":
            return node("group", operand)
        return node("negative" if sign == "-" else _SAME.get(sign, sign), operand)

    def binary(self, parts: list[Any]) -> Node:
        left, sign, right = parts
        return node(_SAME.get(str(sign), str(sign)), left, right)

    def compare(self, parts: list[Any]) -> Node:
        if parts[0].operation in COMPARISONS:
            # ROOT reads 20 < x < 50 as (20 < x) < 50, which every event passes.
            raise UserError("it chains comparisons. Write a < x && x < b.")
        return self.binary(parts)

    def bitwise(self, parts: list[Any]) -> Node:
        left, sign, right = parts
        if any(side.operation in COMPARISONS for side in (left, right)) and not all(map(is_condition, (left, right))):
            raise UserError(
                f"ROOT and Python disagree on whether {sign} or the comparison comes first. "
                f"Add brackets, as in (flags {sign} 4) != 0."
            )
        return self.binary(parts)

    def power(self, parts: list[Any]) -> Node:
        left, sign, right = parts
        if right.operation == "^":
            raise UserError("ROOT and Python read a power of a power in opposite orders. Add brackets.")
        if sign == "^" and is_condition(left) and is_condition(right):
            raise UserError("^ is a power. For one condition or the other but not both, write !=.")
        return self.binary(parts)

    def keyword(self, parts: list[Any]) -> Node:
        return node("keyword", parts[1], value=str(parts[0]))

    def call(self, parts: list[Any]) -> Node:
        return node("call", *(each for each in parts[1:] if each is not None), value=str(parts[0]))

    def slice(self, parts: list[Any]) -> Node:
        return node("range", value=tuple(None if each is None else _whole(each) for each in parts))

    def index(self, parts: list[Any]) -> Node:
        result, *subscripts = (each for each in parts if each is not None)
        if len(subscripts) > 1:
            # In awkward's Jet_pt[:, 0], the first subscript runs over the events.
            first, *subscripts = subscripts
            if (first.operation, first.value) != ("range", (None, None)):
                raise UserError("the first of several subscripts runs over the events, so it must be ':'.")
            if any(each.operation == "range" for each in subscripts[:-1]):
                raise UserError("only the last subscript can be a range.")
        for subscript in subscripts:
            if subscript.operation == "range":
                result = node("slice", result, value=subscript.value)
            elif (position := _literal(subscript)) is not None:
                result = node("element", result, value=position)
            else:
                result = node("index", result, subscript)
        return result


def _literal(tree: Node) -> int | None:
    negative = tree.operation == "negative"
    tree = tree.arguments[0] if negative else tree
    if tree.operation != "constant" or not isinstance(tree.value, int) or tree.value >= 2**31:
        return None
    return -tree.value if negative else tree.value


def _whole(tree: Node) -> int:
    if (value := _literal(tree)) is None:
        raise UserError("the ends of a range must be whole numbers, as in Jet_pt[:2].")
    return value


@cache
def _parser() -> Any:
    # Building the parser takes a tenth of a second, which expressions that are only a branch's name never pay.
    import lark

    return lark.Lark(GRAMMAR, parser="lalr", transformer=_Builder())


@lru_cache(maxsize=4096)
def parse(text: str) -> Node:
    if text == "1":
        return number(1)
    if len(text) > MAX_LENGTH:
        raise UserError(f"An expression is longer than {MAX_LENGTH} characters.")
    from lark import UnexpectedInput

    try:
        return _parser().parse(text)
    except UserError as error:
        raise UserError(f"Cannot parse '{text[:200]}': {error}") from error
    except UnexpectedInput as error:
        ended = getattr(getattr(error, "token", None), "type", "") == "$END"
        rest = text[error.pos_in_stream :]
        cause = "it ends too early" if ended else f"'{rest[:20]}' is not expected there"
        hint = " To compare, write ==." if not ended and rest.startswith("=") else ""
        raise UserError(f"Cannot parse '{text[:200]}': {cause}.{hint}") from error
