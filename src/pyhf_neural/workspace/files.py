"""Reading, patching and writing workspaces, and marking the data in them that are made up."""

import copy
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import fsspec
import jsonpatch
import jsonpointer
import numpy as np

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.errors import UserError, about, reading, unknown
from pyhf_neural.storage import parse_json, write_json
from pyhf_neural.workspace.schema import checked_copy

if TYPE_CHECKING:
    import pyhf

_MARK = re.compile(r"made-up data \((blind|asimov)\) in (.*), digest (\w+)", re.S)


class SignalPoint(NamedTuple):
    """One signal of a grid: its `values`, such as masses, and the JSON Patch that adds it to the background."""

    name: str
    values: Sequence[float | str]
    patch: Any


def named(items: list[Json], name: str, kind: str, where: str = "") -> Json:
    for item in items:
        if item["name"] == name:
            return item
    raise unknown(kind, name, [item["name"] for item in items], where)


def samples(spec: Json) -> Iterator[tuple[str, Json]]:
    return ((channel["name"], sample) for channel in spec["channels"] for sample in channel["samples"])


def measurement_index(spec: Json, name: str | None) -> int:
    return int(spec["measurements"].index(named(spec["measurements"], name, "measurement"))) if name else 0


class _Unshared(dict[str, Any]):
    """A dict that nobody else holds. pyhf would copy it once more, which takes seconds for a large workspace."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _wrapped(own: Json) -> "pyhf.Workspace":
    import pyhf

    return pyhf.Workspace(_Unshared(own), validate=False)


def as_workspace(spec: Any) -> "pyhf.Workspace":
    return _wrapped(checked_copy(spec))


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def listed(sources: Any) -> list[Any]:
    """One file, patchset or signal stands for a list of it alone."""
    return [sources] if is_file(sources) or isinstance(sources, dict | SignalPoint) else list(sources)


def content(source: Any) -> Any:
    """The JSON in a file or behind a URL, compressed or not. Anything else is taken to be the content itself."""
    if not is_file(source):
        return source
    with reading(source), fsspec.open(os.fspath(source), "rb", compression="infer", expand=False) as file:
        return parse_json(file.read(), source)


def signal_points(patchset: Json, spec: Json, source: object) -> tuple[list[str], list[SignalPoint]]:
    """A patchset's labels and patches, once its digest shows that it was made for this workspace."""
    import pyhf

    with reading(source if is_file(source) else "the patchset"):
        checked = pyhf.PatchSet(patchset)
        checked.verify(spec)
    return list(checked.labels), [SignalPoint(each.name, list(each.values), each.patch) for each in checked]


def _copied_along(node: Any, steps: Sequence[str]) -> Any:
    """With each container on the way copied, so that a change at its end leaves the original as it is."""
    node = copy.copy(node)
    if steps:
        key = int(steps[0]) if isinstance(node, list) else steps[0]
        node[key] = _copied_along(node[key], steps[1:])
    return node


def patched(spec: Json, operations: Any, measurement: int, name: object) -> Json:
    """The result shares with `spec` all that the patch leaves alone."""
    try:
        spec = dict(spec)
        for each in operations:
            # pyhf patches the model, which keeps the measurement's parameters at its top level.
            path = f"/measurements/{measurement}/config" * each["path"].startswith("/parameters") + each["path"]
            moves = each["op"] == "move"
            spec = spec if moves else _copied_along(spec, jsonpointer.JsonPointer(path).parts[:-1])
            spec = jsonpatch.apply_patch(spec, [each | {"path": path}], in_place=not moves)
    except (
        jsonpatch.JsonPatchException,
        jsonpointer.JsonPointerException,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        raise UserError(f"The patch {name} doesn't fit the workspace: {str(error)[:200]}") from error
    return spec


def _operations(spec: Json, source: Any, name: str | None) -> Any:
    if not isinstance(patch := content(source), dict):
        return patch
    points = {point.name: point.patch for point in signal_points(patch, spec, source)[1]}
    if name is None and len(points) > 1:
        raise UserError(
            f"The patchset holds {len(points)} patches, such as '{next(iter(points))}'. Name one, or ask for the "
            "`limits` of all."
        )
    if name is not None and name not in points:
        raise unknown("patch", name, points)
    return points[name or next(iter(points))]


def read_workspace(
    source: Any, patches: Sequence[Any] = (), *, patch_name: str | None = None, measurement: str | None = None
) -> Json:
    """As `load_workspace`, but a plain dict, which needs no pyhf."""
    spec = content(source)
    with about(source if is_file(source) else "The workspace"):
        spec = checked_copy(spec)
        for patch in listed(patches):
            operations, name = _operations(spec, patch, patch_name), patch if is_file(patch) else "given"
            spec = patched(spec, operations, measurement_index(spec, measurement), name)
        return checked_copy(spec) if patches else spec


def load_workspace(
    source: Any, patches: Sequence[Any] = (), *, patch_name: str | None = None, measurement: str | None = None
) -> "pyhf.Workspace":
    """Read and check a workspace, and apply patches to it.

    Parameters
    ----------
    source
        A dict, or the path or URL of a JSON file, which may be compressed, as in ``workspace.json.gz``.
    patches
        JSON Patches or patchsets, given in the same ways. They are applied in order.
    patch_name
        Which patch of a patchset.
    measurement
        The measurement whose parameters a patch of ``/parameters`` changes. The default is the first.

    Returns
    -------
    pyhf.Workspace
        A copy, which shares nothing with `source`.
    """
    return _wrapped(read_workspace(source, patches, patch_name=patch_name, measurement=measurement))


def _digests(spec: Json) -> dict[str, str]:
    numbers = {each["name"]: np.array(each["data"], dtype="<f8") + 0.0 for each in spec["observations"]}
    return {name: hashlib.sha256(data.tobytes()).hexdigest()[:16] for name, data in numbers.items()}


def mark_made_up(workspace: Any, channels: Iterable[str], kind: Literal["blind", "asimov"] = "blind") -> Json:
    """Say inside a workspace that these channels' data were not observed. Fits of it then give expected results.

    The mark is an entry in each measurement's list of parameters, which pyhf ignores. It holds a digest of the numbers,
    so it follows them when channels are renamed or combined, and lapses when other data are put in their place.

    Parameters
    ----------
    workspace
        A dict or a ``pyhf.Workspace``. It is not changed.
    channels
        The names of the channels.
    kind
        With ``"blind"``, the numbers only fill a gap, and fits use the expectation from the other channels. With
        ``"asimov"``, they were chosen on purpose, and are fitted as they are.

    Returns
    -------
    dict
        The marked workspace.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> spec = {
    ...     "observations": [{"name": "SR", "data": [4.2, 1.3]}],
    ...     "measurements": [{"name": "search", "config": {"poi": "mu", "parameters": []}}],
    ... }
    >>> pn.made_up(pn.mark_made_up(spec, ["SR"]))
    {'SR': 'blind'}
    """
    if kind not in ("blind", "asimov"):
        raise unknown("kind of made-up data", kind, ["blind", "asimov"])
    digests, kinds = _digests(workspace), made_up(workspace)
    for name in [channels] if isinstance(channels, str) else channels:
        kinds[named(workspace["observations"], name, "channel")["name"]] = kind
    marks = [f"made-up data ({each}) in {name}, digest {digests[name]}" for name, each in sorted(kinds.items())]
    measurements = []
    for each in workspace["measurements"]:
        others = [entry for entry in each["config"]["parameters"] if not _MARK.fullmatch(entry["name"])]
        measurements.append(each | {"config": each["config"] | {"parameters": others + [{"name": m} for m in marks]}})
    return dict(workspace) | {"measurements": measurements}


def made_up(workspace: Any) -> dict[str, str]:
    """The channels of a workspace whose data are marked as made up, each with its kind. See `mark_made_up`."""
    names = [entry["name"] for each in workspace["measurements"] for entry in each["config"]["parameters"]]
    marks = [match.groups() for name in names if (match := _MARK.fullmatch(name))]
    digests = _digests(workspace) if marks else {}
    return {
        channel: kind
        for kind, name, digest in marks
        for channel in digests
        if digests[channel] == digest and (channel == name or digests.get(name) != digest)
    }


def editable(workspace: Any) -> Json:
    return read_workspace(workspace)


def save_workspace(path: PathLike, workspace: Any) -> None:
    """Write a workspace as JSON. An earlier file of that name stays whole until the new one is."""
    write_json(path, dict(workspace))


def make_patch(before: Json, after: Json) -> list[Json]:
    """The JSON Patch between two workspaces. Lists are compared by position, since edits here append or replace."""

    def differences(old: Any, new: Any, path: str) -> Iterator[Json]:
        if old == new:
            return
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            for key in old:
                yield from differences(old[key], new[key], f"{path}/{key}")
        elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new) and isinstance(new[0], dict):
            for index, item in enumerate(old):
                yield from differences(item, new[index], f"{path}/{index}")
            yield from ({"op": "add", "path": f"{path}/-", "value": item} for item in new[len(old) :])
        else:
            yield {"op": "replace", "path": path, "value": new}

    return list(differences(dict(before), dict(after), ""))


def model_patch(patch: list[Json]) -> list[Json]:
    """The same patch for `pyhf fit -p`, which patches only the channels and the first measurement's parameters."""
    moved = [each | {"path": each["path"].removeprefix("/measurements/0/config")} for each in patch]
    return [each for each in moved if each["path"].startswith(("/channels", "/parameters"))]
