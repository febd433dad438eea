"""`plot`: the figures of any result."""

from pathlib import Path
from typing import Any

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import results
from pyhf_neural.report import fit_plots, limit_plots, region_plots, reweight_plots, spectrum_plots, style
from pyhf_neural.results.closure import Closure
from pyhf_neural.results.grid import GridResult
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.results.variation import Variation
from pyhf_neural.storage import file_name

_FIT_PLOTS: dict[type, Any] = {
    results.FitResult: lambda fit: fit_plots.pulls(fit) | fit_plots.correlation(fit),
    results.Scan: fit_plots.scan,
    results.Exclusion: limit_plots.exclusion,
    results.Significance: limit_plots.significance,
    results.Ranking: fit_plots.ranking,
    results.Impacts: fit_plots.impacts,
    results.Yields: region_plots.yields,
    results.GlobalImpacts: fit_plots.impacts,
    results.Intervals: fit_plots.intervals,
    results.Contour: fit_plots.contour,
    results.Limits: limit_plots.limits,
    results.Toys: fit_plots.toys,
}


def output_name(name: str, suffix: str) -> str:
    """Words are joined by dots, which no word keeps, so distinct names stay distinct."""
    return ".".join([*map(file_name, name.split(" ")), suffix])


def plot(result: Any, folder: PathLike | None = None, *, truth: Any = None) -> style.Figures:
    """matplotlib figures by name, also saved as PDF in `folder`. `truth` is a prediction to draw beside a Spectrum."""
    if isinstance(result, Spectrum):
        figures = spectrum_plots.spectrum(result, truth)
    elif isinstance(result, GridResult):
        figures = {"profile": spectrum_plots.profile(result.to_json())}
    elif isinstance(result, Variation):
        figures = {"variation": reweight_plots.variation(result)}
    elif isinstance(result, Closure):
        figures = reweight_plots.closure(result)
    elif type(result) in _FIT_PLOTS:
        figures = _FIT_PLOTS[type(result)](result.to_json())
    else:
        raise UserError(f"A {type(result).__name__} has no plots.")
    for name, figure in figures.items() if folder is not None else ():
        style.save(figure, Path(folder or ".") / output_name(name, "pdf"))
    return figures
