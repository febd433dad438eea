"""From files to the table of simulation: matching, cuts and layouts."""

import awkward as ak
import numpy as np
import pytest
import uproot

import pyhf_neural as pn
from pyhf_neural.config.objects import layout_of
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.events.sides import for_training, side_of
from pyhf_neural.unfold.objects.pairs import read_pairs
from pyhf_neural.unfold.whole.reading import read_training


def settings_for(sample, layout=None, **settings):
    return for_training(UnfolderSettings.parse(settings), layout_of(layout), sample)


@pytest.mark.parametrize("match", [{"dr": 0.3}, {"index": "reco_index"}])
def test_matching(match):
    sample = pn.Sample(
        {
            "truth_pt": [[50, 30, 25], [], [40]],
            "truth_eta": [[0, 1, 2], [], [0]],
            "truth_phi": [[3.1, 0, 0], [], [0]],
            "reco_pt": [[33, 55, 22, 21], [27], [44]],
            "reco_eta": [[1.05, 0, 1.2, -2], [0], [2]],
            "reco_phi": [[0, -3.1, 0, 0], [0], [0]],
            "reco_index": [[1, 0, -1, 7], [0], [1]],
        }
    )
    table = read_pairs(sample, settings_for(sample, match=match), [0])
    found = zip(table.event, table.truth[:, 0] * table.passes_truth, table.reco[:, 0] * table.passes_reco, strict=True)
    pairs, fakes = {(0, 30, 33), (0, 50, 55)}, {(0, 0, 22), (0, 0, 21), (1, 0, 27), (2, 0, 44)}
    assert set(found) == pairs | fakes | {(0, 25, 0), (2, 40, 0)}


def test_event_numbers_that_repeat_in_other_runs():
    sample = pn.Sample({"reco_pt": [30, 40, 50, 60], "event": [7, 7, 7, 8], "run": [1, 2, 1, 1]})
    rows = side_of(UnfolderSettings(), "reco").read(sample)
    assert sorted(rows.values[rows.event == event, 0].tolist() for event in range(3)) == [[30, 50], [40], [60]]


def test_a_flat_ntuple_in_mev_keeps_its_branches():
    columns = {"t1_pt": [50e3, 40e3], "t2_pt": [60e3, -99], "met_x": [3e3, 0], "met_y": [4e3, 1e3]}
    columns |= {f"t{i}_{name}": [0.1 * i, 0.3] for i in (1, 2) for name in ("eta", "phi")}
    jets, met = {"prefix": ["t1", "t2"], "unit": "MeV"}, {"px": "met_x", "py": "met_y", "unit": "MeV"}
    sample = pn.Sample(columns)
    settings = settings_for(
        sample, collections={"jet": {"truth": jets, "reco": jets}, "met": {"truth": met, "reco": met}}
    )
    (table,), settings = read_training([sample], settings)
    side = side_of(settings, "truth")
    found = side.columns(table.truth)
    for name, values in {"t1_pt": [60e3, 40e3], "t2_pt": [50e3, -99], "met_x": [3e3, 0], "met_y": [4e3, 1e3]}.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=1e-3)
    np.testing.assert_allclose(side.observe("met_pt + Sum$(jet_pt)", table.truth), [115, 41], rtol=1e-6)


def test_nanoaod_leptons_are_split_by_flavour():
    def objects(prefix, pt):
        return {f"{prefix}_pt": pt, f"{prefix}_eta": ak.Array(pt) / 100, f"{prefix}_phi": ak.Array(pt) / 100}

    columns = objects("GenDressedLepton", [[30, 40], [50]]) | {"GenDressedLepton_pdgId": [[13, -11], [-13]]}
    sample = pn.Sample(columns | objects("Electron", [[41], []]) | objects("Muon", [[31], [51]]))
    (table,), settings = read_training([sample], settings_for(sample, "nanoaod", selection="Length$(muon_pt) == 1"))
    found = side_of(settings, "truth").columns(table.truth)
    assert (found["electron_pt"].tolist(), found["muon_pt"].tolist()) == ([[40], []], [[30], [50]])


@pytest.mark.parametrize(
    ("layout", "name"), [("delphes", "delphes_ttbar"), ("nanoaod", "nano_tt_v12"), ("physlite", "PHYSLITE_example")]
)
def test_real_layouts_pair_up(shared, layout, name):
    sample = pn.Sample(shared / f"formats/{name}.root", layout=layout)
    table = read_pairs(sample, settings_for(sample, layout), [0])
    pairs = table[table.passes_truth & table.passes_reco]
    assert np.median(pairs.reco[:, 0] / pairs.truth[:, 0]) == pytest.approx(1, abs=0.15)
    assert 0.3 < table.passes_truth.mean() < 1


@pytest.mark.parametrize(
    ("layout", "name", "branch"), [("delphes", "delphes_ttbar", "GenJet.PT"), ("nanoaod", "nano_tt_v12", "GenJet_pt")]
)
def test_one_line_of_layout_reads_whole_events(shared, layout, name, branch):
    path = shared / f"formats/{name}.root"
    sample = pn.Sample(path, layout=layout)
    (table,), settings = read_training([sample], settings_for(sample, layout, selection="Sum$(jet_pt > 40) >= 3"))
    with uproot.open(path) as file:
        pt = file[layout_of(layout).tree][branch].array()
    expected = ak.max(pt[ak.sum(pt > 40, axis=1) >= 3], axis=1)
    assert (
        side_of(settings, "truth").columns(table.truth[table.passes_truth])[branch][:, 0].tolist() == expected.tolist()
    )
