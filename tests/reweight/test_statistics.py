"""The learned ratio and its band, against ratios that are known."""

import awkward as ak
import hist
import numpy as np
import pytest
import toys
from reweighting import band_pulls
from sklearn.metrics import roc_auc_score

import pyhf_neural as pn
from pyhf_neural.reweight.closure import auc

AXIS = hist.axis.Regular(6, 60, 420, name="HT")
X = hist.axis.Regular(4, -2, 2, name="x")


def filled(events, weight=None, axis=AXIS):
    return np.histogram(np.asarray(events[axis.name]), axis.edges, weights=weight)[0]


def template_pulls(model, rng, sizes):
    """Against the true ratio, in units of each bin's counting error in two training samples of these sizes."""
    probe = toys.events(20_000, rng)
    truth = filled(probe, toys.true_ratio(probe))
    error = np.sqrt(len(probe) * (1 / (sizes[0] * filled(probe)) + 1 / (sizes[1] * truth)))
    return (filled(probe, model(probe)) / truth - 1) / error


def flat(nominal, alternative, steps=40, **options):
    return pn.Reweighter(observables=["x"], steps=steps).fit(nominal, alternative, **options)


def test_known_ratio(reweighter, samples, rng):
    probe = toys.events(20_000, rng)
    truth, found = np.log(toys.true_ratio(probe)), np.log(reweighter(probe))
    # Each fitted degree of freedom adds a variance of 2 / 10,000 to the log ratio. This allows 100 of them.
    assert (found - truth).var() < 100 * 2e-4 < truth.var() / 5
    # The slope's statistical error is sqrt(2e-4 / variance).
    assert np.polyfit(found, truth, 1)[0] == pytest.approx(1, abs=3 * np.sqrt(2e-4 / truth.var()))
    assert abs(template_pulls(reweighter, rng, (10_000, 10_000))).max() < 3
    assert reweighter(samples[0]).mean() == pytest.approx(1, abs=1e-5)


def test_negative_weights_in_one_corner():
    pulls = band_pulls(0, 12_000, negative=0.2, steps=200)
    # The 24 bins hold about 8 independent pulls, whose mean square lies in this range 99.8% of the time.
    assert 0.1 < (pulls**2).mean() < 3.3


def test_a_cluster_of_negative_weights_does_not_drive_the_classifier_to_its_bounds(rng):
    def side(shift):
        # Above x = 1, ten events of either sign cancel for each real one.
        x = np.concatenate([rng.normal(shift, 1, 6000), 1 + rng.exponential(0.5, 12_000)])
        return {"x": x, "weight": np.where(np.arange(18_000) < 12_000, 1.0, -1.0)} | {
            k: rng.normal(size=18_000) for k in "abc"
        }

    model = pn.Reweighter(observables=["x", *"abc"], steps=200).fit(side(0), side(0.6))
    probe = {k: rng.normal(size=5000) for k in "xabc"}
    # 1,500 effective events a side put an error of 0.035 on each degree of freedom. This allows 50 of them.
    assert np.std(np.log(model(probe)) - 0.6 * probe["x"]) < 0.25
    # The held-out loss of four classes is positive. A signed loss would fall below 0 or diverge.
    assert model.summary["curves"]["held-out loss"][-1] > 0.5


@pytest.mark.parametrize("kind", ["oversampled", "negative"])
def test_the_band_matches_the_counting_error_of_unequal_weights(rng, kind):
    def side(share):
        tail, chance = rng.random((2, 20_000)) < [[share], [0.3]]
        weight = np.where(tail, 0.3 if kind == "oversampled" else np.where(chance, -2.5, 2.5), 1)
        kept = tail | (kind == "negative") | chance
        return {"x": 1.0 * tail[kept], "weight": weight[kept]}

    sides = side(0.15), side(0.25)
    tail = flat(*sides, steps=10).variation(sides[0], hist.axis.Regular(1, 0.5, 9, name="x"))
    weights = [each["weight"][each["x"] > 0] for each in sides]
    counting = np.sqrt(sum((weight**2).sum() / weight.sum() ** 2 for weight in weights))
    # With only two values of x, the two are the same formula. They differ by the prior, and by the fit's residual.
    assert tail.band[0] / tail.varied.values()[0] == pytest.approx(counting, rel=0.05)


def test_a_narrow_peak_that_moves(rng):
    nominal, alternative, probe, target = (toys.resonance(n, rng, m) for n in (5000, 20_000) for m in (125, 121))
    model = pn.Reweighter(steps=40).fit(nominal, alternative)
    assert "mass(Jet1 + Jet2) and its like" in model.summary["clearest"]
    edges = np.arange(113, 134, 4)
    ones, factors = np.ones(20_000), model(probe)
    before, after, squares, wanted = (
        np.histogram(toys.pair_masses(events), edges, weights=np.repeat(weight[:, None], 6, axis=1))[0]
        for events, weight in ((probe, ones), (probe, factors), (probe, factors**2), (target, ones))
    )
    # Each side's variance enters once from these samples, and four times from the training's.
    variance = 5 * (squares + wanted)
    # 5 bins, p = 0.001.
    assert ((after - wanted) ** 2 / variance).sum() < 20.5 < ((before - wanted) ** 2 / variance).sum() / 5


def test_a_slight_trend_is_found_and_nothing_else_moves(rng):
    nominal, pool = ({name: rng.uniform(-2, 2, size) for name in "xab"} for size in (100_000, 105_000))
    kept = rng.random(105_000) < (1 + 0.025 * pool["x"]) / 1.05
    model = pn.Reweighter(observables=list("xab"), steps=30).fit(nominal, {k: v[kept] for k, v in pool.items()})
    # Each degree of freedom adds a variance of 2 / 100,000. The trend itself is 40 times that.
    assert np.var(model(nominal) - 0.025 * nominal["x"]) < 10 * 2e-5


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_paired_samples_have_no_sampling_noise(rng, scale):
    x = rng.normal(size=3000)
    ratio = 1 + 0.01 * np.sin(2 * x)
    model = flat({"x": x}, {"x": x[::-1], "weight": scale * ratio[::-1]})
    assert model.yield_ratio == pytest.approx(scale * ratio.mean())
    probe = {"x": rng.uniform(-2, 2, 3000)}
    variation = model.variation(probe, X)
    # Independent samples would have errors of 5% a bin, and would show nothing. This is a tenth of the effect.
    np.testing.assert_allclose(
        variation.varied.values() / scale, filled(probe, 1 + 0.01 * np.sin(2 * probe["x"]), X), 1e-3
    )
    assert (variation.band / variation.varied.values()).max() < 1e-3


def test_weight_two_is_a_repeated_row(rng):
    x, other = rng.normal(size=(2, 2000))
    weighted, repeated = {"x": x, "weight": 1.0 + (x > 0)}, {"x": np.concatenate([x, x[x > 0]])}
    first, second = (flat({"x": other}, each)({"x": other}) for each in (weighted, repeated))
    np.testing.assert_allclose(first, second, rtol=1e-3)  # The same fit, up to rounding.
    assert first[other > 0.5].mean() > 1.2


def test_discrete_observables(rng):
    nominal, alternative = (rng.choice(3, 6000, p=shares) * 1.0 for shares in ([0.5, 0.3, 0.2], [0.3, 0.3, 0.4]))
    found = flat({"x": nominal}, {"x": alternative})({"x": [0.0, 1, 2]})
    # The fewest events of a value are 1,200 and 2,400, which give an error of 3.5%.
    np.testing.assert_allclose(found, [0.6, 1, 2], rtol=3 * 0.035)


def test_one_generator_twice(rng):
    model = pn.Reweighter(steps=30).fit(toys.events(3000, rng), toys.events(3000, rng))
    assert (model(toys.events(100, rng)) == 1).all()
    assert "No difference" in model.notes[0]
    # Between 3.5 and 4.7 sigma for the number of trends, and 1.3 more for the power, times sqrt(2 / 3000).
    assert 4.8 < model.summary["detectable_spread"] / np.sqrt(2 / 3000) < 6
    assert f"{model.summary['detectable_spread']:.1%}" in model.notes[0]


def test_alternative_beyond_the_nominal(rng):
    x, beyond = rng.uniform(0, 1, 4000), rng.uniform(0, 1.25, 4000)
    model = flat({"x": x}, {"x": beyond}, steps=150)
    assert model({"x": beyond}).max() < 1100
    # The network's edge is not sharp, so the share is an estimate from below.
    assert 0.1 < model.summary["uncovered_fraction"] <= (beyond > x.max()).mean() + 0.01
    assert "no factor can reach it" in model.notes[0]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_no_event_is_scored_by_a_network_that_saw_it(rng, preset, monkeypatch):
    from pyhf_neural.reweight.distilled.ensemble import Recipe

    # Without penalties, the networks memorise. In-fold scores would then tell equal generators apart.
    monkeypatch.setattr(Recipe, "of", lambda *_: Recipe(150, 512, 0, 0, 0, 1))
    nominal, alternative = toys.events(400, rng), toys.events(400, rng)
    model = pn.Reweighter(preset=preset, steps=150).fit(nominal, alternative)
    assert not model.summary["differs"]
    factors = np.concatenate([model(nominal), model(alternative)])
    # The AUC's error is sqrt(2 / (12 * 400)) = 0.02.
    assert roc_auc_score(np.arange(800) >= 400, factors) == pytest.approx(0.5, abs=3.5 * 0.02)


def test_training_events_get_their_held_out_factors(reweighter, samples):
    # One part in a million makes the events new to the model.
    new = [ak.with_field(events, events.Jet_pt * np.float32(1.000001), "Jet_pt") for events in samples]
    nominal, alternative = (np.log(reweighter(a) / reweighter(b)) for a, b in zip(samples, new, strict=True))
    # A network that saw a nominal event gives it a lower factor, and an alternative one a higher.
    error = np.sqrt(nominal.var() / len(nominal) + alternative.var() / len(alternative))
    assert nominal.mean() - alternative.mean() > 3 * error > 1e-4


def test_factors_that_do_harm_are_an_error(rng, monkeypatch):
    from pyhf_neural.reweight.distilled.ratio import DistilledRatio

    monkeypatch.setattr(DistilledRatio, "factors", lambda _, inputs: np.exp(0.5 * inputs[:, 0] - 0.125))
    with pytest.raises(pn.UserError, match="make x worse"):
        flat({"x": rng.normal(size=2000)}, {"x": rng.normal(size=2000)}, steps=10)


@pytest.mark.parametrize(
    ("settings", "negative"),
    [
        ({"preset": "paper", "steps": 100}, 0),
        *(({"method": "bdt", "observables": ["HT", "nJet", "Jet_pt[2]"], "steps": 8}, n) for n in (0, 0.2)),
    ],
)
def test_baselines(settings, negative, rng, tmp_path):
    samples = [toys.events(12_000, rng, side, negative) for side in (False, True)]
    pn.Reweighter(**settings).fit(*samples).save(tmp_path / "model")
    effective = 12_000 * (1 - 2 * negative) ** 2
    pulls = template_pulls(pn.Reweighter.load(tmp_path / "model"), rng, (effective, effective))
    # Factors of 1 would have pulls up to 13, or 8 with negative weights.
    assert abs(pulls).max() < 4


def test_closure(reweighter, rng):
    fresh = toys.events(4000, rng), toys.events(4000, rng, alternative=True)
    closure = reweighter.closure(*fresh, observables=["HT"], categories={"central": "abs(eta) < 1"})
    assert closure.categories == ["all", "2 Jet", "3 Jet", "central"]
    # About 10 independent panels of 15 bins: 1 +- 0.12, and the model's own error adds up to 0.1.
    assert closure.chi2_ndf("DSNN") < 1.5 < 3 < closure.chi2_ndf("nominal")
    # The AUC's error is 0.0065.
    assert closure.auc["after"] < 0.5 + 4 * 0.0065 < 0.58 < closure.auc["before"]
    difference = np.subtract(closure.calibration["observed"], closure.calibration["predicted"])
    assert (abs(difference) < 4 * np.array(closure.calibration["error"])).all()


def test_auc_matches_scikit_learn(rng):
    label, weight = rng.random(500) < 0.4, rng.random(500)
    score = np.round(rng.normal(label, 1), 1)
    assert auc(score, label, weight) == pytest.approx(roc_auc_score(label, score, sample_weight=weight))


def test_variation_and_its_two_point_twin(reweighter, samples):
    nominal, factor = samples[0], reweighter(samples[0])
    variation = reweighter.variation(nominal, AXIS, cut="nJet == 2", category="eta > 0", alternative=samples[1])
    inside, chosen = (nominal.nJet == 2).to_numpy(), (nominal.eta > 0).to_numpy()
    np.testing.assert_allclose(variation.varied.values(), filled(nominal, inside * np.where(chosen, factor, 1)), 1e-6)
    assert variation.nonclosure is None
    count, total, squares = (filled(nominal, inside * chosen * factor**power) for power in range(3))
    np.testing.assert_allclose(variation.noise, np.sqrt(squares - total**2 / count), 1e-4)
    other = filled(samples[1], ((samples[1].nJet == 2) & (samples[1].eta > 0)).to_numpy() * 1.0)
    np.testing.assert_allclose(variation.alternative.values(), other + filled(nominal, inside * ~chosen * 1.0))
    np.testing.assert_allclose(variation.two_point_error, np.sqrt(other + total**2 / count), 1e-6)
    assert "two-point" in str(variation)
    assert not reweighter.variation(nominal, AXIS, cut="nJet > 9").varied.values().any()
