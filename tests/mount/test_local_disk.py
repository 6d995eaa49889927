"""The disk that holds the spool and the cache fails: full, emptied, read-only, or out of descriptors."""

import errno
import mmap
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ckptfs.errors import Damaged
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.store.collector import collect
from ckptfs.writing.drafts.spool import SpoolFile
from tests import local_faults
from tests.local_faults import COMPLAINTS, FAULTS, succeeds, used_bytes
from tests.mount.test_faults import fails_with_eio, write
from tests.mounting import ckptfs
from tests.servers import wait_until
from tests.storing import checkpoint, floats, read_all, remove, save

MIB = 1 << 20
OLD, NEW = checkpoint(w=floats(1)), checkpoint(w=floats(2, 800_000))


@pytest.fixture
def disk(tmp_path):
    with local_faults.small_disk(tmp_path / "small", "32m") as path:
        yield path


def overwrite(path):
    path.write_bytes(NEW)


def carelessly(path, mode="wb", then=lambda fd: None):
    """Goes on after a failed write, and raises its error at the end."""
    with open(path, mode, buffering=0) as file:
        done = 0
        try:
            while done < len(NEW):
                done += file.write(NEW[done:])
        finally:
            then(file.fileno())


def edit_in_place(path):
    carelessly(path, "r+b")


def overwrite_and_fsync(path):
    carelessly(path, then=os.fsync)


def rename_after_close(path):
    try:
        carelessly(path.with_suffix(".tmp"))
    finally:
        os.rename(path.with_suffix(".tmp"), path)


def rename_before_close(path):
    carelessly(path.with_suffix(".tmp"), then=lambda fd: os.rename(path.with_suffix(".tmp"), path))


def in_child(*command):
    if subprocess.run(command, input=NEW, capture_output=True).returncode:
        raise OSError("the child failed")


def redirect(path):
    """A shell closes a duplicate of the emptied file before the first write."""
    in_child("sh", "-c", 'cat > "$0"', path)


def through_a_mapping(path):
    """In a child, since a fault in a mapping ends the process."""
    script = """
import mmap, sys
data, file = sys.stdin.buffer.read(), open(sys.argv[1], "w+b")
file.truncate(len(data))
mapped = mmap.mmap(file.fileno(), 0)
mapped[:] = data
mapped.flush()
"""
    in_child(sys.executable, "-S", "-c", script, path)


SAVES = [overwrite, edit_in_place, overwrite_and_fsync, rename_after_close, rename_before_close, redirect]
SAVES += [through_a_mapping]


@pytest.mark.parametrize("flags", [(), ("--write-back",)])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_operation_works_or_fails_whole_and_works_again_afterwards(mount, connect, disk, fault, flags):
    saves = {f"{action.__name__}.{suffix}": action for action in SAVES for suffix in ("safetensors", "data")}
    old = {name: OLD if name.endswith("safetensors") else b"old" * 1000 for name in saves}
    other = connect()
    save(other, **old, moved=b"moved", deleted=b"deleted", linked=b"linked", log=b"one\n")
    here = mount("--deadline", "1s", *flags, home=disk, expect=COMPLAINTS)
    runs = here.runs
    (runs / "first").write_bytes(b"first")
    here.flush()

    def append():
        with open(runs / "log", "ab", buffering=0) as file:
            file.write(b"two\n")

    others = {  # each with what it changes
        append: {"log": b"one\ntwo\n"},
        lambda: os.rename(runs / "moved", runs / "arrived"): {"moved": None, "arrived": b"moved"},
        lambda: os.link(runs / "linked", runs / "link"): {"link": b"linked"},
        lambda: os.unlink(runs / "deleted"): {"deleted": None},
        (runs / "directory").mkdir: {},
    }
    with fault(here):
        status = ckptfs("status", here.path, check=False)
        saved = {name: succeeds(action, runs / name) for name, action in saves.items()}
        done = {action: succeeds(action) for action in others}
    if fault is local_faults.emptied:
        assert status.returncode == 0 and all(saved.values()) and all(done.values())
    else:
        assert status.returncode == 4 and "cannot write to the spool" in status.stdout
        assert not saved["overwrite.safetensors"]
    wait_until(lambda: not here.status()["errors"])
    here.flush()
    stored = read_all(other)
    for name in saves:
        assert stored[name] in ([NEW] if saved[name] else [old[name], NEW]), name
        assert (runs / name).read_bytes() == stored[name], name
    for action, changes in others.items():
        if not done[action] and not (changes and changes.items() <= {**dict.fromkeys(changes), **stored}.items()):
            action()
    for name, action in saves.items():
        action(runs / name)
    here.unmount()
    stored = read_all(other)
    expected = dict.fromkeys(saves, NEW) | {name: data for each in others.values() for name, data in each.items()}
    assert {name: stored.get(name) for name in expected} == expected


def test_saves_and_the_cache_work_after_the_whole_cache_directory_is_removed(mount, connect):
    other, data = connect(), os.urandom(6 * MIB)
    save(other, theirs=data)
    here = mount()
    (here.runs / "m.safetensors").write_bytes(OLD)
    shutil.rmtree(here.cache)
    assert os.statvfs(here.runs).f_bavail
    (here.runs / "m.safetensors").write_bytes(NEW)
    assert read_all(other)["m.safetensors"] == NEW
    assert here.cache.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(here.cache)
    assert (here.runs / "theirs").read_bytes() == data
    here.unmount()
    assert (here.start().runs / "theirs").read_bytes() == data
    assert here.status()["fetched_bytes"] == 0


def test_a_spool_that_is_removed_with_changes_in_it_is_put_back_for_the_next_daemon(mount, proxy, connect):
    here = mount("--write-back", endpoint=proxy.endpoint)
    proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
    (here.runs / "closed").write_bytes(NEW)
    with open(here.runs / "open", "wb", buffering=0) as file:
        file.write(b"before")
        with local_faults.emptied(here):
            file.seek(8 * MIB)
            file.write(b"after")
    wait_until(lambda: {len(NEW), 8 * MIB + 5} <= {p.stat().st_size for p in here.cache.glob("spool/*/" + "?" * 16)})
    here.kill()
    proxy.recover()
    here.start().flush()
    assert read_all(connect()) == {"closed": NEW, "open": b"before".ljust(8 * MIB, b"\0") + b"after"}


def test_a_write_that_failed_spoils_the_save_though_later_ones_succeed(mount, connect):
    here = mount(expect=["a write to it failed"])
    for name in ("model", "log"):
        (here.runs / name).write_bytes(b"good")
    with open(here.runs / "log", "ab", buffering=0) as log:
        file = os.open(here.runs / "model", os.O_WRONLY | os.O_TRUNC)
        with local_faults.refusing_writes(here):
            assert not succeeds(os.write, file, b"header") and not succeeds(log.write, b" lost")
        os.write(file, b"header")
        log.write(b" more")
        fails_with_eio(lambda: os.fsync(file))
        here.flush()
        fails_with_eio(lambda: os.close(file))
    assert (here.runs / "model").read_bytes() == b"good"
    assert read_all(connect()) == {"model": b"good", "log": b"good more"}


def test_a_file_that_a_duplicate_saved_empty_is_back_when_close_fails(mount, connect, disk):
    here, other = mount(home=disk, expect=["a write to it failed"]), connect()
    (here.runs / "model").write_bytes(b"good")
    with local_faults.full(here):
        file = os.open(here.runs / "model", os.O_WRONLY | os.O_TRUNC)
        subprocess.run(["true"], pass_fds=[file], check=True)
        assert read_all(other) == {"model": b""}
        assert not succeeds(os.write, file, NEW)
        fails_with_eio(lambda: os.close(file))
        assert read_all(other) == {"model": b"good"}
    assert (here.runs / "model").read_bytes() == b"good"


def test_a_new_checkpoint_in_an_unread_format_is_not_the_latest_after_a_failed_write(mount):
    here = mount()
    (here.runs / "step-1.msgpack").write_bytes(b"whole" * 2000)
    with open(here.runs / "step-2.msgpack", "wb", buffering=0) as file:
        file.write(b"whole" * 1000)
        with local_faults.refusing_writes(here):
            assert not succeeds(file.write, b"whole" * 1000)
    wait_until(lambda: (here.models / "_/2").exists())
    assert here.latest("_") == here.runs / "step-1.msgpack"


def test_a_checkpoint_that_is_closed_and_cannot_be_queued_is_told_of_and_holds_back_deletes(mount, connect):
    here = mount("--write-back", expect=COMPLAINTS)
    (here.runs / "step-1.safetensors").write_bytes(OLD)
    here.flush()
    file = os.open(here.runs / "step-2.safetensors", os.O_WRONLY | os.O_CREAT)
    os.write(file, OLD)
    with local_faults.refusing_writes(here):
        assert not succeeds(os.close, file)
        assert "step-2.safetensors' is not saved yet" in ckptfs("status", here.path, check=False).stdout
        assert "cannot write to the spool" in ckptfs("unmount", here.path, check=False).stderr
        fails_with_eio((here.runs / "step-1.safetensors").unlink)
    here.unmount()
    assert read_all(connect()) == {"step-1.safetensors": OLD, "step-2.safetensors": OLD}


def test_a_disk_that_fills_in_an_outage_fails_the_write_and_loses_nothing_earlier(disk, mount, proxy, connect):
    here = mount("--deadline", "1s", home=disk, endpoint=proxy.endpoint, expect=[*COMPLAINTS, "does not answer"])
    files = {name: os.urandom(20 * MIB) for name in "ab"}
    for name, data in files.items():
        (here.runs / name).write_bytes(data)
    with suppress(OSError), open(here.runs / "too large", "wb", buffering=0) as file:
        proxy.go_down()
        with pytest.raises(OSError) as raised:
            for _ in range(40):
                file.write(os.urandom(MIB))
        proxy.recover()
    assert raised.value.errno == errno.ENOSPC
    (here.runs / "too large").unlink()
    wait_until(lambda: not here.status()["errors"] and not here.status()["pending_changes"])
    (here.runs / "after").write_bytes(files["b"][::-1])
    assert (here.runs / "a").read_bytes() == files["a"]
    assert read_all(connect()) == {**files, "after": files["b"][::-1]}


@pytest.mark.parametrize("cause", ["a new file is too large", "an overwrite is too large", "an outage"])
def test_the_room_of_a_save_that_failed_comes_back(disk, mount, proxy, cause):
    flags = ("--cache-size", "0", "--deadline", "1s")
    here = mount(*flags, home=disk, endpoint=proxy.endpoint, expect=[*COMPLAINTS, "does not answer"])
    (here.runs / ("other" if "new" in cause else "large")).write_bytes(b"good")
    proxy.go_down()
    assert not succeeds((here.runs / "large").write_bytes, os.urandom((20 if cause == "an outage" else 40) * MIB))
    proxy.recover()
    wait_until(lambda: used_bytes(disk) < 2 * MIB, 10)


def test_a_file_that_is_overwritten_and_synced_again_and_again_holds_few_descriptors(mount, connect, tmp_path):
    here, rng = mount(store=tmp_path / "store"), random.Random(0)
    expected = bytearray(rng.randbytes(20_000))
    with open(here.runs / "table", "wb", buffering=0) as file:
        file.write(expected)
        os.fsync(file.fileno())
        before = psutil.Process(here.pid).num_fds()
        for _ in range(100):
            for offset in (0, rng.randrange(19_000), len(expected)):  # a header, an entry and a new record
                data = rng.randbytes(rng.choice([1, 10, 100]))
                os.pwrite(file.fileno(), data, offset)
                expected[offset : offset + len(data)] = data
            os.fsync(file.fileno())
        assert psutil.Process(here.pid).num_fds() < before + 20
    assert read_all(connect(str(tmp_path / "store"))) == {"table": expected}


def test_a_log_that_stays_open_outlives_the_collection_of_the_version_that_it_began_with(mount, connect):
    other, lines = connect(), [os.urandom(5000) for _ in range(4)]
    save(other, log=lines[0])
    here = mount("--cache-size", "0")
    with open(here.runs / "log", "ab", buffering=0) as log:
        for line in lines[1:]:
            log.write(line)
            here.flush()
            collect(other, 0)
    assert read_all(other) == {"log": b"".join(lines)}


@pytest.mark.parametrize("room_elsewhere", [True, False])
def test_a_mapped_file_larger_than_the_disk_is_fetched_at_most_once(
    disk, mount, connect, tmp_path, monkeypatch, room_elsewhere
):
    other, data = connect(), os.urandom(40 * MIB)
    save(other, large=data)
    monkeypatch.setenv("TMPDIR", str(tmp_path if room_elsewhere else disk))
    here = mount("--read-only", home=disk, expect=["cannot be copied here"])
    with open(here.runs / "large", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        remove(other, "large")
        wait_until(lambda: here.status()["fetched_bytes"] >= len(data) if room_elsewhere else here.status()["errors"])
        time.sleep(2.2)  # two more rounds of the upkeep
        assert here.status()["fetched_bytes"] < (1.5 * len(data) if room_elsewhere else MIB)
        if room_elsewhere:
            collect(other, 0)
        assert file.read() == data  # first, since a mapping that fails ends the process
        assert mapped[:] == data
    wait_until(lambda: not here.status()["errors"])


def test_an_open_file_that_is_renamed_elsewhere_is_fetched_only_once_it_is_deleted(mount, connect):
    here, there = mount("--read-only"), mount()
    (there.runs / "m").mkdir()
    (there.runs / "m/step-1.safetensors").write_bytes(NEW)
    with open(here.runs / "m/step-1.safetensors", "rb") as file, open(here.models / "m/1/model.pt", "rb"):
        os.rename(there.runs / "m", there.runs / "n")
        time.sleep(2.2)
        assert here.status()["fetched_bytes"] < MIB / 10
        (there.runs / "n/step-1.safetensors").unlink()
        wait_until(lambda: here.status()["fetched_bytes"] > len(NEW) / 2)
        time.sleep(0.5)
        collect(connect(), 0)
        assert file.read() == NEW


@pytest.mark.parametrize("can_rescue", [True, False])
def test_a_save_that_is_lost_is_told_once_and_holds_up_no_other(mount, proxy, connect, can_rescue):
    other = connect()
    save(other, edited=os.urandom(100_000))
    expect = ["could not be stored", "damaged or gone"]
    here = mount("--write-back", "--cache-size", "0", endpoint=proxy.endpoint, expect=expect)
    if not can_rescue:
        (here.cache / "rescued").touch()
    with open(here.runs / "edited", "r+b", buffering=0) as file:
        file.write(b"mine")
        proxy.fault = lambda request: "503" if request.kind == "GET packs" else None
        remove(other, "edited")
        collect(other, 0)
        proxy.recover()
        with suppress(OSError):
            file.close()
    wait_until(lambda: "could not be stored" in ckptfs("status", here.path, check=False).stdout)
    with open(here.runs / "later", "wb", buffering=0) as file:
        fails_with_eio(lambda: os.fsync(file.fileno()))
        os.fsync(file.fileno())
    with pytest.raises(Damaged, match="is in" if can_rescue else "could not be kept"):
        here.flush()
    assert not here.status()["errors"]
    here.unmount()
    assert read_all(other) == {"later": b""}
    assert not can_rescue or [path.read_bytes() for path in (here.cache / "rescued").iterdir()] == [b"mine"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOMEM])
def test_a_save_waits_for_a_spool_that_cannot_be_read_for_a_while(connect, monkeypatch, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    filesystem = Filesystem(connect(), Options(write_back=True))
    with monkeypatch.context() as patch:
        write(filesystem, "a", b"data", os.O_TRUNC)
        patch.setattr(SpoolFile, "read", fail)  # the publisher waits for company first
        wait_until(lambda: filesystem.status().errors)
    filesystem.flush()
    filesystem.close()
    assert read_all(connect()) == {"a": b"data"}
