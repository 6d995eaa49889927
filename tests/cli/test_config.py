"""The store's own settings, and who wrote what."""

import getpass
import os
import socket

import numpy as np
import pytest

import ckptfs
from ckptfs.store.collector import collect
from ckptfs.store.log import commit_log
from ckptfs.store.unattended import UnattendedCollector
from tests.mounting import ckptfs as run_command
from tests.store.test_collector import before_first


def test_the_grace_period_is_a_day_until_it_is_set_and_outlives_a_snapshot(user, connect, monkeypatch):
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 1)
    user.save({"a": b"a"})
    assert user.run("config") == "grace 1d\n"
    assert user.run("config", "grace", "90m") == "grace 90m\n"
    assert connect(user.store.backend.url).log.replay.snapshot == 2
    assert (user.run("config", "grace"), user.json("config")) == ("90m\n", {"grace": 5400})
    assert user.run("config", "grace", "--unset") == "grace 1d\n"
    assert "with its unit" in user.run("config", "grace", "7", code=2)
    assert "no setting" in user.run("config", "grase", "7d", code=2)


def test_gc_goes_by_the_stores_grace_and_its_own_holds_for_one_run(user):
    user.save({"a": os.urandom(1000), "b": b"b"})
    user.remove("a")
    user.run("gc")
    assert len(user.json("log")) == 2
    user.run("gc", "--grace", "0s")
    assert (len(user.json("log")), user.json("config")) == (1, {"grace": 86400})
    user.remove("b")
    user.run("config", "grace", "0s")
    user.run("gc")
    assert not user.store.log.refresh().history


def test_mount_and_sync_set_the_grace_only_when_they_are_given_one(user, mount, tmp_path):
    store = user.store.backend.url
    mount("--grace", "7d", store=store)
    mount(store=store)
    mount("--grace", "1s", "--read-only", store=store)
    assert user.run("config", "grace") == "7d\n"
    (tmp_path / "out").mkdir()
    ckptfs_sync = ["sync", tmp_path / "out", store, "--model", "m", "--once"]
    for flags, grace in ([], "7d\n"), (["--grace", "12h"], "12h\n"):
        run_command(*ckptfs_sync, *flags)
        assert user.run("config", "grace") == grace


@pytest.mark.parametrize(("grace", "kept"), [("7d", True), ("1h", False)])
def test_a_checkpointer_collects_by_the_stores_grace(user, monkeypatch, grace, kept):
    user.run("config", "grace", grace)
    user.save({"old": os.urandom(1000)})
    user.remove("old")
    run = ckptfs.open(user.store.backend.url, "m")
    run.save(1, w=np.ones(3))
    store = run.connection.saver.store
    monkeypatch.setattr(store.backend, "now", lambda: user.store.backend.now() + 2 * 86400)
    UnattendedCollector(store)()
    assert bool(user.store.log.refresh().history) == kept


def test_a_collection_under_way_heeds_a_longer_grace(user, connect):
    user.save({"old": os.urandom(1000)})
    user.remove("old")
    user.run("config", "grace", "0s")
    other = connect(user.store.backend.url)
    before_first(other, "create", "/log/", lambda: user.run("config", "grace", "7d"))
    assert collect(other).freed_bytes == 0
    assert user.store.log.refresh().history


def test_log_shows_who_wrote_and_who_deleted(user, monkeypatch):
    me = f"{getpass.getuser()}@{socket.gethostname()}"
    user.save({"a": b"a", "b": b"b"})
    monkeypatch.setattr(commit_log, "_host_and_user", lambda: ("node7", "trainer"))
    user.remove("a")
    found = {each["path"]: (each["saved_by"], each["removed_by"]) for each in user.json("log")}
    assert found == {"runs/a": (me, "trainer@node7"), "runs/b": (me, None)}
    assert f"{me}, deleted by trainer@node7" in user.run("log")
