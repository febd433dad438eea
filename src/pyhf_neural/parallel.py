"""One `map` for the whole package: in this process by default, on a Dask cluster inside `cluster()`."""

import logging
import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib.machinery import ModuleSpec
from itertools import islice
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from pyhf_neural.errors import UserError, optional
from pyhf_neural.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

#: How often the scheduler is asked for its workers. Batch systems take far longer than this to start one.
RECOUNT_SECONDS = 0.5

#: Even without a dashboard, a scheduler serves HTTP. On a free port, two runs at once don't collide.
QUIET_CLUSTER: dict[str, Any] = {
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.ERROR,
}

_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def cluster(where: Any) -> Iterator[Any]:
    """Spread the work inside a `with` block over a Dask cluster. The results are the same as without.

    Parameters
    ----------
    where
        A number of local processes to start, a scheduler's address, or a `distributed.Client`. With None, the work
        stays in this process.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> workers = None  # or 4, or "tcp://scheduler:8786"
    >>> with pn.cluster(workers):
    ...     pn.Sample({"HT": [120.0, 480.0]}, cut="HT > 200").total()
    1.0
    """
    with ExitStack() as stack:
        client = where
        if isinstance(where, int | str):
            distributed = optional("distributed", "dask")
            if str(where).isdigit():
                if int(where) < 1:
                    raise UserError("A cluster needs at least one worker.")
                stack.enter_context(_without_rerunning_the_script())
                local = distributed.LocalCluster(n_workers=int(where), threads_per_worker=1, **QUIET_CLUSTER)
                where = stack.enter_context(local)
            try:
                client = stack.enter_context(distributed.Client(where))
            except (OSError, ValueError) as error:
                raise UserError(f"Cannot reach a Dask scheduler at '{where}': {error}") from error
        stack.callback(_client.reset, _client.set(client))
        yield client


@contextmanager
def _without_rerunning_the_script() -> Iterator[None]:
    """A new process imports the user's script again, unless that is named `__main__`. Workers have no need of it."""
    script = sys.modules["__main__"]
    original, script.__spec__ = script.__spec__, ModuleSpec("__main__", None)
    try:
        yield
    finally:
        script.__spec__ = original


@cache
def _thread_pools(_loaded: tuple[bool, ...]) -> Any:
    return ThreadpoolController()


def one_blas_thread() -> Any:
    """A context for small matrices, where threads only wait for each other."""
    # Finding the libraries is slow, so it is redone only after an import that brings another BLAS.
    loaded = tuple(name in sys.modules for name in ("numpy", "scipy.linalg", "torch"))
    return _thread_pools(loaded).limit(limits=1, user_api="blas")


def portable(generate: Callable[[Item], Iterable[Result]]) -> Callable[[Item], Iterable[Result]]:
    """A generator streams in this process, but a cluster's worker must send all its results at once."""
    return generate if _client.get() is None else lambda item: list(generate(item))


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, label: str | None, threads: int = 1
) -> Iterator[Result]:
    """Yield results in order. Only a few are in flight, so memory doesn't grow with the number of items.

    Work without a `label` is a small part of a larger job: it shows no bar, and stays in this process.
    """
    client = _client.get() if label else None
    with ExitStack() as stack:
        advance = stack.enter_context(progress(label or "", len(items) if label else 0))
        if client is not None:
            # A task, unlike scattered data, is sent again when a worker dies.
            shared = _submit(client, partial(partial, function))
            results = _on_cluster(client, shared, items)
        elif threads > 1 and len(items) > 1:
            pool = ThreadPoolExecutor(threads)
            stack.callback(pool.shutdown, cancel_futures=True)
            results = _in_order(lambda item: pool.submit(function, item), items, threads + 1)
        else:
            results = (function(item) for item in items)
        for result in results:
            advance()
            yield result


def _submit(client: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    with warnings.catch_warnings():
        # A model or a block of arrays is sent once, on purpose. Dask's advice on that is of no use to our users.
        warnings.filterwarnings("ignore", "Sending large graph", UserWarning)
        return client.submit(function, *arguments, pure=False)


def _call(function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


def _on_cluster(client: Any, shared: Any, items: Sequence[Item]) -> Iterator[Any]:
    """Keep two tasks in flight for each of the cluster's threads, however many it has by now."""
    waiting, running, counted, ahead = iter(items), deque[Any](), -math.inf, 0
    for _ in items:
        while True:
            if time.monotonic() - counted >= RECOUNT_SECONDS:
                counted, ahead = time.monotonic(), 2 * max(1, sum(client.nthreads().values()))
            more = islice(waiting, max(0, ahead - len(running)))
            running.extend(_submit(client, _call, shared, item) for item in more)
            with suppress(TimeoutError):
                optional("distributed", "dask").wait(running[0], timeout=RECOUNT_SECONDS)
                break
        yield running.popleft().result()


def _in_order(submit: Callable[[Item], Any], items: Sequence[Item], ahead: int) -> Iterator[Any]:
    waiting = iter(items)
    running = deque(submit(item) for item in islice(waiting, ahead))
    while running:
        result = running.popleft().result()
        running.extend(submit(item) for item in islice(waiting, 1))
        yield result
