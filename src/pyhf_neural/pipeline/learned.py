"""The reweighting half of a run: models, variations, closure, and their modifiers."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyhf_neural.aliases import Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.learned import LearnedSide, LearnedSystematic
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.errors import UserError
from pyhf_neural.events.histograms import Binning, yields
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.learned_inputs import (
    alternative,
    check_control,
    check_exclusive,
    check_inputs,
    objects_of,
    training_samples,
)
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.results.variation import Variation, load_variations, save_variations
from pyhf_neural.storage import file_name, write_json
from pyhf_neural.workspace.files import named
from pyhf_neural.workspace.modifiers import Injection

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter

# Any mismatch goes straight into a systematic from data. This allows for yields that were rounded or smoothed.
SAME_NORMALISATION = 0.02


def checks(analysis: Analysis) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each subject, and a function that raises its mistakes. They read only the first entries of each file."""
    for name, systematic in analysis.learned.items():
        for side in systematic.sides.values():
            yield f"Systematic '{name}'", partial(check_inputs, analysis, systematic, side)
            if side.model:
                yield f"Systematic '{name}'", partial(_check_model, analysis, systematic, side.model)


def _check_model(analysis: Analysis, systematic: LearnedSystematic, model: Path) -> None:
    sample = inputs.simulated(analysis, analysis.simulations[systematic.sample])
    inputs.try_expressions(sample, _as_applied(model, systematic).factors.expressions)


def _reweighter_settings(analysis: Analysis, systematic: LearnedSystematic) -> dict[str, Any]:
    settings = systematic.model_dump(include=set(ReweighterSettings.model_fields))
    return settings | {"objects": objects_of(analysis, systematic), "seed": analysis.seed}


def train_reweighter(analysis: Analysis, systematic: LearnedSystematic, side: LearnedSide) -> "Reweighter":
    from pyhf_neural.reweight.reweighter import Reweighter

    nominal, target, subtract = training_samples(analysis, systematic, side)
    if target is None:
        raise UserError("This systematic has no alternative sample to train on.")
    if systematic.control:
        check_control(analysis, nominal)
    return Reweighter(**_reweighter_settings(analysis, systematic)).fit(nominal, target, subtract=subtract)


def load(model: Path) -> "Reweighter":
    # Imported late, so that a rerun with nothing to redo starts quickly.
    from pyhf_neural.reweight.reweighter import Reweighter

    return Reweighter.load(model)


def _as_applied(model: Path, systematic: LearnedSystematic) -> "Reweighter":
    reweighter = load(model).extrapolated() if systematic.extrapolate or systematic.control else load(model)
    return reweighter.through(systematic.truth) if systematic.truth else reweighter


@dataclass(frozen=True)
class Learned:
    """One side of one systematic: its model, its variations by category, and its closure if there is one."""

    label: str
    systematic: LearnedSystematic
    model: Path
    variations: dict[str, Path]
    closure: Path | None

    def reweighter(self) -> "Reweighter":
        """The model as the systematic applies it to its sample."""
        return _as_applied(self.model, self.systematic)


@dataclass(frozen=True)
class _Learning:
    """The steps of one side of one systematic. Their files are named after `stem`."""

    analysis: Analysis
    systematic: LearnedSystematic
    side: LearnedSide
    steps: Steps
    label: str
    stem: str

    @property
    def regions(self) -> dict[str, Binning]:
        on_regions = self.systematic.sample in self.analysis.samples
        return inputs.binnings(self.analysis, self.systematic.sample, self.systematic.regions) if on_regions else {}

    @property
    def comparable(self) -> bool:
        """Whether the alternative can fill the regions. One at particle level can't, even with the same names."""
        target, systematic = alternative(self.analysis, self.systematic, self.side), self.systematic
        wanted = [text for binning in self.regions.values() for text in binning.expressions]
        return target is not None and not systematic.truth and target.has([*wanted, *systematic.categories.values()])

    def model(self) -> Path:
        analysis, systematic, side = self.analysis, self.systematic, self.side
        return side.model or self.steps.file(
            f"training for {self.label}",
            [_reweighter_settings(analysis, systematic), training_samples(analysis, systematic, side)],
            f"models/reweighter.{self.stem}.safetensors",
            lambda path: train_reweighter(analysis, systematic, side).save(path),
        )

    def variations(self, model: Path, category: str) -> Path:
        analysis, systematic = self.analysis, self.systematic
        nominal = inputs.simulated(analysis, analysis.simulations[systematic.sample])
        target = alternative(analysis, systematic, self.side) if self.comparable else None

        def write(path: Path) -> None:
            from pyhf_neural.reweight.templates import Template

            if category == next(iter(systematic.categories), None):
                check_exclusive(nominal, systematic.categories)
            templates = {key: Template(each, systematic.categories.get(category)) for key, each in self.regions.items()}
            save_variations(path, _as_applied(model, systematic).variations(nominal, templates, alternative=target))

        regions = {key: [analysis.regions[key].selection, each.cut] for key, each in self.regions.items()}
        use = [systematic.categories, systematic.truth, systematic.extrapolate, bool(systematic.control)]
        return self.steps.file(
            f"templates for {self.label}" + (f" in '{category}'" if category else ""),
            [model, nominal, target, regions, use],
            f"variations/{self.stem}{f'.in.{file_name(category)}' if category else ''}.json",
            write,
        )

    def closure(self, model: Path) -> Path | None:
        systematic, samples = self.systematic, training_samples(self.analysis, self.systematic, self.side)
        if samples.alternative is None or (systematic.truth and not systematic.nominal):
            return None
        comparable = self.comparable and not systematic.nominal
        own = {key: self.analysis.regions[key] for key in self.regions if comparable}
        observables = list(dict.fromkeys([*(str(region.observable) for region in own.values()), *systematic.closure]))
        categories = {key: region.cut for key, region in own.items() if region.cut}
        categories |= systematic.categories if comparable else {}
        if systematic.control:
            check_control(self.analysis, samples.nominal)

        def write(path: Path) -> None:
            found = load(model).closure(
                *samples[:2], observables=observables, categories=categories, subtract=samples.subtract
            )
            write_json(path, asdict(found), indent=None)

        depends = [model, samples, observables, categories]
        return self.steps.file(f"closure for {self.label}", depends, f"closure/{self.stem}.json", write)


def learn(analysis: Analysis, name: str, side_name: str, side: LearnedSide, steps: Steps) -> Learned:
    """Train or reuse one side's model, fill its templates, and test its closure."""
    systematic = analysis.learned[name]
    label, stem = (name, file_name(name)) if side_name == "up" else (f"{name} (down)", f"{file_name(name)}.down")
    learning = _Learning(analysis, systematic, side, steps, label, stem)
    model, categories = learning.model(), list(systematic.categories) or [""] if learning.regions else []
    variations = {category: learning.variations(model, category) for category in categories}
    return Learned(label, systematic, model, variations, learning.closure(model))


def _check_normalised(spec: Json, sample: str, region: str, variation: Variation) -> None:
    """A ratio to data doesn't cancel the sample's normalisation, as a ratio to another generator does."""
    own = sum(named(named(spec["channels"], region, "channel")["samples"], sample, "sample")["data"])
    if abs((filled := yields(variation.nominal).sum()) - own) > SAME_NORMALISATION * abs(own):
        raise UserError(
            f"'{sample}' has {own:.4g} events in the workspace's '{region}', but its files give {filled:.4g}. "
            "Reweighting to data needs the same normalisation: check the luminosity and the sample's scale."
        )


def inject(spec: Json, name: str, systematic: LearnedSystematic, sides: list[Learned]) -> list[Json]:
    """Add a systematic's modifiers to a workspace's dict, and return the record of it."""
    injection = Injection(
        spec, systematic.sample, effect=systematic.effect, prune=systematic.prune, replace=systematic.replace
    )
    for category in sides[0].variations:
        up, *down = (load_variations(side.variations[category]) for side in sides)
        parameter = "_".join(filter(None, [systematic.parameter or name, category]))
        for region, variation in up.items():
            if systematic.control:
                _check_normalised(spec, systematic.sample, region, variation)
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
