"""The checks that a measurement runs on itself. docs/methods/likelihood.md says what each can and can't see."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, chndtr, ndtr

from pyhf_neural.aliases import Array, Json
from pyhf_neural.covariance import correlation
from pyhf_neural.errors import UserError
from pyhf_neural.results.budget import Shift, agreement
from pyhf_neural.results.checks import LEFT_OUT, PASSING
from pyhf_neural.results.spectrum import FEWEST_ENTRIES
from pyhf_neural.unfold.measurement.counting import Tally
from pyhf_neural.unfold.measurement.distortions import distortions
from pyhf_neural.unfold.measurement.reference import Reference, Weighted
from pyhf_neural.unfold.measurement.setup import Setup
from pyhf_neural.unfold.measurement.shifts import Varied
from pyhf_neural.unfold.measurement.solution import Solution, entries, overtraining, solve
from pyhf_neural.unfold.measurement.unfamiliar import noise
from pyhf_neural.unfold.prior import Prior

# The tests that fit a prior of their own use a simulation of about this many rows.
TEST_ROWS = 30_000
PSEUDO_EXPERIMENTS = 3
# D'Agostini's usual choice. The iteration starts from the reweighted simulation, which is close already.
BAYES_ITERATIONS = 4
# The bottom-line test uses a model that the detector-level data exclude by about this many standard deviations.
BOTTOM_LINE_DISTANCE = 5.0
# No prior describes real data exactly. This excess chi2 per event passes: about what a much harder spectrum of a
# known process gives. Unknown processes gave 0.04 to 0.17.
TOLERATED_MISFIT = 0.02


@dataclass(frozen=True)
class Validation:
    """`data` is less the backgrounds. `reco_shifts` are what the `varied` samples do at detector level."""

    setup: Setup
    weighted: Weighted
    data: Tally
    solution: Solution
    varied: Sequence[Varied]
    reco_shifts: Mapping[str, Shift]

    def results(self) -> dict[str, Json]:
        """A check that has no bin with enough entries did not run, and is left out."""
        found = {
            "closure": self.closure(),
            "stress": self.stress(),
            **{LEFT_OUT + name: p_value for name, p_value in self.left_out()},
            "fold back": self.fold_back(),
            "reco match": self.reco_match(),
            **distortions(self.setup, self.varied),
            "bottom line": self.bottom_line(),
            "pulls": self.pulls(),
            "iterative Bayes": self.iterative_bayes(),
        }
        return {name: {"p_value": p, "passed": p > PASSING} for name, p in found.items() if p is not None}

    def _worst(self, usable: Array, test: Callable[[Array], float]) -> float | None:
        """The smallest p-value over the spectra, times their number (Bonferroni). `test` takes a spectrum's bins."""
        parts = self.weighted.reference.counter.truth.parts
        found = [test(bins) for part in parts if len(bins := np.arange(len(usable))[part][usable[part]])]
        return min(1.0, len(found) * min(found)) if found else None

    def _chi2(self, difference: Array, covariance: Array, counts: Array) -> float | None:
        usable = counts >= FEWEST_ENTRIES
        return self._worst(usable, lambda bins: agreement(difference[bins], covariance[np.ix_(bins, bins)]).p_value)

    def closure(self) -> float | None:
        """Simulation that the networks never saw must unfold to its truth as the rest does."""
        found = overtraining(self.weighted)
        return found and self._chi2(*found)

    @cached_property
    def _small(self) -> Reference:
        processes = len(np.unique(self.weighted.table.process))
        return self.weighted.reference.smaller(TEST_ROWS // processes, self.setup.data.seed)

    def _prior_of(self, pseudo_data: Array, left: Array | float = 1.0) -> Prior:
        """The prior of some weighted rows of the small reference. Only those in `left` serve as the simulation."""
        model, thinned = self.setup.unfolder.model, self._small.thinned
        used = thinned.table.passes_reco & (pseudo_data != 0)
        table = replace(thinned.table, weight=thinned.table.weight * thinned.boost * left)
        return model.fit_prior(model.summarise(table.reco[used], pseudo_data[used]), table=table)

    def _refitted(self, pseudo_data: Array, left: Array | float = 1.0) -> Weighted:
        prior = self._prior_of(pseudo_data, left)
        return Weighted.of(self._small, prior, prior.weights)

    def _unfolds_to_its_truth(self, pseudo_data: Array, left: Array | float = 1.0) -> float | None:
        weighted, seen = self._refitted(pseudo_data, left), self._small.thinned.table.passes_reco
        event_weight = (pseudo_data[seen] ** 2).sum() / abs(pseudo_data[seen]).sum()
        solution = solve(weighted, weighted.tally(pseudo_data), [], event_weight)
        true = pseudo_data @ weighted.true
        return self._chi2(solution.values - true, solution.covariance, entries(true, pseudo_data**2 @ weighted.true))

    def stress(self) -> float | None:
        """The simulation, reweighted at truth level to the result, is unfolded from the training's own spectrum."""
        weights, true = self._small.thinned.weights(self.setup.prior), self._small.true @ self._binning
        prior = weights @ true
        ratio = np.divide(self.solution.values, prior, out=np.ones(len(prior)), where=prior > 0)
        # Each row takes the mean ratio of the bins that it lies in.
        return self._unfolds_to_its_truth(weights * (1 + true @ (ratio - 1) / np.maximum(true.sum(axis=1), 1)))

    def left_out(self) -> Iterator[tuple[str, float | None]]:
        """Each training process is unfolded with the others as the simulation."""
        table, names = self._small.thinned.table, self.setup.unfolder.processes
        for index, name in enumerate(names if len(names) > 1 else []):
            own = table.process == index
            try:
                yield name, self._unfolds_to_its_truth(table.weight * self._small.thinned.boost * own, ~own)
            except UserError:
                # The others don't reach this process at all, so real data like it would be refused in the same way.
                yield name, None

    @property
    def _binning(self) -> Array:
        return self.weighted.reference.counter.truth.binning

    @cached_property
    def _reco(self) -> tuple[Array, Array, Array]:
        """The data in the reco bins, their covariance about the reweighted simulation, and their entries."""
        observed = self.data.reco @ self.weighted.reference.counter.reco.binning
        covariance = self.data.reco_squares + self.weighted.reco[2]
        covariance = sum((shift.covariance for shift in self.reco_shifts.values()), covariance)
        return observed, covariance, entries(observed, self.data.reco_squares.diagonal())

    def _folded(self, truth: Array) -> Array:
        """Through the migration matrices. What lies in no truth bin stays as the prior has it."""
        found = []
        for migration, part in zip(self.weighted.migrations, self.weighted.reference.counter.truth.parts, strict=True):
            prior = migration.counts.sum(axis=0)[:-1]
            ratio = np.divide(truth[part], prior, out=np.ones(len(prior)), where=prior > 0)
            found.append(migration.counts[:-1] @ np.append(ratio, 1))
        return np.concatenate(found)

    def fold_back(self) -> float | None:
        """The result, passed through the detector's migration, must give the data's reco spectra."""
        observed, covariance, counts = self._reco
        return self._chi2(observed - self._folded(self.solution.values), covariance, counts)

    def reco_match(self) -> float:
        """The prior's own fit compares many reco distributions at once, and must describe them."""
        prior = self.setup.prior
        return float(1 - chndtr(prior.chi2, prior.ndf, TOLERATED_MISFIT / noise(prior, prior.weights)))

    def bottom_line(self) -> float | None:
        """Unfolding adds no information, so it must not exclude a model more strongly than the reco events do.

        The model lies between the reweighted simulation and the training's own (Cousins, May and Sun, 1607.07038).
        """
        weighted, seen = self.weighted, self.weighted.table.passes_reco
        plain = weighted.table.weight * weighted.reference.thinned.boost
        change = plain * weighted.weights[seen].sum() / plain[seen].sum() - weighted.weights
        nominal, step = weighted.total(weighted.weights), weighted.total(change)
        scatter = self.data.squares + self.solution.sources["simulation"]

        def test(bins: Array) -> float:
            def distance(difference: Array, covariance: Array) -> float:
                return agreement(difference[bins], covariance[np.ix_(bins, bins)]).chi2 ** 0.5

            share = min(1.0, BOTTOM_LINE_DISTANCE / max(distance(step, scatter), 1e-9))
            before = distance(self.data.linear - nominal - share * step, scatter)
            model = (weighted.weights + share * change) @ weighted.true
            after = distance(self.solution.values - model, self.solution.covariance)
            # Each distance scatters by about 1.
            return float(ndtr(before - after))

        return self._worst(self.solution.entries >= FEWEST_ENTRIES, test)

    def pulls(self) -> float | None:
        """Pseudo-experiments, each with a prior of its own, must scatter no more than the statistical uncertainty."""
        reference, rng = self._small, np.random.default_rng(self.setup.data.seed)
        expected, event = reference.thinned.weights(self.setup.prior), reference.thinned.table.event
        central = self._refitted(expected)
        centre = expected @ reference.drawn + central.correction
        # Rows are drawn by event, so that the pseudo-data have the weights and the size of the data.
        typical = np.bincount(event, abs(expected))[event] / np.bincount(event)[event]
        rates = np.zeros(event[-1] + 1)
        rates[event] = typical / self.setup.event_weight
        unit = np.divide(expected, rates[event], out=np.zeros(len(event)), where=typical > 0)
        covariance = central.squares(unit * np.sqrt(rates[event]))
        squares = np.zeros(len(centre))
        for _ in range(PSEUDO_EXPERIMENTS):
            pseudo_data = unit * rng.poisson(rates)[event]
            values = pseudo_data @ reference.drawn + self._prior_of(pseudo_data).weights @ reference.missing
            squares += (values - centre) ** 2
        usable = (self.solution.entries >= FEWEST_ENTRIES) & (covariance.diagonal() > 0)
        if not usable.any():
            return None
        # A sum of correlated squared pulls follows a scaled chi2 (Satterthwaite 1946).
        scale = (correlation(covariance)[np.ix_(usable, usable)] ** 2).sum() / usable.sum()
        total = (squares[usable] / covariance.diagonal()[usable]).sum()
        return float(chdtrc(PSEUDO_EXPERIMENTS * usable.sum() / scale, total / scale))

    def iterative_bayes(self) -> float | None:
        """D'Agostini's unfolding of each reco spectrum (NIM A 362, 487) must agree with the result."""
        observed, covariance, _ = self._reco
        covariance = covariance - sum((shift.covariance for shift in self.reco_shifts.values()), 0 * covariance)
        values, spread = np.zeros(len(observed)), self.solution.covariance
        for migration, part in zip(self.weighted.migrations, self.weighted.reference.counter.truth.parts, strict=True):
            values[part], jacobian = iterative_bayes(migration.counts, observed[part])
            spread[part, part] += jacobian @ covariance[part, part] @ jacobian.T
        # Where almost nothing is reconstructed in the bins, the iteration has nothing to work on.
        seen = np.concatenate([each.counts[:-1, :-1].sum(axis=0) for each in self.weighted.migrations])
        return self._chi2(
            values - self.solution.values, spread, np.minimum(self.solution.entries, seen / self.setup.event_weight)
        )


def iterative_bayes(counts: Array, observed: Array, iterations: int = BAYES_ITERATIONS) -> tuple[Array, Array]:
    """t <- t / efficiency * R' (observed / (R t)), and its derivative by `observed`.

    `counts` are a Migration's, whose last truth bin is fitted like the others and then dropped.
    """
    counts = np.maximum(counts, 0)
    truth = counts.sum(axis=0)
    response = counts[:-1] / np.where(truth > 0, truth, np.inf)
    inverse, jacobian = np.divide(1, response.sum(axis=0), out=0 * truth, where=response.any(axis=0)), 0 * response.T
    for _ in range(iterations):
        folded = np.where(response @ truth > 0, response @ truth, np.inf)
        unfolding = (truth * inverse)[:, None] * response.T / folded
        factor = inverse * (response.T @ (observed / folded))
        jacobian = unfolding + factor[:, None] * jacobian - unfolding * (observed / folded) @ response @ jacobian
        truth = truth * factor
    return truth[:-1], jacobian[:-1]
