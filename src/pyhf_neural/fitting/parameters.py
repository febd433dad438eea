"""A model's parameters and their constraints, with the names, order and defaults that pyhf gives them."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.fitting.templates import PER_BIN, ChannelTables

# By modifier type, in pyhf's order: initial value, lower bound, upper bound. lumi has none, and must be configured.
_DEFAULTS = {
    "histosys": (0.0, -5.0, 5.0),
    "lumi": (1.0, 0.0, 10.0),
    "normfactor": (1.0, 0.0, 10.0),
    "normsys": (0.0, -5.0, 5.0),
    "shapefactor": (1.0, 0.0, 10.0),
    "shapesys": (1.0, 1e-10, 10.0),
    "staterror": (1.0, 1e-10, 10.0),
}
_UNCONSTRAINED = ("normfactor", "shapefactor")
# Which types take each setting that not all of them take.
_ACCEPTED = {"auxdata": set(_DEFAULTS) - set(_UNCONSTRAINED), "sigmas": {"lumi", "staterror"}, "factors": {"shapesys"}}


def _modifier_types(channels: Sequence[ChannelTables]) -> dict[str, str]:
    """Each modifier's type, in pyhf's order of the parameters."""
    types: dict[str, str] = {}
    for kind in _DEFAULTS:
        names: dict[str, None] = {}
        for channel in channels:
            for sample in channel.samples.values():
                if not names.keys() >= sample.modifiers[kind].keys():
                    names.update(dict.fromkeys(sorted(sample.modifiers[kind])))
        for name in sorted(names) if kind == "staterror" else names:
            first = types.setdefault(name, kind)
            if first != kind and (first, kind) != ("histosys", "normsys"):
                raise UserError(f"'{name}' names both a {first} and a {kind}. Give one of them another name.")
    return types


def _per_bin_scales(channels: Sequence[ChannelTables]) -> dict[str, list[Array]]:
    """For each per-bin modifier, one array a channel: a staterror's relative width, or a shapesys's Poisson factor.

    It is 0 in a bin without an uncertainty. A shapefactor has one array of zeros, since its channels share it.
    """
    scales: dict[str, list[Array]] = {}
    for channel in channels:
        for name, kind in channel.per_bin.items():
            having = [sample for sample in channel.samples.values() if name in sample.modifiers[kind]]
            if kind == "shapefactor":
                if len(scales.setdefault(name, [np.zeros(channel.size)])[0]) != channel.size:
                    raise UserError(f"The shapefactor '{name}' is shared by channels with different numbers of bins.")
                continue
            total = sum(sample.nominal for sample in having)
            errors = np.array([sample.modifiers[kind][name] for sample in having], dtype=float)
            scale = np.zeros(channel.size)
            if kind == "staterror":
                np.divide(np.sqrt((errors**2).sum(axis=0)), total, out=scale, where=total > 0)
            elif name in scales or len(having) > 1:
                raise UserError(f"The shapesys '{name}' is on more than one sample. Each needs its own name.")
            else:
                np.divide(total**2, errors[0] ** 2, out=scale, where=(total > 0) & (errors[0] > 0))
            scales.setdefault(name, []).append(scale)
    return scales


class FitParameters:
    """Every array has one entry a parameter. The first `wide` act on whole samples, and the rest on one bin each.

    `scale` is a Gaussian constraint's width, or the factor that turns a parameter into the mean of its Poisson
    constraint. `auxiliary` is the measurement that constrains it.
    """

    def __init__(self, channels: Sequence[ChannelTables], settings: Sequence[Json]) -> None:
        self.types, scales = _modifier_types(channels), _per_bin_scales(channels)
        sizes = [sum(map(len, scales[name])) if kind in PER_BIN else 1 for name, kind in self.types.items()]
        ends = np.cumsum(sizes, dtype=int).tolist()
        self.spans = {name: range(end - size, end) for name, end, size in zip(self.types, ends, sizes, strict=True)}
        self.size, self.wide = sum(sizes), len(self.types) - len(scales)
        if not self.size:
            raise UserError("The model has no parameters, so there is nothing to fit. Give a sample a modifier.")
        kinds = np.repeat(list(self.types.values()), sizes)
        self.start, self.low, self.high = np.repeat([_DEFAULTS[kind] for kind in self.types.values()], sizes, 0).T
        self.constrained = (kinds != "normfactor") & (kinds != "shapefactor")
        self.is_poisson = kinds == "shapesys"
        per_bin = (scale for name in self.types if name in scales for scale in scales[name])
        self.scale = np.concatenate([np.ones(self.wide), *per_bin])
        # As in pyhf, a bin without an uncertainty keeps its parameter, fixed, with a constraint of width 1.
        self.fixed = (self.scale == 0) & self.constrained
        self.scale[self.scale == 0] = 1
        self.auxiliary = np.where(self.is_poisson, self.scale, self.start)
        self._configure([each for each in settings if each["name"] in self.types])
        self.widths = np.where(self.is_poisson, self.scale**-0.5, self.scale) * self.constrained

    def _configure(self, settings: list[Json]) -> None:
        by_name = {each["name"]: each for each in settings}
        if len(by_name) < len(settings):
            names = [each["name"] for each in settings]
            raise UserError(f"The measurement configures '{max(names, key=names.count)}' twice.")
        if self.types.get("lumi") == "lumi" and (
            missing := {"auxdata", "sigmas", "inits", "bounds"} - set(by_name.get("lumi", ()))
        ):
            raise UserError(f"The measurement's 'lumi' parameter lacks {', '.join(sorted(missing))}.")
        targets = {"inits": self.start, "auxdata": self.auxiliary, "sigmas": self.scale, "factors": self.scale}
        for name, setting in by_name.items():
            span, kind = self.spans[name], self.types[name]
            where = slice(span.start, span.stop)
            for key, values in setting.items():
                if key == "fixed":
                    self.fixed[where] = values
                elif key == "name":
                    continue
                elif kind not in _ACCEPTED.get(key, _DEFAULTS):
                    raise UserError(f"The measurement gives '{name}' {key}, which a {kind} does not use.")
                elif len(values) != len(span):
                    raise UserError(f"The measurement gives '{name}' {len(values)} {key}, and it needs {len(span)}.")
                elif key == "bounds":
                    self.low[where], self.high[where] = zip(*values, strict=True)
                else:
                    targets[key][where] = values
        if not (good := (self.scale > 0) & ((self.auxiliary >= 0) | ~self.is_poisson)).all():
            raise UserError(f"The constraint of '{self.names[np.argmin(good)]}' has a width that is not positive.")

    @cached_property
    def names(self) -> list[str]:
        """As pyhf's `par_names`."""
        per_bin = list(self.spans.items())[self.wide :]
        return [*list(self.types)[: self.wide], *(f"{name}[{i}]" for name, span in per_bin for i in range(len(span)))]

    def index(self, name: str) -> int:
        if name not in self.names:
            raise unknown("parameter", name, self.names)
        return self.names.index(name)

    def matching(self, patterns: Iterable[str]) -> Array:
        """A mask of the parameters whose modifier has one of these names, or fits one as a shell pattern."""
        patterns, mask = [patterns] if isinstance(patterns, str) else list(patterns), np.zeros(self.size, dtype=bool)
        for name, span in self.spans.items():
            mask[span.start : span.stop] = any(name == each or fnmatchcase(name, each) for each in patterns)
        return mask
