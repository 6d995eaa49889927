"""The chunks and blocks that are in memory, and the requests that are bringing more."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.codec import MAX_CHUNK

_MEMORY = 128 << 20
_MAX_SHARE = 96 << 20
_MIN_SHARE = 2 << 20
_IN_USE = 3 * MAX_CHUNK  # what a reader holds besides its share
_ACTIVE_SECONDS = 2.0
_OVERHEAD = 256  # what holding a chunk costs besides its bytes


@dataclass(eq=False)
class Request:
    """One pending download. A reader that needs it before a pool thread is free runs it, instead of queueing."""

    keys: Sequence[bytes]
    run: Callable[[], object]  # calls `keep` for each key that it gets
    taken: bool = False
    done: bool = False
    error: Exception | None = None


class Fetches:
    """The download threads and the chunk memory that all readers of a store share, so that both are bounded."""

    def __init__(self, threads: int) -> None:
        self._changed = threading.Condition()
        # Oldest out first: by recent use, what was just read would push out what is read next.
        self._memory: OrderedDict[bytes, Bytes] = OrderedDict()
        self._size = 0
        self._requests: dict[bytes, Request] = {}
        self._pool = ThreadPoolExecutor(threads, "fetch")
        self._readers: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()  # by when each last read

    def share(self, reader: object, is_streaming: bool) -> int:
        """Return how many bytes `reader` may read ahead.

        The memory is divided among the readers that are streaming a large file; idle readers, and those that read
        little, take none from the others.
        """
        now = time.monotonic()
        with self._changed:
            for idle in [it for it, last in self._readers.items() if it is reader or now - last > _ACTIVE_SECONDS]:
                del self._readers[idle]
            share = min(max(_MEMORY // (len(self._readers) + 1) - _IN_USE, _MIN_SHARE), _MAX_SHARE)
            if is_streaming:
                self._readers[reader] = now
        return share

    def ready(self, key: bytes) -> Bytes | None:
        return self._memory.get(key)

    def get(self, key: bytes, load: Callable[[], Bytes]) -> Bytes:
        """Return a chunk from memory or from a pending request. Otherwise call `load`, which must `keep` its result."""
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
        """Start the requests that `plan` makes for the keys that are neither in memory nor pending, about in order."""
        with self._changed:
            wanted = [key for key in dict.fromkeys(keys) if key not in self._memory and key not in self._requests]
            order = {key: position for position, key in enumerate(wanted)}
            for request in sorted(plan(wanted), key=lambda request: min(map(order.__getitem__, request.keys))):
                self._requests.update(dict.fromkeys(request.keys, request))
                self._pool.submit(self._serve, request)

    def keep(self, found: Mapping[bytes, Bytes]) -> None:
        with self._changed:
            for key, data in found.items():
                if key not in self._memory:
                    self._memory[key] = data
                    self._size += len(data) + _OVERHEAD
            while self._size > _MEMORY:
                self._size -= len(self._memory.popitem(last=False)[1]) + _OVERHEAD
            self._changed.notify_all()

    def drop(self, keys: Iterable[bytes]) -> None:
        with self._changed:
            for key in keys:
                if data := self._memory.pop(key, None):
                    self._size -= len(data) + _OVERHEAD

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
