"""When the log's head is looked at, and what a call does while the store is out of reach."""

import logging
from contextlib import suppress

from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.waiting import about_to_wait
from ckptfs.store.external.lister import Patience
from ckptfs.store.log.entries import Path
from ckptfs.store.store import Store

log = logging.getLogger(__name__)

_PATIENCE = 5.0


class Freshness:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.problem: CkptfsError | None = None  # why the last look failed

    def require(self) -> None:
        """See every save that has returned anywhere, or fail; and all plain objects."""
        about_to_wait()
        self._store.log.refresh()
        self.list_plain((), deep=True)

    def prefer(self) -> None:
        """As `require`, but in an outage go on with what is known, so that cached files stay readable."""
        if not self.problem:
            about_to_wait()
            self.poll()

    def list_plain(self, path: Path, deep: bool = False) -> None:
        """See the plain objects in a directory as they were seconds ago. Never call it with the filesystem's lock."""
        if self._store.plain.present:
            patience = min(_PATIENCE, self._store.backend.deadline)
            self._store.plain.look(path, deep, Patience(patience, self.problem, about_to_wait))

    def list_model(self, path: Path) -> None:
        """For a path below models/. One model is kept as fresh as in a small bucket, however large the bucket is."""
        plain = self._store.plain.root
        if depth := sum(plain.at(path[: index + 1]) is not None for index in range(len(path))):
            self.list_plain(path[:depth], deep=True)

    def probe_plain(self) -> None:
        """Notice the first plain object. `poll` reports an outage."""
        with suppress(CkptfsError):
            if not self.problem:
                self._store.plain.probe()

    def poll(self) -> None:
        try:
            self._store.log.refresh(min(_PATIENCE, self._store.backend.deadline))
        except CkptfsError as error:
            if not self.problem:
                log.warning("%s; showing the store as it was last seen", error)
            self.problem = error
        else:
            if self.problem:
                log.info("the store answers again")
            self.problem = None
