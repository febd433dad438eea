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
    """A HEPData submission from a run's spectrum.json.

    It has each spectrum absolute and normalised, with signed uncertainties by source and the covariances. The
    abstract, reaction, energy and qualifiers come from `publication` in the analysis file.
    """
    with protecting(filter(None, [spectrum, workspace]), output):
        pyhf_neural.write_hepdata(pyhf_neural.Spectrum.load(spectrum), output, workspace=workspace)


@export.command()
@click.argument("spectrum", type=options.INPUT)
@click.option("--analysis", default="ANALYSIS", help="The name of the Rivet analysis, for the objects' paths.")
@click.option("--normalised", is_flag=True, help="Write each spectrum divided by its total.")
@options.output("The .yoda or .yoda.gz file.")
def yoda(spectrum: Path, analysis: str, normalised: bool, output: Path) -> None:
    """Reference data for Rivet from a run's spectrum.json."""
    with protecting([spectrum], output):
        loaded = pyhf_neural.Spectrum.load(spectrum)
        pyhf_neural.write_yoda(loaded.normalised() if normalised else loaded, output, analysis=analysis)
