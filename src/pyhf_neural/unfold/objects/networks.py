"""The two posterior networks: the default, and the one of arXiv:2406.01507."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu, softplus

from pyhf_neural.config.unfolding import FOUR_VECTOR
from pyhf_neural.learning.training import batches, mlp, mute, train
from pyhf_neural.unfold.diffusion import Diffusion
from pyhf_neural.unfold.objects.frame import Frame
from pyhf_neural.unfold.objects.space import Space
from pyhf_neural.unfold.transforms import tail_weight

LogWeight = Callable[[Tensor], Tensor]
ROWS = 4096
# The sampler takes the fewest of these steps that put its draws within SAMPLER_ERROR widths of the last one's.
SAMPLER_STEPS, SAMPLER_ERROR, PROBES = (3, 6, 12, 24), 0.02, 2000
# A diffusion that moves draws by less than this many widths only polishes them. One that moves them further, as to make
# a second mode, has much more to learn, and is trained for longer.
SMALL_DISPLACEMENT = 0.25


class Examples(NamedTuple):
    truth: Tensor
    reco: Tensor
    moments: Tensor
    weight: Tensor


class ObjectPosterior(nn.Module):
    """P(truth | reco, moments). Both methods take features, not coordinates."""

    diffusion: Diffusion

    def __init__(self, truth: Space, reco: Space) -> None:
        super().__init__()
        self.truth, self.reco = truth, reco

    def learn(self, examples: Examples, steps: int | None, rng: torch.Generator) -> list[float]:
        raise NotImplementedError

    def draw(
        self, reco: Tensor, moments: Tensor, noise: Tensor, log_weight: LogWeight | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Truth coordinates, (objects, draws, features), from unit Gaussian `noise` of `noise_size` per draw, and
        the log of the factor by which the guide `log_weight` made each draw more likely."""
        raise NotImplementedError

    @property
    def noise_size(self) -> int:
        return len(self.truth.kinds)


class FramedPosterior(ObjectPosterior):
    """One network predicts each object's Frame. Diffusion in that frame then has little left to learn."""

    diffusion = Diffusion("velocity", steps=3)

    def __init__(self, truth: Space, reco: Space, moments: int, width: int) -> None:
        super().__init__(truth, reco)
        size, inputs = len(truth.kinds), reco.size + moments
        self.framer = mlp(inputs, width, width, width, 5 * size)
        self.context = mlp(inputs, 64, 64)
        self.state, self.time = nn.Linear(size, 64, bias=False), nn.Linear(2, 64, bias=False)
        self.hidden, self.out = nn.Linear(64, 64), nn.Linear(64, size)
        for last in (self.framer[-1], self.out):
            for parameter in last.parameters():
                nn.init.zeros_(parameter)
        for first in (self.framer[0], self.context[0]):
            mute(first, moments)
        self.residual = nn.Buffer(torch.zeros(4, size))

    def _frame(self, inputs: Tensor, points: Tensor) -> Frame:
        shift, spread, skew, tail, slope = self.framer(inputs).T.contiguous()[..., None].chunk(5)
        mean, scale = self.residual[:2, :, None, None]
        width = scale * (4 * (spread / 4).tanh()).exp()
        centre = points.T[..., None] + mean + scale * shift
        # A centre far below the threshold would leave no probability above it.
        lowest = self.truth.low[0] - 2 * width[:1]
        first = lowest + width[:1] * softplus((centre[:1] - lowest) / width[:1], beta=2)
        centre, slope = torch.cat([first, centre[1:]]), torch.cat([0 * first, slope[1:]])
        return Frame(centre, width, skew.tanh(), tail_weight(tail), slope, self.truth.low[0])

    def _velocity(self, context: Tensor, x: Tensor, time: Tensor) -> Tensor:
        angle = time * (torch.pi / 2)
        hidden = self.state(x).add_(context + self.time(torch.cat([angle.cos(), angle.sin()], dim=-1)))
        reuse = not torch.is_grad_enabled()
        return self.out(silu(self.hidden(silu(hidden, inplace=reuse)), inplace=reuse))

    def learn(self, examples: Examples, steps: int | None, rng: torch.Generator) -> list[float]:
        truth, reco, moments, weight = examples
        points, target = self.reco.coordinates(reco), self.truth.coordinates(truth)
        # A mass of exactly 0 is a spike, which no density fits. Spread it below zero, where decoding clips.
        target = (
            target
            - 0.1 * self.truth.massless(target) * torch.randn(target.shape, generator=rng, device=target.device).abs()
        )
        gap = self.truth.difference(target, points)
        self.residual[:] = torch.stack([gap.mean(0), gap.std(0).clamp(min=1e-6), gap.amin(0), gap.amax(0)])
        target, inputs = (points + gap)[:, None], torch.cat([self.reco.inputs(points), moments], dim=1)
        batch = min(4096, max(512, len(truth) // 50))
        epochs = 90 if moments.shape[1] else 40
        chosen, steps = bool(steps), steps or min(8000, max(600, epochs * len(truth) // batch))

        draw = batches(rng, batch, inputs, points, target, weight)

        def frame_loss() -> Tensor:
            inputs, points, target, weight = draw()
            return -(weight * self._frame(inputs, points).latent(_planar(target))[1]).mean()

        train(self.framer, frame_loss, steps=steps, rate=5e-3, decay=0.02, label="Training the frame")
        parts = zip(inputs.split(ROWS), points.split(ROWS), target.split(ROWS), strict=True)
        latent = torch.cat([self._frame(a, b).latent(_planar(c))[0].permute(1, 2, 0) for a, b, c in parts]).clamp(-6, 6)
        draw_latent = batches(rng, batch, inputs, latent, weight)

        def diffusion_loss() -> Tensor:
            inputs, latent, weight = draw_latent()
            return (
                weight * self.diffusion.loss(partial(self._velocity, self.context(inputs)[:, None]), latent, rng)
            ).mean()

        denoiser = nn.ModuleList([self.context, self.state, self.time, self.hidden, self.out])
        curve = train(denoiser, diffusion_loss, steps=steps, rate=5e-3, decay=0.02, label="Training the diffusion")
        some = slice(None, None, max(1, len(reco) // PROBES))
        noise = torch.randn(latent[some].shape, generator=rng, device=reco.device)
        moved = self.settle_sampler(reco[some], moments[some], noise)
        if moved > SMALL_DISPLACEMENT and not chosen:
            train(denoiser, diffusion_loss, steps=3 * steps, rate=1e-2, decay=0.02, label="Training the diffusion")
            self.settle_sampler(reco[some], moments[some], noise)
        return curve

    def draw(
        self, reco: Tensor, moments: Tensor, noise: Tensor, log_weight: LogWeight | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        points = self.reco.coordinates(reco)
        inputs = torch.cat([self.reco.inputs(points), moments], dim=1)
        frame, context = self._frame(inputs, points), self.context(inputs)[:, None]
        steered = torch.zeros_like(noise[..., 0])
        if log_weight is not None:
            noise, steered = frame.tilted(_planar(noise), log_weight)
            noise = noise.permute(1, 2, 0).contiguous()
        rows = len(noise) if noise.is_cuda else ROWS // noise.shape[1]
        parts = zip(context.split(max(rows, 1)), noise.split(max(rows, 1)), strict=True)
        latent = torch.cat([self.diffusion.sample(partial(self._velocity, c), x, rng) for c, x in parts])
        _, scale, lowest, highest = self.residual
        limits = ((points + limit).T[..., None] for limit in (lowest - 3 * scale, highest + 3 * scale))
        return frame.place(_planar(latent)).clamp_(*limits).permute(1, 2, 0), steered

    def settle_sampler(self, reco: Tensor, moments: Tensor, noise: Tensor) -> float:
        """Take as many steps as these objects' posteriors need: one with two modes needs more than a single bump.

        Returns the root mean square distance that the diffusion moves the first coordinate, in the posterior's widths.
        """
        context = self.context(torch.cat([self.reco.inputs(self.reco.coordinates(reco)), moments], dim=1))[:, None]
        velocity, rng = partial(self._velocity, context), torch.Generator(noise.device)
        exact = Diffusion("velocity", SAMPLER_STEPS[-1]).sample(velocity, noise, rng)
        for steps in SAMPLER_STEPS:
            self.diffusion = Diffusion("velocity", steps)
            if (self.diffusion.sample(velocity, noise, rng) - exact).square().mean().sqrt() < SAMPLER_ERROR:
                break
        return (exact - noise)[..., 0].square().mean().sqrt().item()


def _planar(points: Tensor) -> Tensor:
    return points.permute(2, 0, 1).contiguous()


class PaperPosterior(ObjectPosterior):
    """As published: noise prediction on [pT, eta, phi, E, px, py, pz] with the moments appended, in 500 steps.

    The user's own features take the place of that vector, standardised.
    """

    diffusion = Diffusion("noise", steps=500)

    def __init__(self, truth: Space, reco: Space, moments: int) -> None:
        super().__init__(truth, reco)
        self.four_vector = truth.kinds == list(FOUR_VECTOR.values())
        size = self.noise_size
        self.first, self.time = nn.Linear(2 * size + moments, 256), nn.Embedding(self.diffusion.steps, 256)
        nn.init.normal_(self.time.weight, std=0.1)
        mute(self.first, moments)
        self.wide = nn.ModuleList([nn.Linear(256, 512), *(nn.Linear(512, 512) for _ in range(3))])
        self.narrow, self.out = nn.Linear(512, 256), nn.Linear(256, size)
        self.scale = nn.Buffer(torch.tensor([1000, 4.4, 3.5, 4000, 1000, 1000, 4000]), persistent=False)

    @property
    def noise_size(self) -> int:
        return 7 if self.four_vector else len(self.truth.kinds)

    def _vector(self, values: Tensor, space: Space) -> Tensor:
        if not self.four_vector:
            return ((space.coordinates(values) - space.centre) / space.width)[:, None]
        pt, eta, phi, mass = values.unbind(-1)
        parts = [pt, eta, phi, torch.hypot(pt * eta.cosh(), mass), pt * phi.cos(), pt * phi.sin(), pt * eta.sinh()]
        return (torch.stack(parts, dim=-1) / self.scale)[:, None]

    def _noise(self, condition: Tensor, x: Tensor, time: Tensor) -> Tensor:
        inputs = torch.cat([x, condition.expand(-1, x.shape[1], -1)], dim=-1)
        first = gelu(self.first(inputs)) + self.time((time[..., 0] * self.diffusion.steps).long())
        hidden = gelu(self.wide[0](first))
        for layer in self.wide[1:]:
            hidden = hidden + gelu(layer(hidden))
        return self.out(first + gelu(self.narrow(hidden)))

    def learn(self, examples: Examples, steps: int | None, rng: torch.Generator) -> list[float]:
        truth, reco, moments, weight = examples
        condition = torch.cat([self._vector(reco, self.reco), moments[:, None]], dim=-1)
        draw = batches(rng, 2048, self._vector(truth, self.truth), condition, weight)

        def loss() -> Tensor:
            clean, condition, weight = draw()
            return (weight * self.diffusion.loss(partial(self._noise, condition), clean, rng)).mean()

        return train(
            self,
            loss,
            steps=steps or 500_000,
            rate=3e-4,
            schedule=lambda done: 1 - done,
            label="Training the diffusion",
        )

    def draw(
        self, reco: Tensor, moments: Tensor, noise: Tensor, log_weight: LogWeight | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        condition = torch.cat([self._vector(reco, self.reco), moments[:, None]], dim=-1)
        x = self.diffusion.sample(partial(self._noise, condition), noise, rng)
        unguided = torch.zeros_like(x[..., 0])
        if not self.four_vector:
            return self.truth.centre + self.truth.width * x, unguided
        pt, eta, phi, energy = (x * self.scale)[..., :4].unbind(-1)
        pt = pt.clamp(min=self.truth.low[0].exp())
        mass = (energy**2 - (pt * eta.clamp(-10, 10).cosh()) ** 2).clamp(min=0).sqrt()
        return self.truth.coordinates(torch.stack([pt, eta, phi, mass], dim=-1)), unguided
