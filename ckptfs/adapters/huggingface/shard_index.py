"""A model that save_pretrained split into several safetensors or torch files, with an index that names them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Adapter, Checkpoint, Layout, Member, Tensor
from ckptfs.adapters.metadata import read_json
from ckptfs.errors import FormatError

# A variant is named either way round: model.safetensors.index.fp16.json, model.fp16.safetensors.index.json.
_INDEX = re.compile(r"\.index(\.\w+)?\.json\Z")
_SHARD = re.compile(r"(.*)-[0-9]{5,6}-of-([0-9]{5,6})((?:\.\w+)?\.(?:safetensors|bin|pth?))", re.DOTALL)


class _ShardMap(msgspec.Struct):
    weight_map: dict[str, str]


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    indexed = set()
    unreadable = {}
    for name in sorted(filter(_INDEX.search, members)):
        try:
            weight_map = _weight_map(name, members[name])
        except FormatError as error:
            unreadable[posixpath.dirname(name)] = name, f"{name} {error}"
            continue
        if weight_map:
            shards = sorted(set(weight_map.values()))
            indexed.update(shards)
            yield _checkpoint(members, posixpath.dirname(name), [name], shards, weight_map, "")
    loose = defaultdict(list)
    for name in sorted(members.keys() - indexed):
        if match := _SHARD.fullmatch(name):
            loose[match.groups()].append(name)
    for (stem, count, suffix), shards in loose.items():
        # Data sets are sharded under such names too.
        if suffix.endswith(".safetensors") or any(members[name].format for name in shards):
            directory = posixpath.dirname(stem)
            reason = f"{stem}-*{suffix} has {len(shards)} of {int(count)} shards, and no index"
            *index, reason = unreadable.get(directory, (reason,))
            yield _checkpoint(members, directory, index, shards, {}, reason)


def _weight_map(name: str, member: Member) -> dict[str, str]:
    """The member that holds each tensor. Empty for the index of something else."""
    try:
        index = msgspec.convert(read_json(member), _ShardMap)
    except msgspec.ValidationError:
        return {}
    directory = posixpath.dirname(name)
    paths = {file: posixpath.normpath(posixpath.join(directory, file)) for file in set(index.weight_map.values())}
    if not all(path.endswith((".safetensors", ".bin", ".pt", ".pth")) for path in paths.values()):
        return {}
    return {tensor: paths[file] for tensor, file in index.weight_map.items()}


def _checkpoint(
    members: Mapping[str, Member],
    directory: str,
    index: Sequence[str],
    shards: Sequence[str],
    weight_map: Mapping[str, str],
    incomplete: str,
) -> Checkpoint:
    present = {name: registry.single(name, members[name]) for name in shards if name in members}
    lacking = [f"{name} is missing" for name in shards if name not in present]
    lacking += [f"{name} is cut short" for name, shard in present.items() if shard.incomplete or not shard.format]
    tensors: dict[tuple[str, str], Tensor] = {}
    for name, shard in present.items():
        for tensor in shard.tensors:
            if weight_map.get(tensor.name) == name or (tensor.group, tensor.name) not in tensors:
                tensors[tensor.group, tensor.name] = tensor
    lacking += [f"{name} {shard.problem}" for name, shard in present.items() if shard.problem and not shard.tensors]
    problems = [f"{name}: {shard.problem}" for name, shard in present.items() if shard.problem]
    found = {name for _, name in tensors}
    problems += [f"{file} lacks {name!r}" for name, file in weight_map.items() if name not in found and not lacking]
    return Checkpoint(
        directory,
        "safetensors" if shards[0].endswith(".safetensors") else "torch",
        (*index, *present),
        tuple(tensors.values()),
        {key: value for shard in present.values() for key, value in shard.metadata.items()},
        "; ".join(problems[:3]),
        incomplete or "; ".join(lacking[:3]),
    )


# An index is ordinary JSON, and is known by its name.
ADAPTER = Adapter("shards", claims=lambda source: False, inspect=lambda source: Layout(), join=join)
