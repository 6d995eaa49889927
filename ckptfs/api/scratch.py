"""Temporary files on the cache's disk, for bytes that have to be on a disk before they can be stored."""

import errno
import glob
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import FileSource, Slice
from ckptfs.store.store import Store

T = TypeVar("T")

_PREFIX = "scratch-"
_ABANDONED_SECONDS = 86400
_NEARLY_FULL = 16 << 20


class ScratchFile(io.RawIOBase):
    """A nameless file that remembers a failed write, since some writers go on to `close` as if all were well."""

    def __init__(self, store: Store) -> None:
        self._store, self._pid = store, os.getpid()
        self._position = self._size = 0
        self.failure: OSError | None = None
        self._file: FileSource | None = _with_room(store, self._create)

    def contents(self) -> Source:
        """What has been written. It stays readable after `close`, and takes its room until it is dropped."""
        assert self._file
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror, self.failure.filename)
        self._file.size = self._size
        return Slice(self._file, 0, self._size)

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def truncate(self, size: int | None = None) -> int:
        end = self._position if size is None else size
        self._change(lambda descriptor: os.ftruncate(descriptor, end))
        self._size = end
        return end

    def write(self, data: Any) -> int:
        written = self._change(lambda descriptor: os.pwrite(descriptor, data, self._position))
        count = memoryview(data).nbytes if written is None else written
        self._position += count
        self._size = max(self._size, self._position)
        return count

    def close(self) -> None:
        self._file = None
        super().close()

    def _create(self) -> FileSource:
        with tempfile.TemporaryFile(dir=self._store.cache_dir, buffering=0) as file:
            return FileSource(os.dup(file.fileno()))

    def _change(self, change: Callable[[int], T]) -> T | None:
        """Does nothing in a forked child, which would flush its copy of the buffer into the parent's file."""
        if not self._file or self._pid != os.getpid():
            return None
        try:
            return _with_room(self._store, change, self._file.descriptor)
        except OSError as error:
            # A copy without the traceback, which would keep the caller's data alive.
            self.failure = OSError(error.errno, error.strerror, self._store.cache_dir)
            error.filename = self._store.cache_dir
            raise


def files_written_by(write: Callable[[str], object], store: Store) -> dict[str, Source]:
    """The files that `write` leaves in the directory that it is given. They take their room until they are dropped."""
    _remove_abandoned(store.cache_dir)
    return _with_room(store, _collect, write, store.cache_dir)


def _collect(write: Callable[[str], object], parent: str) -> dict[str, Source]:
    def fail(error: OSError) -> None:
        raise error

    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as top:
        os.mkdir(directory := f"{top}/files")
        os.mkdir(marker := f"{top}/marker")
        try:
            write(directory)
        except Exception as error:
            if shutil.disk_usage(top).free < _NEARLY_FULL:  # each framework has an error of its own for that
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), parent) from error
            raise
        paths = [f"{folder}/{name}" for folder, _, names in os.walk(directory, onerror=fail) for name in names]
        files: dict[str, Source] = {os.path.relpath(path, directory): FileSource(path) for path in paths}
        os.rmdir(marker)  # fails if the cache was emptied meanwhile, and some of the files with it
        return files


def _with_room(store: Store, action: Callable[..., T], *arguments: Any) -> T:
    """Calls `action`, and once more after making the cache directory again, or emptying the cache of a full disk."""
    try:
        return action(*arguments)
    except FileNotFoundError:
        os.makedirs(store.cache_dir, mode=0o700, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with suppress(OSError):
            store.cache.clear()
    return action(*arguments)


def _remove_abandoned(parent: str) -> None:
    """Removes the directories that killed processes left."""
    for path in glob.glob(f"{glob.escape(parent)}/{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path)
