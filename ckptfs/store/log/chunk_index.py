"""Where each chunk is stored. Most of it is one sorted array: 84 bytes a chunk, and nothing to build at start."""

import bisect
import re
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ckptfs.store.backends.interface import ROOT

PACKS = f"{ROOT}packs/"
PACK_NAME = re.compile(r"\d+-[0-9a-f]{32}")

_ROW = struct.Struct("<32sIII32s")  # digest, pack number, offset, length, base
_ROWS = np.dtype([("key", ">u8"), ("rest", "V24"), ("pack", "<u4"), ("where", "V40")])
_NO_BASE = bytes(32)
_MAX_RECENT = 50_000


class PackedChunk(Struct, frozen=True, array_like=True, gc=False):
    digest: bytes
    length: int
    base: bytes = b""  # the chunk that this one is a delta of


class Pack(Struct, frozen=True, array_like=True):
    """One object: encoded chunks, end to end."""

    name: str  # EPOCH-RANDOM, so no name is ever used twice
    chunks: tuple[PackedChunk, ...]


class Location(NamedTuple):
    digest: bytes
    pack: str
    offset: int
    length: int
    base: bytes


class IndexImage(Struct, frozen=True, array_like=True):
    """The index, as a snapshot holds it."""

    packs: dict[int, tuple[str, int]] = {}  # name and size, by the number that rows use
    rows: bytes = b""
    damaged: frozenset[tuple[bytes, str]] = frozenset()


def epoch_of(pack: str) -> int:
    return int(pack.partition("-")[0])


class ChunkIndex:
    def __init__(self, image: IndexImage) -> None:
        self._lock = threading.Lock()
        self._packs = dict(image.packs)
        self._next_number = max(self._packs, default=0) + 1
        self._rows = np.frombuffer(image.rows, _ROWS)
        self._keys = self._rows["key"].astype(np.uint64)
        self._recent: dict[bytes, list[bytes]] = {}
        self.damaged = image.damaged  # (digest, pack): still tried for reading, never reused for writing
        self.seen: set[str] = set()  # the packs that this process has found in the store

    def add(self, pack: Pack) -> None:
        with self._lock:
            offset = 0
            for chunk in pack.chunks:
                row = _ROW.pack(chunk.digest, self._next_number, offset, chunk.length, chunk.base)
                self._recent.setdefault(chunk.digest, []).append(row)
                offset += chunk.length
            self._packs[self._next_number] = (pack.name, offset)
            self._next_number += 1
            if len(self._recent) > _MAX_RECENT:
                self._merge()

    def drop(self, packs: Iterable[str]) -> None:
        names = set(packs)
        with self._lock:
            self._packs = {number: pack for number, pack in self._packs.items() if pack[0] not in names}
            self.seen -= names
            self.damaged = frozenset(copy for copy in self.damaged if copy[1] not in names)
            self._merge()

    def copies(self, digest: bytes) -> list[Location]:
        """Every stored copy, best first: sound before damaged, whole before delta, new before old."""
        key = int.from_bytes(digest[:8], "big")
        with self._lock:
            rows, keys = list(self._recent.get(digest, ())), self._keys.data
            position = bisect.bisect_left(keys, key)  # NumPy's search would let go of the GIL, and wait to get it back
            while position < len(keys) and keys[position] == key:
                rows.append(self._rows[position].tobytes())
                position += 1
            fields = sorted((_ROW.unpack(row) for row in rows if row.startswith(digest)), reverse=True)
            found = [_location(self._packs, *row) for row in fields]
        return sorted(found, key=lambda copy: ((digest, copy.pack) in self.damaged, bool(copy.base)))

    def sound(self, digest: bytes, whole: bool = False) -> Location | None:
        """A copy that a writer may rely on. With `whole`, one that is no delta, and so can be a base."""
        for copy in self.copies(digest):
            if (digest, copy.pack) not in self.damaged and (
                not copy.base or (not whole and self.sound(copy.base, whole=True))
            ):
                return copy
        return None

    def pack_sizes(self) -> dict[str, int]:
        with self._lock:
            return dict(self._packs.values())

    def locations(self) -> Iterator[Location]:
        image = self.image()
        return (_location(image.packs, *row) for row in _ROW.iter_unpack(image.rows))

    def image(self) -> IndexImage:
        with self._lock:
            self._merge()
            return IndexImage(dict(self._packs), self._rows.tobytes(), self.damaged)

    def _merge(self) -> None:
        recent = np.frombuffer(b"".join(sorted(row for rows in self._recent.values() for row in rows)), _ROWS)
        rows = np.insert(self._rows, self._keys.searchsorted(recent["key"].astype(np.uint64)), recent)
        kept = np.isin(rows["pack"], np.fromiter(self._packs, np.uint32))
        self._rows = rows if kept.all() else rows[kept]
        self._keys = self._rows["key"].astype(np.uint64)
        self._recent = {}


def _location(
    packs: dict[int, tuple[str, int]], digest: bytes, number: int, offset: int, length: int, base: bytes
) -> Location:
    return Location(digest, packs[number][0], offset, length, b"" if base == _NO_BASE else base)
