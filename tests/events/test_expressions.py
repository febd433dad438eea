import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyhf_neural import UserError
from pyhf_neural.events.expressions import branches, evaluate

COLUMNS = {
    "n": np.array([1, 2, 3], dtype="u1"),
    "flag": np.array([True, False, True]),
    "tau": np.array([5.0, 6.0, 7.0]),
    "Jet.PT": ak.Array([[50.0, 20.0], [], [35.0]]),
}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n / 2", [0.5, 1, 1.5]),
        ("n - 2", [-1, 0, 1]),
        ("flag && n > 1 || !flag", [0, 1, 1]),
        ("flag + flag", [2, 0, 2]),
        ("tau * (n >= 2) + cos(pi)", [-1, 5, 6]),
        ("Jet.PT[0]", [50, np.nan, 35]),
        ("Jet.PT[1] > 10", [1, 0, 0]),
        ("Sum$(Jet.PT > 30 * n)", [1, 0, 0]),
        ("Length$(Jet.PT) + max(n, 2)", [4, 2, 4]),
        ("Max$(Jet.PT)", [50, 0, 35]),
        ("n * 9**(9**9)", [np.inf] * 3),
    ],
)
def test_root_semantics(text, values):
    np.testing.assert_array_equal(evaluate(text, COLUMNS), values)


@given(
    st.recursive(
        st.sampled_from(["tau", "2.5", "3"]),
        lambda s: st.tuples(s, st.sampled_from("+-*"), s).map(lambda t: "({} {} {})".format(*t)),
    )
)
def test_arithmetic_matches_python(text):
    np.testing.assert_allclose(evaluate(text, COLUMNS), eval(text, {"tau": COLUMNS["tau"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "Cannot parse"),
        ("n.__class__", "Unknown branch"),
        ("exec(n)", "exec"),
        ("20 < tau < 50", "chains comparisons"),
        ("Jet.pt[0]", "Did you mean 'Jet.PT'"),
        ("-" * 500 + "n", "nested|parse"),
        ("n + " * 5000 + "n", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        branches(text, COLUMNS, "the test")
