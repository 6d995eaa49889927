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
        """See every save that has returned anywhere, or fail; and all external objects."""
        about_to_wait()
        self._store.log.refresh()
        self.list_external((), deep=True)

    def prefer(self) -> None:
        """As `require`, but in an outage go on with what is known, so that cached files stay readable."""
        if not self.problem:
            about_to_wait()
            self.poll()

    def list_external(self, path: Path, deep: bool = False) -> None:
        """See a directory's external objects as they were seconds ago. Never call it with the filesystem's lock."""
        if self._store.external.present:
            patience = min(_PATIENCE, self._store.backend.deadline)
            self._store.external.look(path, deep, Patience(patience, self.problem, about_to_wait))

    def list_model(self, path: Path) -> None:
        """For a path below models/. One model is kept as fresh as in a small bucket, however large the bucket is."""
        external = self._store.external.root
        if depth := sum(external.at(path[: index + 1]) is not None for index in range(len(path))):
            self.list_external(path[:depth], deep=True)

    def probe_external(self) -> None:
        """Notice the first external object. `poll` reports an outage."""
        with suppress(CkptfsError):
            if not self.problem:
                self._store.external.probe()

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
