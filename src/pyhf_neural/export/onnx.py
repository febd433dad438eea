"""A reweighter as one ONNX graph, with its features, folds and calibration."""

import copy
import json
import logging
import warnings
from typing import TYPE_CHECKING

import torch

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError, optional
from pyhf_neural.reweight.deepsets import DeepSets
from pyhf_neural.storage import write_bytes

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter


def write_onnx(reweighter: "Reweighter", path: PathLike) -> None:
    """The graph maps `objects`, as `Reweighter.inputs` gives them, to `factor`. Its metadata name the slots."""
    optional("onnxscript", "onnx")
    ratio = copy.deepcopy(reweighter.ratio).cpu()
    if not isinstance(ratio.learner, DeepSets):
        raise UserError("Only the DSNN can be exported to ONNX, not the BDT.")
    slots = ratio.learner.slots
    example = torch.ones(3, len(slots.names), slots.width)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            ratio,
            (example,),
            input_names=["objects"],
            output_names=["factor"],
            dynamic_shapes=[{0: "events"}],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    # Each node's metadata hold the exporting machine's source paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(
        slots=json.dumps(slots.names),
        columns=json.dumps({each.name: ["pt", "eta", "phi", "mass", *each.spec.extra] for each in slots.collections}),
        yield_ratio=repr(float(reweighter.yield_ratio)),
    )
    write_bytes(path, program.model_proto.SerializeToString())
