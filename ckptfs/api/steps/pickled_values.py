"""Rebuilds the value that torch.save was given, as far as that can be done without running its pickle."""

from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptfs.adapters.containers import unpickle, zip_reader
from ckptfs.adapters.containers.unpickle import Global, LongBytes, Record
from ckptfs.adapters.layout import Layout, Source, Tensor
from ckptfs.adapters.torch.pickled_tensors import Compound, Embedded, TensorView, numpy_scalar, tensor_of
from ckptfs.adapters.torch.training_state import name_tensors
from ckptfs.api.state.encoding import Sparse, Unreadable
from ckptfs.api.state.tensor_fetch import StoredTensor

_MAX_KEY_PARTS = 100
_LEGACY_PICKLES = 4  # three short ones come before the object
# Our own means to make each built-in value that a pickle writes as a call, from arguments that are converted already.
_MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": {}.copy,
    "collections.Counter": lambda counts: Counter(counts) if type(counts) is dict else Unreadable("a Counter"),
    "collections.deque": deque,
    "torch.Size": tuple,
    "builtins.set": lambda items: set(items) if all(map(_is_hashable, items)) else Unreadable("a set of objects"),
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    unpickle.ENCODE.name: lambda text, _: text.encode("latin-1"),
    unpickle.KEY.name: lambda key: key,
}


def read(source: Source, layout: Layout, store: Callable[[Tensor], StoredTensor]) -> Any:
    """Each tensor of `layout` becomes a Stored, and what only its class could make an Unreadable."""
    pickle = _pickle(source)
    leaves = [
        it.leaf for it in name_tensors(pickle.value, pickle.operations) if isinstance(it.leaf, TensorView | Embedded)
    ]
    stored: dict[object, StoredTensor] = dict(zip(leaves, map(store, layout.tensors), strict=False))
    done: dict[int, Any] = {}

    def value_of(value: Any) -> Any:
        if not isinstance(value, Record | dict | list | tuple | Global | LongBytes):
            return value
        if id(value) not in done:
            done[id(value)] = Unreadable("a value that holds itself")
            done[id(value)] = convert(value)
        return done[id(value)]

    def convert(value: Any) -> Any:
        if (entries := unpickle.as_dict(value)) is not None:
            if all(map(_is_hashable, keys := [value_of(key) for key in entries])):
                return dict(zip(keys, map(value_of, entries.values()), strict=True))
            return Unreadable("a dict whose keys are not plain values")
        if isinstance(value, list | tuple):
            return type(value)(map(value_of, value))
        if not isinstance(value, Record):
            return Unreadable(f"the class {value.name}" if isinstance(value, Global) else "a long byte string")
        if isinstance(leaf := tensor_of(value), Compound):
            if leaf.components.keys() == {"indices", "values", "size"}:
                indices, values, size, *coalesced = map(value_of, value.args[1])
                return Sparse(indices, values, size, coalesced == [True])
            if "" in leaf.components:
                return value_of(leaf.components[""])
            return Unreadable("a quantized, nested or compressed sparse tensor")
        if leaf in stored:
            return stored[leaf] if isinstance(leaf, TensorView) else StoredTensor(stored[leaf].array)
        if (number := numpy_scalar(value)) is not None:
            return number
        if make := _MAKERS.get(value.kind.replace("__builtin__.", "builtins.")):
            with suppress(TypeError, ValueError, AttributeError, OverflowError):
                made = make(*map(value_of, value.args))
                if value.contents:
                    made.extend(map(value_of, value.contents))
                return made
        return Unreadable(f"an object of the class {value.kind or 'of another object'}")

    return value_of(pickle.value)


def _is_hashable(value: Any) -> bool:
    """Whether it is built in, and quick to hash: a pickle of a few bytes can nest shared tuples without end."""
    waiting, budget = [value], _MAX_KEY_PARTS
    while waiting and budget >= 0:
        if isinstance(part := waiting.pop(), tuple):
            budget -= len(part)
            waiting += part
        elif not isinstance(part, str | bytes | int | float | None):
            return False
    return budget >= 0


def _pickle(source: Source) -> unpickle.Pickle:
    if zip_reader.first_name(source) is None:
        pickle = unpickle.Pickle()
        for _ in range(_LEGACY_PICKLES):
            pickle = unpickle.load(source, pickle.end)
        return pickle
    entry = next(entry for entry in zip_reader.members(source, "/data.pkl") if entry.name.count("/") == 1)
    return unpickle.load(zip_reader.open_member(source, entry))
