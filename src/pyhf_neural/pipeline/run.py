"""`run`: an analysis file to workspaces, fits and a report."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import yaml

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.config.analysis import Analysis, load_analysis
from pyhf_neural.config.yamlfile import read_yaml
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, about
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.pipeline import inputs, unfolding
from pyhf_neural.pipeline.cabinetry import cabinetry_files
from pyhf_neural.pipeline.check import mistakes, refuse, training_checks
from pyhf_neural.pipeline.fits import fit_likelihood
from pyhf_neural.pipeline.folder import output_folder
from pyhf_neural.pipeline.learned import check_fits, learn
from pyhf_neural.pipeline.likelihoods import likelihoods
from pyhf_neural.pipeline.predictions import published
from pyhf_neural.pipeline.regions import fill_regions
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.pipeline.summary import fiducial, summary
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import protecting

LIBRARIES = ("pyhf-neural", "pyhf", "torch", "numpy", "scipy", "uproot", "awkward", "scikit-learn")
# Looked for before any work. Other names are refused when their turn comes.
MAIN_OUTPUTS = ("workspace.json", "fit.json", "report.html")


@dataclass(frozen=True, repr=False)
class Run(Shown):
    """What `run` returns. It prints as a table of the main results.

    Attributes
    ----------
    folder
        The output folder.
    fits
        For each fit, by its place within `folder`, the contents of its result files by name, as in
        ``run.fits["."]["limit"]["expected"]``.
    reused
        For each step, whether an earlier run's result was reused.
    spectrum
        The file of the unfolded spectra, if there are any, for `Spectrum.load`.
    """

    folder: Path
    fits: dict[str, Json]
    reused: dict[str, bool]
    spectrum: Path | None

    def table(self) -> Table:
        rows = [row for files in self.fits.values() for row in summary(files)]
        if self.spectrum and (total := published(Spectrum.load(self.spectrum)).fiducial):
            rows.append(fiducial(total))
        return Table(f"Report: {self.folder / 'report.html'}", ["result", "value", "data"], rows)


class _Unquoted(yaml.SafeDumper):
    """Numbers are read as text, and would be shown in quotes."""

    yaml_implicit_resolvers = {}


def _provenance(config: Path, analysis: Analysis, files: list[Path], steps: Steps) -> Json:
    root = config.parent
    return {
        "config": yaml.dump(
            read_yaml(config), Dumper=_Unquoted, sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
        "inputs": {
            str(path.relative_to(root) if path.is_relative_to(root) else path): steps.checksum(path) for path in files
        },
        "seed": analysis.seed,
        "versions": {name: version(name) for name in LIBRARIES},
    }


def _run(config: Path, analysis: Analysis, files: list[Path], steps: Steps) -> Run:
    # The quick steps go first, so that a mistake in them shows before any training.
    regions = fill_regions(analysis, config.parent, steps) if analysis.has_channels else None
    refuse(mistakes(training_checks(analysis)))
    for name in analysis.learned:
        with about(f"Systematic '{name}'"):
            check_fits(analysis, name, regions.base if regions else None)
    learned = {}
    for name, systematic in analysis.learned.items():
        with about(f"Systematic '{name}'"):
            learned[name] = [learn(analysis, name, *side, steps) for side in systematic.sides.items()]
    spectrum = unfolding.measure(analysis, analysis.unfolding, steps, learned) if analysis.unfolding else None
    fits = {
        place: fit_likelihood(likelihood, place, steps)
        for place, likelihood in likelihoods(analysis, learned, regions, spectrum).items()
    }
    provenance = _provenance(config, analysis, list(dict.fromkeys([*files, *steps.read])), steps)
    sides, overlaps = [side for each in learned.values() for side in each], regions.overlaps if regions else []

    def report() -> list[Path]:
        from pyhf_neural.pipeline.reporting import write_report

        return write_report(analysis, steps.folder, fits, sides, spectrum, overlaps, provenance)

    steps.run("the report", [provenance, steps.outputs], report)
    steps.finish()
    return Run(steps.folder, fits, steps.done, spectrum)


def run(config: PathLike, output: PathLike) -> Run:
    """Run an analysis file: fill, train, unfold, fit and write the report.

    Parameters
    ----------
    config
        The analysis file.
    output
        The folder for the results. Steps whose inputs and settings are as in an earlier run there are reused. A file
        that no run wrote is never replaced.

    Examples
    --------
    >>> import pathlib
    >>> import awkward as ak
    >>> import pyhf_neural as pn
    >>> for name, size in {"signal": 2000, "background": 10_000, "data": 140}.items():
    ...     _ = ak.to_parquet(ak.Array({"x": [0.5] * size}), f"{name}.parquet")
    >>> _ = pathlib.Path("analysis.yml").write_text('''
    ... regions: {SR: {observable: x, bins: [0, 1]}}
    ... samples:
    ...   signal: {files: signal.parquet, scale: 0.01, normfactor: mu}
    ...   background: {files: background.parquet, scale: 0.01}
    ... data: data.parquet''')
    >>> round(pn.run("analysis.yml", "out").fits["."]["fit"]["parameters"]["mu"]["value"], 2)
    2.0
    """
    analysis, path, folder = load_analysis(config), Path(config).absolute(), Path(output)
    if not (analysis.has_channels or (analysis.unfolding and analysis.unfolding.spectra)):
        raise UserError(f"{config} has nothing to run: it needs regions, or an unfolding with data and spectra.")
    files = [path, *inputs.files_of(analysis)]
    files += cabinetry_files(analysis.cabinetry, path.parent) if analysis.cabinetry else []
    with protecting(files, folder / "workspace.json"), output_folder(folder) as owned, one_blas_thread():
        owned.require_free(MAIN_OUTPUTS)
        return _run(path, analysis, files, Steps(owned))
