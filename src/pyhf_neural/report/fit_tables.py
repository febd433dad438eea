"""The tables of a fit, as an analysis note has them. Each takes a result's JSON."""

from typing import Any

from pyhf_neural.aliases import Json
from pyhf_neural.display import PlusMinus, Table
from pyhf_neural.report.fit_plots import pull_rows, titled
from pyhf_neural.report.limit_plots import BANDS
from pyhf_neural.report.region_plots import by_size


def yields(channels: dict[str, Json], stage: str, title: str) -> Table:
    """Samples in rows, regions in columns."""
    stages = [channel[stage] for channel in channels.values()]
    rows: list[list[Any]] = []
    for sample in by_size(channels):
        rows.append([sample])
        for each in stages:
            values = each["samples"].get(sample)
            rows[-1].append(None if values is None else PlusMinus(sum(values), each["sample_uncertainties"][sample]))
    rows.append(["Total", *(PlusMinus(sum(each["total"]), each["sum_uncertainty"]) for each in stages)])
    hidden = {"blind": "blind", "asimov": "none"}
    counts = [hidden.get(channel["made_up"]) or sum(channel["data"]) for channel in channels.values()]
    rows.append(["Data", *(each if isinstance(each, str) or each % 1 else int(each) for each in counts)])
    header = [name + " (validation)" * channel["validation"] for name, channel in channels.items()]
    return Table(title, ["sample", *header], rows)


def free_parameters(fit: Json) -> Table:
    bound = {*fit["pulls"], *fit["per_bin"]}
    rows = [
        (name, PlusMinus(each["value"], each["uncertainty"]))
        for name, each in fit["parameters"].items()
        if name not in bound and each["uncertainty"]
    ]
    rows.sort(key=lambda row: row[0] != fit["poi"])
    return Table(titled("Free parameters", fit), ["parameter", "value"], rows)


def pulls(fit: Json) -> Table:
    rows = [(name, round(pull, 3) + 0.0, width and round(width, 3)) for name, (pull, width) in pull_rows(fit).items()]
    return Table(titled("Pulls and constraints", fit), ["parameter", "pull", "width"], rows)


def ranking(result: Json) -> Table:
    rows = [(row["parameter"], *row["prefit"], *row["postfit"]) for row in result["rows"]]
    rows += [
        (f"{each['group']} (all {each['parameters']})", None, None, -each["impact"], each["impact"])
        for each in result["folded"]
    ]
    rows.sort(key=lambda row: -max(abs(row[3]), abs(row[4])))
    header = ["parameter", "pre-fit down", "pre-fit up", "post-fit down", "post-fit up"]
    return Table(titled(f"Shifts of {result['poi']}", result), header, rows)


def limits(result: Json) -> Table:
    is_observed = any(row["observed"] is not None for row in result["rows"])
    rows = []
    for row in sorted(result["rows"], key=lambda row: [(isinstance(value, str), value) for value in row["values"]]):
        found = [*[row["observed"]] * is_observed, *(row["expected"] or [None] * 5)]
        rows.append([row["name"], *row["values"], *(each and float(f"{each:.3g}") for each in found)])
    header = [
        "signal",
        *result["labels"],
        *["observed"] * is_observed,
        *("expected" if band == "median" else band for band in BANDS),
    ]
    return Table(f"{result['confidence']:.0%} CL upper limits on {result['poi']}", header, rows)


def effects(spec: Json) -> Table:
    """What each systematic does at -1 and +1, in per cent: to a sample's rate, and at most to one bin's share."""
    rows = []
    for channel in spec["channels"]:
        for sample in (sample for sample in channel["samples"] if sample["name"] != "unfolding"):
            found: dict[str, list[float | None]] = {}
            for modifier in sample["modifiers"]:
                name, data = modifier["name"], modifier["data"]
                if modifier["type"] == "normsys":
                    found.setdefault(name, [None] * 3)[:2] = [round(100 * (data[side] - 1), 2) for side in ("lo", "hi")]
                elif modifier["type"] == "histosys" and not name.startswith(("unfolding_", "staterror_")):
                    pairs = (pair for side in data.values() for pair in zip(side, sample["data"], strict=True))
                    largest = max((abs(varied / nominal - 1) for varied, nominal in pairs if nominal), default=0.0)
                    found.setdefault(name, [None] * 3)[2] = round(100 * largest, 2)
            rows += [(name, sample["name"], channel["name"], *sizes) for name, sizes in found.items()]
    header = ["systematic", "sample", "region", "rate down, %", "rate up, %", "largest change of shape, %"]
    return Table("The size of each systematic", header, sorted(rows, key=lambda row: str(row[0]).lower()))
