"""The studies of arXiv:2406.01507, each as one plot.

python examples/paper_studies.py FULL_DATA_FOLDER OUTPUT_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure

import pyhf_neural as pn

STEPS = 1000
JETS = ["dijets_ct14", "dijets_cteq6l1_biased", "ttbar_ct14", "zjets_ct14", "zjets_ct14_biased", "leptoquark_ct14"]
UNSEEN = ["ttbar_ct14_vincia", "wjets_ct14", "zprime300", "dijets_hard"]
DELPHES = ["dijets_cteq6l1", "ttbar_cteq6l1_biased", "wjets_cteq6l1_biased", "zjets_cteq6l1"]


def compare(panels):
    """Each panel is (title, edges, truth, curves by name), and gets a ratio to the truth."""
    figure = Figure(figsize=(4.2 * len(panels), 4.6), layout="constrained")
    axes = figure.subplots(2, len(panels), sharex="col", height_ratios=[3, 1.3], squeeze=False)
    for (top, bottom), (title, edges, truth, curves) in zip(axes.T, panels, strict=True):
        top.stairs(truth, edges, fill=True, color="0.88", label="truth")
        for name, values in curves.items():
            top.stairs(values, edges, label=name)
            bottom.stairs(values / np.where(truth > 0, truth, np.nan), edges, baseline=None)
        top.set(yscale="log", ylabel="Entries per bin")
        bottom.set(xlabel=title, ylabel="/ truth", ylim=(0.7, 1.3))
        bottom.axhline(1, color="0.6", linewidth=0.7)
    axes[0, 0].legend()
    return figure


def panel(title, edges, data, unfolded, name="pt"):
    curves = {"reco": np.histogram(data[f"reco_{name}"], edges)[0]}
    curves |= {label: np.histogram(each[name], edges, weights=each["weight"])[0] for label, each in unfolded.items()}
    return title, edges, np.histogram(data[f"truth_{name}"], edges)[0], curves


def exponential_toy(size):
    """An unseen slope unfolds with its true moments, but not with none or with another slope's."""
    rng = np.random.default_rng(0)

    def sample(slope):
        truth = rng.exponential(slope, size)
        return {"truth_x": truth, "reco_x": truth + rng.normal(0, 0.8, size)}

    training, data = [sample(slope) for slope in (0.5, 0.7, 1.4, 2.0, 2.8)], sample(0.9)
    features = {"x": {"truth": "truth_x", "reco": "reco_x"}}
    six, none, default = (
        pn.Unfolder(features=features, moments=each, steps=STEPS).fit(*training) for each in ("six", "none", "spectrum")
    )
    unfolded = {
        "true six moments": six.unfold(data),
        "no moments": none.unfold(data),
        "fake moments": six.unfold(data, conditioning=six.condition(sample(2.5))),
        "default": default.unfold(data),
    }
    return compare([panel("x", np.linspace(0, 6, 21), data, unfolded, "x")])


def processes(unfolder, samples):
    panels = []
    for name, data in samples.items():
        edges = np.linspace(20, np.nanquantile(data["truth_pt"], 0.995), 26)
        panels.append(panel(f"{name}: jet pT [GeV]", edges, data, {"unfolded": unfolder.unfold(data)}))
    return compare(panels)


def correlations(unfolder, data):
    def matrix(pt, eta, phi, mass, weight=None):
        energy = np.hypot(pt * np.cosh(eta), mass)
        covariance = np.cov(
            [pt, abs(eta), mass, energy, abs(pt * np.cos(phi)), abs(pt * np.sinh(eta))], aweights=weight
        )
        return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))

    fields, labels, found = (
        ("pt", "eta", "phi", "mass"),
        ["pT", "|eta|", "m", "E", "|px|", "|pz|"],
        unfolder.unfold(data),
    )
    truth, reco = (matrix(*(data[f"{side}_{name}"] for name in fields)) for side in ("truth", "reco"))
    shown = {
        "truth": truth,
        "reco - truth": reco - truth,
        "unfolded - truth": matrix(*(found[name] for name in fields), found["weight"]) - truth,
    }
    figure = Figure(figsize=(12.6, 3.7), layout="constrained")
    for axes, (title, values), reach in zip(figure.subplots(1, 3), shown.items(), (1, 0.1, 0.1), strict=True):
        figure.colorbar(axes.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach))
        axes.set(title=title, xticks=range(6), yticks=range(6), xticklabels=labels, yticklabels=labels)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--most", type=int, default=60_000, help="rows per file")
    options = parser.parse_args()

    def read(folder, names):
        tables = {name: pq.read_table(options.data / f"{folder}/{name}.parquet")[: options.most] for name in names}
        return {name: {key: table[key].to_numpy() for key in table.column_names} for name, table in tables.items()}

    jets, unseen = pn.Unfolder(steps=STEPS).fit(*read("jets", JETS).values()), read("jets", UNSEEN)
    delphes = pn.Unfolder(steps=STEPS).fit(*read("delphes", DELPHES).values())
    figures = {
        "exponential_toy": exponential_toy(options.most),
        "unseen_processes": processes(jets, unseen),
        "delphes": processes(delphes, read("delphes", ["ttbar_cteq6l1", "wjets_cteq6l1", "leptoquark_cteq6l1"])),
        "correlations": correlations(jets, unseen["ttbar_ct14_vincia"]),
    }
    options.output.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(options.output / f"{name}.png", dpi=80)
