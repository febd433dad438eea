"""Simulated pairs to a trained Model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.learning.training import batches, device, seeded, train
from pyhf_neural.unfold.mixture import responses_differ, training_shares
from pyhf_neural.unfold.model import Conditioning, Model
from pyhf_neural.unfold.moments import Grid
from pyhf_neural.unfold.networks import Examples
from pyhf_neural.unfold.pairs import Pairs
from pyhf_neural.unfold.prior import ROWS, PriorFitter
from pyhf_neural.unfold.space import Space

FEWEST_PAIRS = 1000


def _needs_mixture(pairs: Pairs, settings: UnfolderSettings) -> bool:
    space = Space(list(settings.kinds.values()))
    if settings.conditioning != "spectrum" or len(space.open) < 2:
        return False
    truth, reco = (space.coordinates(torch.from_numpy(side)).numpy() for side in (pairs.truth, pairs.reco))
    seen, real, quantities = ~pairs.miss, ~pairs.fake, []
    for values, points, rows in (
        (reco[:, 0] - truth[:, 0], truth, seen & real),
        (seen, truth, real),
        (real, reco, seen),
    ):
        cell = Grid.learn(points[rows]).bins(points[rows], 0, ROWS)
        quantities.append((values[rows].astype(float), cell, pairs.process[rows], pairs.weight[rows]))
    return responses_differ(quantities)


def _learn_probability(network: nn.Module, inputs: Tensor, label: Tensor, weight: Tensor, rng: torch.Generator) -> None:
    draw = batches(rng, 2048, inputs, label, weight)

    def loss() -> Tensor:
        inputs, label, weight = draw()
        logit = network(inputs)[:, 0].clamp(-12, 12)
        return (weight * binary_cross_entropy_with_logits(logit, label, reduction="none")).mean()

    steps = min(6000, max(400, len(inputs) // 60))
    train(network, loss, steps=steps, rate=1e-2, decay=0.02, label="Training fakes and misses")


def _vectors(model: Model, pairs: Pairs, seed: int) -> tuple[list[Conditioning], Array]:
    """The conditioning of each process on its own, and the vector that each pair is trained with."""
    seen = ~pairs.miss
    processes = [pairs[seen & (pairs.process == index)] for index in range(pairs.process.max() + 1)]
    moments = [model.moments(process.reco, process.weight) for process in processes]
    six = np.array([each.six for each in moments])
    model.six_centre[:] = model.tensor(six.mean(0))
    model.six_width[:] = model.tensor(np.maximum(six.std(0), 0.1 * abs(six).mean(0)))
    own = [
        Conditioning(each, model.vector(each, shares), None)
        for each, shares in zip(moments, np.eye(len(moments)), strict=True)
    ]
    if not model.shape["mixed"]:
        return own, np.array([each.vector for each in own])[pairs.process]
    sizes = np.array([each.powers[0] for each in moments])
    return own, training_shares(pairs.process, sizes / sizes.sum(), seed)


@torch.no_grad()
def learn_model(pairs: Pairs, settings: UnfolderSettings, seed: int) -> tuple[Model, Pairs, list[float]]:
    """The model, the pairs with a stand-in truth for each fake, and the diffusion's loss curve."""
    seen, real = ~pairs.miss, ~pairs.fake
    matched = pairs[seen & real]
    if len(matched) < FEWEST_PAIRS or len(np.unique(matched.process)) <= pairs.process.max():
        raise UserError(
            f"{len(matched)} truth objects have a reco partner. Training needs {FEWEST_PAIRS}, and some in every process. "
            f"There are {pairs.fake.sum()} fakes and {pairs.miss.sum()} misses: check the matching."
        )
    width = 128 if len(matched) > 200_000 else 64 if len(matched) > 20_000 else 32
    mixed = int(pairs.process.max() + 1) if _needs_mixture(pairs, settings) else 0
    with seeded(seed):
        model = Model(settings, width=width, fakes=not real.all(), misses=not seen.all(), mixed=mixed).to(device())
    tensor, rng = model.tensor, torch.Generator(device()).manual_seed(seed)
    model.truth.learn(tensor(pairs.truth[real]))
    model.reco.learn(tensor(pairs.reco[seen]))
    model.grid = Grid.learn(model.points(model.reco, pairs.reco[seen]))
    own, vectors = _vectors(model, pairs, seed)

    columns = (matched.truth, matched.reco, vectors[seen & real], matched.weight / matched.weight.mean())
    curve = model.posterior.learn(Examples(*map(tensor, columns)), settings.steps, rng)
    for network, space, values, rows, label in (
        (model.purity, model.reco, pairs.reco, seen, real),
        (model.efficiency, model.truth, pairs.truth, real, seen),
    ):
        if network is not None:
            inputs = torch.cat([space.inputs(space.coordinates(tensor(values[rows]))), tensor(vectors[rows])], dim=1)
            _learn_probability(network, inputs, tensor(label[rows]), tensor(pairs.weight[rows]), rng)

    # A fake stands where the model would put it, so that reweighting the prior scales it like its neighbours.
    truth = pairs.truth.copy()
    for index in np.unique(pairs.process[pairs.fake]):
        rows = np.flatnonzero(pairs.fake & (pairs.process == index))
        truth[rows] = model.draw(pairs.reco[rows], rows, own[index], 1, seed).values[:, 0]
    points = model.points(model.truth, truth[seen]), model.points(model.reco, pairs.reco[seen])
    groups = pairs.process[seen] * bool(mixed)
    model.fitter = PriorFitter.learn(*points, pairs.weight[seen], groups, model.grid, model.truth.open)
    return model, replace(pairs, truth=truth), curve
