"""Pseudo-experiments: the POI's pulls, and CLs and limits where counts are too low for the asymptotic formulas."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError, about
from pyhf_neural.fitting.asymptotics import SIGMAS, Bands
from pyhf_neural.fitting.hypotheses import SignalTests
from pyhf_neural.fitting.likelihood import NOTHING
from pyhf_neural.fitting.minimiser import batches, heavy_batches, keep_deeper, light_batches
from pyhf_neural.fitting.model import BinnedModel
from pyhf_neural.fitting.newton import Minima
from pyhf_neural.fitting.optimum import Optimum, settled
from pyhf_neural.fitting.problem import Problem
from pyhf_neural.parallel import one_blas_thread, parallel_map

# A task holds no more toys than it would of this many parameters, so that small models spread over a cluster too.
LEAST_NUMBERS = 1000
# Test statistics this close count as equal. It is a hundred times the fits' tolerance.
TIE = 1e-4
# With fewer toys in the tail, a p-value is uncertain by more than a third.
FEWEST_IN_TAIL = 10
# A limit is interpolated in log(CLs) between tested values whose ratio is at most this.
BRACKET = 1.15
# The search for a limit ends after so many values, or this many times above the lowest.
MOST_VALUES, FARTHEST = 80, 100.0
_NONE = np.zeros(0, dtype=int)


def _tasks(model: BinnedModel, count: int) -> list[slice]:
    return batches(count, max(model.bins + model.parameters.size, LEAST_NUMBERS))


def _gaussian(model: BinnedModel) -> tuple[Array, Array]:
    """Which measurements are Gaussian, and their widths."""
    normal = ~model.parameters.is_poisson[model.constrained]
    return np.concatenate([np.zeros(model.bins, dtype=bool), normal]), model.parameters.scale[model.constrained[normal]]


def _at_truth(problem: Problem, x: Array, means: Array) -> Optimum:
    """The fit to the expectation, which is the truth itself. Toys start from it."""
    return Optimum(problem.with_data(means), Minima(x[None], np.zeros(1), np.zeros(1), np.ones(1, bool), np.zeros(1)))


def _profiled(first: Optimum, poi: int) -> tuple[float, float]:
    """The POI's value and uncertainty in a toy whose Hessian is not positive, such as one without events."""
    minima = [first]
    return settled(
        lambda: (minima[-1].x[poi], minima[-1].uncertainty(poi)), lambda x: minima.append(first.restarted(x))
    )


def _fit_toys(truth: Optimum, poi: int, seed: int, numbers: range) -> Array:
    problem, means = truth.problem, truth.problem.data
    (normal, widths), data = _gaussian(problem.model), np.zeros((len(numbers), len(means)))
    for drawn, number in zip(data, numbers, strict=True):
        rng = np.random.default_rng([seed, number])
        drawn[:], drawn[normal] = rng.poisson(abs(means)), rng.normal(means[normal], widths)
    data, copies = np.unique(data, axis=0, return_inverse=True)
    errors = np.zeros(len(data))
    with one_blas_thread(), about("A toy can't be fitted"):
        found = truth.refit(_NONE, np.zeros((len(data), 0)), data)
        for toy in np.flatnonzero(np.isinf(found.deviance)):
            problem.with_data(data[toy]).required(found.take(slice(toy, toy + 1)))
        likelihood = problem.likelihood(data)
        for rows in heavy_batches(likelihood, len(data)):
            part, x = likelihood.take(rows), found.x[rows]
            gradient, hessian = part.derivatives(part.at(x), np.ones(len(x), dtype=bool))
            for row, covariance in enumerate(hessian.covariances(np.tile(problem.free, (len(x), 1)))):
                toy = rows.start + row
                if covariance is None:
                    derivatives, one = (gradient[row], hessian.take(np.array([row]))), found.take(slice(toy, toy + 1))
                    odd = Optimum(problem.with_data(data[toy]), one, poi, derivatives)
                    found.x[toy, poi], errors[toy] = _profiled(odd, poi)
                else:
                    errors[toy] = np.sqrt(covariance.variances[poi])
    return np.column_stack([found.x[:, poi], errors])[copies.ravel()]


def pulls(problem: Problem, x: Array, means: Array, poi: int, count: int, seed: int) -> Array:
    """(toys, 2): the POI's value and uncertainty in each. Each toy has its own random stream, and none is dropped."""
    work = partial(_fit_toys, _at_truth(problem, x, means), poi, seed)
    tasks = [range(count)[part] for part in _tasks(problem.model, count)]
    return np.concatenate(list(parallel_map(work, tasks, label="Fitting toys")))


def _q_tilde(truth: Optimum, poi: int, mu: float, data: Array) -> Array:
    with one_blas_thread(), about("A toy can't be fitted"):
        free = truth.refit(_NONE, np.zeros((len(data), 0)), data)
        q, rows = np.zeros(len(data)), np.flatnonzero(free.x[:, poi] < mu)
        if len(rows):
            fixed = truth.refit(np.array([poi]), np.full((len(rows), 1), mu), data[rows])
            # A fit with the POI fixed that ends below the free one starts a better free fit.
            if len(lower := np.flatnonzero(fixed.deviance < free.deviance[rows] - TIE)):
                again = truth.problem.profile(fixed.x[lower], _NONE, np.zeros((len(lower), 0)), data[rows[lower]])
                keep_deeper(free, rows[lower], again)
            q[rows] = np.maximum(fixed.deviance - free.deviance[rows], 0) * (free.x[rows, poi] < mu)
    return q


class _Ensemble(NamedTuple):
    """The distinct toys of one hypothesis, and how often each was drawn."""

    truth: Optimum
    data: Array
    copies: Array


class ToyTests:
    """CLs from toys, generated as at the LHC: from the fits to the data with the POI at mu and at 0.

    Auxiliary measurements fluctuate too. Every value of mu uses the same random numbers, in a Latin hypercube, so that
    CLs is smooth in mu, and the tails of a counting experiment are right to one toy.

    The toys of both hypotheses count for both tails, each with the weight p / (p_signal + p_background) of the
    hypothesis in question (Veach and Guibas, SIGGRAPH 1995). The background's toys then fill the signal's far tail.
    """

    def __init__(self, tests: SignalTests, count: int, seed: int) -> None:
        from scipy.stats import qmc

        if count < FEWEST_IN_TAIL:
            raise UserError(f"CLs needs hundreds of toys at least, not {count}.")
        self.tests, self.count = tests, count
        self._uniform = qmc.LatinHypercube(len(tests.problem.data), seed=np.random.default_rng(seed)).random(count)
        self._background, self._tested = self._generate(0.0), dict[float, Array]()

    def _generate(self, mu: float) -> _Ensemble:
        from scipy.stats import poisson

        problem, means = self.tests.problem, self.tests.asimov(mu)
        (normal, widths), data = _gaussian(problem.model), np.zeros(self._uniform.shape)
        data[:, ~normal] = poisson.ppf(self._uniform[:, ~normal], means[~normal])
        data[:, normal] = means[normal] + widths * ndtri(self._uniform[:, normal])
        # The measurement of a fixed parameter adds the same to every fit, and would only make equal toys differ.
        silent = np.concatenate([~problem.bins, ~problem.free[problem.model.constrained]])
        distinct, copies = np.unique(np.where(silent, means, data), axis=0, return_counts=True)
        return _Ensemble(_at_truth(problem, self.tests.conditional(mu).x[0], means), distinct, copies)

    def _statistics(self, mu: float, toys: _Ensemble) -> Array:
        work, tasks = (
            partial(_q_tilde, toys.truth, self.tests.poi, mu),
            _tasks(toys.truth.problem.model, len(toys.data)),
        )
        label = f"Toys at {self.tests.name} = {mu:.3g}"
        return np.concatenate(list(parallel_map(work, [toys.data[part] for part in tasks], label=label)))

    def _deviances(self, data: Array, truth: Optimum) -> Array:
        likelihood, x = self.tests.problem.likelihood(data), np.broadcast_to(truth.x, (len(data), len(truth.x)))
        return np.concatenate(
            [likelihood.take(rows).at(x[rows]).deviance for rows in light_batches(likelihood, len(x))]
        )

    def _cls(self, mu: float) -> Array:
        """The five expected values, and then the data's."""
        if mu in self._tested:
            return self._tested[mu]
        both = self._generate(mu), self._background
        q = np.concatenate([self._statistics(mu, toys) for toys in both])
        data, copies = np.concatenate([toys.data for toys in both]), np.concatenate([toys.copies for toys in both])
        log_ratio = (self._deviances(data, both[1].truth) - self._deviances(data, both[0].truth)) / 2
        signal, background = copies * expit(log_ratio), copies * expit(-log_ratio)
        thresholds = np.quantile(q, ndtr(SIGMAS), method="inverted_cdf", weights=background)
        if self.tests.has_data:
            thresholds = np.append(thresholds, self.tests.q_tilde(self.tests.conditional(mu)))
        tails = q >= thresholds[:, None] - TIE
        if self.tests.has_data and (count := tails[-1] @ copies) < FEWEST_IN_TAIL:
            raise UserError(
                f"Only {count} toys lie as far below the signal as the data, which is too few for CLs. Use more toys."
            )
        values = (tails @ signal / signal.sum()) / (tails @ background / background.sum())
        # The data count as one more toy, which makes a p-value valid (Davison and Hinkley, Bootstrap Methods).
        values[len(SIGMAS) :] += 1 / self.count
        # The ratio of two estimated tails can pass 1, which CLs can't.
        self._tested[mu] = np.minimum(values, 1)
        return self._tested[mu]

    def _bands(self, values: Array) -> Bands:
        return Bands(float(values[-1]) if self.tests.has_data else None, values[: len(SIGMAS)].tolist())

    def cls(self, mu: float) -> Bands:
        return self._bands(self._cls(mu))

    def _crossing(self, column: int, level: float) -> float:
        """Where CLs falls below the level for good, or infinity if it never does."""
        while len(self._tested) < MOST_VALUES:
            values = sorted(self._tested)
            curve = np.array([self._tested[mu][column] for mu in values])
            above = np.flatnonzero(curve > level)
            if not len(above):
                self._cls(values[0] / 1.5)
            elif (last := above[-1]) == len(values) - 1:
                if values[-1] > FARTHEST * values[0]:
                    return np.inf
                self._cls(values[-1] * 1.5)
            elif values[last + 1] > BRACKET * values[last]:
                self._cls(float(np.sqrt(values[last] * values[last + 1])))
            else:
                return float(
                    np.interp(-np.log(level), -np.log(curve[last : last + 2] + NOTHING), values[last : last + 2])
                )
        return np.inf

    def limit(self, level: float, guess: Bands) -> Bands:
        """`guess` has the asymptotic limits."""
        if self.count * level < FEWEST_IN_TAIL * 2:
            raise UserError(f"A limit at this level needs at least {int(np.ceil(FEWEST_IN_TAIL * 2 / level))} toys.")
        self._cls(guess.expected[2])
        columns = [5, 2, 3, 1, 4, 0] if self.tests.has_data else [2, 3, 1, 4, 0]
        for column in columns:
            self._crossing(column, level)
        # Values that were tested for one band sharpen the others too.
        limits = np.array([self._crossing(column, level) for column in sorted(columns)])
        if np.isinf(limits[2]) or np.isinf(limits[len(SIGMAS) :]).any():
            raise UserError(f"CLs from {self.count} toys does not fall to {level:.3g}, so there is no limit.")
        return self._bands(limits)

    def values_around(self, limits: Bands) -> Array:
        """Where to draw CLs: at the values that the search for these limits tested."""
        return np.array(sorted(self._tested))

    def curves(self, values: Array) -> tuple[Array | None, Array]:
        table = np.array([self._cls(mu) for mu in values])
        return table[:, -1] if self.tests.has_data else None, table[:, : len(SIGMAS)]
