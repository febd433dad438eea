"""The truth-level prior of a data set, found from its reco moments.

The training pairs are reweighted by a smooth function of truth until their reco moments match the data's:
log w = f(first) + sum over the other open coordinates of g(first, other), with penalised B-splines.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.interpolate import BSpline
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn.functional import grid_sample

from pyhf_neural.aliases import Array
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.unfold.mixture import fit_shares
from pyhf_neural.unfold.moments import ACROSS, COARSE, FINE, Grid, Moments

ROWS = 192
KNOTS, CROSSED_KNOTS = 64, (14, 14)
TABLE, CROSSED_TABLE = 1024, 96
LIMIT = 25.0
LOCALITY, POOLING = 1.0, 0.002
WEAKEST, STRONGEST = 0.3, 1e5
# A prior on each strength: a feature must stand out from the noise before its penalty relaxes.
RELUCTANCE = 0.15

_SPARSE = ("data", "indices", "indptr")


@cache
def _splines(count: int, points: int) -> Array:
    """Cubic B-splines at the centres of equal bins."""
    knots = np.arange(-3, count + 1) / (count - 3)
    return BSpline.design_matrix((np.arange(points) + 0.5) / points, knots, 3).toarray()


class Smoothness(NamedTuple):
    """A basis, the differences of its coefficients to penalise, and which of those share a strength."""

    basis: Array
    differences: Array
    sharing: Array
    tolerance: float


@cache
def _along_first() -> Smoothness:
    # Neighbours share a strength, so a peak may be sharp while the rest stays smooth.
    position = np.arange(KNOTS - 2)
    sharing = np.exp(-0.5 * ((position[:, None] - position) / LOCALITY) ** 2) + POOLING / KNOTS
    return Smoothness(_splines(KNOTS, ROWS), np.diff(np.eye(KNOTS), 2, axis=0), sharing, 0.02)


@cache
def _crossed() -> Smoothness:
    rows, columns = (np.eye(count) for count in CROSSED_KNOTS)
    groups = [
        np.kron(rows.mean(0, keepdims=True), np.diff(columns, axis=0)),
        np.kron(np.diff(rows, axis=0), np.diff(columns, axis=0)),
    ]
    basis = np.kron(_splines(len(rows), ROWS), _splines(len(columns), ACROSS))
    return Smoothness(basis, np.vstack(groups), linalg.block_diag(*(np.ones((len(g), len(g))) for g in groups)), 0.5)


class Match(NamedTuple):
    coefficients: Array
    covariance: Array
    chi2: float
    ndf: float


def _match(response: sparse.csr_array, simulated: Array, offset: Array, counts: Array, smooth: Smoothness) -> Match:
    """Maximise the penalised Poisson likelihood of `counts`, and with it the evidence for the penalties' strengths."""
    used = simulated > 1e-6
    response, simulated, counts = response[used], simulated[used], np.maximum(counts[used], 0)
    basis, differences, sharing, _ = smooth
    offset = offset + np.log(max(counts.sum(), 1e-9) / (response @ np.exp(offset)).sum())
    theta, strength = np.zeros(basis.shape[1]), np.full(len(differences), 20.0)

    def predict(theta: Array) -> tuple[Array, Array]:
        weights = np.exp(np.clip(offset + basis @ theta, -LIMIT, LIMIT))
        return weights, np.maximum(response @ weights, 1e-12)

    weights, expected = predict(theta)
    for iteration in range(40):
        penalty = differences.T @ (strength[:, None] * differences) + 0.01 * np.eye(len(theta))
        # A cell counts for less where the simulation has fewer entries than the data.
        trust = 1 / (1 + expected / simulated)
        jacobian = response @ (weights[:, None] * basis)
        fisher = jacobian.T @ ((trust / expected)[:, None] * jacobian)
        covariance = np.linalg.inv(fisher + penalty)
        gradient = jacobian.T @ (trust * (counts / expected - 1)) - penalty @ theta
        step = covariance @ gradient
        for size in 0.5 ** np.arange(20):
            trial = theta + size * step
            weights, new = predict(trial)
            gain = trust @ (counts * np.log(new / expected) - new + expected)
            if gain >= (trial @ penalty @ trial - theta @ penalty @ theta) / 2:
                break
        theta, expected = trial, new
        if iteration > 3 and gradient @ step < smooth.tolerance:
            break
        # Fellner and Schall's update: each strength is its share of the degrees of freedom over its square.
        freedom = strength * ((differences @ (np.linalg.inv(penalty) - covariance)) * differences).sum(1)
        strength = np.clip(
            (sharing @ freedom + RELUCTANCE) / (sharing @ (differences @ theta) ** 2 + 1e-6), WEAKEST, STRONGEST
        )
    filled = expected > 5
    chi2 = (trust * (counts - expected) ** 2 / expected)[filled].sum()
    return Match(theta, covariance, chi2, max(filled.sum() - (covariance * fisher).sum(), 1))


@dataclass(frozen=True)
class Prior:
    """`tables` hold log w: one row of the first coordinate, then it against each of the other `axes`.

    `shares` is the mixture of processes that w reweights. `modes` are the one-sigma changes of log w
    along the first coordinate that the data leave open.
    """

    grid: Grid
    axes: list[int]
    shares: Array
    tables: list[Array]
    modes: Array
    chi2: float
    ndf: float

    def log_weight(self, points: Tensor) -> Tensor:
        """For truth coordinates, (features, objects, draws)."""
        low, scale = self.grid.low, 2 / (self.grid.high - self.grid.low)
        positions = [(points[axis] - float(low[axis])).mul_(float(scale[axis])).sub_(1) for axis in self.axes]
        total = torch.zeros_like(points[0])
        for position, table in zip(positions, self.tables, strict=True):
            image, where = torch.as_tensor(table).to(points), torch.stack([positions[0], position], dim=-1)
            total += grid_sample(image[None, None], where[None], padding_mode="border", align_corners=False)[0, 0]
        return total


@dataclass(frozen=True)
class PriorFitter:
    """For each of a Moments' histograms, the training pairs' weights by (group, reco cell) and truth cell.

    There is one group per process where their responses differ, and else one for all. `shares` are their sizes.
    `shapes` has, for each training process, the spline coefficients that turn the pooled spectrum into its own.
    """

    grid: Grid
    axes: list[int]
    shares: Array
    shapes: Array
    responses: list[sparse.csr_array]

    @classmethod
    def learn(
        cls, truth: Array, reco: Array, weight: Array, process: Array, mixed: bool, reco_grid: Grid, axes: list[int]
    ) -> Self:
        group = process * mixed
        grid, sizes = Grid.learn(truth), np.bincount(group, weight)
        columns = [grid.bins(truth, 0, ROWS), *(grid.cells(truth, axis, ROWS) for axis in axes[1:])]
        responses = []
        for index, (row, column) in enumerate(zip(reco_grid.reco_cells(reco, axes), columns, strict=True)):
            rows, cells = (COARSE * ACROSS, ROWS * ACROSS) if index else (FINE, ROWS)
            table = sparse.csr_array(
                (weight.astype(float), (group.astype(int) * rows + row, column)), (len(sizes) * rows, cells)
            )
            responses.append(table)
        spectra = np.bincount(process.astype(int) * ROWS + columns[0], weight, (process.max() + 1) * ROWS).reshape(
            -1, ROWS
        )
        pooled = np.maximum(spectra.sum(axis=0), 0)
        with one_blas_thread():
            fits = [
                _match(sparse.diags_array(pooled).tocsr(), pooled, np.zeros(ROWS), each, _along_first())
                for each in spectra
            ]
        return cls(grid, axes, sizes / sizes.sum(), np.array([fit.coefficients for fit in fits]).T, responses)

    def arrays(self) -> dict[str, Array]:
        stored = {"low": self.grid.low, "high": self.grid.high, "shares": self.shares, "shapes": self.shapes}
        for index, response in enumerate(self.responses):
            stored |= {f"{index}.{name}": np.asarray(getattr(response, name)) for name in (*_SPARSE, "shape")}
        return stored

    @classmethod
    def from_arrays(cls, stored: dict[str, Array], axes: list[int]) -> Self:
        parts = [
            (tuple(stored[f"{i}.{name}"] for name in _SPARSE), tuple(stored[f"{i}.shape"])) for i in range(len(axes))
        ]
        return cls(
            Grid(stored["low"], stored["high"]),
            axes,
            stored["shares"],
            stored["shapes"],
            [sparse.csr_array(*part) for part in parts],
        )

    def fit(self, moments: Moments) -> Prior:
        with one_blas_thread():
            return self._fit(moments)

    def _mixed(self, response: sparse.csr_array, shares: Array) -> tuple[sparse.csr_array, Array]:
        """The mixture's response, and the effective number of simulated pairs in each reco cell."""
        factors, sums = shares / self.shares, response.sum(axis=1).reshape(len(shares), -1)
        mixed = sparse.kron(factors[None], sparse.eye_array(sums.shape[1]), format="csr") @ response
        return mixed, np.maximum(factors @ sums, 0) ** 2 / np.maximum(factors**2 @ abs(sums), 1e-9)

    def _first(self, response: sparse.csr_array, simulated: Array, counts: Array) -> Match:
        """Data often resemble some training processes, whose shapes then save the spline from following noise."""
        smooth, own = _along_first(), np.eye(self.shapes.shape[1])
        mixing = np.hstack([np.eye(KNOTS), self.shapes])
        parts = linalg.block_diag(smooth.differences, own), linalg.block_diag(smooth.sharing, own + 0.02)
        match = _match(
            response, simulated, np.zeros(ROWS), counts, Smoothness(smooth.basis @ mixing, *parts, smooth.tolerance)
        )
        return match._replace(coefficients=mixing @ match.coefficients, covariance=mixing @ match.covariance @ mixing.T)

    def _fit(self, moments: Moments) -> Prior:
        per_weight, shares = moments.powers[0] / moments.sizes[1], self.shares
        if len(shares) > 1:
            templates = np.hstack([response.sum(axis=1).reshape(len(shares), -1) for response in self.responses[1:]])
            shares = fit_shares(np.maximum(templates, 0), moments.crossed.ravel() * per_weight, shares)
        responses = [self._mixed(response, shares) for response in self.responses]
        first = self._first(*responses[0], moments.spectrum * per_weight)
        tables, matches = [(_splines(KNOTS, TABLE) @ first.coefficients)[None]], [first]
        offset = np.repeat(_along_first().basis @ first.coefficients, ACROSS)
        for (response, simulated), counts in zip(responses[1:], moments.crossed, strict=True):
            match = _match(response, simulated, offset, counts * per_weight, _crossed())
            # Normalise at each value of the first coordinate, whose spectrum is already matched.
            reference = gaussian_filter1d(np.maximum(response.sum(axis=0), 0).reshape(ROWS, ACROSS), 2, axis=0) + 1e-9
            factor = np.exp(_crossed().basis @ match.coefficients).reshape(ROWS, ACROSS)
            norm = np.log((reference * factor).sum(1) / reference.sum(1))
            surface = match.coefficients.reshape(CROSSED_KNOTS).T @ _splines(CROSSED_KNOTS[0], ROWS).T
            tables.append(_splines(CROSSED_KNOTS[1], CROSSED_TABLE) @ surface - norm)
            matches.append(match)
        modes = _splines(KNOTS, TABLE) @ np.linalg.cholesky((first.covariance + first.covariance.T) / 2)
        chi2, ndf = sum(match.chi2 for match in matches), sum(match.ndf for match in matches)
        return Prior(self.grid, self.axes, shares, [table.astype(np.float32) for table in tables], modes, chi2, ndf)
