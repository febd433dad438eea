"""What every trained reweighter offers, whatever its method."""

from typing import NamedTuple, Protocol

from pyhf_neural.aliases import Array, Json
from pyhf_neural.reweight.arrays import Values
from pyhf_neural.reweight.calibration.difference import Difference


class Ratio(Protocol):
    """The density ratio of two samples, as a function of a block of a Reader's inputs."""

    @property
    def root(self) -> Array:
        """A square root of the covariance of the calibration's coefficients."""

    def factors(self, inputs: Values) -> Values:
        """One factor for each event. A torch tensor gives a tensor, which is how a model is exported."""

    def terms(self, inputs: Array) -> tuple[Array, Array]:
        """The factors, and the derivatives of their logarithms in the coefficients, (coefficients, events)."""

    def stored(self) -> tuple[Json, dict[str, dict[str, Array]]]:
        """Its keys in a model file's header, and its arrays there."""


class TrainedRatio(NamedTuple):
    """`corrections` describes the narrow structures that were added to the classifier's score."""

    ratio: Ratio
    difference: Difference
    curves: dict[str, list[float]]
    corrections: list[str]
