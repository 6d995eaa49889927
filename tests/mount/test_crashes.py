"""A daemon that dies, a machine that stops, and a disk that fills."""

import os
import random
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.outbox import journal
from ckptfs.store.verification import verify
from tests.mount.test_faults import write
from tests.mounting import ckptfs
from tests.servers import wait_until
from tests.storing import SOAK, read_all, save


def work_until_it_fails(runs, rng, files):
    """Each state that the directory has been in, and how far the acknowledged saves and renames reach in that list."""
    states, durable = [files], 0
    with suppress(OSError):
        while True:
            files, name, action = dict(files), rng.choice("abcde"), rng.random()
            if name not in files or action < 0.5:
                files[name] = rng.randbytes(rng.choice([1, 1000, 1000, 100_000, 100_000, 100_000, 5 << 20]))
                states.append(files)
                (runs / name).write_bytes(files[name])
            elif action < 0.75:
                target = rng.choice([other for other in "abcde" if other != name])
                files[target] = files.pop(name)
                states.append(files)
                os.rename(runs / name, runs / target)
            else:
                del files[name]
                states.append(files)
                os.unlink(runs / name)
                continue
            durable = len(states) - 1
    return states, durable


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(4 * SOAK))
def test_a_daemon_killed_at_random_moments_loses_no_acknowledged_change(mount, connect, url, tmp_path, seed):
    rng, write_back, files = random.Random(seed), seed % 2, {}
    store = url if seed % 8 < 2 else str(tmp_path / "store")
    here, observer = mount(*["--write-back"] * write_back, store=store), connect(store)
    for _ in range(25):
        killer = threading.Timer(rng.uniform(0, 0.35), os.kill, [here.pid, signal.SIGKILL])
        killer.start()
        states, durable = work_until_it_fails(here.runs, rng, files)
        killer.join()
        here.kill()
        # As if the machine were lost: the store alone has a state that the directory was really in.
        assert read_all(observer) in states[0 if write_back else durable :]
        here.start().flush()
        files = read_all(observer)
        assert files in states[-2:]
    assert verify(connect(store)).files == []
    here.unmount()
    assert os.listdir(here.cache / "spool") == []


def test_recovery_publishes_no_half_written_file_and_overwrites_no_newer_save(mount, proxy, connect):
    other = connect()
    save(other, last=b"old", half=b"whole")
    here = mount("--write-back", endpoint=proxy.endpoint, expect=["changed elsewhere first"])
    proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
    (here.runs / "last").write_bytes(b"mine")
    with suppress(OSError), open(here.runs / "half", "wb", buffering=0) as file:
        file.write(b"ha")
        here.kill()
    assert "has died" in ckptfs("status", here.path, check=False).stderr
    save(other, last=b"newer")
    proxy.recover()
    here.start().flush()
    found = {name.partition("-")[0]: data for name, data in read_all(other).items()}
    assert found == {"last": b"newer", "last.conflict": b"mine", "half": b"whole"}


def test_after_a_reboot_only_what_had_reached_the_disk_is_published(connect, proxy, tmp_path, monkeypatch, caplog):
    save(connect(), old=b"old")
    proxy.fault = lambda request: "403" if request.kind == "PUT log" else None
    before = Filesystem(connect(endpoint=proxy.endpoint, cache_dir=tmp_path / "cache"), Options(write_back=True))
    write(before, "synced", b"synced", os.O_TRUNC)
    before._queue.sync_journal()
    write(before, "torn", b"torn", os.O_TRUNC)
    before.name_changes.remove(2, "old")
    monkeypatch.setattr(journal.Journal, "sync", lambda *arguments: None)
    before.close()
    monkeypatch.setattr(journal, "_boot_id", lambda: "another boot")
    after = Filesystem(connect(cache_dir=tmp_path / "cache"), Options())
    after.start()
    after.flush()
    after.close()
    assert read_all(connect()) == {"old": b"old", "synced": b"synced"}
    assert "did not reach its disk" in caplog.text


def test_daemons_that_share_a_cache_take_up_only_dead_spools_of_their_own_store(mount, proxy, connect, tmp_path):
    shared = ("--cache-dir", tmp_path / "machine-0/cache")
    stuck = mount("--write-back", endpoint=proxy.endpoint)
    proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
    (stuck.runs / "pending").write_bytes(b"pending")
    beside = mount(*shared)
    (beside.runs / "other").write_bytes(b"other")
    assert read_all(connect()) == {"other": b"other"}
    stuck.kill()
    unrelated = mount(*shared, store=tmp_path / "unrelated")
    assert os.listdir(unrelated.runs) == []
    mount(*shared).flush()
    assert read_all(connect()) == {"other": b"other", "pending": b"pending"}


def test_sigterm_stores_what_is_pending_and_unmounts(mount, proxy, connect):
    here = mount("--write-back", endpoint=proxy.endpoint)
    proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
    (here.runs / "a").write_bytes(b"data")
    os.kill(here.pid, signal.SIGTERM)
    wait_until(lambda: not os.path.ismount(here.path))
    proxy.recover()
    wait_until(lambda: read_all(connect()) == {"a": b"data"})


@pytest.mark.parametrize("synced", ["the renamed file", "another file", "a reader", "the directory"])
def test_any_fsync_stores_all_that_came_before_it(mount, proxy, connect, synced):
    here = mount("--write-back", endpoint=proxy.endpoint)
    with open(here.runs / "tmp", "wb", buffering=0) as file, open(here.runs / "other", "wb", buffering=0) as other:
        file.write(b"first")
        os.fsync(file.fileno())
        os.fsync(other.fileno())
        reader, directory = os.open(here.runs / "other", os.O_RDONLY), os.open(here.runs, os.O_RDONLY)
        fds = {"the renamed file": file.fileno(), "another file": other.fileno(), "a reader": reader}
        proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
        os.rename(here.runs / "tmp", here.runs / "last")
        (here.runs / "closed").write_bytes(b"second")
        with open(here.runs / "log", "ab") as log:
            log.write(b"line")
        threading.Timer(0.3, proxy.recover).start()
        os.fsync(fds.get(synced, directory))
        here.kill()
        for close in (file.close, other.close, lambda: os.close(reader), lambda: os.close(directory)):
            with suppress(OSError):
                close()
    assert read_all(connect()) == {"last": b"first", "other": b"", "closed": b"second", "log": b"line"}


def test_a_spool_that_the_first_release_left_is_published(mount, connect, tmp_path):
    """The archive has a store, and the cache of a `--write-back` daemon that was killed while that store refused."""
    shutil.unpack_archive(Path(__file__).with_name("first_release_spool.tar.gz"), tmp_path / "old", filter="data")
    store = str(tmp_path / "old/store")
    assert read_all(connect(store)) == {"edited": b"0123456789", "log": b"one\n", "deleted": b"old", "moved": b"moved"}
    here = mount(store=store, home=tmp_path / "old")
    assert here.index("m/1")["complete"]
    assert np.load(here.models / "m/1/layers/w.npy").tolist() == [0, 1, 2]
    here.unmount()
    found = read_all(connect(store))
    assert found.pop("m/step-1.safetensors") == found.pop("linked")
    assert found == {"edited": b"012abc6789", "log": b"one\ntwo\n", "m/moved": b"moved"}
    assert os.listdir(here.cache / "spool") == []
