"""New workspaces, from histograms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyhf

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.sources import FORMULA, NormFactor
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import check_same_bins, variances, yields
from pyhf_neural.workspace.files import as_workspace, mark_made_up, samples

# A normfactor may rise to ten times what would explain all the data, with ten events to spare for empty data.
HEADROOM = 10
# A POI may fall 90% of the way to where a bin's yield would reach 0, so that a deficit has an unbiased estimate.
DEPTH = 0.9
# The luminosity's bounds, in units of its uncertainty.
LUMINOSITY_REACH = 10


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def normalisation(
    normfactor: str | Sequence[str] | None, normsys: Mapping[str, tuple[float, float]], lumi: bool
) -> list[Json]:
    """The modifiers that scale a whole sample."""
    for name in _listed(normfactor):
        if FORMULA.search(name):
            raise UserError(f"The normfactor '{name}' reads as a formula, but must be the name of a parameter.")
    return [
        *({"name": name, "type": "normfactor", "data": None} for name in _listed(normfactor)),
        *({"name": name, "type": "normsys", "data": {"lo": lo, "hi": hi}} for name, (lo, hi) in normsys.items()),
        *([{"name": "lumi", "type": "lumi", "data": None}] if lumi else []),
    ]


def _at_start(sample: Json, factors: Mapping[str, NormFactor], skip: str = "") -> Array:
    """The sample's yields with its normfactors, but for `skip`, at their starting values."""
    starts = [factors[m["name"]].start for m in sample["modifiers"] if m["name"] in factors.keys() - {skip}]
    return np.array(sample["data"]) * np.prod(starts)


def _free_bounds(spec: Json, name: str, is_poi: bool, factors: Mapping[str, NormFactor]) -> list[float]:
    observed = {observation["name"]: np.array(observation["data"]) for observation in spec["observations"]}
    scaled, rest = ({channel: 0.0 * data for channel, data in observed.items()} for _ in range(2))
    for channel, sample in samples(spec):
        is_scaled = any(modifier["name"] == name for modifier in sample["modifiers"])
        (scaled if is_scaled else rest)[channel] += _at_start(sample, factors, name)
    signal, background, data = (np.concatenate(list(each.values())) for each in (scaled, rest, observed))
    if not (filled := signal > 0).any():
        raise UserError(
            f"'{name}' scales no events: its samples are empty, or multiplied by a normfactor that starts at 0."
        )
    lowest = -DEPTH * max(0, (background[filled] / signal[filled]).min()) if is_poi else 0
    highest = HEADROOM * max(1, (data[filled].sum() + HEADROOM) / signal[filled].sum())
    start = factors.get(name, NormFactor()).start
    return [float(min(lowest, HEADROOM * start)) + 0.0, float(max(highest, HEADROOM * start))]


def choose_poi(poi: str | None, normfactors: list[str]) -> str:
    """`mu`, or else the first normfactor, unless one is named."""
    if not normfactors:
        raise UserError("There is nothing to fit: give a sample a normfactor, such as mu.")
    if poi and poi not in normfactors:
        raise unknown("normfactor", poi, normfactors)
    return poi or ("mu" if "mu" in normfactors else normfactors[0])


def assemble(
    channels: list[Json],
    observed: Mapping[str, Array],
    poi: str | None,
    lumi_uncertainty: float,
    parameters: list[Json],
    factors: Mapping[str, NormFactor] | None = None,
) -> Json:
    """A workspace's dict."""
    spec: Json = {
        "channels": channels,
        "observations": [{"name": name, "data": data.tolist()} for name, data in observed.items()],
    }
    modifiers = [modifier for _, sample in samples(spec) for modifier in sample["modifiers"]]
    names = list(dict.fromkeys(modifier["name"] for modifier in modifiers if modifier["type"] == "normfactor"))
    if both := {modifier["name"] for modifier in modifiers if modifier["type"] != "normfactor"} & set(names):
        raise UserError(f"'{min(both)}' names both a normfactor and a systematic. Rename one.")
    poi, factors, own = choose_poi(poi, names), factors or {}, []
    for name in names:
        factor = factors.get(name, NormFactor())
        bounds = list(factor.bounds or _free_bounds(spec, name, name == poi, factors))
        own.append(
            {"name": name, "inits": [factor.start], "bounds": [bounds]} | ({"fixed": True} if factor.fixed else {})
        )
    own += parameters
    if any(modifier["type"] == "lumi" for modifier in modifiers):
        # A luminosity stays positive, however large its uncertainty.
        reach = [max(1e-3, 1 - LUMINOSITY_REACH * lumi_uncertainty), 1 + LUMINOSITY_REACH * lumi_uncertainty]
        own.append({"name": "lumi", "auxdata": [1.0], "sigmas": [lumi_uncertainty], "inits": [1.0], "bounds": [reach]})
    measurement = {"name": "measurement", "config": {"poi": poi, "parameters": own}}
    return spec | {"measurements": [measurement], "version": "1.0.0"}


def sample_entry(
    name: str,
    region: str,
    histogram: Any,
    normfactor: str | Sequence[str] | None,
    normsys: Mapping[str, tuple[float, float]],
    factors: Mapping[str, NormFactor],
    lumi: bool,
) -> Json:
    """One sample of one channel, with its normalisation and its MC statistics."""
    acting = [each for each in _listed(normfactor) if region in (factors.get(each, NormFactor()).regions or [region])]
    with about(f"Sample '{name}' in region '{region}'"):
        errors = {"name": f"staterror_{region}", "type": "staterror", "data": np.sqrt(variances(histogram)).tolist()}
        modifiers = [*normalisation(acting, normsys, lumi), errors]
        return {"name": name, "data": yields(histogram).tolist(), "modifiers": modifiers}


def _check_totals(region: str, total: Array, observed: Array) -> None:
    if not total.any():
        raise UserError(f"Region '{region}' has no events in any sample. Check its cut and bins.")
    if (bad := (total < 0) | ((total == 0) & (observed > 0))).any():
        raise UserError(f"Bin {bad.argmax()} of region '{region}' predicts {total[bad][0]:g} events. Use wider bins.")
    if (bad := observed < 0).any():
        raise UserError(f"Bin {bad.argmax()} of region '{region}' has {observed[bad][0]:g} events in the data.")


def build_workspace(
    regions: Mapping[str, Mapping[str, Any]],
    *,
    normfactors: Mapping[str, str | Sequence[str]],
    data: Mapping[str, Any] | None = None,
    normsys: Mapping[str, Mapping[str, tuple[float, float]]] | None = None,
    poi: str | None = None,
    luminosity_uncertainty: float = 0.0,
    settings: Mapping[str, Any] | None = None,
) -> pyhf.Workspace:
    """Build a workspace from histograms. The MC statistics of each region become one `staterror`.

    Parameters
    ----------
    regions
        For each region, each sample's histogram of expected events, with variances. Any UHI histogram will do.
        Those of one region must have the same bins.
    normfactors
        For some samples, the name of the free parameter that scales it, or a list of several.
    data
        The observed histogram of each region. A region without one gets the sum of its samples (Asimov data), and is
        marked so that results are called expected.
    normsys
        For some samples, rate uncertainties as ``{name: (down, up)}``.
    poi
        The parameter of interest. The default is ``mu``, or else the first normfactor.
    luminosity_uncertainty
        The relative uncertainty of a ``lumi`` modifier on all samples.
    settings
        For some normfactors, their ``start``, ``bounds``, ``fixed`` and ``regions``, as in an analysis file.

    Examples
    --------
    >>> import hist
    >>> import pyhf_neural as pn
    >>> def filled(*weights):
    ...     return hist.Hist.new.Reg(2, 0, 2).Weight().fill([0, 1] * 1000, weight=weights * 1000)
    >>> samples = {"signal": filled(0.002, 0.02), "background": filled(0.1, 0.05)}
    >>> workspace = pn.build_workspace({"SR": samples}, normfactors={"signal": "mu"}, data={"SR": [104, 90]})
    >>> round(pn.fit(workspace)["mu"].value, 2)
    2.0
    """
    data, normsys = data or {}, normsys or {}
    factors = {name: NormFactor.parse(each) for name, each in (settings or {}).items()}
    for names, kind, known in (
        ([*normfactors, *normsys], "sample", [name for templates in regions.values() for name in templates]),
        ([*data, *(region for factor in factors.values() for region in factor.regions)], "region", list(regions)),
        (list(factors), "normfactor", [name for each in normfactors.values() for name in _listed(each)]),
    ):
        if strange := [name for name in names if name not in known]:
            raise unknown(kind, strange[0], known)
    channels, observed, lumi = [], {}, luminosity_uncertainty > 0
    for region, templates in regions.items():
        if not templates:
            raise UserError(f"Region '{region}' has no samples.")
        listed = [
            sample_entry(name, region, histogram, normfactors.get(name), normsys.get(name, {}), factors, lumi)
            for name, histogram in templates.items()
        ]
        with about(f"Region '{region}'"):
            check_same_bins(dict(templates) | ({"the data": data[region]} if region in data else {}))
        expected = np.sum([_at_start(sample, factors) for sample in listed], axis=0)
        observed[region] = yields(data[region]) if region in data else expected
        _check_totals(region, np.sum([sample["data"] for sample in listed], axis=0), observed[region])
        channels.append({"name": region, "samples": listed})
    spec = assemble(channels, observed, poi, luminosity_uncertainty, [], factors)
    made_up = [region for region in regions if region not in data]
    return as_workspace(mark_made_up(spec, made_up, "asimov") if made_up else spec)
