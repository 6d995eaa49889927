"""Writes a state dict as torch.save does, for torch.load with weights_only and mmap."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence

from ckptfs.adapters import zips
from ckptfs.adapters.arrays import by_kind, c_strides, nbytes, require_distinct_names
from ckptfs.adapters.layout import Array, Source
from ckptfs.adapters.pickled_tensors import STORAGE_CLASSES, UNTYPED
from ckptfs.adapters.sources import BytesSource, Deferred
from ckptfs.errors import FormatError

_ALIGNMENT = 64
_START, _STOP = b"\x80\x02}(", b"u."  # of a dict
# Pickle protocol 2: requires_grad=False, and an empty OrderedDict of hooks.
_NO_GRAD = b"\x89ccollections\nOrderedDict\n)R"


def render(arrays: Sequence[Array]) -> Source:
    require_distinct_names(arrays)
    keys = list(map(str, range(len(arrays))))
    kinds = by_kind(arrays, _tensor)

    def pickled() -> Source:
        rows = zip(arrays, keys, kinds, strict=True)
        text = bytearray(_START)
        for array, key, (before, after) in rows:
            text += _text(array.name) + before + _text(key) + after
        return BytesSource(bytes(text + _STOP))

    texts = len(_text("".join([*keys, *(array.name for array in arrays)]))) + (2 * len(arrays) - 1) * len(_text(""))
    size = len(_START + _STOP) + texts + sum(len(before) + len(after) for before, after in kinds)
    pickle, order, version = Deferred(size, pickled), BytesSource(b"little"), BytesSource(b"3\n")
    names = ["archive/data.pkl", "archive/byteorder", *(f"archive/data/{key}" for key in keys), "archive/version"]
    sizes = [pickle.size, order.size, *by_kind(arrays, nbytes), version.size]
    contents: list[Callable[[], Source]] = [lambda: pickle, lambda: order, *(it.open for it in arrays), lambda: version]
    return zips.write(names, sizes, lambda position: contents[position](), _ALIGNMENT)


def _tensor(array: Array) -> tuple[bytes, bytes]:
    """Its pickle, before and after its storage's key."""
    if array.dtype in STORAGE_CLASSES:
        version, kind, count, dtype = 2, f"torch\n{STORAGE_CLASSES[array.dtype]}", math.prod(array.shape), ""
    elif array.dtype in UNTYPED:
        version, kind, count, dtype = 3, "torch.storage\nUntypedStorage", nbytes(array), f"ctorch\n{array.dtype}\n"
    else:
        raise FormatError(f"torch has no dtype {array.dtype}, which {array.name!r} has")
    before = f"ctorch._utils\n_rebuild_tensor_v{version}\n((".encode() + _text("storage") + f"c{kind}\n".encode()
    geometry = b"".join(_tuple(map(_integer, numbers)) for numbers in (array.shape, c_strides(array.shape)))
    return before, _text("cpu") + _integer(count) + b"tQ" + _integer(0) + geometry + _NO_GRAD + dtype.encode() + b"tR"


def _tuple(values: Iterable[bytes]) -> bytes:
    return b"(" + b"".join(values) + b"t"


def _text(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    return b"X" + struct.pack("<I", len(raw)) + raw


def _integer(value: int) -> bytes:
    return b"J" + struct.pack("<i", value) if value < 1 << 31 else b"\x8a\x08" + struct.pack("<q", value)
