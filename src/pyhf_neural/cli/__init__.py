"""The command line. It parses, calls and prints; heavy modules load only inside the command that needs them."""

import logging
import os
import sys

import click

from pyhf_neural.cli import exports, fits, reweight, runs, unfold
from pyhf_neural.errors import UserError


@click.group(
    commands=[*runs.COMMANDS, reweight.reweight, unfold.unfold, *fits.COMMANDS, exports.export],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="pyhf-neural")
def cli() -> None:
    """Neural reweighting and unfolding as plain HistFactory JSON, and fast fits of it."""


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from pyhf_neural.progress import console

        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), soft_wrap=True)


def main(arguments: list[str] | None = None) -> None:
    # Our matrices are small, and idle BLAS threads spin. This must be set before numpy is loaded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logger, handler = logging.getLogger("pyhf_neural"), _Messages()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        cli(arguments, prog_name="pyhf-neural")
    except (UserError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
