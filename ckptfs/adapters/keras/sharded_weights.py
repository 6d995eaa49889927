"""Joins `NAME_00000.weights.h5`, `NAME_00001.weights.h5` and so on by their index, `NAME.weights.json`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.keras import weight_names
from ckptfs.adapters.keras.layer_specs import FORMAT, LayerSpec
from ckptfs.adapters.layout import Checkpoint, Layout, Member, Tensor
from ckptfs.adapters.metadata import read_json
from ckptfs.errors import FormatError

_INDEX_SUFFIX = ".weights.json"
_SHARD = re.compile(r"(.*)_([0-9]{5})\.weights\.h5", re.DOTALL)


class _WeightsMap(msgspec.Struct):
    weight_map: dict[str, str | list[str]]
    metadata: dict[str, Any] = {}


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    numbered: dict[str, list[str]] = defaultdict(list)
    for name in sorted(members):
        if match := _SHARD.fullmatch(name):
            numbered[match[1]].append(name)
    for index in sorted(name for name in members if name.endswith("weights.json")):
        listed, total = _read_index(index, members[index])
        if listed:
            match = _SHARD.fullmatch(listed[0])
            yield _indexed(index, listed, total, numbered.pop(match[1], []) if match else [], members)
    for stem, names in numbered.items():
        # Without a later shard among them, these are whole files that a callback numbered by epoch.
        if any(_is_later_shard(members[name].layout()) for name in names):
            index = stem + _INDEX_SUFFIX
            files = (*names, index) if index in members else tuple(names)
            yield Checkpoint(
                index, FORMAT, files, incomplete=f"{index} is {'damaged' if index in members else 'missing'}"
            )


def describe(shards: Mapping[str, Layout]) -> Layout:
    """The layout of a whole model, from those of all its shards in order. Each part names its shard."""
    names: dict[str, str] = {}
    tensors: dict[str, Tensor] = {}
    for file, layout in shards.items():
        names |= {path: names.get(path) or name for path, name in layout.detail["names"].items()}
        for path, tensor in zip(layout.detail["paths"], layout.tensors, strict=True):
            tensors[path] = replace(registry.in_file(tensor, file), name=path)
    return weight_names.describe(list(tensors.values()), names, LayerSpec())


def detail(checkpoint: Checkpoint, layout_of: Callable[[str], Layout]) -> Any:
    """What a checkpoint of Keras, in shards or not, says of its layers."""
    layouts = {name: layout for name in checkpoint.files if (layout := layout_of(name)).format}
    return (layouts.get(checkpoint.path) or describe(layouts)).detail


def _read_index(name: str, member: Member) -> tuple[list[str], float]:
    """The shards that it names, and the bytes that it says their arrays take."""
    try:
        index = msgspec.convert(read_json(member), _WeightsMap)
    except (FormatError, msgspec.ValidationError):
        return [], 0
    files = {file for entry in index.weight_map.values() for file in ([entry] if isinstance(entry, str) else entry)}
    paths = (posixpath.join(posixpath.dirname(name), file) for file in files if file.endswith(".weights.h5"))
    total = index.metadata.get("total_size")
    return sorted(paths), total if isinstance(total, int | float) else 0


def _is_weights(layout: Layout) -> bool:
    return layout.format == FORMAT and "names" in (layout.detail or ())


def _is_later_shard(layout: Layout) -> bool:
    return _is_weights(layout) and "vars" not in layout.detail["names"]


def _indexed(
    index: str, listed: Sequence[str], total: float, beside: Sequence[str], members: Mapping[str, Member]
) -> Checkpoint:
    layouts = {name: members[name].layout() for name in sorted({*listed, *beside}) if name in members}
    # Keras rewrites the index after each shard, so one that it does not name yet may be on its way.
    lacking = [f"{name} is missing" for name in listed if name not in layouts]
    lacking += [
        f"{name} is cut short" for name, layout in layouts.items() if layout.truncated or not members[name].size
    ]
    files = (index, *layouts)
    if lacking:
        return Checkpoint(index, FORMAT, files, incomplete=lacking[0])
    shards = {name: layouts[name] for name in listed}
    for name, layout in shards.items():
        if not _is_weights(layout):
            reason = f"{name}: {layout.problem or 'is not a Keras weights file'}"
            return Checkpoint(index, FORMAT, files, problem=reason, incomplete=reason)
    problem = next((f"{name}: {layout.problem}" for name, layout in shards.items() if layout.problem), "")
    # Before it opens the next shard, Keras has already counted the array that did not fit.
    if not problem and total > sum(nbytes(tensor) for layout in shards.values() for tensor in layout.tensors):
        return Checkpoint(index, FORMAT, files, incomplete=f"{index} counts more bytes than its shards hold so far")
    return Checkpoint(index, FORMAT, files, describe(shards).tensors, problem=problem)
