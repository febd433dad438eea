"""A trained unfolding model, on arrays: conditioning, drawing, and the corrections for fakes and misses."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.learning.training import across_cores
from pyhf_neural.unfold.corrections import Odds, gain, purity
from pyhf_neural.unfold.moments import Grid, Moments
from pyhf_neural.unfold.networks import FramedPosterior, PaperPosterior
from pyhf_neural.unfold.prior import Prior, PriorFitter
from pyhf_neural.unfold.space import Space

FEWEST_FOR_SIX = 1000
BLOCK_DRAWS, BLOCK_OBJECTS = 32_768, 4096


@dataclass(frozen=True)
class Conditioning:
    """A data set's moments, as the model uses them, and what makes the data unlike the training, if anything."""

    moments: Moments
    vector: Array
    prior: Prior | None
    concerns: tuple[str, ...] = ()


class Draws(NamedTuple):
    """`values` is (objects, draws, features). An object is real with probability `purity`, and each of its
    draws stands for `gain` true objects."""

    values: Array
    purity: Array
    gain: Array

    @property
    def weights(self) -> Array:
        return self.purity[:, None] * self.gain / self.values.shape[1]


def uniforms(keys: Array, count: int, seed: int) -> Array:
    """Random numbers in (0, 1) that depend only on key, position and seed, so chunking changes nothing (SplitMix64)."""

    def mix(x: Array) -> Array:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x ^= x >> np.uint64(shift)
            x *= np.uint64(factor)
        return x ^ (x >> np.uint64(31))

    stream = mix(keys.astype(np.uint64) + mix(np.array([seed + 1], dtype=np.uint64)))
    bits = mix(stream[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return ((bits >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23


class Model(nn.Module):
    def __init__(self, settings: UnfolderSettings, *, width: int, fakes: bool, misses: bool, mixed: int) -> None:
        super().__init__()
        self.settings = settings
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
        self.grid: Grid
        self.fitter: PriorFitter

    def tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.six_centre.device)

    def points(self, space: Space, values: Array) -> Array:
        return space.coordinates(self.tensor(values)).cpu().numpy()

    def moments(self, values: Array, weight: Array) -> Moments:
        return Moments.of(values, weight, self.reco, self.grid)

    def vector(self, moments: Moments, shares: Array) -> Array:
        """What the networks are told about the data set."""
        if self.settings.conditioning != "six":
            return shares[: self.shape["mixed"]]
        return ((self.tensor(moments.six) - self.six_centre) / self.six_width).cpu().numpy()

    def condition(self, moments: Moments) -> Conditioning:
        name, concerns = next(iter(self.settings.kinds)), []
        if moments.powers[0] <= 0:
            raise UserError("The weights, less any background, don't add up to a positive number.")
        if moments.outside > 0.5:
            raise UserError(
                f"{moments.outside:.0%} of the objects lie outside the training range. Their mean {name} is "
                f"{moments.six[0]:.4g}, and the training's {self.six_centre[0]:.4g}. Is one of them in MeV?"
            )
        if self.settings.conditioning == "six" and moments.effective < FEWEST_FOR_SIX:
            raise UserError(f"Six moments need {FEWEST_FOR_SIX} objects or more, not {moments.effective:.0f}.")
        if moments.outside > 0.01:
            concerns.append(f"{moments.outside:.1%} of the objects lie outside the training range.")
        prior = self.fitter.fit(moments)
        vector = self.vector(moments, prior.shares)
        if prior.chi2 > 2 * prior.ndf + 6 * np.sqrt(prior.ndf):
            concerns.append(
                f"No truth spectrum gives these reco spectra with the training's detector (chi2/ndf "
                f"{prior.chi2:.0f}/{prior.ndf:.0f}). The detector or the selection may differ from the training's."
            )
        if (abs(vector) > 4).any():
            concerns.append("The six moments lie far from those of every training process.")
        return Conditioning(
            moments, vector, prior if self.settings.conditioning == "spectrum" else None, tuple(concerns)
        )

    def draw(self, values: Array, keys: Array, conditioning: Conditioning, draws: int, seed: int) -> Draws:
        size, vectors = (
            self.posterior.noise_size,
            np.broadcast_to(conditioning.vector, (len(values), conditioning.vector.shape[-1])),
        )
        log_weight = conditioning.prior.log_weight if conditioning.prior else None

        def block(rows: slice) -> Draws:
            reco, vector = self.tensor(values[rows]), self.tensor(vectors[rows].copy())
            noise = torch.erfinv(2 * self.tensor(uniforms(keys[rows], draws * size, seed)) - 1) * 2**0.5
            rng = torch.Generator(reco.device).manual_seed(hash((seed, *keys[rows][:1].tolist())))
            truth = self.truth.values(
                self.posterior.draw(reco, vector, noise.view(len(reco), draws, size), log_weight, rng)
            )
            parts = truth, purity(self.fakes, reco, vector), gain(self.misses, truth, vector[:, None])
            return Draws(*(part.cpu().numpy() for part in parts))

        # Blocks of about equal size, and at least two, so that no core idles.
        count = max(2, -(-len(values) // min(BLOCK_OBJECTS, max(1, BLOCK_DRAWS // draws))))
        step = max(1, -(-len(values) // count))
        parts = across_cores(block, [slice(start, start + step) for start in range(0, max(len(values), 1), step)])
        return Draws(*(np.concatenate(part) for part in zip(*parts, strict=True)))

    def arrays(self) -> dict[str, dict[str, Array]]:
        return {"grid": asdict(self.grid), "prior": self.fitter.arrays()}

    def restore_arrays(self, parts: dict[str, dict[str, Array]]) -> None:
        self.grid, self.fitter = Grid(**parts["grid"]), PriorFitter.from_arrays(parts["prior"], self.truth.open)
