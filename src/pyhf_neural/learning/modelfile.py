"""Model files: one safetensors file, with a JSON header. Loading one runs no code."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import safetensors
import safetensors.numpy

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.errors import UserError, reading
from pyhf_neural.storage import check_stamp, stamp, write_bytes

if TYPE_CHECKING:
    from torch import nn


def _digest(header: Json, arrays: Mapping[str, Array]) -> str:
    """Version 1 covers only the arrays' bytes. Later versions also cover the header and how the bytes are read."""
    digest = hashlib.sha256()
    if header["format_version"] > 1:
        layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
        described = {key: value for key, value in header.items() if key != "sha256"}
        digest.update(json.dumps([described, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def save_model(path: PathLike, kind: str, header: Json, parts: Mapping[str, Mapping[str, Array]]) -> None:
    arrays = {f"{part}/{name}": np.array(array, order="C") for part in parts for name, array in parts[part].items()}
    # Through JSON first, so that the checksum sees the header as a reader will.
    header = json.loads(json.dumps(stamp(kind) | header))
    header["sha256"] = _digest(header, arrays)
    write_bytes(path, safetensors.numpy.save(arrays, metadata={"header": json.dumps(header)}))


def load_model(path: PathLike, kind: str) -> tuple[Json, dict[str, dict[str, Array]]]:
    with reading(path), safetensors.safe_open(path, framework="numpy") as file:
        header = json.loads((file.metadata() or {}).get("header", "{}"))
        check_stamp(header, kind, path)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _digest(header, arrays) != header.get("sha256"):
        raise UserError(f"{path} is damaged: its content doesn't match its checksum.")
    parts: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        part, name = key.split("/", 1)
        parts.setdefault(part, {})[name] = array
    return header, parts


def state_of(module: "nn.Module") -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}


def restore(module: "nn.Module", state: Mapping[str, Array]) -> None:
    # Imported late, since the default reweighter is loaded and applied without torch.
    import torch

    # Training decides the size of some buffers.
    for name, buffer in module.named_buffers():
        if name in state:
            buffer.resize_(state[name].shape)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    module.eval()
