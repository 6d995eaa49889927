"""Puts a tensor's elements in C order and little-endian, a block at a time, however its parts lay them out."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters import registry
from ckptfs.adapters.dtypes import itemsize, number_width
from ckptfs.adapters.layout import Part, Source, Tensor
from ckptfs.adapters.shapes import c_strides, checked_shape, extent, is_contiguous
from ckptfs.adapters.sources import BLOCK_BYTES, BytesSource, Computed, Slice, read_exactly

# Each block of a transposed tensor touches all of its storage, so fewer and larger blocks are much cheaper there.
_STRIDED_BLOCK_BYTES = 32 << 20
# Under this, one read that includes the gaps between elements costs less than several that avoid them.
_SMALL_READ_BYTES = 16 << 10

_Box = tuple[tuple[int, int], ...]  # the start and stop on each axis


def open_elements(tensor: Tensor, open_file: Callable[[str], Source]) -> Source:
    shape, parts = checked_shape(tensor.shape), tensor.parts
    size = math.prod(shape) * itemsize(tensor.dtype)
    if not size:
        return BytesSource(b"")
    if len(parts) != 1 or not _is_whole_in_c_order(parts[0], shape):
        return _assembled(tensor, functools.lru_cache(64)(open_file), size)
    source = _decoded(open_file(parts[0].file), tensor, parts[0])
    return source if source.size == size else Slice(source, 0, size)


def _decoded(file: Source, tensor: Tensor, part: Part) -> Source:
    if part.encoding:
        return registry.decoder(part.encoding)(file, tensor, part)
    return Slice(file, part.offset, part.length)


def _assembled(tensor: Tensor, open_file: Callable[[str], Source], size: int) -> Source:
    shape, parts, item = tensor.shape, tensor.parts, itemsize(tensor.dtype)
    elements = functools.lru_cache(4)(lambda index: _decoded(open_file(parts[index].file), tensor, parts[index]))
    raw = np.dtype(f"u{item}" if item in (1, 2, 4, 8) else f"V{item}")
    word = 4 if tensor.dtype.startswith("U") else number_width(tensor.dtype)
    starts = np.array([part.start or (0,) * len(shape) for part in parts], np.int64).reshape(len(parts), len(shape))
    stops = starts + np.array([part.shape or shape for part in parts], np.int64).reshape(starts.shape)

    def fill(out: NDArray[Any], box: _Box) -> None:
        low, high = np.array(box, np.int64).reshape(-1, 2).T
        for index in np.flatnonzero((np.maximum(starts, low) < np.minimum(stops, high)).all(axis=1)).tolist():
            part = parts[index]
            first, last = np.maximum(starts[index], low), np.minimum(stops[index], high)
            strides = part.strides or c_strides(part.shape or shape)
            position = sum(at * stride for at, stride in zip((first - starts[index]).tolist(), strides, strict=True))
            window: tuple[Any, ...] = (*map(slice, first - low, last - low), ...)
            _gather(out[window], elements(index), position, strides, word if part.big_endian else 1)

    def compute(offset: int, length: int) -> bytes:
        block, done = np.zeros(length // item, raw), 0
        for box in _boxes(shape, offset // item, (offset + length) // item):
            sizes = [stop - start for start, stop in box]
            fill(block[done : done + math.prod(sizes)].reshape(sizes), box)
            done += math.prod(sizes)
        return block.tobytes()

    block_bytes = _STRIDED_BLOCK_BYTES if any(part.strides for part in parts) else 2 * BLOCK_BYTES
    return Computed(size, max(1, block_bytes // item) * item, compute)


def _is_whole_in_c_order(part: Part, shape: tuple[int, ...]) -> bool:
    whole = not any(part.start or ()) and part.shape in (None, shape)
    return whole and not part.big_endian and (part.strides is None or is_contiguous(shape, part.strides))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[_Box]:
    """The few boxes that make up the elements from `start` to `stop` of an array in C order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield ((index, index + rows), *((0, size) for size in shape[1:]))
            start += rows * row
        else:
            until = min(row, stop - index * row)
            yield from (((index, index + 1), *box) for box in _boxes(shape[1:], within, until))
            start = index * row + until


def _gather(out: NDArray[Any], source: Source, position: int, strides: Sequence[int], swap: int) -> None:
    """Fills `out` from the strided elements at `position`, halving the job until a read is small and mostly wanted."""
    item = out.itemsize
    length = extent(out.shape, strides) * item
    if length > max(item, _SMALL_READ_BYTES, min(BLOCK_BYTES, 8 * out.nbytes)):
        axis = max(range(out.ndim), key=lambda axis: strides[axis] if out.shape[axis] > 1 else -1)
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        _gather(out[(*before, slice(half))], source, position, strides, swap)
        _gather(out[(*before, slice(half, None))], source, position + half * strides[axis], strides, swap)
        return
    data = read_exactly(source, position * item, length)
    if swap > 1:
        data = np.frombuffer(data, f"u{swap}").byteswap().tobytes()
    steps = [stride * item if size > 1 else 0 for size, stride in zip(out.shape, strides, strict=True)]
    out[...] = np.ndarray(out.shape, out.dtype, data, strides=steps)
