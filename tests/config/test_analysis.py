import pytest
from helpers import SMALL_ANALYSIS

from pyhf_neural import UserError
from pyhf_neural.config.analysis import load_analysis


@pytest.fixture
def load(tmp_path):
    def call(content):
        (tmp_path / "a.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_analysis(tmp_path / "a.yml")

    return call


@pytest.mark.parametrize(
    "saved",
    [
        SMALL_ANALYSIS.replace("\n", "\r\n").encode(),
        SMALL_ANALYSIS.encode("utf-8-sig"),
        SMALL_ANALYSIS.encode("utf-16"),
        SMALL_ANALYSIS.replace("0.5", "5e-1")
        .replace("steps: 40", "steps: 4e1")
        .replace("3000", "3E3")
        .replace("[20,", "[020,"),
        "---\n# é\n" + SMALL_ANALYSIS.rstrip(),
    ],
    ids=["windows", "byte-order mark", "utf-16", "number spellings", "comments"],
)
def test_as_people_save_it(load, saved):
    assert load(saved) == load(SMALL_ANALYSIS)


def test_names_stay_text(load):
    analysis = load(
        "regions:\n" + "".join(f"  {name}: {{observable: x, bins: [0, 1]}}\n" for name in ("no", "1e5", "1.10", "2018"))
    )
    assert list(analysis.regions) == ["no", "1e5", "1.10", "2018"]


def test_anchors_and_relative_paths(load, tmp_path):
    analysis = load("samples:\n  a: &a {files: é x.root, scale: 2}\n  b: {<<: *a, scale: 3}")
    assert (analysis.samples["b"].files, analysis.samples["b"].scale) == ([tmp_path / "é x.root"], 3)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALL_ANALYSIS + "luminosity: 2", "line 21 repeats the key 'luminosity'"),
        (SMALL_ANALYSIS.replace("normfactor: mu}", "normfacter: mu}"), "samples.signal.*Did you mean 'normfactor'"),
        (SMALL_ANALYSIS.replace("sample: background", "sample: backgrond"), "Did you mean 'background'"),
        (SMALL_ANALYSIS.replace("[50, 120", "[150, 120"), "regions.two.bins: bin edges must rise"),
        (SMALL_ANALYSIS.replace("0.5", "0,5"), "luminosity.*'0,5'"),
        (SMALL_ANALYSIS.replace("0.5", "nan"), "luminosity"),
        (SMALL_ANALYSIS.replace("mu}", "mu, normsys: {x: [0, 1.1]}}"), "samples.signal.normsys.x"),
        ("layout: nanoad", "Did you mean 'nanoaod'"),
        ("regions: {a: {observable: x, bins: {start: 0, stop: 1, count: 1e9}}}", "10000"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
        ("a: " + "[" * 5000, "nested more than"),
        (BOMB, "more than 200000 values"),
        ("#" * 1_000_001, "larger than"),
        ("", "keys and values"),
        ("a:\n\tb: 1", "line 2"),
    ],
    ids=lambda value: value[:25],
)
def test_mistakes_name_their_cause(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)
