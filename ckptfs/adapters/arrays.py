"""Tensors as plain arrays: C order and little-endian, however their file lays them out."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters import registry
from ckptfs.adapters.dtypes import dtype_name, is_native, itemsize, number_width, numpy_dtype
from ckptfs.adapters.layout import MAX_RANK, Array, Part, Source, Tensor
from ckptfs.adapters.sources import BLOCK_BYTES, BytesSource, Computed, Slice, blocks, read_exactly
from ckptfs.errors import FormatError

# Each block of a transposed tensor touches all of its storage, so fewer and larger blocks are much cheaper there.
_STRIDED_BLOCK_BYTES = 32 << 20
# Under this, one read that includes the gaps between elements costs less than several that avoid them.
_SMALL_READ_BYTES = 16 << 10

_UNWRITABLE = re.compile(r"[\0\ud800-\udfff]")

T = TypeVar("T")
_Box = tuple[tuple[int, int], ...]  # the start and stop on each axis


def nbytes(array: Array | Tensor) -> int:
    return math.prod(array.shape) * itemsize(array.dtype)


def checked_shape(sizes: Any) -> tuple[int, ...]:
    """`sizes`, as a file gave them, if an array can have that shape."""
    if isinstance(sizes, tuple | list) and len(sizes) <= MAX_RANK:
        count = 1
        for size in sizes:
            if type(size) is not int or not 0 <= size < 1 << 56:
                break
            count *= size or 1
        else:
            if count < 1 << 56:
                return tuple(sizes)
    raise FormatError("a tensor has an impossible shape")


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first of a strided view to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def require_distinct_names(arrays: Sequence[Array]) -> None:
    if len({array.name for array in arrays}) < len(arrays):
        name, count = Counter(array.name for array in arrays).most_common(1)[0]
        raise FormatError(f"{count} tensors are named {name!r}")


def encoded_names(names: Sequence[str], holder: str) -> list[bytes]:
    """Each name as UTF-8, for a format that takes neither a zero byte nor a lone surrogate."""
    if _UNWRITABLE.search("".join(names)):
        raise FormatError(f"{holder} cannot hold the name {next(filter(_UNWRITABLE.search, names))[:80]!r}")
    return list(map(str.encode, names))


def by_kind(arrays: Sequence[Array], compute: Callable[[Array], T]) -> list[T]:
    """`compute` of each array, called once for each dtype and shape: a large model has few of those."""
    known: dict[tuple[str, tuple[int, ...]], T] = {}
    return [
        known[kind] if (kind := (array.dtype, array.shape)) in known else known.setdefault(kind, compute(array))
        for array in arrays
    ]


def bind(tensor: Tensor, open_file: Callable[[str], Source]) -> Array:
    """`tensor` with its bytes. `open_file` is given a part's `file`, and not before the array is opened."""
    return Array(tensor.name, tensor.dtype, tensor.shape, functools.partial(_open, tensor, open_file))


def to_numpy(array: Array) -> NDArray[Any]:
    data = np.empty(nbytes(array), np.uint8)
    offset = 0
    for block in blocks(Slice(array.open(), 0, data.size)):
        data[offset : offset + len(block)] = np.frombuffer(block, np.uint8)
        offset += len(block)
    return data.view(numpy_dtype(array.dtype)).reshape(array.shape)


def from_numpy(name: str, values: NDArray[Any]) -> Array:
    dtype = dtype_name(values.dtype)
    return Array(name, dtype, values.shape, lambda: BytesSource(np.asarray(values, numpy_dtype(dtype)).tobytes()))


def widen(array: Array) -> Array:
    """`array` in a dtype that NumPy has, with the same values."""
    if is_native(array.dtype):
        return array
    narrow = numpy_dtype(array.dtype)
    wide = np.dtype("float32" if "float" in array.dtype else "uint8" if array.dtype.startswith("u") else "int8")
    ratio = wide.itemsize // narrow.itemsize

    def open_wide() -> Source:
        source = array.open()

        def compute(offset: int, length: int) -> bytes:
            with np.errstate(invalid="ignore"):
                values = np.frombuffer(read_exactly(source, offset // ratio, length // ratio), narrow)
                return values.astype(wide).tobytes()

        return Computed(nbytes(array) * ratio, 1 << 20, compute)

    return Array(array.name, wide.name, array.shape, open_wide)


def _open(tensor: Tensor, open_file: Callable[[str], Source]) -> Source:
    size, shape, parts = nbytes(tensor), checked_shape(tensor.shape), tensor.parts
    if not size:
        return BytesSource(b"")
    open_once = functools.lru_cache(64)(open_file)

    @functools.lru_cache(4)
    def elements(index: int) -> Source:
        part = parts[index]
        file = open_once(part.file)
        if part.encoding:
            return registry.decoder(part.encoding)(file, tensor, part)
        return Slice(file, part.offset, part.length)

    if len(parts) == 1 and _is_plain(parts[0], shape):
        source = elements(0)
        return source if source.size == size else Slice(source, 0, size)

    item = itemsize(tensor.dtype)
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


def _is_plain(part: Part, shape: tuple[int, ...]) -> bool:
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
