"""An unfolded spectrum as a channel of its own, or as modifiers on a sample."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyhf
from scipy import linalg

from pyhf_neural.covariance import modes
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import yields
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.results.variation import Variation
from pyhf_neural.workspace.build import assemble, normalisation
from pyhf_neural.workspace.files import as_workspace, editable, named
from pyhf_neural.workspace.modifiers import Injection, attach, carried, histosys

log = logging.getLogger(__name__)

CARRIER = "unfolding"
NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Prediction:
    """A truth-level sample: events, or a histogram on `Spectrum.truth_axis`.

    `normsys` gives (lo, hi) by name. Each of `variations` is the varied sample, in the same form, or a pair (down, up).
    """

    truth: Any
    normfactor: str | None = None
    normsys: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    variations: Mapping[str, Any] = field(default_factory=dict)


def spectrum_workspace(
    spectrum: Spectrum,
    predictions: Mapping[str, Prediction],
    *,
    channel: str = "unfolded",
    poi: str | None = None,
    luminosity_uncertainty: float = 0.0,
) -> pyhf.Workspace:
    """A workspace whose likelihood is the Gaussian of the spectrum about the predictions, passed through A."""
    if CARRIER in predictions:
        raise UserError(f"'{CARRIER}' names the sample that carries the covariance. Call the prediction otherwise.")
    bins, scale, pedestal = spectrum.encoding
    if len(bins) < len(spectrum.values):
        log.info(
            "%d bin(s) follow from the others, and are left out of '%s'.", len(spectrum.values) - len(bins), channel
        )
    inside = np.ix_(bins, bins)
    observed = scale * ((spectrum.values + spectrum.offset)[bins] + pedestal)
    covariance = scale**2 * spectrum.encoded_covariance[inside]
    measured, listed = covariance.copy(), []
    for name, prediction in predictions.items():
        with about(f"Prediction '{name}'"):
            folded = spectrum.fold(prediction.truth)
        values, own = scale * folded.values[bins], scale**2 * folded.covariance[inside]
        modifiers = normalisation(prediction.normfactor, prediction.normsys, luminosity_uncertainty > 0)
        if prediction.normfactor:
            # Its MC statistics scale with the normfactor, so they can't join the fixed covariance.
            sizes, vectors = linalg.eigh(own, measured)
            shifts = (measured @ vectors * np.sqrt(abs(sizes))).T[sizes > NEGLIGIBLE][::-1]
            modifiers += [
                histosys(f"staterror_{channel}_{name}_{i}", values - shift, values + shift)
                for i, shift in enumerate(shifts)
            ]
        else:
            covariance += own
        listed.append({"name": name, "data": values.tolist(), "modifiers": modifiers})

    # The Poisson term already gives each bin a variance of `observed`.
    shifts = {f"{CARRIER}_{channel}_{i}": mode for i, mode in enumerate(modes(covariance - np.diag(observed)))}
    reach = float(np.ceil(10 + 3 * np.sqrt(observed @ np.linalg.solve(covariance, observed))))
    parameters = [{"name": name, "bounds": [[-reach, reach]]} for name in shifts]
    shifts |= {name: scale * shift[bins] for name, shift in spectrum.shifts.items()}
    base = scale * pedestal
    listed.append(
        {
            "name": CARRIER,
            "data": base.tolist(),
            "modifiers": [histosys(name, base - s, base + s) for name, s in shifts.items()],
        }
    )
    spec = assemble(
        [{"name": channel, "samples": listed}], {channel: observed}, poi, luminosity_uncertainty, parameters
    )
    spec["measurements"][0]["name"] = channel

    for (name, prediction), sample in zip(predictions.items(), listed, strict=False):
        nominal = np.array(sample["data"])
        for systematic, varied in prediction.variations.items():
            *down, up = (
                Variation(nominal, scale * spectrum.fold(each).values[bins])
                for each in (varied if isinstance(varied, tuple) else [varied])
            )
            Injection(spec, name).variation(systematic, channel, up, down[0] if down else None, nonclosure=False)
    return as_workspace(spec)


def add_spectrum(
    workspace: Any,
    spectrum: Spectrum,
    *,
    name: str,
    channel: str,
    sample: str,
    use: Literal["template", "histosys"] = "template",
    part: str | None = None,
) -> pyhf.Workspace:
    """A copy of the workspace with the unfolded spectrum on one truth-level sample.

    As a "template", it replaces the sample's yields and MC statistics, with parameters `unfolding_<name>_<i>` for its
    covariance. As a "histosys", the parameter `name` takes the sample's shape to the unfolded one at +1.
    """
    if use not in {"template", "histosys"}:
        raise unknown("use", use, ["template", "histosys"])
    spec, values = editable(workspace), yields(spectrum.hist(part))
    target = named(named(spec["channels"], channel, "channel")["samples"], sample, "sample", f"channel '{channel}'")
    old = np.array(target["data"], dtype=float)
    with about(f"Spectrum '{name}' on sample '{sample}' in channel '{channel}'"):
        if len(values) != len(old):
            raise UserError(f"the workspace has {len(old)} bins, and the spectrum {len(values)}.")
        if (values <= 0).any():
            raise UserError(f"bin {np.argmax(values <= 0)} of the spectrum is not positive. Use wider bins.")
        if use == "histosys":
            if (old <= 0).any():
                raise UserError(
                    f"bin {np.argmax(old <= 0)} of the sample is not positive, so it can't take another shape."
                )
            Injection(spec, sample, effect="shape").variation(
                name, channel, Variation(old, values), None, nonclosure=False
            )
            return as_workspace(spec)
        scale = old.sum() if spectrum.is_normalised else 1.0
        values, bins = scale * values, spectrum.slices[part or next(iter(spectrum.slices))]
        target["data"] = values.tolist()
        target["modifiers"] = [
            modifier for modifier in target["modifiers"] if modifier["type"] not in {"staterror", "shapesys"}
        ]
        for modifier in (modifier for modifier in target["modifiers"] if modifier["type"] == "histosys"):
            modifier["data"] = {
                side: carried(values, old, np.array(each)).tolist() for side, each in modifier["data"].items()
            }
        for index, mode in enumerate(scale * modes(spectrum.covariance[bins, bins])):
            attach(spec, target, [histosys(f"{CARRIER}_{name}_{index}", values - mode, values + mode)])
    return as_workspace(spec)
