"""The regions, samples and data of a cabinetry config, as the keys of an analysis file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from pyhf_neural.aliases import Json
from pyhf_neural.config.regions import Region
from pyhf_neural.errors import UserError, optional, reading, unknown

# What an analysis file may add to a region that cabinetry fills from ntuples, without the two disagreeing.
ADDED_TO_A_REGION = {"blind", "validation", "label", "unit", "log"}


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
    return all("Variable" in region for region in config["Regions"])


def templates_of(config: Json) -> list[tuple[Json, Json, Json, str | None]]:
    """The region, sample, systematic and side of every histogram that cabinetry makes."""
    found: list[tuple[Json, Json, Json, str | None]] = []
    optional("cabinetry", "cabinetry").route.apply_to_all_templates(config, lambda *template: found.append(template))
    return found


def input_files(config: Json) -> list[Path]:
    """Every file or pattern that cabinetry will read."""
    templates, general = optional("cabinetry", "cabinetry").templates, config["General"]
    if from_ntuples(config):
        paths = [p for t in templates_of(config) for p in templates.builder._ntuple_paths(general["InputPath"], *t)]
    else:
        where = general["InputPath"], general.get("VariationPath", "")
        paths = [Path(templates.collector._histo_path(*where, *t).rpartition(":")[0]) for t in templates_of(config)]
    return list(dict.fromkeys(paths))


def _source(config: Json, sample: Json, regions: list[Json]) -> Json | None:
    """A sample's events, or None if each region reads other files, which no single source can stand for."""
    paths = optional("cabinetry", "cabinetry").templates.builder._ntuple_paths
    files = {tuple(paths(config["General"]["InputPath"], region, sample, {}, None)) for region in regions}
    if len(files) != 1:
        return None
    # cabinetry never falls back on a branch called `weight`, or on a layout's.
    source = {"files": list(files.pop()), "tree": sample["Tree"], "weight": sample.get("Weight", "1")}
    return source | ({"cut": sample["Filter"]} if "Filter" in sample else {})


def with_cabinetry(content: Json, folder: Path) -> Json:
    """An analysis file's content, with what its cabinetry config says filled in. Its own keys come on top."""
    path = folder / Path(str(content["cabinetry"])).expanduser()
    config = read_cabinetry(path, folder)
    ntuples, own = from_ntuples(config), {key: content.get(key) or {} for key in ("regions", "samples")}
    if not all(isinstance(each, dict) for each in own.values()):
        raise UserError("'regions' and 'samples' must list their entries by name.")
    for (key, entries), name in ((item, name) for item in own.items() for name in item[1]):
        if name not in (known := [each["Name"] for each in config[key.capitalize()]]):
            raise unknown(key[:-1], name, known, str(path))
        entries[name] = entries[name] if isinstance(entries[name], dict) else {"files": entries[name]}
    if ntuples and ({"luminosity", "eras", "data"} & content.keys()):
        raise UserError("cabinetry's config has the data, and its weights hold the luminosity: remove yours.")

    regions = {
        region["Name"]: {"observable": region["Variable"], "bins": region.get("Binning"), "cut": region.get("Filter")}
        if ntuples
        else {}
        for region in config["Regions"]
    }
    for name, key in product(own["regions"] if ntuples else (), set(Region.model_fields) - ADDED_TO_A_REGION):
        if key in own["regions"][name]:
            raise UserError(f"Region '{name}' takes its '{key}' from {path}: set it there.")
    filled: Json = {"regions": {name: each | own["regions"].get(name, {}) for name, each in regions.items()}}
    filled["samples"] = {}
    with calling_cabinetry(path) as cabinetry:
        for sample in config["Samples"]:
            inside = [
                each for each in config["Regions"] if cabinetry.configuration.region_contains_sample(each, sample)
            ]
            source, added = _source(config, sample, inside) if ntuples else None, own["samples"].get(sample["Name"], {})
            if sample.get("Data"):
                filled |= {"data": source} if source else {}
            elif source or added:
                where = {"regions": [each["Name"] for each in inside], "region_cuts": "Filter" not in sample}
                filled["samples"][sample["Name"]] = (source or {}) | where | added
    return content | filled
