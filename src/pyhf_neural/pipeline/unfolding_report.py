"""What the report says about unfolded spectra."""

from pathlib import Path

import numpy as np

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.events.jets import Side
from pyhf_neural.pipeline import inputs
from pyhf_neural.report import spectrum_plots
from pyhf_neural.report.page import Page
from pyhf_neural.results.spectrum import Spectrum


def report_spectrum(page: Page, analysis: Analysis, path: Path) -> None:
    assert analysis.unfolding
    assert analysis.unfolding.data
    spectrum, data = Spectrum.load(path), inputs.observed(analysis, analysis.unfolding.data)
    for note in spectrum.notes:
        page.check(False, note)
    if not spectrum.notes:
        page.check(True, "The unfolded data lie within what the model was trained for.")
    truth, label = None, "truth"
    if data.has(Side(spectrum.settings, "truth").expressions) and not analysis.unfolding.background:
        truth = spectrum.fold(data).truth
    elif analysis.predictions:
        truth = np.sum(
            [spectrum.fold(inputs.simulated(analysis, each)).truth for each in analysis.predictions.values()], axis=0
        )
        label = "prediction"
    page.figures("unfolded", spectrum_plots.spectrum(spectrum, truth, label))
    page.table(spectrum.table())
