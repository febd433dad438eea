"""An ATLAS-like detector, for users who have only truth jets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.unfolding import FOUR_VECTOR, Smearing
from pyhf_neural.events.objects import wrap


def smeared(truth: Array, settings: Smearing, rng: np.random.Generator) -> Array:
    """Reco (pT, eta, phi, mass) for each row of truth. A jet that fails the reco cuts is all NaN."""
    pt, eta, phi, mass = truth.T
    z = rng.standard_normal((4, len(pt)))
    noise, stochastic, constant = settings.resolution
    response = settings.response[0] + settings.response[1] * np.sqrt(np.maximum(pt - settings.response_start, 0))
    ratio = response + z[0] * np.sqrt(noise / pt**2 + stochastic / pt + constant)
    capped = np.minimum(pt, settings.angular_plateau)
    reco = np.column_stack(
        [
            pt * ratio,
            eta + z[1] * np.polyval(settings.eta_width, capped),
            wrap(phi + z[2] * np.polyval(settings.phi_width, capped)),
            mass * ratio * np.exp(settings.mass_width * z[3]),
        ]
    )
    reco[(reco[:, 0] < settings.min_pt) | (abs(reco[:, 1]) > settings.max_eta)] = np.nan
    return reco


def smear(jets: Mapping[str, Any], *, seed: int = 0, **parameters: Any) -> dict[str, Array]:
    """Turn truth `pt`, `eta`, `phi` and `mass` arrays into the `truth_*` and `reco_*` columns of an Unfolder."""
    truth = np.column_stack([np.asarray(jets[name], dtype=float) for name in FOUR_VECTOR])
    sides = {"truth": truth, "reco": smeared(truth, Smearing.parse(parameters), np.random.default_rng(seed))}
    return {
        f"{side}_{name}": values[:, i].copy() for side, values in sides.items() for i, name in enumerate(FOUR_VECTOR)
    }
