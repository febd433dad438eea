"""Training the default classifiers, one for each fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyhf_neural.aliases import Array
from pyhf_neural.learning.training import across_cores, device, seeded, train
from pyhf_neural.reweight.arrays import Values, library
from pyhf_neural.reweight.distilled.network import NetworkInputs, hidden, layer
from pyhf_neural.reweight.training_set import TrainingSet

FOLDS = 5
# The layers' widths, the optimiser's settings and the Recipe are the best on splits of the W+jets training files.
PHI, SIZES, RATE, DECAY, LASSO_KNEE = 12, (48, 32), 1.5e-2, 0.1, 0.3
LOGIT_BOUND = 8.0  # A smooth bound, which keeps a region that only one sample fills from taking over the training.
HELD_OUT = 8192  # Events for each point of a learning curve.
SIGNED = 0.002  # With a larger share of negative weight than this, the signs are learned too.


class DeepSetsNetwork(nn.ModuleDict):
    """The weights of `network.hidden`, and of a last linear layer."""

    def __init__(self, inputs: NetworkInputs, sizes: tuple[int, int], outputs: int) -> None:
        layers = {"first": (len(inputs.event), sizes[0]), "second": sizes, "last": (sizes[1], outputs)}
        if len(inputs.filled):
            layers |= {"phi": (len(inputs.objects), PHI), "pooled": (PHI, sizes[0])}
        super().__init__({name: nn.Linear(*size) for name, size in layers.items()})

    @property
    def weights(self) -> dict[str, Tensor]:
        return {f"{name}.{part}": getattr(layer, part) for name, layer in self.items() for part in ("weight", "bias")}

    def forward(self, inputs: NetworkInputs) -> Tensor:
        return layer(weights := self.weights, "last", hidden(weights, inputs))

    def lasso(self) -> Tensor:
        """A group lasso on the inputs, most of which carry only noise. It flattens out, to spare those that matter."""
        norms = torch.cat(
            [self.get_parameter(f"{name}.weight").norm(dim=0) for name in ("first", "phi", "pooled") if name in self]
        )
        return LASSO_KNEE * (norms / LASSO_KNEE).log1p().sum()

    def ridge(self) -> Tensor:
        return self.get_parameter("second.weight").square().sum() + self.get_parameter("last.weight").square().sum()

    def arrays(self) -> dict[str, Array]:
        return {name: weight.detach().cpu().numpy() for name, weight in self.weights.items()}


class Batches:
    """Some events' inputs on the device, event by event in memory, which makes picking a batch fast."""

    def __init__(self, inputs: NetworkInputs) -> None:
        self.tables = [as_tensor(np.ascontiguousarray(np.moveaxis(each, -1, 0))) for each in inputs]

    def __getitem__(self, rows: Tensor) -> NetworkInputs:
        return NetworkInputs(*(table.index_select(0, rows).movedim(0, -1) for table in self.tables))


def as_tensor(values: Array) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32, device=device())


@dataclass(frozen=True)
class Recipe:
    """The smaller sample sets what can be learned: few events get less training, more penalty, and more noise
    on the scaled features."""

    steps: int
    batch: int
    lasso: float
    ridge: float
    noise: float
    amplitude: float

    @classmethod
    def of(cls, data: TrainingSet, steps: int | None) -> Self:
        size = data.size
        return cls(
            steps=steps or round(9 * size**0.5),
            batch=512 if size < 30_000 else 1024,
            lasso=1.0 / size**0.75,
            ridge=min(20, 2e5 / size) / size,
            noise=min(0.3, 25 / size**0.5),
            # Paired samples can differ by very little, and yet measurably. This scales that up for the optimiser.
            amplitude=float(np.clip(2 * data.independence**0.5, 1e-2, 1)),
        )


def class_weights(data: TrainingSet) -> Array:
    """Each row's weight in the classes: nominal and alternative, and then their negative weights, if many."""
    # Two negative weights of one event have a positive ratio.
    shares = np.where((data.shares < 0).all(axis=0), -data.shares, data.shares)
    shares = shares / shares.sum(axis=1, keepdims=True)
    if np.minimum(shares, 0).sum() > -SIGNED:
        return shares.T
    return np.concatenate([np.maximum(shares, 0), np.maximum(-shares, 0)]).T


def cross_entropy(output: Tensor, classes: Tensor, amplitude: float) -> Tensor:
    """Each row's loss. The first output is the log of the density ratio r.

    A signed cross-entropy has no lower bound where negative weights cluster. So there, each sign of each sample is a
    class, with densities in the ratio (1 + a) : r (1 + b) : a : r b, and a and b are two more outputs. All weights
    are then positive, and the signed densities are in the ratio 1 : r whatever a and b are.
    """
    logit = amplitude * output[0]
    if classes.shape[1] == 2:
        return classes.sum(1) * softplus(logit) - classes[:, 1] * logit
    # The signs' common part is learned once, from both samples.
    log_a, log_b = output[1] - output[2] - 2, output[1] + output[2] - 2
    logits = torch.stack([softplus(log_a), logit + softplus(log_b), log_a, logit + log_b], dim=1)
    return -(classes * logits.log_softmax(1)).sum(1)


def batches_by_weight(weight: Array, size: int, rng: torch.Generator) -> Iterator[Tensor]:
    """Rows in proportion to their weight. Each epoch is a systematic sample, which has less noise than random draws."""
    count = size * (1 + int((weight > 0).sum()) // size)
    bounds = torch.from_numpy(weight.cumsum(dtype=float))
    while True:
        marks = (torch.arange(count).double() + torch.rand((), generator=rng)) * bounds[-1] / count
        rows = torch.searchsorted(bounds, marks).clamp(max=len(weight) - 1)
        yield from rows[torch.randperm(count, generator=rng)].to(device()).split(size)


class Member(NamedTuple):
    """A trained classifier, and its learning curves."""

    weights: dict[str, Array]
    amplitude: float
    curves: dict[str, list[float]]

    def logit(self, inputs: NetworkInputs) -> Array:
        return self.amplitude * _bounded(layer(self.weights, "last", hidden(self.weights, inputs))[0])


def _bounded(output: Values) -> Values:
    return LOGIT_BOUND * library(output).tanh(output / LOGIT_BOUND)


def _train_member(batches: Batches, classes: Array, fold: Array, recipe: Recipe, seed: int, left_out: int) -> Member:
    rng, weight = torch.Generator().manual_seed(FOLDS * seed + left_out), abs(classes).sum(axis=1)
    held_out = torch.from_numpy(np.flatnonzero(fold == left_out)[:HELD_OUT]).to(device())
    with seeded(FOLDS * seed + left_out):
        network = DeepSetsNetwork(batches[held_out], SIZES, classes.shape[1] - 1).to(device())
    target, size = as_tensor(classes / np.where(weight > 0, weight, 1)[:, None]), as_tensor(weight)[held_out]
    stream = batches_by_weight(weight * (fold != left_out), recipe.batch, rng)
    # Drawing new noise for every step would take as long as the step, so each takes another slice of this.
    noise = recipe.noise * torch.randn(8 * recipe.batch, batches.tables[0].shape[1], generator=rng).to(device())
    curves: dict[str, list[float]] = {"held-out loss": []}

    def losses(inputs: NetworkInputs, rows: Tensor) -> Tensor:
        return cross_entropy(_bounded(network(inputs)), target.index_select(0, rows), recipe.amplitude)

    def loss() -> Tensor:
        inputs, start = batches[rows := next(stream)], int(torch.randint(7 * recipe.batch, (), generator=rng))
        inputs.event.add_(noise[start : start + recipe.batch].T)
        penalty = recipe.lasso * network.lasso() + recipe.ridge * network.ridge()
        return losses(inputs, rows).mean() / recipe.amplitude**2 + penalty

    @torch.no_grad()
    def record() -> None:
        curves["held-out loss"].append((size @ losses(batches[held_out], held_out) / size.sum()).item())

    curve = train(network, loss, steps=recipe.steps, rate=RATE, decay=DECAY, check=record, label="A network")
    curves["training loss with penalties"] = [recipe.amplitude**2 * value for value in curve]
    return Member(network.arrays(), recipe.amplitude, curves)


def train_ensemble(inputs: NetworkInputs, data: TrainingSet, fold: Array, recipe: Recipe, seed: int) -> list[Member]:
    """For each fold, a classifier that never saw its events."""
    job = partial(_train_member, Batches(inputs), class_weights(data), fold, recipe, seed)
    return across_cores(job, range(FOLDS), label="Training the ensemble")
