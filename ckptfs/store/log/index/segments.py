"""Sorted rows outside memory.

A level holds the rows of a range of packs. It is cut by key into segments, which are objects that never change, and
those into blocks. The snapshot has the first key and the hash of each block, so a lookup reads one block of each level.
"""

import bisect
import itertools
import os
import secrets
import struct
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Protocol

import numpy as np
from msgspec import Struct

from ckptfs.store.backends.interface import ROOT, Backend, Bytes
from ckptfs.store.log import compression
from ckptfs.store.log.index import rows
from ckptfs.store.log.index.rows import Rows
from ckptfs.store.log.records import READ_ATTEMPTS, digest_of
from ckptfs.system.memo import Memo

SEGMENTS = f"{ROOT}index/"
BLOCK_ROWS = 512
SEGMENT_ROWS = 256 * BLOCK_ROWS

_BLOCK = struct.Struct("<QII32s")  # first key, offset, length, hash
_MEMORY = 16 << 20
_ANSWERS = 1 << 16
_MISSES_BEFORE_WHOLE = 4  # by then, single blocks have cost about as much as the whole segment would


class Segment(Struct, frozen=True, array_like=True):
    name: str  # SNAPSHOT-RANDOM
    blocks: bytes

    def block(self, number: int) -> tuple[int, int, int, bytes]:
        return _BLOCK.unpack_from(self.blocks, number * _BLOCK.size)

    @property
    def count(self) -> int:
        return len(self.blocks) // _BLOCK.size


class Level(Struct, frozen=True, array_like=True):
    first_pack: int
    end_pack: int  # the number after its last
    pack_count: int  # when it was written. Rows of packs that were dropped since stay until it is merged
    row_count: int
    last_commit: int  # that can have added one of its packs
    segments: tuple[Segment, ...]


class SegmentLost(Exception):
    """A segment is damaged, or gone: it may just have been merged into another."""

    def __init__(self, name: str) -> None:
        self.name = name


class BlockCache(Protocol):
    """Keeps bytes by their hash, or does not."""

    def get(self, digest: bytes) -> bytes | None: ...

    def put(self, chunks: Mapping[bytes, Bytes]) -> None: ...


Read = Callable[[str, tuple[int, int]], bytes | None]  # a segment's name, and an offset and a length in it


def write_segments(batches: Iterable[Rows], put: Callable[[bytes], str]) -> tuple[tuple[Segment, ...], int]:
    """Cut sorted rows into segments, which `put` stores and names. Also return the number of rows."""

    def write(part: Rows) -> Segment:
        starts = range(0, len(part), BLOCK_ROWS)
        blocks = [compression.general(rows.dump(part[start : start + BLOCK_ROWS])) for start in starts]
        places = zip(part["key"][::BLOCK_ROWS].tolist(), itertools.accumulate(map(len, blocks), initial=0), blocks)  # noqa: B905
        table = b"".join(_BLOCK.pack(key, offset, len(block), digest_of(block)) for key, offset, block in places)
        return Segment(put(b"".join(blocks)), table)

    segments, waiting, count = [], rows.joined([]), 0
    for batch in batches:
        waiting, count = rows.joined([waiting, batch]), count + len(batch)
        while len(waiting) >= SEGMENT_ROWS:
            segments.append(write(waiting[:SEGMENT_ROWS]))
            waiting = waiting[SEGMENT_ROWS:]
    return (*segments, *([write(waiting)] if len(waiting) else [])), count


def read_blocks(read: Read, segment: Segment, numbers: range) -> dict[bytes, Bytes]:
    """Return these blocks by their hashes, in order, checked and still compressed."""
    table = [segment.block(number) for number in numbers]
    start = table[0][1]
    for _ in range(READ_ATTEMPTS):
        if (data := read(segment.name, (start, table[-1][1] + table[-1][2] - start))) is None:
            break
        blocks: dict[bytes, Bytes] = {it: memoryview(data)[at - start :][:length] for _, at, length, it in table}
        if all(digest_of(block) == digest for digest, block in blocks.items()):
            return blocks
    raise SegmentLost(segment.name)


class StoredSegments:
    """Reads and writes a store's segments. The blocks of single lookups are kept in memory and in the disk cache."""

    def __init__(self, backend: Backend, cache: BlockCache | None) -> None:
        self._backend, self._cache = backend, cache
        self._memory = Memo(_MEMORY)
        self._misses = Counter[str]()

    def read(self, name: str, span: tuple[int, int]) -> bytes | None:
        return self._backend.get(SEGMENTS + name, span)

    def put(self, snapshot: int, data: bytes) -> str:
        name = f"{snapshot:012}-{secrets.token_hex(16)}"
        self._backend.put(SEGMENTS + name, [data])
        return name

    def block(self, read: Read, segment: Segment, number: int) -> bytes:
        """Return the rows of one block."""
        digest = segment.block(number)[3]

        def fetch() -> Bytes:
            self._misses[segment.name] += 1
            is_popular = self._cache and self._misses[segment.name] == _MISSES_BEFORE_WHOLE
            blocks = read_blocks(read, segment, range(segment.count) if is_popular else range(number, number + 1))
            if self._cache:
                self._cache.put(blocks)
            return blocks[digest]

        def load() -> bytes:
            return compression.decompress((self._cache and self._cache.get(digest)) or fetch())

        return self._memory.get(digest, load, len)

    def is_sound(self, segment: Segment) -> bool:
        with suppress(SegmentLost):
            return bool(read_blocks(self.read, segment, range(segment.count)))
        return False

    def delete_unnamed(self, up_to: int, named: set[str]) -> None:
        """Delete the other segments that were written for a snapshot up to this one. Later ones may be under way."""
        for item in list(self._backend.list(SEGMENTS)):
            name = item.key.removeprefix(SEGMENTS)
            snapshot = name.partition("-")[0]
            if snapshot.isdecimal() and int(snapshot) <= up_to and name not in named:
                self._backend.delete(item.key)


class LocalSegments:
    """Segments that this process made from the log. They are in a temporary file, or with no room for it in memory."""

    def __init__(self) -> None:
        self._places: dict[str, int | bytes] = {}
        self._size, self._file = 0, -1
        with suppress(OSError), tempfile.TemporaryFile() as file:
            self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)

    def put(self, data: bytes) -> str:
        name = secrets.token_hex(16)
        self._places[name] = data
        with suppress(OSError):
            if os.pwrite(self._file, data, self._size) == len(data):
                self._places[name], self._size = self._size, self._size + len(data)
        return name

    def read(self, name: str, span: tuple[int, int]) -> bytes:
        place, (offset, length) = self._places[name], span
        return os.pread(self._file, length, place + offset) if isinstance(place, int) else place[offset:][:length]


class LevelReader:
    """Finds rows in one level. Raises SegmentLost."""

    def __init__(self, level: Level, stored: StoredSegments, local: LocalSegments | None = None) -> None:
        self.level = level
        self.is_local = local is not None
        self.packs = range(level.first_pack, level.end_pack)
        self._stored, self._read = stored, (local or stored).read
        self._answers: dict[bytes, tuple[bytes, ...]] = {}
        table = np.frombuffer(b"".join(segment.blocks for segment in level.segments), "<u8,V40")
        self._first_keys = table["f0"].astype(np.uint64).data
        self._starts = [0, *itertools.accumulate(segment.count for segment in level.segments)]

    def find(self, digest: bytes) -> tuple[bytes, ...]:
        """Return the rows that have this digest. A save asks several times for each, so recent answers are kept."""
        if (found := self._answers.get(digest)) is None:
            if len(self._answers) >= _ANSWERS:
                self._answers = {}
            found = self._answers[digest] = tuple(self._search(digest))
        return found

    def _search(self, digest: bytes) -> Iterator[bytes]:
        key = rows.key_of(digest)
        for segment, numbers in self._blocks(key, key):
            for number in numbers:
                block = self._stored.block(self._read, segment, number)
                starts = range(0, len(block), rows.ROW.size)
                first = bisect.bisect_left(starts, digest[:8], key=lambda at: block[at : at + 8])
                for at in starts[first:]:
                    if not block.startswith(digest[:8], at):
                        break
                    if block.startswith(digest, at):
                        yield block[at : at + rows.ROW.size]

    def between(self, low: int, high: int) -> Rows:
        """Return the rows with keys from `low` to `high`, both included. They are read past the caches."""
        found = (read_blocks(self._read, *each).values() for each in self._blocks(low, high))
        return within(rows.parse(b"".join(map(compression.decompress, itertools.chain(*found)))), low, high)

    def _blocks(self, low: int, high: int) -> Iterator[tuple[Segment, range]]:
        first, end = max(bisect.bisect_left(self._first_keys, low) - 1, 0), bisect.bisect_right(self._first_keys, high)
        while first < end:
            number = bisect.bisect_right(self._starts, first) - 1
            start, stop = self._starts[number], min(self._starts[number + 1], end)
            yield self.level.segments[number], range(first - start, stop - start)
            first = stop


def within(sorted_rows: Rows, low: int, high: int) -> Rows:
    keys = sorted_rows["key"]
    return sorted_rows[bisect.bisect_left(keys, low, key=int) : bisect.bisect_right(keys, high, key=int)]
