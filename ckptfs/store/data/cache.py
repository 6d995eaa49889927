"""Decoded chunks on the local disk, up to a size limit.

A segment is a data file and a list of the chunks in it. Every read is checked against its hash, so nothing here needs
a lock between processes or an fsync: whatever goes wrong is a miss.
"""

import io
import itertools
import math
import os
import secrets
import shutil
import struct
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.log.records import digest_of

DEFAULT_CACHE_SIZE = 20 << 30

_ROW = struct.Struct("<32sQI")  # digest, offset, length
_SEGMENT_SIZE = 64 << 20
_MIN_CHARGE = 32 << 10  # a small chunk counts as this much, which bounds the memory of the lookup table
_WORTH_RESERVING = 256 << 10 if hasattr(os, "posix_fallocate") else math.inf
_USE_SECONDS = 1.0  # a segment's use is noted this often
_FREE_MARGIN = 1 << 30  # left for the spool


@dataclass(eq=False)
class _Segment:
    """One data file of the cache. It is evicted as a whole."""

    path: str
    digests: list[bytes] = field(default_factory=list)
    size: int = 0
    used: float = 0.0

    @property
    def charge(self) -> int:
        return max(self.size, _MIN_CHARGE * len(self.digests))


class Cache:
    """The disk cache. Processes may share its directory, and the least recently used segments go first."""

    def __init__(self, directory: str, limit: int = DEFAULT_CACHE_SIZE) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._segments: dict[str, _Segment] = {}
        self._places: dict[bytes, tuple[_Segment, int, int]] = {}
        self._filling: _Segment | None = None
        self._segment_size = min(_SEGMENT_SIZE, limit // 8)
        self.limit = limit
        self.hits = 0
        self._scan()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._places

    @property
    def size(self) -> int:
        with self._lock:
            return sum(segment.size for segment in self._segments.values())

    def get(self, digest: bytes) -> bytes | None:
        data = self.peek(digest)
        if data is None or digest_of(data) != digest:
            self._places.pop(digest, None)
            return None
        self.hits += 1
        return data

    def peek(self, digest: bytes, start: int = 0, length: int | None = None) -> bytes | None:
        """Read part of a chunk without checking its hash.

        The caller may only estimate with it, or must check the result.
        """
        if place := self._places.get(digest):
            segment, offset, size = place
            with suppress(OSError), self._opened(segment, "rb") as file:
                if time.time() - segment.used > _USE_SECONDS:
                    segment.used = time.time()
                    os.utime(file.fileno())
                return os.pread(file.fileno(), length or size, offset + start)
        return None

    def put(self, chunks: Mapping[bytes, Bytes], spare_since: float = math.inf) -> None:
        """Add chunks to the cache, unless that would evict what was used since the time `spare_since`.

        Each call is one write, so pass small chunks together.
        """
        new = {digest: data for digest, data in chunks.items() if digest not in self._places}
        sizes = [len(data) for data in new.values()]
        if not new or sum(sizes) > self.limit:
            return
        data = b"".join(new.values()) if len(new) > 1 else next(iter(new.values()))
        with suppress(OSError):
            with self._lock:
                if self._filling and not os.path.exists(self._filling.path):
                    self._scan()
                segment = self._filling
                if segment is None or segment.charge + len(data) > self._segment_size:
                    if not self._fits(room := max(self._segment_size, len(data)), spare_since):
                        return
                    self._evict(room)
                    segment = self._filling = self._new_segment()
                offset = segment.size
                segment.size += len(data)
            # The kernel takes one write to a file at a time, and the other writers would spin.
            with self._writing, self._opened(segment, "r+b") as file:
                if len(data) >= _WORTH_RESERVING:  # in one piece it costs ext4 less than block by block
                    os.posix_fallocate(file.fileno(), offset, len(data))
                os.pwrite(file.fileno(), data, offset)
            self._record(segment, zip(new, itertools.accumulate(sizes, initial=offset), sizes, strict=False))

    def adopt(self, path: str, chunks: Iterable[tuple[bytes, int, int]], spare_since: float = math.inf) -> bool:
        """Add a file on the same disk that holds these chunks (digest, offset, length), by a hard link.

        Return False if it is too large, with `spare_since` as in `put`.
        """
        with suppress(OSError):
            size = os.stat(path).st_blocks * 512
            with self._lock:
                if not self._fits(size, spare_since):
                    return False
                make_private_directory(self._directory)
                segment = self._new_segment(path)
                segment.size = size
                self._evict(0)
            self._record(segment, chunks)
        return True

    def clear(self) -> None:
        with suppress(OSError), self._lock:
            self._evict(self.limit + 1)

    def make_room(self, size: int) -> bool:
        """Free `size` bytes of the disk beyond the spool's margin. If that cannot be done, evict nothing."""
        with self._lock:
            self._scan()
            possible = sum(segment.size for segment in self._segments.values()) + self._spare() >= size
            if possible:
                self._evict(0, size)
            return possible

    def _fits(self, size: int, spare_since: float) -> bool:
        spared = (each for each in self._segments.values() if each.used >= spare_since - _USE_SECONDS)
        return size + sum(each.charge for each in spared) <= self.limit

    def _opened(self, segment: _Segment, mode: Literal["rb", "r+b"]) -> io.FileIO:
        try:
            return open(segment.path, mode, buffering=0)
        except FileNotFoundError:
            with self._lock:
                self._scan()  # others may have gone with it
            raise

    def _new_segment(self, existing: str | None = None) -> _Segment:
        path = os.path.join(self._directory, secrets.token_hex(12))
        if existing:
            os.link(existing, path)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._segments[path] = _Segment(path, used=time.time())
        return self._segments[path]

    def _record(self, segment: _Segment, chunks: Iterable[tuple[bytes, int, int]]) -> None:
        chunks = list(chunks)
        with self._lock:
            if segment.path in self._segments:
                with open(f"{segment.path}.index", "ab") as index:
                    index.write(b"".join(_ROW.pack(*chunk) for chunk in chunks))
                self._learn(segment, chunks)

    def _learn(self, segment: _Segment, chunks: Iterable[tuple[bytes, int, int]]) -> None:
        for digest, offset, length in chunks:
            segment.digests.append(digest)
            self._places[digest] = (segment, offset, min(length, _SEGMENT_SIZE))

    def _scan(self) -> None:
        """Catch up with the directory, which other processes share and a user may remove."""
        make_private_directory(self._directory)
        present = {entry.path for entry in os.scandir(self._directory) if not entry.name.endswith(".index")}
        for path in self._segments.keys() - present:
            self._remove(self._segments[path])
        for path in present:
            with suppress(OSError):
                status = os.stat(path)
                segment = self._segments.setdefault(path, _Segment(path))
                segment.used = status.st_mtime
                if segment.size < (size := min(status.st_size, status.st_blocks * 512)):
                    segment.size = size
                    with open(f"{path}.index", "rb") as index:
                        rows = index.read()[len(segment.digests) * _ROW.size :]
                    self._learn(segment, _ROW.iter_unpack(rows[: len(rows) - len(rows) % _ROW.size]))

    def _spare(self) -> int:
        """The free bytes of the disk beyond the spool's margin. It may be negative."""
        disk = shutil.disk_usage(self._directory)
        return disk.free - min(_FREE_MARGIN, disk.total // 4)

    def _evict(self, room: int, disk_room: int = 0) -> None:
        """Remove the segments that were used longest ago, until there is `room` under the limit and on the disk."""
        self._scan()
        over_limit = sum(segment.charge for segment in self._segments.values()) + room - self.limit
        excess = max(over_limit, disk_room - self._spare())
        for segment in sorted(self._segments.values(), key=lambda segment: segment.used):
            if excess <= 0:
                break
            excess -= segment.charge
            self._remove(segment)

    def _remove(self, segment: _Segment) -> None:
        del self._segments[segment.path]
        if segment is self._filling:
            self._filling = None
        for digest in segment.digests:
            if (place := self._places.get(digest)) and place[0] is segment:
                self._places.pop(digest, None)
        for path in (f"{segment.path}.index", segment.path):
            with suppress(FileNotFoundError):
                os.unlink(path)


def make_private_directory(path: str) -> None:
    """Make a directory of the cache, and the cache's own, for this user alone."""
    for each in (os.path.dirname(path), path):
        os.makedirs(each, mode=0o700, exist_ok=True)
