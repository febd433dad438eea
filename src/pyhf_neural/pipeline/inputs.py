"""An analysis file's sources as Samples."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pyhf_neural.config.analysis import Analysis, Region
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.sources import Source
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import Binning, make_axis
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sources import expand


def files_of(config: Any, *, missing_ok: bool = False) -> Iterator[Path]:
    """Every file that some part of an analysis names."""
    if isinstance(config, Path):
        with suppress(*[UserError] * missing_ok):
            yield from expand([config])
    elif isinstance(config, BaseModel):
        yield from files_of(dict(config), missing_ok=missing_ok)
    elif isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from files_of(item, missing_ok=missing_ok)


def simulated(analysis: Analysis, source: Source) -> Sample:
    """A simulated sample, scaled to the luminosity."""
    layout, settings = layout_of(analysis.layout), source.model_dump(include=set(Source.model_fields) - {"files"})
    settings |= {"tree": source.tree or analysis.tree or layout.tree, "weight": source.weight or layout.weight}
    settings["scale"] *= analysis.luminosity
    return Sample(source.files, **settings)


def observed(analysis: Analysis, source: Source) -> Sample:
    """Recorded data: neither the luminosity nor the layout's generator weight applies."""
    tree = analysis.tree or layout_of(analysis.layout).tree
    return simulated(Analysis(tree=tree), source)


def unscaled(analysis: Analysis) -> Analysis:
    """Training doesn't depend on the luminosity, so changing it must not retrain."""
    return analysis.model_copy(update={"luminosity": 1.0})


def binnings(regions: dict[str, Region], *limits: list[str]) -> dict[str, Binning]:
    """The regions that are in each of `limits`, where an empty one allows all."""
    return {
        name: Binning(make_axis(region.observable, region.bins), region.cut)
        for name, region in regions.items()
        if all(name in limit for limit in limits if limit)
    }
