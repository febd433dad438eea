"""Elementwise functions that both posteriors use to make a residual nearly Gaussian."""

import torch
from torch import Tensor

# Beyond this many standard deviations, a residual's cost grows only with its logarithm.
QUADRATIC_REACH = 12
# A mass is unfolded as log(mass / pT + MASS_FLOOR), which stays finite for a massless object.
MASS_FLOOR = 0.01


def asinh(x: Tensor) -> Tensor:
    # torch.asinh has no vectorised kernel, but only it has the right gradient at 0.
    return x.asinh() if x.requires_grad else x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def sinh(x: Tensor) -> Tensor:
    growth = x.exp()
    return (growth - 1 / growth) / 2


def wrapped(angle: Tensor) -> Tensor:
    return angle - 2 * torch.pi * torch.round(angle / (2 * torch.pi))


def soft_square(u: Tensor) -> Tensor:
    """u^2 / 2, but logarithmic far out, so that a mismatched pair or a negative weight can't dominate the loss."""
    far = QUADRATIC_REACH**2 * (0.5 + (u.abs().clamp(min=QUADRATIC_REACH) / QUADRATIC_REACH).log())
    return torch.where(u.abs() < QUADRATIC_REACH, u * u / 2, far)


def tail_weight(raw: Tensor) -> Tensor:
    """A network's output as the tail of a sinh-arcsinh distribution: 1, a Gaussian's, at 0, and from 1/3 to 5/3."""
    return (0.8 * (raw + 0.4).tanh() - 0.3).exp()
