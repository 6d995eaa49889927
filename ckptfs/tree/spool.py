"""The local files that hold written bytes until they are stored."""

import fcntl
import functools
import os
import queue
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

_WORTH_A_THREAD = 256 << 10
_MAX_BEHIND = 16  # writes of at most 1 MiB
_RESERVED_AHEAD = 32 << 20


class Spool:
    """One daemon's directory under the cache. It is locked while that daemon lives."""

    def __init__(self, path: str) -> None:
        """Raises BlockingIOError if the directory is in use."""
        self.path = path
        self.name = os.path.basename(path)
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._open = True
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise
        # No executor, whose lock could deadlock in a finalizer.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="spool", daemon=True).start()

    @classmethod
    def create(cls, cache_dir: str) -> "Spool":
        root = os.path.join(cache_dir, "spool")
        os.makedirs(root, mode=0o700, exist_ok=True)
        # Locked under a hidden name first, or a daemon that starts now could take it for abandoned.
        name = secrets.token_hex(12)
        os.mkdir(os.path.join(root, f".{name}"), 0o700)
        spool = cls(os.path.join(root, f".{name}"))
        os.rename(spool.path, os.path.join(root, name))
        spool.path, spool.name = os.path.join(root, name), name
        return spool

    def abandoned(self) -> Iterator["Spool"]:
        """The spools beside this one whose daemons have died, oldest first, now locked by this process."""
        found = []
        for entry in os.scandir(os.path.dirname(self.path)):
            with suppress(OSError):
                if not entry.name.startswith("."):
                    found.append((entry.stat().st_mtime, entry.path))
        for _, path in sorted(found):
            try:
                yield Spool(path)
            except (BlockingIOError, FileNotFoundError):
                continue

    def new_file(self) -> "SpoolFile":
        return SpoolFile(self, secrets.token_hex(8), os.O_CREAT | os.O_EXCL)

    def discard(self, name: str) -> None:
        if self._open:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self.path, name))

    def later(self, job: Callable[[], object]) -> None:
        """Have another thread do `job`, in order. Nobody hears of an OSError from it."""
        self._jobs.put(job) if self._open else job()

    @property
    def is_behind(self) -> bool:
        return self._jobs.qsize() >= _MAX_BEHIND

    def wait_for_jobs(self) -> None:
        done = threading.Event()
        self.later(done.set)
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


class SpoolFile:
    """A sparse file with bytes at the offsets that they have in the user's file. It goes with its last user.

    One thread at a time may write. Large writes at the end go to another core, into room that is reserved first, so
    that a full disk still fails the write itself.
    """

    def __init__(self, spool: Spool, name: str, flags: int = 0) -> None:
        self.name = name
        self.path = os.path.join(spool.path, name)
        self.fd = os.open(self.path, os.O_RDWR | flags, 0o600)
        self._spool = spool
        self._end = self._reserved = 0
        self._behind: dict[int, bytes] = {}  # by offset, until they are written
        self._catching_up = threading.Lock()
        weakref.finalize(self, _release, spool, name, self.fd).atexit = False

    def read(self, offset: int, length: int) -> bytes:
        self._catch_up(offset + length)
        return os.pread(self.fd, length, offset)

    def write(self, offset: int, data: bytes) -> None:
        earlier_end, self._end = self._end, max(self._end, offset + len(data))
        if offset < earlier_end or self._spool.is_behind or len(self._behind) > _MAX_BEHIND:
            self._catch_up(self._end)
        elif (len(data) >= _WORTH_A_THREAD or (data and self._behind)) and self._reserve(offset):
            self._behind[offset] = data
            self._spool.later(functools.partial(self._catch_up, self._end))
            return
        self._write(offset, data)

    def settle(self) -> None:
        """Return when the kernel has all that was written, so that it outlives this process."""
        self._catch_up(self._end)
        if self._reserved > self._end:
            os.ftruncate(self.fd, self._end)
            self._reserved = self._end

    def _reserve(self, offset: int) -> bool:
        if self._end > self._reserved:
            end = self._end + min(self._end, _RESERVED_AHEAD)
            try:
                os.posix_fallocate(self.fd, offset, end - offset)
            except OSError:
                return False
            self._reserved = end
        return True

    def _catch_up(self, end: int) -> None:
        """Write what is behind and starts before `end`. What fails is kept, for the next caller to try."""
        for offset in [offset for offset in self._behind.copy() if offset < end]:
            with self._catching_up:
                if data := self._behind.get(offset):
                    self._write(offset, data)
                    del self._behind[offset]

    def _write(self, offset: int, data: bytes) -> None:
        done = os.pwrite(self.fd, data, offset)
        while done < len(data):
            done += os.pwrite(self.fd, memoryview(data)[done:], offset + done)


def _release(spool: Spool, name: str, fd: int) -> None:
    spool.discard(name)
    spool.later(functools.partial(os.close, fd))  # freeing the pages of a large file takes long
