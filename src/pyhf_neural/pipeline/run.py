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
from pyhf_neural.export.root import write_histograms
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.pipeline import inputs, systematics, unfolding, workspaces
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.pipeline.systematics import Learned
from pyhf_neural.storage import protecting, read_json, stamp, write_json
from pyhf_neural.workspace.files import as_workspace, editable, make_patch, model_patch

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


def _write_workspace(analysis: Analysis, folder: Path, spec: Json, base: Json | None, record: list[Json]) -> list[Path]:
    contents = {"workspace": dict(as_workspace(spec)), "modifiers": stamp("modifiers") | {"record": record}}
    if base is not None:
        contents["patch"] = make_patch(base, spec)
        contents["patch_for_pyhf_fit"] = model_patch(contents["patch"])
        contents |= {} if analysis.workspace else {"workspace_base": base}
    for name, content in contents.items():
        write_json(folder / f"{name}.json", content)
    edges = {name: region.bins for name, region in analysis.regions.items()}
    write_histograms(spec, folder / "templates.root", edges=edges)
    return [*(folder / f"{name}.json" for name in contents), folder / "templates.root"]


def _workspaces(
    analysis: Analysis, steps: Steps, base: Json | None, learned: dict[str, list[Learned]], spectrum: Path | None
) -> list[str]:
    """Write and fit each workspace, and return their folders."""
    config, blind = analysis.unfolding, [name for name, region in analysis.regions.items() if region.blind]
    has_channel = bool(config and spectrum and config.predictions)
    places = ["."] * (base is not None or has_channel) + ["unfolded"] * bool(
        base and config and has_channel and not config.combine
    )

    def build(place: str) -> list[Path]:
        spec, record = None, []
        if base is not None and place == ".":
            spec = editable(base)
            for name, sides in learned.items():
                record += systematics.inject(spec, name, analysis.systematics[name], sides)
        if config and spectrum and has_channel and place == places[-1]:
            channel = dict(unfolding.channel(analysis, config, spectrum, learned))
            spec = channel if spec is None else workspaces.combined(spec, channel, config.poi)
            record += [
                {
                    "parameter": each.parameter or name,
                    "sample": each.sample,
                    "channel": config.channel,
                    "action": "added",
                    "detail": "",
                }
                for name, each in analysis.systematics.items()
                if each.sample in config.predictions
            ]
        assert spec is not None
        if blind and place == ".":
            spec = dict(Inference(spec, blind=blind).workspace)
        return _write_workspace(analysis, steps.folder / place, spec, base if place == "." else None, record)

    choices = {
        name: each.model_dump(exclude={"alternative", "model", "down", "observables"})
        for name, each in analysis.systematics.items()
    }
    predictions = {
        name: [inputs.simulated(analysis, each), each.normfactor, each.normsys]
        for name, each in analysis.predictions.items()
    }
    for place in places:
        here = {name: [[side.model, side.variations] for side in sides] for name, sides in learned.items()}
        depends: list[object] = [here, choices, analysis.poi]
        depends += [base, analysis.regions] if place == "." else []
        depends += (
            [spectrum, predictions, config.channel, config.poi, analysis.luminosity_uncertainty]
            if config and has_channel and place == places[-1]
            else []
        )
        folder, suffix = steps.folder / place, "" if place == "." else " of the spectrum"
        steps.run(f"the workspace{suffix}", depends, lambda place=place: build(place))  # type: ignore[misc]
        names = [row["parameter"] for row in read_json(folder / "modifiers.json")["record"]]
        arguments = (folder / "workspace.json", blind if place == "." else [], names)
        steps.run(
            f"the fit{suffix}",
            arguments,
            lambda arguments=arguments, folder=folder: workspaces.fit_files(*arguments, folder),
        )  # type: ignore[misc]
    return places


def run(config: PathLike, output: PathLike) -> Run:
    """Run an analysis file, reusing what an earlier run left in `output` and is still valid."""
    analysis, folder = load_analysis(config), Path(output)
    if not (analysis.regions or analysis.workspace or (analysis.unfolding and analysis.unfolding.spectra)):
        raise UserError(f"{config} has nothing to run: it needs regions, or an unfolding with data and spectra.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder for the outputs.")
    files = list(dict.fromkeys([Path(config).absolute(), *inputs.files_of(analysis)]))
    with protecting(files, folder / "workspace.json"):
        steps = Steps(folder)
        # The quick steps go first, so that a mistake in them shows before any training.
        base = dict(workspaces.base_workspace(analysis, steps)) if analysis.regions or analysis.workspace else None
        learned = {}
        for name, systematic in analysis.systematics.items():
            with about(f"Systematic '{name}'"):
                systematics.check_fits(analysis, name, base)
                learned[name] = [systematics.learn(analysis, name, *side, steps) for side in systematic.sides.items()]
        spectrum = unfolding.measure(analysis, analysis.unfolding, steps) if analysis.unfolding else None
        places = _workspaces(analysis, steps, base, learned, spectrum)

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
        fits = {place: {name: read_json(folder / place / f"{name}.json") for name in FIT_FILES} for place in places}
        sides = [side for each in learned.values() for side in each]

        def report() -> list[Path]:
            from pyhf_neural.pipeline.reporting import write_report

            return write_report(analysis, folder, fits, sides, spectrum, provenance)

        steps.run(
            "the report", [provenance, fits, spectrum, [[side.variations, side.closure] for side in sides]], report
        )
        steps.finish()
    return Run(folder, fits, steps.done)
