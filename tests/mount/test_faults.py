"""A store that fails, between the mount and MinIO."""

import errno
import os
import threading
import time
from collections import Counter

import pytest

from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.store.collector import collect
from ckptfs.store.log import commit_log
from ckptfs.store.log.chunk_index import PACKS
from ckptfs.store.log.records import READ_ATTEMPTS
from ckptfs.store.verification import verify
from tests.mounting import ckptfs
from tests.proxy import FAULTS
from tests.servers import wait_until
from tests.storing import SOAK, checkpoint, floats, read_all, remove, save

OUTAGE = ["cannot reach", "does not answer"]
KINDS = {
    *(f"{method} {folder}" for method in ("GET", "PUT") for folder in ("format", "log", "packs", "snapshots")),
    *(f"LIST {folder}" for folder in ("log", "packs", "snapshots", "scratch")),
    *("PUT scratch", "DELETE scratch", "DELETE packs", "GET lifecycle"),
}


def fails_with_eio(action):
    with pytest.raises(OSError) as raised:
        action()
    assert raised.value.errno == errno.EIO


@pytest.mark.parametrize("every", range(3, 3 + SOAK))
@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_lost_or_misread_when_each_kind_of_request_fails(connect, proxy, monkeypatch, fault, every):
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 3)
    counts, failed, hit, lock = Counter(), Counter(), set(), threading.Lock()

    def choose(request):
        with lock:
            counts[request.kind] += 1
            # A stall takes a second, so there each kind has one.
            is_due = (counts[request.kind] - 1) % (1000 if fault == "stall" else every) == 0
            # Bytes that come damaged at every try are rightly taken for damaged, so one try is left alone.
            same = request.method, request.path
            if is_due and failed[same] < READ_ATTEMPTS - 1:
                failed[same] += 1
                hit.add(request.kind)
                return fault

    proxy.fault = choose
    store = connect(endpoint=proxy.endpoint, deadline=4)
    filesystem, expected = Filesystem(store, Options()), {"log": b""}
    try:
        for number in range(5):
            expected[f"{number % 3}.safetensors"] = checkpoint(w=floats(number, 1_200_000 if number == 3 else 1000))
            write(filesystem, "temporary", expected[f"{number % 3}.safetensors"], os.O_TRUNC)
            filesystem.name_changes.rename(2, "temporary", 2, f"{number % 3}.safetensors")
            expected["log"] += b"line %d\n" % number
            write(filesystem, "log", b"line %d\n" % number, os.O_APPEND)
            filesystem.flush()
    finally:
        filesystem.close()
    other = connect(endpoint=proxy.endpoint, deadline=4)
    assert collect(other, 0).freed_bytes
    assert read_all(other) == expected
    found = verify(other)
    assert (found.files, found.metadata) == ([], [])
    assert hit >= KINDS


def write(filesystem, name, data, flags):
    try:
        handle = filesystem.handles.open(filesystem.names.lookup(2, name).number, os.O_WRONLY | flags)
    except FileNotFoundError:
        handle = filesystem.handles.create(2, name, 0o644, os.O_WRONLY | flags)
    filesystem.handles.write(handle, filesystem.names.getattr(handle.inode.number).size, data)
    filesystem.handles.flush(handle)
    filesystem.handles.release(handle)


def test_an_outage_is_loud_and_the_save_is_published_when_the_store_is_back(mount, proxy, connect):
    here = mount("--deadline", "1s", endpoint=proxy.endpoint, expect=OUTAGE)
    first, second = checkpoint(w=floats(1)), checkpoint(w=floats(2, 2_000_000))
    (here.runs / "m").mkdir()
    (here.runs / "m/step-1.safetensors").write_bytes(first)
    proxy.go_down()
    fails_with_eio(lambda: (here.runs / "m/step-2.safetensors").write_bytes(second))
    fails_with_eio(lambda: (here.runs / "m/another").touch())
    fails_with_eio(lambda: os.rename(here.runs / "m/step-1.safetensors", here.runs / "m/renamed"))
    fails_with_eio(lambda: os.readlink(here.models / "m/latest"))
    assert (here.runs / "m/step-1.safetensors").read_bytes() == first
    assert (here.runs / "m/step-2.safetensors").read_bytes() == second
    for command in (["status"], ["flush"], ["unmount"], ["latest", "m"]):
        result = ckptfs(command[0], here.path, *command[1:], check=False)
        assert result.returncode == 4
        assert "cannot reach" in result.stdout + result.stderr
    assert "cannot reach" in here.log
    os.unlink(here.runs / "m/step-1.safetensors")
    assert read_all(connect()) == {"m/step-1.safetensors": first}
    proxy.recover()
    wait_until(lambda: not here.status()["errors"])
    here.unmount()
    assert read_all(connect()) == {"m/step-2.safetensors": second}


def test_a_short_outage_is_waited_out(mount, proxy, connect):
    here = mount(endpoint=proxy.endpoint, expect=OUTAGE)
    with open(here.runs / "a", "wb") as file:
        file.write(b"data")
        proxy.go_down()
        threading.Timer(1, proxy.recover).start()
    assert read_all(connect()) == {"a": b"data"}


def test_appends_and_cached_reads_go_on_while_the_store_hangs(mount, proxy, connect):
    save(connect(), cached=b"cached", log=b"first\n")
    here = mount("--deadline", "1s", endpoint=proxy.endpoint, expect=OUTAGE)
    assert (here.runs / "cached").read_bytes() == b"cached"
    proxy.fault = lambda request: "stall"
    for _ in range(1000):  # a second each, if they waited for the store
        with open(here.runs / "log", "ab") as file:
            file.write(b"more\n")
    assert (here.runs / "cached").read_bytes() == b"cached"
    fails_with_eio((here.runs / "log").read_bytes)
    proxy.recover()
    wait_until(lambda: read_all(connect())["log"] == b"first\n" + b"more\n" * 1000)


def test_no_delete_is_published_ahead_of_an_earlier_save(mount, proxy, connect):
    here = mount("--write-back", "--deadline", "1s", endpoint=proxy.endpoint, expect=OUTAGE)
    (here.runs / "old").write_bytes(b"old")
    here.flush()
    proxy.fault = lambda request: "503" if request.kind == "PUT packs" else None
    (here.runs / "new").write_bytes(b"new")
    (here.runs / "old").unlink()
    wait_until(lambda: here.status()["errors"])
    assert read_all(connect()) == {"old": b"old"}
    proxy.recover()
    wait_until(lambda: read_all(connect()) == {"new": b"new"})


def test_delayed_changes_destroy_nothing_that_they_have_not_seen(mount, proxy, connect):
    other = connect()
    save(other, saved=b"old", deleted=b"old", log=b"old\n", renamed_over=b"old")
    here = mount("--write-back", endpoint=proxy.endpoint, expect=["changed elsewhere first"])
    (here.runs / "first").touch()
    here.flush()
    proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
    (here.runs / "saved").write_bytes(b"mine")
    (here.runs / "deleted").unlink()
    (here.runs / "first").write_bytes(b"moved")
    os.rename(here.runs / "first", here.runs / "renamed_over")
    with open(here.runs / "log", "ab", buffering=0) as log:
        log.write(b"mine\n")
        theirs = {"saved": b"theirs", "deleted": b"theirs", "log": b"old\ntheirs\n", "renamed_over": b"theirs"}
        save(other, **theirs)
        proxy.recover()
        here.flush()
        log.write(b"mine again\n")
    here.flush()
    found = {name.partition("-")[0]: data for name, data in read_all(connect()).items()}
    conflicts = {"saved.conflict": b"mine", "renamed_over.conflict": b"moved"}
    assert found == {**theirs, **conflicts, "log": b"old\ntheirs\nmine\nmine again\n"}
    assert (here.runs / "log").read_bytes() == found["log"]


def test_writers_wait_while_the_spool_is_full(mount, proxy, connect):
    here = mount("--write-back", "--spool-size", "1M", endpoint=proxy.endpoint)
    files = {name: os.urandom(2 << 20) for name in "ab"}
    proxy.fault = lambda request: "503" if request.kind == "PUT packs" else None
    (here.runs / "a").write_bytes(files["a"])
    writer = threading.Thread(target=(here.runs / "b").write_bytes, args=[files["b"]])
    writer.start()
    writer.join(1)
    assert writer.is_alive()
    assert here.status()["pending_bytes"] == 2 << 20
    proxy.recover()
    writer.join()
    here.flush()
    assert read_all(connect()) == files


def test_a_damaged_pack_fails_only_its_files_and_saving_them_again_heals_them(mount, connect, url, server):
    store, files = connect(), {f"step-{step}.safetensors": checkpoint(w=floats(step)) for step in (1, 2)}
    save(store, **{"step-1.safetensors": files["step-1.safetensors"]})
    (pack,) = store.backend.list(PACKS)
    save(store, **{"step-2.safetensors": files["step-2.safetensors"]})
    data = bytearray(store.backend.get(pack.key))
    data[len(data) // 2] ^= 1
    store.backend.put(pack.key, [bytes(data)])
    here = mount(expect=["damaged or gone"])
    fails_with_eio((here.runs / "step-1.safetensors").read_bytes)
    assert (here.runs / "step-2.safetensors").read_bytes() == files["step-2.safetensors"]
    result = ckptfs("verify", here.path, check=False)
    assert result.returncode == 5
    assert result.stdout.splitlines() == ["damaged file: runs/step-1.safetensors", "damaged step: models/_/1"]
    (here.runs / "copy").write_bytes(files["step-1.safetensors"])
    assert read_all(connect()) == {**files, "copy": files["step-1.safetensors"]}
    ckptfs("gc", url, "--endpoint-url", server.endpoint)
    assert "every file is whole" in ckptfs("verify", here.path).stdout


def test_a_damaged_cache_is_fetched_again(mount):
    here, data = mount(), os.urandom(9 << 20)
    (here.runs / "a").write_bytes(data)
    here.unmount()
    (segment,) = (path for path in (here.cache / "chunks").iterdir() if not path.suffix)
    with open(segment, "r+b") as file:
        file.write(b"damage")
    here.start()
    assert (here.runs / "a").read_bytes() == data
    assert 4 << 20 <= here.status()["fetched_bytes"] < 5 << 20


def test_an_open_file_outlives_its_deletion_and_collection(mount, connect):
    other, weights = connect(), floats(0, 3_000_000)
    save(other, **{"m.safetensors": checkpoint(w=weights)})
    here = mount("--cache-size", "0", "--read-only")
    with open(here.runs / "m.safetensors", "rb") as file, open(here.models / "_/m/layers/w.npy", "rb") as layer:
        remove(other, "m.safetensors")
        wait_until(lambda: sum(p.stat().st_size > weights.nbytes for p in here.cache.glob("spool/*/*")) == 2)
        collect(other, 0)
        assert not list(other.backend.list(PACKS))
        assert file.read() == checkpoint(w=weights)
        assert layer.read().endswith(weights.tobytes())


def test_a_mount_collects_by_itself(mount, server, bucket):
    here = mount("--grace", "1s")
    (here.runs / "a").write_bytes(os.urandom(1 << 20))
    (here.runs / "a").write_bytes(b"small")
    wait_until(lambda: server.stored_bytes(bucket) < 10_000)
    assert (mount().runs / "a").read_bytes() == b"small"


def test_a_save_to_a_store_that_was_emptied_fails(mount, tmp_path):
    here = mount(store=tmp_path / "store", expect=["emptied or replaced", "no longer has"])
    (here.runs / "a").write_bytes(b"data")
    os.rename(tmp_path / "store", tmp_path / "elsewhere")
    time.sleep(1.1)  # a commit that follows another at once takes the store to be the same
    fails_with_eio(lambda: (here.runs / "b").write_bytes(b"data"))
    os.rename(tmp_path / "elsewhere", tmp_path / "store")
    wait_until(lambda: not here.status()["errors"])
    assert (mount(store=tmp_path / "store").runs / "b").read_bytes() == b"data"
