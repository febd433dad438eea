"""A template and its reweighted twin."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtrc

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.display import Shown, Table
from pyhf_neural.events.histograms import as_hist, check_same_bins, make_axis, variances, yields
from pyhf_neural.storage import check_stamp, read_json, stamp, write_json

CLOSURE_LEVEL = 0.05  # A template fails closure below this p-value.
HISTOGRAMS = ("nominal", "varied", "alternative")
ARRAYS = ("unaffected", "modes", "noise", "two_point_error")


@dataclass(frozen=True, repr=False)
class Variation(Shown):
    """A nominal template and its varied twin. Only these two are needed; a `Reweighter` fills in the rest.

    Parameters
    ----------
    nominal, varied
        Histograms with the same bins. `varied` carries the full effect.
    yield_ratio
        The ratio of the inclusive yields, which `acceptance` leaves out.
    unaffected
        The part of each bin's yield that was not reweighted.
    modes
        (modes, bins). Each row is an independent one-sigma change of `varied` from the learned ratio's statistics.
        One reweighter's rows line up across regions.
    alternative
        The two-point template: the alternative sample's own histogram, plus `unaffected`.
    outside
        The number of events beyond the training range.
    category
        The cut that picked the events to reweight, if any.
    noise
        Each bin's uncertainty from the spread of the factors among its nominal events.
    two_point_error
        Each bin's uncertainty of `alternative` as a variation of `nominal`, from both samples' statistics.

    Examples
    --------
    >>> import hist, pyhf_neural as pn
    >>> def filled(*values):
    ...     return hist.Hist.new.Reg(2, 0, 2, name="x").Weight().fill([0, 1], weight=values)
    >>> pn.Variation(nominal=filled(10, 30), varied=filled(15, 33), yield_ratio=1.2).acceptance
    array([12.5, 27.5])
    """

    nominal: Any
    varied: Any
    yield_ratio: float = 1.0
    unaffected: Array | None = None
    modes: Array | None = None
    alternative: Any = None
    outside: int = 0
    category: str | None = None
    noise: Array | None = None
    two_point_error: Array | None = None

    def __post_init__(self) -> None:
        check_same_bins({name: each for name in HISTOGRAMS if (each := getattr(self, name)) is not None})

    @property
    def error(self) -> Array:
        """The statistical uncertainty of `varied` as a variation of `nominal`: `band` and `noise` in quadrature."""
        return np.hypot(self.band, 0 if self.noise is None else self.noise)

    @property
    def band(self) -> Array:
        """The learned ratio's uncertainty in each bin of `varied`, from the training samples' statistics."""
        return 0 * yields(self.varied) if self.modes is None else np.linalg.norm(self.modes, axis=0)

    @property
    def acceptance(self) -> Array:
        """`varied` without the change in the inclusive cross-section."""
        kept = 0 if self.unaffected is None else self.unaffected
        return kept + (yields(self.varied) - kept) / self.yield_ratio

    @property
    def closure_ratio(self) -> float:
        """The reweighted events' total in `alternative`, over that in `varied`."""
        kept = 0 if self.unaffected is None else self.unaffected.sum()
        reweighted = yields(self.varied).sum() - kept
        return float((yields(self.alternative).sum() - kept) / reweighted) if reweighted > 0 else np.inf

    def as_shape(self) -> "Variation":
        """With `alternative` scaled to the total of `varied`, so that `closure` compares only the shapes."""
        if self.alternative is None or not 0 < (ratio := self.closure_ratio) < np.inf:
            return self
        kept = 0 if self.unaffected is None else self.unaffected
        sums = [kept + (yields(self.alternative) - kept) / ratio, variances(self.alternative) / ratio**2]
        return replace(self, alternative=as_hist(self.alternative.axes[0], sums))

    def _difference(self) -> tuple[Array, Array]:
        varied, alternative = yields(self.varied), yields(self.alternative)
        # A sparse bin's own variance is too small when it fluctuates down, so use the expected one as a floor.
        per_yield = variances(self.alternative).sum() / max(abs(alternative).sum(), 1e-300)
        affected = varied - (0 if self.unaffected is None else self.unaffected)
        return alternative - varied, variances(self.varied) + np.maximum(
            variances(self.alternative), per_yield * affected
        )

    @property
    def closure(self) -> tuple[float, int, float] | None:
        """chi2, degrees of freedom and p-value of `varied` against `alternative`."""
        if self.alternative is None:
            return None
        difference, variance = self._difference()
        chi2, ndf = float((difference[variance > 0] ** 2 / variance[variance > 0]).sum()), int((variance > 0).sum())
        return chi2, ndf, float(chdtrc(ndf, chi2)) if ndf else 1.0

    @property
    def nonclosure(self) -> Array | None:
        """Where closure fails, the part of the difference that statistics don't explain: times sqrt(1 - ndf / chi2)."""
        if (closure := self.closure) is None or closure[2] >= CLOSURE_LEVEL:
            return None
        return self._difference()[0] * np.sqrt(1 - closure[1] / closure[0])

    def table(self) -> Table:
        closure = "" if self.closure is None else "; closure chi2/ndf {:.1f}/{}, p = {:.2g}".format(*self.closure)
        columns = {"nominal": yields(self.nominal), "varied": yields(self.varied), "error": self.error}
        if self.two_point_error is not None:
            columns |= {"two-point": yields(self.alternative), "its error": self.two_point_error}
        return Table(
            f"Variation{closure}", ["bin", *columns], list(zip(range(len(self.band)), *columns.values(), strict=True))
        )

    def to_json(self) -> Json:
        axis = self.nominal.axes[0]
        histograms = {name: getattr(self, name) for name in HISTOGRAMS}
        sums = {name: None if h is None else [yields(h), variances(h)] for name, h in histograms.items()}
        rest = {name: getattr(self, name) for name in ("yield_ratio", "outside", "category", *ARRAYS)}
        return {"observable": axis.name, "edges": axis.edges, **sums, **rest}

    @classmethod
    def from_json(cls, content: Json) -> "Variation":
        axis = make_axis(content["observable"], content["edges"])
        arrays = {name: np.array(content[name]) for name in ARRAYS if content.get(name) is not None}
        histograms = {name: as_hist(axis, content[name]) for name in HISTOGRAMS if content[name] is not None}
        # Version 1 didn't name the category, but only a category left events unaffected.
        category = content.get("category", "unnamed" if np.any(arrays.get("unaffected", 0)) else None)
        return cls(
            yield_ratio=content["yield_ratio"], outside=content["outside"], category=category, **arrays, **histograms
        )


def save_variations(path: PathLike, variations: Mapping[str, Variation]) -> None:
    write_json(
        path,
        stamp("variations") | {"variations": {name: each.to_json() for name, each in variations.items()}},
        indent=None,
    )


def load_variations(path: PathLike) -> dict[str, Variation]:
    """Read a file from a run's `variations` folder, and return its `Variation` for each region."""
    content = read_json(path)
    check_stamp(content, "variations", path)
    return {name: Variation.from_json(each) for name, each in content["variations"].items()}
