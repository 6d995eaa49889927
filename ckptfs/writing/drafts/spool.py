"""The local files that hold written bytes until they are stored."""

import errno
import fcntl
import functools
import gc
import os
import queue
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.cache import make_private_directory

_WORTH_A_THREAD = 256 << 10
_MAX_DEFERRED = 16  # writes of at most 1 MiB
_RESERVED_AHEAD = 32 << 20
_COPIED_AT_ONCE = 1 << 20
_PROBE_SIZE = 64 << 10


class Spool:
    """One daemon's directory under the cache. It is locked while that daemon lives, and made again if it is removed."""

    def __init__(self, path: str, lock: int) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self._sweep_due = False
        self._lock = lock
        self._restoring = threading.Lock()
        self._open = True
        # No executor, whose lock could deadlock in a finalizer.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="spool", daemon=True).start()

    @classmethod
    def create(cls, cache_dir: str) -> "Spool":
        path = os.path.join(cache_dir, "spool", secrets.token_hex(12))
        return cls(path, _make_locked(path))

    def orphans(self) -> Iterator["Spool"]:
        """The spools beside this one whose daemons have died, oldest first, now locked by this process."""
        found = []
        with suppress(FileNotFoundError), os.scandir(os.path.dirname(self.path)) as entries:
            for entry in entries:
                with suppress(OSError):
                    if not entry.name.startswith(".") and entry.name != self.name:
                        found.append((entry.stat().st_mtime, entry.path))
        for _, path in sorted(found):
            try:
                lock = _locked(path)
            except (BlockingIOError, FileNotFoundError, NotADirectoryError):
                continue
            yield Spool(path, lock)

    def new_file(self) -> "SpoolFile":
        self.restore()
        return SpoolFile(self, secrets.token_hex(8), os.O_CREAT | os.O_EXCL)

    def restore(self) -> None:
        """Make the directory again if it was removed."""
        with self._restoring:
            if self._open and not os.path.exists(self.path):
                _replace_descriptor(self._lock, _make_locked(self.path))

    def restore_file(self, path: str, fd: int) -> None:
        """If the file that `fd` has open was removed, copy it back to `path`. Nobody may write to it meanwhile."""
        if os.path.exists(path) or not self._open:
            return
        self.restore()
        scratch = f"{path}.copy"  # half a copy must not pass for the file after a crash
        copy = os.open(scratch, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            _copy_sparse(fd, copy)
            os.fdatasync(copy)
            os.rename(scratch, path)
        except OSError:
            os.close(copy)
            self.discard(os.path.basename(scratch))
            raise
        _replace_descriptor(fd, copy)

    def replace_file(self, path: str, fd: int, data: bytes) -> None:
        """Give the file that `fd` has open other bytes, in one step."""
        with open(scratch := f"{path}.new", "w+b", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(data)
            file.flush()
            os.rename(scratch, path)
            os.dup2(file.fileno(), fd, inheritable=False)

    def probe(self) -> None:
        """Raise the OSError that a write to a new file would meet now."""
        self.new_file().write(0, bytes(_PROBE_SIZE))

    def statfs(self) -> os.statvfs_result:
        return os.fstatvfs(self._lock)

    def schedule_sweep(self) -> None:
        """Call this after an error, whose traceback may keep spool files open."""
        self._sweep_due = True

    def sweep_if_due(self) -> None:
        if self._sweep_due:
            self.sweep()

    def sweep(self) -> None:
        """Run the garbage collector to free unused spool files: an exception and its frames often form a cycle."""
        self._sweep_due = False
        gc.collect()
        self.wait_for_jobs()

    def discard(self, name: str) -> None:
        if self._open:
            with suppress(OSError):  # it then goes with the directory
                os.unlink(os.path.join(self.path, name))

    def defer(self, job: Callable[[], object]) -> None:
        """Have another thread do `job`, in order. An OSError from it is ignored."""
        self._jobs.put(job) if self._open else job()

    @property
    def is_behind(self) -> bool:
        return self._jobs.qsize() >= _MAX_DEFERRED

    def wait_for_jobs(self) -> None:
        done = threading.Event()
        self.defer(done.set)
        done.wait()

    def close(self, keep: bool) -> None:
        if self._open:
            self._open = False
            self._jobs.put(None)
            if not keep:
                shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)

    def _work(self) -> None:
        while job := self._jobs.get():
            with suppress(OSError):
                job()
            del job  # it may be a file's last user


class NamelessSpool(Spool):
    """Spool files for a process that leaves nothing to recover. They have no names, and are written by the caller."""

    def __init__(self, directory: str) -> None:
        self.path = directory
        self._open = False

    def new_file(self) -> "SpoolFile":
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
            return SpoolFile(self, "", fd=os.dup(file.fileno()))

    def statfs(self) -> os.statvfs_result:
        return os.statvfs(self.path)

    @property
    def is_behind(self) -> bool:
        return True


class SpoolFile:
    """A sparse file with bytes at the offsets that they have in the user's file. It is removed once unused.

    One thread at a time may write. Large writes at the end go to another core, into room that is reserved first, so
    that a full disk still fails the write itself.
    """

    def __init__(self, spool: Spool, name: str, flags: int = 0, fd: int | None = None) -> None:
        self.name = name
        self.path = os.path.join(spool.path, name)
        self.fd = os.open(self.path, os.O_RDWR | flags, 0o600) if fd is None else fd
        self._spool = spool
        self._end = self._reserved = self._written = 0
        self._deferred: dict[int, Bytes] = {}  # by offset, until they are written
        self._writing = threading.RLock()
        weakref.finalize(self, _release, spool, name, self.fd).atexit = False

    def read(self, offset: int, length: int) -> bytes:
        self._catch_up(offset + length)
        return os.pread(self.fd, length, offset)

    def write(self, offset: int, data: Bytes) -> None:
        self._written += len(data)
        earlier_end, self._end = self._end, max(self._end, offset + len(data))
        if offset < earlier_end or self._spool.is_behind or len(self._deferred) > _MAX_DEFERRED:
            self._catch_up(self._end)
        elif (len(data) >= _WORTH_A_THREAD or (data and self._deferred)) and self._reserve(offset):
            self._deferred[offset] = data
            self._spool.defer(functools.partial(self._catch_up, self._end))
            return
        self._write(offset, data)

    def room_taken(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    def finish_writes(self) -> None:
        """Return when the kernel has all that was written, so that it outlives this process."""
        self._catch_up(self._end)
        if self._reserved > self._end:
            os.ftruncate(self.fd, self._end)
            self._reserved = self._end

    def restore(self) -> None:
        """Put the file back if it was removed, so that the next daemon would find it."""
        with self._writing:
            self._spool.restore_file(self.path, self.fd)

    def _reserve(self, offset: int) -> bool:
        if self._end > self._reserved:
            end = self._end + min(self._written // 4, _RESERVED_AHEAD)
            try:
                os.posix_fallocate(self.fd, offset, end - offset)
            except OSError:
                return False
            self._reserved = end
        return True

    def _catch_up(self, end: int) -> None:
        """Do the deferred writes that start before `end`. What fails is kept, for the next caller to try."""
        for offset in [offset for offset in self._deferred.copy() if offset < end]:
            with self._writing:
                if data := self._deferred.get(offset):
                    self._write(offset, data)
                    del self._deferred[offset]

    def _write(self, offset: int, data: Bytes) -> None:
        with self._writing:
            write_at(self.fd, offset, data)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_at(fd: int, offset: int, data: Bytes) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


def _locked(path: str) -> int:
    """Open and lock a directory. Raises BlockingIOError if it is in use."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _make_locked(path: str) -> int:
    """Make and lock a directory: under a hidden name first, or another daemon could take it for an orphan."""
    root, name = os.path.split(path)
    make_private_directory(root)
    hidden = os.path.join(root, f".{name}")
    os.makedirs(hidden, 0o700, exist_ok=True)
    fd = _locked(hidden)
    try:
        os.rename(hidden, path)
    except OSError:
        os.close(fd)
        raise
    return fd


def _replace_descriptor(fd: int, new: int) -> None:
    """Point `fd` at another file. It keeps its number, which other threads may be using."""
    try:
        os.dup2(new, fd, inheritable=False)
    finally:
        os.close(new)


def _copy_sparse(source: int, target: int) -> None:
    size, position = os.fstat(source).st_size, 0
    os.ftruncate(target, size)
    while position < size:
        try:
            position = os.lseek(source, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        write_at(target, position, os.pread(source, _COPIED_AT_ONCE, position))
        position += _COPIED_AT_ONCE


def _release(spool: Spool, name: str, fd: int) -> None:
    spool.discard(name)
    spool.defer(functools.partial(os.close, fd))  # freeing the pages of a large file takes long
