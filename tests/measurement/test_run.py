"""A measurement from an analysis file, with a small trained model."""

import json
import shutil

import awkward as ak
import hist
import numpy as np
import pyhf
import pytest
import uproot
from measurement.exact import EDGES, events, joined, shares

import pyhf_neural as pn
from pyhf_neural.config.measurement import Unfolding

ANALYSIS = """\
luminosity: {value: 10, uncertainty: 0.02}
unfolding:
  train: simulation.parquet
  features: {x: {truth: true_x, reco: reco_x}}
  steps: 150
  data: data.parquet
  background:
    other:
      files: background.parquet
      scale: 0.02
      normsys: {rate: [0.9, 1.1]}
      variations: {shape: {up: {factor: 1 + 0.1 * sin(hidden_x)}}}
  detector:
    scale: {up: {branches: {reco_x: reco_x + 0.05}}, down: {branches: {reco_x: reco_x - 0.05}}}
  generators: {second: second.parquet}
  spectra:
    x: {observable: x, bins: [-2, -1, -0.3, 0.3, 1, 2], label: <b>$x$, unit: GeV}
  predictions:
    signal: {files: theory.parquet, scale: 0.02, normfactor: mu, variations: {tilt: {up: {factor: 1 + hidden_x / 50}}}}
  compare:
    shifted: {histograms: {x: {file: theory.root, name: shifted}}, holds: pb per unit}
  grids:
    c:
      constant: {files: theory.parquet, scale: 0.02}
      linear: {files: theory.parquet, scale: 0.02, weight: hidden_x - 0.3}
      values: [-0.3, 0, 0.3]
  draws: 4
  publication: {energy: 13000}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("measurement"), np.random.default_rng(4)
    samples = {
        "simulation": events(12_000, rng),
        "second": events(8000, rng),
        "data": {"reco_x": joined(events(4000, rng, 0.3), events(1000, rng, -0.5))["reco_x"]},
        "background": events(5000, rng, -0.5),
        "theory": events(20_000, rng, 0.3),
    }
    for name, columns in samples.items():
        ak.to_parquet(ak.Array(columns), folder / f"{name}.parquet", extensionarray=False)
    shifted = hist.Hist(hist.axis.Variable(EDGES), storage="weight")
    shifted.view().value = 400 * shares(0.8) / np.diff(EDGES)
    with uproot.recreate(folder / "theory.root") as file:
        file["shifted"] = shifted
    (folder / "analysis.yml").write_text(ANALYSIS)
    pn.run(folder / "analysis.yml", folder / "out")
    return folder


def stored(folder, name):
    return json.loads((folder / "out" / name).read_text())


def test_cross_section_and_its_sources(folder):
    spectrum = pn.Spectrum.load(folder / "out/spectrum.json").cross_section()
    assert abs((spectrum.values - 400 * shares(0.3) / np.diff(EDGES)) / spectrum.uncertainties).max() < 3
    assert set(spectrum.variations) == {"scale", "second", "rate", "shape", "luminosity"}
    # The shift moves the signal's 4,000 rows and the background's 1,000 alike. The simulation gives that to 0.5 pb.
    moved = sum(size * (shares(mean + 0.05) - shares(mean)) for size, mean in ((400, 0.3), (100, -0.5)))
    assert spectrum.shifts["scale"] * np.diff(EDGES) == pytest.approx(moved, abs=1.5)
    assert spectrum.provenance["publication"] == {"energy": 13000}


def test_fit_comparisons_and_grid(folder):
    mu = stored(folder, "fit.json")["parameters"]["mu"]
    assert mu["value"] == pytest.approx(1, abs=3 * mu["uncertainty"])
    tests = {
        name: each["overall"]["p_value"] for name, each in stored(folder, "comparisons.json")["predictions"].items()
    }
    assert tests["shifted"] < 1e-6 < 0.01 < tests["prediction"]
    ((low, high),) = stored(folder, "grids/c/interval.json")["intervals"]["95%"]
    assert -0.2 < low < 0 < high < 0.2
    assert pyhf.PatchSet(stored(folder, "grids/c/patchset.json")).apply(
        stored(folder, "grids/c/workspace.json"), "c_m0p3"
    )


def test_report_names_the_checks_that_ran(folder):
    page = (folder / "out/report.html").read_text()
    assert "Fiducial cross-section" in page
    assert "Held-out simulation unfolds to its truth" in page
    assert "left without it" not in page
    assert "energy scale" not in page
    assert "<b>$x$" not in page


def test_predictions_alone_need_no_fit_and_reuse_the_spectrum(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy/analysis.yml").write_text(ANALYSIS.replace(", normfactor: mu", ""))
    run = pn.run(tmp_path / "copy/analysis.yml", tmp_path / "copy/out")
    assert run.reused["unfolding"]
    assert not run.fits
    assert "report.html" in str(run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("observable: x,", "observable: y,", "Spectrum 'x'.*'y'"),
        ("reco_x: reco_x + 0.05", "reko_x: reco_x + 0.05", "Did you mean 'reco_x'"),
        ("name: shifted", "name: shift", "Did you mean 'shifted'"),
        ("luminosity: {value: 10, uncertainty: 0.02}", "", "needs the analysis' luminosity"),
        ("      values: [-0.3, 0, 0.3]\n", "", "either points, or constant"),
        ("{up: {branches: {reco_x: reco_x + 0.05}}, ", "{", "either 'up'"),
        (
            "unfolding:",
            "objects: {jet: {prefix: Jet}}\nsystematics:\n"
            "  a: {sample: signal, alternative: second.parquet, parameter: both}\n"
            "  b: {sample: signal, alternative: second.parquet, parameter: both}\nunfolding:",
            "share the parameter 'both'",
        ),
    ],
)
def test_mistakes_show_before_the_training(folder, old, new, message):
    (folder / "wrong.yml").write_text(ANALYSIS.replace(old, new))
    with pytest.raises(pn.UserError, match=message):
        pn.run(folder / "wrong.yml", folder / "wrong")
    assert not (folder / "wrong/models").exists()


def test_backgrounds_may_go_without_names():
    for given in ("a.root", ["a.root"], {"files": "a.root", "scale": 2}):
        assert list(Unfolding.parse({"train": "t.root", "background": given}).background) == ["background_1"]
