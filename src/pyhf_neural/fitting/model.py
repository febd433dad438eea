"""A HistFactory model, compiled from its JSON into arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.fitting.interpolation import Codes
from pyhf_neural.fitting.parameters import FitParameters
from pyhf_neural.fitting.rates import Rates
from pyhf_neural.fitting.templates import ChannelTables

# Summing shifts can leave an empty bin this far below 0, which is rounding and not a prediction.
ROUNDING = 1e-9


class BinnedModel:
    """The same likelihood as pyhf's model of these channels and parameter settings.

    Its data are laid out as pyhf's: the counts of all bins, then one auxiliary measurement a constrained parameter.
    """

    def __init__(self, channels: Sequence[ChannelTables], settings: Sequence[Json], codes: Codes | None = None) -> None:
        self.channels = {channel.name: channel for channel in channels}
        self.parameters = parameters = FitParameters(channels, settings)
        self.rates = Rates(channels, parameters, codes or Codes())
        self.bins, self.constrained = self.rates.bins, np.flatnonzero(parameters.constrained)
        self.poisson = np.flatnonzero(parameters.is_poisson)
        self.precision = 2 * (parameters.constrained & ~parameters.is_poisson) / parameters.scale**2

    def bin_name(self, index: int) -> str:
        channel = next(channel for channel in self.channels.values() if index < channel.bins.stop)
        return f"bin {index - channel.bins.start} of channel '{channel.name}'"

    def bins_of(self, names: Iterable[str]) -> Array:
        """A mask of these channels' bins."""
        mask = np.zeros(self.bins, dtype=bool)
        for name in names:
            if name not in self.channels:
                raise unknown("channel", name, self.channels)
            mask[self.channels[name].bins] = True
        return mask

    def acting_on(self, bins: Array) -> Array:
        """A mask of the parameters that modify any of these bins."""
        spans, blocks = self.parameters.spans, self.rates.blocks
        acting = np.zeros(self.parameters.size, dtype=bool)
        for channel in self.channels.values():
            for sample in channel.samples.values() if bins[channel.bins].any() else ():
                acting[[spans[name].start for names in sample.modifiers.values() for name in names]] = True
        acting[self.parameters.wide :] = False
        acting[blocks.of_bins[bins][self.rates.has_own[bins].any(axis=2)]] = True
        return acting

    def expected_data(self, x: Array) -> Array:
        """The mean of every measurement at these parameters, auxiliary ones included."""
        parameters, expected = self.parameters, self.rates.at(x[None]).expected[0]
        expected[abs(expected) < 1e-40] = 0  # a factor of exactly 0 was evaluated as a tiny one
        auxiliary = np.where(parameters.is_poisson, parameters.scale * x, x)
        return np.concatenate([expected, auxiliary[self.constrained]])

    def possible_data(self, x: Array, when: str, bins: Array) -> Array:
        """`expected_data`, which must not be negative in these bins if data are to be made of it."""
        means = self.expected_data(x)
        if (bad := (means[: self.bins] < -ROUNDING) & bins).any():
            index = int(np.argmax(bad))
            raise UserError(f"{when}, the model expects {means[index]:.3g} events in {self.bin_name(index)}.")
        means[: self.bins] = np.maximum(means[: self.bins], 0)
        return means
