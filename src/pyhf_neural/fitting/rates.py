"""A model's expected yields with their analytic derivatives, for many sets of parameters at once.

The rate of sample s in bin b is

    r[b, s] = (nominal + histosys shifts) * (the template's factors) * (the bin's own factors)

Every array has the fits along its first axis. Channels are padded with empty samples to one number of samples.
Factors enter the derivatives through their logarithms: d r / d x = r * d log(factor) / d x.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.fitting import interpolation
from pyhf_neural.fitting.blocks import Blocks
from pyhf_neural.fitting.parameters import FitParameters
from pyhf_neural.fitting.templates import ChannelTables

# Stands in for a factor of exactly 0, whose logarithmic derivative would be infinite.
TINY = 1e-60


class RatesAt(NamedTuple):
    """The `expected` yield of each bin and the `rate` of each of its samples, and what their derivatives reuse."""

    expected: Array
    rate: Array
    scale: Array
    powers: Array
    factors: Array
    own: Array
    alpha: Array


class Slopes(NamedTuple):
    """Derivatives of the rates, by the wide parameters and by each bin's own ones."""

    wide: Array  # (fits, bins, samples, wide)
    own: Array  # (fits, bins, slots, samples)
    log_own: Array  # the same for log(rate)
    log_factors: Array  # (fits, templates, wide)
    shifts: Array  # the histosys' share of `wide`


class Rates:
    def __init__(
        self, channels: Sequence[ChannelTables], parameters: FitParameters, codes: interpolation.Codes
    ) -> None:
        self.codes, self.wide, self.blocks = codes, parameters.wide, Blocks(channels, parameters)
        self.bins, self.samples = channels[-1].bins.stop, max(len(channel.samples) for channel in channels)
        self.first_bins = np.array([channel.bins.start for channel in channels])
        self.channel = np.repeat(np.arange(len(channels)), [channel.size for channel in channels])
        # pyhf's order puts the histosys first.
        self.shifting = list(parameters.types.values()).count("histosys")
        self.nominal = np.zeros((self.bins, self.samples))
        self.odd, self.even = np.zeros((2, self.bins, self.samples, self.shifting))
        self.has_own = np.zeros((self.bins, self.blocks.slots, self.samples), dtype=bool)
        lo, hi = np.ones((2, self.wide, len(channels) * self.samples))
        linear, index = np.zeros(lo.shape, dtype=bool), {name: span.start for name, span in parameters.spans.items()}
        for number, channel in enumerate(channels):
            for row, sample in enumerate(channel.samples.values()):
                template, modifiers = number * self.samples + row, sample.modifiers
                self.nominal[channel.bins, row] = sample.nominal
                if modifiers["histosys"]:
                    columns, (down, up) = [index[name] for name in modifiers["histosys"]], sample.shifts.swapaxes(0, 1)
                    self.odd[channel.bins, row, columns] = (up - down).T / 2
                    self.even[channel.bins, row, columns] = ((up + down) / 2 - sample.nominal).T
                rows = np.array([index[name] for name in modifiers["normsys"]], dtype=int)
                lo[rows, template], hi[rows, template] = sample.norms.T
                for name in (*modifiers["normfactor"], *modifiers["lumi"]):
                    linear[index[name], template] = True
                for name, kind in channel.per_bin.items():
                    self.has_own[channel.bins, self.blocks.slot[channel.name][name], row] = name in modifiers[kind]
        if not ((lo > 0) & (hi > 0)).all():
            raise UserError("A normsys is not positive.")
        self.scaling = np.flatnonzero(((lo != 1) | (hi != 1) | linear).any(axis=1))
        lo, hi, linear = lo[self.scaling], hi[self.scaling], linear[self.scaling]
        self.factors = interpolation.TemplateFactors(codes.normsys, lo, hi, linear)
        self.even_factors = (hi + lo) / 2 - 1
        self.normsys = self.scaling[~linear.any(axis=1)]
        self.systematics = np.union1d(np.arange(self.shifting), self.normsys)
        self._ones = np.ones(self.samples)

    @cached_property
    def breaks(self) -> Array:
        """Where each wide parameter has a kink or a jump, as (points, wide), padded with NaN."""
        groups = ((self.codes.histosys, slice(self.shifting)), (self.codes.normsys, self.normsys))
        rows = [(point, where) for code, where in groups for point in interpolation.BREAKS[code]]
        points = np.full((len(rows), self.wide), np.nan)
        for row, (point, where) in enumerate(rows):
            points[row, where] = point
        return points

    def _flat(self, shifts: Array) -> Array:
        return shifts.reshape(self.bins * self.samples, self.shifting)

    def _by_template(self, cells: Array) -> Array:
        """Sums (fits, bins, samples, ...) over each channel's bins, to (fits, templates, ...)."""
        sums = np.add.reduceat(cells, self.first_bins, axis=1)
        return sums.reshape(len(cells), len(self.first_bins) * self.samples, *cells.shape[3:])

    def at(self, x: Array) -> RatesAt:
        nonzero = np.where(x == 0, TINY, x)
        powers = self.factors.powers(nonzero.take(self.scaling, axis=1))
        factors = self.factors(powers, 0)
        scale = factors.prod(axis=1).reshape(len(x), -1, self.samples).take(self.channel, axis=1)
        own = nonzero.take(self.blocks.of_bins, axis=1)
        for slot in range(self.blocks.slots):
            scale *= np.where(self.has_own[:, slot], own[:, :, slot, None], 1.0)
        alpha, shifted = x[:, : self.shifting], self.nominal
        if self.shifting:
            odd, even = interpolation.histosys(self.codes, alpha)
            shifted = shifted + (odd @ self._flat(self.odd).T + even @ self._flat(self.even).T).reshape(scale.shape)
        rate = scale * shifted
        return RatesAt(rate @ self._ones, rate, scale, powers, factors, own, alpha)

    def gradient(self, point: RatesAt, weights: Array) -> Array:
        """The gradient of the weighted sum of the expected yields. `weights` is (fits, bins, samples or 1)."""
        weighted, wide = weights * point.rate, np.zeros((len(weights), self.wide))
        log_factors = self.factors(point.powers, 1)
        log_factors /= point.factors
        wide[:, self.scaling] = (log_factors @ self._by_template(weighted)[..., None])[..., 0]
        if self.shifting:
            scaled = (weights * point.scale).reshape(len(weights), -1)
            slope = interpolation.even_derivative(self.codes, point.alpha, 1)
            wide[:, : self.shifting] += scaled @ self._flat(self.odd) + scaled @ self._flat(self.even) * slope
        own = (self.has_own * weighted[:, :, None]) @ self._ones / point.own
        return self.blocks.join(wide, self.blocks.summed(own))

    def bends(self, point: RatesAt, pull: Array) -> Array:
        """How much the pull-weighted yields change through each systematic's even part alone, at +-1."""
        bends, pull = np.zeros((len(pull), self.wide)), pull[..., None]
        bends[:, self.scaling] = self._by_template(pull * point.rate) @ self.even_factors.T
        bends[:, : self.shifting] += (pull * point.scale).reshape(len(pull), -1) @ self._flat(self.even)
        return bends

    def slopes(self, point: RatesAt) -> Slopes:
        fits = len(point.rate)
        log_factors = np.zeros((fits, len(self.first_bins) * self.samples, self.wide))
        log_factors[:, :, self.scaling] = (self.factors(point.powers, 1) / point.factors).swapaxes(1, 2)
        wide = log_factors.reshape(fits, len(self.first_bins), self.samples, self.wide).take(self.channel, axis=1)
        wide *= point.rate[..., None]
        shifts = self.even * interpolation.even_derivative(self.codes, point.alpha, 1)[:, None, None]
        shifts += self.odd
        shifts *= point.scale[..., None]
        wide[..., : self.shifting] += shifts
        log_own = self.has_own / point.own[..., None]
        return Slopes(wide, log_own * point.rate[:, :, None], log_own, log_factors, shifts)

    def curvature(self, point: RatesAt, slopes: Slopes, pull: Array) -> tuple[Array, Array, Array]:
        """The second derivatives of the expected yields, weighted with `pull`.

        The parts are wide with wide, summed over bins, and for each bin its own with wide, and its own with its own.
        """
        pull, logs = pull[..., None], slopes.log_factors
        by_template = self._by_template(pull * point.rate)
        wide = (logs * by_template[..., None]).swapaxes(1, 2) @ logs
        # Written afresh, since the general form would be a difference of huge numbers for a factor near 0.
        diagonal = np.einsum("fii->fi", wide)
        diagonal[:] = 0
        diagonal[:, self.scaling] = (self.factors(point.powers, 2) / point.factors @ by_template[..., None])[..., 0]
        if self.shifting:
            bend = (pull * point.scale).reshape(len(pull), -1) @ self._flat(self.even)
            diagonal[:, : self.shifting] += bend * interpolation.even_derivative(self.codes, point.alpha, 2)
            mixed = logs.swapaxes(1, 2) @ self._by_template(pull[..., None] * slopes.shifts)
            wide[:, :, : self.shifting] += mixed
            wide[:, : self.shifting] += mixed.swapaxes(1, 2)
        pulled = slopes.log_own * pull[..., None]
        own = pulled @ slopes.own.swapaxes(2, 3)
        np.einsum("fbii->fbi", own)[:] = 0
        return wide, pulled @ slopes.wide, own
