import json
import shutil

import pyhf
import pytest

import pyhf_neural as pn


@pytest.fixture
def grid(search):
    """Three signals, and the limit that each gets in a run of its own."""
    signal, alone = search.analysis["samples"].pop("signal"), {}
    search.analysis["systematics"] = {"sf": {"up": {"factor": "sf"}}}
    points = {
        f"Z' {s}": signal | {"files": search.write(str(s), 1000, s, s), "point": {"m": s}} for s in (120, 200, 300)
    }
    background = search.analysis["samples"]
    for name, point in points.items():
        search.analysis["samples"] = background | {name: point | {"point": {}}}
        alone[point["point"]["m"]] = search.run().fits["."]["limit"]
    search.analysis["samples"] = background | points
    return alone


def test_each_point_has_the_limit_of_a_run_of_its_own(search, grid):
    search.analysis["benchmark"] = "Z' 200"
    files = search.run().fits["."]
    assert [row["values"] for row in files["limits"]["rows"]] == [[120], [200], [300]]
    for row in (*files["limits"]["rows"], files["limit"] | {"values": [200]}):
        alone = grid[row["values"][0]]
        # A limit is found to 0.1%.
        assert [row["observed"], *row["expected"]] == pytest.approx([alone["observed"], *alone["expected"]], rel=1e-3)
    stock = pyhf.PatchSet(search.read("patchset")).apply(pyhf.Workspace(search.read("workspace_background")), "Z__200")
    assert stock["channels"] == search.read("workspace")["channels"]


def test_a_signal_without_a_point(search, grid):
    del search.analysis["samples"]["Z' 300"]["point"]
    with pytest.raises(pn.UserError, match="needs a point of the grid"):
        search.run()


def test_a_patchset_of_the_users(search, grid):
    search.run()
    for name in ("workspace_background", "patchset"):
        shutil.copy(search.out / f"{name}.json", search.folder)
    search.analysis = {"workspace": "workspace_background.json", "patchset": "patchset.json"}
    rows = search.run().fits["."]["limits"]["rows"]
    assert [row["observed"] for row in rows] == pytest.approx([each["observed"] for each in grid.values()], rel=1e-3)
    other = json.loads((search.folder / "workspace_background.json").read_text())
    other["observations"][0]["data"][0] += 1
    (search.folder / "workspace_background.json").write_text(json.dumps(other))
    with pytest.raises(pn.UserError, match="digest|checksum"):
        search.run()
