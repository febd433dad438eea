"""What a run's report says: the verdict, and which plots and tables go where."""

from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.display import Table
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.pipeline.learned_report import report_learned
from pyhf_neural.pipeline.unfolding_report import report_spectrum
from pyhf_neural.report import fit_plots
from pyhf_neural.report.page import Page

POOR_FIT, LARGE_PULL = 0.01, 3.0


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
    axes = {key: (str(region.observable), region.bins or []) for key, region in analysis.regions.items()}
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
    report_learned(page, sides)
    page.section("Spectra")
    if spectrum:
        report_spectrum(page, analysis, spectrum, fits)
    page.section("Fits")
    for place, files in fits.items():
        _fit(page, analysis, place, files)
    return page.write(provenance)
