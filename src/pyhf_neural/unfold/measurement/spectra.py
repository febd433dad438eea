"""Data to a Spectrum: counts, sparse bins, and every source of covariance."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import correlation, widths
from pyhf_neural.errors import UserError
from pyhf_neural.events.jets import Jets
from pyhf_neural.results.response import Axis, Observable
from pyhf_neural.results.spectrum import FEWEST_ENTRIES, Spectrum
from pyhf_neural.unfold.measurement.counting import Counter, Tally
from pyhf_neural.unfold.measurement.simulated import simulate
from pyhf_neural.unfold.pairs import Pairs

log = logging.getLogger(__name__)


def _entries(values: Array, variances: Array) -> Array:
    return np.maximum(values, 0) ** 2 / np.maximum(variances, 1e-300)


def _merged(observable: Observable, values: Array, squares: Array) -> tuple[Observable, Array]:
    """A one-dimensional observable with each sparse bin joined to its neighbours, and the matrix that joins them."""
    if len(observable.axes) > 1:
        return observable, np.eye(observable.size)
    starts = [0]
    for stop in range(1, observable.size + 1):
        span = slice(starts[-1], stop)
        if _entries(values[span].sum(), squares[span, span].sum()) >= FEWEST_ENTRIES:
            starts.append(stop)
    axis = observable.axes[0]
    if len(starts) == 1:
        raise UserError(
            f"The spectrum of '{axis.expression}' has fewer than {FEWEST_ENTRIES} effective entries in all."
        )
    starts[-1] = observable.size
    joining = np.repeat(np.eye(len(starts) - 1), np.diff(starts), axis=1)
    return replace(observable, axes=[Axis(axis.expression, axis.edges[starts])]), joining


def _offset(tallies: Sequence[Tally], joining: Array, covariance: Array) -> Array:
    """A bin that fluctuates down gets a smaller variance, and so more weight. To first order that pulls a fit down by
    the sum of each event's counts times its leverage: about one event per independent bin."""
    precision = linalg.pinvh(correlation(covariance), atol=1e-9) / widths(covariance) / widths(covariance)[:, None]
    offset = np.zeros(len(covariance))
    for tally in tallies:
        for start in range(0, tally.kept.shape[0], 20_000):
            rows = tally.kept[start : start + 20_000] @ joining.T
            offset += tally.stride * ((rows @ precision) * rows).sum(axis=1) @ rows
    return offset


@dataclass(frozen=True)
class Measurement:
    counter: Counter
    read: Callable[[Any], Jets]
    seed: int

    def _tally(self, events: Any, stream: int = 0) -> Tally:
        # `counts` uses the two seeds after the one it is given.
        return self.counter.tally(self.read(events), self.seed + 1000 * stream)

    def _shift(self, variation: Any, data: Tally, total: Array) -> Array:
        """Variations share the nominal's random numbers, so the draws' noise cancels where the events are the same."""
        if not isinstance(variation, tuple):
            return self._tally(variation).values - data.values
        nominal, varied = (self._tally(events).values for events in variation)
        return total * np.divide(varied - nominal, nominal, out=np.zeros(len(total)), where=nominal > 0)

    def spectrum(
        self, names: list[str], samples: Sequence[Any], variations: Mapping[str, Any], pairs: Pairs
    ) -> Spectrum:
        """`samples` are the data, then any backgrounds with their weights negated."""
        data, *backgrounds = tallies = [self._tally(sample, stream) for stream, sample in enumerate(samples)]
        values, notes = np.sum([tally.values for tally in tallies], axis=0), list(self.counter.conditioning.concerns)
        observables, joins, start = [], [], 0
        for name, asked in zip(names, self.counter.observables, strict=True):
            span = slice(start, start := start + asked.size)
            observable, joining = _merged(asked, data.values[span], data.squares[span, span])
            observables.append(observable)
            joins.append(joining)
            if observable.size < asked.size:
                notes.append(
                    f"Sparse bins of '{name}' were merged, from {asked.size} to {observable.size}, to be Gaussian."
                )
                log.warning("%s", notes[-1])
        joining = linalg.block_diag(*joins)

        responses, simulated = simulate(replace(self.counter, observables=observables), pairs, self.seed + 500)
        counted = {
            "data": data.squares - data.sampling,
            "sampling": data.sampling,
            "background": sum((tally.squares for tally in backgrounds), 0 * data.squares),
        }
        spectrum = Spectrum(
            responses=dict(zip(names, responses, strict=True)),
            values=joining @ values,
            sources={name: joining @ part @ joining.T for name, part in counted.items()} | simulated,
            shifts={name: joining @ self._shift(variation, data, values) for name, variation in variations.items()},
            offset=np.zeros(len(joining)),
            entries=_entries(joining @ data.values, (joining @ data.squares @ joining.T).diagonal()),
            reco=joining @ np.sum([tally.reco for tally in tallies], axis=0),
            settings=self.counter.model.settings,
            notes=notes,
        )
        return replace(spectrum, offset=_offset(tallies, joining, spectrum.fit_covariance))
