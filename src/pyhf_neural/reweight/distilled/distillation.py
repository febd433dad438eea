"""Training one small network, on few features, to give what the calibrated ensemble gives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array
from pyhf_neural.learning.training import device, seeded, train
from pyhf_neural.reweight.arrays import blocks
from pyhf_neural.reweight.distilled.ensemble import Batches, DeepSetsNetwork, as_tensor, batches_by_weight
from pyhf_neural.reweight.distilled.network import NetworkInputs, hidden

# These sizes set the speed of applying a model. With them, the network's error is a small part of the ensemble's.
MOST_FEATURES, SIZES = 56, (56, 24)
BATCH, RATE, FEWEST_STEPS = 512, 1e-2, 200
CHOOSING_LASSO = 3e-4  # In units of the targets' variance. It ranks the features, and is then dropped.
FEWEST_EVENTS = 20_000  # With fewer, the network would fit them and not the function, so more are made up.


def _with_blends(inputs: NetworkInputs, weight: Array, seed: int) -> tuple[NetworkInputs, Array]:
    """Add points that lie on the way from one event to another, until there are enough."""
    rng, missing = np.random.default_rng(seed), FEWEST_EVENTS - len(weight)
    if missing <= 0:
        return inputs, weight
    rows = rng.integers(len(weight), size=(2, missing))
    (own, other), share = map(inputs.events, rows), rng.uniform(-0.2, 0.4, missing).astype(np.float32)
    blends = [first + share * (second - first) for first, second in zip(own[:2], other[:2], strict=True)]
    joined = (np.concatenate(pair, axis=-1) for pair in zip(inputs, [*blends, own.filled], strict=True))
    # Together, the blends count no more than the real events.
    return NetworkInputs(*joined), np.concatenate([weight, weight[rows[0]] * min(1, len(weight) / missing)])


def _fit(
    network: DeepSetsNetwork, inputs: NetworkInputs, target: Array, weight: Array, steps: int, lasso: float, seed: int
) -> None:
    batches, wanted = Batches(inputs), as_tensor(target)
    stream = batches_by_weight(weight, BATCH, torch.Generator().manual_seed(seed))

    def loss() -> Tensor:
        error = (network(batches[rows := next(stream)])[0] - wanted[rows]).square().mean()
        return error + lasso * network.lasso() if lasso else error

    train(network, loss, steps=steps, rate=RATE, label="Distilling")


def _last_layer(weights: dict[str, Array], inputs: NetworkInputs, target: Array, weight: Array) -> dict[str, Array]:
    """The last layer and a linear function of the features, by least squares. No trend is then left in the error."""
    sums = np.zeros(())
    for rows in blocks(len(target)):
        some = inputs.events(rows)
        table = np.vstack([np.ones_like(target[rows]), hidden(weights, some), some.event, target[rows]]).astype(float)
        table *= np.sqrt(weight[rows] / weight.sum())
        sums = sums + table @ table.T
    # A slight ridge keeps nearly equal features from getting large opposite weights.
    best = np.linalg.solve(sums[:-1, :-1] + 1e-5 * np.eye(len(sums) - 1), sums[:-1, -1]).astype(np.float32)
    bias, last, linear = np.split(best, [1, 1 + SIZES[1]])
    return {"last.bias": bias, "last.weight": last[None], "linear": linear}


def distil(
    teacher: Callable[[NetworkInputs], Array],
    inputs: NetworkInputs,
    weight: Array,
    needed: Array,
    steps: int,
    seed: int,
) -> tuple[Array, dict[str, Array]]:
    """The rows of the features that are kept, `needed` among them, and the weights of the network that reads them."""
    inputs, weight = _with_blends(inputs, weight, seed)
    target = np.concatenate([teacher(inputs.events(rows)) for rows in blocks(len(weight))])
    mean = np.average(target, weights=weight)
    scaled = (target - mean) / (np.sqrt(np.average((target - mean) ** 2, weights=weight)) + 1e-12)
    with seeded(seed):
        network = DeepSetsNetwork(inputs, SIZES, 1).to(device())
    kept, steps = np.arange(len(inputs.event)), max(steps, FEWEST_STEPS)
    if len(kept) > MOST_FEATURES:
        _fit(network, inputs, scaled, weight, steps // 2, CHOOSING_LASSO, seed)
        first = network.arrays()["first.weight"]
        usage = np.linalg.norm(first, axis=0) * inputs.event[:, :FEWEST_EVENTS].any(axis=1)
        kept = np.union1d(np.argsort(-usage)[:MOST_FEATURES], needed)
        network["first"].weight = nn.Parameter(as_tensor(first[:, kept]))
        inputs = inputs._replace(event=inputs.event[kept])
    _fit(network, inputs, scaled, weight, 3 * steps // 2, 0.0, seed + 1)
    weights = network.arrays()
    return kept, weights | _last_layer(weights, inputs, target, weight)
