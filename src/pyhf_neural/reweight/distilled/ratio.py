"""The default model as it is applied: one small network, a few bumps, and the memory of its training events."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.reweight.arrays import Values, beside, library
from pyhf_neural.reweight.calibration.bumps import Bump
from pyhf_neural.reweight.calibration.fit import basis
from pyhf_neural.reweight.calibration.regression import LOG_FACTOR_BOUND
from pyhf_neural.reweight.distilled.network import NetworkInputs, hidden, layer
from pyhf_neural.reweight.features.table import Features
from pyhf_neural.reweight.memory import Keys, Memory


@dataclass(frozen=True)
class DistilledRatio:
    """log factor = network + linear function of its features + bumps + the event's shift in `memory`.

    The network reads the rows `kept` of the `features`, which include those of the bumps. Without `weights`, the
    samples didn't differ, and every factor is 1.
    """

    features: Features
    kept: Array
    weights: Mapping[str, Array]
    bumps: list[Bump]
    heights: Array
    keys: Keys
    memory: Memory
    root: Array

    @cached_property
    def _own(self) -> tuple[Features, list[Bump]]:
        """Only the features that are read, and the bumps with their rows among those."""
        bumps = [bump._replace(rows=tuple(np.searchsorted(self.kept, bump.rows).tolist())) for bump in self.bumps]
        return self.features.pick(self.kept, objects="phi.weight" in self.weights), bumps

    def logit_of_new(self, inputs: Values) -> Values:
        """The log factors of events that were not trained on."""
        features, bumps = self._own
        values = features(inputs)
        logit = layer(self.weights, "last", hidden(self.weights, NetworkInputs.of(values)))[0]
        logit += beside(logit, self.weights["linear"]) @ values.scaled
        for bump, height in zip(bumps, self.heights.tolist(), strict=True):
            logit += height * bump(values.raw, values.exists)
        return logit

    def factors(self, inputs: Values) -> Values:
        xp = library(inputs)
        if not self.weights:
            return xp.ones_like(inputs[:, 0])
        logit = self.logit_of_new(inputs) + self.memory(self.keys(inputs))
        return xp.exp(xp.clip(logit, -LOG_FACTOR_BOUND, LOG_FACTOR_BOUND))

    def terms(self, inputs: Array) -> tuple[Array, Array]:
        factors, values = self.factors(inputs), self.features(inputs)
        return factors, basis(np.log(factors), values.scaled, [bump(values.raw, values.exists) for bump in self.bumps])

    def stored(self) -> tuple[Json, dict[str, dict[str, Array]]]:
        arrays = {"kept": self.kept, "heights": self.heights, "root": self.root}
        parts = {"network": dict(self.weights), "keys": self.keys._asdict(), "memory": self.memory._asdict()}
        return {"bumps": self.bumps}, parts | {"distilled": arrays}

    @classmethod
    def restored(cls, features: Features, header: Json, parts: Mapping[str, Mapping[str, Array]]) -> Self:
        return cls(
            features,
            weights=parts.get("network", {}),
            bumps=[Bump(tuple(rows), *rest) for rows, *rest in header["bumps"]],
            keys=Keys(**parts["keys"]),
            memory=Memory(**parts["memory"]),
            **parts["distilled"],
        )
