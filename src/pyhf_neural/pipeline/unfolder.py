"""An analysis file's unfolder, as it is to be trained."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.sources import Source
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.locations import locate
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sides import for_training, side_of
from pyhf_neural.pipeline.inputs import HEAD, simulated, unscaled

if TYPE_CHECKING:
    from pyhf_neural.unfold.unfolder import Unfolder


def unfolder_inputs(analysis: Analysis) -> tuple[dict[str, Any], list[Sample]]:
    """The Unfolder's arguments and its processes. An entry that is only a pattern gives one process per file."""
    if not analysis.unfolding or not analysis.unfolding.train:
        raise UserError("The analysis file has no 'unfolding' section with files to 'train' on.")
    sources = []
    for source in analysis.unfolding.train:
        bare = source.model_fields_set == {"files"} and len(source.files) == 1
        sources += [Source(files=[path], tree=tree) for path, tree in locate([*source.files])] if bare else [source]
    settings = analysis.unfolding.model_dump(include=set(UnfolderSettings.model_fields), exclude_unset=True)
    return settings | {"layout": analysis.layout, "seed": analysis.seed}, [
        simulated(unscaled(analysis), each) for each in sources
    ]


def training_settings(analysis: Analysis) -> UnfolderSettings:
    """The settings with the layout's branches, as the training will use them. This needs no torch."""
    arguments, processes = unfolder_inputs(analysis)
    given = {key: value for key, value in arguments.items() if key in UnfolderSettings.model_fields}
    return for_training(UnfolderSettings.parse(given), layout_of(analysis.layout), processes[0])


def _try_reading(analysis: Analysis, process: Sample) -> None:
    settings = training_settings(analysis)
    for level in ("truth",) if settings.smear else ("truth", "reco"):
        list(side_of(settings, level).stream(process.head(HEAD), len, label="Checking"))


def checks(analysis: Analysis) -> Iterator[tuple[str, Callable[[], object]]]:
    """For each training process, a trial of its branches, cuts and selection on the first entries."""
    if analysis.unfolding and analysis.unfolding.train:
        for process in unfolder_inputs(analysis)[1]:
            yield f"the unfolder's training on {process}", partial(_try_reading, analysis, process)


def train_unfolder(analysis: Analysis) -> "Unfolder":
    from pyhf_neural.unfold.unfolder import Unfolder

    settings, processes = unfolder_inputs(analysis)
    return Unfolder(**settings).fit(*processes)
