"""Joining workspaces, and leaving channels out of one."""

from collections.abc import Collection

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.workspace.files import editable, made_up, mark_made_up, samples


def with_data_of(spec: Json, other: Json) -> Json:
    """`spec` with the observations of `other`, marked as made up where they are."""
    names = [channel["name"] for channel in spec["channels"]]
    spec = spec | {"observations": [each for each in other["observations"] if each["name"] in names]}
    marks = made_up(other)
    for kind in ("asimov", "blind"):
        if channels := [name for name in names if marks.get(name) == kind]:
            spec = mark_made_up(spec, channels, kind)
    return spec


def without(spec: Json, channels: Collection[str]) -> Json:
    """The workspace less some channels, and less the settings of parameters that only they had."""
    kept = spec | {
        key: [each for each in spec[key] if each["name"] not in channels] for key in ("channels", "observations")
    }
    before, after = ({m["name"] for _, sample in samples(each) for m in sample["modifiers"]} for each in (spec, kept))
    measurements = []
    for measurement in spec["measurements"]:
        parameters = [each for each in measurement["config"]["parameters"] if each["name"] not in before - after]
        measurements.append(measurement | {"config": measurement["config"] | {"parameters": parameters}})
    return kept | {"measurements": measurements}


def _suiting_both(mine: Json, other: Json, is_factor: bool) -> Json:
    """A normfactor gets the higher ceiling. Every other bound keeps some yield positive, so the tighter wins."""
    if "bounds" not in mine or "bounds" not in other:
        return other | mine
    (low, high), (other_low, other_high) = mine["bounds"][0], other["bounds"][0]
    return mine | {"bounds": [[max(low, other_low), (max if is_factor else min)(high, other_high)]]}


def combined(spec: Json, other: Json, poi: str | None) -> Json:
    """The channels of both. A parameter that both configure gets the bounds that suit both."""
    if shared := {name for name, _ in samples(spec)} & {name for name, _ in samples(other)}:
        raise UserError(f"'{min(shared)}' names both a region and the unfolded channel.")
    factors = {m["name"] for _, sample in samples(other) for m in sample["modifiers"] if m["type"] == "normfactor"}
    measurements = []
    for measurement in spec["measurements"]:
        parameters = {each["name"]: each for each in measurement["config"]["parameters"]}
        for each in other["measurements"][0]["config"]["parameters"]:
            parameters[each["name"]] = _suiting_both(parameters.get(each["name"], each), each, each["name"] in factors)
        config = {"poi": poi or measurement["config"]["poi"], "parameters": list(parameters.values())}
        measurements.append(measurement | {"config": config})
    lists = {key: [*spec[key], *other[key]] for key in ("channels", "observations")}
    return editable(spec | lists | {"measurements": measurements})
