"""Reading, checking, patching and writing workspaces."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jsonpatch
import jsonpointer
import numpy as np
import pyhf

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.errors import UserError, about, reading, unknown
from pyhf_neural.storage import read_json, write_json

_valid_forms: set[Any] = set()


def named(items: list[Json], name: str, kind: str, where: str = "") -> Json:
    for item in items:
        if item["name"] == name:
            return item
    raise unknown(kind, name, [item["name"] for item in items], where)


def samples(spec: Json) -> Iterator[tuple[str, Json]]:
    return ((channel["name"], sample) for channel in spec["channels"] for sample in channel["samples"])


def _unique(names: list[str], kind: str) -> None:
    if len(set(names)) < len(names):
        raise UserError(f"The {kind} '{max(names, key=names.count)}' appears twice.")


def _check_numbers(values: Sequence[float], bins: int, what: str) -> None:
    if len(values) != bins:
        raise UserError(f"{what} has {len(values)} bins, and its channel {bins}.")
    if not (finite := np.isfinite(values)).all():
        raise UserError(f"{what} is NaN or infinite in bin {np.argmin(finite)}.")


def check(spec: Json) -> None:
    """What pyhf's schema lets through, and then fits wrongly or fails on obscurely."""
    _unique([channel["name"] for channel in spec["channels"]], "channel")
    _unique([observation["name"] for observation in spec["observations"]], "observation")
    for channel in spec["channels"]:
        bins = len(channel["samples"][0]["data"])
        _unique([sample["name"] for sample in channel["samples"]], "sample")
        observation = named(spec["observations"], channel["name"], "observation")
        _check_numbers(observation["data"], bins, f"The data of '{channel['name']}'")
        for sample in channel["samples"]:
            with about(f"Sample '{sample['name']}' in channel '{channel['name']}'"):
                _check_numbers(sample["data"], bins, "the yield")
                _unique([f"{modifier['type']} {modifier['name']}" for modifier in sample["modifiers"]], "modifier")
                for modifier in sample["modifiers"]:
                    data, what = modifier["data"], f"{modifier['type']} '{modifier['name']}'"
                    if modifier["type"] == "normsys":
                        if not all(0 < value < np.inf for value in data.values()):
                            raise UserError(
                                f"{what} must be positive on both sides, not {data['lo']} and {data['hi']}."
                            )
                    else:
                        for values in data.values() if isinstance(data, dict) else filter(None, [data]):
                            _check_numbers(values, bins, what)


def _outline(spec: Any) -> Any:
    """One example of each form in a list. pyhf's schema treats all items alike, and takes seconds on thousands."""
    if isinstance(spec, dict):
        return {key: _outline(value) for key, value in spec.items()}
    if not isinstance(spec, list):
        return spec
    if not any(isinstance(item, dict | list) for item in spec):
        return spec if len(spec) < 4 else [*spec[:3], *{type(item): item for item in spec}.values()]
    return list({_form(item): item for item in map(_outline, spec)}.values())


def _form(item: Any) -> Any:
    if isinstance(item, dict):
        # Of the names, the schema knows only 'lumi'.
        return tuple(
            (key, value == "lumi" if key == "name" and isinstance(value, str) else _form(value))
            for key, value in item.items()
        )
    if isinstance(item, list):
        return tuple(map(_form, item))
    return item if isinstance(item, str) else type(item)


def as_workspace(spec: Any) -> pyhf.Workspace:
    try:
        if (form := _form(outline := _outline(spec))) not in _valid_forms:
            pyhf.schema.validate(outline, "workspace.json")
            _valid_forms.add(form)
    except pyhf.exceptions.InvalidSpecification:
        try:
            pyhf.schema.validate(spec, "workspace.json")
        except pyhf.exceptions.InvalidSpecification as error:
            reason = error.parent.message
            reason = reason if len(reason) < 200 else f"{reason[:120]} ... {reason[-60:]}"
            raise UserError(f"Not a valid pyhf workspace, at '{error.path or 'the top'}': {reason}") from error
    check(spec)
    return pyhf.Workspace(spec, validate=False)


def _content(source: Any) -> Any:
    return read_json(source) if isinstance(source, str | os.PathLike) else source


def _patched(spec: Json, source: Any, name: str | None, measurement: int) -> Json:
    patch = _content(source)
    if isinstance(patch, dict):
        with reading(source if patch is not source else "the patchset"):
            patchset = pyhf.PatchSet(patch)
            patchset.verify(spec)
        if name is None and len(patchset) > 1:
            raise UserError(
                f"The patchset holds {len(patchset)} patches, such as '{patchset.patches[0].name}'. Name one."
            )
        patch = named(
            [{"name": each.name, "patch": each} for each in patchset], name or patchset.patches[0].name, "patch"
        )["patch"]
    try:
        # pyhf patches the model, which keeps the measurement's parameters at its top level.
        moved = f"/measurements/{measurement}/config"
        operations = [
            each | {"path": moved + each["path"]} if each["path"].startswith("/parameters") else each for each in patch
        ]
        return jsonpatch.apply_patch(spec, operations)
    except (
        jsonpatch.JsonPatchException,
        jsonpointer.JsonPointerException,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        raise UserError(
            f"The patch {source if patch is not source else ''} doesn't fit the workspace: {str(error)[:200]}"
        ) from error


def load_workspace(
    source: Any, patches: Sequence[Any] = (), *, patch_name: str | None = None, measurement: str | None = None
) -> pyhf.Workspace:
    """A checked copy of a workspace, given as a file or a dict, with patches or patchsets applied in order."""
    spec = _content(source)
    with about(source if spec is not source else "The workspace"):
        if patches:
            measurements = as_workspace(spec)["measurements"]
            index = measurements.index(named(measurements, measurement, "measurement")) if measurement else 0
            for patch in patches:
                spec = _patched(dict(spec), patch, patch_name, index)
        return as_workspace(dict(spec) if isinstance(spec, dict) else spec)


def editable(workspace: Any) -> Json:
    return dict(load_workspace(workspace))


def save_workspace(path: PathLike, workspace: Any) -> None:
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
