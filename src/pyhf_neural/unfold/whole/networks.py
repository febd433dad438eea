"""The two networks of the whole-event posterior. Both pass messages between all pairs of an event's tokens.

Tensors are (tokens, events, ...), for events with equally many tokens, so nothing is padded or masked.
"""

from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, one_hot, silu

from pyhf_neural.learning.training import mlp
from pyhf_neural.unfold.transforms import asinh, sinh, soft_square, tail_weight, wrapped

# A pair's log mass and its dR each index a table, which is a sum of waves and so stays smooth.
TABLE_ROWS, TABLE_WAVES = 192, 32
LOG_MASS_RANGE, LARGEST_DISTANCE = (-2.5, 3.5), 5.0
# Sums over an event's tokens are divided by this, to be of order one.
TYPICAL_COUNT = 4.0


@cache
def _pairs(count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's two tokens, and the (pairs, tokens) matrix that has a 1 for both."""
    first, second = torch.triu_indices(count, count, 1, device=device)
    return first, second, (one_hot(first, count) + one_hot(second, count)).float()


class Geometry(NamedTuple):
    """`rows` are each pair's two places in the tables. `balance` is the event's summed transverse momentum, along
    and across each token."""

    members: Tensor
    rows: tuple[Tensor, Tensor]
    balance: Tensor

    @classmethod
    def of(cls, vectors: tuple[Tensor, ...], spatial: Tensor, pair_kind: Tensor) -> Self:
        """From pT, eta, phi and mass, with momenta in the typical unit. A pair with MET has its transverse mass."""
        pt, eta, phi, mass = vectors
        i, j, members = _pairs(len(pt), pt.device)
        cos, sin, pz = phi.cos(), phi.sin(), pt * sinh(eta)
        squared = mass * mass
        energy, both = (pt * pt + pz * pz + squared).sqrt(), spatial[i] & spatial[j]
        turn, product = wrapped(phi[i] - phi[j]), pt[i] * pt[j]
        along_beam = torch.where(both, energy[i] * energy[j] - pz[i] * pz[j] + (squared[i] + squared[j]) / 2, product)
        log_mass = (2 * (along_beam - product * turn.cos())).clamp_(min=1e-6).log_() / 2
        distance = (turn * turn + both * (eta[i] - eta[j]).square()).sqrt_()
        low, high = LOG_MASS_RANGE
        first, second = (
            (share * TABLE_ROWS).clamp_(0, TABLE_ROWS - 1).long() + pair_kind
            for share in ((log_mass - low) / (high - low), distance / LARGEST_DISTANCE)
        )
        x, y = (pt * cos).sum(0), (pt * sin).sum(0)
        return cls(members, (first, second), torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1))


def pair_kinds(kind: Tensor, kinds: int) -> Tensor:
    """The first row of each pair's own tables."""
    i, j, _ = _pairs(len(kind), kind.device)
    low, high = torch.minimum(kind[i], kind[j]), torch.maximum(kind[i], kind[j])
    return (low + high * (high + 1) // 2) * TABLE_ROWS


class Exchange(nn.Module):
    """x_i += f(x_i, sum_j g(x_i + x_j, mass_ij, dR_ij), sum_j x_j)."""

    def __init__(self, width: int, pair_width: int, kinds: int) -> None:
        super().__init__()
        wave = torch.arange(TABLE_WAVES)
        waves = (torch.pi * wave * torch.linspace(0, 1, TABLE_ROWS)[:, None]).cos() * 4 / (4 + wave)
        self.waves = nn.Buffer(waves, persistent=False)
        self.tables = nn.Parameter(0.1 * torch.randn(2, kinds * (kinds + 1) // 2, TABLE_WAVES, pair_width))
        self.send, self.receive = nn.Linear(width, pair_width, bias=False), nn.Linear(pair_width, width, bias=False)
        self.own, self.pooled, self.out = nn.Linear(width, width), mlp(width, width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        reuse, (count, events, _) = not torch.is_grad_enabled(), x.shape
        by_mass, by_distance = map(embedding, geometry.rows, (self.waves @ self.tables).flatten(1, 2))
        pairs = by_mass.add_(by_distance).flatten(1).addmm_(geometry.members, self.send(x).flatten(1))
        messages = (geometry.members.T / TYPICAL_COUNT @ silu(pairs, inplace=reuse)).view(count * events, -1)
        hidden = self.own(x.flatten(0, 1)).addmm_(messages, self.receive.weight.T).view(x.shape)
        hidden += self.pooled(x.sum(0) / TYPICAL_COUNT)
        return self.out(silu(hidden, inplace=reuse)).add_(x)


class PerKind(nn.Module):
    """A linear layer with its own weights for each kind of token."""

    def __init__(self, inputs: int, outputs: int, kinds: int) -> None:
        super().__init__()
        self.kinds, self.linear = kinds, nn.Linear(inputs, kinds * outputs)

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        every = self.linear(x).unflatten(-1, (self.kinds, -1))
        return every.gather(-2, kind[..., None, None].expand(*kind.shape, 1, every.shape[-1]))[..., 0, :]


class Marginals(NamedTuple):
    """A residual r maps to u = sinh(tail * asinh((r - centre) / width) - skew).

    This is the sinh-arcsinh distribution of Jones and Pewsey, Biometrika 96, 761.
    """

    centre: Tensor
    width: Tensor
    skew: Tensor
    tail: Tensor

    @classmethod
    def of(cls, raw: Tensor, mean: Tensor, scale: Tensor) -> Self:
        shift, spread, skew, tail = raw.chunk(4, dim=-1)
        return cls(mean + scale * shift, scale * (5 * (spread / 5).tanh()).exp(), skew.tanh(), tail_weight(tail))

    def latent(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """u, and the residual's log density if u is a unit Gaussian, up to a constant."""
        scaled = (residual - self.centre) / self.width
        u = sinh(self.tail * asinh(scaled) - self.skew)
        return u, (self.tail / self.width).log() + ((1 + u * u) / (1 + scaled * scaled)).log() / 2 - soft_square(u)

    def place(self, u: Tensor) -> Tensor:
        return sinh((asinh(u) + self.skew) / self.tail) * self.width + self.centre


class Encoder(nn.Module):
    """From the reco tokens to a state for each token and spare, the odds that it has a truth, and its Marginals."""

    def __init__(self, inputs: int, size: int, kinds: int, spares: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.mix = PerKind(inputs + 2, width, kinds), nn.Linear(width, width)
        self.blocks = nn.ModuleList(Exchange(width, width // 2, kinds) for _ in range(depth))
        self.spare = nn.Parameter(torch.randn(spares, 1, width) / 2)
        self.last, self.norm = mlp(width, 2 * width, width), nn.LayerNorm(width)
        self.head = PerKind(width, 1 + 4 * size, 2 * kinds)
        nn.init.zeros_(self.head.linear.weight)
        nn.init.zeros_(self.head.linear.bias)

    def forward(self, inputs: Tensor, geometry: Geometry, kind: Tensor, role: Tensor) -> tuple[Tensor, Tensor]:
        """`role` is the kind, for the tokens and then the spares, with the spares' counted apart."""
        x = self.mix(silu(self.embed(torch.cat([inputs, asinh(2 * geometry.balance)], dim=-1), kind)))
        for block in self.blocks:
            x = block(x, geometry)
        # The last token is the event's own.
        x = torch.cat([x, x[-1] + self.spare])
        state = self.norm(x + self.last(x))
        return state, self.head(state, role)


class Denoiser(nn.Module):
    """The diffusion's velocity for all of an event's residuals at once.

    It sees the masses, distances and momentum balance of the event that the noisy residuals describe.
    """

    def __init__(self, state: int, size: int, kinds: int, width: int, depth: int) -> None:
        super().__init__()
        self.context = mlp(state + 4 * size + 2 * kinds, 2 * width, width)
        self.read, self.time = nn.Linear(size + 5, width, bias=False), mlp(2, width, width)
        self.blocks = nn.ModuleList(Exchange(width, width // 3, kinds) for _ in range(depth))
        self.out = nn.Linear(width, 3 * size)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, context: Tensor, u: Tensor, pt: Tensor, geometry: Geometry, time: Tensor) -> Tensor:
        angle, near = time * (torch.pi / 2), geometry.balance / (geometry.balance.square().sum(-1, True) + 0.04).sqrt()
        x = self.read(torch.cat([u, near, geometry.balance.tanh(), pt.log1p()[..., None]], dim=-1))
        x = x.add_(context).add_(self.time(torch.cat([angle.cos(), angle.sin()], dim=-1)))
        for block in self.blocks:
            x = block(x, geometry)
        # Momentum balance pulls each residual in proportion to the imbalance, so that product is built in.
        plain, along, across = self.out(x).chunk(3, dim=-1)
        return plain + along * near[..., :1] + across * near[..., 1:]
