"""The regions before and after the fit. Each plot takes the JSON of `Inference.yields`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import gammaincinv, ndtr

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.regions import Region
from pyhf_neural.report.style import Figures, axis_label, band, label, log_axis, points, ratio, styled, text, with_ratio

STAGES = {"prefit": "before the fit", "postfit": "after the fit"}
HATCHED = {"facecolor": "none", "color": None, "edgecolor": "#333333", "hatch": "/////", "alpha": 0.6}
# Beyond this, points would hide each other, and the data are drawn as a line.
MOST_POINTS = 300


def poisson_errors(counts: Array) -> Array:
    """The distances to the ends of Garwood's central 68% interval, (2, bins). They are not 0 for an empty bin."""
    lower = np.where(counts > 0, gammaincinv(np.where(counts > 0, counts, 1), ndtr(-1)), 0)
    return np.array([counts - lower, gammaincinv(counts + 1, ndtr(1)) - counts])


def _draw_data(top: Any, bottom: Any, edges: Array, counts: Array, total: Array, name: str) -> None:
    seen = np.isfinite(counts)
    errors = np.where(seen, poisson_errors(np.where(seen, counts, 0)), 0)
    if len(counts) > MOST_POINTS:
        top.stairs(counts, edges, color="black", linewidth=0.3, label=name)
        bottom.stairs(ratio(counts, total), edges, color="black", linewidth=0.3, baseline=None)
    else:
        points(top, edges, counts, errors, label=name)
        points(bottom, edges, ratio(counts, total), [ratio(side, total) for side in errors])


def _stack(
    title: str, edges: Array, stage: Json, data: tuple[str, Any], looks: Mapping[str, Json], log: bool
) -> tuple[Figure, Any]:
    """`looks` has each sample's colour and label, in the order of the stack. `data` is a name and counts, or None."""
    (name, counts), total, errors = data, np.array(stage["total"]), np.array(stage["uncertainty"])
    figure, top, bottom = with_ratio("", "Events / bin", "Ratio to model", title)
    # Fixed margins line the plots up, and spare the layout's own pass over the figure.
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.15, right=0.96, bottom=0.115, top=0.94, hspace=0.07)
    below = np.zeros(len(total))
    # A negative signal goes on top, where it doesn't pull the others down.
    filled = [sample for sample in looks if np.any(stage["samples"].get(sample, 0))]
    for sample in sorted(filled, key=lambda sample: sum(stage["samples"][sample]) < 0):
        top.stairs(below + stage["samples"][sample], edges, baseline=below, fill=True, **looks[sample])
        below = below + stage["samples"][sample]
    band(top, edges, total, errors, label="Uncertainty", **HATCHED)
    band(bottom, edges, np.ones(len(total)), ratio(errors, total), **HATCHED)
    if counts is not None:
        _draw_data(top, bottom, edges, np.array(counts, dtype=float), total, name)
        bottom.set_ylabel(f"{name.split()[0]} / model")
    low, high = top.get_ylim()
    if log and (total > 0).any():
        low = total[total > 0].min() / 30
        log_axis(top, low, high * (high / low) ** 0.4)
    else:
        top.set_ylim(0, 1.35 * high)
    top.set_xlim(edges[0], edges[-1])
    top.legend(ncols=3, loc="upper right", columnspacing=1, handlelength=1.4)
    return figure, bottom


def by_size(channels: Mapping[str, Json]) -> list[str]:
    """The samples, largest first."""
    sizes = Counter[str]()
    for channel in channels.values():
        sizes.update({sample: sum(values) for sample, values in channel["prefit"]["samples"].items()})
    return [sample for sample, _ in sizes.most_common()]


def _looks(channels: Mapping[str, Json], labels: Mapping[str, str]) -> dict[str, Json]:
    """A sample keeps its colour in every region."""
    return {
        sample: {"color": f"C{index}", "label": label(labels[sample]) if sample in labels else text(sample, 20)}
        for index, sample in enumerate(by_size(channels))
    }


def _xlabel(region: Region) -> str:
    if not region.bins:
        return "Bin"
    name = axis_label(region.label or text(region.observable or "Observable"), region.unit)
    flows = [flow for flow in ("underflow", "overflow") if getattr(region, flow)]
    return f"{name}, with {' and '.join(flows)}" if flows else name


@styled
def yields(
    result: Json, regions: Mapping[str, Region] | None = None, labels: Mapping[str, str] | None = None
) -> Figures:
    """An unfolded channel is left out: its bins are scaled, and are drawn with the spectrum."""
    channels = {name: each for name, each in result["channels"].items() if "unfolding" not in each["prefit"]["samples"]}
    figures, looks = {}, _looks(channels, labels or {})
    for name, channel in channels.items():
        region = (regions or {}).get(name, Region())
        edges = np.array(region.bins or range(len(channel["prefit"]["total"]) + 1))
        role = " (validation)" * channel["validation"] + " (blind)" * (channel["made_up"] == "blind")
        data = ("Asimov data", channel["asimov"]) if channel["made_up"] == "asimov" else ("Data", channel["data"])
        # On a logarithmic axis, a small sample shows only at the bottom of the stack.
        sizes = {sample: sum(values) for sample, values in channel["prefit"]["samples"].items()}
        order = {sample: looks[sample] for sample in sorted(sizes, key=sizes.__getitem__, reverse=not region.log)}
        ratios = []
        for stage, when in STAGES.items():
            title = f"{name}{role}, {when}"
            figures[f"{name} {stage}"], bottom = _stack(title, edges, channel[stage], data, order, region.log)
            ratios.append(bottom)
        reach = max(abs(limit - 1) for bottom in ratios for limit in bottom.get_ylim())
        for bottom in ratios:
            bottom.set(xlabel=_xlabel(region), ylim=(max(1 - 1.05 * reach, 0), 1 + 1.05 * reach))
    return figures
