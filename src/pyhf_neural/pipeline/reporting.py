"""What a run's report says: the verdict, and which plots and tables go where."""

from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.display import Table
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.pipeline.learned_report import report_learned
from pyhf_neural.pipeline.summary import POOR_FIT, summary
from pyhf_neural.pipeline.unfolding_report import report_spectrum
from pyhf_neural.report import fit_plots, fit_tables, limit_plots, region_plots
from pyhf_neural.report.page import Page
from pyhf_neural.storage import read_json

# The conventional pull above which a review asks for an explanation.
LARGE_PULL = 3.0


def _verdict(page: Page, files: Json) -> None:
    fit = files["fit"]
    for result, value, data in summary(files):
        page.headline(f"{result}, {data}", value)
    goodness, subject = fit["goodness_of_fit"], f"The fit of {fit['poi']}" if fit["poi"] else "The fit"
    if goodness["p_value"] is not None:
        statement = "{} has chi2/ndf {chi2:.1f}/{ndf} against the saturated model, p = {p_value:.2g}."
        page.check(goodness["p_value"] > POOR_FIT, statement.format(subject, **goodness))
        pulls = {name: abs(pull) for name, (pull, _) in fit_plots.pull_rows(fit).items() if "(largest of" not in name}
        for name in (name for name, pull in pulls.items() if pull > LARGE_PULL):
            page.check(False, f"'{name}' is pulled by {pulls[name]:.1f} sigma.")
        if pulls and max(pulls.values()) <= LARGE_PULL:
            page.check(True, f"{subject} pulls no systematic by more than {LARGE_PULL:g} sigma.")
    # Every result repeats the notes on made-up data, which the headline already says.
    everywhere = set(files["yields"]["notes"])
    for result in files.values():
        for note in (note for note in result.get("notes", ()) if note not in everywhere):
            page.check(False, note)
    for name, reason in files.get("missing", {}).items():
        page.check(False, f"There is no {name}. {reason}")
    for row in files.get("limits", {}).get("rows", ()):
        if row["error"]:
            page.check(False, f"Signal '{row['name']}' has no limit. {row['error']}")
    for row in (*files["modifiers"]["record"], *files["modifiers"]["ordinary"]):
        if row["detail"] and row["action"] not in {"pruned", "skipped"}:
            page.check(False, f"'{row['parameter']}' on '{row['sample']}' in '{row['channel']}': {row['detail']}")


def _overlaps(page: Page, analysis: Analysis, overlaps: list[tuple[str, str]]) -> None:
    for one, other in overlaps:
        if not (analysis.regions[one].validation or analysis.regions[other].validation):
            page.check(False, f"'{one}' and '{other}' share events, which the fit counts twice as if independent.")


def _regions(page: Page, analysis: Analysis, result: Json) -> None:
    order = [name for name in dict.fromkeys([*analysis.regions, *result["channels"]]) if name in result["channels"]]
    channels = {name: result["channels"][name] for name in order}
    channels = {name: channel for name, channel in channels.items() if "unfolding" not in channel["prefit"]["samples"]}
    page.section("Yields")
    for note in result["notes"] if channels else ():
        page.text(note)
    for stage, when in region_plots.STAGES.items() if channels else ():
        page.table(
            fit_tables.yields(channels, stage, fit_plots.titled(f"Events {when}", result)), name=f"yields {stage}"
        )
    page.section("Regions")
    labels = {name: sample.label for name, sample in analysis.samples.items() if sample.label}
    page.figures("fit", region_plots.yields(result | {"channels": channels}, analysis.regions, labels))


def _limits(page: Page, name: str, files: Json) -> None:
    if "limits" in files:
        page.text(
            f"The headline, the fit and the regions' plots are for the signal '{files['modifiers']['benchmark']}'."
        )
    if "limit" in files:
        page.figures(name, limit_plots.exclusion(files["limit"]))
    if "limits" in files:
        page.figures("grid", limit_plots.limits(files["limits"]))
        page.table(fit_tables.limits(files["limits"]), name="limits", folded=len(files["limits"]["rows"]) > 20)


def _parameters(page: Page, name: str, files: Json) -> None:
    fit = files["fit"]
    page.table(fit_tables.free_parameters(fit), name=f"{name} parameters")
    figures = fit_plots.pulls(fit)
    for result in ("ranking", "scan", "impacts"):
        figures |= getattr(fit_plots, result)(files[result]) if result in files else {}
    page.figures(name, figures | fit_plots.correlation(fit))
    page.table(fit_tables.pulls(fit), name=f"{name} pulls", folded=True)
    if "ranking" in files:
        page.table(fit_tables.ranking(files["ranking"]), name=f"{name} ranking", folded=True)


def _systematics(page: Page, name: str, files: Json, spec: Json) -> None:
    if (effects := fit_tables.effects(spec)).rows:
        page.table(effects, name=f"{name} systematics", folded=True)
    record = [*files["modifiers"]["record"], *files["modifiers"]["ordinary"]]
    pruned = [
        [row[key] for key in ("parameter", "sample", "channel", "detail")]
        for row in record
        if row["action"] == "pruned"
    ]
    if pruned:
        table = Table(f"What was pruned: {len(pruned)} modifiers", ["systematic", "sample", "region", "reason"], pruned)
        page.table(table, name=f"{name} pruned", folded=len(pruned) > 12)
    elif record:
        page.text("Nothing was pruned.")


def write_report(
    analysis: Analysis,
    folder: Path,
    fits: dict[str, Json],
    sides: list[Learned],
    spectrum: Path | None,
    overlaps: list[tuple[str, str]],
    provenance: Json,
) -> list[Path]:
    page, names = Page(folder), {place: "fit" if place == "." else "spectrum fit" for place in fits}
    for files in fits.values():
        _verdict(page, files)
    _overlaps(page, analysis, overlaps)
    if "." in fits:
        _regions(page, analysis, fits["."]["yields"])
    page.section("Spectra")
    if spectrum:
        report_spectrum(page, analysis, spectrum, fits)
    for title, write in (("Limits", _limits), ("Fits", _parameters)):
        page.section(title)
        for place, files in fits.items():
            if len(fits) > 1 and (write is _parameters or "limit" in files):
                page.heading(f"{files['fit']['poi']}, from {Path(place, 'workspace.json')}")
            write(page, names[place], files)
    page.section("Systematics")
    for place, files in fits.items():
        _systematics(page, names[place], files, read_json(folder / place / "workspace.json"))
    report_learned(page, sides)
    return page.write(provenance)
