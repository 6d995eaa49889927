"""Names the variables of a Keras 3 weights file.

The file mirrors the model's objects. Each is a group, called by its attribute or, in a list, by its class and number.
Its own variables are `vars/0`, `vars/1` and so on, and in all but early versions `vars` also carries the object's name.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptfs.adapters.containers.hdf5.contents import Hdf5Contents
from ckptfs.adapters.keras.builtin_layers import (
    ATTENTION,
    CELLS,
    COMPOSITES,
    class_of_default_name,
    snake_case,
    variable_names,
)
from ckptfs.adapters.keras.layer_specs import KerasLayer, LayerSpec, Variable, assemble
from ckptfs.adapters.layout import MODEL, OPTIMIZER, Layout, Tensor
from ckptfs.adapters.optimizers import KERAS_NAME, is_optimizer

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_METRIC_LISTS = ("metrics", "_metrics", "_compile_metrics", "compiled_metrics", "_loss_tracker")
# The order in which these layers make their parts. The file has them by alphabet.
_PART_ORDER = ("forward_layer", "backward_layer", "query_dense", "key_dense", "value_dense", "output_dense")


@dataclass
class _SavedObject:
    name: str | None = None  # None for a list, and empty for an object whose name was not saved
    tensors: dict[str, Tensor] = field(default_factory=dict)
    children: dict[str, "_SavedObject"] = field(default_factory=dict)


def with_slashes(contents: Hdf5Contents) -> Hdf5Contents:
    """Undo the backslashes with which Keras joined its paths on Windows, in the versions that saved no names."""
    groups = {path.replace("\\", "/"): found for path, found in contents.groups.items()}
    has_names = any("name" in found for found in groups.values())
    if has_names or len(groups) < len(contents.groups) or groups.keys() == contents.groups.keys():
        return contents
    tensors = []
    for tensor in contents.tensors:
        path, slash, key = tensor.name.rpartition("/")
        tensors.append(replace(tensor, name=path.replace("\\", "/") + slash + key))
    return Hdf5Contents(tensors, groups)


def object_names(contents: Hdf5Contents) -> dict[str, str]:
    """The name on each `vars` group, by its path. Empty for a file that is not laid out as Keras' are."""
    names = {path: "".join(found.get("name", ())) for path, found in contents.groups.items() if _last(path) == "vars"}
    places = [tensor.name.rpartition("/") for tensor in contents.tensors]
    marked = any(names.values()) or all(key.isdecimal() for _, _, key in places)
    return names if marked and all(owner in names for owner, _, _ in places) else {}


def describe(tensors: Sequence[Tensor], names: Mapping[str, str], model: LayerSpec) -> Layout:
    root = _SavedObject()

    def owner(path: str) -> _SavedObject:
        node = root
        for step in path.split("/")[:-1]:
            node = node.children.setdefault(step, _SavedObject())
        return node

    for path, name in names.items():
        owner(path).name = name
    for tensor in tensors:
        path, _, key = tensor.name.rpartition("/")
        owner(path).tensors[key] = tensor
    layers = list(_layers(root, model, (), (), MODEL))
    others = [variable for group, layer in layers if group != MODEL for variable in layer.variables]
    # A subclassed model is saved in the order of its attributes' names, which says nothing of the order of use.
    ordered = all(steps[0] in _LAYER_LISTS or _group(node, steps, MODEL) != MODEL for steps, node in _objects(root, ()))
    layout = assemble((layer for group, layer in layers if group == MODEL), others, ordered)
    return replace(layout, detail=layout.detail | {"names": dict(names)})  # to name the tensors of other shards


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _layers(
    node: _SavedObject, spec: LayerSpec, label: tuple[str, ...], path: tuple[str, ...], group: str
) -> Iterator[tuple[str, KerasLayer]]:
    """The layers at and below `node`, each with its group. A recurrent or attention layer includes its parts."""
    variables = _variables(node, spec, label, group)
    whole = not spec.custom and spec.kind in COMPOSITES
    children = list(_children(node, spec))
    if whole:
        rank = {part: number for number, part in enumerate(_PART_ORDER)}
        children.sort(key=lambda child: rank.get(child[0][-1].lstrip("_"), len(rank)))
    below: list[tuple[str, KerasLayer]] = []
    for steps, child, child_spec in children:
        name = child.name or (child_spec.name if len(steps) > 1 else "") or ".".join(steps)
        is_cell = steps == ("cell",) and child_spec.kind in CELLS.values() and not variables
        below += _layers(
            child, child_spec, label if is_cell else (*label, name), path + steps, _group(child, path + steps, group)
        )
    if whole:
        variables += [variable for _, layer in below for variable in layer.variables]
        below = []
    if variables or (label and not below):
        yield group, KerasLayer(".".join(label), spec, variables)
    yield from below


def _children(node: _SavedObject, spec: LayerSpec) -> Iterator[tuple[tuple[str, ...], _SavedObject, LayerSpec]]:
    """The objects that `node` holds, directly or in lists, with the steps that lead to each."""
    counts: Counter[str] = Counter()
    configured = {}
    for layer in spec.layers():
        stem = snake_case(layer.kind)
        configured[f"{stem}_{counts[stem]}" if counts[stem] else stem] = layer
        counts[stem] += 1
    for steps, child in _objects(node, ()):
        if len(steps) == 1:
            yield steps, child, _attribute_spec(spec, steps[0], child)
            continue
        known = configured.get(steps[1]) if len(steps) == 2 and steps[0] in _LAYER_LISTS else None
        yield (
            steps,
            child,
            known if known and child.name in ("", known.name) else LayerSpec(class_of_default_name(steps[-1])),
        )


def _objects(node: _SavedObject, steps: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], _SavedObject]]:
    for step, child in node.children.items():
        if child.name is None:
            yield from _objects(child, (*steps, step))
        else:
            yield (*steps, step), child


def _attribute_spec(parent: LayerSpec, attribute: str, node: _SavedObject) -> LayerSpec:
    if not parent.custom:
        if attribute == "cell" and parent.kind in CELLS:
            return LayerSpec(CELLS[parent.kind])
        if parent.kind in ATTENTION and attribute.lstrip("_") in _PART_ORDER:
            return LayerSpec("EinsumDense")
        if parent.kind in ("Bidirectional", "TimeDistributed", "RNN"):
            inner = parent.inner(attribute)
            if inner.kind or (attribute.endswith("ward_layer") and (inner := parent.inner("layer")).kind):
                return inner
    # Only a default name tells the class here, and people also call a Dense layer "embedding".
    name = (node.name or "").removeprefix("forward_").removeprefix("backward_")
    kind = class_of_default_name(name) if name != "embedding" else ""
    cell = node.children.get("cell")
    if cell and not kind:
        kind = next((layer for layer, own in CELLS.items() if own == class_of_default_name(cell.name or "")), "")
        kind = "" if kind.startswith("Conv") else kind
    return LayerSpec(kind)


def _group(node: _SavedObject, path: tuple[str, ...], inherited: str) -> str:
    if inherited != MODEL:
        return inherited
    if path[0] in _METRIC_LISTS:
        return "metrics"
    called_so = is_optimizer(path[-1]) or KERAS_NAME.fullmatch(node.name or "")
    return OPTIMIZER if path == ("optimizer",) or (called_so and _counts_steps(node)) else MODEL


def _counts_steps(node: _SavedObject) -> bool:
    first = node.tensors.get("0")
    return first is not None and not first.shape and "int" in first.dtype


def _variables(node: _SavedObject, spec: LayerSpec, label: tuple[str, ...], group: str) -> list[Variable]:
    keys = [str(number) for number in range(len(node.tensors))]
    names: Sequence[str] = [""] * len(keys)
    if node.tensors.keys() != set(keys):
        keys = list(node.tensors)
    elif group == MODEL:
        names = variable_names(spec, [node.tensors[key] for key in keys])
    elif group == OPTIMIZER and _counts_steps(node):
        names = ["iteration", *names[1:]]
    return [
        Variable(group, ".".join((*label, name or key)), node.tensors[key])
        for key, name in zip(keys, names, strict=True)
    ]
