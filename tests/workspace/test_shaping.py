import numpy as np
from cabinetry.smooth import smooth_353qh_twice
from hypothesis import given, settings
from hypothesis import strategies as st

from pyhf_neural.workspace.shaping import principal_shifts, smoothed


# Few distinct values make the flat peaks that the method treats specially.
@settings(max_examples=300)
@given(st.lists(st.sampled_from([0.1, 0.9, 1.0, 1.1, 1.25, 3.0]), min_size=3, max_size=14))
def test_smoothing_is_cabinetrys(ratios):
    nominal = np.geomspace(1000, 5, len(ratios))
    varied, right = nominal * ratios, nominal * smooth_353qh_twice(np.array(ratios))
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
