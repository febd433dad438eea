"""The per-object model, against closed forms and known truth. Tolerances are SIGMAS of the stated error."""

import awkward as ak
import hist
import numpy as np
import pytest
import torch
import toys
from scipy.stats import ks_2samp

import pyhf_neural as pn
from pyhf_neural.unfold.diffusion import Diffusion

FIELDS = ("pt", "eta", "phi", "mass")
SIGMAS = 4
# The Kolmogorov-Smirnov distance that a sample of n passes with probability 0.999 is this over sqrt(n).
KS = 1.95


def reco_only(pairs):
    return {name: values for name, values in pairs.items() if "truth" not in name}


def for_features(*names, **settings):
    features = {name: {"truth": f"truth_{name}", "reco": f"reco_{name}"} for name in names}
    return pn.Unfolder(features=features, **settings)


def measured(rng, **truth):
    reco = {f"reco_{name}": values + rng.normal(0, 0.5, len(values)) for name, values in truth.items()}
    return reco | {f"truth_{name}": values for name, values in truth.items()}


def check_bins(found, name, data, edges):
    """Unfolded less true counts vary less than two independent samples do."""
    true = np.histogram(data[f"truth_{name}"], edges)[0]
    gap = np.histogram(found[name], edges, weights=found["weight"])[0] - true
    assert abs(gap / np.sqrt(2 * true)).max() < SIGMAS


def check_posterior(model, pairs, mean=0.0, width=1.0):
    """A posterior at one point rests on the training pairs within about a resolution of it: a quarter of them."""
    conditioning = model.condition(toys.gaussian(100_000, np.random.default_rng(1), mean, width))
    reco, draws = mean + np.array([-1.0, 0.0, 1.0]), 10_000
    found = model.unfold({"reco": reco}, draws=draws, conditioning=conditioning)
    x, weight = found["x"].reshape(3, -1), found["weight"].reshape(3, -1)
    centre, spread = toys.gaussian_posterior(reco, mean, width)
    error = spread * np.sqrt(1 / draws + 4 / pairs + 4 / 100_000)
    np.testing.assert_allclose((x * weight).sum(axis=1), centre, atol=SIGMAS * error)
    np.testing.assert_allclose(np.sqrt(((x - centre[:, None]) ** 2 * weight).sum(axis=1)), spread, atol=SIGMAS * error)


def test_closed_form_posterior_with_signed_weights_under_two_priors(rng):
    """Pairs of opposite weights, from another spectrum, cancel."""
    ghosts = [toys.gaussian(15_000, rng, 1.0, 0.5) | {"weight": np.full(15_000, sign)} for sign in (1.0, -1.0)]
    parts = [toys.gaussian(90_000, rng) | {"weight": np.ones(90_000)}, *ghosts]
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    model, effective = pn.Unfolder(features=toys.GAUSSIAN, steps=400).fit(joined), 90_000**2 / 120_000
    check_posterior(model, effective)
    check_posterior(model, effective, mean=0.5, width=0.6)


def test_a_posterior_with_two_modes_follows_the_prior(rng):
    def sample(positive):
        x = np.where(rng.random(20_000) < positive, 1, -1) * rng.normal(3, 0.7, 20_000)
        return {"truth_x": x, "reco_x": np.where(rng.random(20_000) < 0.3, -x, x) + rng.normal(0, 0.3, 20_000)}

    found = for_features("x").fit(sample(0.5)).unfold(sample(0.8), draws=32)
    # The measured share of positives has the error sqrt(0.25 / n) in both samples, and is diluted by 1 - 2 * 0.3.
    error = np.sqrt(2 * 0.25 / 20_000) / 0.4
    assert np.average(found["x"] > 0, weights=found["weight"]) == pytest.approx(0.8, abs=SIGMAS * error)
    # Only the diffusion can empty the gap between the modes, where a single bump has a fifth of its draws.
    assert np.mean(abs(found["x"]) < 1) < 0.05


def test_a_peak_a_count_a_constant_and_a_tie_in_later_features(rng):
    def sample(peak):
        x, n = rng.normal(0, 2, 30_000), rng.poisson(3, 30_000)
        y = np.where(rng.random(30_000) < peak, rng.normal(1, 0.5, 30_000), rng.normal(0, 3, 30_000))
        columns = measured(rng, x=x, y=y, fixed=np.full(30_000, 7.0), tied=2 * x + 1)
        missed = rng.random(30_000) < 0.1
        columns |= {"truth_n": n, "reco_n": rng.binomial(n, 0.9)}
        return columns | {name: np.where(missed, -99, values) for name, values in reco_only(columns).items()}

    data = sample(0.2)
    found = for_features("x", "y", "n", "fixed", "tied", steps=400).fit(sample(0)).unfold(data)
    assert (data["reco_x"][found["entry"]] != -99).all()
    check_bins(found, "y", data, [-3, -1, 0, 0.5, 1.5, 2, 3, 5])
    check_bins(found, "n", data, [0, 1, 2, 3, 4, 20])
    np.testing.assert_array_equal(found["n"], np.rint(found["n"]))
    np.testing.assert_array_equal(found["fixed"], 7)
    np.testing.assert_allclose(found["tied"], 2 * found["x"] + 1, atol=1e-4)


def test_unseen_peak(unfolder, rng):
    data = toys.joined(toys.pairs(10_000, rng), toys.pairs(10_000, rng, peak=150))
    found = unfolder.unfold(reco_only(data))
    assert ks_2samp(found["pt"], data["truth_pt"]).statistic < KS / np.sqrt(20_000)
    rank = (found["pt"] < data["truth_pt"][found["entry"]]).reshape(-1, 8).sum(axis=1)
    np.testing.assert_allclose(np.bincount(rank) / len(rank), 1 / 9, atol=SIGMAS * np.sqrt(1 / 9 * 8 / 9 / len(rank)))


def test_the_priors_linearisation_predicts_a_refit(unfolder, rng):
    model, table = unfolder.model, unfolder.simulation[::10]
    rows = model.reco.read(pn.Sample(toys.pairs(30_000, rng, slope=50)))
    change = 0.1 * np.tanh(rows.values[:, 0] / 50 - 1) + 0.1 * np.tanh(rows.values[:, 1])
    before, after = (model.fit_prior(model.summarise(rows.values, weight)) for weight in (rows.weight, 1 + change))
    region = table.weight * model.truth.observe("pt > 80 && eta > 0", table.truth)
    predicted = (region * before.factors(table)) @ before.directions(table) @ (change @ before.influence(rows.values))
    # The linearisation holds the penalties fixed, and neglects the change's square, which is a tenth of it.
    assert predicted == pytest.approx(region @ (after.factors(table) - before.factors(table)), rel=0.15)


def test_valid_four_vectors_from_awkward_jets(unfolder, rng):
    data = reco_only(toys.pairs(2000, rng))
    odd = [("mass", 0), ("mass", -1e-5), ("pt", 1e5), ("eta", 9), ("phi", np.pi), ("pt", 0.01)]
    for row, (name, value) in enumerate(odd):
        data[f"reco_{name}"][row] = value
    found = unfolder.unfold(data)
    assert set(found["entry"]) == set(np.flatnonzero(np.isfinite(data["reco_pt"])))
    assert np.isfinite(found["weight"]).all()
    assert ((found["pt"] >= 20) & (abs(found["eta"]) <= 4) & (abs(found["phi"]) <= np.pi)).all()
    mass = np.sqrt(np.maximum(found["e"] ** 2 - found["px"] ** 2 - found["py"] ** 2 - found["pz"] ** 2, 0))
    np.testing.assert_allclose(mass, found["mass"], atol=1e-2, rtol=1e-5)


def test_files_and_phi_convention_change_nothing(unfolder, rng, tmp_path):
    data = reco_only(toys.pairs(3000, rng))
    whole = unfolder.unfold(data)
    assert not np.allclose(unfolder.unfold(data, seed=1)["pt"], whole["pt"])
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


@pytest.mark.parametrize("observable", ["HT", "mjj", "Sum$(pt)", "pt[0]"])
def test_event_observables_are_refused(unfolder, rng, observable):
    with pytest.raises(pn.UserError, match="Train a whole-event model"):
        unfolder.spectrum(toys.pairs(500, rng), hist.axis.Regular(3, 0, 300, name=observable))


def test_a_training_that_does_not_close_is_an_error(rng, monkeypatch, cli, tmp_path):
    monkeypatch.setattr("pyhf_neural.unfold.objects.model.gain", lambda odds, truth, _: 1.2 + 0 * truth[..., 0])
    ak.to_parquet(ak.Array(toys.pairs(10_000, rng)), tmp_path / "pairs.parquet")
    (tmp_path / "jets.yml").write_text("unfolding: {train: pairs.parquet, steps: 20}")
    assert "the yield is off by +" in cli("unfold", "train", tmp_path / "jets.yml", "-o", tmp_path / "model", code=1)
    assert not (tmp_path / "model").exists()


def test_the_networks_never_see_held_out_rows(rng, unchecked):
    first = toys.gaussian(3000, rng)
    model = pn.Unfolder(features=toys.GAUSSIAN, steps=20).fit(first)
    held_out = model.simulation.held_out
    truth = first["truth"].copy()
    truth[held_out] = rng.permutation(truth[held_out])
    other = pn.Unfolder(features=toys.GAUSSIAN, steps=20).fit(first | {"truth": truth})
    assert held_out.mean() == pytest.approx(0.1, abs=SIGMAS * np.sqrt(0.09 / 3000))
    np.testing.assert_allclose(other.loss, model.loss, rtol=1e-4)


def test_a_model_remembers_its_cut_and_weight(rng, unchecked, tmp_path):
    def sample():
        return toys.gaussian(4000, rng) | {"good": np.arange(4000) % 2, "mcWeight": np.full(4000, 0.5)}

    pn.Unfolder(features=toys.GAUSSIAN, steps=5).fit(pn.Sample(sample(), cut="good", weight="mcWeight")).save(
        tmp_path / "m"
    )
    model = pn.Unfolder.load(tmp_path / "m")
    with pytest.raises(pn.UserError, match="cut 'good', but 2,000 entries"):
        model.unfold(sample())
    assert model.unfold(pn.Sample(sample(), cut="good"))["weight"].sum() == pytest.approx(1000)
    assert model.unfold(pn.Sample(sample(), cut="good", recorded=True))["weight"].sum() == pytest.approx(2000)


def test_paper_preset_runs_and_needs_enough_jets(rng, tmp_path, unchecked):
    pn.Unfolder(preset="paper", steps=3).fit(toys.pairs(3000, rng)).save(tmp_path / "paper")
    model = pn.Unfolder.load(tmp_path / "paper")
    assert sum(p.numel() for p in model.model.networks.posterior.parameters()) == pytest.approx(1.1e6, rel=0.1)
    few = reco_only(toys.pairs(5, rng, slope=100))
    with pytest.raises(pn.UserError, match="Six moments need 1000"):
        model.unfold(few)
    soft, hard = (model.condition(toys.pairs(2000, rng, slope=slope)) for slope in (30, 80))
    assert "six moments lie far" in hard.concerns[-1]
    # Moments that never varied in the training change nothing.
    first, second = (model.unfold(few, draws=1, conditioning=each) for each in (soft, hard))
    np.testing.assert_array_equal(first["pt"], second["pt"])
    assert ((first["pt"] >= 20) & (first["mass"] >= 0)).all()


@pytest.mark.parametrize("diffusion", [Diffusion("noise", steps=500), Diffusion("velocity", steps=30)])
def test_samplers_and_losses_with_the_exact_denoiser(diffusion):
    mean, width, size = 1.5, 0.4, 40_000
    kept = torch.from_numpy(np.cumprod(1 - np.linspace(1e-4, 0.02, 500))).float()

    def exact(x, time):
        share = kept[(time * 500).long()] if diffusion.predicts == "noise" else (time * np.pi / 2).cos() ** 2
        cos, sin = share.sqrt(), (1 - share).sqrt()
        gap = (x - cos * mean) / (share * width**2 + 1 - share)
        return sin * gap if diffusion.predicts == "noise" else cos * sin * gap - sin * (mean + cos * width**2 * gap)

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(size, 1, 1, generator=generator)
    drawn = diffusion.sample(exact, noise, generator)
    assert drawn.mean().item() == pytest.approx(mean, abs=SIGMAS * width / np.sqrt(size))
    assert drawn.std().item() == pytest.approx(width, rel=SIGMAS / np.sqrt(2 * size))
    least = (kept * width**2 / (kept * width**2 + 1 - kept)).mean().item() if diffusion.predicts == "noise" else width
    losses = diffusion.loss(exact, mean + width * noise, generator)
    assert losses.mean().item() == pytest.approx(least, abs=SIGMAS * losses.std().item() / np.sqrt(size))


def test_six_moments_match_numpy(unfolder, rng):
    data = toys.pairs(5000, rng)
    pt = data["reco_pt"][np.isfinite(data["reco_pt"])]
    plain = [pt.mean(), *(np.mean((pt - pt.mean()) ** n) ** (1 / n) for n in range(2, 7))]
    np.testing.assert_allclose(unfolder.condition(data).summary.six, plain, rtol=1e-5)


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
    model = pn.Unfolder(steps=300).fit(imperfect(30_000, rng, 0.01), imperfect(30_000, rng, 0.3))
    for electrons in (0.03, 0.25):
        data = imperfect(20_000, rng, electrons)
        check_bins(model.unfold(reco_only(data)), "pt", data, [20, 35, 60, 1000])


def test_smearing_follows_its_formulas():
    size = 200_000
    truth = {name: np.full(size, value) for name, value in zip(FIELDS, (120.0, 0, 0, 10.0), strict=True)}
    reco = pn.smear(truth, mass_width=0.1)
    widths = [np.sqrt(11.09 + 60.48 + 12.96), 0.047366, 0.07105, 0.1]
    assert reco["reco_pt"].mean() == pytest.approx(120 * 0.6639, abs=SIGMAS * widths[0] / np.sqrt(size))
    found = [reco["reco_pt"], reco["reco_eta"], reco["reco_phi"], np.log(reco["reco_mass"] / reco["reco_pt"])]
    np.testing.assert_allclose(np.std(found, axis=1), widths, rtol=SIGMAS / np.sqrt(2 * size))


def test_training_on_truth_alone_with_a_tied_mass(rng):
    def jets(size):
        return (truth := toys.jets(size, rng)) | {"mass": 0.1 * truth["pt"]}

    model = pn.Unfolder(truth={name: name for name in FIELDS}, smear={"min_pt": 12}, steps=300).fit(jets(20_000))
    data = pn.smear(jets(5000), min_pt=12)
    check_bins(model.unfold(reco_only(data)), "pt", data, [20, 30, 50, 1000])
