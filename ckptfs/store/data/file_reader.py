"""Reading a stored file by range."""

from collections.abc import Callable

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.fetches import Fetches
from ckptfs.store.data.pieces import ChunkSource, PieceList
from ckptfs.store.data.read_planner import Intent, ReadPlanner


class FileReader:
    """One caller's reads of a stored file. Nothing is fetched before the first read.

    A caller that knows what it will read says so, and `read_planner` decides what to fetch for it.
    """

    def __init__(self, chunks: ChunkSource, fetches: Fetches, size: int, pieces: Callable[[], PieceList]) -> None:
        self.size = size
        self._chunks = chunks
        self._fetches = fetches
        self._load_pieces = pieces
        self._planner: ReadPlanner | None = None
        self._intent = Intent()

    def will_read(self, start: int, end: int, max_ahead: int | None = None) -> None:
        """Announce that the next reads are of this range, in order. This replaces any earlier announcement.

        `max_ahead` bounds the read-ahead, for a caller that has several readers at work at once.
        """
        self._intent = Intent(range(start, end), max_ahead)

    def will_read_all(self) -> None:
        """Announce that the whole file will probably be read, in any order."""
        self._intent = Intent(whole_file=True)

    def may_read_anything(self) -> None:
        """Withdraw the announcement, so that read-ahead follows the reads themselves."""
        self._intent = Intent()

    def prefetch(self, length: int) -> None:
        """Start to fetch up to `length` bytes from the start of the range that `will_read` announced."""
        if wanted := self._intent.span[:length]:
            self._started().prefetch(wanted.start, wanted.stop)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.view(offset, length))

    def view(self, offset: int, length: int) -> Bytes:
        """Like `read`, with no copy where the bytes lie in one chunk."""
        data = self._assemble(self._started(), offset, length, self._chunks.get)
        assert data is not None
        return data

    def view_if_ready(self, offset: int, length: int) -> Bytes | None:
        """Like `view`, but return None instead of waiting for the disk or the store."""
        return self._assemble(self._planner, offset, length, self._fetches.ready) if self._planner else None

    def _started(self) -> ReadPlanner:
        if not self._planner:
            planner = ReadPlanner(self._chunks, self._fetches, self._load_pieces())
            self._planner = self._planner or planner  # another thread may have come first
        return self._planner

    def _assemble(
        self, planner: ReadPlanner, offset: int, length: int, chunk: Callable[[bytes], Bytes | None]
    ) -> Bytes | None:
        found = planner.file
        planner.before_read(offset, offset + length, self._intent)
        parts: list[Bytes] = []
        for number in found.covering(offset, offset + length):
            piece, start = found.pieces[number], found.starts[number]
            first, last = max(offset - start, 0), min(offset + length - start, piece.size)
            data = chunk(piece.digest) if piece.digest else piece.literal
            if data is None:
                return None
            parts.append(memoryview(data)[first:last] if data else bytes(last - first))
        planner.after_read(sum(map(len, parts)))
        return parts[0] if len(parts) == 1 else b"".join(parts)
