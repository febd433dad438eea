"""The reader for either kind of unfolder, and what a layout adds to its settings."""

from collections.abc import Mapping
from typing import Any

from pyhf_neural.config.objects import Layout, ObjectSpec
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.jets import ObjectSide
from pyhf_neural.events.objects import resolve
from pyhf_neural.events.rows import Side
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.whole import EventSide, check_collections


def side_of(settings: UnfolderSettings, name: str) -> Side:
    """The level "truth" or "reco"."""
    return EventSide(settings, name) if settings.whole_events else ObjectSide(settings, name)


def _holds(sample: Sample, collection: Mapping[str, Any]) -> bool:
    try:
        specs = [resolve(ObjectSpec.parse(collection[level]), sample.branches) for level in ("truth", "reco")]
    except UserError:
        return False
    return sample.has(text for spec in specs for text in spec.expressions)


def _with_collections(settings: UnfolderSettings, layout: Layout, sample: Sample) -> dict[str, Any]:
    offered = layout.event_unfolding
    asked = {name: each.model_dump(exclude_unset=True) for name, each in settings.collections.items()}
    asked = asked or {name: {} for name, collection in offered.items() if _holds(sample, collection)}
    if not asked:
        raise UserError(
            "An event selection needs 'collections', or a layout whose truth and reco branches the files have. "
            "A per-object model takes truth_cut and reco_cut instead."
        )
    for name, own in asked.items():
        # A layout's cut belongs to the layout's own branches.
        for level in ("truth", "reco"):
            if level not in own:
                if name not in offered:
                    raise UserError(f"The collection '{name}' needs its '{level}' branches, or a layout that has them.")
                own |= {key: value for key, value in offered[name].items() if key.startswith(level)} | own
    return {"collections": asked}


def for_training(settings: UnfolderSettings, layout: Layout, sample: Sample) -> UnfolderSettings:
    """The settings, completed by the layout, with the branches named that `sample` has them in."""
    given = settings.model_dump(exclude_unset=True)
    given = given | _with_collections(settings, layout, sample) if settings.whole_events else layout.unfolding | given
    settings = side_of(UnfolderSettings.parse(given), "truth").resolved(sample).settings
    if not settings.smear or sample.has([f"{prefix}_pt" for prefix in settings.reco.prefix]):
        settings = side_of(settings, "reco").resolved(sample).settings
    check_collections(settings.collections)
    return settings
