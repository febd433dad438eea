"""The per-object unfolder beside its peers: accuracy, speed, Delphes, and a closed-form posterior."""

from unittest import mock

import common
import numpy as np
import toys
from common import DATA, show, timed
from scipy.stats import energy_distance, wasserstein_distance
from sklearn.ensemble import HistGradientBoostingClassifier

import pyhf_neural as pn

TESTS = ["ttbar_ct14_vincia", "zjets_cteq6l1", "wjets_ct14", "leptoquark_nnpdf23", "zprime300", "dijets_hard"]
FIELDS = ("pt", "eta", "phi", "mass")
score = common.scorer("unfolding")


def _side(pairs, side):
    return np.column_stack([pairs[f"{side}_{name}"] for name in FIELDS])


def _columns(values, weight):
    return dict(zip(FIELDS, values.T, strict=True)) | {"weight": weight}


def omnifold(truth, reco, data, iterations=5):
    """arXiv:1911.09107, with boosted trees as both classifiers."""

    def ratio(a, weight_a, b, weight_b):
        weights = np.concatenate([weight_a / weight_a.mean(), weight_b / weight_b.sum() * len(a)])
        trees = HistGradientBoostingClassifier(random_state=0)
        trees.fit(np.vstack([a, b]), np.arange(len(weights)) >= len(a), sample_weight=weights)
        return np.exp(trees.decision_function(a))

    weight = np.ones(len(truth))
    for _ in range(iterations):
        pulled = weight * ratio(reco, weight, data, np.ones(len(data)))
        weight = weight * ratio(truth, weight, truth, pulled)
    return _columns(truth, weight * len(data) / weight.sum())


def ibu(truth, reco, data, iterations=4, bins=120):
    """Iterative Bayesian unfolding of each variable on its own. Returns, for each, the simulation's weights."""
    weights, sides = {}, [score.variables(*each.T) for each in (truth, reco, data)]
    for name in sides[0]:
        t, r, d = (side[name] for side in sides)
        true_edges, reco_edges = (np.quantile(each[::10], np.linspace(0, 1, bins + 1))[1:-1] for each in (t, r))
        true_bin = np.searchsorted(true_edges, t)
        joint = np.bincount(np.searchsorted(reco_edges, r) * bins + true_bin, minlength=bins**2).reshape(bins, -1)
        counts, factor = np.bincount(np.searchsorted(reco_edges, d), minlength=bins), np.ones(bins)
        for _ in range(iterations):
            factor *= (counts / np.maximum(joint @ factor, 1e-12)) @ joint / np.maximum(joint.sum(axis=0), 1)
        weights[name] = factor[true_bin]
    return weights


def _row(pairs, found, weights=None):
    """The scorer's figures, and the paper's two distances in pT. `weights` overrides the weight by variable."""
    if weights is None:
        scores = score.score(pairs, found)
        row = {
            "mean": scores["mean"],
            "pT": scores["distance"]["pt"],
            "tail 99": scores["tail"][0],
            "tail 99.9": scores["tail"][1],
        }
        row |= {"coverage": "{:.3f}-{:.3f}".format(*scores["slices"])} if "slices" in scores else {}
    else:
        true, unfolded = (
            score.variables(*each) for each in (_side(pairs, "truth").T, [found[name] for name in FIELDS])
        )
        edges = {name: score.edges_of(values) for name, values in true.items()}
        distance = {
            n: score.triangular(score.fill(e, true[n]), score.fill(e, unfolded[n], weights[n]))
            for n, e in edges.items()
        }
        row = {"mean": np.mean(list(distance.values())), "pT": distance["pt"]}
    arguments = (pairs["truth_pt"], found["pt"], None, found["weight"] if weights is None else weights["pt"])
    return row | {"Wasserstein": wasserstein_distance(*arguments), "energy": energy_distance(*arguments)}


def _valid(found):
    mass2 = found["e"] ** 2 - found["px"] ** 2 - found["py"] ** 2 - found["pz"] ** 2
    inside = (found["pt"] >= 20) & (abs(found["eta"]) <= 4.4) & (abs(found["phi"]) <= np.pi) & (found["mass"] >= 0)
    return bool((inside & (abs(mass2 - found["mass"].astype(float) ** 2) < 1e-6 * found["e"] ** 2)).all())


def table():
    models = {f"moments: {name}": common.unfolder("jets", moments=name, steps=1500) for name in ("none", "six")}
    models["default"] = common.unfolder("jets")
    pool = models["default"].simulation
    some = pool[np.random.default_rng(0).choice(len(pool), 400_000, replace=False)]
    for test in TESTS:
        pairs = score.read(DATA / f"jets/{test}.parquet")
        data = _side(pairs, "reco")
        rows = [{"method": "detector level", **_row(pairs, _columns(data, np.ones(len(data))))}]
        weights = ibu(pool.truth, pool.reco, data)
        rows.append({"method": "IBU", **_row(pairs, _columns(pool.truth, None), weights)})
        found, seconds = timed(omnifold, some.truth, some.reco, data)
        rows.append({"method": "OmniFold", **_row(pairs, found), "seconds": seconds})
        for name, model in models.items():
            found, seconds = timed(model.unfold, {key: values for key, values in pairs.items() if "truth" not in key})
            rows.append({"method": name, **_row(pairs, found), "seconds": seconds, "valid": _valid(found)})
        show(test, rows)


def delphes():
    model, rows = common.unfolder("delphes"), []
    for test in ("ttbar", "wjets", "leptoquark"):
        path = DATA / f"delphes/{test}_cteq6l1.parquet"
        scores = score.score(score.read(path), model.unfold(path))
        rows.append(
            {
                "file": test,
                "mean": scores["mean"],
                "pT": scores["distance"]["pt"],
                "mass": scores["distance"]["mass"],
                "yield": f"{scores['yield']:.4f}",
            }
        )
    show("Delphes, with fakes and misses", rows)


def speed():
    data = score.read(DATA / "jets/validation/zprime450.parquet")
    # Its speed doesn't depend on how long it was trained.
    with mock.patch("pyhf_neural.unfold.unfolder.check_closure"):
        paper = pn.Unfolder(preset="paper", steps=10).fit(data)
    few = {name: values[:250] for name, values in data.items()}
    slow = timed(paper.unfold, few, conditioning=paper.condition(data))[1] / 2000
    fast = timed(common.unfolder("jets").unfold, data, repeat=3)[1] / 800_000
    show("Seconds per million draws, at 8 a jet", [{"paper": slow * 1e6, "default": fast * 1e6, "ratio": slow / fast}])


def posterior_errors(model, draws):
    """The largest error of the posterior's mean and width, in widths, at five reco values within two sigma."""
    conditioning = model.condition(toys.gaussian(200_000, np.random.default_rng(1)))
    reco = np.linspace(-2, 2, 5)
    found = model.unfold({"reco": np.repeat(reco, draws // 8)}, conditioning=conditioning)
    x, weight = found["x"].reshape(5, -1), found["weight"].reshape(5, -1)
    centre, (mean, width) = np.average(x, axis=1, weights=weight), toys.gaussian_posterior(reco)
    spread = np.sqrt(np.average((x - centre[:, None]) ** 2, axis=1, weights=weight))
    return abs(centre - mean).max() / width, abs(spread / width - 1).max()


def gaussian():
    training, rows = toys.gaussian(500_000, np.random.default_rng(0)), []
    for preset, steps, draws in (("default", None, 200_000), ("paper", 4500, 3200)):
        model, seconds = timed(pn.Unfolder(features=toys.GAUSSIAN, preset=preset, steps=steps).fit, training)
        mean, width = posterior_errors(model, draws)
        rows.append(
            {"preset": preset, "training s": seconds, "mean": mean, "width": width, "sampling noise": draws**-0.5}
        )
    show("Largest errors against a closed-form posterior, in units of its width", rows)


if __name__ == "__main__":
    common.main(__doc__, table, delphes, speed, gaussian)
