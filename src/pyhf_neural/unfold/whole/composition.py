"""What a truth event says about itself: which process made it, and how many true events its draw stands for."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from pyhf_neural.aliases import Array
from pyhf_neural.learning.training import batches, mlp, train
from pyhf_neural.unfold.whole.descriptors import ABSENT, Descriptors

BATCH, EPOCHS = 512, 12
FEWEST_STEPS, MOST_STEPS = 200, 4000
ROWS_AT_ONCE = 8192
# Bounds the loss where weights are negative, and a draw's gain at about 400. A closure test follows.
LARGEST_LOG_ODDS = 6.0


class CodeReader(nn.Module):
    """A small network that reads each code as a place between -2 and 2, and an absent one as lying below them."""

    def __init__(self, descriptors: Descriptors, *sizes: int) -> None:
        super().__init__()
        bins = np.array([len(filling) for filling in descriptors.filling.values()])[descriptors.owners]
        self.bins = nn.Buffer(torch.tensor(bins, dtype=torch.float32), persistent=False)
        self.network = mlp(len(bins), *sizes)

    def forward(self, codes: Tensor) -> Tensor:
        return self.network(torch.where(codes == ABSENT, -2.5, 4 * (codes + 0.5) / self.bins - 2))


class Composition(nn.Module):
    """Classifiers on an event's descriptors.

    The gain is the inverse of the efficiency, times the `polish` that makes up for the posterior's flaws.
    """

    def __init__(self, loose: Descriptors, fiducial: Descriptors, processes: int) -> None:
        super().__init__()
        self.process, self.missed = CodeReader(loose, 96, 64, processes), CodeReader(fiducial, 48, 32, 1)
        nn.init.zeros_(self.missed.network[-1].get_parameter("weight"))
        self.fiducial = fiducial
        # As waves, and then the log of an overall factor.
        self.polish = nn.Buffer(torch.zeros(fiducial.basis.shape[1] + 1))

    def _tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, device=self.polish.device)

    def _apply_to(self, reader: CodeReader, codes: Array) -> Tensor:
        found = torch.cat([reader(part) for part in self._tensor(codes).flatten(0, -2).split(ROWS_AT_ONCE)])
        return found.view(*codes.shape[:-1], found.shape[-1])

    def membership(self, codes: Array) -> Array:
        """Each process's probability, for loose codes of (..., columns)."""
        return self._apply_to(self.process, codes).softmax(-1).cpu().numpy()

    def gains(self, codes: Array) -> Array:
        """For fiducial codes of (..., columns)."""
        rough = 1 + self._apply_to(self.missed, codes)[..., 0].clamp(max=LARGEST_LOG_ODDS).exp().cpu().numpy()
        return rough * self.fiducial.factor(self.polish.cpu().numpy(), codes)

    @staticmethod
    def _steps(rows: int) -> int:
        return min(MOST_STEPS, max(FEWEST_STEPS, EPOCHS * rows // BATCH))

    def learn_processes(self, codes: Array, process: Array, weight: Array, rng: torch.Generator) -> None:
        draw = batches(rng, BATCH, *map(self._tensor, (codes, process.astype(np.int64), weight / weight.mean())))

        def loss() -> Tensor:
            codes, process, weight = draw()
            # Smoothing keeps the loss bounded where weights are negative.
            odds = self.process(codes)
            return (weight * cross_entropy(odds, process, reduction="none", label_smoothing=0.002)).mean()

        train(self.process, loss, steps=self._steps(len(codes)), rate=5e-3, decay=0.1, label="Telling processes apart")

    def learn_efficiency(self, codes: Array, seen: Array, weight: Array, rng: torch.Generator) -> None:
        """From fiducial events, and whether each passes the reco selection."""
        draw = batches(rng, BATCH, *map(self._tensor, (codes, seen, weight / weight.mean())))

        def loss() -> Tensor:
            codes, seen, weight = draw()
            odds = self.missed(codes)[:, 0].clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)
            return (weight * softplus(torch.where(seen, odds, -odds))).mean()

        train(self.missed, loss, steps=self._steps(len(codes)), rate=5e-3, decay=0.1, label="Training the efficiency")
