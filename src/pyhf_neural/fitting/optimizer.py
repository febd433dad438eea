"""NewtonOptimizer: pyhf's optimizer interface, served by analytic derivatives."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyhf
from scipy.optimize import OptimizeResult

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import correlation
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.likelihood import NOTHING, Constraints, Likelihood, Value
from pyhf_neural.fitting.newton import FLAT, eigen, minimise
from pyhf_neural.fitting.rates import Rates, Unsupported
from pyhf_neural.parallel import one_blas_thread

log = logging.getLogger(__name__)

_prepared: WeakKeyDictionary[Any, tuple[Rates, Constraints]] = WeakKeyDictionary()


class FitError(UserError, pyhf.exceptions.FailedMinimization):  # type: ignore[misc]
    """A failed fit. Code written for pyhf's own optimizers catches it too."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.result = OptimizeResult(success=False, message=message)


class Infeasible(FitError):
    """A bin has data, and no starting point predicts any there."""


def prepare(model: pyhf.Model) -> tuple[Rates, Constraints]:
    """The model's tables, built once for as long as the model lives."""
    if model not in _prepared:
        _prepared[model] = Rates(model), Constraints(model)
    return _prepared[model]


def bin_name(model: pyhf.Model, index: int) -> str:
    channel, bins = next((name, bins) for name, bins in model.config.channel_slices.items() if index < bins.stop)
    return f"bin {index - bins.start} of channel '{channel}'"


def covariance(likelihood: Likelihood, x: Array, free: Array, config: Any, held: Array) -> Array:
    """Twice the inverse of the full Hessian. Where that isn't positive, parameters `held` by a bound count as fixed."""
    hessian = likelihood.derivatives(likelihood.at(x))[1]
    # A nuisance parameter that changes nothing, such as the factor of an empty sample, is no reason to fail.
    free = free & ((abs(hessian.diagonal()) > 1e-40) | (np.arange(len(x)) == config.poi_index))
    for index in (np.flatnonzero(free), np.flatnonzero(free & ~held)):
        result = np.zeros_like(hessian)
        if not len(index):
            return result
        part = hessian[np.ix_(index, index)]
        values, vectors = eigen(part)
        if values[0] > FLAT:
            result[np.ix_(index, index)] = 2 * (vectors / values) @ vectors.T
            return result
    share = abs(vectors[:, 0]) * np.sqrt(abs(part.diagonal()) + 1e-40)
    culprits = ", ".join(f"'{config.par_names[i]}'" for i in index[share > 0.2 * share.max()][:6])
    raise FitError(f"The data don't determine {culprits}: the likelihood is flat along them. Fix or constrain one.")


def _feasible(likelihood: Likelihood, model: pyhf.Model, x: Array, low: Array, high: Array) -> Value:
    """The given start or, where a bin with data expects nothing there, another that works."""
    first = likelihood.at(x)
    if np.isfinite(first.deviance):
        return first
    suggested = np.clip(model.config.suggested_init(), low, high)
    for start in (suggested, np.where(suggested == low, np.minimum(low + 1, (low + high) / 2), suggested)):
        if np.isfinite((value := likelihood.at(start)).deviance):
            return value
    index = int(np.argmax(likelihood.filled & ~(first.means > NOTHING)))
    if index >= model.config.nmaindata:
        raise Infeasible("A shapesys parameter is fixed at or below 0, where its constraint is infinite.")
    expected = 0 if abs(first.means[index]) < NOTHING else first.means[index]
    raise Infeasible(
        f"There are {likelihood.counts[index]:g} events in {bin_name(model, index)}, "
        f"where the model predicts {expected:g}."
    )


class NewtonOptimizer:
    """Use with `pyhf.set_backend("numpy", NewtonOptimizer())`.

    A fit has converged when the estimated distance to the minimum of twice_nll is below `tolerance`.
    """

    name = "newton"

    def __init__(self, *, tolerance: float = 1e-6) -> None:
        self.tolerance = tolerance
        self._announced: set[str] = set()

    def minimize(
        self,
        objective: Callable[..., Any],
        data: Any,
        pdf: pyhf.Model,
        init_pars: Any,
        par_bounds: Any,
        fixed_vals: Sequence[tuple[int, float]] | None = None,
        return_fitted_val: bool = False,
        return_result_obj: bool = False,
        return_uncertainties: bool = False,
        return_correlations: bool = False,
        **options: Any,
    ) -> Any:
        """As `pyhf.optimize.mixins.OptimizerMixin.minimize`. Other `options` matter only after a handover."""
        try:
            if objective is not pyhf.infer.mle.twice_nll:
                raise Unsupported("the objective is not pyhf's twice_nll")
            with one_blas_thread():
                errors = return_uncertainties or return_correlations
                result = self._fit(pdf, np.asarray(data, dtype=float), init_pars, par_bounds, fixed_vals or [], errors)
        except Unsupported as reason:
            if str(reason) not in self._announced:
                self._announced.add(str(reason))
                log.warning("NewtonOptimizer hands this model over to pyhf's own optimizer, because %s.", reason)
            # Of pyhf's optimizers, only MINUIT gives uncertainties.
            stock = (
                pyhf.optimize.minuit_optimizer
                if return_uncertainties or return_correlations
                else pyhf.optimize.scipy_optimizer
            )
            flags = (return_fitted_val, return_result_obj, return_uncertainties, return_correlations)
            return stock().minimize(objective, data, pdf, init_pars, par_bounds, fixed_vals, *flags, **options)
        tensor = pyhf.tensorlib.astensor
        result.x = tensor(np.column_stack([result.x, result.unc]) if return_uncertainties else result.x)
        result.fun = tensor(result.fun)
        extras = ((return_correlations, result.corr), (return_fitted_val, result.fun), (return_result_obj, result))
        returned = [result.x, *(extra for wanted, extra in extras if wanted)]
        return tuple(returned) if len(returned) > 1 else result.x

    def _fit(
        self, model: pyhf.Model, data: Array, start: Any, bounds: Any, fixed: Sequence[tuple[int, float]], errors: bool
    ) -> OptimizeResult:
        if data.shape != (model.config.nmaindata + model.config.nauxdata,):
            raise pyhf.exceptions.InvalidPdfData(
                f"The data have shape {data.shape}: they must be all bins, then the auxdata."
            )
        if not (good := data[: model.config.nmaindata] >= 0).all():
            raise FitError(f"The data in {bin_name(model, int(np.argmin(good)))} are negative or NaN.")
        likelihood = Likelihood(*prepare(model), data)
        low, high = np.array(bounds, dtype=float).T
        for index, value in fixed:
            low[index] = high[index] = value
        first = _feasible(likelihood, model, np.clip(np.asarray(start, dtype=float), low, high), low, high)
        minimum = minimise(likelihood, first, low, high, self.tolerance)
        x = minimum.value.x
        if not minimum.edm < self.tolerance:
            worst = model.config.par_names[int(np.argmax(abs(minimum.step) / (abs(x) + 1)))]
            raise FitError(
                f"The fit stopped after {minimum.steps} steps, an estimated {minimum.edm:.2g} above the minimum of "
                f"twice_nll, with '{worst}' still moving."
            )
        twice_nll = float(pyhf.infer.mle.twice_nll(x, data, model)[0])
        rounding = (1e-14 if pyhf.tensorlib.precision == "64b" else 1e-5) * 40 * likelihood.counts.sum()
        if not abs(twice_nll - minimum.value.deviance - likelihood.saturated) < 1e-6 + rounding + 1e-9 * abs(twice_nll):
            raise Unsupported("its own likelihood differs from pyhf's")
        result = OptimizeResult(
            x=x, fun=twice_nll, success=True, edm=minimum.edm, nit=minimum.steps, unc=None, corr=None
        )
        result.update(
            message="Converged.", deviance=minimum.value.deviance, at_bound=((x == low) | (x == high)) & (low < high)
        )
        if errors:
            result.cov = covariance(likelihood, x, low < high, model.config, result.at_bound)
            result.unc = np.sqrt(result.cov.diagonal())
            result.corr = correlation(result.cov)
        return result


@contextmanager
def newton() -> Iterator[None]:
    """Let pyhf's own functions use NewtonOptimizer, and put the user's choice back afterwards."""
    backend, optimizer = pyhf.get_backend()
    pyhf.set_backend(backend, NewtonOptimizer())
    try:
        yield
    finally:
        pyhf.set_backend(backend, optimizer)
