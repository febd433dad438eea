import logging

import awkward as ak
import numpy as np
import pytest
import toys
from helpers import write_tree

import pyhf_neural as pn
from pyhf_neural.events import sources

FIELDS = ("Jet_pt", "Jet_eta", "Jet_phi", "Jet_mass")


@pytest.fixture
def events(samples, rng):
    """Some events that were trained on, and some that weren't."""
    return ak.concatenate([samples[0][:200], toys.events(200, rng)])


def same(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-5)


@pytest.mark.parametrize("filler", [0, -99, np.nan])
def test_padding_and_order(reweighter, events, filler):
    padded = {name: ak.to_numpy(ak.fill_none(ak.pad_none(events[name], 5), filler))[:, ::-1] for name in FIELDS}
    same(reweighter(padded), reweighter(events))


def test_tied_pt_in_either_order(reweighter, events):
    tied = ak.with_field(events, 0 * events.Jet_pt + 60, "Jet_pt")
    same(reweighter({name: tied[name][:, ::-1] for name in FIELDS}), reweighter(tied))


def test_whole_chunked_or_split(reweighter, events, tmp_path, monkeypatch):
    whole = reweighter(events)
    monkeypatch.setattr(sources, "CHUNK", 37)
    same(
        reweighter([write_tree(tmp_path / f"{i}.root", part) for i, part in enumerate((events[:150], events[150:]))]),
        whole,
    )
    same(reweighter(events[::-1])[::-1], whole)
    assert len(reweighter(write_tree(tmp_path / "empty.root", events[:0]))) == 0


def test_phi_convention(reweighter, events):
    same(reweighter(ak.with_field(events, events.Jet_phi % (2 * np.pi), "Jet_phi")), reweighter(events))


def test_masses_at_or_below_zero(reweighter, events):
    zero, negative = (reweighter(ak.with_field(events, 0 * events.Jet_mass + mass, "Jet_mass")) for mass in (0, -1e-4))
    assert np.isfinite(zero).all()
    same(zero, negative)


def test_few_events_beyond_the_range(reweighter, events, caplog):
    wild = ak.with_field(events, events.Jet_pt * np.where(np.arange(400) < 3, 1e6, 1), "Jet_pt")
    with caplog.at_level(logging.INFO):
        factors = reweighter(wild)
    assert len(factors) == 400
    assert 9e-4 < factors.min() < factors.max() < 1100
    assert "3 event(s) lie beyond" in caplog.text


def test_refusals(reweighter, events):
    with pytest.raises(pn.UserError, match="MeV"):
        reweighter(ak.with_field(events, 1000 * events.Jet_pt, "Jet_pt"))
    with pytest.raises(pn.UserError, match="'Jet_eta'.*entry 5"):
        reweighter(ak.with_field(events, events.Jet_eta * np.where(np.arange(400) == 5, np.nan, 1), "Jet_eta"))
    with pytest.raises(pn.UserError, match="at least 200"):
        pn.Reweighter().fit(events, events[:50])
    with pytest.raises(pn.UserError, match="not trained"):
        pn.Reweighter()(events)


def test_seed_decides_the_result(events, rng):
    alternative = toys.events(2000, rng, alternative=True)
    first, again, other = (
        pn.Reweighter(seed=seed, steps=30, preset="paper").fit(events, alternative)(events) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other, rtol=1e-4)
