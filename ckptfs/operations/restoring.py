"""Restores earlier versions of files in one commit. The files that they replace go to the history."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from ckptfs.catalog import file_names, pointers
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.lookup import shown
from ckptfs.catalog.models import Models
from ckptfs.errors import Damaged, NotFound, UsageError
from ckptfs.operations.history import Version, is_cut_short, restorable_state, versions
from ckptfs.operations.rollback.pointer_files import was_further_on
from ckptfs.store.data.upload import Stale
from ckptfs.store.log.entries import Directory, File, Path, Symlink, find, unpack_path, version_of
from ckptfs.store.log.state import State, contents_of
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit


@dataclass(frozen=True)
class Restored:
    """The outcome of a restore."""

    versions: list[Version] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)  # why others were left as they are


def restore(store: Store, path: Path, at: int | None = None) -> Restored:
    """Restore the file at `path` or the files below it; with `at`, in milliseconds, as they were then."""

    def build(transaction: Transaction) -> Restored:
        done = Restored()
        state = restorable_state(store, transaction.state, transaction.root)
        chosen = _choose(state, path, at)
        for version in chain(chosen, _pointers_to(store, transaction, state, chosen)):
            if obstacle := _obstacle(transaction.root, version.path):
                done.blocked.append(f"{shown(version.path)!r} is not restored: {obstacle}")
                continue
            _rely_on(transaction, version)
            transaction.put(version.path, replace(version.file, pinned=False))
            done.versions.append(version)
        return done

    try:
        done = commit(store, build, scope=path)
    except Stale:
        raise Damaged(f"nothing was restored: data of {shown(path)!r} was collected meanwhile; try again") from None
    if done.blocked and not done.versions:
        raise UsageError(done.blocked[0])
    return done


def _choose(state: State, path: Path, at: int | None) -> list[Version]:
    """Return the versions to restore, most recently removed first: if a name was a file and a directory, that wins."""
    lines, name, current = versions(state, path), repr(shown(path)), find(state.root, path)
    if isinstance(current, File):
        lines = {path: lines[path]}
    elif isinstance(current, Directory):
        lines.pop(path, None)
    if at is None:
        chosen = [_earlier(line) for each, line in lines.items() if each == path or _needs_restoring(line)]
    else:
        chosen = [next((each for each in reversed(line) if each.stood_at(at)), None) for line in lines.values()]
    found = [each for each in chosen if each and (each.path == path or not _is_temporary(each.path, path))]
    if found:
        changed = [each for each in found if version_of(each.file) != version_of(find(state.root, each.path))]
        return sorted(changed, key=lambda each: (-(each.until or 0), each.path))
    if at is not None:
        raise NotFound(f"nothing is kept of {name} as it was at that time: `ckptfs log` lists the versions")
    if isinstance(current, Directory):
        raise NotFound(f"nothing that was deleted or cut short below {name} is kept: to undo overwrites, add --at")
    raise NotFound(f"no earlier version of {name} is kept")


def _pointers_to(store: Store, transaction: Transaction, state: State, chosen: list[Version]) -> Iterator[Version]:
    """Yield the pointer files that `rm` turned away from a step that is back now, and may seem unfinished without them.

    Such a pointer last changed in the commit that deleted the step, and went back to an earlier step then.
    """
    deleted = [each for each in chosen if each.deleted]
    times, paths = {each.until for each in deleted}, {each.path for each in chosen}
    above = {each.path[:end] for each in deleted for end in range(len(each.path))}
    for path in {unpack_path(each.path) for each in state.history} - paths:
        if path[-1] in pointers.BY_NAME and path[:-1] in above:
            last = [each for each in versions(state, path)[path] if each.until][-1]
            if last.until in times and was_further_on(Models(StoredContents(store)), transaction.root, path, last.file):
                yield last


def _needs_restoring(line: list[Version]) -> bool:
    return line[-1].until is not None or is_cut_short(line[-1].file)


def _is_temporary(path: Path, top: Path) -> bool:
    return any(map(file_names.is_temporary, path[len(top) :]))


def _earlier(line: list[Version]) -> Version | None:
    """Return the newest whole version other than the current one. A deleted file falls back on a truncated one."""
    last = line[-1]
    current = last.file.content.id if last.until is None else None
    others = [each for each in reversed(line) if each.file.content.id != current]
    if whole := last.file.last_whole:
        return next(each for each in others if each.file.content.id == whole.id)
    return next((each for each in others if not is_cut_short(each.file)), None if current else last)


def _obstacle(root: Directory, path: Path) -> str:
    """Say why a restored file may not go to `path`, if so: a pin, or an entry that the history would not keep."""
    for depth in range(1, len(path)):
        if isinstance(find(root, path[:depth]), File | Symlink):
            return f"{shown(path[:depth])!r} is no directory now; move it away"
    current = find(root, path)
    if isinstance(current, Directory | Symlink):
        return f"it is a {'directory' if isinstance(current, Directory) else 'symbolic link'} now; move that away"
    return "it is pinned; run `ckptfs unpin` first" if is_pinned(current) else ""


def _rely_on(transaction: Transaction, version: Version) -> None:
    """Raise unless the store has all of the version's chunks, and have the commit check that again."""
    try:
        whole = all(map(transaction.reuse, contents_of(version.file)))
    except Damaged:
        whole = False
    if not whole:
        raise Damaged(f"nothing was restored: that version of {shown(version.path)!r} is damaged or was collected")
