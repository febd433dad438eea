import numpy as np
import pyhf
import pytest
import uproot
from helpers import expected

import pyhf_neural as pn

approx = pytest.approx


def test_parts_and_eras(search):
    parts = [
        {"files": search.write("a", 4000, 80, 4), "cross_section": 3, "era": "2017"},
        {"files": search.write("b", 1000, 80, 5), "cross_section": 3, "era": "2018", "cut": "x > 50"},
        {"files": search.write("c", 2000, 150, 6), "cross_section": 0.5, "era": "2017"},
        {"files": "c.parquet", "cross_section": 0.5, "era": "2018"},
    ]
    search.analysis |= {"eras": {"2017": 100, "2018": 200}, "luminosity": {"uncertainty": 0.02}}
    search.analysis["samples"]["background"] = {"parts": parts, "scale": 1.1, "cut": "x < 200"}
    right = 300 / 4000 * search.counts("a") + 600 / 1000 * search.counts("b") * [0, 1, 1, 1]
    right = 1.1 * (right + 150 / 2000 * search.counts("c")) * [1, 1, 1, 0]
    workspace = search.workspace()
    assert expected(workspace, "SR", mu=0) == approx(right)
    assert workspace.model().config.param_set("lumi").sigmas == [0.02]
    parts[3]["era"] = "2017"
    with pytest.raises(pn.UserError, match="c.parquet is in two parts"):
        search.run()
    del parts[3]["era"]
    with pytest.raises(pn.UserError, match="some parts name an era and some don't"):
        search.run()
    del parts[1:]
    with pytest.raises(pn.UserError, match="no part for era '2018'"):
        search.run()


def test_a_background_from_data_is_at_the_datas_luminosity(search):
    search.analysis |= {"luminosity": {"value": 2, "uncertainty": 0.1}, "systematics": {"s": {"up": {"factor": "sf"}}}}
    search.analysis["samples"]["background"] |= {"data_driven": True, "staterror": False}
    for channel in search.workspace()["channels"]:
        right = 0.1 * search.counts("background", channel["name"] == "SR")
        assert channel["samples"][1] == {"name": "background", "data": approx(right), "modifiers": []}


def test_a_normsys_given_as_a_fraction(search):
    search.analysis["samples"]["signal"]["normsys"] = {"rate": [0.06, 0.06]}
    with pytest.raises(pn.UserError, match="For 6%, write"):
        search.run()


def test_a_poor_fit_is_said_beside_the_result(search):
    assert "does not fit" not in str(search.run())
    search.analysis["samples"]["background"]["scale"] = 0.15
    assert "does not fit" in str(search.run())


def test_a_friend_tree(search):
    with uproot.recreate(search.folder / "sf.root") as file:
        file["Factors"] = {"factor": (factor := np.linspace(0.5, 1.5, 10_000))}
    search.analysis["samples"]["background"] |= {"friends": "sf.root", "weight": "factor"}
    assert expected(search.workspace(), "SR", mu=0) == approx(0.1 * search.counts("background", weights=factor))


def test_overflow_and_underflow(search):
    search.analysis["regions"]["SR"] |= {"bins": [50, 100, 200], "overflow": True, "underflow": True}
    x = search.events["data"]["x"][search.events["data"]["tag"] == 1]
    assert search.workspace().observations["SR"] == [(x < 100).sum(), (x >= 100).sum()]


def test_several_normfactors(search):
    del search.analysis["data"]
    search.analysis["samples"]["signal"]["normfactor"] = ["mu", "BR"]
    search.analysis["samples"]["background"]["normfactor"] = "W+jets norm"
    search.analysis["normfactors"] = {
        "BR": {"start": 0.25, "fixed": True},
        "W+jets norm": {"start": 2, "bounds": [1, 5], "regions": "CR"},
    }
    workspace = search.workspace()
    assert workspace.observations["SR"] == approx(0.0125 * search.counts("signal") + 0.1 * search.counts("background"))
    assert workspace.observations["CR"] == approx(
        0.0125 * search.counts("signal", 0) + 0.2 * search.counts("background", 0)
    )
    assert workspace.model().config.param_set("W+jets norm").suggested_bounds == [[1, 5]]
    assert search.read("fit")["parameters"]["BR"] == {"value": 0.25, "uncertainty": 0}


def test_a_validation_region_is_shown_but_not_fitted(search):
    search.analysis["samples"]["background"]["normfactor"] = "norm"
    search.analysis["regions"]["CR"]["validation"] = True
    workspace, fit = search.workspace(), search.read("fit")["parameters"]
    model, channel = workspace.model(), search.read("yields")["channels"]["CR"]
    stock = pyhf.infer.mle.fit(workspace.data(model), model)[model.config.poi_index]
    assert workspace.channels == ["SR"]
    assert fit["mu"]["value"] == approx(stock, abs=0.01 * fit["mu"]["uncertainty"])
    assert channel["data"] == search.counts("data", 0).tolist()
    assert channel["postfit"]["samples"]["background"] == approx(
        0.1 * fit["norm"]["value"] * search.counts("background", 0)
    )


@pytest.mark.parametrize(
    ("name", "overflow", "message"),
    [("background", False, "MeV"), ("signal", True, "MeV"), ("data", False, "The data.*MeV")],
)
def test_one_input_in_mev(search, name, overflow, message):
    search.analysis["regions"]["SR"]["overflow"] = overflow
    search.write(name, **search.events[name] | {"x": 1000 * search.events[name]["x"]})
    with pytest.raises(pn.UserError, match=message):
        search.run()


def test_a_sample_without_events(search):
    search.analysis["samples"]["other"] = {"files": "background.parquet", "cut": "tag == 2"}
    with pytest.raises(pn.UserError, match="'other' has no events in any region"):
        search.run()


@pytest.mark.parametrize("formula", ["c**2", "c^2", "1-f", "mu + 1", "sqrt(mu)", "1.2", "mu/2", "-mu"])
def test_a_formula_is_not_a_normfactor(search, formula):
    search.analysis["samples"]["signal"]["normfactor"] = formula
    with pytest.raises(pn.UserError, match="reads as a formula"):
        search.run()
