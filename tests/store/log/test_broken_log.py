"""A log that loses commits or goes back in time: a save is readable elsewhere, or fails and says why."""

import math
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from ckptfs.errors import BrokenLog, Damaged, Refused
from ckptfs.store.collector import collect
from ckptfs.store.log import commit_log, follower, snapshots
from ckptfs.store.log.replay import key_of
from ckptfs.store.repair import repair
from ckptfs.store.store import Store
from ckptfs.store.verification import verify
from ckptfs.writing.saver import Saver
from tests.servers import REPOSITORY
from tests.storing import SOAK, checkpoint, floats, nudged, read_all, remove, save


@pytest.fixture(params=["listed", "probed"])
def either_way(request, monkeypatch):
    """A long log is not listed for each commit. No time passes in either case, so no check comes by age."""
    monkeypatch.setattr(follower, "_PAUSE", 1e9)
    if request.param == "probed":
        monkeypatch.setattr(follower, "_SHORT_LOG", 0)


@pytest.fixture
def local(connect, tmp_path):
    return lambda: connect(str(tmp_path / "store"))


def delete(store, *numbers):
    for number in numbers:
        store.backend.delete(key_of(number))


def save_each(store, names):
    for name in names:
        save(store, **{name: name.encode()})
    return {name: name.encode() for name in names}


def repaired(store):
    repair(store, verify(store).breaks)
    return store


def objects(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_save_on_top_of_deleted_commits_fails_until_they_are_back(connect, either_way):
    store = connect()
    files = save_each(store, "abcde")
    kept = {number: store.backend.get(key_of(number)) for number in (3, 4, 5)}
    delete(store, *kept)
    for _ in range(2):
        with pytest.raises(BrokenLog, match="was a backup restored"):
            save(store, f=b"f")
    for number, data in kept.items():
        store.backend.put(key_of(number), [data])
    assert read_all(connect()).items() >= files.items()
    save(store, g=b"g")
    assert read_all(connect())["g"] == b"g"
    assert verify(connect()).metadata == []


def test_a_writer_that_was_idle_leaves_no_commit_in_a_store_that_went_back(connect, monkeypatch):
    store = connect()
    save_each(store, "abcde")
    delete(store, 3, 4, 5)
    monkeypatch.setattr(follower.LogFollower, "_is_old", lambda *_: True)
    with pytest.raises(BrokenLog):
        save(store, f=b"f")
    save(connect(), g=b"g")
    assert read_all(connect()).keys() == {"a", "b", "g"}


@pytest.mark.parametrize("others", ["w", "wxy", "wxyz", "uvwxyz"])
def test_a_writer_notices_that_another_has_taken_the_history_elsewhere(connect, either_way, others):
    store = connect()
    save_each(store, "abcde")
    delete(store, 3, 4, 5)
    theirs = save_each(connect(), others)
    with pytest.raises(BrokenLog):
        save(store, f=b"f")
    assert read_all(connect()).items() >= theirs.items()


def test_no_writer_counts_on_a_commit_that_another_left_beyond_the_gap(connect, either_way):
    first = connect()
    save_each(first, "abc")
    second = connect()
    delete(first, 2, 3)
    for store in (first, second):
        with pytest.raises(BrokenLog):
            save(store, later=b"later")


@pytest.mark.parametrize("gap", [[5], [5, 6, 7]])
def test_a_writer_behind_a_gap_that_a_snapshot_covers_saves_at_the_real_head(connect, monkeypatch, gap):
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 10)
    monkeypatch.setattr(follower, "_PAUSE", 1e9)
    behind, other = connect(), connect()
    files = save_each(behind, "a") | save_each(other, "bcdefghijklm")
    other.log.close()
    delete(other, *gap)
    save(behind, z=b"z")
    assert read_all(connect()) == read_all(behind) == {**files, "z": b"z"}
    assert verify(connect()).breaks


def test_a_writer_behind_an_open_gap_fails(connect, either_way):
    behind = connect()
    files = save_each(behind, "a") | save_each(connect(), "bcd")
    delete(behind, 2)
    with pytest.raises(BrokenLog, match="verify --repair"):
        save(behind, z=b"z")
    assert read_all(connect()).keys() >= files.keys() - {"b"}


def test_a_reader_that_has_paused_does_not_take_a_gap_for_the_end(connect, monkeypatch):
    reader = connect()
    save_each(connect(), "abcd")
    delete(reader, 1, 2)
    monkeypatch.setattr(follower, "_PAUSE", 0)
    monkeypatch.setattr(follower, "_LISTING_SHARE", 0)
    assert read_all(reader).keys() == {"c", "d"}


def test_a_writer_that_has_read_a_lost_commit_covers_it_with_a_snapshot(connect, monkeypatch):
    store = connect()
    files = save_each(store, "abcde")
    delete(store, 2)
    monkeypatch.setattr(follower.LogFollower, "_is_old", lambda *_: True)
    save(store, copy=b"b")
    assert read_all(connect()) == {**files, "copy": b"b"}
    assert not connect().log.problem


def replace_with_a_sibling(path):
    """Another commit of that number, on the same parent."""
    twin = path.parents[3] / "twin"
    shutil.copytree(path.parents[2], twin)
    for later in (twin / ".ckptfs/log").iterdir():
        if later.name >= path.name:
            later.unlink()
    subprocess.run([sys.executable, "-m", "ckptfs", "config", twin, "grace", "2d"], check=True, capture_output=True)
    shutil.copy(twin / ".ckptfs/log" / path.name, path)


HARMS = {
    "missing": lambda path: path.unlink(),
    "damaged": lambda path: path.write_bytes(b"x" + path.read_bytes()),
    "replaced": replace_with_a_sibling,
}


@pytest.mark.parametrize("kind", HARMS)
def test_a_broken_log_is_read_refuses_writes_and_is_repaired_with_nothing_deleted(local, tmp_path, caplog, kind):
    files = save_each(local(), "abc")
    del files["b"]
    HARMS[kind](tmp_path / "store" / key_of(2))
    before, waiting = objects(tmp_path / "store"), local()
    assert read_all(waiting) == files
    assert key_of(2) in caplog.text
    (lost,) = verify(local()).breaks
    assert (lost.first, lost.last, lost.kind, lost.outline.paths) == (2, 2, kind, (b"b",))
    assert objects(tmp_path / "store") == before
    for write in (lambda: save(waiting, d=b"d"), lambda: collect(local(), 0)):
        with pytest.raises(BrokenLog, match=key_of(2)):
            write()
    repaired(local())
    assert collect(local(), 0).held_until
    save(waiting, d=b"d")
    assert objects(tmp_path / "store").items() >= before.items()
    assert read_all(local()) == {**files, "d": b"d"}
    assert verify(local()).metadata == []
    subprocess.run([sys.executable, REPOSITORY / "scripts/read_store.py", "store", "copy"], cwd=tmp_path, check=True)
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {*files, "d"}
    local().configure("grace", 0.0)
    assert collect(local()).freed_bytes
    assert read_all(local()) == {**files, "d": b"d"}


def test_a_repair_takes_back_the_chunks_and_bases_that_later_files_share_with_a_lost_one(local):
    store, weights = local(), floats(0)
    frozen = {f"frozen{number}": floats(number + 1, 1000) for number in range(12)}
    saver, later = Saver(store), checkpoint(w=nudged(weights, 1), **frozen)
    first = checkpoint(w=weights, **frozen)
    save(store, saver, first=first)
    save(store, saver, later=later, same=first)
    assert any(copy.base for copy in store.log.index.locations())
    delete(store, 1)
    assert verify(local()).files == [("later",), ("same",)]
    repaired(local())
    assert read_all(local()) == {"later": later, "same": first}


def test_a_repair_finds_the_chunks_that_a_lost_collection_had_moved(local):
    store, weights = local(), floats(0)
    saver, kept = Saver(store), checkpoint(w=nudged(weights, 1))
    save(store, saver, base=checkpoint(w=weights), dead=os.urandom(900_000))
    save(store, saver, kept=kept, also_dead=os.urandom(900_000))
    remove(store, "base", "dead", "also_dead")
    assert collect(store, 0).freed_bytes
    collection = store.log.state.number
    save(store, last=b"last")
    delete(store, collection)
    repaired(local())
    assert read_all(local()) == {"kept": kept, "last": b"last"}


def test_a_commit_that_comes_back_after_the_repair_stays_out_for_everyone(local):
    knew = local()
    save_each(knew, "abc")
    data = knew.backend.get(key_of(2))
    delete(knew, 2)
    repaired(local())
    knew.backend.put(key_of(2), [data])
    assert read_all(knew).keys() == read_all(local()).keys() == {"a", "c"}


def test_a_writer_that_saw_commits_go_goes_on_after_a_repair(local, either_way):
    store = local()
    save_each(store, "abcd")
    save_each(local(), "x")
    delete(store, 3, 4)
    with pytest.raises(BrokenLog):
        save(store, e=b"e")
    repaired(local())
    save(store, f=b"f")
    assert read_all(local()).keys() >= {"a", "b", "f"}


def test_a_commit_beyond_the_end_of_a_log_that_went_back_is_withdrawn(local, either_way):
    store = local()
    save_each(store, "abcd")
    delete(store, 3, 4)
    with pytest.raises(BrokenLog):
        save(store, same_as_a_lost_one=b"c")
    save(local(), e=b"e")
    assert read_all(local()).keys() == {"a", "b", "e"}


@pytest.mark.parametrize("count", [1, 20])
def test_a_save_does_not_rely_on_packs_that_the_log_names_and_the_store_lacks(local, count):
    store, weights = local(), floats(0)
    files = {f"file-{number}": os.urandom(100) for number in range(count)} | {"base": checkpoint(w=weights)}
    for name, data in files.items():
        save(store, **{name: data})
    remove(store, *files)
    collect(store, 0)
    delete(store, store.log.state.number)
    again = Store(store.backend, store.cache, store.cache_dir)
    save(again, **files, delta=checkpoint(w=nudged(weights, 1)))
    assert read_all(local()) == {**files, "delta": checkpoint(w=nudged(weights, 1))}
    again.close()


def test_the_grace_period_outlives_the_commit_that_set_it(local):
    store = local()
    store.configure("grace", 30 * 86400.0)
    save_each(store, "a")
    delete(store, 1)
    assert repaired(local()).log.state.settings == {"grace": 30 * 86400}


def test_an_object_far_beyond_the_log_is_named_and_not_repaired_over(local):
    save_each(local(), "a")
    local().backend.put(key_of(999_999_999), [b"junk"])
    with pytest.raises(Damaged, match=key_of(999_999_999)):
        repaired(local())


def test_a_commit_that_the_server_takes_beside_another_is_not_counted(connect, proxy):
    store, other = connect(endpoint=proxy.endpoint), connect()
    save(store, a=b"a")

    def let_both_win(request):
        if request.kind == "PUT log":
            save(other, theirs=b"theirs")
            return "ignore conditions"

    proxy.fault = let_both_win
    with pytest.raises(Refused, match="If-None-Match"):
        save(store, b=b"b")
    proxy.recover()
    with pytest.raises(Refused, match="If-None-Match"):
        save(connect(endpoint=proxy.endpoint), b=b"b")


@pytest.mark.parametrize("seed", range(6 * SOAK))
def test_whatever_is_deleted_from_the_log_a_save_that_returns_is_in_a_new_readers_tree(local, monkeypatch, seed):
    monkeypatch.setattr(commit_log, "SNAPSHOT_EVERY", 7)
    monkeypatch.setattr(follower, "_PAUSE", 1e9)
    rng, writers, returned = random.Random(seed), [local() for _ in range(3)], 0
    for turn in range(40):
        action, which, head = rng.random(), rng.randrange(3), local().log.state.number
        if action < 0.1 and head:
            first = rng.randint(max(head - 6, 1), head)
            delete(writers[0], *range(first, rng.choice([first, first + 1, head]) + 1))
            if max(snapshots.numbers(writers[0].backend), default=0) >= first:
                for writer in writers:  # snapshots are looked for once a second
                    writer.log._audited = -math.inf
        elif action < 0.2:
            writers[which] = local()
        elif action < 0.3 and (breaks := verify(mender := local()).breaks):
            repair(mender, breaks)
        else:
            with suppress(BrokenLog):
                save(writers[which], **{f"file-{turn}": b"%d" % turn})
                writers[which].log.close()
                reader, returned = local(), returned + 1
                assert reader.open(reader.log.state.root.children[f"file-{turn}"].content).read(0, 9) == b"%d" % turn
    assert returned
