import numpy as np
import pytest
import toy_events

import pyhf_neural as pn


@pytest.fixture(scope="session")
def event_unfolder():
    rng = np.random.default_rng(0)
    processes = (toy_events.events(12_000, rng, slope) for slope in (35, 90))
    return pn.Unfolder(**toy_events.SETTINGS, reco_selection="trigger", steps=600).fit(*processes)


@pytest.fixture
def unchecked(monkeypatch):
    """For tests of a model's plumbing, which train for too few steps to close."""
    monkeypatch.setattr("pyhf_neural.unfold.unfolder.check_closure", lambda model, seed: {})
