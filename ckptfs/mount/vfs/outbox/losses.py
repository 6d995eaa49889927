"""Saves that can never be published, and who has been told of them."""

import logging
import os
import threading
from collections.abc import Iterable

from ckptfs.errors import Damaged
from ckptfs.mount.vfs.outbox.spool import SpoolFile
from ckptfs.store.data.cache import make_private_directory
from ckptfs.store.log.entries import Path

log = logging.getLogger(__name__)


class Losses:
    """A loss is listed until its path is saved again or a flush has failed with it."""

    def __init__(self, cache_dir: str) -> None:
        self._rescued = os.path.join(cache_dir, "rescued")
        self._lock = threading.Lock()
        self._messages: dict[Path, str] = {}
        self._unheard: set[Path] = set()  # no call has failed for these

    def add(self, path: Path, cause: Exception, files: Iterable[SpoolFile], is_awaited: bool) -> str:
        """Keep the bytes that were written, if the disk allows, and return the message for the user."""
        try:
            make_private_directory(self._rescued)
            for file in files:
                file.restore()
                if not os.path.exists(target := os.path.join(self._rescued, file.name)):
                    os.link(file.path, target)
            fate = f"is in {self._rescued}"
        except OSError as error:
            fate = f"could not be kept in {self._rescued}: {error.strerror}"
        message = f"runs/{'/'.join(path)!r} could not be stored ({cause}); what was written to it {fate}"
        log.error("%s", message)
        with self._lock:
            self._messages[path] = message
            if not is_awaited:
                self._unheard.add(path)
        return message

    def forget(self, path: Path) -> None:
        with self._lock:
            self._messages.pop(path, None)
            self._unheard.discard(path)

    def messages(self) -> list[str]:
        with self._lock:
            return list(self._messages.values())

    def raise_unheard(self) -> None:
        """Fail once for the background saves that were lost, as `fsync` does on a disk."""
        with self._lock:
            unheard, self._unheard = self._unheard, set()
            if unheard:
                raise Damaged("; ".join(self._messages[path] for path in sorted(unheard)))

    def raise_and_clear(self) -> None:
        with self._lock:
            messages, self._messages, self._unheard = self._messages, {}, set()
        if messages:
            raise Damaged("; ".join(messages.values()))
