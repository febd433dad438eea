"""What fits return. Each result prints as a table, and `to_json` gives what the command line writes."""

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.covariance import correlation
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import unknown
from pyhf_neural.fitting.hessian import BlockCovariance
from pyhf_neural.storage import write_json

BANDS = ("-2 sigma", "-1 sigma", "median", "+1 sigma", "+2 sigma")
# Beyond this many parameters, their covariance would add more than 5 MB to a result's file.
MOST_IN_FILE = 500


def _without_infinity(values: list[float] | None) -> list[float | None] | None:
    return None if values is None else [each if math.isfinite(each) else None for each in values]


def _tidy(value: float, uncertainty: float) -> float:
    """For a table: a value within the fit's precision of 0 is shown as 0."""
    return 0.0 if abs(value) < 1e-6 * uncertainty else value


@dataclass(frozen=True, repr=False)
class Result(Shown):
    """`kind` is "expected" if any fitted channel's data are blinded or made up, and otherwise "observed"."""

    kind: str = field(default="observed", kw_only=True)
    notes: list[str] = field(default_factory=list, kw_only=True)

    def to_json(self) -> Json:
        return asdict(self)

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_json())


class Estimate(NamedTuple):
    value: float
    uncertainty: float


@dataclass(frozen=True, repr=False)
class FitResult(Result):
    """The best fit. ``result["mu"]`` gives a parameter's value and uncertainty.

    `pulls` has each constrained parameter in units of its constraint. The first `wide` parameters act on whole samples,
    and the rest on one bin each. `edm` is the estimated distance to the minimum of `twice_nll`.
    """

    poi: str | None
    names: list[str]
    values: Array
    uncertainties: Array
    twice_nll: float
    edm: float
    pulls: dict[str, Estimate]
    goodness_of_fit: Json
    wide: int
    _covariance: BlockCovariance
    _indices: Array

    def _among(self, chosen: Array | slice) -> Array:
        indices, wide = self._indices[chosen], self._covariance.wide
        return (wide[indices] if (indices < len(wide)).all() else self._covariance.columns(indices))[:, indices]

    @cached_property
    def covariance(self) -> Array:
        """Of all parameters. It is built on first use, and takes 800 MB for 10,000 of them: see `covariance_of`."""
        return self._among(slice(None))

    def covariance_of(self, names: list[str]) -> Array:
        return self._among(np.array([self.index(name) for name in names], dtype=int))

    @property
    def correlation(self) -> Array:
        return correlation(self.covariance)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def index(self, name: str) -> int:
        if name not in self._places:
            raise unknown("parameter", name, self.names)
        return self._places[name]

    def __getitem__(self, name: str) -> Estimate:
        index = self.index(name)
        return Estimate(float(self.values[index]), float(self.uncertainties[index]))

    def to_json(self) -> Json:
        rows = zip(self.names, self.values.tolist(), self.uncertainties.tolist(), strict=True)
        free = [name for name in self.names[: self.wide] if self[name].uncertainty > 0]
        return {
            "twice_nll": self.twice_nll,
            "poi": self.poi,
            "parameters": {name: Estimate(*estimate)._asdict() for name, *estimate in rows},
            "pulls": {name: pull._asdict() for name, pull in self.pulls.items()},
            **{name: getattr(self, name) for name in ("kind", "goodness_of_fit", "edm", "notes")},
            "per_bin": self.names[self.wide :],
            "correlation": {"names": free, "matrix": correlation(self.covariance_of(free)).tolist()},
            "covariance": self.covariance.tolist() if len(self.names) <= MOST_IN_FILE else None,
        }

    def table(self) -> Table:
        shown = len(self.names) if len(self.names) <= MOST_IN_FILE else self.wide
        rows: list[tuple[Any, ...]] = [(name, _tidy(*self[name]), self[name][1]) for name in self.names[:shown]]
        rows.sort(key=lambda row: row[0] != self.poi)
        rows += [(f"{len(self.names) - shown} per-bin parameters", "...", "...")] * (shown < len(self.names))
        title, p_value = f"Best fit ({self.kind}): twice_nll {self.twice_nll:.4f}", self.goodness_of_fit["p_value"]
        title += "" if p_value is None else f", goodness of fit p = {p_value:.3g}"
        return Table(title, ["parameter", "value", "uncertainty"], rows)


def _interval_table(rows: list[Json], confidence: float, kind: str) -> Table:
    def cells(row: Json) -> tuple[Any, ...]:
        ends = [
            f"{end:.5g}" + " (its bound)" * bound for end, bound in zip(row["interval"], row["at_bound"], strict=True)
        ]
        parts = ["{:+.3g} {:+.3g}".format(*row["errors"][part]) for part in ("statistical", "systematic")]
        return row["parameter"], _tidy(row["best"], row["interval"][1] - row["interval"][0]), *ends, *parts

    header = ["parameter", "best", "lower", "upper", "statistical", "systematic"]
    return Table(f"Profile likelihood ({kind}), {confidence:.1%} interval", header, list(map(cells, rows)))


@dataclass(frozen=True, repr=False)
class Scan(Result):
    """The profile of one parameter. An end of `interval` that `at_bound` marks is the bound, not a crossing.

    `errors` has the ends' distances from `best`: the "total", and its "statistical" and "systematic" parts.
    """

    parameter: str
    best: float
    uncertainty: float
    confidence: float
    interval: list[float]
    at_bound: list[bool]
    errors: dict[str, list[float]]
    values: list[float]
    delta_twice_nll: list[float]

    def table(self) -> Table:
        return _interval_table([self.to_json()], self.confidence, self.kind)


@dataclass(frozen=True, repr=False)
class Intervals(Result):
    """Rows of `parameter`, `best`, `interval`, `at_bound` and `errors`, as in a Scan. A name gives its row."""

    confidence: float
    rows: list[Json]

    def __getitem__(self, name: str) -> Json:
        for row in self.rows:
            if row["parameter"] == name:
                return row
        raise unknown("parameter", name, [row["parameter"] for row in self.rows])

    def table(self) -> Table:
        return _interval_table(self.rows, self.confidence, self.kind)


@dataclass(frozen=True, repr=False)
class Contour(Result):
    """The profile of two parameters. `delta_twice_nll` is indexed [y][x], and None where the data are impossible.

    For each of the `confidences`, `levels` has the rise of twice_nll, and `lines` its curves as lists of [x, y].
    """

    parameters: list[str]
    confidences: list[float]
    best: list[float]
    x: list[float]
    y: list[float]
    delta_twice_nll: list[list[float | None]]
    levels: list[float]
    lines: list[list[list[list[float]]]]

    def table(self) -> Table:
        rows = []
        for confidence, lines in zip(self.confidences, self.lines, strict=True):
            points = [point for line in lines for point in line]
            spans = [f"{min(each):.4g} to {max(each):.4g}" for each in zip(*points, strict=True)]
            rows.append((f"{confidence:.1%} line", *(spans or ["none on this grid"] * 2)))
        return Table(f"Contours ({self.kind})", ["", *self.parameters], [("best fit", *self.best), *rows])


def _on_data(observed: float | None, injected: float | None) -> dict[str, float]:
    return {key: value for key, value in (("observed", observed), ("injected", injected)) if value is not None}


@dataclass(frozen=True, repr=False)
class Exclusion(Result):
    """CLs at one value of the POI or, with `scan`, the upper limit on it.

    `observed` is None unless all data are real. `injected` is the same quantity for Asimov data that were made on
    purpose. `expected` is for background only, from -2 to +2 sigma; a band without a limit is infinite, and null in
    JSON. `reliable` is False where the `method` is "asymptotic" and there are too few events for it.
    """

    title: str
    observed: float | None
    expected: list[float]
    scan: Json | None = None
    injected: float | None = None
    method: str = "asymptotic"
    reliable: bool = True

    def to_json(self) -> Json:
        return asdict(self) | {"expected": _without_infinity(self.expected)}

    def table(self) -> Table:
        on_data = _on_data(self.observed, self.injected)
        title = self.title + ", from toys" * (self.method == "toys") + " (expected)" * (self.kind == "expected")
        title += ": too few events for the asymptotic formulas" * (not self.reliable)
        return Table(title, ["", *on_data, *BANDS], [("", *on_data.values(), *self.expected)])


@dataclass(frozen=True, repr=False)
class Limits(Result):
    """A row for each signal: `name`, `values` by the `labels`, and `observed`, `injected`, `expected` and `reliable`.

    They are as in an Exclusion. A signal without a limit has None for each, and the reason as its `error`.
    """

    poi: str
    confidence: float
    labels: list[str]
    method: str
    rows: list[Json]

    def to_json(self) -> Json:
        return asdict(self) | {"rows": [row | {"expected": _without_infinity(row["expected"])} for row in self.rows]}

    def table(self) -> Table:
        keys = [key for key in ("observed", "injected") if any(row[key] is not None for row in self.rows)]
        rows = []
        for row in self.rows:
            remark = "no limit" if row["error"] else "" if row["reliable"] else "few events"
            rows.append((row["name"], *row["values"], *map(row.get, keys), *(row["expected"] or [None] * 5), remark))
        title = f"Upper limits on {self.poi} at {100 * self.confidence:g}% CL" + ", from toys" * (self.method == "toys")
        return Table(
            title + " (expected)" * (self.kind == "expected"), ["signal", *self.labels, *keys, *BANDS, ""], rows
        )


@dataclass(frozen=True, repr=False)
class Significance(Result):
    """In sigma, and as p-values. `expected` is for a POI of 1. The other fields are as in an Exclusion."""

    observed_p_value: float | None
    observed: float | None
    expected_p_value: float
    expected: float
    injected: float | None = None
    reliable: bool = True

    def table(self) -> Table:
        sigmas = _on_data(self.observed, self.injected) | {"expected": self.expected}
        rows = [(name, math.erfc(sigma / math.sqrt(2)) / 2, sigma) for name, sigma in sigmas.items()]
        title = "Discovery significance" + ": too few events for the asymptotic formulas" * (not self.reliable)
        return Table(title, ["", "p-value", "sigma"], rows)


@dataclass(frozen=True, repr=False)
class Ranking(Result):
    """Rows of `parameter`, `value`, `uncertainty`, `pull`, and the POI's `prefit` and `postfit` shifts [down, up].

    `folded` has a row of `group`, `parameters` (their number) and `impact` for each group that is not listed.
    """

    poi: str
    rows: list[Json]
    folded: list[Json] = field(default_factory=list)

    def table(self) -> Table:
        rows = [
            (
                row["parameter"],
                _tidy(row["value"], row["uncertainty"]),
                row["uncertainty"],
                *row["prefit"],
                *row["postfit"],
            )
            for row in self.rows
        ]
        rows += [
            (f"{row['group']} ({row['parameters']})", *[""] * 4, -row["impact"], row["impact"]) for row in self.folded
        ]
        header = ["parameter", "value", "uncertainty", "pre-fit down", "pre-fit up", "post-fit down", "post-fit up"]
        return Table(f"Impacts on {self.poi} ({self.kind})", header, rows)


@dataclass(frozen=True, repr=False)
class Impacts(Result):
    """What the POI's uncertainty loses, in quadrature, when a group is fixed. Correlated groups don't add up."""

    poi: str
    total: float
    groups: dict[str, float]

    def table(self) -> Table:
        rows = [("total", self.total), *self.groups.items()]
        return Table(f"Uncertainty on {self.poi} ({self.kind})", ["group", "impact"], rows)


@dataclass(frozen=True, repr=False)
class GlobalImpacts(Result):
    """Rows of `parameter`, and the POI's `shifts` when its auxiliary measurement moves [down, up] by one sigma.

    The `groups` add up in quadrature to the `total`.
    """

    poi: str
    total: float
    groups: dict[str, float]
    rows: list[Json]

    def table(self) -> Table:
        rows: list[tuple[Any, ...]] = [
            (name, -size, size) for name, size in ({"total": self.total} | self.groups).items()
        ]
        rows += [(f"  {row['parameter']}", *row["shifts"]) for row in self.rows]
        return Table(f"Global impacts on {self.poi} ({self.kind})", ["source", "down", "up"], rows)


@dataclass(frozen=True, repr=False)
class Yields(Result):
    """By channel: `data`, `made_up`, `asimov`, `validation`, `prefit` and `postfit`.

    `data` is None if they are `made_up`, which is then "blind" or "asimov"; `asimov` has the latter's numbers. Each
    stage has `samples`, `total` and its `uncertainty` by bin, and for the sums over bins `sum_uncertainty` and
    `sample_uncertainties`.
    """

    channels: dict[str, Json]

    def table(self) -> Table:
        rows: list[tuple[object, ...]] = []
        for name, channel in self.channels.items():
            name, stages = name + " (validation)" * channel["validation"], (channel["prefit"], channel["postfit"])
            for sample in stages[0]["samples"]:
                pairs = [(sum(each["samples"][sample]), each["sample_uncertainties"][sample]) for each in stages]
                rows.append((name, sample, *pairs[0], *pairs[1]))
            rows.append((name, "total", *(x for each in stages for x in (sum(each["total"]), each["sum_uncertainty"]))))
            counts = channel["data"] or channel["asimov"]
            label = "Asimov data" if channel["asimov"] else "data"
            rows.append((name, label, *[sum(counts) if counts else "blind", ""] * 2))
        return Table(f"Yields ({self.kind})", ["channel", "sample", "pre-fit", "+-", "post-fit", "+-"], rows)


@dataclass(frozen=True, repr=False)
class Toys(Result):
    """The POI's fitted value and uncertainty in every toy. A toy that can't be fitted is an error, so `failed` is 0."""

    poi: str
    true: float
    values: list[float]
    uncertainties: list[float]
    failed: int = 0

    @property
    def pulls(self) -> Array:
        return (np.array(self.values) - self.true) / np.array(self.uncertainties)

    def table(self) -> Table:
        row = (self.poi, self.true, float(np.mean(self.values)), float(self.pulls.mean()), float(self.pulls.std()))
        return Table(f"{len(self.values)} toys", ["parameter", "true", "mean", "pull mean", "pull width"], [row])
