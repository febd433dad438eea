from collections import Counter

import numpy as np
import pytest
import uproot
from helpers import expected

import pyhf_neural as pn
from pyhf_neural.events.formats import ParquetFile

approx = pytest.approx


def on_background(search, **systematic):
    """The background's events per unit of scale, in SR, as a function of the parameters."""
    search.analysis["systematics"] = {"s": {"sample": "background"} | systematic}
    workspace = search.workspace()
    return lambda channel="SR", **values: 10 * expected(workspace, channel, mu=0, **values)


def test_each_side_is_its_template(search):
    model = on_background(search, up={"branches": {"x": "x_up"}}, down={"weight": "0.5 * sf"})
    assert model(s=1) == approx(search.counts("background", x="x_up"))
    assert model(s=-1) == approx(search.counts("background", weights=0.5 * search.events["background"]["sf"]))


def test_a_substituted_branch_moves_events_between_regions(search):
    model = on_background(search, up={"branches": {"tag": "1 - tag"}})
    assert model(s=1) == approx(search.counts("background", 0))


@pytest.mark.parametrize("effect", ["acceptance", "shape"])
def test_effects(search, effect):
    sf, nominal = search.events["background"]["sf"], search.counts("background")
    varied = search.counts("background", weights=sf)
    right = varied / sf.mean() if effect == "acceptance" else varied * nominal.sum() / varied.sum()
    assert on_background(search, up={"factor": "sf"}, effect=effect)(s=1) == approx(right)


@pytest.mark.parametrize(("how", "size"), [("average", 0.06), ("largest", 0.1)])
def test_symmetrising(search, how, size):
    model = on_background(search, up={"factor": 1.1}, down={"factor": 0.98}, symmetrise=how)
    assert [*model(s=-1) / model(), *model(s=1) / model()] == approx([1 - size] * 4 + [1 + size] * 4)


def test_pruning_is_recorded(search):
    search.analysis["systematics"] = {"s": {"up": {"factor": "1.05 + x / 1e6"}, "prune": 0.01, "per_sample": True}}
    assert {("s_signal", "normsys"), ("s_background", "normsys")} == {
        each for each in search.workspace().modifiers if each[0].startswith("s_")
    }
    assert Counter(row["action"] for row in search.read("modifiers")["ordinary"]) == {"pruned": 4, "added": 4}


def with_members(search, count=30):
    """Each member tilts the spectrum and scales it, and so has two degrees of freedom."""
    events, rng = search.events["background"], np.random.default_rng(0)
    members = 1 + rng.normal(0.01, 0.02, count) + np.outer(events["x"] / 400, rng.normal(0, 0.05, count))
    search.write("background", **events, members=members.tolist())
    return np.array(
        [[*search.counts("background", 1, weights=m), *search.counts("background", 0, weights=m)] for m in members.T]
    )


def test_an_envelope(search):
    chosen = np.vstack([with_members(search)[[0, 1, 2, 7], :4], search.counts("background")])
    model = on_background(search, envelope={"factors": "members", "members": ["0-2", 7]})
    assert [*model(s=1), *model(s=-1)] == approx([*chosen.max(axis=0), *chosen.min(axis=0)])


@pytest.mark.parametrize("kind", ["replicas", "hessian"])
def test_a_replica_set_keeps_its_covariance_across_regions(search, kind):
    members, model = with_members(search), on_background(search, **{kind: {"weights": "members"}})
    nominal = np.r_[model(), model("CR")]
    shifts = np.array([np.r_[model(**{name: 1}), model("CR", **{name: 1})] - nominal for name in ("s_0", "s_1")])
    right = np.cov(members.T) if kind == "replicas" else (members - nominal).T @ (members - nominal)
    np.testing.assert_allclose(shifts.T @ shifts, right, rtol=1e-6)
    assert "s_2" not in search.read("fit")["parameters"]


def test_another_tree_or_twin_files_keep_the_nominal_normalisation(search):
    """They hold only the events that pass the selection under the variation, so their own sum is smaller."""
    events = search.events["background"]
    (search.folder / "up").mkdir()
    with uproot.recreate(search.folder / "b.root") as file, uproot.recreate(search.folder / "up/b.root") as twin:
        file["Events"] = events
        file["up"] = twin["Events"] = {key: values[:9000] for key, values in events.items()}
    search.analysis["samples"]["background"] = {"files": "b.root", "cross_section": 1000}
    right = search.counts("background", weights=np.arange(10_000) < 9000)
    for side in ({"tree": "up"}, {"files": "up/{file}"}):
        assert on_background(search, up=side)(s=1) == approx(right)


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"files": "other.parquet"}, "has a scale, which may not suit"),
        ({"files": "other.parquet", "scale": 1}, "weighted by '1', but .*other.parquet by 'weight'"),
        ({"branches": {"xx": "x_up"}}, "Unknown branch 'xx'"),
        ({"branches": {"sf": "2 * sf"}}, "changes no yield"),
        ({"factor": "sf_up"}, "Unknown branch 'sf_up'"),
        ({"weight": "0.001 * sf"}, "multiplies the total of 'background' by 0.001"),
        ({"scale": 1.1}, "use 'factor'"),
    ],
)
def test_what_would_go_wrong_silently(search, side, message):
    search.write("other", 1000, 80, 9, weight=np.full(1000, 0.5))
    with pytest.raises(pn.UserError, match=message):
        on_background(search, up=side)


def test_each_file_is_read_once_and_only_what_changed_is_redone(search, monkeypatch):
    reads, read = Counter(), ParquetFile.read
    monkeypatch.setattr(ParquetFile, "read", lambda self, *rest: (reads.update([self.name]), read(self, *rest))[1])
    search.analysis["samples"]["twin"] = {"files": "background.parquet", "cut": "x > 100", "scale": 0.01}
    search.analysis["systematics"] = {"a": {"up": {"factor": "sf"}}, "b": {"up": {"branches": {"x": "x_up"}}}}
    search.run()
    assert list(reads.values()) == [1, 1, 1]
    search.analysis["systematics"]["a"] |= {"samples": "signal", "down": {"factor": "1 / sf"}}
    redone = {name for name, reused in search.run().reused.items() if not reused}
    assert redone == {"systematic 'a' on 'signal'", "the workspace", "the fit", "the report"}
    assert sum(reads.values()) == 4
