"""A grid of predictions as one workspace, and a patch for any value of its parameter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyhf

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, about
from pyhf_neural.results.folding import Folded
from pyhf_neural.results.grid import PredictionGrid
from pyhf_neural.results.prediction import Prediction
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.workspace.files import editable, named
from pyhf_neural.workspace.unfolded import spectrum_workspace

SAMPLE, FIXED_RATE = "grid", "mu_grid"


@dataclass(frozen=True)
class GridWorkspace:
    """The folded `templates` and the `covariance` are scaled as the channel is. Its first sample is the grid's."""

    grid: PredictionGrid
    templates: Array
    covariance: Array
    spec: Json

    @classmethod
    def of(
        cls, spectrum: Spectrum, grid: PredictionGrid, others: Mapping[str, Prediction], channel: str = "unfolded"
    ) -> Self:
        if SAMPLE in others:
            raise UserError(f"The grid's own sample is called '{SAMPLE}'. Call the other prediction otherwise.")
        with about(f"Grid in '{grid.parameter}'"):
            folded = [spectrum.fold(each) for each in grid.templates]
        others = {name: replace(each, truth=spectrum.fold(each.truth)) for name, each in others.items()}
        templates = np.array([each.values for each in folded])
        # Every patch must have the same parameters, or their likelihoods could not be compared. So the templates' MC
        # statistics join the fixed covariance, as they are at the value of the grid that lies closest to the data.
        target = spectrum.values + spectrum.offset - sum(each.truth.values for each in others.values())
        shares = np.array([grid.coefficients(value) for value in grid.values])
        closest = shares[(((shares @ templates - target) / spectrum.uncertainties) ** 2).sum(axis=1).argmin()]
        own = np.einsum("t,tij->ij", closest**2, [each.covariance for each in folded])
        values = closest @ templates
        sample = Folded(values, 0 * own, values, 0 * own, any(each.coarse for each in folded))

        rate, widened = grid.normfactor or FIXED_RATE, replace(spectrum, sources=spectrum.sources | {SAMPLE: own})
        predictions = {SAMPLE: Prediction(sample, rate, grid.normsys), **others}
        spec = editable(spectrum_workspace(widened, predictions, channel=channel, poi=rate))
        if not grid.normfactor:
            named(spec["measurements"][0]["config"]["parameters"], rate, "parameter")["fixed"] = True
        bins, scale, _ = widened.encoding
        return cls(grid, scale * templates[:, bins], scale**2 * widened.fit_covariance[np.ix_(bins, bins)], spec)

    def patch(self, value: float, *, straight: bool = False) -> list[Json]:
        data = self.grid.coefficients(value, straight=straight) @ self.templates
        return [{"op": "replace", "path": "/channels/0/samples/0/data", "value": data.tolist()}]

    @property
    def patchset(self) -> Json:
        """pyhf allows only letters, digits and _ in a patch's name, so -0.5 is written m0p5."""
        stem, patches = re.sub(r"\W", "_", self.grid.parameter, flags=re.ASCII), []
        for value in map(float, self.grid.values):
            number = f"{value:.12g}".translate(str.maketrans("-.", "mp", "+"))
            patches.append({"metadata": {"name": f"{stem}_{number}", "values": [value]}, "patch": self.patch(value)})
        metadata = {
            "description": f"Predictions for an unfolded spectrum, by {self.grid.parameter}",
            "digests": {"sha256": pyhf.utils.digest(self.spec)},
            "labels": [stem],
            # pyhf requires the number of a HEPData record, which only the published paper has.
            "references": {"hepdata": "ins0000000"},
        }
        return {"metadata": metadata, "patches": patches, "version": "1.0.0"}
