"""fixtures/v1 holds one file of each format, as released. Never regenerate them: a new version gets a new folder."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import ROOT

import pyhf_neural as pn

FIXTURES = ROOT / "tests/fixtures/v1"
LOADERS = {"reweighter.safetensors": pn.Reweighter.load, "unfolder.safetensors": pn.Unfolder.load}
LOADERS |= {"spectrum.json": pn.Spectrum.load, "variations.json": pn.load_variations}


def results(folder, inputs):
    found = {
        name: pn.Reweighter.load(folder / f"{name}.safetensors")(inputs["events"]) for name in ("reweighter", "bdt")
    }
    unfolded = pn.Unfolder.load(folder / "unfolder.safetensors").unfold(inputs["jets"], draws=2)
    spectrum = pn.Spectrum.load(folder / "spectrum.json")
    return found | {
        "unfolded": unfolded["pt"] * unfolded["weight"],
        "folded": spectrum.fold(inputs["jets"]).values,
        "uncertainties": spectrum.uncertainties,
        "band": pn.load_variations(folder / "variations.json")["two"].band,
        "mu": pn.fit(folder / "workspace.json")["mu"],
    }


def test_released_files_give_the_same_results(cli):
    stored = json.loads((FIXTURES / "expected.json").read_text())
    for name, values in results(FIXTURES, stored["inputs"]).items():
        np.testing.assert_allclose(values, stored["results"][name], rtol=2e-3, err_msg=name)
    assert "DSNN" in cli("impacts", FIXTURES / "workspace.json")


@pytest.mark.parametrize("name", LOADERS)
def test_newer_version_is_refused(name, tmp_path):
    if name.endswith("json"):
        (tmp_path / name).write_text(json.dumps(json.loads((FIXTURES / name).read_text()) | {"format_version": 99}))
    else:
        with safetensors.safe_open(FIXTURES / name, "numpy") as file:
            header = json.loads(file.metadata()["header"]) | {"format_version": 99}
        safetensors.numpy.save_file({"a": np.zeros(1)}, tmp_path / name, {"header": json.dumps(header)})
    with pytest.raises(pn.UserError, match="format version 99.*Upgrade"):
        LOADERS[name](tmp_path / name)


@pytest.mark.parametrize("name", LOADERS)
def test_truncated_file(name, tmp_path):
    (tmp_path / name).write_bytes((FIXTURES / name).read_bytes()[:-100])
    with pytest.raises(pn.UserError, match=f"Cannot read.*{name}"):
        LOADERS[name](tmp_path / name)


def test_flipped_bit_in_a_model(tmp_path):
    content = bytearray((FIXTURES / "reweighter.safetensors").read_bytes())
    content[-50] ^= 1
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(pn.UserError, match="damaged"):
        pn.Reweighter.load(tmp_path / "model")
