"""The edits that a commit can make to the tree. Each applies to any tree, so replaying the log cannot fail."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, find, unpack_path


class _Edit(Struct, frozen=True, array_like=True):
    path: bytes
    at_ns: int  # becomes the mtime of the directories whose names change


class Put(_Edit, frozen=True, tag="put"):
    entry: File | Symlink
    appended: bool = False  # the new version starts with the old one, which therefore need not be kept


class MakeDirectory(_Edit, frozen=True, tag="mkdir"):
    mode: int = 0o755


class Remove(_Edit, frozen=True, tag="remove"):
    """Removes a directory with all that is in it."""


class Move(_Edit, frozen=True, tag="move"):
    target: bytes


class SetAttributes(_Edit, frozen=True, tag="set"):
    mode: int | None = None
    mtime_ns: int | None = None
    pinned: bool | None = None


class Mark(_Edit, frozen=True, tag="mark"):
    """Hides one version of an external object, gives it the attributes of `file`, or undoes either. The tree stays."""

    file: File
    kind: Literal["hidden", "changed", "none"]
    author: str = ""  # filled in from its commit


Edit = Put | MakeDirectory | Remove | Move | SetAttributes | Mark
Displaced = Callable[[Path, Entry], None]


def apply(
    root: Directory, edit: Edit, time: float = 0.0, author: str = "", displaced: Displaced | None = None
) -> Directory:
    """The tree after `edit`. `displaced` is told of what the edit replaced or removed."""
    path = unpack_path(edit.path)
    old = find(root, path)
    entry: Entry | None = None
    match edit:
        case Mark():
            return root
        case SetAttributes():
            return _place(root, path, with_attributes(old, edit), edit.at_ns) if old else root
        case MakeDirectory():
            return root if old else _place(root, path, Directory(edit.mode, edit.at_ns), edit.at_ns)
        case Put():
            entry = replace(edit.entry, saved=time, saved_by=author) if isinstance(edit.entry, File) else edit.entry
        case Move():
            target = unpack_path(edit.target)
            if old is None or target[: len(path)] == path:
                return root
            root = _place(root, path, None, edit.at_ns)
            entry, path, old = old, target, find(root, target)
        case Remove() if old is None:
            return root
    appended = isinstance(edit, Put) and edit.appended
    if old and displaced and not appended:
        displaced(path, old)
    if isinstance(entry, File) and isinstance(old, File):
        entry = _counting(entry, old, appended)
    return _place(root, path, _succeeding(entry, old), edit.at_ns, touch=isinstance(edit, Move))


def _counting(file: File, old: File, appended: bool) -> File:
    """Count that `file` replaces `old`. A save that stops half-way leaves a step whose files have different counts."""
    new, before = file.content, old.content
    is_sound = bool(before.format) and not (before.truncated or before.not_finite)
    file = replace(file, was_finite=old.was_finite or (is_sound and bool(before.parser)))
    if appended or new.id == before.id or before.truncated or not before.size:
        return replace(file, rewrites=old.rewrites, replaced_ns=old.replaced_ns)
    is_same = bool(new.pieces) and new.pieces == before.pieces
    return replace(file, rewrites=old.rewrites + 1, replaced_ns=old.replaced_ns if is_same else old.mtime_ns)


def _succeeding(entry: Entry | None, old: Entry | None) -> Entry | None:
    """A checkpoint that is cut short keeps hold of the last whole one at its path."""
    if isinstance(entry, File) and isinstance(old, File) and (entry.content.truncated or not entry.content.size):
        whole = old.content if old.content.format and not old.content.truncated else old.last_whole
        return replace(entry, last_whole=whole or entry.last_whole)
    return entry


def with_attributes(entry: Entry, edit: SetAttributes) -> Entry:
    mtime_ns = entry.mtime_ns if edit.mtime_ns is None else edit.mtime_ns
    if isinstance(entry, Symlink):
        return replace(entry, mtime_ns=mtime_ns)
    mode = entry.mode if edit.mode is None else edit.mode
    if isinstance(entry, Directory):
        return entry.edited({}, mode, mtime_ns)
    return replace(entry, mode=mode, mtime_ns=mtime_ns, pinned=entry.pinned if edit.pinned is None else edit.pinned)


def _place(root: Directory, path: Path, entry: Entry | None, at_ns: int, touch: bool = False) -> Directory:
    """The tree with `entry` at `path`, or with nothing there. Missing parents are made."""
    parents = [root]
    for name in path[:-1]:
        child = parents[-1].children.get(name)
        parents.append(child if isinstance(child, Directory) else Directory(mtime_ns=at_ns))
    for parent, name in zip(reversed(parents), reversed(path), strict=False):
        touch |= entry is None or name not in parent.children
        entry, touch = parent.edited({name: entry}, parent.mode, at_ns if touch else parent.mtime_ns), False
    return entry if isinstance(entry, Directory) else root
