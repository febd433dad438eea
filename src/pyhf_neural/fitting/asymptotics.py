"""CLs, limits and significances from the asymptotic formulas of Cowan, Cranmer, Gross and Vitells (arXiv:1007.1727)."""

from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import minimiser, roots
from pyhf_neural.fitting.hypotheses import WIDER, SignalTests
from pyhf_neural.fitting.likelihood import NOTHING
from pyhf_neural.fitting.newton import Minima, within
from pyhf_neural.fitting.optimum import UNDERCUT

# The expected results are those for data that fall so many sigma below the background, in pyhf's order.
SIGMAS = np.array([2.0, 1.0, 0.0, -1.0, -2.0])
# With fewer effective events, the formulas can give a limit that is too tight by a tenth and more. In a counting
# experiment, this is signal plus background at the median limit, for a background of 4.
FEWEST_EVENTS = 10
# Where CLs has not fallen to its level at this many times the limit without systematics, there is no limit.
FARTHEST = 1e5
CURVE_POINTS = 16


class Bands(NamedTuple):
    """A result on the data, which is None if they are blinded, and the five expected ones."""

    on_data: float | None
    expected: list[float]


def log_cls(q: Array, q_asimov: Array) -> Array:
    """log(CLs) for q-tilde (equations 65 to 67), finite for any signal and any deficit.

    CLs = Phi(-t - a) / Phi(-t), with a = sqrt(q_asimov) and t = sqrt(q) - a, or t = (q - a^2) / 2a once q > a^2. There
    both tails are written as Phi(-t) = erfcx(t / sqrt(2)) * exp(-t^2 / 2) / 2, whose exponents differ by exactly q / 2.
    """
    a = np.sqrt(q_asimov)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = (q - q_asimov) / (2 * a)
        tails = np.where(a > 0, np.log(erfcx((t + a) / np.sqrt(2)) / erfcx(t / np.sqrt(2))), 0) - q / 2
        result = np.where(q > q_asimov, tails, log_ndtr(-np.sqrt(q)) - log_ndtr(a - np.sqrt(q)))
    # An infinite q says that this signal can't give the data at all.
    return np.where(np.isinf(q), -np.inf, np.minimum(result, 0))


def log_expected_cls(q_asimov: Array, sigmas: Array) -> Array:
    return np.minimum(log_ndtr(-np.sqrt(q_asimov) - sigmas) - log_ndtr(-sigmas), 0)


def effective_events(background: Array, signal: Array, *, with_signal: bool = True) -> float:
    """The count of the one bin whose Poisson distribution is as skewed as these bins' sum, weighted by s / (s + b)."""
    total = np.maximum(background + signal, background)
    weights = np.divide(abs(signal), total, out=np.zeros(len(total)), where=total > 0)
    if not weights.any():
        return np.inf
    weights, means = weights / weights.max(), total if with_signal else abs(background)
    return float((means @ weights**2) * ((means @ weights**2) / (means @ weights**3 + NOTHING)) ** 2)


class _Profile:
    """The fits to one set of data along the POI, each of which helps to start the next."""

    def __init__(self, tests: SignalTests, data: Array, first: Array) -> None:
        self.poi, self.problem, self.data, self.known = tests.poi, tests.problem, data, first

    def starts(self, values: Array) -> Array:
        """For each value, the best of the nearest fit, the nearest below it, and the line through the nearest two."""
        known, poi = self.known, self.poi
        if len(known) == 1 or not len(values):
            return known[:1].repeat(len(values), axis=0)
        gaps = values[:, None] - known[:, poi]
        nearest, second = known[abs(gaps).argsort(axis=1)[:, :2].T]
        step, span = values - nearest[:, poi], second[:, poi] - nearest[:, poi]
        # A line through two close points is not followed far.
        fraction = np.divide(step, span, out=np.zeros(len(span)), where=abs(step) < 3 * abs(span))
        below = known[np.where(gaps > 0, gaps, np.inf).argmin(axis=1)]
        starts = np.stack([nearest + fraction[:, None] * (second - nearest), nearest, below])
        starts[..., poi] = values
        starts = within(starts, self.problem.low, self.problem.high)
        likelihood = self.problem.likelihood(self.data[None].repeat(len(values), axis=0))
        with np.errstate(all="ignore"):
            deviances = np.array([likelihood.at(each).deviance for each in starts])
        # Only a negative yield takes a deviance below 0, and is no place to start.
        return starts[np.where(deviances > -UNDERCUT, deviances, np.inf).argmin(axis=0), np.arange(len(values))]

    def learn(self, found: Minima) -> None:
        self.known = np.concatenate([found.x[found.converged], self.known])


class Asymptotics:
    def __init__(self, tests: SignalTests) -> None:
        self.tests, first = tests, tests.free if tests.has_data else tests.conditional(0.0)
        self._asimov = _Profile(tests, tests.asimov(0.0), tests.conditional(0.0).x)
        self._data = _Profile(tests, tests.problem.data, first.x)
        if tests.has_data:
            tests.above_free(tests.conditional(0.0))

    def _statistics(self, values: Array, on_data: Array, *, twice: bool = False) -> tuple[Array, Array]:
        """q-tilde of the Asimov data at `values`, and of the data at `on_data`, from one batch of fits.

        The fits walk on from earlier ones. With `twice` they also start afresh, and look for other valleys.
        """
        tests, split, both = self.tests, len(values), np.concatenate([values, on_data])[:, None]
        data = np.repeat([self._asimov.data, self._data.data], [split, len(on_data)], axis=0)
        starts = np.concatenate([self._asimov.starts(values), self._data.starts(on_data)])
        found = tests.problem.profile(starts, np.array([tests.poi]), both, data, walking=not twice, twice=twice)
        asimov, real = found.take(slice(split)), found.take(slice(split, None))
        self._asimov.learn(asimov)
        if twice and len(on_data) and not self._data.data[: tests.problem.model.rates.bins].all():
            # Empty bins let a fit settle where a yield vanishes. The Asimov data's fits show the way round that.
            again = tests.problem.profile(self._asimov.starts(on_data), np.array([tests.poi]), on_data[:, None])
            deeper = np.flatnonzero(again.deviance < real.deviance)
            real.put(deeper, again.take(deeper))
        self._data.learn(real)
        # The Asimov data's free fit meets every measurement, so its deviance is 0.
        return np.maximum(asimov.deviance, 0), tests.q_tilde(real) if len(on_data) else on_data

    def curves(self, values: Array, *, twice: bool = False) -> tuple[Array | None, Array]:
        """CLs at each value: of the data, and expected as (values, 5)."""
        q_asimov, q = self._statistics(values, values if self.tests.has_data else values[:0], twice=twice)
        on_data = np.exp(log_cls(q, q_asimov)) if self.tests.has_data else None
        return on_data, np.exp(log_expected_cls(q_asimov[:, None], SIGMAS))

    def cls(self, mu: float) -> Bands:
        on_data, expected = self.curves(np.array([mu]), twice=True)
        return Bands(None if on_data is None else float(on_data[0]), expected[0].tolist())

    def _excess(self, rows: Array, values: Array, level: float, *, twice: bool = False) -> Array:
        """Rises through 0 at the limit, nearly linearly. Rows 0 to 4 are the expected limits, and row 5 the data's."""
        band = rows < len(SIGMAS)
        q_asimov, q = self._statistics(values, values[~band], twice=twice)
        logs = np.concatenate([log_expected_cls(q_asimov[band], SIGMAS[rows[band]]), log_cls(q, q_asimov[~band])])
        return np.sqrt(logs / np.log(level)) - 1

    def _width(self) -> float:
        """A first guess of the POI's uncertainty: its statistical one, with at least one event in each bin."""
        background, signal = self.tests.expected_signal(1.0)
        if not (information := signal**2 @ (1 / np.maximum(background, 1))) > 1e-80:
            raise UserError(f"'{self.tests.name}' changes no yield in the fitted channels, so it has no limit.")
        return float(information**-0.5)

    def limit(self, level: float) -> Bands:
        """The POI values at which CLs is `level`. An expected one that is never reached is infinite."""
        tests, width = self.tests, self._width()
        guess = width * np.array([1.2, 1.6, 2.2, 3.0, 4.0, 2.2][: len(SIGMAS) + tests.has_data])
        guess[len(SIGMAS) :] += tests.free.x[0, tests.poi] if tests.has_data else 0
        farthest = np.full(len(guess), FARTHEST * guess.max())
        for _ in range(minimiser.MAX_ROUNDS):
            limits = roots.crossings(
                lambda rows, mu: self._excess(rows, mu, level), -np.ones(len(guess)), guess, farthest
            )
            # Fits that walk from one value to the next stay in their valley, so fresh ones must confirm the result.
            rows = np.flatnonzero(np.isfinite(limits))
            before, known = (self._asimov.known, self._data.known), len(self._asimov.known)
            if not len(rows) or (self._excess(rows, limits[rows] * (1 + 1e-5), level, twice=True) > -UNDERCUT).all():
                break
            self._asimov.known = self._asimov.known[: len(self._asimov.known) - known]
            self._data.known = self._data.known[: max(1, len(self._data.known) - len(before[1]))]
            guess[rows] = limits[rows] * 1.01
        else:
            raise UserError("The likelihood has so many minima that the limit could not be confirmed.")
        if np.isinf(limits[2]) or np.isinf(limits[len(SIGMAS) :]).any():
            raise UserError(
                f"CLs is still above {level:.3g} at {tests.name} = {farthest[0]:.3g}, so there is no limit: other "
                "parameters can imitate this signal, or remove it."
            )
        return Bands(float(limits[-1]) if tests.has_data else None, limits[: len(SIGMAS)].tolist())

    @staticmethod
    def values_around(limits: Bands) -> Array:
        """Where to draw CLs."""
        ends = np.array([*limits.expected, *([] if limits.on_data is None else [limits.on_data])])
        ends = ends[np.isfinite(ends)]
        return np.union1d(np.linspace(0, 1.15 * ends.max(), CURVE_POINTS + 1)[1:], ends)


def significances(tests: SignalTests) -> tuple[float | None, float]:
    """sqrt(q0) of the data, and of the Asimov data for a POI of 1 (equations 52 and 96)."""
    on_data = float(np.sqrt(tests.above_free(tests.conditional(0.0))[0])) if tests.has_data else None
    asimov = tests.problem.with_data(tests.asimov(1.0))
    found = asimov.profile(tests.conditional(1.0).x, np.array([tests.poi]), np.zeros((1, 1)), twice=True)
    return on_data, float(np.sqrt(max(asimov.required(found, f" at {tests.name} = 0. {WIDER}").deviance[0], 0)))
