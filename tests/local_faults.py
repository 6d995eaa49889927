"""Ways in which the disk under a mount's cache fails. Each holds for a `with` block."""

import errno
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress

# What a daemon may log while its disk fails.
COMPLAINTS = [
    "No space left|Read-only file system|File too large|Too many open files",
    "cannot reach",  # with no descriptor for a socket
]


@contextmanager
def small_disk(path, size):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "-l", path], check=True)


@contextmanager
def full(here):
    """The cache must be on a `small_disk`. Its chunks go first, or the daemon would find room by dropping them."""
    shutil.rmtree(here.cache / "chunks", ignore_errors=True)
    filler = here.cache / "filler"
    with open(filler, "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    try:
        yield
    finally:
        filler.unlink()


@contextmanager
def emptied(here):
    """As `rm -rf` of the cache. The log is left for the test to read."""
    for name in ("spool", "chunks"):
        shutil.rmtree(here.cache / name, ignore_errors=True)
    yield


@contextmanager
def read_only(here):
    """Descriptors that are open go on working."""
    subprocess.run(["mount", "--bind", "-o", "ro", here.cache, here.cache], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", here.cache], check=True)


def refusing_writes(here):
    """Every write fails, as on a disk that the kernel has given up."""
    return _limited(here.pid, resource.RLIMIT_FSIZE)


def out_of_descriptors(here):
    return _limited(here.pid, resource.RLIMIT_NOFILE)


@contextmanager
def _limited(pid, kind):
    soft, hard = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (0, hard))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, kind, (soft, hard))


FAULTS = [full, emptied, read_only, refusing_writes, out_of_descriptors]


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True


def used_bytes(path):
    disk = os.statvfs(path)
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize
