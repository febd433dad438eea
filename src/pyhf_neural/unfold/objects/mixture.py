"""Training processes whose detector response differs, and the mixture of them that describes a data set.

Electrons that pass as jets, or neutrinos in b jets, make the response depend on more than the features. The
networks are then conditioned on each process's share, and the shares are fitted to the data's moments.
"""

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.unfold.objects.moments import ACROSS

CONCENTRATION = 2.0
PSEUDO_COUNTS = 30.0


def responses_differ(quantities: list[tuple[Array, Array, Array, Array]]) -> bool:
    """Whether any quantity's mean depends on the process within cells. Each is (values, cell, process, weight)."""
    for values, cell, process, weight in quantities:
        shape = (cell.max() + 1, process.max() + 1)
        index, mean = (
            cell * shape[1] + process,
            np.bincount(cell, weight * values) / np.maximum(np.bincount(cell, weight), 1e-9),
        )
        gap = values - mean[cell]
        spread = np.bincount(cell, gap**2) / np.maximum(np.bincount(cell), 1)
        sums, variances, counts = (
            np.bincount(index, each, np.prod(shape)).reshape(shape)
            for each in (weight * gap, weight**2 * spread[cell], None)
        )
        used = (counts > 50) & (variances > 0)
        ndf = used.sum() - used.any(axis=1).sum()
        if ndf > 0 and (sums[used] ** 2 / variances[used]).sum() > 1.3 * ndf + 5 * np.sqrt(2 * ndf):
            return True
    return False


def training_shares(process: Array, shares: Array, seed: int) -> Array:
    """A random mixture for each pair, such that the pairs with any one mixture are a sample of that mixture.

    The Dirichlet distribution is conjugate to the choice of process, so this takes no weights.
    """
    draws = np.random.default_rng(seed).gamma(CONCENTRATION * shares + np.eye(len(shares))[process])
    return draws / draws.sum(axis=1, keepdims=True)


def fit_shares(templates: Array, counts: Array, shares: Array) -> Array:
    """Each process's share, by expectation-maximisation. `templates` has each one's crossed moments.

    Every bin of the first coordinate has a free normalisation, since the prior's own fit shapes that spectrum.
    """
    pooled = templates.sum(axis=0)
    templates = (templates / shares[:, None] + 1e-3 * pooled + 1e-9).reshape(len(shares), -1, ACROSS)
    counts, totals, found = np.maximum(counts, 0).reshape(-1, ACROSS), templates.sum(axis=2), shares
    for _ in range(500):
        observed = found * np.tensordot(templates, counts / np.tensordot(found, templates, 1), 2)
        expected = totals @ (counts.sum(axis=1) / (found @ totals))
        found = (observed + PSEUDO_COUNTS * shares) / (expected + PSEUDO_COUNTS)
        found /= found.sum()
    return found
