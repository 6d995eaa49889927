"""What a killed daemon leaves of files that a shell's `>>` and `>` wrote."""

import os
import random
import subprocess

import pytest

from ckptfs.mount.vfs import flusher
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.inodes import RUNS
from tests.mount.test_faults import write
from tests.storing import read_all


@pytest.fixture
def start(connect, tmp_path):
    """Makes a filesystem that saves logs only when it is told to."""
    return lambda: Filesystem(connect(str(tmp_path / "store"), cache_dir=tmp_path / "cache"), Options(write_back=True))


@pytest.fixture
def recovered(start, connect, tmp_path):
    def recover(before):
        before.close()  # which queues nothing
        after = start()
        after.start()
        after.flush()
        after.close()
        assert not os.listdir(tmp_path / "cache/spool")
        return read_all(connect(str(tmp_path / "store")))

    return recover


def test_closed_appends_outlive_a_kill_and_share_commits(mount, connect):
    here, lines = mount(), [b"%d\n" % number for number in range(300)]
    for line in lines:
        with open(here.runs / "log.txt", "ab") as file:
            file.write(line)
    here.kill()
    here.start().flush()
    assert read_all(store := connect()) == {"log.txt": b"".join(lines)}
    assert store.log.state.number < 30


@pytest.mark.parametrize("seed", range(25))
def test_each_closed_append_is_recovered_once_under_its_last_name(start, recovered, seed):
    rng, before, files = random.Random(seed), start(), {}
    for _ in range(rng.randrange(3, 25)):
        name, other = rng.sample("abc", 2)
        action, data = rng.random(), rng.randbytes(rng.choice([3, 5000]))
        if name not in files or action < 0.5:
            write(before, name, data, os.O_APPEND)
            files[name] = files.get(name, b"") + data
        elif action < 0.6:
            write(before, name, data, os.O_TRUNC | rng.choice([0, os.O_APPEND]))
            files[name] = data
        elif action < 0.7:
            before.name_changes.rename(RUNS, name, RUNS, other)
            files[other] = files.pop(name)
        elif action < 0.8:
            before.name_changes.remove(RUNS, name)
            del files[name]
        elif action < 0.9:
            before._flusher.save_background_files(now=True)
        else:
            before._queue.drain()
    assert recovered(before) == files


@pytest.mark.parametrize("committed", [False, True])
def test_an_append_that_is_closed_during_a_save_is_recovered(start, recovered, monkeypatch, committed):
    before, layout = start(), flusher._layout
    write(before, "log", b"one", os.O_APPEND)
    monkeypatch.setattr(flusher, "_layout", lambda it: write(before, "log", b"two", os.O_APPEND) or layout(it))
    before._flusher.save_background_files(now=True)
    monkeypatch.setattr(flusher, "_layout", layout)
    if committed:
        before._queue.drain()
    assert recovered(before) == {"log": b"onetwo"}


def test_a_redirect_publishes_no_empty_version_unless_that_is_all(mount, connect):
    here = mount()
    for name in "kept", "emptied":
        (here.runs / name).write_bytes(b"old")
    subprocess.run(["sh", "-c", ': > "$0"', here.runs / "emptied"], check=True)
    assert read_all(connect()) == {"kept": b"old", "emptied": b""}
    command = ["sh", "-c", 'exec > "$0"; echo >&2; read line', here.runs / "kept"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as shell:
        shell.stderr.readline()
        here.kill()
    here.start().flush()
    assert read_all(connect()) == {"kept": b"old", "emptied": b""}
