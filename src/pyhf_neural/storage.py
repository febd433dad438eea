"""Writing files safely, and the format versions of what users store."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.errors import UserError, reading

FORMAT_VERSIONS = {"reweighter": 2, "unfolder": 2, "spectrum": 2, "variations": 2, "modifiers": 1}
PARTIAL = ".partial-pyhf-neural-"
_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())
_claim: ContextVar[Callable[[Path, Path], None] | None] = ContextVar("claim", default=None)


def stamp(kind: str) -> Json:
    """The keys that every stored file of this kind starts with."""
    return {"format": f"pyhf-neural {kind}", "format_version": FORMAT_VERSIONS[kind]}


def check_stamp(header: Any, kind: str, path: PathLike) -> None:
    found = header.get("format") if isinstance(header, dict) else None
    if found != stamp(kind)["format"]:
        raise UserError(f"{path} is not a pyhf-neural {kind}" + (f", but a {found}." if found else "."))
    if not isinstance(header.get("format_version"), int):
        raise UserError(f"{path} is damaged: it has no format version.")
    if header["format_version"] > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade pyhf-neural."
        )


@contextmanager
def protecting(inputs: Iterable[PathLike], output: PathLike | None = None) -> Iterator[None]:
    """Inside, nothing is written over these files, under any name or link. `output` is checked before work starts."""
    token = _inputs.set((*_inputs.get(), *(Path(source) for source in inputs if Path(source).exists())))
    try:
        if output is not None:
            _check_target(Path(output))
        yield
    finally:
        _inputs.reset(token)


@contextmanager
def claiming(claim: Callable[[Path, Path], None]) -> Iterator[None]:
    """Inside, `claim(target, finished)` is called before any file is put in place, and may refuse."""
    token = _claim.set(claim)
    try:
        yield
    finally:
        _claim.reset(token)


def is_input(path: Path) -> bool:
    return path.exists() and any(path.samefile(source) for source in _inputs.get())


def _check_target(target: Path) -> None:
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give the name of a file to write.")
    if is_input(target):
        raise UserError(f"{target} is an input, and would be overwritten. Choose another output.")
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not a regular file, and would be replaced by one. Choose another output.")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is written whole."""
    target = Path(path)
    _check_target(target)
    partial = target.with_name(f"{PARTIAL}{os.getpid()}-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if claim := _claim.get():
                claim(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}") from error


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: PathLike, content: Any, *, indent: int | None = 1) -> None:
    text = json.dumps(content, indent=indent, allow_nan=False, default=lambda array: array.tolist())
    write_bytes(path, (text + "\n").encode())


def parse_json(raw: bytes, source: object) -> Any:
    """A repeated key is an error, since JSON readers silently keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        content = dict(pairs)
        if len(content) < len(pairs):
            keys = [key for key, _ in pairs]
            raise UserError(f"{source} repeats the key '{max(keys, key=keys.count)}'.")
        return content

    with reading(source):
        return json.loads(raw, object_pairs_hook=unique)


def read_json(path: PathLike) -> Any:
    with reading(path):
        return parse_json(Path(path).read_bytes(), path)


def checksum(path: PathLike) -> str:
    with reading(path), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name(name: str) -> str:
    """A user's name as one path component. Distinct names stay distinct."""
    if re.fullmatch(r"[A-Za-z0-9_]{1,80}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:80]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
