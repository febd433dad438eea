import awkward as ak
import numpy as np
import pytest
import vector
from events.random_expressions import Generator, Place, random_events

from pyhf_neural import Sample, UserError
from pyhf_neural.events.expressions import both, branches, evaluate, reads_lists

NAN = np.nan
EVENTS = {
    "nJet": np.array([0, 1, 2, 3, 2, 0], dtype="u1"),
    "Jet_pt": ak.Array([[], [50.0], [80, 25], [120, 60, 35], [45, 40], []]),
    "Jet_btag": ak.Array([[], [1], [0, 1], [1, 0, 0], [0, 0], []]),
    "Jet_partner": ak.Array([[], [-1], [1, 0], [2, 7, -1], [0, 0], []]),
    "x": np.array([10, -30, 60, 0, 25.5, 45]),
    "flags": np.array([0, 1, 4, 5, 6, 2]),
    "good": np.array([True, False, True, True, False, False]),
    "MissingET.MET": ak.Array([[10.0], [40], [20], [50], [60], [5]]),
    "channel": np.array(["ee", "mm", "ee", "em", "mm", "mm"]),
    "m(jj)": np.arange(6.0),
}


def passing(cut, events=EVENTS):
    return [entry for part in Sample(events, cut=cut).map(lambda c: c.entry, [], label="") for entry in part]


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_agree_with_plain_python(seed):
    events, generator = random_events(25, seed), Generator(seed)
    table = ak.Array(events)
    columns = {name: table[name] for name in table.fields if name != "Entry$"}
    for expression in (generator.any() for _ in range(150)):
        found = np.broadcast_to(evaluate(expression.text, columns), len(events))
        plain = np.array([expression.meaning(Place(event)) for event in events], dtype=float)
        # Sums may be taken in another order, which changes the last bits.
        np.testing.assert_allclose(np.where(np.isinf(found), NAN, found), plain, atol=1e-10, err_msg=expression.text)


@pytest.mark.parametrize(
    ("cut", "entries"),
    [
        # The entries that TTree::GetEntries counts.
        ("Jet_pt[1] != 25", [3, 4]),
        ("Jet_btag[1] && x > 0", [2]),
        ("Max$(Jet_pt) < 60", [0, 1, 4, 5]),
        ("x % 5 == 0", [0, 1, 2, 3, 4, 5]),
        ("100 / x > 3", [0, 4]),
        ("sqrt(x) > 5.2", [1, 2, 5]),
        ("TMath::Sqrt(x) > 5.2", [2, 5]),
        ("Alt$(Jet_pt[1] < 30, 1)", [0, 1, 2, 5]),
        ("flags & 4", [2, 3, 4]),
        ("flags >> 1 & 0x1", [4, 5]),
        ("x > 0 & nJet >= 2", [2, 4]),
        ("nJet", [1, 2, 3, 4]),
        ("(x > 0) * (nJet > 1)", [2, 4]),
        ("MinIf$(Jet_pt, Jet_btag) > 40", [1, 3]),
        ("Sum$(Jet_pt * (Iteration$ < 2)) == 180", [3]),
        ("@Jet_pt.size() == 2 && Jet_pt.at(1) > 30", [4]),
        ("MissingET.MET > 30 && nJet > 1", [3, 4]),
        ('channel == "ee"', [0, 2]),
        # ROOT drops an event that lacks the object, even where the other side of || is true.
        ("!(Jet_pt[1] > 30)", [0, 1, 2, 5]),
        ("!Jet_btag[0]", [0, 2, 4, 5]),
        ("x < 0 || Jet_pt[2] > 30", [1, 3]),
        ("Jet_btag[0] | Jet_btag[1]", [1, 2, 3]),
        # As uproot and cabinetry spell it.
        ("(x > 0) & ~good", [4, 5]),
        ("flags & ~4", [1, 3, 4, 5]),
        ("~(x > 0) | (flags == 2)", [1, 3, 5]),
        ("not good and x > 0 or nJet == 3", [3, 4, 5]),
        ("(nJet >= 2) & (Jet_pt[:, 1] > 30)", [3, 4]),
        ("ak.sum(Jet_pt > 42, axis=1) == 1", [1, 2, 4]),
        ("np.sign(x) == 0", [3]),
        ("all(Jet_pt > 30) && any(Jet_btag)", [1, 3]),
        ("`m(jj)` > 4", [5]),
    ],
)
def test_cuts(cut, entries):
    assert passing(cut) == entries


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("nJet / 2 - 1", [-1, -0.5, 0, 0.5, 0, -1]),
        ("good + good", [2, 0, 2, 2, 0, 0]),
        ("-nJet^2 + cos(pi) + 2^-1 + 1e-1*5", [0, -1, -4, -9, -4, 0]),
        ("Jet_pt[-1]", [NAN, 50, 25, 35, 40, NAN]),
        ("Jet_pt[nJet - 2]", [NAN, NAN, 80, 60, 45, NAN]),
        ("Sum$(Jet_pt[1:])", [0, 0, 25, 95, 40, 0]),
        ("Jet_pt[Jet_btag == 0][0]", [NAN, NAN, 80, 60, 45, NAN]),
        ("Sum$(Jet_pt[Jet_partner])", [0, 0, 105, 35, 90, 0]),
        ("prod(Jet_btag + 1)", [1, 2, 2, 2, 1, 1]),
        ("m(jj)", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_values(text, values):
    np.testing.assert_allclose(evaluate(text, EVENTS), values, atol=1e-15)


def test_whole_numbers_stay_exact_and_the_rest_is_double():
    events = {"event": np.array([2**63 + 1, 2**63 + 2], dtype="u8"), "x": np.array([0.1, 0.0], dtype="f4")}
    assert passing("event % 2 == 1", events) == passing(f"event == {2**63 + 1}", events) == [0]
    assert passing("x > 0.1", events) == [0]


def test_every_way_of_padding_a_list_gives_the_same_counts():
    padded = ak.pad_none(EVENTS["Jet_pt"], 3, clip=True)
    frame = np.fromiter(EVENTS["Jet_pt"].tolist(), dtype=object)
    for jets in (
        frame,
        ak.to_numpy(padded),
        padded,
        ak.to_numpy(ak.fill_none(padded, NAN)),
        EVENTS["Jet_pt"][::-1][::-1],
    ):
        assert Sample({"j": jets}, weight="Sum$(j) + 1000 * Length$(j)").total() == 8455
        assert passing("j[1] != 25", {"j": jets}) == [3, 4]


@pytest.mark.parametrize(
    "cut", ["x > 0", "x != 0", "!(x > 0)", "x", "j[0] > 0", "Sum$(j > 0) > 0", "len(j[j > 0]) > 0"]
)
def test_a_nan_never_decides_a_cut(cut):
    events = {"x": [1.0, NAN, 1.0], "j": [[1.0], [NAN, 2.0], []], "n": [1, 0, 1]}
    with pytest.raises(UserError, match="'[xj]' is NaN.*entry 1"):
        passing(cut, events)
    assert 1 not in passing(f"n > 0 && ({cut})", events)


@pytest.mark.parametrize("weight", ["100 / x", "log(x)", "sqrt(x)", "sign(sqrt(x))", "Jet_pt[0]", "flags % nJet"])
def test_an_undefined_weight_is_an_error(weight):
    with pytest.raises(UserError, match="NaN, infinite or absent"):
        Sample(EVENTS, weight=weight).total()


@pytest.mark.parametrize("cut", ["0.5 * (x > 0)", "nJet * (x > 0)", "x", "good ? 2 : 0", "2"])
def test_a_weight_in_a_cut_is_refused(cut):
    for sample in (Sample(EVENTS, cut=cut).selected("nJet > 0"), Sample(EVENTS, cut=both("nJet > 0", cut))):
        with pytest.raises(UserError, match="Move a weight to 'weight'"):
            sample.total()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "Cannot parse"),
        ("x.__class__", "Unknown branch"),
        ("exec(x)", "Unknown function 'exec'"),
        ("20 < x < 50", "chains comparisons"),
        ("flags & 4 != 0", "Add brackets"),
        ("2^3^2", "Add brackets"),
        ("(x > 0) ^ (nJet > 0)", "is a power"),
        ("~flags && x > 0", "Write ! instead"),
        ("Sum$(~Jet_btag | (Jet_pt > 50)) > 0", "Write ! instead"),
        ("x = 3", "write =="),
        ("(x > 3", "ends too early"),
        ("sqrt(x, 2)", "takes 1 argument"),
        ("ak.sum(Jet_pt, axis=0)", "axis=1"),
        ("Jet_Pt[0]", "Did you mean 'Jet_pt'"),
        ("mass(Jet[0])", "Unknown branch 'Jet_phi'"),
        ("Jet_pt > 30", "list per entry"),
        ("x[1] > 0", "single number per entry"),
        ("Sum$(Jet_pt > MissingET.MET)", "different lengths"),
        ("channel > 1", "not a number"),
        ("-" * 500 + "x", "nested"),
        ("x + " * 5000 + "x", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        passing(text)


def test_the_deepest_expression_allowed_is_evaluated():
    assert passing("abs(" * 190 + "x" + ")" * 190 + " > 50") == [2]


def test_what_reads_lists():
    assert [reads_lists(text) for text in ("max(x, 1)", "max(j)", "j[0]", "Sum$(j)")] == [False, True, True, True]


@pytest.fixture(scope="module")
def objects():
    rng = np.random.default_rng(3)

    def draw(size, **fixed):
        ranges = {"pt": (20, 200), "eta": (-2.5, 2.5), "phi": (-np.pi, np.pi), "mass": (1, 20)}
        return {name: rng.uniform(*limits, size) for name, limits in ranges.items()} | fixed

    counts = rng.integers(2, 6, 50)
    return (
        ak.unflatten(vector.zip(draw(counts.sum())), counts),
        vector.zip(draw(50, mass=np.zeros(50))),
        vector.zip(draw(50, eta=np.zeros(50), mass=np.zeros(50))),
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {"Jet_pt": "pt", "Jet_eta": "eta", "Jet_phi": "phi", "Jet_mass": "mass"},
        {"Jet.PT": "pt", "Jet.Eta": "eta", "Jet.Phi": "phi", "Jet.E": "energy"},
        {"Jet_Px": "px", "Jet_Py": "py", "Jet_Pz": "pz", "Jet_E": "energy"},
    ],
    ids=["mass", "energy", "cartesian"],
)
def test_four_vector_functions_agree_with_the_vector_library(objects, spelling):
    jets, lepton, met = objects
    columns = {name: getattr(jets, component) for name, component in spelling.items()}
    columns |= {"lep_pt": lepton.pt, "lep_eta": lepton.eta, "lep_phi": lepton.phi, "MET_pt": met.pt, "MET_phi": met.phi}
    pair, hard = jets[:, 0] + jets[:, 1], jets[jets.pt > 80]
    for text, wanted in {
        "mass(Jet[0] + Jet[1])": pair.mass,
        "rapidity(Jet[0] + Jet[1])": pair.rapidity,
        "eta(Jet[0] + Jet[1]) + phi(Jet[0] + Jet[1])": pair.eta + pair.phi,
        "energy(Jet[1]) + p(Jet[1]) + mass(Jet[1])": jets[:, 1].energy + jets[:, 1].p + jets[:, 1].mass,
        "pt(lep + MET)": (lepton + met).pt,
        "pt(lep - MET)": (lepton - met).pt,
        "mt(lep, MET)": np.sqrt((lepton.pt + met.pt) ** 2 - (lepton + met).pt ** 2),
        "dphi(Jet[0], MET)": jets[:, 0].deltaphi(met),
        "deta(Jet[0], lep)": jets[:, 0].deltaeta(lepton),
        "Min$(dR(Jet, lep))": ak.min(jets.deltaR(lepton), axis=1),
        "mass(Sum$(Jet))": ak.sum(jets, axis=1).mass,
        "pt(Sum$(Jet[pt(Jet) > 80]) + lep)": (ak.sum(hard, axis=1) + lepton).pt,
        "Length$(Jet[pt(Jet) > 80])": ak.num(hard),
    }.items():
        # A mass is the root of a difference of squares, which costs half of the 16 digits.
        np.testing.assert_allclose(evaluate(text, columns), ak.to_numpy(wanted), rtol=1e-8, atol=1e-8, err_msg=text)


def test_padding_is_no_object_and_only_the_needed_components_are_read():
    jets = {"pt": [[30.0, 40, -99], [50, 0, 0]], "eta": [[0, 0, -99], [0, 0, 0]], "phi": [[0, np.pi, -99], [1, 0, 0]]}
    columns = {f"Jet_{name}": np.array(values) for name, values in jets.items()}
    np.testing.assert_allclose(evaluate("mass(Jet[0] + Jet[1])", columns), [np.sqrt(4800), NAN])
    np.testing.assert_allclose(evaluate("pt(Sum$(Jet)) + 100 * Length$(Jet)", columns), [210, 150])
    assert branches("pt(Jet[0]) >= 30", columns, "") == {"Jet_pt"}
    assert passing("pt(Jet[0]) >= 30", columns) == [0, 1]
