"""runs/ as an fsspec filesystem: `ckptfs://gpt2/last.ckpt` is `runs/gpt2/last.ckpt` of the store in CKPTFS_STORE."""

import errno
import io
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

import fsspec

from ckptfs.adapters.sources import FileSource, SourceFile, blocks
from ckptfs.api.connection import Address, Connection, split_path
from ckptfs.errors import UsageError
from ckptfs.store.edits import Edit, MakeDirectory, Move, Put, Remove
from ckptfs.store.entries import Content, Directory, Entry, File, Path, find, is_plain, pack_path, walk
from ckptfs.store.state import State
from ckptfs.tree.conflicts import is_pinned, move_problem
from ckptfs.tree.saver import NewFile
from ckptfs.tree.step_files import follow

STORE_VARIABLE = "CKPTFS_STORE"


class CkptfsFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Takes `store`, and the keywords of `ckptfs.open`. A file is stored when it is closed without an error."""

    protocol = "ckptfs"

    def __init__(self, store: str | None = None, **options: Any) -> None:
        own = {
            name: options.pop(name)
            for name in ("endpoint_url", "cache_dir", "cache_size", "deadline")
            if name in options
        }
        super().__init__(**options)
        store = store or os.environ.get(STORE_VARIABLE)
        if not store:
            raise UsageError(f"ckptfs:// needs a store: set {STORE_VARIABLE}, or pass the storage option `store`")
        self._connection = Connection(Address(os.fspath(store), **own))

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        """fsspec keeps one instance for each set of options, so the store must be among them."""
        return {"store": os.environ[STORE_VARIABLE]} if STORE_VARIABLE in os.environ else {}

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        names = self._names(path)
        return _details(names, _entry(self._root(), names))

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        root, names = self._root(), self._names(path)
        entry = _entry(root, names)
        paths = [(*names, name) for name in sorted(entry.children)] if isinstance(entry, Directory) else [names]
        found = [_details(each, target) for each in paths if (target := follow(root, each))]
        return found if detail else [each["name"] for each in found]

    def exists(self, path: str, **kwargs: Any) -> bool:
        """fsspec's own takes any error for a no, and a job would then start afresh because of an outage."""
        return follow(self._root(), self._names(path)) is not None

    def isdir(self, path: str) -> bool:
        return isinstance(follow(self._root(), self._names(path)), Directory)

    def isfile(self, path: str) -> bool:
        return isinstance(follow(self._root(), self._names(path)), File)

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], timezone.utc)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        if not create_parents:
            _entry(self._root(), self._names(path)[:-1])
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        names = self._names(path)

        def plan(state: State) -> list[Edit]:
            _check_parents(state.root, names)
            if (entry := follow(state.root, names)) and not (exist_ok and isinstance(entry, Directory)):
                raise _error(errno.EEXIST, names)
            return [] if entry else [MakeDirectory(pack_path(names), time.time_ns())]

        self._commit(plan)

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
        if is_plain(plain := follow(self._root(), source)) and isinstance(plain, File):  # but for a plain object
            with self._open(path2, "wb") as copy:
                copy.writelines(blocks(self._connection.saver.contents.open_whole(plain.content)))
            return

        def plan(state: State) -> list[Edit]:
            entry, now = _entry(state.root, source), time.time_ns()
            if isinstance(entry, Directory):
                _check_parents(state.root, (*target, ""))
                return [MakeDirectory(pack_path(target), now)]
            _check_writable(state.root, target)
            return [Put(pack_path(target), now, File(entry.content, entry.mode, now))]

        self._commit(plan)

    def mv(self, path1: str | list[str], path2: str, maxdepth: int | None = None, **kwargs: Any) -> None:
        """As the command `mv`. fsspec's own removes the sources whatever became of their copies."""
        if maxdepth is not None or not isinstance(path2, str):
            raise UsageError("ckptfs:// moves whole directories to one place: leave out maxdepth, and give one target")
        if isinstance(path1, str) and self.exists(path1):
            self._move(self._names(path1), self._names(path2), path2.endswith("/"))
            return
        sources, directory = [self._names(each) for each in self.expand_path(path1)], self._names(path2)
        for source in sources:
            if directory[: len(source)] != source:  # a pattern may match where its files are to go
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

        root = self._root()
        target, moved = checked_target(root), dict(walk(find(root, source) or Directory()))
        if target == source:
            return
        if not any(map(is_plain, moved.values())):
            self._commit(plan)
            return
        for below in moved:  # a plain object stays at its key
            self.cp_file("/".join(source + below), "/".join(target + below))
        self.rm("/".join(source), recursive=True)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> io.BufferedIOBase:
        if mode not in ("rb", "wb", "xb", "ab"):
            raise UsageError(f"ckptfs:// opens a file to read, write, create or append, not with the mode {mode!r}")
        root, names, saver = self._root(), self._names(path), self._connection.saver
        if mode == "rb":
            entry = _entry(root, names)
            if isinstance(entry, Directory):
                raise _error(errno.EISDIR, names)
            saver.lineage.note(names, entry.content)
            return _Reading(self._connection, entry.content)

        def check(state: State) -> list[Edit]:
            _check_writable(state.root, names)
            if mode == "xb" and find(state.root, names):
                raise _error(errno.EEXIST, names)
            return []

        self._connection.require_writable()
        check(State(root=root))

        def store(source: FileSource) -> None:
            self._connection.saver.save({names: NewFile(source, growing=mode == "ab")}, check, merged=True)

        file = _Writing(saver.store.cache_dir, store, autocommit)
        if mode == "ab" and isinstance(before := follow(root, names), File):
            file.writelines(blocks(saver.contents.open_whole(before.content)))
        return file

    def _remove(self, paths: Sequence[str], problem: Callable[[Entry], int]) -> None:
        def plan(state: State) -> list[Edit]:
            for names in map(self._names, paths):
                if (entry := find(state.root, names)) is None:
                    raise _error(errno.ENOENT, names)
                is_held = not names or any(is_pinned(each) for _, each in walk(entry))
                if number := problem(entry) or errno.EPERM * is_held:
                    raise _error(number, names)
            return [Remove(pack_path(self._names(path)), time.time_ns()) for path in paths]

        self._commit(plan)

    def _commit(self, plan: Callable[[State], Sequence[Edit]]) -> None:
        self._connection.require_writable()
        self._root()
        self._connection.saver.store.commit_merged(plan)

    def _root(self) -> Directory:
        return self._connection.runs(())

    def _names(self, path: str) -> Path:
        return split_path(self._strip_protocol(path))


class _Reading(io.BufferedReader):
    def __init__(self, connection: Connection, content: Content) -> None:
        super().__init__(SourceFile(connection.saver.contents.open_whole(content)))
        self.size = content.size
        self._connection = connection  # the store is closed when nothing holds this


class _Writing(io.BufferedWriter):
    """Spools to the cache's disk, since writers seek back and the tensors' places are known only at the end."""

    def __init__(self, directory: str, store: Callable[[FileSource], None], autocommit: bool) -> None:
        descriptor, path = tempfile.mkstemp(dir=directory)
        super().__init__(io.FileIO(descriptor, "w"))
        self._source: FileSource | None = FileSource(path)
        os.unlink(path)
        self._store, self._autocommit, self._pid = store, autocommit, os.getpid()

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.flush()
            if self._source:
                self._source.size = os.fstat(self.fileno()).st_size
        except OSError:
            self.discard()
            raise
        finally:
            super().close()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        self.close()
        source, self._source = self._source, None
        if source and self._pid == os.getpid():
            self._store(source)

    def discard(self) -> None:
        self._source = None

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind:
            self.discard()
        self.close()

    def __del__(self) -> None:
        self.discard()
        self.close()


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
