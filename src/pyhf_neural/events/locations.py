"""Where files are: local names and patterns, URLs, and the `file.root:Tree` spelling."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import fsspec

from pyhf_neural.aliases import PathLike
from pyhf_neural.errors import UserError, reading

#: A local file, or a URL. A URL stays text, since Path would merge its double slashes.
Location = Path | str


def is_url(name: PathLike) -> bool:
    return isinstance(name, str) and re.match(r"[A-Za-z][\w+.-]+://", name) is not None


def split_tree(name: PathLike) -> tuple[PathLike, str | None]:
    """`file.root:Tree` as the file and the tree. A file whose own name holds the colon is left whole."""
    found = re.fullmatch(r"(.*\.root(?:\.\d+|\?[^:]*)?|.*\*):([^:]+)", str(name), flags=re.IGNORECASE)
    if found is None or (not is_url(name) and Path(name).exists()):
        return name, None
    return found[1], found[2]


def _local_matches(pattern: Path) -> list[Location]:
    # Folders that exist are taken literally, so that brackets in their names are not wildcards.
    root = next(parent for parent in (pattern, *pattern.parents) if parent.exists())
    if root == pattern:
        if pattern.is_dir():
            raise UserError(f"{pattern} is a folder. Name the files in it, as in {pattern / '*.root'}.")
        return [pattern.absolute()]
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [path.absolute() for path in sorted({root / name for name in names}) if not path.is_dir()]


def _remote_matches(url: str) -> list[Location]:
    if "*" not in url.partition("?")[0]:
        return [url]
    with reading(url):
        system, pattern = fsspec.url_to_fs(url)
        return [system.unstrip_protocol(name) for name in sorted(system.glob(pattern))]


def locate(patterns: Iterable[PathLike]) -> list[tuple[Location, str | None]]:
    """The files that some names, patterns or URLs stand for, each with the tree that is named after a colon."""
    located: list[tuple[Location, str | None]] = []
    for pattern, tree in map(split_tree, patterns):
        with reading(pattern):
            found = _remote_matches(str(pattern)) if is_url(pattern) else _local_matches(Path(pattern).expanduser())
        if not found:
            raise UserError(f"No file matches {pattern}.")
        located += [(location, tree) for location in found]
    return located


def expand(patterns: Iterable[PathLike]) -> list[Location]:
    """The distinct files that some names, patterns or URLs stand for."""
    return list(dict.fromkeys(location for location, _ in locate(patterns)))


def fingerprint(location: Location) -> str:
    """Text that changes when the file does, got without reading it: its size, and its time or the server's tag."""
    with reading(location):
        if isinstance(location, Path):
            status = location.stat()
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
        system, path = fsspec.url_to_fs(location)
        try:
            info = system.info(path)
        except FileNotFoundError as error:
            raise UserError(f"Cannot find {location}. Check the name, and that the server can be reached.") from error
        keys = ("size", "ETag", "Digest", "Content-MD5", "Last-Modified", "LastModified", "mtime")
        return " ".join(str(info[key]) for key in keys if info.get(key) is not None)


def open_binary(location: Location) -> IO[Any]:
    return location.open("rb") if isinstance(location, Path) else fsspec.open(location, "rb").open()
