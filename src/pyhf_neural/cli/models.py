"""Commands that train and apply the two networks."""

from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.storage import protecting

files = click.argument("files", nargs=-1, required=True, type=options.INPUT)
tree = click.option("--tree", help="The tree's name, if it differs from the training's.")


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
    from pyhf_neural.pipeline import inputs

    analysis = load_analysis(config)
    if systematic is None and len(analysis.systematics) != 1:
        raise UserError(
            f"{config} has {len(analysis.systematics)} systematics. It needs one, or --systematic to pick one."
        )
    name = systematic or next(iter(analysis.systematics))
    if name not in analysis.systematics:
        raise unknown("systematic", name, analysis.systematics)
    chosen = analysis.systematics[name]
    if (side := chosen.down if down else chosen) is None:
        raise UserError(f"Systematic '{name}' has no down side.")
    with protecting([config, *inputs.files_of(analysis, missing_ok=True)], output):
        reweighter = inputs.train_reweighter(inputs.unscaled(analysis), chosen, side)
        reweighter.save(output)
    click.echo(reweighter)


@reweight.command("apply")
@click.argument("model", type=options.INPUT)
@files
@options.output("A .parquet file, or a .root file for a friend tree.")
@tree
@options.cluster
def reweight_apply(model: Path, files: tuple[Path, ...], output: Path, tree: str | None) -> None:
    """Write a column `factor`, one row per entry of FILES."""
    with protecting([model, *files], output):
        reweighter = pyhf_neural.Reweighter.load(model)
        rows = pyhf_neural.write_factors(reweighter, pyhf_neural.Sample(files, tree=tree) if tree else files, output)
    click.echo(f"Wrote {rows:,} factors to {output}. They leave out the yield ratio, {reweighter.yield_ratio:.6g}.")


@click.group()
def unfold() -> None:
    """Learn and apply the map from reco objects to truth."""


@unfold.command("train")
@click.argument("config", type=options.INPUT)
@options.output("The model file.")
def unfold_train(config: Path, output: Path) -> None:
    """Train the unfolder of an analysis file."""
    from pyhf_neural.config.analysis import load_analysis
    from pyhf_neural.pipeline import inputs

    analysis = load_analysis(config)
    with protecting([config, *inputs.files_of(analysis, missing_ok=True)], output):
        unfolder = inputs.train_unfolder(analysis)
        unfolder.save(output)
    click.echo(unfolder)


@unfold.command("apply")
@click.argument("model", type=options.INPUT)
@files
@options.output("A .parquet or .root file.")
@click.option("--draws", type=click.IntRange(1), default=8, help="Draws per object.")
@options.seed
@tree
@click.option("--weight", help="The weight's expression, if it differs from the training's.")
@options.cluster
def unfold_apply(
    model: Path, files: tuple[Path, ...], output: Path, draws: int, seed: int, tree: str | None, weight: str | None
) -> None:
    """Unfold FILES as one data set, with one row per draw."""
    with protecting([model, *files], output):
        unfolder = pyhf_neural.Unfolder.load(model)
        sample = unfolder.sample(files, tree=tree, weight=weight)
        rows = pyhf_neural.write_unfolded(unfolder, sample, output, draws=draws, seed=seed)
    click.echo(f"Wrote {rows:,} draws to {output}.")


COMMANDS: list[click.Command] = [reweight, unfold]
