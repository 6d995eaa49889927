import errno
import queue
from contextlib import closing

import pytest
from watchdog import events

from ckptfs.daemon.push import watching
from ckptfs.daemon.scanner import Scanner
from tests.servers import wait_until
from tests.syncing import write


@pytest.fixture
def watcher(tmp_path):
    with closing(watching.Watcher(Scanner(str(tmp_path), ("m",)), queue.SimpleQueue())) as watcher:
        yield watcher


def test_events_alone_report_writes_closes_renames_and_deletes(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MIN_RESCAN", 9999)
    closed = {}

    def sees(*path, present=True):
        closed.update(watcher.changes()[1])
        return bool(watcher._scanner.version(("m", *path))) == present

    assert watcher.changes() == ([], {})
    write(tmp_path, {"a/b/file": b"x", "top": b"y"})
    wait_until(lambda: sees("a", "b", "file") and closed.get(("m", "top")))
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


def test_lost_events_bring_a_scan_and_void_the_closes_before_them(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MIN_RESCAN", 9999)
    watcher.changes()
    watcher.close()
    write(tmp_path, {"seen": b"x", "unseen": b"y"})
    watcher.dispatch(events.FileClosedEvent(str(tmp_path / "seen")))
    watcher.dispatch(getattr(events, "EventsLostEvent", events.DirDeletedEvent)(str(tmp_path)))
    changed, closed = watcher.changes()
    assert (sorted(changed), any(closed.values())) == ([("m", "seen"), ("m", "unseen")], False)


def test_a_watch_that_has_gone_blind_is_made_again(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MIN_RESCAN", 9999)
    watcher.changes()
    watcher.close()
    write(tmp_path, {"unannounced": b"x"})
    for expected in [("m", "unannounced")], []:
        watcher._scan_at = 0
        assert watcher.changes()[0] == expected
    write(tmp_path, {"announced": b"x"})
    wait_until(lambda: ("m", "announced") in watcher.changes()[0])
