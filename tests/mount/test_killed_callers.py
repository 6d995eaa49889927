"""A process that is killed while it waits for the mount ends at once, and its save goes on."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pyfuse3
import pytest
import trio

from ckptfs.mount import interrupts
from ckptfs.mount.callers import CallerState
from ckptfs.mount.requests import Operations
from ckptfs.mount.sharing import Sharing
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.inodes import RUNS
from ckptfs.system.waiting import about_to_wait, no_waiting
from tests.servers import wait_until
from tests.storing import read_all, save

DATA = b"x" * 100_000
START = """
import mmap, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
def written(name):
    fd = os.open(name, os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"x" * 100_000)
    return fd
def ready():
    print(os.getpid(), flush=True)
    sys.stdin.read()
"""
SAVES = {
    "close": "fd = written('close'); ready(); os.close(fd)",
    "fsync": "fd = written('fsync'); ready(); os.fsync(fd)",
    "rename": "os.close(written('renamed')); ready(); os.rename('renamed', 'rename')",
    "thread": "fd = written('thread'); ready(); threading.Thread(target=os.close, args=[fd]).start()",
    "exit": "fd = written('exit'); ready(); os._exit(0)",
}


@pytest.fixture
def held(proxy):
    """While it is clear, no pack and no commit gets through. Looks at the log do."""
    flowing = threading.Event()
    flowing.set()

    def hold(request):
        if request.method == "PUT" or request.kind == "GET packs":
            flowing.wait(60)

    proxy.fault = hold
    yield flowing
    flowing.set()


@contextmanager
def callers(directory, held, *scripts):
    """Each runs its script up to `ready()` while the store works, and the rest while it is held."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = []
    try:
        for script in scripts:
            started.append(subprocess.Popen([sys.executable, "-Sc", START + script], cwd=directory, **pipes))
            started[-1].stdout.readline()
        held.clear()
        for process in started:
            process.stdin.close()
        yield started
    finally:
        held.set()
        for process in started:
            process.kill()
            process.wait()


def wait_until_stuck(pid):
    def is_stuck():
        places = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/wchan")]
        return any("request" in place or "folio" in place or "fuse" in place for place in places)

    wait_until(lambda: is_stuck() and not time.sleep(0.1) and is_stuck())


def end(process, number=signal.SIGKILL):
    wait_until_stuck(process.pid)
    process.send_signal(number)
    return process.wait(20)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_saver_ends_and_its_save_is_stored(mount, proxy, held, connect, number):
    here = mount(endpoint=proxy.endpoint)
    for name, script in SAVES.items():
        with callers(here.runs, held, script) as (process,):
            assert end(process, number) == (0 if name == "exit" else -number)
    here.unmount()
    assert read_all(connect()) == dict.fromkeys(SAVES, DATA)


def test_a_process_that_is_killed_with_many_files_open_ends(mount, proxy, held, connect):
    here = mount(endpoint=proxy.endpoint)
    with callers(here.runs, held, "[written(str(n)) for n in range(10)]; ready(); time.sleep(99)") as (process,):
        process.terminate()
        assert process.wait(20) == -signal.SIGTERM
    here.unmount()
    assert read_all(connect()) == {str(n): DATA for n in range(10)}


def test_a_save_that_is_killed_in_an_outage_is_stored_after_it(mount, proxy, held, connect):
    here = mount("--deadline", "2s", endpoint=proxy.endpoint, expect=["cannot reach", "does not answer"])
    script = "fd = written('file'); ready(); time.sleep(0.2); os.close(fd)"
    with callers(here.runs, held, script) as (process,):
        proxy.go_down()
        assert end(process) == -signal.SIGKILL
    wait_until(lambda: here.status()["pending_changes"])
    proxy.recover()
    store = connect()
    wait_until(lambda: read_all(store) == {"file": DATA})


def test_a_process_that_exits_well_with_its_output_open_has_it_stored(mount, proxy, connect):
    here, store = mount(endpoint=proxy.endpoint), connect()
    (here.runs / "first").write_bytes(b"")
    proxy.latency = 0.1
    subprocess.run([sys.executable, "-Sc", START + "written('file')"], cwd=here.runs, check=True)
    assert read_all(store)["file"] == DATA


def test_only_the_wait_of_the_dying_process_ends(mount, proxy, held, connect):
    """The opener is killed, and its child closes the file. The child's own signals are handled or blocked."""
    script = """
fd = written('file')
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if os.fork():
    time.sleep(99)
ready()
os.close(fd)
print('stored', flush=True)
"""
    here = mount(endpoint=proxy.endpoint)
    with callers(here.runs, held, script) as (opener,):
        (closer,) = psutil.Process(opener.pid).children()
        wait_until_stuck(closer.pid)
        for number in signal.SIGUSR1, signal.SIGTERM, signal.SIGWINCH:
            closer.send_signal(number)
        opener.kill()
        opener.wait(2)
        time.sleep(0.5)
        wait_until_stuck(closer.pid)
        held.set()
        assert opener.stdout.read() == b"stored\n"
    assert read_all(connect()) == {"file": DATA}


def test_a_reader_ends_and_the_next_one_gets_the_bytes(mount, proxy, held, connect):
    files = {name: os.urandom(300_000) for name in ("read", "direct", "fault")}
    save(connect(), **files)
    here = mount(endpoint=proxy.endpoint)
    held.clear()
    scripts = [
        "ready(); open('read', 'rb').read()",
        "ready(); os.readv(os.open('direct', os.O_DIRECT), [mmap.mmap(-1, 4096)])",
        "ready(); m = mmap.mmap(os.open('fault', 0), 0, prot=mmap.PROT_READ); m.madvise(mmap.MADV_RANDOM); m[9999]",
    ]
    with callers(here.runs, held, *scripts) as started:
        assert [end(process) for process in started] == [-signal.SIGKILL] * 3
    assert {name: (here.runs / name).read_bytes() for name in files} == files
    here.unmount()


def test_a_lookup_or_an_open_ends_and_truncates_nothing_later(mount, proxy, held, connect):
    here = mount(endpoint=proxy.endpoint, expect=["cannot reach", "does not answer"])
    (here.runs / "good").write_bytes(DATA)
    proxy.fault = lambda request: held.wait(60) and None
    for script in "ready(); os.stat('missing')", "ready(); open('good', 'wb')":
        with callers(here.runs, held, script) as started:
            assert end(started[0]) == -signal.SIGKILL
    here.unmount()
    assert read_all(connect()) == {"good": DATA}


def test_a_write_that_a_full_spool_holds_back_and_a_flush_end(mount, proxy, held, connect):
    here = mount("--write-back", "--spool-size", "1K", endpoint=proxy.endpoint)
    script = "fd = written('late'); ready(); os.close(written('first')); os.write(fd, b'never')"
    with callers(here.runs, held, script) as (process,):
        wait_until(lambda: here.status()["pending_bytes"])
        assert end(process) == -signal.SIGKILL
        command = ["env", "--default-signal=INT", sys.executable, "-m", "ckptfs", "flush", here.path]
        with subprocess.Popen(command) as flush:
            assert end(flush, signal.SIGINT) == -signal.SIGINT
    here.unmount()
    assert read_all(connect()) == {"first": DATA, "late": DATA}


@pytest.mark.parametrize("request_name", ["lookup", "open", "create", "mkdir", "symlink", "link"])
def test_an_abandoned_request_leaves_no_hold_and_no_handle(connect, tmp_path, monkeypatch, request_name):
    save(store := connect(str(tmp_path / "store")), file=b"x")
    filesystem, go_on, done = Filesystem(store, Options()), threading.Event(), threading.Event()
    file, inodes = filesystem.names.lookup(RUNS, "file").number, filesystem.names._inodes._inodes
    part = {"lookup": filesystem.names, "open": filesystem.handles, "create": filesystem.handles}
    part = part.get(request_name, filesystem.name_changes)
    call, before = getattr(part, request_name), {number: inode.holds for number, inode in inodes.items()}

    def slow(*arguments):
        about_to_wait()
        result = call(*arguments)
        done.set()
        go_on.wait(10)
        return result

    monkeypatch.setattr(part, request_name, slow)
    monkeypatch.setattr(
        interrupts, "state_of", lambda thread: CallerState.DYING if done.is_set() else CallerState.RUNNING
    )
    arguments = {
        "lookup": (RUNS, b"file"),
        "open": (file, os.O_RDONLY),
        "create": (RUNS, b"new", 0o644, os.O_WRONLY),
        "mkdir": (RUNS, b"new", 0o755),
        "symlink": (RUNS, b"new", b"file"),
        "link": (file, RUNS, b"new"),
    }[request_name]

    async def ask():
        operations = Operations(filesystem, Sharing())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(operations.waits.watch)
            with no_waiting(), pytest.raises(pyfuse3.FUSEError, match="Interrupted"):
                await getattr(operations, request_name)(*arguments, pyfuse3.RequestContext())
            nursery.cancel_scope.cancel()

    try:
        trio.run(ask)
        go_on.set()
        wait_until(lambda: {number: inode.holds for number, inode in inodes.copy().items() if inode.holds} == before)
        assert not filesystem.handles._open
    finally:
        filesystem.close()
