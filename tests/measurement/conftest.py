import numpy as np
import pytest
from measurement import exact

import pyhf_neural as pn


@pytest.fixture(scope="session")
def ideal():
    """An exact unfolder with far more simulation than any test has data."""
    rng = np.random.default_rng(0)
    return exact.unfolder(exact.events(30_000, rng), exact.events(30_000, rng))


@pytest.fixture(scope="session")
def measured(ideal):
    """4,000 true rows with a mean of 0.3, a background of 900 reco rows, and a detector shift, in two spectra."""
    rng = np.random.default_rng(1)
    data = exact.joined(exact.events(4000, rng, 0.3), exact.events(1000, rng, -0.5))
    background = pn.Sample(exact.events(10_000, rng, -0.5), scale=0.1)
    simulation = pn.Sample(exact.events(20_000, rng))
    up, down = (simulation.substituted({"reco_x": f"reco_x + {step}"}) for step in (0.03, -0.02))
    return ideal.spectrum(
        data,
        {"x": exact.LABELLED, "size": exact.SIZE},
        background={"other": pn.Background(background, normsys={"rate": (0.9, 1.15)})},
        variations={"scale": pn.DetectorVariation(simulation, up, down)},
    )


@pytest.fixture(scope="session")
def theory():
    """What `measured` should be."""
    return pn.Sample(exact.events(100_000, np.random.default_rng(2), 0.3), scale=0.04)
