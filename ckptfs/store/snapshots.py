"""Snapshots: the state at one commit, so that opening a store need not replay its whole log."""

import functools
import logging
import os

from msgspec import Struct
from rpds import HashTrieMap, List

from ckptfs.errors import Damaged
from ckptfs.store import records
from ckptfs.store.backend import ROOT, Backend
from ckptfs.store.chunk_index import IndexImage
from ckptfs.store.edits import Mark
from ckptfs.store.entries import Directory, Entry, File, Symlink
from ckptfs.store.marks import NO_MARKS, Marks
from ckptfs.store.state import Retired, State

log = logging.getLogger(__name__)

SNAPSHOTS = f"{ROOT}snapshots/"
_KEPT = 2


class _Folder(Struct, array_like=True):
    mode: int
    mtime_ns: int
    names: bytes  # joined by slashes
    entries: list[File | Symlink | int]  # a number is a later folder of the snapshot


class _Snapshot(Struct, forbid_unknown_fields=True):
    number: int
    time: float
    epoch: int
    collected: float
    folders: list[_Folder]  # the root first
    history: list[Retired]
    writers: dict[bytes, tuple[int, int]]
    index: IndexImage
    marks: list[Mark] = []


def read_newest(backend: Backend) -> tuple[State, IndexImage]:
    """The newest snapshot that is sound. The log is the truth, so without one the empty state will do."""
    for listed in reversed(list(backend.list(SNAPSHOTS))):
        try:
            if found := records.fetch(backend, listed.key, _Snapshot):
                root = _build(found.folders)
                history, writers = List(found.history), HashTrieMap(found.writers)
                marks = functools.reduce(Marks.adding, found.marks, NO_MARKS)
                state = State(found.number, found.time, found.epoch, found.collected, root, history, writers, marks)
                return state, found.index
        except Damaged:
            log.warning("the snapshot %s is damaged; reading the log in its place", listed.key)
    return State(), IndexImage()


def write(backend: Backend, state: State, index: IndexImage) -> None:
    folders, history, writers = _flatten(state.root), list(state.history), dict(state.writers.items())
    snapshot = _Snapshot(state.number, state.time, state.epoch, state.collected, folders, history, writers, index)
    snapshot.marks = list(state.marks.all())
    backend.put(f"{SNAPSHOTS}{state.number:012}", [records.seal(snapshot)])
    for listed in list(backend.list(SNAPSHOTS))[:-_KEPT]:
        if listed.key.removeprefix(SNAPSHOTS).isdigit():
            backend.delete(listed.key)


def _flatten(root: Directory) -> list[_Folder]:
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
        folders.append(_Folder(directory.mode, directory.mtime_ns, os.fsencode("/".join(names)), entries))
    return folders


def _build(folders: list[_Folder]) -> Directory:
    built: dict[int, Directory] = {}
    for number, folder in reversed(list(enumerate(folders))):
        entries: list[Entry] = [built.pop(entry) if isinstance(entry, int) else entry for entry in folder.entries]
        children = HashTrieMap(dict(zip(os.fsdecode(folder.names).split("/"), entries, strict=False)))
        built[number] = Directory(folder.mode, folder.mtime_ns, children)
    return built[0]
