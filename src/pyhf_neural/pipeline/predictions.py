"""A run's predictions for its unfolded spectra: their chi2, their channel, and the grids."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyhf

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.measurement import EventsConfig, GridConfig, HistogramsConfig, StoredHistogram, Unfolding
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.sides import side_of
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.grid import fit_grid
from pyhf_neural.pipeline.learned import Learned
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.results import folding
from pyhf_neural.results.grid import PredictionGrid
from pyhf_neural.results.prediction import Binned, Prediction, read_histogram
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import file_name, write_json
from pyhf_neural.workspace.unfolded import spectrum_workspace

AnyConfig = EventsConfig | HistogramsConfig
COMPARISONS, SUM = "comparisons.json", "prediction"


def described(thing: Any) -> Any:
    """Nested arguments in a form that a step can depend on. Samples stay as they are."""
    if hasattr(thing, "axes"):
        return [[axis.edges.tolist() for axis in thing.axes], thing.view(flow=True).tolist()]
    if is_dataclass(thing):
        return described(vars(thing))
    if isinstance(thing, Mapping):
        return [[key, described(value)] for key, value in thing.items()]
    return [described(each) for each in thing] if isinstance(thing, list | tuple) else thing


def _prediction(analysis: Analysis, name: str, source: AnyConfig) -> Prediction:
    with about(f"Prediction '{name}'"):
        if isinstance(source, EventsConfig):
            varied, truth = partial(inputs.varied, analysis, source, name=name), inputs.simulated(analysis, source)
            variations: dict[str, Any] = {
                key: (varied(each.down), varied(each.up)) if each.down else varied(each.up)
                for key, each in source.variations.items()
            }
            return Prediction(truth, source.normfactor, source.normsys, variations)
        if source.holds != "events" and "luminosity" not in analysis.model_fields_set:
            raise UserError("A cross-section needs the analysis' luminosity.")

        def binned(stored: dict[str, StoredHistogram]) -> Binned:
            histograms = {key: read_histogram(each.file, each.name) for key, each in stored.items()}
            return Binned(histograms, 1.0 if source.holds == "events" else analysis.luminosity, "per" in source.holds)

        variations = {key: tuple(map(binned, sides)) for key, sides in source.variations.items()}
        return Prediction(binned(source.histograms), source.normfactor, source.normsys, variations)


def _summed(analysis: Analysis, config: Unfolding, learned: dict[str, list[Learned]]) -> dict[str, Prediction]:
    """The predictions that add up, with their learned systematics."""
    found = {name: _prediction(analysis, name, source) for name, source in config.predictions.items()}
    for name, key, parameter in _learned_parameters(analysis, config):
        up, *down = (side.reweighter().reweighted(found[name].truth) for side in learned[key])
        found[name] = replace(found[name], variations={**found[name].variations, parameter: (*down, up)})
    return found


def _learned_parameters(analysis: Analysis, config: Unfolding) -> list[tuple[str, str, str]]:
    """The prediction, systematic and parameter of each learned systematic that acts on a prediction."""
    found, taken = (
        [],
        {(name, key) for name, each in config.predictions.items() for key in (*each.variations, *each.normsys)},
    )
    for key, systematic in analysis.learned.items():
        if (name := systematic.sample) in config.predictions:
            if (name, parameter := systematic.parameter or key) in taken:
                raise UserError(
                    f"Two systematics of the prediction '{name}' share the parameter '{parameter}', and one would "
                    "replace the other. Give each a parameter of its own."
                )
            taken.add((name, parameter))
            found.append((name, key, parameter))
    return found


def _grid(analysis: Analysis, name: str, config: GridConfig) -> PredictionGrid:
    truths = [_prediction(analysis, name, each).truth for each in config.templates]
    options: dict[str, Any] = {"normfactor": config.normfactor, "normsys": config.normsys}
    if config.points:
        return PredictionGrid.points(name, dict(zip(config.points, truths, strict=True)), **options)
    return PredictionGrid.coupling(name, *truths, values=config.values or [], **options)


def checks(analysis: Analysis, config: Unfolding) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "", partial(_learned_parameters, analysis, config)
    for name, source in (*config.predictions.items(), *config.compare.items()):
        yield "", partial(_prediction, analysis, name, source)
    for name, grid in config.grids.items():
        yield f"Grid '{name}'", partial(_grid, analysis, name, grid)


def depends(analysis: Analysis, config: Unfolding) -> list[object]:
    """What the channel depends on, beyond the spectrum and the learned systematics."""
    listed = {name: _prediction(analysis, name, source) for name, source in config.predictions.items()}
    return [config.channel, config.poi, analysis.luminosity_uncertainty, described(listed)]


def channel(analysis: Analysis, config: Unfolding, spectrum: Path, learned: dict[str, list[Learned]]) -> pyhf.Workspace:
    return spectrum_workspace(
        Spectrum.load(spectrum),
        _summed(analysis, config, learned),
        channel=config.channel,
        poi=config.poi or (None if analysis.regions else analysis.poi),
        luminosity_uncertainty=analysis.luminosity_uncertainty,
    )


def published(spectrum: Spectrum) -> Spectrum:
    return spectrum.cross_section() if spectrum.luminosity else spectrum


def _write_comparisons(
    analysis: Analysis, config: Unfolding, spectrum: Path, learned: dict[str, list[Learned]], path: Path
) -> None:
    """Each prediction in the published units, with its chi2 as it is and for the shapes alone."""
    counts, summed = Spectrum.load(spectrum), _summed(analysis, config, learned)
    listed = {name: {name: _prediction(analysis, name, source)} for name, source in config.compare.items()}
    content: dict[str, Any] = {"predictions": {}, "parts": {}, "truth": None}
    for name, parts in (({SUM: summed} if summed else {}) | listed).items():
        with about("The predictions" if parts is summed else f"Prediction '{name}'"):
            read = {key: _read_once(counts, each) for key, each in parts.items()}
            absolute, shapes = (folding.compare(each, read) for each in (published(counts), counts.normalised()))
        content["predictions"][name] = absolute.to_json() | {"normalised": shapes.to_json()}
        if parts is summed:
            content["parts"] = {key: published(counts).conversion * each.truth.truth for key, each in read.items()}
    assert config.data
    data = inputs.observed(analysis, config.data)
    if not config.background and data.has(side_of(counts.settings, "truth").expressions):
        content["truth"] = published(counts).conversion * folding.fold(counts, data, anywhere=True).truth
    write_json(path, content)


def _read_once(spectrum: Spectrum, prediction: Prediction) -> Prediction:
    read = partial(folding.fold, spectrum, anywhere=True)
    variations = {
        name: tuple(map(read, each if isinstance(each, tuple) else [each]))
        for name, each in prediction.variations.items()
    }
    return replace(prediction, truth=read(prediction.truth), variations=variations)


def grid_folder(spectrum: Path, name: str) -> Path:
    return spectrum.parent / "grids" / file_name(name)


def _write_grid(
    analysis: Analysis, config: Unfolding, spectrum: Path, learned: dict[str, list[Learned]], name: str
) -> list[Path]:
    settings, summed = config.grids[name], _summed(analysis, config, learned)
    with about(f"Grid '{name}'"):
        chosen = Spectrum.load(spectrum).only(*settings.spectra or config.spectra)
        result = fit_grid(chosen, _grid(analysis, name, settings), {key: summed[key] for key in settings.plus})
    contents = {"interval": result.to_json(), "workspace": result.workspace, "patchset": result.patchset}
    for key, content in contents.items():
        write_json(grid_folder(spectrum, name) / f"{key}.json", content)
    return [grid_folder(spectrum, name) / f"{key}.json" for key in contents]


def compare(
    analysis: Analysis, config: Unfolding, spectrum: Path, learned: dict[str, list[Learned]], steps: Steps
) -> None:
    """Write the comparisons, and each grid's interval and patchset."""
    models = [
        [
            parameter,
            analysis.learned[key].model_dump(include={"truth", "extrapolate"}),
            [side.model for side in learned[key]],
        ]
        for _, key, parameter in _learned_parameters(analysis, config)
    ]
    common, arguments = [spectrum, models, depends(analysis, config)], (analysis, config, spectrum, learned)
    others = {name: _prediction(analysis, name, source) for name, source in config.compare.items()}
    steps.file("the comparisons", [common, described(others)], COMPARISONS, partial(_write_comparisons, *arguments))
    for name, settings in config.grids.items():
        own = [described(_grid(analysis, name, settings)), settings.plus, settings.spectra]
        steps.run(f"the grid in {name}", [common, own], partial(_write_grid, *arguments, name))
