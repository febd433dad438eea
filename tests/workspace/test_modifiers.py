import copy

import hist
import jsonpatch
import numpy as np
import pyhf
import pytest
from helpers import expected, histogram
from hypothesis import given
from hypothesis import strategies as st

import pyhf_neural as pn
from pyhf_neural.workspace.files import make_patch, model_patch
from pyhf_neural.workspace.modifiers import Injection
from pyhf_neural.workspace.shapes import ALPHAS, positive_range, split

WHERE = {"name": "gen", "sample": "b", "channel": "SR"}


def workspace_of(nominal, data=None):
    templates = {"s": histogram(np.linspace(1, 5, len(nominal))), "b": histogram(nominal)}
    return pn.build_workspace({"SR": templates}, normfactors={"s": "mu"}, data=data and {"SR": data})


def varied(nominal, up, **options):
    return pn.add_variation(workspace_of(nominal), pn.Variation(histogram(nominal), histogram(up)), **WHERE | options)


@given(st.lists(st.tuples(st.floats(0.1, 1e5), st.floats(0.02, 30)), min_size=1, max_size=5))
def test_exact_at_one_and_positive_over_the_whole_range(bins):
    nominal, ratio = np.array(bins).T
    workspace = varied(nominal, nominal * ratio)
    np.testing.assert_allclose(expected(workspace, gen=1, mu=0), nominal * ratio, rtol=1e-9)
    model = workspace.model()
    index = model.config.par_slice("gen").start
    low, high = model.config.suggested_bounds()[index]
    assert low <= 0
    assert high >= 1
    for alpha in np.linspace(low, high, 41):
        x = np.array(model.config.suggested_init())
        x[[index, model.config.poi_index]] = alpha, 0
        assert (model.expected_actualdata(x) > 0).all()
        assert np.isfinite(model.logpdf(x, workspace.data(model))).all()


def test_twenty_percent_is_not_counted_twice():
    workspace = varied([10.0, 20], [12.0, 24])
    np.testing.assert_allclose([expected(workspace, gen=side, mu=0) for side in (1, -1)], [[12, 24], [8, 16]])


def test_bounds_narrow_only_where_the_variation_forces_it():
    model = varied([10.0, 1000], [30.0, 980]).model()
    assert model.config.param_set("gen").suggested_bounds == [(-5, 5)]
    assert varied([10.0, 1000], [5.0, 1005]).model().config.param_set("gen").suggested_bounds == [[-5, 1.95]]


def test_effects_two_sides_and_pruning():
    nominal, up, down = np.array([[10.0, 30], [30, 50], [9, 20]])
    variation, base = pn.Variation(histogram(nominal), histogram(up), yield_ratio=1.6), workspace_of(nominal)
    for effect, divisor in (("full", 1), ("acceptance", 1.6), ("shape", 2)):
        np.testing.assert_allclose(
            expected(pn.add_variation(base, variation, effect=effect, **WHERE), gen=1, mu=0), up / divisor
        )
    both = pn.add_variation(base, variation, down=pn.Variation(histogram(nominal), histogram(down)), **WHERE)
    np.testing.assert_allclose(expected(both, gen=-1, mu=0), down)
    assert ("gen", "histosys") not in varied(nominal, nominal * [1.101, 1.1], prune=0.005).modifiers
    assert ("gen", "normsys") in varied(nominal, nominal * [1.101, 1.1], prune=0.005).modifiers


def test_nonclosure_and_band_become_parameters(caplog):
    nominal, up, modes = np.array([1000.0, 1000]), np.array([1100.0, 900]), np.array([[20.0, 10], [3, -9]])
    variation = pn.Variation(histogram(nominal), histogram(up), modes=modes, alternative=histogram(up * [1.1, 1]))
    workspace = pn.add_variation(workspace_of(nominal), variation, band=True, **WHERE)
    np.testing.assert_allclose(expected(workspace, gen_nonclosure_SR=1, mu=0), [1100, 1000], rtol=1e-3)
    assert "closure fails" in caplog.text
    shifts = np.array([expected(workspace, mu=0, **{f"gen_band_{i}": 1}) / nominal - 1 for i in range(2)]) * up
    np.testing.assert_allclose(shifts.T @ shifts, modes.T @ modes)
    closing = pn.Variation(histogram(nominal), histogram(up), alternative=histogram(up + 1))
    assert "gen_nonclosure_SR" not in dict(pn.add_variation(workspace_of(nominal), closing, **WHERE).modifiers)


@pytest.mark.parametrize(
    ("nominal", "up"),
    [([0.0, 10, 20], [0.0, 12, 20]), ([-0.5, 10, 20], [0.3, 12, 20]), ([0.5, 10, 20], [-0.3, 12, 20])],
)
def test_empty_and_negative_bins(nominal, up):
    workspace = varied(nominal, up)
    np.testing.assert_allclose(expected(workspace, gen=1, mu=0)[1:], up[1:])
    assert pn.fit(workspace)["mu"].value == pytest.approx(1, abs=1e-3)


def test_other_yields_get_the_ratio(caplog):
    workspace = pn.add_variation(
        workspace_of([20.0, 50]), pn.Variation(histogram([10.0, 20]), histogram([11.0, 18])), **WHERE
    )
    np.testing.assert_allclose(expected(workspace, gen=1, mu=0), [22, 45])
    assert "yields differ" in caplog.text


@pytest.mark.parametrize(
    ("up", "options", "message"),
    [
        ([0.0, 0], {}, "'gen' on sample 'b'.*positive"),
        ([1.0, -3], {}, "'gen' on sample 'b'.*positive"),
        ([1.0, 2, 3], {}, "different bins"),
        ([1.0, np.nan], {}, "Bin 1 is NaN"),
        ([1.0, 2], {"name": "mu"}, "already that of a normfactor"),
        ([1.0, 2], {"channel": "SR1"}, "Did you mean 'SR'"),
        ([1.0, 2], {"sample": "B"}, "Did you mean 'b'"),
        ([1.0, 2], {"effect": "shap"}, "Did you mean 'shape'"),
    ],
)
def test_refusals(up, options, message):
    with pytest.raises(pn.UserError, match=message):
        varied([10.0, 20], up, **options)


def test_injecting_twice():
    once, again = varied([10.0, 20], [2.0, 25]), pn.Variation(histogram([10.0, 20]), histogram([11.0, 21]))
    with pytest.raises(pn.UserError, match="already has it"):
        pn.add_variation(once, again, **WHERE)
    replaced = pn.add_variation(once, again, replace=True, **WHERE)
    np.testing.assert_allclose(expected(replaced, gen=1, mu=0), [11, 21])


def test_channel_order_staterror_names_and_patches():
    regions = {
        name: {"s": histogram([5.0, 1]), "b": histogram(values)}
        for name, values in (("z", [10.0, 20]), ("a", [70.0, 30]))
    }
    variations = {
        "z": pn.Variation(regions["z"]["b"], histogram([4.0, 27])),
        "a": pn.Variation(regions["a"]["b"], histogram([75.0, 30])),
    }
    fits = []
    for order in (regions, dict(sorted(regions.items()))):
        base = pn.build_workspace(
            order, normfactors={"s": "mu"}, data={"z": [12, 25], "a": [80, 28]}, luminosity_uncertainty=0.02
        )
        untouched = copy.deepcopy(dict(base))
        workspace = pn.add_variation(base, variations, name="gen", sample="b")
        assert dict(base) == untouched
        np.testing.assert_allclose(expected(workspace, "z", gen=1, mu=0), [4, 27])
        patch = make_patch(base, workspace)
        assert jsonpatch.apply_patch(untouched, patch) == dict(workspace)
        assert base.model(patches=[model_patch(patch)]).spec == workspace.model().spec
        assert pn.load_workspace(base, [model_patch(patch)]) == workspace
        fits.append(pn.fit(workspace))
    assert fits[0]["mu"] == pytest.approx(fits[1]["mu"])
    assert {"staterror_a[1]", "staterror_z[1]", "lumi"} <= set(fits[0].names)


def test_our_bounds_do_not_bind():
    for mu in (50, -1):
        data = (np.array([100.0, 100]) + mu * np.array([1, 5])).tolist()
        workspace = workspace_of([100.0, 100], data)
        assert pn.fit(workspace)["mu"].value == pytest.approx(mu, abs=1e-3)
        assert pyhf.infer.mle.fit(workspace.data(workspace.model()), workspace.model())[0] == pytest.approx(
            mu, abs=0.05
        )


@pytest.mark.parametrize(
    ("templates", "data", "message"),
    [
        (hist.Hist(hist.axis.Regular(2, 0, 2)).fill([0, 1], weight=2), None, "no variances"),
        (histogram([0.0, 0]), None, "'SR' has no events"),
        (histogram([5.0, -1]), None, "Bin 1 of region 'SR'"),
        (histogram([5.0, 0]), {"SR": [4, 1]}, "Bin 1 of region 'SR'"),
        (histogram([5.0, 2]), {"SR": [4, 1, 2]}, "has 3"),
    ],
)
def test_building_refusals(templates, data, message):
    with pytest.raises(pn.UserError, match=message):
        pn.build_workspace({"SR": {"s": templates}}, normfactors={"s": "mu"}, data=data)


@given(st.lists(st.floats(0.01, 60), min_size=4, max_size=4))
def test_the_positive_range_is_that_of_pyhf(ratios):
    nominal = np.array([10.0, 20])
    modifiers = split("gen", nominal, nominal * ratios[:2], nominal * ratios[2:])
    sample = {"name": "b", "data": nominal.tolist(), "modifiers": modifiers}
    model = pyhf.Model({"channels": [{"name": "SR", "samples": [sample]}]}, poi_name=None, batch_size=len(ALPHAS))
    positive = (model.expected_actualdata(ALPHAS[:, None]) > 0).all(axis=1)
    low, high = np.searchsorted(ALPHAS, positive_range([(nominal, modifiers)]))
    assert positive[low : high + 1].all()
    # One step further, a yield is not positive, or is 0 to within rounding.
    beyond = model.expected_actualdata(ALPHAS[:, None])[[i for i in (low - 1, high + 1) if 0 <= i < len(ALPHAS)]]
    assert (beyond.min(axis=1) < 1e-6 * abs(beyond).max(axis=1) + 1e-6).all()


def test_categories_add_up():
    nominal, workspace = np.array([100.0, 100]), workspace_of([100.0, 100])
    for name, part, factor in (("soft", np.array([90.0, 20]), 1.3), ("hard", np.array([10.0, 80]), 0.9)):
        each = pn.Variation(histogram(nominal), histogram(nominal + (factor - 1) * part), category=name)
        workspace = pn.add_variation(workspace, each, **WHERE | {"name": name})
    np.testing.assert_allclose(expected(workspace, soft=1, hard=1, mu=0), [126, 98])


def test_a_pruned_replacement_removes_the_old_modifiers():
    again = pn.Variation(histogram([10.0, 20]), histogram([10.0, 20.001]))
    replaced = pn.add_variation(varied([10.0, 20], [12.0, 25]), again, replace=True, prune=0.01, **WHERE)
    assert "gen" not in dict(replaced.modifiers)


@pytest.mark.parametrize(
    ("nominal", "up"), [([1.0, 0, 4], [0.0, 1, 6]), ([0.0, 0, 0], [0.0, 2, 0]), ([1.0, 0, 0], [0.0] * 3)]
)
def test_sparse_filled_templates_are_taken_as_they_are(nominal, up):
    templates = {"s": histogram([1.0, 1, 1]), "b": histogram([1.0, 1, 1]), "large": histogram([500.0] * 3)}
    spec = copy.deepcopy(dict(pn.build_workspace({"SR": templates}, normfactors={"s": "mu"})))
    next(sample for sample in spec["channels"][0]["samples"] if sample["name"] == "b")["data"] = nominal
    injection = Injection(spec, "s").on("b", filled=True)
    injection.variation("gen", "SR", pn.Variation(histogram(nominal), histogram(up)), None, nonclosure=False)
    workspace, (nominal, up) = pyhf.Workspace(spec), np.array([nominal, up])
    hi = up.sum() / nominal.sum() if up.any() and nominal.any() else 1
    np.testing.assert_allclose(expected(workspace, gen=1, mu=0), 500 + up)
    np.testing.assert_allclose(expected(workspace, gen=-1, mu=0), 500 + (2 - hi) * (2 * nominal - up / hi))
    assert workspace.model().config.param_set("gen").suggested_bounds == [(-5, 5)]


def test_an_alternative_with_another_normalisation():
    nominal, varied = histogram([400, 300, 200]), histogram([380, 310, 230])
    workspace = pn.build_workspace({"SR": {"s": nominal, "b": nominal}}, normfactors={"s": "mu"})
    variation = pn.Variation(nominal, varied, alternative=4 * varied)
    options = {"name": "gen", "channel": "SR", "sample": "b"}
    assert "nonclosure" not in str(pn.add_variation(workspace, variation, effect="shape", **options).modifiers)
    with pytest.raises(pn.UserError, match="4 times the reweighted yield"):
        pn.add_variation(workspace, variation, **options)
