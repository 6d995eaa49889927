"""Kernel mounts in child processes, made and removed as a user would."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ckptfs import control
from ckptfs.mount import mountpoint
from tests.servers import wait_until


def ckptfs(*arguments, check=True, timeout=120, **options):
    command = [sys.executable, "-m", "ckptfs", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == 0 or not check, result.stderr
    return result


@dataclass(eq=False)
class Mount:
    store: str
    endpoint: str
    home: Path
    flags: tuple = ()
    pid: int = 0
    expected: list = field(default_factory=list)  # patterns of the warnings that its log may have

    @property
    def path(self):
        return self.home / "mnt"

    @property
    def cache(self):
        return self.home / "cache"

    @property
    def runs(self):
        return self.path / "runs"

    @property
    def models(self):
        return self.path / "models"

    @property
    def log(self):
        return "".join(path.read_text() for path in self.cache.glob("mount.log"))

    def start(self):
        endpoint = ["--endpoint-url", self.endpoint] if self.store.startswith("s3://") else []
        ckptfs("mount", self.store, self.path, "--cache-dir", self.cache, *endpoint, *self.flags)
        self.pid = self.status()["pid"]
        return self

    def status(self):
        return control.ask(str(self.path), "status")

    def flush(self):
        control.ask(str(self.path), "flush")

    def latest(self, model):
        return Path(ckptfs("latest", self.path, model).stdout.rstrip("\n"))

    def index(self, step):
        return json.loads((self.models / step / "index.json").read_text())

    def unmount(self):
        mountpoint.unmount(str(self.path))
        self.pid = 0

    def kill(self):
        """As a crash would: the mountpoint is left dead."""
        pid, self.pid = self.pid, 0
        if pid:
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                os.kill(pid, signal.SIGKILL)
                process = psutil.Process(pid)
                wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)

    def remove(self):
        self.kill()
        if control.is_mountpoint(str(self.path)):
            mountpoint.detach(str(self.path), lazy=True)

    def surprises(self):
        lines = [line for line in self.log.splitlines() if " INFO " not in line]
        return [line for line in lines if not any(re.search(pattern, line) for pattern in self.expected)]
