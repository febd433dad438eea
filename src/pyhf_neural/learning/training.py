"""The training loop of every network here."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from pyhf_neural.errors import UserError
from pyhf_neural.parallel import parallel_map
from pyhf_neural.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
CHECKS = 10
_seeding = threading.Lock()


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise networks reproducibly, from any thread, and leave the user's random state as it was."""
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def across_cores(
    function: Callable[[Item], Result], items: Sequence[Item], *, label: str | None = None
) -> list[Result]:
    """Give each item a core of its own. Small networks scale far better this way than within one operation.

    Gradients are off, except inside `train`.
    """
    cores = torch.get_num_threads()

    def on_one_core(item: Item) -> Result:
        torch.set_num_threads(1)
        with torch.no_grad():
            return function(item)

    try:
        return list(parallel_map(on_one_core, items, label=label, threads=cores))
    finally:
        torch.set_num_threads(cores)


def mlp(*sizes: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def mute(layer: nn.Module, last: int) -> None:
    """Start with no weight on the last inputs. One that never varies in training would keep its random weights."""
    weight = layer.get_parameter("weight")
    nn.init.zeros_(weight[:, weight.shape[1] - last :])


def batches(generator: torch.Generator, size: int, *tensors: Tensor) -> Callable[[], list[Tensor]]:
    def draw() -> list[Tensor]:
        rows = torch.randint(len(tensors[0]), (size,), generator=generator, device=tensors[0].device)
        return [tensor.index_select(0, rows) for tensor in tensors]

    return draw


def warm_cosine(fraction: float) -> float:
    return min(1.0, 0.02 + fraction / 0.03) * 0.5 * (1 + math.cos(math.pi * fraction))


def train(
    network: nn.Module,
    loss: Callable[[], Tensor],
    *,
    steps: int,
    rate: float,
    label: str,
    schedule: Callable[[float], float] = warm_cosine,
    decay: float = 0.0,
    check: Callable[[], None] = lambda: None,
) -> list[float]:
    """Minimise `loss`, which draws its own batch, with AdamW. Returns its mean between calls of `check`."""
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, fused=True)
    curve, recent = [], []
    network.train()
    with progress(label, steps) as advance, torch.enable_grad():
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = rate * schedule((step - 1) / steps)
            value = loss()
            optimizer.zero_grad()
            value.backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
            optimizer.step()
            recent.append(value.detach())
            advance()
            if step * CHECKS // steps > (step - 1) * CHECKS // steps:
                curve.append(torch.stack(recent).mean().item())
                recent.clear()
                if not math.isfinite(curve[-1]):
                    raise UserError(f"{label} diverged. Look for extreme values or weights in the training events.")
                check()
    network.eval()
    return curve
