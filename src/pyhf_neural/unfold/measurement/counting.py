"""What each event adds to each bin of the unfolded spectra. The event is the statistical unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.events.jets import Jets
from pyhf_neural.parallel import parallel_map
from pyhf_neural.results.response import Observable
from pyhf_neural.unfold.model import Conditioning, Draws, Model, uniforms

BLOCK_DRAWS = 800_000
KEPT_OBJECTS = 1_000_000


def event_blocks(event: Array, size: int) -> list[slice]:
    """Ranges of about `size` rows that keep events whole."""
    starts = np.unique(np.searchsorted(event, event[::size])).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(event)])]


def counts(
    observables: Sequence[Observable], names: Sequence[str], drawn: Draws, jets: Jets, event_weight: Array, seed: int
) -> sparse.csr_array:
    """(events, bins), averaged over the draws. Events are numbered from 0, and may have no object."""
    events, draws = len(event_weight), drawn.values.shape[1]
    parts = []
    for observable in observables:
        if observable.per_event:
            # Each draw of an event's objects is one replica of it, with the fakes dropped at random.
            real = uniforms(jets.key, draws, seed + 1) < drawn.purity[:, None]
            bins = np.concatenate(
                [
                    observable.bins(drawn.values[real[:, k], k], names, jets.event[real[:, k]], events)
                    for k in range(draws)
                ]
            )
            rows, weight = np.tile(np.arange(events), draws), np.tile(event_weight / draws, draws)
        else:
            rows, weight = np.repeat(jets.event, draws), (jets.weight[:, None] * drawn.weights).ravel()
            bins = observable.bins(drawn.values.reshape(-1, len(names)), names, rows, events)
        inside = bins < observable.size
        parts.append(sparse.csr_array((weight[inside], (rows[inside], bins[inside])), shape=(events, observable.size)))
    return sparse.hstack(parts, format="csr")


class Tally(NamedTuple):
    """Sums over events: the counts, their outer products, the part of those due to the finite number of draws, and
    the detector-level counts. `kept` holds the rows of every `stride`th event."""

    values: Array
    squares: Array
    sampling: Array
    reco: Array
    kept: sparse.csr_array
    stride: int


@dataclass(frozen=True)
class Counter:
    """Unfolds with frozen conditioning, which makes the counts linear in the events."""

    model: Model
    conditioning: Conditioning
    observables: list[Observable]
    draws: int

    def _block(self, job: tuple[Jets, int, int]) -> Tally:
        jets, stride, seed = job
        jets = Jets(jets.values, jets.weight, jets.event - jets.event[0], jets.key)
        event_weight = jets.weight[np.searchsorted(jets.event, np.arange(jets.event[-1] + 1))]
        drawn, names = (
            self.model.draw(jets.values, jets.key, self.conditioning, self.draws, seed),
            list(self.model.settings.kinds),
        )
        first, second = (
            counts(
                self.observables,
                names,
                Draws(drawn.values[:, half::2], drawn.purity, drawn.gain[:, half::2]),
                jets,
                event_weight,
                seed + half,
            )
            for half in (0, 1)
        )
        mean, noise = (first + second) / 2, (first - second) / 2
        measured = Draws(jets.values[:, None], np.ones(len(jets)), np.ones((len(jets), 1)))
        reco = counts(self.observables, names, measured, jets, event_weight, seed).sum(axis=0)
        return Tally(
            mean.sum(axis=0), (mean.T @ mean).toarray(), (noise.T @ noise).toarray(), reco, mean[::stride], stride
        )

    def tally(self, jets: Jets, seed: int) -> Tally:
        stride = -(-len(jets) // KEPT_OBJECTS)
        jobs = [(jets[rows], stride, seed) for rows in event_blocks(jets.event, max(1, BLOCK_DRAWS // self.draws))]
        sums, kept = [np.zeros(())] * 4, []
        for part in parallel_map(self._block, jobs, label="Unfolding"):
            sums = [total + each for total, each in zip(sums, part[:4], strict=True)]
            kept.append(part.kept)
        return Tally(sums[0], sums[1], sums[2], sums[3], sparse.vstack(kept, format="csr"), stride)
