"""Denoising diffusion, for both presets: x_t = cos(a) x_0 + sin(a) e, with the angle a rising from 0 towards pi/2."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Diffusion:
    """A denoiser takes x_t and the time, a fraction in [0, 1].

    "noise" is DDPM (arXiv:2006.11239): it predicts e on a linear schedule of beta, and samples ancestrally.
    "velocity" (arXiv:2202.00512) predicts dx_t/da with a linear in time, and integrates that by the midpoint rule.
    """

    predicts: Literal["noise", "velocity"]
    steps: int

    @property
    def betas(self) -> Tensor:
        return torch.linspace(1e-4, 0.02, self.steps, dtype=torch.float64)

    def loss(self, denoiser: Denoiser, clean: Tensor, generator: torch.Generator) -> Tensor:
        """The squared error for each object of `clean`, which is (objects, 1, features)."""
        time = torch.rand(len(clean), 1, 1, generator=generator, device=clean.device)
        noise = torch.randn(clean.shape, generator=generator, device=clean.device)
        if self.predicts == "noise":
            step = (time * self.steps).long().clamp(max=self.steps - 1)
            angle = (1 - self.betas).cumprod(0).sqrt().acos().to(clean)[step]
            time, target = (step + 0.5) / self.steps, noise
        else:
            # Opposite noises cancel most of the gradient's variance.
            angle, noise = time * math.pi / 2, torch.cat([noise, -noise], dim=1)
            target = angle.cos() * noise - angle.sin() * clean
        return (denoiser(angle.cos() * clean + angle.sin() * noise, time) - target).square().mean((1, 2))

    def sample(self, denoiser: Denoiser, x: Tensor, generator: torch.Generator) -> Tensor:
        """Take pure noise back to the data."""

        def at(time: float) -> Tensor:
            return x.new_full((1, 1, 1), time / self.steps)

        if self.predicts == "velocity":
            size = math.pi / 2 / self.steps
            for step in range(self.steps, 0, -1):
                half = x.add(denoiser(x, at(step)), alpha=-size / 2)
                x = x.add(denoiser(half, at(step - 0.5)), alpha=-size)
            return x
        betas, kept = self.betas.tolist(), (1 - self.betas).cumprod(0).tolist()
        for step in reversed(range(self.steps)):
            x = (x - betas[step] / math.sqrt(1 - kept[step]) * denoiser(x, at(step + 0.5))) / math.sqrt(1 - betas[step])
            if step:
                x = x + math.sqrt(betas[step]) * torch.randn(x.shape, generator=generator, device=x.device)
        return x
