"""The unfolded events with a weight for each source, so that a reader can measure an observable of their own.

A spectrum is linear in its rows: the data's draws, less the backgrounds', plus the simulation's truth less its draws.
So the file holds all of these, and every uncertainty is another set of weights for them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.covariance import modes
from pyhf_neural.errors import UserError
from pyhf_neural.events.rows import Rows
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.results.budget import LUMINOSITY
from pyhf_neural.storage import atomic
from pyhf_neural.unfold.measurement.counting import blocks
from pyhf_neural.unfold.measurement.setup import Setup
from pyhf_neural.unfold.measurement.shifts import DrawRequest, Varied
from pyhf_neural.unfold.measurement.unfamiliar import response_modes

if TYPE_CHECKING:
    from pyhf_neural.unfold.unfolder import Unfolder

REPLICA_SETS = ("data", "simulation", "prior")
# A replica's factors are rounded to multiples of this, which makes the file several times smaller.
ROUNDING = 2.0**-9
WRITTEN_DRAWS = 20_000


def write_unbinned(
    unfolder: "Unfolder",
    data: Any,
    path: PathLike,
    *,
    background: Any = (),
    variations: Mapping[str, Any] | None = None,
    generators: Mapping[str, Any] | None = None,
    luminosity_uncertainty: float = 0.0,
    replicas: int = 200,
    draws: int = 8,
    seed: int = 0,
) -> None:
    """Write the unfolded fiducial events as Parquet, with weights for every uncertainty.

    Each row has the truth branches, `origin`, and these weights, in numbers of events:

    - `weight` gives the result. Backgrounds and the correction from simulation are rows too, so it can be negative.
    - `weight_<source>_up` and `weight_<source>_down` give the result when it is redone with that source varied.
    - `replicas_data`, `replicas_simulation` and `replicas_prior` are lists of factors on `weight`. The covariance of
      the histograms that one list gives is the uncertainty from that source.

    Parameters
    ----------
    data, background, variations, generators, draws, seed
        As for `spectrum`, which gives the same histograms with the same arguments.
    path
        The file to write.
    luminosity_uncertainty
        Relative. The source `luminosity` is then the change of the cross-section, times the nominal luminosity.
    replicas
        The length of each list. An uncertainty is known to 1 / sqrt(2 * replicas).

    Examples
    --------
    >>> import numpy as np, pyhf_neural as pn
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 6000))
    >>> unfolder = pn.Unfolder(features={"x": {"truth": "true_x", "reco": "reco_x"}}, steps=100)
    >>> _ = unfolder.fit({"true_x": x[1000:], "reco_x": (x + 0.3 * noise)[1000:]})
    >>> unfolder.unbinned({"reco_x": (x + 0.3 * noise)[:1000]}, "unbinned.parquet", replicas=10)
    """
    if replicas < 2:
        raise UserError(f"An uncertainty needs at least 2 replicas, not {replicas}.")
    with one_blas_thread(), atomic(path) as partial:
        setup = Setup.of(unfolder, data, background, draws, seed, None)
        varied = list(setup.varied(variations or {}, generators or {}))
        if luminosity_uncertainty:
            varied.append(_luminosity(setup, luminosity_uncertainty))
        tables = _Writer(setup, varied, replicas, luminosity_uncertainty).tables()
        first = next(tables)
        # Dictionaries and statistics make the replicas seven times slower to write.
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        with pq.ParquetWriter(partial, first.schema, **options) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _luminosity(setup: Setup, uncertainty: float) -> Varied:
    """Its effect on the backgrounds. That on the cross-section scales every row."""
    scaling = [piece for name, piece in setup.subtracted.items() if not setup.backgrounds[name].data_driven]
    up, down = ([each.times(sign * uncertainty) for each in scaling] for sign in (1, -1))
    return Varied(LUMINOSITY, LUMINOSITY, up, down)


class Weights(NamedTuple):
    """For each row of a sample: `nominal`, the change under each column, and the factors of each set of replicas."""

    nominal: Array
    changes: dict[str, Array]
    factors: dict[str, Array]


@dataclass(frozen=True)
class _Writer:
    setup: Setup
    varied: list[Varied]
    replicas: int
    luminosity_uncertainty: float

    @cached_property
    def columns(self) -> dict[str, list[DrawRequest]]:
        """What each column adds to the data. Redoing the result with a source varied takes that source's gain away."""
        found: dict[str, list[DrawRequest]] = {}
        for each in self.varied:
            for side, pieces in (("up", each.up), ("down", each.down)):
                found.setdefault(f"weight_{each.name}_{side}", []).extend(piece.times(-1) for piece in pieces)
        return found

    def _pull(self, values: Array, weights: Array) -> Array:
        """The change of the prior's parameters when these reco rows join the data: (weights' columns, parameters)."""
        parts = (weights[rows].T @ self.setup.prior.influence(values[rows]) for rows in blocks(len(values)))
        return sum(parts, np.zeros(()))

    def _bootstrap(self, event: Array, seed: int) -> Array:
        """(rows, replicas), each 0 or 2 for a whole event. That has a Poisson variance, and compresses best."""
        return 2 * np.random.default_rng(seed).integers(2, size=(event.max() + 1, self.replicas), dtype=np.int8)[event]

    def tables(self) -> Iterator[pa.Table]:
        setup, pulls = self.setup, dict[str, Any](data=0, simulation=0)
        own = [("data", setup.data), *(("background", each.times(-1)) for each in setup.subtracted.values())]
        samples = {(id(piece.rows.values), piece.draws): (origin, piece) for origin, piece in own}
        for piece in (piece for pieces in self.columns.values() for piece in pieces):
            samples.setdefault((id(piece.rows.values), piece.draws), ("variation", piece.times(0)))

        for key, (origin, piece) in samples.items():
            changes = {
                column: np.sum(listed, axis=0)
                for column, pieces in self.columns.items()
                if (listed := [each.weight for each in pieces if (id(each.rows.values), each.draws) == key])
            }
            factors = {}
            if origin != "variation":
                name = "data" if origin == "data" else "simulation"
                factors[name] = self._bootstrap(piece.rows.event, piece.seed)
                pulls[name] += self._scatter(piece.rows.values, piece.weight, factors[name])
            for column, change in changes.items() if piece.draws else ():
                pulls[column] = pulls.get(column, 0) + self._pull(piece.rows.values, change)
            yield from self._rows(origin, piece, Weights(piece.weight, changes, factors))
        yield from self._simulation(pulls)

    def _scatter(self, values: Array, weight: Array, factors: Array) -> Array:
        parts = (self._pull(values[rows], (factors[rows] - 1) * weight[rows, None]) for rows in blocks(len(values)))
        return sum(parts, np.zeros(()))

    def _simulation(self, pulls: dict[str, Array]) -> Iterator[pa.Table]:
        """Its weights follow the prior, which every source pulls."""
        setup, (seen, reco) = self.setup, self.setup.thinned.seen
        table, weights = setup.thinned.table, setup.thinned.weights(setup.prior)
        own = self._bootstrap(table.event, setup.simulation_seed)
        pulls["simulation"] = pulls["simulation"] - self._scatter(reco.values, weights[seen], own[seen])
        open_modes, rng = modes(setup.prior.open), np.random.default_rng(setup.data.seed)
        strained = response_modes(setup.unfolder.model, setup.prior, setup.thinned, weights)
        strained = 1 + strained @ rng.normal(size=(strained.shape[1], self.replicas)).astype(np.float32)
        pulls["prior"] = rng.normal(size=(self.replicas, len(open_modes))) @ open_modes
        pulls["prior"] -= self._scatter(reco.values, weights[seen], strained[seen])
        # A generator's shift is its non-closure less the nominal simulation's.
        closing = {
            f"weight_{each.name}_{side}": sign
            for each in self.varied
            if each.closing
            for side, sign in (("up", 1), ("down", -1))
        }
        for column, sign in closing.items():
            pulls[column] = pulls[column] + sign * self._pull(reco.values, weights[seen])

        for rows in blocks(len(table)):
            part, weight, directions = table[rows], weights[rows], setup.prior.directions(table[rows])
            moved = {name: directions @ pull.T.astype(np.float32) for name, pull in pulls.items()}
            factors = {
                name: moved.pop(name) + each
                for name, each in zip(REPLICA_SETS, (1, own[rows], strained[rows]), strict=True)
            }
            changes = {column: weight * (change - closing.get(column, 0)) for column, change in moved.items()}
            for sign, values, passes, draws in (
                (1, part.truth, part.passes_truth, 0),
                (-1, part.reco, part.passes_reco, setup.data.draws),
            ):
                listed = Rows(values, weight, part.event, setup.thinned.rows[rows])[passes]
                signed = {column: sign * change[passes] for column, change in changes.items()}
                chosen = Weights(sign * weight[passes], signed, {name: each[passes] for name, each in factors.items()})
                yield from self._rows("simulation", DrawRequest(listed, draws, setup.simulation_seed), chosen)

    def _rows(self, origin: str, piece: DrawRequest, weights: Weights) -> Iterator[pa.Table]:
        model, step = self.setup.unfolder.model, max(1, WRITTEN_DRAWS // max(piece.draws, 1))
        for start in range(0, len(piece.rows), step):
            rows = piece.rows[start : start + step]
            values, share = rows.values[:, None], np.ones((len(rows), 1))
            if piece.draws:
                drawn = model.draw(rows.values, rows.key, piece.draws, piece.seed, self.setup.prior)
                values, share = drawn.values, model.weigh(drawn, self.setup.prior)
            row, draw = np.nonzero(share)
            if len(row):
                yield self._table(origin, values[row, draw], share[row, draw], start + row, weights)

    def _table(self, origin: str, values: Array, share: Array, row: Array, weights: Weights) -> pa.Table:
        nominal = weights.nominal[row]
        columns = {"weight": nominal * share}
        for column in self.columns:
            varied = nominal + (weights.changes[column][row] if column in weights.changes else 0)
            if column in (sides := (f"weight_{LUMINOSITY}_up", f"weight_{LUMINOSITY}_down")):
                varied = varied - (1 if column == sides[0] else -1) * self.luminosity_uncertainty * nominal
            columns[column] = varied * share
        branches = ak.Array(self.setup.unfolder.model.truth.columns(values))
        table = ak.to_arrow_table(branches, extensionarray=False)
        added = {"origin": pa.repeat(origin, len(row))}
        for name, weight in columns.items():
            added[name] = pa.array(weight.astype(np.float32))
        for name in REPLICA_SETS:
            rounded = np.ones(len(row) * self.replicas, dtype=np.float32)
            if name in weights.factors:
                own, place = np.unique(row, return_inverse=True)
                rounded = (np.round(weights.factors[name][own].astype(np.float32) / ROUNDING) * ROUNDING)[place].ravel()
            kind = pa.list_(pa.field("element", pa.float32(), nullable=False), self.replicas)
            added[f"replicas_{name}"] = pa.FixedSizeListArray.from_arrays(rounded, type=kind)
        for name, array in added.items():
            # A column that may hold nulls would reach the reader as a masked array.
            table = table.append_column(pa.field(name, array.type, nullable=False), array)
        return table
