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

from pyhf_neural.errors import reading
from pyhf_neural.events.sample import Sample
from pyhf_neural.pipeline.folder import OutputFolder
from pyhf_neural.storage import FORMAT_VERSIONS, checksum, file_name, read_json, write_bytes, write_json

log = logging.getLogger(__name__)

# Below this size, summing a file again is as quick as looking its checksum up.
LARGE_FILE = 10_000_000


class Steps:
    """A step's receipt is written after its outputs, so an interrupted step never counts as done.

    `outputs` has the checksum of each file that the steps so far gave, and `read` the inputs that they depended on.
    """

    def __init__(self, output: OutputFolder) -> None:
        self.output, self.folder = output, output.path
        self.release = [version("pyhf-neural"), FORMAT_VERSIONS]
        self.checksum = cache(self._checksum)
        self.done: dict[str, bool] = {}
        self.read: list[Path] = []
        self.outputs: dict[str, str] = {}

    def _checksum(self, path: Path) -> str:
        """A large input is summed again only when the file system says that it was touched."""
        with reading(path):
            stat = path.stat()
        if not path.absolute().is_relative_to(self.folder.absolute()):
            self.read.append(path)
        if stat.st_size < LARGE_FILE:
            return checksum(path)
        state = _digest(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}")
        memo = self.output.records / "inputs" / file_name(path.name + _digest(str(path))[:8])
        if not (memo.exists() and memo.read_text().startswith(state)):
            write_bytes(memo, f"{state} {checksum(path)}".encode())
        return memo.read_text().split()[1]

    def _describe(self, thing: Any) -> Any:
        """Files count by content, so moving an analysis changes nothing."""
        if isinstance(thing, Path):
            return self.checksum(thing)
        if isinstance(thing, Sample):
            return thing.description()
        if isinstance(thing, BaseModel):
            return thing.model_dump()
        raise TypeError(f"A step can't depend on a {type(thing).__name__}.")

    def _key(self, depends: Any) -> str:
        return _digest(json.dumps([self.release, depends], default=self._describe))

    def _receipt(self, name: str) -> Path:
        return self.output.records / f"{file_name(name)}.json"

    def is_done(self, name: str, depends: Any) -> bool:
        """Whether an earlier run left this step's outputs, from the same inputs."""
        if not self._receipt(name).exists():
            return False
        old = read_json(self._receipt(name))
        return old["key"] == self._key(depends) and all(self.output.holds(*each) for each in old["outputs"].items())

    def run(self, name: str, depends: Any, produce: Callable[[], Sequence[Path]], *, quiet: bool = False) -> list[Path]:
        """Do a step unless it is done, and return its outputs."""
        self.done[name] = self.is_done(name, depends)
        log.log(logging.DEBUG if quiet else logging.INFO, "%s %s", "Reusing" if self.done[name] else "Running", name)
        if not self.done[name]:
            key, outputs = self._key(depends), {self.output.relative(path): checksum(path) for path in produce()}
            write_json(self._receipt(name), {"key": key, "outputs": outputs})
        outputs = read_json(self._receipt(name))["outputs"]
        self.outputs.update(outputs)
        return [self.folder / relative for relative in outputs]

    def file(
        self, name: str, depends: Any, relative: str, write: Callable[[Path], object], *, quiet: bool = False
    ) -> Path:
        """A step with one output."""
        path = self.folder / relative
        self.run(name, depends, lambda: (write(path), [path])[1], quiet=quiet)
        return path

    def finish(self) -> None:
        """Remove what earlier versions of the analysis wrote."""
        self.output.remove_others(set(self.outputs))
        for receipt in set(self.output.records.glob("*.json")) - set(map(self._receipt, self.done)):
            if not any(relative.startswith("models/") for relative in read_json(receipt)["outputs"]):
                receipt.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
