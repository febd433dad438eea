"""`Inference`: every fit, interval, limit and ranking of one workspace."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import bestfit, impacts, profiles, results, toys
from pyhf_neural.fitting.hessian import BlockCovariance
from pyhf_neural.fitting.newton import Minima
from pyhf_neural.fitting.optimum import Optimum, settled
from pyhf_neural.fitting.prepared import PreparedWorkspace
from pyhf_neural.fitting.searches import SignalSearch, probability
from pyhf_neural.fitting.yields import channel_yields
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.workspace.files import as_workspace, mark_made_up, read_workspace

if TYPE_CHECKING:
    import pyhf

log = logging.getLogger(__name__)

ONE_SIGMA = 0.6826894921370859
Options = ParamSpec("Options")
Computed = TypeVar("Computed", bound=results.Result)


def _fitting(
    method: Callable[Concatenate["Inference", Options], Computed],
) -> Callable[Concatenate["Inference", Options], Computed]:
    """Fit on one thread, start again if a refit undercuts the best fit, and log each of the result's warnings once."""

    @wraps(method)
    def wrapped(self: "Inference", /, *arguments: Options.args, **options: Options.kwargs) -> Computed:
        with one_blas_thread():
            result = settled(lambda: method(self, *arguments, **options), self._restart)
        for note in result.notes:
            if note not in self._said:
                log.warning("%s", note)
        self._said.update(result.notes)
        return result

    return wrapped


class Inference:
    """Fits, intervals, limits and rankings of a HistFactory workspace, with the likelihood that pyhf defines.

    Parameters
    ----------
    workspace
        A dict, a ``pyhf.Workspace``, or the path or URL of a JSON file, which may be compressed.
    patches
        JSON Patches or patchsets, given in the same ways. They are applied in order.
    patch_name
        Which patch of a patchset.
    measurement
        Which measurement, if not the first.
    blind
        Channels whose data are never used. They get the expectation from a fit to the other channels, with the POI at
        its initial value, and every result is an expected one. So do channels that the workspace marks as blind.
    validation
        Channels that `yields` shows with their data, and that no fit uses.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> signal = {"name": "signal", "data": [10], "modifiers": [{"name": "mu", "type": "normfactor", "data": None}]}
    >>> inference = pn.Inference({
    ...     "channels": [{"name": "SR", "samples": [signal, {"name": "background", "data": [100], "modifiers": []}]}],
    ...     "observations": [{"name": "SR", "data": [121]}],
    ...     "measurements": [{"name": "search", "config": {"poi": "mu", "parameters": []}}],
    ...     "version": "1.0.0",
    ... })
    >>> inference.fit()["mu"]
    Estimate(value=2.1000, uncertainty=1.1000)
    >>> inference.limit().observed
    4.017
    """

    def __init__(
        self,
        workspace: Any,
        patches: Sequence[Any] = (),
        *,
        patch_name: str | None = None,
        measurement: str | None = None,
        blind: Sequence[str] = (),
        validation: Sequence[str] = (),
    ) -> None:
        spec = read_workspace(workspace, patches, patch_name=patch_name, measurement=measurement)
        self._prepared = prepared = PreparedWorkspace(spec, measurement, blind, validation)
        self._minima: list[Optimum] = []
        self._said = set(prepared.notes)
        self.poi, self.kind, self.blind = prepared.poi_name, prepared.kind, prepared.blind

    @property
    def parameter_names(self) -> list[str]:
        """As pyhf's ``par_names``."""
        return list(self._prepared.model.parameters.names)

    @cached_property
    def workspace(self) -> "pyhf.Workspace":
        """The patched workspace. Blinded channels hold the expectation, and are marked as blind."""
        return as_workspace(self._prepared.marked_spec())

    @cached_property
    def model(self) -> "pyhf.Model":
        """pyhf's own model of the workspace, for use with pyhf. No method here needs it."""
        import pyhf

        spec = {"channels": self._prepared.spec["channels"], "parameters": self._prepared.config["parameters"]}
        return pyhf.Model(spec, poi_name=self.poi, validate=False)

    def _restart(self, deeper: Minima) -> None:
        log.warning("A refit found a deeper minimum. It replaces the best fit from here on.")
        self._minima.append(self._best.restarted(deeper))

    @property
    def _best(self) -> Optimum:
        if not self._minima:
            problem, start = self._prepared.problem, self._prepared.expectation[0] if self.blind else None
            self._minima.append(Optimum(problem, problem.best_fit(self._prepared.poi, start), self._prepared.poi))
        return self._minima[-1]

    @cached_property
    def _search(self) -> SignalSearch:
        return SignalSearch(self._prepared)

    def _labels(self, notes: Sequence[str] = ()) -> Json:
        return {"kind": self.kind, "notes": [*notes, *self._prepared.notes]}

    def _free_poi(self) -> tuple[int, str]:
        poi = self._prepared.required_poi()
        if not self._prepared.visible.free[poi]:
            raise UserError(f"'{self.poi}' is fixed by the measurement, so nothing can move it.")
        return poi, str(self.poi)

    @_fitting
    def fit(self) -> results.FitResult:
        """The best fit, with uncertainties from the full Hessian, pulls, and the goodness of fit."""
        return bestfit.summary(self._prepared, self._best)

    @_fitting
    def scan(
        self,
        parameter: str | None = None,
        *,
        confidence: float = ONE_SIGMA,
        points: int = 21,
        statistical: Sequence[str] = (),
    ) -> results.Scan:
        """The profile likelihood of a parameter, by default the POI, at so many `points`, and its interval.

        The other options are those of `intervals`.
        """
        if points < 2:
            raise UserError(f"A scan needs at least 2 points, not {points}.")
        name = parameter or self._free_poi()[1]
        (row,) = profiles.intervals(self._best, [name], probability(confidence), statistical)
        values, rise = profiles.curve(self._best, name, row["interval"], points)
        error = float(self._best.uncertainties[self._prepared.model.parameters.index(name)])
        return results.Scan(
            **row, uncertainty=error, confidence=confidence, values=values, delta_twice_nll=rise, **self._labels()
        )

    @_fitting
    def intervals(
        self, parameters: Sequence[str] | None = None, *, confidence: float = ONE_SIGMA, statistical: Sequence[str] = ()
    ) -> results.Intervals:
        """Profile-likelihood intervals, each split into its statistical and its systematic part.

        Parameters
        ----------
        parameters
            Their names. The default is the POI and every free normfactor.
        confidence
            The intervals' confidence level.
        statistical
            Names or patterns of constrained parameters that stand for the data's statistics, such as ``unfolding_*``.
        """
        known, usable = self._prepared.model.parameters, self._prepared.shown & self._prepared.visible.free
        if parameters is None:
            names = [self.poi, *(name for name, kind in known.types.items() if kind == "normfactor")]
            parameters = [name for name in dict.fromkeys(names) if name and usable[known.index(name)]]
        if not parameters:
            raise UserError("There is no free POI or normfactor. Name the parameters whose intervals you want.")
        chosen = [parameters] if isinstance(parameters, str) else parameters
        rows = profiles.intervals(self._best, chosen, probability(confidence), statistical)
        return results.Intervals(confidence, rows, **self._labels())

    @_fitting
    def contour(
        self, x: str, y: str, *, confidences: Sequence[float] = (ONE_SIGMA, 0.95), points: int = 25
    ) -> results.Contour:
        """The joint confidence regions of two parameters, from their profile on a grid of `points` by `points`."""
        if points < 5 or not len(confidences):
            raise UserError("A contour needs at least 5 points a side, and a confidence level.")
        found = profiles.contour(self._best, [x, y], list(map(probability, confidences)), points)
        return results.Contour([x, y], list(confidences), **found, **self._labels())

    @_fitting
    def ranking(
        self, *, per_bin: bool | None = None, fold: Mapping[str, Sequence[str]] | None = None
    ) -> results.Ranking:
        """How far the POI moves when each other parameter is fixed one sigma away, largest first.

        Parameters
        ----------
        per_bin
            Whether to list the per-bin parameters, or to fold them into one row. By default up to 500 are listed.
        fold
            More groups to show as one row each, by the names or patterns of their parameters, as in
            ``{"unfolding": ["unfolding_*"]}``. Such a row has the group's impact, as `impacts` defines it.
        """
        (poi, name), pulls = self._free_poi(), self.fit().pulls
        rows, folded, notes = impacts.ranking(self._best, poi, self._prepared.shown, per_bin, fold or {})
        rows = [row | {"pull": pulls.get(row["parameter"])} for row in rows]
        return results.Ranking(name, rows, folded, **self._labels(notes))

    @_fitting
    def impacts(self, groups: Mapping[str, Sequence[str]] | None = None) -> results.Impacts:
        """What the POI's uncertainty loses, in quadrature, when each group of parameters is fixed.

        `groups` lists names or patterns, and comes before the built-in groups: unfolding, MC statistics and the rest.
        """
        poi, name = self._free_poi()
        sizes = impacts.group_impacts(self._best, poi, self._prepared.shown, groups or {})
        return results.Impacts(name, float(self._best.uncertainties[poi]), sizes, **self._labels())

    @_fitting
    def global_impacts(
        self, groups: Mapping[str, Sequence[str]] | None = None, *, per_bin: bool | None = None
    ) -> results.GlobalImpacts:
        """How far the POI moves when each auxiliary measurement is shifted by one sigma, and all is refitted.

        Unlike those of `impacts`, these add up in quadrature. `groups` is as there, and `per_bin` as in `ranking`.
        """
        poi, name = self._free_poi()
        rows, sizes = impacts.global_impacts(self._best, poi, self._prepared.shown, groups or {}, per_bin)
        return results.GlobalImpacts(name, float(self._best.uncertainties[poi]), sizes, rows, **self._labels())

    @_fitting
    def cls(self, mu: float = 1.0, *, toys: int | None = None, seed: int = 0) -> results.Exclusion:
        """CLs for a POI of `mu`, by the asymptotic formulas or from so many `toys` for each hypothesis."""
        return self._search.cls(mu, toys, seed)

    @_fitting
    def limit(self, confidence: float = 0.95, *, toys: int | None = None, seed: int = 0) -> results.Exclusion:
        """The CLs upper limit on the POI, with its expected bands. The POI's bounds and `fixed` flag don't apply.

        With `toys`, each tested value gets that many pseudo-experiments for each hypothesis, in place of the asymptotic
        formulas. Use some thousands of them where the result is not `reliable`.
        """
        return self._search.limit(confidence, toys, seed)

    @_fitting
    def significance(self) -> results.Significance:
        """The significance of an excess over a POI of 0. The expectation is for a POI of 1."""
        return self._search.significance()

    @_fitting
    def yields(self) -> results.Yields:
        """Every sample in every channel before and after the fit, with uncertainties by linear propagation."""
        prepared, model, problem = self._prepared, self._prepared.model, self._prepared.problem
        prior = BlockCovariance.independent(model.rates.blocks, model.parameters.widths * problem.free)
        before = channel_yields(model, problem.start, prior)
        after = channel_yields(model, self._best.x, self._best.covariance)
        counts, channels = {each["name"]: each["data"] for each in prepared.spec["observations"]}, {}
        for name in model.channels:
            kind, data = prepared.made_up.get(name), list(map(float, counts[name]))
            channels[name] = {
                "data": None if kind else data,
                "made_up": kind,
                "asimov": data if kind == "asimov" else None,
                "validation": name in prepared.validation,
                "prefit": before[name],
                "postfit": after[name],
            }
        unmeasured = np.flatnonzero(self._best.idle & ~prepared.shown)[: bestfit.MOST_NOTES]
        notes = [
            f"No fitted channel determines '{self.parameter_names[i]}': it keeps its initial value." for i in unmeasured
        ]
        return results.Yields(channels, **self._labels(notes))

    def _truth(self, mu: float | None) -> tuple[Array, Array]:
        """The initial parameters with the POI at `mu`, and the mean of every measurement there."""
        model, truth = self._prepared.model, self._prepared.visible.start
        if mu is not None and not np.isfinite(mu):
            raise UserError(f"{self.poi} must be a number, not {mu}.")
        if mu is not None:
            truth[self._prepared.required_poi()] = mu
        when = "At its initial parameters" if mu is None else f"At {self.poi} = {mu:g}"
        return truth, model.possible_data(truth, when, np.ones(model.bins, dtype=bool))

    def asimov(self, mu: float | None = None) -> "pyhf.Workspace":
        """The workspace with its data replaced by the expectation at the initial parameters, and the POI at `mu`.

        The data are marked as Asimov data. A later fit uses them as they are, and never calls its result observed.
        """
        prepared, channels = self._prepared, list(self._prepared.model.channels)
        spec = prepared.with_data(prepared.spec, self._truth(mu)[1], channels)
        # A patch may have removed a channel, and left its real data behind.
        spec["observations"] = [each for each in spec["observations"] if each["name"] in channels]
        return as_workspace(mark_made_up(spec, channels, "asimov"))

    @_fitting
    def toys(self, count: int = 500, *, mu: float | None = None, seed: int = 0) -> results.Toys:
        """Fit `count` pseudo-experiments, drawn around the initial parameters with the POI at `mu`.

        Their auxiliary measurements fluctuate too. A toy's data depend only on the `seed` and on its own number.
        """
        if count < 1:
            raise UserError(f"Ask for at least one toy, not {count}.")
        (poi, name), (truth, means), prepared = self._free_poi(), self._truth(mu), self._prepared
        problem = replace(prepared.visible, bins=prepared.fitted)
        values, errors = toys.pulls(problem, truth, means, poi, count, seed).T.tolist()
        return results.Toys(name, float(truth[poi]), values, errors, kind="expected")


def fit(workspace: Any, patches: Sequence[Any] = (), **options: Any) -> results.FitResult:
    """The best fit of a workspace: short for ``Inference(workspace, patches, **options).fit()``."""
    return Inference(workspace, patches, **options).fit()
