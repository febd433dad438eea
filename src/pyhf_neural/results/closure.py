"""How well a reweighter closes."""

from dataclasses import dataclass

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.display import Shown, Table


@dataclass(frozen=True, repr=False)
class Closure(Shown):
    """Plain lists and numbers, so that `dataclasses.asdict` gives JSON.

    Each of `panels` has a `category`, an `observable`, its `edges`, the `alternative` with its `error`, and
    under `methods` each method's `values`, `chi2`, `ndf` and `p`. `auc` is a fresh classifier's, before and after.
    """

    method: str
    panels: list[Json]
    auc: dict[str, float]
    scores: Json
    calibration: Json
    training: Json

    def chi2_ndf(self, method: str, category: str | None = None) -> float:
        chosen = [panel["methods"][method] for panel in self.panels if category in {None, panel["category"]}]
        return float(np.mean([fit["chi2"] / fit["ndf"] for fit in chosen]))

    @property
    def categories(self) -> list[str]:
        return list(dict.fromkeys(panel["category"] for panel in self.panels))

    def table(self) -> Table:
        methods = list(self.panels[0]["methods"]) if self.panels else []
        rows = [
            [category, *(round(self.chi2_ndf(method, category), 2) for method in methods)]
            for category in self.categories
        ]
        title = "Mean chi2/ndf. A fresh classifier's AUC is {before:.3f} before and {after:.3f} after".format(
            **self.auc
        )
        return Table(title, ["category", *methods], rows)
