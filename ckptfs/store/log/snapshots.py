"""Snapshots: the state at one commit, so that opening a store need not replay its whole log."""

import functools
import logging
import os

from msgspec import Struct
from rpds import HashTrieMap, List

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import ROOT, Backend
from ckptfs.store.log import records
from ckptfs.store.log.chunk_index import IndexImage
from ckptfs.store.log.edits import Mark
from ckptfs.store.log.entries import Directory, Entry, File, Symlink
from ckptfs.store.log.holds import Hold
from ckptfs.store.log.marks import NO_MARKS, Marks
from ckptfs.store.log.settings import Value
from ckptfs.store.log.state import Outline, Retired, State

log = logging.getLogger(__name__)

SNAPSHOTS = f"{ROOT}snapshots/"
_KEPT = 2
_COPIED = ("number", "time", "epoch", "collected", "digest", "outline", "settings", "repaired", "broken")


class _FolderRecord(Struct, array_like=True):
    mode: int
    mtime_ns: int
    names: bytes  # joined by slashes
    entries: list[File | Symlink | int]  # a number is a later folder of the snapshot


class _Snapshot(Struct, forbid_unknown_fields=True):
    number: int
    time: float
    epoch: int
    collected: float
    folders: list[_FolderRecord]  # the root first
    history: list[Retired]
    writers: dict[bytes, tuple[int, int]]
    index: IndexImage
    marks: list[Mark] = []
    digest: bytes = b""
    outline: Outline = Outline()
    settings: dict[str, Value] = {}
    repaired: float = 0.0
    broken: frozenset[int] = frozenset()
    holds: list[Hold] = []


class _IndexOnly(Struct):
    number: int
    index: IndexImage


def key_of(number: int) -> str:
    return f"{SNAPSHOTS}{number:012}"


def numbers(backend: Backend, deadline: float | None = None) -> list[int]:
    names = (listed.key.removeprefix(SNAPSHOTS) for listed in backend.list(SNAPSHOTS, deadline=deadline))
    return [int(name) for name in names if name.isdecimal()]


def read_newest(backend: Backend) -> tuple[State, IndexImage]:
    """The newest snapshot that is sound. The log is the truth, so without one the empty state will do."""
    for listed in reversed(list(backend.list(SNAPSHOTS))):
        try:
            if found := records.fetch(backend, listed.key, _Snapshot):
                root = _build(found.folders)
                history, writers = List(found.history), HashTrieMap(found.writers)
                marks = functools.reduce(Marks.adding, found.marks, NO_MARKS)
                same = {name: getattr(found, name) for name in _COPIED}
                same["holds"] = HashTrieMap({hold.id: hold for hold in found.holds})
                return State(root=root, history=history, writers=writers, marks=marks, **same), found.index
        except Damaged:
            log.warning("the snapshot %s is damaged; reading the log in its place", listed.key)
    return State(), IndexImage()


def read_index(backend: Backend, key: str) -> tuple[int, IndexImage] | None:
    """The number and the index of a snapshot, without the cost of its tree. Raises Damaged."""
    found = records.fetch(backend, key, _IndexOnly)
    return (found.number, found.index) if found else None


def write(backend: Backend, state: State, index: IndexImage) -> list[int]:
    """Returns the numbers of the snapshots that are left."""
    folders, history, writers = _flatten(state.root), list(state.history), dict(state.writers.items())
    same, marks = {name: getattr(state, name) for name in _COPIED}, list(state.marks.all())
    same["holds"] = list(state.holds.values())
    snapshot = _Snapshot(folders=folders, history=history, writers=writers, index=index, marks=marks, **same)
    backend.put(key_of(state.number), [records.seal(snapshot)])
    listed = numbers(backend)
    for number in listed[:-_KEPT]:
        backend.delete(key_of(number))
    return listed[-_KEPT:]


def _flatten(root: Directory) -> list[_FolderRecord]:
    directories, folders = [root], []
    for directory in directories:
        names = []
        entries: list[File | Symlink | int] = []
        for name, entry in directory.children.items():
            names.append(name)
            if isinstance(entry, Directory):
                entries.append(len(directories))
                directories.append(entry)
            else:
                entries.append(entry)
        folders.append(_FolderRecord(directory.mode, directory.mtime_ns, os.fsencode("/".join(names)), entries))
    return folders


def _build(folders: list[_FolderRecord]) -> Directory:
    built: dict[int, Directory] = {}
    for number, folder in reversed(list(enumerate(folders))):
        entries: list[Entry] = [built.pop(entry) if isinstance(entry, int) else entry for entry in folder.entries]
        children = HashTrieMap(dict(zip(os.fsdecode(folder.names).split("/"), entries, strict=False)))
        built[number] = Directory(folder.mode, folder.mtime_ns, children)
    return built[0]
