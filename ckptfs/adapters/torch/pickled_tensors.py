"""Reads tensors out of the records that torch and NumPy leave in a pickle."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from ckptfs.adapters.containers.unpickle import ENCODE, PERSISTENT, Global, LongBytes, Record, as_dict, attributes
from ckptfs.adapters.dtypes import from_descr, itemsize, numpy_dtype
from ckptfs.adapters.layout import MAX_RANK
from ckptfs.adapters.shapes import checked_shape, extent, fortran_strides, is_contiguous
from ckptfs.errors import FormatError

STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
# These have no storage class, and are saved as bytes with a dtype beside them.
UNTYPED = frozenset(
    {"uint16", "uint32", "uint64"}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
)
_PACKED_STORAGES = ("QUInt4x2Storage", "QUInt2x4Storage")
_STORAGE_DTYPES = {
    **{name: dtype for dtype, name in STORAGE_CLASSES.items()},
    **dict.fromkeys(("UntypedStorage", "QUInt8Storage", *_PACKED_STORAGES), "uint8"),
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
}
# Types that NumPy lacks are shown as their bits, and complex32 as pairs along a last axis.
_DTYPES = {
    **{name: name for name in (*STORAGE_CLASSES, *UNTYPED)},
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"), "uint8"),
    "bits16": "uint16",
    "complex32": "float16",
}
_LONGEST_INLINE = 4096
FOLDED = Global("<folded>")  # the maker of a record whose one argument is its meaning

_Numbers = tuple[int, ...]


class Storage(Struct, frozen=True, gc=False):
    key: str
    dtype: str
    length: int
    packed: bool = False  # several elements to a byte
    skip: int = 0  # early versions saved views of storages, which start this many bytes in


class TensorView(Struct, frozen=True, gc=False):
    """A tensor in a storage."""

    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int
    strides: tuple[int, ...] | None = None
    conjugated: bool = False
    negated: bool = False


class Embedded(Struct, frozen=True):
    """An array whose bytes are in the pickle itself."""

    data: bytes | LongBytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    big_endian: bool = False


class Omitted(Struct, frozen=True):
    """A tensor that cannot be shown."""

    reason: str


class Compound(Struct, frozen=True):
    """One tensor to torch, made of others. The component named "" stands for the tensor itself."""

    components: dict[Any, Any]


def tensor_of(record: Record) -> TensorView | Embedded | Omitted | Compound | None:
    """The tensor that `record` stands for, if any."""
    reader = _READERS.get(record.kind)
    try:
        return reader(record) if reader else None
    except (LookupError, TypeError, ValueError):
        raise FormatError(f"has a damaged {record.kind} in its pickle") from None


def fold(storages: dict[str, Storage], record: Record) -> bool:
    """Reads a storage or a dense tensor as soon as it is unpickled, as its arguments take far more memory.

    Each storage is added to `storages`.
    """
    if record.maker is PERSISTENT:
        if found := _storage(record):
            storages[found.key], record.args = found, (found,)
        return found is not None
    if record.kind != "torch._utils._rebuild_tensor_v2":
        return False
    record.maker, record.args = FOLDED, (tensor_of(record),)
    return True


def _storage(record: Any) -> Storage | None:
    """The storage that a persistent id names, if it names one."""
    identity = record.args[0] if type(record) is Record and record.maker is PERSISTENT else None
    if type(identity) is Storage:
        return identity
    if type(identity) is not tuple or identity[:1] != ("storage",):
        return None
    _, cls, key, _, count, view = (*identity, *(None,) * 5)[:6]
    if type(cls) is not Global or type(key) is not str or type(count) is not int or not 0 <= count < 1 << 56:
        raise FormatError("has a damaged storage in its pickle")
    kind = cls.name.rpartition(".")[2]
    if kind not in _STORAGE_DTYPES:
        raise FormatError(f"has the unknown storage type {cls.name!r}")
    start = view[1] if type(view) is tuple and len(view) == 3 else 0
    if type(start) is not int or not 0 <= start <= count:
        raise FormatError("has a damaged storage in its pickle")
    dtype = _STORAGE_DTYPES[kind]
    return Storage(key, dtype, count * itemsize(dtype), kind in _PACKED_STORAGES, start * itemsize(dtype))


def sizes(value: Any) -> tuple[int, ...]:
    return checked_shape(_sequence(value))


def _sequence(value: Any) -> tuple[Any, ...]:
    """A torch.Size, or a tuple or list with an entry for each axis."""
    if type(value) is Record and value.kind == "torch.Size" and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or len(value) > MAX_RANK:
        raise FormatError("a tensor has an impossible shape")
    return tuple(value)


def embedded_scalar(array: Embedded) -> Any:
    if array.shape or type(array.data) is not bytes or array.dtype[0] in "SU":
        return None
    return np.frombuffer(array.data, numpy_dtype(array.dtype).newbyteorder(">" if array.big_endian else "<")).item()


def storage_of(record: Any) -> Storage:
    found = _storage(record)
    if found is None:
        raise ValueError
    return found


def _whole_storage(record: Record) -> TensorView | None:
    found = _storage(record)
    if found is None:
        return None
    length = found.length - found.skip
    return TensorView(found, found.dtype, (length // itemsize(found.dtype),), found.skip, length)


def view_of(args: tuple[Any, ...], torch_dtype: str = "", flags: Any = None) -> TensorView | Omitted:
    source, start, shape, strides = storage_of(args[0]), args[1], _sequence(args[2]), _sequence(args[3])
    if not {int}.issuperset(map(type, (start, *shape, *strides))) or start < 0:
        raise ValueError
    dtype = _DTYPES.get(torch_dtype) if torch_dtype else source.dtype
    if dtype is None:
        return Omitted(f"the dtype {torch_dtype!r} is not supported")
    if torch_dtype == "complex32":
        start, shape, strides = 2 * start, (*shape, 2), (*(2 * stride for stride in strides), 1)
    shape, kept, length = _geometry(shape, strides, dtype)
    offset = source.skip + start * itemsize(dtype) if length else 0
    if offset + length > source.length:
        return Omitted("it lies outside its storage")
    if type(flags) is not dict:
        return TensorView(source, dtype, shape, offset, length, kept)
    conjugated = bool(flags.get("conj")) and (torch_dtype == "complex32" or dtype.startswith("complex"))
    return TensorView(source, dtype, shape, offset, length, kept, conjugated, bool(flags.get("neg")))


@functools.lru_cache(1024)
def _geometry(shape: _Numbers, strides: _Numbers, dtype: str) -> tuple[_Numbers, _Numbers | None, int]:
    """The shape, the strides unless they are C's, and the bytes that they span. A model has few of these."""
    if len(strides) != len(checked_shape(shape)) or not all(0 <= stride < 1 << 63 for stride in strides):
        raise ValueError
    return shape, None if is_contiguous(shape, strides) else strides, extent(shape, strides) * itemsize(dtype)


def _tensor(record: Record) -> TensorView | Omitted:
    return view_of(record.args, flags=record.args[6] if len(record.args) > 6 else None)


def _typed_tensor(record: Record) -> TensorView | Omitted:
    dtype, *flags = record.args[6:]
    if type(dtype) is not Global:
        raise TypeError
    return view_of(record.args, dtype.name.removeprefix("torch."), flags[0] if flags else None)


def _wrapped(record: Record) -> Compound:
    """A Parameter, or a tensor that was copied from its device to be saved."""
    return Compound({"": record.args[0]})


def _variable(record: Record) -> Compound | None:
    """A Parameter or a Variable. Its data is its first argument in torch 0.4, and in its state before that."""
    values = record.args or (record.state if type(record.state) is tuple else ())
    data = values[0] if values else attributes(record).get("data")
    return None if data is None else Compound({"": data})


def _parameter_with_state(record: Record) -> Compound:
    return Compound({**(as_dict(record.args[3]) or {}), "": record.args[0]})


def _subclass(record: Record) -> Compound:
    maker, _, args, state = record.args
    if type(args) is not tuple:
        raise TypeError
    parts = state if type(state) is tuple else (state,)
    return Compound({**{k: v for part in parts for k, v in (as_dict(part) or {}).items()}, "": Record(maker, args)})


def _numbers(value: Any, dtype: str) -> Any:
    """`value` as an array, where torch saved it as Python numbers."""
    if type(value) is Record:
        return value
    if not all(type(number) in (int, float) for number in (value if type(value) in (list, tuple) else [value])):
        raise TypeError
    try:
        array = np.array(value, dtype)
    except OverflowError:
        raise ValueError from None
    return Embedded(array.tobytes(), dtype, array.shape)


def _quantized(record: Record) -> Compound:
    _, scale, zero_point, *axis = record.args[4]
    packed = storage_of(record.args[0]).packed
    components = {
        "int_repr": record.args[0] if packed else view_of(record.args),
        "scale": _numbers(scale, "float64"),
        "zero_point": _numbers(zero_point, "int64"),
        "axis": _numbers(axis[0], "int64") if axis else None,
        "size": _numbers(sizes(record.args[2]), "int64") if packed else None,
    }
    return Compound(components)


def _sparse(record: Record) -> Compound:
    layout, data = record.args
    name = layout.args[0] if type(layout) is Record else None
    if name in ("torch.sparse_csr", "torch.sparse_bsr"):
        names: tuple[str, ...] = ("crow_indices", "col_indices", "values")
    elif name in ("torch.sparse_csc", "torch.sparse_bsc"):
        names = ("ccol_indices", "row_indices", "values")
    else:
        names = ("indices", "values")
    return Compound({**dict(zip(names, data, strict=False)), "size": _numbers(sizes(data[len(names)]), "int64")})


def _nested(record: Record) -> Compound:
    return Compound(dict(zip(("buffer", "sizes", "strides", "offsets"), record.args, strict=True)))


def _array(data: Any, dtype: Any, shape: Any, fortran: bool) -> Embedded | Omitted:
    shape = checked_shape(shape)
    if type(dtype) is not Record or type(dtype.args[0]) is not str or type(dtype.state[1]) is not str:
        return Omitted("its dtype is not one of NumPy's own")
    try:
        name, big_endian = from_descr(dtype.state[1] + dtype.args[0])
    except FormatError as error:
        return Omitted(str(error))
    if type(data) is Record and data.kind.endswith((".bytearray", ".bytes")):
        data = data.args[0] if data.args else b""
    if type(data) is Record and data.maker is ENCODE:
        data = data.args[0].encode("latin-1") if type(data.args[0]) is str else data.args[0]
    elif type(data) is str:  # from Python 2
        data = data.encode("utf-8", "surrogateescape")
    size = math.prod(shape) * itemsize(name)
    if type(data) is bytes and len(data) == size > _LONGEST_INLINE:
        return Omitted("pickle protocol 0 stores it as escaped text")
    if not (len(data) == size if type(data) is bytes else type(data) is LongBytes and size <= data.length <= 2 * size):
        raise ValueError
    return Embedded(data, name, shape, fortran_strides(shape) if fortran else None, big_endian)


def _reconstructed(record: Record) -> Embedded | Omitted:
    shape, dtype, fortran, data = record.state[-4:]
    return _array(data, dtype, shape, bool(fortran))


def _masked(record: Record) -> Compound:
    _, shape, dtype, fortran, data, mask, _ = record.state
    values = _array(data, dtype, shape, bool(fortran))
    boolean = Record(None, ("b1",), (3, "|"))
    flags = _array(mask, boolean, shape, bool(fortran)) if isinstance(values, Embedded) else None
    return Compound({"data": values, "mask": flags})


def _from_buffer(record: Record) -> Embedded | Omitted:
    data, dtype, shape, order, *_ = record.args
    if order not in ("C", "F"):
        return Omitted("its axes are stored in an order that is not supported")
    return _array(data, dtype, shape, order == "F")


def numpy_scalar(record: Record) -> Any:
    """The number that a NumPy scalar holds, or None for any other record."""
    if record.kind in ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"):
        try:
            array = _array(record.args[1], record.args[0], (), False)
        except (LookupError, TypeError, ValueError):
            return None
        return embedded_scalar(array) if isinstance(array, Embedded) else None
    return None


_READERS: dict[str, Callable[[Record], TensorView | Embedded | Omitted | Compound | None]] = {
    PERSISTENT.name: _whole_storage,
    FOLDED.name: lambda record: record.args[0],
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch.nn.parameter.Parameter": _variable,
    "torch.autograd.variable.Variable": _variable,
    "torch._utils._rebuild_parameter": _wrapped,
    "torch._utils._rebuild_parameter_with_state": _parameter_with_state,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "torch._utils._rebuild_device_tensor_from_numpy": _wrapped,
    "torch._utils._rebuild_xla_tensor": _wrapped,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda _: Omitted("it is a meta tensor, which has no values"),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "numpy.ma.core._mareconstruct": _masked,
    **{f"numpy.{core}.multiarray._reconstruct": _reconstructed for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
}
