"""Learned systematics in an analysis file."""

import awkward as ak
import numpy as np
import pytest
import yaml
from helpers import ROOT, expected, histogram

import pyhf_neural as pn
from pyhf_neural.config.analysis import load_analysis
from pyhf_neural.pipeline import learned, reporting
from pyhf_neural.pipeline.learned_report import report_learned
from pyhf_neural.report import reweight_plots
from pyhf_neural.report.page import Page

EDGES = [-2, -0.5, 0.5, 2]
FLAT = {"sample": "jets", "observables": "x", "steps": 30}


@pytest.fixture
def write(tmp_path):
    def call(name, **columns):
        ak.to_parquet(ak.Array(columns), tmp_path / f"{name}.parquet", extensionarray=False)
        return f"{name}.parquet"

    return call


@pytest.fixture
def config(tmp_path, write, rng):
    def call(systematic, jets=None, **more):
        content = {
            "regions": {"SR": {"observable": "x", "bins": EDGES, "cut": "tag == 1"}},
            "samples": {
                "signal": {"files": write("signal", x=rng.normal(0, 0.3, 100), tag=np.ones(100)), "normfactor": "mu"},
                "jets": jets or write("jets", x=rng.normal(size=4000), tag=np.ones(4000)),
            }
            | more.pop("samples", {}),
            "systematics": {"gen": systematic},
        }
        (tmp_path / "analysis.yml").write_text(yaml.safe_dump(content | more))
        return tmp_path / "analysis.yml"

    return call


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the workspace, and the report's sections on learned systematics. The other plots take long to draw."""
    page = Page(tmp_path / "out")
    monkeypatch.setattr(reweight_plots, "closure", lambda _: {})
    monkeypatch.setattr(reporting, "write_report", lambda *arguments: report_learned(page, arguments[3]) or [])

    def call(path):
        pn.run(path, tmp_path / "out")
        return pn.load_workspace(tmp_path / "out/workspace.json"), str(page.checks) + str(page.sections)

    return call


def assert_ratio(workspace, parameter, x, ratio, error, others=0):
    """At +1, the sample is its histogram times the true ratio, within three of that relative error."""
    wanted = np.histogram(x, EDGES, weights=ratio)[0]
    np.testing.assert_allclose(expected(workspace, mu=0, **{parameter: 1}) - others, wanted, rtol=3 * error)


def test_several_alternatives(config, write, run, rng):
    x, shifts = rng.normal(size=4000), {"up": 0.5, "low": -0.5}
    files = {name: write(name, x=rng.normal(shift, 1, 4000), tag=np.ones(4000)) for name, shift in shifts.items()}
    workspace, report = run(config(FLAT | {"alternatives": files}, write("jets", x=x, tag=np.ones(4000))))
    for name, shift in shifts.items():
        # The emptiest bin has 1,100 and 600 events.
        assert_ratio(workspace, f"gen_{name}", x, np.exp(shift * x - shift**2 / 2), 0.05)
    assert "two-point" in report


def control_region(write, rng):
    """The data are the jets with a shift of 0.4 and 20% more events, plus a background at high x."""
    x, tag = rng.normal(size=12_000), np.arange(12_000) % 2
    data = np.concatenate([rng.normal(0.4, 1, 14_400), rng.normal(1.5, 0.5, 8000)])
    return x[tag == 1], {
        "jets": {"files": write("jets", x=x, tag=tag), "scale": 0.5},
        "samples": {
            "top": {"files": write("top", x=rng.normal(1.5, 0.5, 16_000), tag=np.arange(16_000) % 2), "scale": 0.25}
        },
        "data": write("data", x=data, tag=np.arange(len(data)) % 2),
        "luminosity": 2,
    }


def test_a_control_region(config, write, run, rng):
    x, analysis = control_region(write, rng)
    workspace, report = run(config(FLAT | {"control": {"cut": "tag == 0", "subtract": "top"}}, **analysis))
    top = expected(workspace, mu=0) - np.histogram(x, EDGES)[0]
    # The bins have 1,300 to 2,900 events after a subtraction of up to 3,300: an error of 4%.
    assert_ratio(workspace, "gen", x, 1.2 * np.exp(0.4 * x - 0.08), 0.04, top)
    assert "carried from the control region" in report


def test_a_control_region_needs_the_workspaces_luminosity(config, write, run, rng, tmp_path):
    x, analysis = control_region(write, rng)
    jets = histogram(np.histogram(x, EDGES)[0])
    pn.save_workspace(tmp_path / "mine.json", pn.build_workspace({"SR": {"jets": jets}}, normfactors={"jets": "mu"}))
    path = config(FLAT | {"control": {"cut": "tag == 0", "subtract": "top"}}, workspace="mine.json", **analysis)
    content = yaml.safe_load(path.read_text())
    del content["luminosity"], content["samples"]["signal"]
    path.write_text(yaml.safe_dump(content))
    with pytest.raises(pn.UserError, match="needs the same normalisation"):
        run(path)


@pytest.mark.parametrize(("blind", "message"), [(True, "which is blind"), (False, "count twice")])
def test_a_control_region_must_be_apart(config, write, rng, blind, message):
    regions = {"SR": {"observable": "x", "bins": EDGES, "cut": "tag == 1", "blind": blind}}
    path = config(
        FLAT | {"control": {"cut": "x > 1", "subtract": []}}, regions=regions, **control_region(write, rng)[1]
    )
    with pytest.raises(
        pn.UserError, match=f"shares events with region 'SR', {'which is fitted.*' * (not blind)}{message}"
    ):
        pn.check(path)


def test_learned_at_particle_level(config, write, run, rng):
    truth = rng.normal(size=4000)
    reco = truth + rng.normal(0, 0.7, 4000)
    systematic = FLAT | {
        "nominal": {"files": write("a", x=rng.normal(size=6000)), "cut": "x > -1"},
        "alternative": write("b", x=rng.normal(0.6, 1, 6000)),
        "truth": {"x": "true_x"},
    }
    workspace, report = run(config(systematic, write("jets", x=reco, true_x=truth, tag=np.ones(4000))))
    # Each bin is fed by 2,000 training events a side. Reading the reco x instead would be off by 20%.
    assert_ratio(workspace, "gen", reco, np.where(truth > -1, np.exp(0.6 * truth - 0.18), 1), 0.03)
    assert ("gen", "normsys") in workspace.modifiers
    assert "fails the particle-level selection" in report


def test_what_an_alternative_inherits(config, write):
    weighted = write("w", x=np.arange(4.0), tag=np.ones(4), weight=np.full(4, 3.0))
    plain = write("p", x=np.arange(4.0), tag=np.ones(4))

    def total(jets, alternative, **more):
        analysis = load_analysis(config(FLAT | {"alternative": alternative} | more, jets))
        return learned.alternative(analysis, analysis.learned["gen"], analysis.learned["gen"]).total()

    assert total({"files": plain, "cut": "x > 0", "cross_section": 8}, weighted) == pytest.approx(6)
    assert total({"files": plain, "scale": 0.5}, {"files": plain, "scale": 1}) == 4
    assert total({"files": plain, "scale": 0.5}, plain, effect="shape") == 4
    assert total(weighted, {"files": plain, "weight": "1"}) == 4
    for jets, message in (
        ({"files": plain, "scale": 0.5}, "Give the alternative's scale"),
        ({"files": plain, "cross_section": 1, "sum_of_weights": 9}, "sum_of_weights"),
        ({"parts": [plain, plain]}, "has parts"),
        (weighted, "'weight', which is 1"),
    ):
        with pytest.raises(pn.UserError, match=message):
            total(jets, plain)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"alternative": "jets.parquet", "alternatives": {"a": "jets.parquet"}}, "don't go together"),
        ({"alternative": "jets.parquet", "truth": {"x": "y"}}, "needs the 'nominal'"),
        ({"alternative": "jets.parquet", "closure": "tags"}, "Did you mean 'tag'"),
        ({"control": {"cut": "tag == 0", "subtract": []}}, "needs the recorded events"),
        ({"model": str(ROOT / "tests/fixtures/v2/reweighter.safetensors")}, "Jet_pt"),
    ],
)
def test_mistakes_show_before_training(config, keys, message):
    with pytest.raises(pn.UserError, match=message):
        pn.check(config(FLAT | keys))
