"""The zip container: finding members, inflating them in bounded memory, and writing an archive on demand."""

import functools
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptfs.adapters.arrays import encoded_names
from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_TENSORS, Part, Source, Stream, Tensor
from ckptfs.adapters.sources import (
    BLOCK_BYTES,
    BytesSource,
    Computed,
    Pieces,
    Slice,
    read_exactly,
)
from ckptfs.errors import FormatError, Truncated

STORED, DEFLATED = 0, 8
LOCAL_MAGIC, DESCRIPTOR_MAGIC, CENTRAL_MAGIC = b"PK\x03\x04", b"PK\x07\x08", b"PK\x01\x02"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_WIDE = 0xFFFFFFFF  # in a 32-bit field: the value is in a zip64 record
_ZIP64_FROM = _WIDE
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8 = 0x1, 0x8, 0x800
_INFLATE_BLOCK = 256 << 10


class Entry(NamedTuple):
    """A member of an archive."""

    name: str
    offset: int  # of its data
    length: int  # in the archive
    size: int  # once inflated
    method: int


class Directory(NamedTuple):
    """Where an archive lists its members."""

    base: int  # where the archive starts in the file
    offset: int
    length: int


def local_header(stream: Stream, offset: int) -> tuple[str, int]:
    """The name of the member whose header is at `offset`, and the offset of its data."""
    magic, _, flags, *_, name_length, extra_length = _LOCAL.unpack(read_exactly(stream, offset, _LOCAL.size))
    if magic != LOCAL_MAGIC:
        raise FormatError("a zip member's header is damaged")
    name = read_exactly(stream, offset + _LOCAL.size, name_length)
    return _name(name, flags), offset + _LOCAL.size + name_length + extra_length


def first_name(stream: Stream) -> str | None:
    """The name of a zip's first member: empty if the file ends before it does, and None for a file that is no zip."""
    if stream.read(0, 4) != LOCAL_MAGIC:
        return None
    try:
        return local_header(stream, 0)[0]
    except Truncated:
        return ""


def next_header(stream: Stream, offset: int) -> int:
    """Where the header is that follows a member whose data ends at `offset`."""
    data = read_exactly(stream, offset, 28)
    for skip in (24, 16) if data.startswith(DESCRIPTOR_MAGIC) else (0,):
        if data.startswith((LOCAL_MAGIC, CENTRAL_MAGIC), skip):
            return offset + skip
    raise FormatError("a zip member does not end where it should")


def directory_end(stream: Stream, offset: int) -> int:
    """Where the archive ends whose directory is at `offset`."""
    while (magic := stream.read(offset, 4)) == CENTRAL_MAGIC:
        offset += _CENTRAL.size + sum(struct.unpack("<3H", read_exactly(stream, offset + 28, 6)))
    return offset + _END.size + (_END64.size + _LOCATOR.size if magic == END64_MAGIC else 0)


def last_directory(source: Source) -> Directory | None:
    """The directory of an archive without a comment that ends where `source` does, wherever that archive starts."""
    at = source.size - _END.size
    return _directory(source, at) if at >= 0 and source.read(at, 4) == END_MAGIC else None


def members(source: Source) -> list[Entry]:
    """The members of an archive, in the order of their data. Raises Truncated where there is no end record."""
    directory = _own_directory(source)
    if directory.length > MAX_HEADER_BYTES:
        raise FormatError(f"has a zip directory of more than {MAX_HEADER_BYTES >> 20} MiB")
    listing = read_exactly(source, directory.offset, directory.length)
    entries: list[Entry] = []
    at = 0
    while at < len(listing):
        if len(entries) > MAX_TENSORS + 100:  # a checkpoint has a few members besides its tensors
            raise FormatError(f"has more than {MAX_TENSORS:,} members")
        try:
            entry, at = _entry(source, listing, at, directory.offset)
        except (struct.error, Truncated):
            raise FormatError("the zip directory is damaged") from None
        entries.append(entry)
    entries.sort(key=lambda entry: entry.offset)
    limits = [*(entry.offset for entry in entries), directory.offset][1:]
    if any(entry.offset + entry.length > limit for entry, limit in zip(entries, limits, strict=True)):
        raise FormatError("zip members overlap")
    return entries


def open_member(source: Source, entry: Entry) -> Source:
    data = Slice(source, entry.offset, entry.length)
    if entry.method not in (STORED, DEFLATED):
        raise FormatError(f"the zip member {entry.name!r} has a compression method other than deflate")
    return data if entry.method == STORED else inflated(data, entry.size)


def member_part(entry: Entry, offset: int, length: int) -> Part:
    """The part that is `length` bytes at `offset` of a member, stored or deflated."""
    if entry.method == STORED:
        return Part(entry.offset + offset, length)
    return Part(entry.offset, entry.length, encoding="zip", detail=(entry.method, entry.size, offset, length))


def decode(file: Source, tensor: Tensor, part: Part) -> Source:
    """The decoder of a compressed `member_part`."""
    method, size, offset, length = part.detail
    return Slice(open_member(file, Entry(tensor.name, part.offset, part.length, size, method)), offset, length)


def inflated(deflated: Source, size: int) -> Source:
    """The `size` bytes of a raw deflate stream. Reading backwards resumes from one of at most 128 saved states."""
    if size > 1032 * deflated.size:  # the best that deflate can do
        raise FormatError("compressed data is shorter than its stated size allows")
    spacing = (size // (128 * _INFLATE_BLOCK) + 1) * _INFLATE_BLOCK
    states: dict[int, tuple[Any, int]] = {0: (zlib.decompressobj(-15), 0)}  # by output offset; the input offset

    def compute(offset: int, length: int) -> bytes:
        position = max(start for start in states if start <= offset)
        while True:
            inflater, consumed = states[position]
            inflater = inflater.copy()
            block, consumed = _inflate(inflater, deflated, consumed, min(_INFLATE_BLOCK, size - position))
            for start in [start for start in states if start % spacing]:
                del states[start]
            states[position + _INFLATE_BLOCK] = inflater, consumed
            if position == offset:
                return block
            position += _INFLATE_BLOCK

    return Computed(size, _INFLATE_BLOCK, compute)


def write(names: Sequence[str], sizes: Sequence[int], open_content: Callable[[int], Source], align: int = 1) -> Source:
    """An archive of stored members, each at a multiple of `align`. `open_content` is given a member's position.

    Checksums follow their data, so reading the archive front to back reads each member once.
    """
    archive = _Written(names, sizes, open_content, align)
    return Pieces(archive.starts, archive.open)


def _end(count: int, offset: int, length: int) -> bytes:
    end = _END.pack(END_MAGIC, 0, 0, *[min(count, 0xFFFF)] * 2, _narrow(length), _narrow(offset), 0)
    if count >= 0xFFFF or offset + length >= _ZIP64_FROM:
        end64 = _END64.pack(END64_MAGIC, _END64.size - 12, 45, 45, 0, 0, count, count, length, offset)
        end = end64 + _LOCATOR.pack(LOCATOR_MAGIC, 0, offset + length, 1) + end
    return end


def _name(raw: bytes, flags: int) -> str:
    return raw.decode("utf-8" if flags & _UTF8 else "cp437", "replace")


def _narrow(value: int) -> int:
    return value if value < _ZIP64_FROM else _WIDE


def _directory(source: Source, at: int) -> Directory | None:
    """What the end record at `at` says, if that is possible."""
    *_, length, offset, comment_length = _END.unpack(read_exactly(source, at, _END.size))
    if at + _END.size + comment_length > source.size:
        return None
    at64 = at - _LOCATOR.size - _END64.size
    if at64 >= 0:
        records = read_exactly(source, at64, at - at64)
        if records.startswith(END64_MAGIC) and records.startswith(LOCATOR_MAGIC, _END64.size):
            at, (length, offset) = at64, _END64.unpack_from(records)[-2:]
    return Directory(at - length - offset, at - length, length) if length + offset <= at else None


def _own_directory(source: Source) -> Directory:
    """The directory of the archive that starts the file: an unfinished one may end in some other zip's bytes."""
    directory = last_directory(source)
    if directory and not directory.base:
        return directory
    start = max(0, source.size - 0xFFFF - _END.size)
    tail = read_exactly(source, start, source.size - start)
    at = max(0, len(tail) - _END.size + 4)
    while (at := tail.rfind(END_MAGIC, 0, at)) >= 0:
        directory = _directory(source, start + at)
        if directory and not directory.base:
            return directory
    raise Truncated("is cut short: the zip has no end record")


def _entry(source: Source, listing: bytes, at: int, limit: int) -> tuple[Entry, int]:
    fields = _CENTRAL.unpack_from(listing, at)
    magic, _, _, flags, method, _, _, _, length, size, name_length, extra_length, comment_length, *_, header = fields
    extra = at + _CENTRAL.size + name_length
    name = _name(listing[at + _CENTRAL.size : extra], flags)
    if _WIDE in (size, length, header):
        size, length, header = _widened([size, length, header], listing[extra : extra + extra_length])
    if magic != CENTRAL_MAGIC or header >= limit:
        raise FormatError("the zip directory is damaged")
    if flags & _ENCRYPTED:
        raise FormatError(f"the zip member {name!r} is encrypted")
    magic, *_, local_name, local_extra = _LOCAL.unpack(read_exactly(source, header, _LOCAL.size))
    if magic != LOCAL_MAGIC or (method == STORED and size != length):
        raise FormatError(f"the zip member {name!r} is damaged")
    offset = header + _LOCAL.size + local_name + local_extra
    return Entry(name, offset, length, size, method), extra + extra_length + comment_length


def _widened(values: list[int], extra: bytes) -> list[int]:
    at = 0
    while at < len(extra):
        tag, length = struct.unpack_from("<2H", extra, at)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_WIDE)}Q", extra, at + 4))
            return [next(wide) if value == _WIDE else value for value in values]
        at += 4 + length
    return values


def _inflate(inflater: Any, deflated: Source, consumed: int, length: int) -> tuple[bytes, int]:
    block = b""
    while len(block) < length:
        data = deflated.read(consumed, 64 << 10)
        try:
            piece = inflater.decompress(data, length - len(block))
        except zlib.error:
            raise FormatError("compressed data is damaged") from None
        if not piece and (inflater.eof or not data):
            raise FormatError("compressed data is shorter than its stated size")
        block += piece
        consumed += len(data) - len(inflater.unconsumed_tail)
    return block, consumed


class _Written:
    """An archive in pieces: each member's header, data and descriptor, then each one's record, then the end.

    A member's checksum grows as its bytes are read. There is no object for each member, as there may be a million.
    """

    _FIELDS = (45, _HAS_DESCRIPTOR | _UTF8, STORED, 0, 0x21)  # version, flags, method, and midnight on 1980-01-01

    def __init__(
        self, names: Sequence[str], sizes: Sequence[int], content: Callable[[int], Source], align: int
    ) -> None:
        self._names, self._sizes, self._content = encoded_names(names, "a zip"), sizes, content
        self._crcs, self._checked = [0] * len(names), [0] * len(names)
        self._lock = threading.Lock()
        name_lengths = np.fromiter(map(len, self._names), np.int64)
        if name_lengths.max(initial=0) > 0xFFFF:
            raise FormatError(f"a zip cannot hold the name {names[int(name_lengths.argmax())][:80]!r}")
        if sum(sizes) >= 1 << 62:
            raise FormatError("a zip cannot hold so many bytes")
        data = np.array(sizes, np.int64)
        wide = data >= _ZIP64_FROM
        headers, descriptors = _LOCAL.size + name_lengths + 20 * wide + (4 if align > 1 else 0), 16 + 8 * wide
        # Data starts aligned, so the padding before the next member's depends on these two members alone.
        headers += -(np.append(0, data + descriptors)[:-1] + headers) % align
        body = np.append(0, np.stack([headers, data, descriptors], axis=1).cumsum())
        wide_fields = 2 * wide + (body[:-1:3] >= _ZIP64_FROM)
        records = _CENTRAL.size + name_lengths + 4 * (wide_fields > 0) + 8 * wide_fields
        self._end = _end(len(names), int(body[-1]), int(records.sum()))
        self.starts = np.append(body, body[-1] + np.append(records, len(self._end)).cumsum()).data

    def open(self, index: int) -> Source:
        (member, role), record = divmod(index, 3), index - 3 * len(self._names)
        if record >= 0:
            return BytesSource(self._record(record) if record < len(self._names) else self._end)
        if role == 1:
            return Computed(self._sizes[member], 1 << 20, functools.partial(self._read, member, self._content(member)))
        return BytesSource(self._descriptor(member) if role else self._header(member))

    def _header(self, member: int) -> bytes:
        name, wide = self._names[member], self._sizes[member] >= _ZIP64_FROM
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if wide else b""
        if room := self.starts[3 * member + 1] - self.starts[3 * member] - _LOCAL.size - len(name) - len(extra):
            extra += struct.pack("<2sH", b"FB", room - 4).ljust(room, b"\0")
        sizes = [_WIDE if wide else 0] * 2
        return _LOCAL.pack(LOCAL_MAGIC, *self._FIELDS, 0, *sizes, len(name), len(extra)) + name + extra

    def _descriptor(self, member: int) -> bytes:
        size = self._sizes[member]
        return struct.pack(
            "<4sI2Q" if size >= _ZIP64_FROM else "<4s3I", DESCRIPTOR_MAGIC, self._crc(member), size, size
        )

    def _record(self, member: int) -> bytes:
        name, size, offset = self._names[member], self._sizes[member], self.starts[3 * member]
        wide = [value for value in (size, size, offset) if value >= _ZIP64_FROM]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        lengths = (_narrow(size), _narrow(size), len(name), len(extra), 0)
        fixed = _CENTRAL.pack(CENTRAL_MAGIC, 45, *self._FIELDS, self._crc(member), *lengths, 0, 0, 0, _narrow(offset))
        return fixed + name + extra

    def _read(self, member: int, source: Source, offset: int, length: int) -> bytes:
        data = read_exactly(source, offset, length)
        with self._lock:
            if offset == self._checked[member]:
                self._crcs[member], self._checked[member] = zlib.crc32(data, self._crcs[member]), offset + length
        return data

    def _crc(self, member: int) -> int:
        if self._checked[member] < (size := self._sizes[member]):
            source = self._content(member)
            while (offset := self._checked[member]) < size:
                self._read(member, source, offset, min(BLOCK_BYTES, size - offset))
        return self._crcs[member]
