"""runs/ as an fsspec filesystem: `ckptfs://gpt2/last.ckpt` is `runs/gpt2/last.ckpt` of the store in CKPTFS_STORE."""

import errno
import io
import os
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

import fsspec

from ckptfs.adapters.sources import Slice, blocks
from ckptfs.api.connection import Address, Connection, split_path
from ckptfs.api.fsspec.open_files import BufferedFileReader, FileWriter
from ckptfs.api.fsspec.scratch_file import ScratchFile
from ckptfs.catalog import file_names
from ckptfs.catalog.members import follow
from ckptfs.errors import UsageError
from ckptfs.store.log.entries import (
    Directory,
    Entry,
    File,
    Path,
    Symlink,
    find,
    is_external,
    walk,
)
from ckptfs.store.store import ALREADY_LISTED, Scope
from ckptfs.writing.conflicts import is_pinned, move_problem
from ckptfs.writing.holding import Holder
from ckptfs.writing.saver import NewFile
from ckptfs.writing.transaction import Transaction, commit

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
        """Raise if the store fails. fsspec's default returns False, so an outage would make a job start afresh."""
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

        def build(transaction: Transaction) -> None:
            _check_parents(transaction.root, names)
            if (entry := follow(transaction.root, names)) and not (exist_ok and isinstance(entry, Directory)):
                raise _error(errno.EEXIST, names)
            if not entry:
                transaction.make_directory(names)

        self._commit(build, names)

    def rmdir(self, path: str) -> None:
        self._remove(
            [path],
            lambda entry: errno.ENOTDIR if not isinstance(entry, Directory) else errno.ENOTEMPTY * bool(entry.children),
        )

    def rm_file(self, path: str) -> None:
        self._remove([path], lambda entry: errno.EISDIR * isinstance(entry, Directory))

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        """Remove all the paths in one commit."""
        if maxdepth is not None:
            raise UsageError("ckptfs:// removes a directory whole or not at all: leave out maxdepth")
        given = [path] if isinstance(path, str) else path
        paths = [each for it in given for each in ([it] if self.exists(it) else self.expand_path(it))]
        self._remove(paths, lambda entry: errno.EISDIR * (isinstance(entry, Directory) and not recursive))

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        """Copy a file. The copy shares the stored bytes, unless the source is an external object."""
        source, target = self._names(path1), self._names(path2)
        if is_external(external := self._find(path1)) and isinstance(external, File):
            with self._open(path2, "wb") as copy:
                copy.writelines(blocks(self._connection.saver.contents.open_whole(external.content)))
            return

        def build(transaction: Transaction) -> None:
            entry = _entry(transaction.root, source)
            if isinstance(entry, Directory):
                _check_parents(transaction.root, (*target, ""))
                transaction.make_directory(target)
            else:
                _check_writable(transaction.root, target)
                transaction.put(target, File(entry.content, entry.mode, time.time_ns()))

        self._commit(build, source, target)

    def mv(self, path1: str | list[str], path2: str, maxdepth: int | None = None, **kwargs: Any) -> None:
        """Move as the `mv` command does. fsspec's default removes the sources even if copying them has failed."""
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

        def build(transaction: Transaction) -> None:
            transaction.move(source, checked_target(transaction.root))

        places = source, given, (*given, *source[-1:])
        self._root(source, deep=True)
        root = self._root(*places)
        target, moved = checked_target(root), dict(walk(find(root, source) or Directory()))
        if target == source:
            return
        if not any(map(is_external, moved.values())):
            self._commit(build, *places)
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
            return BufferedFileReader(self._connection, entry.content)

        def check(root: Directory) -> None:
            _check_writable(root, names)
            if mode == "xb" and find(root, names):
                raise _error(errno.EEXIST, names)

        self._connection.require_writable()
        check(root)

        before = follow(root, names) if mode == "ab" else None
        start = before.content.size if isinstance(before, File) else 0

        def store(file: NewFile, holder: Holder) -> None:
            if mode == "ab":
                tail = Slice(file.source, start, file.source.size - start)
                self._connection.saver.append(names, tail, lambda: self._root(names), lambda it: check(it.root))
            else:
                self._connection.saver.save({names: file}, lambda it: check(it.root), holder=holder)

        is_log = mode == "ab" or not (follow(root, names) or file_names.names_a_checkpoint(names[-1]))
        return FileWriter(ScratchFile(saver.store, saver.lineage.bases(names)), start, store, autocommit, is_log)

    def _remove(self, paths: Sequence[str], problem: Callable[[Entry], int]) -> None:
        def build(transaction: Transaction) -> None:
            for names in map(self._names, paths):
                if (entry := find(transaction.root, names)) is None:
                    raise _error(errno.ENOENT, names)
                is_held = not names or any(is_pinned(each) for _, each in walk(entry))
                if number := problem(entry) or errno.EPERM * is_held:
                    raise _error(number, names)
            transaction.remove(*map(self._names, paths))

        self._commit(build, *map(self._names, paths), deep=True)

    def _commit(self, build: Callable[[Transaction], None], *paths: Path, deep: bool = False) -> None:
        self._connection.require_writable()
        self._root(*paths, deep=deep)
        commit(self._connection.saver.store, build)

    def _find(self, path: str) -> File | Directory | None:
        return follow(self._root(names := self._names(path)), names)

    def _root(self, *paths: Path, deep: bool = False) -> Directory:
        """Return the newest tree, complete at `paths` and directly in them, and if `deep` everywhere below them."""
        parents = [path[:-1] for path in paths]
        self._connection.saver.store.log.refresh()
        return self._linked(paths, Scope(paths, parents) if deep else Scope(directories=[*parents, *paths]))

    def _linked(self, paths: Sequence[Path], scope: Scope = ALREADY_LISTED) -> Directory:
        """Return the tree within `scope`, or the whole tree if a symbolic link on these paths may lead out of it."""
        store = self._connection.saver.store
        root = store.runs(scope)
        for path in paths:
            has_link = any(isinstance(find(root, path[: end + 1]), Symlink) for end in range(len(path)))
            if has_link and not isinstance(follow(root, path), File):
                return store.runs()
        return root

    def _names(self, path: str) -> Path:
        return split_path(self._strip_protocol(path))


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
