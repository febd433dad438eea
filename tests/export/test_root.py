import copy

import numpy as np
import pytest
import uproot
from helpers import expected
from pyhf import Workspace, readxml, simplemodels, writexml

import pyhf_neural as pn
from pyhf_neural.workspace.files import mark_made_up


def test_root_histograms_are_the_model_at_one_sigma(small_run):
    workspace = pn.load_workspace(small_run / "out/workspace.json")
    with uproot.open(small_run / "out/templates.root") as file:
        assert file["two/data_obs"].axis().edges().tolist() == [50, 120, 180, 400]
        for suffix, alpha in (("", 0), ("_generatorUp", 1), ("_generatorDown", -1)):
            np.testing.assert_allclose(
                file[f"two/background{suffix}"].values(), expected(workspace, "two", generator=alpha, mu=0)
            )


@pytest.mark.filterwarnings("ignore:invalid value encountered in sqrt")
@pytest.mark.parametrize("place", [".", "unfolded"])
def test_xml_round_trip(small_run, tmp_path, place):
    workspace = pn.load_workspace(small_run / "out" / place / "workspace.json")
    for folder in ("config", "data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "top.xml").write_bytes(
        writexml.writexml(copy.deepcopy(workspace), tmp_path / "config", tmp_path / "data", "fit")
    )
    before, after = pn.fit(workspace), pn.fit(readxml.parse(tmp_path / "top.xml", tmp_path))
    readxml.clear_filecache()
    assert after[after.poi] == pytest.approx(before[before.poi], rel=1e-4)


def test_a_luminosity_that_the_workspace_keeps_apart_is_included(tmp_path):
    lumi, mu = {"name": "lumi", "type": "lumi", "data": None}, {"name": "mu", "type": "normfactor", "data": None}
    rate = {"name": "rate", "type": "normsys", "data": {"lo": 0.9, "hi": 1.2}}
    errors = {"name": "staterror_SR", "type": "staterror", "data": [0.5, 0.25]}
    samples = [
        {"name": "signal", "data": [1.0, 2.0], "modifiers": [lumi, mu, rate, errors]},
        {"name": "fakes", "data": [7.0, 3.0], "modifiers": []},
    ]
    setting = {"name": "lumi", "auxdata": [36.0], "sigmas": [0.7], "inits": [36.0], "bounds": [[30.0, 42.0]]}
    workspace = {
        "version": "1.0.0",
        "channels": [{"name": "SR", "samples": samples}],
        "observations": [{"name": "SR", "data": [40, 80]}],
        "measurements": [{"name": "fit", "config": {"poi": "mu", "parameters": [setting]}}],
    }
    pn.write_histograms(workspace, tmp_path / "templates.root")
    with uproot.open(tmp_path / "templates.root") as file:
        np.testing.assert_allclose(file["SR/signal_rateUp"].values() + file["SR/fakes"].values(), [50.2, 89.4])
        np.testing.assert_allclose(file["SR/signal"].values() + file["SR/fakes"].values(), [43, 75])
        np.testing.assert_allclose(file["SR/signal"].errors(), [18, 9])


def test_made_up_data_are_not_called_observed(tmp_path):
    model = simplemodels.uncorrelated_background([5.0, 9.0], [50.0, 30.0], [3.0, 2.0])
    workspace = Workspace.build(model, [55, 39, 0, 0])
    for each, name in ((workspace, "data_obs"), (mark_made_up(workspace, ["singlechannel"]), "data_asimov")):
        pn.write_histograms(each, tmp_path / f"{name}.root")
        with uproot.open(tmp_path / f"{name}.root") as file:
            assert file["singlechannel"].keys(filter_name="data*", cycle=False) == [name]
