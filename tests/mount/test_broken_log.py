"""A store that loses commits under each kind of writer, as users run them."""

import os
import signal

import fsspec
import numpy as np
import pytest

import ckptfs as api
from ckptfs.errors import BrokenLog
from ckptfs.store.log.commit_log import SNAPSHOT_EVERY
from ckptfs.store.log.edits import MakeDirectory
from ckptfs.store.log.replay import key_of
from tests.mount.test_faults import fails_with_eio
from tests.mounting import ckptfs
from tests.servers import wait_until
from tests.storing import read_all, save
from tests.syncing import sync_daemon

BROKEN = ["no longer has", "is missing", "are missing"]


def objects(store):
    return set((store / ".ckptfs").glob("*/*"))


def restore_backup(store, backup):
    for path in objects(store) - backup:
        path.unlink()


def test_a_mount_fails_on_a_restored_backup_and_the_next_mount_publishes_its_save(mount, connect, tmp_path):
    store = tmp_path / "store"
    here = mount(store=store, expect=BROKEN)
    (here.runs / "a").write_bytes(b"a")
    backup = objects(store)
    for name in "bcd":
        (here.runs / name).write_bytes(name.encode())
    restore_backup(store, backup)
    fails_with_eio(lambda: (here.runs / "e").write_bytes(b"e"))
    status = ckptfs("status", here.path, check=False)
    assert status.returncode and "was a backup restored" in status.stdout
    assert ckptfs("latest", here.path, "_", check=False).returncode == 5
    here.kill()
    here.start().flush()
    assert read_all(connect(store.as_posix())) == {"a": b"a", "e": b"e"}


@pytest.mark.parametrize("commits", [10, SNAPSHOT_EVERY + 12])
def test_a_stopped_mount_that_wakes_behind_a_gap_loses_no_save(mount, connect, tmp_path, commits):
    store = tmp_path / "store"
    here = mount(store=store, expect=[*BROKEN, "was replaced"])
    (here.runs / "a").write_bytes(b"a")
    os.kill(here.pid, signal.SIGSTOP)
    other = connect(str(store))
    for number in range(commits):
        other.commit(lambda state, name=b"%d" % number: [MakeDirectory(name, 0)])
    other.log.close()
    (store / key_of(5)).unlink()
    os.kill(here.pid, signal.SIGCONT)
    if commits < SNAPSHOT_EVERY:
        fails_with_eio(lambda: (here.runs / "b").write_bytes(b"b"))
        assert "lost change: runs/3" in ckptfs("verify", store, "--repair").stdout
        wait_until(lambda: not here.status()["errors"])
    else:
        (here.runs / "b").write_bytes(b"b")
        assert key_of(5) in ckptfs("verify", store, check=False).stdout
    assert read_all(connect(str(store))) == {"a": b"a", "b": b"b"}
    assert (here.runs / str(commits - 1)).is_dir()


def test_a_broken_store_mounts_for_reading_and_takes_saves_after_its_repair(mount, connect, tmp_path):
    store = tmp_path / "store"
    for name in "abc":
        save(connect(str(store)), **{name: name.encode()})
    (store / key_of(2)).write_bytes(b"damaged")
    here = mount(store=store, expect=["is damaged"])
    assert {path.name: path.read_bytes() for path in here.runs.iterdir()} == {"a": b"a", "c": b"c"}
    assert "verify --repair" in ckptfs("status", here.path, check=False).stdout
    assert ckptfs("verify", store, check=False).returncode == ckptfs("gc", store, check=False).returncode == 5
    assert "lost change: runs/b" in ckptfs("verify", store, "--repair").stdout
    (here.runs / "d").write_bytes(b"d")
    assert "nothing is collected before" in ckptfs("gc", store, "--grace", "0s").stdout
    assert "every file is whole" in ckptfs("verify", store).stdout


def test_no_job_starts_from_nothing_on_a_store_that_has_lost_objects(connect, tmp_path):
    store = tmp_path / "store"
    api.open(str(store), "m").save(1, w=np.ones(3))
    (store / ".ckptfs/format.json").unlink()
    assert "runs/m/step-1" in ckptfs("latest", store, "m").stdout
    save(connect(str(store)), other=b"other")
    (store / key_of(1)).unlink()
    assert ckptfs("latest", store, "m", check=False).returncode == 5


def test_the_api_fsspec_and_sync_fail_on_a_restored_backup(connect, tmp_path):
    store, out = tmp_path / "store", tmp_path / "out"
    run = api.open(str(store), "m")
    files = fsspec.filesystem("ckptfs", store=str(store), skip_instance_cache=True)
    run.save(1, w=np.ones(3))
    backup = objects(store)
    run.save(2, w=np.ones(4))
    files.pipe("m/note", b"note")
    out.mkdir()
    with sync_daemon(tmp_path / "home", out, store, "--model", "synced") as daemon:
        (out / "first").write_bytes(b"first")
        wait_until(lambda: "synced/first" in read_all(connect(str(store))))
        restore_backup(store, backup)
        (out / "second").write_bytes(b"second")
        wait_until(lambda: "was a backup restored" in daemon.log)
        with pytest.raises(BrokenLog):
            run.save(3, w=np.ones(5))
        with pytest.raises(BrokenLog):
            files.pipe("m/other", b"other")
        daemon.process.terminate()
        assert daemon.process.wait(60) == 5
