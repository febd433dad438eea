"""Constants, grids and ties, and the pieces of the event prior that have closed forms."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pyhf_neural import UserError
from pyhf_neural.unfold.closure import Gap
from pyhf_neural.unfold.quantities import Regularities, refuse_placeholder
from pyhf_neural.unfold.whole.prior import picked
from pyhf_neural.unfold.whole.shrinkage import Shrinkage


@given(st.integers(0, 1000), st.floats(0.01, 100), st.floats(-50, 50))
@example(0, 1.0, 5e-324)
def test_spreading_and_restoring_gives_the_values_back(seed, step, origin):
    rng = np.random.default_rng(seed)
    x, y = rng.lognormal(0, 1, 2000), rng.normal(0, 1, 2000)
    grid, uneven = origin + step * rng.poisson(5, 2000), rng.choice([-13, -11, 11, 13], 2000)
    values = np.column_stack([x, y, grid, uneven, np.full(2000, origin), 2 * x - y + 1, step * x**2])
    regular = Regularities.from_json(Regularities.find(values, positive=[0]).to_json())
    assert (set(regular.ties), set(regular.levels)) == ({4, 5, 6}, {2, 3, 4})
    spread = regular.spread(values, rng)
    assert all(len(np.unique(column)) == 2000 for column in spread.T)
    np.testing.assert_allclose(regular.restore(spread), values, rtol=1e-6, atol=1e-6)


def test_a_tie_with_one_exception_is_none(rng):
    x = rng.normal(0, 1, 100_000)
    assert not Regularities.find(np.column_stack([x, np.where(np.arange(100_000) == 1, 5, 2 * x)]), []).ties


def test_placeholders_but_not_thresholds_or_counts(rng):
    x = rng.exponential(1, 5000)
    refuse_placeholder(np.maximum(x - 1, 0), "x")
    refuse_placeholder(rng.choice([0, 21], 5000), "flavour")
    with pytest.raises(UserError, match="exactly -999 in 2.0%"):
        refuse_placeholder(np.where(np.arange(5000) % 50, x, -999), "x")


@given(st.integers(0, 1000))
def test_picked_rows_keep_signed_sums(seed):
    weight = np.random.default_rng(seed).lognormal(0, 1, 5000) * np.where(np.arange(5000) < 1000, -1, 1)
    rows, new = picked(weight, 500)
    # Systematic sampling is off by at most one row's weight at each end of a run.
    assert new.sum() == pytest.approx(weight.sum(), abs=2 * abs(weight).sum() / 400)
    assert len(rows) == pytest.approx(500, abs=10)


def test_shrinkage_finds_the_strength_that_maximises_the_evidence():
    """For n unit measurements y of coefficients from N(0, v), the best v is mean(y^2) - 1, if that is positive."""
    y = np.r_[3, -4, 2, 0.5, -0.3, 0.2]
    shrinkage = Shrinkage(np.repeat([0, 1], 3), np.ones(6), np.ones(2), firmness=1e-9)
    theta = shrinkage.solve(np.eye(6), y, np.ones(2), rounds=20).theta
    np.testing.assert_allclose(theta, np.r_[y[:3] * (1 - 1 / np.mean(y[:3] ** 2)), 0, 0, 0], atol=1e-4)


def test_a_gap_fails_when_large_and_significant_or_not_a_number():
    gaps = Gap(0.2, 0.01), Gap(0.2, 0.1), Gap(0.01, 1e-5), Gap(np.nan, np.nan)
    assert [gap.fails(0.05) for gap in gaps] == [True, False, False, True]
