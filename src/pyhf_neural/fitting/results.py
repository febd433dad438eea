"""What fits return. Each result prints as a table, and `to_json` gives what the command line writes."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.covariance import correlation
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import unknown
from pyhf_neural.storage import write_json

BANDS = ("-2 sigma", "-1 sigma", "median", "+1 sigma", "+2 sigma")


@dataclass(frozen=True, repr=False)
class Result(Shown):
    def to_json(self) -> Json:
        return asdict(self)

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_json())


class Estimate(NamedTuple):
    value: float
    uncertainty: float


@dataclass(frozen=True, repr=False)
class FitResult(Result):
    """`result["mu"]` is an Estimate. `pulls` has each constrained parameter in units of its constraint."""

    poi: str
    names: list[str]
    values: Array
    covariance: Array
    twice_nll: float
    edm: float
    pulls: dict[str, Estimate]
    goodness_of_fit: Json
    notes: list[str] = field(default_factory=list)

    @property
    def uncertainties(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlation(self) -> Array:
        return correlation(self.covariance)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise unknown("parameter", name, self.names)
        return self.names.index(name)

    def __getitem__(self, name: str) -> Estimate:
        index = self.index(name)
        return Estimate(float(self.values[index]), float(np.sqrt(self.covariance[index, index])))

    def to_json(self) -> Json:
        rows = zip(self.names, self.values.tolist(), self.uncertainties.tolist(), strict=True)
        return {
            "twice_nll": self.twice_nll,
            "poi": self.poi,
            "parameters": {name: Estimate(*estimate)._asdict() for name, *estimate in rows},
            "pulls": {name: pull._asdict() for name, pull in self.pulls.items()},
            **{name: getattr(self, name) for name in ("goodness_of_fit", "edm", "notes", "covariance")},
        }

    def table(self) -> Table:
        rows = sorted(zip(self.names, self.values, self.uncertainties, strict=True), key=lambda row: row[0] != self.poi)
        p_value = self.goodness_of_fit["p_value"]
        title = f"Best fit: twice_nll {self.twice_nll:.4f}" + (
            "" if p_value is None else f", goodness of fit p = {p_value:.3g}"
        )
        return Table(
            title,
            ["parameter", "value", "uncertainty"],
            [(name, round(value, 9) + 0.0, error) for name, value, error in rows],
        )


@dataclass(frozen=True, repr=False)
class Scan(Result):
    """The profile of one parameter. An end of `interval` that `at_bound` marks is the bound, not a crossing."""

    parameter: str
    best: float
    uncertainty: float
    confidence: float
    interval: list[float]
    at_bound: list[bool]
    values: list[float]
    delta_twice_nll: list[float]

    def table(self) -> Table:
        ends = [
            f"{end:.5g}" + (" (its bound)" if bound else "")
            for end, bound in zip(self.interval, self.at_bound, strict=True)
        ]
        return Table(
            f"Profile likelihood, {self.confidence:.1%} interval",
            ["parameter", "best", "lower", "upper"],
            [(self.parameter, self.best, *ends)],
        )


@dataclass(frozen=True, repr=False)
class Exclusion(Result):
    """CLs at one value of the POI or, with `scan`, the upper limit on it."""

    title: str
    observed: float
    expected: list[float]
    scan: Json | None = None

    def table(self) -> Table:
        return Table(self.title, ["", "observed", *BANDS], [("", self.observed, *self.expected)])


@dataclass(frozen=True, repr=False)
class Significance(Result):
    observed_p_value: float
    observed: float
    expected_p_value: float
    expected: float

    def table(self) -> Table:
        rows = [("observed", self.observed_p_value, self.observed), ("expected", self.expected_p_value, self.expected)]
        return Table("Discovery significance", ["", "p-value", "sigma"], rows)


@dataclass(frozen=True, repr=False)
class Ranking(Result):
    """Rows of `parameter`, `value`, `uncertainty`, `pull`, and the POI's `prefit` and `postfit` shifts [down, up]."""

    poi: str
    rows: list[Json]

    def table(self) -> Table:
        rows = [
            (row["parameter"], row["value"], row["uncertainty"], *row["prefit"], *row["postfit"]) for row in self.rows
        ]
        return Table(
            f"Impacts on {self.poi}",
            ["parameter", "value", "uncertainty", "pre-fit down", "pre-fit up", "post-fit down", "post-fit up"],
            rows,
        )


@dataclass(frozen=True, repr=False)
class Impacts(Result):
    """What the POI's uncertainty loses, in quadrature, when a group is fixed. Correlated groups don't add up."""

    poi: str
    total: float
    groups: dict[str, float]

    def table(self) -> Table:
        return Table(f"Uncertainty on {self.poi}", ["group", "impact"], [("total", self.total), *self.groups.items()])


@dataclass(frozen=True, repr=False)
class Yields(Result):
    """By channel: `data` (None if blinded), and `prefit` and `postfit` with `samples`, `total` and `uncertainty`."""

    channels: dict[str, Json]

    def table(self) -> Table:
        rows: list[tuple[object, ...]] = []
        for name, channel in self.channels.items():
            before, after = channel["prefit"], channel["postfit"]
            rows += [
                (name, sample, sum(values), sum(after["samples"][sample]))
                for sample, values in before["samples"].items()
            ]
            rows.append((name, "total", sum(before["total"]), sum(after["total"])))
            rows.append((name, "data", *[sum(channel["data"]) if channel["data"] else "blind"] * 2))
        return Table("Yields", ["channel", "sample", "pre-fit", "post-fit"], rows)


@dataclass(frozen=True, repr=False)
class Toys(Result):
    poi: str
    true: float
    values: list[float]
    uncertainties: list[float]
    failed: int

    @property
    def pulls(self) -> Array:
        return (np.array(self.values) - self.true) / np.array(self.uncertainties)

    def table(self) -> Table:
        row = (
            self.poi,
            self.true,
            float(np.mean(self.values)),
            float(self.pulls.mean()),
            float(self.pulls.std()),
            self.failed,
        )
        return Table(
            f"{len(self.values)} toys", ["parameter", "true", "mean", "pull mean", "pull width", "failed"], [row]
        )
