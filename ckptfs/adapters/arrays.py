"""Tensors as the Arrays that writers take, and the checks and conversions that all writers share."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ckptfs.adapters.dtypes import dtype_name, is_native, itemsize, numpy_dtype
from ckptfs.adapters.elements import open_elements
from ckptfs.adapters.layout import Array, Source, Tensor
from ckptfs.adapters.sources import BytesSource, Computed, Slice, blocks, read_exactly
from ckptfs.errors import FormatError

T = TypeVar("T")


class _Opener(Struct, eq=False):
    """Opens a tensor's elements. It is a quarter of the size of a partial, and a step may have a million."""

    tensor: Tensor
    open_file: Callable[[str], Source]

    def __call__(self) -> Source:
        return open_elements(self.tensor, self.open_file)


def nbytes(array: Array | Tensor) -> int:
    return math.prod(array.shape) * itemsize(array.dtype)


def require_distinct_names(arrays: Sequence[Array]) -> None:
    if len({array.name for array in arrays}) < len(arrays):
        name, count = Counter(array.name for array in arrays).most_common(1)[0]
        raise FormatError(f"{count} tensors are named {name!r}")


def encoded_name(name: str, holder: str) -> bytes:
    """`name` as UTF-8, for a format that takes neither a zero byte nor a lone surrogate."""
    try:
        if "\0" not in name:
            return name.encode()
    except UnicodeEncodeError:
        pass
    raise FormatError(f"{holder} cannot hold the name {name[:80]!r}")


def by_kind(arrays: Sequence[Array], compute: Callable[[Array], T]) -> list[T]:
    """`compute` of each array, called once for each dtype and shape: a large model has few of those."""
    known: dict[tuple[str, tuple[int, ...]], T] = {}
    return [
        known[kind] if (kind := (array.dtype, array.shape)) in known else known.setdefault(kind, compute(array))
        for array in arrays
    ]


def bind(tensor: Tensor, open_file: Callable[[str], Source]) -> Array:
    """`tensor` with its bytes. `open_file` is given a part's `file`, and not before the array is opened."""
    return Array(tensor.name, tensor.dtype, tensor.shape, _Opener(tensor, open_file))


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
