"""What a trained model offers, whether it unfolds single objects or whole events. It works on arrays of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import RowArrays, Side
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sides import side_of
from pyhf_neural.learning.training import across_cores, isolated
from pyhf_neural.unfold.prior import MOSTLY_OUTSIDE, Prior, Summary
from pyhf_neural.unfold.table import Simulation

Parts = dict[str, dict[str, Array]]


@dataclass(frozen=True)
class Draws(RowArrays):
    """Truth for each reco row. Arrays are (rows, draws, ...), and `passes` is the truth selection.

    A draw stands for `gain` true rows, which undoes fakes and misses.
    """

    values: Array
    passes: Array
    gain: Array

    def subset(self, draws: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[:, draws] for field in fields(self)))


class Model(ABC):
    """A posterior, the simulation that it was trained on, and the means to fit a prior."""

    settings: UnfolderSettings
    simulation: Simulation
    # The most rows and the most draws that are worked on at once.
    block: tuple[int, int]

    @property
    def truth(self) -> Side:
        return side_of(self.settings, "truth")

    @property
    def reco(self) -> Side:
        return side_of(self.settings, "reco")

    @abstractmethod
    def read_simulation(self, sample: Sample) -> Simulation:
        """Another simulation, with its own weights."""

    @abstractmethod
    def summarise(self, reco: Array, weight: Array) -> Summary:
        """All that the prior needs to know of these rows."""

    def check_data(self, prior: Prior) -> None:  # noqa: B027
        """Raises an error if the data that this prior was fitted to are plainly not stored as the training's were."""

    @isolated()
    def fit_prior(
        self,
        summary: Summary,
        simulation_weight: Array | None = None,
        *,
        table: Simulation | None = None,
        start: Prior | None = None,
    ) -> Prior:
        """The prior of the data in `summary`.

        `simulation_weight` replaces the simulation's weights, and a 0 leaves a row out. `table` replaces the whole
        simulation. `start` is the prior of similar data, which may save time.
        """
        if summary.total <= 0:
            raise UserError("The weights, less any background, don't add up to a positive number.")
        if summary.share_outside > MOSTLY_OUTSIDE:
            raise UserError(
                f"{summary.share_outside:.0%} of the {self.reco.unit}s lie outside the training range. "
                "Is one of the two in MeV and the other in GeV?"
            )
        table = self.simulation if table is None else table
        if simulation_weight is not None:
            table = replace(table, weight=simulation_weight)
        return self._fit_prior(summary, table, start)

    @abstractmethod
    def _fit_prior(self, summary: Summary, table: Simulation, start: Prior | None) -> Prior: ...

    def draw(self, reco: Array, keys: Array, draws: int, seed: int, prior: Prior) -> Draws:
        """The result depends on a row's key, not on its neighbours. `prior` only guides the sampler."""
        size = max(1, min(self.block[0], self.block[1] // draws))
        # Blocks of about equal size, and at least two, so that no core idles.
        step = max(1, -(-len(reco) // max(2, -(-len(reco) // size))))
        blocks = [slice(start, start + step) for start in range(0, max(len(reco), 1), step)]
        parts = across_cores(lambda rows: self._draw(reco[rows], keys[rows], draws, seed, prior), blocks)
        return type(parts[0]).concatenate(parts)

    @abstractmethod
    def _draw(self, reco: Array, keys: Array, draws: int, seed: int, prior: Prior) -> Draws: ...

    @abstractmethod
    def weigh(self, drawn: Draws, prior: Prior) -> Array:
        """(rows, draws). Times each row's own weight, these add up to the truth-level yield under this prior."""

    @abstractmethod
    def checked(self, truth: Array) -> dict[str, Array]:
        """The quantities that must close on held-out simulation, by name. They are NaN where absent."""

    def described(self, truth: Array) -> dict[str, Array]:
        """All the quantities whose response a measurement takes as uncertain for unfamiliar data."""
        return self.checked(truth)

    def trials(self) -> Iterator[tuple[Simulation, Prior]]:
        """Held-out rows, each time with the prior that the rest of the simulation gives them."""
        table = self.simulation[self.simulation.held_out]
        summary = self.summarise(table.reco[table.passes_reco], table.weight[table.passes_reco])
        yield table, self.fit_prior(summary, self.simulation.weight * ~self.simulation.held_out)

    @abstractmethod
    def stored(self) -> tuple[Json, Parts]:
        """What a file must hold besides the settings and the simulation."""


def shares(log_weight: Array) -> Array:
    """Weights that add up to 1 over the last axis."""
    weight = np.exp(log_weight - log_weight.max(axis=-1, keepdims=True))
    return weight / weight.sum(axis=-1, keepdims=True)
