"""Each check passes on sound data, and fails on what it is there for."""

from dataclasses import replace

import hist
import numpy as np
import pytest
from measurement import exact
from measurement.exact import AXIS, events

from pyhf_neural.unfold.measurement import reference, solution, validation
from pyhf_neural.unfold.measurement.distortions import significances

CHECKS = {"closure", "stress", "fold back", "reco match", "bottom line", "pulls", "iterative Bayes"}


def failed(spectrum):
    return {name for name, check in spectrum.validation.items() if not check["passed"]}


def test_sound_measurement_passes_every_check(measured):
    assert set(measured.validation) == CHECKS | {"stress without process 0", "stress without process 1"}
    assert all(set(check) == {"p_value", "passed"} for check in measured.validation.values())
    assert not failed(measured)


def test_checks_change_no_number(ideal, rng):
    data = events(2000, rng)
    checked, unchecked = (ideal.spectrum(data, AXIS, validate=each, draws=2) for each in (True, False))
    assert not unchecked.validation
    np.testing.assert_array_equal(checked.covariance, unchecked.covariance)


def test_check_without_enough_entries_is_not_named(ideal, rng):
    assert "pulls" not in ideal.spectrum(events(12, rng), AXIS, draws=2).validation


def test_closure_fails_for_overtraining(ideal, rng):
    assert "closure" in failed(exact.changed(ideal, flaw=0.2, memory=True).spectrum(events(5000, rng), AXIS, draws=2))


def test_left_out_process_fails_if_its_response_is_its_own(rng):
    unfolder = exact.unfolder(events(8000, rng), events(8000, rng, offset=0.3))
    found = failed(unfolder.spectrum(events(2000, rng), AXIS, draws=2))
    assert {"stress without process 0", "stress without process 1"} <= found


def test_fold_back_fails_for_data_sharper_than_the_detector(ideal, rng):
    data = {"reco_x": np.r_[events(10_000, rng)["reco_x"], rng.normal(0, 0.05, 1500)]}
    assert "fold back" in failed(ideal.spectrum(data, AXIS, draws=2))


def test_reco_match_fails_for_a_misfit(ideal, rng):
    assert "reco match" in failed(exact.changed(ideal, misfit=0.1).spectrum(events(5000, rng), AXIS, draws=2))


def test_pulls_fail_if_the_statistical_uncertainty_ignores_the_prior(rng, monkeypatch):
    """The draws carry a third of the yield, so the prior's following the data is most of the uncertainty."""
    unfolder = exact.unfolder(events(10_000, rng), stands_for=0.3)
    monkeypatch.setattr(exact.Tilt, "influence", lambda _, reco: np.zeros((len(reco), 3)))
    halves = hist.axis.Variable([-9, 0, 9], name="x")
    assert "pulls" in failed(unfolder.spectrum(events(2000, rng), halves, draws=2))


def test_a_biased_result_fails_stress_bottom_line_and_bayes(ideal, rng, monkeypatch):
    monkeypatch.setattr(reference.Weighted, "correction", property(lambda self: 0 * self.influence[0]))
    monkeypatch.setattr(solution, "_training", lambda weighted, data: 0 * data.squares)
    found = failed(exact.changed(ideal, stands_for=0.8).spectrum(events(10_000, rng), AXIS, draws=2))
    assert {"stress", "bottom line", "iterative Bayes", "fold back"} <= found


def test_iterative_bayes_converges_to_the_inverse_and_knows_its_derivative():
    response, prior = np.array([[0.6, 0.1], [0.2, 0.7]]), np.array([100.0, 100.0])
    counts = np.pad(np.vstack([response, 1 - response.sum(axis=0)]) * prior, ((0, 0), (0, 1)))
    observed = response @ [50.0, 300.0]
    assert validation.iterative_bayes(counts, observed, 200)[0] == pytest.approx([50, 300])
    values, jacobian = validation.iterative_bayes(counts, observed)
    steps = [validation.iterative_bayes(counts, observed + 1e-4 * each)[0] - values for each in np.eye(2)]
    assert jacobian == pytest.approx(np.array(steps).T / 1e-4, rel=1e-4)


def test_declared_source_lowers_a_distortions_significance():
    """A shift of 6 standard deviations, along a source that is declared to be 3 of them: 6 / sqrt(1 + 9)."""
    directions = np.array([1.0, 3.0])
    assert significances(6 * directions[:1], np.ones((1, 1)), 1) == pytest.approx(6)
    assert significances(6 * directions, np.outer(directions, directions), 1) == pytest.approx(6 / 10**0.5)


def test_validation_survives_the_file(measured, tmp_path):
    failing = replace(measured, validation={"stress": {"p_value": 1e-5, "passed": False}})
    failing.save(tmp_path / "spectrum.json")
    assert type(measured).load(tmp_path / "spectrum.json").validation == failing.validation
