"""Toy samples with known answers, for the benchmarks and the tests."""

import awkward as ak
import numpy as np

SLOPE, ETA_SHIFT, THIRD = (60.0, 50.0), 0.15, (0.5, 0.35)


def events(size, rng, alternative=False, negative=0.0, corner=25.0):
    """Events with two or three jets. The alternative's are softer, shifted in eta, and less often three.

    A share `negative` of the weights is -1, mostly at high pT, while the signed density stays the same. In those
    events, every jet's pT is above `corner`.
    """
    extra = round(size * negative)

    def draw(count, slope, lowest=25.0):
        jets = 2 + (rng.random(count) < THIRD[alternative])
        total = jets.sum()
        columns = {
            "Jet_pt": lowest + rng.exponential(slope, total),
            "Jet_eta": rng.normal(ETA_SHIFT * alternative, 1, total),
            "Jet_phi": rng.uniform(-np.pi, np.pi, total),
            "Jet_mass": rng.gamma(4, 2.5, total),
        }
        return ak.Array({name: ak.unflatten(values.astype("f4"), jets) for name, values in columns.items()})

    # Equally many events of weight +1 and -1 from one harder spectrum cancel, but their absolute weights don't.
    sample = ak.concatenate([draw(size - 2 * extra, SLOPE[alternative]), draw(2 * extra, 75.0, corner)])
    sample["weight"] = np.where(np.arange(size) < size - extra, 1.0, -1.0)
    sample["HT"], sample["lead"] = ak.sum(sample.Jet_pt, axis=1), ak.max(sample.Jet_pt, axis=1, mask_identity=False)
    sample["eta"], sample["nJet"] = sample.Jet_eta[:, 0], ak.num(sample.Jet_pt)
    return sample


def true_ratio(sample):
    per_jet = np.log(SLOPE[0] / SLOPE[1]) - (sample.Jet_pt - 25) * (1 / SLOPE[1] - 1 / SLOPE[0])
    per_jet = per_jet + ETA_SHIFT * sample.Jet_eta - ETA_SHIFT**2 / 2
    count = np.where(ak.num(sample.Jet_pt) == 3, THIRD[1] / THIRD[0], (1 - THIRD[1]) / (1 - THIRD[0]))
    return ak.to_numpy(np.exp(ak.sum(per_jet, axis=1)) * count)


def resonance(size, rng, mass, share=0.3):
    """Four jets. In a share of the events, two of them come from a particle of this mass, with a width of 1.5%."""
    sample = {
        "Jet_pt": 25 + rng.exponential(50, (size, 4)),
        "Jet_eta": rng.normal(0, 1, (size, 4)),
        "Jet_phi": rng.uniform(-np.pi, np.pi, (size, 4)),
    }
    # Scaling both pT by a factor scales the pair's mass by the same.
    factor = np.where(rng.random(size) < share, rng.normal(mass, 0.015 * mass, size) / pair_masses(sample)[:, 0], 1)
    sample["Jet_pt"][:, :2] *= factor[:, None]
    return sample


def pair_masses(sample):
    """Of all pairs of the massless jets of `resonance`, (events, 6)."""
    first, second = np.triu_indices(4, 1)
    pt, eta, phi = (sample[f"Jet_{name}"] for name in ("pt", "eta", "phi"))
    opening = np.cosh(eta[:, first] - eta[:, second]) - np.cos(phi[:, first] - phi[:, second])
    return np.sqrt(2 * pt[:, first] * pt[:, second] * opening)


GAUSSIAN = {"x": {"truth": "truth", "reco": "reco"}}
NOISE = 0.5


def gaussian(size, rng, mean=0.0, width=1.0):
    truth = rng.normal(mean, width, size)
    return {"truth": truth, "reco": truth + rng.normal(0, NOISE, size)}


def gaussian_posterior(reco, mean=0.0, width=1.0):
    gain = width**2 / (width**2 + NOISE**2)
    return mean + gain * (reco - mean), np.sqrt(gain) * NOISE


def jets(size, rng, slope=30.0, peak=None):
    """Truth jets, two per event, from a falling spectrum or a peak. A peak's two jets have nearly the same pT."""
    pt = 20 + rng.exponential(slope, size)
    if peak:
        pt = np.repeat(peak * np.exp(rng.normal(0, 0.1, size // 2 + 1)), 2)[:size] * np.exp(rng.normal(0, 0.03, size))
    return {
        "pt": pt,
        "eta": rng.normal(0, 1.2, size).clip(-4, 4),
        "phi": rng.uniform(-np.pi, np.pi, size),
        "mass": pt * 0.14 * np.exp(rng.normal(0, 0.3, size)),
        "event": np.arange(size) // 2,
    }


def pairs(size, rng, **spectrum):
    from pyhf_neural import smear

    truth = jets(size, rng, **spectrum)
    return smear(truth, seed=int(rng.integers(2**31))) | {"event": truth["event"]}


def joined(*samples):
    """Rows of several samples, whose events stay distinct."""
    columns = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    return columns | {
        "event": np.concatenate([s["event"].astype(int) * len(samples) + i for i, s in enumerate(samples)])
    }


def workspace(rng, channels=2, bins=3, samples=3, systematics=2, every_type=True):
    """A random workspace with every modifier type, or with one staterror per bin and many histosys."""
    spec = {"channels": [], "observations": [], "version": "1.0.0"}
    for c in range(channels):
        listed, total = [], np.zeros(bins)
        for s in range(samples):
            nominal = rng.uniform(20, 200, bins) * (1 if s else rng.uniform(0.02, 0.6, bins))
            modifiers = [{"name": f"stat_{c}", "type": "staterror", "data": (0.05 * nominal).tolist()}]
            for k in range(systematics) if every_type else range(c, systematics, channels):
                shift, bend = rng.normal(0, 0.08 if every_type else 0.01, (2, bins)) * nominal * [[1], [0.2]]
                data = {"lo_data": (nominal - shift + bend).tolist(), "hi_data": (nominal + shift + bend).tolist()}
                modifiers.append({"name": f"syst_{k}", "type": "histosys", "data": data})
                if every_type:
                    data = {"lo": rng.uniform(0.8, 0.98), "hi": rng.uniform(1.02, 1.2)}
                    modifiers.append({"name": f"syst_{k + s % 2}", "type": "normsys", "data": data})
            if s == 0:
                modifiers.append({"name": "mu", "type": "normfactor", "data": None})
            if every_type:
                modifiers.append({"name": "lumi", "type": "lumi", "data": None})
                if s == 1:
                    modifiers.append({"name": f"shape_{c}", "type": "shapesys", "data": (0.1 * nominal).tolist()})
                if s == samples - 1:
                    modifiers.append({"name": "free", "type": "shapefactor", "data": None})
            listed.append({"name": f"sample_{s}", "data": nominal.tolist(), "modifiers": modifiers})
            total += nominal
        # Named in reverse, since pyhf sorts channels.
        spec["channels"].append({"name": f"channel_{channels - c}", "samples": listed})
        spec["observations"].append(
            {"name": f"channel_{channels - c}", "data": rng.poisson(total).astype(float).tolist()}
        )
    lumi = {"name": "lumi", "auxdata": [1.0], "sigmas": [0.03], "inits": [1.0], "bounds": [[0.5, 1.5]]}
    return spec | {"measurements": [{"name": "toy", "config": {"poi": "mu", "parameters": [lumi] * every_type}}]}
