"""Saves that can never be published: keeping their bytes, and reporting each of them."""

import logging
import os
import threading
from collections.abc import Iterable

from ckptfs.errors import Damaged
from ckptfs.store.data.cache import make_private_directory
from ckptfs.store.log.entries import Path
from ckptfs.writing.drafts.spool import SpoolFile

log = logging.getLogger(__name__)


class Losses:
    """A loss is listed until its path is saved again or a flush has failed with it."""

    def __init__(self, cache_dir: str) -> None:
        self._rescued = os.path.join(cache_dir, "rescued")
        self._lock = threading.Lock()
        self._messages: dict[Path, str] = {}
        self._unreported: set[Path] = set()  # no call has failed for these
        self._dropped: set[Path] = set()  # by recovery, which may go on to publish an older save of the same path
        self._stranded: dict[str, str] = {}  # by spool

    def add(self, path: Path, cause: Exception, files: Iterable[SpoolFile], is_awaited: bool) -> str:
        """Record a save that cannot be committed, and return the message for the user."""
        return self._record(path, f"({cause}){self._rescue(files)}", is_awaited, is_dropped=False)

    def add_dropped(self, path: Path, cause: str, files: list[SpoolFile]) -> None:
        """Record a change that recovery had to drop, with those of its files that are left."""
        self._record(path, f"({cause}){self._rescue(files) if files else ''}", is_awaited=False, is_dropped=True)

    def forget(self, path: Path, by_recovery: bool) -> None:
        """Forget the loss of a path that was saved again, unless that save may be older than the lost one."""
        with self._lock:
            if not (by_recovery and path in self._dropped):
                self._messages.pop(path, None)
                self._unreported.discard(path)
                self._dropped.discard(path)

    def messages(self) -> list[str]:
        with self._lock:
            stranded = [message for spool, message in self._stranded.items() if os.path.exists(spool)]
            return [*self._messages.values(), *stranded]

    def is_stranded(self, spool: str) -> bool:
        return spool in self._stranded

    def set_stranded(self, spool: str, message: str | None) -> None:
        """List a spool whose store is gone, until it is deleted. It fails no flush, since it is not this mount's."""
        with self._lock:
            self._stranded.pop(spool, None)
            if message:
                log.error("%s", message)
                self._stranded[spool] = message

    def raise_unreported(self) -> None:
        """Fail once for the background saves that were lost, as `fsync` does on a disk."""
        with self._lock:
            unreported, self._unreported = self._unreported, set()
            if unreported:
                raise Damaged("; ".join(self._messages[path] for path in sorted(unreported)))

    def raise_and_clear(self) -> None:
        with self._lock:
            messages, self._messages, self._unreported, self._dropped = self._messages, {}, set(), set()
        if messages:
            raise Damaged("; ".join(messages.values()))

    def _rescue(self, files: Iterable[SpoolFile]) -> str:
        """Keep the bytes that were written, if the disk allows, and say where they are."""
        try:
            make_private_directory(self._rescued)
            for file in files:
                file.restore()
                if not os.path.exists(target := os.path.join(self._rescued, file.name)):
                    os.link(file.path, target)
        except OSError as error:
            return f"; what was written to it could not be kept in {self._rescued}: {error.strerror}"
        return f"; what was written to it is in {self._rescued}"

    def _record(self, path: Path, details: str, is_awaited: bool, is_dropped: bool) -> str:
        message = f"runs/{'/'.join(path)!r} could not be stored {details}"
        log.error("%s", message)
        with self._lock:
            self._messages[path] = message
            if not is_awaited:
                self._unreported.add(path)
            if is_dropped:
                self._dropped.add(path)
        return message
