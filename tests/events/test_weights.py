"""Default weights, cross-sections, parts and variations, against sums done by hand."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

from pyhf_neural import Sample, UserError
from pyhf_neural.config.objects import Layout
from pyhf_neural.events import formats
from pyhf_neural.events.sample import as_sample, map_together

GENERATOR = np.array([2.0, 2.0, -2.0, 2.0])
EVENTS = {"genWeight": GENERATOR, "sf": np.array([0.9, 0.8, 0.9, 1.0]), "HT": np.array([100.0, 200, 300, 400])}
WEIGHTED = {"weight": np.array([1.0, 2, 3, 4]), "sf": np.full(4, 0.5), "HT": EVENTS["HT"]}


def root(path, **trees):
    with uproot.recreate(path) as file:
        for name, columns in trees.items():
            file.mktree(name, {key: values.dtype for key, values in columns.items()}).extend(columns)
    return path


def parquet(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


def test_the_default_weight_is_the_same_through_every_door():
    both = EVENTS | {"weight": np.ones(4)}
    model = Layout(weight="genWeight * sf")
    for sample, total in (
        (Sample(EVENTS), 4),
        (Sample(WEIGHTED), 10),
        (Sample(WEIGHTED, layout="nanoaod"), 10),
        (Sample({"genWeight": 3 * GENERATOR, "weight": np.ones(4)}, layout="nanoaod"), 12),
        (as_sample(Sample(EVENTS, cut="HT > 150"), layout="nanoaod"), 2),
        (as_sample(EVENTS, layout=model), 3.6),
        (as_sample(Sample(EVENTS, weight="HT"), layout=model), 1000),
        (as_sample(Sample(both, recorded=True, cut="HT > 150"), layout=model), 3),
        (as_sample({"HT": EVENTS["HT"]}, layout=model), 4),
        (Sample(WEIGHTED, recorded=True, weight=1), 4),
        (Sample(WEIGHTED, recorded=True, weight="weight"), 10),
    ):
        assert sample.total() == pytest.approx(total)
    assert [Sample(WEIGHTED, weight=weight).weight_given for weight in (None, "weight")] == [False, True]


def test_an_unclear_weight_is_asked_for(tmp_path):
    mixed = [parquet(tmp_path / "a.parquet", WEIGHTED), parquet(tmp_path / "b.parquet", EVENTS)]
    for sample in (
        Sample(WEIGHTED, recorded=True),
        Sample(mixed),
        Sample(mixed[::-1], layout="nanoaod"),
        Sample(WEIGHTED, layout="nanoaod", recorded=False),
        as_sample({"genWeight": GENERATOR}, layout=Layout(weight="genWeight * sf")),
        as_sample(EVENTS, layout=Layout(weight=Sample.joined([WEIGHTED, EVENTS]).weight)),
    ):
        with pytest.raises(UserError, match="Give the sample's 'weight'"):
            sample.total()
    assert Sample(mixed, weight="1").total() == 8
    with pytest.raises(UserError, match="no cross_section"):
        Sample(EVENTS, recorded=True, cross_section=1)


@pytest.mark.parametrize("name", ["genEventSumw", "genEventSumw_"])
def test_a_skim_is_normalised_by_the_generated_events(tmp_path, name):
    empty = {key: values[:0] for key, values in EVENTS.items()}
    root(tmp_path / "a.root", Events=EVENTS, Runs={name: np.array([300.0, 500])})
    root(tmp_path / "b.root", Events=empty, Runs={name: np.array([200.0])})
    sample = Sample(tmp_path / "*.root", weight="sf * genWeight", cross_section=50)
    assert (sample.sum_of_weights, sample.total()) == (1000, pytest.approx(50 * 3.6 / 1000))


def test_the_sum_holds_no_scale_factor_cut_or_variation():
    sample = Sample(WEIGHTED, weight="sf * weight", cross_section=30, cut="HT > 250", scale=2)
    assert sample.total() == pytest.approx(2 * 30 * 0.5 * 7 / 10)
    assert sample.changed(weight="1.1 * sf * weight").total() == pytest.approx(1.1 * sample.total())
    assert sample.substituted({"weight": "3 * weight"}).total() == pytest.approx(3 * sample.total())
    assert sample.head(3).total() == pytest.approx(2 * 30 * 0.5 * 3 / 10)
    assert Sample(EVENTS, weight="genWeight * sf", cross_section=4).total() == pytest.approx(3.6)
    assert Sample(WEIGHTED, weight="sf", generator_weight="1", cross_section=4).total() == pytest.approx(2)
    assert Sample(WEIGHTED, cross_section=3, sum_of_weights=60).total() == pytest.approx(0.5)


def test_a_sum_that_cannot_be_known_is_asked_for(tmp_path):
    skim = root(tmp_path / "skim.root", Events=EVENTS, Runs={"genEventSumw": np.array([1e4])})
    for events, weight in (
        (skim, None),
        (skim, "sign(genWeight)"),
        (skim, "genWeight / abs(genWeight)"),
        ([skim, root(tmp_path / "bare.root", Events=EVENTS)], "genWeight"),
        (EVENTS | {"luminosityBlock": np.ones(4)}, "genWeight"),
        ({"EventInfoAuxDyn.mcEventWeights": np.ones((4, 2))}, "EventInfoAuxDyn.mcEventWeights[0]"),
        ({"a": np.ones(4), "b": np.ones(4)}, "a * b"),
        (WEIGHTED, "sf"),
    ):
        with pytest.raises(UserError, match="sum_of_weights"):
            Sample(events, weight=weight, cross_section=1).total()
        assert Sample(events, weight=weight, cross_section=1, sum_of_weights=5).total() > 0


class Linear:
    expressions = ["HT"]

    def __call__(self, chunk):
        return chunk.values("HT") / 100


def test_factors_multiply():
    sample = Sample(WEIGHTED).times(Linear()).times("sf").times(Linear())
    assert sample.total() == 0.5 * (1 + 2 * 4 + 3 * 9 + 4 * 16)
    assert sample.scaled(3).selected("HT > 150").unweighted().total() == 3


def test_parts_keep_their_own_weight_cut_and_normalisation():
    first = Sample(WEIGHTED, cross_section=20, cut="HT < 350", scale=2)
    whole = Sample.joined([first, Sample(EVENTS, weight="genWeight", cross_section=8)])
    assert (len(whole), whole.total(), [part.total() for part in whole.parts]) == (8, 32, [24, 8])
    assert whole.selected("HT > 150").scaled(-1).total() == -24
    assert np.concatenate(list(whole.map(lambda c: c.row, [], label=""))).tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert whole.branches == ["sf", "HT"]
    with pytest.raises(UserError, match="all recorded data"):
        Sample.joined([first, Sample(EVENTS, recorded=True)])


def test_a_substitution_acts_on_cut_weight_observable_and_factor():
    events = {
        "Jet_pt": [[90.0, 20], [110.0]],
        "Jet_phi": [[0.0, 1], [2.0]],
        "HT": [100.0, 200],
        "up": [[105.0, 9], [95]],
    }
    sample = Sample(events, cut="pt(Jet[0]) > 100", weight="Sum$(Jet_pt)").times(Linear())
    varied = sample.substituted({"Jet_pt": "up", "HT": "2 * HT"})
    assert (sample.total(), varied.total()) == (220, 228)
    assert [*varied.map(lambda chunk: chunk.values("Jet_pt[0]").tolist(), ["Jet_pt"], label="")] == [[105]]
    assert varied.substituted({"up": "2 * up"}).total() == 456 + 760
    with pytest.raises(UserError, match="Did you mean 'Jet_pt'"):
        sample.substituted({"Jet_Pt": "up"}).total()


def test_variations_share_one_read(tmp_path, monkeypatch):
    sample = Sample(root(tmp_path / "a.root", Events=WEIGHTED), cut="HT > 250")
    variations = [sample, sample.times("sf"), sample.substituted({"HT": "1.3 * HT"}), sample.selected("HT < 0")]
    read, array = [], uproot.TBranch.array
    monkeypatch.setattr(uproot.TBranch, "array", lambda self, **range: read.append(self.name) or array(self, **range))
    (totals,) = map_together(variations, lambda chunks: [each.weight.sum() for each in chunks], ["HT"], label="")
    assert (totals, sorted(read)) == ([7, 3.5, 9, 0], ["HT", "sf", "weight"])


def test_friends(tmp_path):
    numbers = {"event": np.arange(4)}
    for name in "ab":
        root(tmp_path / f"main_{name}.root", Events=WEIGHTED | numbers, More={"k": np.full(4, 2.0)})
    root(tmp_path / "friend_a.root", Factors={"factor": np.array([1.0, 0, 0, 0])} | numbers)
    root(tmp_path / "friend_b.root", Factors={"factor": np.array([0.0, 0, 0, 1])})
    sample = Sample(tmp_path / "main_*.root", weight="weight * factor * k", friends=[tmp_path / "friend_*", ":More"])
    assert (sample.total(), len(sample.paths)) == (10, 4)
    assert Sample(WEIGHTED, weight="weight * k", friends={"k": [1, 1, 0, 0]}).total() == 3
    for friend, message in (
        ({"k": [1, 2, 3]}, "has 4 entries, but its friend"),
        ({"k": [1, 2, 3, 4], "event": [1, 0, 2, 3]}, "'event' differs"),
        ({"k": [1, 2, 3, 4], "weight": [1, 1, 1, 1]}, "'weight' differs"),
        (tmp_path / "friend_*", "Each file needs one"),
    ):
        with pytest.raises(UserError, match=message):
            Sample(tmp_path / "main_a.root", weight="weight * k", friends=friend).total()


def test_the_description_changes_with_all_that_matters(tmp_path):
    path = root(tmp_path / "a.root", Events=WEIGHTED, Other=WEIGHTED)
    sample = Sample(path)
    settings = [{"tree": "Other"}, {"recorded": True}, {"friends": ":Other"}, {"cross_section": 1}]
    samples = [
        *(Sample(path, **each) for each in (*settings, {"cross_section": 1, "sum_of_weights": 2})),
        *(sample, sample.scaled(2), sample.times("sf"), sample.selected("HT > 1"), sample.head(2), sample.thinned(2)),
        *(sample.changed(weight="sf"), sample.substituted({"HT": "sf"}), Sample.joined([sample, sample])),
    ]
    texts = [json.dumps(each.description(), default=str) for each in samples]
    assert len(set(texts)) == len(texts)
    assert pickle.loads(pickle.dumps(sample)).description() == Sample(path).description()


def test_a_file_is_parsed_again_only_when_it_changes(tmp_path):
    path = root(tmp_path / "a.root", Events=WEIGHTED)
    old = Sample(path)
    assert formats.open_file(path) is formats.open_file(path)
    root(path, Events={"weight": np.ones(7)})
    assert Sample(path).total() == 7
    with pytest.raises(UserError, match="has changed"):
        old.total()
