"""Spectra from a trained whole-event model. tests/measurement has the statistics, with an exact posterior."""

import awkward as ak
import hist
import numpy as np
import pytest
import toy_events

import pyhf_neural as pn
from pyhf_neural.unfold.measurement import unfamiliar
from pyhf_neural.unfold.measurement.distortions import distortions
from pyhf_neural.unfold.measurement.setup import Setup

AXES = {
    "ht": hist.axis.Variable([60, 130, 180, 250, 500], name="Sum$(jet_pt)"),
    "met": hist.axis.Variable([0, 50, 100, 200], name="GenMET_pt"),
    "third": hist.axis.Variable([-1, 1, 60, 200], name="third"),
    "mjj": hist.axis.Variable([20, 100, 200, 600], name="mass(jet[0] + jet[1])"),
}


def third(events):
    """It is 0 for an event with two jets, and fails on one with fewer, which lies outside the fiducial region."""
    return ak.fill_none(ak.pad_none(events.jet_pt, 3)[:, 2], 0) + 0 * events.GenJet_pt[:, 1]


def test_event_observables_and_a_fit(event_unfolder, rng):
    data, theory = toy_events.events(3000, rng, 50), pn.Sample(toy_events.events(30_000, rng, 50), scale=0.1)
    spectrum = event_unfolder.spectrum(toy_events.reco_only(data), AXES, functions={"third": third}, draws=4)
    truth = toy_events.fiducial(data)
    assert spectrum.fold(data).truth[spectrum.slices["met"]] == pytest.approx(
        np.histogram(truth.GenMET_pt, AXES["met"].edges)[0]
    )
    assert spectrum.fiducial.values == pytest.approx(len(truth), abs=3 * spectrum.fiducial.uncertainties[0])
    assert min(each.p_value for each in spectrum.compare(theory).spectra.values()) > 0.001
    assert {"scale", "resolution"} < set(spectrum.validation)
    assert all(check["passed"] for name, check in spectrum.validation.items() if "without" not in name)
    mu = pn.fit(pn.spectrum_workspace(spectrum, {"jets": pn.Prediction(theory, "mu")}))["mu"]
    assert mu.value == pytest.approx(1, abs=3 * mu.uncertainty)
    assert mu.uncertainty < 0.05


def test_undeclared_scale_is_found_and_a_declared_one_allowed(event_unfolder, rng):
    """The toy's MET balances its jets, which a shift of the jets alone upsets."""
    shift = {"Jet_pt": "0.94 * Jet_pt", "Jet_mass": "0.94 * Jet_mass"}
    data, simulation = (pn.Sample(toy_events.events(6000, rng, 90)) for _ in range(2))
    setup = Setup.of(event_unfolder, data.substituted(shift), (), 4, 0, None)
    declared = list(setup.varied({"JES": (simulation, simulation.substituted(shift))}, {}))
    assert distortions(setup, [])["scale"] < 1e-3 < 0.05 < distortions(setup, declared)["scale"]


def test_only_an_unknown_process_strains_the_response(event_unfolder, rng):
    def strain(**process):
        prior = event_unfolder.condition(toy_events.reco_only(toy_events.events(3000, rng, **process)))
        return unfamiliar.strain(event_unfolder.model, prior, event_unfolder.simulation, prior.weights)

    assert strain(slope=90) < 0.02 < 0.3 < strain(peak=100)
