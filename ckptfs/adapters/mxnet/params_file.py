"""MXNet's `.params` files: a list of arrays, each behind its own header, and then a list of their names."""

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import by_kind, encoded_name, nbytes
from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.layout import (
    MAX_HEADER_BYTES,
    MAX_RANK,
    MAX_TENSORS,
    Adapter,
    Array,
    Checkpoint,
    Layout,
    Member,
    Part,
    Source,
    Span,
    Stream,
    Tensor,
)
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.adapters.mxnet.sparse import DENSE_BLOCK_BYTES, decode_csr, decode_row_sparse
from ckptfs.adapters.shapes import checked_shape
from ckptfs.adapters.sources import Concat, Deferred, Segment, read_exactly
from ckptfs.errors import FormatError

FORMAT = "mxnet"

_MAGIC = struct.pack("<QQ", 0x112, 0)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = {
    **dict(enumerate(("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"))),
    **dict(enumerate(("int16", "uint16", "uint32", "uint64", "bfloat16"), 8)),
}
# MXNet 1.9 has numbers for the other integers, but cannot load them.
_WRITABLE = {dtype: flag for flag, dtype in _DTYPES.items() if not 8 <= flag <= 11}
_STORAGES = {-1: "default", 0: "default", 1: "row_sparse", 2: "csr"}  # -1 for an array with no value
_INDEXES = {"default": (), "row_sparse": ("indices",), "csr": ("indptr", "indices")}
# A sparse array that is both this large and this empty is shown as its components.
_MAX_DENSE_BYTES, _MAX_DENSE_RATIO = 1 << 30, 100
_LONGEST_NAME = 64 << 10
_EPOCH_FILE = re.compile(r"(.*)-[0-9]{4,}\.params", re.DOTALL)


@dataclass(frozen=True, slots=True)
class _Component:
    """Plain elements in the file: an array's `data`, or one index of a sparse array."""

    role: str
    dtype: str
    shape: tuple[int, ...]
    part: Part


@dataclass(frozen=True, slots=True)
class _ArrayRecord:
    version: int
    storage: str = "default"
    shape: tuple[int, ...] = ()
    runs: tuple[_Component, ...] = ()  # none for an array that was never given a value


@dataclass
class _FieldReader:
    stream: Stream
    offset: int = len(_MAGIC)

    def take(self, length: int) -> bytes:
        self.offset += length
        return read_exactly(self.stream, self.offset - length, length)

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0])

    def sizes(self, rank: int, code: str = "q") -> tuple[int, ...]:
        if not -1 <= rank <= MAX_RANK:
            raise FormatError(f"an array has {rank:,} dimensions")
        return struct.unpack(f"<{rank}{code}", self.take(rank * struct.calcsize(code))) if rank >= 0 else (-1,)

    def shape(self) -> tuple[int, ...]:
        return checked_shape(self.sizes(self.number("i")))

    def choice(self, choices: Mapping[int, str], what: str) -> str:
        if (flag := self.number("i")) not in choices:
            raise FormatError(f"an array has the unknown {what} {flag}")
        return choices[flag]

    def run(self, role: str, dtype: str, shape: tuple[int, ...]) -> _Component:
        part = Part(self.offset, math.prod(shape) * itemsize(dtype))
        self.offset += part.length
        return _Component(role, dtype, shape, part)


def claims(source: Source) -> bool:
    head = source.read(0, len(_MAGIC))
    return len(head) > 1 and _MAGIC.startswith(head)


def inspect(source: Source) -> Layout:
    reader = _FieldReader(source)
    arrays = list(_arrays(reader))
    named = dict(zip(_names(reader, len(arrays)), arrays, strict=True))
    tensors = tuple(tensor for name, array in named.items() for tensor in _tensors(name, array))
    if len(named) < len(arrays) or len({tensor.name for tensor in tensors}) < len(tensors):
        raise FormatError("two arrays have the same name")
    metadata: dict[str, Any] = {}
    if any(array.version == _V3 for array in arrays):
        metadata["numpy_shape"] = True
    if sparse := {
        name: {"storage": array.storage, "shape": list(array.shape)}
        for name, array in named.items()
        if len(array.runs) > 1
    }:
        metadata["sparse"] = sparse
    unset = [name for name, array in named.items() if not array.runs]
    problem = f"{len(unset)} of its arrays, such as {unset[0]!r}, were saved with no value" if unset else ""
    spans = tuple(span for index, array in enumerate(arrays) for span in _spans(index, array))
    return Layout(FORMAT, tensors, spans, metadata, problem=problem)


def outline(stream: Stream) -> Iterator[Span]:
    if stream.read(0, len(_MAGIC)) == _MAGIC:
        for index, array in enumerate(_arrays(_FieldReader(stream))):
            yield from _spans(index, array)


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    """Each epoch with its trainer's states, and with the symbol file that all epochs share."""
    for name, member in members.items():
        if member.format == FORMAT and (epoch := _EPOCH_FILE.fullmatch(name)):
            siblings = f"{epoch[1]}-symbol.json", f"{name.removesuffix('.params')}.states"
            yield replace(registry.single(name, member), files=(name, *filter(members.__contains__, siblings)))


def render(arrays: Sequence[Array], numpy_shape: bool = False) -> Source:
    """A `.params` file. Classic MXNet has no scalars, so there a scalar is an array of one element.

    MXNet loads a file only in the mode that it was written for: `numpy_shape` is for `npx.set_np()`.
    """
    count = struct.pack("<Q", len(arrays))
    encoded = (encoded_name(array.name, "MXNet") for array in arrays)
    names = b"".join(struct.pack("<Q", len(name)) + name for name in encoded)
    kinds = by_kind(arrays, lambda array: (_header(array, numpy_shape), nbytes(array)))

    def segments() -> Iterator[Segment]:
        yield _MAGIC + count
        for array, (header, size) in zip(arrays, kinds, strict=True):
            yield from (header, (size, array.open))
        yield from (count, names)

    stored = sum(len(header) + size for header, size in kinds)
    return Deferred(len(_MAGIC) + 2 * len(count) + stored + len(names), lambda: Concat(segments()))


def _header(array: Array, numpy_shape: bool) -> bytes:
    if array.dtype not in _WRITABLE:
        raise FormatError(f"MXNet cannot hold {array.name!r}: it has no {array.dtype}")
    if math.prod(size or 1 for size in array.shape) >= (1 << 31) - 1:
        raise FormatError(f"MXNet cannot hold {array.name!r}: it has too many elements")
    version, shape = (_V3, array.shape) if numpy_shape else (_V2, array.shape or (1,))
    on_first_cpu = 1, 0
    return struct.pack(f"<Iii{len(shape)}qiii", version, 0, len(shape), *shape, *on_first_cpu, _WRITABLE[array.dtype])


def _arrays(reader: _FieldReader) -> Iterator[_ArrayRecord]:
    if (count := reader.number("Q")) > MAX_TENSORS:
        raise too_many_tensors()
    return (_array(reader) for _ in range(count))


def _array(reader: _FieldReader) -> _ArrayRecord:
    version = reader.number("I")
    storage = reader.choice(_STORAGES, "storage type") if version in (_V2, _V3) else "default"
    data_shape = reader.shape() if _INDEXES[storage] else ()
    # The oldest files have no version: that number is the rank, and the sizes are 32 bits.
    sizes = reader.sizes(reader.number("i")) if version in (_V1, _V2, _V3) else reader.sizes(version, "I")
    if sizes == (-1,) or (-1 in sizes if version == _V3 else not sizes):
        return _ArrayRecord(version)
    shape = checked_shape(sizes)
    reader.offset += 8  # the device that it was saved from
    dtype = reader.choice(_DTYPES, "dtype")
    indexes = [(role, reader.choice(_DTYPES, "dtype"), reader.shape()) for role in _INDEXES[storage]]
    # MXNet may write the data's length before it has computed the array, so its loader goes by the indices' too.
    headers = [("data", dtype, (*indexes[-1][2][:1], *data_shape[1:]) if indexes else shape), *indexes]
    return _ArrayRecord(version, storage, shape, tuple(reader.run(*header) for header in headers))


def _names(reader: _FieldReader, arrays: int) -> list[str]:
    count = reader.number("Q")
    if not count:
        return [str(index) for index in range(arrays)]
    if count != arrays:
        raise FormatError(f"has {count:,} names for {arrays:,} arrays")
    names, limit = [], reader.offset + MAX_HEADER_BYTES
    for _ in range(count):
        length = reader.number("Q")
        if reader.offset + length > limit:
            raise FormatError(f"has more than {MAX_HEADER_BYTES >> 20} MiB of names")
        if length > _LONGEST_NAME:
            raise FormatError(f"has a name of more than {_LONGEST_NAME >> 10} KiB")
        try:
            names.append(reader.take(length).decode())
        except UnicodeDecodeError:
            raise FormatError("has a name that is not UTF-8") from None
    return names


def _spans(index: int, array: _ArrayRecord) -> Iterator[Span]:
    """An array's spans. They are keyed by position, since the names are not written until all the data is."""
    for run in array.runs:
        if run.part.length:
            yield Span(run.part.offset, run.part.length, itemsize(run.dtype), f"{index}.{run.role}")


def _tensors(name: str, array: _ArrayRecord) -> list[Tensor]:
    if len(array.runs) < 2:
        return [Tensor("", name, run.dtype, run.shape, (run.part,)) for run in array.runs]
    data, *indexes = array.runs
    count = math.prod(indexes[-1].shape)
    if array.storage == "csr":
        fits = len(array.shape) == 2 and [run.shape for run in array.runs[:2]] == [(count,), (array.shape[0] + 1,)]
    else:
        fits = bool(array.shape) and data.shape == (count, *array.shape[1:])
    if data.part.length and not (fits and all(index.dtype == "int64" for index in indexes)):
        raise FormatError(f"the pieces of the sparse array {name!r} do not fit together")
    stored = sum(run.part.length for run in array.runs)
    parts = (Part(data.part.offset, stored, encoding=f"mxnet.{array.storage}"),) if data.part.length else ()
    dense = Tensor("", name, data.dtype, array.shape, parts)
    row = math.prod(array.shape[1:]) * itemsize(data.dtype)
    if nbytes(dense) > max(_MAX_DENSE_BYTES, _MAX_DENSE_RATIO * stored) or row > 8 * DENSE_BLOCK_BYTES:
        return [Tensor("", f"{name}.{run.role}", run.dtype, run.shape, (run.part,)) for run in array.runs]
    return [dense]


ADAPTER = Adapter(
    FORMAT,
    claims,
    inspect,
    outline,
    join,
    decoders={"mxnet.row_sparse": decode_row_sparse, "mxnet.csr": decode_csr},
    renderers={".params": render},
)
