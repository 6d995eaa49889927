"""The versions that a store still has of each file. Times are whole milliseconds by the store's clock."""

from collections import defaultdict
from dataclasses import dataclass, replace

from rpds import List

from ckptfs.store.hidden_objects import hidden_objects
from ckptfs.store.log.entries import Directory, File, Path, find, pack_path, unpack_path, walk
from ckptfs.store.log.state import Retired, State
from ckptfs.store.store import Store


@dataclass(frozen=True)
class Version:
    """One version of the file at a path, and when it was there."""

    path: Path
    file: File
    since: int | None  # when it came to this path; None for a last whole checkpoint that has outlived its record
    until: int | None  # when it was replaced or deleted; None for the current one
    removed_by: str = ""  # who did that
    deleted: bool = False
    last_whole: bool = False  # the current version is cut short, and holds on to this one

    def stood_at(self, time: int) -> bool:
        if self.since is None:
            return False
        return time == self.since or (self.since < time and (self.until is None or time < self.until))


def restorable_state(store: Store, state: State, runs: Directory) -> State:
    """Return `state` with the tree `runs`, and with hidden external objects in its history: they can be restored."""
    marks = (mark for mark in hidden_objects(store, state) if not mark.path.endswith(b"/"))
    hidden = [Retired(mark.path, mark.file, mark.at_ns / 1e9, mark.author) for mark in marks]
    history = sorted([*state.history, *hidden], key=lambda retired: -retired.until) if hidden else state.history
    return replace(state, root=runs, history=List(history))


def stored_state(store: Store, path: Path) -> State:
    """Return the tree and the history as the log last saw them, complete below `path`."""
    return restorable_state(store, store.log.state, store.runs(path))


def versions(state: State, path: Path) -> dict[Path, list[Version]]:
    """Return the versions of each file at or below `path`, oldest first."""
    packed = pack_path(path)
    found = defaultdict[Path, list[tuple[File, int | None, str]]](list)
    for retired in reversed(list(state.history)):
        if not path or retired.path == packed or retired.path.startswith(packed + b"/"):
            found[unpack_path(retired.path)].append((retired.file, _milliseconds(retired.until), retired.removed_by))
    top = find(state.root, path)
    for below, entry in walk(top, path) if top else ():
        if isinstance(entry, File):
            found[below].append((entry, None, ""))
    return {each: _timeline(each, files, find(state.root, each) is None) for each, files in found.items()}


def is_cut_short(file: File) -> bool:
    """Return whether a file is a truncated checkpoint, or an empty file that replaced a checkpoint."""
    return file.content.truncated or file.last_whole is not None


def _timeline(path: Path, files: list[tuple[File, int | None, str]], gone: bool) -> list[Version]:
    line: list[Version] = []
    earliest = 0
    for file, until, removed_by in files:
        whole = file.last_whole
        # A renamed file was saved before it came here, and one commit can hold several versions. Each needs a time
        # that names it alone.
        since = max(_milliseconds(file.saved), earliest)
        if whole and all(each.file.content.id != whole.id for each in line):
            line.append(Version(path, File(whole, file.mode, file.mtime_ns), None, since))
        if whole and until is None:
            line = [replace(each, last_whole=each.file.content.id == whole.id) for each in line]
        line.append(Version(path, file, since, until, removed_by))
        earliest = max(since + 1, until or 0)
    line[-1] = replace(line[-1], deleted=gone)
    return line


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
