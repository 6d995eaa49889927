"""Turns listings of external objects into an immutable tree, giving every key a valid path."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rpds import HashTrieMap

from ckptfs.store.backends.interface import ROOT, Listed
from ckptfs.store.log.entries import NAME_MAX, Content, Entry, File, Path, Symlink
from ckptfs.store.log.records import digest_of

MAX_DEPTH = 128  # what a key has below this many directories is one name
MARKER = ""  # the name of the object that stands for a directory itself, whose key ends in a slash

_OURS = ROOT.rstrip("/")
_NO_NAMES = {"": "%", ".": "%2E", "..": "%2E%2E"}
_STARTED_NS = time.time_ns()


@dataclass(frozen=True, eq=False)
class ExternalFolder:
    """The external objects and the subfolders that share a key prefix."""

    prefix: str = ""  # of its keys
    listed: bool = False  # if not, all that is known is that it exists
    mtime_ns: int = _STARTED_NS
    objects: Mapping[str, File] = field(default_factory=dict)
    entries: "HashTrieMap[str, Entry]" = field(default_factory=HashTrieMap)  # `objects` as runs/ shows them
    folders: Mapping[str, "ExternalFolder"] = field(default_factory=dict)

    @functools.cached_property
    def names(self) -> Mapping[bytes, str]:
        """The name of each object, by its `Content.id`."""
        return {file.content.id: name for name, file in self.objects.items()}

    @property
    def is_empty(self) -> bool:
        return not (self.objects or self.folders)

    def has(self, directory: Path, version: bytes) -> bool:
        folder = self.at(directory)
        return bool(folder and version in folder.names)

    def at(self, path: Path) -> "ExternalFolder | None":
        folder: ExternalFolder | None = self
        for name in path:
            folder = folder.folders.get(name) if folder else None
        return folder

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, File]]:
        yield from (((*path, name), file) for name, file in self.objects.items())
        for name, folder in self.folders.items():
            yield from folder.walk((*path, name))


@dataclass
class KeyTree:
    """The raw result of a listing, as a tree of the slash-separated parts of its keys."""

    objects: dict[str, Listed] = field(default_factory=dict)
    folders: dict[str, "KeyTree"] = field(default_factory=dict)


def gather(listing: Iterable[Listed], prefix: str, depth: int) -> KeyTree | None:
    """Arrange a listing as a tree, leaving out `.ckptfs/` directories. Return None if the listing is empty."""
    top, empty = KeyTree(), True
    for item in listing:
        empty, found = False, top
        *parts, last = item.key[len(prefix) :].split("/", MAX_DEPTH - depth)
        for part in parts:
            if part == _OURS:
                break
            found = found.folders.get(part) or found.folders.setdefault(part, KeyTree())
        else:
            if item.etag and item.key:
                found.objects[last] = item
    return None if empty else top


def updated(
    old: ExternalFolder, found: KeyTree, deep: bool, path: Path, is_newer: Callable[[Path], bool]
) -> ExternalFolder:
    """Return `old` updated from a listing. Unchanged folders and files stay the same objects, so caches stay valid."""
    if is_newer(path):
        return old
    folder_names = _names(found.folders, ())
    folders = {}
    for part, name in folder_names.items():
        prefix, known = f"{old.prefix}{part}/", old.folders.get(name)
        known = known if known and known.prefix == prefix else ExternalFolder(prefix)
        folders[name] = updated(known, found.folders[part], deep, (*path, name), is_newer) if deep else known
    names = _names(found.objects.keys() - {MARKER}, folders) | {MARKER: MARKER}
    objects, entries = {}, dict[str, Entry]()
    for part, item in found.objects.items():
        name, file = names[part], _file(item)
        same = old.objects.get(name) == file
        objects[name] = old.objects[name] if same else file
        if name != MARKER:
            link = Symlink(item.target, file.mtime_ns) if item.target else None
            entries[name] = old.entries[name] if same else link or file
    if old.listed and objects == old.objects:
        return (
            old
            if folders == old.folders
            else ExternalFolder(old.prefix, True, old.mtime_ns, old.objects, old.entries, folders)
        )
    mtime_ns = max((file.mtime_ns for file in objects.values()), default=old.mtime_ns)
    return ExternalFolder(old.prefix, True, mtime_ns, objects, HashTrieMap(entries), folders)


def _file(item: Listed) -> File:
    """Describe an object as a file. Its version includes its time, so a hidden object reappears if uploaded again."""
    key = os.fsencode(item.key)
    version = b"%b\0%b\0%d" % (key, item.etag.encode(), 0 if key.endswith(b"/") else item.modified)
    content = Content(digest_of(version)[:16], item.size, key=key, etag=item.etag)
    return File(content, item.mode, int(item.modified * 1e6) * 1000, item.modified)


def _names(parts: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Choose a unique, valid file name for each part of a key. Parts that are already so are not changed."""
    names = {part: part for part in parts if part not in taken and _valid(part) == part}
    used = {*taken, *names}
    for part in sorted(part for part in parts if part not in names):
        name = _valid(part)
        while name in used:
            name = _tagged(name, name + part)
        names[part] = name
        used.add(name)
    return names


def _valid(part: str) -> str:
    name = _NO_NAMES.get(part) or part.replace("\0", "%00").replace("/", "%2F")
    return name if len(name) <= NAME_MAX // 4 or len(os.fsencode(name)) <= NAME_MAX else _tagged(name, part)


def _tagged(name: str, seed: str) -> str:
    """Make a name unique with a hash of `seed`. It goes before the suffix, which tells loaders the format."""
    stem, suffix = os.path.splitext(name)
    ending = f".key-{digest_of(os.fsencode(seed))[:6].hex()}{suffix[:16]}"
    return os.fsencode(stem)[: NAME_MAX - len(os.fsencode(ending))].decode(errors="ignore") + ending
