"""The error that a user can mend, and helpers to word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause; the command line prints it without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> UserError:
    """The error for a misspelt name, with the closest match."""
    options = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), options, n=1, cutoff=0.5)
    if close:
        hint = f" Did you mean '{options[close[0]]}'?"
    else:
        shown = list(options.values())
        hint = f" Known: {', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}." if shown else ""
    return UserError(f"Unknown {kind} {name!r}{f' in {where}' if where else ''}.{hint}")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Prefix any UserError raised inside with what it is about."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{subject}: {error}") from error


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Name the file when a reader fails. Each library has its own exceptions for a truncated file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"Cannot read {path}: {cause}") from error


def optional(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {module}. Install pyhf-neural with its '{extra}' extra.") from error
