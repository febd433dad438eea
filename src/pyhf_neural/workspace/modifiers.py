"""Variations to `normsys` and `histosys` modifiers that keep every yield positive."""

import logging
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import pyhf

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.reweighting import Effect
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import yields
from pyhf_neural.results.variation import Variation
from pyhf_neural.workspace.files import as_workspace, editable, named, samples

log = logging.getLogger(__name__)

REACH = 5.0
DEEPEST = 0.999 / REACH
BAND_COVERED = 0.99


def mirrored(nominal: Array, up: Array) -> Array:
    """2 * nominal - up, limited so that no bin reaches 0 within the parameter's range. The total is kept."""
    shift = nominal - up
    lowered = np.maximum(np.minimum(shift, 0), -DEEPEST * abs(nominal))
    raised = np.maximum(shift, 0)
    return nominal + lowered + raised * (-lowered.sum() / raised.sum() if raised.any() else 0)


def positive_range(nominal: Array, modifiers: list[Json]) -> tuple[float, float]:
    """The range of one parameter in which pyhf's own interpolation keeps positive yields positive."""
    alphas = np.round(np.linspace(-REACH, REACH, 201), 2)
    good = np.ones(len(alphas), dtype=bool)
    for modifier in modifiers:
        data, centre = modifier["data"], nominal[nominal > 0]
        if modifier["type"] == "normsys":
            good &= _interpolated("code4", [[data["lo"]], [1.0], [data["hi"]]], alphas)[:, 0] > 0
        else:
            sides = [np.array(data["lo_data"])[nominal > 0], centre, np.array(data["hi_data"])[nominal > 0]]
            good &= (centre + _interpolated("code4p", sides, alphas) > 1e-9 * centre).all(axis=1)
    lower, upper = (np.argmin(np.append(side, False)) - 1 for side in (good[100::-1], good[100:]))
    return float(alphas[100 - lower]), float(alphas[100 + upper])


def _interpolated(code: str, histograms: list[Any], alphas: Array) -> Array:
    interpolator = getattr(pyhf.interpolators, code)([[[list(each) for each in histograms]]], subscribe=False)
    return np.asarray(interpolator(pyhf.tensorlib.astensor(alphas[None])))[0, 0]


def histosys(name: str, lo: Array, hi: Array) -> Json:
    return {"name": name, "type": "histosys", "data": {"lo_data": lo.tolist(), "hi_data": hi.tolist()}}


def attach(spec: Json, sample: Json, modifiers: list[Json], *, replace: bool = False) -> tuple[float, float]:
    """Add the modifiers of one parameter to a sample, and narrow its bounds if they force that. Returns the range."""
    name = modifiers[0]["name"]
    for _, other in samples(spec):
        for modifier in other["modifiers"]:
            if modifier["name"] == name and modifier["type"] not in {"normsys", "histosys"}:
                raise UserError(f"the name is already that of a {modifier['type']}. Choose another.")
    if not replace and any(modifier["name"] == name for modifier in sample["modifiers"]):
        raise UserError("the sample already has it. Ask for 'replace' to replace it.")
    sample["modifiers"] = [modifier for modifier in sample["modifiers"] if modifier["name"] != name] + modifiers
    low, high = positive_range(np.array(sample["data"]), modifiers)
    for measurement in spec["measurements"] if (low, high) != (-REACH, REACH) else []:
        parameters = measurement["config"]["parameters"]
        if name not in [parameter["name"] for parameter in parameters]:
            parameters.append({"name": name})
        parameter = named(parameters, name, "parameter")
        old = parameter.get("bounds", [[-REACH, REACH]])[0]
        parameter["bounds"] = [[max(low, old[0]), min(high, old[1])]]
    return low, high


def split(name: str, nominal: Array, up: Array, down: Array | None) -> list[Json]:
    """A normsys for the yield and a histosys for the shape, as cabinetry has. Without `down`, `up` is mirrored."""
    for label, side in (("nominal", nominal), ("varied", up), ("varied", down)):
        if side is not None and side.sum() <= 0:
            raise UserError(f"its {label} yields add up to {side.sum():g}, which is not positive.")
    hi = float(up.sum() / nominal.sum())
    # 2 - hi would reach 0, so from 1.9 on the mirror falls as 1 / hi.
    lo = float(down.sum() / nominal.sum()) if down is not None else 2 - hi if hi < 1.9 else 0.1 * 1.9 / hi
    shape = histosys(name, mirrored(nominal, up / hi) if down is None else down / lo, up / hi)
    return [{"name": name, "type": "normsys", "data": {"lo": lo, "hi": hi}}, *([shape] if len(nominal) > 1 else [])]


def carried(target: Array, nominal: Array, varied: Array) -> Array:
    """`target` times varied / nominal. A bin without a positive ratio takes that of the totals."""
    if len(nominal) != len(target) or len(varied) != len(target):
        raise UserError(f"the workspace has {len(target)} bins, and the variation {len(varied)}.")
    if nominal.sum() <= 0 or varied.sum() <= 0:
        raise UserError(
            f"its yields add up to {nominal.sum():g} (nominal) and {varied.sum():g} (varied). Both must be positive."
        )
    defined = nominal * varied > 0
    return target * np.divide(varied, nominal, out=np.full(len(target), varied.sum() / nominal.sum()), where=defined)


def _template(variation: Variation, target: Array, effect: Effect) -> Array:
    varied = yields(variation.varied) if effect == "full" else variation.acceptance
    template = carried(target, yields(variation.nominal), varied)
    return template * target.sum() / template.sum() if effect == "shape" else template


class Injection:
    """Adds one systematic to a workspace's dict, in place. `record` says what was done, for the report."""

    def __init__(
        self, spec: Json, sample: str, *, effect: Effect = "full", prune: float = 0.0, replace: bool = False
    ) -> None:
        if effect not in get_args(Effect):
            raise unknown("effect", effect, get_args(Effect))
        self.spec, self.sample, self.effect, self.prune, self.replace = spec, sample, effect, prune, replace
        self.record: list[Json] = []

    def _sample(self, channel: str) -> Json:
        return named(
            named(self.spec["channels"], channel, "channel")["samples"], self.sample, "sample", f"channel '{channel}'"
        )

    def _note(self, name: str, channel: str, action: str, detail: str = "") -> None:
        self.record.append(
            {"parameter": name, "sample": self.sample, "channel": channel, "action": action, "detail": detail}
        )
        if detail:
            level = logging.INFO if action == "pruned" else logging.WARNING
            log.log(level, "'%s' on '%s' in '%s': %s", name, self.sample, channel, detail)

    def _add(self, name: str, channel: str, up: Array, down: Array | None) -> None:
        sample = self._sample(channel)
        nominal, kept = np.array(sample["data"], dtype=float), []
        for modifier in split(name, nominal, up, down):
            sides = np.array(list(modifier["data"].values()))
            size = (
                abs(sides - 1).max()
                if modifier["type"] == "normsys"
                else (abs(sides - nominal) / np.where(nominal, abs(nominal), 1)).max()
            )
            if size < self.prune:
                self._note(
                    name, channel, "pruned", f"its {modifier['type']} was pruned, with an effect of at most {size:.2%}."
                )
            elif modifier["type"] == "histosys" or self.effect != "shape":
                kept.append(modifier)
        if kept:
            low, high = attach(self.spec, sample, kept, replace=self.replace)
            narrowed = f"its range is narrowed to [{low:g}, {high:g}], which keeps every yield positive."
            self._note(name, channel, "added", narrowed if (low, high) != (-REACH, REACH) else "")

    def _add_shift(self, name: str, channel: str, variation: Variation, shift: Array) -> None:
        """A parameter that changes the reweighted template by `shift`."""
        target, varied = np.array(self._sample(channel)["data"], dtype=float), yields(variation.varied)
        up = carried(target, varied, np.maximum(varied + shift, 0.2 * varied))
        self._add(name, channel, up * target.sum() / up.sum() if self.effect == "shape" else up, None)

    def variation(self, name: str, channel: str, up: Variation, down: Variation | None, *, nonclosure: bool) -> None:
        target, nominal = np.array(self._sample(channel)["data"], dtype=float), yields(up.nominal)
        with about(f"Systematic '{name}' on sample '{self.sample}' in channel '{channel}'"):
            if not nominal.any() and not target.any():
                return self._note(name, channel, "skipped", "the sample has no events here.")
            self._add(
                name,
                channel,
                _template(up, target, self.effect),
                None if down is None else _template(down, target, self.effect),
            )
            if (gap := abs(target - nominal).max() / abs(nominal).max()) > 1e-3:
                detail = f"the workspace's yields differ from the events' by up to {gap:.1%}. The ratio is carried."
                self._note(name, channel, "carried", detail)
            if (undefined := np.flatnonzero((nominal * yields(up.varied) <= 0) & (target != 0))).size:
                self._note(
                    name,
                    channel,
                    "carried",
                    f"bins {undefined.tolist()} have no positive ratio, and take that of the totals.",
                )
            for suffix, side in (("", up), ("_down", down)) if nonclosure else ():
                if side is not None and side.closure is not None and side.nonclosure is not None:
                    extra = f"{name}_nonclosure{suffix}_{channel}"
                    self._add_shift(extra, channel, side, side.nonclosure)
                    detail = "closure fails (chi2/ndf {:.1f}/{}, p = {:.2g}), so the excess is a nuisance parameter."
                    self._note(extra, channel, "nonclosure", detail.format(*side.closure))
        return None

    def band(self, name: str, variations: Mapping[str, Variation]) -> None:
        """The learned ratio's statistics, as the few independent parameters that carry 99% of them in all channels."""
        filled = {channel: each for channel, each in variations.items() if each.modes is not None and each.modes.any()}
        if not filled:
            return
        modes = np.hstack([np.asarray(each.modes) for each in filled.values()])
        width = np.sqrt(abs(np.concatenate([yields(each.varied) for each in filled.values()])) + 1e-300)
        _, singular, directions = np.linalg.svd(modes / width, full_matrices=False)
        count = np.searchsorted(np.cumsum(singular**2), BAND_COVERED * (singular**2).sum()) + 1
        splits = np.cumsum([len(each.band) for each in filled.values()])[:-1]
        for index, shift in enumerate(singular[:count, None] * directions[:count] * width):
            for (channel, variation), part in zip(filled.items(), np.split(shift, splits), strict=True):
                with about(f"Systematic '{name}' on sample '{self.sample}' in channel '{channel}'"):
                    self._add_shift(f"{name}_band_{index}", channel, variation, part)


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
    """A copy of the workspace in which the sample, with the parameter at +1, is the reweighted template.

    Give one Variation and its `channel`, or a dict of them by channel. docs/reweighting.md describes the options.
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
