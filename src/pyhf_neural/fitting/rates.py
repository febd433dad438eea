"""A pyhf model's expected yields, with analytic derivatives.

A template is one sample in one channel, and a cell one of its bins. A cell's rate is

    (nominal + histosys shifts) * (the template's factors) * (the bin's own factors)

Factors enter through their logarithmic derivatives, so the cost follows the number of modifiers
that are present, and not that of parameters times cells.
"""

from typing import Any, NamedTuple

import numpy as np
import pyhf

from pyhf_neural.aliases import Array
from pyhf_neural.fitting import interpolation

# Stands in for a factor of exactly 0, whose logarithmic derivative would be infinite.
TINY = 1e-60


class Unsupported(Exception):
    """The model has a part that isn't differentiated here."""


class Point(NamedTuple):
    """The rates at one set of parameters, and what their derivatives reuse."""

    expected: Array
    rate: Array
    scale: Array
    factors: Array
    per_bin: Array
    even: Array


class Slopes(NamedTuple):
    """`jacobian` is (bins, parameters). `template` has d log(factor) per template, `local` d rate per local entry."""

    jacobian: Array
    template: Array
    local: Array


def _columns(rows: list[tuple[Any, ...]], *types: type) -> list[Array]:
    """Rows of scalars or equally long arrays, as one flat array per column."""
    rows = [np.broadcast_arrays(*row) for row in rows] if rows and np.ndim(rows[0][0]) else rows
    return [np.hstack([row[i] for row in rows] or [[]]).astype(kind) for i, kind in enumerate(types)]


def _check_supported(model: pyhf.Model) -> None:
    main = model.main_model
    if type(model) is not pyhf.Model or model.batch_size is not None:
        raise Unsupported("it is batched, or not a plain pyhf.Model")
    if main.clip_sample_data is not None or main.clip_bin_data is not None:
        raise Unsupported("it clips yields")
    for kind in {kind for _, kind in model.config.modifiers}:
        if type(main.modifiers_appliers[kind]) is not pyhf.modifiers.histfactory_set.get(kind, (None, None))[1]:
            raise Unsupported(f"it has the custom modifier '{kind}'")


class Rates:
    def __init__(self, model: pyhf.Model) -> None:
        _check_supported(model)
        config = model.config
        self.size, self.bins = config.npars, config.nmaindata
        cells, shifts, per_bin, linear, normsys = (list[tuple[Any, ...]]() for _ in range(5))
        first_cell, placed = 0, dict.fromkeys(config.par_order, 0)
        for channel in sorted(model.spec["channels"], key=lambda channel: channel["name"]):
            bins = np.arange(self.bins)[config.channel_slices[channel["name"]]]
            for sample in channel["samples"]:
                nominal, template = np.array(sample["data"], dtype=float), len(cells)
                index = first_cell + np.arange(len(bins))
                first_cell += len(bins)
                cells.append((bins, template, nominal))
                for (kind, name), data in {(m["type"], m["name"]): m["data"] for m in sample["modifiers"]}.items():
                    start = config.par_slice(name).start
                    if kind == "histosys":
                        lo, hi = np.array(data["lo_data"]), np.array(data["hi_data"])
                        shifts.append((index, start, (hi - lo) / 2, (hi + lo) / 2 - nominal))
                    elif kind == "normsys":
                        normsys.append((template, start, data["lo"], data["hi"]))
                    elif kind in {"normfactor", "lumi"}:
                        linear.append((template, start))
                    else:
                        per_bin.append((index, start + placed[name] + np.arange(len(bins))))
            # A staterror that spans channels has parameters for each; a shapefactor shares them.
            for name in {m["name"] for s in channel["samples"] for m in s["modifiers"] if m["type"] == "staterror"}:
                placed[name] += len(bins)

        self.templates = len(cells)
        self.bin, self.template, self.nominal = _columns(cells, int, int, float)
        self.shift_cell, self.shift_parameter, self.odd, self.even = _columns(shifts, int, int, float, float)
        self.own_cell, self.own_parameter = _columns(per_bin, int, int)
        norm_template, self.norm_parameter, lo, hi = _columns(normsys, int, int, float, float)
        linear_template, self.linear_parameter = _columns(linear, int, int)
        if (lo <= 0).any() or (hi <= 0).any():
            raise Unsupported("a normsys is not positive")
        self.factor_template = np.concatenate([norm_template, linear_template])
        self.factor_parameter = np.concatenate([self.norm_parameter, self.linear_parameter])

        codes = {
            kind: getattr(model.main_model.modifiers_appliers.get(kind), "interpcode", "code4")
            for kind in ("histosys", "normsys")
        }
        self.shift_code, self.normsys = codes["histosys"], interpolation.Normsys(codes["normsys"], lo, hi)
        self.breaks: dict[int, set[float]] = {}
        for kind, parameters in (("histosys", self.shift_parameter), ("normsys", self.norm_parameter)):
            for parameter in np.unique(parameters) if interpolation.BREAKS[codes[kind]] else ():
                self.breaks.setdefault(parameter, set()).update(interpolation.BREAKS[codes[kind]])
        # A variation that moves yields the same way on both sides can have a minimum on each.
        same_way = [self.shift_parameter[abs(self.even) > abs(self.odd)], self.norm_parameter[(lo - 1) * (hi - 1) > 0]]
        self.two_faced = np.unique(np.concatenate(same_way))
        self.curved = np.union1d(self.norm_parameter, self.shift_parameter[abs(self.even) > 1e-6 * abs(self.odd)])
        self._index()

    def _index(self) -> None:
        """Flat positions of each local entry (a histosys shift or a bin's own factor) in the matrices it adds to."""
        cell = np.concatenate([self.shift_cell, self.own_cell])
        parameter = np.concatenate([self.shift_parameter, self.own_parameter])
        self.local_bin = self.bin[cell]
        self.in_jacobian = self.local_bin * self.size + parameter
        self.in_template = self.template[cell] * self.size + parameter
        # Each own factor, paired with the entries before it in its cell.
        order = np.argsort(cell, kind="stable")
        position = np.argsort(order)[len(self.shift_cell) :]
        start = np.searchsorted(cell[order], self.own_cell)
        counts = position - start
        self.pair_own = np.repeat(np.arange(len(counts)), counts)
        self.pair_other = order[np.repeat(start - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())]
        self.in_hessian = self.own_parameter[self.pair_own] * self.size + parameter[self.pair_other]

    def at(self, x: Array) -> Point:
        nonzero = np.where(x == 0, TINY, x)
        factors = np.zeros((3, len(self.factor_parameter)))
        count = len(self.norm_parameter)
        factors[:, :count] = self.normsys(x[self.norm_parameter])
        factors[0, count:], factors[1, count:] = nonzero[self.linear_parameter], 1
        scale = np.ones(self.templates)
        np.multiply.at(scale, self.factor_template, factors[0])
        scale, per_bin = scale[self.template], nonzero[self.own_parameter]
        np.multiply.at(scale, self.own_cell, per_bin)
        odd, even = interpolation.histosys(self.shift_code, x)
        shifts = self.odd * odd[self.shift_parameter] + self.even * even[0][self.shift_parameter]
        rate = scale * (self.nominal + np.bincount(self.shift_cell, shifts, len(scale)))
        return Point(np.bincount(self.bin, rate, self.bins), rate, scale, factors, per_bin, even)

    def slopes(self, point: Point) -> Slopes:
        template = np.zeros((self.templates, self.size))
        template[self.factor_template, self.factor_parameter] = point.factors[1] / point.factors[0]
        rates = np.zeros((self.bins, self.templates))
        rates[self.bin, self.template] = point.rate
        shifts = point.scale[self.shift_cell] * (self.odd + self.even * point.even[1][self.shift_parameter])
        local = np.concatenate([shifts, point.rate[self.own_cell] / point.per_bin])
        jacobian = rates @ template
        jacobian += np.bincount(self.in_jacobian, local, jacobian.size).reshape(jacobian.shape)
        return Slopes(jacobian, template, local)

    def curvature(self, point: Point, slopes: Slopes, pull: Array) -> Array:
        """The second derivatives of the expected yields, summed over bins with the weights `pull`."""
        size, in_cell = self.size, pull[self.bin]
        per_template = np.bincount(self.template, in_cell * point.rate, self.templates)
        local = slopes.local * pull[self.local_bin]
        mixed = np.bincount(self.in_template, local, slopes.template.size).reshape(slopes.template.shape)
        total = slopes.template.T @ (per_template[:, None] * slopes.template)
        # Written afresh, since the general form would be a difference of huge numbers for a factor near 0.
        own = per_template[self.factor_template] * point.factors[2] / point.factors[0]
        shifts = np.bincount(self.shift_parameter, (in_cell * point.scale)[self.shift_cell] * self.even, size)
        np.fill_diagonal(total, np.bincount(self.factor_parameter, own, size) + shifts * point.even[2])
        half = slopes.template.T @ mixed
        half += np.bincount(self.in_hessian, local[self.pair_other] / point.per_bin[self.pair_own], size**2).reshape(
            size, size
        )
        return total + half + half.T
