"""Random expressions, each with its meaning as plain Python on one event. None stands for an absent object."""

import math
import operator
import random
from collections.abc import Callable
from typing import NamedTuple

CHOICE, OR, AND, COMPARISON, SUM, PRODUCT, SIGNED, ATOM = range(8)
COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
# Each function, and what ROOT gives where it has no result.
FUNCTIONS = {
    "abs": (abs, None),
    "fabs": (abs, None),
    "TMath::Abs": (abs, None),
    "sign": (lambda x: -1 if x < 0 else 1, None),
    "int": (math.trunc, None),
    "sq": (lambda x: x * x, None),
    "cos": (math.cos, None),
    "sqrt": (math.sqrt, lambda x: math.sqrt(-x)),
    "log": (math.log, lambda x: 0),
}


class Place(NamedTuple):
    event: dict
    jet: int | None = None
    in_condition: bool = False
    in_alt: bool = False


class Expression(NamedTuple):
    text: str
    binding: int
    meaning: Callable

    def at_least(self, binding):
        """Brackets only where the order of operations needs them, so that the order is tested too."""
        return self.text if self.binding >= binding else f"({self.text})"


def random_events(count, seed):
    rng, events = random.Random(seed), []
    for entry in range(count):
        jets = rng.choice([0, 0, 1, 2, 2, 3, 5])
        events.append(
            {
                "Entry$": entry,
                "nJet": jets,
                "Jet_pt": [rng.choice([0.5, 2, 3, 7.25, 30, 64]) for _ in range(jets)],
                "Jet_eta": [rng.choice([-2.5, -1.0, 0.0, 0.5, 2.0]) for _ in range(jets)],
                "Jet_tag": [rng.randrange(3) for _ in range(jets)],
                "x": rng.choice([-30, -1.5, 0.0, 1, 2, 25.5]),
                "flags": rng.randrange(8),
            }
        )
    return events


def computed(function, *operands, fallback=None):
    def meaning(place):
        values = [each.meaning(place) for each in operands]
        if None in values:
            return None
        if any(map(math.isnan, values)):
            return math.nan
        try:
            return function(*values)
        except (ValueError, ZeroDivisionError):
            return fallback(*values) if place.in_condition else math.nan

    return meaning


def decided(function, *operands):
    def meaning(place):
        values = [each.meaning(place._replace(in_condition=True)) for each in operands]
        return None if place.in_alt and None in values else function(*values)

    return meaning


class Generator:
    """With `like_root`, only spellings that TTreeFormula knows. `looping` is true inside Sum$ and its kin."""

    def __init__(self, seed, like_root=False):
        self.rng, self.like_root = random.Random(seed), like_root

    def any(self):
        return self.rng.choice([self.number, self.condition])(self.rng.randint(1, 4), False)

    def leaf(self, looping):
        pick = self.rng.choice
        kind = pick(["constant", "flat", "flat", "element", *["jet"] * 4 * looping])
        name, index, value = pick(["Jet_pt", "Jet_eta", "Jet_tag"]), pick([0, 0, 1, 2]), pick([0, 1, 2, 3, 0.5, 30])
        if kind == "constant":
            return Expression(str(value), ATOM, lambda _: value)
        if kind == "jet":
            return Expression(name, ATOM, lambda place: place.event[name][place.jet])
        if kind == "flat":
            flat = pick(["x", "x", "flags", "nJet", "Entry$"])
            return Expression(flat, ATOM, lambda place: place.event[flat])
        if not self.like_root and self.rng.random() < 0.3:
            return Expression(f"{name}[nJet - {index + 1}]", ATOM, lambda p: [*p.event[name][::-1], *[None] * 3][index])
        text = f"{name}[{index}]" if self.like_root else pick([f"{name}[{index}]", f"{name}[:, {index}]"])
        return Expression(text, ATOM, lambda place: [*place.event[name], *[None] * 3][index])

    def number(self, depth, looping):
        kinds = ["+", "-", "*", "/", "%", "^", "negative", "call", "extreme", "choice", "alt", "condition"]
        kind = self.rng.choice([*kinds, *["reduction"] * 4 * (not looping)]) if depth else "leaf"
        if kind in {"leaf", "reduction", "condition"}:
            return self.leaf(looping) if kind == "leaf" else getattr(self, kind)(depth - 1, looping)
        a, b = (self.number(self.rng.randrange(depth), looping) for _ in range(2))
        if kind in "+-*/":
            function = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}[kind]
            binding = SUM if kind in "+-" else PRODUCT
            text = f"{a.at_least(binding)} {kind} {b.at_least(binding + 1)}"
            return Expression(text, binding, computed(function, a, b, fallback=lambda *_: 0))
        if kind == "%":
            return Expression(f"({a.at_least(ATOM)} % 3)", ATOM, computed(lambda x: math.fmod(int(x), 3), a))
        if kind == "^":
            text = f"{a.at_least(ATOM)}{self.rng.choice(['^', '**'])}2"
            return Expression(text, SIGNED, computed(lambda x: x * x, a))
        if kind == "negative":
            return Expression(f"-{a.at_least(ATOM)}", SIGNED, computed(operator.neg, a))
        if kind == "call":
            name, (function, fallback) = self.rng.choice(list(FUNCTIONS.items()))
            return Expression(f"{name}({a.text})", ATOM, computed(function, a, fallback=fallback))
        if kind == "extreme":
            function = self.rng.choice([min, max])
            return Expression(f"{function.__name__}({a.text}, {b.text})", ATOM, computed(function, a, b))
        return self.alt(a, b, looping) if kind == "alt" else self.choice(self.condition(depth - 1, looping), a, b)

    def alt(self, a, b, looping):
        if self.like_root:
            b = Expression("7", ATOM, lambda _: 7)

        def meaning(place):
            value = a.meaning(place._replace(in_alt=True))
            return b.meaning(place) if value is None else value

        return Expression(f"Alt$({a.text}, {b.text})", ATOM, meaning)

    def choice(self, test, a, b):
        def meaning(place):
            truth = decided(bool, test)(place)
            return None if truth is None else (a if truth else b).meaning(place)

        if not self.like_root and self.rng.random() < 0.5:
            return Expression(f"where({test.text}, {a.text}, {b.text})", ATOM, meaning)
        return Expression(f"{test.at_least(OR)} ? {a.at_least(OR)} : {b.at_least(CHOICE)}", CHOICE, meaning)

    def reduction(self, depth, _):
        body, keep = self.number(depth, True), self.condition(0, True)
        # Adding a list that is 0 makes sure that the body is a list.
        text, kept = f"0 * Jet_pt + {body.at_least(PRODUCT)}", f"Jet_pt > 0 && {keep.at_least(COMPARISON)}"
        name, function = self.rng.choice([("Sum", sum), ("Max", max), ("Min", min), ("Length", len)])
        cut = self.rng.random() < 0.4 and (name in {"Max", "Min"} or not self.like_root)

        def meaning(place):
            places = [place._replace(jet=jet, in_alt=False) for jet in range(place.event["nJet"])]
            values = [body.meaning(each) for each in places if not cut or decided(bool, keep)(each)]
            values = [value for value in values if value is not None]
            return math.nan if any(map(math.isnan, values)) else function(values) if values else 0

        if cut and name in {"Max", "Min"}:
            return Expression(f"{name}If$({text}, {kept})", ATOM, meaning)
        return Expression(f"{name}$(({text})[{kept}])" if cut else f"{name}$({text})", ATOM, meaning)

    def condition(self, depth, looping):
        kind = self.rng.choice(["compare", "compare", "&&", "||", "!", "bits"]) if depth else "compare"
        if kind == "bits":
            bit = self.rng.choice([1, 2, 6])
            return Expression(f"(flags & {bit}) != 0", COMPARISON, lambda place: place.event["flags"] & bit != 0)
        if kind == "compare":
            a, b = (self.number(self.rng.randint(0, depth), looping) for _ in range(2))
            sign, function = self.rng.choice(list(COMPARE.items()))
            meaning = decided(lambda x, y: None not in (x, y) and function(x, y), a, b)
            return Expression(f"{a.at_least(SUM)} {sign} {b.at_least(SUM)}", COMPARISON, meaning)
        a, b = (self.rng.choice([self.condition] * 3 + [self.number])(depth - 1, looping) for _ in range(2))
        if kind == "!":
            return Expression(f"!{a.at_least(ATOM)}", SIGNED, decided(operator.not_, a))
        binding, function = (AND, all) if kind == "&&" else (OR, any)
        meaning = decided(lambda *values: function(values), a, b)
        if a.binding == b.binding == COMPARISON and self.rng.random() < 0.5:
            return Expression(f"(({a.text}) {kind[0]} ({b.text}))", ATOM, meaning)
        return Expression(f"{a.at_least(binding)} {kind} {b.at_least(binding + 1)}", binding, meaning)
