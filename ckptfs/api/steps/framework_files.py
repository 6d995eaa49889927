"""The state of one object in a step that a framework's own call wrote."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind
from ckptfs.adapters.keras import layer_specs, sharded_weights
from ckptfs.adapters.layout import MODEL, Checkpoint, Layout, Source, Tensor
from ckptfs.adapters.mxnet import params_file
from ckptfs.adapters.sources import Slice
from ckptfs.adapters.tensorflow import index_file
from ckptfs.adapters.torch import dcp, pt_file
from ckptfs.api.state.encoding import ORIGIN, Unreadable
from ckptfs.api.state.tensor_fetch import StoredTensor, locate
from ckptfs.api.steps import object_graph, pickled_values
from ckptfs.catalog import file_names
from ckptfs.catalog.groups import Group
from ckptfs.catalog.step import Step
from ckptfs.errors import NotFound

EXTRA_STATE = "_extra_state"  # ends the name of what a torch module keeps besides its weights

_FRAMEWORKS = {layer_specs.FORMAT: "keras", params_file.FORMAT: "mxnet", index_file.FORMAT: "tensorflow"}
_SUFFIXES = ("", "_state_dict", "_state")
_STATE_DICT_DEPTH = 3  # as in {"state": {"model": {...}}}
_LIGHTNING_LISTS = {"optimizer": "optimizer_states", "scheduler": "lr_schedulers"}

Thunk = Callable[[], Any]


def state(step: Step, name: str, is_model: bool) -> Any:
    """What the step has under `name`: a key or a file of a torch checkpoint, or a group of tensors."""
    groups = step.grouping.groups
    if not (is_model and name in groups):
        for tree in _trees(step):
            if found := _member(tree, name):
                return found()
    if name in groups:
        return _weights(step, groups[name], is_model)
    holders = [group for group in groups.values() if name in group.tensors]
    if len(holders) == 1:
        return locate(step, holders[0].tensors[name])
    # TensorFlow's keywords are no groups: they start the names, unless there was only one.
    if MODEL in groups and groups[MODEL].checkpoint.format == index_file.FORMAT:
        if is_model:
            return _weights(step, groups[MODEL], is_model)
        names = ((key, each) for group in groups.values() for key, each in group.tensors.items())
        if below := {key[len(name) + 1 :]: locate(step, each) for key, each in names if key.startswith(f"{name}.")}:
            return below
    known = dict.fromkeys([*groups, *(key for tree in _trees(step) for key in tree)])
    raise NotFound(f"{step.model}/{step.name} has no {name!r}: it has {', '.join(map(repr, known)) or 'no tensors'}")


def distributed_tensors(step: Step, checkpoint: Checkpoint) -> dict[tuple[str, ...], Thunk]:
    """Each item of a torch.distributed.checkpoint, by its path."""
    prefix = checkpoint.path + "/" * bool(checkpoint.path)
    groups = (group for group in step.grouping.groups.values() if group.checkpoint.path == checkpoint.path)
    placed = {(part.file, part.offset): it for group in groups for it in group.tensors.values() for part in it.parts}
    places = sorted(placed)

    def read(shape: Any, chunks: Any) -> Any:
        for file, offset, length, _ in chunks:
            if shape is None:
                return _embedded(Slice(step.open_file(prefix + file), offset, length))
            at = bisect.bisect_left(places, (prefix + file, offset))
            if at < len(places) and places[at] < (prefix + file, offset + length):
                return locate(step, placed[places[at]], "torch")
        return Unreadable("a tensor that its files do not hold")

    items = _layout(step, f"{prefix}.metadata").detail
    return {tuple(path): functools.partial(read, shape, chunks) for path, shape, chunks in items}


def _weights(step: Step, group: Group, is_model: bool) -> dict[str, Any]:
    checkpoint = group.checkpoint
    framework = _FRAMEWORKS.get(checkpoint.format)
    kind = "torch" if is_model and not framework else "numpy"  # other models have a variable for each tensor
    found: dict[str, Any] = {name: locate(step, tensor, kind) for name, tensor in group.tensors.items()}
    if is_model and checkpoint.format == pt_file.FORMAT:
        found.update(_extra_states(step, group))
    if framework:
        found[ORIGIN] = {"framework": framework}
    if framework == "tensorflow":
        found[ORIGIN]["graph"] = functools.partial(object_graph.read, step, checkpoint)
    elif framework == "keras":
        found[ORIGIN]["detail"] = sharded_weights.detail(checkpoint, functools.partial(_layout, step))
    return found


def _extra_states(step: Step, group: Group) -> Iterator[tuple[str, Any]]:
    """The modules' extra state, from the pickled dicts that hold the group's tensors."""
    own: set[StoredTensor] = set()

    def store(tensor: Tensor) -> StoredTensor:
        stored = locate(step, tensor, "torch")
        if tensor.name in group.tensors and group.tensors[tensor.name].parts == tensor.parts:
            own.add(stored)
        return stored

    files = {part.file for tensor in group.tensors.values() for part in tensor.parts}
    level = [_torch_file(step, name, store) for name in files if _layout(step, name).format == pt_file.FORMAT]
    for _ in range(_STATE_DICT_DEPTH):
        dicts = {id(it): it for it in level if isinstance(it, dict)}.values()
        for entries in dicts:
            if any(isinstance(it, StoredTensor) and it in own and key in group.tensors for key, it in entries.items()):
                yield from ((key, it) for key, it in entries.items() if str(key).endswith(EXTRA_STATE))
        level = [it for entries in dicts for it in entries.values()]


def _trees(step: Step) -> Iterator[Mapping[Any, Thunk]]:
    """The values of torch's checkpoints by name. Files come before keys, since it takes no reading to find them."""
    checkpoints = step.grouping.checkpoints
    files = [it.path for it in checkpoints if it.format == pt_file.FORMAT and it.files == (it.path,)]
    store = functools.partial(locate, step, kind="torch")
    loaders = {name: functools.partial(_torch_file, step, name, store) for name in files}
    stems = Counter(map(file_names.stem, files))
    yield {
        file_names.stem(name): load for name, load in loaders.items() if stems[file_names.stem(name)] == 1 != len(files)
    }
    for checkpoint in checkpoints:
        if checkpoint.format == dcp.FORMAT:
            items = distributed_tensors(step, checkpoint)
            yield {path[0]: functools.partial(_subtree, items, path[0]) for path in items}
    roots = [root for load in loaders.values() if isinstance(root := load(), dict)]
    # A key that several files have, as those of several ranks do, names none of them.
    keys = Counter(key for root in roots for key in root)
    yield {key: functools.partial(root.get, key) for root in roots for key in root if keys[key] == 1}
    # A lone file is taken apart first, as a model.pt with an optimizer in it has to be.
    yield {
        file_names.stem(name): load
        for name, load in loaders.items()
        if len(files) == 1 and file_names.stem(name) != MODEL
    }


def _member(tree: Mapping[Any, Thunk], name: str) -> Thunk | None:
    for key in (name + suffix for suffix in _SUFFIXES):
        if key in tree:
            return tree[key]
    if (key := _LIGHTNING_LISTS.get(name, "")) in tree and isinstance(found := tree[key](), list) and len(found) == 1:
        return lambda: found[0]
    return None


def _subtree(items: Mapping[tuple[str, ...], Thunk], key: str) -> Any:
    tree: dict[str, Any] = {}
    for path, read in items.items():
        if path[0] == key:
            functools.reduce(lambda node, name: node.setdefault(name, {}), path[:-1], tree)[path[-1]] = read()
    return tree[key]


def _torch_file(step: Step, name: str, store: Callable[[Tensor], StoredTensor]) -> Any:
    return pickled_values.read(step.open_file(name), _layout(step, name), lambda it: store(registry.in_file(it, name)))


def _embedded(archive: Source) -> Any:
    layout = registry.inspect(archive)
    return pickled_values.read(archive, layout, lambda it: StoredTensor(bind(it, lambda _: archive), "torch"))


def _layout(step: Step, name: str) -> Layout:
    return step.reader.contents.layout(step.files[name].content)
