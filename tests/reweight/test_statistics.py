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


def template_error(model, rng, ratio=toys.true_ratio):
    probe = toys.events(20_000, rng)
    found, truth = (np.histogram(probe.HT.to_numpy(), AXIS.edges, weights=w)[0] for w in (model(probe), ratio(probe)))
    return abs(found / truth - 1).max()


def test_known_ratio(reweighter, samples, rng):
    probe = toys.events(20_000, rng)
    truth = np.log(toys.true_ratio(probe))
    assert (np.log(reweighter(probe)) - truth).std() < 0.3 * truth.std()
    assert template_error(reweighter, rng) < 0.08
    assert reweighter(samples[0]).mean() == pytest.approx(1, abs=1e-5)


def test_negative_weights_match_the_truth_within_the_band():
    pulls = np.concatenate([band_pulls(seed, 3000, negative=0.2) for seed in range(2)])
    assert 0.5 < np.sqrt((pulls**2).mean()) < 1.6


def test_band_of_an_oversampled_tail_matches_its_counts(rng):
    def sliced(alternative):
        events = toys.events(30_000, rng, alternative)
        hard = (events.HT > 280).to_numpy()
        return ak.with_field(events, np.where(hard, 0.1, 1), "weight")[hard | (rng.random(len(hard)) < 0.1)]

    nominal, alternative = sliced(False), sliced(True)
    model = pn.Reweighter(steps=150).fit(nominal, alternative)
    tail = model.variation(nominal, hist.axis.Regular(1, 300, 2000, name="HT"))
    counting = np.sqrt(sum(1 / ak.sum(events.HT > 300) for events in (nominal, alternative)))
    assert tail.band[0] / tail.varied.values()[0] == pytest.approx(counting, rel=0.4)


def test_a_small_sample_keeps_the_whole_trend(rng):
    model = pn.Reweighter().fit(toys.events(3000, rng), toys.events(3000, rng, alternative=True))
    probe = toys.events(20_000, rng)
    assert np.polyfit(np.log(model(probe)), np.log(toys.true_ratio(probe)), 1)[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_samples_that_differ_only_in_weights(samples, rng, scale):
    nominal = samples[0]
    model = pn.Reweighter(steps=150).fit(nominal, ak.with_field(nominal, scale * toys.true_ratio(nominal), "weight"))
    assert model.yield_ratio == pytest.approx(scale * toys.true_ratio(nominal).mean())
    assert template_error(model, rng) < 0.05


def test_weight_two_is_a_repeated_row(samples, rng):
    nominal = samples[0]
    hard = nominal.lead > 100
    weighted, repeated = ak.with_field(nominal, 1.0 + hard, "weight"), ak.concatenate([nominal, nominal[hard]])
    for alternative in (weighted, repeated):
        model = pn.Reweighter(steps=150).fit(nominal, alternative)
        assert (
            template_error(model, rng, lambda probe: (1.0 + (probe.lead > 100).to_numpy()) / (1 + ak.mean(hard))) < 0.05
        )


def test_one_generator_twice(samples, rng):
    model = pn.Reweighter(steps=60).fit(samples[0], toys.events(10_000, rng))
    np.testing.assert_allclose(model(toys.events(1000, rng)), 1, atol=1e-5)
    assert "No difference" in model.notes[0]


def test_alternative_beyond_the_nominal(samples):
    nominal, alternative = samples
    model = pn.Reweighter(steps=150).fit(nominal[nominal.lead < 150], alternative)
    assert model(alternative).max() < 1100
    assert model.summary["uncovered_fraction"] == pytest.approx(ak.mean(alternative.lead >= 150), abs=0.04)
    assert "no factor can reach it" in model.notes[0]


def test_no_event_is_scored_by_a_network_that_saw_it(rng):
    # Overtrained networks memorise. In-fold factors would then tell identical generators apart.
    nominal, alternative = toys.events(400, rng), toys.events(400, rng)
    model = pn.Reweighter(preset="paper", steps=250).fit(nominal, alternative)
    factors = np.concatenate([model(nominal), model(alternative)])
    assert np.log(factors).std() > 0.5
    assert roc_auc_score(np.arange(800) >= 400, factors) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    ("settings", "negative"),
    [
        ({"preset": "paper", "steps": 150}, 0),
        *(({"method": "bdt", "observables": ["HT", "nJet", "Jet_pt[2]"], "steps": 15}, n) for n in (0, 0.2)),
    ],
)
def test_baselines(settings, negative, rng, tmp_path):
    samples = [toys.events(30_000, rng, side, negative) for side in (False, True)]
    pn.Reweighter(**settings).fit(*samples).save(tmp_path / "model")
    assert template_error(pn.Reweighter.load(tmp_path / "model"), rng) < 0.15


def test_closure(reweighter, rng):
    fresh = toys.events(8000, rng), toys.events(8000, rng, alternative=True)
    closure = reweighter.closure(*fresh, observables=["HT"], categories={"central": "abs(eta) < 1"})
    assert closure.categories == ["all", "2 Jet", "3 Jet", "central"]
    assert closure.chi2_ndf("DSNN") < 1.5 < 5 < closure.chi2_ndf("nominal")
    assert closure.auc["after"] < 0.53 < 0.58 < closure.auc["before"]
    np.testing.assert_allclose(closure.calibration["observed"], closure.calibration["predicted"], atol=0.2)


def test_auc_matches_scikit_learn(rng):
    label, weight = rng.random(500) < 0.4, rng.random(500)
    score = np.round(rng.normal(label, 1), 1)
    assert auc(score, label, weight) == pytest.approx(roc_auc_score(label, score, sample_weight=weight))


def test_variation(reweighter, samples):
    nominal, factor = samples[0], reweighter(samples[0])
    variation = reweighter.variation(nominal, AXIS, cut="nJet == 2", category="eta > 0", alternative=samples[1])
    weight = (nominal.nJet == 2).to_numpy() * np.where(nominal.eta > 0, factor, 1)
    np.testing.assert_allclose(
        variation.varied.values(), np.histogram(nominal.HT.to_numpy(), AXIS.edges, weights=weight)[0], rtol=1e-6
    )
    assert variation.nonclosure is None
    assert not reweighter.variation(nominal, AXIS, cut="nJet > 9").varied.values().any()
