"""CLs, limits and significances, against closed forms, stock pyhf and exact Poisson sums."""

import json

import numpy as np
import pyhf
import pytest
from fitting.examples import counting, deviance, histosys, hostile, modifier, normsys, sample, workspace
from pytest import approx  # noqa: PT013
from scipy.optimize import brentq
from scipy.stats import norm, poisson

import pyhf_neural as pn

RATE = normsys("rate", 0.1)


def formula(signal, background, n):
    """CLs of a counting experiment, by equations 65 to 67 of arXiv:1007.1727."""
    q = (deviance(n, signal + background) - deviance(n, max(n, background))) * (n < signal + background)
    asimov = deviance(background, signal + background)
    t = np.sqrt(q) - np.sqrt(asimov) if q <= asimov else (q - asimov) / (2 * np.sqrt(asimov))
    return np.exp(norm.logsf(t + np.sqrt(asimov)) - norm.logsf(t))


@pytest.mark.parametrize("n", [0, 70, 100, 125, 400])
def test_counting_experiment_in_closed_form(n):
    inference = pn.Inference(counting(2, 100, n))
    assert inference.cls(9).observed == approx(formula(18, 100, n), rel=1e-5)
    limit = inference.limit(0.9)
    assert limit.observed == approx(brentq(lambda mu: formula(2 * mu, 100, n) - 0.1, 1e-3, 1e3), rel=1e-5)
    for sigma, mu in zip(range(-2, 3), limit.expected, strict=True):
        assert np.sqrt(deviance(100, 100 + 2 * mu)) == approx(norm.isf(0.1 * norm.cdf(sigma)) + sigma, rel=1e-5)
    assert limit.scan["observed"] == approx([formula(2 * mu, 100, n) for mu in limit.scan["values"]], rel=1e-4)
    assert limit.reliable


def test_cls_and_limit_match_stock_pyhf():
    shape = histosys("shape", [95, 42], [107, 37])
    spec = counting([1, 3], [100, 40], [95, 49], RATE, shape, modifier("mc", "shapesys", [8, 5]))
    inference = pn.Inference(spec)
    limit, model = inference.limit(), inference.model
    bounds = model.config.suggested_bounds()
    bounds[model.config.poi_index] = (0, 200)
    pyhf.set_backend("numpy", pyhf.optimize.minuit_optimizer(tolerance=1e-3))
    data = inference.workspace.data(model)
    observed, band = pyhf.infer.hypotest(limit.observed, data, model, par_bounds=bounds, return_expected_set=True)
    # MINUIT's own tolerance leaves about 1e-5 in each test statistic.
    assert (observed, *band) == approx((0.05, *inference.cls(limit.observed).expected), rel=1e-4)
    p_value = pyhf.infer.hypotest(0, data, model, par_bounds=bounds, test_stat="q0")
    assert inference.significance().observed_p_value == approx(p_value, rel=1e-4)


def test_significance_ignores_the_pois_bound_and_fixed_flag():
    result = pn.Inference(counting(4.5, 100, 180, parameters=[{"name": "mu", "fixed": True}])).significance()
    assert (result.observed, result.expected) == approx(np.sqrt([deviance(180, 100), deviance(104.5, 100)]), rel=1e-5)
    assert pn.Inference(counting(4.5, 100, 80)).significance().observed == 0


def test_limits_ignore_the_pois_bounds_and_fixed_flag():
    plain = pn.Inference(counting(2, 100, 90, RATE)).limit()
    for setting in ({"fixed": True}, {"bounds": [[-40, 2]]}, {"bounds": [[0.5, 1]]}):
        other = pn.Inference(counting(2, 100, 90, RATE, parameters=[{"name": "mu"} | setting])).limit()
        assert (other.observed, *other.expected) == approx((plain.observed, *plain.expected))


def test_extreme_signals_and_deficits():
    assert pn.Inference(counting(1e-12, 5000, 4900, RATE)).cls().observed == approx(1, abs=1e-6)
    assert pn.Inference(counting(0.5, 1e8, 0)).cls().observed == approx(np.exp(-0.5), rel=1e-4)
    assert pn.Inference(counting(1e5, 10, 10)).cls().observed == 0


def test_a_signal_that_lowers_the_yield():
    # The data are impossible from mu = 5 on.
    inference = pn.Inference(counting(-20, 100, 100))
    assert deviance(100, 100 - 20 * inference.limit().observed) == approx(norm.isf(0.025) ** 2, rel=1e-4)
    assert inference.cls(6).observed == 0


def test_test_statistics_keep_yields_positive():
    # The background is 4 + 3 alpha. pyhf's likelihood takes it to -5 events, from which no Asimov data can be made.
    inference = pn.Inference(counting(1, 4, 0, histosys("shape", [1], [7])))
    assert inference.fit().notes[-1].startswith("The best fit expects -5 events")
    # Held at a total of 0, the data have alpha = -(4 + s) / 3, and the Asimov data are the same with alpha measured
    # at -4 / 3.
    q, asimov = (6 / 3) ** 2 - (4 / 3) ** 2, (2 / 3) ** 2
    t = (q - asimov) / (2 * np.sqrt(asimov))
    assert inference.cls(2).observed == approx(norm.sf(t + np.sqrt(asimov)) / norm.sf(t), rel=1e-4)


def test_a_signal_turned_negative_does_not_cancel_the_background():
    spec = counting(1, 5000, 0)
    spec["channels"][0]["samples"][0]["modifiers"].append(histosys("theory", [0.7], [1.3]))
    limit = pn.Inference(spec).limit()
    # q-tilde is the least of 2 mu (1 + 0.3 alpha) + alpha^2, and CLs is exp(-q / 2) for so large a deficit.
    assert 2 * limit.observed - (0.3 * limit.observed) ** 2 == approx(-2 * np.log(0.05), rel=1e-3)


def test_data_without_a_background_are_named():
    with pytest.raises(pn.UserError, match="2 events in bin 1 of channel 'SR', where the model predicts 0 at mu = 0"):
        pn.Inference(counting([5, 1], [50, 0], [50, 2])).significance()


def test_a_signal_that_others_can_imitate_has_no_limit():
    free = {"name": "norm", "bounds": [[-1e12, 1e12]]}
    with pytest.raises(pn.UserError, match="there is no limit"):
        pn.Inference(counting(10, 100, 100, modifier("norm", "normfactor"), parameters=[free])).limit()


def test_a_band_without_a_limit_is_infinite():
    # At -3 sigma the signal vanishes, so no test statistic passes 9, and the +2 sigma band needs 13.4.
    spec = counting(9, 100, 100)
    spec["channels"][0]["samples"][0]["modifiers"].append(histosys("theory", [6], [12]))
    limit = pn.Inference(spec).limit()
    assert np.isfinite(limit.expected).tolist() == [True] * 4 + [False]
    assert (limit.to_json()["expected"][4], limit.notes) == (None, ["The +2 sigma band has no limit."])


# The last seeds have several minima, or fits that end at a wall.
@pytest.mark.parametrize("seed", [*range(40), 265, 515, 1077, 1286, 2145, 2348])
def test_cls_of_random_searches(seed):
    spec = hostile(seed)
    limit, inference = pn.Inference(spec).limit(), pn.Inference(spec)
    nominal = inference.cls()
    assert all(0 <= value <= 1 for value in (nominal.observed, *nominal.expected))
    assert limit.expected == sorted(limit.expected)
    assert inference.cls(1e-7 * limit.observed).observed == approx(1, abs=1e-3)
    # A limit is found to 1e-4 of itself, and CLs falls by a few times that.
    assert inference.cls(limit.observed).observed == approx(0.05, abs=1e-4)
    assert inference.cls(limit.expected[2]).expected[2] == approx(0.05, abs=1e-4)
    assert inference.significance().observed >= 0
    json.dumps(limit.to_json(), allow_nan=False)


def test_the_users_backend_is_left_alone():
    pyhf.set_backend("numpy", "minuit", precision="32b")
    assert pn.Inference(counting(2, 1e7, 1e7)).cls(3000).observed == approx(formula(6000, 1e7, 1e7), rel=1e-5)
    assert (pyhf.optimizer.name, pyhf.tensorlib.precision) == ("minuit", "32b")


def test_few_events_are_said(caplog):
    # The first bin decides the limit, however many events the second has.
    inference = pn.Inference(counting([3, 1], [0.5, 5000], [0, 5000]))
    assert (inference.limit().reliable, inference.significance().reliable) == (False, False)
    assert "too few to trust the asymptotic formulas" in caplog.text
    assert "too few events" in str(inference.limit())
    assert pn.Inference(counting([1] * 100, [0.5] * 100, [1, 0] * 50)).limit().reliable


def exact_limit(background, n):
    return brentq(lambda s: poisson.cdf(n, s + background) / poisson.cdf(n, background) - 0.05, 0, 100)


def test_limits_from_toys_cover():
    background, counts = 0.5, np.arange(8)
    results = [pn.Inference(counting(1, background, n)).limit(toys=2000) for n in counts]
    limits, exact = (
        np.array([each.observed for each in results]),
        np.array([exact_limit(background, n) for n in counts]),
    )
    # A stratified tail is right to one toy in the hundred that it holds, and one more is added to be safe.
    assert limits == approx(exact, rel=0.01)
    # Coverage is least just above each count's limit, where that count and all lower ones miss.
    assert poisson.cdf(counts, limits + background).max() <= 0.05
    quantiles = poisson.ppf(norm.cdf(np.arange(-2, 3)), background)
    assert results[0].expected == approx([exact_limit(background, n) for n in quantiles], rel=0.01)
    assert (results[0].method, results[0].reliable) == ("toys", True)


def test_toys_agree_with_the_formulas_at_high_counts():
    inference, count = pn.Inference(counting(100, 10_000, 9950, normsys("rate", 0.015))), 4000
    asymptotic, from_toys = inference.cls(3), inference.cls(3, toys=count)
    # Three binomial errors of the smallest tail, which is 2.3% of the background's toys at the -2 sigma band.
    # The +2 sigma band has a best fit above 3, where q-tilde is 0: toys then give a CLs of 1, and the formulas don't.
    assert from_toys.expected == approx([*asymptotic.expected[:4], 1], rel=3 / np.sqrt(0.023 * count))
    assert from_toys.observed == approx(asymptotic.observed, rel=3 / np.sqrt(0.39 * asymptotic.observed * count))


def test_too_few_toys_are_refused():
    with pytest.raises(pn.UserError, match="needs at least 400 toys"):
        pn.Inference(counting(1, 0.5, 0)).limit(toys=100)
    with pytest.raises(pn.UserError, match="Use more toys"):
        pn.Inference(counting(1, 100, 40)).cls(5, toys=200)


@pytest.fixture
def grid():
    background = workspace({"SR": ([105, 38], sample("background", [100, 40], RATE))})

    def patch(mass, yields):
        signal = sample("signal", yields, modifier("mu", "normfactor"), RATE)
        operations = [{"op": "add", "path": "/channels/0/samples/0", "value": signal}]
        return {"metadata": {"name": f"m{mass}", "values": [mass]}, "patch": operations}

    patches = [patch(100, [20, 5]), patch(200, [0, 0]), patch(300, [1, 4])]
    patches[0]["patch"].append({"op": "replace", "path": "/channels/0/samples/1/data/0", "value": 80})
    metadata = {"references": {"hepdata": "ins1234567"}, "description": "", "labels": ["mass"]}
    metadata["digests"] = {"sha256": pyhf.utils.digest(background)}
    return background, {"metadata": metadata, "patches": patches, "version": "1.0.0"}


def test_limits_of_a_patchset(grid, cli, tmp_path):
    background, patchset = grid
    result = pn.limits(background, patchset)
    assert (result.labels, [row["values"] for row in result.rows]) == (["mass"], [[100], [200], [300]])
    # The first patch changes the background too, which must not reach the last.
    for row in result.rows[::2]:
        alone = pn.Inference(pyhf.PatchSet(patchset).apply(background, row["name"])).limit()
        assert (row["observed"], *row["expected"]) == approx((alone.observed, *alone.expected))
    assert (result.rows[1]["expected"], "changes no yield" in result.rows[1]["error"]) == (None, True)
    for name, content in (
        ("background", background),
        ("patchset", patchset),
        ("heavy", patchset["patches"][2]["patch"]),
    ):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert str(result) in cli("limits", tmp_path / "background.json", tmp_path / "patchset.json")
    cli("limits", tmp_path / "background.json", tmp_path / "heavy.json", "--blind", "SR", "-o", tmp_path / "out.json")
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["kind"], stored["rows"][0]["name"], stored["rows"][0]["observed"]) == ("expected", "heavy", None)


def test_a_bad_signal_or_another_background_is_refused(grid):
    background, patchset = grid
    patchset["patches"][2]["patch"][0]["value"]["data"] = [1, float("nan")]
    with pytest.raises(pn.UserError, match="Signal 'm300'.*bin 1"):
        pn.limits(background, patchset)
    with pytest.raises(pn.UserError, match="digest"):
        pn.limits(background | {"observations": [{"name": "SR", "data": [1, 2]}]}, patchset)


def test_published_references(shared):
    import fits

    for name, reference in json.loads((shared / "workspaces/sbottom_expected_CLs.json").read_text()).items():
        result = pn.Inference(fits.published(name)).cls()
        # pyhf's own regression test of these values allows 1e-4.
        assert (result.observed, *result.expected) == approx((reference["CLs_obs"], *reference["CLs_exp"]), abs=1e-4)
    # Without its signal, this workspace misses the data by 450 sigma. Its profile is a parabola to a few per cent.
    inference = pn.Inference(fits.published("agc_ttbar_ml"))
    value, uncertainty = inference.fit()[inference.poi]
    assert inference.limit().observed == approx(value + norm.isf(0.05) * uncertainty, abs=0.1 * uncertainty)
