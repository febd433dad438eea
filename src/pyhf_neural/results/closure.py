"""How well a reweighter closes."""

from dataclasses import dataclass

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.display import Shown, Table

UNCOVERED = 0.01  # A larger share of the alternative beyond the nominal sample's reach is reported.


def training_table(title: str, summary: Json) -> Table:
    rows = [(name.replace("_", " "), value) for name, value in summary.items() if isinstance(value, float | int | str)]
    return Table(title, ["quantity", "value"], rows)


def training_notes(summary: Json) -> list[str]:
    """What a reviewer should be told about a reweighter's training."""
    notes = []
    if not summary["differs"]:
        notes.append(f"No difference in shape was found between the samples ({summary['significance']:.1f} sigma).")
        if "detectable_spread" in summary:
            notes[0] += (
                f" A ratio that varies by {summary['detectable_spread']:.1%} (root mean square) along one feature "
                "would have been found 9 times in 10. A smaller one may be there, and the band covers it."
            )
    if summary["uncovered_fraction"] > UNCOVERED:
        notes.append(
            f"{summary['uncovered_fraction']:.1%} of the alternative lies where the nominal sample has no events, "
            f"and no factor can reach it. The effective size falls to {summary['effective_fraction']:.1%}."
        )
    return notes


@dataclass(frozen=True, repr=False)
class Closure(Shown):
    """How well a reweighter closes, as plain lists and numbers, so that `dataclasses.asdict` gives JSON.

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
        """The mean over all panels, or over one category's, for "nominal", "boosted trees" or `method`."""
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
