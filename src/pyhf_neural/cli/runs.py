"""Commands for whole analyses and their exports."""

from importlib.resources import files
from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError
from pyhf_neural.storage import protecting, write_bytes


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def example(folder: Path) -> None:
    """Copy the bundled example to FOLDER."""
    root = Path(str(files("pyhf_neural") / "example"))
    contents = {folder / path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists and differs from the example's. Choose another folder.")
    for path, content in contents.items():
        write_bytes(path, content)
    click.echo(f"Now run: pyhf-neural run {folder / 'analysis.yml'} -o {folder / 'out'}")


@click.command()
@click.argument("config", type=options.INPUT)
@options.output("The folder for workspace.json, fit.json, report.html and the rest.")
@options.cluster
def run(config: Path, output: Path) -> None:
    """Run an analysis file. A rerun reuses the steps that didn't change."""
    click.echo(pyhf_neural.run(config, output))


@click.group()
def export() -> None:
    """Write results for other tools."""


@export.command()
@click.argument("workspace", type=options.INPUT)
@options.output("The ROOT file.")
def root(workspace: Path, output: Path) -> None:
    """Nominal, up and down histograms of a workspace."""
    with protecting([workspace], output):
        pyhf_neural.write_histograms(workspace, output)


@export.command()
@click.argument("model", type=options.INPUT)
@options.output("The .onnx file.")
def onnx(model: Path, output: Path) -> None:
    """A reweighter, with its preprocessing and calibration."""
    with protecting([model], output):
        pyhf_neural.write_onnx(pyhf_neural.Reweighter.load(model), output)


@export.command()
@click.argument("spectrum", type=options.INPUT)
@click.option("--workspace", type=options.INPUT, help="A workspace to attach.")
@options.output("The .tar.gz archive to upload.")
def hepdata(spectrum: Path, workspace: Path | None, output: Path) -> None:
    """A HEPData submission from a run's spectrum.json."""
    with protecting(filter(None, [spectrum, workspace]), output):
        pyhf_neural.write_hepdata(pyhf_neural.Spectrum.load(spectrum), output, workspace=workspace)


COMMANDS: list[click.Command] = [example, run, export]
