"""Variations to `normsys` and `histosys` modifiers that keep every yield positive."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, Self, get_args

import numpy as np
import pyhf

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.reweighting import Effect
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import yields
from pyhf_neural.results.variation import Variation
from pyhf_neural.workspace.files import as_workspace, editable, named, samples
from pyhf_neural.workspace.shapes import REACH, carried, histosys, lacks_ratio, mirrored, positive_range, split

log = logging.getLogger(__name__)

BAND_COVERED = 0.99  # The share of the band's variance that its parameters carry.
SAME_YIELDS = 1e-3  # A workspace whose yields differ from the events' by more than this is reported.
WORST_CLOSURE = 3  # A template whose total is off by this factor is wrong, not uncertain.


def _other_types(spec: Json) -> dict[str, str]:
    """The names that a normsys or histosys can't take, with the type of the modifier that has each."""
    modifiers = (modifier for _, sample in samples(spec) for modifier in sample["modifiers"])
    return {each["name"]: each["type"] for each in modifiers if each["type"] not in {"normsys", "histosys"}}


def _put(sample: Json, name: str, modifiers: list[Json], taken: Mapping[str, str], replace: bool) -> None:
    if name in taken:
        raise UserError(f"the name is already that of a {taken[name]}. Choose another.")
    others = [modifier for modifier in sample["modifiers"] if modifier["name"] != name]
    if len(others) < len(sample["modifiers"]) and not replace:
        raise UserError("the sample already has it. Ask for 'replace' to replace it.")
    sample["modifiers"] = others + modifiers


def _narrow(spec: Json, name: str, summed: list[Json]) -> tuple[float, float]:
    """Bound a parameter so that the sum of some samples stays positive, and return that range."""
    low, high = positive_range(
        [(np.array(each["data"], dtype=float), [m for m in each["modifiers"] if m["name"] == name]) for each in summed]
    )
    for measurement in spec["measurements"] if (low, high) != (-REACH, REACH) else []:
        parameters = measurement["config"]["parameters"]
        if name not in [parameter["name"] for parameter in parameters]:
            parameters.append({"name": name})
        parameter = named(parameters, name, "parameter")
        old = parameter.get("bounds", [[-REACH, REACH]])[0]
        parameter["bounds"] = [[max(low, old[0]), min(high, old[1])]]
    return low, high


def attach(spec: Json, sample: Json, modifiers: list[Json], *, replace: bool = False) -> tuple[float, float]:
    """Add the modifiers of one parameter to a sample, and narrow its bounds if they force that. Returns the range."""
    _put(sample, modifiers[0]["name"], modifiers, _other_types(spec), replace)
    return _narrow(spec, modifiers[0]["name"], [sample])


def _size(modifier: Json, nominal: Array) -> float:
    """A modifier's largest relative effect. Filling an empty bin is an infinite one."""
    sides = np.array(list(modifier["data"].values()))
    if modifier["type"] == "normsys":
        return abs(sides - 1).max()
    change = abs(sides - nominal).max(axis=0)
    return np.divide(change, abs(nominal), out=np.where(change > 0, np.inf, 0), where=nominal != 0).max()


class Injection:
    """Adds systematics on one sample to a workspace's dict, in place. `record` says what was done, for the report.

    `filled` is for templates that were filled from other events or weights, and may be sparse. They are taken bin by
    bin and mirrored exactly, as cabinetry does, and only the channel's total has to stay positive.
    """

    def __init__(self, spec: Json, sample: str, **options: Any) -> None:
        self.spec, self.taken = spec, _other_types(spec)
        self.channels = {channel["name"]: channel for channel in spec["channels"]}
        self.record: list[Json] = []
        self._choose(sample, **options)

    def _choose(
        self, sample: str, *, effect: Effect = "full", prune: float = 0.0, replace: bool = False, filled: bool = False
    ) -> None:
        if effect not in get_args(Effect):
            raise unknown("effect", effect, get_args(Effect))
        if not 0 <= prune < 1:
            raise UserError(f"prune is a relative effect from 0 to below 1, not {prune}.")
        self.sample, self.effect, self.prune, self.replace, self.filled = sample, effect, prune, replace, filled

    def on(self, sample: str, **options: Any) -> Self:
        """An Injection for another sample or other options. It shares `record`, and doesn't read the workspace anew."""
        other = copy.copy(self)
        other._choose(sample, **options)
        return other

    def _sample(self, channel: str) -> Json:
        if channel not in self.channels:
            raise unknown("channel", channel, self.channels)
        return named(self.channels[channel]["samples"], self.sample, "sample", f"channel '{channel}'")

    def _summed(self, channel: str) -> list[Json]:
        """The samples whose sum must stay positive. A signal can be scaled to 0, so it doesn't hold up the others."""
        own = self._sample(channel)
        if not self.filled:
            return [own]
        pois = {measurement["config"]["poi"] for measurement in self.spec["measurements"]}
        listed = self.channels[channel]["samples"]
        rest = [each for each in listed if each is own or pois.isdisjoint(m["name"] for m in each["modifiers"])]
        return rest if len(rest) > 1 or pois.isdisjoint(m["name"] for m in own["modifiers"]) else listed

    def _note(self, name: str, channel: str, action: str, detail: str = "") -> None:
        self.record.append(
            {"parameter": name, "sample": self.sample, "channel": channel, "action": action, "detail": detail}
        )
        if detail:
            level = logging.DEBUG if action == "pruned" else logging.WARNING
            log.log(level, "'%s' on '%s' in '%s': %s", name, self.sample, channel, detail)

    def _add(self, name: str, channel: str, up: Array, down: Array | None, *, additive: bool = False) -> None:
        """With `additive`, a histosys carries the yield too, so that it adds to others and does not multiply."""
        sample, summed, kept = self._sample(channel), self._summed(channel), []
        nominal = np.array(sample["data"], dtype=float)
        # An exact mirror may take away half of the channel's yield in a bin.
        room = np.sum([each["data"] for each in summed], axis=0) / 2 if self.filled else None
        if additive:
            modifiers = [
                histosys(name, mirrored(nominal, up, keep_total=False, room=room) if down is None else down, up)
            ]
        else:
            modifiers = split(name, nominal, up, down, room=room)
        for modifier in modifiers:
            if self.prune and (size := _size(modifier, nominal)) < self.prune:
                detail = f"its {modifier['type']} was pruned, with an effect of at most {size:.2%}."
                self._note(name, channel, "pruned", detail)
            elif modifier["type"] == "histosys" or self.effect != "shape":
                kept.append(modifier)
        _put(sample, name, kept, self.taken, self.replace)
        if kept:
            low, high = _narrow(self.spec, name, summed)
            narrowed = f"its range is narrowed to [{low:g}, {high:g}], which keeps every yield positive."
            self._note(name, channel, "added", narrowed if (low, high) != (-REACH, REACH) else "")

    def _add_shift(self, name: str, channel: str, variation: Variation, shift: Array) -> None:
        """A parameter that changes the reweighted template by `shift`."""
        target, varied = np.array(self._sample(channel)["data"], dtype=float), yields(variation.varied)
        relative = np.divide(shift, varied, out=np.zeros(len(shift)), where=varied != 0)
        if relative.min() <= -1:
            # A bin can't lose more than it has. The parameter is symmetric, so that bin may as well rise.
            detail = f"bins {np.flatnonzero(relative <= -1).tolist()} would fall below 0, and rise by as much instead."
            self._note(name, channel, "carried", detail)
        up = target * (1 + np.where(relative <= -1, -relative, relative))
        self._add(name, channel, up * target.sum() / up.sum() if self.effect == "shape" else up, None)

    def _template(self, name: str, channel: str, variation: Variation) -> Array:
        """The sample's yields with the parameter at one sigma."""
        target, nominal = np.array(self._sample(channel)["data"], dtype=float), yields(variation.nominal)
        template = yields(variation.varied) if self.effect == "full" else variation.acceptance
        if not (self.filled and len(template) == len(target) and _same(target, nominal)):
            varied, template = template, carried(target, nominal, template)
            if (gap := abs(target - nominal).max() / abs(nominal).max()) > SAME_YIELDS:
                detail = f"the workspace's yields differ from the events' by up to {gap:.1%}. The ratio is carried."
                self._note(name, channel, "carried", detail)
            if (bins := np.flatnonzero(lacks_ratio(nominal, varied) & (target != 0))).size:
                detail = f"bins {bins.tolist()} have no positive ratio, and take that of the totals."
                self._note(name, channel, "carried", detail)
        if self.effect != "shape":
            return template
        return template * target.sum() / template.sum() if template.sum() > 0 else target

    def variation(self, name: str, channel: str, up: Variation, down: Variation | None, *, nonclosure: bool) -> None:
        """Add the parameter `name`. With `nonclosure`, a side that fails its closure test adds another."""
        target, sides = np.array(self._sample(channel)["data"], dtype=float), [up] if down is None else [up, down]
        with about(f"Systematic '{name}' on sample '{self.sample}' in channel '{channel}'"):
            if not target.any() and not any(yields(side.nominal).any() or yields(side.varied).any() for side in sides):
                self._note(name, channel, "skipped", "the sample has no events here.")
                return
            templates = [self._template(name, channel, side) for side in sides]
            # Parts of a sample that vary separately must add up to the whole.
            partial = any(side.category is not None for side in sides)
            no_yield = self.filled and min(each.sum() for each in (target, *templates)) <= 0
            self._add(name, channel, templates[0], None if down is None else templates[1], additive=partial or no_yield)
            for suffix, side in zip(("", "_down"), sides, strict=False) if nonclosure else ():
                side = side.as_shape() if self.effect == "shape" else side
                if side.closure is not None and side.nonclosure is not None:
                    if not 1 / WORST_CLOSURE < side.closure_ratio < WORST_CLOSURE:
                        raise UserError(
                            f"the alternative has {side.closure_ratio:.3g} times the reweighted yield. Check its units "
                            "and normalisation, and that the model was trained on it."
                        )
                    extra = f"{name}_nonclosure{suffix}_{channel}"
                    self._add_shift(extra, channel, side, side.nonclosure)
                    detail = "closure fails (chi2/ndf {:.1f}/{}, p = {:.2g}), so the excess is a nuisance parameter."
                    self._note(extra, channel, "nonclosure", detail.format(*side.closure))

    def band(self, name: str, variations: Mapping[str, Variation]) -> None:
        """The learned ratio's statistics, as the few independent parameters that carry 99% of them in all channels.

        They are the principal components of the modes, with each bin in units of the square root of its yield.
        """
        banded = {channel: each for channel, each in variations.items() if each.modes is not None and each.modes.any()}
        if not banded:
            return
        modes = np.hstack([np.asarray(each.modes) for each in banded.values()])
        width = np.sqrt(abs(np.concatenate([yields(each.varied) for each in banded.values()])))
        scaled = np.divide(modes, width, out=np.zeros(modes.shape), where=width > 0)
        _, singular, directions = np.linalg.svd(scaled, full_matrices=False)
        count = np.searchsorted(np.cumsum(singular**2), BAND_COVERED * (singular**2).sum()) + 1
        splits = np.cumsum([len(each.band) for each in banded.values()])[:-1]
        for index, shift in enumerate(singular[:count, None] * directions[:count] * width):
            for (channel, variation), part in zip(banded.items(), np.split(shift, splits), strict=True):
                with about(f"Systematic '{name}' on sample '{self.sample}' in channel '{channel}'"):
                    self._add_shift(f"{name}_band_{index}", channel, variation, part)


def _same(first: Array, second: Array) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-9, atol=0)


def add_variation(
    workspace: Any,
    variation: Variation | Mapping[str, Variation],
    *,
    name: str,
    sample: str,
    channel: str | None = None,
    down: Variation | Mapping[str, Variation] | None = None,
    effect: Effect = "full",
    prune: float = 0.0,
    band: bool = False,
    nonclosure: bool = True,
    replace: bool = False,
) -> pyhf.Workspace:
    """Add a systematic to a copy of a workspace. With its parameter at +1, the sample is the varied template.

    It becomes a `normsys` and a `histosys` of one name. A variation of one category of the sample's events becomes
    a `histosys` alone, so that the categories add up.

    Parameters
    ----------
    workspace
        A `pyhf.Workspace`, its dict, or the path of its file.
    variation
        One `Variation` with its `channel`, or a dict of them by channel. Where the workspace's yields are not the
        variation's nominal, the ratio of varied to nominal is carried over.
    name
        The nuisance parameter.
    sample, channel
        Names in the workspace.
    down
        The variation at -1. Without it, `variation` is mirrored.
    effect
        "full", "acceptance" (without the ratio of inclusive yields) or "shape" (each channel keeps its yield).
    prune
        Leave out a modifier whose largest relative effect is below this.
    band
        Also add the learned ratio's statistical uncertainty, as the parameters `<name>_band_<i>`.
    nonclosure
        Where a template fails its closure test, add the excess as `<name>_nonclosure_<channel>`.
    replace
        Replace the sample's modifiers of this name, which are otherwise an error.

    Examples
    --------
    >>> import hist, pyhf_neural as pn
    >>> def filled(*values):
    ...     return hist.Hist.new.Reg(2, 0, 2, name="x").Weight().fill([0, 1], weight=values)
    >>> workspace = pn.build_workspace({"SR": {"jets": filled(10, 30)}}, normfactors={"jets": "mu"})
    >>> variation = pn.Variation(nominal=filled(10, 30), varied=filled(12, 32))
    >>> varied = pn.add_variation(workspace, variation, name="shower", sample="jets", channel="SR")
    >>> [kind for name, kind in varied.modifiers if name == "shower"]
    ['histosys', 'normsys']
    """
    if not isinstance(variation, Mapping) and channel is None:
        raise UserError("Say which channel the variation belongs to.")
    ups = variation if isinstance(variation, Mapping) else {str(channel): variation}
    downs = down if isinstance(down, Mapping) else {str(channel): down}
    if down is not None and set(downs) != set(ups):
        raise UserError("The down side needs a variation for just the channels that the up side has.")
    injection = Injection(editable(workspace), sample, effect=effect, prune=prune, replace=replace)
    for each, up in ups.items():
        injection.variation(name, each, up, downs.get(each), nonclosure=nonclosure)
    if band:
        injection.band(name, ups)
    return as_workspace(injection.spec)
