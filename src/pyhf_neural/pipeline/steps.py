"""A run's steps, each redone only if its inputs, its settings or a format changed, or its outputs are gone."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pyhf_neural.events.sample import Sample
from pyhf_neural.storage import FORMAT_VERSIONS, checksum, file_name, is_input, read_json, write_json

log = logging.getLogger(__name__)


class Steps:
    """A step's receipt is written after its outputs, so an interrupted step never counts as done."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.receipts = folder, folder / ".steps"
        self.checksum = cache(checksum)
        self.done: dict[str, bool] = {}
        for partial in folder.rglob(".partial-*"):
            partial.unlink()

    def _describe(self, thing: Any) -> Any:
        """Files count by content, so moving an analysis changes nothing."""
        if isinstance(thing, Path):
            return self.checksum(thing)
        if isinstance(thing, Sample):
            return [thing.paths, thing.tree, thing.weight, thing.cut, thing.scale]
        if isinstance(thing, BaseModel):
            return thing.model_dump()
        raise TypeError(f"A step can't depend on a {type(thing).__name__}.")

    def run(self, name: str, depends: Any, produce: Callable[[], Sequence[Path]]) -> None:
        text = json.dumps([version("pyhf-neural"), FORMAT_VERSIONS, depends], default=self._describe)
        key, receipt = hashlib.sha256(text.encode()).hexdigest(), self._receipt(name)
        old = read_json(receipt) if receipt.exists() else {"key": None, "outputs": {}}
        self.done[name] = old["key"] == key and all(self._intact(*output) for output in old["outputs"].items())
        log.info("%s %s", "Reusing" if self.done[name] else "Running", name)
        if not self.done[name]:
            outputs = {path.relative_to(self.folder).as_posix(): checksum(path) for path in produce()}
            self._remove({path: digest for path, digest in old["outputs"].items() if path not in outputs})
            write_json(receipt, {"key": key, "outputs": outputs})

    def file(self, name: str, depends: Any, relative: str, write: Callable[[Path], object]) -> Path:
        """A step with one output."""
        path = self.folder / relative
        self.run(name, depends, lambda: (write(path), [path])[1])
        return path

    def _receipt(self, name: str) -> Path:
        return self.receipts / f"{file_name(name)}.json"

    def _intact(self, relative: str, digest: str) -> bool:
        path = self.folder / relative
        return path.is_file() and checksum(path) == digest

    def _remove(self, outputs: dict[str, str]) -> None:
        """Only files that are as a step left them. Trained models stay, since they are costly."""
        for relative, digest in outputs.items():
            if (
                not relative.startswith("models/")
                and self._intact(relative, digest)
                and not is_input(self.folder / relative)
            ):
                (self.folder / relative).unlink()

    def finish(self) -> None:
        """Remove what earlier versions of the analysis wrote, which would pass for current."""
        current = {self._receipt(name) for name in self.done}
        kept = {relative for receipt in current for relative in read_json(receipt)["outputs"]}
        for receipt in set(self.receipts.glob("*.json")) - current:
            outputs = read_json(receipt)["outputs"]
            self._remove({relative: digest for relative, digest in outputs.items() if relative not in kept})
            if not any(relative.startswith("models/") for relative in outputs):
                receipt.unlink()
