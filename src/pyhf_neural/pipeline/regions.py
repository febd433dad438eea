"""A run's regions: their histograms, the checks on those, and the workspace before any systematic is added."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.histograms import as_hist
from pyhf_neural.pipeline import inputs, ordinary, signals
from pyhf_neural.pipeline.cabinetry import cabinetry_workspace
from pyhf_neural.pipeline.filling import Fill, Filled, Job, run_jobs
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import file_name
from pyhf_neural.workspace.build import build_workspace, choose_poi, sample_entry
from pyhf_neural.workspace.files import editable, named

DATA = "histograms of the data"
# MeV and GeV differ by 1000. No process's spectrum in GeV is 300 times harder than another's and typically above a TeV.
UNIT_RATIO, LARGEST_IN_GEV = 300, 1000
# With this many events expected, finding none is a mistake in the input, and no fluctuation.
NEVER_NONE = 100


@dataclass(frozen=True)
class Regions:
    """`base` has every sample, those of a grid of signals too. `filled` has the histograms by step."""

    base: Json
    nominals: dict[str, Filled]
    filled: dict[str, list[Filled]]
    files: list[Path]

    @property
    def overlaps(self) -> list[tuple[str, str]]:
        """The pairs of regions that share simulated events."""
        return sorted({pair for each in self.nominals.values() for pair in each.shared})


def sample_job(analysis: Analysis, name: str) -> Job:
    with about(f"Sample '{name}'"):
        sample = inputs.simulated(analysis, analysis.samples[name])
        # Regions that the sample is not listed in count too: the data would be in both.
        regions = {key: inputs.binning(region) for key, region in analysis.regions.items() if region.observable}
        selections = {key: each.selection for key, each in regions.items() if sample.has(each.expressions)}
        fill = Fill(sample, inputs.binnings(analysis, name), nominal=True, selections=selections)
    return Job(f"histograms of '{name}'", f"sample.{file_name(name)}", [fill])


def reads_data(analysis: Analysis) -> bool:
    return bool(
        analysis.is_built_here and analysis.data and len(inputs.blind_regions(analysis)) < len(analysis.regions)
    )


def data_job(analysis: Analysis) -> Job:
    assert analysis.data
    visible = {name: inputs.binning(region) for name, region in analysis.regions.items() if not region.blind}
    with about("The data"):
        data = inputs.observed(analysis, analysis.data)
        for name, region in inputs.blind_regions(analysis).items():
            if not data.has(inputs.binning(region).expressions):
                raise UserError(f"They lack a branch of blind region '{name}', so its events can't be left out.")
        if inputs.blind_regions(analysis):
            # Not even a total or a mean may depend on events just beyond a blind region's edges.
            data = data.selected(" || ".join(f"({each.selection})" for each in visible.values()))
    return Job(DATA, "data", [Fill(data, visible, nominal=True)])


def filled_samples(analysis: Analysis) -> list[str]:
    """With a workspace from elsewhere, events are needed only as a systematic's nominal, or to look for overlaps."""
    varied = {sample for name in analysis.ordinary for sample in ordinary.varied_samples(analysis, name)}
    every = analysis.is_built_here or inputs.blind_regions(analysis)
    return [name for name in analysis.samples if (every or name in varied) and inputs.binnings(analysis, name)]


def check_units(by_subject: dict[str, Filled]) -> None:
    for region in dict.fromkeys(region for each in by_subject.values() for region in each.typical):
        typical = {each.typical[region]: name for name, each in by_subject.items() if region in each.typical}
        low, high = min(typical), max(typical)
        if high > max(UNIT_RATIO * low, LARGEST_IN_GEV):
            raise UserError(
                f"In region '{region}', the observable is typically {high:.3g} ({typical[high]}), but also "
                f"{low:.3g} ({typical[low]}). Is one in MeV and the other in GeV?"
            )


def _check_samples(analysis: Analysis, nominals: dict[str, Filled], data: Filled | None) -> None:
    by_subject = {f"Sample '{name}'": filled for name, filled in nominals.items()}
    check_units(by_subject | ({"The data": data} if data else {}))
    check_overlaps(analysis, by_subject)
    if data and not any(counts.any() for counts in data.yields.values()):
        predicted = sum(
            each.yields[region].sum() for each in nominals.values() for region in each.yields if region in data.yields
        )
        if predicted > NEVER_NONE:
            raise UserError(f"The data have no events, where {predicted:.0f} are expected. Check their cut and units.")
    for name, filled in nominals.items():
        if analysis.is_built_here and not any(squares.any() for squares in filled.squares.values()):
            raise UserError(f"Sample '{name}' has no events in any region. Check its cut and units, or remove it.")


def check_poi(analysis: Analysis) -> None:
    factors = [name for sample in analysis.samples.values() for name in sample.normfactor]
    choose_poi(analysis.poi, factors)


def check_overlaps(analysis: Analysis, by_subject: dict[str, Filled]) -> None:
    """The simulation shows this, since a look at the data would itself tell something about the blind region."""
    for subject, filled in by_subject.items():
        for pair in filled.shared if analysis.data or not analysis.is_built_here else ():
            visible, blind = sorted(pair, key=lambda region: analysis.regions[region].blind)
            if analysis.regions[blind].blind and not analysis.regions[visible].blind:
                raise UserError(
                    f"{subject} has events in both '{visible}' and '{blind}', which is blind, so the data of the one "
                    "would show those of the other. Make their cuts exclusive, or blind both."
                )


def _built(analysis: Analysis, nominals: dict[str, Filled], data: Filled | None) -> Json:
    """Bounds and Asimov data are those of the benchmark signal. The grid's other signals are appended."""
    spare, axes = signals.other_points(analysis), {name: inputs.binning(r).axis for name, r in analysis.regions.items()}
    histograms = {
        region: {
            name: as_hist(axes[region], [filled.yields[region][0], filled.squares[region]])
            for name, filled in nominals.items()
            if region in filled.yields
        }
        for region in analysis.regions
    }
    used = {name: config for name, config in analysis.samples.items() if name not in spare}
    workspace = build_workspace(
        {region: {name: each[name] for name in each if name in used} for region, each in histograms.items()},
        normfactors={name: config.normfactor for name, config in used.items()},
        data={region: counts[0] for region, counts in data.yields.items()} if data else None,
        normsys={name: config.normsys for name, config in used.items()},
        poi=analysis.poi,
        luminosity_uncertainty=analysis.luminosity_uncertainty,
        settings=analysis.normfactors,
    )
    spec = dict(workspace)
    entry = partial(sample_entry, factors=analysis.normfactors, lumi=analysis.luminosity_uncertainty > 0)
    for channel in spec["channels"]:
        for name, histogram in histograms[channel["name"]].items():
            if name in spare:
                config = analysis.samples[name]
                channel["samples"].append(entry(name, channel["name"], histogram, config.normfactor, config.normsys))
        for sample in channel["samples"]:
            config = analysis.samples[sample["name"]]
            unwanted = ["lumi"] * config.data_driven + ["staterror"] * (not config.staterror)
            sample["modifiers"] = [each for each in sample["modifiers"] if each["type"] not in unwanted]
    return spec


def check_channels(analysis: Analysis, base: Json) -> None:
    """Each region is a channel of the workspace, with as many bins."""
    for name, region in analysis.regions.items():
        bins = len(named(base["channels"], name, "channel", "the workspace")["samples"][0]["data"])
        if region.bins and len(region.bins) - 1 != bins:
            raise UserError(f"Channel '{name}' has {bins} bins in the workspace, and {len(region.bins) - 1} here.")
    known = [sample["name"] for channel in base["channels"] for sample in channel["samples"]]
    known += [name for each in analysis.learned.values() if each.control for name in each.control.subtract]
    for name in (name for name in analysis.samples if name not in known):
        raise unknown("sample", name, known, "the workspace")


def fill_regions(analysis: Analysis, folder: Path, steps: Steps) -> Regions:
    """`folder` is the analysis file's."""
    base = editable(analysis.workspace) if analysis.workspace else None
    if analysis.cabinetry:
        base = cabinetry_workspace(analysis, analysis.cabinetry, folder, steps)
    if base:
        check_channels(analysis, base)
    samples = {name: sample_job(analysis, name) for name in filled_samples(analysis)}
    jobs = [*samples.values(), *([data_job(analysis)] if reads_data(analysis) else [])]
    for name in analysis.ordinary:
        jobs += [ordinary.job(analysis, name, sample) for sample in ordinary.varied_samples(analysis, name)]
    filled = run_jobs(jobs, steps)
    nominals, data = {name: filled[job.step][0] for name, job in samples.items()}, filled.get(DATA, [None])[0]
    _check_samples(analysis, nominals, data)
    files = [steps.folder / f"histograms/{job.file}.json" for job in jobs]
    return Regions(base or _built(analysis, nominals, data), nominals, filled, files)
