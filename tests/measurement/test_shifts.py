"""The named sources, against their closed forms."""

import numpy as np
import pytest
from measurement.exact import AXIS, EDGES, events, shares
from scipy import stats

import pyhf_neural as pn

QUICK = {"validate": False, "draws": 4}


def moved(size, mean, step):
    """A reco shift looks like a truth shift, which the prior follows in full."""
    return -size * step * np.diff(stats.norm.pdf(EDGES - mean))


def test_detector_shift_is_that_of_data_like_these(ideal, rng):
    """The simulation has another mean and size than the data, so a ratio of its two spectra would be 30% off."""
    simulation = pn.Sample(events(30_000, rng, -0.3))
    up, down = (simulation.substituted({"reco_x": f"reco_x + {step}"}) for step in (0.1, -0.05))
    variations = {"scale": pn.DetectorVariation(simulation, up, down), "pair": (simulation, up)}
    found = ideal.spectrum(events(10_000, rng, 0.4), AXIS, variations=variations, **QUICK).variations
    # About 2,000 of 60,000 draws cross an edge, and the second order in the step adds 15 rows.
    assert found["scale"].up == pytest.approx(moved(10_000, 0.4, 0.1), abs=35)
    assert found["scale"].down == pytest.approx(moved(10_000, 0.4, -0.05), abs=25)
    assert found["pair"].down == pytest.approx(-found["scale"].up, rel=1e-4)


def test_variation_of_weights_and_of_the_data(ideal, rng):
    data, simulation = pn.Sample(events(10_000, rng)), pn.Sample(events(30_000, rng))
    variations = {
        "efficiency": pn.DetectorVariation(simulation, simulation.times("1.03")),
        "scale": data.substituted({"reco_x": "reco_x + 0.1"}),
    }
    spectrum = ideal.spectrum(data, AXIS, variations=variations, **QUICK)
    # The simulation's bins have 4,000 rows or more.
    assert spectrum.shifts["efficiency"] == pytest.approx(300 * shares(), rel=0.06)
    assert spectrum.fiducial.shifts["efficiency"] == pytest.approx(0.03 * spectrum.fiducial.values, rel=0.01)
    assert spectrum.shifts["scale"] == pytest.approx(moved(10_000, 0, 0.1), abs=50)
    assert spectrum.breakdown["scale"].up == pytest.approx(-spectrum.shifts["scale"])


def test_another_generator_counts_by_its_response_alone(ideal, rng):
    generators = {"same": events(40_000, rng, 0.5), "other": events(40_000, rng, 0.5, offset=0.15)}
    spectrum = ideal.spectrum(events(10_000, rng), AXIS, generators=generators, **QUICK)
    # 40,000 rows, reweighted, and as many of the nominal give each bin to 25 rows.
    assert spectrum.shifts["same"] == pytest.approx(0, abs=80)
    assert spectrum.shifts["other"] == pytest.approx(moved(10_000, -0.075, 0.15), abs=80)
    assert "generator: other" in spectrum.by_source


def test_background_rate_and_shape(ideal, rng):
    background = pn.Sample(events(20_000, rng), scale=0.1)
    varied = background.substituted({"reco_x": "reco_x + 0.2"})
    listed = {
        "simulated": pn.Background(background, {"rate": (0.8, 1.1)}, {"shape": varied}),
        "from data": pn.Background(background.scaled(0.5), {"rate": (0.9, 1.2)}, data_driven=True),
    }
    spectrum = ideal.spectrum(events(10_000, rng), AXIS, background=listed, **QUICK)
    # The background's bins have 2,500 rows or more.
    assert spectrum.subtracted == pytest.approx(2000 * shares(), rel=0.07)
    assert spectrum.variations["rate"].up == pytest.approx(0.2 * spectrum.subtracted, rel=0.03)
    assert spectrum.variations["rate"].down == pytest.approx(-0.25 * spectrum.subtracted, rel=0.03)
    assert spectrum.shifts["shape"] == pytest.approx(moved(2000, 0.1, 0.2), abs=20)


def test_shift_stays_correlated_between_spectra(measured):
    shift, parts = measured.shifts["rate"], measured.slices
    assert measured.by_source["background: rate"][parts["x"], parts["size"]].min() > 0
    assert shift[parts["x"]].sum() == pytest.approx(0.15 * 1000 * shares(-0.5, edges=[-2, 2])[0], rel=0.05)
    modes = sum(each.covariance for each in measured.breakdown.values())
    assert modes == pytest.approx(measured.systematic_covariance, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda data: {"variations": {"lumi": data}}, "kept for the luminosity"),
        (lambda data: {"generators": {"few": {key: each[:60] for key, each in data.items()}}}, "'few'.*too few"),
        (lambda data: {"background": [pn.Background(data, {"rate": (0, 1.1)})]}, "two positive"),
        (lambda data: {"background": [pn.Sample(data, scale=2)]}, "positive number"),
    ],
)
def test_mistakes_are_named(ideal, rng, options, message):
    data = events(1000, rng)
    with pytest.raises(pn.UserError, match=message):
        ideal.spectrum(data, AXIS, **options(data), **QUICK)


def test_a_dict_of_arrays_is_one_background(ideal, rng):
    spectrum = ideal.spectrum(events(3000, rng), AXIS, background=events(1000, rng), **QUICK)
    assert spectrum.fiducial.values == pytest.approx(2000, abs=3 * spectrum.fiducial.uncertainties[0])
