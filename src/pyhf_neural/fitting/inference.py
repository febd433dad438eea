"""Inference on a workspace. pyhf defines the model and the test statistics; NewtonOptimizer does the fits."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyhf
from scipy.special import chdtrc, ndtr

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import profiles
from pyhf_neural.fitting.optimizer import FitError, bin_name, newton, prepare
from pyhf_neural.fitting.problem import Problem, blinded
from pyhf_neural.fitting.results import (
    Estimate,
    Exclusion,
    FitResult,
    Impacts,
    Ranking,
    Scan,
    Significance,
    Toys,
    Yields,
)
from pyhf_neural.parallel import parallel_map
from pyhf_neural.workspace.files import load_workspace, named

log = logging.getLogger(__name__)

ONE_SIGMA = 0.6826894921370859
TOYS_PER_TASK = 25


class Inference:
    """A workspace (file or dict) with patches applied. The data of `blind` channels are never used."""

    def __init__(
        self,
        workspace: Any,
        patches: Sequence[Any] = (),
        *,
        patch_name: str | None = None,
        measurement: str | None = None,
        blind: Sequence[str] = (),
    ) -> None:
        self.workspace = load_workspace(workspace, patches, patch_name=patch_name, measurement=measurement)
        measurements = self.workspace["measurements"]
        config = (named(measurements, measurement, "measurement") if measurement else measurements[0])["config"]
        if not config["poi"]:
            raise UserError("The measurement names no parameter of interest.")
        self.blind = [blind] if isinstance(blind, str) else list(blind)
        if self.blind:
            self.workspace = blinded(self.workspace, config, self.blind)
        self.problem = Problem.of(self.workspace, self.workspace["channels"], config, config["poi"])
        self.model, self.poi = self.problem.model, config["poi"]

    def fit(self) -> FitResult:
        return self._best

    @cached_property
    def _best(self) -> FitResult:
        problem, config = self.problem, self.model.config
        result = problem.minimise(errors=True)
        x, names, constraints = np.asarray(result.x), config.par_names, prepare(self.model)[1]
        notes = [
            f"'{names[i]}' ends on its bound, {x[i]:g}, so its uncertainty is only indicative."
            for i in np.flatnonzero(result.at_bound)
        ]
        idle = np.flatnonzero((result.unc == 0) & ~problem.fixed & ~result.at_bound)
        notes += [f"'{names[i]}' has no effect on the likelihood, so it has no value or uncertainty." for i in idle]
        expected = np.asarray(self.model.expected_actualdata(x))
        notes += [
            f"The best fit expects {expected[i]:.3g} events in {bin_name(self.model, int(i))}."
            for i in np.flatnonzero(expected < -1e-9)
        ]
        for note in notes:
            log.warning("%s", note)
        centres = problem.data[config.nmaindata :].copy()
        centres[constraints.is_poisson] /= constraints.factor
        pulls = {
            names[i]: Estimate(
                float((x[i] - centre) / constraints.widths[i]), float(result.unc[i] / constraints.widths[i])
            )
            for i, centre in zip(constraints.parameter, centres, strict=True)
            if not problem.fixed[i]
        }
        # Against the saturated model. Bins with neither data nor prediction carry no information.
        ndf = int(
            ((abs(expected) > 1e-30) | (problem.data[: config.nmaindata] > 0)).sum()
            - (~problem.fixed & (constraints.widths == 0)).sum()
            + len(idle)
        )
        chi2 = max(float(result.deviance), 0.0)
        goodness = {"chi2": chi2, "ndf": ndf, "p_value": float(chdtrc(ndf, chi2)) if ndf > 0 else None}
        notes += [f"'{name}' is blinded: its data are replaced by the expectation." for name in self.blind]
        return FitResult(self.poi, names, x, result.cov, float(result.fun), float(result.edm), pulls, goodness, notes)

    def scan(self, parameter: str | None = None, *, confidence: float = ONE_SIGMA, points: int = 21) -> Scan:
        """The profile likelihood of a parameter, by default the POI, and its interval."""
        return profiles.scan(self.problem, self.fit(), parameter or self.poi, _probability(confidence), points)

    def ranking(self) -> Ranking:
        """How far the POI moves when each other parameter is fixed one sigma away, largest first."""
        return profiles.ranking(self.problem, self.fit())

    def impacts(self, groups: Mapping[str, Sequence[str]] | None = None) -> Impacts:
        """The POI's uncertainty by group. `groups` lists names or patterns, and comes before the built-in ones."""
        return profiles.impacts(self.problem, self.fit(), groups or {})

    def _physical(self, upper: float = 0.0) -> Problem:
        """q0 and q-tilde are defined for a POI that stops at 0."""
        return self.problem.with_poi_bounds(0, max(upper, self.problem.bounds[self.model.config.poi_index, 1]))

    def cls(self, mu: float = 1.0, *, toys: int | None = None, seed: int = 0) -> Exclusion:
        """CLs by the asymptotic formulas or, with `toys`, from that many pseudo-experiments per hypothesis."""
        if not mu > 0:
            raise UserError(f"CLs needs a positive {self.poi}, not {mu}.")
        arguments, options = (self.problem.data.tolist(), self.model), self._physical(mu).for_pyhf
        with newton(), _numpy_seeded(seed), np.errstate(invalid="ignore", divide="ignore"):
            if toys:
                observed, expected = _toy_cls(
                    pyhf.infer.calculators.ToyCalculator(*arguments, **options, ntoys=toys), mu
                )
            else:
                observed, expected = pyhf.infer.hypotest(mu, *arguments, **options, return_expected_set=True)
        # Far from the data, both tail probabilities underflow, and CLs is 0.
        return Exclusion(
            f"CLs at {self.poi} = {mu:g}", float(np.nan_to_num(observed)), np.nan_to_num(expected).tolist()
        )

    def limit(self, confidence: float = 0.95) -> Exclusion:
        """The CLs upper limit on the POI. It may lie above the POI's upper bound."""
        level, (centre, width) = 1 - _probability(confidence), self.fit()[self.poi]
        guess = max(centre, 0) + 4 * (width or 1)
        with newton(), np.errstate(invalid="ignore"):
            observed, expected, (values, results) = pyhf.infer.intervals.upper_limits.toms748_scan(
                self.problem.data.tolist(),
                self.model,
                (width or 1) / 10,
                guess,
                level=level,
                from_upper_limit_fn=True,
                **self._physical(1e6 * guess).for_pyhf,
            )
        order = np.argsort(values)
        scan = {"poi": self.poi, "level": level, "values": np.array(values)[order].tolist()}
        scan |= {
            key: np.nan_to_num([results[i][part] for i in order]).tolist()
            for part, key in enumerate(("observed", "expected"))
        }
        return Exclusion(
            f"Upper limit on {self.poi} at {confidence:.0%} CL",
            float(observed),
            [float(each) for each in expected],
            scan,
        )

    def significance(self) -> Significance:
        """Against a POI of 0. The expectation is for a POI of 1."""
        with newton():
            calculator = pyhf.infer.calculators.AsymptoticCalculator(
                self.problem.data.tolist(), self.model, **self._physical(1).for_pyhf, test_stat="q0"
            )
            statistic = calculator.teststatistic(0.0)
        # In sigma first, since the p-value of a large significance underflows.
        expected = float(calculator.sqrtqmuA_v)
        observed = float(statistic) + expected
        return Significance(float(ndtr(-observed)), observed, float(ndtr(-expected)), expected)

    def yields(self) -> Yields:
        """Every sample before and after the fit, with the total's uncertainty by linear propagation."""
        config, (rates, constraints), best = self.model.config, prepare(self.model), self.fit()
        stages = {
            "prefit": (self.problem.start, np.diag((constraints.widths * ~self.problem.fixed) ** 2)),
            "postfit": (best.values, best.covariance),
        }
        channels: dict[str, Json] = {
            name: {"data": None if name in self.blind else self.problem.data[bins].tolist()}
            for name, bins in config.channel_slices.items()
        }
        for stage, (x, covariance) in stages.items():
            jacobian = rates.slopes(rates.at(x)).jacobian
            errors = np.sqrt(np.maximum(((jacobian @ covariance) * jacobian).sum(axis=1), 0))
            by_sample = np.asarray(self.model.main_model.expected_data(x, return_by_sample=True))
            for channel in self.workspace["channels"]:
                bins = config.channel_slices[channel["name"]]
                samples = {
                    each["name"]: by_sample[config.samples.index(each["name"]), bins].tolist()
                    for each in channel["samples"]
                }
                channels[channel["name"]][stage] = {
                    "samples": samples,
                    "total": by_sample[:, bins].sum(axis=0).tolist(),
                    "uncertainty": errors[bins].tolist(),
                }
        return Yields(channels)

    def _truth(self, mu: float | None) -> Array:
        truth = self.problem.start.copy()
        if mu is not None:
            truth[self.model.config.poi_index] = mu
        if not (good := np.asarray(self.model.expected_actualdata(truth)) >= 0).all():
            raise UserError(
                f"At {self.poi} = {mu}, the model expects less than 0 in {bin_name(self.model, int(np.argmin(good)))}."
            )
        return truth

    def asimov(self, mu: float | None = None) -> pyhf.Workspace:
        """The workspace with its data replaced by the expectation at the initial parameters, and the POI at `mu`."""
        expected = np.asarray(self.model.expected_actualdata(self._truth(mu)))
        observations = [
            {"name": name, "data": expected[bins].tolist()} for name, bins in self.model.config.channel_slices.items()
        ]
        return pyhf.Workspace(dict(self.workspace) | {"observations": observations}, validate=False)

    def toys(self, count: int = 500, *, mu: float | None = None, seed: int = 0) -> Toys:
        """Fit pseudo-experiments, whose auxiliary measurements fluctuate too. Each has its own random stream."""
        truth, numbers = self._truth(mu), range(count)
        batches = [numbers[start : start + TOYS_PER_TASK] for start in numbers[::TOYS_PER_TASK]]
        fits = [
            each
            for batch in parallel_map(partial(_fit_toys, self.problem, truth, seed), batches, label="Fitting toys")
            for each in batch
        ]
        if not fits:
            raise UserError("No toy could be fitted.")
        values, uncertainties = map(list, zip(*fits, strict=True))
        return Toys(self.poi, float(truth[self.model.config.poi_index]), values, uncertainties, count - len(fits))


def _toy_cls(calculator: Any, mu: float) -> tuple[float, Array]:
    """What hypotest does, whose percentiles of toys fail in pyhf 0.7.6 with numpy 2.4."""
    distributions = calculator.distributions(mu, track_progress=False)
    observed, *background = (
        calculator.pvalues(q, *distributions)[2] for q in (calculator.teststatistic(mu), *distributions[1].samples)
    )
    if not np.isfinite(observed):
        raise UserError("No background toy is as extreme as the data, so CLs is undefined. Use more toys.")
    return observed, np.quantile(background, ndtr(np.arange(-2, 3)))


def _fit_toys(problem: Problem, truth: Array, seed: int, numbers: range) -> list[Estimate]:
    config, constraints = problem.model.config, prepare(problem.model)[1]
    means, fits = np.asarray(problem.model.expected_data(truth)), []
    normal = config.nmaindata + np.flatnonzero(~constraints.is_poisson)
    for number in numbers:
        rng = np.random.default_rng([seed, number])
        data = rng.poisson(abs(means)).astype(float)
        data[normal] = rng.normal(means[normal], constraints.sigma)
        try:
            result = replace(problem, data=data).minimise(errors=True)
        except FitError:
            continue
        if result.unc[config.poi_index] > 0:
            fits.append(Estimate(float(result.x[config.poi_index]), float(result.unc[config.poi_index])))
    return fits


def _probability(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise UserError(f"A confidence level lies between 0 and 1, not at {confidence}.")
    return confidence


@contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """pyhf's toys draw from numpy's global generator."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def fit(workspace: Any, patches: Sequence[Any] = (), **options: Any) -> FitResult:
    """The best fit, with the full Hessian's covariance. `options` are those of Inference."""
    return Inference(workspace, patches, **options).fit()
