"""From classifier scores to factors, with their covariance.

A penalised logistic regression rescales the held-out logit, and adds smooth functions of each summary
feature. It reduces the bias that regularisation leaves in the spectra, and its covariance is the ratio's
own statistical uncertainty, from both samples.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyhf_neural.learning.training import across_cores
from pyhf_neural.reweight.learner import BLOCK, Labelled, Learner, Scores, own_column

HARMONICS = 4
LOG_FACTOR_BOUND = 7.0
# The prior precision of each coefficient, per summary feature: their total variance is then fixed.
STIFFNESS = 5.0
HELD = 1e12
SIGNIFICANT = 3.5


def basis(logit: Tensor, summary: Tensor) -> Tensor:
    position = math.pi * (1.7 * summary).sigmoid()
    waves = [(order * position).cos() / order for order in range(1, HARMONICS + 1)]
    return torch.cat([torch.ones_like(logit)[:, None], logit[:, None], 0.7 * summary, *waves], dim=1)


class Ratio(nn.Module):
    """Events in, factors out. `coefficients` has a column for each fold's events, and a last one for all others."""

    def __init__(self, learner: Learner, size: int) -> None:
        super().__init__()
        self.learner = learner
        self.coefficients = nn.Buffer(torch.zeros(size, learner.folds + 1))
        self.root = nn.Buffer(torch.zeros(size, size))

    def parts(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """The factors, and the derivatives of their logs in the coefficients."""
        terms = basis(own_column(scores.logits, scores.fold), scores.summary)
        # In single precision, so long a sum differs by 1e-5 between torch and an ONNX runtime.
        logit = (terms.double() @ self.coefficients.double()).gather(1, scores.fold[:, None])[:, 0].float()
        return logit.clamp(-LOG_FACTOR_BOUND, LOG_FACTOR_BOUND).exp(), terms

    def forward(self, inputs: Tensor) -> Tensor:
        return self.parts(self.learner(inputs))[0]


def _significance(logit: Tensor, data: Labelled) -> float:
    """By how many standard errors the held-out scores of the two samples differ."""
    score = logit.sigmoid().double()
    terms = data.balanced * (2.0 * data.label - 1) * (score - data.balanced @ score)
    return (terms.sum() / terms.norm().clamp(min=1e-30)).item()


class _Regression:
    def __init__(self, scores: Scores, data: Labelled) -> None:
        self.logit, self.summary, self.data = own_column(scores.logits, scores.fold), scores.summary, data
        self.folds = scores.logits.shape[1]
        self.blocks = [(k, rows) for k in range(self.folds) for rows in (scores.fold == k).nonzero()[:, 0].split(BLOCK)]
        self.odds = math.log(data.sizes[1] / data.sizes[0])

    def sums(self, coefficients: Tensor, below: Literal["information", "scatter"] | None) -> Tensor:
        """For each fold, the likelihood's gradient in the first row. Below it, its information or its covariance."""

        def block(job: tuple[int, Tensor]) -> Tensor:
            rows = job[1]
            terms, weight = basis(self.logit[rows], self.summary[rows]), self.data.weight[rows].float()
            chance = ((terms @ coefficients.float()).clamp(-LOG_FACTOR_BOUND, LOG_FACTOR_BOUND) + self.odds).sigmoid()
            left = (weight * (self.data.label[rows].float() - chance))[:, None]
            if below:
                each = left**2 if below == "scatter" else (weight * chance * (1 - chance))[:, None]
                left = torch.cat([left, terms * each], dim=1)
            return left.T @ terms

        total = torch.zeros(self.folds, 1 + bool(below) * len(coefficients), len(coefficients), dtype=torch.float64)
        for start in range(0, len(self.blocks), 64):
            jobs = self.blocks[start : start + 64]
            for (fold, _), part in zip(jobs, across_cores(block, jobs), strict=True):
                total[fold] += part
        return total

    def fit(self, centre: Tensor, prior: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The best coefficients under a Gaussian prior of that precision, and the sums there."""
        best, last = centre.clone(), math.inf
        sums = self.sums(best, "information")
        root = _inverse_root(sums[:, 1:].sum(0), prior)
        for _ in range(steps):
            whitened = root.T @ (sums[:, 0].sum(0) - prior * (best - centre))
            distance = (whitened @ whitened).item()
            if distance < 0.3:
                break
            # The information is costly, so it is renewed only when convergence slows.
            renew = distance > last / 3
            best += root @ whitened * min(1.0, 0.3 * math.sqrt(min(self.data.sizes) / distance))
            fresh = self.sums(best, "information" if renew else None)
            sums[:, : fresh.shape[1]], last = fresh, distance
            root = _inverse_root(sums[:, 1:].sum(0), prior) if renew else root
        return best, sums


def _inverse_root(information: Tensor, prior: Tensor) -> Tensor:
    """R with R R^T the covariance. Negative weights can make the information indefinite, so it is clipped at 0."""
    values, vectors = torch.linalg.eigh(information / (prior[:, None] * prior).sqrt())
    return vectors / (values.clamp(min=0) + 1).sqrt() / prior.sqrt()[:, None]


def _band_root(information: Tensor, scatter: Tensor, prior: Tensor) -> Tensor:
    """A root of the sandwich covariance, which holds however unequal the weights are from one region to the next."""
    root = _inverse_root(information, prior)
    values, vectors = torch.linalg.eigh(root.T @ (scatter + prior.diag()) @ root)
    return root @ (vectors * values.clamp(min=0).sqrt())


def _tightening(summary: Tensor) -> Tensor:
    """How much stiffer than the band's prior the fit's is, for each term of `basis` in the summary features.

    Features that echo each other would pool their freedom, and follow a small sample's noise. The classifier is good at
    trends and poor at fine structure, so higher harmonics get more room.
    """
    some = summary[:: 1 + len(summary) // 20_000].double()
    scaled = normalize(some - some.mean(0), dim=0)
    echoes = (scaled.T @ scaled).square().sum(1).clamp(min=1)
    return torch.cat([order * echoes**2 for order in (5.0, *(k**-2 for k in range(1, HARMONICS + 1)))])


def calibrate(learner: Learner, scores: Scores, data: Labelled) -> tuple[Ratio, Tensor, float]:
    """The Ratio, the training events' factors, and the significance of the difference between the samples."""
    regression = _Regression(scores, data)
    significance = _significance(regression.logit, data)
    steps = 30 if learner.calibrated and significance > SIGNIFICANT else 0
    features = scores.summary.shape[1]
    loose = torch.full((2 + (1 + HARMONICS) * features,), STIFFNESS * features, dtype=torch.float64)
    loose[:2] = 1
    centre = torch.zeros_like(loose)
    centre[1] = significance > SIGNIFICANT or not learner.calibrated

    # The slope is fitted first, then held. Given the spectra, a held-out logit runs against its own fold's
    # fluctuations, so a joint fit would shrink it far too much.
    alone = _Regression(scores._replace(summary=scores.summary[:, :0]), data)
    centre[:2] = alone.fit(centre[:2], loose[:2], steps)[0]
    prior = loose * torch.cat([torch.tensor([1, HELD]), _tightening(scores.summary)])
    best, sums = regression.fit(centre, prior, steps)
    information = sums[:, 1:].sum(0)

    ratio = Ratio(learner, len(prior))
    ratio.coefficients[:] = best[:, None]
    ratio.root[:] = _band_root(information, regression.sums(best, "scatter")[:, 1:].sum(0), loose)
    for fold in range(learner.folds if steps else 0):
        # One Newton step takes this fold's events out of their own calibration.
        others = _inverse_root(information - sums[fold, 1:], prior)
        ratio.coefficients[:, fold] -= others @ (others.T @ sums[fold, 0])
    return ratio, _normalise(ratio, scores, data), significance


def _normalise(ratio: Ratio, scores: Scores, data: Labelled) -> Tensor:
    """Shift the intercepts, so that the nominal sample's mean factor is 1. Returns all events' factors."""
    weight = 2 * data.balanced * ~data.label
    blocks = [Scores(*block) for block in zip(*(tensor.split(BLOCK) for tensor in scores), strict=True)]
    for _ in range(10):
        factors = torch.cat(across_cores(lambda block: ratio.parts(block)[0], blocks))
        mean = (weight @ factors.double()).item()
        if abs(mean - 1) < 1e-6:
            break
        ratio.coefficients[0] -= math.log(max(mean, 1e-3))
    # Averaging logits lowers the mean factor of new events by half the members' variance.
    spread = ratio.coefficients[1, -1] * (scores.logits - scores.logits.mean(1, keepdim=True))
    ratio.coefficients[0, -1] += ((weight * factors) @ spread.exp().mean(1).double()).clamp(min=1).log()
    return factors
