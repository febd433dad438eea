import hist
import numpy as np
import pyhf
import pytest
import spectra
import toys
from helpers import expected, histogram

import pyhf_neural as pn
from pyhf_neural.unfold.measurement.simulated import _between_processes

EDGES = [20, 28, 38, 50, 70, 100, 130, 160, 250]
AXIS = hist.axis.Variable(EDGES, name="pt")


def pseudo_data(rng, size=4000, mu=1.0):
    return toys.joined(
        toys.pairs(2 * rng.poisson(size / 2), rng), toys.pairs(2 * rng.poisson(mu * size / 40), rng, peak=150)
    )


@pytest.fixture(scope="module")
def predictions():
    rng = np.random.default_rng(1)
    return pn.Sample(toys.jets(200_000, rng), scale=4000 / 200_000), pn.Sample(
        toys.jets(20_000, rng, peak=150), scale=200 / 20_000
    )


@pytest.fixture(scope="module")
def data():
    return pseudo_data(np.random.default_rng(2))


@pytest.fixture(scope="module")
def spectrum(unfolder, data):
    return unfolder.spectrum(data, AXIS)


@pytest.mark.parametrize(
    "optimizer",
    [pn.NewtonOptimizer(), pyhf.optimize.minuit_optimizer()],
    ids=["ours", "stock"],
)
def test_channel_is_the_gaussian(spectrum, predictions, optimizer):
    mu, sigma, rise = spectra.direct(spectrum, *predictions)
    found = spectra.fitted(spectra.workspace_of(spectrum, *predictions), optimizer)
    assert found[0] == pytest.approx(mu, abs=0.02 * sigma)
    assert found[1:] == pytest.approx((sigma, rise), rel=0.01)


def test_pseudo_experiments(unfolder, rng):
    results = []
    for seed in range(16):
        templates = (toys.pairs(40_000, rng), 0.1), (toys.pairs(4000, rng, peak=150), 0.05)
        results.append(spectra.experiment(unfolder, pseudo_data(rng), *templates, EDGES, seed))
    summary = spectra.summary(results, 1)
    assert abs(summary["mean pull"]) < 0.65
    assert 0.55 < summary["width"] < 1.45
    # The detector-level Poisson fit takes a signal event's two jets as independent, which is up to sqrt(2) too good.
    assert 1 < summary["over reco's"] < 1.3


def test_covariance_matches_a_bootstrap_over_events(unfolder, data, spectrum, rng):
    found = unfolder.unfold(data, draws=16)
    event = np.unique(data["event"], return_inverse=True)[1][found["entry"]]
    replicas = [
        np.histogram(found["pt"], EDGES, weights=found["weight"] * rng.poisson(1, event.max() + 1)[event])[0]
        for _ in range(1000)
    ]
    counted = spectrum.sources["data"] + spectrum.sources["sampling"]
    scale = np.sqrt(np.outer(counted.diagonal(), counted.diagonal()))
    np.testing.assert_allclose(np.cov(np.array(replicas).T) / scale, counted / scale, atol=0.13)
    np.testing.assert_allclose(spectrum.values, np.histogram(found["pt"], EDGES, weights=found["weight"])[0], rtol=1e-3)
    np.testing.assert_allclose(spectrum.offset.sum(), len(spectrum.values) * 1.5, rtol=0.5)


def test_few_hundred_jets_get_honest_uncertainties(unfolder, rng):
    axis, pulls = hist.axis.Variable([20, 35, 55, 200], name="pt"), []
    truth = 300 * -np.diff(np.exp(-(axis.edges - 20) / 30))
    for _ in range(8):
        small = unfolder.spectrum(toys.pairs(rng.poisson(300), rng), axis)
        pulls.append((small.values - truth) / small.uncertainties)
    assert 0.55 < np.sqrt(np.mean(np.square(pulls))) < 1.35


def test_matrix_is_not_square_nor_transposed(unfolder, rng):
    data = toys.pairs(30_000, rng, peak=150)
    spectrum = unfolder.spectrum(
        data,
        hist.axis.Variable([120, 140, 150, 175], name="pt"),
        conditioning=unfolder.condition(toys.pairs(30_000, rng, slope=60)),
    )
    folded = spectrum.fold(data)
    assert spectrum.responses["spectrum"].marginal.shape[1] > 3
    assert abs(folded.truth / spectrum.values - 1).max() > 0.15
    np.testing.assert_allclose(folded.values, spectrum.values, rtol=0.07)


def test_new_prediction_from_the_stored_file(spectrum, rng, tmp_path):
    spectrum.save(tmp_path / "spectrum.json")
    stored, jets = pn.Spectrum.load(tmp_path / "spectrum.json"), toys.jets(50_000, rng, slope=50)
    np.testing.assert_array_equal(stored.fold(jets).values, spectrum.fold(jets).values)
    binned = stored.fold(hist.Hist(stored.truth_axis(), storage="weight").fill(jets["pt"]))
    np.testing.assert_allclose(binned.values, stored.fold(jets).values, rtol=0.02)
    np.testing.assert_allclose(binned.truth, np.histogram(jets["pt"], EDGES)[0])
    with pytest.raises(pn.UserError, match="too coarse"):
        stored.fold(hist.Hist(AXIS, storage="weight").fill(jets["pt"]))


def test_background_and_detector_variations(unfolder, rng):
    signal, background = toys.pairs(4000, rng, peak=120), toys.pairs(4000, rng)
    data = toys.joined(signal, background)
    axis, more = hist.axis.Variable([60, 100, 120, 140, 200], name="pt"), toys.pairs(20_000, rng)
    variations = {"scale": data | {"reco_pt": 1.03 * data["reco_pt"]}, "rate": (more, pn.Sample(more, scale=1.1))}
    spectrum = unfolder.spectrum(data, axis, background=[pn.Sample(more, scale=0.2)], variations=variations)
    statistical = np.sqrt(sum(spectrum.sources.values()).diagonal())
    assert (abs(spectrum.values - np.histogram(signal["truth_pt"], axis.edges)[0]) < 3 * statistical).all()
    assert spectrum.sources["background"][0, 0] > 0
    assert spectrum.shifts["scale"][1] < 0 < spectrum.shifts["scale"][3]
    np.testing.assert_allclose(spectrum.shifts["rate"], 0.1 * spectrum.values)
    workspace = pn.spectrum_workspace(spectrum, {"signal": pn.Prediction(signal, "mu")})
    assert pn.fit(workspace)["mu"].uncertainty == pytest.approx(0.1, abs=0.02)


def test_several_spectra_in_two_dimensions_and_per_event(unfolder, rng):
    data, truth = toys.pairs(20_000, rng), pn.Sample(toys.jets(200_000, rng), scale=0.1)
    axes = {
        "pt and eta": (hist.axis.Variable([20, 50, 1000], name="pt"), hist.axis.Variable([0, 1, 5], name="abs(eta)")),
        "phi": hist.axis.Regular(3, -np.pi, np.pi, name="phi"),
        "HT": hist.axis.Variable([60, 100, 150, 300], name="HT"),
        "mjj": hist.axis.Variable([30, 100, 300], name="mjj"),
    }
    spectrum = unfolder.spectrum(data, axes)
    assert spectrum.hist("pt and eta").values().shape == (2, 2)
    np.testing.assert_allclose(spectrum.values, spectrum.fold(data).truth, rtol=0.06)
    assert spectrum.correlation[spectrum.slices["pt and eta"], spectrum.slices["HT"]].max() > 0.2
    # Two spectra of all jets have the same total, so one bin is redundant.
    assert len(spectrum.encoding.bins) == len(spectrum.values) - 1
    result = pn.fit(pn.spectrum_workspace(spectrum, {"jets": pn.Prediction(truth, "mu")}))
    assert result["mu"].value == pytest.approx(1, abs=0.03)
    assert result.goodness_of_fit["p_value"] > 0.001
    normalised = spectrum.normalised()
    assert normalised.hist("phi").values().sum() == pytest.approx(1)
    np.testing.assert_allclose(normalised.covariance[:, normalised.slices["phi"]].sum(axis=1), 0, atol=1e-12)


def test_spread_between_processes(rng):
    noise, unfolded = 100.0 * np.eye(3), np.full((40, 3), 1000.0)
    alike = rng.normal(0, np.sqrt(100 / 40), (40, 3))
    assert np.trace(_between_processes(alike, unfolded, noise)) < 1e-5
    biases = rng.normal(0, 0.05, (40, 1))
    np.testing.assert_allclose(
        _between_processes(alike + biases * unfolded, unfolded, noise), (biases**2).mean(), rtol=0.05
    )


def test_sparse_bins_are_merged_or_refused(unfolder, data, predictions):
    fine = hist.axis.Regular(20, 20, 620, name="pt")
    merged = unfolder.spectrum(data, fine)
    assert merged.hist().axes[0].edges[[0, -1]].tolist() == [20, 620]
    assert merged.entries.min() >= 20
    assert "merged" in merged.notes[0]
    with pytest.raises(pn.UserError, match="too sparse.*pt"):
        spectra.workspace_of(unfolder.spectrum(data, (fine, hist.axis.Regular(2, -4, 4, name="eta"))), *predictions)


def test_predictions_keep_modifiers_and_channels_combine(spectrum, predictions, rng):
    background, signal = predictions
    harder = pn.Sample(toys.jets(100_000, rng, slope=31), scale=0.042)
    listed = {
        "b": pn.Prediction(background, normsys={"rate": (0.9, 1.1)}, variations={"slope": harder}),
        "s": pn.Prediction(signal, "mu"),
    }
    workspace = pn.spectrum_workspace(spectrum, listed)
    scale = spectrum.encoding.scale
    np.testing.assert_allclose(expected(workspace, slope=1, mu=0), scale * spectrum.fold(harder).values, rtol=1e-6)
    other = pn.build_workspace(
        {"SR": {"s": histogram([40.0, 10]), "b": histogram([50.0, 90])}}, normfactors={"s": "mu"}
    )
    errors = np.array([pn.fit(each)["mu"].uncertainty for each in (workspace, other)])
    assert pn.fit(pyhf.Workspace.combine(workspace, other))["mu"].uncertainty == pytest.approx(
        (errors**-2).sum() ** -0.5, rel=0.1
    )


def test_spectrum_as_modifiers(spectrum):
    simulated = spectrum.values * np.linspace(1.1, 0.9, 8)
    workspace = pn.build_workspace({"SR": {"jets": histogram(simulated)}}, normfactors={"jets": "mu"})
    where = {"name": "data", "channel": "SR", "sample": "jets"}
    shaped = pn.add_spectrum(workspace, spectrum, use="histosys", **where)
    np.testing.assert_allclose(expected(shaped, data=1), spectrum.values * simulated.sum() / spectrum.values.sum())
    driven = pn.add_spectrum(workspace, spectrum, **where)
    shifts = np.array([expected(driven, **{f"unfolding_data_{i}": 1}) for i in range(8)]) - spectrum.values
    np.testing.assert_allclose(shifts.T @ shifts, spectrum.covariance, atol=1e-6)
