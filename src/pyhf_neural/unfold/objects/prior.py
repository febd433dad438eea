"""The prior of a per-object model, fitted to histograms of the data's reco objects.

log w = log(share of the process) + f(first) + the sum over the other coordinates x of g(first, x) + h(x).
f carries the spectrum's peaks and edges, and g is coarse. h is as fine as f, and is used where the data demand it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn.functional import grid_sample

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.objects.mixture import fit_shares
from pyhf_neural.unfold.objects.moments import ACROSS, COARSE, FINE, Grid, Moments
from pyhf_neural.unfold.objects.space import Space
from pyhf_neural.unfold.objects.splines import (
    CROSSED_KNOTS,
    KNOTS,
    ROWS,
    Smoothness,
    SplineFit,
    along_one,
    crossed,
    match_counts,
    splines,
)
from pyhf_neural.unfold.prior import Prior
from pyhf_neural.unfold.table import NO_PROCESS, Simulation

# The resolution at which log w is tabulated.
TABLE, CROSSED_TABLE = 1024, 96
# A fine term is fitted when its histogram's chi2 is this many standard deviations too large without it. That is
# little, because the detector hides most of a misfit in the truth, and a needless term stays flat.
DEMAND = 2.0
# The histogram is also tested in merged bins, where a broad misfit stands out better.
MERGED_BINS = (1, 4)
# Six moments further than this from the training's mean, in their spread, call for a remark.
FAR_MOMENTS = 4.0


def mass_is_ambiguous(kind: str, table: Simulation) -> bool:
    """Electrons that pass as jets and true jets of one particle both give massless reco jets. Data can't say which
    they hold, so where there are fakes, the prior's detail near a mass of zero is not to be trusted."""
    return kind == "mass" and not table.passes_truth.all()


@dataclass(frozen=True)
class Term:
    """`table` is its part of log w, as (this axis, the first). `basis` is d log w / d theta in each truth cell."""

    axis: int
    crossed: bool
    table: Array
    basis: Array
    fit: SplineFit


@dataclass(frozen=True)
class PriorGrids:
    """Both levels' coordinates and grids, and the coordinates that the prior depends on.

    `shapes` has, for each training process, the spline coefficients that turn the pooled spectrum into its own.
    """

    truth: Space
    reco: Space
    truth_grid: Grid
    reco_grid: Grid
    axes: list[int]
    shapes: Array

    @classmethod
    def learn(cls, truth: Space, reco: Space, reco_grid: Grid, axes: list[int], table: Simulation) -> Self:
        seen = table[table.passes_reco]
        grid = Grid.learn(points := truth.points(seen.truth))
        count = seen.process.max() + 1
        spectra = np.bincount(seen.process.astype(int) * ROWS + grid.bins(points, 0, ROWS), seen.weight, count * ROWS)
        pooled = np.maximum(spectra.reshape(count, ROWS).sum(axis=0), 0)
        identity = sparse.diags_array(pooled).tocsr()
        fits = [
            match_counts(identity, pooled, np.zeros(ROWS), own, along_one()) for own in spectra.reshape(count, ROWS)
        ]
        return cls(truth, reco, grid, reco_grid, axes, np.array([fit.coefficients for fit in fits]).T)

    def truth_cells(self, points: Array, axis: int, is_crossed: bool) -> Array:
        return (self.truth_grid.cells if is_crossed else self.truth_grid.bins)(points, axis, ROWS)

    def reco_cells(self, points: Array, axis: int, is_crossed: bool) -> Array:
        return self.reco_grid.cells(points, axis, COARSE) if is_crossed else self.reco_grid.bins(points, axis, FINE)

    def log_weight(self, terms: list[Term], points: Tensor) -> Tensor:
        """For truth coordinates, (features, objects, draws)."""
        low, scale = self.truth_grid.low, 2 / (self.truth_grid.high - self.truth_grid.low)
        positions = {axis: (points[axis] - float(low[axis])).mul_(float(scale[axis])).sub_(1) for axis in self.axes}
        total = torch.zeros_like(points[0])
        for term in terms:
            image, where = torch.as_tensor(term.table).to(points), torch.stack([positions[0], positions[term.axis]], -1)
            total += grid_sample(image[None, None], where[None], padding_mode="border", align_corners=False)[0, 0]
        return total

    def tilt(self, terms: list[Term], points: Array) -> Array:
        """w for (objects, features), without the process's share."""
        return np.exp(self.log_weight(terms, torch.from_numpy(points).T[..., None])[:, 0].numpy(), dtype=float)


@dataclass(frozen=True)
class ObjectPrior(Prior):
    """`mixing` is each process's factor, and `vector` what the networks are told about the data set."""

    summary: Moments
    binning: PriorGrids
    table: Simulation
    terms: list[Term]
    mixing: Array
    scale: float
    vector: Array
    chi2: float
    ndf: float

    def log_weight(self, points: Tensor) -> Tensor:
        return self.binning.log_weight(self.terms, points)

    @cached_property
    def weights(self) -> Array:
        return self.table.weight * self.factors(self.table)

    def factors(self, table: Simulation) -> Array:
        share = np.append(self.mixing, 1)[table.process] if len(self.mixing) > 1 else 1
        return self.scale * share * self.binning.tilt(self.terms, self.binning.truth.points(table.truth))

    @property
    def _linear(self) -> list[Term]:
        """Where an axis has a fine term, that answers to the data first, and leaves its crossed term little."""
        fine = {term.axis for term in self.terms if not term.crossed}
        return [term for term in self.terms if not (term.crossed and term.axis in fine)]

    def directions(self, table: Simulation) -> Array:
        points = self.binning.truth.points(table.truth)
        return np.hstack([t.basis[self.binning.truth_cells(points, t.axis, t.crossed)] for t in self._linear])

    def influence(self, reco: Array) -> Array:
        points, per_weight = self.binning.reco.points(reco), self.summary.total / self.summary.squares
        tables = [(per_weight * term.fit.influence).astype(np.float32) for term in self._linear]
        cells = [self.binning.reco_cells(points, term.axis, term.crossed) for term in self._linear]
        return np.hstack([table[cell] for table, cell in zip(tables, cells, strict=True)])

    @property
    def open(self) -> Array:
        return linalg.block_diag(*(term.fit.open for term in self._linear))

    @property
    def concerns(self) -> tuple[str, ...]:
        far = ("The six moments lie far from those of every training process.",)
        return super().concerns + (far if (abs(self.vector) > FAR_MOMENTS).any() else ())


class SplineFitter:
    """One simulation's response, for fitting priors. With `mixed`, each process keeps a response of its own."""

    def __init__(self, binning: PriorGrids, table: Simulation, mixed: int) -> None:
        self.binning, self.table = binning, table
        rows = table.passes_reco & (table.weight != 0)
        self.truth, self.reco = binning.truth.points(table.truth[rows]), binning.reco.points(table.reco[rows])
        self.weight, process = table.weight[rows].astype(float), table.process[rows].astype(np.int32)
        known = bool((process != NO_PROCESS).all())
        self.used = np.bincount(process, minlength=binning.shapes.shape[1]) > 0 if known else slice(None)
        self.group = process * (bool(mixed) and known)
        self.sizes = np.bincount(self.group, self.weight, mixed if known else 1)
        self.responses = [self._response(axis, axis > 0, self.weight) for axis in binning.axes]

    def _response(self, axis: int, is_crossed: bool, weight: Array) -> sparse.csr_array:
        """Weights by (group, reco cell) and truth cell."""
        rows, columns = (COARSE * ACROSS, ROWS * ACROSS) if is_crossed else (FINE, ROWS)
        row = self.group * rows + self.binning.reco_cells(self.reco, axis, is_crossed)
        where = row, self.binning.truth_cells(self.truth, axis, is_crossed)
        return sparse.csr_array((weight, where), (len(self.sizes) * rows, columns))

    def _shares(self, counts: Array) -> Array:
        shares, there = self.sizes / self.sizes.sum(), self.sizes > 0
        if there.sum() > 1:
            templates = np.hstack([response.sum(axis=1).reshape(len(shares), -1) for response in self.responses[1:]])
            shares[there] = fit_shares(np.maximum(templates[there], 0), counts.ravel(), shares[there])
        return shares

    @staticmethod
    def _mixed(response: sparse.csr_array, mixing: Array) -> tuple[sparse.csr_array, Array]:
        """The mixture's response, and the effective number of simulated pairs in each reco cell."""
        sums = response.sum(axis=1).reshape(len(mixing), -1)
        mixed = sparse.kron(mixing[None], sparse.eye_array(sums.shape[1]), format="csr") @ response
        return mixed, np.maximum(mixing @ sums, 0) ** 2 / np.maximum(mixing**2 @ abs(sums), 1e-9)

    def _first(self, response: sparse.csr_array, simulated: Array, counts: Array) -> Term:
        """Data often resemble some training processes, whose shapes then save the spline from following noise."""
        smooth, shapes = along_one(), self.binning.shapes[:, self.used]
        own, both = np.eye(shapes.shape[1]), np.hstack([np.eye(KNOTS), shapes])
        parts = linalg.block_diag(smooth.differences, own), linalg.block_diag(smooth.sharing, own + 0.02)
        basis = smooth.basis @ both
        fit = match_counts(response, simulated, np.zeros(ROWS), counts, Smoothness(basis, *parts, smooth.tolerance))
        return Term(0, False, (splines(KNOTS, TABLE) @ both @ fit.coefficients)[None], basis.astype(np.float32), fit)

    @staticmethod
    def _crossed(axis: int, response: sparse.csr_array, simulated: Array, counts: Array, first: Term) -> Term:
        smooth, offset = crossed(), np.repeat(first.basis @ first.fit.coefficients, ACROSS)
        fit = match_counts(response, simulated, offset, counts, smooth)
        # Normalise at each value of the first coordinate, whose spectrum is already matched.
        reference = gaussian_filter1d(np.maximum(response.sum(axis=0), 0).reshape(ROWS, ACROSS), 2, axis=0) + 1e-9
        filled = reference * np.exp(smooth.basis @ fit.coefficients).reshape(ROWS, ACROSS)
        surface = fit.coefficients.reshape(CROSSED_KNOTS).T @ splines(CROSSED_KNOTS[0], ROWS).T
        table = splines(CROSSED_KNOTS[1], CROSSED_TABLE) @ surface - np.log(filled.sum(1) / reference.sum(1))
        basis = smooth.basis.reshape(ROWS, ACROSS, -1)
        basis = basis - (filled / filled.sum(1, keepdims=True))[:, None] @ basis
        return Term(axis, True, table, basis.reshape(ROWS * ACROSS, -1).astype(np.float32), fit)

    def _histogram(self, axis: int, weight: Array) -> tuple[Array, Array, Array]:
        """Each pair's fine reco bin, and each bin's weight and effective number of pairs."""
        row = self.binning.reco_cells(self.reco, axis, False)
        sums, squares = np.bincount(row, weight, FINE), np.bincount(row, weight**2, FINE)
        return row, sums, np.maximum(sums, 0) ** 2 / (squares + 1e-300)

    def _demands_more(self, axis: int, weight: Array, counts: Array) -> bool:
        _, sums, simulated = self._histogram(axis, weight)
        expected = sums * counts.sum() / sums.sum()
        variance = np.where((expected > 5) & (simulated > 5), expected + expected**2 / (simulated + 1e-300), 0)
        for merged in MERGED_BINS:
            gap, spread = (x.reshape(-1, merged).sum(axis=1) for x in ((counts - expected) * (variance > 0), variance))
            used = spread > 0
            if (gap[used] ** 2 / spread[used]).sum() > used.sum() + DEMAND * np.sqrt(2 * used.sum()):
                return True
        return False

    def _fine(self, axis: int, weight: Array, counts: Array) -> Term:
        row, _, simulated = self._histogram(axis, weight)
        response = sparse.csr_array((weight, (row, self.binning.truth_cells(self.truth, axis, False))), (FINE, ROWS))
        fit = match_counts(response, simulated, np.zeros(ROWS), counts, along_one())
        basis, table = along_one().basis, (splines(KNOTS, TABLE) @ fit.coefficients)[:, None]
        filled = response.sum(axis=0) * np.exp(basis @ fit.coefficients)
        return Term(axis, False, table, (basis - filled @ basis / filled.sum()).astype(np.float32), fit)

    def fit(self, moments: Moments) -> ObjectPrior:
        """Its `vector` is the processes' shares."""
        per_weight, others, tilt = moments.total / moments.squares, self.binning.axes[1:], self.binning.tilt
        spectra, counts = moments.spectra * per_weight, moments.crossed * per_weight
        shares = self._shares(counts)
        mixing = np.divide(shares, self.sizes / self.sizes.sum(), out=np.zeros(len(shares)), where=self.sizes > 0)
        responses = [self._mixed(response, mixing) for response in self.responses]
        terms = [first := self._first(*responses[0], spectra[0])]
        for axis, response, each in zip(others, responses[1:], counts, strict=True):
            terms.append(self._crossed(axis, *response, each, first))
        weight = self.weight * mixing[self.group] * tilt(terms, self.truth)
        for place, axis in enumerate(others, start=1):
            if not mass_is_ambiguous(self.binning.truth.kinds[axis], self.table) and self._demands_more(
                axis, weight, spectra[place]
            ):
                # The coarse term rings around a peak, so it is taken out, and fitted again after the fine one.
                weight /= tilt([terms[place]], self.truth)
                terms.append(fine := self._fine(axis, weight, spectra[place]))
                response = self._response(axis, True, self.weight * tilt([fine], self.truth))
                terms[place] = self._crossed(axis, *self._mixed(response, mixing), counts[place - 1], first)
                weight *= tilt([fine, terms[place]], self.truth)
        prior = ObjectPrior(
            moments, self.binning, self.table, terms, mixing, moments.total / weight.sum(), shares, 0, 0
        )
        fits = [term.fit for term in prior._linear]
        return replace(prior, chi2=sum(fit.chi2 for fit in fits), ndf=sum(fit.ndf for fit in fits))
