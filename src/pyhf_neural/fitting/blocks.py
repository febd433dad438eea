"""Which per-bin parameters act on which bins."""

from collections.abc import Sequence

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.parameters import FitParameters
from pyhf_neural.fitting.templates import ChannelTables


def _linked(channels: Sequence[ChannelTables]) -> list[list[ChannelTables]]:
    """Channels that share a shapefactor, directly or through others, form one group."""
    groups: list[tuple[set[str], list[ChannelTables]]] = []
    for channel in channels:
        shared, members = {name for name, kind in channel.per_bin.items() if kind == "shapefactor"}, [channel]
        for group in [group for group in groups if group[0] & shared] if shared else ():
            groups = [each for each in groups if each is not group]
            shared, members = shared | group[0], group[1] + members
        groups.append((shared, members))
    return [members for _, members in groups]


class Blocks:
    """Per-bin parameters in blocks that don't touch each other, so that their part of the Hessian is block-diagonal.

    A block is one bin, or the same bin of all channels that share a shapefactor. `index` is (blocks, slots), and gives
    the parameter in each slot. Where `present` is false the slot is padding.
    """

    def __init__(self, channels: Sequence[ChannelTables], parameters: FitParameters) -> None:
        self.wide, groups = parameters.wide, _linked(channels)
        # A staterror that spans channels has its own parameters for each, one channel after the other.
        first, placed = {}, {name: span.start for name, span in parameters.spans.items()}
        for channel in channels:
            for name, kind in channel.per_bin.items():
                first[channel.name, name] = placed[name]
                placed[name] += channel.size * (kind == "staterror")
        self.slot: dict[str, dict[str, int]] = {}
        self.block = np.zeros(channels[-1].bins.stop, dtype=int)
        starts, count = [], 0
        for group in groups:
            slots: dict[int, int] = {}
            for each in group:
                self.slot[each.name] = {
                    key: slots.setdefault(first[each.name, key], len(slots)) for key in each.per_bin
                }
                self.block[each.bins] = np.arange(count, count + each.size)
            starts.append((slice(count, count + group[0].size), list(slots)))
            count += group[0].size
        self.slots = max(len(each) for _, each in starts)
        self.index, self.present = np.zeros((count, self.slots), dtype=int), np.zeros((count, self.slots), dtype=bool)
        for rows, firsts in starts:
            self.index[rows, : len(firsts)] = np.add.outer(np.arange(rows.stop - rows.start), firsts)
            self.present[rows, : len(firsts)] = True
        self.of_bins, self.shared = self.index[self.block], len(groups) < len(channels)
        self._places = np.flatnonzero(self.present)[np.argsort(self.index[self.present])]

    def summed(self, by_bin: Array) -> Array:
        """From (fits, bins, ...) to (fits, blocks, ...)."""
        if not self.shared:
            return by_bin
        sums = np.zeros((len(by_bin), len(self.index), *by_bin.shape[2:]))
        np.add.at(sums.swapaxes(0, 1), self.block, by_bin.swapaxes(0, 1))
        return sums

    def split(self, vectors: Array) -> tuple[Array, Array]:
        """From (fits, parameters) to (fits, wide) and (fits, blocks, slots), with zeros in the padding."""
        return vectors[:, : self.wide], vectors.take(self.index, axis=1) * self.present

    def join(self, wide: Array, local: Array) -> Array:
        return np.concatenate([wide, local.reshape(len(wide), self.index.size).take(self._places, axis=1)], axis=1)
