"""Commands that fit a workspace. None of them imports torch."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError
from pyhf_neural.storage import check_stamp, protecting, read_json

COMMANDS: list[click.Command] = []
confidence = click.FloatRange(0, 1, min_open=True, max_open=True)


def inference_command(function: Callable[..., Any]) -> click.Command:
    """Make a command of a function that takes an Inference and returns a result."""

    @click.command()
    @click.argument("workspace", type=options.INPUT)
    @click.option(
        "-p", "--patch", "patches", type=options.INPUT, multiple=True, help="A JSON Patch or a patchset. Repeatable."
    )
    @click.option("--patch-name", help="Which patch of a patchset.")
    @click.option("--measurement", help="Which measurement, if not the first.")
    @click.option("--blind", multiple=True, metavar="CHANNEL", help="Never use this channel's data. Repeatable.")
    @options.output("Save the result as JSON.", required=False)
    @click.option("--plots", type=click.Path(file_okay=False, path_type=Path), help="Save plots as PDF in this folder.")
    @wraps(function)
    def command(
        workspace: Path,
        patches: list[Path],
        patch_name: str | None,
        measurement: str | None,
        blind: list[str],
        output: Path | None,
        plots: Path | None,
        **own: Any,
    ) -> None:
        with protecting([workspace, *patches], output):
            result = function(
                pyhf_neural.Inference(workspace, patches, patch_name=patch_name, measurement=measurement, blind=blind),
                **own,
            )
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


@inference_command
def fit(inference: Any) -> Any:
    """Best fit, uncertainties, pulls and goodness of fit."""
    return inference.fit()


@inference_command
@click.option("--parameter", help="Which one, if not the POI.")
@click.option("--confidence", type=confidence, default=0.682689, help="The interval's level.")
@click.option("--points", type=click.IntRange(2, 10_000), default=21)
def scan(inference: Any, parameter: str | None, confidence: float, points: int) -> Any:
    """Profile likelihood scan and interval."""
    return inference.scan(parameter, confidence=confidence, points=points)


@inference_command
@click.option("--mu", type=float, default=1.0, help="The POI value to test.")
@click.option("--toys", type=click.IntRange(1), help="Use this many toys in place of the asymptotic formulas.")
@options.seed
def cls(inference: Any, mu: float, toys: int | None, seed: int) -> Any:
    """Observed and expected CLs."""
    return inference.cls(mu, toys=toys, seed=seed)


@inference_command
@click.option("--confidence", type=confidence, default=0.95)
def limit(inference: Any, confidence: float) -> Any:
    """CLs upper limit on the POI."""
    return inference.limit(confidence)


@inference_command
def significance(inference: Any) -> Any:
    """Discovery significance."""
    return inference.significance()


@inference_command
@options.cluster
def ranking(inference: Any) -> Any:
    """Each parameter's impact on the POI."""
    return inference.ranking()


@inference_command
@click.option(
    "--group",
    "listed",
    nargs=2,
    multiple=True,
    metavar="NAME PATTERN",
    help="Add matching parameters to a group. Repeatable.",
)
def impacts(inference: Any, listed: list[tuple[str, str]]) -> Any:
    """The POI's uncertainty by group. A modifiers.json beside the workspace defines the DSNN group."""
    groups: dict[str, list[str]] = {}
    for name, pattern in listed:
        groups.setdefault(name, []).append(pattern)
    record = click.get_current_context().params["workspace"].with_name("modifiers.json")
    if record.exists():
        check_stamp(content := read_json(record), "modifiers", record)
        groups.setdefault(
            "DSNN",
            [row["parameter"] for row in content["record"] if row["parameter"] in inference.model.config.par_order],
        )
    return inference.impacts(groups)


@inference_command
def yields(inference: Any) -> Any:
    """Pre-fit and post-fit yields."""
    return inference.yields()


@inference_command
@click.option("--mu", type=float, help="The POI's value, if not its initial one.")
def asimov(inference: Any, mu: float | None) -> Any:
    """Write the workspace with Asimov data."""
    return inference.asimov(mu)


@inference_command
@click.option("--count", type=click.IntRange(1), default=500)
@click.option("--mu", type=float, help="The POI's true value, if not its initial one.")
@options.seed
@options.cluster
def toys(inference: Any, count: int, mu: float | None, seed: int) -> Any:
    """Fit pseudo-experiments, and give the POI's pulls."""
    return inference.toys(count, mu=mu, seed=seed)
