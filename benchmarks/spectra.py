"""Measurements: coverage, pseudo-experiments, what the checks catch, the unbinned file, and the cost."""

import tempfile
import time
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import awkward as ak
import common
import hist
import numpy as np
import pyarrow.parquet as pq
import toys
from common import DATA, show

import pyhf_neural as pn
from pyhf_neural.results.budget import agreement
from pyhf_neural.unfold.whole.model import EventModel

EVENTS = DATA / "events"
FILES = ("validation/wprime", "test/ttbar_retuned", "test/zprime800", "test/wh")
SPECTRA = {
    "ht": hist.axis.Variable([60, 130, 170, 210, 260, 330, 450, 900], name="Sum$(jet_pt)"),
    "met": hist.axis.Variable([20, 40, 60, 85, 120, 250], name="met_pt"),
    "lepton": hist.axis.Variable([25, 35, 50, 70, 100, 200], name="lepton_pt[0]"),
    "jets": hist.axis.Variable([1.5, 2.5, 3.5, 4.5, 8.5], name="Length$(jet_pt)"),
    "mjj": hist.axis.Variable([20, 70, 100, 140, 200, 300, 600], name="mass(jet[0] + jet[1])"),
}
_model = cache(common.unfolder)


def cpu(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def _events(name):
    return ak.from_parquet(EVENTS / f"{name}.parquet")


def _scaled(sample, prefix, factor):
    scaled = [name for name in (f"{prefix}_pt", f"{prefix}_mass") if name in sample.branches]
    return sample.substituted({name: f"{factor} * {name}" for name in scaled})


def coverage(files=FILES):
    """The 18 scored observables, in 8 equally filled bins, against each file's own truth."""
    scorer, last, rows = common.scorer("events"), {}, []

    def observable(name):
        def function(events):
            if last.get("key") != (key := (len(events), ak.sum(events.GenMET_pt))):
                last.update(key=key, values=scorer.observables(events, "Gen"))
            return last["values"][name]

        return function

    for file in files:
        events = _events(file)
        truth = scorer.observables(events[scorer.selected(events, "Gen")], "Gen")
        edges = {name: np.nanquantile(values, np.linspace(0.005, 0.995, 9)) for name, values in truth.items()}
        edges["jets"] = [1.5, 2.5, 3.5, 4.5, 8.5]
        spectrum = _model("events").spectrum(
            events[[name for name in events.fields if "Gen" not in name]],
            {name: hist.axis.Variable(each, name=name) for name, each in edges.items()},
            functions={name: observable(name) for name in truth},
            validate=False,
        )
        tests = {
            name: agreement(
                spectrum.values[part] - np.histogram(truth[name], edges[name])[0], spectrum.covariance[part, part]
            )
            for name, part in spectrum.slices.items()
        }
        worst = min(tests, key=lambda name: tests[name].p_value)
        rows.append(
            {
                "file": file,
                "p < 0.01": sum(each.p_value < 0.01 for each in tests.values()),
                "median chi2/ndf": np.median([each.chi2 / each.ndf for each in tests.values()]),
                "worst": f"{worst} {tests[worst].p_value:.1g}",
                "total / statistical": np.median(spectrum.uncertainties / spectrum.statistical),
                "median uncertainty, %": 100 * np.median(spectrum.uncertainties / spectrum.values),
                "yield": spectrum.fiducial.values[0] / len(truth["jets"]),
                "its uncertainty": spectrum.fiducial.uncertainties[0] / len(truth["jets"]),
            }
            | {
                name: np.median(np.sqrt(abs(spectrum.sources[name].diagonal())) / spectrum.statistical)
                for name in ("simulation", "process", "prior")
            }
        )
        show("Coverage of the truth by the full covariance", rows[-1:])


@dataclass(frozen=True)
class Remembering(EventModel):
    """Looks up the draws of events that it has seen, since a whole-event model's don't depend on the prior."""

    marks: np.ndarray = None
    known: object = None

    @staticmethod
    def mark(reco):
        return reco.astype(float) @ np.sqrt(np.arange(reco.shape[1]) + 2.0)

    @classmethod
    def of(cls, model, reco, draws):
        reco = reco[np.argsort(cls.mark(reco))]
        known = model.draw(reco, np.arange(len(reco)), draws, 0, None)
        return cls(
            **{each.name: getattr(model, each.name) for each in fields(model)}, marks=cls.mark(reco), known=known
        )

    def draw(self, reco, keys, draws, seed, prior):
        place = np.searchsorted(self.marks, self.mark(reco) - 1e-7).clip(max=len(self.marks) - 1)
        if abs(self.marks[place] - self.mark(reco)).max(initial=0) < 1e-7:
            return self.known[place].subset(slice(draws))
        return super().draw(reco, keys, draws, seed, prior)


def _without(unfolder, entries, model=None):
    """The unfolder with some rows of its simulation left out, by the training file's name and a mask of its entries."""
    model, other = model or unfolder.model, pn.Unfolder()
    weight = model.simulation.weight.copy()
    for name, mask in entries.items():
        weight[
            np.flatnonzero(model.simulation.process == [Path(each).stem for each in unfolder.processes].index(name))[
                mask
            ]
        ] = 0
    other._trained = replace(
        unfolder._trained, model=replace(model, simulation=replace(model.simulation, weight=weight))
    )
    return other


def _summary(results):
    value, error = np.array(results).T
    pulls = (value - 1) / error
    return {"experiments": len(pulls), "mean pull": pulls.mean(), "width": pulls.std(ddof=1), "sigma": error.mean()}


def event_pulls(repeats=300, shift=0.02, rate=0.15, draws=2):
    """ttbar with a W+jets background. Each experiment splits the files anew between data, simulation and prediction,
    draws the jet energy scale and the background's rate from their constraints, and fits its own prior."""
    unfolder, ttbar, wjets, results = _model("events"), _events("train/ttbar"), _events("train/wjets"), []
    samples = [pn.Sample(ttbar[:10_000]), pn.Sample(wjets)]
    detector = pn.DetectorVariation(samples[0], _scaled(samples[0], "Jet", 1 + shift))
    varied = [unfolder.model.reco.read(_scaled(each, "Jet", 1 + shift)).values for each in samples]
    nominal = [unfolder.model.reco.read(pn.Sample(each)).values for each in (ttbar, wjets)]
    model = Remembering.of(unfolder.model, np.concatenate([*nominal, *varied]), draws)
    others = {Path(name).stem: slice(None) for name in unfolder.processes}
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        (scale, more), luck, other = rng.normal(size=2), rng.permutation(len(ttbar)), rng.permutation(len(wjets))
        signal, background = rng.poisson(4000), rng.poisson(800 * (1 + rate) ** more)
        data = pn.Sample(ak.concatenate([ttbar[luck < signal], wjets[other < background]]))
        estimate = pn.Sample(wjets[other >= len(wjets) - rng.poisson(4000)], scale=800 / 4000)
        predicting, simulating = luck >= len(ttbar) - rng.poisson(12_000), (luck >= 10_000) & (luck < 24_000)
        spectrum = _without(unfolder, others | {"ttbar": ~simulating}, model).spectrum(
            _scaled(data, "Jet", 1 + shift * scale),
            SPECTRA["ht"],
            background=[
                pn.Background(
                    estimate, {"rate": (1 / (1 + rate), 1 + rate)}, {"JES": _scaled(estimate, "Jet", 1 + shift)}
                )
            ],
            variations={"JES": detector},
            validate=False,
            draws=draws,
            seed=seed,
        )
        prediction = pn.Prediction(pn.Sample(ttbar[predicting], scale=4000 / 12_000), "mu")
        results.append(pn.fit(pn.spectrum_workspace(spectrum, {"ttbar": prediction}))["mu"])
        if len(results) % 25 == 0 or len(results) == repeats:
            show("mu of ttbar, from whole events", [_summary(results)])


def _split(name, rows, rng):
    """A Poisson number of a file's events for the data, and the rest as their prediction."""
    table = pq.read_table(DATA / f"delphes/{name}.parquet")
    pool = {key: table[key].to_numpy() for key in table.column_names if key != "weight"}
    event = np.unique(pool["event"], return_inverse=True)[1]
    expected = rows * (event.max() + 1) / len(event)
    in_data = rng.permutation(event.max() + 1)[event] < (count := rng.poisson(expected))
    data = {key: each[in_data] for key, each in pool.items() if "truth" not in key}
    truth = {key: each[~in_data] for key, each in pool.items() if "reco" not in key}
    return data, pn.Sample(truth, scale=expected / (event.max() + 1 - count))


def jet_pulls(repeats=300):
    """100 leptoquark jets over 5,000 of W+jets through Delphes, in 30 bins. Neither file was trained on."""
    axis, results = hist.axis.Variable([*np.geomspace(20, 110, 27), 125, 142, 165, 600], name="pt"), []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        (wjets, background), (leptoquark, signal) = (
            _split("wjets_cteq6l1", 5000, rng),
            _split("leptoquark_cteq6l1", 100, rng),
        )
        spectrum = _model("delphes").spectrum(
            toys.joined(wjets, leptoquark), axis, merge=True, validate=False, draws=4, seed=seed
        )
        predictions = {"background": pn.Prediction(background), "signal": pn.Prediction(signal, "mu")}
        results.append(pn.fit(pn.spectrum_workspace(spectrum, predictions))["mu"])
        if len(results) % 50 == 0 or len(results) == repeats:
            show("mu of a leptoquark, from single jets", [_summary(results)])


def checks(size=15_000):
    """ttbar that the prior's simulation leaves out, as it is and with one thing wrong that nobody declared."""
    ttbar, rng, rows = _events("train/ttbar"), np.random.default_rng(0), []
    unfolder, data = _without(_model("events"), {"ttbar": np.arange(len(ttbar)) < size}), ttbar[:size]
    steps = ak.unflatten(rng.normal(size=ak.count(data.Jet_pt)), ak.num(data.Jet_pt))
    cases = {
        "nothing": data,
        "jet energy +5%": _scaled(pn.Sample(data), "Jet", 1.05),
        "jet resolution, 20% more in quadrature": ak.with_field(data, data.Jet_pt * np.exp(0.2 * steps), "Jet_pt"),
        "20% of W+jets, as trained on": ak.concatenate([data, _events("train/wjets")[: size // 5]]),
        "20% of W', not trained on": ak.concatenate([data, _events("validation/wprime")[: size // 5]]),
    }
    for name, events in cases.items():
        spectrum = unfolder.spectrum(events, {key: SPECTRA[key] for key in ("ht", "met", "mjj")}, draws=4)
        failed = [f"{key} ({each['p_value']:.0e})" for key, each in spectrum.validation.items() if not each["passed"]]
        rows.append(
            {"wrong": name, "failed": ", ".join(failed), "p of the truth": spectrum.compare(data).overall.p_value}
        )
        print(spectrum.validation, flush=True)
    show("The checks that fail", rows)


def _sources():
    """Ten: four detector scales and two weights, two sides each; a background's rate and shape; a generator; and
    the luminosity."""
    ttbar, wjets = pn.Sample(EVENTS / "train/ttbar.parquet"), pn.Sample(EVENTS / "train/wjets.parquet", scale=0.1)
    variations = {
        name: pn.DetectorVariation(ttbar, *(_scaled(ttbar, prefix, 1 + sign * step) for sign in (1, -1)))
        for name, prefix, step in (("JES", "Jet", 0.02), ("lepton", "Lepton", 0.005), ("MET", "MET", 0.03))
    }
    forward = [{"Jet_pt": f"Jet_pt * (1 + {step} * abs(Jet_eta))"} for step in (0.01, -0.01)]
    variations["JES_eta"] = pn.DetectorVariation(ttbar, *map(ttbar.substituted, forward))
    for name, text in (("trigger", "1 {} 0.01"), ("btag", "1 {} 0.01 * Sum$(Jet_btag)")):
        variations[name] = pn.DetectorVariation(ttbar, *(ttbar.times(text.format(sign)) for sign in "+-"))
    shape = {"Wjets_shape": wjets.times("1 + 0.001 * (MET_pt - 50)")}
    return {
        "background": {"Wjets": pn.Background(wjets, {"Wjets_rate": (0.85, 1.15)}, shape)},
        "variations": variations,
        "generators": {"biased": EVENTS / "train/ttbar_biased.parquet"},
    }


def cost_and_unbinned():
    """Five spectra with ten sources, and then the unbinned file's uncertainties for the same spectra, which it
    never saw."""
    unfolder, options = _model("events"), _sources()
    data = ak.concatenate([_events("test/ttbar_retuned"), _events("train/wjets")[::10]])
    unfolder.unfold(data[:2000])
    plain = cpu(unfolder.unfold, data)[1]
    spectrum, full = cpu(lambda: unfolder.spectrum(data, SPECTRA, **options).with_luminosity(1, 0.01))
    show("CPU seconds", [{"unfolding": plain, "measurement": full, "ratio": full / plain}])
    print(spectrum.validation)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "unbinned.parquet")
        seconds = cpu(unfolder.unbinned, data, path, **options)[1]
        print(f"The unbinned file took {seconds:.0f} s, and has {path.stat().st_size / 1e6:.0f} MB.")
        found = sum(_histograms(ak.from_arrow(batch)) for batch in pq.ParquetFile(path).iter_batches(20_000))
    sides = (len(found) - 1 - 3 * 200) // 2
    shifts, (statistical, *others) = (
        found[1 : 1 + 2 * sides] - found[0],
        found[-600:].reshape(3, 200, -1).var(axis=1, ddof=1),
    )
    total = np.sqrt(statistical + sum(others) + (shifts**2).sum(axis=0) / 2)
    rows = []
    for name in ("ht", "met", "lepton", "jets"):
        part = spectrum.slices[name]
        ratios = {
            "values": found[0, part] / spectrum.values[part],
            "statistical": np.sqrt(statistical[part]) / spectrum.statistical[part],
            "total": total[part] / spectrum.uncertainties[part],
        }
        rows.append(
            {"observable": name} | {key: f"{each.min():.3f} to {each.max():.3f}" for key, each in ratios.items()}
        )
    show("From the unbinned file, over the spectrum's", rows)


def _histograms(events):
    """(weights, bins): the nominal, each source's sides, and the replicas."""
    jets = events.GenJet_pt[(events.GenJet_pt > 30) & (abs(events.GenJet_eta) < 2.5)]
    lepton = events.GenLepton_pt[(events.GenLepton_pt > 25) & (abs(events.GenLepton_eta) < 2.5)][:, 0]
    observed = {"ht": ak.sum(jets, axis=1), "met": events.GenMET_pt, "lepton": lepton, "jets": ak.num(jets)}
    inside = [
        SPECTRA[name].index(np.asarray(each, dtype=float))[:, None] == np.arange(SPECTRA[name].size)
        for name, each in observed.items()
    ]
    weights = [np.asarray(events[name])[:, None] for name in events.fields if name.startswith("weight")]
    weights += [
        weights[0] * ak.to_numpy(events[name], allow_missing=False)
        for name in events.fields
        if name.startswith("replicas")
    ]
    return np.hstack(weights, dtype=float).T @ np.hstack(inside)


if __name__ == "__main__":
    common.main(__doc__, coverage, event_pulls, jet_pulls, checks, cost_and_unbinned)
