"""The README's picture: whole events of a process that the model never saw, at detector level and unfolded.

python examples/whole_events.py MODEL EVENTS.parquet PICTURE.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import pyhf_neural as pn

PANELS = {
    "Jets": ("Length$(jet_pt)", np.arange(1.5, 8)),
    "Leading jet's mass [GeV]": ("jet_mass[0]", np.linspace(0, 60, 21)),
    "$m_T$(lepton, MET) [GeV]": ("mt(lepton[0], met)", np.linspace(0, 160, 21)),
    "$m_{jj}$ of the two leading jets [GeV]": ("mass(jet[0] + jet[1])", np.linspace(0, 700, 21)),
}


def picture(unfolder, path):
    sample, model = unfolder.sample(path), unfolder.model
    truth, reco, prior = model.truth.read(sample), model.reco.read(sample), unfolder.condition(sample)
    drawn = model.draw(reco.values, reco.key, 8, 0, prior)
    weights = (reco.weight[:, None] * model.weigh(drawn, prior)).ravel()
    levels = [
        (model.truth, truth.values, truth.weight),
        (model.reco, reco.values, reco.weight),
        (model.truth, drawn.values.reshape(len(weights), -1), weights),
    ]
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    axes = figure.subplots(2, len(PANELS), sharex="col", height_ratios=[3, 1.2])
    for (top, bottom), (label, (observable, edges)) in zip(axes.T, PANELS.items(), strict=True):
        true, measured, unfolded = (
            np.histogram(side.observe(observable, values), edges, weights=weight)[0] for side, values, weight in levels
        )
        top.stairs(true, edges, fill=True, color="0.85", label="Truth")
        for values, name, colour in ((measured, "Detector level", "#e76300"), (unfolded, "Unfolded", "#1f5fbf")):
            top.stairs(values, edges, label=name, color=colour, linewidth=1.6)
            bottom.stairs(values / np.where(true > 0, true, np.nan), edges, baseline=None, color=colour, linewidth=1.6)
        bottom.axhline(1, color="0.6", linewidth=0.8)
        bottom.set(xlabel=label, xlim=edges[[0, -1]], ylim=(0.5, 1.5))
    axes[0, 0].set_ylabel("Events")
    axes[1, 0].set_ylabel("Over truth")
    axes[0, 1].legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "events", "picture"):
        parser.add_argument(name)
    options = parser.parse_args()
    picture(pn.Unfolder.load(options.model), options.events).savefig(options.picture, dpi=100)
