"""The regions of an analysis file."""

from typing import Self

from pydantic import model_validator

from pyhf_neural.aliases import Json
from pyhf_neural.config.base import Settings
from pyhf_neural.config.binning import Edges

SELECTION = {"observable", "bins", "cut", "overflow", "underflow"}


class Region(Settings):
    """A histogram of selected events, which becomes a channel of the workspace."""

    observable: str | None = None
    """An expression with one value per event. A region without one only says how a channel of your own workspace is
    blinded, fitted and drawn."""
    bins: Edges | None = None
    """A list of edges, or `{start, stop, count}` with an optional `log: true`. A bin includes its lower edge."""
    cut: str | None = None
    """An expression that selects the events."""
    overflow: bool = False
    """Adds the events above the last edge to the last bin. Otherwise they are left out."""
    underflow: bool = False
    """Adds the events below the first edge to the first bin. Otherwise they are left out."""
    blind: bool = False
    """Drops the recorded events of this region as they are read. Results are then expected ones."""
    validation: bool = False
    """Shows the region before and after the fit, but leaves it out of the likelihood."""
    label: str | None = None
    """The axis' label, if not the observable. Text between `$` signs is mathematics."""
    unit: str | None = None
    """The observable's unit, such as `GeV`."""
    log: bool = False
    """Draws the yields on a logarithmic axis."""

    @model_validator(mode="after")
    def _can_be_filled(self) -> Self:
        if (self.observable or self.cut) and not (self.observable and self.bins):
            raise ValueError("give both an observable and bins")
        return self

    @property
    def selection(self) -> Json:
        """The settings that decide which bin an event is in."""
        return self.model_dump(include=SELECTION)
