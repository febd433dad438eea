"""A workspace's channels, read into arrays. A template is one sample in one channel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyhf_neural.aliases import Array, Json

PER_BIN = ("shapefactor", "shapesys", "staterror")
_TYPES = ("histosys", "lumi", "normfactor", "normsys", *PER_BIN)


class TemplateTables:
    """`modifiers` holds their data by type and name. `shifts` is (histosys, 2, bins) and `norms` (normsys, 2).

    Both have the low side before the high one.
    """

    def __init__(self, sample: Json) -> None:
        self.nominal = np.array(sample["data"], dtype=float)
        self.modifiers: dict[str, dict[str, Any]] = {kind: {} for kind in _TYPES}
        for modifier in sample["modifiers"]:
            self.modifiers[modifier["type"]][modifier["name"]] = modifier["data"]
        shifts, norms = self.modifiers["histosys"].values(), self.modifiers["normsys"].values()
        sides = [side for each in shifts for side in (each["lo_data"], each["hi_data"])]
        self.shifts = np.array(sides, dtype=float).reshape(len(shifts), 2, len(self.nominal))
        self.norms: Array = np.array([[each["lo"] for each in norms], [each["hi"] for each in norms]], dtype=float).T


class ChannelTables(NamedTuple):
    """`bins` is the channel's place among all bins. `per_bin` gives the type of each of its per-bin modifiers."""

    name: str
    bins: slice
    samples: dict[str, TemplateTables]
    per_bin: dict[str, str]

    @property
    def size(self) -> int:
        return int(self.bins.stop - self.bins.start)


def read_channels(channels: Sequence[Json], known: dict[int, TemplateTables] | None = None) -> list[ChannelTables]:
    """Channels and samples in alphabetical order, as in pyhf. `known` has samples that were read before, by `id`."""
    result, start = [], 0
    for channel in sorted(channels, key=lambda channel: channel["name"]):
        samples = {
            sample["name"]: (known or {}).get(id(sample)) or TemplateTables(sample)
            for sample in sorted(channel["samples"], key=lambda sample: sample["name"])
        }
        per_bin = {name: kind for sample in samples.values() for kind in PER_BIN for name in sample.modifiers[kind]}
        bins = slice(start, start + len(channel["samples"][0]["data"]))
        result.append(ChannelTables(channel["name"], bins, samples, per_bin))
        start = bins.stop
    return result
