"""Writes a state dict as torch.save does, for torch.load with weights_only and mmap."""

import io
import math
import struct
from collections.abc import Iterable, Iterator, Sequence

from ckptfs.adapters.arrays import by_kind, nbytes, require_distinct_names
from ckptfs.adapters.containers import zip_writer
from ckptfs.adapters.layout import Array, Source
from ckptfs.adapters.shapes import c_strides
from ckptfs.adapters.sources import BytesSource, Deferred
from ckptfs.adapters.torch.pickled_tensors import STORAGE_CLASSES, UNTYPED
from ckptfs.errors import FormatError

_ALIGNMENT = 64
_START, _STOP = b"\x80\x02}(", b"u."  # of a dict
# Pickle protocol 2: requires_grad=False, and an empty OrderedDict of hooks.
_NO_GRAD = b"\x89ccollections\nOrderedDict\n)R"


def render(arrays: Sequence[Array]) -> Source:
    require_distinct_names(arrays)
    kinds = by_kind(arrays, _tensor)

    def entries() -> Iterator[bytes]:
        yield _START
        for key, (array, (before, after)) in enumerate(zip(arrays, kinds, strict=True)):
            yield _text(array.name) + before + _text(str(key)) + after
        yield _STOP

    def pickled() -> Source:
        text = io.BytesIO()
        text.writelines(entries())
        return BytesSource(text.getvalue())

    pickle = Deferred(sum(map(len, entries())), pickled)
    # The pickle comes first and the version last, as in torch's own files.
    others: dict[int, tuple[str, Source]] = {
        -2: ("data.pkl", pickle),
        -1: ("byteorder", BytesSource(b"little")),
        len(arrays): ("version", BytesSource(b"3\n")),
    }

    def name(position: int) -> str:
        return f"archive/{others[key][0]}" if (key := position - 2) in others else f"archive/data/{key}"

    def content(position: int) -> Source:
        return others[key][1] if (key := position - 2) in others else arrays[key].open()

    *first, last = (source.size for _, source in others.values())
    return zip_writer.write([*first, *by_kind(arrays, nbytes), last], name, content, _ALIGNMENT)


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
