"""A dead daemon's spool has lost a file."""

import os
import shutil

import pytest

from ckptfs.errors import Damaged
from ckptfs.mount.vfs.filesystem import Filesystem, Options
from ckptfs.mount.vfs.inodes import RUNS
from tests.mount.test_faults import write
from tests.servers import wait_until
from tests.storing import read_all, save


@pytest.fixture
def stopped(connect, proxy, tmp_path):
    """The cache of a daemon that could commit none of its changes."""
    save(connect(), old=b"old")
    proxy.fault = lambda request: "403" if request.kind == "PUT log" else None
    before = Filesystem(connect(endpoint=proxy.endpoint, cache_dir=tmp_path / "cache"), Options(write_back=True))
    before._queue.check_directory = lambda path: None  # or the first refusal would fail the later saves
    for name, data in ("last", b"first"), ("last", b"second"), ("later", b"third"):
        write(before, name, data, os.O_TRUNC)
    before.name_changes.remove(RUNS, "old")
    before.close()
    return tmp_path / "cache"


def remove_spooled(cache, data):
    (file,) = (path for path in cache.glob("spool/*/*") if path.read_bytes() == data)
    file.unlink()


@pytest.mark.parametrize("missing", [b"first", b"second"])
def test_dropped_changes_show_in_status_and_fail_one_flush(stopped, connect, missing):
    remove_spooled(stopped, missing)
    after = Filesystem(connect(cache_dir=stopped), Options())
    after.start()
    wait_until(lambda: not after.status().pending_changes)
    last, later = after.status().errors
    assert "'last' could not be stored" in last and "missing from the spool" in last
    assert "'later' could not be stored" in later and str(stopped / "rescued") in later
    with pytest.raises(Damaged, match="missing from the spool"):
        after.flush()
    after.flush()
    assert not after.status().errors
    after.close()
    assert read_all(connect()) == {"old": b"old", **({"last": b"first"} if missing == b"second" else {})}
    assert {path.read_bytes() for path in (stopped / "rescued").iterdir()} == {b"second", b"third"} - {missing}


def test_a_dropped_file_that_is_saved_again_is_no_longer_listed(stopped, connect):
    remove_spooled(stopped, b"third")
    after = Filesystem(connect(cache_dir=stopped), Options())
    after.start()
    assert len(after.status().errors) == 1
    write(after, "later", b"again", os.O_TRUNC)
    after.flush()
    after.close()
    assert read_all(connect()) == {"old": b"old", "last": b"second", "later": b"again"}


def test_a_file_that_went_with_its_commit_is_no_loss(connect, tmp_path, monkeypatch):
    """The daemon died between a commit and clearing its journal, and the other has not read that commit yet."""
    save(connect(), old=b"old")
    first, second = (Filesystem(connect(cache_dir=tmp_path / "cache"), Options()) for _ in range(2))
    journal, close = first._queue._journal, type(first._queue._journal).close
    monkeypatch.setattr(journal, "clear", lambda: None)
    monkeypatch.setattr(journal, "close", lambda keep: close(journal, keep=True))
    write(first, "file", b"data", os.O_TRUNC)
    wait_until(lambda: sorted(os.listdir(journal.spool.path)) == ["journal", "reserve"])
    first.close()
    second.start()
    second.flush()
    second.close()
    assert read_all(connect()) == {"old": b"old", "file": b"data"}


def test_saves_for_a_store_that_was_emptied_are_named_and_laid_out_as_files(connect, tmp_path, caplog):
    def start(name="store"):
        return Filesystem(connect(str(tmp_path / name), cache_dir=tmp_path / "cache"), Options(write_back=True))

    save(connect(str(tmp_path / "store")), log=b"one")
    before = start()
    before._queue.next_batch = list  # the publisher ends after the batch that it is waiting for
    write(before, "stored", b"stored", os.O_TRUNC)
    before.flush()
    write(before, "tmp", b"weights", os.O_TRUNC)
    before.name_changes.rename(RUNS, "tmp", RUNS, "last")
    write(before, "log", b"two", os.O_APPEND)
    before.close()
    (tmp_path / "store").rename(tmp_path / "backup")
    (spool,) = (tmp_path / "cache/spool").iterdir()

    for name, count in ("elsewhere", 0), ("store", 1), ("store", 1):
        (after := start(name)).start()
        assert [str(spool / "runs") in error and error in caplog.text for error in after.status().errors] == [
            True
        ] * count
        after.close()
    assert {path.name: path.read_bytes() for path in (spool / "runs").iterdir()} == {
        "last": b"weights",
        "log.partial": b"\0\0\0two",
    }

    shutil.rmtree(tmp_path / "store", ignore_errors=True)
    (tmp_path / "backup").rename(tmp_path / "store")
    (after := start()).start()
    after.flush()
    assert not after.status().errors and not spool.exists()
    after.close()
    assert read_all(connect(str(tmp_path / "store"))) == {"stored": b"stored", "last": b"weights", "log": b"onetwo"}
