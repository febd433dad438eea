"""Plots of templates and of closure."""

import mplhep
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pyhf_neural.aliases import Json
from pyhf_neural.events.histograms import variances, yields
from pyhf_neural.report.style import BLUE, GREY, ORANGE, RED, Figures, band, points, ratio, styled, text, with_ratio
from pyhf_neural.results.closure import Closure
from pyhf_neural.results.variation import Variation

COLUMNS = 5


@styled
def variation(result: Variation, title: str = "") -> Figure:
    axis, nominal, varied = result.nominal.axes[0], yields(result.nominal), yields(result.varied)
    figure, top, bottom = with_ratio(axis.name, "Events", "/ nominal", title)
    mplhep.histplot([nominal, varied], axis.edges, yerr=False, label=["nominal", "learned"], color=[BLUE, RED], ax=top)
    band(top, axis.edges, varied, result.error, color=RED, alpha=0.25, label="its statistical error")
    bottom.stairs(ratio(varied, nominal), axis.edges, baseline=None, color=RED)
    band(bottom, axis.edges, ratio(varied, nominal), ratio(result.error, nominal), color=RED, alpha=0.25)
    if result.alternative is not None:
        values = yields(result.alternative)
        errors = np.sqrt(variances(result.alternative)) if result.two_point_error is None else result.two_point_error
        points(top, axis.edges, values, errors, label="two-point")
        points(bottom, axis.edges, ratio(values, nominal), ratio(errors, nominal))
    top.set_xlabel("")
    top.legend()
    return figure


def _grid(panels: list[Json], title: str) -> Figure:
    """Laid out by hand, since an automatic layout of so many axes takes seconds."""
    rows = -(-len(panels) // COLUMNS)
    height = 2.7 * rows + 0.5
    figure = Figure(figsize=(15, height))
    for index, panel in enumerate(panels):
        left, base = 0.035 + index % COLUMNS * 0.196, height - 0.5 - 2.7 * (index // COLUMNS + 1)
        top, bottom = (
            figure.add_axes((left, (base + y) / height, 0.165, size / height)) for y, size in ((1.2, 1.45), (0.5, 0.7))
        )
        edges, target = np.array(panel["edges"]), np.array(panel["alternative"])
        widths, lines = np.diff(edges), []
        for (method, fit), colour in zip(panel["methods"].items(), (GREY, RED, BLUE), strict=True):
            steps: Json = {"drawstyle": "steps-post", "color": colour, "linewidth": 1}
            lines += top.plot(
                edges, np.append(each := np.array(fit["values"]) / widths, each[-1]), label=text(method), **steps
            )
            bottom.plot(edges, np.append(each := ratio(fit["values"], target), each[-1]), **steps)
            summary = f"{fit['chi2']:.0f}/{fit['ndf']}, p = {fit['p']:.2f}"
            top.text(
                0.97,
                1.05 - 0.09 * len(lines),
                summary,
                color=colour,
                size=7.5,
                ha="right",
                va="top",
                transform=top.transAxes,
            )
        lines += top.plot((edges[1:] + edges[:-1]) / 2, target / widths, "k.", markersize=3, label="alternative")
        band(bottom, edges, np.ones(len(target)), ratio(panel["error"], target), color=ORANGE, alpha=0.3)
        top.set(xlim=edges[[0, -1]], ylim=(0, 1.5 * top.get_ylim()[1]), xticks=[], yticks=[])
        bottom.set(xlim=edges[[0, -1]], ylim=(0.65, 1.35), yticks=[0.8, 1, 1.2], xlabel=text(panel["observable"], 30))
        bottom.xaxis.set_major_locator(MaxNLocator(4))
    figure.legend(handles=lines, ncols=4, loc="upper right", fontsize=11)
    figure.text(0.035, 1 - 0.3 / height, f"{text(title)}: densities, chi2/ndf, and ratio to the alternative", size=13)
    return figure


def _training(result: Closure) -> Figure:
    figure = Figure(figsize=(15, 3.4), layout="constrained")
    loss, accuracy, scores, calibration = figure.subplots(1, 4)
    for name, curve in result.training["curves"].items():
        (accuracy if "accuracy" in name else loss).plot(np.arange(1, len(curve) + 1) / len(curve), curve, label=name)
    for axes, label in ((loss, "Loss"), (accuracy, "Accuracy")):
        axes.set(xlabel="Fraction of training", ylabel=label, visible=bool(axes.lines))
    mplhep.histplot(
        [result.scores[key] for key in ("nominal", "alternative")],
        result.scores["edges"],
        yerr=False,
        label=["nominal", "alternative"],
        ax=scores,
    )
    scores.set(xlabel="Score, factor / (1 + factor)", ylabel="Fraction of events")
    calibration.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    calibration.errorbar(*(result.calibration[key] for key in ("predicted", "observed", "error")), fmt="k.")
    calibration.set(xlabel="Score", ylabel="Share of the alternative")
    for axes in (loss, accuracy, scores):
        if axes.get_visible():
            axes.legend()
    return figure


@styled
def closure(result: Closure) -> Figures:
    grids = {
        f"closure in {name}": _grid([each for each in result.panels if each["category"] == name], name)
        for name in result.categories
    }
    return {"training": _training(result), **grids}
