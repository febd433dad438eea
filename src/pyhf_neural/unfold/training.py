"""Simulated pairs to a trained Model."""

from dataclasses import replace

import numpy as np
import torch

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.learning.training import device, seeded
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


def _learn_corrections(
    model: Model, pairs: Pairs, conditioning: Conditioning, seed: int, rng: torch.Generator
) -> Array:
    """Train for fakes and misses. Returns the pairs' truth, with a stand-in for each fake."""
    seen, real, tensor = ~pairs.miss, ~pairs.fake, model.tensor
    if seen.all() and real.all():
        return pairs.truth
    vectors, weight = conditioning.vector, pairs.weight[:, None]
    if model.fakes is not None:
        columns = (pairs.reco[:, None], vectors, weight * real[:, None], weight * ~real[:, None])
        reco, vector, if_real, if_fake = (tensor(column[seen]) for column in columns)
        model.fakes.learn(reco, vector, if_real, if_fake, rng)
    # The paper's sampler is too slow to draw every pair. Its true pairs stand in, which gives the plain efficiency.
    rows = np.flatnonzero(pairs.fake if model.settings.preset == "paper" else seen)
    drawn = model.draw(pairs.reco[rows], rows, replace(conditioning, vector=vectors[rows]), 1, seed)
    unfolded, share = pairs.truth.copy(), 1.0 * (seen & real)
    unfolded[rows] = drawn.values[:, 0]
    if model.settings.preset != "paper":
        share[rows] = drawn.purity
    # A fake stands where the model would put it, so that reweighting the prior scales it like its neighbours.
    truth = np.where(real[:, None], pairs.truth, unfolded)
    if model.misses is not None:
        above, below = weight * np.outer(real, [1, 0]), weight * np.outer(share, [0, 1])
        model.misses.learn(
            tensor(np.stack([truth, unfolded], axis=1)), tensor(vectors), tensor(above), tensor(below), rng
        )
    return truth


def _conditioning(model: Model, pairs: Pairs, seed: int) -> Conditioning:
    """The training's own conditioning, with a vector for each pair."""
    processes = [pairs[~pairs.miss & (pairs.process == index)] for index in range(pairs.process.max() + 1)]
    moments = [model.moments(process.reco, process.weight) for process in processes]
    six, sizes = np.array([each.six for each in moments]), np.array([each.powers[0] for each in moments])
    model.six_centre[:] = model.tensor(six.mean(0))
    # A moment near zero, such as a symmetric spectrum's odd ones, is measured against the spectrum's width.
    scale = np.maximum(abs(six).mean(0), six[:, 1].mean())
    model.six_width[:] = model.tensor(np.maximum(six.std(0), 0.1 * scale))
    if model.shape["mixed"]:
        vectors = training_shares(pairs.process, sizes / sizes.sum(), seed)
    else:
        vectors = np.array([model.vector(each, sizes) for each in moments])[pairs.process]
    return Conditioning(sum(moments[1:], moments[0]), vectors, None)


@torch.no_grad()
def learn_model(pairs: Pairs, settings: UnfolderSettings, seed: int) -> tuple[Model, Pairs, list[float]]:
    """The model, the pairs with a stand-in truth for each fake, and the diffusion's loss curve."""
    seen, real = ~pairs.miss, ~pairs.fake
    matched = pairs[seen & real]
    if len(matched) < FEWEST_PAIRS or len(np.unique(matched.process)) <= pairs.process.max():
        raise UserError(
            f"{len(matched)} truth objects have a reco partner. Training needs {FEWEST_PAIRS}, from all processes. "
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
    conditioning = _conditioning(model, pairs, seed)

    columns = (matched.truth, matched.reco, conditioning.vector[seen & real], matched.weight / matched.weight.mean())
    curve = model.posterior.learn(Examples(*map(tensor, columns)), settings.steps, rng)
    truth = _learn_corrections(model, pairs, conditioning, seed, rng)
    points = model.points(model.truth, truth[seen]), model.points(model.reco, pairs.reco[seen])
    model.fitter = PriorFitter.learn(
        *points, pairs.weight[seen], pairs.process[seen], bool(mixed), model.grid, model.truth.open
    )
    return model, replace(pairs, truth=truth), curve
