"""Noticing local changes, by watchdog's events and by a periodic full scan."""

import logging
import os
import queue
import threading
import time
from collections.abc import Container
from contextlib import suppress

from watchdog import events
from watchdog.observers.api import BaseObserver
from watchdog.observers.inotify import InotifyObserver

from ckptfs.daemon.scanner import Scanner
from ckptfs.store.log.entries import Path

log = logging.getLogger(__name__)

_MIN_RESCAN = 2.0
RESCAN_SHARE = 0.003  # of a core
_KINDS = ("Created", "Deleted", "Moved", "Modified", "Attrib", "Closed")
# Not opens and reads, which a job's data loader makes by the thousand. watchdog 6 lacks some of these names.
_WANTED = {*(f"File{kind}Event" for kind in _KINDS), *(f"Dir{kind}Event" for kind in _KINDS[:3]), "EventsLostEvent"}


class Watcher(events.FileSystemEventHandler):
    """Tells the scanner where to look.

    Events are only hints: without any, as on NFS, the full scan finds the changes.
    """

    def __init__(self, scanner: Scanner, wake: "queue.SimpleQueue[None]") -> None:
        self._scanner, self._wake = scanner, wake
        self._lock = threading.Lock()
        self._hints: dict[Path, bool] = {}  # and whether the last event there was a writer's close
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None
        self._scan_at = 0.0
        self._missed = self._warned = False

    def dispatch(self, event: events.FileSystemEvent) -> None:
        source = self._path(event.src_path)
        with self._lock:
            idle, closed = not self._hints, self._hints.get(source, False)
            self._hints[source] = event.event_type == events.EVENT_TYPE_CLOSED or (
                closed and event.event_type == "attrib"
            )
            if event.dest_path:
                self._hints[self._path(event.dest_path)] = closed
        if idle:
            self._wake.put(None)

    def changes(self) -> tuple[list[Path], dict[Path, bool]]:
        """What has changed since the last call, and for each path with events whether the last was a close."""
        with self._lock:
            hints, self._hints = self._hints, {}
        base, began = self._scanner.base, time.thread_time()
        is_due = time.monotonic() >= self._scan_at
        is_new = self._follow_directory(again=base in hints or (is_due and self._missed))
        if is_new or is_due:
            changed = self._scanner.look(base)
            # Before 7.1.1, watchdog loses watches or its thread without a word: to an overflow, to a moved directory.
            self._missed = not is_new and not all(path in hints or _is_below(path, hints) for path in changed)
            self._scan_at = time.monotonic() + max(_MIN_RESCAN, (time.thread_time() - began) / RESCAN_SHARE)
        else:
            changed = [each for path in hints if not _is_below(path, hints) for each in self._scanner.look(path)]
        return changed, dict.fromkeys(hints, False) if base in hints else hints  # a lost event may follow a close

    def close(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None

    def _follow_directory(self, again: bool) -> bool:
        """Restart the watch if the directory is new or replaced, or if `again`. Return whether it was restarted."""
        directory, identity = self._scanner.directory, None
        with suppress(OSError):
            status = os.stat(directory)
            identity = status.st_dev, status.st_ino
        if identity == self._watched and not again:
            return False
        self.close()
        self._watched = identity
        if identity:
            wanted = [getattr(events, name) for name in _WANTED.intersection(dir(events))]
            try:
                self._observer = observer = InotifyObserver()
                observer.schedule(self, directory, recursive=True, event_filter=wanted)
                observer.start()
            except OSError as error:
                self.close()
                if not self._warned:
                    log.warning("cannot watch %s (%s), so it is only scanned now and then", directory, error)
                self._warned = True
        return True

    def _path(self, place: str | bytes) -> Path:
        below = os.fsdecode(place)[len(self._scanner.directory) :]
        return (*self._scanner.base, *filter(None, below.split("/")))


def _is_below(path: Path, directories: Container[Path]) -> bool:
    return any(path[:end] in directories for end in range(len(path)))
