"""Predictions in every form: their chi2, their channel, and grids of them."""

import babyyoda
import hist
import numpy as np
import pyhf
import pytest
import uproot
from helpers import expected, histogram
from measurement.exact import AXIS, EDGES, changed, events, shares
from scipy.optimize import minimize

import pyhf_neural as pn


@pytest.fixture(scope="module")
def one(measured):
    return measured.only("x")


def exact_histogram(values, edges=EDGES, variances=0.0):
    result = hist.Hist(hist.axis.Variable(edges), storage="weight")
    result[...] = np.column_stack([values, variances + 0 * np.asarray(values)])
    return result


def test_chi2_by_hand(one):
    theory, variances = 4000 * shares(0.3), 100.0
    other = exact_histogram(1.1 * theory - 50)
    prediction = pn.Prediction(exact_histogram(theory, variances=variances), None, {"a": (0.97, 1.03)}, {"b": other})
    covariance = (
        one.covariance + variances * np.eye(5) + sum(np.outer(s, s) for s in (0.03 * theory, 0.1 * theory - 50))
    )
    found, residual = one.compare(prediction).overall, one.values - theory
    assert (found.chi2, found.ndf) == (pytest.approx(residual @ np.linalg.solve(covariance, residual)), 5)
    assert found.p_value > 0.01


def test_chi2_is_the_same_in_any_units_and_form(one, theory, tmp_path):
    true = events(100_000, np.random.default_rng(2), 0.3)["true_x"][:100_000]
    counts = hist.Hist(hist.axis.Regular(40, -2, 2), storage="weight").fill(true, weight=0.04)
    density = exact_histogram(one.fold(theory).truth / 50 / np.diff(EDGES))
    density.view().variance = 0.04 * one.fold(theory).truth / (50 * np.diff(EDGES)) ** 2
    with uproot.recreate(tmp_path / "theory.root") as file:
        file["folder/x"] = counts
    rivet = babyyoda.grogu.Histo1D(EDGES.tolist())
    for each, total, squares in zip(
        rivet.bins(), *(np.histogram(true, EDGES)[0] * k for k in (8e-4, 64e-8)), strict=True
    ):
        each.d_sumw, each.d_sumw2 = total, squares
    rivet.d_key = rivet.d_annotations["Path"] = "/MINE/x"
    babyyoda.write_grogu([rivet], str(tmp_path / "theory.yoda"))
    forms = [
        one.compare(counts),
        one.compare({"x": pn.read_histogram(tmp_path / "theory.root", "folder/x")}),
        one.compare(pn.Binned(pn.read_histogram(tmp_path / "theory.yoda", "/MINE/x"), scale=50)),
        one.compare(pn.Binned(density, scale=50, density=True)),
        one.cross_section(50).compare(density),
        one.cross_section(50).compare(theory),
    ]
    # One row in single precision may change its bin.
    assert [each.overall.chi2 for each in forms] == pytest.approx([one.compare(theory).overall.chi2] * 6, rel=5e-3)
    with pytest.raises(pn.UserError, match="Did you mean '/MINE/x'"):
        pn.read_histogram(tmp_path / "theory.yoda", "/MINE/y")


def test_normalised_chi2_ignores_the_rate_and_loses_a_degree_of_freedom(measured, theory):
    low, high = (measured.normalised().compare(theory.scaled(k)) for k in (1, 3))
    assert low.spectra["x"] == pytest.approx(high.spectra["x"])
    assert (low.spectra["x"].ndf, low.spectra["size"].ndf) == (4, 2)
    assert measured.compare(theory.scaled(3)).overall.p_value < 1e-10


def test_source_shared_with_the_prediction_cancels(one):
    theory = 4000 * shares(0.3)
    shift = one.variations["rate"]
    same = {"rate": (exact_histogram(theory + shift.down), exact_histogram(theory + shift.up))}
    residual, rest = one.values - theory, one.covariance - shift.covariance
    found = one.compare(pn.Prediction(exact_histogram(theory), variations=same)).overall.chi2
    assert found == pytest.approx(residual @ np.linalg.solve(rest, residual))


def test_overflow_of_a_histogram_joins_the_last_bin(ideal, rng):
    data = events(3000, rng)
    spectrum = ideal.spectrum(data, hist.axis.Variable([-1, 0, 0.5], name="x"), overflow=True, validate=False)
    filled = hist.Hist(hist.axis.Regular(4, -1, 1), storage="weight").fill(data["true_x"][:3000])
    assert spectrum.compare(filled).values == pytest.approx(np.histogram(data["true_x"], [-1, 0, 99])[0])


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        (exact_histogram([1.0, 2.0], [-2, 0, 2]), "no edge at -1"),
        (hist.Hist(hist.axis.Variable(EDGES)).fill([0.0], weight=2), "no variances"),
        (exact_histogram([1, 2, np.nan, 4, 5]), "NaN"),
        ({"y": exact_histogram(np.ones(5))}, "Unknown spectrum 'y'"),
    ],
)
def test_bad_histograms_are_refused(one, prediction, message):
    with pytest.raises(pn.UserError, match=message):
        one.compare(prediction)


def test_fine_histogram_folds_like_events(one, rng):
    true = events(100_000, rng, 0.5)["true_x"][:100_000]
    binned, unbinned = one.fold(hist.Hist(one.truth_axis(), storage="weight").fill(true)), one.fold({"true_x": true})
    assert not binned.coarse
    assert binned.values == pytest.approx(unbinned.values, rel=1e-3)
    assert binned.covariance == pytest.approx(unbinned.covariance, rel=1e-2, abs=1)


def gaussian(spectrum, folded, covariance):
    """mu and its uncertainty from the multivariate Gaussian itself."""

    def chi2(mu):
        gap = spectrum.values + spectrum.offset - mu[0] * folded.values
        return gap @ np.linalg.solve(covariance + mu[0] ** 2 * folded.covariance, gap)

    mu = minimize(chi2, [1.0], method="Nelder-Mead", tol=1e-9).x
    return mu[0], np.sqrt(2e-6 / (chi2(mu + 1e-3) + chi2(mu - 1e-3) - 2 * chi2(mu)))


def test_channel_is_the_gaussian(ideal, rng, theory):
    data = pn.Sample(events(4000, rng, 0.3))
    spectrum = ideal.spectrum(
        data, AXIS, variations={"scale": data.substituted({"reco_x": "reco_x + 0.05"})}, validate=False
    )
    workspace = pn.spectrum_workspace(spectrum, {"all": pn.Prediction(theory, "mu")})
    mu, sigma = gaussian(spectrum, spectrum.fold(theory), spectrum.fit_covariance)
    # The Poisson term is at most 1/15 of the variance, and differs from a Gaussian by a few percent of that.
    assert pn.fit(workspace)["mu"] == pytest.approx((mu, sigma), abs=0.01 * sigma)
    pyhf.set_backend("numpy", "minuit")
    model = workspace.model()
    assert pyhf.infer.mle.fit(workspace.data(model), model)[model.config.poi_index] == pytest.approx(
        mu, abs=0.05 * sigma
    )


def test_prediction_in_the_published_bins_brings_in_the_priors_uncertainty(ideal, rng):
    unsure = changed(ideal, unresolved=3.0)
    spectrum, theory = unsure.spectrum(events(4000, rng), AXIS, validate=False), exact_histogram(4000 * shares())
    found = pn.fit(pn.spectrum_workspace(spectrum, {"all": pn.Prediction(theory, "mu")}))["mu"]
    with_prior, without = (
        gaussian(spectrum, spectrum.fold(theory), c) for c in (spectrum.covariance, spectrum.fit_covariance)
    )
    assert found == pytest.approx(with_prior, abs=0.01 * found.uncertainty)
    assert found != pytest.approx(without, abs=0.01 * found.uncertainty)


def test_channel_moves_as_the_data_would(one, theory):
    workspace = pn.spectrum_workspace(one, {"all": pn.Prediction(theory, "mu")}, luminosity_uncertainty=0.1)
    scale, nominal = one.encoding.scale, expected(workspace)
    assert expected(workspace, scale=1) - nominal == pytest.approx(scale * one.variations["scale"].up)
    assert expected(workspace, rate=-1) - nominal == pytest.approx(scale * one.variations["rate"].down)
    both = one.fold(theory).values + one.subtracted
    assert expected(workspace, lumi=1.1) - nominal == pytest.approx(0.1 * scale * both)


def test_region_constrains_a_shared_source(one, theory):
    channel = pn.spectrum_workspace(one, {"all": pn.Prediction(theory, "mu")})
    region = pn.build_workspace(
        {"CR": {"all": histogram([1.0]), "other": histogram([1e5], [1.0])}},
        normfactors={"all": "mu"},
        normsys={"other": {"rate": (0.9, 1.15)}},
        data={"CR": [115_001]},
    )
    alone, combined = pn.fit(channel), pn.fit(pyhf.Workspace.combine(channel, region))
    assert combined["rate"].value == pytest.approx(1, abs=0.02)
    assert combined["mu"].uncertainty < 0.85 * alone["mu"].uncertainty
    assert combined["mu"].value < alone["mu"].value


def test_variation_of_a_prediction(one, theory, rng):
    harder = pn.Sample(events(50_000, rng, 0.35), scale=0.082)
    workspace = pn.spectrum_workspace(one, {"all": pn.Prediction(theory, "mu", variations={"slope": harder})})
    gained = expected(workspace, slope=1) - expected(workspace)
    assert gained == pytest.approx(one.encoding.scale * (one.fold(harder).values - one.fold(theory).values), rel=1e-5)


def test_spectrum_as_modifiers(one):
    simulated = one.values * np.linspace(1.1, 0.9, 5)
    workspace = pn.build_workspace({"SR": {"jets": histogram(simulated)}}, normfactors={"jets": "mu"})
    where = {"name": "data", "channel": "SR", "sample": "jets"}
    shaped = pn.add_spectrum(workspace, one, use="histosys", **where)
    assert expected(shaped, data=1) == pytest.approx(one.values * simulated.sum() / one.values.sum())
    driven = pn.add_spectrum(workspace, one, **where)
    shifts = np.array([expected(driven, **{f"unfolding_data_{i}": 1}) for i in range(5)]) - one.values
    assert shifts.T @ shifts == pytest.approx(one.covariance, abs=1e-6)


@pytest.fixture(scope="module")
def plain(ideal):
    return ideal.spectrum(events(4000, np.random.default_rng(3), 0.3), AXIS, validate=False)


def on_truth_axis(spectrum, mean):
    axis = spectrum.truth_axis()
    result = hist.Hist(axis, storage="weight")
    result.view(flow=True).value = 4000 * shares(mean, edges=[-np.inf, *axis.edges, np.inf])
    return result


def test_grid_of_points_measures_the_mean(plain):
    points = {mean: on_truth_axis(plain, mean) for mean in (0.1, 0.2, 0.3, 0.4, 0.5)}
    result = pn.fit_grid(plain, pn.PredictionGrid.points("the mean", points, normfactor="rate"))
    ((low, high),) = result.intervals["68%"]
    # The mean of 3,600 reco rows, which five bins and the simulation's noise know about 10% less well.
    assert (high - low) / 2 == pytest.approx(1.1 * 1.25**0.5 / 60, rel=0.12)
    assert result.best == pytest.approx(0.3, abs=1.5 * (high - low))
    patchset, rises = pyhf.PatchSet(result.patchset), []
    for name in ("the_mean_0p3", "the_mean_0p4"):
        rises.append(pn.fit(patchset.apply(pyhf.Workspace(result.workspace), name)).twice_nll)
    assert rises[1] - rises[0] == pytest.approx(
        np.diff(np.interp([0.3, 0.4], result.values, result.delta_chi2)), abs=1e-4
    )


def test_quadratic_coupling_has_two_solutions(plain):
    """The prediction is 0.6 + 0.2 c + 0.2 c^2 times the truth: right at c = 1 and at c = -2."""
    truth = on_truth_axis(plain, 0.3)
    terms = [pn.Binned(truth, scale) for scale in (0.6, 0.2, 0.2)]
    result = pn.fit_grid(plain, pn.PredictionGrid.coupling("c", *terms, values=[-3, 0, 1.04]))
    mu, sigma = gaussian(plain, plain.fold(truth), plain.fit_covariance)
    roots = np.sort(np.concatenate([np.roots([0.2, 0.2, 0.6 - mu - step]) for step in (sigma, -sigma)]))
    assert result.intervals["68%"][0] == pytest.approx(roots[:2], abs=1e-3)
    assert result.intervals["68%"][1][0] == pytest.approx(roots[2], abs=1e-3)
    assert result.intervals["95%"][1][1] is None


def test_grid_that_is_too_coarse_is_refused(plain):
    points = {mean: on_truth_axis(plain, mean) for mean in (-2, -0.5, 1, 2.5)}
    with pytest.raises(pn.UserError, match="too coarse"):
        pn.fit_grid(plain, pn.PredictionGrid.points("mean", points))
