"""The DSNN beside its peers on W+jets and on moved peaks, its tests and its band on toys, and the pull of mu."""

import sys
import time
from functools import partial

import awkward as ak
import common
import hist
import numpy as np
import toys
import uproot
from common import DATA, OBJECTS, show

import pyhf_neural as pn
from pyhf_neural.events.histograms import Binning, histograms

NOMINAL, ALTERNATIVE = (str(DATA / f"wjets/wjets_{generator}_{{}}.root") for generator in ("sherpa", "pythia"))
TRAIN, TEST = ([name.format(part) for name in (NOMINAL, ALTERNATIVE)] for part in ("train", "test"))
FEW = 5000


def _cpu(function):
    start = time.process_time()
    return function(), time.process_time() - start


def _tree_inputs():
    return [*common.scorer("reweighting").OBSERVABLES, "nJetsAll", "Jet_flavour[0]", "Jet_flavour[1]"]


def _hep_ml():
    from hep_ml.reweight import GBReweighter

    observables = _tree_inputs()

    def table(path):
        parts = pn.Sample(path).map(
            lambda c: np.column_stack([*map(c.values, observables), c.weight]), observables, label=""
        )
        return np.vstack(list(parts))

    nominal, alternative = map(table, TRAIN)
    model = GBReweighter(
        n_estimators=150, max_depth=4, learning_rate=0.1, gb_args={"subsample": 0.4, "random_state": 0}
    )
    model.fit(nominal[:, :-1], alternative[:, :-1], nominal[:, -1], alternative[:, -1])
    return lambda path: model.predict_weights(table(path)[:, :-1])


def _default():
    return pn.Reweighter(OBJECTS).fit(*TRAIN)


def _scored(title, methods):
    score, rows = common.scorer("reweighting"), []
    samples = [score.read(path) for path in TEST]
    trained = {name: _cpu(fit) for name, fit in methods.items()}
    # In turns, so that other work on the machine slows all alike.
    times = [{name: _cpu(lambda m=model: [*map(m, TEST)])[1] for name, (model, _) in trained.items()} for _ in range(7)]
    for name, (model, training) in trained.items():
        factors = [model(path) for path in TEST]
        scores, rate = (
            score.score(*samples, *factors),
            sum(map(len, factors)) / min(each[name] for each in times) / 1000,
        )
        rows.append(
            {"method": name, **scores, "worst": scores["worst"][1], "training s": training, "1000 events/s": rate}
        )
    show(title, rows)


def table():
    _scored(
        "Sherpa to Pythia, on the test files. Times are CPU times, with reading",
        {"hep_ml": _hep_ml, "default": _default},
    )


def published():
    methods = {
        "paper": lambda: pn.Reweighter(OBJECTS, preset="paper").fit(*TRAIN),
        "BDT": lambda: pn.Reweighter(method="bdt", observables=_tree_inputs()).fit(*TRAIN),
    }
    _scored("The published methods, on the test files", methods)


def template_errors(factors, nominal, few, alternative, observables):
    """The RMS relative error of the learned and of the two-point templates, in 20 equally filled bins."""
    errors = []
    for name in observables:
        edges = np.quantile(alternative[name][alternative[name] != -99], np.linspace(0, 1, 21))[1:-1]

        def shares(sample, factor=1, name=name, edges=edges):
            weight, there = sample["weight"].astype(float) * factor, sample[name] != -99
            return np.bincount(np.searchsorted(edges, sample[name][there]), weight[there], 20) / weight.sum()

        errors.append(np.array([shares(nominal, factors), shares(few)]) / shares(alternative) - 1)
    return np.sqrt(np.mean(np.square(errors), axis=(0, 2)))


def few():
    score, events = common.scorer("reweighting"), uproot.open(TRAIN[1])["Events"].arrays(entry_stop=FEW)
    model, training = _cpu(lambda: pn.Reweighter(OBJECTS).fit(TRAIN[0], events))
    samples, first = (
        [score.read(path) for path in TEST],
        {name: each[:FEW] for name, each in score.read(TRAIN[1]).items()},
    )
    scores = score.score(*samples, *map(model, TEST))
    learned, plain = template_errors(model(TRAIN[0]), score.read(TRAIN[0]), first, samples[1], score.OBSERVABLES)
    errors = {"RMS learned": learned, "RMS two-point": plain, "ratio": learned / plain}
    show(
        f"With the first {FEW} Pythia events",
        [{**scores, "worst": scores["worst"][1], **errors, "training s": training}],
    )


def shifts():
    # That scorer imports the one for whole events.
    sys.modules.setdefault("events", common.scorer("events"))
    score, rows = common.scorer("shifts"), []
    for pair in ("higgs", "top"):
        train, test = (
            [DATA / f"shifts/{pair}_{side}_{part}.parquet" for side in ("nominal", "alternative")]
            for part in ("train", "test")
        )
        model, training = _cpu(lambda train=train: pn.Reweighter().fit(*train))
        scores = score.score(*map(ak.from_parquet, test), model(test[0]))
        rows.append({"pair": pair, "chi2_ndf": scores["chi2_ndf"], **scores["peaks"], "training s": training})
    show("Moved mass peaks, on the test files", rows)


def alarms(repeats=20, size=2000):
    events, rows = uproot.open(TRAIN[0])["Events"].arrays(), []
    pairs = np.random.default_rng(0).permutation(len(events))[: 2 * repeats * size].reshape(repeats, 2, size)
    for seed, (first, second) in enumerate(pairs):
        rows.append(pn.Reweighter(OBJECTS, seed=seed).fit(events[first], events[second]).summary)
    found, largest = sum(row["differs"] for row in rows), max(row["significance"] for row in rows)
    show(f"{repeats} pairs of {size} Sherpa events", [{"differences found": found, "largest significance": largest}])


def slight(size=100_000):
    """A ratio that runs from 0.95 to 1.05 with the rank of HT, between independent samples."""
    rng = np.random.default_rng(0)
    nominal, pool = toys.events(size, rng), toys.events(round(1.05 * size), rng)
    ordered = np.sort(pool.HT.to_numpy())

    def ratio(events):
        return 0.95 + 0.1 * np.searchsorted(ordered, events.HT.to_numpy()) / len(ordered)

    model = pn.Reweighter().fit(nominal, pool[rng.random(len(pool)) < ratio(pool) / 1.05])
    errors = {"RMS error": (model(nominal) - ratio(nominal)).std(), "without": ratio(nominal).std()}
    show(
        f"A slight trend, {size} events a side",
        [{k: model.summary[k] for k in ("differs", "significance", "clearest")} | errors],
    )


def band_pulls(seed, size, negative, **settings):
    """(template - truth) / band in every bin of three observables, for fresh samples.

    The negative weights lie where every jet has a pT above 70, which holds 16% of the nominal events.
    """
    rng = np.random.default_rng(seed)
    nominal, alternative = (toys.events(size, rng, side, negative, corner=70.0) for side in (False, True))
    reweighter = pn.Reweighter(seed=seed, **settings).fit(nominal, alternative)
    # A large clean sample, so that what is left is the learned ratio's own error.
    probe, pulls = toys.events(15_000, rng), []
    truth = toys.true_ratio(probe) * reweighter.yield_ratio
    for name, low, high in (("HT", 60, 460), ("lead", 30, 270), ("eta", -2.4, 2.4)):
        variation = reweighter.variation(probe, hist.axis.Regular(8, low, high, name=name))
        expected = np.histogram(probe[name].to_numpy(), 8, (low, high), weights=truth)[0]
        pulls.append((variation.varied.values() - expected) / variation.band)
    return np.concatenate(pulls)


def band(repeats=8):
    rows = []
    for negative, size in ((0.0, 3000), (0.2, 20_000)):
        pulls = np.array(list(map(partial(band_pulls, size=size, negative=negative), range(repeats))))
        row = {"negative weights": negative, "events": size, "covered": (abs(pulls) < 1).mean()}
        rows.append(row | {"rms pull": np.sqrt((pulls**2).mean()), "largest mean pull": abs(pulls.mean(axis=0)).max()})
    show(f"The band against a known density ratio: {repeats} repeats, 24 bins", rows)


def pulls(repeats=800, luminosity=100, signal_scale=1000):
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
    common.main(__doc__, table, published, few, shifts, alarms, slight, band, pulls)
