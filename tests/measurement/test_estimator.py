"""The values and each term of the covariance, against closed forms and pseudo-experiments with an exact posterior."""

import hist
import numpy as np
import pytest
from measurement import exact
from measurement.exact import AXIS, EDGES, EFFICIENCY, FAKES, GAIN, RESOLUTION, events, shares
from scipy import stats

import pyhf_neural as pn
from pyhf_neural.results.budget import agreement
from pyhf_neural.unfold.measurement.solution import between_processes

QUICK = {"validate": False, "draws": 2}


def deviations(covariance):
    return np.sqrt(covariance.diagonal())


def scatter_agrees(results, covariance):
    """Each bin's standard deviation over n results is known to 1 / sqrt(2 n). This allows 3.5 times that."""
    assert np.std(results, axis=0, ddof=1) == pytest.approx(deviations(covariance), rel=3.5 / np.sqrt(2 * len(results)))


def test_values_are_the_truth_whatever_the_draws_get_wrong(ideal, rng):
    """The draws are shifted, and ignore misses and fakes. The simulation corrects for all of it."""
    flawed = exact.changed(ideal, flaw=0.15, stands_for=1.0)
    spectrum = flawed.spectrum(events(20_000, rng, 0.4), AXIS, **QUICK)
    assert agreement(spectrum.values - 20_000 * shares(0.4), spectrum.covariance).p_value > 0.001
    assert (spectrum.uncertainties < 0.04 * spectrum.values).all()
    assert spectrum.fiducial.values == pytest.approx(20_000, abs=3 * spectrum.fiducial.uncertainties[0])


def test_statistical_uncertainty_follows_the_prior(rng):
    """With a resolution of 0.5, the prior's following the data makes a fifth of the mean's uncertainty."""
    unfolder, halves = exact.unfolder(events(4000, rng)), hist.axis.Variable([-9, 0, 9], name="x")
    found = [unfolder.spectrum(events(rng.poisson(500), rng), halves, **QUICK) for _ in range(4)]
    # The influence on the upper less the lower half, for a reco row at y: its own draws, and its pull on the slope.
    y = stats.norm(0, np.hypot(1, RESOLUTION)).ppf((np.arange(4000) + 0.5) / 4000)
    own, pull = 2 * stats.norm.cdf(GAIN * y / np.sqrt(1 - GAIN)) - 1, 2 * stats.norm.pdf(0) * (1 - GAIN) * y
    difference = np.array([-1, 1])
    variance = np.mean([difference @ each.sources["data"] @ difference for each in found])
    expected, frozen = (500 / (EFFICIENCY + FAKES) * np.mean(each**2) for each in (own + pull, own))
    # 1,800 rows give a variance to 3%, and the simulation's gain adds about as much.
    assert variance == pytest.approx(expected, rel=0.12)
    assert variance > 1.3 * frozen


def test_data_and_sampling_terms_match_pseudo_experiments(rng):
    unfolder = exact.unfolder(events(2000, rng))

    def independent():
        size = rng.poisson(300)
        return {"reco_x": rng.normal(0.2, np.hypot(1, RESOLUTION), size)}

    found = [unfolder.spectrum(independent(), AXIS, **QUICK, seed=0) for _ in range(100)]
    scatter_agrees([each.values for each in found], np.mean([each.statistical_covariance for each in found], axis=0))


def test_sampling_term_is_the_scatter_between_seeds(rng):
    unfolder, data = exact.unfolder(events(1000, rng)), events(1000, rng)
    found = [unfolder.spectrum(data, AXIS, **QUICK, seed=seed) for seed in range(60)]
    # The simulation's draws are as many as the data's, and as noisy.
    scatter_agrees([each.values for each in found], 2 * np.mean([each.sources["sampling"] for each in found], axis=0))


def test_simulation_term_matches_independent_simulations(rng):
    data, prediction = events(20_000, rng), events(20_000, rng)
    data["reco_x"][3000:] = np.nan
    found = [exact.unfolder(events(1500, rng)).spectrum(data, AXIS, **QUICK) for _ in range(60)]
    about_folded = [each.values + each.offset - each.fold(pn.Sample(prediction, scale=0.135)).values for each in found]
    # The cells hold about 30 rows each, whose own noise hides a thirtieth of the variance.
    scatter_agrees(about_folded, np.mean([each.sources["simulation"] for each in found], axis=0))
    own = [each.sources["simulation"] + each.sources["prior"] for each in found]
    assert (np.std([each.values for each in found], axis=0) < 1.3 * deviations(np.mean(own, axis=0))).all()


def test_background_term_is_its_own_statistics(ideal, rng):
    data, background = events(8000, rng), events(4000, rng)
    subtracted = ideal.spectrum(data, AXIS, background=[pn.Sample(background, scale=0.5)], **QUICK)
    # Half as many rows of the same shape, at half the weight. 4,000 rows give each bin's variance to 4%.
    assert subtracted.sources["background"].diagonal() == pytest.approx(
        subtracted.statistical_covariance.diagonal() / 8, rel=0.15
    )
    assert agreement(subtracted.values - 6000 * shares(), subtracted.covariance).p_value > 0.001


def test_negative_weights_subtract(ideal, rng):
    signal, extra = events(6000, rng), events(3000, rng, 1.0)
    rows = exact.joined(signal, extra, extra)
    weight = np.r_[np.ones(len(signal["true_x"]) + len(extra["true_x"])), -np.ones(len(extra["true_x"]))]
    spectrum = ideal.spectrum(pn.Sample(rows | {"w": weight}, weight="w"), AXIS, **QUICK)
    assert agreement(spectrum.values - 6000 * shares(), spectrum.covariance).p_value > 0.001


def test_rows_of_one_event_fluctuate_together(ideal, rng):
    data = events(3000, rng)
    twice = {name: np.repeat(each, 2) for name, each in data.items()}
    apart, together = (
        ideal.spectrum(each, AXIS, validate=False).sources["data"]
        for each in (twice, twice | {"event": np.arange(len(twice["true_x"])) // 2})
    )
    # Only the estimate of the draws' noise differs, by about 1%.
    assert together.diagonal() == pytest.approx(2 * apart.diagonal(), rel=0.05)


def test_prior_term_has_what_the_data_leave_open(ideal, rng):
    # Each bin holds half a period of the wave.
    data, edges = events(20_000, rng), (np.arange(-1, 4) - 0.5) * np.pi / exact.WAVE
    fine = hist.axis.Variable(edges, name="x")
    prior = exact.changed(ideal, unresolved=0.5).spectrum(data, fine, **QUICK).sources["prior"]
    x = np.linspace(edges[:-1], edges[1:], 200)
    wave = 0.5 * 20_000 * np.trapezoid(stats.norm.pdf(x) * np.cos(exact.WAVE * x), x, axis=0)
    # The wave is 20 times the simulation's noise.
    assert prior == pytest.approx(np.outer(wave, wave), rel=0.15)


def test_narrow_peak_is_covered(ideal, rng):
    data = exact.joined(events(20_000, rng), events(2500, rng, 0.65, width=0.03))
    axis = hist.axis.Variable([-2, -1, -0.3, 0.3, 0.5, 0.8, 1.1, 2], name="x")
    spectrum = ideal.spectrum(data, axis, **QUICK)
    missed = spectrum.values - np.histogram(data["true_x"], axis.edges)[0]
    assert abs(missed / deviations(spectrum.fit_covariance)).max() > 15
    assert abs(missed / spectrum.uncertainties).max() < 3


def test_smooth_data_get_no_peak(ideal, rng):
    spectrum = ideal.spectrum(events(5000, rng, 0.3), AXIS, **QUICK)
    assert (deviations(spectrum.sources["prior"]) < spectrum.statistical).all()


def test_many_fine_bins_cover_the_data_sets_own_truth(ideal, rng):
    data, axis = events(20_000, rng), hist.axis.Regular(200, -1.5, 1.5, name="x")
    spectrum = ideal.spectrum(data, axis, validate=False)
    found = agreement(spectrum.values - np.histogram(data["true_x"], axis.edges)[0], spectrum.covariance)
    # Three standard deviations of a chi2 with 200 degrees of freedom.
    assert found.chi2 == pytest.approx(200, abs=60)


def test_training_term_is_the_flaw_on_what_the_simulation_lacks(ideal, rng):
    """Draws that weigh 20% too much are corrected on the simulation, but not on what the data have beyond it."""
    data = events(20_000, rng, width=1.15)
    heavy = exact.changed(ideal, stands_for=1.2 * ideal.model.stands_for)
    good, bad = (each.spectrum(data, AXIS, **QUICK) for each in (ideal, heavy))
    # The flaw is known to 1% in 17%.
    assert deviations(bad.sources["training"]) == pytest.approx(abs(bad.values - good.values), rel=0.25, abs=3)
    assert deviations(bad.sources["training"]).max() > 50


def test_overtraining_is_an_uncertainty(ideal, rng):
    spectrum = exact.changed(ideal, flaw=0.2, memory=True).spectrum(events(20_000, rng), AXIS, **QUICK)
    missed = spectrum.values - 20_000 * shares()
    assert abs(missed / spectrum.statistical).max() > 8
    assert abs(missed / spectrum.uncertainties).max() < 3


def test_processes_with_other_responses_are_an_uncertainty(rng):
    unfolder = exact.unfolder(events(20_000, rng, offset=0.1), events(20_000, rng, offset=-0.1))
    spectrum = unfolder.spectrum(events(20_000, rng, offset=0.1), AXIS, **QUICK)
    missed = spectrum.values - 20_000 * shares()
    # Either process lies one standard deviation from the mixture. The data's own noise is a fifth of that.
    assert deviations(spectrum.sources["process"])[[0, -1]] == pytest.approx(abs(missed)[[0, -1]], rel=0.5)


def test_spread_between_processes_in_closed_form(rng):
    noise, yields = 100.0 * np.eye(3), np.full((40, 3), 1000.0)
    alike, biases = rng.normal(0, np.sqrt(100 / 40), (40, 3)), rng.normal(0, 0.05, (40, 1))
    assert np.trace(between_processes(alike, yields, noise)) < 1e-5
    # The noise is 3% of the biases.
    assert between_processes(alike + biases * yields, yields, noise) == pytest.approx((biases**2).mean(), rel=0.05)


def test_data_that_no_prior_describes_make_the_response_uncertain(ideal, rng):
    data = events(20_000, rng, offset=0.1)
    familiar, strange = (exact.changed(ideal, misfit=each).spectrum(data, AXIS, **QUICK) for each in (0.0, 0.5))
    assert agreement(familiar.values - 20_000 * shares(), familiar.covariance).p_value < 1e-6
    assert agreement(strange.values - 20_000 * shares(), strange.covariance).p_value > 0.01


def test_matrix_in_closed_form(ideal, rng):
    """A narrow prediction at x0 gives its draws' Gaussian, the pull on the prior, and its share of the fakes."""
    spectrum, x0 = ideal.spectrum(events(20_000, rng), AXIS, validate=False), 0.6
    folded = spectrum.fold({"true_x": rng.normal(x0, 0.1, 5000)})
    assert folded.truth == pytest.approx([0, 0, 7, 4993, 0], abs=12)
    draws = shares(GAIN * x0, np.sqrt(GAIN**2 * (RESOLUTION**2 + 0.01) + 1 - GAIN))
    pull = x0 * (1 - GAIN) * -np.diff(stats.norm.pdf(EDGES))
    # Fakes count where their draws lie, which makes that part 10% wider. 3,000 simulated rows give 1% of the total.
    assert folded.values == pytest.approx(5000 * (draws + pull), abs=130)
    assert spectrum.responses["spectrum"].marginal.shape[1] > 40


def test_offset_is_one_row_for_each_bin(ideal, rng):
    axis = hist.axis.Regular(12, -2, 2, name="x")
    spectrum = ideal.spectrum(events(1500, rng), axis, validate=False)
    # b = sum of i (i' C^-1 i) adds up to the bins' number times a row's mean influence, if C is the data's alone.
    share = np.trace(np.linalg.solve(spectrum.fit_covariance, spectrum.statistical_covariance))
    folded = spectrum.responses["spectrum"].marginal @ spectrum.responses["spectrum"].truth.sum(axis=1)
    prior = spectrum.responses["spectrum"].membership @ spectrum.responses["spectrum"].truth.sum(axis=1)
    leverage = spectrum.offset - (folded - prior)
    assert leverage.sum() == pytest.approx(share / (EFFICIENCY + FAKES), rel=0.3)


def test_migration_in_closed_form(ideal, rng):
    halves = hist.axis.Variable([-9, 0, 9], name="x")
    migration = ideal.spectrum(events(20_000, rng), halves, **QUICK).migrations["spectrum"]
    stays = 1 - np.arctan(RESOLUTION) / np.pi
    # 30,000 rows in each half give a share to 0.003.
    assert migration.efficiency == pytest.approx([EFFICIENCY] * 2, abs=0.01)
    assert migration.fakes == pytest.approx([FAKES / (EFFICIENCY + FAKES)] * 2, abs=0.01)
    assert migration.purity == pytest.approx([stays * EFFICIENCY / (EFFICIENCY + FAKES)] * 2, abs=0.01)
    assert migration.matrix == pytest.approx(EFFICIENCY * np.array([[stays, 1 - stays], [1 - stays, stays]]), abs=0.01)


def test_sparse_bins_stay_unless_merging_is_asked_for(ideal, rng):
    data, axis = events(1000, rng), hist.axis.Regular(10, 0, 5, name="x")
    kept, merged = (ideal.spectrum(data, axis, merge=merge, **QUICK) for merge in (False, True))
    assert len(kept.values) == 10
    assert "not Gaussian" in kept.notes[0]
    assert kept.statistical.min() >= 1
    with pytest.raises(pn.UserError, match="too sparse.*merge"):
        pn.spectrum_workspace(kept, {"all": pn.Prediction(data, "mu")})
    assert merged.hist().axes[0].edges.tolist() == [0, 0.5, 1, 1.5, 5]
    assert merged.is_gaussian
    assert "merged" in merged.notes[0]


def test_overflow_cut_function_and_two_axes(ideal, rng):
    data, edges = events(10_000, rng), [-1.0, 0.0, 1.0]
    axes = {
        "x": hist.axis.Variable(edges, name="x"),
        "both": (hist.axis.Variable(edges, name="x"), hist.axis.Variable([0, 0.5, 1], name="size")),
    }
    functions = {"size": lambda rows: abs(rows.x)}
    spectrum = ideal.spectrum(data, axes, cut="x < 2", overflow=True, functions=functions, **QUICK)
    parts = 10_000 * shares(edges=[-1, -0.5, 0, 0.5, 2])
    true = [parts[:2].sum(), parts[2:].sum(), parts[1], parts[0], parts[2], parts[3]]
    assert abs((spectrum.values - true) / spectrum.uncertainties).max() < 3
    assert spectrum.hist("both").values().sum(axis=1) == pytest.approx(spectrum.hist("x").values())
    assert spectrum.fold(data).truth == pytest.approx(true, rel=0.08)
    assert spectrum.fiducial.values == pytest.approx(
        10_000 * stats.norm.cdf(2), abs=3 * spectrum.fiducial.uncertainties[0]
    )


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ([0, 1, 2], {}, "as an axis"),
        (hist.axis.Variable([0, 1, np.inf], name="x"), {}, "finite.*overflow"),
        (hist.axis.Variable([0, 1], name="y"), {}, "Unknown.*'y'"),
        (hist.axis.Variable([0, 1], name="Sum$(x)"), {}, "event"),
        ((AXIS, exact.SIZE), {"merge": True}, "one axis"),
        (AXIS, {"draws": 3}, "even number"),
        ({}, {}, "at least one"),
    ],
)
def test_mistakes_are_named(ideal, rng, axes, options, message):
    with pytest.raises(pn.UserError, match=message):
        ideal.spectrum(events(100, rng), axes, **options)
