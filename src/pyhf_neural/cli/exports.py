"""Commands that write results for other tools."""

from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.storage import protecting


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
