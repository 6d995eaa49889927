"""What a store holds: an immutable tree of directories, files and symbolic links.

An edit makes a new tree that shares all that it left alone, so `is` tells whether a directory has changed.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from rpds import HashTrieMap

Path = tuple[str, ...]  # below runs/

NAME_MAX = 255

_LARGE = 128  # a directory with this many entries keeps track of its latest changes
_MAX_CHANGES = 1024


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A run of a file's bytes: the chunk with this digest, these literal bytes, or with neither, zeros."""

    size: int
    digest: bytes = b""
    literal: bytes = b""


class NotFinite(Struct, frozen=True, array_like=True, gc=False):
    """A range of a file in which each tensor of floating-point numbers holds NaN or infinity."""

    offset: int
    length: int
    kinds: tuple[str, ...]  # "inf", "nan" or both
    suffix: str = ""  # in a TensorFlow index: the range is of the data file that has this in place of ".index"


class Content(Struct, frozen=True, array_like=True, gc=False):
    """One version of a file's bytes."""

    id: bytes
    size: int
    format: str = ""  # the checkpoint format, if it has one
    truncated: bool = False  # a checkpoint that its writer did not finish
    pieces: tuple[Piece, ...] = ()
    indirect: bool = False  # `pieces` hold the list of the file's pieces, not its bytes
    layout: tuple[Piece, ...] = ()  # the tensor index
    # Of an external object, which has no pieces, and whose format is not known before it is parsed.
    key: bytes = b""
    etag: str = ""
    not_finite: tuple[NotFinite, ...] = ()  # in order; also empty for a file that was never examined
    parser: int = 0  # the version of the parsers that gave `format`, `truncated` and `layout`


class File(Struct, frozen=True, array_like=True, gc=False, tag=0):
    content: Content
    mode: int
    mtime_ns: int
    saved: float = 0.0  # when it was committed, by the store's clock; 0 until then
    last_whole: Content | None = None  # the checkpoint that this truncated one replaced
    pinned: bool = False
    saved_by: str = ""  # USER@HOST, if its commit tells
    rewrites: int = 0  # how often a whole version at its path has been replaced
    replaced_ns: int = 0  # the mtime of the last such version that had other bytes
    was_finite: bool = False  # an earlier checkpoint at its path had only finite weights


class Symlink(Struct, frozen=True, array_like=True, gc=False, tag=1):
    target: bytes
    mtime_ns: int


@dataclass(frozen=True, eq=False, slots=True)
class _Change:
    """The names that one edit changed. The object itself stands for the directory's entries after that edit."""

    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Directory:
    mode: int = 0o755
    mtime_ns: int = 0
    children: "HashTrieMap[str, Entry]" = field(default_factory=HashTrieMap)
    _changes: tuple[_Change, ...] = field(default=(), init=False, repr=False)  # the latest, oldest first

    def edited(self, entries: Mapping[str, "Entry | None"], mode: int, mtime_ns: int) -> "Directory":
        """A copy with these entries, and without those that are None."""
        children = self.children
        for name, entry in entries.items():
            children = children.discard(name) if entry is None else children.insert(name, entry)
        copy = Directory(mode, mtime_ns, children)
        if len(children) >= _LARGE:
            earlier = vars(self).setdefault("_changes", (_Change(()),))  # a first edit marks where it starts from
            vars(copy)["_changes"] = (*earlier[1 - _MAX_CHANGES :], _Change(tuple(entries)))
        return copy

    def changed_since(self, earlier: "Directory") -> Collection[str]:
        """The names whose entries are not those of `earlier`.

        This takes a pass over both, unless they are large and few edits lead to each from one directory.
        """
        own, other = self._changes, earlier._changes
        names: Collection[str]
        if common := set(own).intersection(other):
            names = {name for each in (own, other) for change in _after(each, common) for name in change.names}
        else:
            names = {*self.children, *earlier.children}
        return [name for name in names if self.children.get(name) is not earlier.children.get(name)]


def _after(changes: tuple[_Change, ...], common: set[_Change]) -> Iterator[_Change]:
    return itertools.takewhile(lambda change: change not in common, reversed(changes))


Entry = File | Symlink | Directory


def find(root: Directory, path: Path) -> Entry | None:
    """The entry at `path`. Symbolic links are not followed."""
    entry: Entry | None = root
    for name in path:
        if not isinstance(entry, Directory):
            return None
        entry = entry.children.get(name)
    return entry


def walk(entry: Entry, path: Path = ()) -> Iterator[tuple[Path, Entry]]:
    """`entry` and all below it, parents first."""
    stack = [(path, entry)]
    while stack:
        path, entry = stack.pop()
        yield path, entry
        if isinstance(entry, Directory):
            stack.extend(((*path, name), child) for name, child in entry.children.items())


def is_external(entry: object) -> bool:
    return isinstance(entry, File) and bool(entry.content.key)


def version_of(entry: Entry | None) -> bytes:
    """What tells one occupant of a path from the next. Modes and times do not count."""
    if isinstance(entry, File):
        return entry.content.id
    if isinstance(entry, Symlink):
        return b"->" + entry.target
    return b"" if entry is None else b"/"


def pack_path(path: Path) -> bytes:
    """File names are bytes, and need not be UTF-8."""
    return os.fsencode("/".join(path))


def unpack_path(packed: bytes) -> Path:
    return tuple(os.fsdecode(packed).split("/")) if packed else ()
