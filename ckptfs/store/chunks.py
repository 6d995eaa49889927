"""Chunks by digest: from memory, the disk cache or the store, and checked against their hash."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from ckptfs.errors import CkptfsError, Damaged
from ckptfs.store import codec
from ckptfs.store.backend import Backend, Bytes
from ckptfs.store.cache import Cache
from ckptfs.store.chunk_index import PACKS, Location
from ckptfs.store.commit_log import CommitLog
from ckptfs.store.records import READ_ATTEMPTS, digest_of

CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)
MEMORY = 96 << 20

_CONNECTIONS = 16
_MAX_RUN = 12 << 20
_MAX_DELTA_RUN = 3 << 20  # deltas take longer to decode, and none is decoded before its whole run has come
_MAX_EARLY = 32 << 20
_MAX_GAP = 64 << 10  # fetching this much in between costs less than another request
_OVERHEAD = 256  # what holding a chunk costs besides its bytes


@dataclass(eq=False)
class _Request:
    """Chunks that one read brings. Whoever comes first runs it, so a reader never waits behind read-ahead."""

    digests: list[bytes]
    run: Sequence[Location] = ()  # empty for one chunk, from wherever it is
    lock: threading.Lock = field(default_factory=threading.Lock)
    done: bool = False
    error: CkptfsError | None = None


def neighbours(locations: Iterable[Location]) -> Iterator[list[Location]]:
    """Split `locations` into runs that one ranged request each can fetch."""
    run: list[Location] = []
    for location in sorted(locations, key=lambda location: (location.pack, location.offset)):
        if run and not (
            location.pack == run[0].pack
            and location.offset - run[-1].offset - run[-1].length <= _MAX_GAP
            and location.offset + location.length - run[0].offset <= (_MAX_DELTA_RUN if location.base else _MAX_RUN)
        ):
            yield run
            run = []
        run.append(location)
    if run:
        yield run


class Chunks:
    def __init__(self, backend: Backend, log: CommitLog, cache: Cache) -> None:
        self._backend = backend
        self._log = log
        self._cache = cache
        self._lock = threading.Lock()
        self._memory: OrderedDict[bytes, Bytes] = OrderedDict()  # first in, first out: what is read is read once
        self._memory_size = 0
        self._requests: dict[bytes, _Request] = {}
        self._decoding = threading.Semaphore(CORES)
        self._pool = ThreadPoolExecutor(_CONNECTIONS, "fetch")
        self.fetched_bytes = 0

    def ready(self, digest: bytes) -> Bytes | None:
        """The chunk, if it is in memory."""
        return self._memory.get(digest)

    def get(self, digest: bytes) -> Bytes:
        with self._lock:
            request = None if digest in self._memory else self._requests.setdefault(digest, _Request([digest]))
        if request:
            self._serve(request)
            if request.error:
                raise request.error
        return self.ready(digest) or self._load(digest)

    def prefetch(self, digests: Iterable[bytes]) -> None:
        """Start to bring chunks into memory, about in this order."""
        with self._lock:
            wanted = [d for d in dict.fromkeys(digests) if d not in self._memory and d not in self._requests]
            order = {digest: position for position, digest in enumerate(wanted)}
            requests = [_Request([digest]) for digest in wanted if digest in self._cache]
            remote = (self._log.index.copies(digest) for digest in wanted if digest not in self._cache)
            for run in neighbours(copies[0] for copies in remote if copies):
                requests.append(_Request([location.digest for location in run], run))
            for request in sorted(requests, key=lambda request: order[request.digests[0]]):
                self._requests.update(dict.fromkeys(request.digests, request))
                self._pool.submit(self._serve, request)

    def prefetch_if_idle(self, digests: Iterable[bytes]) -> None:
        """While a reader is served from the cache, put the link to use for the first of these that are not there."""
        with self._lock:
            if any(request.run for request in self._requests.values()):
                return
        wanted, size = [], 0
        for digest in digests:
            if digest not in self._cache and size < _MAX_EARLY:
                wanted.append(digest)
                size += sum(copy.length * (4 if copy.base else 1) for copy in self._log.index.copies(digest)[:1])
        self.prefetch(wanted)

    def fetch(self, run: Sequence[Location]) -> list[Bytes]:
        """The stored form of each chunk of a run from `neighbours`. What the store lacks comes back short."""
        start = run[0].offset
        data = self._backend.get(PACKS + run[0].pack, (start, run[-1].offset + run[-1].length - start)) or b""
        self.fetched_bytes += len(data)
        return [memoryview(data)[location.offset - start :][: location.length] for location in run]

    def decode(self, location: Location, stored: Bytes) -> Bytes | None:
        """The chunk, or None if `stored` or its base is damaged."""
        with suppress(ValueError, Damaged):
            base = self._base(location.base) if location.base else None
            with self._decoding:
                data = codec.decode(stored, base)
                return data if digest_of(data) == location.digest else None
        return None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _serve(self, request: _Request) -> None:
        with request.lock:
            if request.done:
                return
            try:
                if request.run:
                    for location, stored in zip(request.run, self.fetch(request.run), strict=True):
                        if data := self.decode(location, stored):
                            self._keep(location.digest, data)
                else:
                    self._load(request.digests[0])
            except CkptfsError as error:
                request.error = error
            finally:
                request.done = True
                with self._lock:
                    for digest in request.digests:
                        del self._requests[digest]

    def _base(self, digest: bytes) -> Bytes:
        """Waits for no other request, since two that each hold the other's base would deadlock."""
        return self.ready(digest) or self._cache.get(digest) or self._load(digest, whole=True)

    def _load(self, digest: bytes, whole: bool = False) -> Bytes:
        if cached := self._cache.get(digest):
            return self._keep(digest, cached)
        for _ in range(READ_ATTEMPTS):
            for location in self._log.index.copies(digest):
                if not (whole and location.base) and (data := self.decode(location, self.fetch([location])[0])):
                    return self._keep(digest, data)
            self._log.refresh()  # the collector may have moved it
        raise Damaged(f"chunk {digest.hex()[:16]} of {self._backend.url} is damaged or gone: run ckptfs verify")

    def _keep(self, digest: bytes, data: Bytes) -> Bytes:
        with self._lock:
            if digest not in self._memory:
                self._memory[digest] = data
                self._memory_size += len(data) + _OVERHEAD
                while self._memory_size > MEMORY:
                    self._memory_size -= len(self._memory.popitem(last=False)[1]) + _OVERHEAD
        self._cache.put(digest, data)
        return data
