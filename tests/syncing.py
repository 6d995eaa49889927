"""`ckptfs sync` in a child process, and a look at the store from another machine."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptfs.adapters.sources import blocks
from ckptfs.store.log.entries import File, Symlink, find, walk
from tests.servers import wait_until


@dataclass
class Daemon:
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log


@contextmanager
def sync_daemon(home, *arguments):
    """`home` holds its cache and its log."""
    home.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "ckptfs", "sync", "--cache-dir", home / "cache", *map(str, arguments)]
    with open(home / "log", "w") as log:
        daemon = Daemon(subprocess.Popen(command, stderr=log), home / "log")
    try:
        wait_until(lambda: " INFO " in daemon.log or daemon.process.poll() is not None)
        assert daemon.process.poll() is None, daemon.log
        yield daemon
    finally:
        daemon.process.kill()
        daemon.process.wait()
    assert "Traceback" not in daemon.log, daemon.log


def stored_files(store, model="m", root=None):
    """Bytes for each file and text for each link, by path below the model."""
    top = find(root or store.log.refresh().root, (model,))
    return {
        "/".join(path): b"".join(blocks(store.open(entry.content)))
        if isinstance(entry, File)
        else entry.target.decode()
        for path, entry in (walk(top) if top else ())
        if isinstance(entry, File | Symlink)
    }


def local_files(directory):
    return {
        str(path.relative_to(directory)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in directory.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def write(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, str):
            (directory / name).symlink_to(data)
        else:
            (directory / name).write_bytes(data)
