"""Decides what happens to a change if another machine changed the same path first.

A change is made on one tree and committed on a later one, so it records which version it saw at its path. If another
version is there by the commit, the outcome depends on whether the writer is still waiting:

- If it is (as in `close` or `rename`), the last change wins, as on a local disk.
- If it is not (the change is *delayed*: write-back, an outage, recovery after a crash), the change must not destroy a
  file that its writer never saw. A save is kept beside the other file under a conflict name, such as
  `last.conflict-1a2b3c4d5e6f.pt`.

In both cases, a delete or a change of attributes is dropped if it would hit another version, and nothing replaces a
pinned file.
"""

import errno
import os
from dataclasses import dataclass

from msgspec.structs import replace

from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Move, Put, Remove, SetAttributes
from ckptfs.store.log.entries import NAME_MAX, Directory, Entry, File, Path, find, pack_path, unpack_path, version_of
from ckptfs.store.log.records import digest_of


@dataclass(frozen=True)
class Change:
    """An edit, with the versions that it expects to find (see `version_of`)."""

    edit: Edit
    seen: bytes = b""  # the version that was at the edit's path
    seen_target: bytes = b""  # the version that was at a move's target


def resolve(root: Directory, change: Change, delayed: bool) -> Edit | None:
    """Return the edit that carries out `change` on `root`, or None if the change should be dropped.

    Raises OSError for a rename that has become impossible while its caller is still waiting.
    """
    edit = change.edit
    path = unpack_path(edit.path)
    current = find(root, path)
    has_changed = version_of(current) != change.seen
    match edit:
        case Mark():
            return edit
        case Put():
            if version_of(current) == version_of(edit.entry):
                return edit
            if edit.appended and isinstance(current, File):
                return edit
            taken = isinstance(current, Directory) or is_pinned(current)
            taken |= delayed and has_changed and current is not None
            return replace(edit, path=_conflict_free(root, path, edit, taken))
        case MakeDirectory():
            return edit if _conflict_free(root, path, edit, False) == edit.path else None
        case Remove():
            kept = has_changed or is_pinned(current) or (isinstance(current, Directory) and current.children)
            return None if kept else edit
        case SetAttributes():
            return None if has_changed else edit
        case Move():
            target = unpack_path(edit.target)
            occupant = find(root, target)
            problem = move_problem(current, occupant)
            if not delayed and problem:
                raise OSError(problem, os.strerror(problem))
            if delayed and has_changed:
                return None
            taken = delayed and occupant is not None and bool(problem or version_of(occupant) != change.seen_target)
            return replace(edit, target=_conflict_free(root, target, edit, taken))


def is_pinned(entry: object) -> bool:
    return isinstance(entry, File) and entry.pinned


def move_problem(source: Entry | None, target: Entry | None) -> int:
    """Return the errno with which renaming `source` over `target` fails, or 0 if it is allowed."""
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


def _conflict_free(root: Directory, path: Path, edit: Edit, taken: bool) -> bytes:
    """Return `path`, with a conflict name for a parent that is not a directory, and for the last name if `taken`."""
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
    """Insert a tag that is the same on every retry. It goes before the suffix, which tells loaders the format."""
    stem, suffix = os.path.splitext(name)
    cause = b"%d %b" % (edit.at_ns, version_of(edit.entry) if isinstance(edit, Put) else edit.path)
    ending = f".conflict-{digest_of(cause)[:6].hex()}{suffix[:16]}"
    return os.fsdecode(os.fsencode(stem)[: NAME_MAX - len(os.fsencode(ending))]) + ending
