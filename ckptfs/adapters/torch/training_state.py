"""Names and groups the tensors in whatever object was given to torch.save, and picks out its metadata."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from ckptfs.adapters import metadata
from ckptfs.adapters import optimizers as optimizer_names
from ckptfs.adapters.containers.unpickle import KEY, Record, as_dict, attributes
from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS, MODEL, OPTIMIZER, Tensor
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.adapters.torch.parallelism import rank_counts
from ckptfs.adapters.torch.pickled_tensors import (
    FOLDED,
    Compound,
    Embedded,
    Omitted,
    TensorView,
    embedded_scalar,
    numpy_scalar,
    tensor_of,
)
from ckptfs.errors import FormatError

ATTRIBUTES = "attributes"  # the group of a pickled module's tensors that its state dict would not have
LOCAL_SHARDS = "local_shards"  # the group of weights that are one rank's part

_MODEL_KEYS = frozenset(
    {"model", "state_dict", "model_state_dict", "model_state", "model_dict", "model_weights", "module"}
    | {"net", "network", "net_state_dict", "weights", "params"}
)
_WRAPPER_KEYS = ("app", "state", "checkpoint")
_SECTION_KEYS = ("metrics", "meta", "metadata", "train_state", "hyper_parameters")
_MODULE_KEYS = ("_parameters", "_buffers", "_modules")
_LEAVES = (TensorView, Embedded, Omitted, Tensor)
_SEARCHED = frozenset({dict, list, tuple, Record, *_LEAVES})

Leaf = TensorView | Embedded | Omitted | Tensor


class NamedTensor(NamedTuple):
    group: str
    name: str
    leaf: Leaf


class _Edge(Struct, frozen=True, gc=False):
    label: str | None  # None where the child goes by its parent's name
    node: "_TensorHolder"
    is_attribute_only: bool = False  # outside a module's state dict


class _TensorHolder(Struct, frozen=True, gc=False):
    """An object that holds tensors. Shared objects share a node, so the totals are known before any name is made."""

    value: Any
    edges: tuple[_Edge, ...] = ()
    is_tensor: bool = True
    count: int = 1
    characters: int = 0
    height: int = 0


def name_tensors(root: Any, size: int, *, partial: bool = False) -> list[NamedTensor]:
    """Every tensor under `root`, which took at most `size` steps to build. With `partial`, they are one rank's part."""
    node = _search(root, {}, iter(range(1, 8 * size + 100_000)), 0) if type(root) in _SEARCHED else None
    if node is None:
        return []
    found = [
        (
            NamedTensor(ATTRIBUTES, _dotted(label, name), leaf)
            if is_attribute
            else NamedTensor(group, label if name is None else name, leaf)
        )
        for group, label, part in _groups(node)
        for name, leaf, is_attribute in _leaves(part)
    ]
    del node
    if any(named.group == ATTRIBUTES for named in found):
        shown = {id(named.leaf) for named in found if named.group != ATTRIBUTES}
        found = [named for named in found if named.group != ATTRIBUTES or id(named.leaf) not in shown]
    if partial or _is_deepspeed_part(root, found):
        found = [named._replace(group=LOCAL_SHARDS) if named.group in ("", MODEL) else named for named in found]
    elif any(named.group for named in found):
        found = [named if named.group else named._replace(group=MODEL) for named in found]
    return list(_unique(found))


def describe(root: Any, read_scalar: Callable[[TensorView | Tensor], Any]) -> dict[str, Any]:
    """The metadata of a training state. `read_scalar` gives the value of a tensor with no axes."""

    def value_of(value: Any) -> Any:
        if type(value) is Record:
            value = tensor_of(value) or numpy_scalar(value)
        if isinstance(value, Embedded):
            return embedded_scalar(value)
        return read_scalar(value) if isinstance(value, TensorView | Tensor) and not value.shape else value

    def section(entries: dict[Any, Any]) -> dict[str, Any]:
        return metadata.scalars((key, value_of(value)) for key, value in entries.items())

    state = as_dict(root) or {}
    for key in _WRAPPER_KEYS:
        inner = as_dict(state.get(key)) or {}
        state = {**inner, **state} if _MODEL_KEYS & inner.keys() else state
    # In a bare state dict, a tensor with no axes is a weight.
    is_nested = any(as_dict(value) or _is_module(value) for value in state.values())
    values = section(state) if is_nested else metadata.scalars(state.items())
    values |= {key: found for key in _SECTION_KEYS if (found := section(as_dict(state.get(key)) or {}))}
    callbacks = [as_dict(callback) or {} for callback in (as_dict(state.get("callbacks")) or {}).values()]
    if scores := metadata.scalars((entry.get("monitor"), value_of(entry.get("current_score"))) for entry in callbacks):
        values["metrics"] = scores | (values["metrics"] if type(values.get("metrics")) is dict else {})
    # With nothing to monitor, Lightning calls its newest save the best.
    if best := metadata.base_names(entry.get("best_model_path") for entry in callbacks if entry.get("monitor")):
        values[metadata.BEST] = best
    return metadata.with_counters(values | rank_counts(state))


def _search(
    value: Any, nodes: dict[int, tuple[Any, _TensorHolder | None]], steps_left: Iterator[int], depth: int
) -> _TensorHolder | None:
    """`nodes` holds each object beside its node, so that no id is used twice. Each child uses up some `effort`."""
    if type(value) is Record and value.maker is FOLDED:
        return _TensorHolder(value.args[0])
    if type(value) in (dict, list, tuple) and not value:
        return None
    if id(value) in nodes:
        return nodes[id(value)][1]
    nodes[id(value)] = value, None  # until it is done, which ends a cycle
    tensor = tensor_of(value) if type(value) is Record else value
    node = _TensorHolder(tensor) if isinstance(tensor, _LEAVES) else None
    if node is None and not (type(value) in (list, tuple) and _SEARCHED.isdisjoint(map(type, value))):
        if depth >= MAX_NESTING:
            raise FormatError(f"is nested more than {MAX_NESTING} deep")
        edges = []
        for position, (key, child, is_attribute_only) in enumerate(_children(tensor or value)):
            if not next(steps_left, 0):
                raise FormatError("has objects that share their state too many times to be searched")
            if type(child) in _SEARCHED and (found := _search(child, nodes, steps_left, depth + 1)):
                edges.append(_Edge(None if key is ... else _label(key, position), found, is_attribute_only))
        node = _branch(value, edges, isinstance(tensor, Compound)) if edges else None
    nodes[id(value)] = value, node
    return node


def _branch(value: Any, edges: list[_Edge], is_tensor: bool) -> _TensorHolder:
    count = sum(edge.node.count for edge in edges)
    characters = sum(edge.node.characters + edge.node.count * len(edge.label or "") for edge in edges)
    height = 1 + max(edge.node.height for edge in edges)
    if count > MAX_TENSORS:
        raise too_many_tensors()
    if characters > MAX_HEADER_BYTES:
        raise FormatError(f"has more than {MAX_HEADER_BYTES >> 20} MiB of tensor names")
    if height > MAX_NESTING:
        raise FormatError(f"is nested more than {MAX_NESTING} deep")
    return _TensorHolder(value, tuple(edges), is_tensor, count, characters, height)


def _children(value: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Keys, values, and whether each is outside a module's state dict. The key `...` adds nothing to a name."""
    if isinstance(value, Compound):
        own = value.components.get("")
        has_values = type(own) is Record and "wrapper_subclass" not in own.kind
        yield from ((key or ..., child, has_values and key != "") for key, child in value.components.items())
    elif type(value) is dict:
        yield from ((key, child, False) for key, child in value.items())
        yield from ((f"key{index}", key, True) for index, key in enumerate(value) if type(key) is Record)
    elif type(value) is not Record:
        yield from ((index, child, False) for index, child in enumerate(value))
    elif _is_module(value):
        state = attributes(value)
        transient = state.get("_non_persistent_buffers_set")
        transient = transient.args[0] if type(transient) is Record and transient.args else transient
        skipped = {name for name in transient if type(name) is str} if type(transient) is list else set()
        for key in _MODULE_KEYS:
            yield from ((name, child, name in skipped) for name, child in (as_dict(state.get(key)) or {}).items())
        yield from ((key, child, True) for key, child in state.items() if key not in _MODULE_KEYS)
    else:
        entries = as_dict(value)
        yield from _children(entries if entries is not None else value.contents or ())
        if entries is None or entries is value.contents:
            yield from _children(value.args)
        if state := attributes(value):
            # Some dicts, such as the outputs of transformers, also keep each entry as an attribute.
            yield from ((key, child, False) for key, child in state.items() if key not in (entries or ()))
        else:
            yield ..., value.state, False


def _is_module(value: Any) -> bool:
    return "_modules" in attributes(value)


def _label(key: Any, position: int) -> str:
    if type(key) is str:
        return metadata.storable(key)
    parts = key.args[0] if type(key) is Record and key.maker is KEY and type(key.args[0]) is tuple else (key,)
    values = [metadata.small_scalar(part) for part in parts[:8]]
    return str(position) if None in values or len(parts) > 8 else ".".join(map(str, values))


def _dotted(prefix: str, label: str | None) -> str:
    return prefix if label is None else f"{prefix}.{label}" if prefix and label else prefix or label


def _leaves(
    node: _TensorHolder, name: str | None = None, is_attribute_only: bool = False
) -> Iterator[tuple[str | None, Leaf, bool]]:
    """The name is None for a tensor that no key leads to. An empty key is a name."""
    if not node.edges:
        yield name, node.value, is_attribute_only
    for edge in node.edges:
        label, is_attribute = (
            edge.label if name is None else _dotted(name, edge.label),
            is_attribute_only or edge.is_attribute_only,
        )
        if edge.node.edges:
            yield from _leaves(edge.node, label, is_attribute)
        else:
            yield label, edge.node.value, is_attribute


def _has_param_groups(value: Any) -> bool:
    return {"state", "param_groups"} <= (as_dict(value) or attributes(value)).keys()


def _nested(edges: Iterable[_Edge], keys: frozenset[str]) -> list[_Edge]:
    return [edge for edge in edges if edge.label in keys and not edge.node.is_tensor]


def _groups(root: _TensorHolder) -> Iterator[tuple[str, str, _TensorHolder]]:
    """For each part of the file: its group, its key, and its node."""
    is_script = type(root.value) is Record and root.value.kind.startswith("__torch__.")
    if root.is_tensor or is_script or _is_module(root.value) or _has_param_groups(root.value):
        yield OPTIMIZER if _has_param_groups(root.value) else "", "", root
        return
    edges = list(root.edges)
    for edge in () if _nested(edges, _MODEL_KEYS) else root.edges:
        if edge.label in _WRAPPER_KEYS and _nested(edge.node.edges, _MODEL_KEYS):
            edges = [*edge.node.edges, *(other for other in root.edges if other is not edge)]
            break
    models = _nested(edges, _MODEL_KEYS)
    optimizers = _nested(edges, optimizer_names.KEYS) or [edge for edge in edges if _has_param_groups(edge.node.value)]
    # A state dict can have nested values too: extra state, and the packed parameters of quantized layers.
    is_flat = not models and (
        "_metadata" in attributes(root.value)
        or all(edge.node.is_tensor for edge in edges)
        or any(edge.node.is_tensor and "." in (edge.label or "") for edge in edges)
    )
    flat = []
    for edge in edges:
        label = edge.label or ""
        if len(models) == 1 and edge is models[0]:
            yield MODEL, label, edge.node
        elif len(optimizers) == 1 and edge is optimizers[0]:
            yield OPTIMIZER, label, edge.node
        elif is_flat:
            flat.append(edge)
        else:
            yield f"{label}_" if label in ("", MODEL) else label, label, edge.node
    if flat:
        yield "", "", _TensorHolder(root.value, tuple(flat))


def _is_deepspeed_part(root: Any, found: list[NamedTensor]) -> bool:
    """Whether `module` is one rank's part: model parallelism splits it, and ZeRO stage 3 leaves placeholders."""
    state = as_dict(root) or {}
    if "module" not in state or not {"ds_version", "mp_world_size", "param_shapes"} & state.keys():
        return False
    placeholders = (named.group == MODEL and getattr(named.leaf, "shape", None) == (0,) for named in found)
    return state.get("mp_world_size") not in (None, 1) or any(placeholders)


def _unique(found: list[NamedTensor]) -> Iterator[NamedTensor]:
    """Different paths can spell one name, as {"a.b": x, "a": {"b": y}} does. The later ones get "~2", "~3"."""
    uses: dict[str, dict[str, int]] = defaultdict(dict)  # by group and name
    for group, name, _ in found:
        uses[group][name] = 0
    for named in found:
        counts, name = uses[named.group], named.name
        counts[name] += 1
        if counts[name] > 1:
            while f"{name}~{counts[name]}" in counts:
                counts[name] += 1
            named = named._replace(name=f"{name}~{counts[name]}")
        yield named
