"""Programs of the release that wrote format 1, running while their store is upgraded. They come from git."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from ckptfs.store.log.chunk_index import PACKS
from ckptfs.store.unattended import UnattendedCollector
from ckptfs.store.verification import verify
from tests.mount.test_faults import fails_with_eio
from tests.mounting import ckptfs
from tests.servers import REPOSITORY, wait_until
from tests.storing import read_all, save

RELEASE = "d2fbfac"

# It stops before its first request of the kind that is named, until it gets a line.
PAUSED_COLLECTOR = """
import sys
from ckptfs.store.collector import collect
from ckptfs.store.store import open_store

store = open_store(sys.argv[1])
store.prepare_to_write()
request = getattr(store.backend, sys.argv[2])

def paused(*arguments, **options):
    setattr(store.backend, sys.argv[2], request)
    print("paused", flush=True)
    input()
    return request(*arguments, **options)

setattr(store.backend, sys.argv[2], paused)
collect(store, 0)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A working directory in which Python finds that release."""
    directory = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE, "ckptfs"], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="tar")
    return directory


def old_store(released, tmp_path):
    (tmp_path / "out").mkdir()
    for data in (b"replaced", b"kept"):
        (tmp_path / "out/file").write_bytes(data)
        ckptfs("sync", tmp_path / "out", tmp_path / "store", "--model", "m", "--once", cwd=released)
    return tmp_path / "store"


def version(store):
    return json.loads((store / ".ckptfs/format.json").read_text())["version"]


def objects(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def test_only_a_change_that_a_user_asks_for_upgrades_a_store(released, mount, connect, tmp_path):
    store = old_store(released, tmp_path)
    before = objects(store)
    here = mount(store=store)
    assert (here.runs / "m/file").read_bytes() == b"kept"
    here.unmount()
    for command in ("ls", "log", "du", "verify", "config"):
        ckptfs(command, store)
    opened = connect(str(store))
    opened.prepare_to_write()
    UnattendedCollector(opened)()
    assert objects(store) == before
    replaced = opened.log.index.copies(opened.log.state.history.first.file.content.pieces[0].digest)[0]
    opened.backend.put(PACKS + replaced.pack, [b"damaged"])
    assert verify(opened).earlier and connect(str(store)).log.index.damaged
    assert "m/file" in ckptfs("log", store, cwd=released).stdout
    save(opened, new=b"new")
    assert version(store) == 2
    assert "upgrade ckptfs" in ckptfs("log", store, cwd=released, check=False).stderr
    assert read_all(connect(str(store))) == {"m/file": b"kept", "new": b"new"}


def test_an_old_mount_fails_loudly_and_its_spool_is_published_later(released, mount, connect, tmp_path, monkeypatch):
    store = old_store(released, tmp_path)
    with monkeypatch.context() as patch:
        patch.chdir(released)
        patch.setenv("PYTHONPATH", str(released))
        old = mount("--grace", "1s", store=store, expect=["upgrade ckptfs"])
    (old.runs / "before").write_bytes(b"before")
    assert version(store) == 1
    save(connect(str(store)), new=b"new")
    data = os.urandom(9 << 20)
    fails_with_eio(lambda: (old.runs / "after").write_bytes(data))
    (old.runs / "before").unlink()
    wait_until(lambda: old.log.count("upgrade ckptfs") >= 2)
    assert "upgrade ckptfs" in ckptfs("status", old.path, check=False).stdout
    files = {"m/file": b"kept", "new": b"new"}
    assert read_all(connect(str(store))) == {**files, "before": b"before"}
    old.kill()
    old.start().flush()
    assert read_all(connect(str(store))) == {**files, "after": data}


@pytest.mark.parametrize("pause", ["get", "create"])
def test_an_old_collector_fails_loudly_and_deletes_nothing(released, connect, tmp_path, pause):
    store = old_store(released, tmp_path)
    command, pipe = [sys.executable, "-c", PAUSED_COLLECTOR, store, pause], subprocess.PIPE
    with subprocess.Popen(command, cwd=released, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as collector:
        assert collector.stdout.readline() == "paused\n"
        save(connect(str(store)), again=b"replaced", new=b"new")
        before = objects(store)
        _, errors = collector.communicate("\n", timeout=60)
    assert collector.returncode and "upgrade ckptfs" in errors
    assert objects(store) == before
