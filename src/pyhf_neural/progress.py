"""Progress bars, on standard error and only where a person is watching."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_bars = Progress(*Progress.get_default_columns(), console=console, transient=True)
_lock = threading.Lock()


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of `total` steps. Bars nest, also across threads."""
    if total < 2 or not console.is_terminal:
        yield lambda: None
        return
    with _lock:
        _bars.start()
        task = _bars.add_task(label, total=total)
    try:
        yield lambda: _bars.advance(task)
    finally:
        with _lock:
            _bars.remove_task(task)
            if not _bars.tasks:
                _bars.stop()
