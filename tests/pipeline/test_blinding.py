import json
import re
import shutil

import jsonpatch
import numpy as np
import pytest
import uproot

import pyhf_neural as pn
from pyhf_neural.config.analysis import load_analysis
from pyhf_neural.pipeline import inputs


def outputs(folder):
    """Every file, less checksums, and less the dates and random identifiers that ROOT files hold."""
    found = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {path: re.sub(rb"[0-9a-f]{64}", b"", content) for path, content in found.items() if path.suffix != ".root"}


def histograms(path):
    with uproot.open(path) as file:
        return {key: file[key].values().tolist() for key in file.keys(filter_classname="TH1*")}


def with_an_excess(search):
    data = search.events["data"]
    hidden = {"x": np.full(300, 250.0), "tag": np.ones(300, int), "sf": np.ones(300), "x_up": np.ones(300)}
    search.write("data", **{key: np.r_[hidden[key], data[key][data["tag"] == 0]] for key in data})


def test_outputs_do_not_depend_on_the_blinded_data(drawn_search):
    search = drawn_search
    search.analysis["regions"]["SR"]["blind"] = True
    search.analysis["samples"]["background"]["normfactor"] = "norm"
    search.analysis["systematics"] = {"scale": {"up": {"branches": {"x": "x_up"}}}}
    run = search.run()
    first = outputs(search.out), histograms(search.out / "templates.root"), str(run)
    shutil.rmtree(search.out)
    with_an_excess(search)
    assert str(search.run()) == first[2]
    assert (
        [path for path, content in outputs(search.out).items() if content != first[0].pop(path)] == list(first[0]) == []
    )
    assert histograms(search.out / "templates.root") == first[1]
    assert run.fits["."]["limit"]["observed"] is run.fits["."]["significance"]["observed"] is None
    assert "observed" not in str(run).lower() + (search.out / "report.html").read_text().lower()


@pytest.mark.parametrize("blind", [True, False], ids=["blind", "no data"])
def test_made_up_data_never_pass_for_observed(search, blind):
    if blind:
        search.analysis["regions"]["SR"]["blind"] = True
    else:
        del search.analysis["data"]
    assert search.run().fits["."]["fit"]["kind"] == "expected"
    for name in ("workspace", "workspace_base"):
        assert pn.Inference(search.out / f"{name}.json").significance().observed is None


def test_own_workspace_keeps_its_data_and_gives_none_away(search):
    mine, found = dict(search.workspace()), []
    del search.analysis["data"], search.analysis["samples"]["signal"]
    search.analysis |= {"workspace": "mine.json", "systematics": {"sf": {"up": {"factor": "sf"}}}}
    search.analysis["regions"]["SR"]["blind"] = True
    for counts in ([231, 140, 111, 37], [300, 0, 500, 900]):
        mine["observations"][0]["data"] = counts
        (search.folder / "mine.json").write_text(json.dumps(mine))
        shutil.rmtree(search.out)
        search.run()
        assert jsonpatch.apply_patch(mine, search.read("patch"))["observations"] == mine["observations"]
        found.append(outputs(search.out))
    assert found[0] == found[1]


def test_recorded_events_of_a_blind_region_are_dropped_on_reading(search):
    search.analysis["regions"]["SR"]["blind"] = True
    analysis, data = load_analysis(search.save()), search.events["data"]
    assert inputs.observed(analysis, analysis.data).total() == ((data["tag"] == 0) | (data["x"] >= 400)).sum()


def test_a_visible_region_may_not_overlap_a_blind_one(search):
    search.analysis["regions"]["SR"]["blind"] = True
    search.analysis["regions"]["all"] = {"observable": "sf", "bins": [1, 2], "validation": True}
    search.analysis["samples"]["signal"]["regions"] = ["SR"]
    search.analysis["samples"]["background"]["regions"] = ["CR", "all"]
    with pytest.raises(pn.UserError, match="both 'all' and 'SR', which is blind"):
        search.run()


@pytest.mark.parametrize("name", ["data", "copy"])
def test_the_data_cannot_come_in_as_a_simulation(search, name):
    shutil.copy(search.folder / "data.parquet", search.folder / "copy.parquet")
    search.analysis["regions"]["SR"]["blind"] = True
    search.analysis["systematics"] = {"data": {"samples": "background", "up": {"files": f"{name}.parquet", "scale": 1}}}
    with pytest.raises(pn.UserError, match="holds the recorded data, and region 'SR' is blind"):
        search.run()
