"""Linear algebra on the Hessian, at a cost that is linear in the number of bins.

With the wide parameters first and the per-bin ones after them, the Hessian is

    H = [[A, B'], [B, D]]

and D is block-diagonal. Eliminating the per-bin parameters leaves the Schur complement S = A - B' E, with E = D^-1 B.
Then H^-1 = U S^-1 U' + diag(0, D^-1), with U = [1, -E']' (Nocedal and Wright, Numerical Optimization).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv, dpstrf, dtrtrs

from pyhf_neural.aliases import Array
from pyhf_neural.fitting.blocks import Blocks

# In a Hessian scaled to a unit diagonal, an eigenvalue below FLAT is rounding, and one below -CONCAVE is a real saddle.
FLAT, CONCAVE = 1e-10, 1e-6
# A diagonal entry below this belongs to a parameter that changes nothing. It is far above `rates.TINY` squared.
IDLE = 1e-40
# All eigenvalues of a matrix of FEW rows cost less than splitting it. A scaled pivot above SAFE_PIVOT can't blow up.
FEW, SAFE_PIVOT = 20, 0.05


def eigen(matrices: Array) -> tuple[Array, Array]:
    """Eigenvalues of the matrices scaled to a unit diagonal, and their directions in the parameters' own units."""
    size = abs(np.einsum("...ii->...i", matrices))
    scale = np.where(size > IDLE, size, 1)[..., None] ** -0.5
    scaled = matrices * scale * scale.swapaxes(-1, -2)
    values, vectors = np.linalg.eigh(scaled)
    return values, vectors * scale


def _times(matrices: Array, vectors: Array) -> Array:
    """Each small matrix times its vector."""
    return np.vecdot(matrices, vectors[..., None, :])


def _holding(matrices: Array, free: Array) -> Array:
    """With the rows and columns of parameters that aren't free replaced by those of the identity."""
    if free.all():
        return matrices
    result = matrices * (free[..., None] & free[..., None, :])
    np.einsum("...ii->...i", result)[:] += ~free
    return result


def _cholesky_solve(matrix: Array, right: Array) -> Array | None:
    """None unless the matrix is safely positive."""
    if not len(matrix):
        return right
    factor, solution, failed = dposv(matrix.T, right, 1)
    pivots = factor.diagonal()
    return None if failed or not (pivots * pivots > FLAT * matrix.diagonal()).all() else solution


def _indefinite_solve(matrix: Array, right: Array) -> tuple[Array, Array | None]:
    """A downhill solution for a matrix that is not positive, and a direction of negative curvature if it has one.

    A pivoted Cholesky factorisation eliminates the parameters that are well behaved. Only the few that are left need
    eigenvalues, which count by their size.
    """
    size = abs(matrix.diagonal())
    scale = np.where(size > IDLE, size, 1) ** -0.5
    scaled = matrix * scale * scale[:, None]
    factor, order, rank, _ = dpstrf(scaled, tol=SAFE_PIVOT) if len(matrix) > FEW else (scaled, 1 + size.argsort(), 0, 0)
    good, rest, link = order[:rank] - 1, order[rank:] - 1, factor[:rank, rank:]
    values, vectors = np.linalg.eigh(scaled[rest][:, rest] - link.T @ link)
    directions, solution = np.zeros((len(matrix), len(rest))), np.zeros(len(matrix))
    directions[rest], right = vectors, right * scale
    if rank:
        top = factor[:rank, :rank]
        back = dtrtrs(top, np.column_stack([dtrtrs(top, right[good], trans=1)[0], -link @ vectors]))[0]
        solution[good], directions[good] = back[:, 0], back[:, 1:]
    solution += directions @ (right @ directions / np.maximum(abs(values), FLAT))
    return solution * scale, directions[:, 0] * scale if len(rest) and values[0] < -CONCAVE else None


class Eliminated(NamedTuple):
    """S, E as (fits, per-bin slots, wide), the blocks of D^-1, and D's scaled eigenvalues."""

    schur: Array
    response: Array
    inverse: Array
    eigenvalues: Array


class BlockHessian(NamedTuple):
    """A is `wide`, B is `cross` as (fits, blocks, slots, wide), and D is `local` as (fits, blocks, slots, slots)."""

    blocks: Blocks
    wide: Array
    cross: Array
    local: Array

    def take(self, rows: Array) -> "BlockHessian":
        return BlockHessian(self.blocks, self.wide[rows], self.cross[rows], self.local[rows])

    def diagonal(self) -> Array:
        return self.blocks.join(np.einsum("fii->fi", self.wide), np.einsum("fbii->fbi", self.local))

    def times(self, vectors: Array) -> Array:
        wide, local = self.blocks.split(vectors)
        return self.blocks.join(
            _times(self.wide, wide) + np.einsum("fbsw,fbs->fw", self.cross, local),
            np.einsum("fbsw,fw->fbs", self.cross, wide) + _times(self.local, local),
        )

    def _eliminated(self, free: Array) -> Eliminated:
        free_wide, free_local = self.blocks.split(free)
        if self.blocks.slots == 1:
            # The usual case, in which numpy's matrix routines would be slow: each block is one number.
            local = self.local[..., 0]
            size = np.where(abs(local) > IDLE, abs(local), FLAT)
            values, inverse = np.where(free_local, local / size, 1), (free_local / size)[..., None]
            response = inverse * self.cross
        else:
            values, vectors = eigen(_holding(self.local, free_local))
            vectors = vectors * free_local[..., None]
            inverse = vectors / np.maximum(abs(values), FLAT)[..., None, :] @ vectors.swapaxes(2, 3)
            response = inverse @ self.cross
        response = response.reshape(shape := (len(free), self.blocks.index.size, self.blocks.wide))
        schur = _holding(self.wide - self.cross.reshape(shape).swapaxes(1, 2) @ response, free_wide)
        return Eliminated(schur, response, inverse, values)

    def step(self, gradient: Array, free: Array) -> tuple[Array, dict[int, Array]]:
        """Newton's step in the free parameters and, for fits whose Hessian has one, a direction of negative curvature.

        Where the Hessian is not positive, its eigenvalues count by their size, so that the step still leads downhill.
        """
        schur, response, inverse, _ = self._eliminated(free)
        wide, local = self.blocks.split(gradient)
        right = ((local.reshape(len(wide), 1, -1) @ response)[:, 0] - wide) * free[:, : self.blocks.wide]
        move, saddles = np.empty(right.shape), {}
        for fit, matrix in enumerate(schur):
            if (solution := _cholesky_solve(matrix, right[fit])) is None:
                solution, way = _indefinite_solve(matrix, right[fit])
                if way is not None:
                    saddles[fit] = self.blocks.join(way[None], -response[fit] @ way)[0] * free[fit]
            move[fit] = solution
        own = _times(inverse, local) + (response @ move[..., None]).reshape(local.shape)
        return self.blocks.join(move, -own) * free, saddles

    def covariances(self, free: Array) -> "list[BlockCovariance | None]":
        """Twice the inverse Hessian of the free parameters, for each fit. None where that Hessian is not positive."""
        parts, results = self._eliminated(free), list[BlockCovariance | None]()
        for schur, response, inverse, values, mask in zip(*parts, free[:, : self.blocks.wide], strict=True):
            wide = _cholesky_solve(schur, np.diag(2.0 * mask)) if (values > FLAT).all() else None
            results.append(None if wide is None else BlockCovariance(self.blocks, wide, response * mask, 2 * inverse))
        return results

    def flattest(self, free: Array) -> Array:
        """For the first fit, each parameter's share in the direction of least curvature."""
        schur, response, _, values = (part[0] for part in self._eliminated(free))
        if (values > FLAT).all():
            wide = eigen(schur)[1][:, 0]
            direction = self.blocks.join(wide[None], -response @ wide)[0]
            return abs(direction) * np.sqrt(abs(self.diagonal()[0]) + IDLE) * free[0]
        flat = (values <= FLAT).any(axis=1, keepdims=True) & self.blocks.present
        return self.blocks.join(np.zeros((1, self.blocks.wide)), flat)[0] * free[0]


@dataclass(frozen=True)
class BlockCovariance:
    """The covariance U `wide` U' + `local` of all parameters, which is never written out as one matrix."""

    blocks: Blocks
    wide: Array
    response: Array
    local: Array

    @classmethod
    def independent(cls, blocks: Blocks, widths: Array) -> "BlockCovariance":
        wide, local = (part[0] for part in blocks.split(widths[None] ** 2))
        return cls(blocks, np.diag(wide), np.zeros((local.size, len(wide))), local[..., None] * np.eye(blocks.slots))

    @cached_property
    def variances(self) -> Array:
        local = ((self.response @ self.wide) * self.response).sum(axis=1) + np.einsum("bii->bi", self.local).ravel()
        return self.blocks.join(self.wide.diagonal()[None], local)[0]

    def times(self, vectors: Array) -> Array:
        """The covariance times each of (count, parameters) vectors."""
        wide, local = self.blocks.split(vectors)
        wide = (wide - local.reshape(len(wide), self.blocks.index.size) @ self.response) @ self.wide
        return self.blocks.join(wide, _times(self.local, local) - (wide @ self.response.T).reshape(local.shape))

    def columns(self, indices: Array) -> Array:
        """The covariance of these parameters with all, as (indices, parameters)."""
        units = np.zeros((len(indices), len(self.variances)))
        units[np.arange(len(indices)), indices] = 1
        return self.times(units)

    def of_bins(self, by_wide: Array, by_own: Array) -> Array:
        """The variance of one quantity a bin, given its derivatives (bins, wide) and (bins, slots)."""
        block = self.blocks.block
        response = self.response.reshape(*self.blocks.index.shape, self.blocks.wide)[block]
        reduced = by_wide - np.einsum("bs,bsw->bw", by_own, response)
        return ((reduced @ self.wide) * reduced).sum(axis=1) + (_times(self.local[block], by_own) * by_own).sum(axis=1)
