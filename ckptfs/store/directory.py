"""A store in a directory, on a local disk or a network filesystem."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptfs.errors import Refused
from ckptfs.store.backend import ROOT, Bytes, Listed

SCRATCH = f"{ROOT}scratch/"


def sync_directory(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _make_directory(path: str) -> None:
    """Like makedirs, and the new names survive a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_directory(parent)
        os.makedirs(path, exist_ok=True)
        sync_directory(parent)


class DirectoryBackend:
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
        with self._errors(), self._written(key, parts) as scratch:
            os.rename(scratch, self._path(key))

    def create(self, key: str, data: bytes) -> bool:
        with self._errors(), self._written(key, [data]) as scratch:
            try:
                os.link(scratch, self._path(key))
            except FileExistsError:
                return False
        return True

    def delete(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            os.unlink(self._path(key))

    def list(self, prefix: str, after: str = "") -> Iterator[Listed]:
        with self._errors(), suppress(FileNotFoundError):
            for name in sorted(name for name in os.listdir(self._path(prefix)) if prefix + name > after):
                with suppress(FileNotFoundError):
                    status = os.stat(self._path(prefix + name))
                    yield Listed(prefix + name, status.st_size, status.st_mtime)

    def now(self) -> float:
        return time.time() + self._clock_offset

    def check_retention(self) -> None:
        """A directory has no expiry rules."""

    def _path(self, key: str) -> str:
        return os.path.join(self.url, key)

    @contextmanager
    def _written(self, key: str, parts: Sequence[Bytes]) -> Iterator[str]:
        """A synced scratch file that holds `parts`. The name that the caller gives it is synced afterwards."""
        folder = os.path.dirname(self._path(key))
        scratch = self._path(SCRATCH + secrets.token_hex(16))
        _make_directory(folder)
        _make_directory(os.path.dirname(scratch))
        try:
            with open(scratch, "xb") as file:
                # A file server stamps a new file by its own clock. On a local disk the two differ by less than a tick.
                offset = os.fstat(file.fileno()).st_mtime - time.time()
                self._clock_offset = offset if abs(offset) > 1 else 0.0
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            yield scratch
            sync_directory(folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(scratch)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refused(f"cannot use the store {self.url}: {error.strerror}") from error
