"""What a mount and `sync` cost in requests, and that a mount which does not poll still keeps up."""

import os
import time
from types import SimpleNamespace

import pytest

from ckptfs.daemon.push.pusher import Push, PushOptions
from ckptfs.mount.vfs import freshness
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.inodes import RUNS
from ckptfs.operations.retention import Policy
from ckptfs.store.log.edits import MakeDirectory
from tests.servers import wait_until
from tests.storing import checkpoint, floats, save


@pytest.fixture
def clock(monkeypatch):
    """Lets time.monotonic jump ahead, in the modules that decide when to ask the store."""
    clock = SimpleNamespace(skipped=0.0)
    jumping = SimpleNamespace(**{**vars(time), "monotonic": lambda: time.monotonic() + clock.skipped})
    for module in "mount.vfs.freshness", "store.log.follower", "store.external.lister", "operations.upkeep":
        monkeypatch.setattr(f"ckptfs.{module}.time", jumping)
    return clock


@pytest.fixture
def quiet(clock, connect, proxy):
    """A filesystem whose watch is kept by `wait`, and another machine."""
    save(other := connect(), old=b"old")
    filesystem = Filesystem(connect(endpoint=proxy.endpoint, deadline=1), Options())

    def wait(seconds):
        proxy.requests.clear()
        for _ in range(round(seconds / freshness.WATCH_SECONDS)):
            clock.skipped += freshness.WATCH_SECONDS
            filesystem._freshness.watch(filesystem._deleted.has_readers())
        return len(proxy.requests)

    yield SimpleNamespace(filesystem=filesystem, names=filesystem.names, other=other, wait=wait)
    filesystem.close()


def test_an_idle_hour_costs_few_requests_however_much_others_save(quiet):
    count = 0
    for number in range(12):
        save(quiet.other, **{f"file-{number}": b"new"})
        count += quiet.wait(300)
    assert 10 < count < 40


def test_a_stat_and_the_status_after_a_quiet_time_are_up_to_date(quiet):
    assert quiet.names.lookup(RUNS, "old").size == 3
    save(quiet.other, old=b"longer")
    assert quiet.wait(1.2) == 0
    assert quiet.names.lookup(RUNS, "old").size == 6
    save(quiet.other, new=b"")
    quiet.wait(1.2)
    assert quiet.names.getattr(RUNS).mtime_ns == quiet.other.log.state.root.mtime_ns
    save(quiet.other, newer=b"")
    quiet.wait(1.2)
    assert quiet.filesystem.status().commit == quiet.other.log.state.number


def test_the_kernel_keeps_an_answer_for_what_is_left_of_the_second(quiet, clock):
    quiet.names.open_directory(RUNS)
    clock.skipped += 0.7 - quiet.filesystem._freshness._age
    assert quiet.filesystem.cache_seconds() <= 0.3


def test_the_first_external_object_shows_after_a_quiet_time(quiet):
    assert quiet.other.backend.create("outside.txt", b"external")
    assert quiet.wait(10) == 0
    assert quiet.names.lookup(RUNS, "outside.txt").size == 8


def test_an_outage_and_its_end_are_noticed_with_nobody_asking(quiet, proxy, caplog):
    caplog.set_level("INFO")
    proxy.go_down()
    while not quiet.wait(0.4):
        pass
    assert "as it was last seen" in caplog.text
    proxy.recover()
    quiet.wait(0.4)
    assert "answers again" in caplog.text
    assert quiet.wait(60) == 0


def test_the_status_of_an_idle_mount_tells_of_an_outage(quiet, proxy):
    proxy.go_down()
    assert quiet.wait(2) == 0
    assert quiet.filesystem.status().errors
    assert quiet.names.lookup(RUNS, "old").size == 3


def test_only_a_file_with_bytes_in_the_store_is_watched(quiet):
    handles = quiet.filesystem.handles
    handles.write(handles.create(RUNS, "new", 0o644, os.O_WRONLY), 0, b"data")
    wait_until(quiet.filesystem._store.start_preparing().done)
    assert quiet.wait(10) == 0
    reader = handles.open(quiet.names.lookup(RUNS, "old").number, os.O_RDONLY)
    save(quiet.other, old=b"replaced")
    quiet.wait(0.8)
    assert quiet.filesystem._store.log.state.number == quiet.other.log.state.number
    handles.release(reader)
    assert quiet.wait(10) == 0


def test_a_long_sleep_is_made_up_for_by_a_snapshot(quiet, proxy):
    quiet.filesystem._store.log._load_seconds = 0.0
    for number in range(300):
        quiet.other.commit(lambda _, number=number: [MakeDirectory(b"%d" % number, 1)])
    quiet.other.log.replay.write_snapshot(quiet.other.backend)
    quiet.wait(40)
    assert quiet.names.lookup(RUNS, "299")
    assert len(proxy.requests) < 15


def test_a_kernel_mount_is_silent_when_idle_and_up_to_date_when_asked(mount, proxy, connect):
    save(other := connect(), old=b"old")
    mounted = mount(endpoint=proxy.endpoint)
    assert (mounted.runs / "old").stat().st_size == 3
    save(other, old=b"longer")
    proxy.requests.clear()
    time.sleep(1.1)
    assert proxy.requests == []
    assert (mounted.runs / "old").stat().st_size == 6


def test_an_idle_sync_that_prunes_costs_few_requests(clock, connect, proxy, tmp_path):
    (directory := tmp_path / "local").mkdir()
    (directory / "step-1.safetensors").write_bytes(checkpoint(w=floats(1)))
    options = PushOptions(delete=True, policy=Policy(keep_last=2), settle=0)
    push = Push(connect(endpoint=proxy.endpoint), str(directory), ("m",), options)
    wait_until(lambda: push.work() and push.stored_files)
    push._upkeep.close()
    proxy.requests.clear()
    for _ in range(360):
        clock.skipped += 10
        push.work()
    push.close()
    assert 0 < len(proxy.requests) < 60
