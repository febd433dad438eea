"""The best fit as a result: values, uncertainties, pulls, goodness of fit, and what a reader should know about it."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from pyhf_neural.aliases import Array, Json
from pyhf_neural.fitting.model import ROUNDING
from pyhf_neural.fitting.optimum import Optimum
from pyhf_neural.fitting.prepared import PreparedWorkspace
from pyhf_neural.fitting.results import Estimate, FitResult

# Notes of one kind stop here, since thousands of bins may have the same thing to say.
MOST_NOTES = 8


def _some(texts: list[str]) -> list[str]:
    more = len(texts) - MOST_NOTES
    return texts[:MOST_NOTES] + [f"The same holds for {more} more."] * (more > 0)


def _warnings(prepared: PreparedWorkspace, best: Optimum, expected: Array) -> list[str]:
    model, names = prepared.model, prepared.model.parameters.names
    meanings = ("only indicative: see its scan", "the distance at which twice_nll rises by 1")
    on_bound = [
        f"'{names[i]}' ends on its bound, {best.x[i]:g}, so its uncertainty is {meanings[int(best.profiled[i])]}."
        for i in np.flatnonzero(best.at_bound & ~best.idle & prepared.shown)
    ]
    idle = [
        f"'{names[i]}' has no effect on the likelihood, so it has no value or uncertainty."
        for i in np.flatnonzero(best.idle & prepared.shown)
    ]
    negative = [
        f"The best fit expects {expected[i]:.3g} events in {model.bin_name(int(i))}."
        for i in np.flatnonzero(expected < -ROUNDING)
    ]
    absent = [f"No sample has the parameter of interest, '{prepared.config['poi']}'."]
    return (
        _some(on_bound) + _some(idle) + _some(negative) + absent * bool(prepared.config["poi"] and prepared.poi is None)
    )


def _goodness_of_fit(prepared: PreparedWorkspace, best: Optimum, expected: Array) -> Json:
    """Against the saturated model (Baker and Cousins, NIM 221 (1984) 437), from a fit to the real data alone."""
    model, real = prepared.model, prepared.fitted & ~prepared.model.bins_of(prepared.made_up)
    if (real != prepared.fitted).any():
        problem = replace(prepared.visible, bins=real)
        best = Optimum(problem, problem.minimum(best.x))
    # Bins with neither data nor prediction carry no information.
    bins = real & ((expected != 0) | (best.problem.data[: model.bins] > 0))
    ndf = int(bins.sum() - (best.problem.free & ~model.parameters.constrained & ~best.idle).sum())
    # A model that expects a negative yield has no probability, and its deviance no meaning.
    tested = ndf > 0 and expected[real].min() >= -ROUNDING
    return {"chi2": best.deviance, "ndf": ndf, "p_value": float(chdtrc(ndf, abs(best.deviance))) if tested else None}


def summary(prepared: PreparedWorkspace, best: Optimum) -> FitResult:
    model, parameters, shown = prepared.model, prepared.model.parameters, np.flatnonzero(prepared.shown)
    expected, errors, names = model.expected_data(best.x)[: model.bins], best.uncertainties, parameters.names
    pulled = np.flatnonzero(prepared.shown & best.problem.free & parameters.constrained)
    centres, widths = (
        parameters.auxiliary / np.where(parameters.is_poisson, parameters.scale, 1),
        parameters.widths[pulled],
    )
    pulls = map(Estimate, ((best.x - centres)[pulled] / widths).tolist(), (errors[pulled] / widths).tolist())
    warnings = _warnings(prepared, best, expected)
    return FitResult(
        prepared.poi_name,
        [names[i] for i in shown.tolist()],
        best.x[shown],
        errors[shown],
        best.deviance + float(best.problem.likelihood().saturated(prepared.shown)[0]),
        max(float(best.found.edm[0]), 0.0),
        dict(zip([names[i] for i in pulled.tolist()], pulls, strict=True)),
        _goodness_of_fit(prepared, best, expected),
        int((shown < parameters.wide).sum()),
        best.covariance,
        shown,
        kind=prepared.kind,
        notes=warnings + prepared.notes,
    )
