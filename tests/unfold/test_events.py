"""The whole-event model, on toy events whose truth is known."""

from dataclasses import replace

import awkward as ak
import numpy as np
import pytest
import torch
import toy_events
import uproot
from toy_events import fiducial, reco_only

import pyhf_neural as pn
from pyhf_neural.unfold.diffusion import Diffusion

# A bin's unfolded less true count has a variance below twice the count: the event's own draws, plus the simulation's
# share. Gaps may be SIGMAS of that.
SIGMAS = 4
EDGES = [30, 85, 105, 130, 170, 1000]


@pytest.fixture(scope="module")
def data():
    """Jets in a peak, which no training process has."""
    return toy_events.events(6000, np.random.default_rng(1), peak=90)


@pytest.fixture(scope="module")
def prior(event_unfolder, data):
    return event_unfolder.condition(reco_only(data))


@pytest.fixture(scope="module")
def draws(event_unfolder, data, prior):
    return ak.Array(event_unfolder.unfold(reco_only(data), conditioning=prior))


def pulls(observable, edges, draws, data):
    draws = draws[draws.weight != 0]
    found = np.histogram(ak.to_numpy(observable(draws)), edges, weights=ak.to_numpy(draws.weight))[0]
    true = np.histogram(ak.to_numpy(observable(fiducial(data))), edges)[0]
    return (found - true) / np.sqrt(2 * true)


def imbalance(events):
    total = ak.sum(events.GenJet_pt * np.exp(1j * events.GenJet_phi), axis=1)
    return abs(total + events.GenMET_pt * np.exp(1j * events.GenMET_phi))


def test_yield_with_fakes_and_misses(draws, data):
    true = len(fiducial(data))
    assert len(draws) / 8 < 0.85 * true
    # A quarter of the events are missed at random, here and in the simulation of three times the effective size.
    assert ak.sum(draws.weight) == pytest.approx(true, abs=SIGMAS * np.sqrt(true / 3 * (1 + 1 / 3)))


@pytest.mark.parametrize(
    ("observable", "edges"),
    [
        (lambda events: ak.num(events.GenJet_pt), [2, 3, 9]),
        (lambda events: events.GenJet_pt[:, 0], EDGES[:-1]),
        (lambda events: events.GenMET_pt, [0, 50, 100, 150, 1000]),
        (lambda events: events.true_tracks, [0, 2, 3, 4, 6, 30]),
    ],
)
def test_a_process_that_was_never_seen(observable, edges, draws, data):
    assert abs(pulls(observable, edges, draws, data)).max() < SIGMAS


def test_the_prior_removes_most_of_the_trainings_tail(event_unfolder, data, draws):
    """The smoothness penalty leaves a part of it."""
    training = event_unfolder.simulation[event_unfolder.simulation.passes_reco]
    own = event_unfolder.model.fit_prior(event_unfolder.model.summarise(training.reco, training.weight))
    without = ak.Array(event_unfolder.unfold(reco_only(data), conditioning=own, draws=4))
    before, after = (pulls(lambda events: events.GenJet_pt[:, 0], EDGES, each, data)[-1] for each in (without, draws))
    assert before > 2 * SIGMAS
    assert abs(after) < before / 2


def test_the_diffusion_restores_momentum_balance(event_unfolder, data, prior, monkeypatch):
    def median_imbalance():
        found = ak.Array(event_unfolder.unfold(reco_only(data), conditioning=prior, draws=1))
        return np.median(imbalance(found[found.weight > 0]))

    joint = median_imbalance()
    monkeypatch.setattr(Diffusion, "sample", lambda self, denoiser, x, generator: x)
    # The true imbalance is 0. A median of 4000 draws is known to 2%, so only a real effect halves it.
    assert joint < median_imbalance() / 2


def test_columns_counts_and_ties(draws, data):
    assert draws.fields == ["entry", "weight", *(name for name in data if name.startswith(("Gen", "true")))]
    passes = (ak.sum(data["Jet_pt"] > 30, axis=1) >= 2) & data["trigger"]
    np.testing.assert_array_equal(draws.entry, np.repeat(np.flatnonzero(passes), 8))
    np.testing.assert_array_equal(draws.weight > 0, ak.num(draws.GenJet_pt) >= 2)
    assert ak.all(draws.GenJet_pt > 30)
    assert ak.all(draws.GenJet_pt[:, 1:] <= draws.GenJet_pt[:, :-1])
    assert ak.all(abs(draws.GenJet_phi) <= np.float32(np.pi))
    assert set(ak.flatten(draws.GenJet_charge).tolist()) == {-1, 1}
    np.testing.assert_array_equal(draws.true_tracks, np.rint(ak.to_numpy(draws.true_tracks)))
    np.testing.assert_allclose(ak.flatten(draws.GenJet_mass), 0.1 * ak.flatten(draws.GenJet_pt), rtol=1e-4)


def test_a_well_measured_extra_is_kept(draws, data):
    measured = data["Jet_charge"][draws.entry]
    three = (ak.num(measured) == 3) & (ak.num(draws.GenJet_pt) == 3)
    assert ak.mean(ak.sum(measured[three], axis=1) == ak.sum(draws.GenJet_charge[three], axis=1)) > 0.97


def test_files_order_storage_and_torch_state_change_nothing(event_unfolder, data, draws, tmp_path):
    events = ak.Array({name: each[:, ::-1] if "Jet" in name else each for name, each in reco_only(data).items()})
    for index, part in enumerate((events[:2500], events[2500:])):
        ak.to_parquet(part, tmp_path / f"{index}.parquet")
    event_unfolder.save(tmp_path / "model")
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        found = pn.Unfolder.load(tmp_path / "model").unfold(tmp_path / "*.parquet")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(found["entry"], draws.entry)
    # Rounding can move a rare draw across the edge of a table's row.
    assert np.isclose(found["GenMET_pt"], draws.GenMET_pt.to_numpy(), rtol=1e-3).mean() > 0.995
    assert np.isclose(found["weight"], draws.weight.to_numpy(), rtol=1e-2).mean() > 0.995


def test_command_line_writes_lists(event_unfolder, data, cli, tmp_path):
    event_unfolder.save(tmp_path / "model")
    ak.to_parquet(ak.Array(reco_only(data))[:500], tmp_path / "data.parquet")
    for name in ("out.parquet", "out.root"):
        cli("unfold", "apply", tmp_path / "model", tmp_path / "data.parquet", "-o", tmp_path / name, "--draws", 2)
    with uproot.open(tmp_path / "out.root") as file:
        assert (
            file["Unfolded/GenJet_pt"].array().tolist() == ak.from_parquet(tmp_path / "out.parquet").GenJet_pt.tolist()
        )
    assert ".parquet or .root" in cli(
        "unfold", "apply", tmp_path / "model", tmp_path / "data.parquet", "-o", tmp_path / "out.csv", code=1
    )


def test_a_background_is_subtracted(event_unfolder, data, rng):
    mixed = ak.concatenate([ak.Array(data), ak.Array(toy_events.events(2000, rng))])
    background = pn.Sample(reco_only(toy_events.events(4000, rng)), scale=0.5)
    found = ak.Array(event_unfolder.unfold(mixed[list(reco_only(data))], background=[background], draws=4))
    assert ak.all(found.weight[found.entry == -1] <= 0)
    assert abs(pulls(lambda events: events.GenJet_pt[:, 0], EDGES[:-1], found, data)).max() < SIGMAS


def test_the_reweighted_simulation_has_the_datas_reco(event_unfolder, data, prior):
    table, side = event_unfolder.simulation, event_unfolder.model.reco
    rows, weight = side.read(pn.Sample(data)), prior.weights[table.passes_reco]
    assert weight.sum() == pytest.approx(len(rows), rel=1e-5)
    found, simulated = (side.observe("jet_pt[1]", each) for each in (rows.values, table.reco[table.passes_reco]))
    error = found.std() * np.sqrt(1 / len(found) + (weight @ weight) / weight.sum() ** 2)
    assert np.average(simulated, weights=weight) == pytest.approx(found.mean(), abs=SIGMAS * error)
    assert abs(simulated.mean() - found.mean()) > 2 * SIGMAS * error


def test_the_priors_linearisation_predicts_a_refit(event_unfolder, rng):
    model, table = event_unfolder.model, event_unfolder.simulation
    rows = model.reco.read(pn.Sample(toy_events.events(20_000, rng, slope=60)))
    change = 0.1 * np.tanh(model.reco.observe("jet_pt[0] / 100 - 1", rows.values))
    before, after = (model.fit_prior(model.summarise(rows.values, weight)) for weight in (rows.weight, 1 + change))
    hard = model.truth.observe("Sum$(jet_pt) > 300", table.truth)
    predicted = (hard * before.weights) @ before.directions(table) @ (change @ before.influence(rows.values))
    # The linearisation holds the penalties fixed, and neglects the change's square, which is a tenth of it.
    assert predicted == pytest.approx(hard @ (after.weights - before.weights), rel=0.15)


def test_signed_weights_in_the_simulation(event_unfolder, rng):
    """Events that come once more with weight +1 and once with -1 cancel, whatever their spectrum."""
    model, table = event_unfolder.model, event_unfolder.simulation
    ghosts = table[model.truth.observe("jet_pt[0] > 150", table.truth) > 0][::3]
    signed = type(table).concatenate([table, ghosts, replace(ghosts, weight=-ghosts.weight)])
    rows = model.reco.read(pn.Sample(toy_events.events(6000, rng, slope=60)))
    prior = model.fit_prior(model.summarise(rows.values, rows.weight), table=signed)
    weight = prior.weights[signed.passes_reco]
    found, hard = (
        model.reco.observe("jet_pt[0] > 150", each) for each in (rows.values, signed.reco[signed.passes_reco])
    )
    assert hard @ weight == pytest.approx(found.sum(), abs=SIGMAS * np.sqrt(found.sum()))
    assert prior.weights[len(table) :].sum() == pytest.approx(0, abs=1e-3)


def test_observables_read_either_name_at_either_level(event_unfolder, data):
    rows = event_unfolder.model.reco.read(pn.Sample(data))
    expected = ak.sum(data["Jet_pt"][data["Jet_pt"] > 30], axis=1)[rows.entry]
    for observable in ("Sum$(jet_pt)", "Sum$(GenJet_pt)", lambda events: ak.sum(events.jet_pt, axis=1)):
        np.testing.assert_allclose(event_unfolder.model.reco.observe(observable, rows.values), expected, rtol=1e-5)


def test_data_unlike_the_training(event_unfolder, data):
    seen = reco_only(data)
    with pytest.raises(pn.UserError, match="MeV"):
        event_unfolder.unfold(seen | {"Jet_pt": 1000 * seen["Jet_pt"], "MET_pt": 1000 * seen["MET_pt"]})
    with pytest.raises(pn.UserError, match="no reco event"):
        event_unfolder.unfold(seen | {"trigger": 0 * seen["trigger"]})
    soft = reco_only(toy_events.events(8000, np.random.default_rng(2)))
    skimmed = {name: each[soft["Jet_pt"] > 30] if "Jet" in name else each for name, each in soft.items()}
    with pytest.raises(pn.UserError, match="reco_cut"):
        event_unfolder.unfold(skimmed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"selection": "Length$(jet_pt) > 1"}, "needs 'collections'"),
        ({"collections": {"jet": {"reco": "Jet"}}}, "needs its 'truth' branches"),
        ({"collections": {"jet": {"truth": "GenJet", "reco": "Jet", "extra": ["btag"]}}}, "extra 'btag'"),
        ({"collections": {"jet": {"truth": "GenMET", "reco": "Jet"}}}, "eta at one level only"),
        (toy_events.SETTINGS | {"selection": "jet_pt > 30"}, "list per event"),
        (toy_events.SETTINGS | {"selection": "Length$(jets_pt) > 1"}, "Did you mean 'jet_pt'"),
        (toy_events.SETTINGS | {"reco_cut": "pt > 30"}, "per-object model"),
        (toy_events.SETTINGS, "training needs 1000"),
    ],
)
def test_bad_settings(settings, message, rng):
    with pytest.raises(pn.UserError, match=message):
        pn.Unfolder(**settings).fit(toy_events.events(300, rng))
