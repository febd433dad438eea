"""What each parameter, or group of parameters, does to the parameter of interest."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.minimiser import batches
from pyhf_neural.fitting.optimum import Optimum
from pyhf_neural.fitting.problem import FitError
from pyhf_neural.parallel import one_blas_thread, parallel_map

Groups = Mapping[str, Sequence[str]]

MC_STATISTICS, DATA_STATISTICS = "MC statistics", "data statistics and free factors"
# Each listed parameter costs four fits and a line of a table. More per-bin ones than this are summed up as one group.
MOST_LISTED = 500
# A step that leaves no valid model is shortened by this factor at a time, at most so often.
SHORTER, MAX_SHORTENINGS = 0.8, 60


def _members(best: Optimum, candidates: Array, groups: Mapping[str, Array]) -> dict[str, Array]:
    """Masks without overlap: a parameter belongs to the first group that has it."""
    left, members = candidates & (np.arange(len(candidates)) != best.poi), {}
    for group, mask in groups.items():
        if (mask & left).any():
            members[group], left = mask & left, left & ~mask
    return members


def _per_bin(best: Optimum) -> Array:
    parameters = best.problem.model.parameters
    return np.arange(parameters.size) >= parameters.wide


def _standard_groups(best: Optimum, shown: Array, groups: Groups) -> dict[str, Array]:
    parameters = best.problem.model.parameters
    masks = {group: parameters.matching(patterns) for group, patterns in groups.items()}
    standard = {
        "unfolding": parameters.matching(["unfolding_*"]),
        MC_STATISTICS: (_per_bin(best) & parameters.constrained) | parameters.matching(["staterror_*"]),
        "other systematics": parameters.constrained,
    }
    members = _members(best, shown, masks | {key: mask | masks.get(key, False) for key, mask in standard.items()})
    for group in groups:
        if groups[group] and group not in members:
            raise UserError(f"No parameter matches the group '{group}'.")
    return members


def group_impacts(best: Optimum, poi: int, shown: Array, groups: Groups) -> dict[str, float]:
    """For each group, sqrt(variance - variance with the group fixed); and the uncertainty with all of them fixed."""
    members = _standard_groups(best, shown, groups)
    variances = {group: best.variance_lost(poi, mask) for group, mask in members.items()}
    lost = best.variance_lost(poi, np.any(list(members.values()), axis=0)) if members else 0
    variances[DATA_STATISTICS] = best.covariance.variances[poi] - lost
    return {group: float(np.sqrt(each)) for group, each in variances.items()}


def _listed(best: Optimum, candidates: Array, per_bin: bool | None) -> Array:
    if per_bin is None:
        per_bin = bool((candidates & _per_bin(best)).sum() <= MOST_LISTED)
    return candidates & (np.arange(len(candidates)) != best.poi) & (per_bin | ~_per_bin(best))


def _in_tasks(work: Callable[[Array], Array], best: Optimum, indices: Array, label: str) -> list[Array]:
    """One result a parameter, from tasks that are small enough to keep in memory and to spread over a cluster."""
    tasks = [indices[part] for part in batches(len(indices), 4 * len(best.x))]
    return [each for task in parallel_map(work, tasks, label=label) for each in task]


def _fixed_shifts(best: Optimum, indices: Array) -> Array:
    """(parameters, 2, 4): the POI's shift and the step's size, pre-fit down and up, then post-fit down and up."""
    problem, centres = best.problem, best.x[indices].repeat(4)
    widths = np.column_stack([problem.model.parameters.widths, best.uncertainties])[indices]
    wanted, columns = (widths[:, :, None] * [-1, 1]).ravel(), indices.repeat(4)
    values = np.clip(centres + wanted, problem.low[columns], problem.high[columns])
    shifts, rows = np.zeros(len(values)), np.flatnonzero(values != centres)
    with one_blas_thread():
        for _ in range(MAX_SHORTENINGS):
            if not len(rows):
                break
            found = best.refit(columns[rows, None], values[rows, None])
            shifts[rows], rows = found.x[:, best.poi] - best.x[best.poi], rows[np.isinf(found.deviance)]
            values[rows] = centres[rows] + SHORTER * (values - centres)[rows]
    for index in columns[rows]:
        raise FitError(f"The model has no valid yields once '{problem.model.parameters.names[index]}' moves.")
    taken = np.divide(values - centres, wanted, out=np.ones(len(values)), where=wanted != 0)
    return np.stack([shifts.reshape(-1, 4), taken.reshape(-1, 4)], axis=1)


def ranking(
    best: Optimum, poi: int, shown: Array, per_bin: bool | None, fold: Groups
) -> tuple[list[Json], list[Json], list[str]]:
    """The rows of the listed parameters, those of the folded groups, and notes."""
    parameters, candidates, errors = best.problem.model.parameters, shown & best.problem.free, best.uncertainties
    unlisted = ~_listed(best, candidates, per_bin)
    masks = {group: parameters.matching(patterns) for group, patterns in fold.items()}
    masks[MC_STATISTICS] = masks.get(MC_STATISTICS, False) | (unlisted & parameters.constrained)
    members = _members(best, candidates, masks | {"free per-bin factors": unlisted})
    indices = np.flatnonzero(~np.any([unlisted, *members.values()], axis=0))
    rows, notes = [], []
    for index, (shifts, taken) in zip(
        indices, _in_tasks(partial(_fixed_shifts, best), best, indices, "Ranking"), strict=True
    ):
        name, sides = parameters.names[index], {"prefit": shifts[:2].tolist(), "postfit": shifts[2:].tolist()}
        rows.append({"parameter": name, "value": float(best.x[index]), "uncertainty": float(errors[index]), **sides})
        if taken.min() < 1 - 1e-6:
            notes.append(
                f"'{name}' can move only {abs(taken.min()):.2g} sigma to one side, before it meets its bound or a "
                "yield turns negative. Its impact on that side is for this step."
            )
    folded = [
        {"group": group, "parameters": int(mask.sum()), "impact": best.variance_lost(poi, mask) ** 0.5}
        for group, mask in members.items()
    ]
    return sorted(rows, key=lambda row: -max(map(abs, row["postfit"]))), folded, notes


def _auxiliary_shifts(best: Optimum, indices: Array) -> Array:
    """(parameters, 2): the POI's shift when each one's auxiliary measurement moves down and up by its own width."""
    model, columns = best.problem.model, indices.repeat(2)
    parameters, data = model.parameters, best.problem.data[None].repeat(len(columns), axis=0)
    poisson, where = parameters.is_poisson[columns], model.bins + np.searchsorted(model.constrained, columns)
    steps = np.where(poisson, parameters.scale[columns] ** 0.5, parameters.scale[columns])
    moved = best.problem.data[where] + steps * np.tile([-1, 1], len(indices))
    # A Poisson measurement of less than one event can fall only to 0.
    data[np.arange(len(columns)), where] = np.where(poisson, np.maximum(moved, 0), moved)
    with one_blas_thread():
        found = best.refit(np.zeros(0, dtype=int), np.zeros((len(data), 0)), data)
    return (found.x[:, best.poi] - best.x[best.poi]).reshape(-1, 2)


def global_impacts(
    best: Optimum, poi: int, shown: Array, groups: Groups, per_bin: bool | None
) -> tuple[list[Json], dict[str, float]]:
    """Shifted auxiliary measurements (Pinto et al., arXiv:2307.04007): rows by parameter, and sizes by group.

    To first order, moving the measurement of theta by its width moves the POI by cov(POI, theta) / width. The squares
    of these add up to the systematic variance, so the groups are taken from them, and data statistics are the rest.
    """
    parameters = best.problem.model.parameters
    if best.at_bound[poi]:
        raise UserError(
            f"'{parameters.names[poi]}' ends on its bound, where shifted measurements don't move it. Widen its bounds, "
            "or use Asimov data."
        )
    candidates = shown & best.problem.free & parameters.constrained
    indices = np.flatnonzero(_listed(best, candidates, per_bin))
    shifts = _in_tasks(partial(_auxiliary_shifts, best), best, indices, "Global impacts")
    rows: list[Json] = [
        {"parameter": parameters.names[index], "shifts": each.tolist()}
        for index, each in zip(indices, shifts, strict=True)
    ]
    # A Poisson constraint's curvature is that at the fitted value.
    widths = parameters.widths * np.where(parameters.is_poisson, best.x, 1)
    linear = np.divide(best.covariance.columns(np.array([poi]))[0], widths, out=np.zeros(len(widths)), where=candidates)
    members = _standard_groups(best, shown, groups)
    variances = {group: float((linear[mask] ** 2).sum()) for group, mask in members.items()}
    rest = variances[DATA_STATISTICS] = best.covariance.variances[poi] - sum(variances.values())
    if rest < 0:
        raise FitError(
            "The global impacts add up to more than the total uncertainty, since the likelihood is far from Gaussian "
            "at its minimum. Use the impacts of fixed groups, or the statistical and systematic parts of a scan."
        )
    return sorted(rows, key=lambda row: -max(map(abs, row["shifts"]))), {k: float(v**0.5) for k, v in variances.items()}
