"""The Deep Sets classifier F(sum_i Phi(p_i)) (arXiv:1810.05165), as an ensemble over folds."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.learning.training import across_cores, device, mlp, seeded, train
from pyhf_neural.reweight.arrays import BLOCK
from pyhf_neural.reweight.folded.features import PaperFeatures, RichFeatures, Scaler
from pyhf_neural.reweight.folded.learner import Labelled, Learner, Scores
from pyhf_neural.reweight.slots import Slots

LOGIT_BOUND = 8.0
EPOCHS, HALF_BATCH, RATE = 15, 512, 1e-3
OUTLIER = 3000.0  # As published, events with an object above this pT, in GeV, are left out of the training.
HELD_OUT = 8192  # Events for each point of a learning curve.


class Version1Network(nn.Module):
    """The default of version 1, which is only ever loaded.

    Logits from per-object features (n, slots, a), their mask (n, slots) and per-event features (n, b).
    """

    def __init__(self, per_object: int, per_event: int) -> None:
        super().__init__()
        self.phi, self.f = mlp(per_object, 12, 12), mlp(12 + per_event, 96, 64, 1, activation=nn.GELU)

    def forward(self, objects: Tensor, present: Tensor, event: Tensor) -> Tensor:
        pooled = (self.phi(objects) * present[..., None]).sum(1) / 2
        return LOGIT_BOUND * (self.f(torch.cat([pooled, event], dim=1))[:, 0] / LOGIT_BOUND).tanh()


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


def _schedule(done: float) -> float:
    """The learning rate falls linearly after two epochs."""
    return min(1.0, (1 - done) / (1 - 2 / EPOCHS))


def _shuffled(rows: Tensor, size: int, rng: torch.Generator) -> Iterator[Tensor]:
    while True:
        orders = [rows[torch.randperm(len(rows), generator=rng)] for _ in range(size // len(rows) + 1)]
        yield from (batch for batch in torch.cat(orders).split(size) if len(batch) == size)


def _train_member(
    features: list[Tensor],
    data: Labelled,
    fold: Tensor,
    usable: Tensor,
    steps: int,
    job: tuple[nn.Module, int, int],
) -> tuple[nn.Module, dict[str, list[float]]]:
    network, left_out, seed = job
    rng = torch.Generator().manual_seed(seed)
    classes = [(usable & (fold != left_out) & (data.label == label)).nonzero()[:, 0] for label in (False, True)]
    weight = data.weight / torch.where(data.label, data.weight[classes[1]].mean(), data.weight[classes[0]].mean())
    held_out = (fold == left_out).nonzero()[:, 0]
    held_out = held_out[torch.randperm(len(held_out), generator=rng)[:HELD_OUT]]
    streams = [_shuffled(rows, HALF_BATCH, rng) for rows in classes]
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
        return (weight * softplus(margin)).mean()

    @torch.no_grad()
    def record() -> None:
        margin, _, weight = margins(held_out)
        curves["held-out loss"].append((weight @ softplus(margin) / weight.sum()).item())
        curves["held-out accuracy"].append((weight @ (margin < 0).float() / weight.sum()).item())

    curves["training loss"] = train(
        network, loss, steps=steps, rate=RATE, schedule=_schedule, check=record, label="A network"
    )
    return network.cpu(), curves


class DeepSets(Learner):
    """It keeps the training events' keys, so that each of them is only ever scored by networks that left it out.

    Only the published network, `paper`, is trained here. A version 1 file may hold several networks per fold,
    `repeats`, whose logits are averaged.
    """

    def __init__(self, slots: Any, paper: bool, repeats: int = 0, sizes: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        self.slots, self.paper = Slots.parse(slots), paper
        self.folds, self.calibrated = (2, False) if paper else (6, True)
        self.features = (PaperFeatures if paper else RichFeatures)(self.slots)
        self.per_object, self.per_event = Scaler(sizes[0]), Scaler(sizes[1])
        self.known: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self._build(repeats, seed=0)

    def _build(self, repeats: int, seed: int) -> None:
        self.sizes = len(self.per_object.kept), len(self.per_event.kept)
        with seeded(seed):
            kind = PaperNetwork if self.paper else Version1Network
            self.members = nn.ModuleList(kind(*self.sizes) for _ in range(repeats * self.folds))

    def header(self) -> Json:
        return {
            "slots": self.slots.model_dump(),
            "paper": self.paper,
            "repeats": len(self.members) // self.folds,
            "sizes": self.sizes,
        }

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

    def forward(self, table: Tensor) -> Scores:
        objects = table.unflatten(1, (-1, self.slots.width))
        inputs = self._inputs(objects)
        logits = torch.stack([member(*inputs) for member in self.members], dim=1)
        return Scores(logits.unflatten(1, (-1, self.folds)).mean(1), self._fold(objects), inputs[2])

    def learn(self, data: Labelled, steps: int | None, seed: int) -> dict[str, list[float]]:
        objects = data.inputs.unflatten(1, (-1, self.slots.width))
        keys, hardest = event_keys(objects), objects[..., 0].amax(1)
        known = keys.unique()
        self.known = torch.cat([known, known[-1:].expand(2 ** (len(known) - 1).bit_length() - len(known))])
        fold = keys % self.folds
        if min(fold[data.label == label].bincount(minlength=self.folds).min() for label in (False, True)) == 0:
            raise UserError("Too few of the events differ in pT to split them into folds.")
        usable = hardest < OUTLIER
        per_object, per_event = self.features(objects[usable][keys[usable].argsort()[:20_000]])
        self.per_object, self.per_event = Scaler.learn(per_object, min_max=True), Scaler.learn(per_event)
        features = [torch.cat(part) for part in zip(*across_cores(self._inputs, objects.split(BLOCK)), strict=True)]

        self._build(1, seed)
        steps = steps or max(100, EPOCHS * len(objects) // (2 * self.folds * HALF_BATCH))
        jobs = [(copy.deepcopy(member), i % self.folds, 1000 * seed + i) for i, member in enumerate(self.members)]
        trained = across_cores(
            partial(_train_member, features, data, fold, usable, steps), jobs, label="Training the networks"
        )
        self.members = nn.ModuleList(member for member, _ in trained)
        return {name: np.mean([each[name] for _, each in trained], axis=0).tolist() for name in trained[0][1]}


def event_keys(objects: Tensor) -> Tensor:
    """A 42-bit hash of each event's pT values, the same in any file, order or padding.

    It is integer arithmetic that never overflows, so an ONNX runtime gets the very same keys.
    """
    prime = 4_398_046_511_093
    digits = (objects[..., 0].clamp(max=1e8) * 4096).to(torch.int64)
    key = digits[:, 0]
    for slot in [*range(digits.shape[1]), 0, 0]:
        key = torch.remainder(key * 1_664_543 + digits[:, slot], prime)
    return key
