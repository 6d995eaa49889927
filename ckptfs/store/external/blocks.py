"""Reads external objects by range. Every request names the object's ETag, so no read mixes two versions."""

import functools
import os
import threading
from collections.abc import Callable, Iterable

import cachetools
from blake3 import blake3

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import Backend, Bytes
from ckptfs.store.data.cache import Cache
from ckptfs.store.data.fetches import Fetches, Request
from ckptfs.store.data.pieces import PieceList
from ckptfs.store.log.entries import Content, Piece
from ckptfs.store.log.records import DIGEST_SIZE

BLOCK = 1 << 20

_BLOCKS_A_REQUEST = 12
_PAGE = 4096


class Changed(Damaged):
    """Another program has replaced or deleted an external object since it was listed."""


def blocks_of(content: Content) -> PieceList:
    """Split an object into blocks. Each is named by the object's version and its number, in place of a digest."""
    starts = enumerate(range(0, content.size, BLOCK))
    return PieceList([Piece(min(BLOCK, content.size - at), content.id + n.to_bytes(4, "big")) for n, at in starts])


def _number(block: bytes) -> int:
    return int.from_bytes(block[-4:], "big")


class ExternalBlocks:
    """Fetches and caches the blocks of all external objects of a store."""

    def __init__(self, backend: Backend, cache: Cache, fetches: Fetches, on_change: Callable[[], None]) -> None:
        self._backend = backend
        self._cache = cache
        self._on_change = on_change
        self._is_remote = "://" in backend.url
        self._fetches = fetches
        self.fetched_bytes = 0

    def fetch(self, content: Content, offset: int, length: int) -> bytes:
        """Read exactly this range from the store, bypassing the caches."""
        key = os.fsdecode(content.key)
        data = self._backend.get_external(key, content.etag, (offset, length))
        if data is None or len(data) != length:
            self._on_change()
            raise Changed(f"{key!r} in {self._backend.url} was replaced or deleted while it was read: open it again")
        self.fetched_bytes += length
        return data

    def recall(self, name: bytes) -> Bytes | None:
        """Return what `remember` put in the disk cache, or None if it is missing or corrupt.

        Unlike a chunk, it is not named by its hash, so a hash is stored with it.
        """
        key = self._cache_key(name)
        if (sealed := self._cache.peek(key)) is None:
            return None
        data = memoryview(sealed)[DIGEST_SIZE:]
        if blake3(data, key=key).digest() != sealed[:DIGEST_SIZE]:
            return self._cache.get(key)  # a miss, which also drops it
        self._cache.hits += 1
        return data

    def remember(self, name: bytes, data: Bytes) -> None:
        key = self._cache_key(name)
        self._cache.put({key: blake3(data, key=key).digest() + data})

    def is_cached(self, block: bytes) -> bool:
        return not self._is_remote or self._cache_key(block) in self._cache

    def get(self, content: Content, block: bytes) -> Bytes:
        return self._fetches.get(block, lambda: self._load(content, [block])[block])

    def prefetch(self, content: Content, blocks: Iterable[bytes]) -> None:
        def plan(wanted: list[bytes]) -> list[Request]:
            runs: list[list[bytes]] = []
            for block in wanted:
                if not runs or len(runs[-1]) == _BLOCKS_A_REQUEST or _number(runs[-1][-1]) + 1 != _number(block):
                    runs.append([])
                runs[-1].append(block)
            return [Request(run, functools.partial(self._load, content, run)) for run in runs]

        self._fetches.start(blocks, plan)

    def _cache_key(self, name: bytes) -> bytes:
        return blake3(os.fsencode(f"{self._backend.endpoint} {self._backend.url} ") + name).digest()

    def _load(self, content: Content, blocks: list[bytes]) -> dict[bytes, Bytes]:
        """Load consecutive blocks, with one request for those that are not cached."""
        found = {block: data for block in blocks if self._is_remote and (data := self.recall(block))}
        if missing := [block for block in blocks if block not in found]:
            start, end = _number(missing[0]) * BLOCK, (_number(missing[-1]) + 1) * BLOCK
            fetched = memoryview(self.fetch(content, start, min(end, content.size) - start))
            found.update({block: fetched[_number(block) * BLOCK - start :][:BLOCK] for block in missing})
        self._fetches.keep(found)
        for block in missing if self._is_remote else ():
            self.remember(block, found[block])
        return found


class ObjectBlocks:
    """Presents one object's blocks through the interface by which a `FileReader` gets chunks."""

    def __init__(self, shared: ExternalBlocks, content: Content) -> None:
        self.is_cached = shared.is_cached
        self.get = functools.partial(shared.get, content)
        self.prefetch = functools.partial(shared.prefetch, content)


class HeaderSource:
    """A source for parsers, which make small scattered reads. It fetches a page, or more while reads are sequential."""

    def __init__(self, shared: ExternalBlocks, content: Content) -> None:
        self.size = content.size
        self._fetch = functools.partial(shared.fetch, content)
        self._lock = threading.Lock()
        self._pages = cachetools.LRUCache[int, bytes](4096)
        self._next, self._ahead = -1, 1

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        if end - offset > BLOCK:
            return self._fetch(offset, end - offset)
        numbers = range(offset // _PAGE, (end - 1) // _PAGE + 1)
        with self._lock:
            if missing := [number for number in numbers if self._pages.get(number) is None]:
                first = missing[0]
                self._ahead = min(2 * self._ahead, BLOCK // _PAGE) if first == self._next else 1
                self._next = max(missing[-1] + 1, first + self._ahead)
                data = self._fetch(first * _PAGE, min(self._next * _PAGE, self.size) - first * _PAGE)
                self._pages.update({first + at // _PAGE: data[at : at + _PAGE] for at in range(0, len(data), _PAGE)})
            return b"".join(self._pages[number] for number in numbers)[offset % _PAGE :][: end - offset]
