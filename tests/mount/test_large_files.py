"""Files that are larger than the disk that holds the spool, through a mount and through fsspec."""

import os
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import fsspec
import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

from ckptfs.catalog.contents import StoredContents
from ckptfs.store.collector import collect
from ckptfs.store.log.entries import File, walk
from ckptfs.store.verification import verify
from ckptfs.writing.cutting import by_range, cut_span
from ckptfs.writing.transaction import commit
from tests import local_faults
from tests.mounting import ckptfs
from tests.servers import wait_until
from tests.storing import SOAK, checkpoint, floats, nudged, read_all, remove, save

MIB = 1 << 20
ARRAYS = {f"w{number}": floats(number, 1_500_001 + number) for number in range(8)} | {"bias": floats(9, 2000)}
ARRAYS["w1"][77] = np.nan
OUTAGE = [*local_faults.COMPLAINTS, "does not answer", "keeps its stored version"]


@pytest.fixture
def disk(tmp_path):
    with local_faults.small_disk(tmp_path / "small", "32m") as path:
        yield path


@contextmanager
def collecting(store):
    stop = threading.Event()

    def loop():
        while not stop.wait(0.05):
            collect(store, 0)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        running.result()


def version_in(store, old, new):
    found = read_all(store)
    return "new" if found == {"f": new} else "old" if found == {"f": old} else pytest.fail("neither version is whole")


def with_torch(target):
    torch.save({name: torch.from_numpy(array) for name, array in ARRAYS.items()}, target)


def with_safetensors(target):
    safetensors.numpy.save_file(ARRAYS, target)


def with_dcp(target):
    with pytest.warns(UserWarning):
        dcp.save({name: torch.from_numpy(array) for name, array in ARRAYS.items()}, checkpoint_id=target)


def with_h5py(target):
    with h5py.File(target, "w") as file:
        for name, array in ARRAYS.items():
            file[name] = array


def check_stored(store):
    """The large file is cut at its tensors, which read back right, and its NaN is found."""
    files = [entry.content for _, entry in walk(store.log.refresh().root) if isinstance(entry, File)]
    [content] = [each for each in files if each.size > 32 * MIB]
    layout, pieces = StoredContents(store).stored_layout(content), by_range(store.pieces(content))
    assert all(cut[:2] in pieces for span in layout.spans for cut in cut_span(span))
    reader = store.open(content)
    assert {reader.read(span.offset, span.length) for span in layout.spans} == {a.tobytes() for a in ARRAYS.values()}
    assert [(run.length, run.kinds) for run in content.not_finite] == [(ARRAYS["w1"].nbytes, ("nan",))]
    return content


@pytest.mark.parametrize(
    ("write", "flags"),
    [(with_torch, ()), (with_safetensors, ("--write-back",)), (with_dcp, ()), (with_h5py, ())],
)
def test_a_checkpoint_larger_than_the_disk_is_saved_beside_a_collector(disk, mount, connect, tmp_path, write, flags):
    here, other = mount(*flags, home=disk, store=tmp_path / "store"), connect(str(tmp_path / "store"))
    with collecting(other):
        write(here.runs / "step-1")
        here.flush()
    wait_until(lambda: not other.log.refresh().holds, 15)
    collect(other, 0)
    size, status = check_stored(other).size, here.status()
    if write is not with_h5py:  # which tells only at its end where the tensors are, so they are sent twice
        # A few chunks may go before their tensor's place is known, and each is a tenth of this file.
        assert status["sent_bytes"] < 1.6 * size and status["fetched_bytes"] < 0.6 * size
    assert sum(other.log.index.pack_sizes().values()) < size


@pytest.mark.parametrize("write", [with_torch, with_h5py])
def test_fsspec_saves_a_checkpoint_larger_than_the_disk(disk, connect, tmp_path, write):
    files = fsspec.filesystem("ckptfs", store=str(tmp_path / "store"), cache_dir=disk, skip_instance_cache=True)
    other = connect(str(tmp_path / "store"))
    with collecting(other), files.open("step-1", "wb") as file:
        write(file)
    assert not other.log.refresh().holds
    collect(other, 0)
    check_stored(other)


def test_copies_share_one_small_disk_and_a_save_that_fits_makes_one_commit(disk, mount, connect, tmp_path):
    here, data = mount(home=disk, store=tmp_path / "store"), {name: os.urandom(24 * MIB) for name in "abc"}
    (here.runs / "small").write_bytes(small := os.urandom(7 * MIB))
    assert here.status()["commit"] == 1
    for name in data:
        (tmp_path / name).write_bytes(data[name])
    copies = [subprocess.Popen(["cp", tmp_path / name, here.runs]) for name in data]
    assert [copy.wait(100) for copy in copies] == [0, 0, 0]
    assert read_all(connect(str(tmp_path / "store"))) == {**data, "small": small}


@pytest.mark.parametrize("seed", range(SOAK))
def test_a_writer_goes_back_to_bytes_that_were_sent(disk, mount, connect, tmp_path, seed):
    here, other = mount(home=disk, store=tmp_path / "store"), connect(str(tmp_path / "store"))
    rng = random.Random(seed)
    with collecting(other), open(here.runs / "f", "w+b", 0) as file, open(tmp_path / "f", "w+b", 0) as model:
        for _ in range(70):
            size = os.fstat(model.fileno()).st_size
            offset, action = rng.choice([size, size, rng.randrange(size + MIB)]), rng.random()
            data = rng.randbytes(rng.choice([100, 70_000, 2 * MIB, 3 * MIB]))
            for each in (file, model):
                if action < 0.05:
                    each.truncate(max(size - len(data), 0))
                elif action < 0.1:
                    os.fsync(each.fileno())
                else:
                    assert os.pwrite(each.fileno(), data, offset) == len(data)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            offset = rng.randrange(size + 1)
            assert os.pread(file.fileno(), 100_000, offset) == os.pread(model.fileno(), 100_000, offset)
    wait_until(lambda: not other.log.refresh().holds, 15)
    collect(other, 0)
    assert read_all(other) == {"f": (tmp_path / "f").read_bytes()}


def test_in_an_outage_a_write_fails_and_the_old_version_stays(disk, mount, proxy, connect):
    save(other := connect(), f=b"old")
    here = mount("--deadline", "1s", home=disk, endpoint=proxy.endpoint, expect=OUTAGE)
    file = open(here.runs / "f.tmp", "wb", 0)  # noqa: SIM115
    file.write(os.urandom(24 * MIB))
    proxy.go_down()
    with pytest.raises(OSError, match="No space"):
        for _ in range(40):
            file.write(os.urandom(MIB))
    proxy.recover()
    with suppress(OSError):
        file.close()
    with pytest.raises(OSError):
        os.rename(here.runs / "f.tmp", here.runs / "f")
    assert read_all(other)["f"] == b"old"


def test_a_partly_freed_spool_is_recovered_and_a_killed_save_leaves_no_hold(disk, mount, proxy, connect, tmp_path):
    here = mount("--write-back", "--deadline", "5s", home=disk, endpoint=proxy.endpoint, expect=OUTAGE)
    other = connect()
    with_torch(tmp_path / "step-1.pt")
    unfinished = open(here.runs / "unfinished", "wb", 0)  # noqa: SIM115
    unfinished.write(os.urandom(12 * MIB))
    with open(tmp_path / "step-1.pt", "rb") as source, open(here.runs / "step-1.pt", "wb", 0) as file:
        shutil.copyfileobj(source, file)
        proxy.go_down()
    assert here.status()["pending_bytes"] < 32 * MIB
    here.remove()
    with suppress(OSError):
        unfinished.close()
    proxy.recover()
    collect(other, 0)
    assert other.log.state.holds and not read_all(other)
    mount(home=disk, expect=OUTAGE).flush()
    wait_until(lambda: not other.log.refresh().holds, 15)
    collect(other, 0)
    check_stored(other)
    assert read_all(other) == {"step-1.pt": (tmp_path / "step-1.pt").read_bytes()}


@pytest.mark.parametrize("seed", range(2 * SOAK))
def test_a_daemon_killed_at_random_in_a_large_save_leaves_a_whole_version(disk, mount, connect, tmp_path, seed):
    rng, write_back, other = random.Random(seed), seed % 2, connect(str(tmp_path / "store"))
    save(other, f=(stored := b"old"))
    here = mount(*["--write-back"] * write_back, home=disk, store=tmp_path / "store")
    with collecting(other):
        for _ in range(3):
            data, is_closed = rng.randbytes(36 * MIB), False
            # In the middle of the writes, or after the last one, so that `close` is hit however slow the machine is.
            at = rng.choice([rng.randrange(36), 35])
            killer = threading.Timer(rng.uniform(0, 0.3), os.kill, [here.pid, signal.SIGKILL])
            with suppress(OSError):
                with open(here.runs / "f", "wb", 0) as file:
                    for number in range(36):
                        file.write(data[number * MIB : (number + 1) * MIB])
                        if number == at:
                            killer.start()
                is_closed = True
            killer.join()
            here.kill()
            assert version_in(other, stored, data) == "new" or write_back or not is_closed
            here.start().flush()
            is_new = version_in(other, stored, data) == "new"
            assert is_new or not is_closed
            stored = data if is_new else stored
            wait_until(lambda: not other.log.refresh().holds, 15)
    assert verify(other).files == []


@pytest.mark.parametrize("name", ["runs/m/step-1.safetensors", "models/m/1/model.safetensors"])
def test_an_open_file_that_is_pruned_elsewhere_is_held_and_not_copied(mount, connect, tmp_path, name):
    other = connect(str(tmp_path / "store"))
    save(other, **{"step-1.safetensors": checkpoint(w=ARRAYS["w0"])})
    commit(other, lambda it: it.move(("step-1.safetensors",), ("m", "step-1.safetensors")))
    here = mount(store=tmp_path / "store")
    with open(here.path / name, "rb") as file:
        remove(other, "m")
        wait_until(lambda: other.log.refresh().holds)
        collect(other, 0)
        assert "open files keep some data" in ckptfs("gc", tmp_path / "store").stdout
        assert here.status()["fetched_bytes"] < MIB
        assert file.read().endswith(ARRAYS["w0"].tobytes())
    wait_until(lambda: not other.log.refresh().holds)
    assert collect(other, 0).stored_bytes == 0


@pytest.mark.parametrize("shards", [1, 4])
def test_a_step_larger_than_the_cache_keeps_some_deltas_and_status_says_so(mount, tmp_path, shards):
    here, sent = mount("--cache-size", "4M", store=tmp_path / "store"), [0]
    for step in range(4):
        (folder := here.runs / f"m/step-{step}").mkdir(parents=True)
        for shard in range(shards):
            arrays = {f"w{n}": nudged(floats(n, 65536), step) for n in range(32) if n % shards == shard}
            (folder / f"model-{shard}-of-{shards}.safetensors").write_bytes(checkpoint(**arrays))
        sent.append(here.status()["sent_bytes"])
    assert all(later < 0.8 * sent[1] for later in np.diff(sent)[1:]), sent
    assert "larger --cache-size" in ckptfs("status", here.path).stdout
