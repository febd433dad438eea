"""Truth-level predictions, as events or as histograms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hist
import numpy as np
import uproot

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.errors import UserError, optional, reading, unknown
from pyhf_neural.events.histograms import variances, yields
from pyhf_neural.results.observable import Axis, Observable

# YODA files keep seven digits of an edge.
EDGE_TOLERANCE = 2e-6


@dataclass(frozen=True)
class Prediction:
    """A truth-level sample, with its own uncertainties.

    Parameters
    ----------
    truth
        Events, whose weights add up to the expected number of events. Or a histogram, a dict of histograms by the
        names of the spectra, or `Binned`. A histogram has the published bins, finer ones that add up to them, or
        `Spectrum.truth_axis`. It is in the units of the spectrum that it is compared with.
    normfactor
        The name of a free parameter that scales it in a fit, or several names.
    normsys
        Uncertainties of its rate, as ``{name: (down, up)}``.
    variations
        By name, the varied sample in any of the forms of `truth`, or a pair ``(down, up)``.

    Examples
    --------
    >>> import hist, pyhf_neural as pn
    >>> theory = hist.Hist.new.Var([20, 50, 90]).Weight().fill([30, 35, 60], weight=100)
    >>> pn.Prediction(theory, normfactor="mu", normsys={"scale": (0.94, 1.05)}).truth.values()
    array([200., 100.])
    """

    truth: Any
    normfactor: str | list[str] | None = None
    normsys: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    variations: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Binned:
    """Histograms that don't hold numbers of events, such as cross-sections.

    Parameters
    ----------
    histograms
        A histogram, or a dict of them by the names of the spectra.
    scale
        What turns their contents into events: the luminosity, for a cross-section.
    density
        Whether the contents are divided by the bins' widths.

    Examples
    --------
    >>> import hist, pyhf_neural as pn
    >>> picobarn = hist.Hist.new.Var([20, 50, 90]).Weight().fill([30, 60], weight=0.5)
    >>> prediction = pn.Prediction(pn.Binned(picobarn, scale=140_000), normfactor="mu")
    """

    histograms: Any
    scale: float = 1.0
    density: bool = False

    def by_spectrum(self, names: Sequence[str]) -> dict[str, Any]:
        if not isinstance(self.histograms, Mapping):
            if len(names) > 1:
                raise UserError(f"Give a histogram for each of {', '.join(names)}, in a dict, or give events.")
            return {names[0]: self.histograms}
        for name in self.histograms.keys() - set(names):
            raise unknown("spectrum", name, names)
        return dict(self.histograms)

    def in_bins(self, histogram: Any, observable: Observable) -> tuple[Array, Array]:
        """The numbers of events in an observable's bins, and their variances."""
        if len(histogram.axes) != len(observable.axes):
            raise UserError(f"The histogram has {len(histogram.axes)} axes, and the spectrum {len(observable.axes)}.")
        edges = [_edges(axis) for axis in histogram.axes]
        shape = [len(each) - 1 for each in edges]
        values, squares = yields(histogram).reshape(shape), variances(histogram).reshape(shape)
        if self.density:
            volumes = Observable([Axis("", each) for each in edges]).volumes.reshape(shape)
            values, squares = values * volumes, squares * volumes**2
        elif any(axis.overflow for axis in observable.axes):
            values, squares, edges = _with_overflow(histogram)
        for own, axis in zip(edges, observable.axes, strict=True):
            joining = _joining(own, axis)
            # Each step contracts the first axis and appends the new one, so the order is kept.
            values, squares = (np.tensordot(part, joining, axes=(0, 1)) for part in (values, squares))
        return self.scale * values.ravel(), self.scale**2 * squares.ravel()


def is_binned(truth: Any) -> bool:
    if isinstance(truth, Mapping):
        return bool(truth) and all(map(is_binned, truth.values()))
    return isinstance(truth, Binned) or (hasattr(truth, "axes") and hasattr(truth, "variances"))


def _edges(axis: Any) -> Array:
    """Through UHI, which promises only that an axis is a sequence of (low, high)."""
    return np.array([axis[0][0], *(high for _, high in axis)], dtype=float)


def _with_overflow(histogram: Any) -> tuple[Array, Array, list[Array]]:
    full = hist.Hist(histogram.to_boost() if hasattr(histogram, "to_boost") else histogram)
    kept = tuple(slice(int(axis.traits.underflow), None) for axis in full.axes)
    edges = [np.append(axis.edges, [np.inf] * axis.traits.overflow) for axis in full.axes]
    values, squares = full.values(flow=True)[kept], full.variances(flow=True)[kept]
    return yields(values).reshape(values.shape), yields(squares).reshape(values.shape), edges


def _joining(edges: Array, axis: Axis) -> Array:
    """(the axis' bins, the histogram's bins)."""
    matches = abs(edges - axis.edges[:, None]) <= EDGE_TOLERANCE * np.maximum(abs(axis.edges), 1e-6)[:, None]
    if not matches.any(axis=1).all():
        missing = axis.edges[np.argmin(matches.any(axis=1))]
        raise UserError(
            f"The histogram has no edge at {missing:g}, so its bins are too coarse or others than those of "
            f"'{axis.expression}'. Fill it in the spectrum's bins, or give events."
        )
    return (axis.bin_of((edges[1:] + edges[:-1]) / 2) == np.arange(axis.size)[:, None]).astype(float)


def read_histogram(path: PathLike, name: str) -> hist.Hist:
    """Read a histogram from a ROOT or a YODA file, with its contents as they are stored.

    Parameters
    ----------
    path
        A ROOT file, or one that ends in ``.yoda`` or ``.yoda.gz``. YODA needs the ``yoda`` extra.
    name
        The histogram's name in the file. Of YODA's types, histograms and estimates in one and two dimensions are
        read. Rivet's histograms hold a cross-section per bin, and its estimates are divided by the bins' widths.

    Returns
    -------
    hist.Hist
        With the statistical variances.

    Examples
    --------
    >>> import hist, uproot, pyhf_neural as pn
    >>> with uproot.recreate("theory.root") as file:
    ...     file["pt"] = hist.Hist.new.Var([20, 50, 90]).Weight().fill([30, 60], weight=0.5)
    >>> pn.read_histogram("theory.root", "pt").values()
    array([0.5, 0.5])
    """
    with reading(path):
        if Path(path).name.endswith((".yoda", ".yoda.gz")):
            objects = optional("babyyoda", "yoda").read_grogu(str(path))
            if name not in objects:
                raise unknown("histogram", name, objects, str(path))
            return _from_yoda(objects[name])
        with uproot.open(Path(path)) as file:
            if name not in (known := file.keys(cycle=False, filter_classname=["TH1*", "TH2*"])):
                raise unknown("histogram", name, known, str(path))
            stored = file[name]
            axes = [hist.axis.Variable(axis.edges()) for axis in stored.axes]
            return _histogram(axes, stored.values(flow=True), stored.variances(flow=True))


def _histogram(axes: list[Any], values: Array, squares: Array) -> hist.Hist:
    histogram = hist.Hist(*axes, storage=hist.storage.Weight())
    histogram[...] = np.stack([values, squares], axis=-1)
    return histogram


def _from_yoda(stored: Any) -> hist.Hist:
    kind = stored.type()
    if kind not in {"Histo1D", "Histo2D", "Estimate1D", "Estimate2D"}:
        raise UserError(f"'{stored.path()}' is a {kind}. Give a histogram or an estimate.")
    axes = [hist.axis.Variable(each) for each in [stored.xEdges(), *([stored.yEdges()] if "2D" in kind else [])]]
    if kind == "Histo2D":
        return _histogram(axes, stored.values(), stored.variances())
    if kind == "Histo1D":
        bins = [stored.underflow(), *stored.bins(), stored.overflow()]
        return _histogram(axes, np.array([each.sumW() for each in bins]), np.array([each.sumW2() for each in bins]))
    if len(stored.d_error_labels) > 1:
        raise UserError(
            f"'{stored.path()}' has several uncertainties, whose correlations YODA doesn't record. Keep only the "
            "statistical one, and give the others as variations."
        )
    # YODA lists the flow bins too, with the first axis fastest. It writes NaN for what was never filled.
    table = np.array([(each.d_value, np.nansum(np.square(each.d_errors_up))) for each in stored.d_bins])
    inner = table.reshape(*(axis.extent for axis in axes[::-1]), 2)[(slice(1, -1),) * len(axes)]
    return _histogram(axes, inner[..., 0].T, inner[..., 1].T)
