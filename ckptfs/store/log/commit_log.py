"""Writing to the log, the only truth about a store. Commit N+1 belongs to whoever creates its object first.

A number that is free because its commit was deleted looks just like the end of the log. So a commit counts as stored
only after a look that finds it on top of the commits that this process knew, with no break in between.
"""

import functools
import getpass
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from msgspec.structs import replace

from ckptfs.errors import BrokenLog, Refused, StoreError, Unavailable
from ckptfs.store.backends.interface import Backend
from ckptfs.store.log import records, server_check
from ckptfs.store.log.follower import LogFollower
from ckptfs.store.log.replay import Head, Replay, fetch_commit, key_of, read_of
from ckptfs.store.log.settings import GRACE
from ckptfs.store.log.state import Commit, State

log = logging.getLogger(__name__)

SNAPSHOT_EVERY = 128


class CommitLog(LogFollower):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._writing = threading.Lock()
        self._snapshotter: threading.Thread | None = None
        self._next_snapshot = 0.0
        self._unsafe: Refused | None = None

    def append(self, writer: bytes, plan: Callable[[State], Commit | None], upgrade: Callable[[], bool]) -> State:
        """Commit what `plan` makes of the head. It is asked again after each lost race, and may return None.

        `upgrade` is called before the commit, and says whether a log of format 1 may go on in format 2.
        """
        with self._writing:
            while True:
                replay = self._writable()
                planned = plan(state := replay.state)
                if planned is None and state.sequence_of(writer):  # `refresh` brought it, as after a lost reply
                    self.confirm()
                if replay is not self.replay:
                    continue
                if planned is None:
                    return self.state
                if self._create(replay, state, replace(planned, writer=writer), upgrade()):
                    self._snapshot_if_due()
                    return self.state

    def append_repair(self, replay: Replay, state: State, commit: Commit) -> bool:
        """Commit on top of a broken log, unless it has changed since `state` was taken from `replay`."""
        with self._writing:
            return replay is self.replay and self._create(replay, state, commit, may_upgrade=True)

    def close(self) -> None:
        """Leave the store quick to open."""
        if self._snapshotter:
            self._snapshotter.join()
            if self.state.number - self._snapshot_at >= SNAPSHOT_EVERY:
                self._snapshot()

    def _writable(self) -> Replay:
        if self.problem:
            self.refresh()  # it may have been mended
        replay = self.replay
        if error := self._unsafe or self.problem:
            raise error.with_traceback(None)
        return replay

    def _create(self, replay: Replay, state: State, commit: Commit, may_upgrade: bool) -> bool:
        """Whether `commit` is now part of the log that every reader finds."""
        commit = replace(commit, number=state.number + 1, time=max(self._backend.now(), state.time))
        if may_upgrade or state.is_chained:
            host, user = _host_and_user()
            commit = replace(commit, host=host, user=user, parent=self._digest_of(state), parent_outline=state.outline)
            if GRACE in state.settings:  # repeated, so that the loss of the commit that set it cannot shorten it
                commit = replace(commit, settings={GRACE: state.settings[GRACE], **commit.settings})
        sealed = records.seal(commit)
        own, created = read_of(sealed, commit), self._backend.create(key_of(commit.number), sealed)
        try:
            if not created:
                if self.refresh().number < commit.number:
                    raise Unavailable(f"{self._backend.url} has commit {commit.number} and does not return it")
                if self.state.sequence_of(commit.writer) < commit.sequence:
                    return False
            self.confirm(own if created else None)
        except BrokenLog:
            self._withdraw(own.head)
            raise
        if self.state.sequence_of(commit.writer) >= commit.sequence:
            return True
        if replay is self.replay:  # the server took both this commit and another for one number
            self._unsafe = server_check.condemn(self._backend)
            raise self._unsafe
        return False

    def _withdraw(self, own: Head) -> None:
        """Delete one's own commit from beyond the end of a log that went back in time.

        Nobody can have counted it as stored, and it may rely on chunks that are gone. Left there, it would also keep
        other writers out.
        """
        with suppress(StoreError):
            if self._rollback and self._is_same(own):
                self._withdrawn.add(own)
                self._backend.delete(key_of(own.number))

    def _digest_of(self, state: State) -> bytes:
        """A snapshot of format 1 does not have it."""
        read = None if state.digest or not state.number else fetch_commit(self._backend, state.number)
        return read.head.digest if read else state.digest

    def _snapshot_if_due(self) -> None:
        busy = self._snapshotter and self._snapshotter.is_alive()
        due = self.state.number - self._snapshot_at >= SNAPSHOT_EVERY and time.monotonic() >= self._next_snapshot
        if due and not busy and self.state.is_chained:
            self._snapshotter = threading.Thread(target=self._snapshot, name="snapshot")
            self._snapshotter.start()

    def _snapshot(self) -> None:
        began, replay = time.monotonic(), self.replay
        try:
            if not self.problem:
                self._snapshot_at = replay.write_snapshot(self._backend)
        except StoreError as error:
            log.info("no snapshot was written: %s", error)
        # A large store's snapshots are spaced out, so that they take a small share of a busy writer's time.
        self._next_snapshot = began + 20 * (time.monotonic() - began)


@functools.cache
def _host_and_user() -> tuple[str, str]:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return quote(os.fsencode(socket.gethostname())) or "unknown", quote(os.fsencode(user))
