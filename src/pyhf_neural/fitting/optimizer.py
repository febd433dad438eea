"""NewtonOptimizer: pyhf's optimizer interface, served by the same fits as `Inference`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyhf
from scipy.optimize import OptimizeResult

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import correlation
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.interpolation import BREAKS, Codes
from pyhf_neural.fitting.minimiser import TOLERANCE, minimise
from pyhf_neural.fitting.model import BinnedModel
from pyhf_neural.fitting.optimum import Optimum, settled
from pyhf_neural.fitting.problem import FitError, Problem
from pyhf_neural.fitting.templates import read_channels
from pyhf_neural.parallel import one_blas_thread

log = logging.getLogger(__name__)


class Unsupported(Exception):
    """The model has a part that isn't differentiated here."""


class MinimizationError(FitError, pyhf.exceptions.FailedMinimization):  # type: ignore[misc]
    """A failed fit, which code written for pyhf's own optimizers catches too."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.result = OptimizeResult(success=False, message=message)


class Compiled(NamedTuple):
    """A pyhf model as a BinnedModel, and where each of its `parameters` and `measurements` is in pyhf's order."""

    model: BinnedModel
    parameters: Array
    measurements: Array


_compiled: WeakKeyDictionary[Any, Compiled] = WeakKeyDictionary()


def _codes(model: pyhf.Model) -> Codes:
    appliers, default = model.main_model.modifiers_appliers, Codes()
    codes = Codes(*(getattr(appliers.get(kind), "interpcode", getattr(default, kind)) for kind in Codes._fields[:2]))
    if not {codes.histosys, codes.normsys} <= set(BREAKS):
        raise Unsupported("it has an unknown interpolation code")
    if codes.histosys != "code2":
        return codes
    # Ask the installed pyhf how high code2 runs beyond +-1: at +-2, for a purely odd and a purely even variation.
    variations = [[[[-1.0, 1.0], [0.0, 0.0], [1.0, 1.0]]]]
    shifts = pyhf.interpolators.code2(variations, subscribe=False)(pyhf.tensorlib.astensor([[-2.0, 2.0]]))
    odd, even = np.array(pyhf.tensorlib.tolist(shifts))[0, 0].T
    return codes._replace(offsets=(*(odd - [-2, 2]), *(even - 4)))


def _compile(model: pyhf.Model) -> Compiled:
    main, config = model.main_model, model.config
    if type(model) is not pyhf.Model or model.batch_size is not None:
        raise Unsupported("it is batched, or not a plain pyhf.Model")
    if main.clip_sample_data is not None or main.clip_bin_data is not None:
        raise Unsupported("it clips yields")
    for kind in {kind for _, kind in config.modifiers}:
        if type(main.modifiers_appliers[kind]) is not pyhf.modifiers.histfactory_set.get(kind, (None, None))[1]:
            raise Unsupported(f"it has the custom modifier '{kind}'")
    try:
        ours = BinnedModel(read_channels(model.spec["channels"]), model.spec.get("parameters", []), _codes(model))
    except UserError as error:
        raise Unsupported(f"of this: {str(error).removesuffix('.')}") from error
    theirs = {name: np.arange(config.npars)[config.par_slice(name)] for name in config.par_order}
    if {name: len(each) for name, each in theirs.items()} != {
        name: len(s) for name, s in ours.parameters.spans.items()
    }:
        raise Unsupported("its parameters are not those of its modifiers")
    parameters, auxiliary = (
        np.concatenate([theirs[name] for name in ours.parameters.spans]),
        np.zeros(config.npars, int),
    )
    auxiliary[[index for name in config.auxdata_order for index in theirs[name]]] = np.arange(config.nauxdata)
    measurements = np.concatenate([np.arange(ours.bins), ours.bins + auxiliary[parameters[ours.constrained]]])
    return Compiled(ours, parameters, measurements)


def compiled(model: pyhf.Model) -> Compiled:
    """Built once for as long as the model lives."""
    if model not in _compiled:
        _compiled[model] = _compile(model)
    return _compiled[model]


class NewtonOptimizer:
    """An optimizer for stock pyhf that uses analytic first and second derivatives.

    For custom modifiers, clipping, batches or another objective, it hands over to pyhf's own optimizer and logs why.
    A fit that fails raises pyhf's ``FailedMinimization``, with the bin or parameter at fault.

    Parameters
    ----------
    tolerance
        A fit has converged when the estimated distance to the minimum of twice_nll is below this.

    Examples
    --------
    >>> import pyhf
    >>> import pyhf_neural as pn
    >>> pyhf.set_backend("numpy", pn.NewtonOptimizer())
    >>> model = pyhf.simplemodels.uncorrelated_background([10], [100], [5])
    >>> pyhf.infer.mle.fit([120, *model.config.auxdata], model)
    array([2.000, 1.000])
    """

    name = "newton"

    def __init__(self, *, tolerance: float = TOLERANCE) -> None:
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
        except UserError as error:
            raise MinimizationError(str(error)) from error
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
        self, pdf: pyhf.Model, data: Array, start: Any, bounds: Any, fixed: Sequence[tuple[int, float]], errors: bool
    ) -> OptimizeResult:
        model, order, measurements = compiled(pdf)
        if data.shape != measurements.shape:
            raise pyhf.exceptions.InvalidPdfData(
                f"The data have shape {data.shape}: they must be all bins, then the auxdata."
            )
        low, high = np.array(bounds, dtype=float).T
        for index, value in fixed:
            low[index] = high[index] = value
        problem = Problem(model, data[measurements], np.ones(model.bins, dtype=bool), low[order], high[order])
        likelihood, ends, back = problem.likelihood(), (problem.low[None], problem.high[None]), np.argsort(order)
        starts = np.asarray(start, dtype=float)[None, order]
        found = problem.required(
            problem.checked(likelihood, minimise(likelihood, starts, *ends, self.tolerance), *ends, starts)
        )
        poi = pdf.config.poi_index
        minima = [Optimum(problem, found, None if poi is None else back[poi])]
        if errors:
            settled(lambda: minima[-1].covariance, lambda x: minima.append(minima[0].restarted(x)))
        best = minima[-1]
        twice_nll = float(pyhf.infer.mle.twice_nll(best.x[back], data, pdf)[0])
        # pyhf's terms are of the size of n log(n), and cancel.
        rounding = (1e-14 if pyhf.tensorlib.precision == "64b" else 1e-5) * 40 * likelihood.counts.sum()
        ours = best.deviance + likelihood.saturated(model.parameters.constrained)[0]
        if not abs(twice_nll - ours) < 1e-6 + rounding + 1e-9 * abs(twice_nll):
            raise Unsupported("its own likelihood differs from pyhf's")
        result = OptimizeResult(x=best.x[back], fun=twice_nll, success=True, message="Converged.", unc=None, corr=None)
        result.update(edm=found.edm[0], nit=found.steps[0], deviance=best.deviance, at_bound=best.at_bound[back])
        if errors:
            result.cov = best.covariance.columns(back)[:, back]
            result.unc, result.corr = best.uncertainties[back], correlation(result.cov)
        return result
