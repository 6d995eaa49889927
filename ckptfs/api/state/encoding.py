"""An object's state as JSON and named tensors, and back.

JSON's own values stand for themselves. Any other is an object whose first key says what it is: `{"tuple": [1, 2]}`.
"""

import base64
import math
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckptfs.adapters.layout import MAX_NESTING, MAX_TENSORS, Array
from ckptfs.adapters.metadata import storable
from ckptfs.adapters.sources import BytesSource
from ckptfs.api.state import tensors
from ckptfs.api.state.frameworks import is_a, is_sharded
from ckptfs.api.state.tensor_fetch import StoredTensor
from ckptfs.catalog.escapes import free_name
from ckptfs.errors import FormatError, UsageError

# The key under which a model's state says which framework it is of, and what else that needs.
ORIGIN = "__origin__"

_TENSORS = ("torch", "numpy", "scalar", "tensorflow")
_MAPPINGS: dict[str, type[Any]] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, type[Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class Sparse:
    """A torch tensor in COO form."""

    indices: Any
    values: Any
    size: Any
    coalesced: Any


@dataclass(frozen=True)
class Unreadable:
    """What only running a pickle could make. It is an error if somebody needs it."""

    what: str


@dataclass
class Encoder:
    """Takes one object apart. `state_of` gives the state of a live object, and NotImplemented for any other value."""

    name: str
    state_of: Callable[[Any], Any]
    tensors: dict[str, Any] = field(default_factory=dict)  # tied weights are one object
    shared: set[str] = field(default_factory=set)  # those that ranks may hold together
    holders: list[Any] = field(default_factory=list)  # torch's modules and optimizers
    _first: dict[Hashable, str] = field(default_factory=dict)

    def encode(self, value: Any, path: tuple[Any, ...] = (), shared: bool = False) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if len(path) > MAX_NESTING:
            raise self._refusal(path[:8], f"it holds itself, or is nested more than {MAX_NESTING} deep")
        if tensors.kind_of(value):
            return self._tensor(value, path, shared)
        if (state := self.state_of(value)) is not NotImplemented:
            if is_a(value, "torch", "nn.Module", "optim.Optimizer"):
                self.holders.append(value)
                shared = True
            return self.encode(state, path, shared)
        if isinstance(value, Mapping):
            tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
            pairs = [[self._key(key, path), self.encode(each, (*path, key), shared)] for key, each in value.items()]
            return {tag: dict(pairs) if all(type(key) is str for key in value) else pairs}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"namedtuple": self.encode(value._asdict(), path, shared)["dict"], "name": type(value).__name__}
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(each, (*path, index), shared) for index, each in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": items, "maxlen": value.maxlen}
            return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
        if type(value) is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if type(value) is complex:
            return {"complex": repr(value)}
        if is_a(value, "torch", "dtype", "device"):
            return {f"torch.{type(value).__name__}": str(value).removeprefix("torch.")}
        raise self._refusal(path, f"its class, {type(value).__name__}, is not one that can be stored there")

    def _key(self, key: Any, path: tuple[Any, ...]) -> Any:
        key = key.item() if isinstance(key, np.generic) else key
        before = len(self.tensors)
        encoded = self.encode(key, (*path, key))
        if len(self.tensors) > before or self.state_of(key) is not NotImplemented:
            raise self._refusal(path, f"one of its keys is a {type(key).__name__}")
        return encoded

    def _tensor(self, value: Any, path: tuple[Any, ...], shared: bool) -> Any:
        kind = tensors.kind_of(value)
        if kind == "torch" and not is_sharded(value) and value.is_sparse:
            parts = value._indices(), value._values(), tuple(value.shape), value.is_coalesced()
            return {"sparse": self.encode(vars(Sparse(*parts)), path, shared)["dict"]}
        tensor = tensors.value_of(value)
        if kind == "tensorflow" and tensor.dtype.name == "string":
            return {"strings": self.encode(np.asarray(tensor.numpy(), object).tolist(), path)}
        try:
            dtype = tensors.dtype_of(tensor)
        except FormatError as error:
            raise self._refusal(path, str(error)) from None
        if len(self.tensors) >= MAX_TENSORS:
            raise self._refusal((), f"it has more than {MAX_TENSORS:,} tensors")
        wanted = storable(".".join(map(str, path))) or "value"
        name = free_name(wanted + "_" * (wanted == "__metadata__"), self.tensors)
        first = self._first.setdefault(tensors.identity(tensor), name)
        self.tensors[name] = self.tensors.get(first, tensor)
        if shared or is_sharded(tensor):
            self.shared.add(name)
        entry: dict[str, Any] = {kind: name} if first == name else {kind: name, "tied": first}
        if 0 in tuple(tensor.shape) or tensors.is_kept_as_bytes(dtype):
            entry |= {"dtype": dtype, "shape": list(tensor.shape)}
        return entry

    def _refusal(self, path: tuple[Any, ...], reason: str) -> UsageError:
        return UsageError(f"cannot save {'.'.join(map(str, (self.name, *path)))!r}: {reason}")


@dataclass(frozen=True)
class Strings:
    """A TensorFlow tensor of strings, as nested lists of bytes."""

    values: Any


def decode(tree: Any, find: Callable[[str], StoredTensor]) -> Any:
    """The state, with a StoredTensor for each tensor. Tied weights are one StoredTensor."""
    found: dict[str, StoredTensor] = {}

    def tensor(kind: str, node: dict[str, Any]) -> StoredTensor:
        name = node.get("tied", node[kind])
        if name not in found:
            if 0 in node.get("shape", ()):
                found[name] = StoredTensor(
                    Array(name, node["dtype"], tuple(node["shape"]), lambda: BytesSource(b"")), kind
                )
            else:
                found[name] = replace(_retyped(find(name), node), kind=kind)
        return found[name]

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return [value(each) for each in node] if isinstance(node, list) else node
        tag, inner = next(iter(node.items()))
        if tag in _TENSORS:
            return tensor(tag, node)
        if tag in _MAPPINGS:
            pairs = inner.items() if isinstance(inner, dict) else inner
            return _MAPPINGS[tag]({value(key): value(each) for key, each in pairs})
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](value(inner))
        match tag:
            case "namedtuple":
                return namedtuple(node["name"], inner, rename=True)(*map(value, inner.values()))
            case "deque":
                return deque(value(inner), node["maxlen"])
            case "sparse":
                return Sparse(*map(value, inner.values()))
            case "strings":
                return Strings(value(inner))
            case "float" | "complex":
                return float(inner) if tag == "float" else complex(inner)
            case "bytes":
                return base64.b64decode(inner)
            case "torch.dtype" | "torch.device":
                import torch

                return torch.device(inner) if tag == "torch.device" else _torch_dtypes(torch)[inner]
        raise FormatError(f"a value is saved as {tag[:40]!r}, which this version of ckptfs does not know")

    return value(tree)


def with_saved_dtype(stored: StoredTensor, name: str, tree: Any) -> StoredTensor:
    """The tensor `name` of an encoded object, with the dtype and shape that its file could not give it."""
    nodes = [tree]
    for node in nodes:
        if isinstance(node, dict) and "dtype" in node and name in map(node.get, _TENSORS):
            return _retyped(stored, node)
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return stored


def _retyped(stored: StoredTensor, node: dict[str, Any]) -> StoredTensor:
    array = replace(stored.array, dtype=node.get("dtype", stored.dtype), shape=tuple(node.get("shape", stored.shape)))
    return replace(stored, array=array)


def _torch_dtypes(torch: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
