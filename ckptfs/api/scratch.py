"""Temporary files on the cache's disk, for bytes that have to be on a disk before they can be stored."""

import errno
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import FileSource
from ckptfs.store.store import Store

T = TypeVar("T")

_PREFIX = "scratch-"
_ABANDONED_SECONDS = 86400
_NEARLY_FULL = 16 << 20


def files_written_by(write: Callable[[str], object], store: Store) -> dict[str, Source]:
    """The files that `write` leaves in the directory that it is given. They take their room until they are dropped."""
    _remove_abandoned(store.cache_dir)
    return with_room(store, _collect, write, store.cache_dir)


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


def with_room(store: Store, action: Callable[..., T], *arguments: Any) -> T:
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
