"""Reading files that another process writes: whether it has finished, and never a mix of two versions."""

import ctypes
import fcntl
import functools
import os
import re
import shutil
import signal
import tempfile
import weakref
from contextlib import suppress

from ckptfs.catalog import pointers
from ckptfs.daemon.scanner import FileStatus
from ckptfs.store.log.entries import Path

BEING_WRITTEN = "is being written"

_LOG = re.compile(r".*\.tfevents\..*|.*\.(log|out|err|txt|csv|tsv|jsonl|ndjson|wandb)|log|stdout|stderr", re.DOTALL)
_HEAD = 4096
_COPY_BLOCK = 1 << 20
_ZFS = 0x2FC12FC1
# Only this machine writes to these: ext4, XFS, Btrfs, F2FS, bcachefs, tmpfs, overlayfs.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0xCA451A4E, 0x01021994, 0x794C7630, _ZFS}
_LIBC = ctypes.CDLL(None)


class NotReady(OSError):
    """A file cannot be sent as it was last seen. An OSError, so that no parser takes it for a fault of the format."""

    def __init__(self, path: Path, reason: str = BEING_WRITTEN) -> None:
        super().__init__(f"{'/'.join(path)} {reason}")
        self.path, self.reason = path, reason

    @staticmethod
    def of(path: Path, error: OSError) -> "NotReady":
        gone = isinstance(error, FileNotFoundError | NotADirectoryError | BlockingIOError)
        return NotReady(path) if gone else NotReady(path, f"cannot be read: {error.strerror}")


def is_pointer(name: str) -> bool:
    """Whether a file of this name beside the steps names the last of them."""
    return name in pointers.BY_NAME


def is_log(name: str) -> bool:
    """Return whether the name is that of a log, which is useful before it is finished."""
    return bool(_LOG.fullmatch(name)) and not is_pointer(name)


class LocalFile:
    """One version of a file, held open so that it outlasts a delete. Reading raises NotReady once it has changed."""

    def __init__(self, place: str, path: Path, version: FileStatus | None) -> None:
        self.path, self.bytes_read, self._place = path, 0, place
        self._is_copy = False
        try:
            self._fd = os.open(place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise NotReady.of(path, error) from error
        self._close = weakref.finalize(self, os.close, self._fd)
        self.version = FileStatus.of(os.fstat(self._fd))
        self.size = self.version.size
        if version and version != self.version:
            raise NotReady(path)

    def read(self, offset: int, length: int) -> bytes:
        if min(offset + length, self.size) <= _HEAD:
            return self._head[offset : offset + length]
        return self._checked(self._read(offset, length))

    def close(self) -> None:
        self._close()

    def confirm(self) -> None:
        """Raise NotReady unless all that was read is of one version."""
        with suppress(OSError):  # makes NFS ask its server
            os.close(os.open(self._place, os.O_RDONLY | os.O_NONBLOCK))
        self._checked(b"")

    @property
    def is_local(self) -> bool:
        return self._filesystem() in _LOCAL

    def has_writer(self) -> bool | None:
        """Whether any process can write to it now, by a mapping too. None where the kernel will not tell."""
        if (is_held := self.hold_off_writers()) is None:
            return None
        self.admit_writers()
        return not is_held

    def hold_off_writers(self) -> bool | None:
        """Take a lease that blocks writers until `admit_writers`. Return False if one has it open, None if unknown."""
        if not self.is_local:
            return None
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETSIG, signal.SIGURG)  # a writer that opens it meanwhile would send SIGIO
            fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return False if isinstance(error, BlockingIOError) else None
        return True

    def admit_writers(self) -> None:
        with suppress(OSError):  # none were held off, or the kernel has ended that
            fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def copy_to(self, folder: str) -> None:
        """Switch to reading from an unlinked copy in `folder`, which no writer can change."""
        with tempfile.TemporaryFile(dir=folder) as copy, open(self._fd, "rb", closefd=False) as original:
            original.seek(0)
            shutil.copyfileobj(original, copy, _COPY_BLOCK)
            copy.flush()
            self.confirm()
            self.admit_writers()
            os.dup2(copy.fileno(), self._fd, inheritable=False)
        self._is_copy = True

    def ends_unwritten(self) -> bool:
        """Whether its last bytes are a hole. ZFS makes holes of zeros that were written, too."""
        with suppress(OSError):
            return self._filesystem() != _ZFS and os.lseek(self._fd, self.size - 1, os.SEEK_HOLE) < self.size
        return False

    @functools.cached_property
    def _head(self) -> bytes:
        """The start of the file, which is kept because every adapter reads it."""
        return self._checked(self._read(0, _HEAD))

    def _checked(self, data: bytes) -> bytes:
        if not self._is_unchanged():
            raise NotReady(self.path)
        return data

    def _read(self, offset: int, length: int) -> bytes:
        wanted = max(0, min(length, self.size - offset))
        try:
            data = os.pread(self._fd, wanted, offset)
        except OSError as error:
            raise NotReady.of(self.path, error) from error
        if len(data) != wanted:
            raise NotReady(self.path)
        self.bytes_read += wanted
        return data

    def _is_unchanged(self) -> bool:
        try:
            return self._is_copy or FileStatus.of(os.fstat(self._fd)).stamp == self.version.stamp
        except OSError as error:
            raise NotReady.of(self.path, error) from error

    def _filesystem(self) -> int:
        status = (ctypes.c_ulong * 32)()  # struct statfs, which starts with the type
        _LIBC.fstatfs(self._fd, status)
        return int(status[0]) & 0xFFFFFFFF


class LocalLog(LocalFile):
    """As much of a log as there is now. It may grow while it is read, but not be rewritten."""

    def __init__(self, place: str, path: Path) -> None:
        super().__init__(place, path, None)
        self._hashes: set[tuple[int, int, int]] = set()

    def read(self, offset: int, length: int) -> bytes:
        data = self._read(offset, length)
        self._hashes.add((offset, length, hash(data)))
        return data

    def confirm(self) -> None:
        if not self._is_unchanged() and any(hash(self._read(*where)) != was for *where, was in self._hashes):
            raise NotReady(self.path)
