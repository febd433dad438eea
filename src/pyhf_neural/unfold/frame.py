"""The change of variables that makes each object's posterior nearly a unit Gaussian before diffusion."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LATENT_CELLS = 30
LATENT_REACH = 4.5
PROBE = 1.2


def _tail(x: Tensor) -> Tensor:
    return torch.special.erfc(x * 0.5**0.5) / 2


def _asinh(x: Tensor) -> Tensor:
    # torch.asinh has no vectorised kernel, but only it has the right gradient at 0.
    return x.asinh() if x.requires_grad else x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _sinh(x: Tensor) -> Tensor:
    growth = x.exp()
    return (growth - 1 / growth) / 2


class Frame(NamedTuple):
    """Each coordinate x maps to u = sinh(tail * asinh((x - centre) / width) - skew), a sinh-arcsinh transform.

    The first is also cut off at `floor`, so a threshold holds by construction. The others' centres move
    with the first u, by `slope` widths. Fields are (features, objects, 1), and points (features, objects, draws):
    with the short axis first, torch's elementwise kernels are several times faster.
    """

    centre: Tensor
    width: Tensor
    skew: Tensor
    tail: Tensor
    slope: Tensor
    floor: Tensor

    def _gaussian(self, x: Tensor, part: slice, shift: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        scaled = (x - self.centre[part]) / self.width[part] - shift
        u = _sinh(self.tail[part] * _asinh(scaled) - self.skew[part])
        return u, (self.tail[part] / self.width[part]).log() + ((1 + u * u) / (1 + scaled * scaled)).log() / 2

    def _kept(self) -> Tensor:
        return _tail(self._gaussian(self.floor, slice(1))[0].double())

    def latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """u, and each object's log density if u were a unit Gaussian (up to a constant)."""
        uncut, stretch = self._gaussian(x[:1], slice(1))
        kept = self._kept()
        first = -torch.special.ndtri((_tail(uncut.double()) / kept).detach().clamp(1e-9, 1 - 1e-7)).float()
        rest, stretches = self._gaussian(x[1:], slice(1, None), self.slope[1:] * first)
        density = torch.cat([stretch - _soft_square(uncut) - kept.log().float(), stretches - _soft_square(rest)])
        return torch.cat([first, rest]), density.sum((0, 2))

    def place(self, u: Tensor) -> Tensor:
        """The inverse of `latent`. All objects may share one row of u."""
        uncut = -torch.special.ndtri((_tail(u[:1].double()) * self._kept()).clamp_(1e-300, 1 - 1e-15)).float()
        turned = torch.cat([_asinh(uncut) + self.skew[:1], _asinh(u[1:]) + self.skew[1:]])
        return _sinh(turned.div_(self.tail)).addcmul_(self.slope, u[:1]).mul_(self.width).add_(self.centre)

    def tilted(self, noise: Tensor, log_weight: Callable[[Tensor], Tensor]) -> Tensor:
        """Turn unit Gaussian noise into draws of u from the posterior under a prior reweighted by `log_weight`.

        By Bayes' theorem that posterior is the trained one times the weight. The first coordinate, which
        carries peaks and edges, is reweighted on a grid; the others, to second order.
        """
        size = len(noise)
        edges = torch.linspace(-LATENT_REACH, LATENT_REACH, LATENT_CELLS + 1, device=noise.device)
        axes = torch.eye(size, device=noise.device)
        nodes = [(edges[1:] + edges[:-1]) / 2 * axes[:, :1], 0 * axes[:, :1], PROBE * axes[:, 1:], -PROBE * axes[:, 1:]]
        weights = log_weight(self.place(torch.cat(nodes, dim=1)[:, None]))
        along, middle, up, down = weights.split([LATENT_CELLS, 1, size - 1, size - 1], dim=1)

        below = _tail(-edges)
        mass = below.diff()
        tilted = torch.softmax(along + mass.log(), dim=1)
        cumulative, uniform = tilted.cumsum(1), _tail(-noise[0]).contiguous()
        cell = torch.searchsorted(cumulative, uniform).clamp(max=LATENT_CELLS - 1)
        rest = ((cumulative.gather(1, cell) - uniform) / tilted.gather(1, cell).clamp(min=1e-20)).clamp(0, 1)
        first = torch.special.ndtri(below.take(cell + 1) - rest * mass.take(cell))

        precision = (1 - (up + down - 2 * middle) / PROBE**2).clamp(0.5, 4).T[..., None]
        shift = ((up - down).T[..., None] / (2 * PROBE) / precision).clamp(-3, 3)
        return torch.cat([first[None], shift + noise[1:] * precision.rsqrt()])


def _soft_square(u: Tensor) -> Tensor:
    """u^2 / 2, but logarithmic far out, so that a mismatched pair or a negative weight can't dominate the loss."""
    return torch.where(u.abs() < 12, u * u / 2, 72 + 144 * (u.abs().clamp(min=12) / 12).log())
