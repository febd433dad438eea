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

from pyhf_neural.aliases import Array
from pyhf_neural.events.jets import Jets, group_events, observe
from pyhf_neural.parallel import parallel_map
from pyhf_neural.results.response import Axis, Cells, Observable, Response, values_of
from pyhf_neural.unfold.counting import Counter, counts, event_blocks
from pyhf_neural.unfold.pairs import Pairs
from pyhf_neural.unfold.prior import Prior

PAIRS_PER_OBJECT, FEWEST_PAIRS = 30, 150_000
FINE_CELLS, OUTER_CELLS = 160, 10
PRIOR_CELLS = 128


def _subdivided(axis: Axis, values: Array, parts: int, outer: int) -> Axis:
    inner = np.interp(np.arange((len(axis.edges) - 1) * parts + 1) / parts, np.arange(len(axis.edges)), axis.edges)
    # Cells outside the range are narrowest next to it, where migration is strongest.
    steps = np.linspace(0, 1, outer + 1)[1:-1] ** 2
    sides = ((values[values < axis.edges[0]], 1 - steps), (values[values > axis.edges[-1]], steps))
    return Axis(
        axis.expression,
        np.unique(np.concatenate([inner, *(np.quantile(side, q) for side, q in sides if len(side) > 50)])),
    )


def truth_cells(observable: Observable, kinds: Mapping[str, str], pairs: Pairs) -> Cells:
    real, names = pairs[~pairs.fake], list(kinds)
    event = real.event if observable.per_event else None
    found = values_of([axis.expression for axis in observable.axes], real.truth, names, event, pairs.event[-1] + 1)
    single = len(observable.axes) == 1
    parts = int(np.clip((FINE_CELLS / observable.size) ** (1 / len(observable.axes)), 2, 8))
    fine = [
        _subdivided(axis, values, parts, OUTER_CELLS if single else 3)
        for axis, values in zip(observable.axes, found, strict=True)
    ]
    classes = []
    for name, kind in [] if observable.per_event else kinds.items():
        text = f"{name} / {names[0]}" if kind == "mass" else "abs(eta)" if name == "eta" else name
        if kind != "angle" and not {name, text} & set(observable.expressions) and len(classes) < (3 if single else 1):
            shares = [0.03, 0.2, 0.6] if kind == "mass" else [0.15, 0.35, 0.6, 0.85] if name == names[0] else [0.4, 0.8]
            classes.append(Axis(text, np.unique(np.quantile(observe(text, real.truth, names), shares))))
    cut = [Axis(f"({observable.cut}) != 0", np.array([0.5]))] if observable.cut else []
    return Cells([*fine, *cut], classes, observable.per_event)


class Sums(NamedTuple):
    """Over simulated events, of z = (unfolded counts, truth cells): z by process, its outer product, each truth
    cell's unfolded counts and its spread along the first coordinate, and the total detector-level weight."""

    by_process: Array
    squares: sparse.csr_array
    migration: sparse.csr_array
    along: sparse.csr_array
    seen: float


def _block(
    counter: Counter, prior: Prior, cells: Sequence[Cells], processes: int, seed: int, job: tuple[Pairs, int]
) -> Sums:
    pairs, first_row = job
    model, names = counter.model, list(counter.model.settings.kinds)
    event, seen, real = pairs.event - pairs.event[0], ~pairs.miss, ~pairs.fake
    sizes = np.bincount(event)
    points = model.points(model.truth, pairs.truth)
    weight = pairs.weight * prior.log_weight(torch.from_numpy(points)[:, None])[:, 0].double().exp().numpy()
    weight *= (prior.shares / model.fitter.shares)[pairs.process * bool(model.shape["mixed"])]
    event_weight = np.bincount(event, weight) / sizes
    jets = Jets(pairs.reco[seen], weight[seen], event[seen], first_row + np.flatnonzero(seen))
    drawn = model.draw(jets.values, jets.key, counter.conditioning, 1, seed)

    unfolded, truth, migration, along = [], [], [], []
    for observable, each in zip(counter.observables, cells, strict=True):
        size = prod(each.shape)
        if each.per_event:
            cell = each.index(pairs.truth[real], names, event[real], len(sizes))[event]
            share, counted, unit = weight / sizes[event], np.ones(len(event), dtype=bool), np.arange(len(sizes))
            rows = counts([observable], names, drawn, jets, event_weight, seed)
        else:
            # A fake adds to the unfolded counts of its stand-in's cell, but not to the truth there.
            cell, share, counted, unit = each.index(pairs.truth, names, event, len(sizes)), weight, real, jets.event
            rows = counts([observable], names, drawn, replace(jets, event=np.arange(len(jets))), jets.weight, seed)
        unit_cell = cell[np.searchsorted(event, unit)] if each.per_event else cell[seen]
        unfolded.append(_grouping(unit, len(sizes)) @ rows)
        migration.append(_grouping(unit_cell, size) @ rows)
        truth.append(sparse.csr_array((share * counted, (event, cell)), shape=(len(sizes), size)))
        along.append(
            sparse.csr_array(
                (share * counted, (cell, prior.grid.bins(points, 0, PRIOR_CELLS))), shape=(size, PRIOR_CELLS)
            )
        )
    both = sparse.hstack([*unfolded, *truth], format="csr")
    by_process = _grouping(pairs.process[np.cumsum(sizes) - 1], processes) @ both
    return Sums(
        by_process.toarray(),
        both.T @ both,
        sparse.block_diag(migration, format="csr"),
        sparse.vstack(along),
        jets.weight.sum(),
    )


def _grouping(group: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), shape=(count, len(group)))


def _matrix(migration: Array, truth: Array) -> Array:
    """(bins, fine cells, classes). A class with almost no simulation takes the response of its whole fine cell."""
    total = np.maximum(truth.sum(axis=1, keepdims=True), 1e-300)
    pooled = np.where(total > 1e-300, migration.sum(axis=2, keepdims=True), 0) / total
    return np.where(truth > 1e-4 * total, migration / np.maximum(truth, 1e-300), pooled)


def positive_part(matrix: Array, width: Array) -> Array:
    """A symmetric matrix without its negative eigenvalues, measured in units of `width`."""
    units = np.outer(width, width)
    values, vectors = np.linalg.eigh(matrix / units)
    return (vectors * np.maximum(values, 0)) @ vectors.T * units


def _between_processes(residuals: Array, shares: Array, noise: Array) -> Array:
    """How much the response varies between the training processes, beyond what their statistics explain."""
    processes, bins = residuals.shape
    width = np.sqrt(np.maximum(noise.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(noise / width / width[:, None])
    root = vectors[:, values > 1e-6] * np.sqrt(values[values > 1e-6])
    _, singular, directions = np.linalg.svd(residuals / width @ np.linalg.pinv(root).T, full_matrices=False)
    concentration = (shares**2).sum(axis=0)
    # Pure noise reaches the Marchenko-Pastur edge, set by how many processes effectively contribute.
    edge = (1 + np.sqrt(bins * min(1, max(concentration.max(), 1 / processes)))) ** 2
    modes = (root @ directions.T) * np.sqrt(np.maximum(singular**2 - edge, 0))
    modes *= (width / np.sqrt(np.maximum(concentration, 1 / processes)))[:, None]
    return modes @ modes.T


def simulate(counter: Counter, pairs: Pairs, seed: int) -> tuple[list[Response], dict[str, Array]]:
    """Each observable's Response, and the covariances `training`, `process` and `prior`."""
    model, conditioning = counter.model, counter.conditioning
    prior, processes = conditioning.prior or model.fitter.fit(conditioning.moments), int(pairs.process[-1]) + 1
    fraction = max(FEWEST_PAIRS, PAIRS_PER_OBJECT * conditioning.moments.sizes[0]) / len(pairs)
    pairs = _thinned(pairs, fraction, seed)
    examples = _thinned(pairs, 30_000 / len(pairs), seed + 1)
    cells = [truth_cells(observable, model.settings.kinds, examples) for observable in counter.observables]
    jobs = [(pairs[rows], rows.start) for rows in event_blocks(pairs.event, 300_000)]
    parts = parallel_map(
        partial(_block, counter, prior, cells, processes, seed), jobs, label="Unfolding the simulation"
    )
    sums = Sums(*reduce(lambda a, b: tuple(map(add, a, b)), parts))  # type: ignore[arg-type, return-value]

    scale, bins = conditioning.moments.powers[0] / sums.seen, sum(observable.size for observable in counter.observables)
    unfolded, truth = np.split(scale * sums.by_process, [bins], axis=1)
    responses, bin_start, cell_start = [], 0, 0
    for observable, each in zip(counter.observables, cells, strict=True):
        here = slice(cell_start, cell_start := cell_start + prod(each.shape))
        migration = scale * sums.migration[here, bin_start : (bin_start := bin_start + observable.size)].toarray().T
        filled = truth[:, here].sum(axis=0).reshape(each.shape)
        responses.append(Response(observable, each, _matrix(migration.reshape(-1, *each.shape), filled), filled))

    matrix = linalg.block_diag(*(r.matrix.reshape(len(r.matrix), -1) for r in responses))
    binning = linalg.block_diag(*(np.repeat(r.membership, r.cells.shape[1], axis=1) for r in responses))
    residual = np.hstack([np.eye(bins), -matrix])
    training = scale**2 * residual @ (sums.squares @ residual.T)
    total = unfolded.sum(axis=0)
    process = _between_processes(unfolded - truth @ matrix.T, unfolded / np.where(total > 0, total, np.inf), training)
    # What the data leave open in the prior, less what reaches the frozen counts; and the simulation's non-closure.
    changes = scale * (sums.along @ prior.modes.reshape(PRIOR_CELLS, -1, prior.modes.shape[1]).mean(axis=1))
    true, passed, gap = binning @ changes, matrix @ changes, (matrix - binning) @ truth.sum(axis=0)
    open_part = positive_part(true @ true.T - passed @ passed.T, np.sqrt(abs(total) + 1e-9 * abs(total).max() + 1e-300))
    return responses, {"training": training, "process": process, "prior": open_part + np.outer(gap, gap)}


def _thinned(pairs: Pairs, fraction: float, seed: int) -> Pairs:
    if fraction >= 1:
        return pairs
    chosen = np.random.default_rng(seed).random(pairs.event[-1] + 1, dtype=np.float32) < fraction
    kept = pairs[np.flatnonzero(chosen[pairs.event])]
    return replace(kept, event=group_events(kept.event)[1])
