"""Decodes the parts of an HDF5 dataset that are not plain elements: filtered chunks and fill values."""

import bz2
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ckptfs.adapters.layout import Decoder, Part, Source, Tensor
from ckptfs.adapters.sources import BytesSource, Computed, read_exactly
from ckptfs.errors import FormatError

FILTERED = "hdf5-chunk"  # detail: the chunk's size, its element size, and the filters that were applied, in order
FILLED = "hdf5-fill"  # detail: the size, and one element in hexadecimal
MAX_CHUNK_BYTES = 128 << 20  # a filtered chunk is decoded whole

MAX_LZO_CHUNK_BYTES = 1 << 20  # its decoder takes no limit, and a chunk can grow 255 times

SHUFFLE = 2
LZO = 305
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the plain size, and the stored size


def _bad_chunk() -> FormatError:
    return FormatError("an HDF5 chunk is damaged")


def _decompress(stream: Any, data: bytes, limit: int) -> bytes:
    try:
        plain: bytes = stream.decompress(data, limit)
    except (zlib_ng.error, OSError):  # type: ignore[misc]
        raise _bad_chunk() from None
    if not stream.eof:
        raise _bad_chunk()
    return plain


def _unshuffle(data: bytes, width: int) -> bytes:
    whole = len(data) - len(data) % width
    return np.frombuffer(data, np.uint8, whole).reshape(width, whole // width).T.tobytes() + data[whole:]


def _check_fletcher32(data: bytes) -> bytes:
    body, stated = data[:-4], int.from_bytes(data[-4:], "little")
    low = high = 0
    for start in range(0, len(body), 1 << 20):
        block = body[start : start + (1 << 20)]
        sums = np.frombuffer(block + bytes(len(block) % 2), ">u2").cumsum(dtype=np.uint64)
        low, high = low + int(sums[-1]), high + low * len(sums) + int(sums.sum())
    if (low - (stated & 0xFFFF)) % 0xFFFF or (high - (stated >> 16)) % 0xFFFF:
        raise FormatError("an HDF5 chunk does not match its checksum")
    return body


def _expand_lzf(data: bytes, limit: int) -> bytes:
    import lzf  # type: ignore[import-not-found]

    try:
        plain: bytes | None = lzf.decompress(data, limit) if data else None  # None: it would pass the limit
    except ValueError:
        plain = None
    if plain is None:
        raise _bad_chunk()
    return plain


def _expand_lzo(data: bytes) -> bytes:
    import lzallright

    try:
        return lzallright.LZOCompressor.decompress(data)
    except lzallright.LZOError:
        raise _bad_chunk() from None


def _expand_blosc(data: bytes, limit: int) -> bytes:
    import blosc  # type: ignore[import-untyped]

    if len(data) < _BLOSC_HEADER.size:
        raise _bad_chunk()
    size, stored = _BLOSC_HEADER.unpack_from(data)
    if size > limit or stored > len(data):
        raise _bad_chunk()
    try:
        plain: bytes = blosc.decompress(data[:stored])
    except blosc.blosc_extension.error:
        raise _bad_chunk() from None
    return plain


# By filter number. Each takes the data, the most that it may grow to, and the element size.
FILTERS: dict[int, Callable[[bytes, int, int], bytes]] = {
    1: lambda data, limit, _: _decompress(zlib_ng.decompressobj(), data, limit),
    SHUFFLE: lambda data, _, width: _unshuffle(data, width),
    3: lambda data, *_: _check_fletcher32(data),
    LZO: lambda data, *_: _expand_lzo(data),
    307: lambda data, limit, _: _decompress(bz2.BZ2Decompressor(), data, limit),
    32000: lambda data, limit, _: _expand_lzf(data, limit),
    32001: lambda data, limit, _: _expand_blosc(data, limit),
}


def encoded_limit(size: int) -> int:
    """The most that any filter makes of `size` bytes."""
    return size + size // 16 + 1024


def _unfilter(file: Source, tensor: Tensor, part: Part) -> Source:
    size, width, filters = part.detail
    data = read_exactly(file, part.offset, part.length)
    for number in reversed(filters):
        data = FILTERS[number](data, encoded_limit(size), width)
    if len(data) != size:
        raise _bad_chunk()
    return BytesSource(data)


def _fill(file: Source, tensor: Tensor, part: Part) -> Source:
    size, element = part.detail[0], bytes.fromhex(part.detail[1])
    block = len(element) * max(1, (1 << 20) // len(element))
    return Computed(size, block, lambda _, length: element * (length // len(element)))


DECODERS: dict[str, Decoder] = {FILTERED: _unfilter, FILLED: _fill}
