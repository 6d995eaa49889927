"""Running a call in the background, so that its round trips overlap with the caller's."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_WORKERS = 8


def run_in_thread(call: Callable[[], T]) -> Future[T]:
    """Start `call` on a new thread. Unlike an executor's it is a daemon, so an outage cannot hold up an exit."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="background", daemon=True).start()
    return future


def map_ahead(call: Callable[[T], U], items: Iterable[T], is_slow: Callable[[T], bool] = lambda _: True) -> Iterator[U]:
    """Like `map`, with the slow calls on a few threads. Unlike an executor's `map`, it runs only a little ahead."""
    waiting = deque[Callable[[], U]]()
    with ThreadPoolExecutor(_WORKERS) as pool:
        for item in items:
            waiting.append(pool.submit(call, item).result if is_slow(item) else functools.partial(call, item))
            if len(waiting) > 2 * _WORKERS:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
