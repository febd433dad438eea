"""The default method from start to end: ensemble, test for a difference, calibration, distillation."""

from dataclasses import replace

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.learning.training import isolated
from pyhf_neural.reweight.arrays import blocks, in_blocks
from pyhf_neural.reweight.calibration.difference import find_difference
from pyhf_neural.reweight.calibration.fit import Calibration, Calibrator, basis
from pyhf_neural.reweight.calibration.pursuit import SparseFit, pursue
from pyhf_neural.reweight.calibration.regression import gain_of, normalising_shift
from pyhf_neural.reweight.calibration.scan import FeatureScan
from pyhf_neural.reweight.distilled.distillation import distil
from pyhf_neural.reweight.distilled.ensemble import FOLDS, Recipe, train_ensemble
from pyhf_neural.reweight.distilled.network import NetworkInputs
from pyhf_neural.reweight.distilled.ratio import DistilledRatio
from pyhf_neural.reweight.features.table import Features, FeatureValues
from pyhf_neural.reweight.memory import Keys, Memory, bucket_of
from pyhf_neural.reweight.ratio import TrainedRatio
from pyhf_neural.reweight.training_set import MOST_REPEATS, TrainingSet

USEFUL_Z = 1.5  # A classifier that separates the samples by less is left out, since it would only add noise.
# The largest factors are the least certain, and add most to a template's variance. So scores above TEMPERED_FROM lose
# TEMPERED_BY of their excess, if the calibration can then restore all but TEMPERING_COST of the held-out gain.
# The values are the best on splits of the W+jets training files.
TEMPERED_FROM, TEMPERED_BY, TEMPERING_COST = 1.0, 0.7, 0.005
TEMPERED_SHARE = 0.01  # With less of the alternative above TEMPERED_FROM, there is nothing to gain.


def _tempered(score: Array, by: float) -> Array:
    return score - by * np.logaddexp(0, 3 * (score - TEMPERED_FROM)) / 3


def _calibrated(
    score: Array, slope: float, data: TrainingSet, fold: Array, scan: FeatureScan, scaled: Array
) -> tuple[float, SparseFit, Calibration]:
    """The tempering that is used, and the two stages of the calibration with it."""

    def attempt(by: float) -> tuple[float, SparseFit, Calibration]:
        sparse = pursue(SparseFit.plain(_tempered(score, by), slope), data, scan)
        return by, sparse, Calibrator(data, sparse, scaled).fitted(fold, FOLDS)

    plain = attempt(0.0)
    # Paired samples measure even their largest factors well.
    if slope and data.independence > 0.9 and data.shares[1] @ (score > TEMPERED_FROM) > TEMPERED_SHARE:
        tempered = attempt(TEMPERED_BY)
        if gain_of(data, tempered[2].held_out) > (1 - TEMPERING_COST) * gain_of(data, plain[2].held_out):
            return tempered
    return plain


def _band(sparse: SparseFit, logit: Array, data: TrainingSet, scaled: Array) -> Array:
    """The band around the final log factors, which take the place of the score among the terms."""
    start = sparse._replace(
        terms=np.vstack([sparse.terms[0], logit, sparse.terms[2:]]), coefficients=np.eye(len(sparse.prior))[1]
    )
    return Calibrator(data, start, scaled).band(logit)


@isolated()
def train_distilled(
    features: Features, values: FeatureValues, scan: FeatureScan, data: TrainingSet, steps: int | None, seed: int
) -> TrainedRatio:
    hasher = Keys.learn(features.reader, data.inputs)
    keys = hasher(data.inputs)
    # A key that many rows share doesn't identify an event, so it neither picks a fold nor is remembered.
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    known = counts[which] <= MOST_REPEATS
    fold = np.where(known, bucket_of(keys, FOLDS), np.arange(len(data)) % FOLDS)

    inputs, recipe = NetworkInputs.of(values), Recipe.of(data, steps)
    members = train_ensemble(inputs, data, fold, recipe, seed)
    curves = {name: np.mean([each.curves[name] for each in members], axis=0).tolist() for name in members[0].curves}
    logits = np.hstack([[each.logit(inputs.events(rows)) for each in members] for rows in blocks(len(data))])
    score = logits[fold, np.arange(len(data))]

    difference, nothing = find_difference(scan, data, score), Memory.of(keys[:0], np.zeros(0))
    if not difference.found:
        root = _band(SparseFit.plain(score, 0.0), 0 * score, data, values.scaled)
        ones = DistilledRatio(features, np.zeros(0, dtype=int), {}, [], np.zeros(0), hasher, nothing, root)
        return TrainedRatio(ones, difference, curves, [])
    tempering, sparse, calibration = _calibrated(
        score, float(difference.classifier > USEFUL_Z), data, fold, scan, values.scaled
    )
    best = calibration.coefficients[:, -1].astype(np.float32)
    smooth, heights = np.split(best, [len(best) - len(sparse.bumps)])

    def teacher(some: NetworkInputs) -> Array:
        return smooth @ basis(_tempered(np.mean([each.logit(some) for each in members], axis=0), tempering), some.event)

    needed = np.array([row for bump in sparse.bumps for row in bump.rows], dtype=int)
    kept, weights = distil(teacher, inputs, abs(data.shares).sum(axis=0), needed, recipe.steps, seed)
    ratio = DistilledRatio(features, kept, weights, sparse.bumps, heights, hasher, nothing, np.zeros(0))

    # The held-out factors average to 1 on the nominal sample, and so must the network's on new nominal events. On those
    # that it was trained on, its log factors are lower than the held-out ones by `optimism`.
    new = in_blocks(ratio.logit_of_new, data.inputs)
    optimism = data.shares[0] @ (calibration.held_out - new)
    offset = normalising_shift(data, new) - optimism
    shifts = calibration.held_out + normalising_shift(data, calibration.held_out) - new - offset
    memory = Memory.of(keys[known], shifts[known])
    bias = weights["last.bias"] + normalising_shift(data, new + memory(keys))
    described = [scan.describe(bump) for bump in sparse.bumps]
    root = _band(sparse, new + offset, data, values.scaled)
    return TrainedRatio(
        replace(ratio, weights=weights | {"last.bias": bias}, memory=memory, root=root), difference, curves, described
    )
