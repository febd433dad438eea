"""Simulated pairs of truth and reco objects: matching, smearing, fakes and misses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.jets import Side, Table, event_numbers, group_events
from pyhf_neural.events.objects import Objects, pad, wrap
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.unfold.smearing import smeared


@dataclass(frozen=True)
class Pairs(Table):
    """Rows ordered by event. A miss has NaN reco. A fake has NaN truth, until training gives it a stand-in."""

    truth: Array
    reco: Array
    fake: Array
    weight: Array
    event: Array
    process: Array

    @property
    def miss(self) -> Array:
        return np.isnan(self.reco[:, 0])


def match_by_distance(truth: Objects, reco: Objects, limit: float) -> Array:
    """Each reco object's truth slot, or -1. The closest pairs go first, and no object is used twice."""
    partner = np.full(reco.present.shape, -1)
    entry, slot, other = np.nonzero(reco.present[:, :, None] & truth.present[:, None, :])
    gap = reco.values[entry, slot, 1:3] - truth.values[entry, other, 1:3]
    distance = np.hypot(gap[:, 0], wrap(gap[:, 1]))
    left = np.flatnonzero(distance < limit)
    left = left[np.argsort(distance[left], kind="stable")]
    taken = np.zeros(truth.present.shape, dtype=bool)
    while len(left):
        best = left[np.unique(entry[left], return_index=True)[1]]
        partner[entry[best], slot[best]] = other[best]
        taken[entry[best], other[best]] = True
        left = left[(partner[entry[left], slot[left]] < 0) & ~taken[entry[left], other[left]]]
    return partner


def match_by_index(truth: Objects, reco: Objects, index: Array) -> Array:
    """An index that is negative or past the list's end is no match. Of two claims, the first stands."""
    inside = reco.present & (index >= 0) & (index < truth.present.shape[1])
    entry, slot = np.nonzero(inside)
    other = index[entry, slot].astype(int)
    first = np.unique(entry * truth.present.shape[1] + other, return_index=True)[1]
    first = first[truth.present[entry[first], other[first]]]
    partner = np.full(reco.present.shape, -1)
    partner[entry[first], slot[first]] = other[first]
    return partner


def _pairs(settings: UnfolderSettings, event: list[str], process: int, seed: int, chunk: Chunk) -> Pairs:
    truth_side, reco_side = Side(settings, "truth"), Side(settings, "reco")
    truth = truth_side.objects(chunk)
    listed = chunk.raw(truth_side.expressions[0]).ndim > 1 or truth.present.shape[1] > 1
    if settings.smear:
        # Smear before the truth cut, so that jets from outside it become fakes.
        uncut = Side(settings.model_copy(update={"truth_cut": None}), "truth").objects(chunk)
        values = np.full(uncut.values.shape, np.nan)
        rng = np.random.default_rng([seed, process, chunk.row[0]])
        values[uncut.present] = smeared(uncut.values[uncut.present], settings.smear, rng)
        reco = reco_side.selected(Objects(values, ~np.isnan(values[..., 0])))
    else:
        reco = reco_side.objects(chunk)
    if settings.match.index and not settings.smear:
        partner = match_by_index(truth, reco, pad(chunk.raw(settings.match.index), len(chunk))[0])
    elif listed and not settings.smear and not settings.features:
        partner = match_by_distance(truth, reco, settings.match.dr)
    else:
        partner = match_by_index(truth, reco, np.indices(reco.present.shape)[1])

    entry, slot = np.nonzero(reco.present)
    other = partner[entry, slot]
    missed = truth.present.copy()
    missed[entry[other >= 0], other[other >= 0]] = False
    lost = truth.values[missed]
    rows = np.concatenate([entry, np.nonzero(missed)[0]])
    truths = np.concatenate([np.where(other[:, None] >= 0, truth.values[entry, other], np.nan), lost])
    return Pairs(
        truth=truths.astype(np.float32),
        reco=np.concatenate([reco.values[entry, slot], lost * np.nan]).astype(np.float32),
        fake=np.isnan(truths[:, 0]),
        weight=chunk.weight[rows],
        event=event_numbers(chunk, event, truth_side.expressions[0])[rows],
        process=np.full(len(rows), process, dtype=np.int16),
    )


def read_pairs(samples: Sequence[Sample], settings: UnfolderSettings, seed: int) -> Pairs:
    """All processes' pairs. Each process counts by its effective number of objects, not by its cross-section."""
    wanted = Side(settings, "truth").expressions
    if not settings.smear:
        wanted = [*wanted, *Side(settings, "reco").expressions, *filter(None, [settings.match.index])]
    processes, first_event = [], 0
    for process, sample in enumerate(samples):
        event = Side(settings, "truth").event(sample)
        parts = list(sample.map(partial(_pairs, settings, event, process, seed), [*wanted, *event], label="Reading"))
        if sum(part.weight.sum() for part in parts) <= 0:
            raise UserError(f"{sample} has no objects, or their weights don't add up to a positive number.")
        pairs = Pairs.concatenate(parts)
        order, numbers = group_events(pairs.event)
        pairs = pairs[order]
        weight = pairs.weight * pairs.weight.sum() / (pairs.weight**2).sum()
        processes.append(
            replace(pairs, weight=weight.astype(np.float32), event=(numbers + first_event).astype(np.int32))
        )
        first_event += numbers[-1] + 1
    return Pairs.concatenate(processes)
