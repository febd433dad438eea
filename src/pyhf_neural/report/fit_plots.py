"""Plots of fit results. Each takes the result's JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence

import mplhep
import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.report.style import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    Figures,
    band,
    points,
    ratio,
    single,
    styled,
    text,
    with_ratio,
)

MOST_PULLS, MOST_RANKED = 30, 15


@styled
def yields(result: Json, axes: Mapping[str, tuple[str, Sequence[float]]] | None = None) -> Figures:
    figures, sizes = {}, Counter[str]()
    for channel in result["channels"].values():
        sizes.update({sample: sum(values) for sample, values in channel["prefit"]["samples"].items()})
    colours = {sample: f"C{index}" for index, (sample, _) in enumerate(sizes.most_common())}
    for name, channel in result["channels"].items():
        for stage, title in (("prefit", "before the fit"), ("postfit", "after the fit")):
            total, errors = (np.array(channel[stage][key]) for key in ("total", "uncertainty"))
            xlabel, edges = (axes or {}).get(name, ("Bin", list(range(len(total) + 1))))
            samples = {key: each for key, each in channel[stage]["samples"].items() if np.any(each)}
            # In an unfolded channel, the covariance's parameters take up every residual, which would hide it.
            carried = np.array(samples.pop("unfolding", 0 * total))
            unit = "Scaled yield" if "unfolding" in channel[stage]["samples"] else "Events"
            figures[f"{name} {stage}"], top, bottom = with_ratio(xlabel, unit, "Data / model", f"{name}, {title}")
            order = [sample for sample in colours if sample in samples]
            if unit != "Events":
                total, errors = total - carried, np.array(channel["prefit"]["uncertainty"])
                carried = np.array(channel["prefit"]["samples"]["unfolding"])
            mplhep.histplot(
                [samples[key] for key in order],
                np.array(edges),
                stack=True,
                histtype="fill",
                color=[colours[key] for key in order],
                label=[text(key, 25) for key in order],
                ax=top,
            )
            band(top, edges, total, errors, color="black", alpha=0.2, label="uncertainty")
            band(bottom, edges, np.ones(len(total)), ratio(errors, total))
            if channel["data"] is not None:
                data, spread = np.array(channel["data"]) - carried, np.sqrt(channel["data"])
                points(top, edges, data, spread, label="data")
                points(bottom, edges, ratio(data, total), ratio(spread, total))
            top.set(xlabel="", ylim=(0, 1.3 * top.get_ylim()[1]))
            top.legend(ncols=2 + (len(order) > 6))
    return figures


@styled
def pulls(result: Json) -> Figures:
    def interest(name: str) -> float:
        return abs(result["pulls"][name]["value"]) + 1 - result["pulls"][name]["uncertainty"]

    names = sorted(sorted(result["pulls"], key=interest)[-MOST_PULLS:], key=str.lower, reverse=True)
    if not names:
        return {}
    figure, axes = single(1.2 + 0.19 * len(names))
    for reach, colour in ((2, "#ffdf7f"), (1, "#85d1fb")):
        axes.axvspan(-reach, reach, color=colour)
    values, errors = ([result["pulls"][name][key] for name in names] for key in ("value", "uncertainty"))
    axes.errorbar(values, range(len(names)), xerr=errors, fmt="ko", markersize=3, linewidth=1)
    axes.set_yticks(range(len(names)), [text(name, 38) for name in names])
    title = "Pulls" + (f": {len(names)} of {len(result['pulls'])}" if len(names) < len(result["pulls"]) else "")
    axes.set(xlabel="(fitted - nominal) / width", title=title, ylim=(-1, len(names)))
    return {"pulls": figure}


@styled
def ranking(result: Json) -> Figures:
    rows = result["rows"][:MOST_RANKED][::-1]
    if not rows:
        return {}
    figure, axes = single(1.8 + 0.25 * len(rows))
    for side, (label, colour) in enumerate((("down", ORANGE), ("up", BLUE))):
        axes.barh(
            range(len(rows)),
            [row["prefit"][side] for row in rows],
            fill=False,
            edgecolor=colour,
            label=f"pre-fit {label}",
        )
        axes.barh(range(len(rows)), [row["postfit"][side] for row in rows], color=colour, label=f"post-fit {label}")
    axes.set_yticks(range(len(rows)), [text(row["parameter"], 38) for row in rows])
    axes.set(xlabel=f"Shift of {text(result['poi'])}", title="Ranking")
    axes.use_sticky_edges = False
    figure.legend(ncols=4, loc="outside lower center", columnspacing=1)
    return {"ranking": figure}


@styled
def scan(result: Json) -> Figures:
    figure, axes = single()
    axes.plot(result["values"], result["delta_twice_nll"], color=BLUE)
    axes.axvspan(*result["interval"], color=GREY, alpha=0.25, label=f"{result['confidence']:.1%} interval")
    axes.set(xlabel=text(result["parameter"]), ylabel="Rise of twice_nll", title="Profile likelihood", ylim=(0, None))
    axes.legend(loc="upper center")
    return {"scan": figure}


@styled
def impacts(result: Json) -> Figures:
    groups = ({"total": result["total"]} | result["groups"]).items()
    figure, axes = single(1.3 + 0.35 * len(groups))
    bars = axes.barh([text(name, 38) for name, _ in groups], [size for _, size in groups], color=BLUE)
    axes.bar_label(bars, fmt="%.3g", padding=3, size=9)
    axes.set(
        xlabel=f"Uncertainty on {text(result['poi'])}", title="Impacts by group", xlim=(0, 1.25 * result["total"] or 1)
    )
    axes.invert_yaxis()
    return {"impacts": figure}


@styled
def exclusion(result: Json) -> Figures:
    figure, axes = single()
    if (curve := result["scan"]) is None:
        axes.barh(
            ["observed", "-2 sigma", "-1 sigma", "median", "+1 sigma", "+2 sigma"],
            [result["observed"], *result["expected"]],
            color=BLUE,
        )
        axes.set(xlabel="CLs", title=text(result["title"]))
        return {"cls": figure}
    expected = np.array(curve["expected"]).T
    for index, colour in ((0, "#85d1fb"), (1, "#ffdf7f")):
        axes.fill_between(
            curve["values"], expected[index], expected[4 - index], color=colour, label=f"{2 - index} sigma"
        )
    axes.plot(curve["values"], expected[2], "k--", label="expected")
    axes.plot(curve["values"], curve["observed"], "k-", label="observed")
    axes.axhline(curve["level"], color=RED)
    axes.set(xlabel=text(curve["poi"]), ylabel="CLs", title=text(result["title"]), ylim=(0, 1))
    axes.legend()
    return {"limit": figure}


@styled
def significance(result: Json) -> Figures:
    figure, axes = single(2)
    axes.barh(["expected", "observed"], [result["expected"], result["observed"]], color=BLUE)
    axes.set(xlabel="Significance [sigma]")
    return {"significance": figure}


@styled
def toys(result: Json) -> Figures:
    figure, axes = single()
    pull, x = (np.array(result["values"]) - result["true"]) / result["uncertainties"], np.linspace(-4, 4, 200)
    mplhep.histplot(*np.histogram(pull.clip(-4, 4), 24, (-4, 4)), yerr=False, label="toys", ax=axes)
    axes.plot(x, len(pull) / 3 * np.exp(-x * x / 2) / np.sqrt(2 * np.pi), color=RED, label="unit Gaussian")
    axes.set(xlabel=f"Pull of {text(result['poi'])}", ylabel="Toys")
    axes.legend()
    return {"toys": figure}
