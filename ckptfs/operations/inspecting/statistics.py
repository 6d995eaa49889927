"""Statistics of an array, and the distance between two arrays. Both are computed a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import itemsize, numpy_dtype
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import read_exactly

_BLOCK_BYTES = 1 << 20  # of 64-bit numbers: temporaries stay in the processor's cache


@dataclass(frozen=True)
class Statistics:
    """The first four fields cover the finite elements, and are None without any. Complex numbers count by magnitude."""

    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass(frozen=True)
class Distance:
    """`largest` and `relative` are over the elements that are finite in both arrays."""

    changed: int  # elements; a NaN is equal to a NaN
    largest: float | None = None
    relative: float | None = None  # the norm of the difference over the larger of the two norms: from 0 to 2
    nan: int = 0  # in the second array
    inf: int = 0


def is_text(dtype: str) -> bool:
    return numpy_dtype(dtype).kind in "SU"


@np.errstate(all="ignore")
def statistics(array: Array) -> Statistics:
    count, mean, squares, low, high, nan, inf = 0, 0.0, 0.0, math.inf, -math.inf, 0, 0
    for block in () if is_text(array.dtype) else _blocks(array, itemsize(array.dtype)):
        values = _wide(block)
        if not (finite := np.isfinite(values)).all():
            nans, infinities = _count_not_finite(values)
            nan, inf, values = nan + nans, inf + infinities, values[finite]
        if values.size:
            values = np.abs(values) if values.dtype.kind == "c" else values
            low, high, own = min(low, float(values.min())), max(high, float(values.max())), float(values.mean())
            # Deviations from each block's own mean: a simple sum of squares would cancel where the mean is large.
            shift, share = own - mean, values.size / (count + values.size)
            squares += _squares(values - own) + shift * share * count * shift
            count, mean = count + values.size, mean + shift * share
    return Statistics(mean, math.sqrt(squares / count), low, high, nan, inf) if count else Statistics(nan=nan, inf=inf)


@np.errstate(all="ignore")
def distance(before: Array, after: Array) -> Distance:
    """Measure the distance between two arrays of the same shape, which are both text or both numbers."""
    width = max(itemsize(before.dtype), itemsize(after.dtype))
    pairs = zip(_blocks(before, width), _blocks(after, width), strict=True)
    if is_text(before.dtype):
        return Distance(sum(int(np.count_nonzero(old != new)) for old, new in pairs))
    changed, nan, inf, largest, squares = 0, 0, 0, None, np.zeros(3)
    for first, second in pairs:
        old, new = _wide(first), _wide(second)
        exact = first.dtype.kind in "iu" and first.dtype == second.dtype  # not every 64-bit integer is a float
        differs = first != second if exact else old != new
        delta = (np.maximum(first, second) - np.minimum(first, second)).view(f"u{width}") if exact else new - old
        if not np.isfinite(delta).all():
            nans, infinities = _count_not_finite(new)
            nan, inf, finite = nan + nans, inf + infinities, np.isfinite(old) & np.isfinite(new)
            differs &= ~(np.isnan(old) & np.isnan(new))
            old, new, delta = old[finite], new[finite], delta[finite]
        changed += int(np.count_nonzero(differs))
        if delta.size:
            largest = max(largest or 0.0, float(np.abs(delta).max()))
            squares += (_squares(_wide(delta)), _squares(old), _squares(new))
    relative = None if largest is None else math.sqrt(squares[0] / squares[1:].max()) if squares[0] else 0.0
    return Distance(changed, largest, relative, nan, inf)


def _blocks(array: Array, width: int) -> Iterator[NDArray[Any]]:
    """Read an array in blocks. With the same `width`, arrays of different dtypes are split at the same elements."""
    source, size, dtype = array.open(), nbytes(array), numpy_dtype(array.dtype)
    step = max(1, _BLOCK_BYTES // max(width, 8)) * dtype.itemsize
    for offset in range(0, size, step):
        yield np.frombuffer(read_exactly(source, offset, min(step, size - offset)), dtype)


def _wide(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def _squares(values: NDArray[Any]) -> float:
    """Return the sum of squares. `dot` is avoided because BLAS would start its own threads inside each of ours."""
    parts = values.view(np.float64)
    return float(np.einsum("i,i", parts, parts))


def _count_not_finite(values: NDArray[Any]) -> tuple[int, int]:
    nan = int(np.count_nonzero(np.isnan(values)))
    return nan, values.size - int(np.count_nonzero(np.isfinite(values))) - nan
