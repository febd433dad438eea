"""The regions, samples and data of a cabinetry config, as the keys of an analysis file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyhf_neural.aliases import Json
from pyhf_neural.config.regions import SELECTION
from pyhf_neural.errors import UserError, optional, reading, unknown

ADDED_TO_A_SAMPLE = {"label", "point", "friends"}


@contextmanager
def calling_cabinetry(path: Path) -> Iterator[Any]:
    """cabinetry's errors name the config. Its log is off, since it lists the empty bins of blinded data."""
    cabinetry, log = optional("cabinetry", "cabinetry"), logging.getLogger("cabinetry")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with reading(f"{path} with cabinetry"):
            yield cabinetry
    finally:
        log.setLevel(level)


def read_cabinetry(path: Path, folder: Path) -> Json:
    """The config with its input path made absolute.

    cabinetry reads it relative to where it is started. That is the config's folder, or else the analysis file's.
    """
    with calling_cabinetry(path) as cabinetry:
        config = cabinetry.configuration.load(path)
        given, candidates = config["General"]["InputPath"], []
        for start in (path.parent, folder):
            candidates.append(config | {"General": config["General"] | {"InputPath": str(start / given)}})
        if "://" in given:
            return config
        found = (each for each in candidates if any(Path("/").glob(str(input_files(each)[0].relative_to("/")))))
        return next(found, candidates[0])


def from_ntuples(config: Json) -> bool:
    return all("Variable" in each for each in config["Regions"]) and all("Tree" in each for each in config["Samples"])


def templates_of(config: Json) -> list[tuple[Json, Json, Json, str | None]]:
    """The region, sample, systematic and side of every histogram that cabinetry makes."""
    found: list[tuple[Json, Json, Json, str | None]] = []
    optional("cabinetry", "cabinetry").route.apply_to_all_templates(config, lambda *template: found.append(template))
    return found


def histogram_path(config: Json, *template: Any) -> str:
    """The `file:name` of an input histogram."""
    collector, general = optional("cabinetry", "cabinetry").templates.collector, config["General"]
    return collector._histo_path(general["InputPath"], general.get("VariationPath", ""), *template)


def ntuple_paths(config: Json, *template: Any) -> list[Path]:
    return optional("cabinetry", "cabinetry").templates.builder._ntuple_paths(config["General"]["InputPath"], *template)


def input_files(config: Json) -> list[Path]:
    """Every file or pattern that cabinetry will read."""
    if from_ntuples(config):
        paths = [path for template in templates_of(config) for path in ntuple_paths(config, *template)]
    else:
        paths = [Path(histogram_path(config, *template).rpartition(":")[0]) for template in templates_of(config)]
    return list(dict.fromkeys(paths))


def _source(config: Json, sample: Json, regions: list[Json]) -> Json | None:
    """A sample's events, or None if each region reads other files, which no single source can stand for."""
    files = {tuple(ntuple_paths(config, region, sample, {}, None)) for region in regions}
    if len(files) != 1:
        return None
    # cabinetry never falls back on a branch called `weight`, or on a layout's.
    source = {"files": list(files.pop()), "tree": sample["Tree"], "weight": sample.get("Weight", "1")}
    return source | ({"cut": sample["Filter"]} if "Filter" in sample else {})


def _region(config: Json, region: Json) -> Json:
    """Where cabinetry reads histograms, the bins are those of the data's."""
    found = {"observable": region.get("Variable"), "bins": region.get("Binning"), "cut": region.get("Filter")}
    if not from_ntuples(config):
        data = next(sample for sample in config["Samples"] if sample.get("Data"))
        reader = optional("cabinetry.contrib.histogram_reader", "cabinetry")
        found["bins"] = reader.with_uproot(histogram_path(config, region, data, {}, None)).axes[0].edges.tolist()
    return {key: value for key, value in found.items() if value is not None}


def _samples(config: Json, own: Json) -> Json:
    """The keys `samples` and `data`. A sample whose events are unknown is left out."""
    contains, found = optional("cabinetry", "cabinetry").configuration.region_contains_sample, Json(samples={})
    for sample in config["Samples"]:
        inside, added = [each for each in config["Regions"] if contains(each, sample)], own.get(sample["Name"], {})
        source = _source(config, sample, inside) if from_ntuples(config) else None
        if sample.get("Data"):
            found |= {"data": source} if source else {}
        elif source and (ignored := added.keys() - ADDED_TO_A_SAMPLE):
            raise UserError(
                f"Sample '{sample['Name']}' is filled by cabinetry, which would ignore its '{min(ignored)}'."
            )
        elif source or added:
            where = {"regions": [each["Name"] for each in inside], "region_cuts": "Filter" not in sample}
            found["samples"][sample["Name"]] = (source or {}) | where | added
    return found


def _own_entries(content: Json, key: str, config: Json, path: Path) -> Json:
    """What the analysis file adds to cabinetry's regions or samples."""
    entries, known = content.get(key) or {}, [each["Name"] for each in config[key.capitalize()]]
    if not isinstance(entries, dict):
        raise UserError(f"'{key}' must list its entries by name.")
    for name in (name for name in entries if name not in known):
        raise unknown(key[:-1], name, known, str(path))
    return {name: each if isinstance(each, dict) else {"files": each} for name, each in entries.items()}


def with_cabinetry(content: Json, folder: Path) -> Json:
    """An analysis file's content, with what its cabinetry config says filled in. Its own keys come on top."""
    path = folder / Path(str(content["cabinetry"])).expanduser()
    config = read_cabinetry(path, folder)
    own_regions, own_samples = (_own_entries(content, key, config, path) for key in ("regions", "samples"))
    if from_ntuples(config) and {"luminosity", "eras", "data"} & content.keys():
        raise UserError("cabinetry's config has the data, and its weights hold the luminosity: remove yours.")
    with calling_cabinetry(path):
        regions = {region["Name"]: _region(config, region) for region in config["Regions"]}
        samples = _samples(config, own_samples)
    if "luminosity" in content and not (own_samples or content.get("unfolding")):
        raise UserError("The luminosity would have no effect on cabinetry's histograms: remove it.")
    for name, own in own_regions.items():
        if fixed := own.keys() & (SELECTION if from_ntuples(config) else regions[name].keys()):
            raise UserError(f"Region '{name}' takes its '{min(fixed)}' from {path}: remove it here.")
    return content | samples | {"regions": {name: each | own_regions.get(name, {}) for name, each in regions.items()}}
