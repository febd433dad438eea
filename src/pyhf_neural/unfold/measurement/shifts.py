"""Each named source as signed rows: a variation adds some events to the data, and takes others away."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.rows import MAX_SLOTS, Rows
from pyhf_neural.results.budget import Shift
from pyhf_neural.results.varied import Background, DetectorVariation
from pyhf_neural.unfold.measurement.counting import Tally, block_rows
from pyhf_neural.unfold.measurement.reference import Weighted
from pyhf_neural.unfold.noise import uniforms
from pyhf_neural.unfold.table import Simulation

if TYPE_CHECKING:
    from pyhf_neural.unfold.prior import Prior, Summary
    from pyhf_neural.unfold.unfolder import Unfolder

# Varied copies of the same events share their random numbers, so few draws of a part of them give a shift to about
# a tenth of itself. Independent samples have noise of their own, and are used whole.
SHIFT_DRAWS, PAIRED_ROWS = 2, 30_000
# Reweighted like the data, a sample must still be worth this many events.
FEWEST_EFFECTIVE = 100
# Per-row results up to this many numbers are remembered, for the variations that change only weights.
REMEMBERED = 5_000_000


class DrawRequest(NamedTuple):
    """Reco rows, with the number of draws and the seed to unfold them with, and a factor on their weights.

    Truth rows have no draws.
    """

    rows: Rows
    draws: int
    seed: int
    factor: float = 1.0

    def times(self, factor: float) -> "DrawRequest":
        return self._replace(factor=factor * self.factor)

    @property
    def weight(self) -> Array:
        return self.factor * self.rows.weight.astype(float)


class Varied(NamedTuple):
    """One contribution to a source. `closing` also takes away the nominal simulation's own non-closure."""

    name: str
    kind: str
    up: list[DrawRequest]
    down: list[DrawRequest]
    closing: bool = False


def _sides(name: str, kind: str, nominal: DrawRequest, up: DrawRequest, down: DrawRequest | None) -> Varied:
    def sharing(varied: DrawRequest) -> DrawRequest:
        """A change of weights leaves the values as they are, and they need not be unfolded again."""
        same = np.array_equal(varied.rows.key, nominal.rows.key) and (varied.rows.values == nominal.rows.values).all()
        return varied._replace(rows=replace(varied.rows, values=nominal.rows.values)) if same else varied

    up, down = sharing(up), down and sharing(down)
    return Varied(name, kind, [up, nominal.times(-1)], [down, nominal.times(-1)] if down else [up.times(-1), nominal])


@dataclass(frozen=True)
class Variations:
    """Reads the varied samples. `data` and `backgrounds` are the measurement's own, all with positive sign."""

    unfolder: "Unfolder"
    summary: "Summary"
    data: DrawRequest
    backgrounds: Mapping[str, DrawRequest]
    _reweighted: dict[int, tuple[Any, Simulation, "Prior"]] = field(default_factory=dict)
    _nominals: dict[tuple[int, float], DrawRequest] = field(default_factory=dict)

    def all(
        self, backgrounds: Mapping[str, Background], detector: Mapping[str, Any], generators: Mapping[str, Any]
    ) -> Iterator[Varied]:
        for name, variation in detector.items():
            with about(f"Detector variation '{name}'"):
                yield self._detector(name, variation)
        for name, events in generators.items():
            with about(f"Generator '{name}'"):
                yield self._generator(name, events)
        for sample, background in backgrounds.items():
            whole = self.backgrounds[sample]
            for name, (down, up) in background.normsys.items():
                yield Varied(name, "background", [whole.times(up - 1)], [whole.times(down - 1)])
            for name, varied in background.variations.items():
                with about(f"Variation '{name}' of the background '{sample}'"):
                    *low, high = (
                        self._like(whole, each) for each in (varied if isinstance(varied, tuple) else [varied])
                    )
                    yield _sides(name, "background", whole._replace(draws=high.draws), high, low[0] if low else None)

    def _like(self, nominal: DrawRequest, events: Any) -> DrawRequest:
        rows = self.unfolder.model.reco.read(self.unfolder.sample(events))
        return DrawRequest(rows, nominal.draws if len(nominal.rows) < PAIRED_ROWS / 4 else SHIFT_DRAWS, nominal.seed)

    def _detector(self, name: str, variation: Any) -> Varied:
        if isinstance(variation, tuple):
            variation = DetectorVariation(*variation)
        if not isinstance(variation, DetectorVariation):
            varied = self._like(self.data, variation)
            return _sides(name, "detector", self.data._replace(draws=varied.draws), varied, None)
        nominal, prior = self._like_the_data(variation.nominal)
        tables = [self._read(each) for each in (variation.up, variation.down) if each is not None]
        share = min(1, PAIRED_ROWS / len(nominal)) if all(_same_events(nominal, each) for each in tables) else 1
        if (key := (id(nominal), share)) not in self._nominals:
            self._nominals[key] = self._reco_piece(nominal, prior, share)
        up, *down = (self._reco_piece(table, prior, share) for table in tables)
        return _sides(name, "detector", self._nominals[key], up, down[0] if down else None)

    def _generator(self, name: str, events: Any) -> Varied:
        table, prior = self._like_the_data(events)
        true = table.passes_truth
        rows = Rows(table.truth[true], prior.weights[true], table.event[true], table.event[true])
        truth = DrawRequest(rows, 0, 0, -1)
        pieces = [self._reco_piece(table, prior, 1)._replace(draws=self.data.draws), truth]
        return Varied(name, "generator", pieces, [each.times(-1) for each in pieces], closing=True)

    def _read(self, events: Any) -> Simulation:
        return self.unfolder.model.read_simulation(self.unfolder.sample(events))

    def _reco_piece(self, table: Simulation, prior: "Prior", share: float) -> DrawRequest:
        table = table[table.passes_reco & (uniforms(table.event, 1, self.data.seed + 1)[:, 0] < share)]
        place = np.arange(len(table)) - np.searchsorted(table.event, table.event)
        keys = table.event.astype(np.int64) * MAX_SLOTS + place
        rows = Rows(table.reco, table.weight * prior.factors(table) / share, table.event, keys)
        return DrawRequest(rows, SHIFT_DRAWS, self.data.seed + 2)

    def _like_the_data(self, events: Any) -> tuple[Simulation, "Prior"]:
        """A sample's table, and the prior that the data give it."""
        if id(events) not in self._reweighted:
            table = self._read(events)
            prior = self.unfolder.model.fit_prior(self.summary, table=table)
            weights = prior.weights[table.passes_reco]
            if weights.sum() ** 2 < FEWEST_EFFECTIVE * (weights**2).sum():
                raise UserError("The simulation has too few events like the data's. Use a process that resembles them.")
            # The sample is kept too, so that its id is not used again.
            self._reweighted[id(events)] = events, table, prior
        return self._reweighted[id(events)][1:]


def _same_events(nominal: Simulation, varied: Simulation) -> bool:
    first, second = (each.truth[each.passes_truth][:100] for each in (nominal, varied))
    return np.array_equal(first, second)


class Summer:
    """Adds up the pieces of each source, in the unfolded bins and then in the reco bins.

    `known` are pieces with their tallies, which need not be unfolded again.
    """

    def __init__(self, weighted: Weighted, known: Iterable[tuple[DrawRequest, Tally]]) -> None:
        self.weighted, self.counter = weighted, weighted.reference.counter
        self.size = self.counter.truth.binning.shape[1]
        # Each entry holds on to its arrays, so that their id is not used again.
        self.sums = {
            (id(piece.rows), piece.draws): (
                piece,
                np.r_[tally.linear, tally.reco @ self.counter.reco.binning] / piece.factor,
            )
            for piece, tally in known
        }
        self.by_row: dict[tuple[int, int], list[Array]] = {}

    def shifts(self, varied: Iterable[Varied]) -> tuple[dict[str, Shift], dict[str, Shift]]:
        """By name, at the unfolded level and at detector level."""
        found: dict[str, Shift] = {}
        for each in varied:
            up, down = (
                np.sum([piece.factor * self._sum(piece) for piece in side], axis=0) for side in (each.up, each.down)
            )
            if each.closing:
                # Its reco spectrum was fitted to the data's, so it has no shift at detector level.
                up = np.r_[up[: self.size] - self.weighted.about_truth(self.weighted.weights)[0], np.zeros(self.size)]
                down = -up
            earlier = found.get(each.name, Shift(each.kind, 0 * up, 0 * down))
            found[each.name] = Shift(earlier.kind, earlier.up + up, earlier.down + down)
        return (
            {name: shift.mapped(lambda side: side[: self.size]) for name, shift in found.items()},
            {name: shift.mapped(lambda side: side[self.size :]) for name, shift in found.items()},
        )

    def _sum(self, piece: DrawRequest) -> Array:
        if (key := (id(piece.rows), piece.draws)) not in self.sums:
            total, start = np.zeros(2 * self.size), 0
            for block in self._blocks(piece):
                total += piece.rows.weight[start : (start := start + len(block))].astype(float) @ block
            self.sums[key] = piece, total
        return self.sums[key][1]

    def _blocks(self, piece: DrawRequest) -> Iterable[Array]:
        key, step = (id(piece.rows.values), piece.draws), block_rows(piece.rows.values, piece.draws or 1)
        found = (self._block(piece, piece.rows[start : start + step]) for start in range(0, len(piece.rows), step))
        if key not in self.by_row and 2 * self.size * len(piece.rows) <= REMEMBERED:
            self.by_row[key] = list(found)
        return self.by_row.get(key, found)

    def _block(self, piece: DrawRequest, rows: Rows) -> Array:
        counter = self.counter
        if not piece.draws:
            true = counter.truth.counts(rows.values, np.ones((len(rows), 1))) @ counter.truth.binning
            return np.pad(true.toarray(), ((0, 0), (0, self.size)))
        draws = counter.unfolded(rows.values, rows.key, piece.draws, piece.seed).draws
        reco = (counter.measured(rows.values) @ counter.reco.binning).toarray()
        return np.hstack([self.weighted.estimator.influence(rows.values, draws), reco], dtype=np.float32)
