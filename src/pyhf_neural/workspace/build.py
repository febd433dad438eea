"""New workspaces, from histograms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyhf

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import variances, yields
from pyhf_neural.workspace.files import as_workspace, samples


def normalisation(
    normfactor: str | list[str] | None, normsys: Mapping[str, tuple[float, float]], lumi: bool
) -> list[Json]:
    return [
        *(
            {"name": name, "type": "normfactor", "data": None}
            for name in ([normfactor] if isinstance(normfactor, str) else normfactor or [])
        ),
        *({"name": name, "type": "normsys", "data": {"lo": lo, "hi": hi}} for name, (lo, hi) in normsys.items()),
        *([{"name": "lumi", "type": "lumi", "data": None}] if lumi else []),
    ]


def _factor_bounds(spec: Json, name: str, is_poi: bool) -> list[float]:
    """Wide enough not to bind: up to ten times what would explain all the data, and down to where a yield nears 0."""
    observed = {observation["name"]: np.array(observation["data"]) for observation in spec["observations"]}
    scaled, rest = ({channel: 0.0 * data for channel, data in observed.items()} for _ in range(2))
    for channel, sample in samples(spec):
        (scaled if any(modifier["name"] == name for modifier in sample["modifiers"]) else rest)[channel] += sample[
            "data"
        ]
    signal, background, data = (np.concatenate(list(each.values())) for each in (scaled, rest, observed))
    if not (signal > 0).any():
        raise UserError(f"'{name}' scales no events: its samples are empty in every region.")
    lowest = -0.9 * max(0, (background[signal > 0] / signal[signal > 0]).min()) if is_poi else 0
    return [float(lowest) + 0.0, float(max(10, 10 * (data[signal > 0].sum() + 10) / signal[signal > 0].sum()))]


def assemble(
    channels: list[Json],
    observed: Mapping[str, Array],
    poi: str | None,
    lumi_uncertainty: float,
    parameters: list[Json],
) -> Json:
    """A workspace's dict. The POI is `mu`, or else the first normfactor, unless one is named."""
    spec: Json = {
        "channels": channels,
        "observations": [{"name": name, "data": data.tolist()} for name, data in observed.items()],
    }
    factors = list(
        dict.fromkeys(m["name"] for _, s in samples(spec) for m in s["modifiers"] if m["type"] == "normfactor")
    )
    if not factors:
        raise UserError("There is nothing to fit: give a sample a normfactor, such as mu.")
    poi = poi or ("mu" if "mu" in factors else factors[0])
    if poi not in factors:
        raise unknown("normfactor", poi, factors)
    parameters = [
        *({"name": name, "inits": [1.0], "bounds": [_factor_bounds(spec, name, name == poi)]} for name in factors),
        *parameters,
    ]
    if any(modifier["type"] == "lumi" for _, sample in samples(spec) for modifier in sample["modifiers"]):
        reach = [max(1e-3, 1 - 10 * lumi_uncertainty), 1 + 10 * lumi_uncertainty]
        parameters.append(
            {"name": "lumi", "auxdata": [1.0], "sigmas": [lumi_uncertainty], "inits": [1.0], "bounds": [reach]}
        )
    return spec | {
        "measurements": [{"name": "measurement", "config": {"poi": poi, "parameters": parameters}}],
        "version": "1.0.0",
    }


def build_workspace(
    regions: Mapping[str, Mapping[str, Any]],
    *,
    normfactors: Mapping[str, str | list[str]],
    data: Mapping[str, Any] | None = None,
    normsys: Mapping[str, Mapping[str, tuple[float, float]]] | None = None,
    poi: str | None = None,
    luminosity_uncertainty: float = 0.0,
) -> pyhf.Workspace:
    """`regions` maps each region to its samples' histograms; `normfactors` and `normsys` are by sample.

    A region without `data` gets the sum of its samples (Asimov data). MC statistics are one `staterror` per region.
    """
    known = {name for templates in regions.values() for name in templates}
    for names, kind, options in (([*normfactors, *(normsys or {})], "sample", known), (data or {}, "region", regions)):
        for name in names:
            if name not in options:
                raise unknown(kind, name, options)
    channels, observed = [], {}
    for region, templates in regions.items():
        listed = []
        for name, histogram in templates.items():
            with about(f"Sample '{name}' in region '{region}'"):
                modifiers = normalisation(
                    normfactors.get(name), (normsys or {}).get(name, {}), luminosity_uncertainty > 0
                )
                modifiers.append(
                    {"name": f"staterror_{region}", "type": "staterror", "data": np.sqrt(variances(histogram)).tolist()}
                )
                listed.append({"name": name, "data": yields(histogram).tolist(), "modifiers": modifiers})
        if len({len(sample["data"]) for sample in listed}) != 1:
            raise UserError(f"Region '{region}' needs samples, all with the same bins.")
        total = np.sum([sample["data"] for sample in listed], axis=0)
        observed[region] = yields(data[region]) if data and region in data else total
        if len(observed[region]) != len(total):
            raise UserError(f"The data of '{region}' have {len(observed[region])} bins, and its samples {len(total)}.")
        if not total.any():
            raise UserError(f"Region '{region}' has no events in any sample. Check its cut and bins.")
        if (bad := (total < 0) | ((total == 0) & (observed[region] > 0))).any():
            index = np.argmax(bad)
            raise UserError(f"Bin {index} of region '{region}' predicts {total[index]:g} events. Use wider bins.")
        channels.append({"name": region, "samples": listed})
    return as_workspace(assemble(channels, observed, poi, luminosity_uncertainty, []))
