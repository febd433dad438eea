import cabinetry
import numpy as np
import pytest
import toys
from helpers import write_tree

import pyhf_neural as pn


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
