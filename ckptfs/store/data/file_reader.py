"""Reading a stored file by range."""

from collections.abc import Callable

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.fetches import Fetches
from ckptfs.store.data.pieces import Chunks, PieceList
from ckptfs.store.data.read_ahead import ReadAhead


class Reader:
    """One user's pass over a file. Nothing is fetched before the first read."""

    def __init__(self, chunks: Chunks, fetches: Fetches, size: int, pieces: Callable[[], PieceList]) -> None:
        self.size = size
        self._chunks = chunks
        self._fetches = fetches
        self._load_pieces = pieces
        self._ahead: ReadAhead | None = None
        self.limit: int | None = None  # a user who knows that it will read up to here gets all of that, and no more
        self.reads_all = False  # it is likely to, in some order

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.view(offset, length))

    def view(self, offset: int, length: int) -> Bytes:
        data = self._assemble(self._started(), offset, length, self._chunks.get)
        assert data is not None
        return data

    def view_if_ready(self, offset: int, length: int) -> Bytes | None:
        """The bytes, if giving them takes no wait for the disk or the store."""
        return self._assemble(self._ahead, offset, length, self._fetches.ready) if self._ahead else None

    def expect(self, start: int, end: int) -> None:
        """Begin to fetch a range that will be read soon."""
        self._started().expect(start, end)

    def _started(self) -> ReadAhead:
        if not self._ahead:
            ahead = ReadAhead(self._chunks, self._fetches, self._load_pieces())
            self._ahead = self._ahead or ahead  # another thread may have come first
        return self._ahead

    def _assemble(
        self, ahead: ReadAhead, offset: int, length: int, chunk: Callable[[bytes], Bytes | None]
    ) -> Bytes | None:
        found = ahead.file
        ahead.before_read(offset, offset + length, self.limit, self.reads_all)
        parts: list[Bytes] = []
        for number in found.covering(offset, offset + length):
            piece, start = found.pieces[number], found.starts[number]
            first, last = max(offset - start, 0), min(offset + length - start, piece.size)
            data = chunk(piece.digest) if piece.digest else piece.literal
            if data is None:
                return None
            parts.append(memoryview(data)[first:last] if data else bytes(last - first))
        ahead.after_read(sum(map(len, parts)))
        return parts[0] if len(parts) == 1 else b"".join(parts)
