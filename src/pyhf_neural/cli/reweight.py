"""Commands that train and apply a reweighter."""

from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.storage import protecting


@click.group()
def reweight() -> None:
    """Learn and apply the factors that turn one generator into another."""


@reweight.command("train")
@click.argument("config", type=options.INPUT)
@options.output("The model file.")
@click.option("--systematic", help="Which one to train, if the file has several.")
@click.option("--down", is_flag=True, help="Train the systematic's down side.")
@options.cluster
def reweight_train(config: Path, output: Path, systematic: str | None, down: bool) -> None:
    """Train the reweighter of a systematic in an analysis file."""
    from pyhf_neural.config.analysis import load_analysis
    from pyhf_neural.pipeline import inputs, learned

    analysis = load_analysis(config)
    if systematic is None and len(analysis.learned) != 1:
        raise UserError(f"{config} has {len(analysis.learned)} systematics. It needs one, or --systematic to pick one.")
    name = systematic or next(iter(analysis.learned))
    if name not in analysis.learned:
        raise unknown("systematic", name, analysis.learned)
    chosen = analysis.learned[name]
    if (side := chosen.down if down else chosen) is None:
        raise UserError(f"Systematic '{name}' has no down side.")
    with protecting([config, *inputs.files_of(analysis, missing_ok=True)], output):
        reweighter = learned.train_reweighter(analysis, chosen, side)
        reweighter.save(output)
    click.echo(reweighter)


@reweight.command("apply")
@click.argument("model", type=options.INPUT)
@options.files
@options.output("A .parquet file, or a .root file for a friend tree.")
@options.tree
@click.option(
    "--truth",
    multiple=True,
    metavar="NAME=BRANCH",
    help="Read a branch or prefix under another name, as in Jet=GenJet.",
)
@click.option("--extrapolate", is_flag=True, help="Reweight every event, whatever the model's selection and process.")
@options.cluster
def reweight_apply(
    model: Path, files: tuple[Path, ...], output: Path, tree: str | None, truth: tuple[str, ...], extrapolate: bool
) -> None:
    """Write a column `factor`, one row per entry of FILES."""
    with protecting([model, *files], output):
        reweighter = pyhf_neural.Reweighter.load(model)
        if not all("=" in each for each in truth):
            raise UserError("Write --truth as NAME=BRANCH, such as Jet=GenJet.")
        reweighter = reweighter.extrapolated() if extrapolate else reweighter
        reweighter = reweighter.through(dict(each.split("=", 1) for each in truth)) if truth else reweighter
        rows = pyhf_neural.write_factors(reweighter, pyhf_neural.Sample(files, tree=tree) if tree else files, output)
    click.echo(f"Wrote {rows:,} factors to {output}. They leave out the yield ratio, {reweighter.yield_ratio:.6g}.")
