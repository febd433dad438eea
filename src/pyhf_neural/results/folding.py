"""Predictions passed through A, and compared with a spectrum in its published bins."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import awkward as ak
import numpy as np
from scipy import linalg, sparse

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.objects import Layout, ObjectSpec
from pyhf_neural.config.unfolding import FOUR_VECTOR, Feature
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, about
from pyhf_neural.events import expressions
from pyhf_neural.events.histograms import variances
from pyhf_neural.events.sample import as_sample
from pyhf_neural.events.sides import side_of
from pyhf_neural.results.budget import Agreement, agreement, normalising
from pyhf_neural.results.observable import observe
from pyhf_neural.results.prediction import Binned, Prediction, is_binned
from pyhf_neural.results.response import Response

if TYPE_CHECKING:
    from pyhf_neural.results.spectrum import Spectrum

# A has to be guessed for truth cells without simulation. This share of a prediction may lie there.
UNSIMULATED = 0.01
# The names that version 1 spectra used for observables of a whole event.
SHORTHANDS = {
    "HT": "Sum$(pt)",
    "mjj": "sqrt((e[0] + e[1])**2 - (px[0] + px[1])**2 - (py[0] + py[1])**2 - (pz[0] + pz[1])**2)",
}


class Folded(NamedTuple):
    """A prediction passed through A, the covariance from its own finite size, and the same two at truth level.

    A `coarse` one came in the published bins, so a fit needs the spectrum's `prior` covariance too.
    """

    values: Array
    covariance: Array
    truth: Array
    truth_covariance: Array
    coarse: bool = False


def fold(spectrum: "Spectrum", truth: Any, *, anywhere: bool = False) -> Folded:
    """In numbers of events. With `anywhere`, only the truth-level parts are meant to be used."""
    if isinstance(truth, Folded):
        return truth
    if not is_binned(truth):
        return _fold_events(spectrum, truth, anywhere)
    binned = truth if isinstance(truth, Binned) else Binned(truth)
    histograms, parts = binned.by_spectrum(list(spectrum.responses)), []
    for name, response in spectrum.responses.items():
        if name not in histograms:
            raise UserError(f"There is no histogram for the spectrum '{name}'.")
        with about(f"Histogram for '{name}'"):
            parts.append(_fold_histogram(response, binned, histograms[name]))
    values, covariance, plain, plain_covariance, coarse = zip(*parts, strict=True)
    return Folded(
        np.concatenate(values),
        linalg.block_diag(*covariance),
        np.concatenate(plain),
        linalg.block_diag(*plain_covariance),
        any(coarse),
    )


def _fold_histogram(response: Response, binned: Binned, histogram: Any) -> Folded:
    rebinning = None if binned.density or not hasattr(histogram, "view") else response.rebinning(histogram)
    if rebinning is None:
        values, squares = binned.in_bins(histogram, response.observable)
        # Within a bin and outside the bins, the prediction is taken to look like the prior.
        prior = response.truth.sum(axis=1)
        true = response.membership @ prior
        gain = np.divide(response.marginal @ prior, true, out=np.ones(len(true)), where=true > 0)
        return Folded(gain * values, np.diag(gain**2 * squares), values, np.diag(squares), coarse=True)
    variances(histogram)
    values, squares = binned.scale * histogram.values(flow=True), binned.scale**2 * histogram.variances(flow=True)
    matrix, binning = response.marginal @ rebinning, response.membership @ rebinning
    return Folded(matrix @ values, (matrix * squares) @ matrix.T, binning @ values, (binning * squares) @ binning.T)


def _fold_events(spectrum: "Spectrum", events: Any, anywhere: bool) -> Folded:
    side, rows = _read_truth(spectrum, events)
    counts = [_cell_counts(spectrum, response, side, rows) for response in spectrum.responses.values()]
    matrices = []
    for (name, response), each in zip(spectrum.responses.items(), counts, strict=True):
        filled, membership = each.sum(axis=0).reshape(response.cells.shape).sum(axis=1), response.membership
        unsimulated = membership.any(axis=0) & (response.truth.sum(axis=1) == 0)
        if not anywhere and abs(filled[unsimulated]).sum() > UNSIMULATED * abs(membership @ filled).sum():
            raise UserError(f"The prediction reaches a part of '{name}' where the unfolder has no simulation.")
        binning = np.repeat(membership, response.cells.shape[1], axis=1)
        matrices.append(np.stack([response.matrix.reshape(binning.shape), binning]))

    def summed(level: int) -> tuple[Array, Array]:
        pairs = [(matrix[level], each) for matrix, each in zip(matrices, counts, strict=True)]
        covariance = [[left @ ((a.T @ b) @ right.T) for right, b in pairs] for left, a in pairs]
        return np.concatenate([matrix @ each.sum(axis=0) for matrix, each in pairs]), np.block(covariance)

    return Folded(*summed(0), *summed(1))


def _read_truth(spectrum: "Spectrum", events: Any) -> tuple[Any, Any]:
    """The fiducial rows, from the training's truth branches or, failing those, from branches named as the features."""
    sample = as_sample(events, layout=Layout(tree=spectrum.tree, weight=spectrum.weight))
    settings = spectrum.settings
    side = side_of(settings, "truth")
    if not settings.whole_events and not sample.has(side.expressions) and sample.has(settings.kinds):
        features = {name: Feature(truth=name, reco=name, kind=each.kind) for name, each in settings.features.items()}
        truth = ObjectSpec.parse({name: name for name in FOUR_VECTOR})
        side = side_of(settings.model_copy(update={"features": features, "truth": truth}), "truth")
    return side, side.read(sample)


def _cell_counts(spectrum: "Spectrum", response: Response, side: Any, rows: Any) -> sparse.csr_array:
    """(events, cells)."""
    cells, events = response.cells, int(rows.event[-1]) + 1
    if is_rebuilt(spectrum, response):
        event, weight = np.arange(events), rows.weight[np.searchsorted(rows.event, np.arange(events))]
        observed = _observe_rebuilt(response, side, rows)
    else:
        if absent := set(spectrum.function_names) & set(cells.expressions) - set(spectrum.functions):
            raise UserError(f"'{min(absent)}' is a Python function. Pass it again: Spectrum.load(path, functions=...).")
        event, weight = rows.event, rows.weight
        observed = observe(side, cells.expressions, rows.values, spectrum.functions)
    return sparse.csr_array((weight, (event, cells.index(observed, len(event)))), shape=(events, prod(cells.shape)))


def is_rebuilt(spectrum: "Spectrum", response: Response) -> bool:
    """Whether it is a version 1 spectrum of events that were rebuilt from separately unfolded objects."""
    texts = [text for text in response.observable.expressions if text not in spectrum.function_names]
    return not spectrum.settings.whole_events and any(
        expressions.reads_lists(SHORTHANDS.get(text, text) if text not in spectrum.settings.kinds else text)
        for text in texts
    )


def _observe_rebuilt(response: Response, side: Any, rows: Any) -> dict[str, Array]:
    if all(axis.edges[0] <= 0 < axis.edges[-1] for axis in response.observable.axes):
        raise UserError(
            "This version 1 spectrum has a bin that contains 0, and it missed the events without a reco object. "
            "Measure it again with a whole-event model."
        )
    values, sizes = rows.values[np.lexsort((-rows.values[:, 0], rows.event))], np.bincount(rows.event)
    lists = {name: ak.unflatten(np.ascontiguousarray(each), sizes) for name, each in side.columns(values).items()}
    return {
        text: np.asarray(expressions.evaluate(SHORTHANDS.get(text, text), lists), dtype=float)
        for text in response.cells.expressions
    }


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """A prediction in a spectrum's bins and units, and how well the two agree.

    Attributes
    ----------
    values, covariance
        The prediction, (bins,), and the covariance of its own uncertainties, (bins, bins).
    spectra
        By spectrum, `chi2`, `ndf` and `p_value` under the sum of both covariances.
    overall
        The same for all spectra together, with their correlations.
    """

    values: Array
    covariance: Array
    spectra: dict[str, Agreement]
    overall: Agreement

    def to_json(self) -> Json:
        tests = {"spectra": {name: each._asdict() for name, each in self.spectra.items()}}
        own = {"values": self.values, "uncertainties": np.sqrt(abs(self.covariance.diagonal()))}
        return own | tests | {"overall": self.overall._asdict()}

    def table(self) -> Table:
        rows = [*self.spectra.items(), *([("all together", self.overall)] if len(self.spectra) > 1 else [])]
        listed = [(name, round(each.chi2, 2), each.ndf, float(f"{each.p_value:.2g}")) for name, each in rows]
        return Table("Agreement with the prediction", ["spectrum", "chi2", "ndf", "p-value"], listed)


def compare(spectrum: "Spectrum", predictions: Mapping[str, Prediction]) -> Comparison:
    """The sum of some predictions against a spectrum. Uncertainties that share a name move together."""
    size = len(spectrum.values)
    values, covariance, sides = np.zeros(size), np.zeros((size, size)), dict[str, Array]()
    for prediction in predictions.values():
        nominal, own = _truth_of(spectrum, prediction.truth)
        values, covariance = values + nominal, covariance + own
        changes = [(name, np.outer(np.subtract(pair, 1), nominal)) for name, pair in prediction.normsys.items()]
        for name, varied in prediction.variations.items():
            listed = varied if isinstance(varied, tuple) else [varied]
            *down, up = (_truth_of(spectrum, each)[0] - nominal for each in listed)
            changes.append((name, np.array([down[0] if down else -up, up])))
        for name, change in changes:
            sides[name] = sides.get(name, 0) + change

    jacobian = np.eye(size)
    if spectrum.is_normalised:
        if any(values[part].sum() <= 0 for part in spectrum.slices.values()):
            raise UserError("The prediction has no events in a spectrum, so it can't be normalised.")
        values, jacobian = normalising(values, list(spectrum.slices.values()))
    values, jacobian = spectrum.conversion * values, spectrum.conversion[:, None] * jacobian
    sides = {name: each @ jacobian.T for name, each in sides.items()}
    covariance = sum((each.T @ each / 2 for each in sides.values()), jacobian @ covariance @ jacobian.T)

    total = spectrum.covariance + covariance
    for name in sides.keys() & spectrum.variations.keys():
        # The residual moves by the spectrum's shift less the prediction's.
        cross = np.array([spectrum.variations[name].down, spectrum.variations[name].up]).T @ sides[name] / 2
        total -= cross + cross.T
    residual = spectrum.values - values
    each_spectrum = {name: agreement(residual[part], total[part, part]) for name, part in spectrum.slices.items()}
    return Comparison(values, covariance, each_spectrum, agreement(residual, total))


def _truth_of(spectrum: "Spectrum", truth: Any) -> tuple[Array, Array]:
    """In numbers of events. A bare histogram is in the spectrum's own units."""
    if is_binned(truth) and not isinstance(truth, Binned) and spectrum.is_cross_section:
        truth = Binned(truth, scale=spectrum.luminosity or 1.0, density=True)
    folded = fold(spectrum, truth, anywhere=True)
    return folded.truth, folded.truth_covariance
