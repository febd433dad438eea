"""What a run's report says: the verdict, and which plots and tables go where."""

from pathlib import Path

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.display import Table
from pyhf_neural.events.jets import Side
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.systematics import Learned
from pyhf_neural.report import fit_plots, reweight_plots, spectrum_plots
from pyhf_neural.report.page import Page
from pyhf_neural.results.closure import Closure
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.results.variation import load_variations
from pyhf_neural.storage import read_json

POOR_FIT, LARGE_PULL, POOR_CLOSURE = 0.01, 3.0, 2.0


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


def _spectrum(page: Page, analysis: Analysis, path: Path) -> None:
    assert analysis.unfolding
    assert analysis.unfolding.data
    spectrum, data = Spectrum.load(path), inputs.observed(analysis, analysis.unfolding.data)
    for note in spectrum.notes:
        page.check(False, note)
    if not spectrum.notes:
        page.check(True, "The unfolded data lie within what the model was trained for.")
    truth, label = None, "truth"
    if data.has(Side(spectrum.settings, "truth").expressions) and not analysis.unfolding.background:
        truth = spectrum.fold(data).truth
    elif analysis.predictions:
        truth = np.sum(
            [spectrum.fold(inputs.simulated(analysis, each)).truth for each in analysis.predictions.values()], axis=0
        )
        label = "prediction"
    page.figures("unfolded", spectrum_plots.spectrum(spectrum, truth, label))
    page.table(spectrum.table())


def _fit(page: Page, analysis: Analysis, place: str, files: Json) -> None:
    fit, name = files["fit"], "spectrum fit" if place != "." else "fit"
    poi, goodness, (low, high) = fit["poi"], fit["goodness_of_fit"], files["scan"]["interval"]
    page.headline(
        f"{poi} = {round(fit['parameters'][poi]['value'], 4) + 0.0:.4g} ± {fit['parameters'][poi]['uncertainty']:.3g}",
        f"68% profile interval {low:.3g} to {high:.3g}",
    )
    asimov = place == "." and analysis.regions and not (analysis.data or analysis.workspace)
    if asimov:
        page.check(True, f"{poi}: the regions hold Asimov data, so this is the expected result.")
    elif goodness["p_value"] is not None:
        page.check(
            goodness["p_value"] > POOR_FIT,
            "{}: goodness of fit has chi2/ndf {chi2:.1f}/{ndf}, p = {p_value:.2g}.".format(poi, **goodness),
        )
    pulled = [
        f"'{key}' is pulled by {pull['value']:.1f} sigma."
        for key, pull in fit["pulls"].items()
        if abs(pull["value"]) > LARGE_PULL
    ]
    record = files["modifiers"]["record"]
    changes = [
        f"'{row['parameter']}' in {row['channel']}: {row['detail']}"
        for row in record
        if row["detail"] and row["action"] != "pruned"
    ]
    for note in (*fit["notes"], *pulled, *changes):
        page.check(False, note)
    page.heading(f"{poi}, from {Path(place, 'workspace.json')}")
    axes = {key: (region.observable, region.bins) for key, region in analysis.regions.items()}
    page.figures(name, fit_plots.yields(files["yields"], axes))
    page.figures(
        name,
        fit_plots.pulls(fit)
        | fit_plots.ranking(files["ranking"])
        | fit_plots.scan(files["scan"])
        | fit_plots.impacts(files["impacts"]),
    )
    if record:
        page.table(Table("Modifiers", list(record[0]), [list(row.values()) for row in record]))


def write_report(
    analysis: Analysis,
    folder: Path,
    fits: dict[str, Json],
    sides: list[Learned],
    spectrum: Path | None,
    provenance: Json,
) -> list[Path]:
    page = Page(folder)
    page.section("Closure")
    for side in sides:
        if side.closure:
            _closure(page, side, side.closure)
    page.section("Templates")
    for side in sides:
        _templates(page, side)
    page.section("Spectra")
    if spectrum:
        _spectrum(page, analysis, spectrum)
    page.section("Fits")
    for place, files in fits.items():
        _fit(page, analysis, place, files)
    return page.write(provenance)
