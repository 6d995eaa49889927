"""The tensors of each framework, as bytes to save and as memory to load into."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.dtypes import dtype_name, numpy_dtype
from ckptfs.adapters.layout import Array, Source
from ckptfs.api.state.frameworks import is_a, is_sharded, is_variable, shards
from ckptfs.api.state.tensor_fetch import StoredTensor, TensorFetch, raw_bytes
from ckptfs.errors import FormatError, UsageError

Stage = Callable[[Sequence[Any]], list[Array]]  # gives the bytes of all tensors of a save


def kind_of(value: object) -> str:
    """The kind of tensor that `value` is restored as. Empty for a value that is no tensor."""
    if isinstance(value, np.generic):
        return "scalar"
    if is_a(value, "torch", "Tensor"):
        return "torch"
    if isinstance(value, np.ndarray) or is_a(value, "keras", "Variable") or is_a(value, "jax", "Array"):
        return "numpy"
    return "tensorflow" if is_a(value, "tensorflow", "Tensor", "Variable") else ""


def value_of(tensor: Any) -> Any:
    """What a variable holds, without a copy."""
    if is_a(tensor, "keras", "Variable"):
        tensor = tensor.value
    return tensor.read_value() if is_a(tensor, "tensorflow", "Variable") else tensor


def dtype_of(tensor: Any) -> str:
    """Raises FormatError for a tensor that is not just an array of numbers."""
    if is_a(tensor, "tensorflow", "Tensor"):
        return dtype_name(np.dtype(tensor.dtype.as_numpy_dtype))
    if isinstance(tensor, np.ma.MaskedArray):
        raise FormatError("it is a masked array")
    if not is_a(tensor, "torch", "Tensor"):
        return dtype_name(np.dtype(tensor.dtype))
    import torch

    for part in [local for local, _ in shards(tensor)] if is_sharded(tensor) else [tensor]:
        if part.is_meta or torch.nn.parameter.is_lazy(part):
            raise FormatError("it has no values yet")
        if part.layout != torch.strided or part.is_nested or hasattr(part, "__tensor_flatten__"):
            raise FormatError("it is not a dense tensor")
    return _torch_dtype(tensor.dtype)


@functools.cache
def _torch_dtype(dtype: object) -> str:
    return dtype_name(numpy_dtype(str(dtype).removeprefix("torch.")))


def identity(tensor: Any) -> Hashable:
    """A key for a tensor's memory, which is equal for tied weights."""
    if isinstance(tensor, np.ndarray) and tensor.size:
        return tensor.ctypes.data, tensor.dtype, tensor.shape, tensor.strides
    if kind_of(tensor) != "torch":
        return id(tensor)
    if is_sharded(tensor):
        return tuple(identity(local) for local, _ in shards(tensor)) or object()
    if tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return object()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def span(tensor: Any) -> tuple[int, int]:
    """The addresses that its elements lie between, where they are known."""
    if isinstance(tensor, np.ndarray) and tensor.size:
        start, size, strides = tensor.ctypes.data, tensor.itemsize, tensor.strides
    elif is_a(tensor, "torch", "Tensor") and not is_sharded(tensor) and tensor.numel():
        start, size = tensor.data_ptr(), tensor.element_size()
        strides = tuple(size * stride for stride in tensor.stride())
    else:
        return 0, 0
    reaches = [(count - 1) * stride for count, stride in zip(tensor.shape, strides, strict=True)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + size


def describe(name: str, tensor: Any) -> Array:
    """The tensor as an Array, which reads nothing until it is opened."""
    return Array(name, dtype_of(tensor), tuple(tensor.shape), functools.partial(_open, tensor))


def borrow(name: str, tensor: Any) -> Array:
    """The tensor as an Array, without a copy. The tensor must not change until they are stored."""
    if getattr(tensor, "is_cuda", False):  # other threads read it, and they are not on the caller's stream
        synchronize(tensor.device)
    return describe(name, tensor)


def borrow_all(found: Sequence[Any]) -> list[Array]:
    return [borrow("", tensor) for tensor in found]


def check_fit(tensor: Any, stored: object, path: str) -> StoredTensor:
    """`stored`, if it can be loaded into `tensor`."""
    if not isinstance(stored, StoredTensor):
        raise UsageError(f"{path!r} is a tensor here, and not a dense one in the checkpoint")
    is_open_shaped = is_a(tensor, "tensorflow", "Variable") and tensor.shape.is_compatible_with(stored.shape)
    if not is_open_shaped and tuple(tensor.shape) != stored.shape:
        raise UsageError(f"{path!r} has the shape {tuple(tensor.shape)} here, and {stored.shape} in the checkpoint")
    try:
        ours = dtype_of(value_of(tensor))
    except FormatError as error:
        raise UsageError(f"cannot load into {path!r}: {error}") from None
    if is_writable(tensor) and _is_expanded(tensor):
        raise UsageError(f"cannot load into {path!r}: it is expanded, so its elements share memory; copy it")
    is_same_kind = any(word in ours and word in stored.dtype for word in ("float", "complex"))
    if not (is_same_kind or np.can_cast(numpy_dtype(stored.dtype), numpy_dtype(ours))):
        raise UsageError(f"{path!r} is {ours} here, and {stored.dtype} in the checkpoint")
    return stored


def is_writable(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return tensor.flags.writeable
    return is_variable(tensor) or is_a(tensor, "torch", "Tensor")


def fill(tensor: Any, stored: StoredTensor, fetch: TensorFetch) -> None:
    """Has `fetch` load a writable tensor in place."""
    dtype = dtype_of(value_of(tensor))
    if is_variable(tensor):
        fetch.then(stored, lambda values: tensor.assign(values.astype(numpy_dtype(dtype), copy=False)))
    elif isinstance(tensor, np.ndarray):
        if tensor.flags.c_contiguous and tensor.dtype == numpy_dtype(stored.dtype):
            fetch.into(stored, np.asarray(tensor))
        else:
            fetch.then(stored, lambda values: np.copyto(tensor, values, casting="unsafe"))
    elif is_sharded(tensor):
        for local, corner in shards(tensor):
            _fill_shard(local, corner, stored, fetch)
    elif tensor.is_cpu and tensor.is_contiguous() and dtype == stored.dtype and not tensor.is_complex():
        fetch.into(stored, torch_bytes(tensor).numpy())
    else:
        fetch.then(stored, lambda values: tensor.detach().copy_(_to_torch(values)))


def make(stored: StoredTensor, fetch: TensorFetch, like: Any = None) -> Callable[[], Any]:
    """A new tensor, to be asked for once `fetch` has run. It is placed as a torch tensor `like` of its shape is."""
    if is_a(like, "torch", "Tensor") and tuple(like.shape) == stored.shape:
        import torch

        tensor = torch.empty_like(like, dtype=getattr(torch, stored.dtype), layout=torch.strided)
        fill(tensor, stored, fetch)
        return lambda: tensor
    values, kind = fetch.array(stored), kind_of(like) or stored.kind
    return functools.cache(lambda: _CONVERTERS[kind](values))


def as_torch(tensor: Any) -> Any:
    """A copy of another framework's tensor. A dtype that safetensors lacks becomes bytes, as it does there."""
    values = np.array(tensor, numpy_dtype(dtype_of(tensor)), order="C")
    return _to_torch(raw_bytes(values) if is_kept_as_bytes(dtype_of(tensor)) else values)


def is_kept_as_bytes(dtype: str) -> bool:
    """Whether safetensors lacks the dtype."""
    return dtype.startswith(("S", "U", "complex128", "float4", "float6_")) or dtype.lstrip("u") in ("int2", "int4")


def _is_expanded(tensor: Any) -> bool:
    if is_variable(tensor) or is_sharded(tensor) or 0 in tensor.shape:
        return False
    strides = tensor.strides if isinstance(tensor, np.ndarray) else tensor.stride()
    return any(count > 1 and not stride for count, stride in zip(tensor.shape, strides, strict=True))


def _fill_shard(local: Any, corner: Sequence[int], stored: StoredTensor, fetch: TensorFetch) -> None:
    """Reads the rows that this rank's part lies in."""
    box = [slice(start, start + size) for start, size in zip(corner, local.shape, strict=True)]
    rows = stored.rows(box[0].start, box[0].stop) if box else stored
    if rows.shape == tuple(local.shape):
        fill(local, rows, fetch)
    else:
        fetch.then(rows, lambda values: local.copy_(_to_torch(values)[(slice(None), *box[1:])]))


@dataclass(frozen=True)
class _Memory:
    size: int
    fetch: Callable[[slice], NDArray[np.uint8]]

    def read(self, offset: int, length: int) -> bytes:
        return self.fetch(slice(offset, offset + length)).tobytes()


def _open(tensor: Any) -> Source:
    if is_a(tensor, "torch", "Tensor"):
        flat = torch_bytes(tensor)
        return _Memory(flat.numel(), lambda window: flat[window].cpu().numpy())
    values = raw_bytes(np.ascontiguousarray(np.asarray(tensor), numpy_dtype(dtype_of(tensor))))
    return _Memory(values.size, lambda window: values[window])


def torch_bytes(tensor: Any) -> Any:
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _to_torch(values: NDArray[Any]) -> Any:
    import torch

    dtype = getattr(torch, values.dtype.name)
    if not values.size:
        return torch.empty(values.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(raw_bytes(values)).view(dtype).reshape(values.shape)


def _to_tensorflow(values: NDArray[Any]) -> Any:
    import tensorflow

    return tensorflow.convert_to_tensor(values)


def synchronize(device: Any) -> None:
    import torch

    torch.cuda.current_stream(device).synchronize()


_CONVERTERS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "numpy": lambda values: values,
    "scalar": lambda values: values[()],
    "torch": _to_torch,
    "tensorflow": _to_tensorflow,
}
