"""The chunks and blocks that are in memory, and the requests that are bringing more."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.store.backend import Bytes

MEMORY = 96 << 20

_CONNECTIONS = 16
_OVERHEAD = 256  # what holding a chunk costs besides its bytes


@dataclass(eq=False)
class Request:
    """Whoever comes first runs it, so a reader never waits behind read-ahead."""

    keys: Sequence[bytes]
    run: Callable[[], object]  # calls `keep` for each key that it gets
    taken: bool = False
    done: bool = False
    error: Exception | None = None


class Fetches:
    """All readers of a store share one, which bounds their threads and their memory."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Oldest out first: by recent use, what was just read would push out what is read next.
        self._memory: OrderedDict[bytes, Bytes] = OrderedDict()
        self._size = 0
        self._requests: dict[bytes, Request] = {}
        self._pool = ThreadPoolExecutor(_CONNECTIONS, "fetch")

    def ready(self, key: bytes) -> Bytes | None:
        return self._memory.get(key)

    def get(self, key: bytes, load: Callable[[], Bytes]) -> Bytes:
        """From memory, from the request that is under way, or else from `load`, which keeps what it returns."""
        with self._changed:
            if data := self.ready(key):
                return data
            request = self._requests.setdefault(key, Request([key], load))
        self._serve(request)
        with self._changed:
            self._changed.wait_for(lambda: request.done or key in self._memory)
            if data := self.ready(key):
                return data
        if request.error:
            raise request.error
        return load()

    def start(self, keys: Iterable[bytes], plan: Callable[[list[bytes]], Iterable[Request]]) -> None:
        """Run the requests that `plan` makes for those of `keys` that are not here or on their way, about in order."""
        with self._changed:
            wanted = [key for key in dict.fromkeys(keys) if key not in self._memory and key not in self._requests]
            order = {key: position for position, key in enumerate(wanted)}
            for request in sorted(plan(wanted), key=lambda request: min(map(order.__getitem__, request.keys))):
                self._requests.update(dict.fromkeys(request.keys, request))
                self._pool.submit(self._serve, request)

    def keep(self, key: bytes, data: Bytes) -> None:
        with self._changed:
            if key not in self._memory:
                self._memory[key] = data
                self._size += len(data) + _OVERHEAD
                while self._size > MEMORY:
                    self._size -= len(self._memory.popitem(last=False)[1]) + _OVERHEAD
                self._changed.notify_all()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _serve(self, request: Request) -> None:
        with self._changed:
            if request.taken:
                return
            request.taken = True
        try:
            request.run()
        except Exception as error:
            request.error = error
        finally:
            with self._changed:
                request.done = True
                for key in request.keys:
                    del self._requests[key]
                self._changed.notify_all()
