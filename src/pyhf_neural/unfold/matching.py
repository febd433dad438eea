"""Which truth object each reco object came from."""

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.events.objects import Objects, wrap


def match_by_distance(truth: Objects, reco: Objects, limit: float) -> Array:
    """Each reco object's truth slot, or -1. The closest pairs go first, and no object is used twice."""
    partner = np.full(reco.present.shape, -1)
    entry, slot, other = np.nonzero(reco.present[:, :, None] & truth.present[:, None, :])
    gap = reco.values[entry, slot, 1:3] - truth.values[entry, other, 1:3]
    distance = np.hypot(gap[:, 0], wrap(gap[:, 1]))
    left = np.flatnonzero(distance < limit)
    left = left[np.argsort(distance[left], kind="stable")]
    taken = np.zeros(truth.present.shape, dtype=bool)
    while len(left):
        best = left[np.unique(entry[left], return_index=True)[1]]
        partner[entry[best], slot[best]] = other[best]
        taken[entry[best], other[best]] = True
        left = left[(partner[entry[left], slot[left]] < 0) & ~taken[entry[left], other[left]]]
    return partner


def match_by_index(truth: Objects, reco: Objects, index: Array) -> Array:
    """An index that is negative or past the list's end is no match. Of two claims, the first stands."""
    inside = reco.present & (index >= 0) & (index < truth.present.shape[1])
    entry, slot = np.nonzero(inside)
    other = index[entry, slot].astype(int)
    first = np.unique(entry * truth.present.shape[1] + other, return_index=True)[1]
    first = first[truth.present[entry[first], other[first]]]
    partner = np.full(reco.present.shape, -1)
    partner[entry[first], slot[first]] = other[first]
    return partner
