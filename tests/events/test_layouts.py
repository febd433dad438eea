import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot

import pyhf_neural as pn
from pyhf_neural.config.objects import ObjectSpec, layout_of
from pyhf_neural.events.objects import read_objects, resolve


def read(events, layout):
    sample = pn.Sample(events, layout=layout)
    specs = {name: resolve(spec, sample.branches) for name, spec in layout.objects.items()}
    wanted = [text for spec in specs.values() for text in spec.expressions]
    (result,) = sample.map(
        lambda c: ({name: read_objects(c, spec) for name, spec in specs.items()}, c.weight), wanted, label=""
    )
    return {name: each.values[each.present] for name, each in result[0].items()}, result[1]


def polar(pt, eta, phi, mass, unit=1):
    parts = [ak.to_numpy(ak.ravel(each)).astype(float) for each in ak.broadcast_arrays(pt, eta, phi, mass)]
    return np.column_stack([parts[0] / unit, parts[1], parts[2], np.maximum(parts[3], 0) / unit])


def cartesian(px, py, pz, e, unit=1):
    px, py, pz, e = (ak.to_numpy(ak.ravel(each)).astype(float) for each in ak.broadcast_arrays(px, py, pz, e))
    mass = np.sqrt(np.maximum(e**2 - px**2 - py**2 - pz**2, 0))
    return polar(np.hypot(px, py), np.arcsinh(pz / np.hypot(px, py)), np.arctan2(py, px), mass, unit)


def compare(found, plain):
    assert found.keys() == plain.keys()
    for name, values in plain.items():
        np.testing.assert_allclose(np.exp(1j * found[name][:, 2]), np.exp(1j * values[:, 2]), atol=1e-9)
        np.testing.assert_allclose(found[name][:, [0, 1, 3]], values[:, [0, 1, 3]], rtol=1e-9, atol=1e-6)


@pytest.mark.parametrize("name", ["nano_dy", "nano_dy_rntuple", "nano_tt_v12", "nanoAOD_2015_CMS_Open_Data_ttbar"])
def test_nanoaod(shared, name):
    path = shared / f"formats/{name}.root"
    tree, (found, weight) = uproot.open(path)["Events"], read(path, layout_of("nanoaod"))
    plain = {
        kind.lower(): polar(*(tree[f"{kind}_{f}"].array() for f in ("pt", "eta", "phi", "mass")))
        for kind in ("Electron", "Muon", "Jet")
    }
    compare(found, plain | {"met": polar(tree["MET_pt"].array(), 0, tree["MET_phi"].array(), 0)})
    np.testing.assert_array_equal(weight, tree["genWeight"].array())


def test_physlite(shared):
    path = shared / "formats/PHYSLITE_example.root"
    tree, (found, weight) = uproot.open(path)["CollectionTree"], read(path, layout_of("physlite"))
    plain = {}
    for kind in ("Electron", "Muon", "Jet"):
        mass = 105.6583755 if kind == "Muon" else tree[f"Analysis{kind}sAuxDyn.m"].array()
        plain[kind.lower()] = polar(
            *(tree[f"Analysis{kind}sAuxDyn.{f}"].array() for f in ("pt", "eta", "phi")), mass, unit=1000
        )
    compare(found, plain)
    np.testing.assert_array_equal(weight, tree["EventInfoAuxDyn.mcEventWeights"].array()[:, 0])


def test_delphes(shared):
    path = shared / "formats/delphes_ttbar.root"
    tree, (found, weight) = uproot.open(path)["Delphes"], read(path, layout_of("delphes"))
    plain = {
        kind.lower(): polar(
            *(tree[f"{kind}.{f}"].array() for f in ("PT", "Eta", "Phi")),
            tree["Jet.Mass"].array() if kind == "Jet" else 0,
        )
        for kind in ("Electron", "Muon", "Jet")
    }
    compare(found, plain | {"met": polar(tree["MissingET.MET"].array(), 0, tree["MissingET.Phi"].array(), 0)})
    np.testing.assert_array_equal(weight, tree["Event.Weight"].array()[:, 0])


def test_cartesian(shared):
    path, kinds = shared / "formats/uproot-HZZ.root", ("Jet", "Muon", "Electron", "Photon")
    layout = layout_of(None, {kind: {"prefix": kind} for kind in (*kinds, "MET")}).model_copy(
        update={"weight": "EventWeight"}
    )
    tree, (found, weight) = uproot.open(path)["events"], read(path, layout)
    plain = {kind: cartesian(*(tree[f"{kind}_{f}"].array() for f in ("Px", "Py", "Pz", "E"))) for kind in kinds}
    compare(found, plain | {"MET": cartesian(tree["MET_px"].array(), tree["MET_py"].array(), 0, 0)})
    np.testing.assert_array_equal(weight, tree["EventWeight"].array())


def test_ttree_and_rntuple_twins_get_the_same_factors(shared, reweighter):
    first, second = (
        reweighter.extrapolated()(shared / f"formats/{name}.root") for name in ("nano_dy", "nano_dy_rntuple")
    )
    assert first.std() > 0.01
    np.testing.assert_array_equal(first, second)


def test_flat_ntuple_in_mev_with_energies():
    columns = {"j1_pt": [3e4, 4e4], "j1_eta": [0, 0], "j1_phi": [1, 4], "j1_E": [5e4, 5e4]}
    columns |= {"j2_pt": [-99, 3e4], "j2_eta": [-99, 0], "j2_phi": [-99, 0], "j2_E": [-99, 29999.9]}
    found, _ = read(columns, layout_of(None, {"jet": {"prefix": ["j1", "j2"], "unit": "MeV"}}))
    np.testing.assert_allclose(found["jet"], [[30, 0, 1, 40], [40, 0, 4 - 2 * np.pi, 30], [30, 0, 0, 0]])


def test_published_tensor(tmp_path):
    tensor = np.full((1, 6, 5), -99.0)
    tensor[0, [1, 2, 3, 5]] = [[40, 1, 2, 0.1, 0.2], [90, -1, 0, 9, 0.5], [50, 0, 1, 6, 0], [70, -99, -2, -99, 0.6]]
    np.save(tmp_path / "events.npy", tensor)
    for events in (tensor, tmp_path / "events.npy"):
        found, _ = read(events, layout_of("dsnn"))
        assert {name: values.tolist() for name, values in found.items()} == {
            "electron": [],
            "muon": [[40, 1, 2, 0.1]],
            "jet": [[90, -1, 0, 9, 5], [50, 0, 1, 6, 0]],
            "met": [[70, 0, -2, 0]],
        }


def same(found, wanted):
    assert found[0].keys() == wanted[0].keys()
    for name, values in wanted[0].items():
        np.testing.assert_allclose(found[0][name], values, rtol=1e-7)
    np.testing.assert_array_equal(found[1], wanted[1])


@pytest.fixture
def jets(rng):
    fields = {name: rng.uniform(0.1, 3, 9).astype("f4") for name in ("pt", "eta", "phi", "mass")}
    return ak.unflatten(ak.zip(fields), [2, 0, 3, 4])


def test_nanoaod_v15_and_records_read_like_their_siblings(jets, tmp_path):
    met = ak.zip({"pt": [30.0, 40, 50, 60], "phi": [0.0, 1, 2, 3]})
    records = {"Jet": jets, "Electron": jets[:, :1], "Muon": jets[:, 1:], "genWeight": np.array([1.0, -1, 2, 1])}
    wanted = read(records | {"MET": met}, layout_of("nanoaod"))
    np.testing.assert_array_equal(wanted[0]["met"][:, 0], met.pt)
    v15 = ak.Array(records | {"PFMET": met, "PuppiMET": met[::-1]})
    with uproot.recreate(tmp_path / "v15.root") as file:
        file.mkrntuple("Events", v15)
    ak.to_parquet(v15, tmp_path / "plain.parquet")
    pq.write_table(ak.to_arrow_table(v15), tmp_path / "extension.parquet")
    for events in (v15, *tmp_path.iterdir()):
        same(read(events, layout_of("nanoaod")), wanted)
        assert pn.Sample(events, cut="MET_pt > 45 && Jet.pt[3] > 0").total() == 1


def test_physlite_as_rntuple(jets, tmp_path):
    kinematics = {"pt": jets.pt, "eta": jets.eta, "phi": jets.phi, "m": jets.mass}
    dynamic = {
        f"Analysis{kind}AuxDyn:{name}": each for kind in ("Electrons", "Muons") for name, each in kinematics.items()
    }
    dynamic["EventInfoAuxDyn:mcEventWeights"] = ak.Array([[1.5, 9], [2, 9], [3, 9], [4, 9]])
    with uproot.recreate(tmp_path / "physlite.root") as file:
        file.mkrntuple("EventData", dynamic | {"AnalysisJetsAux:": ak.zip(kinematics, depth_limit=1)})
        file.mkrntuple("MetaData", {"x": np.ones(1)})
    found, weight = read(tmp_path / "physlite.root", layout_of("physlite"))
    assert (set(found), weight.tolist()) == ({"electron", "muon", "jet"}, [1.5, 2, 3, 4])
    np.testing.assert_allclose(found["jet"], polar(*kinematics.values(), unit=1000))


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:::coffea")
@pytest.mark.parametrize(
    ("name", "layout", "schema"),
    [
        ("delphes_ttbar", "delphes", "DelphesSchema"),
        ("nano_dy", "nanoaod", "NanoAODSchema"),
        ("PHYSLITE_example", "physlite", "PHYSLITESchema"),
    ],
)
def test_coffea_schemas(shared, name, layout, schema):
    from coffea import nanoevents

    path, layout = shared / f"formats/{name}.root", layout_of(layout)
    events = nanoevents.NanoEventsFactory.from_root({path: layout.tree}, schemaclass=getattr(nanoevents, schema))
    same(read(events.events(), layout), read(path, layout))


def test_real_files_are_normalised_or_refused(shared):
    runs = uproot.open(shared / "formats/nano_dy.root")["Runs/genEventSumw_"].array()
    assert pn.Sample(shared / "formats/nano_dy.root", layout="nanoaod", cross_section=1).sum_of_weights == sum(runs)
    delphes = pn.Sample(shared / "formats/delphes_ttbar.root", layout="delphes", cross_section=800)
    assert delphes.total() == pytest.approx(800)
    for name, layout in (("nano_tt_v12", "nanoaod"), ("PHYSLITE_example", "physlite")):
        with pytest.raises(pn.UserError, match="sum_of_weights"):
            pn.Sample(shared / f"formats/{name}.root", layout=layout, cross_section=1).total()


def test_objects_in_any_order_lead_with_the_hardest(rng):
    pt, eta = rng.choice([0.0, 20, 30, 40], (200, 4)), rng.uniform(-2, 2, (200, 4)).astype("f4")
    spec = ObjectSpec(pt="pt", eta="eta")
    (found,) = pn.Sample({"pt": pt, "eta": eta}).map(
        lambda c: read_objects(c, spec).leading(3), ["pt", "eta"], label=""
    )
    plain = [sorted((-a, b if a else 0) for a, b in zip(*row, strict=True))[:3] for row in zip(pt, eta, strict=True)]
    np.testing.assert_array_equal(found[..., :2] * [-1, 1], plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"j_E": [[50.0], [0.04]]}, "'j_E' is far below the momentum in entry 1"),
        ({"j_pt": [[30.0], [-999.0]]}, "'j_pt' is negative in entry 1"),
        ({"j_eta": [[0.0], [np.nan]]}, "'j_eta' is NaN.*entry 1"),
        ({"j_phi": [[0.0, 1.0], []]}, "different numbers of objects"),
    ],
)
def test_unsound_objects(changes, message):
    columns = {"j_pt": [[30.0], [40.0]], "j_eta": [[0.0], [0.0]], "j_phi": [[0.0], [1.0]], "j_E": [[50.0], [40.0]]}
    with pytest.raises(pn.UserError, match=message):
        read(columns | changes, layout_of(None, {"jet": {"prefix": "j"}}))
