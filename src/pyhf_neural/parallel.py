"""One `map` for the whole package: in this process by default, on a Dask cluster inside `cluster()`."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from pyhf_neural.errors import UserError, optional
from pyhf_neural.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def cluster(where: Any) -> Iterator[Any]:
    """Spread the work inside over a number of local processes, a scheduler's address or a `distributed.Client`.

    With None, the work stays in this process.
    """
    with ExitStack() as stack:
        client = where
        if isinstance(where, int | str):
            distributed = optional("distributed", "dask")
            if str(where).isdigit():
                if int(where) < 1:
                    raise UserError("A cluster needs at least one worker.")
                local = distributed.LocalCluster(
                    n_workers=int(where), threads_per_worker=1, dashboard_address=None, silence_logs=logging.ERROR
                )
                where = stack.enter_context(local)
            try:
                client = stack.enter_context(distributed.Client(where))
            except (OSError, ValueError) as error:
                raise UserError(f"Cannot reach a Dask scheduler at '{where}': {error}") from error
        stack.callback(_client.reset, _client.set(client))
        yield client


_blas = cache(ThreadpoolController)


def one_blas_thread() -> Any:
    """A context for small matrices, where threads only wait for each other."""
    return _blas().limit(limits=1, user_api="blas")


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
            shared = client.submit(partial(partial, function), pure=False)
            ahead = 2 * max(1, sum(client.nthreads().values()))
            results = _in_order(lambda item: client.submit(_call, shared, item, pure=False), items, ahead)
        elif threads > 1 and len(items) > 1:
            pool = ThreadPoolExecutor(threads)
            stack.callback(pool.shutdown, cancel_futures=True)
            results = _in_order(lambda item: pool.submit(function, item), items, threads + 1)
        else:
            results = (function(item) for item in items)
        for result in results:
            advance()
            yield result


def _call(function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


def _in_order(submit: Callable[[Item], Any], items: Sequence[Item], ahead: int) -> Iterator[Any]:
    waiting = iter(items)
    running = deque(submit(item) for item in islice(waiting, ahead))
    while running:
        result = running.popleft().result()
        running.extend(submit(item) for item in islice(waiting, 1))
        yield result
