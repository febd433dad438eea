"""Features and score tests, term by term."""

import numpy as np
import pytest
import vector
from hypothesis import given
from hypothesis import strategies as st

from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.reweight import training_set
from pyhf_neural.reweight.calibration.difference import find_difference
from pyhf_neural.reweight.calibration.regression import Regression, residuals
from pyhf_neural.reweight.calibration.scan import FeatureScan
from pyhf_neural.reweight.features.catalogue import catalogue, describe
from pyhf_neural.reweight.features.kinematics import Kinematics
from pyhf_neural.reweight.features.table import Features
from pyhf_neural.reweight.memory import Memory
from pyhf_neural.reweight.slots import Reader, Slots, SlottedCollection
from pyhf_neural.reweight.training_set import TrainingSet

SLOTS = Slots(
    collections=[
        SlottedCollection(name=name, spec=ObjectSpec(pt="pt", phi="phi", eta=eta), slots=count, levels=[])
        for name, count, eta in (("lepton", 1, "eta"), ("jet", 4, "eta"), ("met", 1, []))
    ]
)


@given(st.integers(0, 1000))
def test_features_agree_with_vector(seed):
    rng = np.random.default_rng(seed)
    objects = rng.uniform([20, -4, -3.1, 0], [900, 4, 3.1, 30], (1, 6, 4)).astype(np.float32)
    objects[0, 5, [1, 3]] = 0
    objects[0, 4] *= seed % 2
    features = catalogue(SLOTS, 0)
    values, exists = Kinematics(SLOTS, features)(objects.reshape(1, -1))
    found = {describe(f, SLOTS, []): v if e else None for f, (v,), (e,) in zip(features, values, exists, strict=True)}
    lepton, *jets, met = (vector.obj(pt=a, eta=b, phi=c, mass=d) for a, b, c, d in objects[0].astype(float).tolist())
    triplets = [
        jets[i] + jets[j] + jets[k] for i, j, k in [(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3)][: 1 + 3 * (seed % 2)]
    ]
    flat = vector.obj(pt=lepton.pt, eta=0, phi=lepton.phi, mass=lepton.mass)
    for name, value in {
        "mass(jet1 + jet3)": (jets[0] + jets[2]).mass,
        "mass(lepton + jet1 + jet2)": (lepton + jets[0] + jets[1]).mass,
        "mass(lepton + met)": (flat + met).mass,
        "mass of the hardest jet triplet": max(triplets, key=lambda each: each.pt).mass,
        "pt(jet1 + jet2)": (jets[0] + jets[1]).pt,
    }.items():
        assert np.exp(found[name]) == pytest.approx(np.hypot(value, 1), rel=1e-4), name
    assert np.exp(found["dR(jet1, jet2)"]) == pytest.approx(np.hypot(jets[0].deltaR(jets[1]), 0.1), rel=1e-4)
    assert found["dphi(lepton + met, jet1)"] == pytest.approx(abs((lepton + met).deltaphi(jets[0])), abs=1e-4)
    assert (found["mass(jet1 + jet4)"] is None) == (seed % 2 == 0)


def scanned(inputs, weights):
    data = TrainingSet.of([each.astype(np.float32) for each in inputs], weights)
    features = Features.learn(Reader(slots=Slots(collections=[]), observables=list("abcd")), data.inputs)
    return FeatureScan(features, features.of_all(data.inputs), data.size), data


@pytest.mark.parametrize("kind", ["unequal sizes", "negative", "paired"])
def test_false_alarms_are_rare(kind):
    alarms = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        inputs = [rng.exponential(size=(size, 4)) for size in (4000, 300 if kind == "unequal sizes" else 4000)]
        inputs[1] = inputs[0] if kind == "paired" else inputs[1]
        weights = [rng.normal(1, 1.2 if kind == "negative" else 0.1, len(each)) for each in inputs]
        scan, data = scanned(inputs, weights)
        alarms += find_difference(scan, data, rng.normal(size=len(data))).found
    # At the nominal rate of 1.8%, four or more of 40 happen 0.6% of the time.
    assert alarms < 4


def test_a_large_sample_is_thinned_without_bias(rng, monkeypatch):
    monkeypatch.setattr(training_set, "MOST_EVENTS", 1000)
    x = rng.normal(size=(20_000, 1)).astype(np.float32)
    # The alternative is a few of the nominal events, which are all kept, and must not then dominate the nominal.
    data = TrainingSet.of([x, x[x[:, 0] > 2]], [np.ones(20_000), np.ones((x > 2).sum())])
    assert len(data) < 1600
    assert np.count_nonzero(data.weights[1]) == (x > 2).sum()
    assert abs(data.shares[0] @ data.inputs[:, 0]) < 3.5 / np.sqrt(1000)


def test_the_scans_z_is_that_of_the_plain_score_test(rng):
    scan, data = scanned([rng.normal(size=(3000, 4)), rng.normal(0.1, size=(2000, 4))], [np.ones(3000), np.ones(2000)])
    residual, information = residuals(data, np.zeros(len(data)))
    for z, bump, _ in scan.tests(residual, information).best(residual):
        term = bump(scan.values, scan.exists)
        term -= term.mean()
        variance = max(term**2 @ residual**2, term**2 @ information)
        # The scan takes each cell at its mean, which blurs the narrowest bumps by a few percent.
        assert z == pytest.approx(abs(term @ residual) / np.sqrt(variance), rel=0.1)


def test_the_regression_agrees_with_scikit_learn(rng):
    from sklearn.linear_model import LogisticRegression

    _, data = scanned([rng.normal(size=(3000, 4)), rng.normal(0.5, size=(1000, 4))], [rng.random(3000), np.ones(1000)])
    terms = np.vstack([np.ones(len(data), np.float32), data.inputs.T])
    found = Regression(lambda rows: terms[:, rows], data, 1.0).fit(np.zeros(5), np.array([1e-6, *[50.0] * 4]))
    theirs = LogisticRegression(C=1 / 50).fit(data.inputs, data.weights[1] > 0, data.weights.sum(axis=0))
    wanted = [theirs.intercept_[0] - np.log(data.sizes[1] / data.sizes[0]), *theirs.coef_[0]]
    # The fit stops within sqrt(CONVERGED) = 0.22 of the coefficients' standard deviations, which are 0.04.
    np.testing.assert_allclose(found, wanted, atol=0.009)


@given(st.lists(st.integers(-(2**62), 2**62), max_size=60, unique=True))
def test_the_memory_is_a_dictionary(numbers):
    keys, half = np.array(numbers, dtype=np.int64), len(numbers) // 2
    memory = Memory.of(keys[:half], 1.0 + np.arange(half))
    assert memory(keys).tolist() == [*range(1, half + 1), *[0] * (len(keys) - half)]
