import copy

import numpy as np
import pytest
import uproot
from helpers import expected
from pyhf import readxml, writexml

import pyhf_neural as pn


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
