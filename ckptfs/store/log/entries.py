"""What a store holds: an immutable tree of directories, files and symbolic links.

An edit makes a new tree that shares all that it left alone, so `is` tells whether a directory has changed.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct
from rpds import HashTrieMap

Path = tuple[str, ...]  # below runs/

NAME_MAX = 255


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


@dataclass(frozen=True, eq=False)
class Directory:
    mode: int = 0o755
    mtime_ns: int = 0
    children: "HashTrieMap[str, Entry]" = field(default_factory=HashTrieMap)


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
