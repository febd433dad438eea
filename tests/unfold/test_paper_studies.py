import runpy
import sys

from helpers import ROOT

from pyhf_neural.learning import training
from pyhf_neural.unfold.objects import corrections, networks


def shorten_training(patch, most):
    def train(*args, steps, **kwargs):
        return training.train(*args, steps=min(steps, most), **kwargs)

    for module in (networks, corrections):
        patch.setattr(module, "train", train)


def test_paper_studies(shared, tmp_path, monkeypatch, unchecked):
    shorten_training(monkeypatch, 5)
    monkeypatch.setattr(sys, "argv", ["", str(shared), str(tmp_path), "--most", "1500"])
    runpy.run_path(str(ROOT / "examples/paper_studies.py"), run_name="__main__")
    assert len(list(tmp_path.glob("*.png"))) == 4
