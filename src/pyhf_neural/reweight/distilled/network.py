"""The default network, F(sum_i Phi(p_i), event features): Deep Sets (arXiv:1810.05165) with features beside it."""

from collections.abc import Mapping
from typing import NamedTuple

from pyhf_neural.reweight.arrays import Values, beside, silu
from pyhf_neural.reweight.features.table import FeatureValues


class NetworkInputs(NamedTuple):
    """The scaled parts of FeatureValues."""

    event: Values
    objects: Values
    filled: Values

    @classmethod
    def of(cls, values: FeatureValues) -> "NetworkInputs":
        return cls(values.scaled, values.objects, values.filled)

    def events(self, rows: Values) -> "NetworkInputs":
        return NetworkInputs(*(each[..., rows] for each in self))


def layer(weights: Mapping[str, Values], name: str, inputs: Values) -> Values:
    result = beside(inputs, weights[f"{name}.weight"]) @ inputs
    result += beside(inputs, weights[f"{name}.bias"])[:, None]
    return result


def hidden(weights: Mapping[str, Values], inputs: NetworkInputs) -> Values:
    """The last hidden layer, (units, events)."""
    first = layer(weights, "first", inputs.event)
    if "phi.weight" in weights:
        features, slots, _ = inputs.objects.shape
        each = silu(layer(weights, "phi", inputs.objects.reshape(features, -1)))
        first += layer(weights, "pooled", (each.reshape(each.shape[0], slots, -1) * inputs.filled).sum(1))
    return silu(layer(weights, "second", silu(first)))
