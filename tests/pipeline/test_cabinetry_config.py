"""cabinetry builds each model here too, by its own calls, and ours must equal it."""

import copy
from contextlib import chdir

import cabinetry
import numpy as np
import pyhf
import pytest
import toys
import uproot
import yaml
from helpers import expected, write_tree
from search_config import write_search

import pyhf_neural as pn

# cabinetry leaves the histograms that it reads open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def theirs(config, folder, make=cabinetry.templates.build):
    with chdir(folder):
        make(config)
        cabinetry.templates.postprocess(config)
        return pyhf.Workspace(cabinetry.workspace.build(config))


def assert_same_model(ours, other):
    """To 1e-6, since cabinetry multiplies weights in single precision."""
    models = ours.model(), other.model()
    for name in {name for name, kind in other.modifiers if kind in {"normsys", "histosys"}}:
        for value in (-1, 0, 1):
            found = []
            for model in models:
                x = model.config.suggested_init()
                x[model.config.par_slice(name).start] = value
                found.append(model.main_model.expected_data(x, return_by_sample=True))
            np.testing.assert_allclose(*found, rtol=1e-6, atol=1e-9, err_msg=f"{name} at {value}")
    assert ours.observations == other.observations
    for channel in other.channels:
        widths = (model.config.param_set(f"staterror_{channel.replace(' ', '-')}").sigmas for model in models)
        np.testing.assert_allclose(*widths, rtol=1e-6)


def test_our_own_analysis_file_gives_cabinetrys_workspace(search):
    config = write_search(search.folder, 100_000)
    # cabinetry takes 20 s for all the templates, which benchmarks/search.py compares. These cover every kind.
    kept = {"luminosity", "diboson_rate", "W_scale", "top_pt", "jet_resolution", "ttbar_shower", "b_jet_scale"}
    config["Systematics"] = [each for each in config["Systematics"] if each.get("ModifierName", each["Name"]) in kept]
    pn.run(search.folder / "analysis.yml", search.out)
    assert_same_model(pn.load_workspace(search.out / "workspace.json"), theirs(config, search.folder))


@pytest.fixture
def config(search, samples, reweighter):
    for name, events in (("w", samples[0]), ("signal", toys.events(2000, np.random.default_rng(1)))):
        write_tree(search.folder / f"{name}.root", events)
    write_tree(search.folder / "data.root", toys.events(1100, np.random.default_rng(2)))
    reweighter.save(search.folder / "model")
    search.analysis = {
        "cabinetry": "config.yml",
        "systematics": {"generator": {"sample": "W+jets light", "model": "model"}},
    }
    bins, up = [50, 120, 200, 400], {"Weight": "0.1 + HT / 2e4"}
    return {
        "General": {"Measurement": "m", "POI": "mu", "HistogramFolder": "h/", "InputPath": "{SamplePath}"},
        "Regions": [
            {"Name": "two jets", "Variable": "HT", "Filter": "(nJet == 2) & (eta > -5)", "Binning": bins},
            {"Name": "3+ jets", "Variable": "HT", "Filter": "nJet >= 3", "Binning": bins[1:]},
        ],
        "Samples": [
            {"Name": "Data", "Tree": "Events", "SamplePath": "data.root", "Data": True},
            {"Name": "W+jets light", "Tree": "Events", "SamplePath": "w.root", "Weight": "0.1"},
            {"Name": "Z' 1 TeV", "Tree": "Events", "SamplePath": "signal.root", "Weight": "HT / 4000"},
        ],
        "Systematics": [
            {
                "Name": "W+ tilt",
                "Type": "NormPlusShape",
                "Samples": "W+jets light",
                "Up": up,
                "Down": {"Symmetrize": True},
            }
        ],
        "NormFactors": [{"Name": "mu", "Samples": "Z' 1 TeV", "Bounds": [-5, 10]}],
    }


def ours(search, config):
    (search.folder / "config.yml").write_text(yaml.safe_dump(config))
    return search.workspace()


def assert_learned(workspace, reweighter, samples, cut="nJet == 2"):
    variation = reweighter.variation(samples[0], pn.events.histograms.make_axis("HT", [50, 120, 200, 400]), cut=cut)
    np.testing.assert_allclose(
        expected(workspace, "two jets", generator=1, mu=0), 0.1 * variation.varied.values(), rtol=1e-6
    )


def test_from_ntuples(search, config, reweighter, samples):
    workspace = ours(search, config)
    assert not (search.folder / "h").exists()
    assert_same_model(workspace, theirs(config, search.folder))
    assert_learned(workspace, reweighter, samples)


def test_a_samples_filter_takes_the_place_of_the_regions(search, config, reweighter, samples):
    config["Samples"][1] |= {"Filter": "eta > 0"}
    assert_learned(ours(search, config), reweighter, samples, "eta > 0")


def test_from_histograms(search, config, reweighter, samples):
    from_ntuples, listed = theirs(config, search.folder), copy.deepcopy(config)
    listed["General"] |= {"InputPath": "h.root:{RegionPath}/{SamplePath}{VariationPath}", "VariationPath": ""}
    listed["Regions"] = [{"Name": each["Name"], "RegionPath": f"r{i}"} for i, each in enumerate(config["Regions"])]
    for index, sample in enumerate(listed["Samples"]):
        listed["Samples"][index] = {"Name": sample["Name"], "SamplePath": f"s{index}", "Data": "Data" in sample}
    listed["Systematics"][0]["Up"] = {"VariationPath": "_up"}
    with uproot.recreate(search.folder / "h.root") as file:
        for region, sample, systematic, side in pn.config.cabinetry.templates_of(listed):
            histogram = cabinetry.histo.Histogram.from_config(
                search.folder / "h", region, sample, systematic, template=side
            )
            file[f"{region['RegionPath']}/{sample['SamplePath']}{'_up' * bool(side)}"] = histogram
    with pytest.raises(pn.UserError, match="give its files under 'samples'"):
        ours(search, listed)
    search.analysis["samples"] = {"W+jets light": {"files": "w.root", "scale": 0.1}}
    search.analysis["regions"] = {"two jets": {"observable": "HT", "cut": "nJet == 2"}}
    workspace = ours(search, listed)
    assert_same_model(workspace, from_ntuples)
    assert_learned(workspace, reweighter, samples)


def test_a_blind_region_of_cabinetrys(search, config):
    counts = str(theirs(config, search.folder).observations["two jets"])[1:-1].replace(" ", "")
    search.analysis["regions"] = {"two jets": {"blind": True}}
    ours(search, config)
    assert search.read("limit")["observed"] is None
    assert not [path for path in search.out.rglob("*.json") if counts in "".join(path.read_text().split())]


def test_a_filter_on_the_data_would_unblind_them(search, config):
    search.analysis["regions"] = {"two jets": {"blind": True}}
    config["Samples"][0]["Filter"] = "HT > 0"
    with pytest.raises(pn.UserError, match="'two jets', which is blind, would show"):
        ours(search, config)


def test_a_key_that_cabinetry_would_ignore(search, config):
    search.analysis["samples"] = {"Z' 1 TeV": {"scale": 2}}
    with pytest.raises(pn.UserError, match="would ignore its 'scale'"):
        ours(search, config)


def test_names_that_cabinetry_would_mix_up(search, config):
    config["Regions"][0]["Name"] = "eta < 2.5"
    with pytest.raises(pn.UserError, match="Take dots and slashes out"):
        ours(search, config)


def test_check_reads_as_cabinetry_will(search, config, cli):
    config["Systematics"][0]["Up"] = {"Weight": "wieght"}
    (search.folder / "config.yml").write_text(yaml.safe_dump(config))
    assert "wieght" in cli("check", search.save(), code=1)
