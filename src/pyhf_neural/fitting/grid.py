"""Limits for a grid of signals on one background."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError, about
from pyhf_neural.fitting.prepared import PreparedWorkspace
from pyhf_neural.fitting.results import Limits
from pyhf_neural.fitting.searches import SignalSearch, probability
from pyhf_neural.fitting.templates import TemplateTables
from pyhf_neural.parallel import one_blas_thread, parallel_map
from pyhf_neural.workspace import files
from pyhf_neural.workspace.files import SignalPoint
from pyhf_neural.workspace.schema import checked_copy

log = logging.getLogger(__name__)

SIGNALS_PER_TASK = 10


@dataclass(frozen=True)
class _Background:
    """What all signals share. Only the samples that a patch adds or changes are checked and read again."""

    spec: Json
    patches: list[Any]
    measurement: str | None
    blind: Sequence[str]
    validation: Sequence[str]

    def _with_signal(self, point: SignalPoint, known: dict[int, TemplateTables]) -> PreparedWorkspace:
        index, spec = files.measurement_index(self.spec, self.measurement), self.spec
        for patch in (files.content(point.patch), *self.patches):
            spec = files.patched(spec, patch, index, f"'{point.name}'")

        def outline(node: Any) -> Any:
            """The workspace without the modifiers of the samples that are known to be valid."""
            if id(node) in known:
                return node | {"modifiers": []}
            if isinstance(node, dict):
                return {key: outline(value) if key in {"channels", "samples"} else value for key, value in node.items()}
            return list(map(outline, node)) if isinstance(node, list) else node

        checked_copy(outline(spec))
        return PreparedWorkspace(spec, self.measurement, self.blind, self.validation, known)

    def rows(self, confidence: float, toys: int | None, seed: int, points: list[SignalPoint]) -> list[Json]:
        known, rows = {id(sample): TemplateTables(sample) for _, sample in files.samples(self.spec)}, []
        for point in points:
            with about(f"Signal '{point.name}'"):
                prepared = self._with_signal(point, known)
            row = {"name": point.name, "values": list(point.values), "kind": prepared.kind, "notes": prepared.notes}
            keys = ("observed", "injected", "expected", "reliable")
            try:
                with one_blas_thread():
                    limit = SignalSearch(prepared).limit(confidence, toys, seed, curve=False)
                rows.append(row | {key: getattr(limit, key) for key in keys} | {"error": None})
            except UserError as error:
                rows.append(row | dict.fromkeys(keys) | {"error": str(error)})
        return rows


def _points(signals: Any, spec: Json, labels: Sequence[str]) -> tuple[list[str], list[SignalPoint]]:
    points: list[SignalPoint] = []
    for source in files.listed(signals):
        if isinstance(source, SignalPoint):
            points.append(source)
        elif isinstance(found := files.content(source), dict):
            own, more = files.signal_points(found, spec, source)
            if points and own != list(labels):
                raise UserError(f"One patchset has the labels {own}, and other signals have {list(labels)}.")
            labels, points = own, points + more
        else:
            name = Path(source).name.removesuffix(".gz").removesuffix(".json") if files.is_file(source) else len(points)
            points.append(SignalPoint(str(name), [], found))
    if not points:
        raise UserError("There are no signals. Give a patchset, or some patches.")
    for point in points:
        if len(point.values) != len(labels):
            raise UserError(f"The signal '{point.name}' has {len(point.values)} values, for the labels {list(labels)}.")
    return list(labels), points


def limits(
    workspace: Any,
    signals: Any,
    *,
    labels: Sequence[str] = (),
    patches: Sequence[Any] = (),
    measurement: str | None = None,
    blind: Sequence[str] = (),
    validation: Sequence[str] = (),
    confidence: float = 0.95,
    toys: int | None = None,
    seed: int = 0,
) -> Limits:
    """The CLs upper limit, with its expected bands, for each signal of a grid.

    Parameters
    ----------
    workspace
        The background's workspace, as for `Inference`.
    signals
        A patchset, or a list of JSON Patches or of ``SignalPoint(name, values, patch)``. Files may stand for either.
    labels
        What the values of the SignalPoints mean. A patchset has its own.
    patches
        JSON Patches to apply after each signal's.
    measurement, blind, validation
        As for `Inference`.
    confidence, toys, seed
        As for `Inference.limit`.

    Returns
    -------
    Limits
        A row for each signal. One that has no limit holds the reason, and does not stop the others.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> background = {
    ...     "channels": [{"name": "SR", "samples": [{"name": "background", "data": [100], "modifiers": []}]}],
    ...     "observations": [{"name": "SR", "data": [121]}],
    ...     "measurements": [{"name": "search", "config": {"poi": "mu", "parameters": []}}],
    ...     "version": "1.0.0",
    ... }
    >>> def adding(events):
    ...     mu = {"name": "mu", "type": "normfactor", "data": None}
    ...     sample = {"name": "signal", "data": [events], "modifiers": [mu]}
    ...     return [{"op": "add", "path": "/channels/0/samples/-", "value": sample}]
    >>> [row["observed"] for row in pn.limits(background, [adding(10), adding(40)]).rows]
    [4.017, 1.004]
    """
    spec = files.read_workspace(workspace)
    labels, points = _points(signals, spec, labels)
    background = _Background(spec, list(map(files.content, files.listed(patches))), measurement, blind, validation)
    tasks = [points[start : start + SIGNALS_PER_TASK] for start in range(0, len(points), SIGNALS_PER_TASK)]
    work = partial(background.rows, probability(confidence), toys, seed)
    rows = [row for task in parallel_map(work, tasks, label="Limits") for row in task]
    failures = [f"'{row['name']}' has no limit. {row['error']}" for row in rows if row["error"]]
    if len(failures) == len(rows):
        raise UserError(failures[0])
    few = sum(row["reliable"] is False for row in rows)
    warnings = failures + [f"{few} limits rest on too few events to trust the asymptotic formulas. Use toys."] * bool(
        few
    )
    for warning in warnings:
        log.warning("%s", warning)
    kinds, notes = {row.pop("kind") for row in rows}, dict.fromkeys(note for row in rows for note in row.pop("notes"))
    poi = spec["measurements"][files.measurement_index(spec, measurement)]["config"]["poi"]
    method, kind = "toys" if toys else "asymptotic", "expected" if "expected" in kinds else "observed"
    return Limits(poi, confidence, labels, method, rows, kind=kind, notes=[*warnings, *notes])
