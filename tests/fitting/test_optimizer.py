import json

import fits
import numpy as np
import pyhf
import pytest
import toys
from fitting.examples import histosys, sample
from hypothesis import given
from hypothesis import strategies as st

import pyhf_neural as pn
from pyhf_neural.fitting.likelihood import BinnedLikelihood
from pyhf_neural.fitting.optimizer import compiled

CODES = st.tuples(st.sampled_from(["code0", "code2", "code4p"]), st.sampled_from(["code1", "code4"]))


def random_model(seed, codes=("code4p", "code4"), awkward=False):
    rng = np.random.default_rng(seed)
    spec = toys.workspace(rng)
    if awkward:
        # Zero and negative yields, an empty bin, a missing sample, and three per-bin factors on one sample.
        spec["channels"][0]["samples"][0]["data"][:2] = [0.0, -2.0]
        spec["channels"][1]["samples"][1]["modifiers"].append(
            {"name": "stat_0", "type": "staterror", "data": [1.0, 2, 3]}
        )
        spec["channels"][0]["samples"] = spec["channels"][0]["samples"][:1] + spec["channels"][0]["samples"][2:]
        spec["channels"][1]["samples"][1]["modifiers"][-1]["name"] = "second"
        for each in spec["channels"][1]["samples"]:
            each["data"][0] *= 0.02
            for modifier in each["modifiers"]:
                if modifier["type"] in {"histosys", "staterror", "shapesys"}:
                    for values in modifier["data"].values() if modifier["type"] == "histosys" else [modifier["data"]]:
                        values[0] *= 0.02
        spec["observations"][1]["data"][0] = 0.0
    workspace = pyhf.Workspace(spec, validate=False)
    settings = {"histosys": {"interpcode": codes[0]}, "normsys": {"interpcode": codes[1]}}
    model = workspace.model(validate=False, modifier_settings=settings)
    return model, np.array(workspace.data(model)), rng


@given(st.integers(0, 10**6), CODES, st.booleans())
def test_likelihood_and_derivatives(seed, codes, awkward):
    model, data, rng = random_model(seed, codes, awkward)
    ours, order, measurements = compiled(model)
    assert ours.parameters.names == model.config.par_names
    assert (order.tolist(), measurements.tolist()) == (list(range(len(order))), list(range(len(data))))
    start, size = ours.parameters.start, len(order)
    x = start + np.where(start == 0, rng.uniform(-1.8, 1.8, size), rng.uniform(-0.2, 0.2, size))
    if awkward:
        x[model.config.poi_index] = 0
    # The point itself, and then a step up and a step down in each parameter, as one batch.
    points = x + 1e-6 * np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    likelihood = BinnedLikelihood.of(ours, np.tile(data, (len(points), 1)))
    value = likelihood.at(points)
    twice_nll = value.deviance + likelihood.saturated(ours.parameters.constrained)
    assert twice_nll[0] == pytest.approx(pyhf.infer.mle.twice_nll(x, data, model)[0], rel=1e-11)
    gradients, hessians = likelihood.derivatives(value, np.ones(len(points), dtype=bool))
    np.testing.assert_allclose(likelihood.gradient(value), gradients, rtol=1e-9, atol=1e-9)
    hessian = hessians.take(np.zeros(size, dtype=int)).times(np.eye(size))
    # Central differences with a step of 1e-6 round to about 1e-7 of the function.
    for analytic, values in ((gradients[0], value.deviance), (hessian, gradients)):
        numerical = (values[1 : size + 1] - values[size + 1 :]) / 2e-6
        np.testing.assert_allclose(analytic, numerical, rtol=1e-6, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("codes", [("code4p", "code4"), ("code0", "code1"), ("code2", "code4")])
@pytest.mark.parametrize("seed", range(4))
def test_never_above_stock_pyhf(seed, codes, caplog):
    model, data, _ = random_model(seed, codes, awkward=seed % 2)
    stock = pyhf.infer.mle.fit(data, model, return_fitted_val=True)[1]
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    assert pyhf.infer.mle.fit(data, model, return_fitted_val=True)[1] < stock + 1e-4
    assert "hands this model over" not in caplog.text


def test_uncertainties_and_fixed_parameters_match_minuit():
    model, data, _ = random_model(1)
    fixed, results = [name == "syst_1" for name in model.config.par_names], []
    for optimizer in (pn.NewtonOptimizer(), pyhf.optimize.minuit_optimizer(tolerance=1e-3)):
        pyhf.set_backend("numpy", optimizer)
        bounds = [
            (-10, 10) if name == "mu" else each
            for name, each in zip(model.config.par_names, model.config.suggested_bounds(), strict=True)
        ]
        results.append(
            pyhf.infer.mle.fit(
                data, model, par_bounds=bounds, fixed_params=fixed, return_uncertainties=True, return_correlations=True
            )
        )
    np.testing.assert_allclose(results[0][0], results[1][0], rtol=0.01, atol=2e-3)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=0.01)


def test_where_stock_pyhf_stops_at_the_wrong_minimum():
    background = [5e6, 1612950.8]
    model = pyhf.simplemodels.uncorrelated_background([4000, 9386.207], background, [1000000.1, 322590.16])
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    best = pyhf.infer.mle.fit(
        background + model.config.auxdata, model, par_bounds=[(0, 100), *model.config.suggested_bounds()[1:]]
    )
    assert best[model.config.poi_index] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("tilt", [-0.02, 0.0, 0.02])
@pytest.mark.parametrize("far", [-1, 1])
def test_the_deeper_of_two_minima(tilt, far):
    # Both sides raise the yield: `tilt` decides where the descent goes first, and `far` where the minimum is.
    sides = {"lo_data": [130 - 100 * tilt, 100 - 8 * far], "hi_data": [130 + 100 * tilt, 100 + 8 * far]}
    modifiers = [{"name": "a", "type": "histosys", "data": sides}]
    model = pyhf.Model(
        {"channels": [{"name": "c", "samples": [{"name": "b", "data": [100, 100], "modifiers": modifiers}]}]},
        poi_name=None,
    )
    data = [160, 103, 0]
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    lowest = min(pyhf.infer.mle.twice_nll([alpha], data, model)[0] for alpha in np.linspace(-3, 3, 301))
    assert pyhf.infer.mle.fit(data, model, return_fitted_val=True)[1] < lowest + 1e-6


def test_handover(caplog):
    spec = pyhf.simplemodels.correlated_background([5, 6], [50, 60], [55, 62], [45, 59]).spec
    builder, applier = pyhf.modifiers.histfactory_set["normfactor"]

    class Squared(applier):
        def apply(self, pars):
            return super().apply(pars) ** 2

    model = pyhf.Model(spec, modifier_set=pyhf.modifiers.histfactory_set | {"normfactor": (builder, Squared)})
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    assert pyhf.infer.mle.fit([70, 84, 0], model)[model.config.poi_index] == pytest.approx(2, abs=1e-2)
    assert "custom modifier" in caplog.text


def test_failures_name_their_cause():
    model = pyhf.simplemodels.uncorrelated_background([5, 0], [50, 0], [5, 0])
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    with pytest.raises(pyhf.exceptions.FailedMinimization, match="3 events in bin 1 of channel 'singlechannel'"):
        pyhf.infer.mle.fit([55, 3, *model.config.auxdata], model)
    with pytest.raises(pn.UserError, match="bin 0.*negative"):
        pyhf.infer.mle.fit([-1, 0, *model.config.auxdata], model)


def test_published_references(shared, caplog):
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    for name, twice_nll, poi in (("agc_ttbar", 141.4140, 0.9698), ("agc_ttbar_ml", 861.7896, 0.9507)):
        data, model = fits.stock(fits.published(name))
        best, value = pyhf.infer.mle.fit(data, model, return_fitted_val=True)
        assert (value, best[model.config.poi_index]) == pytest.approx((twice_nll, poi), abs=1e-4)
    for name, reference in json.loads((shared / "workspaces/sbottom_expected_CLs.json").read_text()).items():
        observed, band = pyhf.infer.hypotest(1.0, *fits.stock(fits.published(name)), return_expected_set=True)
        np.testing.assert_allclose([observed, *band], [reference["CLs_obs"], *reference["CLs_exp"]], atol=1e-4)
    assert "hands this model over" not in caplog.text


@pytest.mark.parametrize("join", [0, 1], ids=["later releases", "continuous"])
def test_code2_is_that_of_the_installed_pyhf(join, monkeypatch, caplog):
    """pyhf 0.7.6 and its main branch draw code2 differently beyond +-1, so this gives pyhf each in turn."""

    def code2(self, alphas):
        alpha, a, b = alphas[:, None, :, None], self._a[:, :, None], self._b[:, :, None]
        inner = np.clip(alpha, -1, 1)
        return (b + 2 * a * inner) * (alpha - inner) + (a * inner**2 + b * inner) * np.where(inner == alpha, 1, join)

    monkeypatch.setattr(pyhf.interpolators.code2, "__call__", code2)
    channel = {"name": "c", "samples": [sample("b", [1000], histosys("a", [920], [1100]))]}
    model = pyhf.Model({"channels": [channel]}, poi_name=None, modifier_settings={"histosys": {"interpcode": "code2"}})
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    for count in (780, 1300):
        lowest = min(pyhf.infer.mle.twice_nll([alpha], [count, 0], model)[0] for alpha in np.linspace(-5, 5, 201))
        assert pyhf.infer.mle.fit([count, 0], model, return_fitted_val=True)[1] <= lowest
    assert "hands this model over" not in caplog.text


def test_a_minimum_on_a_kink():
    # Both sides raise the yield, and the data are low.
    channel = {"name": "c", "samples": [sample("b", [100], histosys("a", [110], [120]))]}
    model = pyhf.Model({"channels": [channel]}, poi_name=None, modifier_settings={"histosys": {"interpcode": "code0"}})
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    assert pyhf.infer.mle.fit([80, 0], model, [2.0]) == pytest.approx([0], abs=1e-9)


def test_a_model_changed_by_hand_is_handed_over(caplog):
    model = pyhf.simplemodels.uncorrelated_background([10], [100], [5])
    model.main_model._nominal_rates[0, 0] *= 0.5
    pyhf.set_backend("numpy", pn.NewtonOptimizer())
    model.main_model._precompute()
    assert pyhf.infer.mle.fit([120, *model.config.auxdata], model)[0] == pytest.approx(7, abs=1e-2)
    assert "differs from pyhf's" in caplog.text
