"""Closure tests. Every factor here comes from classifiers that never saw its event."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from scipy.special import chdtrc
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.results.closure import Closure
from pyhf_neural.reweight.arrays import in_blocks
from pyhf_neural.reweight.factors import Factors
from pyhf_neural.reweight.slots import ABSENT

BINS, FEWEST_PER_BIN = 15, 40
MOST_EVENTS = 300_000  # Of each sample. More would take longer than the training.


def boosted_ratio(table: Array, label: Array, weight: Array, seed: int) -> Array:
    """The density ratio by gradient-boosted trees, out of fold. Each sign of each sample's weights is a class."""
    # By the values' bits, so that an event that is in both samples is in one fold.
    table = np.where(np.isnan(table), ABSENT, table).astype(np.float32)
    fold = table.view(np.uint32).sum(axis=1) % 1_000_003 % 3
    if len(np.unique(table[:2000], axis=0)) < min(len(table), 2000) / 4:
        # Discrete values don't identify an event, and each must occur in every fold.
        fold = np.arange(len(table)) % 3
    totals = np.where(label, weight[label].sum(), weight[~label].sum())
    negative = (weight < 0) & ((weight < 0).mean() > 0.01)
    classes, usable, ratio = 2 * negative + label, (weight > 0) | negative, np.ones(len(label))
    size = abs(weight / totals) * len(label) / 2
    rounds = int(np.clip(min(label.sum(), (~label).sum()) ** 0.5 / 2, 10, 150))
    for left_out in range(3):
        rows = usable & (fold != left_out)
        trees = HistGradientBoostingClassifier(
            max_iter=rounds,
            min_samples_leaf=100,
            max_bins=63,
            max_leaf_nodes=15,
            early_stopping=False,
            random_state=seed,
        )
        trees.fit(table[rows], classes[rows], sample_weight=size[rows])
        chance = np.zeros(((fold == left_out).sum(), 4))
        chance[:, trees.classes_] = trees.predict_proba(table[fold == left_out])
        density = np.maximum(chance[:, :2] - chance[:, 2:], 1e-3)
        ratio[fold == left_out] = density[:, 1] / density[:, 0]
    return ratio


def auc(score: Array, label: Array, weight: Array) -> float:
    """The area under the ROC curve. scikit-learn's refuses the curve that negative weights give."""
    _, rank = np.unique(score, return_inverse=True)
    nominal, alternative = (np.bincount(rank, weight * side) / (weight * side).sum() for side in (~label, label))
    return float(alternative @ (np.cumsum(nominal) - nominal / 2))


def _panel(values: Array, label: Array, weights: Mapping[str, Array]) -> Json | None:
    bins = min(BINS, label.sum() // FEWEST_PER_BIN, (~label).sum() // FEWEST_PER_BIN)
    if bins < 2 or np.ptp(values) == 0:
        return None
    levels = np.unique(values)
    if len(levels) <= BINS:
        edges = np.concatenate([[levels[0] - 0.5], (levels[1:] + levels[:-1]) / 2, [levels[-1] + 0.5]])
    else:
        edges = np.unique(np.quantile(values[label], np.linspace(0.005, 0.98, bins + 1)))
    if len(edges) < 3:
        return None
    index = np.searchsorted(edges[1:-1], values, side="right")

    def fill(weight: Array, side: Array) -> Array:
        return np.bincount(index[side], weight[side], len(edges) - 1)

    plain = weights["nominal"]
    target, target_variance, methods = fill(plain, label), fill(plain**2, label), {}
    for method, weight in weights.items():
        found, variance = fill(weight, ~label), fill(weight**2, ~label) + target_variance
        chi2, ndf = ((found - target)[variance > 0] ** 2 / variance[variance > 0]).sum(), int((variance > 0).sum())
        methods[method] = {"values": found.tolist(), "chi2": float(chi2), "ndf": ndf, "p": float(chdtrc(ndf, chi2))}
    return {
        "edges": edges.tolist(),
        "alternative": target.tolist(),
        "error": np.sqrt(target_variance).tolist(),
        "methods": methods,
    }


def _columns(factors: Factors, observables: Sequence[str], cuts: Sequence[str], chunk: Chunk) -> list[Array]:
    values = [chunk.values(text, absent=ABSENT) for text in observables]
    return [factors.reader(chunk), chunk.weight, *values, *map(chunk.passes, cuts)]


def closure(
    factors: Factors,
    sides: Sequence[Sequence[Sample]],
    observables: Sequence[str],
    cuts: Mapping[str, str],
    method: str,
    training: Json,
    seed: int,
) -> Closure:
    """`sides` are the nominal and the alternative, each the sum of some samples."""
    read, parts = partial(_columns, factors, observables, list(cuts.values())), []
    wanted = [*factors.reader.expressions, *observables, *cuts.values()]
    for side in sides:
        # The samples of one side are thinned apart, so each is scaled back up.
        thinned = [each.selected(factors.domain.selection).thinned(MOST_EVENTS) for each in side]
        parts.append([part for each in thinned for part in each.scaled(each.stride).map(read, wanted, label="Reading")])
    if not all(parts):
        raise UserError("Closure needs events in both samples.")
    inputs, weight, *rest = map(np.concatenate, zip(*parts[0], *parts[1], strict=True))
    label = np.arange(len(weight)) >= sum(len(part[1]) for part in parts[0])
    named = {text: np.where(each == ABSENT, np.nan, each) for text, each in zip(observables, rest, strict=False)}
    categories = factors.reader.categories(inputs) | dict(zip(cuts, rest[len(observables) :], strict=True))
    factor = in_blocks(factors.ratio.factors, inputs).astype(float)
    # Idle OpenMP threads spin, and scikit-learn's trees gain little from a second one.
    with threadpool_limits(1):
        return _compared(
            method, named | factors.reader.named(inputs), categories, label, weight, factor, training, seed
        )


def _compared(
    method: str,
    variables: Mapping[str, Array],
    categories: Mapping[str, Array],
    label: Array,
    weight: Array,
    factor: Array,
    training: Json,
    seed: int,
) -> Closure:
    """`label` is true for the alternative's events. A variable is NaN where an event lacks it."""
    table = np.column_stack(list(variables.values()))
    boosted = boosted_ratio(table, label, weight, seed)

    def normalised(factor: Array | float) -> Array:
        product = np.where(label, weight, weight * factor)
        return product / np.where(label, product[label].sum(), product[~label].sum())

    weights = {"nominal": normalised(1), method: normalised(factor), "boosted trees": normalised(boosted)}
    panels = []
    for category, inside in (
        {"all": np.ones(len(label), dtype=bool)} | {n: c for n, c in categories.items() if not c.all()}
    ).items():
        for name, values in variables.items():
            rows = inside & ~np.isnan(values)
            if panel := _panel(values[rows], label[rows], {key: each[rows] for key, each in weights.items()}):
                panels.append({"category": category, "observable": name, **panel})

    plain, chance = weights["nominal"], factor / (1 + factor)
    edges = np.linspace(0, 1, 26)
    nominal, alternative, predicted, squares = (
        np.histogram(chance, edges, weights=each)[0]
        for each in (plain * ~label, plain * label, plain * chance, plain**2)
    )
    both = nominal + alternative
    filled = (both > 0) & (both**2 > 20 * squares)
    observed = alternative[filled] / both[filled]
    after = weights[method]
    return Closure(
        method=method,
        panels=panels,
        auc={
            "before": auc(boosted, label, plain),
            "after": auc(boosted_ratio(table, label, after, seed), label, after),
        },
        scores={"edges": edges.tolist(), "nominal": nominal.tolist(), "alternative": alternative.tolist()},
        calibration={
            "predicted": (predicted[filled] / both[filled]).tolist(),
            "observed": observed.tolist(),
            "error": (np.sqrt(abs(observed * (1 - observed)) * squares[filled]) / both[filled]).tolist(),
        },
        training=training,
    )
