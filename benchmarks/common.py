"""What the benchmarks share: the full samples, the scorers, timing and tables."""

import argparse
import importlib.util
import logging
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from threadpoolctl import threadpool_limits

from pyhf_neural.display import Table

HERE = Path(__file__).parent
SHARED = HERE.resolve().parents[1] / "shared"
DATA = SHARED / "data"
MODELS = HERE.parent / "out/models"
OBJECTS = {"lepton": {"prefix": "Lepton"}, "jet": {"prefix": "Jet", "extra": ["flavour"]}, "met": {"prefix": "MET"}}


def scorer(name):
    spec = importlib.util.spec_from_file_location(f"score_{name}", SHARED / f"score/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def timed(function, *args, repeat=1, **kwargs):
    """The result, and the shortest wall time."""
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - start)
    return result, min(times)


def show(title, rows):
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[float(f"{v:.3g}") if isinstance(v := row.get(key, ""), float) else v for key in header] for row in rows]
    print(Table(title, header, cells), end="\n\n", flush=True)


def _quiet_and_single_threaded():
    logging.disable(logging.ERROR)
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)


def processes(*args, **kwargs):
    """A pool with one single-threaded process per core."""
    return ProcessPoolExecutor(*args, mp_context=get_context("spawn"), initializer=_quiet_and_single_threaded, **kwargs)


def unfolder(config, **settings):
    """The model of a benchmark config. It is trained once, and kept in out/models."""
    from pyhf_neural import Unfolder
    from pyhf_neural.config.analysis import load_analysis
    from pyhf_neural.pipeline.unfolder import unfolder_inputs

    path = MODELS / "-".join([config, *map(str, settings.values())])
    if not path.exists():
        arguments, processes = unfolder_inputs(load_analysis(HERE / f"configs/{config}.yml"))
        model, seconds = timed(Unfolder(**arguments, **settings).fit, *processes)
        model.save(path)
        print(f"Trained {path.name} in {seconds:.0f} s.", flush=True)
    return Unfolder.load(path)


def main(description, *studies):
    """Run the studies named on the command line, or all."""
    by_name = {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", nargs="*", help=f"any of: {', '.join(by_name)}")
    logging.disable(logging.ERROR)
    for name in parser.parse_args().study or by_name:
        by_name[name]()
