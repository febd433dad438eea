import awkward as ak
import hist
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
import uproot
from helpers import write_tree

from pyhf_neural import Sample, UserError
from pyhf_neural.events import sources
from pyhf_neural.events.histograms import Binning, histograms

AXIS = hist.axis.Regular(5, 50, 400, name="Sum$(Jet_pt)")


def filled(sample, cut=None):
    return histograms(sample, {"": Binning(AXIS, cut)})[""]


@pytest.fixture
def events(rng):
    return toys.events(1000, rng, negative=0.2)


def test_every_source_gives_the_same_histogram(events, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 64)
    folder = tmp_path / "é [1] x"
    folder.mkdir()
    for name, part in (("a", events[:300]), ("b", events[:0]), ("c", events[300:])):
        write_tree(folder / f"part_{name}.root", part)
    columns = {name: events[name] for name in events.fields}
    with uproot.recreate(tmp_path / "rntuple.root") as file:
        file.mkrntuple("Events", columns)
    with uproot.recreate(tmp_path / "cycles.root") as file:
        for part in (events[:10], events):
            file.mktree("t", {"Jet_pt": "var * float32", "weight": "f8"}).extend(
                {"Jet_pt": part.Jet_pt, "weight": part.weight}
            )
    ak.to_parquet(events, tmp_path / "groups.parquet", row_group_size=300)
    nested = ak.zip({"Jet": ak.zip({"pt": events.Jet_pt}), "weight": events.weight}, depth_limit=1)
    ak.to_parquet(nested, tmp_path / "nested.parquet")

    plain = hist.Hist(AXIS, storage="weight").fill(
        ak.sum(ak.values_astype(events.Jet_pt, float), axis=1), weight=events.weight
    )
    files = [
        folder / "part_*.root",
        *(tmp_path / name for name in ("rntuple.root", "cycles.root", "groups.parquet", "nested.parquet")),
    ]
    for source in (*files, events, columns, nested, ak.to_arrow_table(events)):
        np.testing.assert_array_equal(filled(Sample(source)).view(), plain.view())


def test_only_needed_branches_are_read(events, tmp_path):
    sample = Sample(write_tree(tmp_path / "a.root", events), cut="nJet == 2")
    assert next(sample.map(lambda chunk: set(chunk.columns), ["HT"], label="")) == {"HT", "nJet", "weight"}


def test_cross_section_is_before_the_cut(events):
    sample = Sample(events, cross_section=3.0, scale=10, cut="nJet == 2")
    assert sample.total() == pytest.approx(30 * ak.sum(events.weight[events.nJet == 2]) / ak.sum(events.weight))
    assert Sample(events, cross_section=3.0, sum_of_weights=1200).total() == pytest.approx(1.5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("branch", ["weight", "x", "selected"])
def test_non_finite_values_are_located(tmp_path, branch, bad):
    columns = {name: np.ones(9) for name in ("weight", "x", "selected")}
    columns[branch][6] = bad
    pq.write_table(pa.table(columns), tmp_path / "bad.parquet")
    with pytest.raises(UserError, match=f"bad.parquet: '{branch}'.*entry 6"):
        histograms(
            Sample(tmp_path / "bad.parquet"), {"": Binning(hist.axis.Regular(1, 0, 2, name="x"), "selected > 0")}
        )


@pytest.mark.parametrize("suffix", ["root", "parquet"])
def test_truncated_file(events, tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    write_tree(path, events) if suffix == "root" else ak.to_parquet(events, path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"Cannot read.*cut.{suffix}"):
        filled(Sample(path))


def test_file_mistakes(events, tmp_path):
    path = write_tree(tmp_path / "a.root", events)
    for call, message in (
        (lambda: Sample([path, tmp_path / "*.root"]), "listed twice"),
        (lambda: Sample(tmp_path / "b*.root"), "No file matches"),
        (lambda: Sample(path, tree="Event"), "Did you mean 'Events'"),
        (lambda: filled(Sample(path), "njet == 2"), "Did you mean 'nJet'"),
        (lambda: filled(Sample(path), "Jet_pt > 30"), "list per entry"),
        (lambda: Sample({"a": [1, 2], "b": [1]}), "differ in length"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_friends_heads_and_counters_across_unequal_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 16)
    numbers = np.arange(200.0).reshape(2, 100)
    for name, x in zip("ab", numbers, strict=True):
        with uproot.recreate(tmp_path / f"{name}.root") as file:
            tree = file.mktree("Events", {"x": "f8"})
            for basket in np.split(x, [7, 60]):
                tree.extend({"x": basket})
        pq.write_table(pa.table({"y": 2 * x}), tmp_path / f"{name}.parquet", row_group_size=45)
    for main, friend in (("root", "parquet"), ("parquet", "root")):
        cut = "y == 2 * x && Entry$ == x && LocalEntry$ == x % 100 && Entries$ == 200"
        sample = Sample(tmp_path / f"*.{main}", friends=tmp_path / f"*.{friend}", weight="x", cut=cut)
        assert (sample.total(), sample.head(50).total()) == (numbers.sum(), numbers[:, :50].sum())
