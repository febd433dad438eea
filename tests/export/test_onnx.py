import json

import numpy as np
import onnxruntime
import toys


def test_onnx_gives_our_factors(reweighter, samples, rng, tmp_path, cli):
    reweighter.save(tmp_path / "model")
    cli("export", "onnx", tmp_path / "model", "-o", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for events in (samples[0], toys.events(3000, rng), toys.events(1, rng)):
        np.testing.assert_allclose(
            session.run(["factor"], {"objects": reweighter.inputs(events)})[0], reweighter(events), rtol=1e-5
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["slots"]) == ["Jet1", "Jet2", "Jet3"]
