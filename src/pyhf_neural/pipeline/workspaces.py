"""A run's workspaces, their patches and their fits."""

from pathlib import Path

import pyhf

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import as_hist, histograms, variances, yields
from pyhf_neural.events.sample import Sample
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.inputs import binning
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import file_name, read_json, write_json
from pyhf_neural.workspace.build import build_workspace
from pyhf_neural.workspace.files import as_workspace, load_workspace, samples


def _filled(analysis: Analysis, name: str, stem: str, sample: Sample, regions: list[str], steps: Steps) -> Json:
    chosen = {key: binning(each) for key, each in analysis.regions.items() if key in (regions or [key])}

    def fill(path: Path) -> None:
        write_json(path, {key: [yields(each), variances(each)] for key, each in histograms(sample, chosen).items()})

    described = {key: analysis.regions[key].model_dump(exclude={"blind"}) for key in chosen}
    sums = read_json(steps.file(f"histograms of {name}", [sample, described], f"histograms/{stem}.json", fill))
    return {key: as_hist(chosen[key].axis, each) for key, each in sums.items()}


def base_workspace(analysis: Analysis, steps: Steps) -> pyhf.Workspace:
    """The workspace before any learned systematic: the user's own, or one built from the samples."""
    if analysis.workspace:
        return load_workspace(analysis.workspace)
    regions: dict[str, Json] = {name: {} for name in analysis.regions}
    for name, config in analysis.samples.items():
        sample = inputs.simulated(analysis, config)
        for region, histogram in _filled(
            analysis, f"'{name}'", f"sample.{file_name(name)}", sample, config.regions, steps
        ).items():
            regions[region][name] = histogram
    # A blinded region's data are never even counted.
    visible = [name for name, region in analysis.regions.items() if not region.blind]
    data = (
        _filled(analysis, "the data", "data", inputs.observed(analysis, analysis.data), visible, steps)
        if analysis.data and visible
        else None
    )
    factors = {name: config.normfactor for name, config in analysis.samples.items() if config.normfactor}
    return build_workspace(
        regions,
        normfactors=factors,
        data=data,
        normsys={name: config.normsys for name, config in analysis.samples.items()},
        poi=analysis.poi,
        luminosity_uncertainty=analysis.luminosity_uncertainty,
    )


def combined(spec: Json, other: Json, poi: str | None) -> Json:
    """The channels of both. A parameter that both configure gets the bounds that suit both."""
    if shared := {name for name, _ in samples(spec)} & {name for name, _ in samples(other)}:
        raise UserError(f"'{min(shared)}' names both a region and the unfolded channel.")
    measurements = []
    for measurement in spec["measurements"]:
        parameters = {each["name"]: each for each in measurement["config"]["parameters"]}
        for each in other["measurements"][0]["config"]["parameters"]:
            mine = parameters.setdefault(each["name"], each)
            (low, high), (other_low, other_high) = mine.get("bounds", each["bounds"])[0], each["bounds"][0]
            is_factor = "inits" in each and "sigmas" not in each
            parameters[each["name"]] = mine | {
                "bounds": [[max(low, other_low), (max if is_factor else min)(high, other_high)]]
            }
        config = {"poi": poi or measurement["config"]["poi"], "parameters": list(parameters.values())}
        measurements.append(measurement | {"config": config})
    lists = {key: [*spec[key], *other[key]] for key in ("channels", "observations")}
    return dict(as_workspace(spec | lists | {"measurements": measurements}))


def fit_files(workspace: Path, blind: list[str], learned: list[str], folder: Path) -> list[Path]:
    """Write fit.json, and beside it everything else that the report shows."""
    inference = Inference(workspace, blind=blind)
    present = [name for name in learned if name in inference.model.config.par_order]
    results = {
        "fit": inference.fit(),
        "yields": inference.yields(),
        "scan": inference.scan(),
        "ranking": inference.ranking(),
        "impacts": inference.impacts({"DSNN": present}),
    }
    for name, result in results.items():
        result.save(folder / f"{name}.json")
    return [folder / f"{name}.json" for name in results]
