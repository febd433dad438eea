"""The Deep Sets classifier F(sum_i Phi(p_i)) (arXiv:1810.05165), as an ensemble over folds."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Chunk
from pyhf_neural.learning.training import across_cores, device, mlp, seeded, train, warm_cosine
from pyhf_neural.reweight.features import PaperFeatures, RichFeatures, Scaler
from pyhf_neural.reweight.learner import BLOCK, Labelled, Learner, Scores
from pyhf_neural.reweight.slots import Slots, event_keys, read_tables

LOGIT_BOUND = 8.0
PAPER_EPOCHS, PAPER_OUTLIER = 15, 3000.0
HELD_OUT = 8192


class Network(nn.Module):
    """Logits from per-object features (n, slots, a), their mask (n, slots) and per-event features (n, b)."""

    def __init__(self, per_object: int, per_event: int) -> None:
        super().__init__()
        self.phi, self.f = mlp(per_object, 12, 12), mlp(12 + per_event, 96, 64, 1, activation=nn.GELU)

    def forward(self, objects: Tensor, present: Tensor, event: Tensor) -> Tensor:
        pooled = (self.phi(objects) * present[..., None]).sum(1) / 2
        return LOGIT_BOUND * (self.f(torch.cat([pooled, event], dim=1))[:, 0] / LOGIT_BOUND).tanh()

    def penalty(self, lasso: float, ridge: float) -> Tensor:
        """A group lasso on the inputs of Phi and F, most of which carry only noise, and a ridge on F's later layers."""
        inputs = torch.cat([first.get_parameter("0.weight").norm(dim=0) for first in (self.phi, self.f)])
        return lasso * inputs.sum() + ridge * sum(self.f.get_parameter(f"{i}.weight").square().sum() for i in (2, 4))


class PaperNetwork(nn.Module):
    """Phi = (110, 105, 100), F = 7 x 95 in residual blocks, and a two-class softmax."""

    def __init__(self, per_object: int, per_event: int) -> None:
        super().__init__()
        self.phi, self.entry = mlp(per_object, 110, 105, 100, activation=nn.ReLU), nn.Linear(100, 95)
        self.blocks = nn.ModuleList(mlp(95, 95, 95, activation=nn.ReLU) for _ in range(3))
        self.out = nn.Linear(95, 2)

    def forward(self, objects: Tensor, present: Tensor, event: Tensor) -> Tensor:
        hidden = relu(self.entry((relu(self.phi(objects)) * present[..., None]).sum(1)))
        for block in self.blocks:
            hidden = relu(hidden + block(hidden))
        classes = self.out(hidden)
        return (classes[:, 1] - classes[:, 0]).clamp(-LOGIT_BOUND, LOGIT_BOUND)


@dataclass(frozen=True)
class Recipe:
    steps: int
    half_batch: int
    rate: float
    paper: bool
    decay: float = 0.0
    lasso: float = 0.0
    ridge: float = 0.0

    @classmethod
    def of(cls, data: Labelled, steps: int | None, paper: bool) -> "Recipe":
        if paper:
            return cls(steps or max(100, PAPER_EPOCHS * len(data.inputs) // (4 * 512)), 512, 1e-3, paper)
        # The smaller sample sets what can be learned. Few events get less training and more penalty.
        size = 2 / sum(1 / count for count in data.sizes)
        return cls(
            steps or round(7 * size**0.5),
            half_batch=256 if size < 30_000 else 512,
            rate=1.5e-2,
            paper=paper,
            decay=0.1,
            lasso=0.65 / size**0.75,
            ridge=min(3, 3e4 / size) / size,
        )

    def schedule(self, done: float) -> float:
        return min(1.0, (1 - done) / (1 - 2 / PAPER_EPOCHS)) if self.paper else warm_cosine(done)


def _shuffled(rows: Tensor, size: int, rng: torch.Generator) -> Iterator[Tensor]:
    while True:
        orders = [rows[torch.randperm(len(rows), generator=rng)] for _ in range(size // len(rows) + 1)]
        yield from (batch for batch in torch.cat(orders).split(size) if len(batch) == size)


def _train_member(
    features: list[Tensor],
    data: Labelled,
    fold: Tensor,
    usable: Tensor,
    recipe: Recipe,
    job: tuple[nn.Module, int, int],
) -> tuple[nn.Module, dict[str, list[float]]]:
    network, left_out, seed = job
    rng = torch.Generator().manual_seed(seed)
    classes = [(usable & (fold != left_out) & (data.label == label)).nonzero()[:, 0] for label in (False, True)]
    weight = data.weight / torch.where(data.label, data.weight[classes[1]].mean(), data.weight[classes[0]].mean())
    held_out = (fold == left_out).nonzero()[:, 0]
    held_out = held_out[torch.randperm(len(held_out), generator=rng)[:HELD_OUT]]
    streams = [_shuffled(rows, recipe.half_batch, rng) for rows in classes]
    tensors = [
        tensor.to(device()) for tensor in (*features, 1 - 2.0 * data.label, weight.float(), data.balanced.float())
    ]
    network.to(device())
    curves: dict[str, list[float]] = {"held-out loss": [], "held-out accuracy": []}

    def margins(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        *inputs, sign, weight, balanced = (tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors)
        return sign * network(*inputs), weight, balanced

    def loss() -> Tensor:
        margin, weight, _ = margins(torch.cat([next(stream) for stream in streams]))
        penalty = network.penalty(recipe.lasso, recipe.ridge) if isinstance(network, Network) else 0
        return (weight * softplus(margin)).mean() + penalty

    @torch.no_grad()
    def record() -> None:
        margin, _, weight = margins(held_out)
        curves["held-out loss"].append((weight @ softplus(margin) / weight.sum()).item())
        curves["held-out accuracy"].append((weight @ (margin < 0).float() / weight.sum()).item())

    curves["training loss"] = train(
        network,
        loss,
        steps=recipe.steps,
        rate=recipe.rate,
        decay=recipe.decay,
        schedule=recipe.schedule,
        check=record,
        label="A network",
    )
    return network.cpu(), curves


class DeepSets(Learner):
    """It keeps the training events' keys, so that each of them is only ever scored by networks that left it out.

    A model file may hold several networks per fold, `repeats`, whose logits are averaged.
    """

    def __init__(self, slots: Any, paper: bool, repeats: int = 0, sizes: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        self.slots, self.paper = Slots.parse(slots), paper
        self.folds, self.calibrated = (2, False) if paper else (6, True)
        self.features = (PaperFeatures if paper else RichFeatures)(self.slots)
        self.per_object, self.per_event = Scaler(sizes[0]), Scaler(sizes[1])
        self.known: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self.hardest = nn.Buffer(torch.zeros(3))
        self._build(repeats, seed=0)

    def _build(self, repeats: int, seed: int) -> None:
        self.sizes = len(self.per_object.kept), len(self.per_event.kept)
        with seeded(seed):
            kind = PaperNetwork if self.paper else Network
            self.members = nn.ModuleList(kind(*self.sizes) for _ in range(repeats * self.folds))

    def header(self) -> Json:
        return {
            "slots": self.slots.model_dump(),
            "paper": self.paper,
            "repeats": len(self.members) // self.folds,
            "sizes": self.sizes,
        }

    @property
    def expressions(self) -> list[str]:
        return [text for spec in self.slots.specs.values() for text in spec.expressions]

    def read(self, chunk: Chunk) -> Array:
        objects = self.slots.join(read_tables(self.slots.specs, chunk))
        hardest = objects[..., 0].max(axis=1)
        if hardest.any():
            (low, usual, high), here = self.hardest.tolist(), np.median(hardest[hardest > 0])
            if here > max(high, 100 * usual) or here < min(low, usual / 100):
                raise UserError(
                    f"{chunk.origin}: the hardest object typically has pT {here:.4g}, against {usual:.4g} in training. "
                    "Is one in MeV and the other in GeV?"
                )
        return objects

    def outside(self, inputs: Array) -> Array:
        hardest = inputs[..., 0].max(axis=1)
        return (hardest < self.hardest[0].item()) | (hardest > self.hardest[2].item())

    def named_inputs(self, inputs: Array) -> dict[str, Array]:
        return {
            f"{name} {field}": np.where(inputs[:, slot, 0] > 0, inputs[:, slot, column], np.nan)
            for slot, name in enumerate(self.slots.names)
            for column, field in enumerate(["pT", "eta", "phi", "mass", *self.slots.owners[slot][0].spec.extra])
        }

    def categories(self, inputs: Array) -> dict[str, Array]:
        largest = max(self.slots.collections, key=lambda collection: collection.slots)
        counts = (inputs[:, [owner is largest for owner, _ in self.slots.owners], 0] > 0).sum(axis=1)
        return {f"{count} {largest.name}": counts == count for count in range(min(largest.slots, 5) + 1)}

    def _inputs(self, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        per_object, per_event = self.features(objects)
        return self.per_object(per_object), (objects[..., 0] > 0).float(), self.per_event(per_event)

    def _fold(self, objects: Tensor) -> Tensor:
        # A binary search in plain tensor operations, which ONNX can hold. `known` is padded to a power of 2.
        keys = event_keys(objects)
        position, step = torch.zeros_like(keys), len(self.known) // 2
        while step:
            position = torch.where(self.known[position + step] <= keys, position + step, position)
            step //= 2
        return torch.where(
            self.known[position] == keys, torch.remainder(keys, self.folds), 0 if self.paper else self.folds
        )

    def _scores(self, fold: Tensor, *inputs: Tensor) -> Scores:
        logits = torch.stack([member(*inputs) for member in self.members], dim=1)
        return Scores(logits.unflatten(1, (-1, self.folds)).mean(1), fold, inputs[2])

    def forward(self, objects: Tensor) -> Scores:
        return self._scores(self._fold(objects), *self._inputs(objects))

    def learn(self, data: Labelled, steps: int | None, seed: int) -> tuple[Scores, dict[str, list[float]]]:
        objects = data.inputs
        keys, hardest = event_keys(objects), objects[..., 0].amax(1)
        known = keys.unique()
        self.known = torch.cat([known, known[-1:].expand(2 ** (len(known) - 1).bit_length() - len(known))])
        self.hardest[:] = torch.stack([hardest.min(), hardest.median(), hardest.max()])
        fold = keys % self.folds
        if min(fold[data.label == label].bincount(minlength=self.folds).min() for label in (False, True)) == 0:
            raise UserError("Too few of the events differ in pT to split them into folds.")
        usable = hardest < (PAPER_OUTLIER if self.paper else math.inf)
        per_object, per_event = self.features(objects[usable][keys[usable].argsort()[:20_000]])
        self.per_object, self.per_event = Scaler.learn(per_object, min_max=self.paper), Scaler.learn(per_event)
        features = [torch.cat(part) for part in zip(*across_cores(self._inputs, objects.split(BLOCK)), strict=True)]

        recipe = Recipe.of(data, steps, self.paper)
        self._build(1, seed)
        jobs = [(copy.deepcopy(member), i % self.folds, 1000 * seed + i) for i, member in enumerate(self.members)]
        trained = across_cores(
            partial(_train_member, features, data, fold, usable, recipe), jobs, label="Training the ensemble"
        )
        self.members = nn.ModuleList(member for member, _ in trained)

        blocks = list(zip(*(tensor.split(BLOCK) for tensor in (fold, *features)), strict=True))
        logits = torch.cat(across_cores(lambda block: self._scores(*block).logits, blocks))
        curves = {name: np.mean([each[name] for _, each in trained], axis=0).tolist() for name in trained[0][1]}
        return Scores(logits, fold, features[2]), curves
