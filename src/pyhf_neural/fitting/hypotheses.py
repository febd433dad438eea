"""The fits that tests of a signal share, whether their distributions come from formulas or from toys."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.newton import Minima
from pyhf_neural.fitting.optimum import check_above
from pyhf_neural.fitting.problem import Problem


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

    def conditional(self, mu: float) -> Minima:
        """The fit to the real data with the POI at mu."""
        if mu not in self._conditional:
            start = self._visible.start[None]
            found = self._visible.profile(start, np.array([self.poi]), np.array([[mu]]))
            self._conditional[mu] = self._visible.required(found, f" at {self.name} = {mu:g}")
        return self._conditional[mu]

    def asimov(self, mu: float) -> Array:
        """What every measurement would be on average if the fit with the POI at mu were the truth."""
        return self.problem.model.possible_data(
            self.conditional(mu).x[0], f"At {self.name} = {mu:g}", self.problem.bins
        )

    @cached_property
    def free(self) -> Minima:
        return self.problem.minimum()

    def restart(self, deeper: Minima) -> None:
        self.free = min(self.problem.minimum(deeper.x[0]), deeper, key=lambda found: found.deviance[0])

    def above_free(self, found: Minima) -> Array:
        """The deviance of fits to the data, above the free fit's. What is left below 0 is within their tolerance."""
        check_above(found, self.free.deviance[0])
        return np.maximum(found.deviance - self.free.deviance, 0)

    def q_tilde(self, found: Minima) -> Array:
        """Of fits to the data with the POI fixed. Data that prefer more signal are no evidence against it."""
        return np.where(found.x[:, self.poi] > self.free.x[0, self.poi], self.above_free(found), 0)

    def expected_signal(self, mu: float) -> tuple[Array, Array]:
        """Each fitted bin's background, and what a POI of mu adds to it, with the background-only fit's parameters."""
        x = self.conditional(0.0).x.repeat(2, axis=0)
        x[1, self.poi] = mu
        without, with_signal = self.problem.model.rates.at(x).rate[:, self.problem.bins]
        # Sample by sample, so that a tiny signal is not lost in rounding.
        return without.sum(axis=1), (with_signal - without).sum(axis=1)
