"""The part of a file that holds a pickled tensor, and the decoders of those that are not plain elements."""

import codecs
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.containers import zip_reader
from ckptfs.adapters.dtypes import number_width, numpy_dtype
from ckptfs.adapters.layout import Decoder, Part, Source, Tensor
from ckptfs.adapters.sources import BytesSource, Computed, Slice, blocks, read_exactly
from ckptfs.adapters.torch.pickled_tensors import Embedded, TensorView
from ckptfs.errors import FormatError

_SIGNS, _TEXT, _HEX = "torch-signs", "pickle-text", "hex"


def view_part(view: TensorView, entry: zip_reader.ZipEntry, big_endian: bool) -> Part:
    part = zip_reader.member_part(entry, view.offset, view.length)
    if view.conjugated or view.negated:
        part = _encoded(part, _SIGNS, (view.conjugated, view.negated))
    return replace(part, strides=view.strides, big_endian=big_endian) if view.strides or big_endian else part


def embedded_part(array: Embedded, pickle: zip_reader.ZipEntry) -> Part:
    if isinstance(array.data, bytes):
        part = Part(0, 0, encoding=_HEX, detail=array.data.hex())
    else:
        part = zip_reader.member_part(pickle, array.data.offset, array.data.length)
        part = _encoded(part, _TEXT, None) if array.data.as_text else part
    return replace(part, strides=array.strides, big_endian=array.big_endian)


def _encoded(part: Part, encoding: str, detail: Any) -> Part:
    """Adds an encoding to a part that may be compressed already."""
    return replace(part, encoding=encoding, detail=(part.detail, detail))


def _stored(file: Source, tensor: Tensor, part: Part) -> Source:
    """The bytes under an `_encoded` part."""
    if part.detail[0] is None:
        return Slice(file, part.offset, part.length)
    return zip_reader.decode(file, tensor, replace(part, detail=part.detail[0]))


def _decode_signs(file: Source, tensor: Tensor, part: Part) -> Source:
    """Applies a view's flags: torch conjugates and negates lazily, and saves the flags in place of the result."""
    stored, (conjugated, negated) = _stored(file, tensor, part), part.detail[1]
    width = number_width(tensor.dtype)
    numbers = np.dtype(f"{'>' if part.big_endian else '<'}u{width}")
    is_float = numpy_dtype(tensor.dtype).kind not in "iub"

    def compute(offset: int, length: int) -> bytes:
        values = np.frombuffer(read_exactly(stored, offset, length), numbers).copy()
        sign = numbers.type(1 << 8 * width - 1)
        if conjugated:
            values[1::2] ^= sign
        if negated:
            values[:] = values ^ sign if is_float else -values
        return values.tobytes()

    return Computed(stored.size, 1 << 20, compute)


def _decode_text(file: Source, tensor: Tensor, part: Part) -> Source:
    try:
        pieces = codecs.iterdecode(blocks(_stored(file, tensor, part)), "utf-8")
        data = b"".join(piece.encode("latin-1") for piece in pieces)
    except UnicodeError:
        data = b""
    if len(data) != nbytes(tensor):
        raise FormatError(f"the array {tensor.name!r} is damaged")
    return BytesSource(data)


DECODERS: dict[str, Decoder] = {
    _SIGNS: _decode_signs,
    _TEXT: _decode_text,
    _HEX: lambda file, tensor, part: BytesSource(bytes.fromhex(part.detail)),
}
