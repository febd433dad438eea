"""Plots of unfolded spectra."""

from typing import Any

import mplhep
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from pyhf_neural.aliases import Array
from pyhf_neural.report.style import BLUE, RED, Figures, points, ratio, single, styled, text, with_ratio
from pyhf_neural.results.response import Observable
from pyhf_neural.results.spectrum import Spectrum


def _axis(observable: Observable) -> tuple[str, Array]:
    if len(observable.axes) == 1:
        return observable.axes[0]
    return f"Bin of ({', '.join(axis.expression for axis in observable.axes)})", np.arange(observable.size + 1.0)


def _scale(axes: Any, edges: Array) -> None:
    if edges[0] > 0 and np.diff(edges)[-1] > 4 * np.diff(edges)[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(LogFormatter())
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.set_xlim(edges[0], edges[-1])


def _matrix(values: Array, title: str, xlabel: str, ylabel: str, **style: Any) -> Figure:
    figure, axes = single(4.6)
    figure.colorbar(axes.imshow(values, origin="lower", aspect="auto", **style))
    axes.set(title=text(title), xlabel=xlabel, ylabel=ylabel)
    return figure


@styled
def spectrum(result: Spectrum, truth: Array | None = None, label: str = "truth") -> Figures:
    figures = {}
    for (name, part), response in zip(result.slices.items(), result.responses.values(), strict=True):
        xlabel, edges = _axis(response.observable)
        values, errors, reco, widths = (
            result.values[part],
            result.uncertainties[part],
            result.reco[part],
            np.diff(edges),
        )
        reference = values if truth is None else truth[part]
        figures[name], top, bottom = with_ratio(
            xlabel, "Yield per unit", f"/ {'unfolded' if truth is None else label}", name
        )
        for curve, key, colour in [(reco, "reco", BLUE), *([] if truth is None else [(reference, label, RED)])]:
            mplhep.histplot(curve / widths, edges, yerr=False, label=key, color=colour, ax=top)
        points(top, edges, values / widths, errors / widths, label="unfolded")
        bottom.stairs(ratio(reco, reference), edges, baseline=None, color=BLUE)
        points(bottom, edges, ratio(values, reference), ratio(errors, reference))
        top.set(yscale="log" if values.min() > 0 else "linear", xlabel="")
        top.legend()
        _scale(bottom, edges)

        figures[f"{name} uncertainty"], axes = single()
        for source, covariance in {"total": result.covariance, **result.by_source}.items():
            if covariance[part, part].any():
                share = 100 * ratio(np.sqrt(abs(covariance.diagonal()[part])), abs(values))
                axes.stairs(
                    share,
                    edges,
                    baseline=None,
                    label=text(source),
                    linewidth=1.3,
                    **({"color": "black"} if source == "total" else {}),
                )
        axes.set(xlabel=text(xlabel), ylabel="Uncertainty [%]", title=text(name), ylim=(0, 1.3 * axes.get_ylim()[1]))
        axes.legend(ncols=3, loc="upper left")
        _scale(axes, edges)

        spread = response.membership * response.truth.sum(axis=1)
        matrix = response.marginal @ (spread / np.maximum(spread.sum(axis=1, keepdims=True), 1e-300)).T
        figures[f"{name} matrix"] = _matrix(matrix, f"A for {name}", "Truth bin", "Unfolded bin", cmap="Blues", vmin=0)
    return figures | {
        "correlation": _matrix(result.correlation, "Correlation", "Bin", "Bin", cmap="RdBu_r", vmin=-1, vmax=1)
    }
