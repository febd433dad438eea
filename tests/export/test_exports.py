import copy
import json
import tarfile

import cabinetry
import numpy as np
import onnxruntime
import pytest
import toys
import uproot
import yaml
from helpers import expected, write_tree
from hepdata_validator.full_submission_validator import FullSubmissionValidator
from pyhf import readxml, writexml

import pyhf_neural as pn


def test_onnx_gives_our_factors(reweighter, samples, rng, tmp_path, cli):
    reweighter.save(tmp_path / "model")
    cli("export", "onnx", tmp_path / "model", "-o", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for events in (samples[0], toys.events(3000, rng), toys.events(1, rng)):
        np.testing.assert_allclose(
            session.run(["factor"], {"objects": reweighter.inputs(events)})[0], reweighter(events), rtol=1e-5
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["slots"]) == ["Jet1", "Jet2", "Jet3"]


def test_friend_tree(reweighter, samples, tmp_path):
    pn.write_factors(reweighter, write_tree(tmp_path / "events.root", samples[0]), tmp_path / "friend.root")
    with uproot.open(tmp_path / "friend.root") as file:
        assert file.classname_of("Factors") == "TTree"
        np.testing.assert_allclose(file["Factors/factor"].array(), reweighter(samples[0]))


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


# hepdata_lib leaves files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_hepdata(small_run, tmp_path, cli):
    out = small_run / "out"
    cli(
        "export",
        "hepdata",
        out / "spectrum.json",
        "--workspace",
        out / "unfolded/workspace.json",
        "-o",
        tmp_path / "upload.tar.gz",
    )
    with tarfile.open(tmp_path / "upload.tar.gz") as archive:
        archive.extractall(tmp_path / "files", filter="data")
    assert FullSubmissionValidator().validate(directory=str(tmp_path / "files"))
    spectrum, table = (
        pn.Spectrum.load(tmp_path / "files/spectrum.json"),
        yaml.safe_load((tmp_path / "files/covariance.yaml").read_text()),
    )
    np.testing.assert_allclose(
        [row["value"] for row in table["dependent_variables"][0]["values"]], spectrum.covariance.ravel(), rtol=1e-8
    )
    assert (tmp_path / "files/workspace.json").exists()


@pytest.mark.parametrize("down", [{"Symmetrize": True}, {}])
def test_cabinetry_builds_our_modifiers(reweighter, samples, rng, tmp_path, down):
    for name, events in (("background", samples[0]), ("signal", toys.events(500, rng))):
        write_tree(tmp_path / f"{name}.root", events)
    config = {
        "General": {
            "Measurement": "m",
            "POI": "mu",
            "HistogramFolder": f"{tmp_path}/h/",
            "InputPath": f"{tmp_path}/{{SamplePath}}",
        },
        "Regions": [
            {"Name": "SR", "Variable": "HT", "Filter": "(nJet == 2) & (eta > -1)", "Binning": [60, 100, 150, 190]}
        ],
        "Samples": [
            {"Name": "data", "Tree": "Events", "SamplePath": "background.root", "Data": True},
            *(
                {"Name": name, "Tree": "Events", "SamplePath": f"{name}.root", "Weight": "0.5 * weight"}
                for name in ("signal", "background")
            ),
        ],
        "Systematics": [{"Name": "gen", "Type": "NormPlusShape", "Samples": "background", "Up": {}, "Down": down}],
        "NormFactors": [{"Name": "mu", "Samples": "signal"}],
    }
    cabinetry.configuration.validate(config)
    cabinetry.templates.build(config, router=pn.cabinetry_router(config, {"gen": reweighter}))
    cabinetry.templates.postprocess(config)
    theirs = cabinetry.workspace.build(config)
    axis = pn.events.histograms.make_axis("HT", [60, 100, 150, 190])
    variation = reweighter.variation(samples[0], axis, cut="nJet == 2 && eta > -1")
    ours = pn.add_variation(
        cabinetry.workspace.build(config | {"Systematics": []}),
        variation,
        name="gen",
        channel="SR",
        sample="background",
    )
    found = [each["channels"][0]["samples"][1]["modifiers"][1:] for each in (ours, theirs)]
    assert [modifier["type"] for modifier in found[0]] == ["normsys", "histosys"]
    for mine, other in zip(*found, strict=True):
        for key, values in mine["data"].items():
            np.testing.assert_allclose(values, other["data"][key], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_our_results_in_cabinetry_plots(small_run, tmp_path):
    inference = pn.Inference(small_run / "out/workspace.json")
    fitted = pn.to_cabinetry(inference.fit())
    cabinetry.visualize.pulls(fitted, figure_folder=tmp_path)
    cabinetry.visualize.correlation_matrix(fitted, figure_folder=tmp_path)
    for name in ("ranking", "scan", "limit"):
        getattr(cabinetry.visualize, name)(pn.to_cabinetry(getattr(inference, name)()), figure_folder=tmp_path)
    assert len(list(tmp_path.glob("*.pdf"))) == 5
    prediction = cabinetry.model_utils.prediction(inference.model, fit_results=fitted)
    np.testing.assert_allclose(
        np.sum(prediction.model_yields[1], axis=0), inference.yields().channels["two"]["postfit"]["total"]
    )


def test_results_display_themselves(reweighter, small_run):
    spec = json.loads((small_run / "out/workspace.json").read_text().replace('"generator"', '"<b>&"'))
    for result in (reweighter, pn.Spectrum.load(small_run / "out/spectrum.json"), pn.fit(spec)):
        assert result._repr_html_().startswith("<table>")
        assert len(repr(result).splitlines()) > 3
    assert "&lt;b&gt;&amp;" in result._repr_html_()
