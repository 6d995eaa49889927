"""Keeping up with other machines' commits and with external objects, and going on while the store is out of reach."""

import logging
from contextlib import suppress

from ckptfs.errors import CkptfsError
from ckptfs.store.external.lister import Patience
from ckptfs.store.log.entries import Path
from ckptfs.store.store import Store
from ckptfs.system.waiting import about_to_wait

log = logging.getLogger(__name__)

_TIMEOUT = 5.0


class Freshness:
    """Its calls may wait for the store, so never make one under the inode lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.problem: CkptfsError | None = None  # why the last poll failed

    @property
    def has_external(self) -> bool:
        return self._store.external.present

    def refresh(self) -> None:
        """Read the newest commits and list all external objects, or fail."""
        about_to_wait()
        self._store.log.refresh()
        self.list_external((), deep=True)

    def refresh_if_reachable(self) -> None:
        """Read the newest commits. In an outage go on with what is known, so that cached files stay readable."""
        if not self.problem:
            about_to_wait()
            self.poll()

    def list_external(self, path: Path, deep: bool = False) -> None:
        """List the external objects in a directory, unless that was done seconds ago."""
        if self._store.external.present:
            timeout = min(_TIMEOUT, self._store.backend.deadline)
            self._store.external.look(path, deep, Patience(timeout, self.problem, about_to_wait))

    def list_model(self, path: Path) -> None:
        """For a path below models/, list that model's external objects: a large bucket is seldom listed whole."""
        if self.has_external and path[:1] == ("models",):
            external, below = self._store.external.root, path[1:]
            if depth := sum(external.at(below[: index + 1]) is not None for index in range(len(below))):
                self.list_external(below[:depth], deep=True)

    def probe_external(self) -> None:
        """Check whether the store has got its first external object. `poll` reports an outage."""
        with suppress(CkptfsError):
            if not self.problem:
                self._store.external.probe()

    def poll(self) -> None:
        """Read the newest commits, and note when an outage begins or ends."""
        try:
            self._store.log.refresh(min(_TIMEOUT, self._store.backend.deadline))
        except CkptfsError as error:
            if not self.problem:
                log.warning("%s; showing the store as it was last seen", error)
            self.problem = error
        else:
            if self.problem:
                log.info("the store answers again")
            self.problem = None
