"""NewtonOptimizer beside pyhf's own optimizers, on published workspaces and large ones."""

import json
import resource
import tarfile
import warnings
from functools import cache

import common
import numpy as np
import pyhf
import toys
from common import DATA, show, timed
from iminuit import Minuit

import pyhf_neural as pn
from pyhf_neural.fitting.optimizer import prepare

AGC = ("agc_ttbar", "agc_ttbar_ml")


@cache
def sbottom():
    with tarfile.open(DATA / "workspaces/pyhf-ins1748602-probability-models.tar.gz") as archive:
        files = (each for each in archive if each.name.endswith(".json") and "/._" not in f"/{each.name}")
        return {each.name.removeprefix("./"): archive.extractfile(each).read() for each in files}


def problem(name):
    """The data and model of an AGC workspace or of an sbottom patch."""
    if name in AGC:
        workspace = pn.load_workspace(DATA / f"workspaces/{name}.json")
    else:
        workspace = pn.load_workspace(
            json.loads(sbottom()[f"{name.split('/')[0]}/BkgOnly.json"]), [json.loads(sbottom()[name])]
        )
    # One patch removes the signal region, and the POI with it.
    poi = workspace.get_measurement()["config"]["poi"]
    model = workspace.model(validate=False, poi_name=poi if poi in dict(workspace.modifiers) else None)
    return workspace.data(model), model


def _excess(name):
    data, model = problem(name)
    found = []
    for optimizer in (pn.NewtonOptimizer(), "scipy"):
        pyhf.set_backend("numpy", optimizer)
        with warnings.catch_warnings(action="ignore"):
            found.append(float(pyhf.infer.mle.fit(data, model, return_fitted_val=True)[1]))
    return found[0] - found[1]


def minima():
    names = [*AGC, *(name for name in sbottom() if "patch" in name)]
    with common.processes() as pool:
        excess = np.array(list(pool.map(_excess, names, chunksize=4)))
    show(
        "Our twice_nll less stock pyhf's",
        [{"workspaces": len(excess), "highest": excess.max(), "lowest": excess.min(), "at": names[excess.argmax()]}],
    )


def references():
    rows, expected = [], json.loads((DATA / "workspaces/sbottom_expected_CLs.json").read_text())
    for name in (*AGC, *expected):
        data, model = problem(name)
        pyhf.set_backend("numpy", pn.NewtonOptimizer())
        ours, row = pyhf.infer.mle.fit(data, model, return_uncertainties=True), {"workspace": name}
        if name in expected:
            observed, band = pyhf.infer.hypotest(1.0, data, model, return_expected_set=True)
            row["CLs error"] = abs(
                np.array([observed, *band]) - [expected[name]["CLs_obs"], *expected[name]["CLs_exp"]]
            ).max()
        # MINUIT's change of variables holds a parameter that is on its bound, so both sides fix it.
        fixed = (ours[:, :1] == model.config.suggested_bounds()).any(axis=1) | model.config.suggested_fixed()
        ours = pyhf.infer.mle.fit(data, model, ours[:, 0].tolist(), None, fixed.tolist(), return_uncertainties=True)
        minuit = Minuit(
            lambda x, data=data, model=model: pyhf.infer.mle.twice_nll(x, data, model)[0],
            ours[:, 0],
            name=model.config.par_names,
        )
        minuit.fixed, minuit.errors = fixed, np.where(fixed, 1, ours[:, 1])
        difference = abs(ours[:, 1] / np.array(minuit.hesse().errors) - 1)[~fixed].max()
        rows.append(row | {"largest uncertainty difference, %": 100 * difference})
    show("Against the CLs references and MINUIT", rows)


def speed():
    rows = []
    for name in (*AGC, "RegionA/patch.sbottom_1300_205_60.json"):
        pyhf.set_backend("numpy", "scipy")
        data, model = problem(name)
        task = pyhf.infer.mle.fit if name in AGC else lambda data, model: pyhf.infer.hypotest(1.0, data, model)
        row = {"task": f"{'fit' if name in AGC else 'CLs'} {name}", "set-up ms": 1000 * timed(prepare, model)[1]}
        times = {}
        for label, backend, optimizer, repeat in (
            ("ours", "numpy", pn.NewtonOptimizer(), 10),
            ("default", "numpy", "scipy", 2),
            ("jax", "jax", "scipy", 4),
        ):
            pyhf.set_backend(backend, optimizer)
            times[label] = timed(task, data, model, repeat=repeat)[1]
        pyhf.set_backend("numpy", "scipy")
        rows.append(
            row
            | {
                "ours ms": 1000 * times["ours"],
                "default / ours": times["default"] / times["ours"],
                "jax / ours": times["jax"] / times["ours"],
            }
        )
        if name == "agc_ttbar_ml":
            seconds = timed(lambda name=name: pn.Inference(DATA / f"workspaces/{name}.json").ranking())[1]
            rows.append(
                {
                    "task": "its full ranking, against one fit",
                    "ours ms": 1000 * seconds,
                    "default / ours": times["default"] / seconds,
                }
            )
    show("Speed", rows)


def _large(bins):
    spec = toys.workspace(
        np.random.default_rng(0), channels=bins // 50, bins=50, samples=3, systematics=bins - 1, every_type=False
    )
    inference, building = timed(pn.Inference, spec)
    result, fitting = timed(inference.fit)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {
        "parameters": len(result.names),
        "bins": bins,
        "pyhf's model s": building,
        "fit s": fitting,
        "peak GB": memory,
    }


def size():
    with common.processes(1, max_tasks_per_child=1) as pool:
        show("Large workspaces, with the full covariance", list(pool.map(_large, (250, 500, 1000))))


if __name__ == "__main__":
    common.main(__doc__, minima, references, speed, size)
