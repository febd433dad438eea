"""Fits, intervals, impacts and yields, against closed forms and dense linear algebra on pyhf's own model.

Fits converge to 1e-6 in twice_nll and then take one more Newton step, so 1e-4 is a loose bound on their error.
"""

import json

import numpy as np
import pyhf
import pytest
import toys
from fitting.examples import counting, deviance, histosys, hostile, modifier, normsys, sample, workspace
from pytest import approx  # noqa: PT013
from scipy.optimize import brentq
from scipy.stats import chi2

import pyhf_neural as pn
from pyhf_neural.fitting import minimiser

WIDE = {"name": "mu", "bounds": [[-50, 50]]}


def additive(signal, background, observed, **shifts):
    """Linear systematics. With a million events a bin, this is a Gaussian model to a part in a thousand."""
    background = np.array(background, dtype=float, ndmin=1)
    modifiers = [histosys(name, (background - x).tolist(), (background + x).tolist()) for name, x in shifts.items()]
    return counting(signal, background, observed, *modifiers, parameters=[WIDE])


def test_counting_experiment_in_closed_form():
    inference = pn.Inference(counting(10, 100, 130))
    assert inference.fit()["mu"] == approx((3, np.sqrt(130) / 10), rel=1e-4)
    ends = [brentq(lambda mu: deviance(130, 100 + 10 * mu) - 1, 3, far) for far in (0, 9)]
    scan = inference.scan()
    assert scan.interval == approx(ends, rel=1e-4)
    assert scan.delta_twice_nll == approx(deviance(130, 100 + 10 * np.array(scan.values)), abs=1e-5)
    assert (scan.kind, inference.kind) == ("observed", "observed")


def test_statistics_and_systematics_apart():
    spec = additive(1000, 1e6, 1e6, a=2000, b=500)
    errors = pn.Inference(spec).scan().errors
    assert errors["statistical"] == approx([-1, 1], rel=1e-3)
    assert errors["systematic"] == approx([-np.hypot(2, 0.5), np.hypot(2, 0.5)], rel=1e-3)
    errors = pn.Inference(spec).intervals(statistical=["a"])["mu"]["errors"]
    assert (errors["statistical"][1], errors["systematic"][1]) == approx((np.hypot(1, 2), 0.5), rel=1e-3)


def test_ranking_and_groups_in_closed_form():
    inference = pn.Inference(counting(10, 100, 130, normsys("big", 0.1), normsys("small", 0.02)))
    big, small = inference.ranking().rows
    assert (big["parameter"], small["parameter"]) == ("big", "small")
    assert big["prefit"] == approx([1, -1], abs=1e-4)
    # The slope of a normsys at 0 is within 0.3% of its variation.
    groups = {"mine": 1, "other systematics": 0.2, "data statistics and free factors": np.sqrt(1.3)}
    assert inference.impacts({"mine": ["b*"]}).groups == approx(groups, rel=3e-3)


def test_ranking_folds_groups_and_per_bin_parameters():
    spec = additive(1000, 1e6, 1e6, unfolding_1=2000, unfolding_2=500, other=300)
    spec["channels"][0]["samples"][1]["modifiers"].append(modifier("stat", "staterror", [700]))
    assert len(pn.Inference(spec).ranking().rows) == 4
    ranking = pn.Inference(spec).ranking(per_bin=False, fold={"unfolding": ["unfolding_*"]})
    assert [row["parameter"] for row in ranking.rows] == ["other"]
    folded = {row["group"]: (row["parameters"], row["impact"]) for row in ranking.folded}
    assert folded == {"unfolding": approx((2, np.hypot(2, 0.5)), rel=1e-4), "MC statistics": approx((1, 0.7), rel=1e-4)}


def test_refits_that_share_a_curvature_equal_fits_from_scratch(rng):
    spec = toys.workspace(rng, bins=4, systematics=3)
    spec["measurements"][0]["config"]["parameters"].append(WIDE)
    inference = pn.Inference(spec)
    best = inference.fit()["mu"]
    for row in (row for row in inference.ranking().rows if row["parameter"].startswith("syst")):
        for stage, step in (("prefit", 1), ("postfit", row["uncertainty"])):
            for side, shift in zip((-1, 1), row[stage], strict=True):
                fixed = {"name": row["parameter"], "fixed": True, "inits": [row["value"] + side * step]}
                config = {"poi": "mu", "parameters": [*spec["measurements"][0]["config"]["parameters"], fixed]}
                alone = pn.fit(spec | {"measurements": [{"name": "m", "config": config}]})["mu"].value
                # An edm of 1e-6 is 1e-3 sigma.
                assert shift == approx(alone - best.value, abs=1e-3 * best.uncertainty)


def test_a_step_cut_by_a_bound_is_said():
    spec = counting(10, 100, 130, normsys("rate", 0.1), parameters=[{"name": "rate", "bounds": [[-0.5, 5]]}])
    assert "'rate' can move only 0.5 sigma" in pn.Inference(spec).ranking().notes[0]


def test_global_impacts_are_those_of_generalised_least_squares():
    signal, shifts = np.array([1000, 200]), {"a": np.array([2000, 1500]), "b": np.array([500, -800])}
    result = pn.Inference(additive(signal, [1e6, 1e6], [1e6, 1e6], **shifts)).global_impacts({"first": ["a"]})
    inverse = np.linalg.inv(1e6 * np.eye(2) + sum(np.outer(each, each) for each in shifts.values()))
    weights = inverse @ signal / (signal @ inverse @ signal)
    for row in result.rows:
        assert row["shifts"] == approx(weights @ shifts[row["parameter"]] * np.array([1, -1]), rel=3e-3)
    sizes = [abs(weights @ shifts["a"]), abs(weights @ shifts["b"]), 1e3 * np.linalg.norm(weights)]
    assert list(result.groups.values()) == approx(sizes, rel=1e-4)
    assert np.linalg.norm(sizes) == approx(result.total, rel=1e-4)


@pytest.mark.parametrize("kind", ["staterror", "shapesys"])
def test_global_impact_of_mc_statistics(kind):
    result = pn.Inference(counting(10, 100, 130, modifier("mc", kind, [5]))).global_impacts()
    assert (*result.rows[0]["shifts"], result.groups["MC statistics"]) == approx((0.5, -0.5, 0.5), rel=1e-3)


def test_two_parameters_of_interest():
    first, second = np.array([30.0, 10]), np.array([15.0, 40])
    samples = [sample(name, x.tolist(), modifier(name, "normfactor")) for name, x in (("mu", first), ("nu", second))]
    data = 20 + 2 * first + 1.5 * second
    inference = pn.Inference(workspace({"SR": (data.tolist(), *samples, sample("b", [20, 20]))}, poi="mu nu"))
    contour, intervals = inference.contour("mu", "nu"), inference.intervals(confidence=chi2.cdf(chi2.ppf(0.95, 2), 1))
    assert contour.best == approx([2, 1.5])
    rise = deviance(data, 20 + contour.x[3] * first + contour.y[7] * second).sum()
    assert contour.delta_twice_nll[7][3] == approx(rise, abs=1e-5)
    for confidence, (line,) in zip(contour.confidences, contour.lines, strict=True):
        rises = [deviance(data, 20 + mu * first + nu * second).sum() for mu, nu in line]
        assert rises == approx([chi2.ppf(confidence, 2)] * len(line), rel=1e-3)
    # The widest line touches the ends of each parameter's own interval, to the square of its points' spacing.
    for name, values in zip(("mu", "nu"), np.transpose(contour.lines[1][0]), strict=True):
        assert intervals[name]["interval"] == approx([values.min(), values.max()], abs=0.01)


def test_covariance_and_yields_equal_dense_algebra_on_pyhfs_model(rng):
    spec = toys.workspace(rng, channels=3)
    spec["measurements"][0]["config"]["parameters"].append(WIDE)
    inference = pn.Inference(spec)
    result, model, yields = inference.fit(), inference.model, inference.yields().channels
    assert result.names == model.config.par_names
    batch = pyhf.Model(model.spec, batch_size=len(result.names), validate=False)
    data, steps = inference.workspace.data(model), np.diag(1e-3 * result.uncertainties)

    def slope(x):
        return (batch.logpdf(x - steps, data) - batch.logpdf(x + steps, data)) / steps.diagonal()

    hessian = [(slope(result.values + step) - slope(result.values - step)) / (2 * step.sum()) for step in steps]
    covariance, scale = 2 * np.linalg.inv(hessian), np.outer(result.uncertainties, result.uncertainties)
    # Second differences over 1e-3 sigma round to about 1e-6, and the inversion magnifies that.
    np.testing.assert_allclose(result.covariance / scale, covariance / scale, atol=1e-4)
    up, down = (batch.main_model.expected_data(result.values + x, return_by_sample=True) for x in (steps, -steps))
    slopes = (up - down) / (2 * steps.diagonal()[:, None, None])

    def error(gradients):
        return np.sqrt(np.einsum("i...,ij,j...->...", gradients, covariance, gradients))

    for name, bins in model.config.channel_slices.items():
        after, part = yields[name]["postfit"], slopes[..., bins]
        assert after["total"] == approx(model.expected_actualdata(result.values)[bins])
        assert after["uncertainty"] == approx(error(part.sum(axis=1)), rel=1e-4)
        assert after["sum_uncertainty"] == approx(error(part.sum(axis=(1, 2))), rel=1e-4)
        assert list(after["sample_uncertainties"].values()) == approx(error(part.sum(axis=2)), rel=1e-4)
    stored = result.to_json()["correlation"]
    assert stored["names"] == ["syst_0", "syst_1", "lumi", "mu", "syst_2"]
    np.testing.assert_allclose(stored["matrix"], (covariance / scale)[:5, :5], atol=1e-4)


def test_prefit_uncertainties():
    modifiers = histosys("shape", [97, 46], [103, 54]), modifier("stat", "staterror", [4, 3])
    before = pn.Inference(counting([1, 1], [100, 50], [90, 60], *modifiers)).yields().channels["SR"]["prefit"]
    assert (*before["uncertainty"], before["sum_uncertainty"]) == approx((5, 5, np.hypot(7, 5)))


def test_validation_channels_are_shown_and_not_fitted():
    factor = modifier("norm", "normfactor")
    channels = {
        "CR": ([1210], sample("top", [1000], factor)),
        "SR": ([150], sample("signal", [10], modifier("mu", "normfactor")), sample("top", [100], factor)),
    }
    extra = {"VR": ([9999], sample("top", [500], factor, modifier("stat_VR", "staterror", [10])))}
    inference, plain = pn.Inference(workspace(channels | extra), validation=["VR"]), pn.Inference(workspace(channels))
    result = inference.fit()
    assert (result.names, result.goodness_of_fit["ndf"]) == (plain.fit().names, 0)
    assert (result.twice_nll, inference.limit().observed) == approx((plain.fit().twice_nll, plain.limit().observed))
    shown = inference.yields().channels["VR"]
    assert (shown["data"], shown["validation"], shown["postfit"]["total"]) == ([9999], True, approx([605]))
    assert shown["postfit"]["uncertainty"] == approx([605 * np.sqrt(1 / 1210 + 0.02**2)], rel=1e-4)


def test_ending_on_a_bound_is_said(caplog):
    inference = pn.Inference(counting(10, 100, 600))
    assert "'mu' ends on its bound, 10" in inference.fit().notes[0]
    assert "ends on its bound" in caplog.text
    assert inference.scan().at_bound == [False, True]


@pytest.mark.parametrize("signal", [4, 1e-9])
def test_no_events_give_the_profiles_width(signal):
    unbounded = {"name": "mu", "bounds": [[0, 1e12]]}
    inference = pn.Inference(counting(signal, 3, 0, normsys("rate", 0.1), parameters=[unbounded]))
    # twice_nll rises as 2 * mu * signal.
    assert inference.fit()["mu"] == approx((0, 0.5 / signal), rel=1e-4)
    assert inference.impacts().groups["data statistics and free factors"] == approx(0.5 / signal, rel=1e-4)


def test_a_slope_too_gentle_for_the_tolerance_still_ends_on_its_bound():
    assert pn.fit(counting(1e-18, 0.5, 0, normsys("rate", 0.1)))["mu"].value == 0


def test_free_factors_of_empty_bins():
    result = pn.fit(workspace({"CR": ([0, 9], sample("b", [4, 3], modifier("free", "shapefactor")))}, poi=""))
    assert (*result["free[0]"], *result["free[1]"]) == approx((0, 1 / 8, 3, 1), rel=1e-4)


def test_flat_direction_is_named():
    with pytest.raises(pn.UserError, match="don't determine 'norm', 'mu'"):
        pn.fit(counting(10, 100, 130, modifier("norm", "normfactor")))


def test_factor_of_an_empty_sample():
    spec = counting(10, 100, 130)
    spec["channels"][0]["samples"].append(sample("empty", [0], modifier("idle", "normfactor")))
    result = pn.fit(spec)
    assert result["mu"] == approx((3, np.sqrt(130) / 10), rel=1e-4)
    assert "'idle' has no effect" in result.notes[0]


def test_goodness_of_fit():
    result = pn.fit(counting([10, 0, 0], [100, 50, 20], [130, 60, 12])).goodness_of_fit
    right = deviance(60, 50) + deviance(12, 20)
    assert result == approx({"chi2": right, "ndf": 2, "p_value": chi2.sf(right, 2)})


def test_a_negative_yield_is_said_and_has_no_p_value():
    result = pn.fit(counting([5, 0, 0], [50, -2, 9], [55, 0, 9]))
    assert (result.notes, result.goodness_of_fit["p_value"]) == (
        ["The best fit expects -2 events in bin 1 of channel 'SR'."],
        None,
    )


@pytest.mark.parametrize(
    ("spec", "mu"),
    [
        (counting([-20, 5], [15, 30], [13, 30.5]), 0.1),
        (counting(-300, 100, 40, normsys("rate", 0.1), parameters=[{"name": "mu", "inits": [9]}]), 0.2),
        (counting(1, 1, 1e9, parameters=[{"name": "mu", "bounds": [[0, 1e12]]}]), 1e9 - 1),
        (counting(1e9, 1, 3), 2e-9),
    ],
    ids=["negative start", "signal lowers the yield", "far below the data", "far above the data"],
)
def test_fits_arrive(spec, mu):
    assert pn.fit(spec)["mu"].value == approx(mu, rel=1e-4)


def test_a_fit_that_presses_a_nearly_empty_bin_against_zero():
    # The first bin pulls with a force of thousands, and the second ends the way at alpha = 1.
    shape = histosys("a", [9000, 2e-6], [11000, 0])
    spec = workspace({"SR": ([20000, 1e-6], sample("b", [10000, 1e-6], shape))}, poi="a")
    assert pn.fit(spec)["a"].value == approx(1, abs=1e-5)


def test_a_narrow_curved_valley():
    # 6e8 events fix the product of four factors, and only their constraints choose among its solutions.
    ensemble = pn.Inference(hostile(82)).toys(20)
    assert ensemble.pulls.mean() == approx(0, abs=3 / np.sqrt(20))


def test_a_refit_that_finds_a_deeper_minimum_replaces_the_best_fit(monkeypatch):
    monkeypatch.setattr(minimiser, "deepen", lambda *arguments: None)
    shape = histosys("a", [108, 97], [109, 103])
    inference = pn.Inference(
        workspace({"SR": ([125, 92], sample("b", [100, 100], shape))}, {"name": "a", "inits": [1]})
    )
    first = inference.fit()
    assert first["a"].value > 0 > inference.scan("a", confidence=0.999).best
    assert inference.fit().twice_nll < first.twice_nll - 0.1


def test_toys_have_unit_pulls(rng):
    spec = toys.workspace(rng, bins=6, every_type=False)
    inference, count = pn.Inference(spec), 1500
    ensemble = inference.toys(count, mu=2)
    # Three standard errors of a mean, and of a width.
    assert ensemble.pulls.mean() == approx(0, abs=3 / np.sqrt(count))
    assert ensemble.pulls.std() == approx(1, abs=3 / np.sqrt(2 * count))
    assert inference.toys(30, mu=2).values == approx(ensemble.values[:30], rel=1e-9)


def test_toys_without_events_are_kept():
    ensemble = pn.Inference(counting(1, 0.5, 1.5)).toys(1000)
    # Without events, twice_nll rises as 2 * mu.
    empty = np.array(ensemble.uncertainties)[np.array(ensemble.values) == 0]
    assert (len(ensemble.values), *empty) == approx((1000, *[0.5] * len(empty)), rel=1e-4)
    assert len(empty) == approx(1000 * np.exp(-1.5), abs=3 * np.sqrt(1000 * 0.22 * 0.78))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"modifiers": [modifier("mu", "normsys", {"lo": 0.9, "hi": 1.1})]},
            "'mu' names both a normfactor and a normsys",
        ),
        ({"modifiers": [modifier("lumi", "lumi")]}, "'lumi' parameter lacks auxdata, bounds, inits, sigmas"),
        ({"parameters": [{"name": "mu", "inits": [20]}]}, "'mu' starts outside its bounds"),
        ({"parameters": [{"name": "mu", "inits": [1, 2]}]}, "gives 'mu' 2 inits"),
        ({"parameters": [{"name": "mu", "sigmas": [1]}]}, "which a normfactor does not use"),
        ({"parameters": [WIDE, WIDE]}, "configures 'mu' twice"),
        ({"parameters": [{"name": "mu", "fixed": True}]}, "'mu' is fixed"),
    ],
)
def test_bad_models_are_refused(change, message):
    spec = counting(10, 100, 130, *change.get("modifiers", ()), parameters=change.get("parameters", ()))
    with pytest.raises(pn.UserError, match=message):
        pn.Inference(spec).ranking()


def test_a_shapefactor_shared_by_channels_of_different_sizes():
    free = modifier("free", "shapefactor")
    spec = workspace({"A": ([5, 5], sample("b", [5, 5], free)), "B": ([5], sample("b", [5], free))}, poi="")
    with pytest.raises(pn.UserError, match="'free' is shared by channels with different numbers of bins"):
        pn.fit(spec)


def test_a_background_only_workspace():
    inference = pn.Inference(workspace({"CR": ([110], sample("b", [100], modifier("norm", "normfactor")))}, poi="nrom"))
    assert (inference.fit().poi, inference.fit()["norm"].value) == (None, approx(1.1))
    with pytest.raises(pn.UserError, match="'nrom'.*Did you mean 'norm'"):
        inference.limit()


def test_many_bins_need_no_dense_matrix(tmp_path):
    import tracemalloc

    bins, signal, background, error = 10_000, 0.5, 100.0, 5.0
    spec = counting(
        *np.outer([signal, background, signal + background], np.ones(bins)),
        modifier("stat", "staterror", [error] * bins),
    )
    tracemalloc.start()
    try:
        inference = pn.Inference(spec)
        results = [inference.fit(), inference.yields(), inference.ranking(), inference.global_impacts()]
        for result in results:
            result.save(tmp_path / "result.json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The dense covariance alone would take 800 MB.
    assert peak < 80e6
    assert results[0]["mu"] == approx((1, np.sqrt((signal + background + error**2) / bins) / signal), rel=1e-4)
    assert results[2].folded[0]["impact"] == approx(error / np.sqrt(bins) / signal, rel=1e-4)
    assert len(str(results[0]).splitlines()) < 10


def test_the_new_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = counting([10, 0], [100, 400], [130, 400], modifier("norm", "normfactor"), normsys("rate", 0.1))
    spec["channels"][0]["samples"][0]["modifiers"].append(normsys("theory", 0.1))
    (tmp_path / "w.json").write_text(json.dumps(spec))
    inference = pn.Inference(spec)
    for arguments, result in (
        (
            ["intervals", "w.json", "--parameter", "norm", "--confidence", 0.9],
            inference.intervals(["norm"], confidence=0.9),
        ),
        (["contour", "w.json", "mu", "norm", "--confidence", 0.9], inference.contour("mu", "norm", confidences=[0.9])),
        (["global-impacts", "w.json", "--group", "T", "the*"], inference.global_impacts({"T": ["the*"]})),
        (["ranking", "w.json", "--fold", "T", "the*"], inference.ranking(fold={"T": ["the*"]})),
    ):
        assert str(result) in cli(*arguments, "-o", "result.json")
        assert json.loads((tmp_path / "result.json").read_text()) == json.loads(json.dumps(result.to_json()))
    assert "is an input" in cli("fit", f"file://{tmp_path}/w.json", "-o", "w.json", code=1)
