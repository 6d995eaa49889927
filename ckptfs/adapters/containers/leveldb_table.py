"""LevelDB's sorted table, the container of a TensorFlow checkpoint's index."""

from collections.abc import Iterator

from ckptfs.adapters.containers.protobuf_wire import varint
from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_TENSORS, Source
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import FormatError, Truncated

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_UNCOMPRESSED, _SNAPPY = 0, 1
_MAX_BLOCK_BYTES = 32 << 20  # TensorFlow writes blocks of 256 KiB
_SMALLEST_CHARGE = 4 << 10
_LARGE_BLOCK = f"has a table block of more than {_MAX_BLOCK_BYTES >> 20} MiB"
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
    if source.size > MAX_TENSORS // 8:  # a smaller one cannot have too many, even compressed
        _check_count(source)
    budget, previous = MAX_HEADER_BYTES, None
    for block in _data_blocks(source):
        for key, value in _entries(block):
            if previous is not None and key <= previous:
                raise FormatError("has table keys out of order")
            # Keys share prefixes, so a small file can stand for a huge one.
            if (budget := budget - len(key) - len(value)) < 0:
                raise FormatError(_TOO_LARGE)
            previous = key
            yield key, value


def unsnappy(data: bytes) -> bytes:
    import cramjam

    if varint(data, 0)[0] > _MAX_BLOCK_BYTES:
        raise FormatError(_LARGE_BLOCK)
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError:
        raise FormatError(_MALFORMED) from None


def _data_blocks(source: Source) -> Iterator[bytes]:
    footer = read_exactly(source, source.size - _FOOTER_BYTES, _FOOTER_BYTES)
    _, after_meta_offset = varint(footer, 0)
    _, after_meta_handle = varint(footer, after_meta_offset)
    budget = MAX_HEADER_BYTES
    for _, handle in _entries(_block(source, footer[after_meta_handle:])):
        block = _block(source, handle)
        if (budget := budget - max(len(block), _SMALLEST_CHARGE)) < 0:
            raise FormatError(_TOO_LARGE)
        yield block


def _check_count(source: Source) -> None:
    """Steps over the entries without making them, which is ten times as quick as parsing them."""
    left = MAX_TENSORS + 1  # and the header
    for block in _data_blocks(source):
        at, end = 0, _end_of_entries(block)
        while at < end and left >= 0:
            shared, fresh, length = block[at : at + 3]
            if shared | fresh | length < 0x80:
                at += 3
            else:
                fresh, at = varint(block, varint(block, at)[1])
                length, at = varint(block, at)
            at, left = at + fresh + length, left - 1
        if left < 0:
            raise too_many_tensors()


def _end_of_entries(block: bytes) -> int:
    restarts = int.from_bytes(block[-4:], "little")
    if (end := len(block) - 4 * (restarts + 1)) <= 0:
        raise FormatError(_MALFORMED)
    return end


def _block(source: Source, handle: bytes) -> bytes:
    offset, at = varint(handle, 0)
    length, _ = varint(handle, at)
    if offset + length >= source.size:
        raise FormatError(_MALFORMED)
    if length > _MAX_BLOCK_BYTES:
        raise FormatError(_LARGE_BLOCK)
    data = read_exactly(source, offset, length + 1)
    if data[-1] not in (_UNCOMPRESSED, _SNAPPY):
        raise FormatError(_MALFORMED)
    return unsnappy(data[:-1]) if data[-1] == _SNAPPY else data[:-1]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    at, key, end = 0, b"", _end_of_entries(block)
    while at < end:
        shared, at = varint(block, at)
        fresh, at = varint(block, at)
        length, at = varint(block, at)
        if shared > len(key) or at + fresh + length > end:
            raise FormatError(_MALFORMED)
        key = key[:shared] + block[at : at + fresh]
        at += fresh + length
        yield key, block[at - length : at]
