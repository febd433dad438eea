"""The backgrounds and detector variations of a measurement, as a user gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyhf_neural.errors import UserError


@dataclass(frozen=True)
class Background:
    """A sample to subtract from the data, with its uncertainties.

    Parameters
    ----------
    events
        Files, arrays or a `Sample` with the reco branches. Its weights add up to its expected number of events.
    normsys
        Uncertainties of its rate, as ``{name: (down, up)}``.
    variations
        By name, the varied sample, or a pair ``(down, up)``. A name that a detector variation has too moves with it.
    data_driven
        Whether it comes from data, so that the luminosity doesn't scale it.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> wjets = pn.Background("wjets.root", normsys={"Wjets_rate": (0.85, 1.15)})
    """

    events: Any
    normsys: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    variations: Mapping[str, Any] = field(default_factory=dict)
    data_driven: bool = False

    def __post_init__(self) -> None:
        for name, pair in self.normsys.items():
            if sum(0 < each < float("inf") for each in pair) != 2:
                raise UserError(f"The rate '{name}' needs two positive factors, such as (0.85, 1.15), not {pair}.")


@dataclass(frozen=True)
class DetectorVariation:
    """A simulation with one property of the detector one standard deviation up, and down.

    Parameters
    ----------
    nominal
        The simulation as it is, with truth and reco branches. It is reweighted at truth level to look like the data,
        so it may be any process that covers their phase space.
    up, down
        The same process under the variation, normalised like `nominal`. Without `down`, `up` is mirrored. Copies from
        `Sample.substituted` or `Sample.times` are best, since their statistical noise cancels.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> simulation = pn.Sample({"true_x": [1.0, 2.0], "reco_x": [1.1, 1.8]})
    >>> scale = pn.DetectorVariation(simulation, up=simulation.substituted({"reco_x": "1.02 * reco_x"}))
    """

    nominal: Any
    up: Any
    down: Any = None


def named_backgrounds(background: Any) -> dict[str, Background]:
    """From a dict by name, a list, or one sample."""
    if isinstance(background, Mapping) and all(map(_is_sample, background.values())):
        named = dict(background)
    else:
        listed = background if isinstance(background, Sequence) and not isinstance(background, str) else [background]
        named = {f"background_{index}": each for index, each in enumerate(listed, start=1)}
    return {name: each if isinstance(each, Background) else Background(each) for name, each in named.items()}


def _is_sample(thing: Any) -> bool:
    """As opposed to a column of a dict of arrays."""
    return getattr(thing, "ndim", 0) == 0 or bool(getattr(thing, "fields", None)) or hasattr(thing, "columns")
