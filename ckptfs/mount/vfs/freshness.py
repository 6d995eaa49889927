"""Keeping up with other machines' commits and with external objects, and going on while the store is out of reach.

Requests cost money, so the store is looked at when somebody asks, and polled only for open files and in an outage.
"""

import logging
import math
import time
from concurrent.futures import Future, wait

from ckptfs.errors import CkptfsError
from ckptfs.store.external.lister import Patience
from ckptfs.store.log.entries import Path
from ckptfs.store.log.replay import key_of
from ckptfs.store.store import Store
from ckptfs.system.threads import run_in_thread
from ckptfs.system.waiting import about_to_wait

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.4
_TIMEOUT = 5.0
_MAX_LAG = 1.0  # of a stat, with its time in the kernel's cache
_KERNEL_CACHE_SECONDS = 0.5
_MAX_AGE = 0.85  # an older look answers no stat
_RENEWAL_AGE = 0.5  # a busy mount then looks in the background, so that its callers need not wait
_BUSY = 20  # questions since the last look
_JUST_ANSWERED = 0.25  # a store that takes longer than _MAX_AGE is not asked again for each name in a path
_PROBE_SECONDS = 3.0
_HEARTBEAT_SECONDS = 120.0


class Freshness:
    """Its calls may wait for the store, so never make one under the inode lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._timeout = min(_TIMEOUT, store.backend.deadline)
        self._answered = -math.inf  # when the last look ended
        self._questions = 0
        self._renewal: Future[None] | None = None
        self._probe: Future[bool] | None = None
        self._probed = self._heartbeat = time.monotonic()
        self.problem: CkptfsError | None = None  # why the last look failed
        store.external.probe()

    @property
    def has_external(self) -> bool:
        return self._store.external.present

    @property
    def cache_seconds(self) -> float:
        """How long the kernel may repeat an answer that is given now."""
        left = _MAX_LAG - self._age
        # With none left, the answer did not depend on the store, or the store is slow or out of reach.
        return left if 0 < left < _KERNEL_CACHE_SECONDS else _KERNEL_CACHE_SECONDS

    def refresh(self) -> None:
        """Read the newest commits and list all external objects, or fail."""
        about_to_wait()
        self._start_probe()
        self._store.log.refresh()
        self._await_probe()
        self.list_external((), deep=True)

    def refresh_if_reachable(self) -> None:
        """Read the newest commits. In an outage go on with what is known, so that cached files stay readable."""
        if not self.problem:
            about_to_wait()
            self._start_probe()
            self._poll()
            self._await_probe()

    def refresh_if_old(self) -> bool:
        """Make what is known recent enough for a stat. Return whether that took a look at the store."""
        if self.problem:
            return False
        now, age = time.monotonic(), self._age
        is_unprobed = not self.has_external and now - self._probed > _PROBE_SECONDS + _MAX_LAG
        if is_unprobed or (age > _MAX_AGE and now - self._answered > _JUST_ANSWERED):
            self.refresh_if_reachable()
            return True
        self._questions += 1
        if self._questions >= _BUSY:
            self._start_probe()
            if age > _RENEWAL_AGE and (self._renewal is None or self._renewal.done()):
                self._renewal = run_in_thread(self._poll)
        return False

    def watch(self, has_readers: bool) -> None:
        """Notice what nobody asks about: an outage, its end, and with `has_readers` the deletion of an open file."""
        if self.problem or (has_readers and self._age > _RENEWAL_AGE):
            self._poll()
        elif min(self._age, time.monotonic() - self._heartbeat) > _HEARTBEAT_SECONDS:
            self._heartbeat = time.monotonic()
            try:  # to follow the log would cost a request for each commit of other machines
                self._store.backend.get(key_of(self._store.log.state.number + 1), (0, 1), self._timeout)
            except CkptfsError as error:
                self._note(error)

    def list_external(self, path: Path, deep: bool = False) -> None:
        """List the external objects in a directory, unless that was done seconds ago."""
        if self._store.external.present:
            self._store.external.look(path, deep, Patience(self._timeout, self.problem, about_to_wait))

    def list_model(self, path: Path) -> None:
        """For a path below models/, list that model's external objects: a large bucket is seldom listed whole."""
        if self.has_external and path[:1] == ("models",):
            external, below = self._store.external.root, path[1:]
            if depth := sum(external.at(below[: index + 1]) is not None for index in range(len(below))):
                self.list_external(below[:depth], deep=True)

    @property
    def _age(self) -> float:
        return time.monotonic() - self._store.log.looked

    def _start_probe(self) -> None:
        """Begin to check whether the store has got its first external object, unless that was done seconds ago."""
        is_due = not self.has_external and time.monotonic() - self._probed > _PROBE_SECONDS
        if is_due and (self._probe is None or self._probe.done()):
            self._probe = run_in_thread(self._probe_external)

    def _probe_external(self) -> bool:
        try:
            return self._store.external.probe()
        finally:
            self._probed = time.monotonic()

    def _await_probe(self) -> None:
        """Its failure is ignored: a look at the log reports an outage."""
        if self._probe and not self.problem and wait([self._probe], self._timeout).not_done:
            self._probed = time.monotonic()

    def _poll(self) -> None:
        """Read the newest commits, and note when an outage begins or ends."""
        try:
            self._store.log.refresh(self._timeout)
        except CkptfsError as error:
            self._note(error)
        else:
            self._note(None)
        self._answered, self._questions = time.monotonic(), 0

    def _note(self, problem: CkptfsError | None) -> None:
        before, self.problem = self.problem, problem
        if problem and not before:
            log.warning("%s; showing the store as it was last seen", problem)
        elif before and not problem:
            log.info("the store answers again")
