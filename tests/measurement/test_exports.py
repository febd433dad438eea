"""HEPData, YODA and the unbinned file, read back as a stranger would."""

import tarfile

import babyyoda
import hist
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator
from measurement import exact
from measurement.exact import AXIS, EDGES, events

import pyhf_neural as pn
from pyhf_neural.export import hepdata

# hepdata_lib leaves files open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def unpacked(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    assert FullSubmissionValidator().validate(directory=str(folder))
    listed = list(yaml.safe_load_all((folder / "submission.yaml").read_text()))
    return {each["name"]: yaml.safe_load((folder / each["data_file"]).read_text()) for each in listed[1:]}


def numbers(table):
    return np.array([row["value"] for row in table["dependent_variables"][0]["values"]])


def test_hepdata_tables_alone_give_our_chi2(measured, theory, tmp_path, cli):
    spectrum = measured.with_luminosity(50, 0.02)
    spectrum.save(tmp_path / "spectrum.json")
    pn.save_workspace(tmp_path / "fit.json", pn.spectrum_workspace(spectrum, {"all": pn.Prediction(theory, "mu")}))
    cli(
        "export",
        "hepdata",
        tmp_path / "spectrum.json",
        "--workspace",
        tmp_path / "fit.json",
        "-o",
        tmp_path / "a.tar.gz",
    )
    tables = unpacked(tmp_path / "a.tar.gz", tmp_path / "files")
    text = (tmp_path / "files/submission.yaml").read_text()
    assert "Example" not in text
    assert (tmp_path / "files/workspace.json").exists()

    for prefix, published, kept in (
        ("", spectrum.cross_section(), 5),
        ("normalised ", spectrum.cross_section().normalised(), 4),
    ):
        ours = published.compare(theory)
        residual = (numbers(tables[f"{prefix}spectrum 1 x".capitalize()]) - ours.values[:5])[:kept]
        covariance = (numbers(tables[f"Total cov. {prefix}1 x"]).reshape(5, 5) + ours.covariance[:5, :5])[:kept, :kept]
        assert residual @ np.linalg.solve(covariance, residual) == pytest.approx(ours.spectra["x"].chi2, rel=1e-6)

    table = tables["Spectrum 1 x"]
    (measurement,), (axis,) = table["dependent_variables"], table["independent_variables"]
    assert (measurement["header"]["units"], axis["header"]) == ("pb/GeV", {"name": "$x$", "units": "GeV"})
    assert measurement["qualifiers"] == [{"name": "LUMINOSITY", "value": 50, "units": "1/pb"}]
    errors = {each["label"]: each for each in measurement["values"][0]["errors"]}
    assert errors["sys,luminosity"]["symerror"] < 0
    assert errors["sys,rate"]["asymerror"]["plus"] < 0 < errors["sys,rate"]["asymerror"]["minus"]
    squares = [
        np.mean(np.square([*each.get("asymerror", {}).values()] or each["symerror"])) for each in errors.values()
    ]
    assert sum(squares) == pytest.approx(spectrum.cross_section().covariance[0, 0], rel=1e-6)


def test_hepdata_splits_a_large_matrix(measured, tmp_path, monkeypatch):
    monkeypatch.setattr(hepdata, "MOST_ENTRIES", 40)
    pn.write_hepdata(measured, tmp_path / "a.tar.gz", reaction="P P --> X", energy=13000, comment="Ours: {really}")
    tables = unpacked(tmp_path / "a.tar.gz", tmp_path / "files")
    parts = [numbers(tables[name]) for name in ("Covariance from 1", "Covariance from 6")]
    assert np.concatenate(parts) == pytest.approx(measured.covariance.ravel(), rel=1e-8)
    assert tables["Spectrum 1 x"]["dependent_variables"][0]["qualifiers"][1]["value"] == 13000


def test_yoda_errors_add_up_to_the_covariance(measured, tmp_path, cli):
    measured.with_luminosity(50, 0.02).save(tmp_path / "spectrum.json")
    cli("export", "yoda", tmp_path / "spectrum.json", "--analysis", "MINE", "-o", tmp_path / "a.yoda.gz")
    bins, ours = (
        babyyoda.read_grogu(str(tmp_path / "a.yoda.gz"))["/REF/MINE/x"].bins(),
        measured.cross_section(50, 0.02),
    )
    up, down = np.array([each.d_errors_up for each in bins]), np.array([each.d_errors_dn for each in bins])
    assert [each.d_value for each in bins] == pytest.approx(ours.values[:5], rel=1e-6)
    assert (up @ up.T + down @ down.T) / 2 == pytest.approx(ours.covariance[:5, :5], rel=1e-4)


def test_two_axes_keep_their_order(ideal, rng, tmp_path):
    axes = hist.axis.Variable([-2, 0, 2], name="x"), hist.axis.Variable([-1, -0.3, 0.3, 1], name="sin(3 * x)")
    spectrum = ideal.spectrum(events(5000, rng, 0.3), axes, validate=False, draws=2)
    pn.write_yoda(spectrum, tmp_path / "a.yoda")
    stored = babyyoda.read_grogu(str(tmp_path / "a.yoda"))["/REF/ANALYSIS/spectrum"]
    # YODA's index is i + 4 j, with flow bins.
    assert stored.d_bins[2 + 4 * 1].d_value == pytest.approx(spectrum.hist().values()[1, 0], rel=1e-6)
    for each in stored.d_bins:
        each.d_errors_dn, each.d_errors_up = each.d_errors_dn[:1], each.d_errors_up[:1]
    stored.d_error_labels = ["stats"]
    babyyoda.write_grogu([stored], str(tmp_path / "b.yoda"))
    assert spectrum.compare(pn.read_histogram(tmp_path / "b.yoda", stored.path())).values == pytest.approx(
        spectrum.values, rel=1e-6
    )
    with pytest.raises(pn.UserError, match="several uncertainties"):
        pn.read_histogram(tmp_path / "a.yoda", stored.path())


def test_unbinned_file_gives_the_spectrum_and_its_budget(rng, tmp_path):
    unfolder = exact.unfolder(events(4000, rng), unresolved=0.1, misfit=0.2)
    data, simulation = events(2000, rng, 0.3), pn.Sample(events(3000, rng))
    options = {
        "background": {"other": pn.Background(pn.Sample(events(1000, rng), scale=0.5), {"rate": (0.9, 1.2)})},
        "variations": {
            "scale": pn.DetectorVariation(simulation, simulation.substituted({"reco_x": "reco_x + 0.1"})),
            "efficiency": pn.DetectorVariation(simulation, simulation.times("1.05"), simulation.times("0.9")),
        },
        "generators": {"other": events(3000, rng, offset=0.1)},
        "draws": 2,
    }
    spectrum = unfolder.spectrum(data, AXIS, validate=False, **options).cross_section(1, 0.03)
    unfolder.unbinned(data, tmp_path / "events.parquet", luminosity_uncertainty=0.03, replicas=500, **options)
    table = pq.read_table(tmp_path / "events.parquet")
    inside = (np.digitize(table["x"], EDGES)[:, None] == np.arange(1, 6)) / np.diff(EDGES)
    weight = table["weight"].to_numpy()
    assert weight @ inside == pytest.approx(spectrum.values, rel=1e-4)
    for name in spectrum.variations:
        for side in ("up", "down"):
            shift = (table[f"weight_{name}_{side}"].to_numpy() - weight) @ inside
            assert shift == pytest.approx(getattr(spectrum.breakdown[name], side), abs=0.05), (name, side)

    def spread(name):
        return (np.stack(table[f"replicas_{name}"].to_numpy()).T * weight @ inside).var(axis=0)

    # 500 replicas give a standard deviation to 3.2%.
    assert np.sqrt(spread("data")) == pytest.approx(spectrum.statistical, rel=0.1)
    others = sum(spectrum.sources[name].diagonal() for name in ("background", "simulation", "process", "prior"))
    assert np.sqrt(spread("simulation") + spread("prior")) == pytest.approx(np.sqrt(others), rel=0.1)
    assert spread("simulation").min() > 0.5 * spectrum.sources["simulation"].diagonal().min()
