"""The simulation: one table of truth and reco rows, which the posterior, the prior and the measurement all read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import RowArrays, group_events
from pyhf_neural.unfold.noise import uniforms

# Enough to see a 5% failure in a sample of 20,000, while the networks lose little.
HELD_OUT = 0.1
# Fewer can't train even the smallest networks.
FEWEST_ROWS = 1000
NO_PROCESS = -1


@dataclass(frozen=True)
class Simulation(RowArrays):
    """Rows ordered by event. Each is an object, or a whole event, that passes at least one level.

    A miss fails `passes_reco`, and its reco means nothing. A fake fails `passes_truth`. A fake event has its real
    truth, and a fake object has a stand-in from the posterior. The networks never saw the rows that are `held_out`.
    """

    truth: Array
    reco: Array
    passes_truth: Array
    passes_reco: Array
    weight: Array
    event: Array
    process: Array
    held_out: Array

    @classmethod
    def of(
        cls, truth: Array, reco: Array, passes_truth: Array, passes_reco: Array, weight: Array, event: Array
    ) -> "Simulation":
        """Rows that belong to no training process."""
        labels = np.full(len(weight), NO_PROCESS, dtype=np.int16), np.ones(len(weight), dtype=bool)
        return cls(truth, reco, passes_truth, passes_reco, weight, event, *labels)

    def by_event(self) -> "Simulation":
        return self[group_events(self.event)[0]]


def pooled(tables: Sequence[Simulation], names: Sequence[str], seed: int) -> Simulation:
    """The training's table. Each process counts by its effective size, not by its cross-section."""
    parts, first_event = [], 0
    for process, (table, name) in enumerate(zip(tables, names, strict=True)):
        if table.weight[table.passes_reco & table.passes_truth].sum() <= 0:
            raise UserError(
                f"{name} has nothing that passes both levels, or its weights don't add up to a positive number. "
                f"{table.passes_truth.sum()} rows pass at truth level and {table.passes_reco.sum()} at detector "
                "level: check the cuts and the matching."
            )
        event = group_events(table.event)[1] + first_event
        parts.append(
            replace(
                table,
                weight=(table.weight * table.weight.sum() / (table.weight**2).sum()).astype(np.float32),
                event=event.astype(np.int32),
                process=np.full(len(table), process, dtype=np.int16),
                held_out=uniforms(event, 1, seed + 1)[:, 0] < HELD_OUT,
            )
        )
        first_event = event[-1] + 1
    return Simulation.concatenate(parts)
