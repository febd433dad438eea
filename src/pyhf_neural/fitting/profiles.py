"""Profile scans, rankings and impacts: refits around a best fit."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

import numpy as np
from scipy.optimize import OptimizeResult, brentq
from scipy.special import chdtri

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.optimizer import prepare
from pyhf_neural.fitting.problem import Problem
from pyhf_neural.fitting.results import FitResult, Impacts, Ranking, Scan
from pyhf_neural.parallel import parallel_map

IMPOSSIBLE = 1e6


def _refit(problem: Problem, best: FitResult, index: int, value: float) -> OptimizeResult | None:
    """Starts where the covariance expects the other parameters to go."""
    column = best.covariance[:, index]
    start = best.values + (column / column[index] * (value - best.values[index]) if column[index] > 0 else 0)
    return problem.profile(start, index, value)


def scan(problem: Problem, best: FitResult, name: str, confidence: float, points: int) -> Scan:
    index, (centre, width) = best.index(name), best[name]
    if problem.fixed[index]:
        raise UserError(f"'{name}' is fixed, so it has no profile.")
    level, width = chdtri(1, 1 - confidence), width or 0.01 * np.ptp(problem.bounds[index])

    @cache
    def rise(value: float) -> float:
        result = _refit(problem, best, index, value)
        return IMPOSSIBLE if result is None else float(result.fun) - best.twice_nll

    ends, at_bound = [], []
    for side, bound in zip((-1, 1), problem.bounds[index], strict=True):
        far, step = centre, 1.2 * np.sqrt(level) * width
        while far != bound and rise(far) < level:
            far, step = float(np.clip(centre + side * step, *problem.bounds[index])), 2 * step
        at_bound.append(bool(rise(far) < level))
        ends.append(far if at_bound[-1] else brentq(lambda value: rise(value) - level, centre, far, xtol=1e-5 * width))
    span = np.clip(centre + 2.5 * (np.array(ends) - centre), *problem.bounds[index])
    values = [value for value in np.linspace(span[0], span[1], points).tolist() if rise(value) < IMPOSSIBLE]
    return Scan(name, *best[name], confidence, ends, at_bound, values, [rise(value) for value in values])


def ranking(problem: Problem, best: FitResult) -> Ranking:
    poi, widths = best.index(best.poi), prepare(problem.model)[1].widths

    def row(index: int) -> Json:
        name = best.names[index]
        value, uncertainty = best[name]

        def shift(step: float) -> float:
            # Where the full step leaves no valid model, as much of it as does.
            while (
                step and (result := _refit(problem, best, index, np.clip(value + step, *problem.bounds[index]))) is None
            ):
                step *= 0.9
            return float(result.x[poi] - best.values[poi]) if step and result else 0.0

        impacts = {
            key: [shift(-step), shift(step)] for key, step in (("prefit", widths[index]), ("postfit", uncertainty))
        }
        return {"parameter": name, "value": value, "uncertainty": uncertainty, "pull": best.pulls.get(name), **impacts}

    others = [index for index in np.flatnonzero(~problem.fixed).tolist() if index != poi]
    batches = [others[start : start + 10] for start in range(0, len(others), 10)]
    rows = [
        each for batch in parallel_map(lambda batch: list(map(row, batch)), batches, label="Ranking") for each in batch
    ]
    return Ranking(best.poi, sorted(rows, key=lambda row: -np.abs(row["postfit"]).max()))


def impacts(problem: Problem, best: FitResult, groups: Mapping[str, Sequence[str]]) -> Impacts:
    config, poi = problem.model.config, best.index(best.poi)
    constrained = [name for name in config.par_order if config.param_set(name).constrained and name != best.poi]
    per_bin = [name for name, kind in config.modifiers if kind in {"staterror", "shapesys"}]
    patterns = dict(groups) | {
        "unfolding": ["unfolding_*"],
        "MC statistics": [*per_bin, "staterror_*"],
        "other systematics": constrained,
    }
    members: dict[str, list[int]] = {}
    for name in config.par_order:
        group = next(
            (key for key, each in patterns.items() if any(name == p or fnmatchcase(name, p) for p in each)), None
        )
        if group is not None and name != best.poi:
            members.setdefault(group, []).extend(range(config.npars)[config.par_slice(name)])
    for group in groups:
        if groups[group] and group not in members:
            raise UserError(f"No parameter matches the group '{group}'.")

    def explained(indices: list[int]) -> float:
        free = [index for index in indices if best.covariance[index, index] > 0]
        link = best.covariance[poi, free]
        return float(link @ np.linalg.solve(best.covariance[np.ix_(free, free)], link))

    variances = {group: explained(members[group]) for group in patterns if group in members}
    variances["data statistics and free factors"] = best[best.poi].uncertainty ** 2 - explained(
        [index for group in members.values() for index in group]
    )
    return Impacts(
        best.poi, best[best.poi].uncertainty, {group: float(np.sqrt(max(each, 0))) for group, each in variances.items()}
    )
