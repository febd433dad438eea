"""A workspace made ready to fit: its model, data and bounds, with blinded channels replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyhf
from scipy.optimize import OptimizeResult

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.optimizer import Infeasible, NewtonOptimizer
from pyhf_neural.workspace.files import named

_MODEL_ERRORS = (pyhf.exceptions.InvalidModel, pyhf.exceptions.InvalidModifier, pyhf.exceptions.InvalidNameReuse)


@dataclass(frozen=True)
class Problem:
    model: pyhf.Model
    data: Array
    start: Array
    bounds: Array
    fixed: Array

    @classmethod
    def of(cls, workspace: pyhf.Workspace, channels: list[Json], config: Json, poi: str | None) -> Self:
        if any(m["type"] == "lumi" for channel in channels for s in channel["samples"] for m in s["modifiers"]):
            lumi: Json = next((parameter for parameter in config["parameters"] if parameter["name"] == "lumi"), {})
            if missing := {"auxdata", "sigmas", "inits", "bounds"} - set(lumi):
                raise UserError(f"The measurement's 'lumi' parameter lacks {', '.join(sorted(missing))}.")
        try:
            model = pyhf.Model({"channels": channels, "parameters": config["parameters"]}, poi_name=poi, validate=False)
        except _MODEL_ERRORS as error:
            raise UserError(f"pyhf can't build the model: {error}") from error
        settings = (model.config.suggested_init(), model.config.suggested_bounds())
        start, bounds = (np.array(each, dtype=float) for each in settings)
        if not (good := (bounds[:, 0] <= start) & (start <= bounds[:, 1])).all():
            raise UserError(f"'{model.config.par_names[np.argmin(good)]}' starts outside its bounds.")
        return cls(
            model, np.array(workspace.data(model), dtype=float), start, bounds, np.array(model.config.suggested_fixed())
        )

    def minimise(
        self, start: Array | None = None, fix: Mapping[int, float] | None = None, *, errors: bool = False
    ) -> OptimizeResult:
        fixed = {index: self.start[index] for index in np.flatnonzero(self.fixed).tolist()} | dict(fix or {})
        start = self.start if start is None else start
        objective = pyhf.infer.mle.twice_nll
        return NewtonOptimizer().minimize(
            objective,
            self.data,
            self.model,
            start,
            self.bounds,
            list(fixed.items()),
            return_result_obj=True,
            return_correlations=errors,
        )[-1]

    def profile(self, start: Array, index: int, value: float) -> OptimizeResult | None:
        """The fit with one parameter fixed, or None where the model can't describe the data there at all."""
        try:
            return self.minimise(start, {index: value})
        except Infeasible:
            return None

    def with_poi_bounds(self, low: float, high: float) -> Self:
        bounds = self.bounds.copy()
        bounds[self.model.config.poi_index] = low, high
        return replace(self, bounds=bounds, start=np.clip(self.start, *bounds.T))

    @property
    def for_pyhf(self) -> Json:
        return {
            "init_pars": self.start.tolist(),
            "par_bounds": self.bounds.tolist(),
            "fixed_params": self.fixed.tolist(),
        }


def blinded(workspace: pyhf.Workspace, config: Json, blind: Sequence[str]) -> pyhf.Workspace:
    """The workspace with each blinded channel's data replaced by what a fit to the other channels expects there.

    The POI stays at its initial value.
    """
    for name in blind:
        named(workspace["channels"], name, "channel")
    full = Problem.of(workspace, workspace["channels"], config, config["poi"])
    values: dict[str, Any] = dict(zip(full.model.config.par_names, full.start, strict=True))
    visible = [channel for channel in workspace["channels"] if channel["name"] not in blind]
    if any(sample["modifiers"] for channel in visible for sample in channel["samples"]):
        part = Problem.of(workspace, visible, config, None)
        names = part.model.config.par_names
        fix = {names.index(config["poi"]): values[config["poi"]]} if config["poi"] in names else {}
        values |= dict(zip(names, part.minimise(fix=fix).x, strict=True))
    expected = np.asarray(full.model.expected_actualdata([values[name] for name in full.model.config.par_names]))
    slices = full.model.config.channel_slices
    observations = [
        each | {"data": expected[slices[each["name"]]].tolist()} if each["name"] in blind else each
        for each in workspace["observations"]
    ]
    return pyhf.Workspace(dict(workspace) | {"observations": observations}, validate=False)
