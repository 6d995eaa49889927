"""Checking a mountpoint before a mount, and unmounting."""

import importlib
import os
import shutil
import subprocess
import time

from ckptfs import control
from ckptfs.errors import MountError

_INSTALL_FUSE = "apt install fuse3 libfuse3-dev pkg-config gcc python3-dev"


def check_fuse(device: str = "/dev/fuse") -> None:
    if not os.path.exists(device):
        raise MountError(f"{device} is missing: run `modprobe fuse`, or start the container with --device {device}")
    try:
        importlib.import_module("pyfuse3")
    except ModuleNotFoundError:
        raise MountError(
            f"mounting needs pyfuse3: {_INSTALL_FUSE}, then install ckptfs with its [mount] extra"
        ) from None
    except ImportError as error:
        raise MountError(f"mounting needs libfuse ({error}): apt install fuse3") from None
    if not os.access(device, os.R_OK | os.W_OK):
        raise MountError(f"you may not use {device}: have root run `chmod 666 {device}`")
    if os.geteuid() and not shutil.which("fusermount3"):
        raise MountError("mounting needs fusermount3: apt install fuse3")


def prepare(mountpoint: str) -> None:
    """Make sure that the mountpoint is an empty directory. A mount whose daemon has died is removed."""
    if control.is_mountpoint(mountpoint):
        if not control.is_dead(mountpoint):
            raise MountError(f"{mountpoint} is already mounted: run `ckptfs unmount` on it, or use another directory")
        detach(mountpoint, lazy=True)
    try:
        os.makedirs(mountpoint, exist_ok=True)
        names = os.listdir(mountpoint)
    except FileExistsError as error:
        raise MountError(f"{mountpoint} is not a directory: use an empty one") from error
    except OSError as error:
        raise MountError(f"cannot mount on {mountpoint}: {error.strerror}; use an empty directory of yours") from error
    if names:
        raise MountError(f"{mountpoint} is not empty, and a mount would hide its files: use an empty directory")


def unmount(mountpoint: str, force: bool = False) -> None:
    """Store what is pending, unmount, and wait for the daemon to end. With `force`, pending work stays in the spool."""
    if control.is_mountpoint(mountpoint) and control.is_dead(mountpoint):
        detach(mountpoint, lazy=True)
        raise MountError(f"unmounted {mountpoint}, whose daemon had died: mount again to publish what it left")
    status = control.ask(mountpoint, "status" if force else "flush")
    detach(mountpoint, lazy=force)
    while not force and _is_running(status["pid"]):
        time.sleep(0.01)


def detach(mountpoint: str, lazy: bool) -> None:
    command = ["umount", *["-l"] * lazy] if os.geteuid() == 0 else ["fusermount3", "-uz" if lazy else "-u"]
    result = subprocess.run([*command, os.path.realpath(mountpoint)], capture_output=True, text=True, errors="replace")
    if "busy" in result.stderr:
        raise MountError(f"{mountpoint} is busy: close what uses it (`fuser -vm` lists them), or add --force")
    if result.returncode:
        raise MountError(f"cannot unmount {mountpoint}: {' '.join(result.stderr.split())}")


def _is_running(pid: int) -> bool:
    """Whether the daemon still runs. Its name is checked, as an id from another container means nothing here."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            _, name, state = file.read().split()[:3]
    except OSError:
        return False
    return name == b"(ckptfs)" and state != b"Z"
