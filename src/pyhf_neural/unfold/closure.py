"""The test that ends every training: held-out simulation, unfolded like data, must give its own truth."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import MAX_SLOTS, group_events
from pyhf_neural.unfold.model import Model
from pyhf_neural.unfold.prior import Prior
from pyhf_neural.unfold.table import Simulation

DRAWS, BINS = 8, 8
# The paper's sampler is thousands of times slower, so it gets fewer rows and one draw.
MOST_ROWS, MOST_PAPER_ROWS = 40_000, 1500
# A failure must be large, and also beyond doubt: hundreds of bins are compared, and a large sample shows any flaw.
YIELD_TOLERANCE, BIN_TOLERANCE, SIGNIFICANCE = 0.02, 0.08, 4.5


class Gap(NamedTuple):
    """Unfolded over true counts, less 1, and its uncertainty. For a feature it is that of the worst bin."""

    size: float
    uncertainty: float

    def fails(self, tolerance: float) -> bool:
        return not (abs(self.size) <= tolerance or abs(self.size) <= SIGNIFICANCE * self.uncertainty)


def _gaps(truth: Array, drawn: Array, weights: tuple[Array, Array], events: tuple[Array, Array]) -> list[Gap]:
    """For equally filled bins. The variance is the sum over events of (unfolded - true)^2."""
    edges = np.unique(np.nanquantile(truth, np.arange(1, BINS) / BINS, method="inverted_cdf"))
    shape, counts = (events[0].max() + 1, len(edges) + 1), []
    for values, weight, event in zip((truth, drawn), weights, events, strict=True):
        there = ~np.isnan(values)
        where = event[there], np.searchsorted(edges, values[there])
        counts.append(sparse.csr_array((weight[there].astype(float), where), shape=shape))
    true, difference = counts[0].sum(axis=0), counts[1] - counts[0]
    gaps = zip(difference.sum(axis=0), difference.power(2).sum(axis=0), true, strict=True)
    return [Gap(gap / total, np.sqrt(variance) / total) for gap, variance, total in gaps if total > 0]


def _trial(model: Model, table: Simulation, prior: Prior, seed: int) -> dict[str, Gap]:
    most, draws = (MOST_PAPER_ROWS, 1) if model.settings.preset == "paper" else (MOST_ROWS, DRAWS)
    table = table[group_events(table.event)[1] % -(-len(table) // most) == 0]
    seen = table[table.passes_reco]
    drawn = model.draw(seen.reco, np.arange(len(seen)) * MAX_SLOTS, draws, seed, prior)
    weights = table.weight * table.passes_truth, (seen.weight[:, None] * model.weigh(drawn, prior)).ravel()
    event = group_events(table.event)[1]
    events = event, np.repeat(event[table.passes_reco], draws)
    truth, found = model.checked(table.truth), model.checked(drawn.values.reshape(len(events[1]), -1))
    gaps = {"the yield": _gaps(np.zeros(len(table)), np.zeros(len(events[1])), weights, events)[0]}
    for name, values in truth.items():
        if np.isfinite(values := np.where(table.passes_truth, values, np.nan)).any():
            bins = _gaps(values, found[name], weights, events)
            gaps[name] = max(bins, key=lambda gap: (gap.fails(BIN_TOLERANCE), abs(gap.size) - 2 * gap.uncertainty))
    return gaps


def check_closure(model: Model, seed: int) -> dict[str, Gap]:
    """The gap of the yield and of each feature. Raises an error that lists those that don't close."""
    worst: dict[str, Gap] = {}
    for table, prior in model.trials():
        gaps, failures = _trial(model, table, prior, seed), []
        for name, gap in gaps.items():
            worst[name] = max(gap, worst.get(name, gap), key=lambda each: abs(each.size))
            if gap.fails(YIELD_TOLERANCE if name == "the yield" else BIN_TOLERANCE):
                where = name if name == "the yield" else f"a bin of {name}"
                failures.append(f"{where} is off by {gap.size:+.1%} (uncertainty {gap.uncertainty:.1%})")
        if failures:
            raise UserError(
                f"The trained unfolder does not close on held-out simulation: {'; '.join(failures[:6])}. Train for "
                "more steps or on more events, and look for placeholders, spikes or extreme weights in these features."
            )
    return worst
