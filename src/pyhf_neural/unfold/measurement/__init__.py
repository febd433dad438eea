"""From a trained unfolder and data to spectra, with their uncertainties and checks."""

from pyhf_neural.unfold.measurement.spectra import measure
from pyhf_neural.unfold.measurement.unbinned import write_unbinned

__all__ = ["measure", "write_unbinned"]
