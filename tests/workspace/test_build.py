import hist
import pytest

import pyhf_neural as pn

X, Y = hist.axis.Regular(2, 0, 2, name="x"), hist.axis.Regular(2, 0, 2, name="y")


def ones(*axes):
    histogram = hist.Hist(*axes, storage="weight")
    histogram.view().value = histogram.view().variance = 1
    return histogram


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([X], [hist.axis.Variable([0, 1.5, 2], name="x")]),
        ([hist.axis.StrCategory(["e", "mu"])], [hist.axis.StrCategory(["mu", "e"])]),
        ([X, Y], [Y, X]),
        ([X, Y], [hist.axis.Regular(4, 0, 2, name="x")]),
    ],
    ids=["edges", "categories", "swapped", "flattened"],
)
def test_histograms_are_never_joined_by_position(first, second):
    one, other = ones(*first), ones(*second)
    for samples, data in (({"s": one, "b": other}, None), ({"s": one, "b": one}, {"SR": other})):
        with pytest.raises(pn.UserError, match="have different bins"):
            pn.build_workspace({"SR": samples}, normfactors={"s": "mu"}, data=data)


def test_the_same_edges_in_another_form():
    samples = {"s": ones(hist.axis.Regular(3, 0, 1)), "b": ones(hist.axis.Variable([0, 0.33333334, 0.6666667, 1]))}
    assert pn.build_workspace({"SR": samples}, normfactors={"s": "mu"}).observations == {"SR": [2, 2, 2]}


def test_a_region_without_data_is_not_observed():
    workspace = pn.build_workspace({"SR": {"s": ones(X), "b": ones(X)}}, normfactors={"s": "mu"})
    assert pn.Inference(workspace).significance().observed is None


def test_one_name_for_a_normfactor_and_a_systematic():
    with pytest.raises(pn.UserError, match="both a normfactor and a systematic"):
        pn.build_workspace({"SR": {"s": ones(X)}}, normfactors={"s": "mu"}, normsys={"s": {"mu": (0.9, 1.1)}})
