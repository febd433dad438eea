"""What a model remembers, and the samples that it may be applied to."""

import json
import subprocess
import sys

import awkward as ak
import hist
import numpy as np
import pytest
import toys
from helpers import ROOT

import pyhf_neural as pn
from pyhf_neural.reweight.domain import renamed

FIXTURES = ROOT / "tests/fixtures/v2"
X = hist.axis.Regular(3, -1.5, 1.5, name="x")


@pytest.fixture(scope="module")
def stored():
    """It reads two jets and x, and was trained with x > -1.5."""
    return pn.Reweighter.load(FIXTURES / "reweighter.safetensors")


@pytest.fixture
def expected():
    return json.loads((FIXTURES / "reweighter_expected.json").read_text())


@pytest.fixture
def events(expected):
    """Half of them were trained on. The first five fail the selection."""
    events = {name: np.array(values) for name, values in expected["events"].items()}
    events["x"][:5] = -2
    return events


def test_version_2_files_give_the_same_results(stored, expected):
    np.testing.assert_allclose(stored(expected["events"]), expected["factors"], rtol=1e-4)
    np.testing.assert_allclose(stored.variation(expected["events"], X).band, expected["band"], rtol=1e-4)
    variation = pn.load_variations(FIXTURES / "variations.json")["SR"]
    assert variation.category == "Jet_pt[0] > 50"
    for name, values in expected["variation"].items():
        np.testing.assert_allclose(getattr(variation, name), values)


@pytest.mark.parametrize("name", ["v1/reweighter", "v1/bdt", "v2/reweighter"])
def test_saved_again(name, tmp_path, expected):
    old = json.loads((ROOT / "tests/fixtures/v1/expected.json").read_text())
    events = old["inputs"]["events"] if "v1" in name else expected["events"]
    pn.Reweighter.load(ROOT / f"tests/fixtures/{name}.safetensors").save(tmp_path / "model")
    wanted = old["results"][name[3:]] if "v1" in name else expected["factors"]
    np.testing.assert_allclose(pn.Reweighter.load(tmp_path / "model")(events), wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"x > -1.5", b"x > -7.5"), (b'version\\": 2', b'version\\": 1'), (b'version\\": 2', b'versiom\\": 2')],
)
def test_a_damaged_header_is_noticed(tmp_path, old, new):
    content = (FIXTURES / "reweighter.safetensors").read_bytes()
    assert old in content
    (tmp_path / "model").write_bytes(content.replace(old, new))
    with pytest.raises(pn.UserError, match="damaged|Cannot read"):
        pn.Reweighter.load(tmp_path / "model")


def test_applying_needs_no_torch():
    code = "import sys, json, pyhf_neural as pn; model = pn.Reweighter.load(sys.argv[1]); "
    code += "model(json.load(open(sys.argv[2]))['events']); sys.exit('torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, FIXTURES / "reweighter.safetensors", FIXTURES / "reweighter_expected.json"],
        check=True,
    )


def test_events_outside_the_selection(stored, events, expected):
    np.testing.assert_allclose(stored(events), [1] * 5 + expected["factors"][5:], rtol=1e-4)
    assert stored.reweighted(events).total() == pytest.approx(
        5 + stored.yield_ratio * sum(expected["factors"][5:]), 1e-4
    )
    wide = hist.axis.Regular(2, -3, 0, name="x")
    with pytest.raises(pn.UserError, match="trained on events with 'x > -1.5'"):
        stored.variation(events, wide)
    assert stored.variation(events, wide, category="x > -1.5").varied.values()[0] == 5
    carried = stored.extrapolated()
    assert carried.variation(events, wide).varied.values()[0] == pytest.approx(
        carried.yield_ratio * carried(events)[:5].sum()
    )
    assert (carried(events)[:5] != 1).all()
    assert stored.selection == "x > -1.5"


def test_a_file_that_lacks_the_selections_branches(stored, events):
    with pytest.raises(pn.UserError, match="trained on events with 'x > -1.5'.*lacks the branches"):
        stored({name: values for name, values in events.items() if name != "x"})


def test_through_truth_branches(stored, events, rng):
    truth = {"GenJet_pt": events["Jet_pt"], "GenJet_phi": events["Jet_phi"], "true_x": events["x"]}
    detector = truth | {name: rng.permutation(values) for name, values in events.items()}
    through = stored.through({"Jet": "GenJet", "x": "true_x"})
    np.testing.assert_array_equal(through(detector), stored(events))
    varied = through.variation(detector, hist.axis.Regular(1, -9, 9, name="x"))
    assert varied.unaffected == [5]
    assert varied.varied.values()[0] == pytest.approx(stored.reweighted(events).total())
    with pytest.raises(pn.UserError, match="reads 'x'"):
        stored.through({"Jet": "GenJet"})


def test_renaming():
    names = {"Jet": "GenJet", "Jet_btag": "GenJet_flavour", "MET": "MET"}
    text = "nJet > 1 && Sum$(abs(Jet_eta) < pi) + Jet_btag[0] > MET.pt"
    assert renamed(text, names) == "nGenJet > 1 && Sum$(abs(GenJet_eta) < pi) + GenJet_flavour[0] > MET.pt"


def test_another_process_is_refused_and_a_skim_is_not(reweighter, samples, rng):
    fresh = toys.events(4000, rng)
    heavy = ak.with_field(fresh, 6 * fresh.Jet_mass, "Jet_mass")
    for use in (
        reweighter,
        reweighter.reweighted,
        lambda e: reweighter.variation(e, hist.axis.Regular(1, 0, 999, name="HT")),
    ):
        with pytest.raises(pn.UserError, match=r"not of the process.*mass"):
            use(heavy)
    assert len(reweighter.extrapolated()(heavy)) == 4000
    for skim in (fresh[fresh.HT > 350], samples[0][np.argsort(samples[0].lead.to_numpy())[:40]]):
        assert len(reweighter(skim)) == len(skim)


def test_an_observable_in_another_unit(stored, events):
    with pytest.raises(pn.UserError, match="'x' is typically.*MeV"):
        stored(events | {"x": 1000 * abs(events["x"])})
    with pytest.raises(pn.UserError, match="MeV"):
        pn.Reweighter(observables="x").fit({"x": np.arange(300.0) + 50}, {"x": 1000 * (np.arange(300.0) + 50)})


def test_two_reweightings_multiply(stored, expected):
    twice = stored.reweighted(stored.reweighted(expected["events"]))
    assert twice.total() == pytest.approx(((stored.yield_ratio * np.array(expected["factors"])) ** 2).sum(), 1e-4)


def test_each_sample_keeps_its_own_weight(rng, tmp_path):
    x, other = rng.normal(size=(2, 1500))
    nominal, alternative = (
        {"x": x, "w": np.full(1500, 2.0)},
        {"x": other, "w": np.ones(1500), "v": 3 * np.exp(other / 3)},
    )
    model = pn.Reweighter(observables="x", steps=20).fit(
        pn.Sample(nominal, weight="w"), pn.Sample(alternative, weight="v")
    )
    model.save(tmp_path / "model")
    variation = pn.Reweighter.load(tmp_path / "model").variation(nominal, X, alternative=alternative)
    np.testing.assert_allclose(variation.nominal.values(), 2 * np.histogram(x, X.edges)[0])
    np.testing.assert_allclose(
        variation.alternative.values(), np.histogram(other, X.edges, weights=alternative["v"])[0]
    )


def test_observables_are_inputs_for_every_method():
    with pytest.raises(pn.UserError, match="reads no observables"):
        pn.Reweighter(preset="paper", observables=["x"])
    with pytest.raises(pn.UserError, match="nothing to learn"):
        pn.Reweighter(observables="x").fit({"x": np.ones(300)}, {"x": np.ones(300)})
