import errno
import queue
from contextlib import closing

import pytest

from ckptfs.daemon import watching
from ckptfs.daemon.scanner import Scanner
from tests.servers import wait_until
from tests.syncing import write


@pytest.fixture
def watcher(tmp_path):
    with closing(watching.Watcher(Scanner(str(tmp_path), ("m",)), queue.SimpleQueue())) as watcher:
        yield watcher


def test_events_alone_report_writes_closes_renames_and_deletes(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MIN_RESCAN", 9999)
    closed = set()

    def sees(*path, present=True):
        closed.update(watcher.changes()[1])
        return bool(watcher._scanner.version(("m", *path))) == present

    assert watcher.changes() == ([], [])
    write(tmp_path, {"a/b/file": b"x", "top": b"y"})
    wait_until(lambda: sees("a", "b", "file") and ("m", "top") in closed)
    (tmp_path / "a").rename(tmp_path / "c")
    wait_until(lambda: sees("c", "b", "file") and sees("a", "b", "file", present=False))
    (tmp_path / "c/b/file").unlink()
    wait_until(lambda: sees("c", "b", "file", present=False))


def test_with_no_inotify_watches_left_scans_find_the_changes(watcher, tmp_path, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    monkeypatch.setattr(watching.InotifyObserver, "schedule", refuse)
    monkeypatch.setattr(watching, "_MIN_RESCAN", 0)
    watcher.changes()
    write(tmp_path, {"file": b"x"})
    assert wait_until(lambda: watcher.changes()[0]) == [("m", "file")]
    assert caplog.text.count("only scanned") == 1
