"""Where a file keeps its objects, by branch name or by the name of a layout."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml
from pydantic import Field, field_validator

from pyhf_neural.config.base import OneOrMany, Settings
from pyhf_neural.errors import about, unknown

KINEMATICS = ("pt", "px", "py", "pz", "eta", "phi", "mass", "e")


class ObjectSpec(Settings):
    """One collection. Each component is an expression, or a list of them for a flat ntuple's slots."""

    prefix: OneOrMany[str] = []
    """The start of the branches' names, such as `Jet` for `Jet_pt` or `Jet.PT`. A list names a flat ntuple's slots."""
    pt: OneOrMany[str] = []
    """The transverse momentum, where the prefix doesn't give it."""
    eta: OneOrMany[str] = []
    """The pseudorapidity. Without it or `pz`, it is 0."""
    phi: OneOrMany[str] = []
    """The azimuthal angle in radians, in any range."""
    mass: OneOrMany[str] = []
    """The mass, which may be a constant. Without it or `e`, it is 0."""
    e: OneOrMany[str] = []
    """The energy, which is used where there is no mass."""
    px: OneOrMany[str] = []
    """The momentum along x, which with `py` takes the place of `pt` and `phi`."""
    py: OneOrMany[str] = []
    """The momentum along y."""
    pz: OneOrMany[str] = []
    """The momentum along the beam, which goes with `px` and `py`."""
    extra: dict[str, OneOrMany[str]] = {}
    """More properties of each object: a list of suffixes such as `[btag]`, or expressions by name."""
    unit: Literal["GeV", "MeV"] = "GeV"
    """The unit of momenta and masses in the file."""
    missing: float = -99
    """The pT that marks an absent object, besides 0."""
    max: int | None = Field(default=None, ge=1, le=500)
    """How many of the hardest objects are used. By default, enough to keep 99.9% of the training events whole."""

    @field_validator("extra", mode="before")
    @classmethod
    def _extra_by_suffix(cls, extra: Any) -> Any:
        extra = [extra] if isinstance(extra, str) else extra
        return {str(name): [] for name in extra} if isinstance(extra, list | tuple) else extra

    @property
    def fields(self) -> dict[str, list[str]]:
        kinematics = {name: getattr(self, name) for name in KINEMATICS if getattr(self, name)}
        return kinematics | {f"extra:{name}": texts for name, texts in self.extra.items()}

    @property
    def expressions(self) -> list[str]:
        return [text for texts in self.fields.values() for text in texts]


class Layout(Settings):
    """Where a file format keeps its events, their weight and their objects."""

    tree: str | None = None
    """The tree that is read, if the file has it."""
    weight: str | None = None
    """The generator's weight, which simulation takes by default."""
    objects: dict[str, ObjectSpec] = {}
    """The collections, by name."""
    unfolding: dict[str, Any] = {}
    """The default settings for unfolding single objects."""
    event_unfolding: dict[str, Any] = {}
    """The default collections for unfolding whole events."""


@cache
def _layouts() -> dict[str, Layout]:
    content = yaml.safe_load(files(__package__).joinpath("layouts.yml").read_bytes())
    return {name: Layout.parse(layout) for name, layout in content.items()}


def generator_weights() -> list[str]:
    """The expressions under which the known layouts store the generator's weight."""
    return [layout.weight for layout in _layouts().values() if layout.weight]


def layout_of(name: str | None, objects: Mapping[str, Any] | None = None) -> Layout:
    """A named layout, or an empty one. `objects`, where given, take the place of the layout's."""
    if name is not None and name.lower() not in _layouts():
        raise unknown("layout", name, _layouts())
    layout = Layout() if name is None else _layouts()[name.lower()]
    with about("objects"):
        return layout.model_copy(update={"objects": Layout.parse({"objects": objects}).objects}) if objects else layout
