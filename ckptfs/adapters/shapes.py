"""Shapes, and strides counted in elements."""

import math
from collections.abc import Sequence
from typing import Any

from ckptfs.adapters.layout import MAX_RANK
from ckptfs.errors import FormatError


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


def fortran_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return c_strides(shape[::-1])[::-1]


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
