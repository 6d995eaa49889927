"""Writes a zip of stored members on demand."""

import array
import functools
import struct
import threading
from collections.abc import Callable, Sequence

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckptfs.adapters.arrays import encoded_name
from ckptfs.adapters.containers.zip_reader import (
    CENTRAL,
    CENTRAL_MAGIC,
    DESCRIPTOR_MAGIC,
    END,
    END64,
    END64_MAGIC,
    END_MAGIC,
    HAS_DESCRIPTOR,
    LOCAL,
    LOCAL_MAGIC,
    LOCATOR,
    LOCATOR_MAGIC,
    STORED,
    UTF8,
    WIDE,
)
from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BLOCK_BYTES, BytesSource, Computed, Pieces, checked_file_size, read_exactly
from ckptfs.errors import FormatError

_ZIP64_FROM = WIDE
_CHECKED_BLOCK_BYTES = 1 << 20


def write(sizes: Sequence[int], name: Callable[[int], str], content: Callable[[int], Source], align: int = 1) -> Source:
    """An archive of stored members, each at a multiple of `align`. `name` and `content` take a member's position.

    Checksums follow their data, so reading the archive front to back reads each member once.
    """
    archive = _ArchivePieces(sizes, name, content, align)
    return Pieces(archive.starts, archive.open)


def _end(count: int, offset: int, length: int) -> bytes:
    end = END.pack(END_MAGIC, 0, 0, *[min(count, 0xFFFF)] * 2, _narrow(length), _narrow(offset), 0)
    if count >= 0xFFFF or offset + length >= _ZIP64_FROM:
        end64 = END64.pack(END64_MAGIC, END64.size - 12, 45, 45, 0, 0, count, count, length, offset)
        end = end64 + LOCATOR.pack(LOCATOR_MAGIC, 0, offset + length, 1) + end
    return end


def _narrow(value: int) -> int:
    return value if value < _ZIP64_FROM else WIDE


class _ArchivePieces:
    """An archive in pieces: each member's header, data and descriptor, then each one's record, then the end.

    A member's checksum grows as its bytes are read. There is no object for each member, as there may be a million.
    """

    _FIELDS = (45, HAS_DESCRIPTOR | UTF8, STORED, 0, 0x21)  # version, flags, method, and midnight on 1980-01-01

    def __init__(
        self, sizes: Sequence[int], name: Callable[[int], str], content: Callable[[int], Source], align: int
    ) -> None:
        checked_file_size(sum(sizes))
        self._sizes, self._name, self._content = sizes, name, content
        self._crcs, self._checked = array.array("I", [0]) * len(sizes), array.array("q", [0]) * len(sizes)
        self._lock = threading.Lock()
        name_lengths = np.fromiter((len(encoded_name(name(at), "a zip")) for at in range(len(sizes))), np.int64)
        if name_lengths.max(initial=0) > 0xFFFF:
            raise FormatError(f"a zip cannot hold the name {name(int(name_lengths.argmax()))[:80]!r}")
        data = np.array(sizes, np.int64)
        wide = data >= _ZIP64_FROM
        headers, descriptors = LOCAL.size + name_lengths + 20 * wide + (4 if align > 1 else 0), 16 + 8 * wide
        # Data starts aligned, so the padding before the next member's depends on these two members alone.
        headers += -(np.append(0, data + descriptors)[:-1] + headers) % align
        body = np.append(0, np.stack([headers, data, descriptors], axis=1).cumsum())
        wide_fields = 2 * wide + (body[:-1:3] >= _ZIP64_FROM)
        records = CENTRAL.size + name_lengths + 4 * (wide_fields > 0) + 8 * wide_fields
        self._end = _end(len(sizes), int(body[-1]), int(records.sum()))
        self.starts = np.append(body, body[-1] + np.append(records, len(self._end)).cumsum()).data

    def open(self, index: int) -> Source:
        (member, role), record = divmod(index, 3), index - 3 * len(self._sizes)
        if record >= 0:
            return BytesSource(self._record(record) if record < len(self._sizes) else self._end)
        if role == 1:
            return self._data(member)
        return BytesSource(self._descriptor(member) if role else self._header(member))

    def _data(self, member: int) -> Source:
        size, source = self._sizes[member], self._content(member)
        if self._checked[member] == size:  # as when the loader began with the directory
            return source
        if size <= _CHECKED_BLOCK_BYTES:
            return BytesSource(self._read(member, source, 0, size))
        return Computed(size, _CHECKED_BLOCK_BYTES, functools.partial(self._read, member, source))

    def _header(self, member: int) -> bytes:
        name, wide = self._name(member).encode(), self._sizes[member] >= _ZIP64_FROM
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if wide else b""
        if room := self.starts[3 * member + 1] - self.starts[3 * member] - LOCAL.size - len(name) - len(extra):
            extra += struct.pack("<2sH", b"FB", room - 4).ljust(room, b"\0")
        sizes = [WIDE if wide else 0] * 2
        return LOCAL.pack(LOCAL_MAGIC, *self._FIELDS, 0, *sizes, len(name), len(extra)) + name + extra

    def _descriptor(self, member: int) -> bytes:
        size = self._sizes[member]
        return struct.pack(
            "<4sI2Q" if size >= _ZIP64_FROM else "<4s3I", DESCRIPTOR_MAGIC, self._crc(member), size, size
        )

    def _record(self, member: int) -> bytes:
        name, size, offset = self._name(member).encode(), self._sizes[member], self.starts[3 * member]
        wide = [value for value in (size, size, offset) if value >= _ZIP64_FROM]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        lengths = (_narrow(size), _narrow(size), len(name), len(extra), 0)
        fixed = CENTRAL.pack(CENTRAL_MAGIC, 45, *self._FIELDS, self._crc(member), *lengths, 0, 0, 0, _narrow(offset))
        return fixed + name + extra

    def _read(self, member: int, source: Source, offset: int, length: int) -> bytes:
        data = read_exactly(source, offset, length)
        with self._lock:
            if offset == self._checked[member]:
                self._crcs[member], self._checked[member] = crc32(data, self._crcs[member]), offset + length
        return data

    def _crc(self, member: int) -> int:
        if self._checked[member] < (size := self._sizes[member]):
            source = self._content(member)
            while (offset := self._checked[member]) < size:
                self._read(member, source, offset, min(BLOCK_BYTES, size - offset))
        return self._crcs[member]
