"""Simulated objects to a table: matching, smearing, fakes and misses."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.jets import ObjectSide
from pyhf_neural.events.objects import Objects, pad
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.unfold.matching import match_by_distance, match_by_index
from pyhf_neural.unfold.objects.smearing import smeared
from pyhf_neural.unfold.table import Simulation


def _smeared(settings: UnfolderSettings, chunk: Chunk, seed: Sequence[int]) -> Objects:
    """Smears before the truth cut, so that jets from outside it become fakes."""
    assert settings.smear is not None
    uncut = ObjectSide(settings.model_copy(update={"truth_cut": None}), "truth").objects(chunk)
    values, rng = np.full(uncut.values.shape, np.nan), np.random.default_rng([*seed, chunk.row[0]])
    values[uncut.present] = smeared(uncut.values[uncut.present], settings.smear, rng)
    return ObjectSide(settings, "reco").selected(Objects(values, ~np.isnan(values[..., 0])))


def _partners(settings: UnfolderSettings, chunk: Chunk, truth: Objects, reco: Objects) -> Array:
    listed = chunk.raw(ObjectSide(settings, "truth").expressions[0]).ndim > 1 or truth.present.shape[1] > 1
    if settings.match.index and not settings.smear:
        return match_by_index(truth, reco, pad(chunk.raw(settings.match.index), len(chunk))[0])
    if listed and not settings.smear and not settings.features:
        return match_by_distance(truth, reco, settings.match.dr)
    return match_by_index(truth, reco, np.indices(reco.present.shape)[1])


def _pairs(settings: UnfolderSettings, wanted: list[str], seed: Sequence[int], chunk: Chunk) -> Simulation:
    side = ObjectSide(settings, "truth")
    truth = side.objects(chunk)
    reco = _smeared(settings, chunk, seed) if settings.smear else ObjectSide(settings, "reco").objects(chunk)
    entry, slot = np.nonzero(reco.present)
    other, seen = _partners(settings, chunk, truth, reco)[entry, slot], reco.values[entry, slot]
    real, missed = other >= 0, truth.present.copy()
    missed[entry[real], other[real]] = False
    lost, rows = truth.values[missed], np.concatenate([entry, np.nonzero(missed)[0]])
    # The level that a fake or a miss lacks holds a copy of the other, so that every number is a valid one.
    return Simulation.of(
        truth=np.concatenate([np.where(real[:, None], truth.values[entry, other], seen), lost], dtype=np.float32),
        reco=np.concatenate([seen, lost], dtype=np.float32),
        passes_truth=np.concatenate([real, np.ones(len(lost), dtype=bool)]),
        passes_reco=np.arange(len(rows)) < len(entry),
        weight=chunk.weight[rows],
        event=side.events(wanted, chunk)[rows],
    )


def read_pairs(sample: Sample, settings: UnfolderSettings, seed: Sequence[int]) -> Simulation:
    """For resolved settings. `seed` is for the smearing."""
    truth = ObjectSide(settings, "truth").wanted(sample)
    reco = [] if settings.smear else [*ObjectSide(settings, "reco").expressions, *filter(None, [settings.match.index])]
    parts = list(sample.map(partial(_pairs, settings, truth, seed), [*truth, *reco], label="Reading"))
    if not sum(map(len, parts)):
        raise UserError(f"{sample} has no object at either level.")
    return Simulation.concatenate(parts).by_event()
