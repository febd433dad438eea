"""Plots of unfolded spectra."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from pyhf_neural.aliases import Array, Json
from pyhf_neural.report.style import (
    BLUE,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    Figures,
    axis_label,
    band,
    label,
    points,
    ratio,
    single,
    styled,
    text,
    with_ratio,
)
from pyhf_neural.results import folding
from pyhf_neural.results.budget import STATISTICAL
from pyhf_neural.results.observable import Axis, Observable
from pyhf_neural.results.prediction import Prediction
from pyhf_neural.results.response import Migration
from pyhf_neural.results.spectrum import Spectrum

COLOURS = (RED, BLUE, ORANGE, PURPLE, "#a96b59", "#92dadd")
# More sources than this can't be told apart in one plot, and the smallest are drawn together.
MOST_SOURCES = 8


class Curve(NamedTuple):
    """Something to draw beside a spectrum, in its bins and units."""

    values: Any
    uncertainties: Any = None


def spectrum(result: Spectrum, truth: Any = None) -> Figures:
    """`truth` is a prediction, in any form that `Spectrum.compare` takes."""
    if truth is None:
        return figures(result, {})
    compared = folding.compare(result, {"": truth if isinstance(truth, Prediction) else Prediction(truth)})
    return figures(result, {"truth": Curve(compared.values)})


@styled
def figures(result: Spectrum, curves: Mapping[str, Curve]) -> Figures:
    found = {}
    for name, part in result.slices.items():
        observable = result.responses[name].observable
        # A second axis gives one plot for each of its bins.
        columns = np.arange(part.start, part.stop).reshape(observable.shape[0], -1).T
        for index, bins in enumerate(columns):
            where = Observable(observable.axes[1:]).bin_labels[index] if len(observable.axes) > 1 else ""
            found[f"{name} {index + 1}" if where else name] = _spectrum(result, name, bins, curves, where)
        found[f"{name} uncertainty"] = _uncertainties(result, name)
        if name in result.migrations:
            found[f"{name} purity"] = _purity(result.migrations[name], observable, name)
            matrix = result.migrations[name].matrix
            found[f"{name} matrix"] = _matrix(matrix, f"Migration of {name}", "Truth bin", "Reco bin", "Blues", 0, None)
    return found | {"correlation": _matrix(result.correlation, "Correlation", "Bin", "Bin", "RdBu_r", -1, 1)}


def _ylabel(result: Spectrum, name: str) -> str:
    observable = result.responses[name].observable
    if not result.is_cross_section:
        unit = observable.axes[0].unit or "unit"
        return f"{'Share' if result.is_normalised else 'Yield'} per {text(unit)}"
    top = r"d$\sigma$" if len(observable.axes) == 1 else r"d$^2\sigma$"
    below = " ".join(f"d{axis.label}" if axis.label else "d" + "xy"[i] for i, axis in enumerate(observable.axes))
    return axis_label(r"(1/$\sigma$) " * result.is_normalised + f"{top} / {below}", result.unit(name))


def _spectrum(result: Spectrum, name: str, bins: Array, curves: Mapping[str, Curve], where: str) -> Figure:
    axis = result.responses[name].observable.axes[0]
    widths = np.ones(axis.size) if result.is_cross_section else np.diff(axis.edges)
    values, edges = result.values[bins], axis.edges
    figure, top, bottom = with_ratio("", "", "/ unfolded", f"{name}, {where}" if where else name)
    top.stairs(result.reco[bins] / widths, edges, baseline=None, color=GREY, linestyle=":", label="detector level")
    for index, (key, curve) in enumerate(curves.items()):
        own, colour = np.asarray(curve.values)[bins], COLOURS[index % len(COLOURS)]
        top.stairs(own / widths, edges, baseline=None, color=colour, label=label(key))
        bottom.stairs(ratio(own, values), edges, baseline=None, color=colour)
        if curve.uncertainties is not None:
            errors = ratio(np.asarray(curve.uncertainties)[bins], values)
            band(bottom, edges, ratio(own, values), errors, color=colour, alpha=0.15)
    band(top, edges, values / widths, result.uncertainties[bins] / widths, label="total uncertainty")
    band(bottom, edges, np.ones(len(bins)), ratio(result.uncertainties[bins], values))
    points(top, edges, values / widths, result.statistical[bins] / widths, label="unfolded, statistical uncertainty")
    points(bottom, edges, ratio(values, values), ratio(result.statistical[bins], values))
    steep = values.min() > 0 and (values / widths).max() > 10 * (values / widths).min()
    top.set(yscale="log" if steep else "linear", ylabel=_ylabel(result, name))
    top.legend()
    _horizontal(bottom, axis)
    return figure


def _horizontal(axes: Any, axis: Axis) -> None:
    edges = axis.edges
    if edges[0] > 0 and np.diff(edges)[-1] > 4 * np.diff(edges)[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(LogFormatter())
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    title = (
        axis_label(axis.label, axis.unit) if axis.label else text(axis.expression + f" [{axis.unit}]" * bool(axis.unit))
    )
    axes.set(xlim=(edges[0], edges[-1]), xlabel=title + ", with the overflow" * axis.overflow)


def _flat(observable: Observable) -> Axis:
    if len(observable.axes) == 1:
        return observable.axes[0]
    return Axis(
        f"Bin of ({', '.join(axis.expression for axis in observable.axes)})", np.arange(observable.size + 1) + 0.5
    )


def _uncertainties(result: Spectrum, name: str) -> Figure:
    part, axis = result.slices[name], _flat(result.responses[name].observable)
    squares = abs(result.values[part]) ** 2
    shares = {
        key: ratio(abs(each.diagonal()[part]), squares)
        for key, each in result.by_source.items()
        if key not in STATISTICAL
    }
    largest = sorted((key for key in shares if np.nansum(shares[key])), key=lambda key: -np.nansum(shares[key]))
    drawn = {text(key): shares[key] for key in largest[:MOST_SOURCES]}
    if largest[MOST_SOURCES:]:
        drawn["others"] = np.sum([shares[key] for key in largest[MOST_SOURCES:]], axis=0)
    figure, axes = single()
    for key, errors, style in (("total", result.uncertainties, "-"), ("statistical", result.statistical, "--")):
        share = 100 * ratio(errors[part], np.sqrt(squares))
        axes.stairs(share, axis.edges, baseline=None, label=key, color="black", linestyle=style)
    for key, share in drawn.items():
        axes.stairs(100 * np.sqrt(share), axis.edges, baseline=None, label=key, linewidth=1.3)
    axes.set(ylabel="Uncertainty [%]", title=text(name), ylim=(0, 1.65 * axes.get_ylim()[1]))
    axes.legend(ncols=2, loc="upper left")
    _horizontal(axes, axis)
    return figure


def _purity(migration: Migration, observable: Observable, name: str) -> Figure:
    figure, axes = single()
    axis = _flat(observable)
    for key in ("efficiency", "purity", "fakes"):
        axes.stairs(getattr(migration, key), axis.edges, baseline=None, label=key, linewidth=1.3)
    axes.set(ylabel="Share of the bin", title=text(name), ylim=(0, 1.15))
    axes.legend(ncols=3, loc="upper left")
    _horizontal(axes, axis)
    return figure


def _matrix(
    values: Array, title: str, xlabel: str, ylabel: str, colours: str, low: float, high: float | None
) -> Figure:
    figure, axes = single(4.6)
    extent = (0.5, len(values) + 0.5) * 2
    figure.colorbar(
        axes.imshow(values, origin="lower", aspect="auto", extent=extent, cmap=colours, vmin=low, vmax=high)
    )
    axes.set(title=text(title), xlabel=xlabel, ylabel=ylabel)
    for each in (axes.xaxis, axes.yaxis):
        each.set_major_locator(MaxNLocator(integer=True))
    return figure


@styled
def profile(result: Json) -> Figure:
    """Of a `GridResult`'s JSON."""
    figure, axes = single()
    values, rise = np.asarray(result["values"]), np.asarray(result["delta_chi2"])
    axes.plot(values, rise, color="black")
    for level, name in ((1.0, "68%"), (3.84, "95%")):
        axes.axhline(level, color=GREY, linewidth=0.8)
        axes.annotate(name, (0.01, level), xycoords=("axes fraction", "data"), va="bottom", color=GREY)
    near = np.flatnonzero(rise < 10)
    limits = values[max(near[0] - 1, 0)], values[min(near[-1] + 1, len(values) - 1)]
    axes.set(xlabel=text(result["parameter"]), ylabel=r"$\Delta\chi^2$", xlim=limits, ylim=(0, 10))
    return figure
