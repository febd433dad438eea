"""What a Reweighter needs from a classifier, be it a network or trees."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.events.sample import Chunk

# Events at a time. More would push the calibration's terms out of the cache.
BLOCK = 1024


class Scores(NamedTuple):
    """`logits` has a column per fold, from classifiers that never saw that fold. `fold` says which column an
    event must use, or is the number of folds where all may be averaged. `summary` is for the calibration."""

    logits: Tensor
    fold: Tensor
    summary: Tensor


@dataclass(frozen=True)
class Labelled:
    """Both samples in one table. Each class's weights add up to its effective number of events."""

    inputs: Tensor
    label: Tensor
    weight: Tensor

    @property
    def sizes(self) -> tuple[float, float]:
        return self.weight[~self.label].sum().item(), self.weight[self.label].sum().item()

    @property
    def balanced(self) -> Tensor:
        """Weights that add up to 1/2 in each class."""
        nominal, alternative = self.sizes
        return self.weight / torch.where(self.label, 2 * alternative, 2 * nominal)


class Learner(nn.Module):
    """`forward` maps what `read` returns to Scores."""

    folds: int
    calibrated = True

    @property
    def expressions(self) -> list[str]:
        raise NotImplementedError

    def read(self, chunk: Chunk) -> Array:
        raise NotImplementedError

    def learn(self, data: Labelled, steps: int | None, seed: int) -> tuple[Scores, dict[str, list[float]]]:
        """Train, and return the training events' scores and the learning curves."""
        raise NotImplementedError

    def header(self) -> Json:
        """The constructor's arguments, for the model file."""
        raise NotImplementedError

    def named_inputs(self, inputs: Array) -> dict[str, Array]:
        """Each input by name, NaN where an event lacks it."""
        raise NotImplementedError

    def categories(self, inputs: Array) -> dict[str, Array]:
        return {}

    def outside(self, inputs: Array) -> Array:
        """Which events lie beyond the training range."""
        return np.zeros(len(inputs), dtype=bool)


def own_column(table: Tensor, fold: Tensor) -> Tensor:
    """Each event's column, or the mean of all for an event that no fold holds."""
    return torch.cat([table, table.mean(1, keepdim=True)], dim=1).gather(1, fold[:, None])[:, 0]
