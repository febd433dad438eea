import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_ANALYSIS, expected

import pyhf_neural as pn
from pyhf_neural.pipeline import reporting, steps

REWEIGHTING = SMALL_ANALYSIS.split("unfolding:")[0]
MODEL = "out/models/reweighter.generator.safetensors"


@pytest.fixture
def folder(small_run, tmp_path):
    return Path(shutil.copytree(small_run, tmp_path / "é folder"))


@pytest.fixture
def rerun(folder, monkeypatch):
    """Runs a changed analysis. Drawing takes most of a small run's time, so the report is left out here."""
    monkeypatch.setattr(reporting, "write_report", lambda *_: [])

    def call(text, output="out"):
        (folder / "analysis.yml").write_text(text)
        return pn.run(folder / "analysis.yml", folder / output)

    return call


def redone(run):
    return {name for name, reused in run.reused.items() if not reused} - {"the report"}


def test_rerun_redoes_exactly_what_changed(folder, rerun, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert all(rerun(SMALL_ANALYSIS).reused.values())
    assert redone(rerun(SMALL_ANALYSIS.replace("steps: 40", "steps: 40, effect: shape"))) == {
        "the workspace",
        "the fit",
    }
    changed = redone(rerun(SMALL_ANALYSIS.replace("180, 400", "190, 400")))
    assert {"templates for generator", "histograms of the data"} <= changed
    assert not any("train" in name or "closure" in name or "unfold" in name or "spectrum" in name for name in changed)
    rerun(SMALL_ANALYSIS)
    (folder / "out/spectrum.json").write_text("damaged")
    assert redone(rerun(SMALL_ANALYSIS)) == {"unfolding"}
    shutil.copy(folder / "signal.root", folder / "data.root")
    assert redone(rerun(SMALL_ANALYSIS)) == {"histograms of the data", "the workspace", "the fit"}
    rerun(REWEIGHTING)
    assert not (folder / "out/unfolded/fit.json").exists()


@pytest.mark.parametrize("writes", [1, 7, 12, 16])
def test_interrupted_run_resumes_to_the_same_workspace(folder, rerun, monkeypatch, writes):
    replace, done = Path.replace, []

    def fail_later(self, target):
        done.append(target)
        if len(done) > writes:
            raise OSError(28, os.strerror(28))
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_later)
        with pytest.raises(pn.UserError, match="Cannot write.*No space left"):
            rerun(REWEIGHTING, "fresh")
    assert not list(folder.rglob(".partial*"))
    assert any(rerun(REWEIGHTING, "fresh").reused.values()) == (writes > 1)
    assert (folder / "fresh/workspace.json").read_bytes() == (folder / "out/workspace.json").read_bytes()


def test_new_format_version_redoes_steps(rerun, monkeypatch):
    monkeypatch.setitem(steps.FORMAT_VERSIONS, "variations", 99)
    assert "templates for generator" in redone(rerun(REWEIGHTING))


def test_own_workspace_and_a_stored_model(folder, rerun):
    shutil.copy(folder / "out/workspace_base.json", folder / "mine.json")
    before = (folder / "mine.json").read_bytes()
    text = REWEIGHTING.replace(", normfactor: mu", "").replace("data: data.root", "workspace: mine.json")
    text = text.replace("alternative: alternative.root, steps: 40", f"model: {MODEL}, nonclosure: false")
    rerun(text, "own")
    assert (folder / "mine.json").read_bytes() == before
    patched = pn.load_workspace(folder / "mine.json", [folder / "own/patch.json"])
    np.testing.assert_allclose(
        expected(patched, generator=1), expected(pn.load_workspace(folder / "out/workspace.json"), generator=1)
    )
    with pytest.raises(pn.UserError, match="is an input"):
        rerun(text.replace("mine.json", "out/workspace.json"))
    with pytest.raises(pn.UserError, match="'two' has 3 bins in the workspace, and 2 here"):
        rerun(text.replace("120, 180", "120"), "own")


def test_decorrelation_band_and_two_sides(folder, rerun):
    options = "steps: 40, per_region: true, band: true, categories: {plus: eta > 0, minus: eta <= 0}"
    rerun(
        REWEIGHTING.replace("steps: 40", options)
        + f"  other: {{sample: signal, model: {MODEL}, steps: 10,"
        + " down: {alternative: {files: data.root, scale: 0.2}}}\n"
    )
    workspace = pn.load_workspace(folder / "out/workspace.json")
    assert {"generator_plus_two", "generator_minus_three", "generator_plus_band_0", "other"} <= dict(
        workspace.modifiers
    ).keys()
    variations = [
        pn.load_variations(folder / f"out/variations/generator.in.{name}.json")["two"] for name in ("plus", "minus")
    ]
    nominal = expected(workspace, "two", mu=0)
    np.testing.assert_allclose(sum(nominal - each.unaffected for each in variations), nominal)
    with pytest.raises(pn.UserError, match="more than one of the categories"):
        rerun(REWEIGHTING.replace("steps: 40", options.replace("eta <= 0", "eta < 1")))


def test_combined_channel_with_a_systematic_on_a_prediction(folder, rerun):
    text = SMALL_ANALYSIS.replace("mu_jets", "mu") + "  combine: true\n"
    text = text.replace("  jet: {prefix: Jet}", "  jet: {prefix: truth}").replace(
        "sample: background, alternative: alternative.root", "sample: jets, alternative: reco.parquet"
    )
    run = rerun(text)
    workspace = pn.load_workspace(folder / "out/workspace.json")
    assert (workspace.channels, list(run.fits)) == (["three", "two", "unfolded"], ["."])
    assert "DSNN" in run.fits["."]["impacts"]["groups"]


def test_names_stay_text_and_inside_the_folder(folder):
    names = ["Pythia8.3", "Pythia8/3", "../../<script>$x_$"]
    entries = "".join(
        f"  {json.dumps(name)}: {{sample: background, model: {MODEL}, regions: three}}\n" for name in names
    )
    (folder / "analysis.yml").write_text(
        REWEIGHTING.split("  generator:")[0].replace("signal: {", '"<i>$a^$": {') + entries
    )
    before = set(folder.parent.rglob("*"))
    pn.run(folder / "analysis.yml", folder / "named")
    assert all(path.is_relative_to(folder / "named") for path in set(folder.parent.rglob("*")) - before)
    assert (
        len(list((folder / "named/variations").iterdir()))
        == len(list((folder / "named/plots/templates").iterdir()))
        == 3
    )
    page = (folder / "named/report.html").read_text()
    assert "<script>" not in page
    assert "<i>" not in page
    assert "&lt;script&gt;$x_$" in page


def test_report_is_self_contained(small_run):
    page = (small_run / "out/report.html").read_text()
    assert page.index("Verdict") < page.index("upper limit on mu") < page.index('id="Yields"') < page.index('id="Fits"')
    assert "unfolding_unfolded" not in page
    assert "staterror_" not in page
    assert (
        page.count("<img")
        == page.count('src="data:image/png')
        == len(list((small_run / "out/plots").rglob("*.pdf")))
        > 15
    )
    assert steps.checksum(small_run / "nominal.root") in page
