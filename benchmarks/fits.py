"""Inference beside NextStat and stock pyhf, on published workspaces and large ones. Times are CPU times."""

import json
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import common
import numpy as np
import pyhf
from common import DATA, show

import pyhf_neural as pn
from pyhf_neural.workspace.files import read_workspace

PUBLISHED = ("agc_ttbar", "atlas_ttz_3l", "RegionA/patch.sbottom_1300_205_60.json")
# Stock pyhf's results take some minutes, and are kept here. Delete the file to make them again.
REFERENCES = common.HERE.parent / "out/fit_references.json"


@cache
def sbottom():
    with tarfile.open(DATA / "workspaces/pyhf-ins1748602-probability-models.tar.gz") as archive:
        files = (each for each in archive if each.name.endswith(".json") and "/._" not in f"/{each.name}")
        return {each.name.removeprefix("./"): archive.extractfile(each).read() for each in files}


def published(name):
    """A workspace of the data folder, or an sbottom patch on its background."""
    if "/" not in name:
        return read_workspace(DATA / f"workspaces/{name}.json")
    return read_workspace(json.loads(sbottom()[f"{name.split('/')[0]}/BkgOnly.json"]), [json.loads(sbottom()[name])])


def stock(spec):
    """pyhf's data and model."""
    workspace = pyhf.Workspace(spec, validate=False)
    # One sbottom patch removes the signal region, and the POI with it.
    poi = workspace.get_measurement()["config"]["poi"]
    model = workspace.model(validate=False, poi_name=poi if poi in dict(workspace.modifiers) else None)
    return np.array(workspace.data(model)), model


def cpu(work, prepare=lambda: None, repeat=1):
    """The least CPU seconds of `work(prepare())`."""
    times = []
    for _ in range(repeat):
        prepared, start = prepare(), time.process_time()
        work(prepared)
        times.append(time.process_time() - start)
    return min(times)


def speed():
    """Each of our tasks starts from a fresh Inference, so it pays for every fit that it needs."""
    import nextstat

    nextstat.set_threads(1)
    tasks = {
        "fit": (lambda ours: ours.fit(), nextstat.fit),
        "CLs": (lambda ours: ours.cls(), lambda model: nextstat.hypotest(1.0, model)),
        "limit with bands": (lambda ours: ours.limit(), lambda model: nextstat.upper_limit(model, method="root")),
        "20 toys": (lambda ours: ours.toys(20), lambda m: nextstat.fit_toys(m, m.suggested_init(), n_toys=20)),
        "ranking": (lambda ours: ours.ranking(), nextstat.ranking),
    }
    rows, loads = [], []
    for name in PUBLISHED:
        spec = published(name)
        text = json.dumps(spec)
        for task, (ours, theirs) in tasks.items():
            mine = cpu(ours, lambda spec=spec: pn.Inference(spec), 5)
            peer = cpu(theirs, lambda text=text: nextstat.from_pyhf(text), 3 if task in {"fit", "CLs"} else 1)
            rows.append({"workspace": name, "task": task, "ours ms": 1e3 * mine, "NextStat ms": 1e3 * peer})
            rows[-1]["ratio"] = peer / mine
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "workspace.json")).write_text(text)
            sources = {"from a dict ms": spec, "from a file ms": path}
            times = {key: 1e3 * cpu(pn.Inference, lambda source=each: source, 5) for key, each in sources.items()}
        peer = 1e3 * cpu(nextstat.from_pyhf, lambda text=text: text, 5)
        loads.append({"workspace": name, **times, "NextStat, from text ms": peer, "fit ms": rows[-5]["ours ms"]})
    ratios = np.array([row["ratio"] for row in rows])
    show(f"Least ratio {ratios.min():.3g}, geometric mean {np.exp(np.log(ratios).mean()):.3g}", rows)
    show("Loading", loads)


def grid(every=20):
    """All of region A from one command, start-up included. NextStat takes minutes, so it gets every 20th patch."""
    import nextstat

    nextstat.set_threads(1)
    names = sorted(name for name in sbottom() if name.startswith("RegionA/patch"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "RegionA").mkdir()
        for name in ("RegionA/BkgOnly.json", *names):
            Path(folder, name).write_bytes(sbottom()[name])
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "pyhf_neural", "limits", "RegionA/BkgOnly.json", *names, "-o", "limits.json"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        after, rows = resource.getrusage(resource.RUSAGE_CHILDREN), json.loads(Path(folder, "limits.json").read_text())
    ours, peer, differences = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, [], []
    for name, row in list(zip(names, rows["rows"], strict=True))[::every]:
        text, start = json.dumps(published(name)), time.process_time()
        try:
            observed = nextstat.upper_limit(nextstat.from_pyhf(text), method="root")[0]
            differences.append(abs(observed / row["observed"] - 1))
        except ValueError:
            differences.append(np.nan)
        peer.append(time.process_time() - start)
    row = {"patches": len(names), "without a limit": sum(bool(each["error"]) for each in rows["rows"]), "ours s": ours}
    row |= {"NextStat patches": len(peer), "that failed": int(np.isnan(differences).sum())}
    row |= {"NextStat s for all": len(names) * np.mean(peer), "ratio": len(names) * np.mean(peer) / ours}
    show("A grid of signals", [row | {"median difference, %": 100 * np.nanmedian(differences)}])


def _kept(key, compute):
    known = json.loads(REFERENCES.read_text()) if REFERENCES.exists() else {}
    if key not in known:
        with warnings.catch_warnings(action="ignore"):
            known[key] = compute()
        REFERENCES.parent.mkdir(exist_ok=True)
        REFERENCES.write_text(json.dumps(known))
    return known[key]


def _migrad(name):
    """MINUIT on pyhf's twice_nll from pyhf's initial values, without the HESSE that pyhf would add."""
    from iminuit import Minuit

    data, model = stock(published(name))
    start = np.array(model.config.suggested_init())
    minuit = Minuit(lambda x: pyhf.infer.mle.twice_nll(x, data, model)[0], start)
    minuit.limits, minuit.fixed = model.config.suggested_bounds(), model.config.suggested_fixed()
    minuit.strategy, minuit.tol, minuit.errors = 0, 1e-3, np.where(start == 0, 1, 0.1)
    return minuit.migrad(iterate=1).fval


def minima():
    names = [name for name in sbottom() if "patch" in name]
    stock_values = _kept("minima", lambda: {name: _migrad(name) for name in names})
    excess = np.array([pn.fit(published(name)).twice_nll - stock_values[name] for name in names])
    row = {"patches": len(excess), "highest": excess.max(), "lowest": excess.min(), "at": names[excess.argmin()]}
    show("Our twice_nll less MINUIT's on pyhf's likelihood", [row])


@cache
def _compiled(model):
    import jax

    def twice_nll(x, data):
        return pyhf.infer.mle.twice_nll(x, data, model)[0]

    return jax.jit(twice_nll), jax.jit(jax.grad(twice_nll))


def _minuit(data, model, bounds, fix=None, start=None):
    """MINUIT's parameters and twice_nll, on pyhf's likelihood and its gradient by jax."""
    from iminuit import Minuit

    (value, gradient), data = _compiled(model), np.array(data)
    start, fixed = np.array(model.config.suggested_init() if start is None else start), model.config.suggested_fixed()
    if fix:
        start[fix[0]], fixed[fix[0]] = fix[1], True
    start = np.clip(start, *np.transpose(bounds))
    # pyhf's own optimizer always adds HESSE, which only a small model can afford.
    if len(start) < 50:
        try:
            x, lowest = pyhf.infer.mle.fit(data, model, start.tolist(), bounds, fixed, return_fitted_val=True)
            return np.array(x), float(lowest)
        except pyhf.exceptions.FailedMinimization as error:
            start = np.array(error.result.x)
    minuit = Minuit(lambda x: float(value(x, data)), start, grad=lambda x: np.array(gradient(x, data)))
    minuit.limits, minuit.fixed, minuit.strategy, minuit.tol = bounds, fixed, 0, 1e-5
    minuit.migrad(iterate=1).migrad(iterate=1)
    return np.array(minuit.values), minuit.fval


def _stock_cls(data, model, limits):
    """pyhf's CLs at each of our limits: the observed one, and then each band's."""
    poi, bounds, found = model.config.poi_index, model.config.suggested_bounds(), []
    bounds[poi] = (0, 10 * max(limits))
    asimov = model.expected_data(_minuit(data, model, bounds, (poi, 0))[0])
    lowest, lowest_asimov = _minuit(data, model, bounds)[1], _minuit(asimov, model, bounds, (poi, 0))[1]
    calculator = pyhf.infer.calculators.AsymptoticCalculator(data, model)
    for column, mu in enumerate(limits):
        calculator.sqrtqmuA_v = a = np.sqrt(_minuit(asimov, model, bounds, (poi, mu))[1] - lowest_asimov)
        distributions = calculator.distributions(mu)
        if column:
            found.append(float(calculator.expected_pvalues(*distributions)[2][column - 1]))
        else:
            q = _minuit(data, model, bounds, (poi, mu))[1] - lowest
            t = np.sqrt(q) - a if q <= a * a else (q - a * a) / (2 * a)
            found.append(float(calculator.pvalues(t, *distributions)[2]))
    return found


def _stock_impacts(data, model, rows):
    bounds, poi, shifts = model.config.suggested_bounds(), model.config.poi_index, []
    best = _minuit(data, model, bounds)[0]
    for row in rows:
        index = model.config.par_names.index(row["parameter"])
        for step in (-row["uncertainty"], row["uncertainty"]):
            shifts.append(_minuit(data, model, bounds, (index, best[index] + step), best)[0][poi] - best[poi])
    return shifts


def _stock_results(name, limits, rows):
    """pyhf's jax backend gives MINUIT exact gradients, without which these fits take hours."""
    pyhf.set_backend("jax", pyhf.optimize.minuit_optimizer(tolerance=1e-4, strategy=0, maxiter=3000))
    data, model = stock(published(name))
    results = limits, _stock_cls(data, model, limits), _stock_impacts(data, model, rows)
    pyhf.set_backend("numpy", "scipy")
    return results


def agreement(ranked=10):
    """Limits with their bands, and the largest post-fit impacts, against stock pyhf with MINUIT."""
    rows = []
    # Unlike the first sbottom patch, the second has a best fit above 0, so that its impacts don't vanish.
    for name in (*PUBLISHED, "RegionC/patch.sbottom_1600_850_60.json"):
        ours = pn.Inference(published(name))
        limit, top, sigma = ours.limit(), ours.ranking().rows[:ranked], ours.fit()[ours.poi].uncertainty
        limits, shifts = [limit.observed, *limit.expected], np.ravel([row["postfit"] for row in top])
        tested, their_cls, their_shifts = _kept(name, partial(_stock_results, name, limits, top))
        errors = []
        for column, (mu, theirs) in enumerate(zip(tested, their_cls, strict=True)):
            # MINUIT has stopped so far above the minimum that CLs underflows. These are counted.
            if column and theirs == 0:
                continue
            # Our slope turns a difference in CLs into one in the limit.
            near, far = ([(each := ours.cls(x)).observed, *each.expected][column] for x in (mu, 1.0001 * mu))
            errors.append(100 * abs(mu / limits[column] * (1 + 1e-4 * np.log(0.05 / theirs) / np.log(far / near)) - 1))
        row = {"workspace": name, "observed limit, %": errors[0], "expected limits, %": max(errors[1:])}
        row["limits where MINUIT is stuck"] = len(tested) - len(errors)
        rows.append(row | {"impacts, % of sigma": 100 * abs(their_shifts - shifts).max() / sigma})
    show("Largest differences from stock pyhf with MINUIT", rows)


def optimizer():
    """NewtonOptimizer inside stock pyhf, with the model compiled once."""
    rows = []
    for name in PUBLISHED:
        (data, model), row = stock(published(name)), {"workspace": name}
        for label, chosen, repeat in (("ours ms", pn.NewtonOptimizer(), 5), ("pyhf's default ms", "scipy", 1)):
            pyhf.set_backend("numpy", chosen)
            with warnings.catch_warnings(action="ignore"):
                row[label] = 1e3 * cpu(lambda _, data=data, model=model: pyhf.infer.mle.fit(data, model), repeat=repeat)
        rows.append(row | {"ratio": row["pyhf's default ms"] / row["ours ms"]})
    show("pyhf.infer.mle.fit", rows)


def large_workspace(bins, systematics=50):
    """One channel with a staterror in each bin, and every shape systematic on both backgrounds."""
    rng, x, samples, total = np.random.default_rng(0), np.linspace(0, 1, bins), [], 0
    for name, nominal in (("signal", 2 * np.exp(-50 * (x - 0.5) ** 2)), ("a", 80 * np.exp(-2 * x)), ("b", 10 + 20 * x)):
        modifiers, total = [{"name": "stat", "type": "staterror", "data": (0.05 * nominal).tolist()}], total + nominal
        for index in range(systematics * (name != "signal")):
            shift = 0.02 * nominal * np.sin(rng.uniform(1, 30) * x + rng.uniform(0, 6))
            sides = {"hi_data": (nominal + shift).tolist(), "lo_data": (nominal - 0.9 * shift).tolist()}
            modifiers.append({"name": f"shape_{index}", "type": "histosys", "data": sides})
        modifiers += [{"name": "mu", "type": "normfactor", "data": None}] * (name == "signal")
        samples.append({"name": name, "data": nominal.tolist(), "modifiers": modifiers})
    return {
        "channels": [{"name": "SR", "samples": samples}],
        "observations": [{"name": "SR", "data": rng.poisson(total).tolist()}],
        "measurements": [{"name": "large", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


def _large(path):
    pn.fit(large_workspace(10)).to_json()
    inference, row = [], {}
    steps = {
        "load": lambda _: inference.append(pn.Inference(path)),
        "fit and save": lambda _: inference[0].fit().save(path.with_name("fit.json")),
        **{name: lambda _, name=name: getattr(inference[0], name)() for name in ("yields", "scan", "ranking", "limit")},
    }
    for name, step in steps.items():
        row[f"{name} s"] = cpu(step)
    return row | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def size():
    rows = []
    with tempfile.TemporaryDirectory() as folder, common.processes(1, max_tasks_per_child=1) as pool:
        for bins in (1000, 10_000):
            (path := Path(folder, "workspace.json")).write_text(json.dumps(large_workspace(bins)))
            rows.append({"bins": bins} | pool.submit(_large, path).result())
    small, large = (row["load s"] + row["fit and save s"] for row in rows)
    show(f"From the file to the fit's result, ten times the bins take {large / small:.3g} times as long", rows)


def coverage(toys=2000, background=0.5):
    """The exact coverage in a counting experiment: the probability of the counts whose limit is above the signal."""
    from scipy.stats import poisson

    mu = {"name": "mu", "type": "normfactor", "data": None}
    samples = [{"name": "s", "data": [1], "modifiers": [mu]}, {"name": "b", "data": [background], "modifiers": []}]
    spec = large_workspace(1) | {"channels": [{"name": "SR", "samples": samples}]}
    counts, signals, rows = np.arange(16), np.linspace(0, 20, 4001), []
    for method in (toys, None):
        fitters = [pn.Inference(spec | {"observations": [{"name": "SR", "data": [int(n)]}]}) for n in counts]
        limits = np.array([each.limit(toys=method).observed for each in fitters])
        missed = (poisson.pmf(counts[:, None], signals + background) * (limits[:, None] < signals)).sum(axis=0)
        row = {"method": f"{method} toys" if method else "asymptotic", "least coverage, %": 100 - 100 * missed.max()}
        rows.append(row | {f"limit, {n} events": limits[n] for n in range(4)})
    show(f"95% limits with {background} background events, for signals of up to 20", rows)


if __name__ == "__main__":
    common.main(__doc__, speed, grid, minima, agreement, optimizer, size, coverage)
