"""Commands for whole analyses."""

from importlib.resources import files
from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError
from pyhf_neural.storage import write_bytes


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


@click.command()
@click.argument("config", type=options.INPUT)
def check(config: Path) -> None:
    """List the mistakes in an analysis file and the first entries of its inputs."""
    pyhf_neural.check(config)
    click.echo(f"No mistake was found in {config}.")


COMMANDS: list[click.Command] = [example, check, run]
