"""A per-object model from the contents of its file, of this format version or of version 1."""

from dataclasses import replace

import numpy as np
import torch

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.learning.modelfile import restore
from pyhf_neural.learning.training import device, seeded
from pyhf_neural.unfold.model import Parts
from pyhf_neural.unfold.objects.corrections import Odds
from pyhf_neural.unfold.objects.model import ObjectModel, ObjectNetworks
from pyhf_neural.unfold.objects.moments import Grid
from pyhf_neural.unfold.objects.prior import PriorGrids
from pyhf_neural.unfold.objects.space import Space
from pyhf_neural.unfold.objects.training import find_regularities, learn_corrections, only_polishes, training_vectors
from pyhf_neural.unfold.quantities import Regularities
from pyhf_neural.unfold.table import Simulation


def load_objects(settings: UnfolderSettings, table: Simulation, header: Json, parts: Parts) -> ObjectModel:
    with seeded(0):
        networks = ObjectNetworks(settings, Regularities.from_json(header["regular"]), **header["shape"])
    restore(networks, parts["network"])
    networks.posterior.diffusion = replace(networks.posterior.diffusion, steps=header["sampler_steps"])
    grids = Grid(parts["prior"]["low"], parts["prior"]["high"]), Grid(**parts["grid"])
    binning = PriorGrids(networks.truth, networks.reco, *grids, header["axes"], parts["prior"]["shapes"])
    return ObjectModel(settings, table, networks.to(device()), binning, header["guide_suffices"])


def _table_of(pairs: dict[str, Array]) -> Simulation:
    seen = ~np.isnan(pairs["reco"][:, 0])
    reco, held_out = np.where(seen[:, None], pairs["reco"], pairs["truth"]), np.zeros_like(seen)
    return Simulation(
        pairs["truth"], reco, ~pairs["fake"], seen, pairs["weight"], pairs["event"], pairs["process"], held_out
    )


def load_version_1(settings: UnfolderSettings, header: Json, parts: Parts) -> ObjectModel:
    """Version 1 let the prior steer the noise and no more, and knew no grids or ties. Its results stay as they
    were, except where one of the two made them wrong."""
    table = _table_of(parts["pairs"])
    regular, axes = find_regularities(table, settings), Space(list(settings.kinds.values())).open
    header = header | {"regular": regular.to_json(), "axes": axes, "guide_suffices": False}
    header["sampler_steps"] = 500 if settings.preset == "paper" else 3
    model = load_objects(settings, table, header, parts)
    networks = model.networks
    vectors = training_vectors(networks, table, settings.conditioning == "six", header["seed"])
    if networks.misses is not None and (regular.ties or regular.levels):
        # The correction for misses had learnt to tell draws from truth by their being off the grid or the tie.
        truth = torch.from_numpy(table.truth[table.passes_truth])
        networks.truth.width[:] = Space(networks.truth.kinds).learn(truth).width
        with seeded(header["seed"]):
            networks.misses = Odds(networks.truth, vectors.shape[1]).to(device())
        learn_corrections(networks, table, vectors, settings.preset == "paper", header["seed"])
    return replace(model, guide_suffices=only_polishes(networks, table, vectors))
