"""A Spectrum as JSON, and the migration of version 1 files."""

from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import reading
from pyhf_neural.results.budget import Shift
from pyhf_neural.results.observable import Axis, Functions, Observable
from pyhf_neural.results.response import Cells, Migration, Response
from pyhf_neural.storage import check_stamp, read_json, stamp, write_json

if TYPE_CHECKING:
    from pyhf_neural.results.spectrum import Spectrum

Loaded = TypeVar("Loaded", bound="Spectrum")


def write(spectrum: "Spectrum", path: PathLike) -> None:
    content = stamp("spectrum") | _content(spectrum)
    if spectrum.is_gaussian and not (spectrum.is_normalised or spectrum.is_cross_section):
        content["encoding"] = spectrum.encoding._asdict()
    write_json(path, content, indent=None)


def read(kind: type[Loaded], path: PathLike, functions: Functions) -> Loaded:
    content = read_json(path)
    check_stamp(content, "spectrum", path)
    with reading(path):
        return _spectrum(kind, _from_version_1(content) if content["format_version"] == 1 else content, functions)


def _content(spectrum: "Spectrum") -> Json:
    plain = {each.name: getattr(spectrum, each.name) for each in fields(spectrum) if each.name != "functions"}
    return plain | {
        "responses": {name: _response_content(each) for name, each in spectrum.responses.items()},
        "variations": {name: each._asdict() for name, each in spectrum.variations.items()},
        "migrations": {name: each.counts for name, each in spectrum.migrations.items()},
        "fiducial": spectrum.fiducial and _content(spectrum.fiducial),
        "settings": spectrum.settings.model_dump(),
    }


def _response_content(response: Response) -> Json:
    axes = {"axes": response.observable.axes, "truth_axes": response.cells.fine, "class_axes": response.cells.classes}
    listed = {key: [axis._asdict() for axis in each] for key, each in axes.items()}
    return listed | {"cut": response.observable.cut, "A": response.matrix, "truth": response.truth}


def _spectrum(kind: type[Loaded], content: Json, functions: Functions) -> Loaded:
    parsed: Json = {name: np.array(content[name]) for name in ("values", "offset", "entries", "reco", "subtracted")} | {
        "responses": {name: _response(each) for name, each in content["responses"].items()},
        "sources": {name: np.array(each) for name, each in content["sources"].items()},
        "variations": {
            name: Shift(each["kind"], np.array(each["up"]), np.array(each["down"]))
            for name, each in content["variations"].items()
        },
        "migrations": {name: Migration(np.array(each)) for name, each in content["migrations"].items()},
        "fiducial": content["fiducial"] and _spectrum(kind, content["fiducial"], functions),
        "settings": UnfolderSettings.parse(content["settings"]),
        "functions": dict(functions),
    }
    return kind(**{each.name: (content | parsed)[each.name] for each in fields(kind)})


def _response(content: Json) -> Response:
    axes, fine, classes = (
        [Axis(**axis | {"edges": np.array(axis["edges"])}) for axis in content[key]]
        for key in ("axes", "truth_axes", "class_axes")
    )
    return Response(
        Observable(axes, content["cut"]), Cells(fine, classes), np.array(content["A"]), np.array(content["truth"])
    )


def _from_version_1(content: Json) -> Json:
    """Version 1 called the finite simulation `training`, had one-sided detector shifts, and ran no checks.

    It did not keep the subtracted backgrounds either, so the luminosity's uncertainty is refused where it had some.
    """
    sources = {"simulation" if name == "training" else name: each for name, each in content["sources"].items()}
    return content | {
        "sources": sources,
        "variations": {
            name: {"kind": "detector", "up": up, "down": np.negative(up)} for name, up in content["shifts"].items()
        },
        "subtracted": np.zeros(len(content["values"])),
        "weight": None,
        "migrations": {},
        "validation": {},
        "fiducial": None,
        "provenance": content["provenance"] | {"format_version": 1},
        "luminosity": None,
        "luminosity_uncertainty": 0.0,
        "is_cross_section": False,
        "function_names": [],
    }
