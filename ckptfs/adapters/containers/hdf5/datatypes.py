"""HDF5 datatypes to dtype names and back."""

import functools
import struct

from ckptfs.adapters.containers.hdf5.superblock import Cursor, Unsupported
from ckptfs.adapters.dtypes import itemsize, number_width
from ckptfs.errors import FormatError

# Two bytes that HDF5 does not interpret. It is how h5py stores bfloat16, but the type alone does not say so.
OPAQUE16 = "opaque16"

_INTEGER, _FLOAT, _STRING, _BITS, _OPAQUE, _RECORD, _ENUM, _VARIABLE, _COMPLEX = 0, 1, 3, 4, 5, 6, 8, 9, 11
# Bits of exponent and of mantissa. HDF5 describes any float with IEEE's rules, and h5py widens those that NumPy lacks.
_FLOATS = {"float16": (5, 10), "float32": (8, 23), "float64": (11, 52), "bfloat16": (8, 7), "float8_e5m2": (5, 2)}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ONE_BIT = struct.pack("<2H", 0, 1)  # an offset and a precision; padded with zeros, it is PyTables' bool
_COMPLEXES = {"float32": "complex64", "float64": "complex128"}


@functools.lru_cache(64)
def encode(dtype: str) -> bytes:
    """The little-endian datatype that h5py reads as `dtype`."""
    size = itemsize(dtype)

    def head(kind: int, bits: int) -> bytes:
        return struct.pack("<2I", 0x10 | kind | bits << 8, size)

    if dtype in _INTEGERS:
        return head(_INTEGER, 0 if dtype.startswith("u") else 8) + struct.pack("<2H", 0, 8 * size)
    if dtype in _FLOATS:
        exponent, mantissa = _FLOATS[dtype]
        fields = struct.pack("<2H4BI", 0, 8 * size, mantissa, exponent, 0, mantissa, (1 << exponent - 1) - 1)
        return head(_FLOAT, 0x20 | 8 * size - 1 << 8) + fields
    if dtype == "bool":
        return head(_ENUM, 2) + encode("int8") + struct.pack("8s8s2B", b"FALSE", b"TRUE", 0, 1)
    if dtype in _COMPLEXES.values():
        width = number_width(dtype)
        real, imaginary = struct.pack("<8sI28x", b"r", 0), struct.pack("<8sI28x", b"i", width)
        return head(_RECORD, 2) + real + encode(f"float{8 * width}") + imaginary + encode(f"float{8 * width}")
    if dtype.startswith("S"):
        return head(_STRING, 1)
    raise FormatError(f"HDF5 has no type for {dtype}")


def decode(body: Cursor, nested: bool = False) -> tuple[str, bool]:
    """The dtype's name, and whether it is big-endian."""
    version, kind = divmod(body.number(), 16)
    bits, size = body.number(3), body.number(4)
    big_endian = bool(bits & 1) and size > 1
    if kind in (_INTEGER, _BITS):
        name = f"{'int' if kind == _INTEGER and bits & 8 else 'uint'}{8 * size}"
        fields = body.take(4)
        if kind == _BITS and size == 1 and not bits & 6 and fields == _ONE_BIT:
            return "bool", False
        if name in _INTEGERS and fields == encode(name)[8:]:
            return name, big_endian
    elif kind == _FLOAT:
        fields = body.take(12)
        for name in _FLOATS:
            if encode(name)[8:] == fields and size == itemsize(name) and bits & 0xFF70 == 0x20 | 8 * size - 1 << 8:
                return name, big_endian
    elif nested:
        pass
    elif kind == _STRING and 0 < size < 10_000_000:
        return f"S{size}", False
    elif kind == _OPAQUE and size == 2:
        return OPAQUE16, False
    elif kind == _ENUM:
        name, big_endian = decode(body, nested=True)
        labels = [_label(body, version) for _ in range(bits & 0xFFFF)]
        is_bool = size == 1 and dict(zip(labels, body.take(len(labels)), strict=True)) == {b"FALSE": 0, b"TRUE": 1}
        return "bool" if is_bool else name, big_endian
    elif kind == _RECORD and bits & 0xFFFF == 2 and size in (8, 16):
        real, imaginary = _field(body, version, b"r", 0), _field(body, version, b"i", size // 2)
        if real == imaginary and real[0] == f"float{4 * size}":
            return _COMPLEXES[real[0]], real[1]
    elif kind == _COMPLEX and bits == 1:
        name, big_endian = decode(body, nested=True)
        if name in _COMPLEXES:
            return _COMPLEXES[name], big_endian
    raise Unsupported("holds items of varying length" if kind == _VARIABLE else "does not hold plain numbers")


def is_bit_field(body: Cursor) -> bool:
    return body.data[0] % 16 == _BITS


def _label(body: Cursor, version: int) -> bytes:
    length = body.data.find(b"\0", body.position) + 1 - body.position
    return body.take(length + (-length % 8 if version < 3 and length > 0 else 0)).partition(b"\0")[0]


def _field(body: Cursor, version: int, label: bytes, offset: int) -> tuple[str, bool]:
    if _label(body, version) != label or body.number(4 if version < 3 else 1) != offset:
        raise Unsupported("holds records")
    return decode(body.skip(28 if version == 1 else 0), nested=True)
