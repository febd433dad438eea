"""The whole-event unfolder beside OmniFold: accuracy on unseen processes, what each part adds, and speed."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import awkward as ak
import common
import numpy as np
from common import DATA, show
from sklearn.ensemble import HistGradientBoostingClassifier

from pyhf_neural.unfold.diffusion import Diffusion
from pyhf_neural.unfold.whole.model import EventModel

FILES = ["validation/wprime", "test/ttbar_retuned", "test/zprime800", "test/wh"]
score = common.scorer("events")


def cpu_timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


def recorded(events):
    """The rows that pass the reco selection, without their truth."""
    return events[score.selected(events, "")][[name for name in events.fields if not name.startswith("Gen")]]


def _table(events, level):
    """The scored observables of the events that pass one level, and NaN for the rest."""
    passes = score.selected(events, level)
    found = score.observables(events[passes], level)
    table = np.full((len(events), len(found)), np.nan)
    table[passes] = np.column_stack(list(found.values()))
    return table, passes


def omnifold(truth, reco, data, iterations=3):
    """arXiv:1911.09107, with boosted trees on the scored observables. Returns the simulation's weights.

    A miss keeps its weight in the first step. Fakes are a class of their own in the second, with all values NaN.
    """
    (truth, _), (reco, seen), data = truth, reco, _table(data, "")[0]

    def ratio(a, weight_a, b, weight_b):
        weights = np.concatenate([weight_a / weight_a.mean(), weight_b / weight_b.sum() * len(a)])
        trees = HistGradientBoostingClassifier(random_state=0)
        trees.fit(np.vstack([a, b]), np.arange(len(weights)) >= len(a), sample_weight=weights)
        return np.exp(trees.decision_function(a))

    weight = np.ones(len(truth))
    for _ in range(iterations):
        pulled = weight.copy()
        pulled[seen] *= ratio(reco[seen], weight[seen], data, np.ones(len(data)))
        weight = weight * ratio(truth, weight, truth, pulled)
    return weight * len(data) / weight[seen].sum()


def _training():
    events = ak.concatenate([score.read(path) for path in sorted(DATA.glob("events/train/*.parquet"))])
    return _table(events, "Gen"), _table(events, "")


def _scored(model, events):
    return score.score(events, ak.Array(model.unfold(recorded(events))))


def table():
    model, (truth, reco), rows = common.unfolder("events"), _training(), []
    for name in FILES:
        events = score.read(DATA / f"events/{name}.parquet")
        data, true = recorded(events), score.observables(events[score.selected(events, "Gen")], "Gen")
        weight, peer_seconds = cpu_timed(omnifold, truth, reco, data)
        columns = zip(true, truth[0].T, strict=True)
        filled = {key: score.fill(score.edges_of(key, true[key]), values, weight) for key, values in columns}
        peer = score.summary(true, filled, weight[truth[1]].sum())
        draws, seconds = cpu_timed(model.unfold, data)
        ours = score.score(events, ak.Array(draws))
        row = {"file": name, "floor": ours["floor"], "mean": ours["mean"], "yield": f"{ours['yield']:.3f}"}
        row |= {"worst": "{} {}".format(*ours["worst"]), "OmniFold": peer["mean"], "its yield": f"{peer['yield']:.3f}"}
        rows.append(row | {"CPU s": seconds, "its CPU s": peer_seconds})
    show("Mean distance over 18 observables", rows)


def parts():
    """The same model, with a part switched off when it unfolds."""
    model, rows = common.unfolder("events"), []
    without = {
        "no diffusion": mock.patch.object(Diffusion, "sample", lambda self, denoiser, x, generator: x),
        "no prior": mock.patch.object(EventModel, "weigh", lambda self, drawn, prior: drawn.gain / drawn.gain.shape[1]),
    }
    for name in FILES:
        events, row = score.read(DATA / f"events/{name}.parquet"), {"file": name}
        for label, patch in without.items():
            with patch:
                found = _scored(model, events)
            row[label] = f"{found['mean']:.2f} ({found['yield']:.3f})"
        rows.append(row)
    show("Mean distance (yield)", rows)


def scaling():
    """`unfold apply`, from start to finish."""
    common.unfolder("events")
    data, rows = recorded(score.read(DATA / f"events/{FILES[0]}.parquet")), []
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            ak.to_parquet(ak.concatenate([data] * copies), path := Path(folder) / "data.parquet")
            arguments = ["unfold", "apply", common.MODELS / "events", path, "-o", Path(folder) / "out.parquet"]
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([sys.executable, "-m", "pyhf_neural", *arguments], check=True, capture_output=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
            rows.append({"events": copies * len(data), "CPU s": seconds, "peak GB": after.ru_maxrss / 1e6})
    show("unfold apply, with 8 draws", rows)


if __name__ == "__main__":
    common.main(__doc__, table, parts, scaling)
