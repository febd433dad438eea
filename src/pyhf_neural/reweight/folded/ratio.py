"""One classifier for each fold, with its calibration."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.reweighting import ReweighterSettings
from pyhf_neural.learning.modelfile import restore, state_of
from pyhf_neural.learning.training import across_cores, device, isolated
from pyhf_neural.reweight.arrays import BLOCK, Values
from pyhf_neural.reweight.calibration.difference import find_difference
from pyhf_neural.reweight.calibration.fit import Calibrator, basis
from pyhf_neural.reweight.calibration.pursuit import SparseFit
from pyhf_neural.reweight.calibration.regression import LOG_FACTOR_BOUND, normalising_shift
from pyhf_neural.reweight.calibration.scan import FeatureScan
from pyhf_neural.reweight.folded.deepsets import DeepSets
from pyhf_neural.reweight.folded.learner import Labelled, Learner, Scores, own_column
from pyhf_neural.reweight.folded.trees import Trees
from pyhf_neural.reweight.ratio import TrainedRatio
from pyhf_neural.reweight.slots import Reader
from pyhf_neural.reweight.training_set import TrainingSet


class FoldedRatio(nn.Module):
    """`coefficients` has a column for each fold's events, and a last one for all others."""

    def __init__(self, learner: Learner, coefficients: Array, root: Array) -> None:
        super().__init__()
        self.learner, self.root = learner, root
        self.coefficients = nn.Buffer(torch.as_tensor(coefficients, dtype=torch.float32))
        self.eval().to(device())

    def _parts(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.learner(inputs)
        terms = basis(own_column(scores.logits, scores.fold), scores.summary.T)
        # In single precision, so long a sum differs by 1e-5 between torch and an ONNX runtime.
        logit = (terms.T.double() @ self.coefficients.double()).gather(1, scores.fold[:, None])[:, 0].float()
        return logit.clamp(-LOG_FACTOR_BOUND, LOG_FACTOR_BOUND).exp(), terms

    def factors(self, inputs: Values) -> Values:
        return self._parts(inputs)[0] if isinstance(inputs, Tensor) else self.terms(inputs)[0]

    @isolated()
    def terms(self, inputs: Array) -> tuple[Array, Array]:
        factors, terms = self._parts(torch.from_numpy(np.ascontiguousarray(inputs)).to(self.coefficients.device))
        return factors.cpu().numpy(), terms.cpu().numpy()

    def stored(self) -> tuple[Json, dict[str, dict[str, Array]]]:
        return {"learner": self.learner.header()}, {"ratio": state_of(self) | {"root": self.root}}

    @classmethod
    @isolated()
    def restored(cls, method: str, header: Json, arrays: Mapping[str, Array]) -> Self:
        learner = (Trees if method == "bdt" else DeepSets)(**header["learner"])
        own = {name.removeprefix("learner."): array for name, array in arrays.items() if name.startswith("learner.")}
        # Version 1 kept the range of pT here, which is now the Domain's.
        restore(learner, {name: array for name, array in own.items() if name != "hardest"})
        return cls(learner, arrays["coefficients"], arrays["root"])


@isolated()
def train_folded(
    reader: Reader, scan: FeatureScan, data: TrainingSet, settings: ReweighterSettings, seed: int
) -> TrainedRatio:
    """The published BDT, which is calibrated, or the published network, which is not."""
    learner = Trees(reader.observables, reader.event) if settings.method == "bdt" else DeepSets(reader.slots, True)
    curves = learner.learn(Labelled.of(data), settings.steps, seed)
    parts = across_cores(learner, torch.from_numpy(data.inputs).split(BLOCK))
    scores = Scores(*map(torch.cat, zip(*parts, strict=True)))
    score, summary = own_column(scores.logits, scores.fold).numpy(), scores.summary.T.contiguous().numpy()

    difference = find_difference(scan, data, score)
    if learner.calibrated and difference.found:
        # A BDT's votes have no natural scale, so the fit of their slope starts from almost nothing.
        calibrator = Calibrator(data, SparseFit.plain(score, 1e-3).refitted(data), summary)
        calibration = calibrator.fitted(scores.fold.numpy(), learner.folds)
    else:
        start = SparseFit.plain(score, float(not learner.calibrated))
        calibrator = Calibrator(data, start, summary)
        calibration = calibrator.unchanged(learner.folds)
    coefficients = calibration.coefficients.copy()
    coefficients[0] += normalising_shift(data, calibration.held_out)
    return TrainedRatio(
        FoldedRatio(learner, coefficients, calibrator.band(calibration.held_out)), difference, curves, []
    )
