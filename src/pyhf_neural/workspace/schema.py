"""What a valid workspace is: pyhf's JSON schema, and what that lets through but then fits wrongly.

The schema is stated again here as types, since pydantic checks them a thousand times faster than pyhf's validator.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, StrictBool, StrictInt, StrictStr, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError, unknown

_closed = with_config(ConfigDict(extra="forbid"))
_filled, _in_order = Field(min_length=1), Field(union_mode="left_to_right")
# Whole numbers stay whole, since a patchset holds a digest of its workspace's text.
_Number = Annotated[StrictInt | Annotated[float, Field(strict=True, allow_inf_nan=False)], _in_order]
_Positive = Annotated[
    Annotated[StrictInt, Field(gt=0)] | Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0)], _in_order
]
_Bound = Annotated[StrictInt | Annotated[float, Field(strict=True)], _in_order]
_Numbers = Annotated[list[_Number], _filled]


@_closed
class _Shifts(TypedDict):
    hi_data: _Numbers
    lo_data: _Numbers


@_closed
class _Norms(TypedDict):
    hi: _Positive
    lo: _Positive


@_closed
class _HistosysJson(TypedDict):
    name: StrictStr
    type: Literal["histosys"]
    data: _Shifts


@_closed
class _NormsysJson(TypedDict):
    name: StrictStr
    type: Literal["normsys"]
    data: _Norms


@_closed
class _LumiJson(TypedDict):
    name: Literal["lumi"]
    type: Literal["lumi"]
    data: None


@_closed
class _FactorJson(TypedDict):
    name: StrictStr
    type: Literal["normfactor", "shapefactor"]
    data: None


@_closed
class _ErrorsJson(TypedDict):
    name: StrictStr
    type: Literal["shapesys", "staterror"]
    data: _Numbers


@_closed
class _SampleJson(TypedDict):
    name: StrictStr
    data: _Numbers
    modifiers: list[
        Annotated[_HistosysJson | _NormsysJson | _LumiJson | _FactorJson | _ErrorsJson, Field(discriminator="type")]
    ]


@_closed
class _ChannelJson(TypedDict):
    name: StrictStr
    samples: Annotated[list[_SampleJson], _filled]


@_closed
class _ObservationJson(TypedDict):
    name: StrictStr
    data: _Numbers


@_closed
class _ParameterJson(TypedDict):
    name: StrictStr
    auxdata: NotRequired[_Numbers]
    sigmas: NotRequired[_Numbers]
    factors: NotRequired[_Numbers]
    inits: NotRequired[_Numbers]
    bounds: NotRequired[Annotated[list[Annotated[list[_Bound], Field(min_length=2, max_length=2)]], _filled]]
    fixed: NotRequired[StrictBool]


@_closed
class _ConfigJson(TypedDict):
    poi: StrictStr
    parameters: list[_ParameterJson]


@_closed
class _MeasurementJson(TypedDict):
    name: StrictStr
    config: _ConfigJson


@_closed
class _WorkspaceJson(TypedDict):
    channels: Annotated[list[_ChannelJson], _filled]
    observations: Annotated[list[_ObservationJson], _filled]
    measurements: Annotated[list[_MeasurementJson], _filled]
    version: Literal["1.0.0"]


_WORKSPACE = TypeAdapter(_WorkspaceJson)


def _explained(spec: Any, error: ValidationError) -> UserError:
    """Where the first mistake is, both by names and as a path."""
    errors = error.errors(include_url=False)
    # A number fails twice, as a whole number and then as a float. The second says more.
    first = errors[1] if str(errors[0]["loc"][-1:]).endswith("int',)") else errors[0]
    node, path, names, key = spec, "", [], ""
    for step in first["loc"]:
        if isinstance(step, int) and isinstance(node, list):
            node, path = node[step], f"{path}[{step}]"
            if isinstance(node, dict) and "name" in node:
                names.append(f"{node.get('type', key.removesuffix('s'))} '{node['name']}'")
            elif key.endswith("data"):
                names.append(f"bin {step}")
        elif isinstance(node, dict) and (step in node or step == first["loc"][-1]):
            node, path, key = node.get(step), f"{path}.{step}", str(step)
    where = f" ({', '.join(names)})" if names else ""
    found = "" if isinstance(first["input"], dict | list) else f", not {str(first['input'])[:40]}"
    return UserError(f"Not a valid pyhf workspace, at '{path[1:] or 'the top'}'{where}: {first['msg']}{found}.")


def _unique(names: list[str], kind: str) -> None:
    if len(set(names)) < len(names):
        raise UserError(f"The {kind} '{max(names, key=names.count)}' appears twice.")


def _check_sample(sample: Json, bins: int) -> None:
    if len(sample["data"]) != bins:
        raise UserError(f"the yield has {len(sample['data'])} bins, and its channel {bins}.")
    modifiers = sample["modifiers"]
    if len({(each["type"], each["name"]) for each in modifiers}) < len(modifiers):
        _unique([f"{each['type']} {each['name']}" for each in modifiers], "modifier")
    for each in modifiers:
        if (data := each["data"]) is not None and each["type"] != "normsys":
            for values in data.values() if each["type"] == "histosys" else [data]:
                if len(values) != bins:
                    raise UserError(f"{each['type']} '{each['name']}' has {len(values)} bins, and its channel {bins}.")


def checked_copy(spec: Any) -> Json:
    """A copy of a workspace in plain dicts and lists, or the error that names what is wrong with it."""
    try:
        copy: Json = dict(_WORKSPACE.validate_python(spec))
    except ValidationError as error:
        raise _explained(spec, error) from error
    _unique([channel["name"] for channel in copy["channels"]], "channel")
    _unique([observation["name"] for observation in copy["observations"]], "observation")
    observed = {observation["name"]: len(observation["data"]) for observation in copy["observations"]}
    for channel in copy["channels"]:
        name, bins = channel["name"], len(channel["samples"][0]["data"])
        _unique([sample["name"] for sample in channel["samples"]], "sample")
        if name not in observed:
            raise unknown("observation", name, observed)
        if observed[name] != bins:
            raise UserError(f"The data of '{name}' have {observed[name]} bins, and its channel {bins}.")
        for sample in channel["samples"]:
            try:
                _check_sample(sample, bins)
            except UserError as error:
                raise UserError(f"Sample '{sample['name']}' in channel '{name}': {error}") from error
    return copy
