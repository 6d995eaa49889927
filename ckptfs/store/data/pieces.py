"""A file as a list of pieces, and where their bytes come from."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.log import records
from ckptfs.store.log.entries import Content, Piece


class ChunkSource(Protocol):
    """Packed chunks, or the blocks of an external object."""

    def get(self, digest: bytes) -> Bytes: ...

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


def read_pieces(chunks: ChunkSource, content: Content) -> PieceList:
    pieces = content.pieces
    found = PieceList(records.load(read_blob(chunks, pieces), tuple[Piece, ...]) if content.indirect else pieces)
    if found.size != content.size:
        raise Damaged("a file's list of chunks does not add up to its size")
    return found


def read_blob(chunks: ChunkSource, pieces: Sequence[Piece]) -> bytes:
    return b"".join(piece.literal or chunks.get(piece.digest) for piece in pieces)
