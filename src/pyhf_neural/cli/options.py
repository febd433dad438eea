"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(path_type=Path)


def output(description: str, *, required: bool = True) -> Callable[[Any], Any]:
    return click.option("-o", "--output", type=OUTPUT, required=required, help=description)


def _enter_cluster(context: click.Context, _: click.Parameter, where: str | None) -> None:
    if where is not None:
        from pyhf_neural.parallel import cluster

        context.with_resource(cluster(where))


cluster = click.option(
    "--cluster",
    metavar="N|ADDRESS",
    expose_value=False,
    callback=_enter_cluster,
    help="Spread the work over N local processes, or a Dask scheduler.",
)
seed = click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="The same seed gives the same result.")
files = click.argument("files", nargs=-1, required=True, type=INPUT)
tree = click.option("--tree", help="The tree's name, if it differs from the training's.")
