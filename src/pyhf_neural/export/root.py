"""A workspace's templates as ROOT histograms, for TRExFitter, HistFactory and Combine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import uproot

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import as_hist, make_axis
from pyhf_neural.storage import atomic, file_name
from pyhf_neural.workspace.files import load_workspace, made_up, named


def shifted(sample: Json) -> dict[str, dict[str, Array]]:
    """For each normsys or histosys parameter, the sample's yields at +1 ("Up") and -1 ("Down")."""
    found: dict[str, dict[str, Array]] = {}
    # The shape comes first, since a normsys of the same name multiplies it.
    for modifier in sorted(sample["modifiers"], key=lambda modifier: modifier["type"]):
        if modifier["type"] in {"histosys", "normsys"}:
            sides = found.setdefault(
                modifier["name"], dict.fromkeys(("Up", "Down"), np.array(sample["data"], dtype=float))
            )
            for side, key in (("Up", "hi"), ("Down", "lo")):
                data = modifier["data"]
                sides[side] = (
                    sides[side] * data[key] if modifier["type"] == "normsys" else np.array(data[f"{key}_data"])
                )
    return found


def nominal_luminosity(spec: Json) -> float:
    """The factor that a `lumi` modifier stands for. It is 1 in our workspaces, but HistFactory's may keep it apart."""
    parameters = spec["measurements"][0]["config"]["parameters"]
    return next((float(each["auxdata"][0]) for each in parameters if each["name"] == "lumi" and "auxdata" in each), 1.0)


def write_histograms(workspace: Any, path: PathLike, *, edges: Mapping[str, Sequence[float]] | None = None) -> None:
    """Write a workspace's templates to a ROOT file, under the names that Combine expects.

    The histograms are `channel/sample`, `channel/sample_<parameter>Up` and `Down`, and `channel/data_obs`. They hold
    numbers of events, with the luminosity included and without any normalisation factor. Data that are made up, as
    in a blinded channel, are called `data_asimov`.

    Parameters
    ----------
    workspace
        A workspace, or the name of its file.
    path
        The ROOT file to write.
    edges
        The bin edges of each channel. By default the bins are numbered.

    Examples
    --------
    >>> import pyhf, uproot
    >>> from pyhf_neural import write_histograms
    >>> model = pyhf.simplemodels.uncorrelated_background([5.0, 9.0], [50.0, 30.0], [3.0, 2.0])
    >>> write_histograms(pyhf.Workspace.build(model, [53, 41, 0, 0]), "templates.root")
    >>> with uproot.open("templates.root") as file:
    ...     file["singlechannel/background"].errors()
    array([3., 2.])
    """
    spec, histograms = load_workspace(workspace), {}
    luminosity, invented = nominal_luminosity(spec), made_up(spec)
    for channel in spec["channels"]:
        data = np.array(named(spec["observations"], channel["name"], "observation")["data"], dtype=float)
        axis = make_axis("x", (edges or {}).get(channel["name"], range(len(data) + 1)))
        if len(axis) != len(data):
            raise UserError(f"Channel '{channel['name']}' has {len(data)} bins, and its edges give {len(axis)}.")
        contents = [("data_asimov" if channel["name"] in invented else "data_obs", data, abs(data))]
        for sample in channel["samples"]:
            nominal, stem = np.array(sample["data"], dtype=float), file_name(sample["name"])
            variance = sum(
                (np.square(m["data"]) for m in sample["modifiers"] if m["type"] in {"staterror", "shapesys"}),
                0 * nominal,
            )
            scale = luminosity if any(modifier["type"] == "lumi" for modifier in sample["modifiers"]) else 1.0
            contents.append((stem, scale * nominal, scale**2 * variance))
            for name, sides in shifted(sample).items():
                for side, each in sides.items():
                    # A variation keeps the nominal's relative error, or its absolute one in an empty bin.
                    ratio = np.divide(each, nominal, out=np.ones(len(each)), where=nominal != 0)
                    contents.append((f"{stem}_{file_name(name)}{side}", scale * each, (scale * ratio) ** 2 * variance))
        for name, *sums in contents:
            key = f"{file_name(channel['name'])}/{name}"
            if key in histograms:
                raise UserError(f"Two histograms would both be called {key}. Rename a sample or a systematic.")
            histograms[key] = as_hist(axis, np.array(sums))
    with atomic(path) as partial, partial.open("w+b") as handle, uproot.recreate(handle) as file:
        file.update(histograms)
