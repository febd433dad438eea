"""A template and its reweighted twin."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.display import Shown, Table
from pyhf_neural.events.histograms import as_hist, make_axis, variances, yields
from pyhf_neural.storage import check_stamp, read_json, stamp, write_json

CLOSURE_LEVEL = 0.05


@dataclass(frozen=True, repr=False)
class Variation(Shown):
    """`nominal` and `varied` are histograms of the same events; `varied` carries the full effect.

    `unaffected` is the part of the yields that was not reweighted. Each row of `modes` is an independent
    one-sigma change of `varied` from the learned ratio's statistics, and one reweighter's rows line up across
    regions. `alternative` is the sample that `varied` imitates, where it was given.
    """

    nominal: Any
    varied: Any
    yield_ratio: float = 1.0
    unaffected: Array | None = None
    modes: Array | None = None
    alternative: Any = None
    outside: int = 0

    @property
    def band(self) -> Array:
        """The uncertainty of `varied` in each bin."""
        return 0 * yields(self.varied) if self.modes is None else np.linalg.norm(self.modes, axis=0)

    @property
    def acceptance(self) -> Array:
        """`varied` without the change in the inclusive cross-section."""
        kept = 0 if self.unaffected is None else self.unaffected
        return kept + (yields(self.varied) - kept) / self.yield_ratio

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
        """Where closure fails, the difference scaled down to the part that statistics don't explain."""
        if (closure := self.closure) is None or closure[2] >= CLOSURE_LEVEL:
            return None
        return self._difference()[0] * np.sqrt(1 - closure[1] / closure[0])

    def table(self) -> Table:
        closure = "" if self.closure is None else "; closure chi2/ndf {:.1f}/{}, p = {:.2g}".format(*self.closure)
        rows = zip(range(len(self.band)), yields(self.nominal), yields(self.varied), self.band, strict=True)
        return Table(f"Variation{closure}", ["bin", "nominal", "varied", "band"], list(rows))

    def to_json(self) -> Json:
        axis = self.nominal.axes[0]
        histograms = {name: getattr(self, name) for name in ("nominal", "varied", "alternative")}
        sums = {name: None if h is None else [yields(h), variances(h)] for name, h in histograms.items()}
        rest = {name: getattr(self, name) for name in ("yield_ratio", "unaffected", "modes", "outside")}
        return {"observable": axis.name, "edges": axis.edges, **sums, **rest}

    @classmethod
    def from_json(cls, content: Json) -> "Variation":
        axis = make_axis(content["observable"], content["edges"])
        arrays = {name: np.array(content[name]) for name in ("unaffected", "modes") if content[name] is not None}
        histograms = {
            name: as_hist(axis, content[name])
            for name in ("nominal", "varied", "alternative")
            if content[name] is not None
        }
        return cls(yield_ratio=content["yield_ratio"], outside=content["outside"], **arrays, **histograms)


def save_variations(path: PathLike, variations: Mapping[str, Variation]) -> None:
    write_json(
        path,
        stamp("variations") | {"variations": {name: each.to_json() for name, each in variations.items()}},
        indent=None,
    )


def load_variations(path: PathLike) -> dict[str, Variation]:
    """A file from a run's `variations` folder, by region."""
    content = read_json(path)
    check_stamp(content, "variations", path)
    return {name: Variation.from_json(each) for name, each in content["variations"].items()}
