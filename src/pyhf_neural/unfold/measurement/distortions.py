"""Tests for a detector that differs from the simulation's in an energy scale or a resolution.

A flexible prior absorbs most of such a difference, but not at no cost: it takes many unrelated changes of the truth to
imitate one change of the detector. So the fit's residual is tested along that one direction (Rao's score test).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from scipy.special import ndtr

from pyhf_neural.aliases import Array
from pyhf_neural.events.whole import COUNTED, MASS, PT, EventSide, ordered
from pyhf_neural.unfold.measurement.setup import Setup
from pyhf_neural.unfold.measurement.shifts import DrawRequest, Varied
from pyhf_neural.unfold.measurement.unfamiliar import noise
from pyhf_neural.unfold.prior import Summary

# The steps that give the directions. The scale goes down, because the simulation has no reco for the events that a
# step up would bring into the selection. Both are large enough to stand out from the noise of the events that move.
SCALE, SMEARING = 0.95, 0.15
MOST_ROWS = 40_000


def distortions(setup: Setup, declared: Sequence[Varied]) -> dict[str, float]:
    """Two-sided p-values, for the `scale` and the `resolution`, each the smallest over the collections times their
    number. What the `declared` sources explain is allowed for. A per-object model has none."""
    side = setup.unfolder.model.reco
    if not isinstance(side, EventSide):
        return {}
    tried = list(_changes(setup, side))
    allowed = _declared(setup, declared)
    found = setup.prior.unexplained([*(summary for _, summary in tried), *allowed])
    if found is None:
        return {}
    p_values: dict[str, list[float]] = {}
    for (kind, _), significance in zip(tried, significances(*found, len(tried)), strict=True):
        p_values.setdefault(kind, []).append(2 * float(ndtr(-abs(significance))))
    return {kind: min(1.0, len(each) * min(each)) for kind, each in p_values.items()}


def significances(scores: Array, information: Array, tested: int) -> Array:
    """Of the first `tested` directions. Each of the others is present with a unit Gaussian size, and widens those."""
    variance = information.diagonal()[:tested] + (information[:tested, tested:] ** 2).sum(axis=1)
    return np.divide(scores[:tested], np.sqrt(abs(variance)), out=np.zeros(tested), where=variance > 0)


def _examples(setup: Setup) -> tuple[Array, Array]:
    """Reco rows like the data's, and their weights.

    A direction shares the noise of the rows that it is found on, and so does the residual, with opposite signs for
    the data and the simulation. Mixing the two by their inverse variances cancels that bias.
    """
    (seen, rows), prior = setup.thinned.seen, setup.prior
    share = 1 / prior.summary.effective / noise(prior, prior.weights)
    pieces = [DrawRequest(replace(rows, weight=setup.thinned.weights(prior)[seen]), 0, 0, share)]
    pieces += [setup.data.times(1 - share), *(each.times(share - 1) for each in setup.subtracted.values())]
    strides = [len(piece.rows) // MOST_ROWS + 1 for piece in pieces]
    parts = [(each.rows.values[::step], step * each.weight[::step]) for each, step in zip(pieces, strides, strict=True)]
    return np.concatenate([values for values, _ in parts]), np.concatenate([weight for _, weight in parts])


def _changes(setup: Setup, side: EventSide) -> Iterator[tuple[str, Summary]]:
    model, (values, weight), rng = setup.unfolder.model, _examples(setup), np.random.default_rng(setup.data.seed)
    less_nominal = model.summarise(values, -weight)
    # `reco_selection` may read branches, such as a trigger, that the simulation's table doesn't keep.
    selecting = EventSide(side.settings.model_copy(update={"reco_selection": None}), "reco")

    def moved(name: str, factor: Array | float, share: float = 1.0) -> Summary:
        content = side.unpack(values.copy())
        block = content.objects[name]
        block[..., PT] *= factor
        block[..., MASS] *= factor
        block[..., COUNTED] = side.counted(name, block)
        block[:] = ordered(block)
        passes = selecting.passes(content)
        return model.summarise(side.pack(content[passes]), share * weight[passes])

    for name, block in side.unpack(values).objects.items():
        yield "scale", moved(name, SCALE) + less_nominal
        # Opposite steps cancel each other's noise.
        steps = SMEARING * rng.normal(size=block.shape[:2])
        yield "resolution", moved(name, np.exp(steps), 0.5) + moved(name, np.exp(-steps), 0.5) + less_nominal


def _declared(setup: Setup, declared: Sequence[Varied]) -> list[Summary]:
    model, found = setup.unfolder.model, dict[str, list[Summary]]()
    for each in declared:
        if not each.closing:
            found.setdefault(each.name, []).extend(
                model.summarise(piece.rows.values, piece.weight) for piece in each.up
            )
    return [reduce(add, parts) for parts in found.values()]
