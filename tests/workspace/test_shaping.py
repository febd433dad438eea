import numpy as np
from cabinetry.smooth import smooth_353qh_twice
from hypothesis import given, settings
from hypothesis import strategies as st

from pyhf_neural.workspace.shaping import principal_shifts, smoothed


# The method jumps where two values are equal, so exact ties would be decided by rounding. Random ratios have none.
@settings(max_examples=300)
@given(st.integers(3, 20), st.integers(0, 10**6))
def test_smoothing_is_cabinetrys(bins, seed):
    ratios = np.random.default_rng(seed).lognormal(0, 0.7, bins)
    nominal = np.geomspace(1000, 5, len(ratios))
    varied = nominal * ratios
    right = nominal * smooth_353qh_twice(varied / nominal)
    np.testing.assert_allclose(smoothed(nominal, varied), right * varied.sum() / right.sum(), rtol=1e-9, atol=1e-9)


def test_an_empty_bin_is_left_out_of_the_smoothing():
    nominal = np.array([40, 30, 0, 20, 10.0])
    np.testing.assert_allclose(smoothed(nominal, 1.1 * nominal + [0, 0, 2, 0, 0]), [44, 33, 2, 22, 11])


def test_a_small_signal_keeps_its_variance_beside_a_large_background(rng):
    nominals = [np.full(3, 1e6), np.full(3, 1e-3)]
    deviations = [np.outer(rng.normal(size=50), 0.1 * nominals[0]), rng.normal(size=(50, 3)) * 1e-6]
    for shifts, deviation in zip(principal_shifts(nominals, deviations), deviations, strict=True):
        assert len(shifts) == 4
        np.testing.assert_allclose(shifts.T @ shifts, deviation.T @ deviation, rtol=1e-6)
