"""Plots of a fit's parameters. Each takes the result's JSON."""

import mplhep
import numpy as np
from matplotlib.figure import Figure

from pyhf_neural.aliases import Json
from pyhf_neural.report.style import BLUE, GREY, ONE_SIGMA, ORANGE, RED, TWO_SIGMA, Figures, single, styled, text

MOST_PULLS, MOST_RANKED, MOST_CORRELATED = 60, 15, 20
LONGEST_NAME = 38


def titled(title: str, result: Json) -> str:
    return f"{title}, expected" if result["kind"] == "expected" else title


def pull_rows(fit: Json) -> dict[str, tuple[float, float | None]]:
    """Pulls and constraints by name. Per-bin parameters and the unfolding's are each folded into their largest pull."""
    per_bin, rows = set(fit["per_bin"]), {}
    folded: dict[str, list[float]] = {}
    for name, pull in sorted(fit["pulls"].items(), key=lambda item: item[0].lower()):
        if name.startswith("unfolding_"):
            folded.setdefault("Unfolding", []).append(pull["value"])
        elif name in per_bin or name.startswith("staterror_"):
            folded.setdefault("MC statistics", []).append(pull["value"])
        else:
            rows[name] = pull["value"], pull["uncertainty"]
    return rows | {f"{group} (largest of {len(each)})": (max(each, key=abs), None) for group, each in folded.items()}


@styled
def pulls(result: Json) -> Figures:
    rows = pull_rows(result)
    # The most pulled and the most constrained, where not all fit.
    shown = sorted(rows, key=lambda name: (rows[name][1] or 0) - abs(rows[name][0]))[:MOST_PULLS]
    names = [name for name in reversed(rows) if name in shown]
    if not names:
        return {}
    figure, axes = single(1.3 + 0.19 * len(names))
    for reach, colour in ((2, TWO_SIGMA), (1, ONE_SIGMA)):
        axes.axvspan(-reach, reach, color=colour)
    axes.axvline(0, color="black", linestyle=":", linewidth=0.6)
    values, errors = [rows[name][0] for name in names], [rows[name][1] or 0 for name in names]
    axes.errorbar(values, range(len(names)), xerr=errors, fmt="ko", markersize=3, linewidth=1)
    axes.set_yticks(range(len(names)), [text(name, LONGEST_NAME) for name in names])
    title = "Pulls" + (f": {len(names)} of {len(rows)}" if len(names) < len(rows) else "")
    limit = max(3, *(0.3 + abs(value) + error for value, error in zip(values, errors, strict=True)))
    axes.set(
        xlabel="(fitted - nominal) / width", title=titled(title, result), ylim=(-1, len(names)), xlim=(-limit, limit)
    )
    return {"pulls": figure}


@styled
def correlation(result: Json) -> Figures:
    """The POI, and the parameters with the largest correlations."""
    names, matrix = result["correlation"]["names"], np.array(result["correlation"]["matrix"])
    real = [i for i, name in enumerate(names) if not name.startswith(("unfolding_", "staterror_"))]
    if len(real) < 2:
        return {}
    strength = abs(matrix - np.eye(len(names)))[:, real].max(axis=1)
    chosen = sorted(real, key=lambda i: (names[i] != result["poi"], -strength[i]))[:MOST_CORRELATED]
    chosen.sort(key=lambda i: (names[i] != result["poi"], names[i].lower()))
    figure = Figure(figsize=(3.2 + 0.3 * len(chosen), 2.2 + 0.3 * len(chosen)), layout="constrained")
    axes, block = figure.subplots(), matrix[np.ix_(chosen, chosen)]
    figure.colorbar(axes.imshow(100 * block, vmin=-100, vmax=100, cmap="RdBu_r"), shrink=0.7)
    for row, column in np.argwhere(abs(block) >= 0.1):
        colour = "white" if abs(block[row, column]) > 0.6 else "black"
        axes.text(column, row, f"{100 * block[row, column]:.0f}", ha="center", va="center", size=7, color=colour)
    labels = [text(names[i], 26) for i in chosen]
    axes.set_xticks(range(len(chosen)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(chosen)), labels)
    axes.tick_params(length=0)
    part = f", {len(chosen)} of {len(real)} parameters" * (len(chosen) < len(real))
    axes.set_title(titled(f"Correlations in %{part}", result))
    return {"correlation": figure}


@styled
def ranking(result: Json) -> Figures:
    rows = [(max(map(abs, row["postfit"])), row["parameter"], row) for row in result["rows"]]
    rows += [(group["impact"], f"{group['group']} (all {group['parameters']})", None) for group in result["folded"]]
    shown = sorted(rows, key=lambda row: -row[0])[:MOST_RANKED][::-1]
    if not shown:
        return {}
    figure, axes = single(2.1 + 0.25 * len(shown))
    single_rows = {place: row for place, (_, _, row) in enumerate(shown) if row}
    for side, (name, colour) in enumerate((("-1 sigma", ORANGE), ("+1 sigma", BLUE))):
        before, after = ([row[stage][side] for row in single_rows.values()] for stage in ("prefit", "postfit"))
        axes.barh(list(single_rows), before, fill=False, edgecolor=colour, label=f"{name}, pre-fit")
        axes.barh(list(single_rows), after, color=colour, alpha=0.8, label=f"{name}, post-fit")
    if groups := {place: size for place, (size, _, row) in enumerate(shown) if row is None}:
        sizes = np.array(list(groups.values()))
        axes.barh(list(groups), 2 * sizes, left=-sizes, color=GREY, label="group, in quadrature")
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_yticks(range(len(shown)), [text(name, LONGEST_NAME) for _, name, _ in shown])
    title = "Ranking" + f": {len(shown)} of {len(rows)}" * (len(shown) < len(rows))
    axes.set(xlabel=f"Shift of {text(result['poi'])}", title=titled(title, result))
    axes.use_sticky_edges = False
    figure.legend(ncols=3, loc="outside lower center", columnspacing=1)
    return {"ranking": figure}


@styled
def scan(result: Json) -> Figures:
    figure, axes = single()
    axes.plot(result["values"], np.array(result["delta_twice_nll"], dtype=float), color=BLUE)
    axes.axvspan(*result["interval"], color=GREY, alpha=0.25, label=f"{result['confidence']:.1%} interval")
    axes.set(xlabel=text(result["parameter"]), ylabel=r"$-2\,\Delta \ln L$", ylim=(0, None))
    axes.set_title(titled("Profile likelihood", result))
    axes.legend(loc="upper center")
    return {"scan": figure}


@styled
def intervals(result: Json) -> Figures:
    rows = result["rows"][::-1]
    figure, axes = single(1.7 + 0.35 * len(rows))
    for key, colour, width in (("total", "black", 1), ("statistical", BLUE, 4)):
        errors = abs(np.array([row["errors"][key] for row in rows]).T)
        best = [row["best"] for row in rows]
        axes.errorbar(best, range(len(rows)), xerr=errors, fmt="ko", ecolor=colour, elinewidth=width, label=key)
    axes.set_yticks(range(len(rows)), [text(row["parameter"], LONGEST_NAME) for row in rows])
    axes.set(title=titled(f"{result['confidence']:.1%} intervals", result), ylim=(-0.7, len(rows) - 0.3))
    figure.legend(ncols=2, loc="outside lower center")
    return {"intervals": figure}


@styled
def contour(result: Json) -> Figures:
    figure, axes = single()
    for index, (confidence, lines) in enumerate(zip(result["confidences"], result["lines"], strict=True)):
        for number, line in enumerate(lines):
            axes.plot(*np.transpose(line), color=f"C{index}", label=None if number else f"{confidence:.1%}")
    axes.plot(*result["best"], "k+", markersize=9, label="Best fit")
    x, y = map(text, result["parameters"])
    axes.set(xlabel=x, ylabel=y, title=titled("Profile likelihood contours", result))
    axes.legend()
    return {"contour": figure}


@styled
def impacts(result: Json) -> Figures:
    groups = ({"total": result["total"]} | result["groups"]).items()
    figure, axes = single(1.3 + 0.35 * len(groups))
    bars = axes.barh([text(name, LONGEST_NAME) for name, _ in groups], [size for _, size in groups], color=BLUE)
    axes.bar_label(bars, fmt="%.2g", padding=3, size=9)
    axes.set(xlabel=f"Uncertainty on {text(result['poi'])}", title=titled("Impacts by group", result))
    axes.set_xlim(0, 1.25 * max(size for _, size in groups) or 1)
    axes.invert_yaxis()
    return {"impacts": figure}


@styled
def toys(result: Json) -> Figures:
    figure, axes = single()
    pull, x = (np.array(result["values"]) - result["true"]) / result["uncertainties"], np.linspace(-4, 4, 200)
    mplhep.histplot(*np.histogram(pull.clip(-4, 4), 24, (-4, 4)), yerr=False, label="toys", ax=axes)
    axes.plot(x, len(pull) / 3 * np.exp(-x * x / 2) / np.sqrt(2 * np.pi), color=RED, label="unit Gaussian")
    axes.set(xlabel=f"Pull of {text(result['poi'])}, with under- and overflow", ylabel="Toys")
    axes.legend()
    return {"toys": figure}
