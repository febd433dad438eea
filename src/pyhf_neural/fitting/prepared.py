"""A workspace made ready to fit. This is the one place that decides which data are real, and it forgets the rest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.fitting.model import BinnedModel
from pyhf_neural.fitting.problem import Problem
from pyhf_neural.fitting.templates import TemplateTables, read_channels
from pyhf_neural.workspace.files import made_up, mark_made_up, measurement_index


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class PreparedWorkspace:
    """`made_up` gives the kind of each channel whose data were not observed. `known` is as for `read_channels`.

    `visible` is the problem without the blinded channels. Its data and those of `spec` hold zeros there.
    """

    def __init__(
        self,
        spec: Json,
        measurement: str | None,
        blind: Sequence[str],
        validation: Sequence[str],
        known: dict[int, TemplateTables] | None = None,
    ) -> None:
        self.config = spec["measurements"][measurement_index(spec, measurement)]["config"]
        self.model = model = BinnedModel(read_channels(spec["channels"], known), self.config["parameters"])
        marked = {name: kind for name, kind in made_up(spec).items() if name in model.channels}
        self.made_up = dict(sorted((marked | dict.fromkeys(_names(blind), "blind")).items()))
        self.blind, self.validation = (
            [name for name, kind in self.made_up.items() if kind == "blind"],
            _names(validation),
        )
        self.blind_bins, self.fitted = model.bins_of(self.blind), ~model.bins_of(self.validation)
        if not self.fitted.any():
            raise UserError("Every channel is for validation, so there is nothing to fit.")
        self.spec = self.with_data(spec, np.zeros(model.bins), self.blind)
        self.visible = Problem.of(model, self.spec["observations"], self.fitted & ~self.blind_bins)
        # Results leave out the parameters that act only on validation channels.
        self.shown = model.acting_on(self.fitted) if self.validation else np.ones(model.parameters.size, dtype=bool)
        self.kind = "expected" if set(self.made_up) - set(self.validation) else "observed"
        # ROOT's workspaces may name several POIs, with spaces between. The first is the POI here.
        spans, name = model.parameters.spans, self.config["poi"]
        self.poi_name = next((each for each in (name, *name.split()[:1]) if each in spans), None)
        self.poi = None if self.poi_name is None else spans[self.poi_name].start
        if self.poi_name is not None and len(spans[self.poi_name]) > 1:
            raise UserError(f"'{self.poi_name}' has a value in each bin, so it can't be the parameter of interest.")
        if self.poi is not None:
            self.poi_name = model.parameters.names[self.poi]

    def with_data(self, spec: Json, counts: Array, channels: Sequence[str]) -> Json:
        new = {name: {"data": counts[self.model.channels[name].bins].tolist()} for name in channels}
        return spec | {"observations": [each | new.get(each["name"], {}) for each in spec["observations"]]}

    @property
    def notes(self) -> list[str]:
        texts = {"blind": "is blinded: its data are replaced by the expectation", "asimov": "holds Asimov data"}
        return [f"'{name}' {texts[kind]}." for name, kind in self.made_up.items()]

    def required_poi(self) -> int:
        if self.poi is None and not self.config["poi"]:
            raise UserError("The measurement names no parameter of interest.")
        if self.poi is None:
            raise unknown("parameter of interest", self.config["poi"], self.model.parameters.spans, "the model")
        if not self.shown[self.poi]:
            raise UserError(f"'{self.poi_name}' acts only on validation channels, which are not fitted.")
        return self.poi

    @cached_property
    def expectation(self) -> tuple[Array, Array]:
        """The parameters of a fit to the visible channels with the POI at its initial value, and the yields there."""
        problem = self.visible
        if self.poi is not None:
            problem = problem.bounded(self.poi, problem.start[self.poi], problem.start[self.poi])
        x = problem.minimum().x[0]
        return x, self.model.possible_data(x, "After a fit to the visible channels", self.blind_bins)[: self.model.bins]

    @cached_property
    def problem(self) -> Problem:
        """With the expectation as the data of blinded channels."""
        data, filled = self.visible.data.copy(), np.flatnonzero(self.blind_bins & self.fitted)
        if len(filled):
            data[filled] = self.expectation[1][filled]
        return replace(self.visible, data=data, bins=self.fitted)

    def marked_spec(self) -> Json:
        if not self.blind:
            return self.spec
        return mark_made_up(self.with_data(self.spec, self.expectation[1], self.blind), self.blind)
