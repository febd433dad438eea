"""The prior: the truth distribution of one data set, as a weight for each simulated row.

The posterior is trained under the simulation's own truth distribution. By Bayes' theorem, the data's posterior is that
one times w(truth), the ratio of the two distributions. w is fitted so that the reweighted simulation has the data's
reco distributions. This is the only place where the data's process enters.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.table import Simulation

# The reco match is poor when chi2 exceeds twice its degrees of freedom by this many times their root. An unseen
# process never matches exactly, so a plain p-value would complain about every large data set.
MISMATCH = 6.0
# The shares of the data outside the training's range that are worth a remark, and that are an error.
SOME_OUTSIDE, MOSTLY_OUTSIDE = 0.01, 0.5


@dataclass(frozen=True)
class Summary:
    """Sums over a data set's reco rows, which add up over chunks. Negative weights subtract a background.

    `total`, `squares` and `absolute` sum the weights, their squares and their sizes. `outside` sums the sizes for the
    rows beyond the training's range. Each model adds the moments that its prior is fitted to.
    """

    count: int
    total: float
    squares: float
    absolute: float
    outside: float

    @staticmethod
    def sums(weight: Array, outside: Array) -> tuple[int, float, float, float, float]:
        weight = weight.astype(float)
        return len(weight), weight.sum(), float(weight @ weight), abs(weight).sum(), abs(weight[outside]).sum()

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def effective(self) -> float:
        return self.total**2 / self.squares

    @property
    def share_outside(self) -> float:
        return self.outside / self.absolute


class Prior(ABC):
    """log w = phi(truth) . theta, with theta fitted to a Summary under a smoothness penalty.

    `chi2` and `ndf` compare the reweighted simulation's reco with the data.
    """

    summary: Summary
    chi2: float
    ndf: float

    @property
    @abstractmethod
    def weights(self) -> Array:
        """The weight of each row that the prior was fitted with. Over the reco rows, they add up to the data's."""

    @abstractmethod
    def factors(self, table: Simulation) -> Array:
        """What each row's own weight is multiplied by, on the scale of `weights`."""

    @abstractmethod
    def directions(self, table: Simulation) -> Array:
        """d log w / d theta, as (rows, parameters). They span the normalisation too."""

    @abstractmethod
    def influence(self, reco: Array) -> Array:
        """How theta moves when the data gain a row of weight 1, as (rows, parameters)."""

    @property
    @abstractmethod
    def open(self) -> Array:
        """The covariance of what the data leave to the penalty P: H^-1 P H^-1, for the fit's Hessian H."""

    def unexplained(self, changes: Sequence[Summary]) -> tuple[Array, Array] | None:
        """For each change of the data, given as signed rows on the data's scale: how far the fit's residual points
        along it, and the covariance of that. None for a prior that is free enough to absorb any smooth change."""
        return None

    @property
    def concerns(self) -> tuple[str, ...]:
        """What makes the data unlike the training, if anything."""
        found = []
        if self.summary.share_outside > SOME_OUTSIDE:
            found.append(f"{self.summary.share_outside:.1%} of the data lie outside the training range.")
        if self.chi2 > 2 * self.ndf + MISMATCH * np.sqrt(self.ndf):
            found.append(
                f"No truth spectrum gives these reco spectra with the training's detector (chi2/ndf "
                f"{self.chi2:.0f}/{self.ndf:.0f}). The detector or the selection may differ from the training's."
            )
        return tuple(found)
