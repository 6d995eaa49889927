"""What a change means when other machines have moved the tree on since it was made."""

import errno
import os
from dataclasses import dataclass

from msgspec.structs import replace

from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Move, Put, Remove, SetAttributes
from ckptfs.store.log.entries import NAME_MAX, Directory, Entry, File, Path, find, pack_path, unpack_path, version_of
from ckptfs.store.log.records import digest_of


@dataclass(frozen=True)
class Change:
    edit: Edit
    seen: bytes = b""  # the version that was at the edit's path
    seen_target: bytes = b""  # and at a move's target


def resolve(root: Directory, change: Change, delayed: bool) -> Edit | None:
    """The edit to commit on `root`, if any.

    While its caller waits, the last change wins. A delayed one destroys nothing that it has not seen.
    """
    edit = change.edit
    path = unpack_path(edit.path)
    current = find(root, path)
    overtaken = version_of(current) != change.seen
    match edit:
        case Mark():
            return edit
        case Put():
            if version_of(current) == version_of(edit.entry):
                return edit
            if edit.appended and isinstance(current, File):
                return edit
            taken = isinstance(current, Directory) or is_pinned(current)
            taken |= delayed and overtaken and current is not None
            return replace(edit, path=_free(root, path, edit, taken))
        case MakeDirectory():
            return edit if _free(root, path, edit, False) == edit.path else None
        case Remove():
            kept = overtaken or is_pinned(current) or (isinstance(current, Directory) and current.children)
            return None if kept else edit
        case SetAttributes():
            return None if overtaken else edit
        case Move():
            target = unpack_path(edit.target)
            occupant = find(root, target)
            problem = move_problem(current, occupant)
            if not delayed and problem:
                raise OSError(problem, os.strerror(problem))
            if delayed and overtaken:
                return None
            taken = delayed and occupant is not None and bool(problem or version_of(occupant) != change.seen_target)
            return replace(edit, target=_free(root, target, edit, taken))


def is_pinned(entry: object) -> bool:
    return isinstance(entry, File) and entry.pinned


def move_problem(source: Entry | None, target: Entry | None) -> int:
    """The errno with which `rename` refuses, or 0."""
    if source is None:
        return errno.ENOENT
    if target is None:
        return 0
    if is_pinned(target):
        return errno.EPERM
    if not isinstance(source, Directory):
        return errno.EISDIR if isinstance(target, Directory) else 0
    if not isinstance(target, Directory):
        return errno.ENOTDIR
    return errno.ENOTEMPTY if target.children else 0


def _free(root: Directory, path: Path, edit: Edit, taken: bool) -> bytes:
    """`path`, with a conflict name for a parent that is no directory, and for the last name if it is `taken`."""
    names = list(path)
    parent: Entry | None = root
    for depth, name in enumerate(path[:-1]):
        parent = parent.children.get(name) if isinstance(parent, Directory) else None
        if parent is not None and not isinstance(parent, Directory):
            names[depth] = _conflict_name(name, edit)
    if taken:
        names[-1] = _conflict_name(path[-1], edit)
    return pack_path(tuple(names))


def _conflict_name(name: str, edit: Edit) -> str:
    """The suffix stays last, because loaders go by it."""
    stem, suffix = os.path.splitext(name)
    cause = b"%d %b" % (edit.at_ns, version_of(edit.entry) if isinstance(edit, Put) else edit.path)
    ending = f".conflict-{digest_of(cause)[:6].hex()}{suffix[:16]}"
    return os.fsdecode(os.fsencode(stem)[: NAME_MAX - len(os.fsencode(ending))]) + ending
