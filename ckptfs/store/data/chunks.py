"""Loading chunks by digest from memory, the disk cache or the store, and checking them against their hash."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import Backend, Bytes
from ckptfs.store.data import codec
from ckptfs.store.data.cache import Cache
from ckptfs.store.data.codec import SMALL
from ckptfs.store.data.fetches import Fetches, Request
from ckptfs.store.log.chunk_index import PACKS, Location
from ckptfs.store.log.commit_log import CommitLog
from ckptfs.store.log.records import READ_ATTEMPTS, digest_of
from ckptfs.system.cores import CORES
from ckptfs.system.threads import map_ahead

_MAX_RUN = 12 << 20
_BASE_DOWNLOADS = 16
_KEPT_TOGETHER = 1 << 20
_MAX_GAP = 64 << 10  # fetching this much in between costs less than another request


def neighbours(
    locations: Iterable[Location], extra: Callable[[Location], int] = lambda location: 0
) -> Iterator[list[Location]]:
    """Split `locations` into runs that one ranged request each can fetch. `extra` counts towards a run's size."""
    run: list[Location] = []
    extras = 0
    for location in sorted(locations, key=lambda location: (location.pack, location.offset)):
        own = extra(location)
        if run and not (
            location.pack == run[0].pack
            and location.offset - run[-1].offset - run[-1].length <= _MAX_GAP
            and location.offset + location.length - run[0].offset + extras + own <= _MAX_RUN
        ):
            yield run
            run, extras = [], 0
        run.append(location)
        extras += own
    if run:
        yield run


class _Place(NamedTuple):
    """The copy of a chunk that a read fetches, and how much it fetches for its base."""

    location: Location
    base_length: int


@dataclass
class _BaseDownload:
    """The request that is fetching a delta's base, and the base's position in its result."""

    run: Future[list[Bytes]]
    position: int


class ChunkLoader:
    """Loads a store's chunks. Neighbours in a pack come in one request, and a delta's base is fetched beside it."""

    def __init__(self, backend: Backend, log: CommitLog, cache: Cache, fetches: Fetches) -> None:
        self._backend = backend
        self._log = log
        self._cache = cache
        self._fetches = fetches
        self._decoding = threading.Semaphore(CORES)
        self._base_downloads = ThreadPoolExecutor(_BASE_DOWNLOADS, "base")
        self._lookups = ThreadPoolExecutor(1, "lookup")
        self._lock = threading.Lock()
        self._bases_in_flight = WeakValueDictionary[bytes, _BaseDownload]()
        self.is_cached = cache.__contains__
        self.fetched_bytes = 0

    def get(self, digest: bytes, caching: bool = True) -> Bytes:
        return self._fetches.get(digest, lambda: self._load(digest, caching=caching))

    def prefetch(self, digests: Iterable[bytes], caching: bool = True) -> None:
        """Start to bring chunks into memory, about in this order. This never waits for the store."""

        def start(keys: Iterable[bytes], find: Callable[[bytes], _Place | None]) -> None:
            self._fetches.start(keys, functools.partial(self._requests, find, caching))

        def look_up_and_start(keys: list[bytes]) -> None:
            # The requests are planned under a lock that the event loop takes, so all lookups come first.
            remote = [digest for digest in keys if not (digest in self._cache or self._fetches.ready(digest))]
            start(keys, dict(zip(remote, map_ahead(self._place, remote), strict=True)).get)

        if self._log.index.is_in_memory:
            start(digests, self._place)
        else:
            self._lookups.submit(look_up_and_start, list(digests))

    def fetch(self, run: Sequence[Location]) -> list[Bytes]:
        """Download a run from `neighbours`, and return each chunk still encoded.

        What the store lacks comes back short.
        """
        start = run[0].offset
        data = self._backend.get(PACKS + run[0].pack, (start, run[-1].offset + run[-1].length - start)) or b""
        self.fetched_bytes += len(data)
        self._log.index.seen.update([run[0].pack] if data else ())
        return [memoryview(data)[location.offset - start :][: location.length] for location in run]

    def decode(self, location: Location, stored: Bytes, base: Bytes | None = None) -> Bytes | None:
        """Decode and check a chunk, or return None if it or its base is damaged.

        `base` is an unchecked copy of the base.
        """
        if not location.base:
            return self._checked(location.digest, stored, None)
        # A base needs no check of its own where the result has the right hash.
        base = base or self._fetches.ready(location.base) or self._cache.peek(location.base)
        if base and (data := self._checked(location.digest, stored, base)):
            return data
        with suppress(Damaged):
            # This waits for no other request, since two that each hold the other's base would deadlock.
            return self._checked(location.digest, stored, self._load(location.base, whole=True))
        return None

    def remember(self, digest: bytes, data: Bytes) -> None:
        """Put a chunk in memory and in the cache, so that it can be read before the log lists it."""
        self._keep({digest: data}, caching=True)

    def forget(self, digests: Iterable[bytes]) -> None:
        """Free the memory of chunks that will not be read again."""
        self._fetches.drop(digests)

    def close(self) -> None:
        self._lookups.shutdown(wait=False, cancel_futures=True)
        self._base_downloads.shutdown(wait=False)

    def _place(self, digest: bytes) -> _Place | None:
        copies = self._log.index.copies(digest)[:1]
        return _Place(copies[0], sum(base.length for base in self._bases(copies))) if copies else None

    def _requests(self, find: Callable[[bytes], _Place | None], caching: bool, keys: list[bytes]) -> Iterator[Request]:
        remote: dict[Location, int] = {}
        for digest in keys:
            if digest in self._cache:
                yield Request([digest], functools.partial(self._load, digest))
            elif place := find(digest):
                remote[place.location] = place.base_length
        for run in neighbours(remote, remote.__getitem__):
            yield Request([location.digest for location in run], functools.partial(self._load_run, run, caching))

    def _checked(self, digest: bytes, stored: Bytes, base: Bytes | None) -> Bytes | None:
        with suppress(ValueError), self._decoding if len(stored) >= SMALL else nullcontext():
            data = codec.decode(stored, base)
            return data if digest_of(data) == digest else None
        return None

    def _bases(self, deltas: Iterable[Location]) -> set[Location]:
        found = (self._log.index.sound(delta.base, whole=True) for delta in deltas if delta.base)
        return set(filter(None, found))

    def _fetch_bases(self, deltas: Sequence[Location]) -> Callable[[bytes], Bytes | None]:
        """Start to fetch the missing bases.

        Return a function that waits for one, caches it and returns it unchecked.
        """
        lacking = [it for it in self._bases(deltas) if not (it.digest in self._cache or self._fetches.ready(it.digest))]
        with self._lock:  # readers of other steps need the same bases
            in_flight = {it.digest: found for it in lacking if (found := self._bases_in_flight.get(it.digest))}
            for run in neighbours(it for it in lacking if it.digest not in in_flight):
                fetched = self._base_downloads.submit(self.fetch, run)
                in_flight |= {base.digest: _BaseDownload(fetched, position) for position, base in enumerate(run)}
            self._bases_in_flight.update(in_flight)

        def base(digest: bytes) -> Bytes | None:
            if not (found := in_flight.get(digest)):
                return None
            with suppress(ValueError):
                data = codec.decode(found.run.result()[found.position])
                self._cache.put({digest: data})  # the next save's deltas need it
                return data
            return None

        return base

    def _load_run(self, run: Sequence[Location], caching: bool) -> None:
        base_of = self._fetch_bases(run)
        found, size = {}, 0
        for location, stored in zip(run, self.fetch(run), strict=True):
            if data := self.decode(location, stored, base_of(location.base)):
                if len(data) >= _KEPT_TOGETHER:
                    self._keep({location.digest: data}, caching)
                    continue
                found[location.digest], size = data, size + len(data)
                if size >= _KEPT_TOGETHER:
                    self._keep(found, caching)
                    found, size = {}, 0
        self._keep(found, caching)

    def _load(self, digest: bytes, whole: bool = False, caching: bool = True) -> Bytes:
        data = self._cache.get(digest) or self._download(digest, whole)
        self._keep({digest: data}, caching)
        return data

    def _download(self, digest: bytes, whole: bool) -> Bytes:
        for _ in range(READ_ATTEMPTS):
            for location in self._log.index.copies(digest):
                if not (whole and location.base) and (data := self.decode(location, self.fetch([location])[0])):
                    return data
            self._log.refresh()  # the collector may have moved it
        raise Damaged(f"chunk {digest.hex()[:16]} of {self._backend.url} is damaged or gone: run ckptfs verify")

    def _keep(self, found: Mapping[bytes, Bytes], caching: bool) -> None:
        """Put chunks in the cache before memory: once a load has returned, the next save needs them as bases."""
        # Small chunks are fetched further ahead than memory would hold them.
        self._cache.put({digest: data for digest, data in found.items() if caching or len(data) < SMALL})
        self._fetches.keep(found)


class UncachedChunks:
    """Loads chunks without adding them to the disk cache, for data that is read only once."""

    def __init__(self, chunks: ChunkLoader) -> None:
        self._chunks = chunks
        self.is_cached = chunks.is_cached

    def get(self, digest: bytes) -> Bytes:
        return self._chunks.get(digest, caching=False)

    def prefetch(self, digests: Iterable[bytes]) -> None:
        self._chunks.prefetch(digests, caching=False)
