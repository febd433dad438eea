"""The coordinates in which objects are unfolded, and the range that training covered."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.transforms import MASS_FLOOR, wrapped

MASSLESS = 1e-4
# A spread below this share of a coordinate's size is rounding, which a network must not be able to read.
ROUNDING = 1e-4
FREQUENCIES = (1.5, 3.0)


class Space(nn.Module):
    """One side's features. Coordinates are log x for kind "log", log(m / first + 0.01) for "mass", and else x."""

    def __init__(self, kinds: Sequence[str]) -> None:
        super().__init__()
        self.kinds = list(kinds)
        self.low, self.high = nn.Buffer(torch.zeros(len(kinds))), nn.Buffer(torch.zeros(len(kinds)))
        self.centre, self.width = nn.Buffer(torch.zeros(len(kinds))), nn.Buffer(torch.ones(len(kinds)))

    def learn(self, values: Tensor) -> Self:
        points = self.coordinates(values)
        rounding = ROUNDING * points.mean(0).abs() + 1e-12
        slack = rounding * (points.std(0) < rounding)
        self.low[:], self.high[:] = points.amin(0) - slack, points.amax(0) + slack
        self.centre[:], self.width[:] = points.mean(0), torch.where(slack > 0, 1, points.std(0))
        return self

    @property
    def open(self) -> list[int]:
        """The coordinates that are not periodic."""
        return [i for i, kind in enumerate(self.kinds) if kind != "angle"]

    def coordinates(self, values: Tensor) -> Tensor:
        columns = list(values.unbind(-1))
        for i, kind in enumerate(self.kinds):
            if kind == "log":
                columns[i] = columns[i].log()
            elif kind == "mass":
                columns[i] = (columns[i].clamp(min=0) / values[..., 0] + MASS_FLOOR).log()
        return torch.stack(columns, dim=-1)

    def points(self, values: Array) -> Array:
        """`coordinates`, for arrays."""
        return self.coordinates(torch.tensor(values, dtype=torch.float32)).numpy()

    def values(self, points: Tensor) -> Tensor:
        """The inverse of `coordinates`, kept inside the phase space. Only the first feature has no upper limit."""
        columns = list(points.unbind(-1))
        for i, (kind, low, high) in enumerate(zip(self.kinds, self.low, self.high, strict=True)):
            if kind == "angle":
                columns[i] = wrapped(columns[i]).clamp(-3.1415925, 3.1415925)
            elif kind == "mass":
                columns[i] = (columns[i].clamp(max=high).exp() - MASS_FLOOR).clamp(min=0) * columns[0]
            else:
                # Reflection leaves no spike at the edge, as clipping would.
                inside = low + (columns[i] - low).abs()
                inside = inside if i == 0 else (high - (high - inside).abs()).clamp(low, high)
                columns[i] = inside.exp() * (1 + 5e-7) if kind == "log" else inside
        return torch.stack(columns, dim=-1)

    def difference(self, a: Tensor, b: Tensor) -> Tensor:
        gap = a - b
        return torch.stack(
            [wrapped(g) if k == "angle" else g for g, k in zip(gap.unbind(-1), self.kinds, strict=True)], -1
        )

    def outside(self, points: Tensor) -> Tensor:
        return ((points < self.low) | (points > self.high))[..., self.open].any(-1)

    def massless(self, points: Tensor) -> Tensor:
        masses = torch.tensor([kind == "mass" for kind in self.kinds], device=points.device)
        return masses & (points.exp() < MASS_FLOOR + MASSLESS)

    def inputs(self, points: Tensor) -> Tensor:
        """What a network reads. Beyond the training range it reads the edge, so it never extrapolates."""
        scaled = ((points.clamp(self.low, self.high) - self.centre) / self.width)[..., self.open]
        angles = points[..., [i for i, kind in enumerate(self.kinds) if kind == "angle"]]
        flags = self.massless(points)[..., [i for i, kind in enumerate(self.kinds) if kind == "mass"]]
        waves = torch.cat([scaled * frequency for frequency in FREQUENCIES], dim=-1)
        return torch.cat([scaled, waves.sin() / 2, waves.cos() / 2, angles.sin() / 4, angles.cos() / 4, flags], dim=-1)

    @property
    def size(self) -> int:
        return self.inputs(self.centre).shape[-1]
