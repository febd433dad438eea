import shutil

import pytest

import pyhf_neural as pn
from pyhf_neural.pipeline import steps
from pyhf_neural.pipeline.folder import output_folder


@pytest.mark.parametrize("name", ["workspace.json", "report.html", "patch.json", "histograms/data.json"])
def test_a_file_that_no_run_wrote_is_never_replaced(search, name):
    (search.out / name).parent.mkdir(parents=True)
    (search.out / name).write_text("a month of work")
    with pytest.raises(pn.UserError, match=f"{name}, which no run wrote"):
        search.run()
    assert (search.out / name).read_text() == "a month of work"


def test_other_files_stay_and_stale_outputs_go(search):
    mine = [search.out / name for name in ("notes.txt", ".partial-2024-notes", "histograms/mine.json")]
    search.run()
    for path in mine:
        path.write_text("mine")
    search.analysis["samples"]["other"] = search.analysis["samples"].pop("background")
    search.run()
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert not (search.out / "histograms/sample.background.json").exists()


def test_an_edited_output_is_kept_beside_the_new_one(search):
    before = search.workspace()
    (search.out / "workspace.json").write_text("edited by hand")
    assert search.workspace() == before
    assert [path.read_text() for path in search.out.glob("workspace.edited-*.json")] == ["edited by hand"]


def test_a_folder_with_only_receipts_is_still_ours(search):
    search.run()
    (search.out / ".steps/written.txt").unlink()
    search.analysis["luminosity"] = 1.01
    search.run()
    assert not list(search.out.rglob("*edited*"))


def test_a_second_run_in_one_folder_is_refused(search):
    with output_folder(search.out), pytest.raises(pn.UserError, match="Another run is writing"):
        search.run()
    search.run()


def test_a_large_input_that_was_replaced_is_noticed(search, monkeypatch):
    monkeypatch.setattr(steps, "LARGE_FILE", 0)
    search.run()
    assert all(search.run().reused.values())
    shutil.copy2(search.folder / "signal.parquet", search.folder / "data.parquet")
    assert not search.run().reused["histograms of the data"]
