"""A run's output folder. A run replaces or deletes only what a run wrote there, and one run works in it at a time."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from pyhf_neural.errors import UserError
from pyhf_neural.storage import PARTIAL, checksum, claiming, is_input, read_json

log = logging.getLogger(__name__)

RECORDS = ".steps"


class OutputFolder:
    """The ledger lists each file and checksum before the file is put in place, so it survives an interruption."""

    def __init__(self, path: Path) -> None:
        self.path, self.records = path, path / RECORDS
        self.ledger = self.records / "written.txt"
        # A step's receipt proves ownership too, and is all that a folder from version 0.1 has.
        receipts = (read_json(receipt)["outputs"] for receipt in self.records.glob("*.json"))
        self.written = {entry for outputs in receipts for entry in outputs.items()}
        for line in self.ledger.read_text("utf-8").splitlines() if self.ledger.exists() else ():
            self.written.add((line[65:], line[:64]))

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def holds(self, relative: str, digest: str) -> bool:
        """Whether the file is there, with this checksum."""
        return (self.path / relative).is_file() and checksum(self.path / relative) == digest

    def require_free(self, names: Iterable[str]) -> None:
        known = {name for name, _ in self.written}
        if taken := [name for name in names if name not in known and (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {', '.join(taken)}, which no run wrote, and this run would replace. "
                "Choose another folder, or move what you want to keep."
            )

    def claim(self, target: Path, finished: Path) -> None:
        if not target.is_relative_to(self.path) or target.is_relative_to(self.records):
            return
        name, digest = self.relative(target), checksum(finished)
        if target.exists() and (old := checksum(target)) != digest and (name, old) not in self.written:
            self.require_free([name])
            kept = target.rename(target.with_name(f"{target.stem}.edited-{old[:8]}{target.suffix}"))
            log.warning("%s was changed after the last run. That version is kept as %s.", target, kept.name)
        if (name, digest) not in self.written:
            self.written.add((name, digest))
            with self.ledger.open("a", encoding="utf-8") as ledger:
                ledger.write(f"\n{digest} {name}")

    def remove_others(self, current: set[str]) -> None:
        """Delete what earlier runs wrote and this one didn't, which would pass for current.

        Files that were changed since stay, and so do trained models, which are costly.
        """
        for name, digest in self.written:
            stale = name not in current and not name.startswith("models/")
            if stale and self.holds(name, digest) and not is_input(self.path / name):
                (self.path / name).unlink()


@contextmanager
def output_folder(path: Path) -> Iterator[OutputFolder]:
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Give a folder for the outputs.")
    try:
        (path / RECORDS).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / RECORDS / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another run is writing to {path}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror or error}") from error
    with lock:
        for partial in path.rglob(f"{PARTIAL}*"):
            partial.unlink()
        folder = OutputFolder(path)
        with claiming(folder.claim):
            yield folder
