"""A store in a directory, on a local disk or a network filesystem."""

import errno
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptfs.errors import Refused
from ckptfs.store.backends.interface import ROOT, SCRATCH, Bytes, Listed
from ckptfs.system import durable


def _etag(status: os.stat_result) -> str:
    """Make an ETag from a file's status. A directory's does not change with its contents."""
    is_folder = stat.S_ISDIR(status.st_mode)
    return str(status.st_ino) if is_folder else f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _listed(key: str, status: os.stat_result, target: str = "") -> Listed:
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return Listed(key, size, status.st_mtime, _etag(status), status.st_mode & 0o777, os.fsencode(target))


class DirectoryBackend:
    """Keeps each object as a file below one directory."""

    endpoint = ""

    def __init__(self, path: str, deadline: float) -> None:
        self.url = path
        self.deadline = deadline
        self._clock_offset = 0.0

    def get(self, key: str, span: tuple[int, int] | None = None, deadline: float | None = None) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return os.pread(file.fileno(), span[1], span[0]) if span else file.readall()
        return None

    def put(self, key: str, parts: Sequence[Bytes]) -> None:
        self._write(key, parts, overwrite=True)

    def create(self, key: str, data: bytes) -> bool:
        return self._write(key, [data], overwrite=False)

    def delete(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            os.unlink(self._path(key))

    def list(self, prefix: str, after: str = "", deadline: float | None = None) -> Iterator[Listed]:
        with self._errors(), suppress(FileNotFoundError):
            for name in sorted(name for name in os.listdir(self._path(prefix)) if prefix + name > after):
                with suppress(FileNotFoundError):
                    status = os.stat(self._path(prefix + name))
                    yield Listed(prefix + name, status.st_size, status.st_mtime)

    def list_external(self, prefix: str, deep: bool) -> Iterator[Listed]:
        """A symbolic link is listed as one and never followed, so nothing outside the directory is reached."""
        folders, top = [prefix], os.path.realpath(self.url)
        if os.path.realpath(self._path(prefix)) != os.path.normpath(os.path.join(top, prefix)):
            return
        with self._errors():
            for folder in folders:
                # A folder that is closed to this user, such as lost+found, is empty.
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    yield _listed(folder, os.stat(self._path(folder)))
                    for entry in list(os.scandir(self._path(folder))):
                        with suppress(FileNotFoundError):
                            key = folder + entry.name
                            if entry.is_symlink():
                                yield _listed(key, entry.stat(follow_symlinks=False), os.readlink(entry.path))
                            elif entry.is_file():
                                yield _listed(key, entry.stat())
                            elif entry.is_dir() and deep and f"{entry.name}/" != ROOT:
                                folders.append(f"{key}/")
                            elif entry.is_dir():
                                yield Listed(f"{key}/", 0, 0)

    def get_external(self, key: str, etag: str, span: tuple[int, int]) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            fd = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)  # it may be a FIFO by now
            try:
                data = os.pread(fd, span[1], span[0])
                return data if _etag(os.fstat(fd)) == etag else None  # after the read, to notice a write during it
            finally:
                os.close(fd)
        return None

    def delete_external(self, key: str, etag: str) -> bool:
        path = self._path(key).rstrip("/")
        with self._errors(), suppress(FileNotFoundError, NotADirectoryError):
            if _etag(os.lstat(path)) == etag:
                try:
                    (os.rmdir if key.endswith("/") else os.unlink)(path)
                    return True
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:
                        raise
        return False

    def now(self) -> float:
        return time.time() + self._clock_offset

    def check_retention(self) -> None:
        """A directory has no expiry rules."""

    def may_have_pools(self, empty_key: str) -> bool:
        return False

    def _path(self, key: str) -> str:
        return os.path.join(self.url, key)

    def _write(self, key: str, parts: Sequence[Bytes], overwrite: bool) -> bool:
        """Write an object whole. Return False if the key is taken."""
        path = self._path(key)
        with self._errors():
            while True:
                scratch = self._path(SCRATCH + secrets.token_hex(16))
                for folder in map(os.path.dirname, (path, scratch)):
                    durable.make_directories(folder)
                try:
                    with durable.whole_file(path, scratch=scratch, overwrite=overwrite) as file:
                        # A file server stamps a new file by its own clock. A local disk's is less than a tick off.
                        offset = os.fstat(file.fileno()).st_mtime - time.time()
                        self._clock_offset = offset if abs(offset) > 1 else 0.0
                        file.writelines(parts)
                    return True
                except FileExistsError:
                    return False
                except FileNotFoundError as error:
                    if not error.filename2:  # or else a collector took the scratch file for an abandoned one
                        raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refused(f"cannot use the store {self.url}: {error.strerror}") from error
