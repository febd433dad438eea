"""The reweighting half of a run: models, variations, closure, and their modifiers."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.learned import LearnedSystematic, Side
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Sample
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.results.variation import load_variations, save_variations
from pyhf_neural.storage import file_name, write_json
from pyhf_neural.workspace.files import named
from pyhf_neural.workspace.modifiers import Injection

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter


def alternative(analysis: Analysis, systematic: LearnedSystematic, side: Side) -> Sample | None:
    """What an alternative doesn't set, it takes from its nominal sample."""
    if side.alternative is None:
        return None
    nominal, own = analysis.simulations[systematic.sample], side.alternative.model_dump(exclude_unset=True)
    if nominal.sum_of_weights and "sum_of_weights" not in own:
        raise UserError(f"Sample '{systematic.sample}' has a sum_of_weights, so its alternative needs its own.")
    return inputs.simulated(analysis, nominal.model_copy(update=own))


def reweighter_settings(analysis: Analysis, systematic: LearnedSystematic) -> dict[str, Any]:
    settings = systematic.model_dump(include=set(ReweighterSettings.model_fields))
    # The DSNN never reads observables: for it they are only for closure.
    settings |= {"objects": analysis.objects, "observables": []} if systematic.method == "dsnn" else {}
    return settings | {"layout": analysis.layout, "seed": analysis.seed}


def train_reweighter(analysis: Analysis, systematic: LearnedSystematic, side: Side) -> "Reweighter":
    from pyhf_neural.reweight.reweighter import Reweighter

    target = alternative(analysis, systematic, side)
    if target is None:
        raise UserError("This systematic has no alternative sample to train on.")
    nominal = inputs.simulated(analysis, analysis.simulations[systematic.sample])
    return Reweighter(**reweighter_settings(analysis, systematic)).fit(nominal, target)


def load(model: Path) -> "Reweighter":
    # Imported late, so that a rerun with nothing to redo never loads torch.
    from pyhf_neural.reweight.reweighter import Reweighter

    return Reweighter.load(model)


@dataclass(frozen=True)
class Learned:
    """One side of one systematic: its model, its variations by category, and its closure if there is one."""

    label: str
    model: Path
    variations: dict[str, Path]
    closure: Path | None


def _check_exclusive(sample: Sample, categories: dict[str, str]) -> None:
    cuts = list(categories.values())
    for most in sample.map(
        lambda chunk: np.sum([chunk.passes(cut) for cut in cuts], axis=0).max(), cuts, label="Checking categories"
    ):
        if most > 1:
            raise UserError(
                f"Some events are in more than one of the categories {', '.join(categories)}, and would vary twice."
            )


def learn(analysis: Analysis, name: str, side_name: str, side: Side, steps: Steps) -> Learned:
    systematic: LearnedSystematic = analysis.learned[name]
    config, bare = analysis.simulations[systematic.sample], inputs.unscaled(analysis)
    label, stem = (name, file_name(name)) if side_name == "up" else (f"{name} (down)", f"{file_name(name)}.down")
    pair = [inputs.simulated(bare, config), alternative(bare, systematic, side)]
    model = side.model or steps.file(
        f"training for {label}",
        [reweighter_settings(bare, systematic), pair],
        f"models/reweighter.{stem}.safetensors",
        lambda path: train_reweighter(bare, systematic, side).save(path),
    )
    regions = (
        inputs.binnings(analysis, systematic.sample, systematic.regions)
        if systematic.sample in analysis.samples
        else {}
    )
    described = {key: analysis.regions[key].selection for key in regions}
    nominal, target = inputs.simulated(analysis, config), alternative(analysis, systematic, side)
    # An alternative that exists only at generator level lacks the analysis' branches, and can't be compared there.
    wanted = [text for binning in regions.values() for text in binning.expressions]
    comparable = target is not None and target.has([*wanted, *systematic.categories.values()])

    def vary(category: str, path: Path) -> None:
        from pyhf_neural.reweight.templates import Template

        if category == next(iter(systematic.categories), None):
            _check_exclusive(nominal, systematic.categories)
        templates = {key: Template(binning, systematic.categories.get(category)) for key, binning in regions.items()}
        save_variations(path, load(model).variations(nominal, templates, alternative=target if comparable else None))

    variations = {
        category: steps.file(
            f"templates for {label}" + (f" in '{category}'" if category else ""),
            [model, nominal, target, described, systematic.categories],
            f"variations/{stem}{f'.in.{file_name(category)}' if category else ''}.json",
            lambda path, category=category: vary(category, path),  # type: ignore[misc]
        )
        for category in (list(systematic.categories) or [""] if regions else [])
    }
    if target is None:
        return Learned(label, model, variations, None)
    own = {key: analysis.regions[key] for key in regions} if comparable else {}
    observables = list(dict.fromkeys([*(str(region.observable) for region in own.values()), *systematic.observables]))
    categories = {key: region.cut for key, region in own.items() if region.cut} | (
        systematic.categories if comparable else {}
    )
    closure = steps.file(
        f"closure for {label}",
        [model, pair, observables, categories],
        f"closure/{stem}.json",
        lambda path: write_json(
            path, asdict(load(model).closure(*pair, observables=observables, categories=categories)), indent=None
        ),
    )
    return Learned(label, model, variations, closure)


def inject(spec: Json, name: str, systematic: LearnedSystematic, sides: list[Learned]) -> list[Json]:
    """Add a systematic's modifiers to a workspace's dict, and return the record of it."""
    injection = Injection(
        spec, systematic.sample, effect=systematic.effect, prune=systematic.prune, replace=systematic.replace
    )
    for category in sides[0].variations:
        up, *down = (load_variations(side.variations[category]) for side in sides)
        parameter = "_".join(filter(None, [systematic.parameter or name, category]))
        for region, variation in up.items():
            own = f"{parameter}_{region}" if systematic.per_region else parameter
            injection.variation(
                own, region, variation, down[0][region] if down else None, nonclosure=systematic.nonclosure
            )
        if systematic.band:
            injection.band("_".join(filter(None, [name, category])), up)
    return injection.record


def check_fits(analysis: Analysis, name: str, base: Json | None) -> None:
    """Before training: each of the systematic's regions is a channel that has its sample, with the same bins."""
    systematic = analysis.learned[name]
    if systematic.sample not in analysis.samples:
        return
    regions = inputs.binnings(analysis, systematic.sample, systematic.regions)
    if base is None or not regions:
        raise UserError("it acts in no region. List the channels' observables and bins under 'regions'.")
    for region, binning in regions.items():
        sample = named(
            named(base["channels"], region, "channel")["samples"], systematic.sample, "sample", f"channel '{region}'"
        )
        if len(sample["data"]) != len(binning.axis):
            raise UserError(
                f"channel '{region}' has {len(sample['data'])} bins in the workspace, and {len(binning.axis)} here."
            )
