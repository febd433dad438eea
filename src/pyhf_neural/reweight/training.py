"""From samples to a trained model, whatever its method, and the checks that it must pass."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.errors import UserError, about
from pyhf_neural.events.objects import resolve
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.learning.training import isolated
from pyhf_neural.reweight.arrays import in_blocks
from pyhf_neural.reweight.calibration.difference import most_harmed
from pyhf_neural.reweight.calibration.regression import gain_of
from pyhf_neural.reweight.calibration.scan import FeatureScan
from pyhf_neural.reweight.distilled.training import train_distilled
from pyhf_neural.reweight.domain import Domain
from pyhf_neural.reweight.factors import Factors
from pyhf_neural.reweight.features.catalogue import describe
from pyhf_neural.reweight.features.table import Features
from pyhf_neural.reweight.folded.ratio import train_folded
from pyhf_neural.reweight.ratio import TrainedRatio
from pyhf_neural.reweight.slots import Reader, Slots, read_observables, read_tables
from pyhf_neural.reweight.training_set import TrainingSet, effective_size

FEWEST_EVENTS = 200  # Effective events a sample. With fewer, a fold has too few to validate anything.


class _Read(NamedTuple):
    tables: dict[str, Array]
    flat: Array
    weight: Array


def _read_chunk(specs: Mapping[str, ObjectSpec], observables: list[str], event: str | None, chunk: Chunk) -> _Read:
    return _Read(read_tables(specs, chunk), read_observables(observables, event, chunk), chunk.weight)


def _read(
    sides: Sequence[Sequence[Sample]], objects: Mapping[str, ObjectSpec], settings: ReweighterSettings
) -> tuple[Reader, list[Array], list[Array]]:
    """The reader that suits the events, and each side's inputs and weights. A side is the sum of some samples."""
    with about(nominal := sides[0][0]):
        specs = {name: resolve(spec, nominal.branches) for name, spec in objects.items()}
    numbered = settings.method == "bdt" and all(sample.has(["event"]) for side in sides for sample in side)
    event = "event" if numbered else None
    wanted = [*(text for spec in specs.values() for text in spec.expressions), *settings.observables, event or "1"]
    read = partial(_read_chunk, specs, settings.observables, event)
    chunks = [[part for sample in side for part in sample.map(read, wanted, label="Reading")] for side in sides]
    weights = [np.concatenate([np.zeros(0), *(part.weight for part in parts)]) for parts in chunks]
    for side, weight in zip(sides, weights, strict=True):
        if (effective := effective_size(weight) if weight.sum() > 0 else 0) < FEWEST_EVENTS:
            raise UserError(
                f"{' minus '.join(map(str, side))} has {len(weight)} events, which with their weights count as "
                f"{effective:.0f}. Training needs at least {FEWEST_EVENTS}."
            )
    slots = Slots.learn(specs, [part.tables for parts in chunks for part in parts])
    reader = Reader(slots=slots, observables=settings.observables, event=event)
    return (
        reader,
        [np.concatenate([reader.join(part.tables, part.flat) for part in parts]) for parts in chunks],
        weights,
    )


def _summary(trained: TrainedRatio, scan: FeatureScan, data: TrainingSet, factors: Array) -> Json:
    nominal, alternative = data.shares
    # What has higher factors than all but two of the nominal events lies where that sample has run out.
    beyond = factors > np.partition(factors[nominal != 0], -3)[-3]
    difference = trained.difference
    return {
        "differs": difference.found,
        "significance": difference.significance,
        "clearest": scan.describe(difference.bump) if difference.bump else "the classifier's score",
        "detectable_spread": difference.detectable,
        "gain_in_millinats": 1000 * gain_of(data, np.log(factors)),
        "factor_spread": float(np.sqrt(max(nominal @ (factors - 1) ** 2, 0))),
        "effective_fraction": effective_size(nominal * factors) / effective_size(nominal),
        "uncovered_fraction": float(alternative @ (beyond & (nominal == 0))),
        "independence": data.independence,
        "corrections": trained.corrections,
        "curves": trained.curves,
    }


@isolated()
def train_model(
    nominal: Sample,
    target: Sequence[Sample],
    objects: Mapping[str, ObjectSpec],
    settings: ReweighterSettings,
    seed: int,
) -> tuple[Factors, Json]:
    """The model that turns `nominal` into the sum of `target`, and the summary of its training."""
    reader, inputs, weights = _read([[nominal], target], objects, settings)
    data = TrainingSet.of(inputs, weights)
    features = Features.learn(reader, data.inputs)
    values = features.of_all(data.inputs)
    scan = FeatureScan(features, values, data.size)
    if not scan.variables:
        raise UserError("Nothing that the model reads varies from event to event, so there is nothing to learn from.")
    domain = Domain.learn(nominal.cut, features, data)
    # Either sample may be the one in another unit, so each is judged by the other's range.
    for own, other, sample in ((inputs[1], inputs[0], target[0]), (inputs[0], inputs[1], nominal)):
        Domain(None, Domain.ranges_of(reader, other), None).census(reader, own, str(sample))
    if is_default := (settings.method, settings.preset) == ("dsnn", "default"):
        trained = train_distilled(features, values, scan, data, settings.steps, seed)
    else:
        trained = train_folded(reader, scan, data, settings, seed)
    factors = in_blocks(trained.ratio.factors, data.inputs).astype(float)
    summary = {"yield_ratio": weights[1].sum() / weights[0].sum(), "nominal_events": len(weights[0])}
    summary |= {"alternative_events": len(weights[1])} | _summary(trained, scan, data, factors)
    # The published methods are baselines, to be shown as they are.
    if is_default and (harmed := most_harmed(values.scaled, data, factors)):
        row, before, after = harmed
        raise UserError(
            f"The factors make {describe(features.event[row], reader.slots, reader.observables)} worse: its chi2 rises "
            f"from {before:.0f} to {after:.0f}. {summary['uncovered_fraction']:.1%} of the alternative lies where the "
            "nominal sample has no events. Give both samples the same cuts, or train for more steps."
        )
    return Factors(reader, features, trained.ratio, domain), summary
