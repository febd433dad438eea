"""Whole events from a toy detector, with everything that makes them hard: misses, fakes and correlations."""

import awkward as ak
import numpy as np

SETTINGS = {
    "collections": {
        "jet": {"truth": "GenJet", "reco": "Jet", "cut": "pt > 30", "extra": ["charge", "tag"]},
        "met": {"truth": "GenMET", "reco": "MET"},
    },
    "features": {"tracks": {"truth": "true_tracks", "reco": "tracks"}},
    "selection": "Length$(jet_pt) >= 2",
}
RESOLUTION, EFFICIENCY, TRIGGER = 0.15, 0.93, 0.85


def events(size, rng, slope=50.0, peak=None):
    """Two or three jets with a falling or a peaked pT, a MET that balances them exactly, and a count of tracks.

    The measured MET says little, so only a joint draw of the jets and the MET restores the balance.
    """
    shape = (size, 3)
    pt, eta = 22 + rng.exponential(slope, shape), rng.normal(0, 1, shape)
    if peak:
        pt = peak * rng.lognormal(0, 0.3, shape)
    phi, charge = rng.uniform(-np.pi, np.pi, shape), rng.choice([-1, 1], shape)
    true = np.arange(3) < rng.integers(2, 4, (size, 1))
    met = -(pt * true * np.exp(1j * phi)).sum(axis=1)
    measured = met + 40 * (rng.normal(size=size) + 1j * rng.normal(size=size))
    # The third slot of a two-jet event sometimes holds a soft spurious jet.
    seen = np.where(true, rng.random(shape) < EFFICIENCY, rng.random(shape) < 0.1)
    reco_pt = np.where(true, pt * np.exp(rng.normal(0, RESOLUTION, shape)), 25 + rng.exponential(8, shape))
    tracks = rng.poisson(4, size)
    jets = {"pt": pt, "eta": eta, "phi": phi, "mass": 0.1 * pt, "charge": charge}
    found = {
        "pt": reco_pt,
        "eta": eta + rng.normal(0, 0.02, shape),
        "phi": phi + rng.normal(0, 0.02, shape),
        "mass": 0.1 * reco_pt * rng.lognormal(0, 0.2, shape),
        "charge": charge,
        "tag": rng.random(shape),
    }
    columns = {f"GenJet_{name}": ak.unflatten(values[true], true.sum(axis=1)) for name, values in jets.items()}
    columns |= {f"Jet_{name}": ak.unflatten(values[seen], seen.sum(axis=1)) for name, values in found.items()}
    for prefix, vector in (("GenMET", met), ("MET", measured)):
        columns |= {f"{prefix}_pt": abs(vector), f"{prefix}_phi": np.angle(vector)}
    return columns | {
        "true_tracks": tracks,
        "tracks": rng.binomial(tracks, 0.9),
        "trigger": rng.random(size) < TRIGGER,
    }


def reco_only(columns):
    return {name: values for name, values in columns.items() if not name.startswith(("Gen", "true"))}


def fiducial(columns):
    """The events that pass the truth selection, with only the jets that pass their cut, hardest first."""
    kept = ak.argsort(columns["GenJet_pt"], ascending=False)
    kept = kept[columns["GenJet_pt"][kept] > 30]
    table = ak.Array({name: each[kept] if name.startswith("GenJet") else each for name, each in columns.items()})
    return table[ak.num(kept) >= 2]
