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
    pt: OneOrMany[str] = []
    eta: OneOrMany[str] = []
    phi: OneOrMany[str] = []
    mass: OneOrMany[str] = []
    e: OneOrMany[str] = []
    px: OneOrMany[str] = []
    py: OneOrMany[str] = []
    pz: OneOrMany[str] = []
    extra: dict[str, OneOrMany[str]] = {}
    unit: Literal["GeV", "MeV"] = "GeV"
    missing: float = -99
    max: int | None = Field(default=None, ge=1, le=500)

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
    tree: str | None = None
    weight: str | None = None
    objects: dict[str, ObjectSpec] = {}
    unfolding: dict[str, Any] = {}
    event_unfolding: dict[str, Any] = {}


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
