"""Where each chunk is stored.

The newest rows are in memory, and in a small store those are all. The others are in levels of segments in the store,
which a snapshot names, so a lookup may wait for the store. A pack's rows never change, so they may come from any
snapshot that has the pack, or from the log: that is how the index gets over a segment that is damaged or gone.
"""

import bisect
import functools
import logging
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import ROOT
from ckptfs.store.log.index import rows
from ckptfs.store.log.index.rows import ROW, Renumbering, Rows
from ckptfs.store.log.index.scan import Frozen, Scan
from ckptfs.store.log.index.segments import (
    SEGMENTS,
    Level,
    LevelReader,
    LocalSegments,
    SegmentLost,
    StoredSegments,
    write_segments,
)
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

PACKS = f"{ROOT}packs/"
PACK_NAME = re.compile(r"\d+-[0-9a-f]{32}")
MAX_INLINE = 50_000  # the rows that a snapshot holds itself

_NO_BASE = bytes(32)
_MAX_RECENT = 50_000
_LEVEL_RATIO = 4  # each level is this many times as large as the next, or they are merged
_REBUILT_ROWS = 250_000  # sorted at a time
_RETRY_SECONDS = 30.0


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
    levels: tuple[Level, ...] = ()  # oldest first

    @property
    def next_pack(self) -> int:
        return max([*(number + 1 for number in self.packs), *(level.end_pack for level in self.levels)], default=1)

    @property
    def segments(self) -> set[str]:
        return {segment.name for level in self.levels for segment in level.segments}


class Origin(Protocol):
    """What an index can be made from again."""

    def newest_image(self) -> tuple[int, IndexImage] | None:
        """Return the number and the index of the newest sound snapshot."""

    def packs_back_from(self, commit: int) -> Iterator[Pack]:
        """Yield the packs of this commit and of all before it that can be read."""


def epoch_of(pack: str) -> int:
    return int(pack.partition("-")[0])


def locations_in(found: Rows, packs: Sequence[str]) -> Iterator[Location]:
    """Yield rows of a scan of these packs as objects."""
    return (_location(packs[row[1]], *row) for row in ROW.iter_unpack(rows.dump(found)))


class ChunkIndex:
    _levels: tuple[LevelReader, ...]  # oldest first

    def __init__(self, commit: int, image: IndexImage, segments: StoredSegments, origin: Origin) -> None:
        self.segments, self._origin = segments, origin
        self._lock = threading.Lock()  # never held during a request
        self._recovering = threading.Lock()
        self._lost: set[str] = set()  # segments
        self._next_rebuild: dict[range, float] = {}  # for the levels that the log could not make again
        self._next_catch_up = time.monotonic() + _RETRY_SECONDS
        self.commit = commit  # the last that it has. Getting over a lost segment can put it ahead of the tree
        self.losses = 0  # rises whenever a sound copy may have stopped being one
        self.seen: set[str] = set()  # the packs that this process has found in the store
        self._damaged = image.damaged
        self._hold(image, dict(image.packs), rows.parse(image.rows))

    @property
    def damaged(self) -> frozenset[tuple[bytes, str]]:
        """(digest, pack): still tried for reading, never reused for writing."""
        return self._damaged

    @damaged.setter
    def damaged(self, copies: frozenset[tuple[bytes, str]]) -> None:
        with self._lock:
            self.losses += copies != self._damaged
            self._damaged = copies

    @property
    def is_in_memory(self) -> bool:
        """Whether lookups need no request."""
        return not self._levels

    @property
    def is_small(self) -> bool:
        """Whether a snapshot holds all of it."""
        return self.is_in_memory and self._rows_in_memory <= MAX_INLINE

    @property
    def needs_snapshot(self) -> bool:
        """Whether a new process would be slow to start without one, however few commits there are since the last."""
        return self._rows_in_memory > 2 * MAX_INLINE or any(level.is_local for level in self._levels)

    @property
    def _rows_in_memory(self) -> int:
        return len(self._rows) + len(self._recent)

    def apply(
        self, commit: int, packs: Iterable[Pack], dropped: Collection[str], damaged: frozenset[tuple[bytes, str]] | None
    ) -> None:
        """Take in a commit. This makes no request."""
        with self._lock:
            if commit <= self.commit:
                return
            self.commit = commit
            for pack in packs:
                self._add(pack)
            if dropped:
                self._drop(set(dropped))
            if damaged is not None and damaged != self._damaged:
                self._damaged, self.losses = damaged, self.losses + 1
        if self._rows_in_memory > 4 * MAX_INLINE and time.monotonic() >= self._next_catch_up:
            self._next_catch_up = time.monotonic() + _RETRY_SECONDS
            run_in_thread(self.catch_up)  # or a process that only reads would grow for ever

    def copies(self, digest: bytes) -> list[Location]:
        """Every stored copy, best first: sound before damaged, whole before delta, new before old.

        A segment that is lost beyond repair hides its copies. That raises Damaged if no others are known.
        """
        key, error = rows.key_of(digest), None
        unreadable: list[LevelReader] = []
        while True:
            with self._lock:
                found, keys = list(self._recent.get(digest, ())), self._keys.data
                position = bisect.bisect_left(keys, key)  # NumPy's search would let go of the GIL, and wait for it
                while position < len(keys) and keys[position] == key:
                    found.append(self._rows[position].tobytes())
                    position += 1
                packs, levels = self._packs, self._levels
            try:
                for level in levels:
                    found += () if level in unreadable else level.find(digest)
                break
            except SegmentLost as lost:
                try:
                    self.recover(lost.name)
                except Damaged as damage:
                    error, unreadable = damage, [*unreadable, level]
        fields = sorted((ROW.unpack(row) for row in found if row.startswith(digest)), reverse=True)
        copies = [_location(packs[row[1]][0], *row) for row in fields if row[1] in packs]
        if error and not copies:
            raise error
        return sorted(copies, key=lambda copy: ((digest, copy.pack) in self._damaged, bool(copy.base)))

    def sound(self, digest: bytes, whole: bool = False) -> Location | None:
        """A copy that a writer may rely on. With `whole`, one that is no delta, and so can be a base."""
        try:
            copies = self.copies(digest)
        except Damaged:  # saves go on, and store the chunk again
            return None
        for copy in copies:
            if (digest, copy.pack) not in self._damaged and (
                not copy.base or (not whole and self.sound(copy.base, whole=True))
            ):
                return copy
        return None

    def look_ahead(self, digest: bytes) -> None:
        """Fetch what a lookup needs, before it is made under a lock."""
        if self._levels:
            self.sound(digest)

    def pack_sizes(self) -> dict[str, int]:
        with self._lock:
            return dict(self._packs.values())

    def scan(self, only: Collection[str] | None = None) -> Scan:
        return Scan(self.freeze(), self.recover, only)

    def locations(self) -> Iterator[Location]:
        scan = self.scan()
        return (location for batch in scan.batches() for location in locations_in(batch, scan.packs))

    def freeze(self) -> Frozen:
        with self._lock:
            self._merge()
            packs = dict(self._packs)
            return Frozen(self.commit, packs, self._next_pack, self._levels, self._rows, self._damaged, self.losses)

    def image(self, index: Frozen | None = None) -> IndexImage:
        """Return what a snapshot holds, having stored as a new level the rows that are too many for it."""
        index = index or self.freeze()
        kept = [each.level for each in index.levels[: _levels_to_keep(index)]]
        if len(kept) == len(index.levels) and len(index.rows) <= MAX_INLINE:
            return IndexImage(index.packs, rows.dump(index.rows), index.damaged, tuple(kept))
        first = kept[-1].end_pack if kept else 0
        numbers = {name: number for number, (name, _) in index.packs.items() if number >= first}
        scan = Scan(index, self.recover, numbers)
        renumber = Renumbering({position: numbers[name] for position, name in enumerate(scan.packs)})
        put = functools.partial(self.segments.put, index.commit)
        written, count = write_segments(map(renumber, scan.batches()), put)
        # Even an empty level is named, so that later snapshots go on deleting the segments of earlier ones.
        new = Level(first, index.next_pack, len(numbers), count, index.commit, written)
        return IndexImage(index.packs, b"", index.damaged, (*kept, new))

    def catch_up(self) -> tuple[int, IndexImage] | None:
        """Read from the newest snapshot's segments from now on, if that can be done. Return its number and index."""
        found = self._origin.newest_image()
        if found and found[0] <= self.commit:
            self.adopt(*found)
        return found

    def adopt(self, commit: int, image: IndexImage) -> bool:
        """Take a snapshot's rows for the packs that it has. False if that would leave a pack without rows."""
        if not self._lost.isdisjoint(image.segments):
            return False
        numbers = {name: number for number, (name, _) in image.packs.items()}
        with self._lock:
            if commit > self.commit:
                self.commit, self.losses, self._damaged = commit, self.losses + 1, self._damaged | image.damaged
                self._hold(image, dict(image.packs), rows.parse(image.rows))
                return True
            later = [number for number, (name, _) in self._packs.items() if name not in numbers]
            if self._levels and any(number < self._levels[-1].packs.stop for number in later):
                return False
            self._merge()
            moved = {old: new for new, old in enumerate(later, image.next_pack)}
            packs = {moved.get(old) or numbers[pack[0]]: pack for old, pack in self._packs.items()}
            inline = Renumbering({number: number for number in packs})(rows.parse(image.rows))
            self._hold(image, dict(sorted(packs.items())), rows.merged([inline, Renumbering(moved)(self._rows)]))
            return True

    def recover(self, segment: str) -> Frozen:
        """Stop depending on a segment: by a newer snapshot, or else by the log. Raises Damaged if neither will do."""
        with self._recovering:
            self._lost.add(segment)
            levels = (each for each in self._levels if any(it.name == segment for it in each.level.segments))
            if (level := next(levels, None)) and not ((found := self._origin.newest_image()) and self.adopt(*found)):
                self._rebuild(level, segment)
        return self.freeze()

    def _rebuild(self, lost: LevelReader, segment: str) -> None:
        """Replace a level with local ones, made from the commits that added its packs."""
        with self._lock:
            if lost not in self._levels:
                return
            wanted = {name: number for number, (name, _) in self._packs.items() if number in lost.packs}
        local, made, waiting = LocalSegments(), [], bytearray()
        may_try = wanted and time.monotonic() >= self._next_rebuild.get(lost.packs, 0)
        for pack in self._origin.packs_back_from(lost.level.last_commit) if may_try else ():
            if (number := wanted.pop(pack.name, None)) is not None:
                waiting += b"".join(_rows_of(pack, number))
            if len(waiting) >= _REBUILT_ROWS * ROW.size or not wanted:
                written, count = write_segments([rows.merged([rows.parse(bytes(waiting))])], local.put)
                made.append(LevelReader(replace(lost.level, segments=written, row_count=count), self.segments, local))
                waiting.clear()
            if not wanted:
                break
        if wanted:
            if may_try:
                self._next_rebuild[lost.packs] = time.monotonic() + _RETRY_SECONDS
            cure = "restore it from a backup or an earlier version of the object"
            raise Damaged(f"{SEGMENTS}{segment} is damaged or gone, and so are commits that it stood for: {cure}")
        log.warning("%s%s is damaged or gone; the log was read in its place", SEGMENTS, segment)
        with self._lock:
            if lost in self._levels:
                others = [each for each in self._levels if each.packs != lost.packs]
                self._levels = tuple(sorted([*others, *made], key=lambda each: each.packs.start))

    def _hold(self, image: IndexImage, packs: dict[int, tuple[str, int]], in_memory: Rows) -> None:
        self._packs, self._next_pack = packs, max(image.next_pack, max(packs, default=0) + 1)
        self._levels = tuple(LevelReader(level, self.segments) for level in image.levels)
        self._keep_in_memory(in_memory)

    def _keep_in_memory(self, sorted_rows: Rows) -> None:
        self._rows, self._keys = sorted_rows, rows.keys_of(sorted_rows)
        self._recent: dict[bytes, list[bytes]] = {}

    def _add(self, pack: Pack) -> None:
        for chunk, row in zip(pack.chunks, _rows_of(pack, self._next_pack), strict=True):
            self._recent.setdefault(chunk.digest, []).append(row)
        self._packs[self._next_pack] = (pack.name, sum(chunk.length for chunk in pack.chunks))
        self._next_pack += 1
        if len(self._recent) > _MAX_RECENT:
            self._merge()

    def _drop(self, names: set[str]) -> None:
        self._packs = {number: pack for number, pack in self._packs.items() if pack[0] not in names}
        self.seen -= names
        self._damaged = frozenset(copy for copy in self._damaged if copy[1] not in names)
        self.losses += 1
        self._merge()
        self._keep_in_memory(Renumbering({number: number for number in self._packs})(self._rows))

    def _merge(self) -> None:
        if self._recent:
            recent = rows.parse(b"".join(row for each in self._recent.values() for row in each))
            self._keep_in_memory(rows.inserted(self._rows, self._keys, recent))


def _levels_to_keep(index: Frozen) -> int:
    """Return how many of the oldest levels a snapshot leaves as they are. The rest are merged with the newest rows."""
    numbers, kept = sorted(index.packs), 0
    for each in index.levels:
        left = bisect.bisect_left(numbers, each.packs.stop) - bisect.bisect_left(numbers, each.packs.start)
        if each.is_local or 2 * left < each.level.pack_count:
            break
        kept += 1
    if kept < len(index.levels) or len(index.rows) > MAX_INLINE:
        count = len(index.rows) + sum(each.level.row_count for each in index.levels[kept:])
        while kept and index.levels[kept - 1].level.row_count <= _LEVEL_RATIO * count:
            kept -= 1
            count += index.levels[kept].level.row_count
    return kept


def _rows_of(pack: Pack, number: int) -> Iterator[bytes]:
    offset = 0
    for chunk in pack.chunks:
        yield ROW.pack(chunk.digest, number, offset, chunk.length, chunk.base)
        offset += chunk.length


def _location(pack: str, digest: bytes, number: int, offset: int, length: int, base: bytes) -> Location:
    return Location(digest, pack, offset, length, b"" if base == _NO_BASE else base)
