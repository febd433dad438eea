import json

import awkward as ak
import numpy as np
import pytest
import yaml

import pyhf_neural as pn
from pyhf_neural.pipeline import reporting


class Search:
    """A small analysis without networks. Change `analysis`, then `run`."""

    bins = [0, 50, 100, 200, 400]

    def __init__(self, folder):
        self.folder, self.out, self.events = folder, folder / "out", {}
        self.analysis = {
            "regions": {
                "SR": {"observable": "x", "cut": "tag == 1", "bins": self.bins},
                "CR": {"observable": "x", "cut": "tag == 0", "bins": self.bins},
            },
            "samples": {
                "signal": {"files": self.write("signal", 1000, 150, 1), "scale": 0.05, "normfactor": "mu"},
                "background": {"files": self.write("background", 10_000, 80, 2), "scale": 0.1},
            },
            "data": self.write("data", 1000, 80, 3),
        }

    def write(self, name, size=None, slope=None, seed=None, **columns):
        if size:
            rng = np.random.default_rng(seed)
            x = rng.exponential(slope, size)
            columns = {"x": x, "tag": rng.integers(2, size=size), "sf": 1 + x / 2000, "x_up": 1.1 * x} | columns
        self.events[name] = columns
        ak.to_parquet(ak.Array(columns), self.folder / f"{name}.parquet", extensionarray=False)
        return f"{name}.parquet"

    def counts(self, name, tag=1, x="x", weights=1.0):
        """What numpy makes of a sample's events."""
        events = self.events[name]
        return np.histogram(events[x], self.bins, weights=(events["tag"] == tag) * weights * 1.0)[0]

    def save(self):
        (self.folder / "analysis.yml").write_text(yaml.safe_dump(self.analysis, sort_keys=False))
        return self.folder / "analysis.yml"

    def run(self):
        return pn.run(self.save(), self.out)

    def read(self, name):
        return json.loads((self.out / f"{name}.json").read_text())

    def workspace(self):
        self.run()
        return pn.load_workspace(self.out / "workspace.json")


@pytest.fixture
def drawn_search(tmp_path):
    return Search(tmp_path)


@pytest.fixture
def search(drawn_search, monkeypatch):
    """Drawing takes most of a small run's time, so the report is left out."""
    monkeypatch.setattr(reporting, "write_report", lambda *_: [])
    return drawn_search
