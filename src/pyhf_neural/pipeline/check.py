"""`check`: every mistake that an analysis file and the first entries of its inputs can show."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pyhf_neural.aliases import PathLike
from pyhf_neural.config.analysis import Analysis, load_analysis
from pyhf_neural.config.cabinetry import read_cabinetry
from pyhf_neural.errors import UserError
from pyhf_neural.pipeline import inputs, learned, ordinary, regions, unfolder, unfolding
from pyhf_neural.pipeline.cabinetry import cabinetry_files, check_blinding, check_names, template_checks
from pyhf_neural.pipeline.filling import Fill, Filled, Job, fill_together
from pyhf_neural.pipeline.signals import signal_grid
from pyhf_neural.workspace.files import editable

Check = tuple[str, Callable[[], object]]


def mistakes(checks: Iterable[Check]) -> list[str]:
    """Each message once, under the first subject that has it. A check may build on those before it."""
    found: dict[str, str] = {}
    for subject, check in checks:
        try:
            check()
        except UserError as error:
            cause = error
            while isinstance(cause.__cause__, UserError):
                cause = cause.__cause__
            found.setdefault(str(cause), f"{subject}: {cause}" if subject else str(error))
    return list(found.values())


def _fill_head(fill: Fill, subject: str, heads: dict[str, Filled]) -> None:
    head = replace(fill, sample=fill.sample.head(inputs.HEAD))
    heads[subject] = Filled.of(head, fill_together([(subject, head)])[0])


def _fill_heads(make: Callable[[], Job], subject: str, heads: dict[str, Filled]) -> Iterator[Check]:
    """Each expression on its own first, so that one mistake doesn't hide the next."""
    jobs: list[Job] = []
    yield subject, lambda: jobs.append(make())
    for fill in jobs[0].fills if jobs else ():
        yield subject, partial(inputs.try_expressions, fill.sample, [])
        for text in dict.fromkeys(fill.expressions):
            yield subject, partial(inputs.try_expressions, fill.sample.unweighted(), [text])
        yield subject, partial(_fill_head, fill, subject, heads)


def _region_checks(analysis: Analysis, folder: Path) -> Iterator[Check]:
    if path := analysis.workspace:
        yield "", lambda: regions.check_channels(analysis, editable(path))
        yield "", lambda: analysis.patchset and signal_grid(analysis, editable(path), editable(path))
    if config := analysis.cabinetry:
        yield str(config), lambda: cabinetry_files(config, folder)
        yield str(config), lambda: check_names(read_cabinetry(config, folder))
        yield str(config), lambda: check_blinding(read_cabinetry(config, folder), list(inputs.blind_regions(analysis)))
        yield from template_checks(config, folder)
    if analysis.is_built_here and analysis.regions:
        yield "", partial(regions.check_poi, analysis)
    heads: dict[str, Filled] = {}
    for name in (name for name in analysis.samples if inputs.binnings(analysis, name)):
        yield from _fill_heads(partial(regions.sample_job, analysis, name), f"Sample '{name}'", heads)
    yield "", partial(regions.check_overlaps, analysis, dict(heads))
    if regions.reads_data(analysis):
        yield from _fill_heads(partial(regions.data_job, analysis), "The data", heads)
    yield "", partial(regions.check_units, heads)
    for name, systematic in analysis.ordinary.items():
        yield "", partial(ordinary.varied_samples, analysis, name)
        for sample in ordinary.named_samples(analysis, name):
            if inputs.binnings(analysis, sample, systematic.regions):
                subject = f"Systematic '{name}' on '{sample}'"
                yield from _fill_heads(partial(ordinary.job, analysis, name, sample), subject, {})


def _blind_unfolding(analysis: Analysis) -> None:
    if analysis.unfolding and analysis.unfolding.data:
        for name, region in inputs.blind_regions(analysis).items():
            unblinded = analysis.model_copy(update={"regions": {}})
            wanted = inputs.binning(region).expressions if region.observable else []
            if inputs.observed(unblinded, analysis.unfolding.data).has(wanted):
                raise UserError(
                    f"The data to unfold may hold events of region '{name}', which is blind. "
                    "If they don't, unfold them with an analysis file of their own."
                )


def training_checks(analysis: Analysis) -> Iterator[Check]:
    """What would otherwise fail only after a network has been trained."""
    yield "", partial(_blind_unfolding, analysis)
    for module in (learned, unfolder, unfolding):
        yield from module.checks(analysis)


def refuse(found: list[str]) -> None:
    if found:
        listed = "".join(f"\n- {each}" for each in found)
        raise UserError(found[0] if len(found) == 1 else f"There are {len(found)} mistakes.{listed}")


def check(config: PathLike) -> None:
    """Look for mistakes in an analysis file and in the first 1,000 entries of each input. Nothing is written.

    Parameters
    ----------
    config
        The analysis file.

    Raises
    ------
    UserError
        With every mistake that was found. Those in the file's own keys must be mended before the inputs are read.

    Examples
    --------
    >>> import pathlib
    >>> import pyhf_neural as pn
    >>> _ = pathlib.Path("analysis.yml").write_text("luminosty: 140000")
    >>> pn.check("analysis.yml")
    Traceback (most recent call last):
    pyhf_neural.errors.UserError: analysis.yml: Unknown key 'luminosty'. Did you mean 'luminosity'?
    """
    analysis = load_analysis(config)
    found = mistakes(_region_checks(analysis, Path(config).absolute().parent))
    refuse(list(dict.fromkeys([*found, *mistakes(training_checks(analysis))])))
