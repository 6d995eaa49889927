"""Reading a stored file by range, with read-ahead that grows as the file is read."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ckptfs.errors import Damaged
from ckptfs.store import records
from ckptfs.store.backend import Bytes
from ckptfs.store.codec import SMALL
from ckptfs.store.entries import Content, Piece

_MAX_AHEAD = 64 << 20
_MAX_PIECES_AHEAD = 4096
_WHOLE = 16 << 20  # a file up to this size is fetched at its first read: round trips would cost more
_TAIL = 2 << 20  # where a zip's index is, with what the kernel reads around it
_SMALL_AHEAD = 8 << 20
_MAX_DISTANCE = 1 << 30


class Chunks(Protocol):
    """Packed chunks, or the blocks of a plain object."""

    def get(self, digest: bytes) -> Bytes: ...

    def ready(self, digest: bytes, /) -> Bytes | None: ...

    def is_cached(self, digest: bytes, /) -> bool: ...

    def prefetch(self, digests: Iterable[bytes]) -> None: ...


class PieceList:
    """A file's pieces, and where each starts."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.starts = [0, *itertools.accumulate(piece.size for piece in pieces)]
        self.size = self.starts[-1]

    def covering(self, start: int, end: int) -> range:
        """The numbers of the pieces that hold the bytes from `start` to `end`."""
        end = min(end, self.size)
        if start >= end:
            return range(0)
        return range(bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, end))


def read_pieces(chunks: Chunks, content: Content) -> PieceList:
    pieces = content.pieces
    found = PieceList(records.load(read_blob(chunks, pieces), tuple[Piece, ...]) if content.indirect else pieces)
    if found.size != content.size:
        raise Damaged("a file's list of chunks does not add up to its size")
    return found


def read_blob(chunks: Chunks, pieces: Sequence[Piece]) -> bytes:
    return b"".join(piece.literal or chunks.get(piece.digest) for piece in pieces)


class Reader:
    """One user's pass over a file. Nothing is fetched before the first read."""

    def __init__(self, chunks: Chunks, size: int, pieces: Callable[[], PieceList]) -> None:
        self.size = size
        self._chunks = chunks
        self._load_pieces = pieces
        self._list: PieceList | None = None
        self._consumed = 0
        self._run = 0  # the bytes read since the last jump
        self._ahead = range(0)  # the pieces that were last asked for in advance
        self._small_end = 0  # the small pieces before this one have been asked for
        self._distant = b""  # the last chunk that was asked for beyond the window
        self.limit: int | None = None  # a user who knows that it will read up to here gets all of that, and no more
        self.reads_all = False  # it is likely to, in some order

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.view(offset, length))

    def view(self, offset: int, length: int) -> Bytes:
        self._list = self._list or self._load_pieces()
        data = self._assemble(self._list, offset, length, self._chunks.get)
        assert data is not None
        return data

    def view_if_ready(self, offset: int, length: int) -> Bytes | None:
        """The bytes, if giving them takes no wait for the disk or the store."""
        return self._assemble(self._list, offset, length, self._chunks.ready) if self._list else None

    def expect(self, start: int, end: int) -> None:
        """Begin to fetch a range that will be read soon."""
        found = self._list = self._list or self._load_pieces()
        numbers = found.covering(start, end)[:_MAX_PIECES_AHEAD]
        self._prefetch(found.pieces[numbers.start : numbers.stop])

    def _assemble(
        self, found: PieceList, offset: int, length: int, chunk: Callable[[bytes], Bytes | None]
    ) -> Bytes | None:
        needed = found.covering(offset, offset + length)
        self._read_ahead(found, needed, offset + length)
        parts: list[Bytes] = []
        for number in needed:
            piece, start = found.pieces[number], found.starts[number]
            first, last = max(offset - start, 0), min(offset + length - start, piece.size)
            data = chunk(piece.digest) if piece.digest else piece.literal
            if data is None:
                return None
            parts.append(memoryview(data)[first:last] if data else bytes(last - first))
        length = sum(map(len, parts))
        self._consumed += length
        self._run += length
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _read_ahead(self, found: PieceList, needed: range, end: int) -> None:
        """The window is four times what was read in a row: a glance stays cheap, and a full load runs in parallel."""
        if not needed:
            return
        if self.size <= _WHOLE and not self.limit and len(found.pieces) <= _MAX_PIECES_AHEAD and not self._consumed:
            needed, end = range(len(found.pieces)), self.size
        if not self._ahead.start - 1 <= needed.start <= self._ahead.stop:
            self._run = 0
        limit = self.limit or self.size
        window = _MAX_AHEAD if self.limit else min(4 * self._run, _MAX_AHEAD)
        horizon = max(min(end + window, limit), end)
        start, stop = needed.start, _ahead_of(found, needed.start, horizon).stop
        if start in self._ahead:
            start = self._ahead.stop
            # Small steps would mean small requests.
            worthwhile = found.starts[stop] - found.starts[start] > window // 4 or stop - start > _MAX_PIECES_AHEAD // 2
            if stop <= start or not (worthwhile or needed.stop > start or horizon >= limit):
                return
        self._ahead = range(needed.start, stop)
        pieces = [*found.pieces[start:stop], *self._further(found, end, stop, window)]
        if len(pieces) > 1 or start != needed.start:
            # What is waited for goes first, and not in one request with much else.
            self._prefetch(found.pieces[start : needed.stop])
            self._prefetch(pieces)

    def _prefetch(self, pieces: Sequence[Piece]) -> None:
        self._chunks.prefetch(piece.digest for piece in pieces if piece.digest)

    def _further(self, found: PieceList, end: int, stop: int, window: int) -> list[Piece]:
        """What else to fetch, from piece `stop` on. None of it is cached: after a jump, reading that would be waste."""
        limit = self.limit or self.size
        reach = _MAX_AHEAD if self.reads_all or self.limit else min(4 * self._consumed, _MAX_AHEAD)
        wanted = self._lacking(found, _ahead_of(found, stop, min(end + reach, limit)))
        if self.reads_all and not self._consumed:
            wanted += self._lacking(found, found.covering(max(self.size - _TAIL, 0), self.size)[-_MAX_PIECES_AHEAD:])
        distant = _ahead_of(found, stop, min(end + _MAX_DISTANCE, limit))
        if reach == _MAX_AHEAD and self._small_end < distant.stop and self._small_end - stop < _MAX_PIECES_AHEAD // 2:
            # Small chunks have packs of their own, so one request brings them all.
            numbers = range(max(self._small_end, stop), distant.stop)
            small = [number for number in numbers if found.pieces[number].size < SMALL]
            taken = _up_to(_SMALL_AHEAD, [found.pieces[number] for number in small])
            self._small_end = small[len(taken)] if len(taken) < len(small) else distant.stop
            wanted += self._lacking(found, small[: len(taken)])
        is_link_idle = window == _MAX_AHEAD and not self._lacking(found, self._ahead)
        if is_link_idle and (not self._distant or self._chunks.is_cached(self._distant)):
            wanted += _up_to(_MAX_AHEAD // 2, self._lacking(found, distant))
            self._distant = wanted[-1].digest if wanted else b""
        return wanted

    def _lacking(self, found: PieceList, numbers: Iterable[int]) -> list[Piece]:
        pieces = (found.pieces[number] for number in numbers)
        return [piece for piece in pieces if piece.digest and not self._chunks.is_cached(piece.digest)]


def _ahead_of(found: PieceList, first: int, end: int) -> range:
    return found.covering(found.starts[first], end)[:_MAX_PIECES_AHEAD]


def _up_to(size: int, pieces: list[Piece]) -> list[Piece]:
    return pieces[: bisect.bisect_right(PieceList(pieces).starts, size) - 1]
