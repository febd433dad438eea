"""A workspace's templates as ROOT histograms, for TRExFitter, HistFactory and Combine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import uproot

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import as_hist, make_axis
from pyhf_neural.storage import atomic, file_name
from pyhf_neural.workspace.files import load_workspace, named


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


def write_histograms(workspace: Any, path: PathLike, *, edges: Mapping[str, Sequence[float]] | None = None) -> None:
    """Write, as Combine names them, `channel/sample`, `channel/sample_<name>Up` and `Down`, and `channel/data_obs`."""
    spec, histograms = load_workspace(workspace), {}
    for channel in spec["channels"]:
        data = np.array(named(spec["observations"], channel["name"], "observation")["data"], dtype=float)
        axis = make_axis("x", (edges or {}).get(channel["name"], range(len(data) + 1)))
        if len(axis) != len(data):
            raise UserError(f"Channel '{channel['name']}' has {len(data)} bins, and its edges give {len(axis)}.")
        contents = [("data_obs", data, abs(data))]
        for sample in channel["samples"]:
            nominal, stem = np.array(sample["data"], dtype=float), file_name(sample["name"])
            variance = sum(
                (np.square(m["data"]) for m in sample["modifiers"] if m["type"] in {"staterror", "shapesys"}),
                0 * nominal,
            )
            contents.append((stem, nominal, variance))
            for name, sides in shifted(sample).items():
                contents += [
                    (f"{stem}_{file_name(name)}{side}", each, variance * (each / np.where(nominal, nominal, 1)) ** 2)
                    for side, each in sides.items()
                ]
        for name, *sums in contents:
            key = f"{file_name(channel['name'])}/{name}"
            if key in histograms:
                raise UserError(f"Two histograms would both be called {key}. Rename a sample or a systematic.")
            histograms[key] = as_hist(axis, np.array(sums))
    with atomic(path) as partial, partial.open("w+b") as handle, uproot.recreate(handle) as file:
        file.update(histograms)
