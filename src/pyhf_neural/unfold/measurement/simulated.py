"""The matrix A and its uncertainties, from the simulated pairs unfolded just as the data were."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.special import expit

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import modes, widths
from pyhf_neural.errors import UserError
from pyhf_neural.events.jets import Jets, group_events, observe
from pyhf_neural.parallel import parallel_map
from pyhf_neural.results.response import Axis, Cells, Observable, Response, values_of
from pyhf_neural.unfold.measurement.counting import Counter, counts, event_blocks
from pyhf_neural.unfold.pairs import Pairs
from pyhf_neural.unfold.prior import Prior

PAIRS_PER_OBJECT, FEWEST_PAIRS = 30, 150_000
FINE_CELLS, QUANTILES = 120, 100
PRIOR_CELLS = 128
FEW_OBJECTS = 2


def _subdivided(axis: Axis, values: Array, parts: int, quantiles: int) -> Axis:
    """Each bin in equal parts. The simulation's quantiles split wide bins further, and the range outside them."""
    inner = np.interp(np.arange((len(axis.edges) - 1) * parts + 1) / parts, np.arange(len(axis.edges)), axis.edges)
    values = values[np.isfinite(values)]
    if not len(values):
        raise UserError(f"'{axis.expression}' is undefined for every simulated object or event.")
    extra = np.quantile(values, expit(np.linspace(-5, 7, quantiles)))
    apart = abs(extra[:, None] - inner).min(axis=1) > 0.4 * np.gradient(extra)
    return Axis(axis.expression, np.unique(np.concatenate([inner, extra[apart]])))


def truth_cells(observable: Observable, kinds: Mapping[str, str], pairs: Pairs) -> Cells:
    real, names = pairs[~pairs.fake], list(kinds)
    event = real.event if observable.per_event else None
    found = values_of([axis.expression for axis in observable.axes], real.truth, names, event, pairs.event[-1] + 1)
    single = len(observable.axes) == 1
    parts = int(np.clip((FINE_CELLS / observable.size) ** (1 / len(observable.axes)), 2, 8))
    fine = [
        _subdivided(axis, values, parts, QUANTILES if single else 15)
        for axis, values in zip(observable.axes, found, strict=True)
    ]
    classes: list[Axis] = []
    for name, kind in [] if observable.per_event else kinds.items():
        text = f"{name} / {names[0]}" if kind == "mass" else "abs(eta)" if name == "eta" else name
        if kind != "angle" and not {name, text} & set(observable.expressions) and len(classes) < (3 if single else 1):
            shares = [0.03, 0.2, 0.6] if kind == "mass" else [0.15, 0.35, 0.6, 0.85] if name == names[0] else [0.4, 0.8]
            classes.append(Axis(text, np.unique(np.quantile(observe(text, real.truth, names), shares))))
    # An event's response depends on how hard its objects are, and on how easily their order changes.
    topology = [f"{names[0]}[1]", f"{names[0]}[2] / {names[0]}[1]"] if observable.per_event and single else []
    for text, values in zip(topology, values_of(topology, real.truth, names, event, pairs.event[-1] + 1), strict=True):
        if np.isfinite(values).any():
            classes.append(Axis(text, np.unique(np.nanquantile(values, [0.15, 0.4, 0.65, 0.85]))))
    cut = [Axis(f"({observable.cut}) != 0", np.array([0.5]))] if observable.cut else []
    return Cells([*fine, *cut], classes, observable.per_event)


class Sums(NamedTuple):
    """Over simulated events, of z = (unfolded counts, truth cells): z by process, its outer product, each truth
    cell's unfolded counts and its spread along the first coordinate, and the total detector-level weight.

    `by_process` and `unmixed_squares` leave out the factors that make the data's mixture of processes.
    """

    by_process: Array
    squares: sparse.csr_array
    unmixed_squares: sparse.csr_array
    migration: sparse.csr_array
    along: sparse.csr_array
    seen: float


def _block(
    counter: Counter, prior: Prior, cells: Sequence[Cells], mixing: Array, seed: int, job: tuple[Pairs, int]
) -> Sums:
    pairs, first_row = job
    model, names = counter.model, list(counter.model.settings.kinds)
    event, seen, real = pairs.event - pairs.event[0], ~pairs.miss, ~pairs.fake
    sizes, points = np.bincount(event), model.points(model.truth, pairs.truth)
    tilt = prior.log_weight(torch.from_numpy(points).T[..., None])[:, 0].double().exp().numpy()
    weight = pairs.weight * mixing[pairs.process] * tilt
    event_weight = np.bincount(event, weight) / sizes
    jets = Jets(pairs.reco[seen], weight[seen], event[seen], first_row + np.flatnonzero(seen))
    drawn = model.draw(jets.values, jets.key, counter.conditioning, 1, seed)

    unfolded, truth, migration, along = [], [], [], []
    for observable, each in zip(counter.observables, cells, strict=True):
        size = prod(each.shape)
        if each.per_event:
            unit, unit_cell = np.arange(len(sizes)), each.index(pairs.truth[real], names, event[real], len(sizes))
            cell, share = unit_cell[event], weight / sizes[event]
            rows = counts([observable], names, drawn, jets, event_weight, seed)
        else:
            # A fake adds to the unfolded counts of its stand-in's cell, but not to the truth there.
            cell, share = each.index(pairs.truth, names, event, len(sizes)), weight * real
            unit, unit_cell = jets.event, cell[seen]
            rows = counts([observable], names, drawn, replace(jets, event=np.arange(len(jets))), jets.weight, seed)
        unfolded.append(_grouping(unit, len(sizes)) @ rows)
        migration.append(_grouping(unit_cell, size) @ rows)
        truth.append(sparse.csr_array((share, (event, cell)), shape=(len(sizes), size)))
        along.append(
            sparse.csr_array((share, (cell, prior.grid.bins(points, 0, PRIOR_CELLS))), shape=(size, PRIOR_CELLS))
        )
    both, process = sparse.hstack([*unfolded, *truth], format="csr"), pairs.process[np.cumsum(sizes) - 1]
    unmixed = sparse.diags_array(1 / mixing[process]) @ both
    return Sums(
        (_grouping(process, len(mixing)) @ unmixed).toarray(),
        both.T @ both,
        unmixed.T @ unmixed,
        sparse.block_diag(migration, format="csr"),
        sparse.vstack(along),
        jets.weight.sum(),
    )


def _grouping(group: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), shape=(count, len(group)))


def _matrix(migration: Array, truth: Array, squares: Array) -> Array:
    """(bins, fine cells, classes). A class with only a few simulated objects leans on its whole fine cell."""
    total = truth.sum(axis=1, keepdims=True)
    total = np.where(total > 0, total, np.inf)
    pooled, few = migration.sum(axis=2, keepdims=True) / total, FEW_OBJECTS * squares.sum(axis=1, keepdims=True) / total
    return (migration + few * pooled) / np.where(few > 0, np.maximum(truth, 0) + few, np.inf)


def _positive_part(matrix: Array, width: Array) -> Array:
    """A symmetric matrix without its negative eigenvalues, measured in units of `width`."""
    units = np.outer(width, width)
    values, vectors = np.linalg.eigh(matrix / units)
    return (vectors * np.maximum(values, 0)) @ vectors.T * units


def _between_processes(residuals: Array, unfolded: Array, noise: Array) -> Array:
    """The relative covariance of the training processes about A, beyond what their statistics explain."""
    (processes, bins), total = residuals.shape, unfolded.sum(axis=0)
    total, root = np.where(total > 0, total, np.inf), modes(noise, 1e-6)
    whitened = residuals / widths(noise) @ np.linalg.pinv(root / widths(noise))
    _, singular, directions = np.linalg.svd(whitened, full_matrices=False)
    concentration = np.clip(((unfolded / total) ** 2).sum(axis=0), 1 / processes, 1)
    # Pure noise reaches the Marchenko-Pastur edge, set by how many processes effectively contribute.
    edge = (1 + np.sqrt(bins * concentration.max())) ** 2
    excess = np.sqrt(np.maximum(singular**2 - edge, 0))[:, None] * (directions @ root) / total / np.sqrt(concentration)
    return excess.T @ excess


def _thinned(pairs: Pairs, fractions: Array, seed: int) -> Pairs:
    """A random fraction of each process's events, with their weights raised to make up for the rest."""
    if fractions.min() >= 1:
        return pairs
    fractions = np.minimum(fractions, 1).astype(np.float32)
    luck = np.random.default_rng(seed).random(pairs.event[-1] + 1, dtype=np.float32)
    kept = pairs[np.flatnonzero(luck[pairs.event] < fractions[pairs.process])]
    return replace(kept, event=group_events(kept.event)[1], weight=kept.weight / fractions[kept.process])


def simulate(counter: Counter, pairs: Pairs, seed: int) -> tuple[list[Response], dict[str, Array]]:
    """Each observable's Response, and the covariances `training`, `process` and `prior`."""
    model, conditioning = counter.model, counter.conditioning
    prior = conditioning.prior or model.fitter.fit(conditioning.moments)
    mixing = np.broadcast_to(prior.shares / model.fitter.shares, int(pairs.process[-1]) + 1)
    fraction = max(FEWEST_PAIRS, PAIRS_PER_OBJECT * conditioning.moments.sizes[0]) / len(pairs)
    pairs = _thinned(pairs, fraction * np.maximum(mixing, 1), seed)
    examples = _thinned(pairs, np.full(len(mixing), 30_000 / len(pairs)), seed + 1)
    cells = [truth_cells(observable, model.settings.kinds, examples) for observable in counter.observables]
    jobs = [(pairs[rows], rows.start) for rows in event_blocks(pairs.event, 300_000)]
    parts = parallel_map(partial(_block, counter, prior, cells, mixing, seed), jobs, label="Unfolding the simulation")
    sums = reduce(lambda a, b: Sums(*map(add, a, b)), parts)

    scale, bins = conditioning.moments.powers[0] / sums.seen, sum(observable.size for observable in counter.observables)
    total, truth = np.split(scale * mixing @ sums.by_process, [bins])
    responses, bin_start, cell_start = [], 0, 0
    for observable, each in zip(counter.observables, cells, strict=True):
        here = slice(cell_start, cell_start := cell_start + prod(each.shape))
        migration = scale * sums.migration[here, bin_start : (bin_start := bin_start + observable.size)].toarray().T
        filled, squares = (
            part[here].reshape(each.shape) for part in (truth, scale**2 * sums.squares.diagonal()[bins:])
        )
        responses.append(
            Response(observable, each, _matrix(migration.reshape(-1, *each.shape), filled, squares), filled)
        )

    matrix = linalg.block_diag(*(r.matrix.reshape(len(r.matrix), -1) for r in responses))
    binning = linalg.block_diag(*(np.repeat(r.membership, r.cells.shape[1], axis=1) for r in responses))
    residual = np.hstack([np.eye(bins), -matrix])
    training, noise = (residual @ (squares @ residual.T) for squares in (scale**2 * sums.squares, sums.unmixed_squares))
    process = _between_processes(sums.by_process @ residual.T, sums.by_process[:, :bins], noise) * np.outer(
        total, total
    )
    # What the data leave open in the prior, less what reaches the frozen counts; and the simulation's non-closure.
    changes = scale * (sums.along @ prior.modes.reshape(PRIOR_CELLS, -1, prior.modes.shape[1]).mean(axis=1))
    true, passed, gap = binning @ changes, matrix @ changes, (matrix - binning) @ truth
    open_part = _positive_part(
        true @ true.T - passed @ passed.T, np.sqrt(abs(total) + 1e-9 * abs(total).max() + 1e-300)
    )
    return responses, {"training": training, "process": process, "prior": open_part + np.outer(gap, gap)}
