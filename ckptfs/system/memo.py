"""An in-memory cache of computed values, bounded by their total size."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Memo:
    """An LRU cache. Threads that ask for the same key share one computation, and exceptions are not cached."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._running: dict[Hashable, threading.Event] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T], size: Callable[[T], int]) -> T:
        while True:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return cast(T, self._values[key][0])
                running = self._running.get(key)
                if running is None:
                    running = self._running[key] = threading.Event()
                    break
            running.wait()
        try:
            value = compute()
            self._keep(key, value, size(value))
            return value
        finally:
            with self._lock:
                del self._running[key]
            running.set()

    def _keep(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self._values[key] = value, size
            self._size += size
            # The newest stays whatever its size, or each lookup in a huge step would compute it again.
            while self._size > self._capacity and len(self._values) > 1:
                self._size -= self._values.popitem(last=False)[1][1]
