"""What the report says about learned systematics."""

from pathlib import Path

from pyhf_neural.display import Table
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.report import reweight_plots
from pyhf_neural.report.page import Page
from pyhf_neural.results.closure import Closure
from pyhf_neural.results.variation import load_variations
from pyhf_neural.storage import read_json

POOR_CLOSURE = 2.0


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
    page.table(
        Table(
            "Training",
            ["quantity", "value"],
            [
                (key.replace("_", " "), value)
                for key, value in closure.training.items()
                if isinstance(value, int | float)
            ],
        )
    )
    page.figures(side.label, reweight_plots.closure(closure), wide=True)


def _templates(page: Page, side: Learned) -> None:
    for category, path in side.variations.items():
        label = f"{side.label}, {category}" if category else side.label
        for region, variation in load_variations(path).items():
            page.figures(label, {region: reweight_plots.variation(variation, f"{label} in {region}")})
            if variation.closure is None:
                page.check(
                    False,
                    f"{label} in {region}: closure is untested, with no alternative that has this region's branches.",
                )
            else:
                text = "{} in {}: the template closes with chi2/ndf {:.1f}/{}, p = {:.2g}."
                failed = variation.nonclosure is not None
                page.check(
                    not failed,
                    (text.replace("closes", "fails closure") if failed else text).format(
                        label, region, *variation.closure
                    ),
                )
        if variation.outside:
            page.check(
                False,
                f"{label}: {variation.outside} event(s) lie beyond the training range. Their factors are bounded.",
            )


def report_learned(page: Page, sides: list[Learned]) -> None:
    page.section("Closure")
    for side in sides:
        if side.closure:
            _closure(page, side, side.closure)
    page.section("Templates")
    for side in sides:
        _templates(page, side)
