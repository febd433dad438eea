"""The unfolding half of a run: the model, the spectrum, and its workspace."""

from dataclasses import replace
from pathlib import Path

import pyhf

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.measurement import Unfolding
from pyhf_neural.events.histograms import make_axis
from pyhf_neural.events.sample import Sample
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.learned import Learned, load
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.pipeline.unfolder import train_unfolder, unfolder_inputs
from pyhf_neural.results.response import Observable
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.workspace.unfolded import Prediction, spectrum_workspace


def measure(analysis: Analysis, config: Unfolding, steps: Steps) -> Path | None:
    """Train if need be, and return the spectrum's file, if there are data."""
    model = config.model or steps.file(
        "training the unfolder",
        unfolder_inputs(analysis),
        "models/unfolder.safetensors",
        lambda path: train_unfolder(analysis).save(path),
    )
    if config.data is None:
        return None
    data = inputs.observed(analysis, config.data)
    background = [inputs.simulated(analysis, source) for source in config.background]
    detector: dict[str, Sample | tuple[Sample, Sample]] = {
        name: (inputs.simulated(analysis, each.nominal), inputs.simulated(analysis, each.varied))
        if each.nominal
        else inputs.observed(analysis, each.varied)
        for name, each in config.detector.items()
    }

    def unfold(path: Path) -> None:
        from pyhf_neural.unfold.unfolder import Unfolder

        observables = {
            name: Observable.of([make_axis(axis.observable, axis.bins) for axis in (each, each.by) if axis], each.cut)
            for name, each in config.spectra.items()
        }
        spectrum = Unfolder.load(model).spectrum(
            data, observables, background=background, variations=detector, draws=config.draws, seed=analysis.seed
        )
        sums = {"model_sha256": steps.checksum(model), "data_sha256": [steps.checksum(each) for each in data.paths]}
        replace(spectrum, provenance=spectrum.provenance | sums).save(path)

    depends = [model, data, background, detector, config.spectra, config.draws, analysis.seed]
    return steps.file("unfolding", depends, "spectrum.json", unfold)


def channel(analysis: Analysis, config: Unfolding, spectrum: Path, learned: dict[str, list[Learned]]) -> pyhf.Workspace:
    predictions = {}
    for name, source in config.predictions.items():
        sample, variations = inputs.simulated(analysis, source), {}
        for key, systematic in analysis.learned.items():
            if systematic.sample == name:
                up, *down = (load(side.model).reweighted(sample) for side in learned[key])
                variations[systematic.parameter or key] = (down[0], up) if down else up
        predictions[name] = Prediction(sample, source.normfactor, source.normsys, variations)  # type: ignore[arg-type]
    poi = config.poi or (None if analysis.regions else analysis.poi)
    return spectrum_workspace(
        Spectrum.load(spectrum),
        predictions,
        channel=config.channel,
        poi=poi,
        luminosity_uncertainty=analysis.luminosity_uncertainty,
    )
