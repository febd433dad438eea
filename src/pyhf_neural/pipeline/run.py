"""`run`: an analysis file to workspaces, fits and a report."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import yaml

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.config.analysis import load_analysis
from pyhf_neural.config.yamlfile import read_yaml
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, about
from pyhf_neural.pipeline import inputs, unfolding, workspaces
from pyhf_neural.pipeline.folder import output_folder
from pyhf_neural.pipeline.learned import check_fits, learn
from pyhf_neural.pipeline.likelihoods import Likelihood, likelihoods
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import protecting, read_json

LIBRARIES = ("pyhf-neural", "pyhf", "torch", "numpy", "scipy", "uproot", "awkward", "scikit-learn")
FIT_FILES = ("workspace", "modifiers", "fit", "yields", "scan", "ranking", "impacts")


@dataclass(frozen=True, repr=False)
class Run(Shown):
    """`fits` has each fit's files, by its folder within `folder`. `reused` says for each step whether it was."""

    folder: Path
    fits: dict[str, Json]
    reused: dict[str, bool]

    def table(self) -> Table:
        rows = []
        for place, files in self.fits.items():
            poi, impacts = files["fit"]["poi"], files["impacts"]
            value, total = files["fit"]["parameters"][poi].values()
            without = (total**2 - impacts["groups"]["DSNN"] ** 2) ** 0.5 if "DSNN" in impacts["groups"] else ""
            rows.append((str(self.folder / place / "workspace.json"), poi, round(value, 6) + 0.0, total, without))
        return Table(
            f"Report: {self.folder / 'report.html'}",
            ["workspace", "POI", "value", "uncertainty", "with DSNN fixed"],
            rows,
        )


def _fit(likelihood: Likelihood, place: str, steps: Steps) -> Json:
    """Write and fit one workspace, and return its files' contents."""
    folder, suffix = steps.folder / place, "" if place == "." else " of the spectrum"
    steps.run(f"the workspace{suffix}", likelihood.depends, partial(likelihood.write, folder))
    learned = [row["parameter"] for row in read_json(folder / "modifiers.json")["record"]]
    arguments = (folder / "workspace.json", likelihood.blind, learned)
    steps.run(f"the fit{suffix}", arguments, partial(workspaces.fit_files, *arguments, folder))
    return {name: read_json(folder / f"{name}.json") for name in FIT_FILES}


def run(config: PathLike, output: PathLike) -> Run:
    """Run an analysis file, reusing what an earlier run left in `output` and is still valid."""
    analysis, folder = load_analysis(config), Path(output)
    if not (analysis.regions or analysis.workspace or (analysis.unfolding and analysis.unfolding.spectra)):
        raise UserError(f"{config} has nothing to run: it needs regions, or an unfolding with data and spectra.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder for the outputs.")
    files = list(dict.fromkeys([Path(config).absolute(), *inputs.files_of(analysis)]))
    with protecting(files, folder / "workspace.json"), output_folder(folder) as owned:
        steps = Steps(owned)
        # The quick steps go first, so that a mistake in them shows before any training.
        base = dict(workspaces.base_workspace(analysis, steps)) if analysis.regions or analysis.workspace else None
        learned = {}
        for name, systematic in analysis.learned.items():
            with about(f"Systematic '{name}'"):
                check_fits(analysis, name, base)
                learned[name] = [learn(analysis, name, *side, steps) for side in systematic.sides.items()]
        spectrum = unfolding.measure(analysis, analysis.unfolding, steps, learned) if analysis.unfolding else None
        fits = {
            place: _fit(each, place, steps) for place, each in likelihoods(analysis, learned, base, spectrum).items()
        }

        root = Path(config).absolute().parent
        provenance = {
            "config": yaml.safe_dump(
                read_yaml(Path(config)), sort_keys=False, allow_unicode=True, default_flow_style=None
            ),
            "inputs": {
                str(path.relative_to(root) if path.is_relative_to(root) else path): steps.checksum(path)
                for path in files
            },
            "seed": analysis.seed,
            "versions": {name: version(name) for name in LIBRARIES},
        }
        sides = [side for each in learned.values() for side in each]

        def report() -> list[Path]:
            from pyhf_neural.pipeline.reporting import write_report

            return write_report(analysis, folder, fits, sides, spectrum, provenance)

        steps.run(
            "the report", [provenance, fits, spectrum, [[side.variations, side.closure] for side in sides]], report
        )
        steps.finish()
    return Run(folder, fits, steps.done)
