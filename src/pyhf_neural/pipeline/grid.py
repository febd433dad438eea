"""The interval that a spectrum gives for the parameter of a grid of predictions."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import chdtrc, chdtri

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.fitting.results import FitResult
from pyhf_neural.results.grid import GridResult, PredictionGrid
from pyhf_neural.results.prediction import Prediction
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.workspace.grid import GridWorkspace

# Wilks' theorem for one parameter.
RISES = {"68%": 1.0, "95%": float(chdtri(1, 0.05))}
SCAN_POINTS = 21
# Straight lines between the points and the spline may disagree by this chi2 at the best value. The spline's own
# error is several times smaller than that difference.
COARSEST = 4.0


def fit_grid(spectrum: Spectrum, grid: PredictionGrid, others: Mapping[str, Prediction] | None = None) -> GridResult:
    """Fit the parameter of a grid of predictions to a spectrum, by its profile likelihood.

    Parameters
    ----------
    spectrum
        A spectrum of counts.
    grid
        The prediction that depends on the parameter.
    others
        Further predictions that add to it, by name.

    Returns
    -------
    GridResult
        The best value and its intervals, with the workspace and the pyhf patchset that give them.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> spectrum = pn.Spectrum.example().only("ht")
    >>> points = {mass: spectrum.hist() * (mass / 172.5) for mass in (130, 170, 210)}
    >>> round(pn.fit_grid(spectrum, pn.PredictionGrid.points("mass", points)).best, -1)
    170.0
    """
    workspace = GridWorkspace.of(spectrum, grid, others or {})

    @cache
    def fitted(value: float) -> FitResult:
        return Inference(workspace.spec, [workspace.patch(value)]).fit()

    def profile(value: float) -> float:
        return fitted(value).twice_nll

    scanned = np.union1d(np.linspace(grid.values[0], grid.values[-1], SCAN_POINTS), grid.values)
    minima = _minima(profile, scanned)
    best, values = min(minima, key=profile), np.union1d(scanned, minima)
    _require_fine_grid(workspace, best)
    intervals = {level: _ranges(profile, values, profile(best) + rise) for level, rise in RISES.items()}
    ends = [end for ranges in intervals.values() for pair in ranges for end in pair if end is not None]
    values, goodness = np.union1d(values, ends), fitted(best).goodness_of_fit
    ndf = goodness["ndf"] - 1
    return GridResult(
        parameter=grid.parameter,
        best=best,
        intervals=intervals,
        values=values,
        delta_chi2=np.array([profile(value) for value in values]) - profile(best),
        p_value=float(chdtrc(ndf, goodness["chi2"])) if ndf > 0 else None,
        workspace=workspace.spec,
        patchset=workspace.patchset,
    )


def _minima(profile: Callable[[float], float], scanned: Array) -> list[float]:
    """Every local minimum of the scan, refined. A quadratic term often makes two."""
    padded, found = np.pad([profile(value) for value in scanned], 1, constant_values=np.inf), []
    for i in np.flatnonzero((padded[1:-1] <= padded[:-2]) & (padded[1:-1] < padded[2:])).tolist():
        low, high = scanned[max(i - 1, 0)], scanned[min(i + 1, len(scanned) - 1)]
        refined = minimize_scalar(profile, bounds=(low, high), options={"xatol": 1e-4 * (high - low)}).x
        found.append(float(min(refined, scanned[i], key=profile)))
    return found


def _ranges(profile: Callable[[float], float], values: Array, level: float) -> list[tuple[float | None, float | None]]:
    allowed = np.array([profile(value) <= level for value in values])
    crossings: list[float | None] = [
        brentq(lambda value: profile(value) - level, values[i], values[i + 1], xtol=1e-4 * (values[i + 1] - values[i]))
        for i in np.flatnonzero(allowed[1:] != allowed[:-1])
    ]
    ends = [None] * int(allowed[0]) + crossings + [None] * int(allowed[-1])
    return list(zip(ends[::2], ends[1::2], strict=True))


def _require_fine_grid(workspace: GridWorkspace, best: float) -> None:
    grid = workspace.grid
    gap = (grid.coefficients(best) - grid.coefficients(best, straight=True)) @ workspace.templates
    if (chi2 := gap @ np.linalg.solve(workspace.covariance, gap)) > COARSEST:
        raise UserError(
            f"The grid in '{grid.parameter}' is too coarse near {best:.4g}: two ways to interpolate it differ by a "
            f"chi2 of {chi2:.3g}. Add points there."
        )
