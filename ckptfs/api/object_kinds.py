"""Each kind of live object: what its state is, and how a saved state goes back into it."""

import random
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from ckptfs.adapters.tensorflow.dense_tables import BUCKETS
from ckptfs.api.state import tensors, tracked_objects
from ckptfs.api.state.encoding import ORIGIN, Sparse, Strings
from ckptfs.api.state.frameworks import is_a, is_hash_table, is_keras_optimizer, is_variable
from ckptfs.api.state.load_plan import Finish, LoadPlan, collect, missing, origin, require_mapping
from ckptfs.api.state.tensor_fetch import StoredTensor
from ckptfs.api.tensorflow import hash_tables
from ckptfs.errors import UsageError

_Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
_PROTOCOLS = (("state_dict", "load_state_dict"), ("save", "restore"))


def is_model(value: Any) -> bool:
    return is_a(value, "keras", "layers.Layer") or is_a(value, "torch", "nn.Module") or _is_tracked(value)


def state_of(value: Any, objects: Mapping[str, Any]) -> Any:
    """The state of a live object, which may hold further ones. NotImplemented for any other value."""
    # Keras comes first: its layers are also modules of its backend.
    if is_a(value, "keras", "layers.Layer", "optimizers.Optimizer"):
        from ckptfs.api.keras import models, optimizers

        return models.model_state(value) if is_model(value) else optimizers.optimizer_state(value, objects)
    if is_a(value, "torch", "nn.Module", "optim.Optimizer"):
        from ckptfs.api.torch import modules

        return modules.module_state(value) if is_model(value) else modules.optimizer_state(value, objects)
    if is_hash_table(value):
        import tensorflow

        return dict(zip(("keys", "values"), map(tensorflow.convert_to_tensor, _entries(value)), strict=True))
    if _is_tracked(value):
        return tracked_objects.members(value)
    accessors = state_accessors(value)
    return accessors[0]() if accessors else NotImplemented


def is_mutable(value: Any) -> bool:
    """Whether a load can change `value` itself."""
    is_container = isinstance(value, MutableMapping | list | deque | set)
    is_holder = isinstance(value, tuple) and bool(value) and all(map(is_mutable, value))
    return is_container or is_holder or tensors.is_writable(value) or _is_live(value)


def restore(live: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    """Plans to load `saved` into `live`, or in place of it where it cannot be changed."""
    if tensors.kind_of(live):
        return _restore_tensor(live, saved, path, loading)
    if (is_a(live, "keras", "layers.Layer") or _is_tracked(live)) and _is_bundle(saved):
        from ckptfs.api.tensorflow import graph_matching

        planned = _restore_members(live, *graph_matching.from_bundle(live, saved, path), path, loading)
        return _then(planned, graph_matching.refresh_normalizations, live)
    if is_a(live, "keras", "layers.Layer", "optimizers.Optimizer"):
        from ckptfs.api.keras import models, optimizers

        plan = models.restore_model if is_model(live) else optimizers.restore_optimizer
        return plan(live, saved, path, loading)
    if is_a(live, "torch", "nn.Module", "optim.Optimizer"):
        from ckptfs.api.torch import modules

        plan_torch = modules.restore_module if is_model(live) else modules.restore_optimizer
        return plan_torch(live, saved, path, loading)
    if is_hash_table(live):
        return _restore_hash_table(live, saved, path, loading)
    if _is_tracked(live):
        return _restore_members(live, state_of(live, {}), require_mapping(saved, path, "a tf.Module"), path, loading)
    if accessors := state_accessors(live):
        present = accessors[0]()
        _check_state(present, saved, path)
        return _then(loading.rebuild(saved, path, present), accessors[1], live)
    is_bound = path in loading.objects or _holds_state(live)  # the caller would not see a replacement
    if isinstance(live, Mapping) and (is_bound or (isinstance(live, MutableMapping) and isinstance(saved, Mapping))):
        return _restore_mapping(live, require_mapping(saved, path, "a dict"), path, loading)
    if isinstance(live, list | tuple | deque | set) and (is_bound or isinstance(live, type(saved))):
        return _restore_sequence(live, saved, path, loading)
    return loading.rebuild(saved, path, live)


def unflattened(live: Any, saved: Any) -> Any:
    """`saved` with the lists and integer keys that `live` has: torch.distributed.checkpoint makes both into text."""
    if not isinstance(saved, dict) or is_model(live):
        return saved
    present = accessors[0]() if (accessors := state_accessors(live)) else live
    is_numbered = all(isinstance(key, str) and key.removeprefix("-").isdecimal() for key in saved)
    if isinstance(present, list | tuple) and is_numbered:
        own = dict(enumerate(present))
        return [unflattened(own.get(int(key)), saved[key]) for key in sorted(saved, key=int)]
    if not isinstance(present, Mapping):
        return saved
    if is_numbered and any(type(key) is int for key in present):
        saved = {int(key): value for key, value in saved.items()}
    return {key: unflattened(present.get(key), value) for key, value in saved.items()}


def _restore_tensor(live: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    saved = _with_exact_strings(saved, loading)
    if isinstance(saved, Strings) and is_variable(live):
        return _then(loading.rebuild(saved, path), live.assign, live)
    if isinstance(saved, Sparse) and getattr(live, "is_sparse", False):
        return _then(loading.rebuild(saved, path), live.copy_, live)
    if isinstance(saved, Strings) or isinstance(live, np.generic):
        return loading.rebuild(saved, path)
    if not tensors.is_writable(live):
        return loading.rebuild(tensors.check_fit(live, saved, path), path, live)
    loading.fill(live, saved, path)
    return lambda: live


def _restore_mapping(live: Mapping[Any, Any], saved: Mapping[Any, Any], path: str, loading: LoadPlan) -> Finish:
    if lacking := [f"{path}.{key}" for key, value in live.items() if key not in saved and _holds_state(value)]:
        raise missing(lacking)
    planned = {key: restore(live.get(key), saved[key], f"{path}.{key}", loading) for key in saved if key != ORIGIN}

    def finish() -> Any:
        restored = live if isinstance(live, MutableMapping) else dict(live)
        for key, value in planned.items():
            restored[key] = value()
        return restored

    return finish


def _restore_sequence(live: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    if not isinstance(saved, set | frozenset if isinstance(live, set) else list | tuple | deque):
        raise UsageError(f"{path!r} is a {type(live).__name__} here, and something else in the checkpoint")
    # What a buffer holds now has nothing to do with what it held, so its arrays are not loaded in place.
    is_buffer = isinstance(live, deque | set)
    present = {at: it for at, it in enumerate(live) if not is_buffer or _is_live(it)}
    if lacking := [f"{path}.{at}" for at, it in present.items() if at >= len(saved) and _holds_state(it)]:
        raise missing(lacking)
    planned = [restore(present.get(at), it, f"{path}.{at}", loading) for at, it in enumerate(saved)]

    def finish() -> Any:
        items = [value() for value in planned]
        if isinstance(live, tuple):
            return collect(items, saved, live)
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(items)
        return live

    return finish


def _restore_members(
    live: Any, members: Mapping[str, Any], saved: Mapping[str, Any], path: str, loading: LoadPlan
) -> Finish:
    covered = {id(member) for name, member in members.items() if name in saved}  # under any of its names
    if lacking := [f"{path}.{name}" for name, member in members.items() if id(member) not in covered]:
        raise missing(lacking)
    if saved and not members:
        raise UsageError(f"{path!r} has no variables yet: call it on some data first")
    planned = [restore(it, saved[name], f"{path}.{name}", loading) for name, it in members.items() if name in saved]
    return _then(lambda: [finish() for finish in planned], lambda _: None, live)


def _restore_hash_table(live: Any, saved: Any, path: str, loading: LoadPlan) -> Finish:
    prefix = BUCKETS if isinstance(saved, Mapping) and f"{BUCKETS}keys" in saved else ""
    saved = require_mapping(saved, path, "a hash table", f"{prefix}keys", f"{prefix}values")
    keys, rows = (_with_exact_strings(saved[prefix + column], loading) for column in ("keys", "values"))
    keys = (
        loading.fetch.now(keys) if isinstance(keys, StoredTensor) else np.array(getattr(keys, "values", None), object)
    )
    kind = (rows.dtype, rows.shape[1:]) if isinstance(rows, StoredTensor) else hash_tables.STRINGS
    (hash_tables.check_buckets if prefix else hash_tables.check_fit)(live, keys, kind, path)
    put = hash_tables.set_buckets if prefix else hash_tables.replace
    return _then(loading.rebuild(rows, path), lambda found: put(live, keys, np.asarray(found)), live)


def _with_exact_strings(saved: Any, loading: LoadPlan) -> Any:
    """Cuts zero-padded strings to their saved lengths, since a binary key may end in zeros of its own."""
    if not (isinstance(saved, StoredTensor) and saved.lengths):
        return saved
    texts, lengths = (loading.fetch.now(each).reshape(-1).tolist() for each in (saved, saved.lengths))
    exact = [text.ljust(length, b"\0") for text, length in zip(texts, lengths, strict=True)]
    return Strings(np.array(exact, object).reshape(saved.shape).tolist())


def _entries(table: Any) -> list[Any]:
    import tensorflow

    return [
        tensorflow.constant(it, tensorflow.string) if it.dtype == object else it for it in hash_tables.export(table)
    ]


def _check_state(present: Any, saved: Any, path: str) -> None:
    """Checks a saved state against the object's present one. The first axis may differ, as a buffer's does."""
    if isinstance(present, Mapping):
        saved = require_mapping(saved, path, "a state dict")
        if lacking := [f"{path}.{key}" for key, it in present.items() if key not in saved and tensors.kind_of(it)]:
            raise missing(lacking)
        for key in (key for key in present if isinstance(saved.get(key), StoredTensor | Mapping)):
            _check_state(present[key], saved[key], f"{path}.{key}")
    elif tensors.kind_of(present) and isinstance(saved, StoredTensor):
        shape = tuple(present.shape)
        if 0 not in shape + saved.shape and shape[1:] != saved.shape[1:]:
            tensors.check_fit(present, saved, path)


def _then(value: Finish, use: Callable[[Any], object], result: Any) -> Finish:
    def finish() -> Any:
        use(value())
        return result

    return finish


def state_accessors(value: Any) -> _Accessors | None:
    if isinstance(value, random.Random) or value is random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, np.random.RandomState) or value is np.random or is_a(value, "torch", "Generator"):
        return value.get_state, value.set_state
    if is_a(value, "tensorflow", "train.experimental.PythonState"):
        return value.serialize, value.deserialize
    for getter, setter in _PROTOCOLS:
        if callable(getattr(value, getter, None)) and callable(getattr(value, setter, None)):
            return None if isinstance(value, type) else (getattr(value, getter), getattr(value, setter))
    return None


def _is_tracked(value: Any) -> bool:
    """Whether TensorFlow tracks its state. A Checkpoint has `save` and `restore` too, but they take paths."""
    if is_a(value, "tensorflow", "train.Checkpoint", "random.Generator"):
        return True
    return is_a(value, "tensorflow", "Module") and not state_accessors(value)


def _is_bundle(saved: Any) -> bool:
    return isinstance(saved, Mapping) and origin(saved).get("framework") == "tensorflow"


def _is_live(value: Any) -> bool:
    return is_model(value) or is_keras_optimizer(value) or is_hash_table(value) or bool(state_accessors(value))


def _holds_state(value: Any) -> bool:
    if tensors.kind_of(value) or _is_live(value):
        return not isinstance(value, np.generic)
    if isinstance(value, Mapping):
        return any(map(_holds_state, value.values()))
    return isinstance(value, list | tuple | deque) and any(map(_holds_state, value))
