"""Sorts the tensors of one step's files into named groups, and decides which group is the model."""

import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from ckptfs.adapters import optimizers, registry
from ckptfs.adapters.layout import MODEL, OPTIMIZER, Checkpoint, Member, Tensor
from ckptfs.adapters.metadata import BEST, read_json
from ckptfs.catalog import file_names, matorage_layers
from ckptfs.catalog.escapes import SHORTENED, escape, free_name, unescape
from ckptfs.catalog.series import place_of
from ckptfs.errors import FormatError

LAYERS = "layers"
INDEX = "index.json"
SOURCE = "source"
LAYER_SUFFIXES = (".npy", ".safetensors", ".h5")
_SMALLEST_CHECKPOINT = 16  # bytes

_MODEL_NAME = re.compile(r"((diffusion_)?pytorch_|adapter_|tf_)?model|(model_)?(weights|state_dict)|variables")
_TRAINING_STATE = re.compile(
    r"(?i)(?<![a-z])(sched(uler)?|rng|random_states?|scaler|sampler|dataloader|training_args"
    r"|custom_checkpoint)(?![a-z])"
)
_PLACEHOLDERS = re.compile(r"([-_.]?\{(step|epoch|any)\}[-_]?)+")
_AVERAGE = re.compile(r"(?i)(?<![a-z])(ema|swa)(?![a-z])")
_PART = re.compile(
    r"(?i)(?<![a-z])(?<!lora.)(rank|shard|[tp]p)[-_=]?\d|(?<!fold.)\d-of-\d|consolidated\.\d\d|layer_\d+[-_].*model_states"
)
# The first model-parallel rank is the whole model when there is no other.
_FIRST_PART = re.compile(r"(^|/)(mp_rank_00(/|_model_states)|consolidated\.00\.)")


@dataclass(frozen=True)
class Group:
    """Tensors that belong together. Their parts name members, so `arrays.bind` can read them."""

    tensors: Mapping[str, Tensor]  # by name, in the order of the file
    checkpoint: Checkpoint  # where they are from; its own `tensors` are left out


@dataclass(frozen=True)
class Grouping:
    groups: Mapping[str, Group]  # the model is under MODEL, and no other group ever is
    checkpoints: tuple[Checkpoint, ...]
    metadata: Mapping[str, Any]
    problems: Mapping[str, str]  # by file: why it has no layers, or lacks some
    incomplete: tuple[str, ...]  # what is missing or cut short

    @property
    def model(self) -> Group | None:
        return self.groups.get(MODEL)


def group_tensors(members: Mapping[str, Member]) -> Grouping:
    """The groups in the files of one step, which are named by relative POSIX paths. Reads no tensor data."""
    found = sorted(_checkpoints(members), key=lambda checkpoint: checkpoint.path)
    sets: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
    for index, checkpoint in enumerate(found):
        for tensor in _flattened(checkpoint):
            tensors = sets[index, tensor.group]
            if tensor.name in tensors:
                tensor = structs.replace(tensor, name=free_name(tensor.name, tensors))
            tensors[tensor.name] = tensor
    model = _choose_model(found, list(sets))
    names = _name_groups(found, list(sets), model)
    bare = tuple(replace(checkpoint, tensors=()) for checkpoint in found)
    return Grouping(
        groups={names[key]: Group(tensors, bare[key[0]]) for key, tensors in sets.items()},
        checkpoints=bare,
        metadata=_metadata(found, model[0] if model else None),
        problems={
            checkpoint.path or ".": checkpoint.problem or checkpoint.incomplete or "holds no tensors"
            for checkpoint in found
            if checkpoint.problem or not checkpoint.tensors
        },
        incomplete=tuple(checkpoint.incomplete for checkpoint in found if checkpoint.incomplete),
    )


def is_model_name(name: str) -> bool:
    """Whether a file has one of the usual names for a model's weights, such as `model.pt`."""
    return bool(_MODEL_NAME.fullmatch(file_names.stem(name)))


def is_training_state(name: str) -> bool:
    """Whether a name is that of an optimizer, a scheduler or the like, and not of weights."""
    return (optimizers.is_optimizer(name) or bool(_TRAINING_STATE.search(name))) and "model" not in name


def lasting_name(name: str, group: Group) -> str:
    """A group's name without the counters of a file that it spells out, so that it is the same in every step."""
    path = _full_name(group.checkpoint)[0].replace("/", ".")
    if name == MODEL or not path or not f"{name}.".startswith(f"{path}."):
        return name
    return (_label(group.checkpoint) or "tensors") + name.removeprefix(path)


def _checkpoints(given: Mapping[str, Member]) -> Iterator[Checkpoint]:
    layout = functools.lru_cache(4)(lambda name: given[name].layout())  # several rules ask for the same one
    members = {name: replace(given[name], layout=functools.partial(layout, name)) for name in sorted(given)}
    for save in matorage_layers.join(given):
        yield save
        for name in save.files:
            del members[name]
    found = list(_layer_directories(members))
    layers = {name for checkpoint in found for name in checkpoint.files}
    found += registry.gather({name: member for name, member in members.items() if name not in layers})
    yield from found
    known = {name for checkpoint in found for name in checkpoint.files}
    for name, member in members.items():
        if name not in known and file_names.names_a_checkpoint(posixpath.basename(name)):
            yield _unknown(name, member)


def _unknown(name: str, member: Member) -> Checkpoint:
    """A file that is named as a checkpoint, and that no adapter took."""
    incomplete = ""
    if file_names.save_name(posixpath.basename(name)) != posixpath.basename(name) and not file_names.is_shard_index(
        name
    ):
        incomplete = f"{name} has no index"
    if member.size < _SMALLEST_CHECKPOINT or name.endswith(file_names.STRICT_SUFFIXES):
        incomplete = f"{name} is {'not a whole checkpoint' if member.size else 'empty'}"
    return Checkpoint(name, "", (name,), problem="is in no format that ckptfs reads", incomplete=incomplete)


def _layer_directories(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    """Each directory's files of one tensor, where at least one of them is plainly a layer."""
    directories: dict[str, dict[str, Checkpoint]] = defaultdict(dict)
    certain = set()
    for name, member in members.items():
        directory, base = posixpath.split(name)
        file_stem, suffix = posixpath.splitext(base)
        if suffix not in LAYER_SUFFIXES or base.startswith("._") or file_names.save_name(base) != base:
            continue
        if suffix != ".npy" and is_model_name(base):
            continue
        if member.format and len(member.layout().tensors) > 1:
            continue
        file = registry.single(name, member) if member.format else _unknown(name, member)
        if suffix == ".npy" or any(escape(tensor.name) == file_stem for tensor in file.tensors):
            certain.add(directory)
        elif "." not in file_names.stem(base) and posixpath.basename(directory) != LAYERS:
            continue
        directories[directory][name] = file
    for directory in certain:
        yield _join_layers(directory, directories[directory], members)


def _join_layers(directory: str, files: Mapping[str, Checkpoint], members: Mapping[str, Member]) -> Checkpoint:
    stems = {name: posixpath.splitext(posixpath.basename(name))[0] for name in files}
    counts = Counter(stems.values())
    long_names = _long_names(directory, members) if any(SHORTENED in each for each in counts) else {}
    tensors: list[Tensor] = []
    faults = [file.incomplete or f"{name} {file.problem}" for name, file in files.items() if not file.tensors]
    for name, file in files.items():
        for tensor in file.tensors:
            layer = tensor.name if escape(tensor.name) == stems[name] else long_names.get(stems[name])
            if counts[stems[name]] > 1:
                layer = posixpath.basename(name)
                faults.append(f"{name} is one of several files for the layer {stems[name]}: delete the others")
            elif layer is None:
                layer = unescape(stems[name])
                if SHORTENED in stems[name]:
                    faults.append(f"{name} has a shortened name: copy the step's {INDEX} too")
            tensors.append(structs.replace(tensor, group="", name=layer))
    path = next(iter(files)) if len(files) == 1 and not directory else directory
    return Checkpoint(path, LAYERS, tuple(files), tuple(tensors), incomplete="; ".join(faults[:3]))


def _long_names(directory: str, members: Mapping[str, Member]) -> dict[str, str]:
    """The tensor names in an index.json that was copied with the layers, by their files' stems."""
    for place in (directory, posixpath.dirname(directory)):
        try:
            index = read_json(members[posixpath.join(place, INDEX)])
            return {escape(tensor["name"]): tensor["name"] for tensor in index["tensors"]}
        except (FormatError, KeyError, TypeError):
            continue
    return {}


def _flattened(checkpoint: Checkpoint) -> Iterable[Tensor]:
    """A checkpoint's tensors. Those of a file such as rng_state.pth are one group, whatever keys it has."""
    keys = {tensor.group for tensor in checkpoint.tensors}
    if len(keys) < 2 or not keys.isdisjoint({MODEL, OPTIMIZER}) or not is_training_state(_label(checkpoint)):
        return checkpoint.tensors
    return (
        structs.replace(
            each, group="", name=each.name if each.group in ("", each.name) else f"{each.group}.{each.name}"
        )
        for each in checkpoint.tensors
    )


def _full_name(checkpoint: Checkpoint) -> tuple[str, bool]:
    """A checkpoint's path, and whether it is a file's. Shards load by their directory, but have a name of their own."""
    directory, first = posixpath.split(checkpoint.files[0])
    if checkpoint.path == directory and (file_names.is_shard_index(first) or "-of-" in first):
        return posixpath.join(directory, file_names.save_name(first)), True
    prefix = checkpoint.path + ".index"  # TensorFlow's
    return (prefix, True) if prefix in checkpoint.files else (checkpoint.path, checkpoint.path in checkpoint.files)


def _labels(found: Sequence[Checkpoint]) -> list[str]:
    """Files that all have one number, as `G_100.pth` and `D_100.pth`, are labelled without it."""
    places = [place_of(_full_name(checkpoint)[0]) if "/" not in checkpoint.path else None for checkpoint in found]
    is_shared = len({place.number if place else None for place in places} - {None}) == 1 and all(places)
    return [
        _label(checkpoint, place.series if is_shared and place and not file_names.numbered(checkpoint.path) else "")
        for checkpoint, place in zip(found, places, strict=True)
    ]


def _label(checkpoint: Checkpoint, series: str = "") -> str:
    """What a checkpoint's path says besides its step and format: `unet`, `optimizer`, `model`, or nothing."""
    path, is_file = _full_name(checkpoint)
    words = (_PLACEHOLDERS.sub("_", series).replace("_.", ".").strip("_") or path).split("/")
    for index, word in enumerate(words):
        directory = not is_file or index < len(words) - 1
        number = file_names.numbered(word, directory=directory)
        words[index] = number.rest if number else word if directory else file_names.stem(word)
    words = [word for word in words if word]
    if len(words) > 1 and _MODEL_NAME.fullmatch(words[-1]):
        words.pop()
    label = ".".join(words)
    return OPTIMIZER if optimizers.FILE_STEM.fullmatch(label) else label


def _parts(found: Sequence[Checkpoint]) -> set[int]:
    """The checkpoints that hold only one rank's share."""
    parts = {index for index, checkpoint in enumerate(found) if _PART.search(checkpoint.path)}
    weights = [found[index] for index in parts if not is_training_state(posixpath.basename(found[index].path))]
    if len(weights) == 1 and _FIRST_PART.search(weights[0].path):
        return {index for index in parts if found[index] is not weights[0]}
    return parts


def _choose_model(found: Sequence[Checkpoint], keys: Sequence[tuple[int, str]]) -> tuple[int, str] | None:
    """The one set of tensors that is clearly the model."""
    held: dict[int, set[str]] = defaultdict(set)
    for index, key in keys:
        held[index].add(key)
    parts, labels = _parts(found), _labels(found)
    rivals = []
    for index, checkpoint in enumerate(found):
        # A file that cannot be read yet may be the model, so no other takes its place.
        unread = not held[index] and bool(checkpoint.incomplete)
        if is_training_state(labels[index]) and not (MODEL in held[index] and OPTIMIZER in held[index]):
            continue
        if held[index] - {OPTIMIZER} or unread:
            rivals.append(index)
    for preferred in (
        lambda index: found[index].format == LAYERS and labels[index] == LAYERS,
        lambda index: _MODEL_NAME.fullmatch(labels[index]),
        lambda index: found[index].format != LAYERS and not found[index].path.endswith(".npz"),
        lambda index: not _AVERAGE.search(labels[index]),
    ):
        rivals = list(filter(preferred, rivals)) or rivals
    if len(rivals) != 1 or (index := rivals[0]) in parts:
        return None
    return (index, MODEL) if MODEL in held[index] else (index, "") if held[index] - {OPTIMIZER} == {""} else None


def _name_groups(
    found: Sequence[Checkpoint], keys: Sequence[tuple[int, str]], model: tuple[int, str] | None
) -> dict[tuple[int, str], str]:
    """Short names where they differ, and otherwise names that spell out the file."""
    parts, labels = _parts(found), _labels(found)
    sizes = Counter(index for index, _ in keys)
    main = model[0] if model else keys[0][0] if len(sizes) == 1 and keys[0][0] not in parts else None
    short, full = {}, {}
    for index, key in keys:
        label, path = labels[index], _full_name(found[index])[0].replace("/", ".")
        own = key in ("", MODEL, label) or (sizes[index] == 1 and is_training_state(label))
        full[index, key] = path or "tensors" if own else f"{path}.{key}".lstrip(".")
        if index == main and key not in ("", MODEL):
            short[index, key] = key
        elif index == main and sizes[index] > 1 and not is_training_state(label):
            short[index, key] = "other"
        elif label:
            short[index, key] = label if own else f"{label}.{key}"
        else:
            short[index, key] = full[index, key]
    counts = Counter(name for key, name in short.items() if key != model)
    names, taken = {}, {MODEL}
    for each, name in short.items():
        names[each] = (
            MODEL if each == model else free_name(full[each] if counts[name] > 1 or name == MODEL else name, taken)
        )
        taken.add(names[each])
    return names


def _metadata(found: Sequence[Checkpoint], model: int | None) -> dict[str, Any]:
    """All that the model's file records, and the progress that the other files do."""
    if len(found) == 1:
        return dict(found[0].metadata)
    progress = {
        key: checkpoint.metadata[key]
        for checkpoint in reversed(found)
        for key in ("step", "epoch", "metrics", BEST)
        if key in checkpoint.metadata
    }
    return progress if model is None else {**progress, **found[model].metadata}
