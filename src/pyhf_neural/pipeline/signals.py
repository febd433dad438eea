"""A grid of signals: the background-only workspace, and a patchset with one patch for each point."""

import re
from typing import NamedTuple

import pyhf

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.errors import UserError
from pyhf_neural.storage import read_json
from pyhf_neural.workspace.files import editable, load_workspace, named


class SignalGrid(NamedTuple):
    """`benchmark` names the patch that the fit and its plots use, and `measurements` has the bounds that suit it."""

    background: Json
    patchset: Json
    benchmark: str
    measurements: list[Json] | None = None

    @property
    def workspace(self) -> Json:
        patched = dict(load_workspace(self.background, [self.stamped], patch_name=self.benchmark))
        return patched | {"measurements": self.measurements or patched["measurements"]}

    @property
    def stamped(self) -> Json:
        """The patchset, with the checksum by which pyhf recognises the background."""
        digests = {"digests": {"sha256": pyhf.utils.digest(self.background)}}
        return self.patchset | {"metadata": self.patchset["metadata"] | digests}


def _points(analysis: Analysis) -> list[list[str]]:
    """The samples of each point."""
    points: dict[tuple[tuple[str, float], ...], list[str]] = {}
    for name, sample in analysis.samples.items():
        if sample.point:
            points.setdefault(tuple(sorted(sample.point.items())), []).append(name)
    return list(points.values())


def _benchmark(analysis: Analysis) -> list[str]:
    return next((names for names in _points(analysis) if analysis.benchmark in [None, *names]), [])


def other_points(analysis: Analysis) -> list[str]:
    return [name for names in _points(analysis) for name in names if name not in _benchmark(analysis)]


def _patch_name(samples: list[str]) -> str:
    """The patchset format allows only letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9_]", "_", samples[0])


def _from_samples(analysis: Analysis, spec: Json) -> SignalGrid:
    points, background = _points(analysis), editable(spec)
    labels, poi = list(analysis.samples[points[0][0]].point), spec["measurements"][0]["config"]["poi"]
    for sample in (sample for channel in spec["channels"] for sample in channel["samples"]):
        is_scaled = any(modifier["name"] == poi for modifier in sample["modifiers"])
        if is_scaled and not any(sample["name"] in names for names in points):
            raise UserError(f"Sample '{sample['name']}' has the normfactor '{poi}', so it needs a point of the grid.")
    patches: list[Json] = []
    for names in points:
        added = [
            {"op": "add", "path": f"/channels/{index}/samples/-", "value": sample}
            for index, channel in enumerate(spec["channels"])
            for sample in channel["samples"]
            if sample["name"] in names
        ]
        if not any(modifier["name"] == poi for each in added for modifier in each["value"]["modifiers"]):
            raise UserError(f"Sample '{names[0]}' is a point of the grid, so it needs the normfactor '{poi}'.")
        values = [analysis.samples[names[0]].point[label] for label in labels]
        patches.append({"metadata": {"name": _patch_name(names), "values": values}, "patch": added})
    if len({patch["metadata"]["name"] for patch in patches}) < len(patches):
        raise UserError("The names of the grid's samples must differ in their letters or digits.")
    for channel in background["channels"]:
        channel["samples"] = [each for each in channel["samples"] if not any(each["name"] in p for p in points)]
        if not channel["samples"]:
            raise UserError(f"Region '{channel['name']}' has no background.")
    if analysis.is_built_here:
        # A negative bound that suits one signal would give another negative yields.
        bounds = named(background["measurements"][0]["config"]["parameters"], poi, "parameter")["bounds"][0]
        bounds[0] = max(bounds[0], 0.0)
    # The format demands the number of a publication, which an analysis doesn't have yet.
    metadata = {"references": {"hepdata": "ins0000000"}, "description": "Signals", "labels": labels}
    patchset = {"metadata": metadata, "patches": patches, "version": "1.0.0"}
    return SignalGrid(background, patchset, _patch_name(_benchmark(analysis)), spec["measurements"])


def signal_grid(analysis: Analysis, base: Json, spec: Json) -> SignalGrid | None:
    """`spec` is `base` with the run's systematics. They only append modifiers, so patches of one fit the other."""
    if analysis.patchset:
        patchset = read_json(analysis.patchset)
        names = [each["metadata"]["name"] for each in patchset.get("patches", ())] if isinstance(patchset, dict) else []
        if not names:
            raise UserError(f"{analysis.patchset} is not a patchset.")
        load_workspace(base, [analysis.patchset], patch_name=analysis.benchmark or names[0])
        return SignalGrid(spec, patchset, analysis.benchmark or names[0])
    return _from_samples(analysis, spec) if _points(analysis) else None
