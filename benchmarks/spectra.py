"""Fits to unfolded spectra: the likelihood's fidelity, pseudo-experiments, and the covariance's cost."""

from functools import cache, partial

import common
import hist
import numpy as np
import pyarrow.parquet as pq
import pyhf
import toys
from common import DATA, show, timed
from scipy.optimize import minimize_scalar

import pyhf_neural as pn
from pyhf_neural.unfold import measurement

FIELDS = ("pt", "eta", "phi", "mass")
EDGES = [*np.geomspace(20, 110, 27), 125, 142, 165, 600]
# Folder, background and signal, and their numbers of rows in the pseudo-data at mu = 1.
CASES = {"jets": ("wjets_ct14", "zprime300", 5000, 200), "delphes": ("wjets_cteq6l1", "leptoquark_cteq6l1", 5000, 100)}


def direct(spectrum, background, signal):
    """mu, its uncertainty and delta chi2 to mu = 0, from the multivariate Gaussian itself."""
    b, s = spectrum.fold(background), spectrum.fold(signal)
    residual = spectrum.values + spectrum.offset - b.values

    def chi2(mu):
        gap = residual - mu * s.values
        return gap @ np.linalg.solve(spectrum.fit_covariance + b.covariance + mu**2 * s.covariance, gap)

    mu = minimize_scalar(chi2, (0.5, 1.5), tol=1e-10).x
    curvature = (chi2(mu + 1e-3) + chi2(mu - 1e-3) - 2 * chi2(mu)) / 1e-6
    return mu, np.sqrt(2 / curvature), chi2(0) - chi2(mu)


def fitted(workspace, optimizer):
    backend = pyhf.get_backend()
    pyhf.set_backend("numpy", optimizer)
    try:
        model = workspace.model(validate=False)
        data = workspace.data(model)
        best, lowest = pyhf.infer.mle.fit(data, model, return_uncertainties=True, return_fitted_val=True)
        mu, sigma = best[model.config.poi_index]

        def rise(value):
            return float(
                pyhf.infer.mle.fixed_poi_fit(value, data, model, best[:, 0].tolist(), return_fitted_val=True)[1]
                - lowest
            )

        # MINUIT's numerical Hessian suffers from rounding at large counts, and its profile doesn't.
        if optimizer.name == "minuit":
            sigma /= np.sqrt((rise(mu - sigma) + rise(mu + sigma)) / 2)
        return mu, sigma, rise(0.0)
    finally:
        pyhf.set_backend(*backend)


def workspace_of(spectrum, background, signal):
    return pn.spectrum_workspace(
        spectrum, {"background": pn.Prediction(background), "signal": pn.Prediction(signal, "mu")}
    )


def _rows(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


@cache
def _file(folder, name):
    table = pq.read_table(DATA / f"{folder}/{name}.parquet")
    columns = {key: table[key].to_numpy() for key in table.column_names if key != "weight"}
    return columns | {"event": np.unique(columns["event"], return_inverse=True)[1]}


def likelihood():
    """Data of any size are the test files' truth jets, resampled and smeared afresh."""
    model, rng, rows = common.unfolder("jets"), np.random.default_rng(0), []
    pools = [_file("jets", name) for name in CASES["jets"][:2]]
    for size in (1000, 100_000, 10_000_000):
        counts = (size, round(0.05 * size))
        picks = [rng.integers(len(pool["event"]), size=count) for pool, count in zip(pools, counts, strict=True)]
        truth = {
            key: np.concatenate([pool[f"truth_{key}"][pick] for pool, pick in zip(pools, picks, strict=True)])
            for key in FIELDS
        }
        data = {key: values.astype("f4") for key, values in pn.smear(truth).items() if "reco" in key}
        samples = [pn.Sample(pool, scale=count / len(pool["event"])) for pool, count in zip(pools, counts, strict=True)]
        for bins in (5, 30, 200):
            edges = np.quantile(truth["pt"][:: 1 + size // 100_000], np.linspace(0, 0.999, bins + 1))
            spectrum = model.spectrum(data, hist.axis.Variable(edges, name="pt"), draws=16 if size < 1e6 else 2)
            workspace, (mu, sigma, rise) = workspace_of(spectrum, *samples), direct(spectrum, *samples)
            optimizers = {"ours": pn.NewtonOptimizer()} | (
                {"stock": pyhf.optimize.minuit_optimizer()} if bins <= 30 else {}
            )
            for name, optimizer in optimizers.items():
                try:
                    found = fitted(workspace, optimizer)
                except pyhf.exceptions.FailedMinimization:
                    found = [np.nan] * 3
                errors = {
                    "mu, in sigma": (found[0] - mu) / sigma,
                    "sigma, %": 100 * (found[1] / sigma - 1),
                    "delta chi2, %": 100 * (found[2] / rise - 1),
                }
                rows.append(
                    {"jets": size, "bins": len(spectrum.values), "optimizer": name, "delta chi2": rise, **errors}
                )
    show("pyhf's likelihood on our JSON, less the direct multivariate Gaussian", rows)


def _reco_edges(background, edges):
    """Detector-level bins that hold the same shares of the background as the truth-level ones."""
    matched = np.isfinite(background["truth_pt"] + background["reco_pt"])
    shares = (background["truth_pt"][matched, None] < edges[1:-1]).mean(axis=0)
    return [0, *np.quantile(background["reco_pt"][matched], shares), 5000]


def reco_by_event(case, mu):
    """The expected detector-level uncertainty when an event's jets are correlated, which a Poisson fit ignores."""
    pools, covariance = [_file(case, name) for name in CASES[case][:2]], 0
    for pool, rows, strength in zip(pools, CASES[case][2:], (1, mu), strict=True):
        events = np.arange(pool["event"].max() + 2)
        counts = np.histogram2d(pool["event"], pool["reco_pt"], [events, _reco_edges(pools[0], EDGES)])[0]
        scale = rows / len(pool["event"])
        covariance += counts.T @ counts * strength * scale * (1 + strength * scale)
    signal = scale * counts.sum(axis=0)
    return (signal @ np.linalg.solve(covariance, signal)) ** -0.5


def experiment(model, data, background, signal, edges, seed, conditioning=None):
    """mu, its uncertainty and profile interval, the uncertainty of a detector-level fit, and the number of bins.

    `background` and `signal` are (columns, scale), from other events than the data.
    """
    spectrum = model.spectrum(
        {key: values for key, values in data.items() if "truth" not in key},
        hist.axis.Variable(edges, name="pt"),
        seed=seed,
        conditioning=conditioning,
    )
    truth = [
        pn.Sample({k: v for k, v in columns.items() if "reco" not in k}, scale=scale)
        for columns, scale in (background, signal)
    ]
    inference = pn.Inference(workspace_of(spectrum, *truth))
    estimate, interval = inference.fit()["mu"], inference.scan(points=2).interval

    axis = hist.axis.Variable(_reco_edges(background[0], edges))

    def filled(columns, scale):
        return hist.Hist(axis, storage="weight").fill(columns["reco_pt"], weight=scale)

    regions = {"reco": {"background": filled(*background), "signal": filled(*signal)}}
    plain = pn.fit(pn.build_workspace(regions, normfactors={"signal": "mu"}, data={"reco": filled(data, 1.0)}))["mu"]
    return *estimate, *interval, plain.uncertainty, len(spectrum.values)


def summary(results, mu):
    value, error, low, high, reco, bins = np.array(results).T
    pulls = (value - mu) / error
    return {
        "mean pull": pulls.mean(),
        "width": pulls.std(),
        "coverage": ((low <= mu) & (mu <= high)).mean(),
        "sigma": error.mean(),
        "over reco's": error.mean() / reco.mean(),
        "bins": bins.mean(),
    }


_model = cache(common.unfolder)


def _split(case, mu, seed):
    """A fresh split of the files' events: a Poisson number for the data, and the rest for the templates."""
    rng, parts, templates = np.random.default_rng([seed, round(10 * mu)]), [], []
    for name, rows, strength in zip(CASES[case][:2], CASES[case][2:], (1, mu), strict=True):
        pool = _file(case, name)
        events = pool["event"].max() + 1
        expected = rows * events / len(pool["event"])
        count = rng.poisson(strength * expected)
        in_data = rng.permutation(events)[pool["event"]] < count
        parts.append(_rows(pool, in_data))
        templates.append((_rows(pool, ~in_data), expected / (events - count)))
    return toys.joined(*parts), *templates


def _group(case, mu, seeds):
    """Experiments that share the first one's conditioning, and so its A, which takes most of the time."""
    model, simulate, simulated = _model(case), measurement.simulate, {}

    def remembered(counter, *rest):
        edges = counter.observables[0].axes[0].edges.tobytes()
        if edges not in simulated:
            simulated[edges] = simulate(counter, *rest)
        return simulated[edges]

    measurement.simulate = remembered
    try:
        conditioning = model.condition(_split(case, mu, seeds[0])[0])
        return [experiment(model, *_split(case, mu, seed), EDGES, seed, conditioning) for seed in seeds]
    finally:
        measurement.simulate = simulate


def pulls(repeats=500, studies=(("jets", 1, 5), ("delphes", 1, 10), ("jets", 0, 10), ("jets", 3, 10))):
    for case in CASES:
        common.unfolder(case)
    with common.processes() as pool:
        for case, mu, sharing in studies:
            groups = [range(start, start + sharing) for start in range(0, repeats, sharing)]
            results = [each for group in pool.map(partial(_group, case, mu), groups) for each in group]
            row = {"detector": case, "mu": mu, "per A": sharing, **summary(results, mu)}
            show(
                f"{repeats} pseudo-experiments",
                [row | {"over reco's by event": row["sigma"] / reco_by_event(case, mu)}],
            )


def cost():
    model, data = common.unfolder("jets"), DATA / "jets/wjets_ct14.parquet"
    plain = timed(model.unfold, data, repeat=2)[1]
    full = timed(model.spectrum, data, hist.axis.Variable(EDGES, name="pt"))[1]
    show("Seconds for 100,000 jets", [{"unfolding": plain, "spectrum, covariance and A": full, "ratio": full / plain}])


if __name__ == "__main__":
    common.main(__doc__, likelihood, pulls, cost)
