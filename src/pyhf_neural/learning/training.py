"""The training loop of every network here."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from pyhf_neural.errors import UserError
from pyhf_neural.parallel import one_blas_thread, parallel_map
from pyhf_neural.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
CHECKS = 10  # Points on a learning curve, each of which is also a check for divergence.
_seeding = threading.Lock()
_cores: ContextVar[int | None] = ContextVar("cores", default=None)


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class _SinglePrecision:
    """torch has one default dtype for all threads, so the first to enter sets it and the last to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.inside, self.users = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.users = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                torch.set_default_dtype(self.users)


_single_precision = _SinglePrecision()


@contextmanager
def isolated() -> Iterator[None]:
    """Use torch with known settings, and leave the user's as they were. It is also a decorator: `@isolated()`.

    Inside, tensors are single precision, gradients and autocasting are off, and each operation has one thread:
    idle OpenMP and BLAS threads spin, which doubles the CPU time on a busy machine. `across_cores` uses the other
    cores. It nests. A generator must not yield inside it, or the settings would reach its caller.
    """
    if _cores.get() is not None:
        yield
        return
    cores = torch.get_num_threads()
    with ExitStack() as stack:
        stack.callback(_cores.reset, _cores.set(cores))
        stack.callback(torch.set_num_threads, cores)
        torch.set_num_threads(1)
        stack.enter_context(_single_precision)
        stack.enter_context(one_blas_thread())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device().type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise networks reproducibly, from any thread, and leave the user's random state as it was."""
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@isolated()
def across_cores(
    function: Callable[[Item], Result], items: Sequence[Item], *, label: str | None = None
) -> list[Result]:
    """Give each item a core of its own. Small networks scale far better this way than within one operation.

    There are as many cores as the user allows torch. Gradients are off, except inside `train`.
    """
    return list(parallel_map(partial(_on_one_core, function), items, label=label, threads=_cores.get() or 1))


@isolated()
def _on_one_core(function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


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
