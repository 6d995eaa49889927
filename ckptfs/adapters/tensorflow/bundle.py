"""TensorFlow checkpoints and SavedModels: an index, its data files, and what was saved beside them."""

import bisect
import functools
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from ckptfs.adapters.layout import (
    MAX_HEADER_BYTES,
    MODEL,
    OPTIMIZER,
    Adapter,
    Checkpoint,
    Layout,
    Member,
    Part,
    Source,
    Tensor,
)
from ckptfs.adapters.sources import read_exactly
from ckptfs.adapters.tensorflow import strings as strings
from ckptfs.adapters.tensorflow import variable_names as naming
from ckptfs.adapters.tensorflow.dense_tables import BUCKETS, OCCUPIED, decode_occupied, without_sentinels
from ckptfs.adapters.tensorflow.index_file import FORMAT, STRING, VARIANT, Bundle, BundleEntry, claims, inspect
from ckptfs.errors import FormatError

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_DATA_FILE = re.compile(r"(.*)\.data-[0-9]{5,}-of-[0-9]{5,}", re.DOTALL)
_SAVED_VARIABLES = re.compile(r"(.*/)?variables/variables", re.DOTALL)
_PROGRAMS = "saved_model.pb", "saved_model.pbtxt"
_TABLE_FOLDER = "TFRADynamicEmbedding"
# Strings are given one width while that takes no more than this, or than a few times their stored size.
_MOST_PADDED_BYTES, _MOST_PADDED_RATIO, _MOST_WIDTH = 16 << 20, 16, 4 << 20

_Open = Callable[[str], Source]


def join(members: Mapping[str, Member]) -> Iterator[Checkpoint]:
    """Of the data files, it reads what the index lacks: the object graph, string lengths and DenseHashTables' keys."""
    bundles: dict[str, list[str]] = {}
    for name, member in members.items():
        if data_file := _DATA_FILE.fullmatch(name):
            bundles.setdefault(data_file[1], []).append(name)
        elif member.format == FORMAT and name.endswith(".index"):
            bundles.setdefault(name.removesuffix(".index"), [])
    names = sorted(members) if bundles else []
    for prefix, data_files in bundles.items():
        files = (*filter(members.__contains__, (f"{prefix}.index", f"{prefix}.meta")), *sorted(data_files))
        checkpoint = _with_tables(_bundle(Checkpoint(prefix, FORMAT, files), members), members, names)
        if saved := _SAVED_VARIABLES.fullmatch(prefix):
            checkpoint = _as_saved_model(checkpoint, saved[1] or "", members, names)
        yield checkpoint


def data_tensors(index: Layout) -> dict[str, list[Tensor]]:
    """For each data file of an index, by the end of its name: a flat tensor for each slice that it holds."""
    if index.format != FORMAT or index.detail is None:
        return {}
    bundle = msgspec.convert(msgspec.to_builtins(index.detail), Bundle)
    found: dict[str, list[Tensor]] = {}
    for entry in bundle.entries:
        tensor = _stored(entry, functools.partial(_data_suffix, bundle), bundle.big_endian)
        group = OPTIMIZER if entry.key.startswith("optimizer/") or ".OPTIMIZER_SLOT/" in entry.key else ""
        for part in tensor.parts:
            own = Part(part.offset, part.length, big_endian=part.big_endian)
            shape = (math.prod(part.shape or entry.shape),)
            found.setdefault(part.file, []).append(Tensor(group, entry.key, entry.dtype, shape, (own,)))
    return found


def _data_suffix(bundle: Bundle, shard: int) -> str:
    return f".data-{shard:05d}-of-{bundle.shards:05d}"


def _bundle(found: Checkpoint, members: Mapping[str, Member]) -> Checkpoint:
    index = f"{found.path}.index"
    if index not in members or members[index].format != FORMAT:
        return replace(found, incomplete=f"{index} is {'cut short or damaged' if index in members else 'missing'}")
    layout = members[index].layout()
    if layout.detail is None:
        return replace(found, problem=layout.problem, incomplete=f"{index} is cut short" if layout.truncated else "")
    bundle = msgspec.convert(layout.detail, Bundle)
    open_file = functools.lru_cache(4)(lambda name: members[name].open())

    @functools.cache
    def shard(number: int) -> str:
        return found.path + _data_suffix(bundle, number)

    absent = next((name for name in map(shard, range(bundle.shards)) if name not in members), None)
    incomplete, problem = f"{absent} is missing" if absent else "", layout.problem
    stored: dict[str, Tensor] = {}
    for entry in bundle.entries:
        tensor = _stored(entry, shard, bundle.big_endian)
        short = [p.file for p in tensor.parts if p.file not in members or p.offset + p.length > members[p.file].size]
        if short:
            incomplete = incomplete or f"{short[0]} is cut short"
        else:
            stored[entry.key] = tensor

    graph = stored.pop(_GRAPH, None)
    if not any(entry.key == _GRAPH for entry in bundle.entries):
        places = naming.by_key(stored)
    else:
        try:
            places = naming.by_graph(stored, _graph(graph, open_file))
        except FormatError as error:
            places = {key: (naming.UNSORTED, key) for key in stored}
            problem = f"weights cannot be told from optimizer state, as the object graph {error}"
    named = {key: Tensor(*places[key], tensor.dtype, tensor.shape, tensor.parts) for key, tensor in stored.items()}
    try:
        return replace(found, tensors=_all_as_arrays(named, open_file), problem=problem, incomplete=incomplete)
    except FormatError as error:
        return replace(found, problem=str(error), incomplete=incomplete)


def _stored(entry: BundleEntry, shard: Callable[[int], str], big_endian: bool) -> Tensor:
    """An entry as the index has it: under its key, and with a dtype that may be STRING or VARIANT."""
    parts = (Part(p.offset, p.length, shard(p.shard), p.start, p.shape, None, big_endian) for p in entry.pieces)
    return Tensor("", entry.key, entry.dtype, entry.shape, tuple(parts))


def _graph(tensor: Tensor | None, open_file: _Open) -> bytes:
    if tensor is None:
        raise FormatError("is missing")
    part = tensor.parts[0]
    if tensor.dtype != STRING or tensor.shape or part.length > MAX_HEADER_BYTES:
        raise FormatError(f"is not one string of at most {MAX_HEADER_BYTES >> 20} MiB")
    file = open_file(part.file)
    start, stop = strings.boundaries(file, part, 1).tolist()
    return read_exactly(file, start, stop - start)


def _all_as_arrays(tensors: Mapping[str, Tensor], open_file: _Open) -> tuple[Tensor, ...]:
    shown = {key: _as_arrays(tensor, open_file) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if (
            key.endswith("-keys")
            and len(tensor.shape) > 1
            and (partner := f"{key.removesuffix('keys')}values") in tensors
        ):
            shown[key], shown[partner] = _dense_table(shown[key], shown[partner], open_file)
    return tuple(itertools.chain.from_iterable(shown.values()))


def _as_arrays(tensor: Tensor, open_file: _Open) -> list[Tensor]:
    """A tensor in dtypes that arrays have: variants as their bytes, and strings at one width or else as components."""
    if tensor.dtype not in (STRING, VARIANT):
        return [tensor]
    counts = [math.prod(part.shape or tensor.shape) for part in tensor.parts]
    sized = list(zip(tensor.parts, counts, strict=True))
    if tensor.dtype == VARIANT:
        return [_end_to_end(tensor.group, tensor.name, [(part, part.length) for part in tensor.parts])]

    def longest(part: Part, count: int) -> int:
        return int(np.diff(strings.boundaries(open_file(part.file), part, count)).max(initial=0))

    def encoded(name: str, dtype: str, encoding: str) -> Tensor:
        parts = tuple(msgspec.structs.replace(part, encoding=encoding, big_endian=False) for part in tensor.parts)
        return Tensor(tensor.group, name, dtype, tensor.shape, parts)

    width = max(1, *itertools.starmap(longest, sized))
    room = max(_MOST_PADDED_BYTES, _MOST_PADDED_RATIO * sum(part.length for part in tensor.parts))
    if width <= _MOST_WIDTH and width * sum(counts) <= room:
        return [encoded(tensor.name, f"S{width}", strings.STRINGS)]
    texts = [
        (msgspec.structs.replace(part, encoding=strings.BYTES, detail=count), strings.most_bytes(part.length, count))
        for part, count in sized
    ]
    return [
        encoded(f"{tensor.name}.lengths", "int64", strings.LENGTHS),
        _end_to_end(tensor.group, f"{tensor.name}.bytes", texts),
    ]


def _end_to_end(group: str, name: str, runs: Sequence[tuple[Part, int]]) -> Tensor:
    parts, size = [], 0
    for part, length in runs:
        parts.append(msgspec.structs.replace(part, start=(size,), shape=(length,), big_endian=False))
        size += length
    return Tensor(group, name, "uint8", (size,), tuple(parts))


def _dense_table(keys: list[Tensor], values: list[Tensor], open_file: _Open) -> list[list[Tensor]]:
    """The entries or the buckets of a DenseHashTable, the only table that saves its keys as a matrix."""
    simple = len(keys) == len(values) == 1 and keys[0].shape[:1] == values[0].shape[:1]
    if simple and (entries := without_sentinels(keys[0], values[0], open_file)):
        return [[tensor] for tensor in entries]
    column = re.compile(r"(?=(keys|values)(\.lengths|\.bytes)?$)")
    return [
        [msgspec.structs.replace(tensor, name=column.sub(BUCKETS, tensor.name)) for tensor in tensors]
        for tensors in (keys, values)
    ]


def _with_tables(found: Checkpoint, members: Mapping[str, Member], names: Sequence[str]) -> Checkpoint:
    """Adds the tables that Recommenders Addons' FileSystemSaver writes, as bare arrays, in a sibling directory."""
    parent, base = posixpath.split(found.path)
    step = re.search(r"-[0-9]+$", base)
    folder = posixpath.join(parent, f"{_TABLE_FOLDER}{step[0] if step else ''}/")
    files = _under(names, folder)
    if not (columns := [name for name in files if name.endswith(naming.TABLE_COLUMNS)]):
        return found
    tensors = tuple(
        Tensor(
            OPTIMIZER if naming.is_slot_table(name.removeprefix(folder)) else MODEL,
            ".".join(name.removeprefix(folder).rsplit("-", 1)),
            "uint8",
            (members[name].size,),
            (Part(0, members[name].size, name),),
        )
        for name in columns
    )
    problem = found.problem or f"the tables in {folder} record no dtype or width, so they are shown as bytes"
    pairs = {name.rsplit("-", 1)[0] + end for name in columns for end in naming.TABLE_COLUMNS}
    absent = min(pairs.difference(files), default="")
    incomplete = found.incomplete or (absent and f"{absent} is missing")
    return replace(
        found, files=(*found.files, *files), tensors=found.tensors + tensors, problem=problem, incomplete=incomplete
    )


def _as_saved_model(found: Checkpoint, folder: str, members: Mapping[str, Member], names: Sequence[str]) -> Checkpoint:
    beside = [folder + name for name in (*_PROGRAMS, "fingerprint.pb", "keras_metadata.pb") if folder + name in members]
    files = (*found.files, *beside, *_under(names, f"{folder}assets/"), *_under(names, f"{folder}assets.extra/"))
    whole = any(members[name].size for name in beside if name.endswith(_PROGRAMS))
    incomplete = found.incomplete or ("" if whole else f"{folder}saved_model.pb is missing")
    return replace(found, path=folder.removesuffix("/"), files=files, incomplete=incomplete)


def _under(names: Sequence[str], folder: str) -> Sequence[str]:
    after_slash = chr(ord("/") + 1)
    return names[bisect.bisect_left(names, folder) : bisect.bisect_left(names, folder[:-1] + after_slash)]


ADAPTER = Adapter(
    FORMAT,
    claims,
    inspect,
    join=join,
    decoders={
        strings.STRINGS: strings.decode_strings,
        strings.LENGTHS: strings.decode_lengths,
        strings.BYTES: strings.decode_bytes,
        OCCUPIED: decode_occupied,
    },
)
