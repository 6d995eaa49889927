import random
import signal
import subprocess
import sys
import time

import pytest

from ckptfs.cli.output import times
from ckptfs.errors import Damaged, NotFound, UsageError
from ckptfs.operations import restoring
from ckptfs.store.collector import collect
from ckptfs.store.log.edits import Move, Put, Remove, SetAttributes
from ckptfs.store.log.entries import find
from ckptfs.store.log.state import Commit
from tests.catalog.memory_runs import torch_saved
from tests.mounting import ckptfs
from tests.servers import wait_until

DYING_WRITER = """
import os, signal, sys
with open(sys.argv[1], "rb") as new, open(sys.argv[2], "wb", buffering=0) as file:
    file.write(new.read(int(sys.argv[3])))
    os.kill(os.getpid(), signal.SIGKILL)
"""


def checkpoint(value):
    import torch

    return torch_saved({"weight": torch.full((300, 300), float(value))})


def wait_for_clock(user, milliseconds):
    then = user.store.log.state.time + milliseconds / 1000
    wait_until(lambda: user.store.backend.now() > then)


def test_a_checkpoint_comes_back_after_its_overwriter_is_killed(mount, server, url, tmp_path):
    import torch

    def run(command, *arguments):
        return ckptfs(command, url, *arguments, "--endpoint-url", server.endpoint).stdout

    def kill_writer(after):
        command = [sys.executable, "-c", DYING_WRITER, tmp_path / "new.pt", last, str(after)]
        assert subprocess.run(command).returncode == -signal.SIGKILL
        wait_until(lambda: not mounted.status()["being_written"])
        mounted.flush()
        assert last.stat().st_size == after

    mounted, weight = mount(), torch.randn(500, 500)
    last = mounted.runs / "m" / "last.pt"
    last.parent.mkdir()
    torch.save({"weight": weight}, last)
    torch.save({"weight": weight + 1}, tmp_path / "new.pt")
    kill_writer(after=500_000)
    listed = run("log", "runs/m/last.pt").splitlines()
    assert "current, cut short" in listed[1] and "last whole" in listed[-1]
    run("restore", "runs/m/last.pt")
    assert torch.load(last)["weight"].equal(weight)

    kill_writer(after=700_000)
    kill_writer(after=0)
    run("gc", "--grace", "0")
    assert "the last whole version" in run("restore", "runs/m")
    run("gc", "--grace", "0")
    run("verify", "--cache-dir", tmp_path / "empty")
    assert torch.load(last)["weight"].equal(weight)
    assert mounted.latest("m") == last


def test_a_file_gets_the_version_before_and_restoring_again_undoes_that(user):
    user.save({"a": b"one"}, mode=0o600, mtime_ns=5)
    user.save({"a": b"two"})
    user.run("restore", "runs/a")
    file = find(user.store.log.refresh().root, ("a",))
    assert (user.files(), file.mode, file.mtime_ns) == ({"a": b"one"}, 0o600, 5)
    user.run("restore", "runs/a")
    assert user.files() == {"a": b"two"}
    assert [each["state"] for each in user.json("log")] == ["current", "replaced", "replaced", "replaced"]


def test_a_version_that_is_cut_short_is_passed_over(user):
    for data in (checkpoint(1), checkpoint(2)[:5000], checkpoint(3)):
        user.save({"m/last.pt": data})
    user.run("restore", "runs/m/last.pt")
    assert user.files() == {"m/last.pt": checkpoint(1)}


def test_a_directory_gets_back_what_was_deleted_or_cut_short_in_one_commit(user):
    before = {"m/1/a": b"a", "m/1/b": b"b", "m/last.pt": checkpoint(1), "m/notes": b"new"}
    user.save({**before, "m/notes": b"old", "m/x.pt.tmp": b"x", "m2/c": b"c"})
    user.save({"m/last.pt": checkpoint(2)[:5000], "m/notes": b"new"})
    user.remove("m/1", "m/x.pt.tmp", "m2")
    number = user.store.log.state.number
    assert len(user.json("restore", "runs/m/")["restored"]) == 3
    assert (user.files(), user.store.log.state.number) == (before, number + 1)
    assert "add --at" in user.run("restore", "runs/m", code=3)


def test_each_time_that_log_prints_restores_its_version(user, monkeypatch):
    dice, saved = random.Random(4), []
    for size in range(1, 25):
        user.save({"a.tmp": bytes(size)})
        if dice.random() < 0.3:
            user.remove("a")
        if dice.random() < 0.5:
            user.edit(Move(b"a.tmp", 0, b"a"))
        else:  # as a mount does with saves that come in quick succession
            saved.append(find(user.store.log.state.root, ("a.tmp",)))
    user.edit(*(Put(b"a", 0, file) for file in saved), Remove(b"a", 0))
    wait_for_clock(user, 50)  # versions of one commit are told apart by a millisecond each
    listed = user.json("log", "runs/a")
    assert sorted(each["size"] for each in listed) == list(range(1, 25)) and listed[0]["state"] == "deleted"
    for each in dice.sample(listed, len(listed)):
        user.run("restore", "runs/a", "--at", each["saved"])
        assert user.files()["a"] == bytes(each["size"])


def test_a_directory_at_a_time_keeps_the_files_that_came_later(user):
    user.save({"m/a": b"1", "m/b": b"1", "m/gone": b"1"})
    user.remove("m/gone")
    user.save({"m/c": b"1"})
    then = user.json("log", "runs/m/c")[0]["saved"]
    wait_for_clock(user, 5)
    user.save({"m/a": b"2", "m/later": b"2"})
    user.remove("m/b")
    user.run("restore", "runs/m", "--at", then)
    assert user.files() == {"m/a": b"1", "m/b": b"1", "m/c": b"1", "m/later": b"2"}
    assert "nothing to restore" in user.run("restore", "runs/m", "--at", "0s")
    assert "at that time" in user.run("restore", "runs/m", "--at", "1d", code=3)


def test_pins_links_and_directories_are_not_replaced(user):
    user.save({"m/pinned": b"old", "m/link": b"old", "m/file": b"old", "m/folder/a": b"old", "m/free": b"old"})
    then = user.json("log")[0]["saved"]
    wait_for_clock(user, 5)
    user.remove("m")
    user.save({"m/pinned": b"new", "m/file/a": b"new", "m/folder": b"new"})
    user.link("m/link", "pinned")
    user.edit(SetAttributes(b"m/pinned", 0, pinned=True))
    before = user.files()
    assert "is pinned" in user.run("restore", "runs/m/pinned", code=2)
    complaints = user.run("restore", "runs/m", "--at", then, code=2)
    assert all(reason in complaints for reason in ("pinned;", "a symbolic link", "a directory", "no directory"))
    assert user.files() == {**before, "m/free": b"old"}


@pytest.mark.parametrize("rival", ["collector", "verify"])
def test_losing_the_data_during_the_commit_is_an_error_and_no_broken_file(user, connect, monkeypatch, rival):
    user.save({"a": random.Random(0).randbytes(100_000)})
    user.save({"a": b"new"})
    other, create = connect(user.store.backend.url), user.store.backend.create

    def overtaken(key, data):
        monkeypatch.setattr(user.store.backend, "create", create)
        if rival == "collector":
            assert collect(other, grace=0).freed_bytes > 100_000 - 1
        else:
            copies = frozenset((each.digest, each.pack) for each in other.log.index.locations() if each.length > 999)
            other.append(lambda state: Commit(sequence=1, damaged=copies))
        return create(key, data)

    monkeypatch.setattr(user.store.backend, "create", overtaken)
    with pytest.raises((NotFound, Damaged), match=r"no earlier version|damaged or was collected"):
        restoring.restore(user.store, ("a",))
    assert user.files() == {"a": b"new"}


def test_mistakes_get_one_line_with_the_nearest_name(user):
    user.save({"gpt2/last.pt": b"x", "gpt2/\x1b[2J": b"x"})
    user.remove("gpt2")
    assert "the nearest is 'runs/gpt2/last.pt'" in user.run("restore", "runs/gpt2/lats.pt", code=3)
    assert "the nearest is 'runs/gpt2'" in user.run("log", "runs/gtp2", code=3)
    assert "PATH is empty" in user.run("restore", "", code=2)
    assert "\x1b" not in user.run("log") + user.run("restore", "runs")


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


def test_times_are_read_in_their_usual_forms(in_berlin):
    noon = 1_798_891_200_000
    assert times.exact(noon + 7) == "2027-01-02T13:00:00.007+01:00"
    for text in ("13:00", "13:00:00", "12:00Z", "12:00:00.0004 UTC", "07:00:00-05", "17:30+0530", "13:00:00,0 +01:00"):
        assert times.parse(f"2027-01-02T{text}", 0) == times.parse(f"2027-01-02 {text}", 0) == noon
    assert times.parse("2027-01-02", 0) == noon - 13 * 3_600_000
    assert times.parse("10m", noon / 1000) == noon - 600_000
    for text in ("", "100", "yesterday", "2027-13-01", "0001-01-01", "9" * 400 + "d"):
        with pytest.raises(UsageError):
            times.parse(text, 0)
