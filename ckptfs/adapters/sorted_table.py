"""LevelDB's sorted table, the container of a TensorFlow checkpoint's index."""

from collections.abc import Iterator

from ckptfs.adapters.layout import MAX_HEADER_BYTES, Source
from ckptfs.adapters.protobuf_wire import varint
from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import FormatError, Truncated

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1
_MALFORMED = "has a malformed table block"
_TOO_LARGE = f"has more than {MAX_HEADER_BYTES >> 20} MiB of index"


def has_footer(source: Source) -> bool:
    return source.size >= _FOOTER_BYTES and source.read(source.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def items(source: Source) -> Iterator[tuple[bytes, bytes]]:
    """Every key and value, in order of key."""
    if not has_footer(source):
        raise Truncated("is cut short: its table has no footer")
    if source.size > MAX_HEADER_BYTES:
        raise FormatError(_TOO_LARGE)
    footer = read_exactly(source, source.size - _FOOTER_BYTES, _FOOTER_BYTES)
    _, after_meta_offset = varint(footer, 0)
    _, after_meta_handle = varint(footer, after_meta_offset)
    budget, previous = MAX_HEADER_BYTES, None
    for _, handle in _entries(_block(source, footer[after_meta_handle:])):
        for key, value in _entries(_block(source, handle)):
            if previous is not None and key <= previous:
                raise FormatError("has table keys out of order")
            # Keys share prefixes and blocks may be compressed, so a small file can stand for a huge one.
            if (budget := budget - len(key) - len(value)) < 0:
                raise FormatError(_TOO_LARGE)
            previous = key
            yield key, value


def unsnappy(data: bytes) -> bytes:
    size, at = varint(data, 0)
    if size > MAX_HEADER_BYTES:
        raise FormatError(_TOO_LARGE)
    out = bytearray()
    while at < len(data) and len(out) < size:
        kind, count = data[at] & 3, data[at] >> 2
        width = (max(0, count - 59), 1, 2, 4)[kind]
        operand = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind == 0:
            length = (operand if width else count) + 1
            out += data[at : at + length]
            at += length
            continue
        length, distance = ((count & 7) + 4, count >> 3 << 8 | operand) if kind == 1 else (count + 1, operand)
        if not 0 < distance <= len(out):
            raise FormatError(_MALFORMED)
        pattern = out[len(out) - distance : len(out) - distance + length]
        out += (pattern * (length // len(pattern) + 1))[:length]
    if (at, len(out)) != (len(data), size):
        raise FormatError(_MALFORMED)
    return bytes(out)


def _block(source: Source, handle: bytes) -> bytes:
    offset, at = varint(handle, 0)
    length, _ = varint(handle, at)
    if offset + length >= source.size:
        raise FormatError(_MALFORMED)
    data = read_exactly(source, offset, length + 1)
    if data[-1] not in (_PLAIN, _SNAPPY):
        raise FormatError(_MALFORMED)
    return unsnappy(data[:-1]) if data[-1] == _SNAPPY else data[:-1]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    restarts = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (restarts + 1)
    if end <= 0:
        raise FormatError(_MALFORMED)
    at, key = 0, b""
    while at < end:
        shared, at = varint(block, at)
        fresh, at = varint(block, at)
        length, at = varint(block, at)
        if shared > len(key) or at + fresh + length > end:
            raise FormatError(_MALFORMED)
        key = key[:shared] + block[at : at + fresh]
        at += fresh + length
        yield key, block[at - length : at]
