"""The cache's disk fails under each way to save: the error is raised, the good file stays, and saving works again."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress

import fsspec
import numpy as np
import pytest

import ckptfs
from ckptfs.api.scratch import files_written_by

pytestmark = pytest.mark.filterwarnings(
    "error::pytest.PytestUnhandledThreadExceptionWarning", "error::pytest.PytestUnraisableExceptionWarning"
)
MIB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield path
    subprocess.run(["umount", "-l", path], check=True)


@contextmanager
def full(disk):
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
        while file.write(bytes(MIB)):
            pass
    yield
    (disk / "filler").unlink()


@contextmanager
def emptied(disk):
    shutil.rmtree(disk / "cache")
    yield


@contextmanager
def read_only(disk):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    yield
    subprocess.run(["mount", "-o", "remount,rw", disk], check=True)


@contextmanager
def out_of_descriptors(disk):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def options(disk):
    return {"cache_dir": disk / "cache", "deadline": 1}


@pytest.fixture
def files(store, options):
    return fsspec.filesystem("ckptfs", store=str(store), skip_instance_cache=True, **options)


@pytest.mark.parametrize("fault", [full, emptied, read_only, out_of_descriptors])
@pytest.mark.parametrize("way", ["fsspec", "run", "checkpointer"])
def test_a_save_is_stored_or_raises(store, options, files, disk, machine, way, fault):
    run = ckptfs.open(store, "m", **options)
    versions = np.random.default_rng(0).random((3, MIB // 4))

    def save(values):
        if way == "fsspec":
            with files.open("m/step-1.npz", "wb") as file:
                np.savez(file, w=values)
        elif way == "run":
            run.save(1, model={"w": values})
        else:
            with ckptfs.Checkpointer(run, model=(model := {"w": values.copy()})) as checkpoints:
                model["w"][:] = values
                checkpoints.save(1, force=True)

    def stored():
        return machine().tensor("w", 1)

    save(versions[0])
    fails = fault is out_of_descriptors or (way == "fsspec" and fault is read_only)
    with fault(disk):
        if fails:
            with pytest.raises((OSError, ckptfs.CkptfsError)):
                save(versions[1])
        else:
            save(versions[1])
    assert np.array_equal(stored(), versions[0 if fails else 1])
    save(versions[2])
    assert np.array_equal(stored(), versions[2])
    assert np.array_equal(run.tensor("w", 1), versions[2])


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_failed_write_that_its_writer_ignores_stores_nothing_and_frees_its_room(files, disk, in_transaction):
    files.pipe("log", b"good")
    with pytest.raises(OSError) as caught, files.transaction if in_transaction else nullcontext():
        file = files.open("log", "wb")
        file.write(bytes(MIB // 2))
        with full(disk), suppress(OSError):
            file.write(bytes(20 * MIB))
        file.seek(0)
        file.write(b"header")
        with suppress(OSError) if in_transaction else nullcontext():
            file.close()
    assert (caught.value.errno, files.cat("log")) == (errno.ENOSPC, b"good")
    assert shutil.disk_usage(disk).used < MIB


def test_an_export_gets_the_room_of_the_cache_and_is_whole_or_fails(store, options, disk):
    run = ckptfs.open(store, "m", **options)
    run.save(1, model={"w": np.random.default_rng(0).random(MIB // 2)})
    opened = run.connection.saver.store

    def write(directory):
        try:
            with open(f"{directory}/a", "wb") as file:
                file.write(bytes(2 * MIB))
        except OSError:
            raise RuntimeError("a framework's own error") from None

    def interrupted(directory):
        write(directory)
        shutil.rmtree(disk / "cache")
        os.makedirs(directory)

    with full(disk):
        assert files_written_by(write, opened)["a"].size == 2 * MIB
    with pytest.raises(FileNotFoundError):
        files_written_by(interrupted, opened)


def test_a_first_save_without_descriptors_does_not_lose_the_formats():
    script = """if True:
        import resource
        from ckptfs.adapters import registry
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            registry.all_adapters()
        except OSError:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert registry.all_adapters()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
