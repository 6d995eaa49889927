"""Compression for runs of numbers.

The bytes of a float differ in kind: those with the exponent repeat, the rest are noise. So byte k of every number goes
into plane k, and only the planes that shrink are kept compressed.
"""

import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from ckptfs.store.backend import Bytes

MAX_CHUNK = 4 << 20
SAMPLE = 16 << 10

_HEADER = struct.Struct("<BBI")  # whether it is a delta, width, size; then each plane's length, the planes, the rest
_WIDTHS = (1, 2, 4, 8)
_WORTHWHILE = 0.95
_PROBE = 2 << 10


class _Zstd(threading.local):
    """zstandard's contexts may not be shared between threads."""

    def __init__(self) -> None:
        # A plane has few repeats, so looking for them is time lost: nearly all the gain is from entropy coding.
        planes = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
        self.planes = zstandard.ZstdCompressor(compression_params=planes)
        self.general = zstandard.ZstdCompressor(level=1)
        self.reader = zstandard.ZstdDecompressor()


_zstd = _Zstd()


def encode(raw: Bytes, width: int, base: Bytes | None = None) -> list[Bytes]:
    """`raw` in its stored form, in parts. With `base`, which is as long, only the difference is stored."""
    width = width if width in _WIDTHS else 1
    count = len(raw) // width
    numbers = raw if base is None else _subtract(raw, base, width)
    compress = (_zstd.general if width == 1 else _zstd.planes).compress
    planes = [_smaller(_plane(numbers, width, count, k), compress) for k in range(width)]
    header = _HEADER.pack(base is not None, width, len(raw)) + struct.pack(f"<{width}I", *map(len, planes))
    return [header, *planes, bytes(raw[count * width :])]


def decode(stored: Bytes, base: Bytes | None = None) -> Bytes:
    """The bytes that `encode` was given. Damage gives ValueError or other bytes, so the caller checks the hash."""
    try:
        is_delta, width, size = _HEADER.unpack_from(stored)
        if width not in _WIDTHS or size > MAX_CHUNK or bool(is_delta) != (base is not None):
            raise ValueError("not a chunk")
        count = size // width
        position = _HEADER.size + 4 * width
        raw = np.empty(size, np.uint8)
        body = raw[: count * width]
        for k, length in enumerate(struct.unpack_from(f"<{width}I", stored, _HEADER.size)):
            plane = np.frombuffer(_expand(memoryview(stored)[position : position + length], count), np.uint8)
            if k == 0:
                body.view(f"<u{width}")[:] = plane  # a widening copy is vectorised, a strided one is not
            else:
                body[k::width] = plane
            position += length
        raw[count * width :] = np.frombuffer(stored, np.uint8, offset=position)
    except (struct.error, zstandard.ZstdError) as error:
        raise ValueError("not a chunk") from error
    if base is not None:
        _add(body.view(f"<u{width}"), np.frombuffer(base, f"<u{width}", count))
    return raw.data.toreadonly()


def stored_size(parts: list[Bytes]) -> int:
    return sum(map(len, parts))


def guess_width(raw: Bytes) -> int:
    """For bytes that no adapter explains, such as a TensorFlow data file: the width that a sample does best with."""
    if len(raw) < 8 * SAMPLE:
        return 1
    sample = raw[len(raw) // 2 :][:SAMPLE]
    return min((1, 2, 4), key=lambda width: stored_size(encode(sample, width)))


def _plane(numbers: Bytes, width: int, count: int, k: int) -> Bytes:
    if width == 1 or count == 0:
        return numbers[:count]
    # The low bytes of the numbers that start k bytes in: a narrowing copy, three times as fast as a strided one.
    plane = np.empty(count, np.uint8)
    np.copyto(plane[:-1], np.frombuffer(numbers, f"<u{width}", count - 1, k), casting="unsafe")
    plane[-1] = numbers[(count - 1) * width + k]
    return plane.data


def _smaller(plane: Bytes, compress: Callable[[Bytes], bytes]) -> Bytes:
    if len(plane) >= 16 * _PROBE:
        # Most planes are noise, and a few samples tell so at a hundredth of the cost.
        step = len(plane) // 4
        probe = b"".join(plane[start : start + _PROBE] for start in range(step // 2, len(plane) - _PROBE, step))
        if len(compress(probe)) >= len(probe):
            return plane
    packed = compress(plane)
    # The copy frees the rest of the buffer that zstandard wrote into.
    return bytes(memoryview(packed)) if len(packed) < _WORTHWHILE * len(plane) else plane


def _expand(plane: Bytes, count: int) -> Bytes:
    if len(plane) == count:
        return plane
    if zstandard.frame_content_size(plane) != count:
        raise ValueError("not a chunk")
    return _zstd.reader.decompress(plane)


def _subtract(raw: Bytes, base: Bytes, width: int) -> Bytes:
    """Differences as integers, zigzagged so that small ones of either sign have zeros in their high bytes."""
    count = len(raw) // width
    difference: NDArray[Any] = np.frombuffer(raw, f"<i{width}", count) - np.frombuffer(base, f"<i{width}", count)
    sign = difference >> (8 * width - 1)
    difference += difference
    difference ^= sign
    return difference.view(np.uint8).data


def _add(zigzag: NDArray[Any], base: NDArray[Any]) -> None:
    sign = zigzag & 1
    np.negative(sign, out=sign)
    zigzag >>= 1
    zigzag ^= sign
    zigzag += base
