"""Small workspaces for the tests of inference."""

import numpy as np


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def normsys(name, size):
    return modifier(name, "normsys", {"lo": 1 - size, "hi": 1 + size})


def histosys(name, lo, hi):
    return modifier(name, "histosys", {"lo_data": list(lo), "hi_data": list(hi)})


def sample(name, data, *modifiers):
    return {"name": name, "data": list(data), "modifiers": list(modifiers)}


def workspace(channels, *parameters, poi="mu"):
    """`channels` maps each name to its data and its samples."""
    return {
        "channels": [{"name": name, "samples": list(samples)} for name, (_, *samples) in channels.items()],
        "observations": [{"name": name, "data": list(data)} for name, (data, *_) in channels.items()],
        "measurements": [{"name": "m", "config": {"poi": poi, "parameters": list(parameters)}}],
        "version": "1.0.0",
    }


def counting(signal, background, observed, *modifiers, parameters=()):
    """One channel, SR, of one bin or several. The modifiers act on the background."""
    signal, background, observed = (np.ravel(each).tolist() for each in (signal, background, observed))
    samples = sample("signal", signal, modifier("mu", "normfactor")), sample("background", background, *modifiers)
    return workspace({"SR": (observed, *samples)}, *parameters)


def deviance(n, mean):
    return 2 * (mean - n + n * np.log(np.where(n > 0, n, 1) / mean))


def hostile(seed):
    """A search with 0.01 to 1e6 events a bin, a signal of 1e-9 to 1e3 of that, and data from empty to 50 sigma off."""
    rng, channels = np.random.default_rng(seed), {}
    strength, size = 10 ** rng.uniform(-9, 3), rng.choice([0.01, 0.1, 0.3])
    offset = rng.choice([-np.inf, -50, -5, 0, 0, 2, 5, 50])
    for name in ["SR", "CR"][: rng.integers(1, 3)]:
        bins, level, samples, total = rng.integers(1, 5), 10 ** rng.uniform(-2, 6), [], 0
        for process in ["signal"] * (name == "SR") + ["top", "W"][: rng.integers(1, 3)]:
            nominal = level * rng.uniform(0.2, 1, bins) * (strength if process == "signal" else 1)
            lo, hi = nominal * np.exp(rng.normal(0, size, (2, bins)))
            errors = (nominal * size * rng.uniform(0, 1, bins)).tolist()
            choices = [
                histosys(f"shape{rng.integers(2)}", lo.tolist(), hi.tolist()),
                modifier(f"rate{rng.integers(2)}", "normsys", {"lo": 1 - size, "hi": 1 + size * rng.uniform(-0.5, 2)}),
                modifier(f"stat_{name}", "staterror", errors),
                modifier(f"own_{name}_{process}", "shapesys", errors),
            ]
            chosen = [each for each in choices if rng.random() < 0.45]
            chosen += [modifier("mu", "normfactor")] * (process == "signal")
            samples.append(sample(process, nominal.tolist(), *chosen))
            total = total + nominal * (process != "signal")
        shift = offset * rng.choice([1, 1, 0.1], bins) if name == "SR" else 0
        channels[name] = (rng.poisson(np.maximum(total + shift * np.sqrt(total), 0)).tolist(), *samples)
    return workspace(channels)
