"""The samples that a learned systematic is trained on, and the mistakes that show before the training."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.learned import Control, LearnedSide, LearnedSystematic
from pyhf_neural.config.objects import ObjectSpec, layout_of
from pyhf_neural.config.sources import INHERITED, Source
from pyhf_neural.errors import UserError, about, unknown
from pyhf_neural.events.objects import resolve
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.pipeline import inputs


class TrainingSamples(NamedTuple):
    """The model turns `nominal` into `alternative` minus `subtract`. A trained model may come without alternative."""

    nominal: Sample
    alternative: Sample | None
    subtract: list[Sample]


def objects_of(analysis: Analysis, systematic: LearnedSystematic) -> dict[str, ObjectSpec]:
    if systematic.method == "bdt":
        return {}
    return analysis.objects or layout_of(analysis.layout).objects if systematic.objects is None else systematic.objects


def _inheriting(nominal: Source, own: Source, *, yields_matter: bool) -> Source:
    """The alternative takes the nominal's selection and weight, and only a normalisation that suits any files."""
    given = own.model_fields_set.union(*(part.model_fields_set for part in own.parts))
    if yields_matter:
        if nominal.parts and not given & {"cross_section", "scale"}:
            raise UserError("the sample has parts, so its alternative needs its own cross_section or scale.")
        for key, default in (("scale", 1.0), ("sum_of_weights", None)):
            if getattr(nominal, key) != default and key not in given:
                raise UserError(
                    f"the sample has a {key}, which may not suit other files. Give the alternative's {key}, "
                    "even if it is the same."
                )
    keys = [*INHERITED, "cut", *([] if own.parts else ["cross_section"])]
    return own.model_copy(update={key: getattr(nominal, key) for key in keys if key not in own.model_fields_set})


def alternative(analysis: Analysis, systematic: LearnedSystematic, side: LearnedSide) -> Sample | None:
    if side.alternative is None:
        return None
    nominal = systematic.nominal or analysis.simulations[systematic.sample]
    source = _inheriting(nominal, side.alternative, yields_matter=systematic.effect == "full")
    sample, usual = inputs.simulated(analysis, source), inputs.simulated(analysis, nominal).weight
    if sample.weight == "1" != usual and not sample.weight_given:
        raise UserError(
            f"the sample has the weight '{usual}', which its alternative lacks. "
            "Give the alternative's 'weight', which is 1 for unweighted events."
        )
    return sample


def _control_samples(analysis: Analysis, name: str, control: Control) -> TrainingSamples:
    if analysis.data is None:
        raise UserError("a control region needs the recorded events. Give them under 'data'.")
    for other in (other for other in (name, *control.subtract) if other not in analysis.samples):
        raise unknown("sample", other, analysis.samples, "'control'")
    if len({name, *control.subtract}) <= len(control.subtract):
        raise UserError(f"'subtract' lists each sample once, and not '{name}' itself.")
    nominal, *others = (
        inputs.simulated(analysis, analysis.samples[each]).selected(control.cut) for each in (name, *control.subtract)
    )
    return TrainingSamples(nominal, inputs.observed(analysis, analysis.data).selected(control.cut), others)


def training_samples(analysis: Analysis, systematic: LearnedSystematic, side: LearnedSide) -> TrainingSamples:
    if systematic.control:
        return _control_samples(analysis, systematic.sample, systematic.control)
    # Between two simulations the luminosity cancels, so changing it must not retrain.
    bare = inputs.unscaled(analysis)
    nominal = inputs.simulated(bare, systematic.nominal or analysis.simulations[systematic.sample])
    return TrainingSamples(nominal, alternative(bare, systematic, side), [])


def _passing(cuts: list[str], chunk: Chunk) -> np.ndarray:
    return np.array([chunk.passes(cut) for cut in cuts])


def check_control(analysis: Analysis, nominal: Sample) -> None:
    """`nominal` holds the control region's events. Data there must be neither hidden nor fitted a second time."""
    closed = {
        name: each for name, each in analysis.regions.items() if each.observable and (each.blind or not each.validation)
    }
    cuts = [inputs.binning(region).selection for region in closed.values()]
    for passing in (
        nominal.unweighted().map(partial(_passing, cuts), cuts, label="Checking the control region") if cuts else ()
    ):
        for name in (name for name, row in zip(closed, passing, strict=True) if row.any()):
            why = "is blind" if closed[name].blind else "is fitted, so their data would count twice"
            raise UserError(
                f"the control region shares events with region '{name}', which {why}. "
                "Make their cuts exclusive. A region with 'validation: true' may overlap, unless it is blind."
            )


def check_exclusive(sample: Sample, categories: dict[str, str]) -> None:
    cuts = list(categories.values())
    for passing in sample.unweighted().map(partial(_passing, cuts), cuts, label="Checking categories"):
        if passing.sum(axis=0).max() > 1:
            raise UserError(
                f"Some events are in more than one of the categories {', '.join(categories)}, and would vary twice."
            )


def check_inputs(analysis: Analysis, systematic: LearnedSystematic, side: LearnedSide) -> None:
    """Evaluate what the training and the closure plots will read, on the first entries of each file."""
    nominal, target, subtract = training_samples(analysis, systematic, side)
    wanted = [*systematic.observables, *systematic.closure]
    if not side.model:
        with about(nominal):
            specs = [resolve(spec, nominal.branches) for spec in objects_of(analysis, systematic).values()]
        wanted += [text for spec in specs for text in spec.expressions]
    for sample in [nominal, target, *subtract] if target is not None else []:
        inputs.try_expressions(sample, wanted)
    if systematic.control:
        check_control(analysis, nominal.head(inputs.HEAD))
    if systematic.categories:
        sample = inputs.simulated(analysis, analysis.simulations[systematic.sample])
        check_exclusive(sample.head(inputs.HEAD), systematic.categories)
