"""TensorFlow's string tensors, which are stored as a varint for each length, a checksum, and then all the bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import Part, Source, Tensor
from ckptfs.adapters.sources import BytesSource, Computed, Concat, Slice, read_exactly
from ckptfs.errors import FormatError

STRINGS, LENGTHS, BYTES = "tensorflow.strings", "tensorflow.lengths", "tensorflow.bytes"  # encodings
CHECKSUM_BYTES = 4
_BLOCK_BYTES = 1 << 20
_MALFORMED = "holds strings whose lengths do not match their size"


def most_bytes(length: int, count: int) -> int:
    """An upper bound on the text in `length` stored bytes, exact unless a string is longer than 127 bytes."""
    return max(0, length - CHECKSUM_BYTES - count)


def boundaries(file: Source, part: Part, count: int) -> NDArray[Any]:
    """Where in the file each string starts, and where the last one ends."""
    stored = Slice(file, part.offset, part.length)
    found = np.zeros(count + 1, np.int64)
    at = done = 0
    while done < count:
        data = np.frombuffer(stored.read(at, min(count - done, _BLOCK_BYTES) + 9), np.uint8)
        ends = np.flatnonzero(data < 0x80)[: count - done] + 1
        widths = np.diff(ends, prepend=0)
        if not ends.size or widths.max() > 5:
            raise FormatError(_MALFORMED)
        places = np.arange(ends[-1]) - np.repeat(ends - widths, widths)
        digits = (data[: ends[-1]] & 0x7F).astype(np.int64) << 7 * places
        found[done + 1 : done + 1 + ends.size] = np.add.reduceat(digits, ends - widths)
        at, done = at + int(ends[-1]), done + ends.size
    found[0] = part.offset + at + CHECKSUM_BYTES
    np.cumsum(found, out=found)
    if found[-1] != part.offset + part.length:
        raise FormatError(_MALFORMED)
    return found


def decode_strings(file: Source, tensor: Tensor, part: Part) -> Source:
    """Each string, filled out with zeros to the dtype's width."""
    bounds, width = boundaries(file, part, math.prod(part.shape or tensor.shape)), itemsize(tensor.dtype)

    def compute(offset: int, length: int) -> bytes:
        edges = bounds[offset // width : (offset + length) // width + 1]
        lengths = np.diff(edges)
        if lengths.max() > width:
            raise FormatError(_MALFORMED)
        block = np.zeros((lengths.size, width), np.uint8)
        text = read_exactly(file, int(edges[0]), int(edges[-1] - edges[0]))
        block[np.arange(width, dtype=np.int32) < lengths[:, None]] = np.frombuffer(text, np.uint8)
        return block.tobytes()

    return Computed((bounds.size - 1) * width, max(1, _BLOCK_BYTES // width) * width, compute)


def decode_lengths(file: Source, tensor: Tensor, part: Part) -> Source:
    return BytesSource(np.diff(boundaries(file, part, math.prod(part.shape or tensor.shape))).astype("<i8").tobytes())


def decode_bytes(file: Source, tensor: Tensor, part: Part) -> Source:
    """The `part.detail` strings end to end, and then zeros up to the bound that the index gave."""
    start = int(boundaries(file, part, part.detail)[0])
    length = part.offset + part.length - start
    return Concat([(length, lambda: Slice(file, start, length)), bytes(most_bytes(part.length, part.detail) - length)])
