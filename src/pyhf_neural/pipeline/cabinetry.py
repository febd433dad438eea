"""The workspace of a cabinetry config, built by cabinetry itself."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import uproot

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.cabinetry import (
    calling_cabinetry,
    from_ntuples,
    histogram_path,
    input_files,
    ntuple_paths,
    read_cabinetry,
    templates_of,
)
from pyhf_neural.errors import UserError, about, optional, reading
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import read_json, write_json
from pyhf_neural.workspace.files import editable, mark_made_up


def cabinetry_files(path: Path, folder: Path) -> list[Path]:
    config = read_cabinetry(path, folder)
    with calling_cabinetry(path):
        return [] if "://" in config["General"]["InputPath"] else list(inputs.files_of(input_files(config)))


def check_names(config: Json) -> None:
    """cabinetry cuts a histogram's file name at its last dot, and then silently reads one histogram for another."""
    name_of = optional("cabinetry", "cabinetry").histo.name
    names = [name_of(*template, template=side) for *template, side in templates_of(config)]
    stems = Counter(str(Path(name).with_suffix("")) for name in names)
    for name in names:
        if "/" in name or stems[str(Path(name).with_suffix(""))] > 1:
            raise UserError(
                f"cabinetry can't store the histogram '{name}' in a file of its own. Take dots and slashes out of the "
                "names in its config, and keep them distinct when joined by underscores."
            )


def check_blinding(config: Json, blind: list[str]) -> None:
    for sample in (sample for sample in config["Samples"] if blind and sample.get("Data") and "Filter" in sample):
        raise UserError(
            f"cabinetry applies the Filter of '{sample['Name']}' in place of the regions', so the events of "
            f"'{blind[0]}', which is blind, would show in the others. Move it into the regions' filters."
        )


def _try_template(config: Json, *template: Any) -> None:
    """Read the first entries as cabinetry will, with uproot's own expressions."""
    if not from_ntuples(config):
        name = histogram_path(config, *template)
        with reading(name), uproot.open(name):
            return
    rules = optional("cabinetry", "cabinetry").templates.builder
    # A weight may be a plain number, which uproot takes only as part of an expression.
    texts = [rules._variable(*template), f"({rules._variable(*template)}) * ({rules._weight(*template) or 1})"]
    for path in inputs.files_of(ntuple_paths(config, *template)):
        with reading(path), uproot.open({path: rules._position_in_file(*template[1:])}) as tree:
            tree.arrays(texts, cut=rules._filter(*template), entry_stop=1)


def template_checks(path: Path, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    config = read_cabinetry(path, folder)
    for template in templates_of(config):
        yield f"{path.name}, sample '{template[1]['Name']}'", partial(_try_template, config, *template)


def _build(path: Path, config: Json, blind: list[str]) -> Json:
    check_names(config)
    check_blinding(config, blind)
    # Its histograms hold the blinded data, and must not replace those that the user made with it.
    with TemporaryDirectory() as scratch, calling_cabinetry(path) as cabinetry, np.errstate(all="ignore"):
        config = config | {"General": config["General"] | {"HistogramFolder": scratch}}
        (cabinetry.templates.build if from_ntuples(config) else cabinetry.templates.collect)(config)
        cabinetry.templates.postprocess(config)
        spec = cabinetry.workspace.build(config, with_validation=False)
    for channel, observation in zip(spec["channels"], spec["observations"], strict=True):
        if channel["name"] in blind:
            observation["data"] = np.sum([sample["data"] for sample in channel["samples"]], axis=0).tolist()
    with about(f"The workspace that cabinetry built from {path}"):
        return editable(mark_made_up(spec, blind, "blind") if blind else spec)


def cabinetry_workspace(analysis: Analysis, path: Path, folder: Path, steps: Steps) -> Json:
    config, blind = read_cabinetry(path, folder), list(inputs.blind_regions(analysis))
    stored = steps.file(
        "cabinetry",
        [path, cabinetry_files(path, folder), blind],
        "histograms/cabinetry.json",
        lambda target: write_json(target, _build(path, config, blind), indent=None),
    )
    return read_json(stored)
