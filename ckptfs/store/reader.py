"""Reading a stored file by range, with read-ahead that grows as the file is read."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from ckptfs.errors import Damaged
from ckptfs.store import records
from ckptfs.store.backend import Bytes
from ckptfs.store.entries import Content, Piece

_MAX_AHEAD = 64 << 20
_MAX_BEYOND = 1 << 30
_MAX_PIECES_AHEAD = 4096
_WHOLE = 16 << 20  # a file up to this size is fetched at its first read: round trips would cost more


class Chunks(Protocol):
    """Packed chunks, or the blocks of a plain object."""

    def get(self, digest: bytes) -> Bytes: ...

    def ready(self, digest: bytes) -> Bytes | None: ...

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

    def __init__(
        self,
        chunks: Chunks,
        size: int,
        pieces: Callable[[], PieceList],
        beyond: Callable[[Iterable[bytes]], None] | None = None,
    ) -> None:
        """`beyond` is told of the chunks that follow the window, once the file is being read at full speed."""
        self.size = size
        self._beyond = beyond
        self._chunks = chunks
        self._load_pieces = pieces
        self._list: PieceList | None = None
        self._consumed = self._least_window = 0
        self._ahead = range(0)  # the pieces that were last asked for in advance
        self.limit: int | None = None  # a user who knows that it will read up to here gets all of that, and no more

    def expect_all(self) -> None:
        """The file is likely to be read whole, so the window does not start from nothing."""
        self._least_window = _WHOLE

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
        self._consumed += sum(map(len, parts))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _read_ahead(self, found: PieceList, needed: range, end: int) -> None:
        """The window is four times what was read so far: a glance stays cheap, and a full load runs in parallel."""
        if not needed:
            return
        if self.size <= _WHOLE and not self.limit and len(found.pieces) <= _MAX_PIECES_AHEAD and not self._consumed:
            needed, end = range(len(found.pieces)), self.size
        limit = self.limit or self.size
        window = _MAX_AHEAD if self.limit else min(max(4 * self._consumed, self._least_window), _MAX_AHEAD)
        horizon = max(min(end + window, limit), end)
        stop = min(found.covering(found.starts[needed.start], horizon).stop, needed.start + _MAX_PIECES_AHEAD)
        start = needed.start
        if start in self._ahead:
            start = self._ahead.stop
            # Small steps would mean small requests.
            worthwhile = found.starts[stop] - found.starts[start] > window // 4 or stop - start > _MAX_PIECES_AHEAD // 2
            if stop <= start or not (worthwhile or needed.stop > start or horizon >= limit):
                return
        self._ahead = range(needed.start, stop)
        if stop - start > 1 or start != needed.start:
            self._chunks.prefetch(_digests(found.pieces[start:stop]))
        if self._beyond and window == _MAX_AHEAD:
            later = found.covering(found.starts[stop], min(limit, horizon + _MAX_BEYOND))[:_MAX_PIECES_AHEAD]
            self._beyond(_digests(found.pieces[later.start : later.stop]))


def _digests(pieces: Sequence[Piece]) -> Iterator[bytes]:
    return (piece.digest for piece in pieces if piece.digest)
