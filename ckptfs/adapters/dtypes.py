"""Element types, by NumPy's and ml_dtypes' names. Fixed-width strings are "S12" (bytes) and "U5" (text)."""

import functools
import re
from typing import Any

import numpy as np

from ckptfs.errors import FormatError

_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|[SU][1-9][0-9]{0,6}")
_EXTENDED = re.compile(r"bfloat16|u?int[24]|float[468]_e[0-9]m[0-9][a-z0-9]*")
_DESCR = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,6})")


def is_native(name: str) -> bool:
    """Whether NumPy has the dtype without ml_dtypes."""
    return bool(_NATIVE.fullmatch(name))


def is_float(name: str) -> bool:
    """Whether the dtype is of floating-point numbers, real or complex."""
    return "float" in name or name.startswith("complex")


@functools.lru_cache(256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    if is_native(name):
        return np.dtype(name)
    import ml_dtypes

    if _EXTENDED.fullmatch(name) and hasattr(ml_dtypes, name):
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    raise FormatError(f"the dtype {name!r} is not supported")


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name of `dtype`, whatever its byte order. Raises FormatError for objects, records and dates."""
    name = dtype.str[1:] if dtype.kind in "SU" else dtype.name
    numpy_dtype(name)
    return name


@functools.lru_cache(256)
def itemsize(name: str) -> int:
    """Bytes in one element, found without ml_dtypes, whose import takes most of a second."""
    if _EXTENDED.fullmatch(name):
        return 2 if name == "bfloat16" else 1
    return numpy_dtype(name).itemsize


def number_width(name: str) -> int:
    """Bytes in one number: half of a complex element, and 1 for strings."""
    return 1 if name.startswith(("S", "U")) else itemsize(name) // (2 if name.startswith("complex") else 1)


def from_descr(descr: str) -> tuple[str, bool]:
    """The dtype that NumPy writes as "<f4", and whether it is big-endian."""
    if descr[1:2] == "O":
        raise FormatError("it is an array of Python objects, which only running its pickle could read")
    if not _DESCR.fullmatch(descr):
        raise FormatError(f"the NumPy dtype {descr[:40]!r} is not supported")
    return dtype_name(np.dtype(descr)), descr[0] == ">"
