"""An analysis file's sources as Samples, and its models as they are to be trained."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from pyhf_neural.config.analysis import Analysis, Side, Source, Systematic
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sources import expand

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter
    from pyhf_neural.unfold.unfolder import Unfolder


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


def alternative(analysis: Analysis, systematic: Systematic, side: Side) -> Sample | None:
    """What an alternative doesn't set, it takes from its nominal sample."""
    if side.alternative is None:
        return None
    nominal, own = analysis.simulations[systematic.sample], side.alternative.model_dump(exclude_unset=True)
    if nominal.sum_of_weights and "sum_of_weights" not in own:
        raise UserError(f"Sample '{systematic.sample}' has a sum_of_weights, so its alternative needs its own.")
    return simulated(analysis, nominal.model_copy(update=own))


def reweighter_settings(analysis: Analysis, systematic: Systematic) -> dict[str, Any]:
    settings = systematic.model_dump(include=set(ReweighterSettings.model_fields))
    # The DSNN never reads observables: for it they are only for closure.
    settings |= {"objects": analysis.objects, "observables": []} if systematic.method == "dsnn" else {}
    return settings | {"layout": analysis.layout, "seed": analysis.seed}


def train_reweighter(analysis: Analysis, systematic: Systematic, side: Side) -> "Reweighter":
    from pyhf_neural.reweight.reweighter import Reweighter

    target = alternative(analysis, systematic, side)
    if target is None:
        raise UserError("This systematic has no alternative sample to train on.")
    nominal = simulated(analysis, analysis.simulations[systematic.sample])
    return Reweighter(**reweighter_settings(analysis, systematic)).fit(nominal, target)


def unscaled(analysis: Analysis) -> Analysis:
    """Training doesn't depend on the luminosity, so changing it must not retrain."""
    return analysis.model_copy(update={"luminosity": 1.0})


def unfolder_inputs(analysis: Analysis) -> tuple[dict[str, Any], list[Sample]]:
    """The Unfolder's arguments and its processes. An entry that is only a pattern gives one process per file."""
    if not analysis.unfolding or not analysis.unfolding.train:
        raise UserError("The analysis file has no 'unfolding' section with files to 'train' on.")
    sources = []
    for source in analysis.unfolding.train:
        bare = source.model_fields_set == {"files"} and len(source.files) == 1
        sources += [Source(files=[path]) for path in expand([*source.files])] if bare else [source]
    settings = analysis.unfolding.model_dump(include=set(UnfolderSettings.model_fields), exclude_unset=True)
    return settings | {"layout": analysis.layout, "seed": analysis.seed}, [
        simulated(unscaled(analysis), each) for each in sources
    ]


def train_unfolder(analysis: Analysis) -> "Unfolder":
    from pyhf_neural.unfold.unfolder import Unfolder

    settings, processes = unfolder_inputs(analysis)
    return Unfolder(**settings).fit(*processes)
