"""The local disk fails under a running `ckptfs sync`, in each direction: a real small disk, and a real limit."""

import errno
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import numpy as np
import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.writing.saver import NewFile, Saver
from tests.catalog.memory_runs import saved
from tests.servers import wait_until
from tests.syncing import local_files, stored_files, sync_daemon, write


def step(number, seed):
    data = saved(w=np.random.default_rng(seed).random(50_000, np.float32))
    return {f"step-{number}/model.pt": data, f"step-{number}/optimizer.pt": data}


@pytest.fixture
def disks(tmp_path):
    places = {"cache": tmp_path / "home/cache", "dir": tmp_path / "job"}
    for place in places.values():
        place.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8M", "tmpfs", place], check=True)
    yield places
    subprocess.run(["umount", "--lazy", *places.values()], check=True)


@contextmanager
def full(place, daemon):
    filler = place / "filler.tmp"
    with open(filler, "wb", buffering=0) as file:
        filler.unlink()
        with pytest.raises(OSError) as raised:
            while True:
                file.write(bytes(1 << 20))
        assert raised.value.errno == errno.ENOSPC
        yield


@contextmanager
def emptied(place, daemon):
    for each in place.iterdir():
        shutil.rmtree(each, ignore_errors=True) if each.is_dir() else each.unlink()
    yield


@contextmanager
def read_only(place, daemon):
    """A read-only view over it, since a disk with a file open for writing cannot be remounted so."""
    subprocess.run(["mount", "--bind", "-o", "ro", place, place], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextmanager
def no_descriptors(place, daemon):
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)


def recorded(cache):
    """How many files the ledger on the disk has."""
    (path,) = cache.glob("sync/*.db")
    with closing(sqlite3.connect(path)) as database:
        return database.execute("select count(*) from synced").fetchone()[0]


# The direction, the fault, where it is, and whether work goes on in spite of it.
CASES = [
    *((direction, fault, "cache", True) for direction in ("push", "pull") for fault in (full, emptied, read_only)),
    *((direction, no_descriptors, "cache", False) for direction in ("push", "pull")),
    *((direction, emptied, "dir", True) for direction in ("push", "pull")),
    *(("pull", fault, "dir", False) for fault in (full, read_only)),
]


@pytest.mark.parametrize(("direction", "fault", "disk", "goes_on"), CASES)
def test_a_sync_outlives_a_local_fault(server, url, connect, disks, tmp_path, direction, fault, disk, goes_on):
    store, job, is_push = connect(), disks["dir"], direction == "push"

    def produce(files):
        if is_push:
            write(job, files)
        else:
            Saver(store).save({("m", *name.split("/")): NewFile(BytesSource(data)) for name, data in files.items()})

    def has_arrived(files):
        try:
            return (stored_files(store) if is_push else local_files(job)).items() >= files.items()
        except FileNotFoundError:  # a staged file has moved
            return False

    # So many names that the ledger has to grow.
    first, second = step(1, seed=1), step(1, seed=2) | {f"step-1/{'n' * 200}{n}": b"x" for n in range(40)}
    options = ["--settle", "0.2s"] if is_push else ["--pull"]
    produce(first)
    with sync_daemon(tmp_path / "home", job, url, "--model=m", "--endpoint-url", server.endpoint, *options) as daemon:
        wait_until(lambda: ("stored m/1" if is_push else "pulled m/1") in daemon.log)
        with fault(disks[disk], daemon):
            produce(second)
            if goes_on:
                wait_until(lambda: has_arrived(second))
            if fault is not emptied and (fault, disk) != (read_only, "cache"):  # the open ledger is still written
                wait_until(lambda: " WARNING " in daemon.log)
            assert goes_on or has_arrived(first)
        wait_until(lambda: has_arrived(second))
        produce(third := step(2, seed=3))
        wait_until(lambda: has_arrived(second | third))
        daemon.stop()
    assert recorded(disks["cache"]) == len(second | third)
    assert local_files(job) == stored_files(store) == second | third
