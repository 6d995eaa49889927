"""The `.index` file of a TensorFlow bundle: which data file holds each tensor, and where."""

import functools
import math
import re

from msgspec import Struct, to_builtins

from ckptfs.adapters import metadata
from ckptfs.adapters.containers import leveldb_table
from ckptfs.adapters.containers.protobuf_wire import Message, text
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import Layout, Source
from ckptfs.adapters.shapes import checked_shape
from ckptfs.errors import FormatError

FORMAT = "tensorflow"
STRING, VARIANT = "string", "variant"

# The quantized types (11 to 13, 15 and 16) are ordinary integers.
_DTYPES = {
    **dict(enumerate(("float32", "float64", "int32", "uint8", "int16", "int8", STRING, "complex64", "int64"), 1)),
    **dict(enumerate(("bool", "int8", "uint8", "int32", "bfloat16", "int16", "uint16", "uint16", "complex128"), 10)),
    19: "float16",
    **dict(enumerate((VARIANT, "uint32", "uint64", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz"), 21)),
    **dict(enumerate(("float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"), 27)),
}
# The first table entry: an empty key, and a header of shard count, byte order and version.
_HEADER = re.compile(rb"\0\0[\x06-\x20]\x08[\x80-\xff]{0,4}[\x01-\x7f](\x10\x01)?\x1a")
_WHOLE_AXIS = -1


class BundleSlice(Struct, frozen=True, array_like=True):
    shard: int
    offset: int
    length: int
    start: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None


class BundleEntry(Struct, frozen=True, array_like=True):
    key: str
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[BundleSlice, ...]


class Bundle(Struct, frozen=True, array_like=True):
    shards: int
    big_endian: bool
    entries: tuple[BundleEntry, ...]


def claims(source: Source) -> bool:
    head = source.read(0, 24)
    # Where the first block is compressed, a few bytes of framing come before the header.
    return bool(_HEADER.match(head) or (_HEADER.search(head) and leveldb_table.has_footer(source)))


def inspect(source: Source) -> Layout:
    """The tensors are all in other files, so the layout has only a Bundle, as its `detail`."""
    items = leveldb_table.items(source)
    key, value = next(items)
    header = Message(value)
    if key or not header.number(1):
        raise FormatError("has no bundle header")
    shards = header.number(1)
    slices: dict[bytes, bytes] = {}  # their keys start with a zero, so all come before the tensors that they make up
    entries: list[BundleEntry] = []
    omitted = []
    for key, value in items:
        if key.startswith(b"\0"):
            slices[key] = value
            continue
        name = text(key)
        try:
            entries.append(_entry(name, Message(value), slices, shards))
        except FormatError as error:
            omitted.append((name, str(error)))
    bundle = Bundle(shards, header.number(2) == 1, tuple(entries))
    return Layout(FORMAT, detail=to_builtins(bundle), problem=metadata.left_out(omitted))


def _entry(name: str, record: Message, slices: dict[bytes, bytes], shards: int) -> BundleEntry:
    if (dtype := _DTYPES.get(record.number(1))) is None:
        raise FormatError(f"its dtype {record.number(1)} is unknown")
    shape = _shape(record.blob(2))

    def piece(record: Message, start: tuple[int, ...] | None = None, box: tuple[int, ...] | None = None) -> BundleSlice:
        shard, offset, length = record.number(3), record.number(4), record.number(5)
        count = math.prod(box or shape)
        fits = length >= count if dtype in (STRING, VARIANT) else length == count * itemsize(dtype)
        if not fits or shard >= shards or offset + length >= 1 << 56:
            raise FormatError("its place does not fit its shape")
        return BundleSlice(shard, offset, length, start, box)

    pieces = []
    for part in record.messages(7):
        extents = [(axis.number(1), axis.number(2, _WHOLE_AXIS)) for axis in part.messages(1)]
        if len(extents) != len(shape) or (found := slices.pop(_slice_key(name, extents), None)) is None:
            raise FormatError("one of its slices is missing")
        start, box = tuple(first for first, _ in extents), _shape(Message(found).blob(2))
        wanted = tuple(size if size != _WHOLE_AXIS else whole for (_, size), whole in zip(extents, shape, strict=True))
        if box != wanted or any(first + size > whole for first, size, whole in zip(start, box, shape, strict=True)):
            raise FormatError("one of its slices does not fit")
        pieces.append(piece(Message(found), start, box))
    if pieces and sum(math.prod(piece.shape or ()) for piece in pieces) != math.prod(shape):
        raise FormatError("its slices do not make up the whole")
    return BundleEntry(name, dtype, shape, tuple(pieces) or (piece(record),))


@functools.lru_cache(1024)
def _shape(record: bytes) -> tuple[int, ...]:
    return checked_shape([axis.number(1) for axis in Message(record).messages(2)])


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    """A zero, the name, the rank and each extent, all in codes that sort as their values do."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\x01" + rank + numbers


def _ordered(number: int) -> bytes:
    """Two's complement, with one leading bit flipped for each byte of its length."""
    width = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * width) ^ ((1 << width) - 1) << 7 * width).to_bytes(width, "big")
