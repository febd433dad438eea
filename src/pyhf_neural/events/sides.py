"""The reader for either kind of unfolder."""

from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.events.jets import ObjectSide
from pyhf_neural.events.rows import Side
from pyhf_neural.events.whole import EventSide


def side_of(settings: UnfolderSettings, name: str) -> Side:
    """The level "truth" or "reco"."""
    return EventSide(settings, name) if settings.whole_events else ObjectSide(settings, name)
