"""No result holds blinded data, or calls made-up data observed."""

import json

import numpy as np
import pyhf
import pytest
import toys
from fitting.examples import counting, deviance, modifier, normsys, sample, workspace
from helpers import ROOT
from pytest import approx  # noqa: PT013
from scipy.stats import chi2

import pyhf_neural as pn

COMMANDS = [
    "fit",
    "scan",
    "intervals",
    "cls",
    "limit",
    "significance",
    "ranking",
    "impacts",
    "global-impacts",
    "yields",
]


def search(observed=123.0, region="SR", stat=("stat_CR", "stat_SR")):
    top = [modifier("norm", "normfactor"), normsys("rate", 0.1)]
    signal = sample("signal", [60, 5], modifier("mu", "normfactor"))
    return workspace(
        {
            "CR": ([1300, 500], sample("top", [1000, 500], *top, modifier(stat[0], "staterror", [50, 40]))),
            region: ([observed] * 2, signal, sample("top", [100, 30], *top, modifier(stat[1], "staterror", [5, 3]))),
        }
    )


@pytest.mark.parametrize("command", [*COMMANDS, "asimov", "toys"])
def test_blinded_data_reach_no_output(command, rng, tmp_path, cli):
    spec, outputs = toys.workspace(rng), []
    for index, secret in enumerate((123456.0, 7.0)):
        spec["observations"][0]["data"] = [secret] * 3
        (tmp_path / "w.json").write_text(json.dumps(spec))
        options = ["--count", 5] * (command == "toys") + ["--plots", tmp_path / str(index)] * (command == "limit")
        printed = cli(command, tmp_path / "w.json", "--blind", "channel_2", "-o", tmp_path / "result.json", *options)
        plots = [path.read_bytes() for path in sorted(tmp_path.glob(f"{index}/*"))]
        outputs.append((printed, (tmp_path / "result.json").read_text(), plots))
    assert outputs[0] == outputs[1]
    if command in COMMANDS:
        result = json.loads(outputs[0][1])
        assert (result["kind"], result.get("observed"), result.get("injected")) == ("expected", None, None)
        assert "expected" in printed
        assert "observed" not in printed


def test_the_expectation_comes_from_the_visible_channels():
    channels = {
        "CR": ([1200], sample("top", [1000], modifier("norm", "normfactor"))),
        "SR": (
            [0],
            sample("s", [60], modifier("mu", "normfactor")),
            sample("top", [100], modifier("norm", "normfactor")),
        ),
    }
    inference = pn.Inference(workspace(channels), blind="SR")
    assert inference.workspace.observations["SR"] == approx([60 + 120])
    assert inference.yields().channels["SR"]["data"] is None
    # The expected limit is that of background-like data: the made-up signal must not raise the background.
    channels["SR"] = ([120], *channels["SR"][1:])
    assert inference.limit().expected == approx(pn.Inference(workspace(channels)).limit().expected, rel=1e-5)
    assert inference.limit(toys=400).observed is None


@pytest.mark.parametrize("region", ["A_first", "Z_last"])
def test_a_staterror_across_a_blinded_and_a_visible_channel(region):
    apart, across = (
        pn.Inference(search(region=region, stat=names), blind=[region]) for names in (("a", "b"), ("a", "a"))
    )
    assert across.workspace.observations[region] == approx(apart.workspace.observations[region])
    assert across.limit().expected == approx(apart.limit().expected)


def test_blinded_bins_are_not_degrees_of_freedom():
    spec = counting([5] * 20, [50] * 20, [0] * 20)
    spec["channels"].append({"name": "CR", "samples": [sample("background", [100] * 3)]})
    spec["observations"].append({"name": "CR", "data": (data := [125, 75, 110])})
    right = deviance(np.array(data), 100).sum()
    assert pn.fit(spec, blind=["SR"]).goodness_of_fit == approx({"chi2": right, "ndf": 3, "p_value": chi2.sf(right, 3)})


def test_a_stored_workspace_stays_blind(tmp_path, cli):
    blind = pn.Inference(search(), blind=["SR"])
    pn.save_workspace(tmp_path / "w.json", blind.workspace)
    assert "observed" not in cli("significance", tmp_path / "w.json")
    stored = pyhf.Workspace(json.loads((tmp_path / "w.json").read_text()))
    # Stock pyhf takes the marked file, and its tools keep the mark.
    assert stored.model().config.par_names == blind.parameter_names
    other = pyhf.Workspace(counting(1, 9, 9)).rename(channels={"SR": "other"})
    combined = pyhf.Workspace.combine(stored.rename(channels={"SR": "renamed"}), other, join="outer")
    assert pn.made_up(combined) == {"renamed": "blind"}
    assert pn.made_up(stored.prune(channels=["SR"])) == {}
    again = pn.Inference(stored)
    assert (again.blind, again.significance().observed) == (["SR"], None)
    assert again.limit().expected == approx(blind.limit().expected)


def test_real_data_lift_the_mark():
    marked = dict(pn.Inference(search(), blind=["SR"]).workspace)
    unblinded = pn.Inference(marked | {"observations": search(150)["observations"]})
    assert unblinded.limit().observed == approx(pn.Inference(search(150)).limit().observed)


def test_asimov_data_are_fitted_as_they_are():
    inference = pn.Inference(pn.Inference(counting(10, 100, 77)).asimov(3))
    result, significance, limit = inference.fit(), inference.significance(), inference.limit()
    assert (result["mu"].value, result.kind, result.goodness_of_fit["p_value"]) == (approx(3), "expected", None)
    assert (significance.observed, significance.injected) == (None, approx(np.sqrt(deviance(130, 100))))
    assert (limit.observed, limit.injected) == (None, approx(pn.Inference(counting(10, 100, 130)).limit().observed))
    assert limit.scan["observed"] is None
    channel = inference.yields().channels["SR"]
    assert (channel["data"], channel["asimov"]) == (None, [130])


def test_the_marks_of_version_2_are_read():
    path = ROOT / "tests/fixtures/v2/marked_workspace.json"
    assert pn.made_up(pn.load_workspace(path)) == {"CR": "asimov", "SR": "blind"}
    assert (pn.fit(path).kind, pn.fit(path)["norm"].value) == ("expected", approx(1.2))


@pytest.mark.parametrize("toys", [None, 400])
def test_asimov_data_do_not_reach_expected_results(toys):
    # A large signal in the made-up data would pull the background up.
    spec = counting(50, 20, 0, normsys("rate", 0.3))
    made_up, blind = pn.Inference(pn.Inference(spec).asimov(2)), pn.Inference(spec, blind="SR")
    assert made_up.cls(0.3, toys=toys).expected == approx(blind.cls(0.3, toys=toys).expected)
    assert made_up.significance().expected == approx(blind.significance().expected)
    limit, real = made_up.limit(), pn.Inference(counting(50, 20, 120, normsys("rate", 0.3))).limit()
    assert (limit.injected, *limit.expected) == approx((real.observed, *blind.limit().expected))
    assert np.interp(limit.injected, limit.scan["values"], limit.scan["injected"]) == approx(0.05, abs=1e-4)
