"""Simulated events to a table, and what the first look at them settles: margins and numbers of slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import Collection, Margin, UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.events.whole import COUNTED, ETA, PT, Content, EventSide, is_transverse, ordered
from pyhf_neural.unfold.table import Simulation

# A jet's pT is resolved to about 20% near its threshold, so few cross it from below 2/3 of it.
PT_MARGIN, ETA_MARGIN = 2 / 3, 0.3
# Room for events that are busier than any in the training.
SPARE_SLOTS = 2


@dataclass(frozen=True)
class Batch:
    """The events of one chunk that pass at least one level, and which truth collections are stored as lists."""

    truth: Content
    reco: Content
    passes_truth: Array
    passes_reco: Array
    weight: Array
    event: Array
    listed: dict[str, bool]


def _batch(settings: UnfolderSettings, chunk: Chunk) -> Batch:
    side = EventSide(settings, "truth")
    (truth, passes_truth), (reco, passes_reco) = side.content(chunk), EventSide(settings, "reco").content(chunk)
    # Where a level has no features, the event fails that level, and the other level's stand in.
    truth.features[:] = np.where(np.isnan(truth.features), reco.features, truth.features)
    reco.features[:] = np.where(np.isnan(reco.features), truth.features, reco.features)
    listed = {name: chunk.raw(spec.expressions[0]).ndim > 1 for name, spec in side.specs.items()}
    kept = passes_truth | passes_reco
    return Batch(
        truth[kept], reco[kept], passes_truth[kept], passes_reco[kept], chunk.weight[kept], chunk.row[kept], listed
    )


def _batches(sample: Sample, settings: UnfolderSettings) -> list[Batch]:
    wanted = [text for level in ("truth", "reco") for text in EventSide(settings, level).wanted(sample)]
    batches = [each for each in sample.map(partial(_batch, settings), wanted, label="Reading") if len(each.weight)]
    if not batches:
        raise UserError(f"{sample} has no event that passes the selection at either level.")
    return batches


def _table(batches: Sequence[Batch], settings: UnfolderSettings) -> Simulation:
    truth, reco = EventSide(settings, "truth"), EventSide(settings, "reco")
    parts = [
        Simulation.of(truth.pack(b.truth), reco.pack(b.reco), b.passes_truth, b.passes_reco, b.weight, b.event)
        for b in batches
    ]
    return Simulation.concatenate(parts).by_event()


def _margin(blocks: Sequence[Array], name: str) -> Margin:
    """A little beyond the objects that pass the cut, but no further than the files reach."""
    stored = np.concatenate([block[block[..., PT] > 0] for block in blocks])
    counted = stored[stored[:, COUNTED] > 0]
    if not len(counted):
        raise UserError(f"No reco object of the collection '{name}' passes its cut in a selected event.")
    return Margin(
        pt=float(max(PT_MARGIN * counted[:, PT].min(), stored[:, PT].min())),
        eta=float(min(abs(counted[:, ETA]).max() + ETA_MARGIN, abs(stored[:, ETA]).max())),
    )


def _settled(name: str, collection: Collection, batches: Sequence[Batch]) -> Collection:
    """Drops the batches' objects beyond the margin, in place."""
    found: dict[str, object] = {"listed": batches[0].listed[name]}
    if is_transverse(collection.reco):
        slots = 1
    else:
        found["margin"] = margin = collection.margin or _margin([each.reco.objects[name] for each in batches], name)
        blocks = [content.objects[name] for each in batches for content in (each.truth, each.reco)]
        for block in blocks:
            near = (block[..., PT] >= margin.pt) & (abs(block[..., ETA]) <= margin.eta)
            block[~near & (block[..., COUNTED] == 0)] = 0
            block[:] = ordered(block)
        slots = SPARE_SLOTS + max(int((block[..., PT] > 0).sum(axis=1).max()) for block in blocks)
    for level in ("truth", "reco"):
        spec = getattr(collection, level)
        found[level] = spec.model_copy(update={"max": min(spec.max or slots, slots)})
    return collection.model_copy(update=found)


def read_training(samples: Sequence[Sample], settings: UnfolderSettings) -> tuple[list[Simulation], UnfolderSettings]:
    """Each process's table, and the settings with all that the model must remember of the files."""
    processes = [_batches(sample, settings) for sample in samples]
    batches = [batch for process in processes for batch in process]
    collections = {name: _settled(name, each, batches) for name, each in settings.collections.items()}
    settings = settings.model_copy(update={"collections": collections})
    return [_table(process, settings) for process in processes], settings


def read_events(sample: Sample, settings: UnfolderSettings) -> Simulation:
    """Another simulation, in a trained model's layout."""
    return _table(_batches(sample, settings), settings)
