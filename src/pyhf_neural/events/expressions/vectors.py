"""Four-vector functions, rewritten as arithmetic on the branches that they need.

No four-vector exists at run time. So only the needed branches are read, a variation of `Jet_pt` acts on
`mass(Jet[0] + Jet[1])`, and `pt(Jet[0])` is exactly the stored number. The definitions are those of the Particle
Data Group's review of kinematics, and the signs are those of ROOT's TLorentzVector.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from pyhf_neural.events.expressions.names import other_names
from pyhf_neural.events.expressions.syntax import Node, node, number

#: The suffixes under which files store each component, in order of preference.
SPELLINGS = {
    "pt": ("pt", "PT", "Pt", "pT", "met", "MET"),
    "eta": ("eta", "Eta", "ETA"),
    "phi": ("phi", "Phi", "PHI"),
    "mass": ("mass", "Mass", "MASS", "m", "M"),
    "e": ("e", "E", "energy", "Energy"),
    "px": ("px", "Px", "PX"),
    "py": ("py", "Py", "PY"),
    "pz": ("pz", "Pz", "PZ"),
}
SEPARATORS = ("_", ".", "")


def component_branches(prefix: str, available: Collection[str]) -> dict[str, str]:
    """The branch for each component that is stored under a prefix."""
    found = {}
    for component, spellings in SPELLINGS.items():
        if name := suffixed(prefix, spellings, available):
            found[component] = name
    return found


def suffixed(prefix: str, spellings: Collection[str], available: Collection[str]) -> str | None:
    """The first branch that is the prefix, in any format's spelling, with one of some suffixes."""
    names = (each + mark + suffix for each in other_names(prefix) for mark in SEPARATORS for suffix in spellings)
    return next((name for name in names if name in available), None)


@dataclass(frozen=True)
class FourVector:
    """The components that are known, as trees. The others follow from them, with 0 for a missing eta or mass."""

    known: dict[str, Node]

    def each(self, change: Callable[[Node], Node]) -> "FourVector":
        return FourVector({name: change(tree) for name, tree in self.known.items()})

    def cartesian(self) -> "FourVector":
        return FourVector({name: self.get(name) for name in ("px", "py", "pz", "e")})

    def combined(self, sign: str, other: "FourVector") -> "FourVector":
        return FourVector({name: node(sign, tree, other.get(name)) for name, tree in self.cartesian().known.items()})

    def get(self, name: str) -> Node:
        if name in self.known:
            return self.known[name]
        get = self.get
        match name:
            case "px" | "py":
                return node("*", get("pt"), node("cos" if name == "px" else "sin", get("phi")))
            case "pt":
                return node("hypot", get("px"), get("py"))
            case "phi":
                return node("arctan2", get("py"), get("px"))
            case "pz" if "eta" in self.known:
                return node("*", get("pt"), node("sinh", get("eta")))
            case "eta" if "pz" in self.known:
                return node("arcsinh", node("/", get("pz"), get("pt")))
            case "p":
                return node("sqrt", self._momentum_squared())
            case "e":
                return node("sqrt", node("+", self._momentum_squared(), node("square", get("mass"))))
            case "mass" if "e" in self.known:
                # Rounding can make the square slightly negative. The mass then is too, as in ROOT.
                squared = node("-", node("square", get("e")), self._momentum_squared())
                return node("copysign", node("sqrt", node("abs", squared)), squared)
            case "rapidity":
                return node("arctanh", node("/", get("pz"), get("e")))
        # A zero that is absent where the object is.
        return node("*", get("pt"), number(0))

    def _momentum_squared(self) -> Node:
        return node("+", node("square", self.get("pt")), node("square", self.get("pz")))


def stored_vector(components: dict[str, Node]) -> FourVector | None:
    """The four-vector of some stored components, or None if they don't make one."""
    polar = {"pt", "phi"} <= components.keys()
    if not polar and not {"px", "py"} <= components.keys():
        return None
    names = [*(("pt", "phi", "eta") if polar else ("px", "py", "pz")), "mass" if "mass" in components else "e"]
    if names[2] not in components and "e" in names:
        # An energy is of no use without the longitudinal momentum.
        names.remove("e")
    vector = FourVector({name: components[name] for name in names if name in components})
    return vector.each(lambda tree: node("unpadded", tree, components["pt"])) if polar else vector


def _delta_phi(first: FourVector, second: FourVector) -> Node:
    return node("wrap", node("-", first.get("phi"), second.get("phi")))


def _delta_eta(first: FourVector, second: FourVector) -> Node:
    return node("-", first.get("eta"), second.get("eta"))


def _delta_r(first: FourVector, second: FourVector) -> Node:
    return node("hypot", _delta_eta(first, second), _delta_phi(first, second))


def _transverse_mass(first: FourVector, second: FourVector) -> Node:
    """sqrt(2 pT1 pT2 (1 - cos(dphi))), the transverse mass of two massless particles."""
    opening = node("-", number(1), node("cos", _delta_phi(first, second)))
    return node("sqrt", node("*", node("*", node("*", number(2), first.get("pt")), second.get("pt")), opening))


def _component(name: str) -> Callable[[FourVector], Node]:
    return lambda vector: vector.get(name)


VECTOR_CALLS: dict[tuple[str, int], Callable[..., Node]] = {
    **{(name, 1): _component(name) for name in ("pt", "eta", "mass", "px", "py", "pz", "p", "rapidity")},
    ("phi", 1): lambda vector: node("wrap", vector.get("phi")),
    ("energy", 1): _component("e"),
    **{(name, 2): _delta_phi for name in ("dphi", "deltaphi")},
    **{(name, 2): _delta_eta for name in ("deta", "deltaeta")},
    **{(name, 2): _delta_r for name in ("dr", "deltar")},
    ("mt", 2): _transverse_mass,
}
