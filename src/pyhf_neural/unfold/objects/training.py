"""Simulated pairs to a trained ObjectModel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Sample
from pyhf_neural.learning.training import across_cores, device, seeded
from pyhf_neural.unfold.objects.mixture import responses_differ, training_shares
from pyhf_neural.unfold.objects.model import BLOCK, ObjectModel, ObjectNetworks
from pyhf_neural.unfold.objects.moments import Grid, Moments
from pyhf_neural.unfold.objects.networks import PROBES, SMALL_DISPLACEMENT, Examples, FramedPosterior
from pyhf_neural.unfold.objects.pairs import read_pairs
from pyhf_neural.unfold.objects.prior import PriorGrids, mass_is_ambiguous
from pyhf_neural.unfold.objects.space import Space
from pyhf_neural.unfold.objects.splines import ROWS
from pyhf_neural.unfold.quantities import Regularities, refuse_placeholder
from pyhf_neural.unfold.table import FEWEST_ROWS, Simulation, pooled


def find_regularities(table: Simulation, settings: UnfolderSettings) -> Regularities:
    positive = [i for i, kind in enumerate(settings.kinds.values()) if kind == "log"]
    return Regularities.find(table.truth[table.passes_truth], positive)


def _needs_mixture(table: Simulation, space: Space) -> bool:
    truth, reco = space.points(table.truth), space.points(table.reco)
    seen, real, quantities = table.passes_reco, table.passes_truth, []
    for values, points, rows in (
        (reco[:, 0] - truth[:, 0], truth, seen & real),
        (seen, truth, real),
        (real, reco, seen),
    ):
        cell = Grid.learn(points[rows]).bins(points[rows], 0, ROWS)
        quantities.append((values[rows].astype(float), cell, table.process[rows], table.weight[rows]))
    return responses_differ(quantities)


def training_vectors(networks: ObjectNetworks, table: Simulation, six: bool, seed: int) -> Array:
    """What the networks are told about each row's data set. This also sets the six moments' scale."""
    seen, moments = table[table.passes_reco], []
    for process in range(table.process.max() + 1):
        rows = seen.process == process
        moments.append(Moments.powers_of(seen.reco[rows, 0], seen.weight[rows]))
    sixes, sizes = np.array([Moments.six_of(powers) for powers in moments]), np.array(moments)[:, 0]
    networks.six_centre[:] = networks.tensor(sixes.mean(0))
    # A moment near zero, such as a symmetric spectrum's odd ones, is measured against the spectrum's width.
    scale = np.maximum(abs(sixes).mean(0), sixes[:, 1].mean())
    networks.six_width[:] = networks.tensor(np.maximum(sixes.std(0), 0.1 * scale))
    if networks.mixed:
        return training_shares(table.process, sizes / sizes.sum(), seed)
    return networks.scaled(sixes)[table.process] if six else np.zeros((len(table), 0))


def learn_corrections(networks: ObjectNetworks, table: Simulation, vectors: Array, slow: bool, seed: int) -> Array:
    """Train for fakes and misses. Returns the table's truth, with a stand-in for each fake."""
    seen, real, tensor = table.passes_reco, table.passes_truth, networks.tensor
    if seen.all() and real.all():
        return table.truth
    weight, used, rng = table.weight[:, None], ~table.held_out, torch.Generator(device()).manual_seed(seed)
    if networks.fakes is not None:
        columns = (table.reco[:, None], vectors, weight * real[:, None], weight * ~real[:, None])
        reco, vector, if_real, if_fake = (tensor(column[seen & used]) for column in columns)
        networks.fakes.learn(reco, vector, if_real, if_fake, rng)
    # The paper's sampler is too slow to draw every pair. Its true pairs stand in, which gives the plain efficiency.
    rows = np.flatnonzero(~real if slow else seen)
    unfolded, share = table.truth.copy(), 1.0 * (seen & real)

    def draw(part: Array) -> None:
        unfolded[part] = networks.draw(table.reco[part], vectors[part], part, 1, seed, None).values[:, 0]
        if networks.fakes is not None and not slow:
            share[part] = networks.fakes(tensor(table.reco[part]), tensor(vectors[part])).sigmoid().cpu().numpy()

    across_cores(draw, [rows[start : start + BLOCK[0]] for start in range(0, len(rows), BLOCK[0])])
    # A fake stands where the model would put it, so that reweighting the prior scales it like its neighbours.
    truth = np.where(real[:, None], table.truth, unfolded)
    if networks.misses is not None:
        above, below = weight * np.outer(real, [1, 0]), weight * np.outer(share, [0, 1])
        both = np.stack([truth, unfolded], axis=1)
        networks.misses.learn(tensor(both[used]), tensor(vectors[used]), tensor(above[used]), tensor(below[used]), rng)
    return truth


def only_polishes(networks: ObjectNetworks, table: Simulation, vectors: Array) -> bool:
    """Whether the diffusion moves draws so little that the guide alone can apply a prior. If not, this also gives the
    sampler the steps that it needs."""
    posterior = networks.posterior
    if not isinstance(posterior, FramedPosterior):
        return False
    rows, before = np.flatnonzero(table.passes_reco)[:: max(1, len(table) // PROBES)], posterior.diffusion
    noise = np.random.default_rng(0).standard_normal((len(rows), 1, posterior.noise_size))
    if posterior.settle_sampler(*map(networks.tensor, (table.reco[rows], vectors[rows], noise))) >= SMALL_DISPLACEMENT:
        return False
    posterior.diffusion = before
    return True


def learn_objects(samples: Sequence[Sample], settings: UnfolderSettings, seed: int) -> tuple[ObjectModel, list[float]]:
    """The model, and its diffusion's loss curve."""
    tables = [read_pairs(sample, settings, [seed, process]) for process, sample in enumerate(samples)]
    table = pooled(tables, [str(sample) for sample in samples], seed)
    seen, real = table.passes_reco, table.passes_truth
    if (pairs := (seen & real).sum()) < FEWEST_ROWS:
        raise UserError(
            f"{pairs} truth objects have a reco partner, and training needs {FEWEST_ROWS}. "
            f"There are {(~real).sum()} fakes and {(~seen).sum()} misses: check the matching."
        )
    for i, feature in enumerate(settings.features.values()):
        refuse_placeholder(table.truth[real, i], feature.truth)
        refuse_placeholder(table.reco[seen, i], feature.reco)

    regular, space = find_regularities(table, settings), Space(list(settings.kinds.values()))
    axes = [axis for axis in space.open if axis == 0 or axis not in regular.ties]
    mixes = settings.conditioning == "spectrum" and len(axes) > 1 and _needs_mixture(table, space)
    width = 128 if pairs > 200_000 else 64 if pairs > 20_000 else 32
    with seeded(seed):
        networks = ObjectNetworks(
            settings, regular, width=width, fakes=not real.all(), misses=not seen.all(), mixed=len(samples) * mixes
        ).to(device())
    spread, tensor = regular.spread(table.truth, np.random.default_rng(seed)), networks.tensor
    networks.truth.learn(tensor(spread[real]))
    networks.reco.learn(tensor(table.reco[seen]))
    vectors = training_vectors(networks, table, settings.conditioning == "six", seed)

    used = seen & real & ~table.held_out
    examples = Examples(
        *(tensor(x[used]) for x in (spread, table.reco, vectors, table.weight / table.weight[used].mean()))
    )
    curve = networks.posterior.learn(examples, settings.steps, torch.Generator(device()).manual_seed(seed))
    table = replace(table, truth=learn_corrections(networks, table, vectors, settings.preset == "paper", seed))
    reco_grid = Grid.learn(networks.reco.points(table.reco[seen]))
    binning = PriorGrids.learn(networks.truth, networks.reco, reco_grid, axes, table)
    ambiguous = any(mass_is_ambiguous(kind, table) for kind in space.kinds)
    return ObjectModel(settings, table, networks, binning, ambiguous and only_polishes(networks, table, vectors)), curve
