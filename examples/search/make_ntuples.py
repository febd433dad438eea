"""Write toy ntuples for the search in analysis.yml: python make_ntuples.py [FOLDER] [--events N]

The events come from simple distributions, not from a generator. The data hold the backgrounds and no signal.
"""

import argparse
from pathlib import Path

import numpy as np
import uproot

LUMINOSITY = 1000  # 1/pb
# The cross-section in pb, the slopes of the mass and of MET in GeV, and the chance that each of two jets is b-tagged.
BACKGROUNDS = {
    "ttbar": (30.0, 170, 60, 0.65),
    "wjets": (40.0, 200, 40, 0.06),
    "singletop": (4.0, 190, 55, 0.45),
    "diboson": (2.0, 230, 50, 0.15),
}
SIGNAL_MASSES = (600, 800, 1000, 1200, 1400)


def kinematics(rng, size, mass_slope, met_slope, tag_rate, peak=None):
    mass = rng.normal(peak, 0.1 * peak, size) if peak else 300 + rng.gamma(1.5, mass_slope / 1.2, size)
    return {
        "mass": mass,
        "met": 20 + rng.exponential(met_slope, size) + 0.02 * mass,
        "lepton_pt": 25 + rng.exponential(30, size) + 0.03 * mass,
        "n_btags": rng.binomial(2, tag_rate, size).astype(np.int32),
    }


def with_variations(rng, events):
    """Adds the weights and the shifted branches that the systematics read."""
    size, hardness = len(events["mass"]), np.tanh(events["mass"] / 800 - 0.8)
    columns = events | {
        "genWeight": np.where(rng.random(size) < 0.05, -1.0, 1.0),
        "mass_jer": events["mass"] * rng.normal(1, 0.04, size),
        "sf_trigger": 1 + 0.03 * np.exp(-events["lepton_pt"] / 50),
        "w_top_pt": 1 - 0.05 * hardness,
    }
    sizes = {
        "sf_pileup": 0.02 * rng.normal(0.3, 1, size),
        "sf_btag": 0.03 * (events["n_btags"] - 1),
        "sf_mistag": 0.02 * events["n_btags"] * (1 + hardness),
        "sf_lepton": 0.01 + 1e-4 * events["lepton_pt"],
        "w_isr": 0.04 * hardness + 0.01,
        "w_fsr": 0.03 * np.tanh(events["met"] / 100 - 1),
        "w_scale": 0.1 * hardness,
    }
    for side, sign in (("up", 1), ("down", -1)):
        columns |= {f"{name}_{side}": 1 + sign * size for name, size in sizes.items()}
        for name, branch, shift in (("jes", "mass", 0.015), ("soft", "met", 0.02), ("scale", "lepton_pt", 0.01)):
            columns[f"{branch}_{name}_{side}"] = events[branch] * (1 + sign * shift)
    return columns


def write(path, **trees):
    with uproot.recreate(path) as file:
        for name, columns in trees.items():
            columns = {key: each.astype("f4") if each.dtype == "f8" else each for key, each in columns.items()}
            tree = file.mktree(name, {key: each.dtype for key, each in columns.items()})
            for start in range(0, len(columns["mass"]), 100_000):
                tree.extend({key: each[start : start + 100_000] for key, each in columns.items()})


def write_simulation(path, rng, events):
    """The nominal tree, and two in which the response to b jets is shifted."""
    nominal = with_variations(rng, events)
    kept = {name: nominal[name] for name in (*events, "genWeight")}
    shifted = {
        f"flavour_{side}": kept | {"mass": events["mass"] * (1 + sign * 0.004 * events["n_btags"])}
        for side, sign in (("up", 1), ("down", -1))
    }
    write(path, Events=nominal, **shifted)


def make_ntuples(folder, size=200_000, seed=1):
    rng, recorded = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for cross_section, *shape in BACKGROUNDS.values():
        recorded.append(kinematics(rng, rng.poisson(cross_section * LUMINOSITY), *shape))
    write(folder / "data.root", Events={key: np.concatenate([each[key] for each in recorded]) for key in recorded[0]})
    for name, (cross_section, *shape) in BACKGROUNDS.items():
        write_simulation(
            folder / f"{name}.root", rng, kinematics(rng, size // (1 if cross_section > 10 else 4), *shape)
        )
    for name, shape in (("shower", (173, 60, 0.64)), ("generator", (168, 62, 0.65))):
        write(folder / f"ttbar_{name}.root", Events=with_variations(rng, kinematics(rng, 2 * size, *shape)))
    for mass in SIGNAL_MASSES:
        write_simulation(folder / f"zprime{mass}.root", rng, kinematics(rng, size // 10, 0, 90, 0.65, peak=mass))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "ntuples")
    parser.add_argument("--events", type=int, default=200_000, help="The size of the largest nominal samples.")
    arguments = parser.parse_args()
    make_ntuples(arguments.folder, arguments.events)
