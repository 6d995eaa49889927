"""Compression for runs of numbers.

The bytes of a float differ in kind: those with the exponent repeat, the rest are noise. So byte k of every number goes
into plane k, and only the planes that shrink are kept compressed. The result is a Blosc frame, because
Blosc joins planes several times as fast as NumPy. Its own encoder would spend most of its time on the noise.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.log import compression

MAX_CHUNK = 4 << 20
SMALL = 64 << 10  # below this, a request or a thread for a chunk costs more than its bytes
SAMPLE = 16 << 10

_HEADER = struct.Struct("<BBBBIII")  # two versions, flags, width, size, block size, stored size
_NUMBER = struct.Struct("<I")  # where each block starts, and before each plane, its length
_SHUFFLED_ZSTD = 0x81
_MIN_PLANE = 128  # Blosc does not split a block into shorter planes
_WIDTHS = (1, 2, 4, 8)
_WORTHWHILE = 0.95
_WORTH_A_COPY = 0.6
_PROBE = 2 << 10


def encode(raw: Bytes, width: int, base: Bytes | None = None) -> Bytes:
    """Compress `raw`. With a `base` of the same length, only the difference from it is stored."""
    width = width if width in _WIDTHS and len(raw) >= width * _MIN_PLANE else 1
    count, rest = divmod(len(raw), width)
    numbers = raw if base is None else _subtract(raw, base, width)
    compress = compression.general if width == 1 else compression.numbers if base is None else compression.differences
    end = _HEADER.size + _NUMBER.size * (2 if rest else 1)
    frame = np.empty(end + len(raw) + _NUMBER.size * (width + 1), np.uint8)
    stored = frame.data
    _NUMBER.pack_into(stored, _HEADER.size, end)
    for k in range(width):
        start = end + _NUMBER.size
        if count:
            # The low bytes of the numbers that start k bytes in: a narrowing copy, thrice as fast as a strided one.
            shifted = np.frombuffer(numbers, f"<u{width}", count - 1, k)
            np.copyto(frame[start : start + count - 1], shifted, casting="unsafe")
            stored[start + count - 1] = numbers[(count - 1) * width + k]
        end = start + _shrink(stored[start : start + count], compress)
        _NUMBER.pack_into(stored, start - _NUMBER.size, end - start)
    if rest:  # a second block
        _NUMBER.pack_into(stored, _HEADER.size + _NUMBER.size, end)
        struct.pack_into(f"<I{rest}s", stored, end, rest, bytes(raw[-rest:]))
        end += _NUMBER.size + rest
    stored[: _HEADER.size] = _header(width, len(raw), end)
    # A copy frees what was not needed.
    return stored[:end] if end > max(_WORTH_A_COPY * len(raw), SAMPLE) else bytes(stored[:end])


def decode(stored: Bytes, base: Bytes | None = None) -> Bytes:
    """Undo `encode`. Damage raises ValueError or returns wrong bytes, so the caller must check the hash."""
    start = _HEADER.size + 2 * _NUMBER.size
    width, size = _HEADER.unpack_from(stored)[3:5] if len(stored) >= start else (0, 0)
    if width not in _WIDTHS or size > MAX_CHUNK or stored[: _HEADER.size] != _header(width, size, len(stored)):
        raise ValueError("not a chunk")
    raw = np.empty(size, np.uint8)
    if width == 1 and len(stored) == start + size:
        raw.data[:] = stored[start:]
    else:
        try:
            blosc().decompress_ptr(stored, raw.ctypes.data)
        except blosc().blosc_extension.error as error:
            raise ValueError("not a chunk") from error
    if base is not None:
        _add(raw[: size - size % width].view(f"<u{width}"), np.frombuffer(base, f"<u{width}", size // width))
    return raw.data.toreadonly()


def decoded_size(stored: Bytes) -> int:
    return int(_HEADER.unpack_from(stored)[4])


def frames(pack: Bytes) -> Iterator[Bytes]:
    """Split a pack into its encoded chunks, as far as their headers can be followed."""
    rest = memoryview(pack)
    while len(rest) >= _HEADER.size and (length := _HEADER.unpack_from(rest)[6]) >= _HEADER.size:
        yield rest[:length]
        rest = rest[length:]


@functools.cache
def blosc() -> Any:
    """Import Blosc when it is first needed: a command that only lists would spend a tenth of its time on that."""
    import blosc  # type: ignore[import-untyped]

    blosc.set_releasegil(True)
    return blosc


def guess_width(raw: Bytes) -> int:
    """Guess the size of the numbers in bytes that have no index, by which width compresses a sample best."""
    if len(raw) < 8 * SAMPLE:
        return 1
    sample = raw[len(raw) // 2 :][:SAMPLE]
    return min((1, 2, 4), key=lambda width: len(encode(sample, width)))


def _header(width: int, size: int, stored: int) -> bytes:
    return _HEADER.pack(2, 1, _SHUFFLED_ZSTD, width, size, size - size % width, stored)


def _shrink(plane: memoryview, compress: compression.Compress) -> int:
    """Compress a plane in place if that pays, and return its length."""
    if len(plane) >= 16 * _PROBE:
        # Most planes are noise, and a few samples tell so at a hundredth of the cost.
        step = len(plane) // 4
        probe = b"".join([plane[start : start + _PROBE] for start in range(step // 2, len(plane) - _PROBE, step)])
        if len(compress(probe)) >= len(probe):
            return len(plane)
    packed = compress(plane)
    if len(packed) >= _WORTHWHILE * len(plane):
        return len(plane)
    plane[: len(packed)] = packed
    return len(packed)


def _subtract(raw: Bytes, base: Bytes, width: int) -> Bytes:
    """Subtract as integers, and zigzag the result so that small differences of either sign have zero high bytes."""
    count = len(raw) // width
    difference: NDArray[Any] = np.frombuffer(raw, f"<i{width}", count) - np.frombuffer(base, f"<i{width}", count)
    sign = difference >> (8 * width - 1)
    difference += difference
    difference ^= sign
    return difference.view(np.uint8).data


def _add(zigzag: NDArray[Any], base: NDArray[Any]) -> None:
    """Undo `_subtract`, in place."""
    sign = zigzag & 1
    np.negative(sign, out=sign)
    zigzag >>= 1
    zigzag ^= sign
    zigzag += base
