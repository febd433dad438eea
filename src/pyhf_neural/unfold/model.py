"""A trained unfolding model, on arrays: conditioning, drawing, and the corrections for fakes and misses."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError
from pyhf_neural.learning.training import across_cores, device, mlp, seeded, train
from pyhf_neural.unfold.moments import Grid, Moments
from pyhf_neural.unfold.networks import FramedPosterior, PaperPosterior, batches
from pyhf_neural.unfold.pairs import Pairs
from pyhf_neural.unfold.prior import Prior, PriorFitter
from pyhf_neural.unfold.space import Space

FEWEST_PAIRS = 1000
FEWEST_FOR_SIX = 1000
LEAST_EFFICIENCY = 0.05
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
    draws would have been seen with probability `efficiency`."""

    values: Array
    purity: Array
    efficiency: Array

    @property
    def weights(self) -> Array:
        return self.purity[:, None] / (self.efficiency * self.values.shape[1])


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
    def __init__(self, settings: UnfolderSettings, *, width: int, fakes: bool, misses: bool) -> None:
        super().__init__()
        self.settings = settings
        self.shape: Json = {"width": width, "fakes": fakes, "misses": misses}
        kinds = list(settings.kinds.values())
        self.truth, self.reco = Space(kinds), Space(kinds)
        moments = 6 if settings.conditioning == "six" else 0
        self.posterior = (
            PaperPosterior(self.truth, self.reco, moments)
            if settings.preset == "paper"
            else FramedPosterior(self.truth, self.reco, moments, width)
        )
        self.purity = mlp(self.reco.size, 48, 48, 1) if fakes else None
        self.efficiency = mlp(self.truth.size, 48, 48, 1) if misses else None
        self.six_centre, self.six_width = nn.Buffer(torch.zeros(6)), nn.Buffer(torch.ones(6))
        self.grid: Grid
        self.fitter: PriorFitter

    def tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.six_centre.device)

    def points(self, space: Space, values: Array) -> Array:
        return space.coordinates(self.tensor(values)).cpu().numpy()

    def moments(self, values: Array, weight: Array) -> Moments:
        return Moments.of(values, weight, self.reco, self.grid)

    def six(self, moments: Moments) -> Array:
        if self.settings.conditioning != "six":
            return np.zeros(0)
        return ((self.tensor(moments.six) - self.six_centre) / self.six_width).cpu().numpy()

    def condition(self, moments: Moments) -> Conditioning:
        name, concerns = next(iter(self.settings.kinds)), []
        if moments.powers[0] <= 0:
            raise UserError("The weights, less any background, don't add up to a positive number.")
        if moments.outside > 0.5:
            raise UserError(
                f"{moments.outside:.0%} of the objects lie outside the training range. Their mean {name} is "
                f"{moments.six[0]:.4g}, and the training's {self.six_centre[0]:.4g}. Is one in MeV and the other in GeV?"
            )
        if self.settings.conditioning == "six" and moments.effective < FEWEST_FOR_SIX:
            raise UserError(f"Six moments need {FEWEST_FOR_SIX} objects or more, not {moments.effective:.0f}.")
        if moments.outside > 0.01:
            concerns.append(f"{moments.outside:.1%} of the objects lie outside the training range.")
        prior, vector = self.fitter.fit(moments), self.six(moments)
        if prior.chi2 > 2 * prior.ndf + 6 * np.sqrt(prior.ndf):
            concerns.append(
                f"No truth spectrum gives these reco spectra with the training's detector (chi2/ndf "
                f"{prior.chi2:.0f}/{prior.ndf:.0f}). The detector or the selection may differ from the training's."
            )
        if (abs(vector) > 4).any():
            concerns.append("The six moments lie far from those of every training process.")
        return Conditioning(moments, vector, prior if self.settings.conditioning == "spectrum" else None, tuple(concerns))

    def draw(self, values: Array, keys: Array, conditioning: Conditioning, draws: int, seed: int) -> Draws:
        size = self.posterior.noise_size
        log_weight = conditioning.prior.log_weight if conditioning.prior else None

        def block(rows: slice) -> Draws:
            reco = self.tensor(values[rows])
            noise = torch.erfinv(2 * self.tensor(uniforms(keys[rows], draws * size, seed)) - 1) * 2**0.5
            rng = torch.Generator(reco.device).manual_seed(hash((seed, *keys[rows][:1].tolist())))
            moments = self.tensor(conditioning.vector).expand(len(reco), -1)
            truth = self.truth.values(self.posterior.draw(reco, moments, noise.view(len(reco), draws, size), log_weight, rng))
            purity = _probability(self.purity, self.reco, reco)
            efficiency = _probability(self.efficiency, self.truth, truth).clamp(min=LEAST_EFFICIENCY)
            return Draws(*(part.cpu().numpy() for part in (truth, purity, efficiency)))

        # Blocks of about equal size, and at least two, so that no core idles.
        count = max(2, -(-len(values) // min(BLOCK_OBJECTS, max(1, BLOCK_DRAWS // draws))))
        step = max(1, -(-len(values) // count))
        parts = across_cores(block, [slice(start, start + step) for start in range(0, max(len(values), 1), step)])
        return Draws(*(np.concatenate(part) for part in zip(*parts, strict=True)))

    def arrays(self) -> dict[str, dict[str, Array]]:
        return {"grid": asdict(self.grid), "prior": self.fitter.arrays()}

    def restore_arrays(self, parts: dict[str, dict[str, Array]]) -> None:
        self.grid, self.fitter = Grid(**parts["grid"]), PriorFitter.from_arrays(parts["prior"], self.truth.open)


def _probability(network: nn.Module | None, space: Space, values: Tensor) -> Tensor:
    if network is None:
        return torch.ones_like(values[..., 0])
    return network(space.inputs(space.coordinates(values)))[..., 0].sigmoid()


def _learn_probability(network: nn.Module, inputs: Tensor, label: Tensor, weight: Tensor, rng: torch.Generator) -> None:
    draw = batches(rng, 2048, inputs, label, weight)

    def loss() -> Tensor:
        inputs, label, weight = draw()
        logit = network(inputs)[:, 0].clamp(-12, 12)
        return (weight * binary_cross_entropy_with_logits(logit, label, reduction="none")).mean()

    steps = min(8000, max(400, len(inputs) // 50))
    train(network, loss, steps=steps, rate=5e-3, decay=0.02, label="Training fakes and misses")


@torch.no_grad()
def learn_model(pairs: Pairs, settings: UnfolderSettings, seed: int) -> tuple[Model, Pairs, list[float]]:
    """The model, the pairs with a stand-in truth for each fake, and the diffusion's loss curve."""
    seen, real = ~pairs.miss, ~pairs.fake
    matched = pairs[seen & real]
    if len(matched) < FEWEST_PAIRS:
        raise UserError(
            f"Only {len(matched)} truth objects have a reco partner, and training needs {FEWEST_PAIRS}. "
            f"There are {pairs.fake.sum()} fakes and {pairs.miss.sum()} misses: check the matching."
        )
    with seeded(seed):
        width = 128 if len(matched) > 200_000 else 64 if len(matched) > 20_000 else 32
        model = Model(settings, width=width, fakes=not real.all(), misses=not seen.all()).to(device())
    tensor, rng = model.tensor, torch.Generator(device()).manual_seed(seed)
    model.truth.learn(tensor(pairs.truth[real]))
    model.reco.learn(tensor(pairs.reco[seen]))
    model.grid = Grid.learn(model.points(model.reco, pairs.reco[seen]))

    processes = [pairs[seen & (pairs.process == index)] for index in range(pairs.process.max() + 1)]
    moments = [model.moments(process.reco, process.weight) for process in processes]
    six = np.array([each.six for each in moments])
    model.six_centre[:], model.six_width[:] = tensor(six.mean(0)), tensor(np.maximum(six.std(0), 0.1 * abs(six).mean(0)))
    vectors = np.array([model.six(each) for each in moments])

    weight = tensor(matched.weight / matched.weight.mean())
    curve = model.posterior.learn(tensor(matched.truth), tensor(matched.reco), tensor(vectors[matched.process]), weight, settings.steps, rng)
    for network, space, values, rows, label in (
        (model.purity, model.reco, pairs.reco, seen, real),
        (model.efficiency, model.truth, pairs.truth, real, seen),
    ):
        if network is not None:
            inputs = space.inputs(space.coordinates(tensor(values[rows])))
            _learn_probability(network, inputs, tensor(label[rows]), tensor(pairs.weight[rows]), rng)

    # A fake stands where the model would put it, so that reweighting the prior scales it like its neighbours.
    truth = pairs.truth.copy()
    for index in np.unique(pairs.process[pairs.fake]):
        rows = np.flatnonzero(pairs.fake & (pairs.process == index))
        truth[rows] = model.draw(pairs.reco[rows], rows, Conditioning(moments[index], vectors[index], None), 1, seed).values[:, 0]
    points = model.points(model.truth, truth[seen]), model.points(model.reco, pairs.reco[seen])
    model.fitter = PriorFitter.learn(*points, pairs.weight[seen], model.grid, model.truth.open)
    return model, replace(pairs, truth=truth), curve
