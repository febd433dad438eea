"""From a trained unfolder and data to spectra, with their uncertainties and checks."""

from typing import Any

from pyhf_neural.results.spectrum import Spectrum


def measure(unfolder: Any, data: Any, axes: Any, **options: Any) -> Spectrum:
    """The unfolded spectrum, with its covariance and the matrix A."""
    return unfolder.spectrum(data, axes, **options)
