def test_a_sound_file_passes_and_nothing_is_written(search, cli):
    search.analysis["systematics"] = {"s": {"up": {"factor": "sf"}}}
    path = search.save()
    before = set(search.folder.rglob("*"))
    assert "No mistake" in cli("check", path)
    assert set(search.folder.rglob("*")) == before


def test_every_mistake_is_listed_at_once(search, cli):
    search.write("mev", 1000, 80_000, 1)
    search.analysis["regions"]["CR"]["cut"] = "tags == 0"
    search.analysis["regions"]["SR"]["observable"] = "xx"
    search.analysis["samples"] |= {"lost": "nowhere.root", "weighted": {"files": "mev.parquet", "weight": "genWeight"}}
    search.analysis["systematics"] = {"s": {"sample": "signal", "up": {"factor": "sf_up"}}}
    search.analysis["poi"] = "mv"
    printed = cli("check", search.save(), code=1)
    for mistake in ("'tags'", "'xx'", "nowhere.root", "'genWeight'", "'sf_up'", "'mv'"):
        assert mistake in printed


def test_every_mistake_in_the_keys_is_listed_at_once(search, cli):
    search.analysis["regions"]["CR"] |= {"blnd": True, "lable": "x"}
    search.analysis["regions"]["SR"]["bins"] = [2, 1]
    search.analysis["systematics"] = {"s": {"up": {"facter": "sf"}}}
    printed = cli("check", search.save(), code=1)
    for mistake in ("'blind'", "'label'", "must rise", "'factor'"):
        assert mistake in printed
