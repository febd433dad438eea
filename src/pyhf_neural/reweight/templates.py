"""Nominal and reweighted histograms of the same events, with the band of the learned ratio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.expressions import both
from pyhf_neural.events.histograms import Binning, as_hist, histograms, variances, yields
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.results.variation import Variation
from pyhf_neural.reweight.arrays import blocks
from pyhf_neural.reweight.domain import Census
from pyhf_neural.reweight.factors import Factors

# The sums in each bin. With w the weight and f the factor, they run over all events, over those that the model
# doesn't cover, and over those that are reweighted.
SUMS = ("all w", "all w^2", "uncovered |w|", "w", "w^2", "w f", "w^2 f", "w^2 f^2")


@dataclass(frozen=True)
class Template:
    """A binning, and the cut that picks the events to reweight there."""

    binning: Binning
    category: str | None = None


def _sums(factors: Factors, templates: Sequence[Template], chunk: Chunk) -> tuple[Census, Array, Array]:
    """The census, the SUMS in all templates' bins, and the gradient of the reweighted yields in the coefficients."""
    indices = np.array([template.binning.index(chunk) for template in templates])
    sizes = np.array([len(template.binning.axis) for template in templates])
    selected, inputs, census = factors.read(chunk)
    which, entry = np.nonzero(indices < sizes[:, None])
    bins, weight = (np.cumsum(sizes) - sizes)[which] + indices[which, entry], chunk.weight[entry]
    chosen = np.array([chunk.passes(template.category) for template in templates])[which, entry]
    affected = chosen & selected[entry]

    # Only events that some template reweights go through the model.
    used, column = np.unique(entry[affected], return_inverse=True)
    inputs = inputs[(np.cumsum(selected) - 1)[used]]
    fill = sparse.csc_array((weight[affected], (bins[affected], column)), shape=(sizes.sum(), len(used)))
    found, gradient = np.zeros(len(used)), np.zeros((sizes.sum(), len(factors.ratio.root)))
    with one_blas_thread():
        for rows in blocks(len(used)):
            found[rows], terms = factors.ratio.terms(inputs[rows])
            part = fill[:, rows].multiply(factors.scale * found[rows])
            # With few bins, a dense product is faster, since it needs no transposed copy of the terms.
            gradient += (terms @ part.toarray().T.astype(np.float32)).T if sizes.sum() < 200 else part @ terms.T
    factor, own = np.zeros(len(entry)), weight * affected
    factor[affected] = factors.scale * found[column]
    addends = [weight, weight**2, abs(weight) * (chosen & ~affected), own, own**2]
    addends += [own * factor, own**2 * factor, (own * factor) ** 2]
    return census, np.array([np.bincount(bins, each, sizes.sum()) for each in addends]), gradient


def _variation(
    template: Template, sums: Mapping[str, Array], modes: Array, yield_ratio: float, target: object, independence: float
) -> Variation:
    axis, kept = template.binning.axis, sums["all w"] - sums["w"]
    mean = np.divide(sums["w f"], sums["w"], out=np.zeros(len(kept)), where=sums["w"] != 0)
    learned = Variation(
        nominal=as_hist(axis, [sums["all w"], sums["all w^2"]]),
        varied=as_hist(axis, [kept + sums["w f"], sums["w^2 f^2"]]),
        yield_ratio=yield_ratio,
        unaffected=kept,
        modes=modes,
        category=template.category,
        # sum w^2 (f - mean f)^2, which rounding can make slightly negative where all factors are equal.
        noise=np.sqrt(abs(sums["w^2 f^2"] - 2 * mean * sums["w^2 f"] + mean**2 * sums["w^2"])),
    )
    if target is None:
        return learned
    error = np.sqrt(independence * (variances(target) + mean**2 * sums["w^2"]))
    return replace(
        learned, alternative=as_hist(axis, [kept + yields(target), variances(target)]), two_point_error=error
    )


def variations(
    factors: Factors,
    nominal: Sample,
    templates: Mapping[str, Template],
    alternative: Sample | None,
    independence: float,
) -> dict[str, Variation]:
    """All templates in one pass over the nominal files, and one over the alternative's.

    `factors` has the yield ratio as its scale. `independence` is below 1 for samples that share their events.
    """
    factors.require_selection(nominal)
    listed, selection = list(templates.values()), factors.domain.selection
    wanted = [text for template in listed for text in (*template.binning.expressions, template.category or "1")]
    sizes = [len(template.binning.axis) for template in listed]
    census, sums, gradient = (
        Census(),
        np.zeros((len(SUMS), sum(sizes))),
        np.zeros((sum(sizes), len(factors.ratio.root))),
    )
    for part in nominal.map(partial(_sums, factors, listed), [*wanted, *factors.expressions], label="Reweighting"):
        census, sums, gradient = census + part[0], sums + part[1], gradient + part[2]
    factors.check(census, nominal)
    if sums[SUMS.index("uncovered |w|")].any() and not factors.at_truth_level:
        raise UserError(
            f"The model was trained on events with '{selection}', and says nothing of the others in this template. "
            "Add that to the cut or the category, or ask to 'extrapolate' (in Python, use `extrapolated()`)."
        )
    binnings = {
        name: replace(each.binning, cut=both(both(each.binning.cut, each.category), selection))
        for name, each in templates.items()
    }
    targets = {} if alternative is None else histograms(alternative, binnings)
    found, splits = {}, np.cumsum(sizes)[:-1]
    modes = (gradient @ factors.ratio.root).T
    for name, own, band in zip(templates, np.split(sums, splits, axis=1), np.split(modes, splits, axis=1), strict=True):
        by_name = dict(zip(SUMS, own, strict=True))
        variation = _variation(templates[name], by_name, band, factors.scale, targets.get(name), independence)
        found[name] = replace(variation, outside=census.outside)
    return found
