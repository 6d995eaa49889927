"""runs/ as an fsspec filesystem: `ckptfs://gpt2/last.ckpt` is `runs/gpt2/last.ckpt` of the store in CKPTFS_STORE."""

import errno
import functools
import io
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import fsspec

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import Concat, Slice, blocks
from ckptfs.api.connection import Address, Connection, split_path
from ckptfs.api.fsspec.open_files import FileReader, FileWriter
from ckptfs.api.scratch import ScratchFile
from ckptfs.catalog import file_names
from ckptfs.catalog.members import follow
from ckptfs.errors import UsageError
from ckptfs.store.log.edits import Edit, MakeDirectory, Move, Put, Remove
from ckptfs.store.log.entries import (
    Directory,
    Entry,
    File,
    Path,
    Symlink,
    find,
    is_external,
    pack_path,
    version_of,
    walk,
)
from ckptfs.store.log.state import State
from ckptfs.writing.conflicts import is_pinned, move_problem
from ckptfs.writing.saver import NewFile

STORE_VARIABLE = "CKPTFS_STORE"


class _WithStore(type(fsspec.AbstractFileSystem)):  # type: ignore[misc]
    """fsspec keeps one instance for each set of options, so the store must be among them."""

    def __call__(cls, store: str | None = None, **options: Any) -> Any:
        if not (store := store or os.environ.get(STORE_VARIABLE)):
            raise UsageError(f"ckptfs:// needs a store: set {STORE_VARIABLE}, or pass the storage option `store`")
        return super().__call__(store=os.fspath(store), **options)


class CkptfsFileSystem(fsspec.AbstractFileSystem, metaclass=_WithStore):  # type: ignore[misc]
    """Takes `store`, and the keywords of `ckptfs.open`. A file is stored when it is closed without an error."""

    protocol = "ckptfs"

    def __init__(self, store: str, **options: Any) -> None:
        own = {
            name: options.pop(name)
            for name in ("endpoint_url", "cache_dir", "cache_size", "deadline")
            if name in options
        }
        super().__init__(**options)
        self._connection = Connection(Address(store, **own))

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        names = self._names(path)
        return _details(names, _entry(self._root(names), names))

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        names = self._names(path)
        entry = _entry(self._root(names), names)
        paths = [(*names, name) for name in sorted(entry.children)] if isinstance(entry, Directory) else [names]
        root = self._linked(paths)
        found = [_details(each, target) for each in paths if (target := follow(root, each))]
        return found if detail else [each["name"] for each in found]

    def exists(self, path: str, **kwargs: Any) -> bool:
        """fsspec's own takes any error for a no, and a job would then start afresh because of an outage."""
        return self._find(path) is not None

    def isdir(self, path: str) -> bool:
        return isinstance(self._find(path), Directory)

    def isfile(self, path: str) -> bool:
        return isinstance(self._find(path), File)

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], timezone.utc)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        if not create_parents:
            _entry(self._root(parent := self._names(path)[:-1]), parent)
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        names = self._names(path)

        def plan(state: State) -> list[Edit]:
            _check_parents(state.root, names)
            if (entry := follow(state.root, names)) and not (exist_ok and isinstance(entry, Directory)):
                raise _error(errno.EEXIST, names)
            return [] if entry else [MakeDirectory(pack_path(names), time.time_ns())]

        self._commit(plan, names)

    def rmdir(self, path: str) -> None:
        self._remove(
            [path],
            lambda entry: errno.ENOTDIR if not isinstance(entry, Directory) else errno.ENOTEMPTY * bool(entry.children),
        )

    def rm_file(self, path: str) -> None:
        self._remove([path], lambda entry: errno.EISDIR * isinstance(entry, Directory))

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        """In one commit."""
        if maxdepth is not None:
            raise UsageError("ckptfs:// removes a directory whole or not at all: leave out maxdepth")
        given = [path] if isinstance(path, str) else path
        paths = [each for it in given for each in ([it] if self.exists(it) else self.expand_path(it))]
        self._remove(paths, lambda entry: errno.EISDIR * (isinstance(entry, Directory) and not recursive))

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        """Takes no time and no space."""
        source, target = self._names(path1), self._names(path2)
        if is_external(external := self._find(path1)) and isinstance(external, File):  # but for an external object
            with self._open(path2, "wb") as copy:
                copy.writelines(blocks(self._connection.saver.contents.open_whole(external.content)))
            return

        def plan(state: State) -> list[Edit]:
            entry, now = _entry(state.root, source), time.time_ns()
            if isinstance(entry, Directory):
                _check_parents(state.root, (*target, ""))
                return [MakeDirectory(pack_path(target), now)]
            _check_writable(state.root, target)
            return [Put(pack_path(target), now, File(entry.content, entry.mode, now))]

        self._commit(plan, source, target)

    def mv(self, path1: str | list[str], path2: str, maxdepth: int | None = None, **kwargs: Any) -> None:
        """As the command `mv`. fsspec's own removes the sources whatever became of their copies."""
        if maxdepth is not None or not isinstance(path2, str):
            raise UsageError("ckptfs:// moves whole directories to one place: leave out maxdepth, and give one target")
        if isinstance(path1, str) and self.exists(path1):
            self._move(self._names(path1), self._names(path2), path2.endswith("/"))
            return
        found, directory = map(self._names, self.expand_path(path1)), self._names(path2)
        sources: dict[Path, Path] = {}
        for source in (it for it in found if directory[: len(it)] != it):  # a pattern may match where they are to go
            _entry(self._root(source), source)
            if sources.setdefault(source[-1:], source) != source:  # the second would replace the first
                raise _error(errno.EEXIST, directory + source[-1:])
        for source in sources.values():
            self._move(source, directory, inside=True)

    def _move(self, source: Path, given: Path, inside: bool) -> None:
        def checked_target(root: Directory) -> Path:
            is_inside = given != source and (inside or isinstance(find(root, given), Directory))
            target = (*given, *source[-1:]) if is_inside else given
            if target != source:
                _check_parents(root, target)
                problem = move_problem(find(root, source), find(root, target))
                if problem := problem or errno.EINVAL * (target[: len(source)] == source):
                    raise _error(problem, target)
            return target

        def plan(state: State) -> list[Edit]:
            return [Move(pack_path(source), time.time_ns(), pack_path(checked_target(state.root)))]

        places = source, given, (*given, *source[-1:])
        self._root(source, deep=True)
        root = self._root(*places)
        target, moved = checked_target(root), dict(walk(find(root, source) or Directory()))
        if target == source:
            return
        if not any(map(is_external, moved.values())):
            self._commit(plan, *places)
            return
        for below in moved:  # an external object stays at its key
            self.cp_file("/".join(source + below), "/".join(target + below))
        self.rm("/".join(source), recursive=True)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> io.BufferedIOBase:
        if mode not in ("rb", "wb", "xb", "ab"):
            raise UsageError(f"ckptfs:// opens a file to read, write, create or append, not with the mode {mode!r}")
        names, saver = self._names(path), self._connection.saver
        root = self._root(names)
        if mode == "rb":
            entry = _entry(root, names)
            if isinstance(entry, Directory):
                raise _error(errno.EISDIR, names)
            saver.lineage.note(names, entry.content)
            return FileReader(self._connection, entry.content)

        def check(state: State) -> list[Edit]:
            _check_writable(state.root, names)
            if mode == "xb" and find(state.root, names):
                raise _error(errno.EEXIST, names)
            return []

        self._connection.require_writable()
        check(State(root=root))

        before = follow(root, names) if mode == "ab" else None
        start = before.content.size if isinstance(before, File) else 0

        def store(source: Source) -> None:
            if mode == "ab":
                self._append(names, Slice(source, start, source.size - start))
            else:
                self._connection.saver.save({names: NewFile(source)}, check, merged=True)

        is_log = mode == "ab" or not (follow(root, names) or file_names.names_a_checkpoint(names[-1]))
        return FileWriter(ScratchFile(saver.store), start, store, autocommit, is_log)

    def _append(self, names: Path, added: Source) -> None:
        """To the file as it is at the commit: another process may have appended since it was opened."""

        def check(before: Entry | None, state: State) -> list[Edit]:
            _check_writable(state.root, names)
            if version_of(follow(state.root, names)) != version_of(before):
                raise _ChangedMeanwhile
            return []

        saver = self._connection.saver
        while True:
            before = follow(self._root(names), names)
            old = [saver.contents.open_whole(before.content)] if isinstance(before, File) else []
            whole = Concat((part.size, functools.partial(Slice, part, 0, part.size)) for part in (*old, added))
            with suppress(_ChangedMeanwhile):
                saver.save({names: NewFile(whole, growing=True)}, functools.partial(check, before), merged=True)
                return

    def _remove(self, paths: Sequence[str], problem: Callable[[Entry], int]) -> None:
        def plan(state: State) -> list[Edit]:
            for names in map(self._names, paths):
                if (entry := find(state.root, names)) is None:
                    raise _error(errno.ENOENT, names)
                is_held = not names or any(is_pinned(each) for _, each in walk(entry))
                if number := problem(entry) or errno.EPERM * is_held:
                    raise _error(number, names)
            return [Remove(pack_path(self._names(path)), time.time_ns()) for path in paths]

        self._commit(plan, *map(self._names, paths), deep=True)

    def _commit(self, plan: Callable[[State], Sequence[Edit]], *paths: Path, deep: bool = False) -> None:
        self._connection.require_writable()
        self._root(*paths, deep=deep)
        self._connection.saver.store.commit_merged(plan)

    def _find(self, path: str) -> File | Directory | None:
        return follow(self._root(names := self._names(path)), names)

    def _root(self, *paths: Path, deep: bool = False) -> Directory:
        """The newest tree, with the external objects at `paths` and in them, and if `deep` with all below them."""
        store = self._connection.saver.store
        store.log.refresh()
        for path in paths:
            store.external.look(path[:-1])
            store.external.look(path, deep)
        return self._linked(paths)

    def _linked(self, paths: Sequence[Path]) -> Directory:
        """The tree as far as it is listed; all of it if a link on these paths may lead to what is not."""
        store = self._connection.saver.store
        root = store.merged(store.log.state, store.external.root).root
        for path in paths:
            has_link = any(isinstance(find(root, path[: end + 1]), Symlink) for end in range(len(path)))
            if has_link and not isinstance(follow(root, path), File):
                return store.runs()
        return root

    def _names(self, path: str) -> Path:
        return split_path(self._strip_protocol(path))


class _ChangedMeanwhile(Exception):
    """A file has changed since it was read."""


def _entry(root: Directory, names: Path) -> File | Directory:
    if (entry := follow(root, names)) is None:
        raise _error(errno.ENOENT, names)
    return entry


def _details(names: Path, entry: File | Directory) -> dict[str, Any]:
    kind, size = ("file", entry.content.size) if isinstance(entry, File) else ("directory", 0)
    return {"name": "/".join(names), "size": size, "type": kind, "mtime": entry.mtime_ns / 1e9}


def _check_parents(root: Directory, names: Path) -> None:
    for depth in range(1, len(names)):
        if not isinstance(find(root, names[:depth]), Directory | None):
            raise _error(errno.ENOTDIR, names[:depth])


def _check_writable(root: Directory, names: Path) -> None:
    _check_parents(root, names)
    if isinstance(entry := find(root, names), Directory) or is_pinned(entry):
        raise _error(errno.EPERM if is_pinned(entry) else errno.EISDIR, names)


def _error(number: int, names: Path) -> OSError:
    return OSError(number, os.strerror(number), f"ckptfs://{'/'.join(names)}")
