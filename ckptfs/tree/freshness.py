"""When the log's head is looked at, and what a call does while the store is out of reach."""

import logging

from ckptfs.errors import CkptfsError
from ckptfs.store.store import Store
from ckptfs.tree.waiting import about_to_wait

log = logging.getLogger(__name__)

_PATIENCE = 5.0


class Freshness:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.problem: CkptfsError | None = None  # why the last look failed

    def require(self) -> None:
        """See every save that has returned anywhere, or fail."""
        about_to_wait()
        self._store.log.refresh()

    def prefer(self) -> None:
        """As `require`, but in an outage go on with what is known, so that cached files stay readable."""
        if not self.problem:
            about_to_wait()
            self.poll()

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
