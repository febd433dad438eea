"""From a parsed tree to one that can be evaluated: names become branches, and calls become operations."""

from collections.abc import Collection, Iterator, Mapping

from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events.expressions.functions import CALLS, CONSTANT_CALLS, CONSTANTS, NAMESPACES, REDUCTIONS
from pyhf_neural.events.expressions.names import find_branch
from pyhf_neural.events.expressions.syntax import Node, node, number, parse
from pyhf_neural.events.expressions.vectors import VECTOR_CALLS, FourVector, component_branches, stored_vector

#: Replacements of branches by expressions. Each later one also acts on the expressions of the earlier ones.
Substitutions = tuple[Mapping[str, str], ...]

COUNTERS = ("Entry$", "LocalEntry$", "Entries$")
SUBSCRIPTS = ("element", "slice", "index")


def function_name(call: Node) -> str:
    name = call.value.lower()
    return next((name.removeprefix(space) for space in NAMESPACES if name.startswith(space)), name)


class Binder:
    """Binds expressions to the branches that are `available` in the file called `where`."""

    def __init__(self, available: Collection[str], where: str, substitutions: Substitutions = ()) -> None:
        self.available, self.where, self.substitutions = available, where, substitutions

    def bind(self, text: str) -> Node:
        # A column may be called anything, even "m(jj)".
        branch = find_branch(text, self.available)
        return self._branch(branch) if branch else self._number(parse(text), None)

    def _branch(self, name: str) -> Node:
        for done, replacements in enumerate(self.substitutions, start=1):
            for old, new in replacements.items():
                if find_branch(old, self.available) == name:
                    return Binder(self.available, self.where, self.substitutions[done:]).bind(new)
        return node("branch", value=name)

    def _name(self, name: str, iteration: Node | None) -> Node:
        if branch := find_branch(name, self.available):
            return self._branch(branch)
        if name in CONSTANTS:
            return number(CONSTANTS[name])
        if name in COUNTERS:
            return node("counter", value=name)
        if name == "Iteration$":
            if iteration is None:
                raise UserError("Iteration$ needs a list to count through, as in Sum$(Jet_pt * (Iteration$ < 2)).")
            return iteration
        if self._stored(name):
            raise UserError(f"'{name}' is a four-vector. Take a number from it, as in pt({name}[0]).")
        raise unknown("branch", name, self.available, self.where)

    def _number(self, tree: Node, iteration: Node | None) -> Node:
        if tree.operation == "name":
            return self._name(tree.value, iteration)
        if tree.operation == "group":
            return self._number(tree.arguments[0], iteration)
        if tree.operation == "call":
            return self._call(tree, iteration)
        if not tree.arguments:
            return tree
        return node(tree.operation, *[self._number(each, iteration) for each in tree.arguments], value=tree.value)

    def _call(self, call: Node, iteration: Node | None) -> Node:
        name, arguments = function_name(call), _without_axis(call)
        owner, _, method = call.value.replace("@", "").rpartition(".")
        if owner and (method, len(arguments)) == ("size", 0):
            return node("length", self._counted(node("name", value=owner), None))
        if owner and (method, len(arguments)) == ("at", 1):
            return self._number(node("index", node("name", value=owner), *arguments), iteration)
        if name == "get" and len(arguments) == 1 and arguments[0].operation == "constant":
            return self._name(str(arguments[0].value), iteration)
        if name in CONSTANT_CALLS and not arguments:
            return number(CONSTANT_CALLS[name])
        if (name, len(arguments)) in VECTOR_CALLS:
            return VECTOR_CALLS[name, len(arguments)](*(self._vector(each) for each in arguments))
        if (name, len(arguments)) not in CALLS:
            raise _unknown_call(call.value, name, len(arguments))
        operation = CALLS[name, len(arguments)]
        if operation in REDUCTIONS:
            return self._reduction(operation, arguments)
        namespace = call.value.lower().removesuffix(name)
        if operation == "sign" and namespace in {"np.", "numpy."}:
            operation = "signum"
        # TMath::Sqrt and np.sqrt have no fallback for a negative number, where ROOT's plain sqrt has one.
        return node(operation, *[self._number(each, iteration) for each in arguments], value=namespace or None)

    def _reduction(self, operation: str, arguments: list[Node]) -> Node:
        iteration = None
        if any(each.value == "Iteration$" for argument in arguments for each in argument.walk()):
            names = [name for argument in arguments for name in _looped_names(argument)]
            lists = [self._branch(found) for name in names if (found := find_branch(name, self.available))]
            iteration = node("iteration", *lists) if lists else None
        if operation == "length":
            return node(operation, self._counted(arguments[0], iteration))
        values = [self._number(each, iteration) for each in arguments]
        return node(operation, node("only", *values) if len(values) > 1 else values[0])

    def _counted(self, tree: Node, iteration: Node | None) -> Node:
        """What Length$ counts: a list of numbers, or a collection of objects."""
        base = tree
        while base.operation in SUBSCRIPTS:
            base = base.arguments[0]
        if base.operation == "name" and not find_branch(base.value, self.available) and self._stored(base.value):
            return self._vector(tree).get("pt")
        return self._number(tree, iteration)

    def _stored(self, prefix: str) -> FourVector | None:
        names = component_branches(prefix, self.available)
        return stored_vector({component: self._branch(name) for component, name in names.items()})

    def _vector(self, tree: Node) -> FourVector:
        operation, arguments = tree.operation, tree.arguments
        if operation == "name":
            if vector := self._stored(tree.value):
                return vector
            missing = "phi" if "pt" in component_branches(tree.value, self.available) else "pt"
            raise unknown("branch", f"{tree.value}_{missing}", self.available, self.where)
        if operation == "group":
            return self._vector(arguments[0])
        if operation in SUBSCRIPTS:
            index = [self._number(each, None) for each in arguments[1:]]
            return self._vector(arguments[0]).each(lambda part: node(operation, part, *index, value=tree.value))
        if operation in {"+", "-"}:
            return self._vector(arguments[0]).combined(operation, self._vector(arguments[1]))
        if operation == "call" and CALLS.get((function_name(tree), len(_without_axis(tree)))) == "sum":
            return self._vector(arguments[0]).cartesian().each(lambda part: node("sum", part))
        raise UserError("A four-vector is a prefix such as Jet[0] or MET, a sum of those, or Sum$ of a collection.")


def _without_axis(call: Node) -> list[Node]:
    """A call's arguments. awkward's axis=1 and axis=-1 both mean the list of each event."""
    for each in call.arguments:
        if each.operation == "keyword":
            axis = each.arguments[0].arguments[0] if each.arguments[0].operation == "negative" else each.arguments[0]
            if (each.value, axis.value) != ("axis", 1):
                raise UserError(f"The only keyword that {call.value} takes is axis=1.")
    return [each for each in call.arguments if each.operation != "keyword"]


def _looped_names(tree: Node) -> Iterator[str]:
    """The names whose elements a reduction runs over: those neither indexed nor inside another reduction."""
    if tree.operation == "name":
        yield tree.value
    elif tree.operation not in SUBSCRIPTS and not is_reduction(tree):
        for each in tree.arguments:
            yield from _looped_names(each)


def is_reduction(tree: Node) -> bool:
    if tree.operation != "call":
        return False
    return tree.value.endswith(".size") or CALLS.get((function_name(tree), len(_without_axis(tree)))) in REDUCTIONS


def _unknown_call(written: str, name: str, count: int) -> UserError:
    known = [*CALLS, *VECTOR_CALLS]
    if counts := sorted({str(wanted) for each, wanted in known if each == name}):
        return UserError(f"{written} takes {' or '.join(counts)} argument(s), not {count}.")
    return unknown("function", written, [each for each, _ in known])
