"""The zip container: finding members, and inflating them in bounded memory."""

import struct
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from zlib_ng import zlib_ng

from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_TENSORS, Part, Source, Stream, Tensor
from ckptfs.adapters.limits import count
from ckptfs.adapters.sources import Computed, Slice, read_exactly
from ckptfs.errors import FormatError, Truncated

STORED, DEFLATED = 0, 8
LOCAL_MAGIC, DESCRIPTOR_MAGIC, CENTRAL_MAGIC = b"PK\x03\x04", b"PK\x07\x08", b"PK\x01\x02"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"

# The version and the flags. A first member that is empty has no descriptor.
_TORCH_STARTS = (LOCAL_MAGIC + b"\0\0\x08\x08", LOCAL_MAGIC + b"\0\0\0\x08")
LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
_LOCAL_READ, _CENTRAL_READ = struct.Struct("<4s2xH18x2H"), struct.Struct("<4s4x2H8x2I3H8xI")  # the fields that are used
WIDE = 0xFFFFFFFF  # in a 32-bit field: the value is in a zip64 record
_ENCRYPTED, HAS_DESCRIPTOR, UTF8 = 0x1, 0x8, 0x800
_OTHER_MEMBERS = 100  # a checkpoint has a few besides its tensors
_INFLATE_BLOCK = 256 << 10


class ZipEntry(Struct, frozen=True, gc=False):
    """A member of an archive."""

    name: str
    offset: int  # of its data
    length: int  # in the archive
    size: int  # once inflated
    method: int


class CentralDirectory(NamedTuple):
    """Where an archive lists its members."""

    base: int  # where the archive starts in the file
    offset: int
    length: int


def is_torch_archive(stream: Stream) -> bool:
    """Whether a file starts as torch's zip writer starts one: unlike others, it asks for version 0 of the format."""
    head = stream.read(0, len(_TORCH_STARTS[0]))
    starts_so = len(head) >= len(LOCAL_MAGIC) and any(start.startswith(head) for start in _TORCH_STARTS)
    return starts_so and "/" in (first_name(stream) or "/")


def local_header(stream: Stream, offset: int) -> tuple[str, int]:
    """The name of the member whose header is at `offset`, and the offset of its data."""
    magic, flags, name_length, extra_length = _LOCAL_READ.unpack(read_exactly(stream, offset, LOCAL.size))
    if magic != LOCAL_MAGIC:
        raise FormatError("a zip member's header is damaged")
    name = read_exactly(stream, offset + LOCAL.size, name_length)
    return _name(name, flags), offset + LOCAL.size + name_length + extra_length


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
        offset += CENTRAL.size + sum(struct.unpack("<3H", read_exactly(stream, offset + 28, 6)))
    return offset + END.size + (END64.size + LOCATOR.size if magic == END64_MAGIC else 0)


def last_directory(source: Source) -> CentralDirectory | None:
    """The directory of an archive without a comment that ends where `source` does, wherever that archive starts."""
    at = source.size - END.size
    return _directory(source, at) if at >= 0 and source.read(at, 4) == END_MAGIC else None


def members(source: Source, suffix: str | tuple[str, ...] = "", tensor_mark: bytes = b"") -> list[ZipEntry]:
    """Those whose names end in `suffix`, in the order of their data. Raises Truncated where there is no end record.

    `tensor_mark` is in the name of each member that is a tensor, so that too many can be refused by a count.
    """
    directory = _own_directory(source)
    if directory.length > MAX_HEADER_BYTES:
        raise FormatError(f"has a zip directory of more than {MAX_HEADER_BYTES >> 20} MiB")
    if directory.length > MAX_TENSORS * CENTRAL.size:
        listed, marked = count(source, directory.offset, directory.length, CENTRAL_MAGIC, tensor_mark or CENTRAL_MAGIC)
        if min(listed, marked) > MAX_TENSORS or listed > MAX_TENSORS + _OTHER_MEMBERS:
            raise FormatError(f"has more than {MAX_TENSORS:,} members")
    listing = read_exactly(source, directory.offset, directory.length)
    entries: list[ZipEntry] = []
    at = 0
    while at < len(listing):
        try:
            entry, at = _entry(source, listing, at, directory.offset, suffix)
        except (struct.error, Truncated):
            raise FormatError("the zip directory is damaged") from None
        if entry:
            entries.append(entry)
    entries.sort(key=lambda entry: entry.offset)
    limits = [*(entry.offset for entry in entries), directory.offset][1:]
    if any(entry.offset + entry.length > limit for entry, limit in zip(entries, limits, strict=True)):
        raise FormatError("zip members overlap")
    return entries


def open_member(source: Source, entry: ZipEntry) -> Source:
    data = Slice(source, entry.offset, entry.length)
    if entry.method not in (STORED, DEFLATED):
        raise FormatError(f"the zip member {entry.name!r} has a compression method other than deflate")
    return data if entry.method == STORED else inflated(data, entry.size)


def member_part(entry: ZipEntry, offset: int, length: int) -> Part:
    """The part that is `length` bytes at `offset` of a member, stored or deflated."""
    if entry.method == STORED:
        return Part(entry.offset + offset, length)
    return Part(entry.offset, entry.length, encoding="zip", detail=(entry.method, entry.size, offset, length))


def part_of_member(entry: ZipEntry, part: Part) -> Part:
    """A part of the file that a member is, as a part of the archive."""
    if entry.method == STORED:
        return replace(part, offset=entry.offset + part.offset)
    if part.encoding:
        raise FormatError(f"has encoded tensors in a compressed {entry.name}")
    inner = member_part(entry, part.offset, part.length)
    return replace(part, offset=inner.offset, length=inner.length, encoding=inner.encoding, detail=inner.detail)


def decode(file: Source, tensor: Tensor, part: Part) -> Source:
    """The decoder of a compressed `member_part`."""
    method, size, offset, length = part.detail
    return Slice(open_member(file, ZipEntry(tensor.name, part.offset, part.length, size, method)), offset, length)


def inflated(deflated: Source, size: int) -> Source:
    """The `size` bytes of a raw deflate stream. Reading backwards resumes from one of at most 128 saved states."""
    if size > 1032 * deflated.size:  # the best that deflate can do
        raise FormatError("compressed data is shorter than its stated size allows")
    spacing = (size // (128 * _INFLATE_BLOCK) + 1) * _INFLATE_BLOCK
    states: dict[int, tuple[Any, int]] = {0: (zlib_ng.decompressobj(-15), 0)}  # by output offset; the input offset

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


def _name(raw: bytes, flags: int) -> str:
    return raw.decode("utf-8" if flags & UTF8 or raw.isascii() else "cp437", "replace")


def _directory(source: Source, at: int) -> CentralDirectory | None:
    """What the end record at `at` says, if that is possible."""
    *_, length, offset, comment_length = END.unpack(read_exactly(source, at, END.size))
    if at + END.size + comment_length > source.size:
        return None
    at64 = at - LOCATOR.size - END64.size
    if at64 >= 0:
        records = read_exactly(source, at64, at - at64)
        if records.startswith(END64_MAGIC) and records.startswith(LOCATOR_MAGIC, END64.size):
            at, (length, offset) = at64, END64.unpack_from(records)[-2:]
    return CentralDirectory(at - length - offset, at - length, length) if length + offset <= at else None


def _own_directory(source: Source) -> CentralDirectory:
    """The directory of the archive that starts the file: an unfinished one may end in some other zip's bytes."""
    directory = last_directory(source)
    if directory and not directory.base:
        return directory
    start = max(0, source.size - 0xFFFF - END.size)
    tail = read_exactly(source, start, source.size - start)
    at = max(0, len(tail) - END.size + 4)
    while (at := tail.rfind(END_MAGIC, 0, at)) >= 0:
        directory = _directory(source, start + at)
        if directory and not directory.base:
            return directory
    raise Truncated("is cut short: the zip has no end record")


def _entry(
    source: Source, listing: bytes, at: int, limit: int, suffix: str | tuple[str, ...]
) -> tuple[ZipEntry | None, int]:
    magic, flags, method, length, size, name_length, extra_length, comment_length, header = _CENTRAL_READ.unpack_from(
        listing, at
    )
    extra = at + CENTRAL.size + name_length
    name = _name(listing[at + CENTRAL.size : extra], flags)
    if WIDE in (size, length, header):
        size, length, header = _widened([size, length, header], listing[extra : extra + extra_length])
    if magic != CENTRAL_MAGIC or header >= limit:
        raise FormatError("the zip directory is damaged")
    end = extra + extra_length + comment_length
    if not name.endswith(suffix):
        return None, end
    if flags & _ENCRYPTED:
        raise FormatError(f"the zip member {name!r} is encrypted")
    magic, _, local_name, local_extra = _LOCAL_READ.unpack(read_exactly(source, header, LOCAL.size))
    if magic != LOCAL_MAGIC or (method == STORED and size != length):
        raise FormatError(f"the zip member {name!r} is damaged")
    offset = header + LOCAL.size + local_name + local_extra
    return ZipEntry(name, offset, length, size, method), end


def _widened(values: list[int], extra: bytes) -> list[int]:
    at = 0
    while at < len(extra):
        tag, length = struct.unpack_from("<2H", extra, at)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{values.count(WIDE)}Q", extra, at + 4))
            return [next(wide) if value == WIDE else value for value in values]
        at += 4 + length
    return values


def _inflate(inflater: Any, deflated: Source, consumed: int, length: int) -> tuple[bytes, int]:
    block = b""
    while len(block) < length:
        data = deflated.read(consumed, 64 << 10)
        try:
            piece = inflater.decompress(data, length - len(block))
        except zlib_ng.error:  # type: ignore[misc]
            raise FormatError("compressed data is damaged") from None
        if not piece and (inflater.eof or not data):
            raise FormatError("compressed data is shorter than its stated size")
        block += piece
        consumed += len(data) - len(inflater.unconsumed_tail)
    return block, consumed
