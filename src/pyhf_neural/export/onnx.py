"""A reweighter as one ONNX graph, with its features, its calibration and its memory of the training events."""

import copy
import json
import logging
import warnings
from typing import TYPE_CHECKING

import torch

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError, optional
from pyhf_neural.learning.training import isolated
from pyhf_neural.reweight.ratio import Ratio
from pyhf_neural.storage import write_bytes

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter

OPSET, IR_VERSION = 18, 10  # The oldest supported runtime, onnxruntime 1.20, reads these.


class _Graph(torch.nn.Module):
    def __init__(self, ratio: Ratio) -> None:
        super().__init__()
        self.ratio = copy.deepcopy(ratio)

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return self.ratio.factors(torch.cat([each.flatten(1) for each in inputs], dim=1))


@isolated()
def write_onnx(reweighter: "Reweighter", path: PathLike) -> None:
    """Write a reweighter as an ONNX model, whose output `factor` has one value for each event.

    Parameters
    ----------
    reweighter
        A trained DSNN. The graph's inputs are `objects` and `observables`, where it reads them, as
        `Reweighter.inputs` gives them. The graph applies no selection: its metadata hold that, and name the inputs.
    path
        The file to write.
    """
    optional("onnxscript", "onnx")
    if reweighter.settings.method != "dsnn":
        raise UserError("Only the DSNN can be exported to ONNX, not the BDT.")
    reader, slots = reweighter.factors.reader, reweighter.factors.reader.slots
    shapes = {"objects": (len(slots.names), slots.width), "observables": (len(reader.observables),)}
    examples = {name: torch.ones(3, *shape) for name, shape in shapes.items() if shape[0]}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            _Graph(reweighter.factors.ratio).cpu().eval(),
            (list(examples.values()),),
            input_names=list(examples),
            output_names=["factor"],
            dynamic_shapes=[[{0: torch.export.Dim.DYNAMIC}] * len(examples)],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # Each node's metadata hold the exporting machine's source paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.ir_version = IR_VERSION
    program.model.metadata_props.update(
        slots=json.dumps(slots.names),
        columns=json.dumps({each.name: ["pt", "eta", "phi", "mass", *each.spec.extra] for each in slots.collections}),
        observables=json.dumps(reader.observables),
        selection=reweighter.selection or "",
        yield_ratio=repr(float(reweighter.yield_ratio)),
    )
    write_bytes(path, program.model_proto.SerializeToString())
