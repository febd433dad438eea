import copy
import json

import numpy as np
import pyhf
import pytest
import toys
from helpers import histogram
from scipy.optimize import brentq

import pyhf_neural as pn


def counting(observed, signal=10.0, background=100.0, normsys=None):
    regions = {"SR": {"s": histogram([signal], [0]), "b": histogram([background], [0])}}
    return pn.build_workspace(regions, normfactors={"s": "mu"}, data={"SR": [observed]}, normsys=normsys)


def deviance(n, mean):
    return 2 * (mean - n + n * np.log(n / mean))


def test_counting_experiment_in_closed_form():
    inference = pn.Inference(counting(130))
    assert inference.fit()["mu"] == pytest.approx((3, np.sqrt(130) / 10), rel=1e-4)
    ends = [brentq(lambda mu: deviance(130, 100 + 10 * mu) - 1, 3, far) for far in (0, 9)]
    assert inference.scan().interval == pytest.approx(ends, rel=1e-4)
    significance = inference.significance()
    assert (significance.observed, significance.expected) == pytest.approx(
        np.sqrt([deviance(130, 100), deviance(110, 100)]), rel=1e-4
    )
    assert inference.yields().channels["SR"]["postfit"]["uncertainty"] == pytest.approx([np.sqrt(130)], rel=1e-4)


def test_cls_and_limit_match_stock_pyhf():
    workspace = counting(95, signal=1.0, normsys={"b": {"rate": (0.9, 1.1)}})
    inference, model = pn.Inference(workspace), workspace.model()
    bounds = [
        (0, 200) if name == "mu" else each
        for name, each in zip(model.config.par_names, model.config.suggested_bounds(), strict=True)
    ]
    limit = inference.limit()
    observed, band = pyhf.infer.hypotest(
        limit.observed, workspace.data(model), model, par_bounds=bounds, return_expected_set=True
    )
    assert observed == pytest.approx(0.05, abs=2e-4)
    assert inference.cls(limit.observed).expected == pytest.approx(np.array(band), abs=2e-4)
    assert inference.cls(limit.expected[2]).expected[2] == pytest.approx(0.05, abs=1e-4)
    from_toys, asymptotic = inference.cls(12, toys=300), inference.cls(12)
    assert [from_toys.observed, *from_toys.expected[:3]] == pytest.approx(
        [asymptotic.observed, *asymptotic.expected[:3]], abs=0.12
    )
    assert pyhf.optimizer.name == "scipy"


def test_ranking_and_groups_in_closed_form():
    inference = pn.Inference(counting(130, normsys={"b": {"big": (0.9, 1.1), "small": (0.98, 1.02)}}))
    big, small = inference.ranking().rows
    assert (big["parameter"], small["parameter"]) == ("big", "small")
    assert big["prefit"] == pytest.approx([1, -1], abs=1e-3)
    impacts = inference.impacts({"mine": ["b*"]}).groups
    assert impacts == pytest.approx(
        {"mine": 1, "MC statistics": 0, "other systematics": 0.2, "data statistics and free factors": 1.14}, abs=0.01
    )


def test_ending_on_a_bound_is_said(caplog):
    spec = copy.deepcopy(dict(counting(600)))
    spec["measurements"][0]["config"]["parameters"] = []
    assert "'mu' ends on its bound, 10" in pn.fit(spec).notes[0]
    assert "ends on its bound" in caplog.text
    assert pn.Inference(spec).scan().at_bound == [False, True]


def test_flat_direction_is_named():
    spec = copy.deepcopy(dict(counting(130)))
    spec["channels"][0]["samples"][1]["modifiers"].append({"name": "norm", "type": "normfactor", "data": None})
    with pytest.raises(pn.UserError, match="don't determine 'norm', 'mu'"):
        pn.fit(spec)


def test_factor_of_an_empty_sample():
    spec = copy.deepcopy(dict(counting(130)))
    spec["channels"][0]["samples"].append(
        {"name": "empty", "data": [0], "modifiers": [{"name": "idle", "type": "normfactor", "data": None}]}
    )
    result = pn.fit(spec)
    assert result["mu"] == pytest.approx((3, np.sqrt(130) / 10), rel=1e-4)
    assert "'idle' has no effect" in result.notes[0]


def test_toys_asimov_and_goodness_of_fit(rng):
    spec = toys.workspace(rng, bins=6, every_type=False)
    inference = pn.Inference(spec)
    ensemble = inference.toys(300, mu=2)
    assert (ensemble.failed, ensemble.pulls.mean(), ensemble.pulls.std()) == pytest.approx((0, 0, 1), abs=0.15)
    assert inference.toys(30, mu=2).values == pytest.approx(ensemble.values[:30], rel=1e-9)
    result = pn.fit(inference.asimov(2))
    assert result["mu"].value == pytest.approx(2, abs=1e-4)
    assert result.goodness_of_fit == pytest.approx({"chi2": 0, "ndf": 0, "p_value": None}, abs=1e-6)


@pytest.mark.parametrize(
    "command", ["fit", "scan", "cls", "limit", "significance", "ranking", "impacts", "yields", "asimov", "toys"]
)
def test_blinded_data_reach_no_output(command, rng, tmp_path, cli):
    spec, outputs = toys.workspace(rng), []
    for index, secret in enumerate((123456.0, 7.0)):
        spec["observations"][0]["data"] = [secret] * 3
        (tmp_path / "w.json").write_text(json.dumps(spec))
        options = ["--count", "5"] * (command == "toys") + ["--plots", tmp_path / f"plots{index}"] * (
            command != "asimov"
        )
        printed = cli(command, tmp_path / "w.json", "--blind", "channel_2", "-o", tmp_path / "result.json", *options)
        plots = [path.read_bytes() for path in sorted(tmp_path.glob(f"plots{index}/*"))]
        assert plots or command == "asimov"
        outputs.append((printed, (tmp_path / "result.json").read_text(), plots))
    assert outputs[0] == outputs[1]
