import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import Refused
from ckptfs.store.log.commit_log import SNAPSHOT_EVERY
from ckptfs.store.log.edits import MakeDirectory, Put
from ckptfs.store.log.entries import Directory, Symlink, walk
from ckptfs.store.log.replay import key_of
from ckptfs.writing.saver import NewFile, Saver
from tests.storing import read_all, remove, save


def test_opening_and_reading_write_nothing(connect, server, bucket):
    assert read_all(connect()) == {}
    assert server.stored_bytes(bucket) == 0


def test_racing_writers_each_get_every_commit_in_once(connect):
    def write(writer):
        for number in range(10):
            stores[writer].commit(lambda state, name=f"{writer}-{number}": [MakeDirectory(name.encode(), 0)])

    stores = [connect() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    state = connect().log.state
    assert state.number == len(state.root.children) == 80


@pytest.fixture
def long_store(connect, tmp_path):
    store = connect(str(tmp_path / "store"))
    save(store, kept=b"kept", gone=b"gone", **{os.fsdecode(b"not \xff utf-8"): b""})
    remove(store, "gone")
    for number in range(SNAPSHOT_EVERY + 5):
        store.commit(lambda state, n=number: [Put(b"a/b/%d" % (n % 7), n, Symlink(b"\xfe%d" % n, n))])
    store.log.close()
    return store


def described(state):
    entries = {path: (e.mode, e.mtime_ns) if isinstance(e, Directory) else e for path, e in walk(state.root)}
    return state.number, entries, list(state.history), dict(state.writers.items())


def test_a_snapshot_stands_for_the_commits_before_it(connect, long_store, tmp_path):
    (tmp_path / "store" / key_of(3)).unlink()
    opened = connect(str(tmp_path / "store"))
    assert described(opened.log.state) == described(long_store.log.state)
    assert read_all(opened) == read_all(long_store)


def test_a_damaged_snapshot_is_passed_over(connect, long_store, tmp_path, caplog):
    for snapshot in (tmp_path / "store/.ckptfs/snapshots").iterdir():
        snapshot.write_bytes(snapshot.read_bytes()[:-1])
    assert described(connect(str(tmp_path / "store")).log.state) == described(long_store.log.state)
    assert "damaged" in caplog.text


@pytest.mark.parametrize("marker", [{"version": 3}, {"version": 2, "features": ["parents", "new"]}])
def test_an_unknown_format_or_feature_is_refused(connect, tmp_path, marker):
    save(connect(str(tmp_path / "store")), a=b"data")
    (tmp_path / "store/.ckptfs/format.json").write_text(json.dumps(marker))
    with pytest.raises(Refused, match="upgrade"):
        connect(str(tmp_path / "store"))


def test_a_save_that_is_overtaken_while_it_uploads_is_planned_again(connect, proxy):
    slow, other, seen = connect(endpoint=proxy.endpoint), connect(), []
    save(other, first=b"1")
    proxy.fault = lambda request: save(other, second=b"2") if request.kind == "PUT packs" else None
    Saver(slow).save({("third",): NewFile(BytesSource(b"3"))}, lambda it: seen.append(it.state.number))
    assert seen[-1] == 2
    assert read_all(connect()) == {"first": b"1", "second": b"2", "third": b"3"}


def test_a_save_just_after_the_store_was_replaced_leaves_the_new_one_alone(connect, server, bucket):
    old = connect()
    save(old, first=b"1")
    server.empty(bucket)
    save(connect(), other=b"2")
    with pytest.raises(Refused, match="emptied or replaced"):
        save(old, second=b"3")
    assert read_all(connect()) == {"other": b"2"}
