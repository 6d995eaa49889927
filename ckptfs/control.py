"""How commands talk to a running mount: by reading files in an unlisted directory of its root.

Not extended attributes: a filesystem that has them is asked for one before every write.
"""

import errno
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckptfs import errors
from ckptfs.errors import MountError

CONTROL = ".ckptfs"
FILESYSTEM_TYPE = "fuse.ckptfs"


class Mounted(NamedTuple):
    path: str
    type: str


def mounts() -> list[Mounted]:
    """From the kernel's table, which answers even where a mount does not."""
    if sys.platform != "linux":
        return []
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.split() for line in table]
    return [Mounted(_unescape(row[4]), _unescape(row[row.index(b"-", 6) + 1])) for row in reversed(rows)]


def mountpoint_of(path: str) -> str | None:
    """The ckptfs mount that `path` is, or is in."""
    inside = os.path.join(os.path.realpath(path), "")
    mount = next((mount for mount in mounts() if inside.startswith(os.path.join(mount.path, ""))), None)
    return mount.path if mount and mount.type == FILESYSTEM_TYPE else None


def locate(path: str) -> tuple[str, tuple[str, ...]] | None:
    """The ckptfs mount that `path` leads into, and the names from there on. No link in the mount is followed."""
    ours = [Path(mount.path) for mount in mounts() if mount.type == FILESYSTEM_TYPE]
    if ours and path and "://" not in path:
        with suppress(FileNotFoundError):  # the working directory is gone
            whole = Path(os.path.abspath(path))
            for start in (*reversed(whole.parents), whole):
                real = Path(os.path.realpath(start))
                if mount := next(filter(real.is_relative_to, ours), None):
                    return str(mount), (*real.relative_to(mount).parts, *whole.relative_to(start).parts)
    return None


def is_mountpoint(path: str) -> bool:
    return mountpoint_of(path) == os.path.realpath(path)


def is_dead(mountpoint: str) -> bool:
    try:
        os.statvfs(mountpoint)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def ask(mountpoint: str, question: str, *words: str) -> Any:
    """The daemon's answer. An error that it meets is raised here."""
    if not is_mountpoint(mountpoint):
        if around := mountpoint_of(mountpoint):
            raise MountError(f"{mountpoint} is inside a mount: name its mountpoint, {around}")
        raise MountError(f"nothing is mounted by ckptfs at {mountpoint}: give the directory that `ckptfs mount` got")
    try:
        names = (f"={word}" for word in words)  # so that no word is "..", or "answer"
        with open(os.path.join(mountpoint, CONTROL, question, *names, "answer"), "rb") as file:
            reply = json.load(file)
    except OSError as error:
        if is_dead(mountpoint):
            raise MountError(f"the daemon of {mountpoint} has died: mount again to publish what it left") from error
        raise MountError(f"cannot ask the mount at {mountpoint}: {error.strerror}") from error
    if "error" in reply:
        raise getattr(errors, reply["error"])(reply["message"])
    return reply["answer"]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
