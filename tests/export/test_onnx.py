import json

import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from helpers import ROOT

import pyhf_neural as pn

# Single precision: the runtimes' logarithms and sums differ in their last bits.
ROUNDING = 1e-5


def factors(path, reweighter, events):
    session = onnxruntime.InferenceSession(path)
    return session.run(["factor"], {each.name: reweighter.inputs(events, each.name) for each in session.get_inputs()})[
        0
    ]


def test_onnx_gives_our_factors(reweighter, samples, rng, tmp_path, cli):
    reweighter.save(tmp_path / "model")
    cli("export", "onnx", tmp_path / "model", "-o", tmp_path / "model.onnx")
    for events in (samples[0], toys.events(3000, rng), toys.events(1, rng)):
        np.testing.assert_allclose(factors(tmp_path / "model.onnx", reweighter, events), reweighter(events), ROUNDING)
    model = onnx.load(tmp_path / "model.onnx")
    assert json.loads({each.key: each.value for each in model.metadata_props}["slots"]) == ["Jet1", "Jet2", "Jet3"]
    # onnxruntime 1.20 has these only in single precision.
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.value_info}
    angles = [node.output[0] for node in model.graph.node if node.op_type in {"Cos", "Sin", "Atan"}]
    assert {types[name] for name in angles} == {onnx.TensorProto.FLOAT}


def test_observables_beside_objects(tmp_path):
    folder = ROOT / "tests/fixtures/v2"
    reweighter = pn.Reweighter.load(folder / "reweighter.safetensors")
    events = json.loads((folder / "reweighter_expected.json").read_text())["events"]
    pn.write_onnx(reweighter, tmp_path / "model.onnx")
    np.testing.assert_allclose(factors(tmp_path / "model.onnx", reweighter, events), reweighter(events), ROUNDING)


def test_the_bdt_is_refused(tmp_path):
    with pytest.raises(pn.UserError, match="not the BDT"):
        pn.write_onnx(pn.Reweighter.load(ROOT / "tests/fixtures/v1/bdt.safetensors"), tmp_path / "model.onnx")
