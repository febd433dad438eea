"""Plots of limits and tests. Each takes the result's JSON, and draws an observed result only where there is one."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pyhf_neural.aliases import Array, Json
from pyhf_neural.report.style import BLUE, ONE_SIGMA, RED, TWO_SIGMA, Figures, log_axis, single, styled, text

BANDS = ("-2 sigma", "-1 sigma", "median", "+1 sigma", "+2 sigma")


def _bands(axes: Any, x: Any, expected: Array, observed: Any, marker: str = "") -> None:
    """`expected` is (5, points). A NaN leaves a gap."""
    for index, colour in ((0, TWO_SIGMA), (1, ONE_SIGMA)):
        axes.fill_between(x, expected[index], expected[4 - index], color=colour, label=f"Expected ± {2 - index} sigma")
    axes.plot(x, expected[2], f"k--{marker}", markerfacecolor="none", markersize=4, label="Expected")
    if observed is not None and np.isfinite(observed := np.array(observed, dtype=float)).any():
        axes.plot(x, observed, f"k-{marker}", markersize=4, label="Observed")


def _bars(values: Json, xlabel: str, title: str = "") -> Figure:
    values = {name: value for name, value in values.items() if value is not None}
    figure, axes = single(1.4 + 0.35 * len(values))
    axes.bar_label(axes.barh(list(values), list(values.values()), color=BLUE), fmt="%.3g", padding=3, size=9)
    axes.set(xlabel=xlabel, title=text(title))
    axes.margins(x=0.2)
    axes.invert_yaxis()
    return figure


@styled
def exclusion(result: Json) -> Figures:
    if (curve := result["scan"]) is None:
        expected = {f"expected, {name}": value for name, value in zip(BANDS, result["expected"], strict=True)}
        return {"cls": _bars({"observed": result["observed"]} | expected, "CLs", result["title"])}
    figure, axes = single()
    _bands(axes, curve["values"], np.array(curve["expected"], dtype=float).T, curve["observed"])
    axes.axhline(curve["level"], color=RED, label=f"CLs = {curve['level']:.2g}")
    axes.set(xlabel=text(curve["poi"]), ylabel="CLs", title=text(result["title"]), ylim=(0, 1))
    axes.margins(x=0)
    axes.legend(loc="upper right")
    return {"limit": figure}


@styled
def significance(result: Json) -> Figures:
    return {"significance": _bars({key: result[key] for key in ("observed", "expected")}, "Significance [sigma]")}


def _along_a_line(result: Json, x: Array, name: str, expected: Array, observed: Array) -> Figure:
    figure, axes = single()
    order = np.argsort(x)
    _bands(axes, x[order], expected[:, order], observed[order], "o")
    axes.axhline(1, color=RED, label=f"{text(result['poi'])} = 1")
    axes.set(xlabel=name, ylabel=f"{result['confidence']:.0%} CL upper limit on {text(result['poi'])}")
    drawn = np.r_[expected.ravel(), observed, 1]
    low, high = np.nanmin(drawn[drawn > 0]), np.nanmax(drawn)
    log_axis(axes, low / 1.3, 1.3 * high * (high / low) ** 0.3)
    axes.legend(ncols=2, loc="upper left")
    return figure


def _in_a_plane(result: Json, xy: Array, names: list[str], expected: Array, observed: Array) -> Figure:
    """The limit at each point, and the lines on which it is 1, interpolated in its logarithm."""
    figure, axes = single(4.8)
    is_observed = bool(np.isfinite(observed).any())
    curves = [(expected[2], "black", "--", "Expected"), (expected[1], ONE_SIGMA, ":", "Expected ± 1 sigma")]
    for values, colour, style, name in [*curves, (expected[3], ONE_SIGMA, ":", None), (observed, RED, "-", "Observed")]:
        known = np.isfinite(values)
        spans_a_plane = known.sum() > 2 and np.linalg.matrix_rank(xy[known] - xy[known][0]) == 2
        if spans_a_plane and values[known].min() < 1 < values[known].max():
            axes.tricontour(*xy[known].T, np.log(values[known]), [0], colors=colour, linestyles=style)
            axes.plot([], [], color=colour, linestyle=style, label=name)
    dots = axes.scatter(*xy.T, c=observed if is_observed else expected[2], norm="log", cmap="viridis_r", zorder=3)
    kind = "Observed" if is_observed else "Expected"
    figure.colorbar(dots, label=f"{kind} {result['confidence']:.0%} CL limit on {text(result['poi'])}")
    axes.set(xlabel=names[0], ylabel=names[1])
    if axes.get_legend_handles_labels()[0]:
        figure.legend(ncols=3, loc="outside lower center", title=f"The limit on {text(result['poi'])} is 1")
    return figure


@styled
def limits(result: Json) -> Figures:
    """Against the coordinates that vary, if one or two numbers tell the points apart. Otherwise by name."""
    rows = result["rows"]
    expected = np.array([row["expected"] or [None] * 5 for row in rows], dtype=float).T
    observed = np.array([row["observed"] for row in rows], dtype=float)
    if not np.isfinite(expected).any():
        return {}
    columns = zip(result["labels"], zip(*(row["values"] for row in rows), strict=True), strict=False)
    varying = {text(name): values for name, values in columns if len(set(values)) > 1}
    if not any(isinstance(value, str) for values in varying.values() for value in values):
        coordinates, names = np.array(list(varying.values()), dtype=float).T, list(varying)
        if len(names) == 1:
            return {"limits": _along_a_line(result, coordinates[:, 0], names[0], expected, observed)}
        if len(names) > 1 and len(np.unique(coordinates[:, :2], axis=0)) == len(rows):
            return {"limits": _in_a_plane(result, coordinates[:, :2], names, expected, observed)}
    figure = _along_a_line(result, np.arange(len(rows)), "Signal", expected, observed)
    step = 1 + len(rows) // 30
    figure.axes[0].set_xticks(range(0, len(rows), step), [text(row["name"], 24) for row in rows[::step]], rotation=90)
    return {"limits": figure}
