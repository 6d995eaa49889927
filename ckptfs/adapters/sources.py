"""Sources made of memory, of files and of one another."""

import array
import bisect
import functools
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ckptfs.adapters.layout import Source, Stream
from ckptfs.errors import FormatError, Truncated

BLOCK_BYTES = 4 << 20
MAX_FILE_BYTES = 1 << 62

Segment = bytes | tuple[int, Callable[[], Source]]


def read_exactly(stream: Stream, offset: int, length: int) -> bytes:
    data = stream.read(offset, length) if offset >= 0 and length > 0 else b""
    if len(data) != length:
        raise Truncated(f"is cut short: it ends before byte {offset + length:,}")
    return data


def checked_file_size(size: int) -> int:
    """Refuses a size that no file can have. A broadcast view or an unwritten dataset can describe one."""
    if size > MAX_FILE_BYTES:
        raise FormatError(f"no file can hold {size:,} bytes")
    return size


def blocks(source: Source) -> Iterator[bytes]:
    """All of `source`, a few MiB at a time."""
    for offset in range(0, source.size, BLOCK_BYTES):
        yield read_exactly(source, offset, min(BLOCK_BYTES, source.size - offset))


class BytesSource:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]


class FileSource:
    """A local file, held open for as long as this object lives. Given a descriptor, it takes that over."""

    def __init__(self, path: str | os.PathLike[str] | int) -> None:
        self.descriptor = path if isinstance(path, int) else os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        pieces = []
        while offset < end and (piece := os.pread(self.descriptor, end - offset, offset)):
            pieces.append(piece)
            offset += len(piece)
        return b"".join(pieces)


class Slice(Struct, frozen=True):
    """A range of another source. Reading a part of it that the source lacks raises Truncated."""

    source: Stream
    offset: int
    length: int

    @property
    def size(self) -> int:
        return self.length

    def read(self, offset: int, length: int) -> bytes:
        return read_exactly(self.source, self.offset + offset, max(0, min(length, self.length - offset)))


class Pieces:
    """Sources end to end, the last of `starts` being the end. Each is opened when read, and the last few stay open."""

    def __init__(self, starts: Sequence[int], open_piece: Callable[[int], Source]) -> None:
        self._starts, self.size = starts, starts[-1]
        self._open = functools.lru_cache(4)(open_piece)

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        pieces = []
        while offset < end:
            index = bisect.bisect_right(self._starts, offset) - 1
            stop = min(end, self._starts[index + 1])
            pieces.append(read_exactly(self._open(index), offset - self._starts[index], stop - offset))
            offset = stop
        return b"".join(pieces)


class Concat(Pieces):
    """Segments end to end."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        kept: list[bytes | Callable[[], Source]] = []
        starts = array.array("q", [0])
        for segment in segments:
            size, content = (len(segment), segment) if isinstance(segment, bytes) else segment
            starts.append(checked_file_size(starts[-1] + size))
            kept.append(content)
        super().__init__(starts, lambda at: BytesSource(each) if isinstance(each := kept[at], bytes) else each())


class Computed:
    """Bytes that `compute(offset, length)` makes in aligned blocks, one call at a time. The last two are kept."""

    def __init__(self, size: int, block: int, compute: Callable[[int, int], bytes]) -> None:
        self.size = size
        self._block = block
        self._compute = functools.lru_cache(2)(compute)
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        pieces = []
        while offset < end:
            start = offset - offset % self._block
            with self._lock:
                block = self._compute(start, min(self._block, self.size - start))
            pieces.append(block[offset - start : end - start])
            offset = start + self._block
        return b"".join(pieces)


class Deferred:
    """A source whose size is known, and which is costly enough to make that only a read does so."""

    def __init__(self, size: int, make: Callable[[], Source]) -> None:
        self.size = checked_file_size(size)
        self._make = functools.cache(make)
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            source = self._make()
        if source.size != self.size:
            raise FormatError(f"came to {source.size:,} bytes where {self.size:,} were announced")
        return source.read(offset, length)


class SourceFile(io.RawIOBase):
    """A source as a seekable, read-only file object."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = self._source.size - self._position
        length = left if size is None or size < 0 else min(size, left)
        data = self._source.read(self._position, length) if length > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
