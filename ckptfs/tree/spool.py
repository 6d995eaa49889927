"""The local files that hold written bytes until they are stored."""

import fcntl
import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import suppress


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

    def close(self, keep: bool) -> None:
        if self._open:
            self._open = False
            if not keep:
                shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)


class SpoolFile:
    """A sparse file with bytes at the offsets that they have in the user's file. It goes with its last user."""

    def __init__(self, spool: Spool, name: str, flags: int = 0) -> None:
        self.name = name
        self.path = os.path.join(spool.path, name)
        self.fd = os.open(self.path, os.O_RDWR | flags, 0o600)
        weakref.finalize(self, _release, spool, name, self.fd).atexit = False

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.fd, length, offset)

    def write(self, offset: int, data: bytes) -> None:
        done = os.pwrite(self.fd, data, offset)
        while done < len(data):
            done += os.pwrite(self.fd, memoryview(data)[done:], offset + done)


def _release(spool: Spool, name: str, fd: int) -> None:
    spool.discard(name)
    os.close(fd)
