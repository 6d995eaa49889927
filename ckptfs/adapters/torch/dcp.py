"""torch.distributed.checkpoint: a directory of .distcp files, and the .metadata that places their chunks."""

import functools
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptfs.adapters import metadata, registry
from ckptfs.adapters.containers import unpickle
from ckptfs.adapters.containers.unpickle import attributes
from ckptfs.adapters.layout import MAX_NESTING, MAX_TENSORS, Adapter, Checkpoint, Layout, Member, Source, Tensor
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.adapters.shapes import checked_shape
from ckptfs.adapters.torch import pt_file
from ckptfs.adapters.torch.pickled_tensors import Omitted, sizes
from ckptfs.adapters.torch.training_state import describe, name_tensors
from ckptfs.errors import FormatError

FORMAT = "dcp"

_START = re.compile(rb"\x80.{2,16}torch\.distributed\.checkpoint\.metadata.{1,8}Metadata", re.DOTALL)


class _Chunk(msgspec.Struct, array_like=True):
    """One torch archive in a .distcp file."""

    file: str
    offset: int
    length: int
    start: tuple[int, ...]


class _Item(msgspec.Struct, array_like=True):
    path: tuple[str, ...]
    shape: tuple[int, ...] | None  # None for an object that is no tensor
    chunks: list[_Chunk]


# The tensors and the scalar of the archive that a chunk is.
_Contents = Callable[[_Chunk], tuple[list[Tensor], Any]]


def claims(source: Source) -> bool:
    return bool(_START.match(source.read(0, 80)))


def inspect(source: Source) -> Layout:
    fields = attributes(unpickle.load(source, fold=lambda _: False).value)
    try:
        items = _items(fields)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise FormatError("does not describe a distributed checkpoint") from None
    return Layout(FORMAT, detail=msgspec.to_builtins(items))


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    directories = defaultdict(list)
    for name, member in sorted(members.items()):
        if name.endswith(".distcp") or member.format == FORMAT:
            directories[posixpath.dirname(name)].append(name)
    for directory, files in directories.items():
        index = posixpath.join(directory, ".metadata")
        if index not in files:
            yield Checkpoint(directory, FORMAT, tuple(files), incomplete=f"{index} is missing")
        elif (layout := members[index].layout()).problem:
            yield Checkpoint(directory, FORMAT, tuple(files), incomplete=f"{index} {layout.problem}")
        else:
            yield _checkpoint(members, directory, files, msgspec.convert(layout.detail, list[_Item]))


def _items(fields: dict[Any, Any]) -> list[_Item]:
    entries, places, paths = fields["state_dict_metadata"], fields["storage_data"], fields.get("planner_data")
    if max(len(entries), len(places)) > MAX_TENSORS:
        raise too_many_tensors()
    items = {}
    for name, entry in entries.items():
        path = paths.get(name, (name,)) if type(paths) is dict else (name,)
        if not 0 < len(path) < MAX_NESTING or not all(
            type(part) is str or metadata.small_scalar(part) == part for part in path
        ):
            raise TypeError
        shape = sizes(attributes(entry)["size"]) if entry.kind.endswith(".TensorStorageMetadata") else None
        items[name] = _Item(tuple(metadata.storable(str(part)) for part in path), shape, [])
    for key, place in places.items():
        index, where = attributes(key), attributes(place)
        if where.get("transform_descriptors"):
            raise FormatError("was saved through a stream transform, such as compression, which is not supported")
        start = () if index.get("offset") is None else sizes(index["offset"])
        chunk = msgspec.convert((where["relative_path"], where["offset"], where["length"], start), _Chunk)
        if (
            chunk.file != metadata.storable(chunk.file)
            or not 0 <= chunk.offset <= chunk.offset + chunk.length < 1 << 63
        ):
            raise TypeError
        items[msgspec.convert(index["fqn"], str)].chunks.append(chunk)
    return list(items.values())


def _checkpoint(members: Mapping[str, Member], directory: str, files: list[str], items: list[_Item]) -> Checkpoint:
    ends: dict[str, int] = defaultdict(int)
    for chunk in (chunk for item in items for chunk in item.chunks):
        chunk.file = posixpath.join(directory, chunk.file)
        ends[chunk.file] = max(ends[chunk.file], chunk.offset + chunk.length)
    named = tuple(sorted({*files, *(ends.keys() & members.keys())}))
    lacking = [
        f"{name} is {'cut short' if name in members else 'missing'}"
        for name, end in sorted(ends.items())
        if name not in members or members[name].size < end
    ]
    if lacking:
        return Checkpoint(directory, FORMAT, named, incomplete="; ".join(lacking[:3]))

    @functools.cache
    def archives(name: str) -> tuple[dict[str, list[Tensor]], dict[str, Any]]:
        layout = members[name].layout()
        found = defaultdict(list)
        for tensor in layout.tensors if layout.format in (pt_file.FORMAT, pt_file.CONCATENATED) else ():
            placed = registry.in_file(tensor, name)
            found[tensor.group if layout.format == pt_file.CONCATENATED else "0"].append(placed)
        return found, layout.detail if type(layout.detail) is dict else {}

    def contents(chunk: _Chunk) -> tuple[list[Tensor], Any]:
        found, values = archives(chunk.file)
        return found.get(str(chunk.offset), []), values.get(str(chunk.offset))

    state: dict[str, Any] = {}
    for item in items:
        _insert(state, item.path, _value(item, contents))
    try:
        leaves = name_tensors(state, MAX_TENSORS * MAX_NESTING)
    except FormatError as error:
        return Checkpoint(directory, FORMAT, named, problem=str(error))
    tensors = tuple(replace(leaf, group=group, name=name) for group, name, leaf in leaves if isinstance(leaf, Tensor))
    omitted = [(name, leaf.reason) for _, name, leaf in leaves if isinstance(leaf, Omitted)]
    return Checkpoint(directory, FORMAT, named, tensors, describe(state, lambda _: None), metadata.left_out(omitted))


def _insert(state: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    while len(path) > 1 and type(state.setdefault(path[0], {})) is dict:
        state, path = state[path[0]], path[1:]
    state[".".join(path)] = value


def _value(item: _Item, contents: _Contents) -> Any:
    """The whole tensor that an item is; for another object, its tensors or its value."""
    held = [contents(chunk) for chunk in item.chunks]
    if item.shape is None:
        tensors, scalar = held[0] if held else ([], None)
        return {tensor.name: tensor for tensor in tensors} or scalar
    if not held or any(len(tensors) != 1 for tensors, _ in held):
        return Omitted("its chunks are not where .metadata says")
    pieces = [tensors[0] for tensors, _ in held]
    parts = []
    for chunk, piece in zip(item.chunks, pieces, strict=True):
        if 0 in piece.shape:  # a rank that got none of the tensor
            continue
        if piece.dtype != pieces[0].dtype or not len(piece.shape) == len(chunk.start) == len(item.shape):
            return Omitted("its chunks do not fit together")
        if any(at + size > whole for at, size, whole in zip(chunk.start, piece.shape, item.shape, strict=True)):
            return Omitted("its chunks do not fit together")
        parts.append(replace(piece.parts[0], start=chunk.start, shape=piece.shape))
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(item.shape):
        return Omitted("its chunks do not cover it")
    return Tensor("", "", pieces[0].dtype, checked_shape(item.shape), tuple(parts))


ADAPTER = Adapter(FORMAT, claims, inspect, join=join)
