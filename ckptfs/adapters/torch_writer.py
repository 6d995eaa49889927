"""Writes a state dict as torch.save does, for torch.load with weights_only and mmap."""

import math
import struct
from collections.abc import Iterable, Sequence

from ckptfs.adapters import zips
from ckptfs.adapters.arrays import c_strides, nbytes, require_distinct_names
from ckptfs.adapters.layout import Array, Source
from ckptfs.adapters.pickled_tensors import STORAGE_CLASSES, UNTYPED
from ckptfs.adapters.sources import Segment
from ckptfs.errors import FormatError

_ALIGNMENT = 64
# Pickle protocol 2: requires_grad=False, and an empty OrderedDict of hooks.
_NO_GRAD = b"\x89ccollections\nOrderedDict\n)R"


def render(arrays: Sequence[Array]) -> Source:
    require_distinct_names(arrays)
    items = b"".join(_text(array.name) + _tensor(array, str(key)) for key, array in enumerate(arrays))
    members: list[tuple[str, Segment]] = [
        ("data.pkl", b"\x80\x02}(" + items + b"u."),
        ("byteorder", b"little"),
        *((f"data/{key}", (nbytes(array), array.open)) for key, array in enumerate(arrays)),
        ("version", b"3\n"),
    ]
    return zips.write(((f"archive/{name}", content) for name, content in members), _ALIGNMENT)


def _tensor(array: Array, key: str) -> bytes:
    if array.dtype in STORAGE_CLASSES:
        version, kind, count, dtype = 2, f"torch\n{STORAGE_CLASSES[array.dtype]}", math.prod(array.shape), ""
    elif array.dtype in UNTYPED:
        version, kind, count, dtype = 3, "torch.storage\nUntypedStorage", nbytes(array), f"ctorch\n{array.dtype}\n"
    else:
        raise FormatError(f"torch has no dtype {array.dtype}, which {array.name!r} has")
    storage = _tuple([_text("storage"), f"c{kind}\n".encode(), _text(key), _text("cpu"), _integer(count)]) + b"Q"
    geometry = [_tuple(map(_integer, numbers)) for numbers in (array.shape, c_strides(array.shape))]
    args = _tuple([storage, _integer(0), *geometry, _NO_GRAD, dtype.encode()])
    return f"ctorch._utils\n_rebuild_tensor_v{version}\n".encode() + args + b"R"


def _tuple(values: Iterable[bytes]) -> bytes:
    return b"(" + b"".join(values) + b"t"


def _text(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    return b"X" + struct.pack("<I", len(raw)) + raw


def _integer(value: int) -> bytes:
    return b"J" + struct.pack("<i", value) if value < 1 << 31 else b"\x8a\x08" + struct.pack("<q", value)
