"""The bundled example, and the workspaces that are kept in the repository."""

import json

import jsonpatch
import numpy as np
import pyhf
import pytest
from helpers import ROOT, expected

import pyhf_neural as pn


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


@pytest.mark.parametrize("name", ["wh", "wprime_unfolded"])
def test_committed_workspaces_fit(name):
    result = pn.fit(ROOT / f"workspaces/{name}.json")
    assert result[result.poi].value == pytest.approx(1, abs=2 * result[result.poi].uncertainty)


def test_the_committed_search_finds_no_signal():
    mu = pn.fit(ROOT / "workspaces/zprime_search.json")["mu"]
    assert mu.value == pytest.approx(0, abs=2 * mu.uncertainty)
