"""Writing local files so that a crash or a power cut leaves each one whole, or as it was."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


def temporary_name() -> str:
    return f".ckptfs-{secrets.token_hex(8)}.tmp"


def sync_directory(path: str, dir_fd: int | None = None) -> None:
    """Put the names in a directory on the disk, unless it may not be read or its filesystem has no such call."""
    try:
        fd = os.open(path or ".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=dir_fd)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def make_directories(path: str) -> None:
    """Like os.makedirs, and the new names survive a power cut."""
    if path and not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_directories(parent)
        os.makedirs(path, exist_ok=True)
        sync_directory(parent)


def rename(source: str, target: str, dir_fd: int | None = None) -> None:
    """Like os.rename, and the new name survives a power cut."""
    os.rename(source, target, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    sync_directory(os.path.dirname(target), dir_fd)


@contextmanager
def temporary(path: str, dir_fd: int | None = None) -> Iterator[str]:
    """Yield `path`, and at the end remove the file or link that is still there."""
    try:
        yield path
    finally:
        with suppress(OSError):
            os.unlink(path, dir_fd=dir_fd)


@contextmanager
def whole_file(
    path: str,
    *,
    dir_fd: int | None = None,
    mode: int = 0o666,
    scratch: str = "",
    overwrite: bool = True,
    check: Callable[[], None] = lambda: None,
) -> Iterator[BinaryIO]:
    """Yield a new file, which gets the name `path` once the block has ended and all of it is on the disk.

    Until then its name is `scratch`, or a hidden one beside `path`. `check` runs last, and may raise to call it off.
    Without `overwrite`, a name that is taken raises FileExistsError.
    """
    folder = os.path.dirname(path)
    with temporary(scratch or os.path.join(folder, temporary_name()), dir_fd) as written:
        with open(os.open(written, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=dir_fd), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check()
        (os.rename if overwrite else os.link)(written, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        sync_directory(folder, dir_fd)
