"""Cross-sections, normalised spectra, and the stored file."""

import json

import hist
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from measurement.exact import AXIS, EDGES, SIZE, events

import pyhf_neural as pn

WIDTHS = np.r_[np.diff(EDGES), np.diff(SIZE.edges)]


def test_cross_section(measured):
    found = measured.cross_section(50)
    assert found.values == pytest.approx(measured.values / 50 / WIDTHS)
    assert found.statistical == pytest.approx(measured.statistical / 50 / WIDTHS)
    assert found.uncertainties**2 == pytest.approx(found.statistical**2 + found.systematic**2)
    assert found.fiducial.values == pytest.approx(80, abs=3 * found.fiducial.uncertainties[0])
    assert (found.unit("x"), found.unit("size"), found.normalised().unit("x")) == ("pb/GeV", "pb", "1/GeV")
    assert found.hist("x").axes[0].label == "$x$ [GeV]"
    assert found.cross_section().values == pytest.approx(found.values)


def test_luminosity_scales_the_result_and_the_background(measured):
    """sigma = (N - L b) / L."""
    found = measured.cross_section(50, 0.02)
    redone = [(measured.values - step * measured.subtracted) / (50 * (1 + step)) / WIDTHS for step in (1e-6, -1e-6)]
    assert found.breakdown["luminosity"].up == pytest.approx(0.02 * (redone[0] - redone[1]) / 2e-6, rel=1e-6)
    assert measured.with_luminosity(50, 0.02).shifts["luminosity"] == pytest.approx(0.02 * measured.subtracted)


def test_normalised_is_the_linear_map_of_every_source(measured, rng):
    found, part = measured.normalised(), measured.slices["x"]
    toys = rng.multivariate_normal(measured.values[part], measured.covariance[part, part], 20_000)
    # 20,000 toys give a standard deviation to 0.5%.
    assert found.uncertainties[part] == pytest.approx((toys / toys.sum(axis=1, keepdims=True)).std(axis=0), rel=0.02)
    assert found.covariance[:, part].sum(axis=1) == pytest.approx(0, abs=1e-12)


@given(st.floats(1e-3, 1e6), st.floats(0, 0.3))
def test_normalising_and_dividing_commute(measured, luminosity, uncertainty):
    one = measured.cross_section(luminosity, uncertainty).normalised()
    other = measured.normalised().cross_section(luminosity, uncertainty)
    assert (one.values * WIDTHS)[one.slices["x"]].sum() == pytest.approx(1)
    assert one.values == pytest.approx(other.values)
    assert one.covariance == pytest.approx(other.covariance, abs=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda spectrum: spectrum.cross_section(), "needs the luminosity"),
        (lambda spectrum: spectrum.cross_section(-1), "positive"),
        (lambda spectrum: spectrum.cross_section(1).cross_section(2), "already"),
        (lambda spectrum: spectrum.cross_section(1).fold({}), "spectrum of counts"),
        (lambda spectrum: spectrum.hist("sise"), "Did you mean 'size'"),
    ],
)
def test_mistakes_are_named(measured, call, message):
    with pytest.raises(pn.UserError, match=message):
        call(measured)


def test_file_keeps_everything(measured, theory, tmp_path):
    spectrum = measured.with_luminosity(50, 0.02)
    spectrum.save(tmp_path / "spectrum.json")
    stored = pn.Spectrum.load(tmp_path / "spectrum.json")
    assert str(stored.cross_section()) == str(spectrum.cross_section())
    assert str(stored.fiducial) == str(spectrum.fiducial)
    np.testing.assert_array_equal(stored.fold(theory).values, spectrum.fold(theory).values)
    np.testing.assert_array_equal(stored.migrations["x"].purity, spectrum.migrations["x"].purity)
    np.testing.assert_array_equal(stored.variations["scale"].down, spectrum.variations["scale"].down)


def test_function_must_be_given_again(ideal, rng, tmp_path):
    data, functions = events(1000, rng), {"twice": lambda rows: 2 * rows.x}
    axis = hist.axis.Variable([-2, 0, 2], name="twice")
    spectrum = ideal.spectrum(data, axis, functions=functions, validate=False, draws=2)
    spectrum.save(tmp_path / "spectrum.json")
    with pytest.raises(pn.UserError, match="'twice' is a Python function"):
        pn.Spectrum.load(tmp_path / "spectrum.json").fold(data)
    stored = pn.Spectrum.load(tmp_path / "spectrum.json", functions=functions)
    assert stored.fold(data).truth == pytest.approx(np.histogram(2 * data["true_x"], axis.edges)[0])


def test_version_1_opens_whole(tmp_path):
    folder = ROOT / "tests/fixtures/v1"
    content, spectrum = json.loads((folder / "spectrum.json").read_text()), pn.Spectrum.load(folder / "spectrum.json")
    np.testing.assert_array_equal(spectrum.sources["simulation"], content["sources"]["training"])
    np.testing.assert_allclose(spectrum.covariance, np.sum(list(content["sources"].values()), axis=0))
    assert spectrum.encoding.scale == pytest.approx(content["encoding"]["scale"])
    assert spectrum.cross_section(2).values == pytest.approx(np.array(content["values"]) / 2 / [30, 100])
    spectrum.save(tmp_path / "again.json")
    assert str(pn.Spectrum.load(tmp_path / "again.json")) == str(spectrum)


def test_version_1_event_observable_folds_unless_a_bin_holds_0(tmp_path):
    """With A = 1, in cells that are the bins."""
    content = json.loads((ROOT / "tests/fixtures/v1/spectrum.json").read_text())
    jets = {"truth_pt": [30.0, 40, 150, 25], "truth_eta": [0.0] * 4, "truth_phi": [0.0] * 4, "truth_mass": [1.0] * 4}

    def folded(edges):
        axes = [{"expression": "HT", "edges": edges}]
        own = {"axes": axes, "truth_axes": axes, "class_axes": [], "cut": None, "truth": [[1.0]] * 4}
        responses = {"ht": own | {"A": np.eye(4)[1:3, :, None].tolist()}}
        (tmp_path / "old.json").write_text(json.dumps(content | {"responses": responses}))
        return pn.Spectrum.load(tmp_path / "old.json").fold(jets | {"event": [0, 0, 1, 2]}).values

    assert folded([20, 60, 200]).tolist() == [1, 2]
    with pytest.raises(pn.UserError, match="contains 0.*whole-event"):
        folded([0, 60, 200])


def test_version_2_fixture_gives_its_results():
    folder = ROOT / "tests/fixtures/v2"
    spectrum = pn.Spectrum.load(folder / "spectrum.json")
    expected = json.loads((folder / "spectrum_expected.json").read_text())
    assert spectrum.fold(expected["prediction"]).values == pytest.approx(expected["folded"])
    assert spectrum.cross_section().uncertainties == pytest.approx(expected["uncertainties"])
    assert spectrum.compare(expected["prediction"]).overall.chi2 == pytest.approx(expected["chi2"])


def test_plots_keep_a_users_text(measured, theory, tmp_path):
    figures = pn.plot(measured.cross_section(50), truth=theory)
    top, bottom = figures["x"].axes
    assert bottom.get_xlabel() == "$x$ [GeV]"
    assert bottom.get_xlim() == (AXIS.edges[0], AXIS.edges[-1])
    assert top.get_ylabel().endswith("[pb/GeV]")
    assert {"x purity", "x matrix", "size uncertainty", "correlation"} < set(figures)
