"""Commands that train and apply an unfolder."""

from pathlib import Path

import click

import pyhf_neural
from pyhf_neural.cli import options
from pyhf_neural.storage import protecting


@click.group()
def unfold() -> None:
    """Learn and apply the map from detector level to truth, for whole events or single objects."""


@unfold.command("train")
@click.argument("config", type=options.INPUT)
@options.output("The model file.")
def unfold_train(config: Path, output: Path) -> None:
    """Train the unfolder of an analysis file.

    The training ends by unfolding held-out simulation, and writes no model unless that closes.
    """
    from pyhf_neural.config.analysis import load_analysis
    from pyhf_neural.pipeline import inputs
    from pyhf_neural.pipeline.unfolder import train_unfolder

    analysis = load_analysis(config)
    with protecting([config, *inputs.files_of(analysis, missing_ok=True)], output):
        unfolder = train_unfolder(analysis)
        unfolder.save(output)
    gap = unfolder.closure["the yield"]
    click.echo(f"{unfolder}\nHeld-out simulation closes. Its yield is off by {gap.size:+.1%} ± {gap.uncertainty:.1%}.")


@unfold.command("apply")
@click.argument("model", type=options.INPUT)
@options.files
@options.output("A .parquet or .root file.")
@click.option("--draws", type=click.IntRange(1), default=8, help="The number of draws for each event or object.")
@options.seed
@options.tree
@click.option("--weight", help="The weight's expression, if it differs from the training's.")
@click.option("--cut", help="Unfold only the entries that pass this, besides the model's own selection.")
@options.cluster
def unfold_apply(
    model: Path,
    files: tuple[Path, ...],
    output: Path,
    draws: int,
    seed: int,
    tree: str | None,
    weight: str | None,
    cut: str | None,
) -> None:
    """Unfold FILES as one data set, with one row per draw.

    The weights add up to the truth-level yield. A drawn event that fails the truth selection has a weight of 0.
    """
    with protecting([model, *files], output):
        unfolder = pyhf_neural.Unfolder.load(model)
        sample = unfolder.sample(files, tree=tree, weight=weight).selected(cut)
        rows = pyhf_neural.write_unfolded(unfolder, sample, output, draws=draws, seed=seed)
    click.echo(f"Wrote {rows:,} draws to {output}.")
