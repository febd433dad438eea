"""The fits that tests of a signal share, whether their distributions come from formulas or from toys."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.newton import Minima
from pyhf_neural.fitting.optimum import check_above
from pyhf_neural.fitting.problem import Problem

# A signal of less than this many events changes no test statistic.
NOTICEABLE = 1e-3
WIDER = "A test of the signal needs some background there: use wider bins"


class SignalTests:
    """q0 and q-tilde (Cowan, Cranmer, Gross and Vitells, arXiv:1007.1727, equations 12 and 16).

    Both are defined for a POI that is free, stops at 0 and has no upper bound, whatever the measurement says. Yields
    stay at or above 0, since data are generated from them. `real` masks the bins whose data may be used. If others
    are fitted too, the data have no test statistic, and only expected results exist.
    """

    def __init__(self, problem: Problem, poi: int, real: Array) -> None:
        self.problem, self.poi = replace(problem.bounded(poi, 0, np.inf), physical=True), poi
        self.name, self.has_data = problem.model.parameters.names[poi], not (problem.bins & ~real).any()
        self._visible = replace(self.problem, bins=problem.bins & real)
        self._conditional: dict[float, Minima] = {}
        self.notes: list[str] = []

    def conditional(self, mu: float) -> Minima:
        """The fit to the real data with the POI at mu."""
        if mu not in self._conditional:
            start = self._visible.start[None]
            found = self._visible.profile(start, np.array([self.poi]), np.array([[mu]]))
            self._conditional[mu] = self._visible.required(found, f" at {self.name} = {mu:g}. {WIDER}")
        return self._conditional[mu]

    def asimov(self, mu: float) -> Array:
        """What every measurement would be on average if the fit with the POI at mu were the truth."""
        return self.problem.model.possible_data(
            self.conditional(mu).x[0], f"At {self.name} = {mu:g}", self.problem.bins
        )

    @cached_property
    def free(self) -> Minima:
        found = self.problem.best_fit(self.poi)
        return self.problem.best_fit(self.poi) if self._forbid_inversion(found) else found

    def restart(self, deeper: Minima) -> None:
        if self._forbid_inversion(deeper):
            self.free = self.problem.best_fit(self.poi)
        else:
            self.free = min(self.problem.minimum(deeper.x[0]), deeper, key=lambda found: found.deviance[0])

    def _signal(self, x: Array, mu: float = 1.0) -> tuple[Array, Array]:
        """Each sample's rates at a POI of 0, and what mu adds to them, so that rounding can't hide a tiny signal."""
        both = x[None].repeat(2, axis=0)
        both[:, self.poi] = 0, mu
        without, with_signal = self.problem.model.rates.at(both).rate
        return without, with_signal - without

    def _forbid_inversion(self, best: Minima) -> bool:
        """Narrow the bounds if this fit is best only because a histosys has turned the signal negative.

        A huge POI then cancels the background, which explains a deficit better than no signal does. Each histosys is
        from now on kept where it alone leaves the signal at or above 0.
        """
        rates, cells = self.problem.model.rates, self._signal(self.problem.start)[1] > 0
        effect = self._signal(best.x[0], best.x[0, self.poi])[1].sum(axis=1)
        if (
            self.notes
            or not (cells.any(axis=1) & (effect < -NOTICEABLE) & (self.problem.data[: rates.bins] == 0)).any()
        ):
            return False
        # Beyond +-1 a shift is a straight line, which takes away this fraction of the signal with each sigma.
        slopes = [(side * rates.odd[cells] + rates.even[cells]) / -rates.nominal[cells, None] for side in (-1, 1)]
        down, up = (1 / np.clip(each.max(axis=0), 1e-9, 1) for each in slopes)
        where = np.arange(rates.shifting)
        ends = [np.clip(end, self.problem.low[where], self.problem.high[where]) for end in (-down, up)]
        self.problem, self._visible = (each.bounded(where, *ends) for each in (self.problem, self._visible))
        self.notes.append("A shape systematic could turn the signal negative, and was kept from doing so.")
        return True

    def above_free(self, found: Minima) -> Array:
        """The deviance of fits to the data, above the free fit's. What is left below 0 is within their tolerance."""
        check_above(found, self.free.deviance[0])
        return np.maximum(found.deviance - self.free.deviance, 0)

    def q_tilde(self, found: Minima) -> Array:
        """Of fits to the data with the POI fixed. Data that prefer more signal are no evidence against it."""
        return np.where(found.x[:, self.poi] > self.free.x[0, self.poi], self.above_free(found), 0)

    def expected_signal(self, mu: float) -> tuple[Array, Array]:
        """Each fitted bin's background, and what a POI of mu adds to it, with the background-only fit's parameters."""
        background, signal = self._signal(self.conditional(0.0).x[0], mu)
        return background.sum(axis=1)[self.problem.bins], signal.sum(axis=1)[self.problem.bins]
