"""The change of variables that makes each object's posterior nearly a unit Gaussian before diffusion."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhf_neural.unfold.transforms import asinh, sinh, soft_square

# The guide probes the first coordinate in LATENT_CELLS cells out to LATENT_REACH sigma, and the others at PROBE sigma.
LATENT_CELLS = 30
LATENT_REACH = 4.5
PROBE = 1.2


def _tail(x: Tensor) -> Tensor:
    return torch.special.erfc(x * 0.5**0.5) / 2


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
        u = sinh(self.tail[part] * asinh(scaled) - self.skew[part])
        return u, (self.tail[part] / self.width[part]).log() + ((1 + u * u) / (1 + scaled * scaled)).log() / 2

    def _kept(self) -> Tensor:
        return _tail(self._gaussian(self.floor, slice(1))[0].double())

    def latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """u, and each object's log density if u were a unit Gaussian (up to a constant)."""
        uncut, stretch = self._gaussian(x[:1], slice(1))
        kept = self._kept()
        first = -torch.special.ndtri((_tail(uncut.double()) / kept).detach().clamp(1e-9, 1 - 1e-7)).float()
        rest, stretches = self._gaussian(x[1:], slice(1, None), self.slope[1:] * first)
        density = torch.cat([stretch - soft_square(uncut) - kept.log().float(), stretches - soft_square(rest)])
        return torch.cat([first, rest]), density.sum((0, 2))

    def place(self, u: Tensor) -> Tensor:
        """The inverse of `latent`. All objects may share one row of u."""
        uncut = -torch.special.ndtri((_tail(u[:1].double()) * self._kept()).clamp_(1e-300, 1 - 1e-15)).float()
        turned = torch.cat([asinh(uncut) + self.skew[:1], asinh(u[1:]) + self.skew[1:]])
        return sinh(turned.div_(self.tail)).addcmul_(self.slope, u[:1]).mul_(self.width).add_(self.centre)

    def tilted(self, noise: Tensor, log_weight: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Steer unit Gaussian noise to where `log_weight` would be large, were the diffusion to change nothing.

        The first coordinate is reweighted on a grid, and the others to second order. Also returns the log of each
        draw's density over the Gaussian's, which the finished draw's weight divides by. So a poor guess costs only
        precision, and a good one leaves the weights nearly equal.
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
        others = shift + noise[1:] * precision.rsqrt()
        steered = along.gather(1, cell) + (others * others - noise[1:] * noise[1:]).sum(0) / 2
        return torch.cat([first[None], others]), steered
