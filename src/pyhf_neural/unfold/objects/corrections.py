"""The weights that turn unfolded reco objects into the truth-level yield: purity for fakes, and gain for misses."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyhf_neural.learning.training import batches, mlp, mute, train
from pyhf_neural.unfold.objects.space import Space

LARGEST_GAIN = 20.0


class Odds(nn.Module):
    """The log of a density ratio over one side's features, given the data set's vector."""

    def __init__(self, space: Space, moments: int) -> None:
        super().__init__()
        self.space, self.network = space, mlp(space.size + 1 + moments, 64, 48, 1)
        mute(self.network[0], moments)

    def inputs(self, values: Tensor, vector: Tensor) -> Tensor:
        points = self.space.coordinates(values)
        # Fakes and misses change fastest just above the threshold.
        above = ((points[..., :1] - self.space.low[0]) / self.space.width[0]).clamp(0, 3) + 0.02
        return torch.cat([self.space.inputs(points), above.log() + 1, vector.expand(*points.shape[:-1], -1)], dim=-1)

    def forward(self, values: Tensor, vector: Tensor) -> Tensor:
        return self.network(self.inputs(values, vector))[..., 0]

    def learn(self, values: Tensor, vector: Tensor, above: Tensor, below: Tensor, rng: torch.Generator) -> None:
        """`values` is (rows, points, features). Each point has a weight in the numerator and in the denominator."""
        draw = batches(rng, 2048, self.inputs(values, vector[:, None]), above, below)

        def loss() -> Tensor:
            inputs, above, below = draw()
            logit = self.network(inputs)[..., 0].clamp(-12, 12)
            return (above * softplus(-logit) + below * softplus(logit)).mean()

        steps = min(5000, max(400, len(values) // 80))
        train(self.network, loss, steps=steps, rate=1e-2, decay=0.02, label="Training fakes and misses")


def purity(odds: Odds | None, reco: Tensor, vector: Tensor) -> Tensor:
    """The probability that a reco object is real."""
    return torch.ones_like(reco[..., 0]) if odds is None else odds(reco, vector).sigmoid()


def gain(odds: Odds | None, truth: Tensor, vector: Tensor) -> Tensor:
    """True objects per unfolded one: the inverse of the efficiency, as measured on the simulation's own draws."""
    return (
        torch.ones_like(truth[..., 0]) if odds is None else odds(truth, vector).clamp(max=math.log(LARGEST_GAIN)).exp()
    )
