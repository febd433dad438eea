import json
import re
import subprocess
import sys
from collections import Counter

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import ROOT

import pyhf_neural as pn


def loaded_by(*arguments):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from pyhf_neural.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout.split()


def test_light_commands_stay_light(small_run, tmp_path):
    assert not {"scipy", "pydantic", "torch"} & set(loaded_by("--help"))
    out = small_run / "out"
    assert not {"torch", "awkward", "matplotlib"} & set(
        loaded_by("fit", out / "workspace_base.json", "-p", out / "patch.json", "-o", tmp_path / "fit.json")
    )
    assert json.loads((tmp_path / "fit.json").read_text()) == json.loads((out / "fit.json").read_text())


def test_reweight_train_and_apply(small_run, tmp_path, cli):
    cli("reweight", "train", small_run / "analysis.yml", "-o", tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == (small_run / "out/models/reweighter.generator.safetensors").read_bytes()
    cli("reweight", "apply", tmp_path / "model", small_run / "nominal.root", "-o", tmp_path / "factors.parquet")
    factors = pq.read_table(tmp_path / "factors.parquet")["factor"].to_numpy()
    assert (len(factors), factors.mean()) == pytest.approx((3000, 1), abs=1e-5)


def test_unfold_train_and_apply_reads_no_truth(small_run, tmp_path, cli):
    cli("unfold", "train", small_run / "analysis.yml", "-o", tmp_path / "model")
    data = ak.from_parquet(small_run / "reco.parquet", columns=["reco_*"])
    ak.to_parquet(data, tmp_path / "reco.parquet")
    cli("unfold", "apply", tmp_path / "model", tmp_path / "reco.parquet", "-o", tmp_path / "out.parquet", "--draws", 3)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["entry", "weight", "pt", "eta", "phi", "mass", "e", "px", "py", "pz"]
    np.testing.assert_array_equal(table["entry"], np.repeat(np.flatnonzero(np.isfinite(data.reco_pt.to_numpy())), 3))
    assert table["weight"].to_numpy().sum() == pytest.approx(1500, rel=0.03)


def test_example_never_overwrites_edits(tmp_path, cli):
    cli("example", tmp_path)
    (tmp_path / "analysis.yml").write_text("mine")
    assert "differs" in cli("example", tmp_path, code=1)
    assert (tmp_path / "analysis.yml").read_text() == "mine"


def test_mistakes_end_in_a_message(small_run, tmp_path, cli):
    model, events = small_run / "out/models/reweighter.generator.safetensors", small_run / "nominal.root"
    (tmp_path / "link.root").symlink_to(events)
    (tmp_path / "old.parquet").write_text("earlier")
    for arguments, message in (
        (("reweight", "apply", model, events, "-o", tmp_path / "link.root"), "is an input"),
        (("reweight", "train", small_run / "analysis.yml", "-o", small_run / "signal.root"), "is an input"),
        (
            ("reweight", "apply", model, small_run / "reco.parquet", "-o", tmp_path / "old.parquet"),
            "Unknown branch 'Jet_pt'",
        ),
        (("reweight", "apply", model, events, "-o", small_run / "signal.root"), "holds other events"),
        (("reweight", "apply", model, events, "-o", small_run / "reco.parquet"), "holds other events"),
        (("reweight", "apply", events, events, "-o", tmp_path / "x"), "Cannot read"),
        (("unfold", "apply", model, events, "-o", tmp_path / "x"), "not a pyhf-neural unfolder"),
        (("fit", events), "Cannot read"),
        (("fit", small_run / "out/fit.json"), "Not a valid pyhf workspace"),
        (("fit", small_run / "out/workspace.json", "-o", tmp_path), "is a folder"),
        (("fit", small_run / "out/workspace.json", "--blind", "tow"), "Did you mean 'two'"),
    ):
        assert message in cli(*arguments, code=1)
    assert (tmp_path / "old.parquet").read_text() == "earlier"


def test_impacts_find_the_dsnn_group(small_run, cli):
    assert "DSNN" in cli("impacts", small_run / "out/workspace.json")


def test_every_public_name_exists():
    assert all(callable(getattr(pn, name)) for name in pn.__all__)


def test_one_class_name_means_one_thing():
    sources = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class ([A-Z]\w*)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []
