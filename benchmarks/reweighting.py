"""The DSNN beside its peers on W+jets, the coverage of its band, and the pull of mu."""

from functools import partial

import common
import hist
import numpy as np
import toys
import uproot
from common import DATA, OBJECTS, show, timed

import pyhf_neural as pn
from pyhf_neural.events.histograms import Binning, histograms

NOMINAL, ALTERNATIVE = (str(DATA / f"wjets/wjets_{generator}_{{}}.root") for generator in ("sherpa", "pythia"))


def _hep_ml(observables):
    from hep_ml.reweight import GBReweighter

    def table(path):
        sample = pn.Sample(path)
        return np.vstack(
            list(sample.map(lambda c: np.column_stack([*map(c.values, observables), c.weight]), observables, label=""))
        )

    nominal, alternative = table(NOMINAL.format("train")), table(ALTERNATIVE.format("train"))
    model = GBReweighter(
        n_estimators=150, max_depth=4, learning_rate=0.1, gb_args={"subsample": 0.4, "random_state": 0}
    )
    model.fit(nominal[:, :-1], alternative[:, :-1], nominal[:, -1], alternative[:, -1])
    return lambda path: model.predict_weights(table(path)[:, :-1])


def _default():
    return pn.Reweighter(OBJECTS).fit(NOMINAL.format("train"), ALTERNATIVE.format("train"))


def table():
    score = common.scorer("reweighting")
    observables = [*score.OBSERVABLES, "nJetsAll", "Jet_flavour[0]", "Jet_flavour[1]"]
    train, test = ([name.format(part) for name in (NOMINAL, ALTERNATIVE)] for part in ("train", "test"))
    few = uproot.open(train[1])["Events"].arrays(entry_stop=5000)
    methods = {
        "none": lambda: lambda path: np.ones(len(pn.Sample(path))),
        "hep_ml": lambda: _hep_ml(observables),
        "default": _default,
        "default, 5,000 Pythia events": lambda: pn.Reweighter(OBJECTS).fit(train[0], few),
        "paper": lambda: pn.Reweighter(OBJECTS, preset="paper").fit(*train),
        "BDT": lambda: pn.Reweighter(method="bdt", observables=observables).fit(*train),
    }
    rows, samples = [], [score.read(path) for path in test]
    for name, fit in methods.items():
        model, training = timed(fit)
        factors, applying = timed(lambda model=model: [model(path) for path in test])
        scores = score.score(*samples, *factors)
        speed = {"training s": training, "1000 events/s": sum(map(len, factors)) / applying / 1000}
        rows.append({"method": name, **scores, "worst": scores["worst"][1], **(speed if name != "none" else {})})
    show("Sherpa to Pythia, on the test files", rows)


def band_pulls(seed, size, negative):
    """(template - truth) / band in every bin of three observables, for fresh samples."""
    rng = np.random.default_rng(seed)
    nominal, alternative = (toys.events(size, rng, side, negative) for side in (False, True))
    reweighter = pn.Reweighter(seed=seed).fit(nominal, alternative)
    # A large clean sample, so that what is left is the learned ratio's own error.
    probe, pulls = toys.events(15_000, rng), []
    truth = toys.true_ratio(probe) * reweighter.yield_ratio
    for name, low, high in (("HT", 60, 460), ("lead", 30, 270), ("eta", -2.4, 2.4)):
        variation = reweighter.variation(probe, hist.axis.Regular(8, low, high, name=name))
        expected = np.histogram(probe[name].to_numpy(), 8, (low, high), weights=truth)[0]
        pulls.append((variation.varied.values() - expected) / variation.band)
    return np.concatenate(pulls)


def band(repeats=50, size=2000):
    rows = []
    for negative in (0.0, 0.2):
        with common.processes() as pool:
            pulls = np.array(list(pool.map(partial(band_pulls, size=size, negative=negative), range(repeats))))
        worst = abs(pulls.mean(axis=0)).max()
        rows.append(
            {
                "negative weights": negative,
                "covered": (abs(pulls) < 1).mean(),
                "rms pull": np.sqrt((pulls**2).mean()),
                "largest mean pull": worst,
            }
        )
    show(f"The band against a known density ratio: {repeats} repeats of {size} + {size} events, 24 bins", rows)


def pulls(repeats=500, luminosity=100, signal_scale=1000):
    axis = hist.axis.Regular(14, 20, 300, name="mJJ")
    regions = {f"SR_{n}jet": Binning(axis, f"nJetsAll == {n}") for n in (2, 3)}
    files = {
        "WH": DATA / "wjets/wh.root",
        "Wjets": NOMINAL.format("train"),
        "ttbar": DATA / "wjets/ttbar.root",
        "WZ": DATA / "wjets/wz.root",
    }
    samples = {
        name: pn.Sample(path, scale=luminosity * (signal_scale if name == "WH" else 1)) for name, path in files.items()
    }
    filled = {name: histograms(sample, regions) for name, sample in samples.items()}
    plain = pn.build_workspace(
        {region: {name: each[region] for name, each in filled.items()} for region in regions}, normfactors={"WH": "mu"}
    )
    alternative = pn.Sample(ALTERNATIVE.format("train"), scale=luminosity)
    reweighter = _default()
    variations = {
        name: reweighter.variation(samples["Wjets"], axis, cut=each.cut, alternative=alternative)
        for name, each in regions.items()
    }
    varied = pn.add_variation(plain, variations, name="Wjets_generator", sample="Wjets")

    # Resampling a Poisson number of events is a Poisson fluctuation of their histogram.
    truth = filled | {"Wjets": histograms(pn.Sample(ALTERNATIVE.format("test"), scale=luminosity), regions)}
    means, rows = {region: sum(each[region].values() for each in truth.values()) for region in regions}, []
    for name, workspace in (("with the systematic", varied), ("without", plain)):
        rng, fits = np.random.default_rng(0), []
        for _ in range(repeats):
            observations = [{"name": region, "data": rng.poisson(mean).tolist()} for region, mean in means.items()]
            fits.append(pn.fit(dict(workspace) | {"observations": observations})["mu"])
        value, error = np.array(fits).T
        rows.append(
            {
                "model": name,
                "mean pull": ((value - 1) / error).mean(),
                "width": ((value - 1) / error).std(),
                "uncertainty": error.mean(),
            }
        )
    show(f"mu in {repeats} pseudo-data sets with Pythia's W+jets, at {luminosity}/pb, signal x {signal_scale}", rows)


if __name__ == "__main__":
    common.main(__doc__, table, band, pulls)
