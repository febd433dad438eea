import awkward as ak
import numpy as np
import pytest
import torch
import toys
from scipy.stats import ks_2samp

import pyhf_neural as pn
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.events import sources
from pyhf_neural.events.jets import Side
from pyhf_neural.unfold.diffusion import Diffusion
from pyhf_neural.unfold.pairs import read_pairs

FIELDS = ("pt", "eta", "phi", "mass")


def reco_only(pairs):
    return {name: values for name, values in pairs.items() if "truth" not in name}


def check_posterior(model, draws, tolerance, mean=0.0, width=1.0):
    conditioning = model.condition(toys.gaussian(100_000, np.random.default_rng(1), mean, width))
    reco = mean + np.array([-1.0, 0.0, 1.0])
    found = model.unfold({"reco": reco}, draws=draws, conditioning=conditioning)["x"].reshape(3, -1)
    centre, spread = toys.gaussian_posterior(reco, mean, width)
    np.testing.assert_allclose(found.mean(axis=1), centre, atol=tolerance * spread)
    np.testing.assert_allclose(found.std(axis=1), spread, rtol=tolerance)


def test_closed_form_posterior_under_the_training_prior_and_another(rng):
    model = pn.Unfolder(features=toys.GAUSSIAN, steps=500).fit(toys.gaussian(150_000, rng))
    check_posterior(model, 10_000, 0.05)
    check_posterior(model, 10_000, 0.07, mean=0.5, width=0.6)


def test_signed_training_weights(rng):
    ghosts = [
        toys.gaussian(15_000, rng, mean=1.0, width=0.5) | {"weight": np.full(15_000, sign)} for sign in (1.0, -1.0)
    ]
    parts = [toys.gaussian(90_000, rng) | {"weight": np.ones(90_000)}, *ghosts]
    model = pn.Unfolder(features=toys.GAUSSIAN, steps=500).fit(
        {key: np.concatenate([p[key] for p in parts]) for key in parts[0]}
    )
    check_posterior(model, 10_000, 0.07)


def test_unseen_peak(unfolder, rng):
    data = toys.joined(toys.pairs(10_000, rng), toys.pairs(10_000, rng, peak=150))
    found = unfolder.unfold(reco_only(data))
    assert ks_2samp(found["pt"], data["truth_pt"]).statistic < 0.012
    rank = (found["pt"] < data["truth_pt"][found["entry"]]).reshape(-1, 8).sum(axis=1)
    np.testing.assert_allclose(np.bincount(rank) / len(rank), 1 / 9, atol=0.012)
    assert found["weight"].sum() == pytest.approx(20_000, rel=0.005)


def test_valid_four_vectors_from_awkward_jets(unfolder, rng):
    data = reco_only(toys.pairs(2000, rng))
    for row, name, value in (
        (0, "mass", 0),
        (1, "mass", -1e-5),
        (2, "pt", 1e5),
        (3, "eta", 9),
        (4, "phi", np.pi),
        (5, "pt", 0.01),
    ):
        data[f"reco_{name}"][row] = value
    found = unfolder.unfold(data)
    assert set(found["entry"]) == set(np.flatnonzero(np.isfinite(data["reco_pt"])))
    assert (found["pt"] >= 20).all()
    assert (abs(found["eta"]) <= 4).all()
    assert (abs(found["phi"]) <= np.pi).all()
    mass = np.sqrt(np.maximum(found["e"] ** 2 - found["px"] ** 2 - found["py"] ** 2 - found["pz"] ** 2, 0))
    np.testing.assert_allclose(mass, found["mass"], atol=1e-2, rtol=1e-5)


def test_chunks_files_and_phi_convention_change_nothing(unfolder, rng, tmp_path, monkeypatch):
    data = reco_only(toys.pairs(3000, rng))
    whole = unfolder.unfold(data)
    assert not np.allclose(unfolder.unfold(data, seed=1)["pt"], whole["pt"])
    monkeypatch.setattr(sources, "CHUNK", 700)
    turned = ak.Array(data | {"reco_phi": data["reco_phi"] % (2 * np.pi)})
    for index, part in enumerate((turned[:1000], turned[1000:])):
        ak.to_parquet(part, tmp_path / f"{index}.parquet")
    split = unfolder.unfold(tmp_path / "*.parquet")
    for name, values in whole.items():
        np.testing.assert_allclose(split[name], values, rtol=1e-4, atol=2e-3)


def test_data_unlike_the_training(unfolder, rng):
    data = reco_only(toys.pairs(20_000, rng))
    assert unfolder.condition(data).concerns == ()
    with pytest.raises(pn.UserError, match="MeV"):
        unfolder.unfold(data | {"reco_pt": 1000 * data["reco_pt"]})
    sharp = data | {"reco_pt": np.where(np.arange(20_000) % 5, data["reco_pt"], 30 + 0 * data["reco_pt"])}
    assert "detector or the selection" in unfolder.condition(sharp).concerns[0]
    assert "outside the training range" in unfolder.condition(data | {"reco_eta": 2 * data["reco_eta"]}).concerns[0]


def test_paper_preset_runs_and_needs_enough_jets(rng, tmp_path):
    pn.Unfolder(preset="paper", steps=3).fit(toys.pairs(3000, rng)).save(tmp_path / "paper")
    model = pn.Unfolder.load(tmp_path / "paper")
    assert sum(p.numel() for p in model.model.posterior.parameters()) == pytest.approx(1.1e6, rel=0.1)
    few = reco_only(toys.pairs(10, rng, slope=100))
    with pytest.raises(pn.UserError, match="Six moments need 1000"):
        model.unfold(few)
    found = model.unfold(few, draws=1, conditioning=model.condition(toys.pairs(2000, rng)))
    assert (found["pt"] >= 20).all()
    assert (found["mass"] >= 0).all()


def test_ancestral_sampler_and_its_loss_with_the_exact_denoiser():
    diffusion, mean, width = Diffusion("noise", steps=500), 1.5, 0.4
    kept = torch.from_numpy(np.cumprod(1 - np.linspace(1e-4, 0.02, 500))).float()

    def exact(x, time):
        share = kept[(time * 500).long()]
        return (x - share.sqrt() * mean) * (1 - share).sqrt() / (share * width**2 + 1 - share)

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(40_000, 1, 1, generator=generator)
    drawn = diffusion.sample(exact, noise, generator)
    assert drawn.mean().item() == pytest.approx(mean, abs=0.02 * width)
    assert drawn.std().item() == pytest.approx(width, rel=0.02)
    least = (kept * width**2 / (kept * width**2 + 1 - kept)).mean().item()
    assert diffusion.loss(exact, mean + width * noise, generator).mean().item() == pytest.approx(least, rel=0.05)


@pytest.mark.parametrize("settings", [{"preset": "paper", "steps": 3}, {"moments": "six", "steps": 30}])
def test_moments_that_never_varied_in_training_change_nothing(settings, rng):
    model = pn.Unfolder(**settings).fit(imperfect(3000, rng, electrons=0.01))
    few = reco_only(toys.pairs(5, rng, slope=100))
    soft, hard = (model.condition(toys.pairs(2000, rng, slope=slope)) for slope in (40, 80))
    assert "six moments lie far" in hard.concerns[-1]
    first, second = (model.unfold(few, draws=1, conditioning=each) for each in (soft, hard))
    for name in (*FIELDS, "weight"):
        np.testing.assert_array_equal(first[name], second[name])


def test_a_symmetric_spectrum_is_not_far_from_itself(rng):
    model = pn.Unfolder(features=toys.GAUSSIAN, moments="six", steps=3).fit(toys.gaussian(50_000, rng))
    for _ in range(5):
        assert abs(model.condition(toys.gaussian(50_000, rng)).vector).max() < 4


def test_six_moments_match_numpy(unfolder, rng):
    data = toys.pairs(5000, rng)
    pt = data["reco_pt"][np.isfinite(data["reco_pt"])]
    plain = [pt.mean(), *(np.mean((pt - pt.mean()) ** n) ** (1 / n) for n in range(2, 7))]
    np.testing.assert_allclose(unfolder.condition(data).moments.six, plain, rtol=1e-5)


def imperfect(size, rng, electrons):
    """Misses at low pT, and a share of nearly massless fakes."""
    data = toys.pairs(size, rng, slope=40)
    fake = rng.random(size) < electrons
    miss = ~fake & (rng.random(size) < 0.5 * np.exp(-(data["truth_pt"] - 20) / 20))
    data["reco_mass"] = data["reco_mass"] * np.where(fake, 0.35, 1)
    for name in FIELDS:
        data[f"truth_{name}"][fake], data[f"reco_{name}"][miss] = np.nan, np.nan
    return data


def test_fakes_and_misses_of_an_unseen_mixture(rng):
    model = pn.Unfolder(steps=500).fit(imperfect(30_000, rng, 0.01), imperfect(30_000, rng, 0.3))
    for electrons in (0.03, 0.25):
        data = imperfect(20_000, rng, electrons)
        found, edges = model.unfold(reco_only(data)), [20, 35, 60, 1000]
        truth = np.histogram(data["truth_pt"], edges)[0]
        np.testing.assert_allclose(np.histogram(found["pt"], edges, weights=found["weight"])[0], truth, rtol=0.05)


def test_smearing_follows_its_formulas():
    truth = {
        "pt": np.full(200_000, 120.0),
        "eta": np.zeros(200_000),
        "phi": np.zeros(200_000),
        "mass": np.full(200_000, 10.0),
    }
    reco = pn.smear(truth, mass_width=0.1)
    assert reco["reco_pt"].mean() == pytest.approx(120 * 0.6639, rel=1e-3)
    widths = [
        reco["reco_pt"].std(),
        reco["reco_eta"].std(),
        reco["reco_phi"].std(),
        np.log(reco["reco_mass"] / reco["reco_pt"]).std(),
    ]
    np.testing.assert_allclose(widths, [np.sqrt(11.09 + 60.48 + 12.96), 0.047366, 0.07105, 0.1], rtol=0.01)


def test_training_on_truth_alone(rng):
    model = pn.Unfolder(truth={name: name for name in FIELDS}, smear={}, steps=300).fit(toys.jets(20_000, rng))
    data = toys.pairs(5000, rng)
    assert ks_2samp(model.unfold(reco_only(data))["pt"], data["truth_pt"]).statistic < 0.025


@pytest.mark.parametrize("match", [{"dr": 0.3}, {"index": "reco_index"}])
def test_matching(match):
    events = {
        "truth_pt": [[50, 30, 25], [], [40]],
        "truth_eta": [[0, 1, 2], [], [0]],
        "truth_phi": [[3.1, 0, 0], [], [0]],
        "reco_pt": [[33, 55, 22, 21], [27], [44]],
        "reco_eta": [[1.05, 0, 1.2, -2], [0], [2]],
        "reco_phi": [[0, -3.1, 0, 0], [0], [0]],
        "reco_index": [[1, 0, -1, 7], [0], [1]],
    }
    sample, settings = pn.Sample(events), UnfolderSettings.parse({"match": match})
    for side in ("truth", "reco"):
        settings = Side(settings, side).resolved(sample).settings
    pairs = read_pairs([sample], settings, 0)
    found = zip(pairs.event, np.nan_to_num(pairs.truth[:, 0]), np.nan_to_num(pairs.reco[:, 0]), strict=True)
    assert set(found) == {
        (0, 30, 33),
        (0, 50, 55),
        (0, 0, 22),
        (0, 0, 21),
        (0, 25, 0),
        (1, 0, 27),
        (2, 0, 44),
        (2, 40, 0),
    }


@pytest.mark.parametrize(
    ("layout", "name"), [("delphes", "delphes_ttbar"), ("nanoaod", "nano_tt_v12"), ("physlite", "PHYSLITE_example")]
)
def test_real_layouts_pair_up(shared, layout, name):
    model = pn.Unfolder(layout=layout)
    sample, settings = model.sample(shared / f"formats/{name}.root"), model.settings
    for side in ("truth", "reco"):
        settings = Side(settings, side).resolved(sample).settings
    pairs = read_pairs([sample], settings, 0)
    assert np.nanmedian(pairs.reco[:, 0] / pairs.truth[:, 0]) == pytest.approx(1, abs=0.15)
    assert 0 < pairs.fake.mean() < 0.7
