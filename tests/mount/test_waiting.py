"""A request that is replayed on a thread has changed nothing on the event loop."""

import errno
import inspect
import os
import stat
from types import SimpleNamespace

import pyfuse3
import pytest
import trio

from ckptfs.errors import StoreError
from ckptfs.mount import requests
from ckptfs.mount.requests import Operations
from ckptfs.mount.sharing import Sharing
from ckptfs.mount.vfs import handles
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.inodes import ROOT, RUNS
from ckptfs.system import waiting
from ckptfs.writing.drafts.spool import SpoolFile
from tests.storing import checkpoint, floats, read_all, save

REQUESTS = {name for name, member in vars(Operations).items() if name[0] != "_" and inspect.iscoroutinefunction(member)}
CONTEXT = pyfuse3.RequestContext()
CHECKPOINT = checkpoint(w=floats(1))


def state_of(filesystem):
    """All that a request can change. Inodes that nobody holds are only a cache of the tree."""
    inodes = filesystem.names._inodes._inodes.copy()
    return (
        {number: (inode.holds, inode.path, inode.unlinked) for number, inode in inodes.items() if inode.holds},
        {handle: handle.released for opened in filesystem.handles._open.all().values() for handle in opened},
        {
            file: (file.draft.count, file.draft.failure, file.saved_count, file.mtime_ns, file.in_background)
            for file in filesystem._edited.all()
        },
        filesystem._queue._journal._sequence,
    )


class Client:
    """Sends requests as the kernel would, and compares the filesystem before and after each step on the event loop."""

    def __init__(self, filesystem, monkeypatch):
        self.filesystem, self.operations = filesystem, Operations(filesystem, Sharing())
        self.sent, self.replayed, self.faults = set(), set(), []
        self._request = ""
        monkeypatch.setattr(pyfuse3, "readdir_reply", lambda *arguments: True)
        for module in requests, handles:
            monkeypatch.setattr(module, "run_step", self._checked_step)

    def _checked_step(self, step):
        if waiting._thread.may_wait:
            return waiting.run_step(step)
        before = state_of(self.filesystem)

        def checked():
            try:
                return step()
            finally:
                if state_of(self.filesystem) != before and not waiting._thread.has_changed:
                    self.faults.append(f"{self._request} made a change that it did not announce")

        try:
            return waiting.run_step(checked)
        except waiting.WouldWait as wait:
            if wait.step is checked:
                wait.step = step
                self.replayed.add(self._request)
                if state_of(self.filesystem) != before:
                    self.faults.append(f"{self._request} is replayed after a change")
            raise
        except waiting.WaitAfterChange:
            self.faults.append(f"{self._request} waited after a change")
            raise

    def __call__(self, name, *arguments):
        request = getattr(self.operations, name)
        context = [CONTEXT] * ("ctx" in inspect.signature(request).parameters)
        self._request = name
        self.sent.add(name)
        with waiting.no_waiting():
            return trio.run(request, *arguments, *context)

    def find(self, path):
        number = ROOT
        for name in path.split(b"/"):
            number = self("lookup", number, name).st_ino
        return number

    def create(self, name, flags=os.O_WRONLY):
        return self("create", RUNS, name, 0o644, flags)[0].fh

    def open(self, path, flags):
        return self("open", self.find(path), flags).fh

    def setattr(self, path, fh=None, **values):
        fields = SimpleNamespace(**{f"update_{name}": name in values for name in ("mode", "mtime", "size")})
        attributes = SimpleNamespace(
            st_mode=values.get("mode"), st_mtime_ns=values.get("mtime"), st_size=values.get("size")
        )
        self("setattr", self.find(path), attributes, fields, fh)

    def close(self, fh):
        self("flush", fh)
        self("release", fh)

    def list(self, path):
        fh = self("opendir", self.find(path) if path else ROOT)
        for _ in range(2):  # the second is a rewinddir
            self("readdir", fh, 0, None)
        self("fsyncdir", fh, False)
        self("releasedir", fh)


@pytest.fixture
def client(connect, tmp_path, monkeypatch):
    started = []

    def start(options, external=False):
        path = tmp_path / "store"
        save(connect(str(path)), old=os.urandom(100_000), gone=b"gone", **{"m/step-1.safetensors": CHECKPOINT})
        if external:
            (path / "other").mkdir()
            (path / "other/file").write_bytes(b"external")
        started.append(Client(Filesystem(connect(str(path)), options), monkeypatch))
        return started[-1]

    yield start
    for each in started:
        each.filesystem.close()
        assert each.faults == []


def read_everything(ask):
    for path in b"", b"runs", b"runs/m", b"models", b"models/m/1":
        ask.list(path)
    for path in b"runs/m/step-1.safetensors", b"models/m/1/model.pt":
        ask("getattr", ask.find(path))
        fh = ask.open(path, os.O_RDONLY)
        assert ask("read", fh, 0, 100)
        ask.close(fh)
    assert ask("readlink", ask.find(b"models/m/latest")) == b"1"
    with pytest.raises(pyfuse3.FUSEError, match="No such file"):
        ask.find(b"runs/missing")
    ask("forget", [(ask.find(b"runs/old"), 1)])
    ask("statfs")


def change_everything(ask):
    ask("write", fh := ask.create(b"new"), 0, b"one")
    ask("fsync", fh, False)
    ask("write", fh, 3, b"two")
    ask("release", fh)  # with no flush, as after a write through a mapping
    ask("write", fh := ask.create(b"log", os.O_WRONLY | os.O_APPEND), 0, b"line")
    ask.close(fh)
    ask("write", fh := ask.open(b"runs/old", os.O_RDWR), 0, b"edit")
    assert ask("read", fh, 0, 100).startswith(b"edit")
    ask.setattr(b"runs/old", fh, size=5)
    ask.close(fh)
    ask.setattr(b"runs/old", size=4)
    ask.setattr(b"runs/old", mode=0o600, mtime=1)
    ask.close(ask.open(b"runs/gone", os.O_WRONLY | os.O_TRUNC))
    ask("unlink", RUNS, b"gone")
    ask("mknod", RUNS, b"empty", stat.S_IFREG | 0o644, 0)
    ask("mkdir", RUNS, b"directory", 0o755)
    ask("rmdir", RUNS, b"directory")
    assert ask("readlink", ask("symlink", RUNS, b"link", b"new").st_ino) == b"new"
    ask("unlink", RUNS, b"link")
    ask("link", ask.find(b"runs/new"), RUNS, b"copy")
    ask("rename", RUNS, b"copy", RUNS, b"moved", 0)


@pytest.mark.parametrize("condition", ["usual", "write-back", "full spool", "external objects", "outage"])
def test_no_request_changes_anything_before_it_is_replayed(client, connect, tmp_path, condition):
    spool_size = 0 if condition == "full spool" else 1 << 30
    options = Options(write_back=condition not in ("usual", "external objects"), spool_size=spool_size)
    ask = client(options, external=condition == "external objects")
    if condition == "outage":  # requests then skip their first wait, and get further on the event loop
        ask.filesystem._freshness.problem = StoreError("unreachable")
    if condition == "external objects":
        ask.list(b"runs/other")
        ask("unlink", ask.find(b"runs/other"), b"file")
    read_everything(ask)
    change_everything(ask)
    ask.filesystem.flush()
    assert ask.sent == REQUESTS
    assert ask.replayed >= {"lookup", "open", "read", "flush", "fsync", "release", "rename", "link", "setattr"}
    assert read_all(connect(str(tmp_path / "store"))) == {
        "m/step-1.safetensors": CHECKPOINT,
        "new": b"onetwo",
        "moved": b"onetwo",
        "log": b"line",
        "old": b"edit",
        "empty": b"",
    }


@pytest.mark.parametrize("cause", ["a full spool", "a full disk", "too many spool files"])
def test_a_write_that_has_to_wait_is_made_once(client, monkeypatch, cause):
    ask = client(Options(write_back=True, spool_size=0 if cause == "a full spool" else 1 << 30))
    fh, expected = ask.create(b"file", os.O_RDWR), b"".join(bytes([number]) * 2 for number in range(12))
    write, failures = SpoolFile.write, []

    def write_or_fail(file, offset, data):
        if failures:
            raise failures.pop()
        write(file, offset, data)

    monkeypatch.setattr(SpoolFile, "write", write_or_fail)
    ask("write", fh, 0, bytes(24))
    for offset in range(0, 24, 2):
        ask("flush", fh)
        failures += [OSError(errno.ENOSPC, "full")] * (cause == "a full disk" and offset < 6)
        ask("write", fh, offset, bytes([offset // 2]) * (24 - offset))  # over saved bytes, so to a new spool file
    (file,) = ask.filesystem._edited.all()
    assert "write" in ask.replayed
    assert (ask("read", fh, 0, 24), file.draft.failure) == (expected, "")
    assert file.draft.count == 13


@pytest.mark.parametrize("name", ["lookup", "create", "mkdir", "remove", "set_attributes", "write", "release"])
def test_a_wait_after_a_change_fails_the_request_and_is_logged(client, monkeypatch, caplog, name):
    ask, calls = client(Options(write_back=True)), []
    fh, filesystem = ask.create(b"file"), ask.filesystem
    ask.find(b"runs/old")
    part = next(part for part in (filesystem.names, filesystem.name_changes, filesystem.handles) if hasattr(part, name))
    call = getattr(part, name)

    def faulty(*arguments):
        calls.append(call(*arguments))
        waiting.about_to_wait()

    send = {
        "lookup": lambda: ask("lookup", RUNS, b"old"),
        "create": lambda: ask.create(b"other"),
        "mkdir": lambda: ask("mkdir", RUNS, b"directory", 0o755),
        "remove": lambda: ask("unlink", RUNS, b"old"),
        "set_attributes": lambda: ask.setattr(b"runs/old", mode=0o600),
        "write": lambda: ask("write", fh, 0, b"data"),
        "release": lambda: ask("release", reader),
    }[name]
    reader = ask.open(b"runs/old", os.O_RDONLY)
    monkeypatch.setattr(part, name, faulty)
    with pytest.raises(pyfuse3.FUSEError) as raised:
        send()
    assert (raised.value.errno, len(calls)) == (errno.EIO, 1)
    assert "changed the filesystem and then had to wait" in caplog.text
    assert "waited after a change" in ask.faults.pop()
