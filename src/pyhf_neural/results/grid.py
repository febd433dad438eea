"""Predictions that depend on one parameter, and the interval that a spectrum gives for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.interpolate import CubicSpline, make_interp_spline

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError
from pyhf_neural.storage import write_json


@dataclass(frozen=True)
class PredictionGrid:
    """A prediction as a function of a mass, a coupling or another parameter. Make one with `points` or `coupling`.

    Both take the options `normfactor`, a name that lets the rate float, and `normsys`, as a `Prediction` does.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> grid = pn.PredictionGrid.coupling("c", "sm.root", "linear.root", "square.root", values=[-2, 0, 2])
    >>> grid.coefficients(2.0)
    array([1., 2., 4.])
    """

    parameter: str
    values: Sequence[float]
    templates: Sequence[Any]
    is_polynomial: bool
    normfactor: str | None = None
    normsys: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.values) < 3 or not (np.diff(self.values) > 0).all() or not np.isfinite(self.values).all():
            raise UserError(f"A grid needs three or more different values of '{self.parameter}'.")

    @classmethod
    def points(cls, parameter: str, predictions: Mapping[float, Any], **options: Any) -> Self:
        """A prediction at each of three or more values, in any form that `Prediction` takes as `truth`.

        Between them, each bin follows a cubic spline.
        """
        values = sorted(predictions)
        return cls(parameter, values, [predictions[value] for value in values], False, **options)

    @classmethod
    def coupling(
        cls,
        parameter: str,
        constant: Any,
        linear: Any,
        quadratic: Any = None,
        *,
        values: Sequence[float],
        **options: Any,
    ) -> Self:
        """constant + c * linear + c**2 * quadratic. The patches lie at `values`, whose range is searched."""
        terms = [constant, linear, *([] if quadratic is None else [quadratic])]
        return cls(parameter, sorted(values), terms, True, **options)

    def coefficients(self, value: float, *, straight: bool = False) -> Array:
        """How much of each template the prediction holds at a value. `straight` joins the points by lines."""
        if self.is_polynomial:
            return float(value) ** np.arange(len(self.templates))
        each = np.eye(len(self.values))
        return (make_interp_spline(self.values, each, k=1) if straight else CubicSpline(self.values, each))(value)


@dataclass(frozen=True, repr=False)
class GridResult(Shown):
    """What `fit_grid` returns.

    Attributes
    ----------
    best
        The value that fits best.
    intervals
        For "68%" and "95%", the ranges of values that are allowed. A quadratic term can give two. An end is None
        where the range reaches the end of the grid.
    values, delta_chi2
        The profile, with every other parameter fitted.
    p_value
        The goodness of fit at `best`, or None if no degree of freedom is left.
    workspace, patchset
        Plain HistFactory JSON, and a pyhf patchset with one patch for each value of the grid.
    """

    parameter: str
    best: float
    intervals: dict[str, list[tuple[float | None, float | None]]]
    values: Array
    delta_chi2: Array
    p_value: float | None
    workspace: Json
    patchset: Json

    def table(self) -> Table:
        fit = "" if self.p_value is None else f", goodness of fit p = {self.p_value:.2g}"
        rows = [(level, allowed(ranges)) for level, ranges in self.intervals.items()]
        return Table(f"{self.parameter} = {self.best:.4g}{fit}", ["confidence", "allowed"], rows)

    def to_json(self) -> Json:
        """All but the workspace and the patchset."""
        return {key: value for key, value in vars(self).items() if key not in {"workspace", "patchset"}}

    def save(self, path: PathLike) -> None:
        """Write `to_json`."""
        write_json(path, self.to_json())


def allowed(ranges: Sequence[Sequence[float | None]]) -> str:
    ends = [["the grid's end" if end is None else f"{end:.4g}" for end in pair] for pair in ranges]
    return ", and ".join(" to ".join(pair) for pair in ends)
