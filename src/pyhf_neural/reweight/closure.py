"""Closure tests. Every factor here comes from classifiers that never saw its event."""

from collections.abc import Mapping

import numpy as np
from scipy.special import chdtrc

from pyhf_neural.aliases import Array, Json
from pyhf_neural.results.closure import Closure

BINS = 15
FEWEST_PER_BIN = 40


def boosted_ratio(table: Array, label: Array, weight: Array, seed: int) -> Array:
    """The density ratio by gradient-boosted trees, out of fold. Each sign of each sample's weights is a class."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    fold = np.nan_to_num(table).astype(np.float32).view(np.uint32).sum(axis=1) % 1_000_003 % 3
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
        trees.fit(np.nan_to_num(table[rows], nan=-99), classes[rows], sample_weight=size[rows])
        chance = np.zeros(((fold == left_out).sum(), 4))
        chance[:, trees.classes_] = trees.predict_proba(np.nan_to_num(table[fold == left_out], nan=-99))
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


def closure(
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
