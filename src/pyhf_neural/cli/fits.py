"""Commands that fit a workspace. None of them imports torch."""

from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError
from pyhf_neural.storage import check_stamp, protecting, read_json

COMMANDS: list[click.Command] = []
PROBABILITY = click.FloatRange(0, 1, min_open=True, max_open=True)

one_sigma = click.option("--confidence", type=PROBABILITY, default=0.682689, help="The confidence level.")
ninety_five = click.option("--confidence", type=PROBABILITY, default=0.95, help="The confidence level.")
from_toys = click.option(
    "--toys",
    type=click.IntRange(1),
    help="Use this many toys for each hypothesis, in place of the asymptotic formulas.",
)
statistical = click.option(
    "--statistical",
    multiple=True,
    metavar="PATTERN",
    help="Count these constrained parameters as the data's statistics. Repeatable.",
)
per_bin = click.option(
    "--per-bin/--no-per-bin",
    default=None,
    help="List the per-bin parameters, or fold them. By default, list up to 500.",
)


def _groups(flag: str, description: str) -> Callable[[Any], Any]:
    def collect(context: click.Context, _: click.Parameter, pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
        return {name: [pattern for group, pattern in pairs if group == name] for name, _ in pairs}

    return click.option(flag, nargs=2, multiple=True, metavar="NAME PATTERN", callback=collect, help=description)


group = _groups("--group", "Add the parameters that match a pattern to a group. Repeatable.")


def _local(sources: Iterable[str]) -> list[Path]:
    """The files that these paths or URLs may stand for."""
    from fsspec.core import strip_protocol

    return [Path(strip_protocol(source)) for source in sources if "://" not in source or source.startswith("file://")]


def workspace_command(function: Callable[..., Any]) -> click.Command:
    """Make a command of a function that takes a workspace, its patches and its settings, and returns a result."""

    @click.command()
    @click.argument("workspace")
    @click.option(
        "-p", "--patch", "patches", multiple=True, metavar="FILE", help="A JSON Patch or a patchset. Repeatable."
    )
    @click.option("--measurement", help="Which measurement, if not the first.")
    @click.option("--blind", multiple=True, metavar="CHANNEL", help="Never use this channel's data. Repeatable.")
    @click.option(
        "--validation", multiple=True, metavar="CHANNEL", help="Show this channel, but don't fit it. Repeatable."
    )
    @options.output("Save the result as JSON.", required=False)
    @click.option("--plots", type=click.Path(file_okay=False, path_type=Path), help="Save plots as PDF in this folder.")
    @wraps(function)
    def command(workspace: str, patches: list[str], output: Path | None, plots: Path | None, **own: Any) -> None:
        settings = {key: own.pop(key) for key in ("measurement", "blind", "validation")}
        with protecting(_local([workspace, *patches, *own.get("signals", ())]), output):
            result = function(workspace, patches, settings, **own)
            if isinstance(result, dict):
                if output is None:
                    raise UserError("Say where to write the workspace, with -o.")
                pyhf_neural.save_workspace(output, result)
                return
            if output:
                result.save(output)
            if plots:
                pyhf_neural.plot(result, plots)
        click.echo(result)

    COMMANDS.append(command)
    return command


def inference_command(function: Callable[..., Any]) -> click.Command:
    """Make a command of a function that takes an Inference and returns a result."""

    @click.option("--patch-name", help="Which patch of a patchset.")
    @wraps(function)
    def call(workspace: str, patches: list[str], settings: dict[str, Any], patch_name: str | None, **own: Any) -> Any:
        return function(pyhf_neural.Inference(workspace, patches, patch_name=patch_name, **settings), **own)

    return workspace_command(call)


@inference_command
def fit(inference: Any) -> Any:
    """Best fit, uncertainties, pulls and goodness of fit.

    WORKSPACE is a JSON file, which may be compressed or behind a URL.
    """
    return inference.fit()


@inference_command
@click.option("--parameter", help="Which one, if not the POI.")
@one_sigma
@click.option("--points", type=click.IntRange(2, 10_000), default=21, help="How many values to scan.")
@statistical
def scan(inference: Any, **own: Any) -> Any:
    """Profile likelihood scan and interval."""
    return inference.scan(**own)


@inference_command
@click.option("--parameter", "parameters", multiple=True, help="Repeatable. By default, the POI and each normfactor.")
@one_sigma
@statistical
def intervals(inference: Any, parameters: list[str], **own: Any) -> Any:
    """Intervals of several parameters, split into statistics and systematics."""
    return inference.intervals(parameters or None, **own)


@inference_command
@click.argument("x")
@click.argument("y")
@click.option(
    "--confidence", "confidences", type=PROBABILITY, multiple=True, default=(0.682689, 0.95), help="Repeatable."
)
@click.option("--points", type=click.IntRange(5, 1000), default=25, help="The grid's size along each parameter.")
def contour(inference: Any, **own: Any) -> Any:
    """Joint confidence regions of the parameters X and Y."""
    return inference.contour(**own)


@inference_command
@click.option("--mu", type=float, default=1.0, help="The POI value to test.")
@from_toys
@options.seed
@options.cluster
def cls(inference: Any, **own: Any) -> Any:
    """Observed and expected CLs."""
    return inference.cls(**own)


@inference_command
@ninety_five
@from_toys
@options.seed
@options.cluster
def limit(inference: Any, **own: Any) -> Any:
    """CLs upper limit on the POI, with its expected bands."""
    return inference.limit(**own)


@workspace_command
@click.argument("signals", nargs=-1, required=True)
@ninety_five
@from_toys
@options.seed
@options.cluster
def limits(workspace: str, patches: list[str], settings: dict[str, Any], signals: list[str], **own: Any) -> Any:
    """Upper limits for every signal of a grid.

    WORKSPACE holds the background. SIGNALS is a patchset, or one JSON Patch for each signal.
    """
    from pyhf_neural.fitting import grid

    return grid.limits(workspace, signals, patches=patches, **settings, **own)


@inference_command
def significance(inference: Any) -> Any:
    """Discovery significance."""
    return inference.significance()


@inference_command
@per_bin
@_groups("--fold", "Show the parameters that match a pattern as one row. Repeatable.")
@options.cluster
def ranking(inference: Any, **own: Any) -> Any:
    """Each parameter's impact on the POI, when it is fixed one sigma away."""
    return inference.ranking(**own)


def _with_learned(inference: Any, groups: dict[str, list[str]]) -> dict[str, list[str]]:
    """A run records its learned systematics beside its workspace."""
    for workspace in _local([click.get_current_context().params["workspace"]]):
        if (record := workspace.with_name("modifiers.json")).exists():
            check_stamp(content := read_json(record), "modifiers", record)
            names = set(inference.parameter_names)
            groups.setdefault("DSNN", [row["parameter"] for row in content["record"] if row["parameter"] in names])
    return groups


@inference_command
@group
def impacts(inference: Any, group: dict[str, list[str]]) -> Any:
    """The POI's uncertainty by group. A modifiers.json beside the workspace defines the DSNN group."""
    return inference.impacts(_with_learned(inference, group))


@inference_command
@group
@per_bin
@options.cluster
def global_impacts(inference: Any, group: dict[str, list[str]], per_bin: bool | None) -> Any:
    """The POI's shift when each auxiliary measurement moves by one sigma."""
    return inference.global_impacts(_with_learned(inference, group), per_bin=per_bin)


@inference_command
def yields(inference: Any) -> Any:
    """Pre-fit and post-fit yields."""
    return inference.yields()


@inference_command
@click.option("--mu", type=float, help="The POI's value, if not its initial one.")
def asimov(inference: Any, mu: float | None) -> Any:
    """Write the workspace with Asimov data, marked as such."""
    return inference.asimov(mu)


@inference_command
@click.option("--count", type=click.IntRange(1), default=500, help="How many toys.")
@click.option("--mu", type=float, help="The POI's true value, if not its initial one.")
@options.seed
@options.cluster
def toys(inference: Any, **own: Any) -> Any:
    """Fit pseudo-experiments, and give the POI's pulls."""
    return inference.toys(**own)
