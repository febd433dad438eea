"""What the report says about learned systematics."""

from pathlib import Path

import numpy as np

from pyhf_neural.display import Table
from pyhf_neural.events.histograms import yields
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.report import reweight_plots
from pyhf_neural.report.page import Page
from pyhf_neural.results.closure import Closure, training_table
from pyhf_neural.results.variation import Variation, load_variations
from pyhf_neural.storage import read_json

POOR_CLOSURE = 2.0  # The mean chi2/ndf from which closure is listed as a concern.


def _closure(page: Page, side: Learned, path: Path) -> None:
    closure = Closure(**read_json(path))
    if closure.panels:
        before, after = closure.chi2_ndf("nominal"), closure.chi2_ndf(closure.method)
        page.check(
            after < POOR_CLOSURE,
            f"{side.label}: mean closure chi2/ndf is {after:.2f}, against {before:.2f} without reweighting.",
        )
    for note in closure.training["notes"]:
        page.check(False, f"{side.label}: {note}")
    page.heading(side.label)
    page.table(closure.table())
    page.table(training_table("Training", closure.training))
    if corrections := closure.training.get("corrections"):
        page.text(f"Beside the network's score, the factors hold {'; '.join(corrections)}.")
    page.figures(side.label, reweight_plots.closure(closure), wide=True)


def _untested(side: Learned) -> str:
    if side.systematic.control:
        return "the factors are carried from the control region, and nothing tests that they hold here."
    if side.systematic.truth:
        return "the model acts through the truth branches, so its closure can be tested only at particle level."
    return "closure is untested, with no alternative that has this region's branches."


def _median_errors(variation: Variation) -> list[str]:
    """The learned and the two-point template's relative uncertainty in a typical bin."""
    varied = yields(variation.varied)
    return [
        "" if error is None or not (varied > 0).any() else f"{np.median(error[varied > 0] / varied[varied > 0]):.1%}"
        for error in (variation.error, variation.two_point_error)
    ]


def _templates(page: Page, side: Learned) -> None:
    for category, path in side.variations.items():
        label, variations = f"{side.label}, {category}" if category else side.label, load_variations(path)
        rows = [(region, *_median_errors(variation)) for region, variation in variations.items()]
        page.table(
            Table(f"{label}: the median statistical uncertainty of a bin", ["region", "learned", "two-point"], rows)
        )
        for region, variation in variations.items():
            page.figures(label, {region: reweight_plots.variation(variation, f"{label} in {region}")})
            if variation.closure is None:
                page.check(False, f"{label} in {region}: {_untested(side)}")
            else:
                passed, (chi2, ndf, p) = variation.nonclosure is None, variation.closure
                verdict = f"{'closes' if passed else 'fails closure'} with chi2/ndf {chi2:.1f}/{ndf}, p = {p:.2g}"
                page.check(passed, f"{label} in {region}: the template {verdict}.")
            if (
                side.systematic.truth
                and not category
                and variation.unaffected is not None
                and variation.unaffected.any()
            ):
                share = variation.unaffected.sum() / yields(variation.nominal).sum()
                page.text(
                    f"In {region}, {share:.1%} of the yield fails the particle-level selection, and doesn't vary."
                )
        if outside := max(variation.outside for variation in variations.values()):
            page.check(False, f"{label}: {outside} event(s) lie beyond the training range. Their factors are bounded.")


def report_learned(page: Page, sides: list[Learned]) -> None:
    page.section("Closure")
    for side in sides:
        if side.closure:
            _closure(page, side, side.closure)
    page.section("Templates")
    for side in sides:
        _templates(page, side)
