"""The search of examples/search from ntuples to limit and ranking, beside cabinetry, and at ten times the events."""

import tempfile
import time
from contextlib import chdir
from pathlib import Path

import cabinetry
import common
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyhf
import yaml
from commands import measured
from common import show
from search_config import write_search

import pyhf_neural as pn


def _cpu(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def _their_workspace(config):
    cabinetry.templates.build(config)
    cabinetry.templates.postprocess(config)
    return cabinetry.workspace.build(config)


def _largest_difference(ours, theirs):
    """Over every sample and bin, with each systematic at -1, 0 and +1."""
    models, largest = (ours.model(), theirs.model()), 0.0
    for name in {name for name, kind in theirs.modifiers if kind in {"normsys", "histosys"}}:
        for value in (-1, 0, 1):
            found = []
            for model in models:
                x = model.config.suggested_init()
                x[model.config.par_slice(name).start] = value
                found.append(model.main_model.expected_data(x, return_by_sample=True))
            largest = max(largest, (abs(found[0] - found[1]) / np.where(found[1], abs(found[1]), 1)).max())
    return largest


def peer():
    """Ours is the whole command, with its imports and its report. cabinetry's has no imports and no plots."""
    with tempfile.TemporaryDirectory() as name, chdir(name):
        config = write_search(Path(name), 200_000)
        ours = measured("run analysis.yml -o out", name).cpu
        spec, building = _cpu(_their_workspace, config)
        model, data = cabinetry.model_utils.model_and_data(spec)
        fit, fitting = _cpu(cabinetry.fit.fit, model, data)
        limit, limiting = _cpu(cabinetry.fit.limit, model, data)
        row = {"ours, CPU s": ours, "cabinetry: templates": building, "fit": fitting, "limit": limiting}
        try:
            row["ranking"] = _cpu(cabinetry.fit.ranking, model, data, fit_results=fit)[1]
        except pyhf.exceptions.FailedMinimization:
            print("cabinetry's ranking failed, and is left out of its time.")
        row["ratio"] = (sum(row.values()) - ours) / ours
        row["largest difference"] = _largest_difference(pn.load_workspace("out/workspace.json"), pyhf.Workspace(spec))
        row |= {"our limit": pn.Inference("out/workspace.json").limit().observed, "theirs": limit.observed_limit}
    show("4 regions, 5 samples and 20 systematics", [row])


def scaling():
    rows = []
    for events in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as name:
            write_search(Path(name), events)
            first = measured("run analysis.yml -o out", name)
            path = Path(name, "analysis.yml")
            path.write_text(path.read_text().replace("factor: w_top_pt", "factor: w_top_pt ** 2"))
            again = measured("run analysis.yml -o out", name)
        rows.append(
            {"events": events, "CPU s": first.cpu, "peak GB": first.memory, "one systematic changed": again.cpu}
        )
    show("By the size of the largest nominal sample", rows)


def bins():
    """One region with a staterror in each bin, and 50 systematics that change the shape."""
    rows, rng = [], np.random.default_rng(0)
    waves = {
        f"s{i}": {"samples": "background", "up": {"factor": f"1 + 0.02 * sin({i + 1} * 3.1 * x)"}} for i in range(50)
    }
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            for sample, x in (
                ("signal", rng.beta(30, 30, 50_000)),
                ("background", rng.random(1_000_000)),
                ("data", rng.random(200_000)),
            ):
                pq.write_table(pa.table({"x": x}), Path(name, f"{sample}.parquet"))
            analysis = {
                "regions": {"SR": {"observable": "x", "bins": {"start": 0, "stop": 1, "count": count}}},
                "samples": {
                    "signal": {"files": "signal.parquet", "scale": 0.01, "normfactor": "mu"},
                    "background": {"files": "background.parquet", "scale": 0.2},
                },
            }
            Path(name, "analysis.yml").write_text(
                yaml.safe_dump(analysis | {"data": "data.parquet", "systematics": waves})
            )
            cost = measured("run analysis.yml -o out", name)
        rows.append({"bins": count, "CPU s": cost.cpu, "peak GB": cost.memory})
    show("A whole run", rows)


if __name__ == "__main__":
    common.main(__doc__, peer, scaling, bins)
