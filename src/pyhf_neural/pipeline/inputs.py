"""An analysis file's sources as Samples. Every Sample of a run is made here, so blinding is applied here."""

import filecmp
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.ordinary import Change
from pyhf_neural.config.regions import Region
from pyhf_neural.config.sources import SampleConfig, Source
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events.histograms import Binning, make_axis
from pyhf_neural.events.locations import expand
from pyhf_neural.events.sample import Sample

HEAD = 1000


def files_of(config: Any, *, missing_ok: bool = False) -> Iterator[Path]:
    """Every local file that some part of an analysis names."""
    if isinstance(config, Path):
        # A name with a placeholder stands for other files for each sample. They are found with the samples.
        with suppress(*[UserError] * (missing_ok or "{" in str(config))):
            yield from (path for path in expand([config]) if isinstance(path, Path))
    elif isinstance(config, BaseModel):
        yield from files_of(dict(config), missing_ok=missing_ok)
    elif isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from files_of(item, missing_ok=missing_ok)


def _sample(analysis: Analysis, leaf: Source, *, recorded: bool) -> Sample:
    if leaf.era and leaf.era not in analysis.eras:
        raise unknown("era", leaf.era, analysis.eras, "'eras'")
    share = analysis.eras[leaf.era] / sum(analysis.eras.values()) if leaf.era else 1.0
    keys = {"weight", "cut", "cross_section", "sum_of_weights", "generator_weight", "friends"}
    return Sample(
        leaf.files,
        **{key: getattr(leaf, key) for key in keys},
        tree=leaf.tree or analysis.tree,
        layout=analysis.layout,
        scale=leaf.scale * (1.0 if recorded else analysis.luminosity * share),
        recorded=recorded,
    )


def _refuse_repeats(leaves: Sequence[Source], parts: Sequence[Sample]) -> None:
    """Two parts may read one file for different eras, with different weights, or each with a cut of its own."""
    for (one, first), (other, second) in combinations(zip(leaves, parts, strict=True), 2):
        alike = (first.tree, first.weight) == (second.tree, second.weight) and (first.recorded or one.era == other.era)
        split = (
            one.cut
            and other.cut
            and not any(a == b or f"passes({a})" in b for a, b in permutations([one.cut, other.cut]))
        )
        if alike and not split and (twice := set(expand(one.files)) & set(expand(other.files))):
            raise UserError(f"{min(map(str, twice))} is in two parts, which would count its events twice.")


def _joined(analysis: Analysis, leaves: Sequence[Source], *, recorded: bool) -> Sample:
    parts = [_sample(analysis, leaf, recorded=recorded) for leaf in leaves]
    _refuse_repeats(leaves, parts)
    sample = Sample.joined(parts)
    if recorded:
        return _without_blind_events(analysis, sample)
    _refuse_recorded_events(analysis, sample)
    return sample


def _for(analysis: Analysis, source: Source) -> Analysis:
    """A background from data has no generator weight, and is already at the data's luminosity."""
    if isinstance(source, SampleConfig) and source.data_driven:
        return analysis.model_copy(
            update={
                "luminosity": 1.0,
                "eras": {},
                "layout": None,
                "tree": analysis.tree or layout_of(analysis.layout).tree,
            }
        )
    return analysis


def simulated(analysis: Analysis, source: Source) -> Sample:
    """A simulated sample, scaled to the luminosity."""
    return _joined(_for(analysis, source), source.leaves, recorded=False)


def observed(analysis: Analysis, source: Source) -> Sample:
    """Recorded data, without the events of blind regions. Neither luminosity nor a generator weight applies."""
    return _joined(analysis, source.leaves, recorded=True)


def blind_regions(analysis: Analysis) -> dict[str, Region]:
    return {name: region for name, region in analysis.regions.items() if region.blind}


def _without_blind_events(analysis: Analysis, sample: Sample) -> Sample:
    for name, region in blind_regions(analysis).items():
        if not region.observable:
            raise UserError(f"Blind region '{name}' needs its observable, bins and cut, to keep its events unread.")
        # Data of another layout, such as those to unfold, can't hold the region's events.
        if sample.has(binning(region).expressions):
            sample = sample.selected(f"!({binning(region).selection})")
    return sample


def _refuse_recorded_events(analysis: Analysis, sample: Sample) -> None:
    """The data's own events, read as if they were simulated, would carry a blind region into templates and models."""
    if not (analysis.data and (blind := blind_regions(analysis))):
        return
    for leaf in analysis.data.leaves:
        data = _sample(analysis, leaf, recorded=True)
        for part in sample.parts:
            same = set(part.files) & set(data.files) or any(
                filecmp.cmp(mine, theirs, shallow=False) for mine in part.paths for theirs in data.paths
            )
            if same and part.tree == data.tree and (not leaf.cut or part.unweighted().selected(leaf.cut).total()):
                raise UserError(
                    f"{part} holds the recorded data, and region '{next(iter(blind))}' is blind. To learn from data, "
                    "use a systematic's 'control'. For a background from data, give 'data' a cut that excludes it."
                )


def _renamed(names: Iterable[str | Path], placeholder: str, value: str) -> list[str | Path]:
    return [type(name)(str(name).replace(placeholder, value)) for name in names]


def _other_sample(source: Source, change: Change) -> Source:
    """It takes the nominal's selection and weight, but of its normalisation only what can't depend on the files."""
    if source.parts and not (change.cross_section or change.scale):
        raise UserError("The sample has parts, so its other files need their own cross_section or scale.")
    for key, default in (("scale", 1.0), ("sum_of_weights", None)):
        if getattr(source, key) != default and getattr(change, key) is None:
            raise UserError(f"The sample has a {key}, which may not suit other files. Give theirs.")
    own = {key: getattr(change, key) for key in ("files", "scale", "cross_section", "sum_of_weights", "weight")}
    return source.model_copy(update={"parts": []} | {key: value for key, value in own.items() if value})


def _same_events(analysis: Analysis, leaf: Source, change: Change, *, recorded: bool) -> Source:
    """The same generated events in another tree or in twin files, whose own sum of weights may be after a cut."""
    nominal = _sample(analysis, leaf.model_copy(update={"friends": []}), recorded=recorded)
    names = [str(file).rsplit("/", 1)[-1] for file in nominal.files]
    files = [twin for name in names for twin in _renamed(change.files, "{file}", name)]
    total = _sample(analysis, leaf, recorded=recorded).sum_of_weights if leaf.cross_section else None
    return leaf.model_copy(update={"files": files or nominal.files, "tree": nominal.tree, "sum_of_weights": total})


def varied(analysis: Analysis, source: Source, change: Change, *, name: str = "", recorded: bool = False) -> Sample:
    """One side of a variation of the sample called `name`."""
    analysis = _for(analysis, source)
    change = change.model_copy(update={"files": _renamed(change.files, "{sample}", name)})
    leaves = _other_sample(source, change).leaves if change.is_other_sample else source.leaves
    if change.files or change.tree:
        if change.friends is None and any(leaf.friends for leaf in leaves):
            raise UserError("The sample's friends don't line up with other entries. Give 'friends', if only as [].")
        if not change.is_other_sample:
            leaves = [_same_events(analysis, leaf, change, recorded=recorded) for leaf in leaves]
    if change.cut and any(part.cut for part in source.parts):
        raise UserError("The sample's parts have cuts of their own, which another 'cut' would drop. Use 'branches'.")
    own = {key: getattr(change, key) for key in ("tree", "friends", "cut") if getattr(change, key) is not None}
    sample = _joined(analysis, [leaf.model_copy(update=own) for leaf in leaves], recorded=recorded)
    if (change.files or change.tree) and not change.weight:
        usual = _joined(analysis, source.leaves, recorded=recorded).weight
        if sample.weight != usual:
            raise UserError(f"The sample is weighted by '{usual}', but {sample} by '{sample.weight}'. Give a 'weight'.")
    for branch in change.branches:
        if branch not in sample.branches:
            raise unknown("branch", branch, sample.branches, str(sample))
    sample = sample.changed(weight=change.weight) if change.weight else sample
    sample = sample.substituted(change.branches) if change.branches else sample
    return sample.times(change.factor) if change.factor else sample


def unscaled(analysis: Analysis) -> Analysis:
    """Training doesn't depend on the luminosity, so changing it must not retrain."""
    return analysis.model_copy(update={"luminosity": 1.0})


def binning(region: Region, *, with_cut: bool = True) -> Binning:
    axis = make_axis(str(region.observable), region.bins)
    return Binning(axis, region.cut if with_cut else None, region.underflow, region.overflow)


def binnings(analysis: Analysis, sample: str, limit: Sequence[str] = ()) -> dict[str, Binning]:
    """The regions that a sample appears in, and that `limit` lists unless it is empty."""
    config = analysis.samples[sample]
    return {
        name: binning(region, with_cut=config.region_cuts)
        for name, region in analysis.regions.items()
        if region.observable and all(name in each for each in (config.regions, limit) if each)
    }


def try_expressions(sample: Sample, texts: Iterable[str]) -> None:
    """Evaluate the sample's cut and weight, and these expressions, on the first entries of each file."""
    wanted = list(texts)
    list(sample.head(HEAD).map(lambda chunk: [chunk.raw(text) for text in wanted], wanted, label="Checking"))
