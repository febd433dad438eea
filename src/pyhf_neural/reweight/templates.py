"""Nominal and reweighted histograms of the same events, with the band of the learned ratio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.events.histograms import Binning, as_hist, histograms, variances, yields
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.learning.training import across_cores
from pyhf_neural.results.variation import Variation
from pyhf_neural.reweight.calibration import Ratio
from pyhf_neural.reweight.learner import BLOCK


@dataclass(frozen=True)
class Template:
    """A binning, and the cut that picks the events to reweight there."""

    binning: Binning
    category: str | None = None


def _sums(ratio: Ratio, templates: Sequence[Template], chunk: Chunk) -> list[Array]:
    """The number outside the training range, then per template: sums (6, bins) and their gradients."""
    indices = np.array([template.binning.index(chunk) for template in templates])
    sizes = np.array([len(template.binning.axis) for template in templates])
    used = np.asarray((indices < sizes[:, None]).any(axis=0))
    chunk, indices = chunk.where(used), indices[:, used]
    affected = np.array([chunk.passes(template.category) for template in templates]) & (indices < sizes[:, None])
    inputs = ratio.learner.read(chunk)
    which, entry = np.nonzero(affected)
    bins = (np.cumsum(sizes) - sizes)[which] + indices[which, entry]
    fill = sparse.csc_array((chunk.weight[entry], (bins, entry)), shape=(sizes.sum(), len(chunk)))

    def block(start: int) -> tuple[Array, Array]:
        rows = slice(start, start + BLOCK)
        factor, terms = ratio.parts(ratio.learner(torch.as_tensor(inputs[rows], device=ratio.root.device)))
        return factor.cpu().numpy(), fill[:, rows] @ (factor[:, None] * terms).cpu().numpy()

    parts = across_cores(block, range(0, len(chunk), BLOCK))
    factor = np.concatenate([np.zeros(0), *(part[0] for part in parts)])
    gradient = sum((part[1] for part in parts), np.zeros((sizes.sum(), len(ratio.root))))
    sums = [
        np.concatenate([template.binning.sums(index, chunk.weight * each) for each in (1, ~inside, inside * factor)])
        for template, index, inside in zip(templates, indices, affected, strict=True)
    ]
    return [ratio.learner.outside(inputs).sum(), gradient, np.concatenate(sums, axis=1)]


def variations(
    ratio: Ratio, yield_ratio: float, nominal: Sample, templates: Mapping[str, Template], alternative: Sample | None
) -> dict[str, Variation]:
    """All templates in one pass over the nominal files, and one over the alternative's."""
    listed = list(templates.values())
    wanted = [text for template in listed for text in (*template.binning.expressions, template.category or "1")]
    sizes = [len(template.binning.axis) for template in listed]
    totals = [np.zeros(()), np.zeros((sum(sizes), len(ratio.root))), np.zeros((6, sum(sizes)))]
    for part in nominal.map(partial(_sums, ratio, listed), [*wanted, *ratio.learner.expressions], label="Reweighting"):
        totals = [total + each for total, each in zip(totals, part, strict=True)]
    binnings = {
        name: Binning(t.binning.axis, f"({t.binning.cut or 1}) && ({t.category or 1})") for name, t in templates.items()
    }
    targets = {} if alternative is None else histograms(alternative, binnings)

    found, splits = {}, np.cumsum(sizes)[:-1]
    for name, gradient, sums in zip(
        templates, np.split(totals[1], splits), np.split(totals[2], splits, axis=1), strict=True
    ):
        axis, kept = templates[name].binning.axis, sums[2]
        target = targets.get(name)
        found[name] = Variation(
            nominal=as_hist(axis, sums[:2]),
            varied=as_hist(axis, np.array([kept + yield_ratio * sums[4], yield_ratio**2 * sums[5]])),
            yield_ratio=yield_ratio,
            unaffected=kept,
            modes=yield_ratio * (gradient @ ratio.root.cpu().numpy()).T,
            alternative=None if target is None else as_hist(axis, np.array([kept + yields(target), variances(target)])),
            outside=int(totals[0]),
        )
    return found
