"""What all plots share. Figures are made without pyplot, so they work headless and leave no state."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import mplhep
import numpy as np
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, NullLocator

from pyhf_neural.aliases import Array
from pyhf_neural.storage import atomic

Figures = dict[str, Figure]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

BLUE, ORANGE, RED, GREY, PURPLE = "#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"
ONE_SIGMA, TWO_SIGMA = "#7cc576", "#ffdf7f"
STYLE = {
    **mplhep.style.ROOT,
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 11),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 9),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 4),
    **dict.fromkeys(["xtick.minor.size", "ytick.minor.size"], 2),
    **dict.fromkeys(["xtick.minor.visible", "ytick.minor.visible"], False),
    "font.sans-serif": ["DejaVu Sans"],
    "font.family": "sans-serif",
    "mathtext.fontset": "dejavusans",
    "axes.linewidth": 0.8,
    "axes.prop_cycle": cycler(
        color=[BLUE, ORANGE, RED, GREY, PURPLE, "#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"]
    ),
    "savefig.bbox": None,
}


def styled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with mpl.rc_context(STYLE):
            return function(*args, **kwargs)

    return wrapper


def text(name: str, longest: int = 60) -> str:
    """A user's name as plain text: $ would start mathematics, and a leading _ hides a legend entry."""
    name = name if len(name) <= longest else f"{name[: longest // 2 - 1]}…{name[-longest // 2 :]}"
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def label(given: str) -> str:
    """A label that the user wrote for a plot: between $ signs it is mathematics, unless that doesn't parse."""
    try:
        MathTextParser("path").parse(given)
    except (ValueError, RecursionError):
        return text(given)
    return " " * given.startswith("_") + given


def axis_label(given: str, unit: str | None = None) -> str:
    return label(f"{given} [{unit}]" if unit else given)


def single(height: float = 4.2) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.6, height), layout="constrained")
    return figure, figure.subplots()


def with_ratio(xlabel: str, ylabel: str, ratio_label: str, title: str) -> tuple[Figure, Any, Any]:
    figure = Figure(figsize=(5.6, 4.8), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1.2])
    top.set(ylabel=ylabel, title=text(title, 50))
    bottom.set(xlabel=text(xlabel), ylabel=ratio_label)
    bottom.axhline(1, color="black", linewidth=0.6)
    return figure, top, bottom


def log_axis(axes: Any, low: float, high: float) -> None:
    """Plain numbers, at 1, 2 and 5 if the range is short. Minor ticks would double the time to draw a plot."""
    axes.set(yscale="log", ylim=(low, high))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def ratio(a: Any, b: Any) -> Array:
    return np.divide(a, b, out=np.full(np.shape(b), np.nan), where=np.asarray(b) > 0)


def band(axes: Any, edges: Any, centre: Any, error: Any, **style: Any) -> None:
    low, high = (np.append(side, side[-1]) for side in (np.subtract(centre, error), np.add(centre, error)))
    axes.fill_between(edges, low, high, step="post", linewidth=0, **{"color": GREY, "alpha": 0.45} | style)


def points(axes: Any, edges: Any, values: Any, errors: Any, **style: Any) -> None:
    centres = (np.asarray(edges)[1:] + np.asarray(edges)[:-1]) / 2
    axes.errorbar(
        centres, values, np.abs(errors), **{"fmt": "o", "color": "black", "markersize": 3, "linewidth": 1} | style
    )


@styled
def save(figure: Figure, path: Path) -> Path:
    with atomic(path) as partial:
        figure.savefig(partial, metadata={"CreationDate": None})
    return path
