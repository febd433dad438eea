"""The unfolding half of a run: the model, the spectra, and their comparison with predictions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.measurement import BackgroundConfig, DetectorConfig, Unfolding
from pyhf_neural.config.sources import Source
from pyhf_neural.errors import about
from pyhf_neural.events.sample import Sample
from pyhf_neural.events.sides import side_of
from pyhf_neural.pipeline import inputs, predictions
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.pipeline.unfolder import train_unfolder, training_settings, unfolder_inputs
from pyhf_neural.results.observable import Axis, Observable
from pyhf_neural.results.varied import Background, DetectorVariation


def observables(config: Unfolding) -> dict[str, Observable]:
    found = {}
    for name, each in config.spectra.items():
        listed = [axis for axis in (each, each.by) if axis]
        axes = [Axis(axis.observable, np.array(axis.bins), axis.label, axis.unit, axis.overflow) for axis in listed]
        with about(f"Spectrum '{name}'"):
            found[name] = Observable(axes, each.cut, each.merge)
    return found


def _background(analysis: Analysis, config: Unfolding, name: str, source: BackgroundConfig) -> Background:
    sides = {key: (each.up, each.down) for key, each in source.variations.items()}
    for key, each in config.detector.items():
        if each.up and not each.up.is_other_sample and not source.data_driven:
            sides.setdefault(key, (each.up, each.down))
    variations = {}
    for key, (up, down) in sides.items():
        with about(f"Variation '{key}' of the background '{name}'"):
            varied = partial(inputs.varied, analysis, source, name=name, recorded=source.data_driven)
            variations[key] = (varied(down), varied(up)) if down else varied(up)
    events = (inputs.observed if source.data_driven else inputs.simulated)(analysis, source)
    return Background(events, source.normsys, variations, source.data_driven)


def _detector(analysis: Analysis, config: Unfolding, variation: DetectorConfig, nominals: dict[str, Sample]) -> Any:
    """`nominals` lets variations of one simulation share it, so that it is read and reweighted once."""
    if variation.varied and not variation.nominal:
        return inputs.observed(analysis, variation.varied)
    source = variation.nominal or Source.model_construct(parts=config.train)
    nominal = nominals.setdefault(source.model_dump_json(), inputs.simulated(analysis, source))
    if variation.varied:
        return DetectorVariation(nominal, inputs.simulated(analysis, variation.varied))
    sides = [inputs.varied(analysis, source, side) for side in (variation.up, variation.down) if side]
    return DetectorVariation(nominal, *sides)


def _samples(analysis: Analysis, config: Unfolding) -> dict[str, Any]:
    """The arguments that `spectrum` and `unbinned` share."""
    detector, nominals = {}, dict[str, Sample]()
    for name, each in config.detector.items():
        with about(f"Detector variation '{name}'"):
            detector[name] = _detector(analysis, config, each, nominals)
    return {
        "background": {name: _background(analysis, config, name, each) for name, each in config.background.items()},
        "variations": detector,
        "generators": {name: inputs.simulated(analysis, each) for name, each in config.generators.items()},
        "draws": config.draws,
        "seed": analysis.seed,
    }


def checks(analysis: Analysis) -> Iterator[tuple[str, Callable[[], object]]]:
    """Mistakes that would otherwise show only after the training."""
    config = analysis.unfolding
    if not (config and config.data):
        return
    yield "The measurement", lambda: (observables(config), _samples(analysis, config))
    yield from predictions.checks(analysis, config)
    if config.model:
        return

    def read(level: str, sample: Callable[[], Sample], texts: list[str]) -> None:
        resolved = side_of(training_settings(analysis), level).resolved(sample())
        list(resolved.stream(sample().head(inputs.HEAD), lambda rows: resolved.observe_all(texts, rows.values)))

    yield "The data to unfold", partial(read, "reco", partial(inputs.observed, analysis, config.data), [])
    for name, source in config.background.items():
        reader = inputs.observed if source.data_driven else inputs.simulated
        yield f"Background '{name}'", partial(read, "reco", partial(reader, analysis, source), [])
    for name, each in config.spectra.items():
        texts = [*(axis.observable for axis in (each, each.by) if axis), *filter(None, [each.cut])]
        yield f"Spectrum '{name}'", partial(read, "truth", lambda: unfolder_inputs(analysis)[1][0], texts)


def measure(analysis: Analysis, config: Unfolding, steps: Steps, learned: dict[str, list[Learned]]) -> Path | None:
    """Train if need be, and return the spectrum's file, if there are data."""
    model = config.model or steps.file(
        "training the unfolder",
        unfolder_inputs(analysis),
        "models/unfolder.safetensors",
        lambda path: train_unfolder(analysis).save(path),
    )
    if config.data is None:
        return None
    data, samples = inputs.observed(analysis, config.data), _samples(analysis, config)
    luminosity = (
        (analysis.luminosity, analysis.luminosity_uncertainty) if "luminosity" in analysis.model_fields_set else None
    )

    def load() -> Any:
        from pyhf_neural.unfold.unfolder import Unfolder

        return Unfolder.load(model)

    def unfold(path: Path) -> None:
        spectrum = load().spectrum(data, observables(config), **samples)
        spectrum = spectrum.with_luminosity(*luminosity) if luminosity else spectrum
        provenance: Json = {"model_sha256": steps.checksum(model), "data_sha256": [*map(steps.checksum, data.paths)]}
        provenance["publication"] = config.publication.model_dump(exclude_unset=True)
        replace(spectrum, provenance=spectrum.provenance | provenance).save(path)

    depends = [model, data, predictions.described(samples), luminosity]
    spectrum = steps.file("unfolding", [*depends, config.spectra, config.publication], "spectrum.json", unfold)
    if config.unbinned:
        options = samples | {"luminosity_uncertainty": analysis.luminosity_uncertainty}
        steps.file(
            "the unbinned events", depends, "unbinned.parquet", lambda path: load().unbinned(data, path, **options)
        )
    predictions.compare(analysis, config, spectrum, learned, steps)
    return spectrum
