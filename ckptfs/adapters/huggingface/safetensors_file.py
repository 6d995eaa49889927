"""safetensors: the length of a JSON header, the header, and the tensors' bytes without gaps."""

import functools
import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from ckptfs.adapters import limits, metadata
from ckptfs.adapters.arrays import by_kind, nbytes, require_distinct_names
from ckptfs.adapters.dtypes import itemsize, number_width
from ckptfs.adapters.layout import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    Adapter,
    Array,
    Layout,
    Part,
    Source,
    Span,
    Stream,
    Tensor,
)
from ckptfs.adapters.shapes import checked_shape
from ckptfs.adapters.sources import Concat, Deferred, Segment, read_exactly
from ckptfs.errors import FormatError, Truncated

FORMAT = "safetensors"

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # shown as their bytes
_METADATA = "__metadata__"
_SPARE_VALUES, _VALUES_A_TENSOR = 2_000_000, 16
_LOADER_HEADER_LIMIT = 100_000_000
_START = re.compile(rb'.{4}\0{4}\{(["}\s]|\Z)', re.DOTALL)


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def claims(stream: Stream) -> bool:
    return bool(_START.match(stream.read(0, 10)))


def inspect(source: Source) -> Layout:
    layout, end = _read(source)
    if source.size < end:
        raise Truncated(f"is cut short: it has {source.size:,} of {end:,} bytes")
    if source.size > end:
        raise FormatError(f"has {source.size - end:,} bytes after its last tensor")
    return layout


def outline(stream: Stream) -> Iterator[Span]:
    if claims(stream):
        yield from _read(stream)[0].spans


def render(arrays: Sequence[Array]) -> Source:
    require_distinct_names(arrays)
    for name in (array.name for array in arrays):
        if name == _METADATA or (not name.isascii() and name != metadata.storable(name)):
            raise FormatError(f"safetensors cannot hold a tensor named {name!r}")
    kinds = by_kind(arrays, _kind)
    aligned = np.argsort([-item for item, _, _ in kinds], kind="stable").data
    # transformers refuses a file without this entry.
    header: dict[str, Any] = {_METADATA: {"format": "pt"}, **dict.fromkeys([array.name for array in arrays])}
    offset = 0
    for position in aligned:
        array, (_, code, size) = arrays[position], kinds[position]
        header[array.name] = _Entry(code, array.shape, (offset, offset + size))
        offset += size
    text = msgspec.json.encode(header)
    del header
    text += b" " * (-len(text) % 8)
    if len(text) > _LOADER_HEADER_LIMIT:
        raise FormatError("safetensors cannot load a header of more than 100 MB")

    def segments() -> Iterator[Segment]:
        yield from (struct.pack("<Q", len(text)), text)
        yield from ((kinds[at][2], arrays[at].open) for at in aligned)

    return Deferred(8 + len(text) + offset, lambda: Concat(segments()))


def _kind(array: Array) -> tuple[int, str, int]:
    if array.dtype not in _CODES:
        raise FormatError(f"safetensors has no dtype {array.dtype}, which {array.name!r} has")
    return itemsize(array.dtype), _CODES[array.dtype], nbytes(array)


def _read(stream: Stream) -> tuple[Layout, int]:
    """The layout that the header gives, and the size of the whole file."""
    length = int.from_bytes(read_exactly(stream, 0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"has a header of more than {MAX_HEADER_BYTES >> 20} MiB")
    if length > _SPARE_VALUES:
        if (entries := limits.count(stream, 8, length, b'"data_offsets"')[0]) > MAX_TENSORS:
            raise limits.too_many_tensors()
        limits.check_json(stream, 8, length, _SPARE_VALUES + _VALUES_A_TENSOR * entries)
    try:
        header = msgspec.json.decode(read_exactly(stream, 8, length), type=dict[str, msgspec.Raw])
        values = msgspec.json.decode(header.pop(_METADATA, b"null"), type=dict[str, str] | None) or {}
        if len(header) > MAX_TENSORS:
            raise limits.too_many_tensors(MAX_TENSORS)
        decode = msgspec.json.Decoder(_Entry).decode
        tensors = tuple(_tensor(name, decode(raw), 8 + length) for name, raw in header.items())
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"has a damaged header: {error}") from None
    del header
    spans = []
    end = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.parts[0].offset, tensor.parts[0].length)):
        (part,) = tensor.parts
        if part.offset != end:
            raise FormatError(f"the tensor {tensor.name!r} overlaps another or follows a gap")
        if part.length:
            spans.append(Span(part.offset, part.length, number_width(tensor.dtype), tensor.name))
        end += part.length
    return Layout(FORMAT, tensors, tuple(spans), _metadata(values)), end


def _metadata(values: dict[str, str]) -> dict[str, Any]:
    """A header holds only text, so "metrics" is JSON."""
    found = metadata.scalars(values.items())
    with suppress(ValueError, RecursionError):
        if isinstance(metrics := json.loads(values.get("metrics", "")), dict):
            found["metrics"] = metadata.scalars(metrics.items())
    return metadata.with_counters(found)


def _tensor(name: str, entry: _Entry, base: int) -> Tensor:
    if entry.dtype not in _DTYPES and not (entry.dtype in _PACKED_BITS and entry.shape):
        raise FormatError(f"the tensor {name!r} has the unknown dtype {entry.dtype[:40]!r}")
    (dtype, shape, size), (start, stop) = _shown(entry.dtype, entry.shape), entry.data_offsets
    if size != stop - start:
        raise FormatError(f"the tensor {name!r} has a size that does not fit its shape")
    return Tensor("", name, dtype, shape, (Part(base + start, size),))


@functools.lru_cache(1024)
def _shown(code: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...], int]:
    """A dtype, shape and size, which all tensors of a kind then share."""
    count = math.prod(checked_shape(shape))
    if bits := _PACKED_BITS.get(code):
        shape = (count,) if shape[-1] * bits % 8 else shape
        return "uint8", (*shape[:-1], shape[-1] * bits // 8), count * bits // 8
    return _DTYPES[code], shape, count * itemsize(_DTYPES[code])


ADAPTER = Adapter(FORMAT, claims, inspect, outline, renderers={".safetensors": render})
