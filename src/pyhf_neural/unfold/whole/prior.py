"""The prior of a whole-event model, fitted to the means of the data's reco descriptors.

log w = log(factor of the process) + sum over the truth descriptors x of f_x(x). The parameters minimise the chi2
between the data's means and the reweighted simulation's, under the penalty of `shrinkage`, by Gauss-Newton steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pyhf_neural.aliases import Array
from pyhf_neural.learning.training import isolated
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.table import NO_PROCESS, Simulation
from pyhf_neural.unfold.whole.composition import Composition
from pyhf_neural.unfold.whole.descriptors import Descriptors
from pyhf_neural.unfold.whole.shrinkage import Shrinkage, ShrunkFit, inverse

# The expected size of an observable's smooth and fine waves in log w, and of a process's log factor.
WAVE_WIDTHS, PROCESS_WIDTH, FIRMNESS = (0.03, 0.01), 1.5, 1.0
# The penalty on the variance of log w among one event's draws. It and the widths were tuned on a validation process,
# and on training processes that were left out in turn.
ROUGHNESS = 300.0
# Derivatives come from about this many simulated events, picked by their weight. The means always use all.
DERIVATIVE_ROWS = 10_000
# No step changes log w by more than this, as a root mean square over the simulation.
LARGEST_STEP = 1.0
MOST_ITERATIONS, SETTLED = 8, 0.08
# No additive w describes a new process exactly. Beyond this many events, more data don't sharpen the prior.
MOST_EVENTS = 100_000
# Added to each reco wave's variance, so that combinations that hardly vary in the simulation carry no weight.
VARIANCE_FLOOR = 2e-3


@dataclass(frozen=True)
class Means(Summary):
    """`waves` has the weighted sum of each reco wave. `softest` counts each collection's objects at its margin."""

    waves: Array
    softest: Array


class Coded(NamedTuple):
    """A simulation's descriptors: the truth's, loose and fiducial, and the reco's for the rows that pass it."""

    truth: Array
    fiducial: Array
    reco: Array


class MeanMatch(NamedTuple):
    """The data's mean reco waves less the simulation's, the inverse C^-1 of that gap's covariance, and J^T C^-1."""

    gap: Array
    precision: Array
    weighted: Array


def blur_of(descriptors: Descriptors, codes: Array) -> Array:
    """The covariance of the waves among the draws of one event, from codes of (events, draws, columns)."""
    some = codes[:: -(-len(codes) // (4 * DERIVATIVE_ROWS))]
    gap = descriptors.features(some[:, 0]) - descriptors.features(some[:, 1])
    return (gap.T @ gap).astype(float) / (2 * len(gap))


def picked(weight: Array, most: int) -> tuple[Array, Array]:
    """About `most` rows by systematic sampling, each with a chance that follows its weight, and their new weights."""
    chance = np.minimum(abs(weight) * (most / abs(weight).sum()), 1)
    for _ in range(3):
        chance = np.minimum(chance * (most / chance.sum()), 1)
    rows = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))
    return rows, weight[rows] / chance[rows]


@dataclass(frozen=True)
class Vocabulary:
    """The descriptors of both levels, and the classifiers that read the truth's."""

    truth: Descriptors
    fiducial: Descriptors
    reco: Descriptors
    composition: Composition
    processes: int
    blur: Array

    @property
    def roughness(self) -> Array:
        """theta^T blur theta is the variance of log w among one event's draws, which the data can hardly measure."""
        return ROUGHNESS * np.pad(self.blur, (0, self.processes))

    def code(self, table: Simulation) -> Coded:
        return Coded(
            self.truth.of(table.truth), self.fiducial.of(table.truth), self.reco.of(table.reco[table.passes_reco])
        )

    @cached_property
    def shrinkage(self) -> Shrinkage:
        counts = [table.shape[1] for table in self.truth.waves]
        return Shrinkage.of(counts, WAVE_WIDTHS, self.processes, PROCESS_WIDTH, FIRMNESS)


@dataclass(frozen=True)
class EventPrior(Prior):
    """`centres` are the means of the truth's and the reco's waves.

    `corrections` keeps what `calibration` has found for this prior.
    """

    summary: Means
    vocabulary: Vocabulary
    table: Simulation
    coded: Coded
    solution: ShrunkFit
    match: MeanMatch
    centres: tuple[Array, Array]
    log_scale: float
    chi2: float
    ndf: float
    corrections: dict[int, Array] = field(default_factory=dict)

    @property
    def _mixing(self) -> Array:
        return np.exp(self.solution.theta[-self.vocabulary.processes :])

    def log_weight(self, codes: Array, membership: Array) -> Array:
        """For codes of (..., columns), and each process's probability."""
        waves = self.solution.theta[: -self.vocabulary.processes]
        return self.log_scale + self.vocabulary.truth.evaluate(waves, codes) + np.log(membership @ self._mixing)

    @isolated()
    def _described(self, table: Simulation) -> tuple[Array, Array]:
        """Where a row's process is unknown, the classifier's probabilities take the place of its label."""
        codes = self.coded.truth if table is self.table else self.vocabulary.truth.of(table.truth)
        membership, unknown = np.eye(self.vocabulary.processes)[table.process], table.process == NO_PROCESS
        membership[unknown] = self.vocabulary.composition.membership(codes[unknown])
        return codes, membership

    @cached_property
    def weights(self) -> Array:
        return self.table.weight * self.factors(self.table)

    def factors(self, table: Simulation) -> Array:
        return np.exp(self.log_weight(*self._described(table)))

    def directions(self, table: Simulation) -> Array:
        codes, membership = self._described(table)
        blame = membership * self._mixing / (membership @ self._mixing)[:, None]
        found = np.hstack([self.vocabulary.truth.features(codes), blame, np.ones((len(codes), 1))], dtype=np.float32)
        found[:, :-1] -= self.centres[0]
        return found

    def influence(self, reco: Array) -> Array:
        descriptors = self.vocabulary.reco
        waves = descriptors.features(descriptors.of(reco)) - self.centres[1]
        moved = np.hstack(
            [
                waves @ (self.match.weighted.T @ self.solution.covariance).astype(np.float32),
                np.ones((len(reco), 1), np.float32),
            ]
        )
        return moved / np.float32(self.summary.total)

    def unexplained(self, changes: Sequence[Summary]) -> tuple[Array, Array]:
        waves = [each.waves - each.total * self.centres[1] for each in changes if isinstance(each, Means)]
        moves, (gap, precision, weighted) = np.array(waves).T / self.summary.total, self.match
        pulled = weighted @ moves
        return moves.T @ precision @ gap, moves.T @ precision @ moves - pulled.T @ self.solution.covariance @ pulled

    @property
    def open(self) -> Array:
        covariance = self.solution.covariance
        penalty = self.vocabulary.shrinkage.penalty(self.solution.strengths)
        return linalg.block_diag(covariance @ (np.diag(penalty) + self.vocabulary.roughness) @ covariance, 0)


class Linearised(NamedTuple):
    """The reco waves' derivatives by theta, the inverse of their covariance over events, and the truth waves' mean."""

    jacobian: Array
    precision: Array
    centre: Array


class MomentFitter:
    """Fits priors with one simulation's reco events."""

    def __init__(self, vocabulary: Vocabulary, table: Simulation, coded: Coded) -> None:
        self.vocabulary, self.table, self.coded = vocabulary, table, coded
        weight = table.weight[table.passes_reco]
        self.weight, used = weight[weight != 0].astype(float), np.flatnonzero(table.passes_reco)[weight != 0]
        self.truth, self.reco = coded.truth[used], coded.reco[weight != 0]
        # Rows of no known process belong to none, and so leave the processes' factors at 1.
        self.membership = np.eye(vocabulary.processes + 1, vocabulary.processes, dtype=np.float32)[table.process[used]]
        self.indicators = vocabulary.truth.indicators(self.truth), vocabulary.reco.indicators(self.reco).T

    def _log_weight(self, theta: Array) -> Array:
        waves, processes = np.split(theta, [-self.vocabulary.processes])
        table = (self.vocabulary.truth.basis @ waves).astype(np.float32)
        return self.indicators[0] @ table + self.membership @ processes

    def _shares(self, log_weight: Array) -> Array:
        weight = self.weight * np.exp(log_weight - log_weight.max())
        return weight / weight.sum()

    def _means(self, shares: Array) -> Array:
        return self.vocabulary.reco.basis.T @ (self.indicators[1] @ shares.astype(np.float32)).astype(float)

    def _linearised(self, shares: Array) -> Linearised:
        rows, weight = picked(shares, DERIVATIVE_ROWS)
        weight = (weight / weight.sum()).astype(np.float32)
        truth = np.hstack([self.vocabulary.truth.features(self.truth[rows]), self.membership[rows]])
        reco, root = self.vocabulary.reco.features(self.reco[rows]), np.sqrt(abs(weight))[:, None]
        centre = weight @ truth
        truth -= centre
        truth *= root * np.sign(weight)[:, None]
        reco -= weight @ reco
        reco *= root
        covariance = (reco.T @ reco).astype(float) + VARIANCE_FLOOR * np.eye(reco.shape[1])
        return Linearised((reco.T @ truth).astype(float), inverse(covariance), centre)

    def _step(self, theta: Array, step: Array, shares: Array, cost: Callable[[Array], float]) -> tuple[Array, float]:
        """The new theta, and how far log w moved."""
        change, weight = self._log_weight(step), abs(shares) / abs(shares).sum()
        size, before = np.sqrt(weight @ (change - weight @ change) ** 2), cost(theta)
        for length in min(1, LARGEST_STEP / (size + 1e-12)) * 0.5 ** np.arange(6):
            if cost(theta + length * step) < before:
                return theta + length * step, length * size
        return theta, 0.0

    def fit(self, summary: Means, start: ShrunkFit | None) -> EventPrior:
        shrinkage, target = self.vocabulary.shrinkage, summary.waves / summary.total
        theta = np.zeros(len(shrinkage.group)) if start is None else start.theta
        strengths = shrinkage.first_strengths if start is None else start.strengths
        for _ in range(MOST_ITERATIONS):
            shares = self._shares(self._log_weight(theta))
            jacobian, precision, centre = self._linearised(shares)
            precision = precision / (1 / summary.effective + shares @ shares + 1 / MOST_EVENTS)
            weighted, gap = jacobian.T @ precision, target - self._means(shares)
            solution = shrinkage.solve(
                weighted @ jacobian + self.vocabulary.roughness, weighted @ (gap + jacobian @ theta), strengths, 3
            )
            strengths = solution.strengths

            def cost(theta: Array, precision: Array = precision, strengths: Array = strengths) -> float:
                gap = target - self._means(self._shares(self._log_weight(theta)))
                return (
                    gap @ precision @ gap
                    + shrinkage.penalty(strengths) @ theta**2
                    + theta @ self.vocabulary.roughness @ theta
                )

            theta, moved = self._step(theta, solution.theta - theta, shares, cost)
            if moved < SETTLED:
                break
        log_weight = self._log_weight(theta)
        gap = target - self._means(self._shares(log_weight))
        log_scale = np.log(summary.total / (self.weight @ np.exp(log_weight - log_weight.max()))) - log_weight.max()
        # The floor takes some of each wave's variance, and so of the degrees of freedom.
        ndf = len(gap) - VARIANCE_FLOOR * np.trace(precision) * (
            1 / summary.effective + shares @ shares + 1 / MOST_EVENTS
        )
        return EventPrior(
            summary,
            self.vocabulary,
            self.table,
            self.coded,
            solution._replace(theta=theta),
            MeanMatch(gap, precision, weighted),
            (centre, target.astype(np.float32)),
            log_scale,
            float(gap @ precision @ gap),
            max(ndf - solution.freedom, 1),
        )
