"""An unfolded spectrum as a channel of its own, or as modifiers on a sample."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyhf
from scipy import linalg

from pyhf_neural.aliases import Array, Json
from pyhf_neural.covariance import modes
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import yields
from pyhf_neural.results.budget import LUMINOSITY
from pyhf_neural.results.prediction import Prediction
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.results.variation import Variation
from pyhf_neural.workspace.build import assemble, normalisation
from pyhf_neural.workspace.files import as_workspace, editable, named
from pyhf_neural.workspace.modifiers import Injection, attach
from pyhf_neural.workspace.shapes import carried, histosys

log = logging.getLogger(__name__)

CARRIER, SUBTRACTED = "unfolding", "subtracted"
# A mode of a prediction's MC statistics is dropped if it adds less than this share to the variance in its direction.
NEGLIGIBLE = 1e-3


def spectrum_workspace(
    spectrum: Spectrum,
    predictions: Mapping[str, Prediction],
    *,
    channel: str = "unfolded",
    poi: str | None = None,
    luminosity_uncertainty: float | None = None,
) -> pyhf.Workspace:
    """A workspace whose likelihood is the Gaussian of the spectrum about the predictions, passed through A.

    Parameters
    ----------
    spectrum
        A spectrum of counts. Each of its `variations` becomes a parameter of that name, which a region's `histosys` or
        `normsys` of the same name shares after `pyhf.Workspace.combine`.
    predictions
        The samples that add up to the spectrum, by name. At least one needs a `normfactor`.
    channel
        The name of the channel and of the measurement.
    poi
        The parameter of interest. The default is `mu`, or else the first normfactor.
    luminosity_uncertainty
        Relative; by default the spectrum's own. It scales the predictions and the subtracted backgrounds.

    Returns
    -------
    pyhf.Workspace
        Plain HistFactory. Its yields are scaled, as `Spectrum.encoding` says.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> spectrum = pn.Spectrum.example().only("ht")
    >>> half = spectrum.hist() * 0.5
    >>> workspace = pn.spectrum_workspace(spectrum, {"ttbar": pn.Prediction(half, normfactor="mu")})
    >>> round(pn.fit(workspace)["mu"].value, 1)
    2.0
    """
    for name in predictions.keys() & {CARRIER, SUBTRACTED}:
        raise UserError(f"The channel has a sample '{name}' of its own. Call the prediction otherwise.")
    lumi = spectrum.luminosity_uncertainty if luminosity_uncertainty is None else luminosity_uncertainty
    if lumi and spectrum.provenance.get("format_version") == 1 and spectrum.sources["background"].any():
        raise UserError(
            "The luminosity also scales the subtracted backgrounds, which a version 1 spectrum didn't keep. "
            "Measure the spectrum again."
        )
    folded = {}
    for name, prediction in predictions.items():
        with about(f"Prediction '{name}'"):
            folded[name] = spectrum.fold(prediction.truth)
    bins, scale, pedestal = spectrum.encoding
    if left_out := len(spectrum.values) - len(bins):
        log.info("%d bin(s) follow from the others, and are left out of '%s'.", left_out, channel)

    inside = np.ix_(bins, bins)
    coarse = any(each.coarse for each in folded.values())
    measured = scale**2 * (spectrum.encoded_covariance + coarse * spectrum.sources["prior"])[inside]
    covariance, listed = measured.copy(), []
    for name, prediction in predictions.items():
        values, own = scale * folded[name].values[bins], scale**2 * folded[name].covariance[inside]
        modifiers = normalisation(prediction.normfactor, prediction.normsys, lumi > 0)
        if prediction.normfactor:
            # Its MC statistics scale with the normfactor, so they can't join the fixed covariance.
            modifiers += _mc_statistics(f"staterror_{channel}_{name}", values, own, measured)
        else:
            covariance += own
        listed.append({"name": name, "data": values.tolist(), "modifiers": modifiers})

    observed, base = scale * ((spectrum.values + spectrum.offset)[bins] + pedestal), scale * pedestal
    if lumi and spectrum.subtracted.any():
        subtracted = scale * spectrum.subtracted[bins]
        listed.append({"name": SUBTRACTED, "data": subtracted.tolist(), "modifiers": normalisation(None, {}, True)})
        base = base - subtracted
    # The Poisson term already gives each bin a variance of `observed`.
    rest = {f"{CARRIER}_{channel}_{i}": mode for i, mode in enumerate(modes(covariance - np.diag(observed)))}
    carrying = [histosys(name, base - mode, base + mode) for name, mode in rest.items()] + [
        histosys(name, base + scale * shift.down[bins], base + scale * shift.up[bins])
        for name, shift in spectrum.variations.items()
        if shift.kind != LUMINOSITY
    ]
    listed.append({"name": CARRIER, "data": base.tolist(), "modifiers": carrying})
    # These parameters stand for a Gaussian, so their bounds must not bind even for a prediction of nothing.
    reach = float(np.ceil(10 + 3 * np.sqrt(observed @ np.linalg.solve(covariance, observed))))
    parameters = [{"name": name, "bounds": [[-reach, reach]]} for name in rest]
    spec = assemble([{"name": channel, "samples": listed}], {channel: observed}, poi, lumi, parameters)
    spec["measurements"][0]["name"] = channel

    for name, prediction in predictions.items():
        nominal = scale * folded[name].values[bins]
        for systematic, varied in prediction.variations.items():
            with about(f"Variation '{systematic}' of prediction '{name}'"):
                sides = [spectrum.fold(each) for each in (varied if isinstance(varied, tuple) else [varied])]
                if any(each.coarse != folded[name].coarse for each in sides):
                    raise UserError("Give it in the same form as the nominal: both as events, or both in the bins.")
            *down, up = (Variation(nominal, scale * each.values[bins]) for each in sides)
            Injection(spec, name).variation(systematic, channel, up, down[0] if down else None, nonclosure=False)
    return as_workspace(spec)


def _mc_statistics(stem: str, values: Array, own: Array, measured: Array) -> list[Json]:
    """The modes of a prediction's covariance, in the order of their size against the measurement's."""
    sizes, vectors = linalg.eigh(own, measured)
    kept = sizes > NEGLIGIBLE
    shifts = (measured @ vectors[:, kept] * np.sqrt(sizes[kept])).T[::-1]
    return [histosys(f"{stem}_{i}", values - shift, values + shift) for i, shift in enumerate(shifts)]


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

    Parameters
    ----------
    workspace
        A `pyhf.Workspace`, its dict or its file.
    spectrum
        A spectrum of counts, or a normalised one, which keeps the sample's total.
    name, channel, sample
        What to call the new parameters, and where they act.
    use
        As a "template", the spectrum replaces the sample's yields and MC statistics, with parameters
        `unfolding_<name>_<i>` for its covariance. As a "histosys", the parameter `name` takes the sample's shape to
        the unfolded one at +1.
    part
        Which of several spectra to use. The default is the first.

    Returns
    -------
    pyhf.Workspace

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> spectrum = pn.Spectrum.example().only("ht")
    >>> workspace = pn.build_workspace({"SR": {"ttbar": spectrum.hist() * 0.9}}, normfactors={"ttbar": "mu"})
    >>> driven = pn.add_spectrum(workspace, spectrum, name="measured", channel="SR", sample="ttbar")
    >>> driven["channels"][0]["samples"][0]["data"] == spectrum.values.tolist()
    True
    """
    if spectrum.is_cross_section:
        raise UserError("A workspace holds numbers of events. Give the spectrum of counts, not the cross-section.")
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
