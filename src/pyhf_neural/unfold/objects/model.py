"""A per-object model: its networks, and how they draw and weigh."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Sample
from pyhf_neural.learning.modelfile import state_of
from pyhf_neural.learning.training import isolated
from pyhf_neural.unfold.model import Draws, Model, Parts, shares
from pyhf_neural.unfold.noise import uniforms
from pyhf_neural.unfold.objects.corrections import Odds, gain, purity
from pyhf_neural.unfold.objects.moments import Moments
from pyhf_neural.unfold.objects.networks import FramedPosterior, LogWeight, PaperPosterior
from pyhf_neural.unfold.objects.pairs import read_pairs
from pyhf_neural.unfold.objects.prior import ObjectPrior, PriorGrids, SplineFitter
from pyhf_neural.unfold.objects.space import Space
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.quantities import Regularities
from pyhf_neural.unfold.table import Simulation

# With fewer objects, the sixth moment is decided by the hardest few.
FEWEST_FOR_SIX = 1000
BLOCK = 4096, 32_768


@dataclass(frozen=True)
class ObjectDraws(Draws):
    """`steered` is the log of the factor by which the guide made a draw more likely."""

    steered: Array


class ObjectNetworks(nn.Module):
    """The posterior, and the odds of fakes and misses. `mixed` is the number of processes whose shares they read."""

    def __init__(
        self, settings: UnfolderSettings, regular: Regularities, *, width: int, fakes: bool, misses: bool, mixed: int
    ) -> None:
        super().__init__()
        self.regular, self.mixed = regular, mixed
        self.shape: Json = {"width": width, "fakes": fakes, "misses": misses, "mixed": mixed}
        kinds = list(settings.kinds.values())
        self.truth, self.reco = Space(kinds), Space(kinds)
        moments = 6 if settings.conditioning == "six" else mixed
        self.posterior = (
            PaperPosterior(self.truth, self.reco, moments)
            if settings.preset == "paper"
            else FramedPosterior(self.truth, self.reco, moments, width)
        )
        self.fakes = Odds(self.reco, moments) if fakes else None
        self.misses = Odds(self.truth, moments) if misses else None
        self.six_centre, self.six_width = nn.Buffer(torch.zeros(6)), nn.Buffer(torch.ones(6))

    def tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.six_centre.device)

    def scaled(self, six: Array) -> Array:
        return ((self.tensor(six) - self.six_centre) / self.six_width).cpu().numpy()

    def draw(
        self, reco: Array, vector: Array, keys: Array, draws: int, seed: int, guide: LogWeight | None
    ) -> ObjectDraws:
        """`vector` is what the networks are told about the data set, for all objects or for each."""
        size, seen = self.posterior.noise_size, self.tensor(reco)
        vectors = self.tensor(vector).expand(len(reco), vector.shape[-1])
        noise = torch.erfinv(2 * self.tensor(uniforms(keys, draws * size, seed)) - 1) * 2**0.5
        rng = torch.Generator(seen.device).manual_seed(hash((seed, *keys[:1].tolist())))
        points, steered = self.posterior.draw(seen, vectors, noise.view(len(reco), draws, size), guide, rng)
        values = self.regular.restore(self.truth.values(points).cpu().numpy())
        stands_for = purity(self.fakes, seen, vectors)[:, None] * gain(
            self.misses, self.tensor(values), vectors[:, None]
        )
        return ObjectDraws(values, np.ones(steered.shape, dtype=bool), stands_for.cpu().numpy(), steered.cpu().numpy())


@dataclass(frozen=True)
class ObjectModel(Model):
    """With `guide_suffices`, the prior acts through the guide alone, which follows only its broad trends. That is for
    a diffusion that moves little, in a version 1 file or where `mass_is_ambiguous`."""

    settings: UnfolderSettings
    simulation: Simulation
    networks: ObjectNetworks
    binning: PriorGrids
    guide_suffices: bool = False
    block = BLOCK

    @isolated()
    def read_simulation(self, sample: Sample) -> Simulation:
        table = read_pairs(sample, self.settings, [0])
        if len(fakes := np.flatnonzero(~table.passes_truth)):
            prior = self.fit_prior(self.summarise(table.reco[table.passes_reco], table.weight[table.passes_reco]))
            table.truth[fakes] = self.draw(table.reco[fakes], table.event[fakes], 1, 0, prior).values[:, 0]
        return table

    @isolated()
    def summarise(self, reco: Array, weight: Array) -> Moments:
        points = self.networks.reco.points(reco)
        outside = self.networks.reco.outside(self.networks.tensor(points)).cpu().numpy()
        return Moments.of(reco[:, 0], points, weight, outside, self.binning.reco_grid, self.binning.axes)

    @cached_property
    def _fitter(self) -> SplineFitter:
        return SplineFitter(self.binning, self.simulation, self.networks.mixed)

    def _fit_prior(self, summary: Summary, table: Simulation, start: Prior | None) -> ObjectPrior:
        assert isinstance(summary, Moments)
        six, mixed = self.settings.conditioning == "six", self.networks.mixed
        if six and summary.effective < FEWEST_FOR_SIX:
            raise UserError(f"Six moments need {FEWEST_FOR_SIX} objects or more, not {summary.effective:.0f}.")
        prior = (self._fitter if table is self.simulation else SplineFitter(self.binning, table, mixed)).fit(summary)
        if six:
            return replace(prior, vector=self.networks.scaled(summary.six))
        # Another simulation has none of the training's processes, so their shares come from the training's.
        shared = self._fitter.fit(summary) if len(prior.vector) < mixed else prior
        return replace(prior, vector=shared.vector[:mixed])

    def _draw(self, reco: Array, keys: Array, draws: int, seed: int, prior: Prior) -> Draws:
        assert isinstance(prior, ObjectPrior)
        guide = prior.log_weight if self.settings.conditioning == "spectrum" else None
        drawn = self.networks.draw(reco, prior.vector, keys, draws, seed, guide)
        return replace(drawn, steered=self._log_weight(drawn, prior)) if self.guide_suffices else drawn

    def _log_weight(self, drawn: Draws, prior: ObjectPrior) -> Array:
        if self.settings.conditioning != "spectrum":
            return np.zeros(drawn.gain.shape, dtype=np.float32)
        points = self.networks.truth.coordinates(self.networks.tensor(drawn.values))
        return prior.log_weight(points.permute(2, 0, 1)).cpu().numpy()

    @isolated()
    def weigh(self, drawn: Draws, prior: Prior) -> Array:
        assert isinstance(prior, ObjectPrior)
        assert isinstance(drawn, ObjectDraws)
        return drawn.gain * shares(self._log_weight(drawn, prior) - drawn.steered)

    def checked(self, truth: Array) -> dict[str, Array]:
        return self.truth.named(truth, list(self.settings.kinds))

    def trials(self) -> Iterator[tuple[Simulation, Prior]]:
        if self.settings.conditioning != "six":
            yield from super().trials()
            return
        # The networks know each process's moments, but not those of a mixture. Some of the processes are enough.
        for process in np.unique(self.simulation.process)[:3]:
            table = self.simulation[self.simulation.process == process]
            moments = self.summarise(table.reco[table.passes_reco], table.weight[table.passes_reco])
            yield table[table.held_out], replace(self._fitter.fit(moments), vector=self.networks.scaled(moments.six))

    def stored(self) -> tuple[Json, Parts]:
        header = {"shape": self.networks.shape, "regular": self.networks.regular.to_json(), "axes": self.binning.axes}
        prior = asdict(self.binning.truth_grid) | {"shapes": self.binning.shapes}
        parts = {"network": state_of(self.networks), "grid": asdict(self.binning.reco_grid), "prior": prior}
        return header | {
            "guide_suffices": self.guide_suffices,
            "sampler_steps": self.networks.posterior.diffusion.steps,
        }, parts
