"""What is needed of a set of classifiers, be they networks or trees."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Json
from pyhf_neural.reweight.training_set import TrainingSet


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

    @classmethod
    def of(cls, data: TrainingSet) -> Self:
        label, row = np.nonzero(data.weights)
        return cls(*map(torch.from_numpy, (data.inputs[row], label == 1, data.weights[label, row])))

    @property
    def sizes(self) -> tuple[float, float]:
        return self.weight[~self.label].sum().item(), self.weight[self.label].sum().item()

    @property
    def balanced(self) -> Tensor:
        """Weights that add up to 1/2 in each class."""
        nominal, alternative = self.sizes
        return self.weight / torch.where(self.label, 2 * alternative, 2 * nominal)


class Learner(nn.Module):
    """`forward` maps a Reader's inputs to Scores."""

    folds: int
    calibrated = True

    def learn(self, data: Labelled, steps: int | None, seed: int) -> dict[str, list[float]]:
        """Train, and return the learning curves."""
        raise NotImplementedError

    def header(self) -> Json:
        """The constructor's arguments, for the model file."""
        raise NotImplementedError


def own_column(table: Tensor, fold: Tensor) -> Tensor:
    """Each event's column, or the mean of all for an event that no fold holds."""
    return torch.cat([table, table.mean(1, keepdim=True)], dim=1).gather(1, fold[:, None])[:, 0]
