"""Rearranges the buckets that matorage writes, whose names are hashes, as models with steps. It reads no layer."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rpds import HashTrieMap

from ckptfs.adapters.layout import MODEL, OPTIMIZER, Layout, Member
from ckptfs.adapters.metadata import read_json, storable
from ckptfs.catalog import file_names
from ckptfs.catalog.escapes import escape, free_name
from ckptfs.catalog.groups import LAYERS
from ckptfs.catalog.matorage_layers import METADATA, file_name
from ckptfs.catalog.nodes import Contents
from ckptfs.errors import FormatError
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, walk

_Keywords = Mapping[str, Any]  # what was passed to `save`

_BUCKET = re.compile(r"(model|optimizer)[0-9a-f]{32}")
_SAVE = {MODEL: re.compile(r"[0-9a-f]{32}"), OPTIMIZER: re.compile(r"[0-9]{1,18}")}
_COUNTERS = ("global_step", "step", "iteration", "iter", "epoch")  # best first
_BEFORE_NUMBER = re.compile(r"(?<=[A-Za-z])[-_=. ]?(?=[0-9])")


def is_matorage(external: Directory, earlier: Directory | None = None) -> bool:
    """Whether the names at the top are those of a bucket, or of a directory of buckets. `earlier` was neither."""
    names = filter(external.children.__contains__, external.changed_since(earlier)) if earlier else external.children
    return _has_saves(external) or any(map(_BUCKET.fullmatch, names))


def arrange(external: Directory, contents: Contents) -> Directory:
    """`external` with each save at MODEL/STEP/layers/, and all else where it was. Raises only the store's errors.

    `matorage_layers.origin` tells where a file came from.
    """
    places: dict[Path, Entry] = {(name,): each for name, each in external.children.items() if _BUCKET.fullmatch(name)}
    names, models, rest = {}, {}, external
    for place, bucket in ({(): external} | places).items():
        if isinstance(bucket, Directory) and (metadata := _metadata(bucket, contents)):
            kind, record = metadata
            saves = {
                name: each
                for name, each in bucket.children.items()
                if isinstance(each, Directory) and _SAVE[kind].fullmatch(name)
            }
            key = "".join(place)
            names[key] = "@".join(filter(None, (record[f"{kind}_name"], _spelled(record["additional"]))))
            models[key] = _model(place, saves, kind, record[kind], bucket.children[METADATA])
            rest = _without(rest, place, saves)
    if not models:
        return external
    shown = _path_parts(names, rest.children)
    return replace(rest, children=rest.children.update({shown[key]: model for key, model in models.items()}))


def _has_saves(bucket: Directory) -> bool:
    return isinstance(bucket.children.get(METADATA), File) and any(
        pattern.fullmatch(name) for name in bucket.children for pattern in _SAVE.values()
    )


def _metadata(bucket: Directory, contents: Contents) -> tuple[str, dict[str, Any]] | None:
    """The kind of a bucket and its record, if that is matorage's."""
    file = bucket.children.get(METADATA)
    if not isinstance(file, File) or not _has_saves(bucket):
        return None
    try:
        record = read_json(Member("", file.content.size, Layout, lambda: contents.open(file.content)))
    except FormatError:
        return None
    for kind in _SAVE:
        fields = {f"{kind}_name": str, "additional": dict, "compressor": dict, kind: dict}
        fits = isinstance(record, dict) and all(type(record.get(key)) is wanted for key, wanted in fields.items())
        if fits and all(type(save) is dict for save in record[kind].values()):
            return kind, record
    return None


def _without(directory: Directory, place: Path, names: Iterable[str]) -> Directory:
    children = directory.children
    if place and isinstance(bucket := children[place[0]], Directory):
        return replace(directory, children=children.insert(place[0], _without(bucket, (), names)))
    for name in names:
        children = children.remove(name)
    return replace(directory, children=children)


def _model(
    place: Path, saves: Mapping[str, Directory], kind: str, listed: Mapping[str, _Keywords], metadata: Entry
) -> Directory:
    keywords: dict[str, _Keywords] = {
        save: {"step": int(save)} if kind == OPTIMIZER else listed.get(save, {"unlisted": save}) for save in saves
    }
    numbers = _numbers(keywords)
    names = _path_parts({save: _spelled(each) or "default" for save, each in keywords.items()}, ())
    children: dict[str, Entry] = {}
    for save, directory in saves.items():
        files = {
            file_name((*place, save), layer, kind, save in listed): entry
            for layer, entry in walk(directory)
            if isinstance(entry, File)
        }
        # A step of one whole file is complete without a look inside, so an unlisted one is given a second.
        beside = {} if save in listed else {METADATA: metadata}
        step = children[numbers.get(save, names[save])] = _directory({LAYERS: _directory(files), **beside})
        if save in numbers and len(keywords[save]) > 1:
            children[names[save]] = Symlink(numbers[save].encode(), step.mtime_ns)
    return _directory(children)


def _directory(children: Mapping[str, Entry]) -> Directory:
    return Directory(
        mtime_ns=max((each.mtime_ns for each in children.values()), default=0), children=HashTrieMap(children)
    )


def _numbers(keywords: Mapping[str, _Keywords]) -> dict[str, str]:
    """Numbered names for the saves. There are none unless the highest number is sure to be the latest save."""
    counter = next((key for key in _COUNTERS if any(_is_count(each.get(key)) for each in keywords.values())), "step")
    counted = {save: each for save, each in keywords.items() if _is_count(each.get(counter))}
    timeline = sorted({(each["epoch"], each[counter]) for each in counted.values() if _is_count(each.get("epoch"))})
    if any(later <= earlier for (_, earlier), (_, later) in itertools.pairwise(timeline)):
        return {}  # the count starts again in each epoch
    rivals = defaultdict(list)
    for save, each in counted.items():
        rivals[each[counter]].append(save)
    names = {}
    for number, saves in rivals.items():
        owners = [save for save in saves if len(counted[save]) == 1] or saves
        if len(owners) > 1:
            return {}
        names[owners[0]] = f"{counter}-{number}"
    return names


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _spelled(values: _Keywords) -> str:
    return ",".join(
        f"{key}:{value if isinstance(value, str) else json.dumps(value, separators=(',', ':'), sort_keys=True)}"
        for key, value in sorted(values.items())
    )


def _path_parts(texts: Mapping[str, str], taken: Iterable[str]) -> dict[str, str]:
    """A different name for each hash. Those whose texts are alike end in part of the hash."""
    names = {key: _path_part(text) for key, text in texts.items()}
    used = set(taken)
    counts = Counter(names.values())
    for key, name in sorted(names.items()):
        names[key] = free_name(f"{name}~{key[-8:]}" if counts[name] > 1 else name, used)
        used.add(names[key])
    return names


def _path_part(text: str) -> str:
    """A name that models/ shows as it is: it is not taken for a step's number or for a temporary name."""
    text = storable(text)
    name = escape(_BEFORE_NUMBER.sub(":", text) if file_names.numbered(text, directory=True) else text)
    return name + "~" if file_names.is_temporary(name) or file_names.numbered(name, directory=True) else name
