"""The bundled example, every snippet of the manual, and the scripts in examples/."""

import json
import re
import runpy
import shlex
import sys
from contextlib import chdir

import jsonpatch
import numpy as np
import pyhf
import pytest
from helpers import ROOT, expected

import pyhf_neural as pn
from pyhf_neural.learning import training
from pyhf_neural.reweight import deepsets
from pyhf_neural.unfold import corrections, networks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def shorten_training(patch, most):
    def train(*args, steps, **kwargs):
        return training.train(*args, steps=min(steps, most), **kwargs)

    for module in (deepsets, networks, corrections):
        patch.setattr(module, "train", train)


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    from pyhf_neural.cli import cli

    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        shorten_training(patch, 200)
        cli(["example", "demo"], standalone_mode=False)
        cli(["run", "demo/analysis.yml", "-o", "demo/out"], standalone_mode=False)
    return folder / "demo"


def test_example_fits_with_stock_pyhf(example_run):
    out = example_run / "out"
    assert sum(path.stat().st_size for path in (example_run / "data").rglob("*")) < 10e6
    for place in (out, out / "unfolded"):
        workspace, ours = (
            pyhf.Workspace(json.loads((place / "workspace.json").read_text())),
            json.loads((place / "fit.json").read_text()),
        )
        model, mu = workspace.model(), ours["parameters"][ours["poi"]]
        assert pyhf.infer.mle.fit(workspace.data(model), model)[model.config.poi_index] == pytest.approx(
            mu["value"], abs=0.02 * mu["uncertainty"]
        )
        assert mu["value"] == pytest.approx(1, abs=2 * mu["uncertainty"])
        assert list(ours["parameters"]) == model.config.par_names


def test_example_at_plus_one_is_the_reweighted_template(example_run):
    out = example_run / "out"
    workspace, base = (pn.load_workspace(out / f"{name}.json") for name in ("workspace", "workspace_base"))
    assert jsonpatch.apply_patch(dict(base), json.loads((out / "patch.json").read_text())) == dict(workspace)
    for region, variation in pn.load_variations(out / "variations/Wjets_generator.json").items():
        others = expected(workspace, region) - variation.nominal.values()
        np.testing.assert_allclose(
            expected(workspace, region, Wjets_generator=1) - others, variation.varied.values(), rtol=1e-6
        )
    reweighted = pn.Reweighter.load(out / "models/reweighter.Wjets_generator.safetensors").reweighted(
        example_run / "data/sherpa.root"
    )
    assert reweighted.total() == pytest.approx(pn.Sample(example_run / "data/pythia.root").total(), rel=1e-6)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Missing cross-reference:RuntimeWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, example_run, cli, monkeypatch):
    """YAML that starts with a file's name is saved, and Python and pyhf-neural commands run, from top to bottom."""
    monkeypatch.chdir(example_run.parent)
    shorten_training(monkeypatch, 15)
    text, namespace = page.read_text("utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml" and (name := re.match(r"# (\S+\.yml)\n", code)):
            (example_run.parent / name[1]).write_text(code)
        elif language == "bash":
            for program, *arguments in (shlex.split(line, comments=True) or [""] for line in code.splitlines()):
                if program == "pyhf-neural":
                    cli(*arguments)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_paper_studies(shared, tmp_path, monkeypatch):
    shorten_training(monkeypatch, 5)
    monkeypatch.setattr(sys, "argv", ["", str(shared), str(tmp_path), "--most", "3000"])
    runpy.run_path(str(ROOT / "examples/paper_studies.py"), run_name="__main__")
    assert len(list(tmp_path.glob("*.png"))) == 5


@pytest.mark.parametrize("name", ["wh", "zprime_unfolded"])
def test_committed_workspaces_fit(name):
    result = pn.fit(ROOT / f"workspaces/{name}.json")
    assert result[result.poi].value == pytest.approx(1, abs=2 * result[result.poi].uncertainty)
