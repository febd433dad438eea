"""The values of features. Tables here are (features, events), so that each step works on long contiguous rows."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.reweight.arrays import Values, beside, cast, library
from pyhf_neural.reweight.features.catalogue import FeatureSpec
from pyhf_neural.reweight.slots import ABSENT, Slots

# These go under the logarithms, so that a massless object or a balanced event doesn't amplify rounding errors.
SMALLEST_GEV, SMALLEST_DR, SMALLEST_MASS_PER_PT = 1.0, 0.1, 0.02
TINY = 1e-4  # In GeV. It avoids 0 / 0 in empty slots. ONNX's optimiser would drop a much smaller term.
LOGARITHMIC = {"pt", "scalar pt", "mass", "mass of hardest", "mass/pt", "dR"}


class Momenta:
    """A block's objects, each quantity (slots, events) and computed on first use. Empty slots are all 0."""

    def __init__(self, columns: Values, slots: int, width: int, aimed: Array) -> None:
        self.xp, self.columns, self.aimed = library(columns), columns, aimed
        self.pt, self.eta, self.phi, self.mass = (columns[i : slots * width : width] for i in range(4))

    def summed(self, members: Array, values: Values) -> Values:
        return beside(values, members) @ values

    # An invariant mass is a difference of large numbers, hence double precision.
    @cached_property
    def px(self) -> Values:
        return cast(self.pt * self.xp.cos(self.phi), "float64")

    @cached_property
    def py(self) -> Values:
        return cast(self.pt * self.xp.sin(self.phi), "float64")

    @cached_property
    def pz(self) -> Values:
        growth = self.xp.exp(self.eta)
        return cast(self.pt * (growth - 1 / growth) * 0.5, "float64")

    @cached_property
    def energies(self) -> Values:
        """Each slot's energy, followed by each slot's transverse energy."""
        transverse2 = self.px * self.px + self.py * self.py + cast(self.mass * self.mass, "float64")
        return self.xp.sqrt(self.xp.concatenate([transverse2 + self.pz * self.pz, transverse2]))

    @cached_property
    def azimuths(self) -> Values:
        """phi of each slot, followed by that of each sum in `aimed`."""
        x, y = (cast(self.summed(self.aimed[0], each), "float32") for each in (self.px, self.py))
        return self.xp.concatenate([self.phi, self.xp.arctan2(y, x)])

    @cached_property
    def rapidities(self) -> Values:
        """eta of each slot, followed by the rapidity of the visible part of each sum in `aimed`."""
        energy, pz = (self.summed(self.aimed[1], each) for each in (self.energies[: len(self.pz)], self.pz))
        # The tiny term makes an empty sum's rapidity 0.
        ratio = cast(energy + pz + TINY, "float32") / cast(energy - pz + TINY, "float32")
        return self.xp.concatenate([self.eta, 0.5 * self.xp.log(ratio)])


Formula = Callable[[Momenta], Values]


def _log_pt(members: Array, m: Momenta) -> Values:
    x, y = (cast(m.summed(members, each), "float32") for each in (m.px, m.py))
    return 0.5 * m.xp.log(x * x + y * y + SMALLEST_GEV**2)


def _log_mass(members: Array, longitudinal: Array, energies: Array, m: Momenta) -> Values:
    mass2 = m.summed(energies, m.energies)
    mass2 = mass2 * mass2
    for which, component in ((members, m.px), (members, m.py), (longitudinal, m.pz)):
        mass2 -= m.xp.square(m.summed(which, component))
    return 0.5 * m.xp.log(m.xp.abs(cast(mass2, "float32")) + SMALLEST_GEV**2)


def _mass_of_hardest(groups: list[tuple[Array, Formula]], m: Momenta) -> Values:
    found = []
    for members, mass_of in groups:
        complete = m.summed(members.astype(np.float32), cast(m.pt <= 0, "float32")) == 0
        pt2 = (m.xp.square(m.summed(members, m.px)) + m.xp.square(m.summed(members, m.py))) * complete
        masses, best = mass_of(m), pt2[0]
        mass = masses[0]
        for row in range(1, len(members)):
            mass, best = m.xp.where(pt2[row] > best, masses[row], mass), m.xp.maximum(pt2[row], best)
        found.append(mass)
    return m.xp.stack(found)


def _dphi(first: Array, second: Array, m: Momenta) -> Values:
    return math.pi - m.xp.abs(math.pi - m.xp.abs(m.azimuths[first] - m.azimuths[second]))


def _deta(first: Array, second: Array, m: Momenta) -> Values:
    return m.xp.abs(m.rapidities[first] - m.rapidities[second])


def _log_dr(first: Array, second: Array, m: Momenta) -> Values:
    return 0.5 * m.xp.log(m.xp.square(_dphi(first, second, m)) + m.xp.square(_deta(first, second, m)) + SMALLEST_DR**2)


def _log_scalar_pt(members: Array, m: Momenta) -> Values:
    return m.xp.log(m.summed(members.astype(np.float32), m.pt) + SMALLEST_GEV)


def _level(rows: Array, levels: Array, m: Momenta) -> Values:
    return cast(m.columns[rows] == beside(m.columns, levels), "float32")


def _column(rows: Array, m: Momenta) -> Values:
    return m.columns[rows]


def _own(kind: str, rows: Array, m: Momenta) -> Values:
    match kind:
        case "present":
            return cast(m.pt[rows] > 0, "float32")
        case "eta":
            return m.eta[rows]
        case "abs eta":
            return m.xp.abs(m.rapidities[rows])
        case "cos phi":
            return m.xp.cos(m.phi[rows])
        case "sin phi":
            return m.xp.sin(m.phi[rows])
    return m.xp.log(m.mass[rows] / (m.pt[rows] + TINY) + SMALLEST_MASS_PER_PT)


class Kinematics:
    """Computes a list of features, and no others, from a table of inputs (events, slots * columns + observables).

    Momenta, masses and dR come as logarithms. A sum that includes an object without eta, such as the missing
    momentum, has its transverse mass.
    """

    def __init__(self, slots: Slots, features: Sequence[FeatureSpec]) -> None:
        self.features, self.count, self.width = list(features), len(slots.owners), slots.width
        self.has_eta = np.array([owner.has_eta for owner, _ in slots.owners], dtype=bool)
        angular = (body for each in features if each.kind in {"dphi", "deta", "dR", "abs eta"} for body in each.bodies)
        aimed = list(dict.fromkeys(body.slots for body in angular if len(body.slots) > 1)) or [()]
        self.aimed = np.array([self._members(aimed), self._members(aimed) * self.has_eta])
        self.rows = {group: row for row, group in enumerate([*((slot,) for slot in range(self.count)), *aimed])}
        self.formulas = [self._formula(kind, list(run)) for kind, run in groupby(features, lambda each: each.kind)]

        # Many features exist for the same events, so each distinct condition is evaluated once.
        flat = [self.count * self.width + each.column for each in features if each.kind == "observable"]
        needs = [each.needs for each in features]
        conditions = list(dict.fromkeys(needs))
        self.flat, self.needed = np.array(flat, dtype=int), self._members(conditions).astype(np.float32)
        self.condition = np.array([conditions.index(each) for each in needs], dtype=int)
        self.condition[[each.kind == "observable" for each in features]] = len(conditions) + np.arange(len(flat))

    def _members(self, groups: Sequence[frozenset[int] | tuple[int, ...]]) -> Array:
        table = [[slot in group for slot in range(self.count)] for group in groups]
        return np.array(table, dtype=float).reshape(len(groups), self.count)

    def _mass(self, members: Array) -> Formula:
        whole = ~(members * ~self.has_eta).any(axis=1, keepdims=True)
        return partial(_log_mass, members, members * whole, np.hstack([members * whole, members * ~whole]))

    def _formula(self, kind: str, run: list[FeatureSpec]) -> Formula:
        """What computes some features of one kind, all at once."""
        columns = np.array([each.column for each in run])
        if kind == "observable":
            return partial(_column, self.count * self.width + columns)
        if kind == "mass of hardest":
            candidates = [self._members([body.slots for body in each.bodies]) for each in run]
            return partial(_mass_of_hardest, [(members, self._mass(members)) for members in candidates])
        first = [each.bodies[0] for each in run]
        members = self._members([body.slots for body in first])
        if kind in {"pt", "scalar pt"}:
            return partial(_log_pt if kind == "pt" else _log_scalar_pt, members)
        if kind == "mass":
            return self._mass(members)
        rows = np.array([self.rows[body.slots] for body in first])
        if kind in {"dphi", "deta", "dR"}:
            second = np.array([self.rows[each.bodies[1].slots] for each in run])
            return partial({"dphi": _dphi, "deta": _deta, "dR": _log_dr}[kind], rows, second)
        if kind == "level":
            return partial(_level, rows * self.width + columns, np.array([[each.level] for each in run], np.float32))
        return partial(_column, rows * self.width + columns) if kind == "extra" else partial(_own, kind, rows)

    def __call__(self, table: Values) -> tuple[Values, Values]:
        """The features, and 1 or 0 for whether an event has each. Both are (features, events), in single precision."""
        xp = library(table)
        columns = np.ascontiguousarray(table.T) if xp is np else table.T
        momenta = Momenta(columns, self.count, self.width, self.aimed)
        if self.count:
            exists = [momenta.summed(self.needed, cast(momenta.pt <= 0, "float32")) == 0]
        else:
            exists = [columns[:1] == columns[:1]]
        exists += [columns[self.flat] != ABSENT] if len(self.flat) else []
        values = xp.concatenate([formula(momenta) for formula in self.formulas])
        return values, cast(xp.concatenate(exists), "float32")[self.condition]
