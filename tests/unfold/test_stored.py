"""Unfolders of format version 2 keep giving the results that they gave when they were stored."""

import json

import awkward as ak
import numpy as np
import pytest
from helpers import ROOT

import pyhf_neural as pn

FIXTURES = ROOT / "tests/fixtures/v2"


@pytest.mark.parametrize("name", ["unfolder_objects", "unfolder_events"])
def test_stored_unfolder_gives_the_same_draws(name):
    stored = json.loads((FIXTURES / f"{name}_expected.json").read_text())
    found = pn.Unfolder.load(FIXTURES / f"{name}.safetensors").unfold(stored["inputs"], draws=4)
    assert list(found) == list(stored["results"])
    for column, values in stored["results"].items():
        # Single-precision sums differ between processors, and the prior's fit carries that into the weights.
        np.testing.assert_allclose(ak.ravel(found[column]), ak.ravel(values), rtol=2e-2, atol=2e-2, err_msg=column)
