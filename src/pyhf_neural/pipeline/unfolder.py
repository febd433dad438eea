"""An analysis file's unfolder, as it is to be trained."""

from typing import TYPE_CHECKING, Any

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.sources import Source
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sources import expand
from pyhf_neural.pipeline.inputs import simulated, unscaled

if TYPE_CHECKING:
    from pyhf_neural.unfold.unfolder import Unfolder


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
