"""What the report says about unfolded spectra."""

from pathlib import Path

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.measurement import Unfolding
from pyhf_neural.display import Table
from pyhf_neural.pipeline.predictions import COMPARISONS, SUM, grid_folder, published
from pyhf_neural.pipeline.summary import fiducial
from pyhf_neural.report import spectrum_plots
from pyhf_neural.report.page import Page
from pyhf_neural.report.spectrum_plots import Curve
from pyhf_neural.results.checks import PASSING, statement
from pyhf_neural.results.grid import allowed
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import read_json


def report_spectrum(page: Page, analysis: Analysis, path: Path, fits: dict[str, Json]) -> None:
    assert analysis.unfolding
    spectrum, comparisons = published(Spectrum.load(path)), read_json(path.parent / COMPARISONS)
    _verdict(page, spectrum)
    page.text(
        f"A check of the unfolding fails below p = {PASSING}. None can see a fault that looks like another truth, such "
        "as a wrong efficiency, or a missing background that resembles a training process."
    )
    curves = {} if comparisons["truth"] is None else {"truth": Curve(comparisons["truth"])}
    curves |= _fitted(analysis.unfolding, comparisons["parts"], fits)
    curves |= {name: Curve(each["values"], each["uncertainties"]) for name, each in comparisons["predictions"].items()}
    page.figures("unfolded", spectrum_plots.figures(spectrum, curves))
    page.table(spectrum.table(), name="spectra")
    page.table(spectrum.normalised().table(), name="spectra normalised", folded=True)
    page.table(_budget(spectrum), name="spectra uncertainties", folded=True)
    if comparisons["predictions"] and spectrum.is_gaussian:
        page.table(_agreement(comparisons["predictions"]), name="spectra chi2")
    for name in analysis.unfolding.grids:
        _grid(page, name, read_json(grid_folder(path, name) / "interval.json"))


def _verdict(page: Page, spectrum: Spectrum) -> None:
    if total := spectrum.fiducial:
        page.headline(*fiducial(total)[:2])
    for note in spectrum.notes:
        page.check(False, note)
    for name, check in spectrum.validation.items():
        text = f"{statement(name)} (p = {check['p_value']:.2g})."
        page.check(check["passed"], text if check["passed"] else f"The check '{name}' failed. It should find: {text}")


def _fitted(config: Unfolding, parts: Json, fits: dict[str, Json]) -> dict[str, Curve]:
    """The predictions, each times its fitted normfactors."""
    if not config.is_fitted:
        return {}
    parameters = fits.get("unfolded", fits["."])["fit"]["parameters"]
    scaled = [
        np.multiply(parts[name], np.prod([parameters[factor]["value"] for factor in each.normfactor]))
        for name, each in config.predictions.items()
    ]
    return {f"{SUM}, with fitted rates": Curve(np.sum(scaled, axis=0))}


def _budget(spectrum: Spectrum) -> Table:
    """Named sources keep their signs."""
    columns = {"statistical": spectrum.statistical}
    columns |= {
        name: np.sqrt(abs(part.diagonal()))
        for name, part in spectrum.sources.items()
        if name not in {"data", "sampling"} and part.any()
    }
    for name, shift in spectrum.variations.items():
        columns |= {f"{name} up": -shift.up, f"{name} down": -shift.down}
    shares = 100 * np.array(list(columns.values())).T / np.where(spectrum.values, spectrum.values, np.nan)[:, None]
    rows = [[label, *np.round(row, 2).tolist()] for label, row in zip(spectrum.labels, shares, strict=True)]
    return Table("Uncertainties in percent: the change of the result under each source", ["bin", *columns], rows)


def _agreement(predictions: Json) -> Table:
    def cells(test: Json) -> list[object]:
        return [f"{test['chi2']:.1f}/{test['ndf']}", float(f"{test['p_value']:.2g}")]

    rows = [
        [name, part, *cells(each["spectra"][part]), *cells(each["normalised"]["spectra"][part])]
        for name, each in predictions.items()
        for part in each["spectra"]
    ]
    header = ["prediction", "spectrum", "chi2/ndf", "p-value", "chi2/ndf of the shape", "its p-value"]
    return Table("Agreement with the predictions, before any fit", header, rows)


def _grid(page: Page, name: str, result: Json) -> None:
    ranges = result["intervals"]
    page.headline(f"{name}, at 68% confidence", f"{result['best']:.4g}: {allowed(ranges['68%'])}")
    if result["p_value"] is not None:
        page.check(
            result["p_value"] > PASSING, f"The best value of {name} fits the spectra with p = {result['p_value']:.2g}."
        )
    if any(end is None for pair in ranges["95%"] for end in pair):
        page.check(False, f"The 95% interval of {name} reaches the end of its grid.")
    page.figures("grid", {name: spectrum_plots.profile(result)})
    rows = [(level, allowed(each)) for level, each in ranges.items()]
    page.table(Table(f"Allowed values of {name}", ["confidence", "allowed"], rows), name=f"grid {name}")
