"""The read planner: decides what to fetch before it is read, for every reader of a stored file.

A look at a header or at one tensor has to stay cheap, and a full load has to keep the link and the cores busy. The
policy follows what the caller has announced (see `FileReader`):

- A range. Read ahead at full depth from the first read, and never outside the range.
- Nothing. Read ahead four times as far as has been read since the last seek. Further on, up to four times all that was
  read, fetch only what the disk cache lacks. A file of up to 16 MiB is fetched whole at its first read.
- The whole file. As with nothing announced, but fetch what the disk cache lacks at full depth at once. The first read
  also fetches the end of the file, where a zip has its index.

Full depth is the reader's share of the memory that all readers have in common (see `Fetches.share`). At full depth the
planner looks up to 1 GiB further on for two things: small chunks, many of which come in one request, and missing chunks
to keep the link busy while the disk cache serves the reader.

The window of read-ahead moves in large steps, so that requests are large. What a read is waiting for is requested
first and on its own. Chunks that the window has passed are dropped from memory.
"""

import bisect
import threading
from collections.abc import Iterable
from typing import NamedTuple

from ckptfs.store.data.codec import MAX_CHUNK, SMALL
from ckptfs.store.data.fetches import Fetches
from ckptfs.store.data.pieces import ChunkSource, PieceList
from ckptfs.store.log.entries import Piece

_GROWTH = 4  # bytes ahead for each that was read
_MAX_PIECES = 4096
_WHOLE = 16 << 20  # a file up to this size is fetched at its first read: round trips would cost more
_TAIL = 2 << 20  # where a zip's index is, with what the kernel reads around it
_DISORDER = 8 << 20  # the kernel's reads of a sequence may be this far from one another
_SMALL_AHEAD = 8 << 20
_MAX_DISTANCE = 1 << 30


class Intent(NamedTuple):
    """What a caller has announced that it will read."""

    span: range = range(0)
    max_ahead: int | None = None  # within `span`
    whole_file: bool = False

    def limit(self, start: int, end: int) -> int | None:
        """Return where read-ahead must stop for this read, or None if no range was announced."""
        if not self.span:
            return None
        if start not in self.span:
            return end
        return self.span.stop if self.max_ahead is None else min(self.span.stop, end + self.max_ahead)


class ReadPlanner:
    """The read-ahead of one reader: a window that is brought into memory, and downloads beyond it."""

    def __init__(self, chunks: ChunkSource, fetches: Fetches, file: PieceList) -> None:
        self.file = file
        self._chunks = chunks
        self._fetches = fetches
        self._lock = threading.Lock()
        self._consumed = 0  # all bytes read
        self._window = range(0)  # the pieces that were last asked for
        self._run = 0  # the bytes read since the last jump
        self._lacked = 0  # the bytes that the cache lacked since then, in the pieces before `_seen`
        self._seen = 0
        self._small_end = 0  # the small pieces before this one have been asked for
        self._distant = b""  # the last chunk that was asked for to keep the link busy

    def prefetch(self, start: int, end: int) -> None:
        self._prefetch(self._pieces(self.file.covering(start, end)[:_MAX_PIECES]))

    def after_read(self, length: int) -> None:
        self._consumed += length
        self._run += length

    def before_read(self, start: int, end: int, intent: Intent) -> None:
        limit, reads_all = intent.limit(start, end), intent.whole_file
        file, is_first = self.file, not self._consumed
        if is_first and file.size <= _WHOLE and not limit and len(file.pieces) <= _MAX_PIECES:
            start, end = 0, file.size
        elif is_first and reads_all and start < _DISORDER:  # the kernel's second read can overtake its first
            start = 0
        if not (needed := file.covering(start, end)):
            return
        last, eager = limit or file.size, bool(limit or reads_all)
        share = self._fetches.share(self, last - end > _WHOLE and (eager or _GROWTH * self._consumed > _WHOLE))
        with self._lock:
            if not file.starts[self._window.start] - _DISORDER <= start <= file.starts[self._window.stop] + _DISORDER:
                self._window, self._run, self._lacked, self._seen = range(needed.start, needed.start), 0, 0, 0
            if needed.start < self._window.start:
                return self._prefetch(self._pieces(needed[:_MAX_PIECES])) if len(needed) > 1 else None
            size = share if limit else min(_GROWTH * self._run, share)
            if not (new := self._slide(needed, max(min(end + size, last), end), size, last)):
                return
            reach = share if eager else min(_GROWTH * self._consumed, share)
            wanted = self._pieces(new) + self._near(min(end + reach, last))
            if reach == share:
                distant = self._after_window(min(end + _MAX_DISTANCE, last))
                wanted += self._small(distant) + self._for_idle_link(distant, share)
        # What is waited for goes first, and not in one request with much else.
        urgent = self._pieces(range(new.start, needed.stop))
        if is_first and reads_all:
            urgent += self._lacking(file.covering(max(file.size - _TAIL, 0), file.size)[-_MAX_PIECES:])
        if len({*urgent, *wanted}) > 1 or new.start != needed.start:
            self._prefetch(urgent)
            self._prefetch(wanted)

    def _slide(self, needed: range, horizon: int, size: int, last: int) -> range:
        """Move the window up to `horizon`, and return the pieces that are new in it."""
        starts, old = self.file.starts, self._window
        stop = self.file.covering(starts[needed.start], horizon)[:_MAX_PIECES].stop
        new = range(max(old.stop, needed.start), stop)
        # Small steps would mean small requests.
        worthwhile = starts[stop] - starts[new.start] > size // 4 or len(new) > _MAX_PIECES // 2
        if not (new and (worthwhile or needed.stop > old.stop or starts[stop] >= last)):
            return range(0)
        self._window = range(needed.start, stop)
        # What is just behind may still be wanted, and a chunk may come twice.
        first, kept_from = (self.file.covering(starts[it.start] - MAX_CHUNK, last).start for it in (old, needed))
        kept = range(max(kept_from, 0), stop)
        passed = {piece.digest for piece in self._pieces(range(max(first, 0), kept.start)) if old}
        self._fetches.drop(passed - {piece.digest for piece in self._pieces(kept)})
        return new

    def _near(self, end: int) -> list[Piece]:
        """Return the pieces up to `end` that the cache lacks and that were not looked at before."""
        near = self._after_window(end)
        unseen = range(max(self._seen, self._window.start), max(near.stop, self._window.stop))
        lacking = self._lacking(unseen)
        self._lacked += sum(piece.size for piece in lacking)
        self._seen = max(self._seen, unseen.stop)
        return lacking

    def _small(self, distant: range) -> list[Piece]:
        """Return the small pieces to fetch from far ahead. They have packs of their own, so one request brings many."""
        if self._small_end - distant.start > _MAX_PIECES // 2:
            return []
        numbers = range(max(self._small_end, distant.start), distant.stop)
        small = [number for number in numbers if self.file.pieces[number].size < SMALL]
        count = len(_up_to(_SMALL_AHEAD, self._pieces(small)))
        self._small_end = small[count] if count < len(small) else max(self._small_end, distant.stop)
        return self._lacking(small[:count])

    def _for_idle_link(self, distant: range, share: int) -> list[Piece]:
        """Return distant pieces to fetch while the cache serves the reader, as it does for frozen layers."""
        is_served = _GROWTH * self._run >= share and self._lacked < self._run // 4
        if not is_served or (self._distant and not self._chunks.is_cached(self._distant)):
            return []
        wanted = _up_to(max(share // 2, MAX_CHUNK), self._lacking(distant))
        self._distant = wanted[-1].digest if wanted else b""
        return wanted

    def _after_window(self, end: int) -> range:
        return self.file.covering(self.file.starts[self._window.stop], end)[:_MAX_PIECES]

    def _pieces(self, numbers: Iterable[int]) -> list[Piece]:
        return [self.file.pieces[number] for number in numbers]

    def _lacking(self, numbers: Iterable[int]) -> list[Piece]:
        return [piece for piece in self._pieces(numbers) if piece.digest and not self._chunks.is_cached(piece.digest)]

    def _prefetch(self, pieces: list[Piece]) -> None:
        self._chunks.prefetch(piece.digest for piece in pieces if piece.digest)


def _up_to(size: int, pieces: list[Piece]) -> list[Piece]:
    return pieces[: bisect.bisect_right(PieceList(pieces).starts, size) - 1]
