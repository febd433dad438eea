"""Each command's time and peak memory at two sizes, streaming of 10 million rows, and resuming after a kill."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import awkward as ak
import common
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import toys
from common import show

COMMAND = [sys.executable, "-X", "importtime", "-m", "pyhf_neural"]
ANALYSIS = """\
objects: {jet: {prefix: Jet}}
regions:
  two: {cut: nJet == 2, observable: HT, bins: {start: 50, stop: 350, count: 6}}
samples:
  signal: {files: alternative.parquet, cut: HT > 200, scale: 0.1, normfactor: mu}
  background: nominal.parquet
systematics:
  generator: {sample: background, alternative: alternative.parquet%s}
"""
UNFOLDING = """\
unfolding:
  train: pairs.parquet
  data: pairs.parquet
  spectra: {pt: {observable: pt, bins: [20, 30, 45, 70, 150]}}
  predictions: {jets: {files: pairs.parquet, normfactor: mu_jets}}
"""
FITS = ("fit", "scan", "intervals", "cls", "limit", "significance", "ranking", "impacts", "global-impacts", "yields")
FITS += ("asimov", "toys --count 100")
# Linux counts a child's memory from its parent's, so the measuring parent must be a small process.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)"""


class Cost(NamedTuple):
    """`call` is the CPU time less the imports' share, which is what the Python call takes in a running session."""

    seconds: float
    memory: float
    call: float
    cpu: float


def measured(line, folder):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, *COMMAND, *line.split()],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    seconds = time.perf_counter() - start
    imports = sum(map(int, re.findall(r"^import time: +(\d+)", done.stderr, re.MULTILINE))) / 1e6
    cpu, kilobytes = map(float, done.stdout.split()[-2:])
    return Cost(seconds, kilobytes / 1e6, cpu * (1 - imports / seconds), cpu)


def _inputs(folder, scale, options=""):
    rng = np.random.default_rng(scale)
    for name in ("nominal", "alternative"):
        ak.to_parquet(toys.events(3000 * scale, rng, alternative=name != "nominal"), folder / f"{name}.parquet")
    pq.write_table(pa.table(toys.pairs(10_000 * scale, rng)), folder / "pairs.parquet")
    (folder / "workspace.json").write_text(
        json.dumps(toys.workspace(rng, 2 * scale, 10, 3, 8 * scale, every_type=False))
    )
    (folder / "analysis.yml").write_text(ANALYSIS % options + UNFOLDING * (not options))


def table():
    lines = {
        "--help": "",
        "example": "copy",
        "check": "analysis.yml",
        "run": "analysis.yml -o out",
        "run, unchanged": "analysis.yml -o out",
        "reweight train": "analysis.yml -o reweighter",
        "reweight apply": "reweighter nominal.parquet -o factors.parquet",
        "unfold train": "analysis.yml -o unfolder",
        "unfold apply": "unfolder pairs.parquet -o unfolded.parquet",
        **dict.fromkeys(FITS, "workspace.json -o result.json"),
        "export root": "workspace.json -o templates.root",
        "export hepdata": "out/spectrum.json -o upload.tar.gz",
        "export onnx": "reweighter -o model.onnx",
    }
    rows = {name: {"command": name} for name in lines}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            _inputs(Path(folder), scale)
            for name, arguments in lines.items():
                cost = measured(f"{name.split(',')[0]} {arguments}", folder)
                rows[name] |= {f"{scale}x CPU s": cost.cpu, f"{scale}x call": cost.call, f"{scale}x GB": cost.memory}
    show("1x: 3,000 + 3,000 events, 10,000 jets, 20 bins with 29 parameters", list(rows.values()))


def streaming():
    rng, rows = np.random.default_rng(0), []
    tables = {
        "reweight": ak.to_arrow_table(
            toys.events(1_000_000, rng)[["Jet_pt", "Jet_eta", "Jet_phi", "Jet_mass"]], extensionarray=False
        ),
        "unfold": pa.table(
            {key: values.astype("f4") for key, values in toys.pairs(1_000_000, rng).items() if "reco" in key}
        ),
    }
    common.unfolder("jets")
    with tempfile.TemporaryDirectory() as folder:
        _inputs(Path(folder), 1)
        measured("reweight train analysis.yml -o reweighter", folder)
        (Path(folder) / "unfolder").symlink_to(common.MODELS / "jets")
        for kind, table in tables.items():
            for millions in (1, 10):
                with pq.ParquetWriter(
                    Path(folder) / "big.parquet", table.schema, use_dictionary=False, compression="none"
                ) as writer:
                    for _ in range(millions):
                        writer.write_table(table)
                cost = measured(
                    f"{kind} apply {kind}er big.parquet -o out.parquet" + " --draws 1" * (kind == "unfold"), folder
                )
                rows.append(
                    {"command": f"{kind} apply", "million rows": millions, "CPU s": cost.cpu, "peak GB": cost.memory}
                )
    show("Streaming from one Parquet file", rows)


def kills():
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        _inputs(folder, 1, ", steps: 60")
        whole = measured("run analysis.yml -o whole", folder)[0]
        for index, moment in enumerate(whole * np.linspace(0.1, 0.95, 10)):
            with subprocess.Popen(
                [*COMMAND, "run", "analysis.yml", "-o", str(index)],
                cwd=folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as running:
                time.sleep(moment)
                running.kill()
            done = len(list(folder.glob(f"{index}/.steps/*.json")))
            measured(f"run analysis.yml -o {index}", folder)
            same = (folder / f"{index}/workspace.json").read_bytes() == (folder / "whole/workspace.json").read_bytes()
            rows.append({"killed at s": moment, "steps done": done, "same workspace": same})
    show("A run killed, then resumed", rows)


if __name__ == "__main__":
    common.main(__doc__, table, streaming, kills)
