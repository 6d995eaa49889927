"""NumPy's .npy: one array, which has no name of its own."""

import math
import re
import struct
from collections.abc import Iterator, Sequence

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import from_descr, is_native, itemsize, number_width, numpy_dtype
from ckptfs.adapters.layout import Adapter, Array, Layout, Part, Source, Span, Stream, Tensor
from ckptfs.adapters.shapes import checked_shape, fortran_strides
from ckptfs.adapters.sources import Concat, read_exactly
from ckptfs.errors import FormatError, Truncated

FORMAT = "npy"

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 20
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[)""")
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(((?: *[0-9]{1,19}L? *(?:,|(?=\)))){0,64}) *\)""")


def claims(source: Source) -> bool:
    head = source.read(0, len(_MAGIC))
    return len(head) >= 4 and _MAGIC.startswith(head)


def inspect(source: Source) -> Layout:
    tensor = read_header(source)
    end = tensor.parts[0].offset + tensor.parts[0].length
    if source.size < end:
        raise Truncated(f"is cut short: it has {source.size:,} of {end:,} bytes")
    problem = f"the {source.size - end:,} bytes after its first array are left out" if source.size > end else ""
    return Layout(FORMAT, (tensor,), tuple(outline(source)), problem=problem)


def outline(stream: Stream) -> Iterator[Span]:
    if stream.read(0, len(_MAGIC)) == _MAGIC and nbytes(tensor := read_header(stream)):
        yield Span(tensor.parts[0].offset, tensor.parts[0].length, number_width(tensor.dtype), "")


def read_header(stream: Stream) -> Tensor:
    start = read_exactly(stream, 0, 8)
    if not start.startswith(_MAGIC) or start[6] not in (1, 2, 3):
        raise FormatError("is not of a known version of the .npy format")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read_exactly(stream, 8, width), "little")
    if length > _LONGEST_HEADER:
        raise FormatError("has a header of more than 1 MiB")
    header = read_exactly(stream, 8 + width, length).decode("latin-1")
    descr, order, sizes = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (descr and order and sizes):
        raise FormatError("has a damaged header")
    if descr[1] is None:
        raise FormatError("it is an array of records, which is not supported")
    dtype, big_endian = from_descr(descr[1])
    shape = checked_shape([int(size) for size in re.findall("[0-9]+", sizes[1])])
    strides = fortran_strides(shape) if order[1] == "True" else None
    part = Part(8 + width + length, math.prod(shape) * itemsize(dtype), strides=strides, big_endian=big_endian)
    return Tensor("", "", dtype, shape, (part,))


def header(array: Array) -> bytes:
    if not is_native(array.dtype):
        raise FormatError(f"NumPy has no dtype {array.dtype}, which {array.name!r} has")
    text = f"{{'descr': '{numpy_dtype(array.dtype).str}', 'fortran_order': False, 'shape': {tuple(array.shape)}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return _MAGIC + struct.pack("<2BH", 1, 0, len(text)) + text.encode()


def render(arrays: Sequence[Array]) -> Source:
    if len(arrays) != 1:
        raise FormatError(f"a .npy file holds one array, not {len(arrays):,}")
    (array,) = arrays
    return Concat([header(array), (nbytes(array), array.open)])


ADAPTER = Adapter(FORMAT, claims, inspect, outline, renderers={".npy": render})
