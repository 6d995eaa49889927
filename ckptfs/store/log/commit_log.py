"""Writing to the log, the only truth about a store. Commit N+1 belongs to whoever creates its object first.

A number that is free because its commit was deleted looks just like the end of the log. So a commit counts as stored
only after a look that finds it on top of the commits that this process knew, with no break in between.

Where others are writing too, a change is proposed, and one of the waiting writers commits all proposals together.
"""

import functools
import getpass
import itertools
import logging
import math
import os
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from urllib.parse import quote

from msgspec.structs import replace

from ckptfs.errors import BrokenLog, Damaged, Refused, StoreError, Unavailable
from ckptfs.store.backends.interface import SCRATCH, Backend
from ckptfs.store.log import proposals, records, server_check
from ckptfs.store.log.follower import LogFollower
from ckptfs.store.log.index.segments import BlockCache
from ckptfs.store.log.proposals import Inbox, Proposal
from ckptfs.store.log.replay import ARRIVALS, Head, Replay, fetch_commit, key_of, read_of
from ckptfs.store.log.settings import GRACE
from ckptfs.store.log.state import Commit, State
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

SNAPSHOT_EVERY = 128

_RECENT = 1.0  # seconds in which others' commits mean that they are still writing
_BUSY_COMMITS, _BUSY_SECONDS = 3, 2.0  # a writer this busy would starve others, so it looks for their proposals
_INBOX_SECONDS = 0.1
_GATHERINGS = 3  # listings for one commit, while each still brings new proposals
# In round trips: the waits of a writer whose proposal another is to commit, and how long that other may take.
_FIRST_WAIT, _LATER_WAIT, _LEASE = 5, 2, 60
_MIN_ROUND_TRIP, _NEAR, _MAX_WAIT, _MIN_LEASE = 0.003, 0.03, 1.0, 1.0

_jitter = random.Random()  # not the global one, which a training job may have seeded


class CommitLog(LogFollower):
    def __init__(self, backend: Backend, cache: BlockCache | None = None) -> None:
        super().__init__(backend, cache)
        self._writing = threading.Lock()
        self._snapshotter: threading.Thread | None = None
        self._next_snapshot = 0.0
        self._owes_snapshot = False
        self._unsafe: Refused | None = None
        self._inbox, self._inbox_filled = Inbox(backend), -math.inf
        self._own: deque[tuple[int, float]] = deque(maxlen=ARRIVALS)  # the last commits made here, and when
        self._cleanup: threading.Thread | None = None
        self.server_checked: tuple[bytes, float] | None = None  # for the next commit to pass on

    def append(
        self,
        writer: bytes,
        plan: Callable[[State], Commit | None],
        upgrade: Callable[[], bool],
        scope: Sequence[bytes] | None = None,
    ) -> State:
        """Commit what `plan` makes of the head. It is asked again when that is out of date, and may return None.

        `upgrade` is called before the commit, and says whether a log of format 1 may go on in format 2. With a `scope`
        the change may be proposed: `plan` then rests only on the paths that it edits and the checkpoints in `scope`.
        """
        with self._writing:
            losses, end = 0, math.inf
            while time.monotonic() < end:
                replay = self._writable()
                planned = plan(state := replay.state)
                if planned is None and state.sequence_of(writer):  # `refresh` brought it, as after a lost reply
                    self.confirm()
                if replay is not self.replay:
                    continue
                if planned is None:
                    return self.state
                end = min(end, time.monotonic() + self._backend.deadline)
                commit = self._stamped(replace(planned, writer=writer), state, upgrade())
                may_propose = scope is not None and state.is_chained and commit.is_ordinary
                if may_propose and losses + self._recent_rivals(replay) >= 2:
                    until = self._backend.now() + end - time.monotonic()
                    is_stored = self._propose(replay, Proposal(commit, until, tuple(scope or ())), looked=losses > 0)
                else:
                    is_stored = self._create(replay, state, commit)
                if is_stored:
                    return self.state
                losses += 1
        raise Unavailable(f"other writers kept changing {self._backend.url} first, until the deadline: try again")

    def append_repair(self, replay: Replay, state: State, commit: Commit) -> bool:
        """Commit on top of a broken log, unless it has changed since `state` was taken from `replay`."""
        with self._writing:
            return replay is self.replay and self._create(replay, state, self._stamped(commit, state, True))

    def close(self) -> None:
        """Leave the store quick to open, and with no proposal of ours."""
        for thread in filter(None, (self._snapshotter, self._cleanup)):
            thread.join()
        if self._owes_snapshot or (self._snapshotter and self.index.needs_snapshot):
            self._owes_snapshot = False
            self._snapshot()

    def _writable(self) -> Replay:
        if self.problem:
            self.refresh()  # it may have been mended
        replay = self.replay
        if error := self._unsafe or self.problem:
            raise error.with_traceback(None)
        return replay

    def _stamped(self, commit: Commit, state: State, may_upgrade: bool) -> Commit:
        """`commit` as the next after `state`."""
        commit = replace(commit, number=state.number + 1, time=max(self._backend.now(), state.time))
        if not (may_upgrade or state.is_chained):
            return commit
        (host, user), parent = _host_and_user(), self._digest_of(state)
        # Repeated, so that the loss of the commit that set it cannot shorten it.
        grace = {GRACE: state.settings[GRACE]} if GRACE in state.settings else {}
        commit = replace(commit, settings={**grace, **commit.settings}, checked=self.server_checked)
        return replace(commit, host=host, user=user, parent=parent, parent_outline=state.outline)

    def _recent_rivals(self, replay: Replay) -> int:
        """How many changes other processes have committed just now."""
        since, own = self._backend.now() - _RECENT, dict(self._own)
        return sum(count - (number in own) for number, when, count in list(replay.arrivals) if when > since)

    def _propose(self, replay: Replay, proposal: Proposal, looked: bool) -> bool:
        """Leave a change for whoever commits next, and be that one if nobody else is. False once it is void."""
        key, began = proposals.key_for(proposal), time.monotonic()
        looking = None if looked else run_in_thread(self.confirm)
        try:
            self._backend.put(key, [records.seal(proposal)])
            round_trip = max(time.monotonic() - began, _MIN_ROUND_TRIP)
            if looking:
                looking.result()
            return self._await(replay, proposal, key, round_trip)
        finally:
            self._cleanup = threading.Thread(target=self._remove, args=(key,), name="proposal", daemon=True)
            self._cleanup.start()

    def _await(self, replay: Replay, proposal: Proposal, key: str, round_trip: float) -> bool:
        commit, waits = proposal.commit, _waits(round_trip)
        lease, attempt, gathered, expiry = b"", 0, -1, 0.0
        is_gatherer = False
        while True:
            state = self.state
            number, sequence = state.writers.get(commit.writer, (0, 0))
            if sequence >= commit.sequence and number <= self._probed.number:
                return True
            if sequence < commit.sequence:
                if replay is not self.replay or not proposals.stands(proposal, replay, state, self._backend.now()):
                    return False
                if not is_gatherer and (gathered != replay.gathered or time.monotonic() > expiry):
                    # The first to ask at each head gathers. If it then stops, the first to ask again takes over.
                    lease, attempt = state.digest, attempt + 1 if lease == state.digest else 0
                    gathered = replay.gathered
                    expiry = time.monotonic() + max(_LEASE * round_trip, _MIN_LEASE)
                    is_gatherer = self._backend.create(f"{SCRATCH}lease-{lease.hex()[:32]}-{attempt}", b"")
                if is_gatherer:
                    if self._gather(replay, proposal, key):
                        return True
                    continue
                time.sleep(next(waits))
            self.confirm()

    def _gather(self, replay: Replay, own: Proposal, key: str) -> bool:
        """Try once to commit one's own proposal with all the others."""
        looking = run_in_thread(self.refresh)
        for _ in range(_GATHERINGS):
            if self._inbox.fill(replay.state, key) < 2 or looking.result().sequence_of(own.commit.writer):
                break
        looking.result()
        state = replay.state
        if replay is not self._writable() or not proposals.stands(own, replay, state, self._backend.now()):
            return False
        return self._create(replay, state, self._stamped(own.commit, state, True))

    def _remove(self, key: str) -> None:
        with suppress(StoreError):  # it expires, and a gatherer removes it
            self._backend.delete(key)

    def _create(self, replay: Replay, state: State, commit: Commit) -> bool:
        """Whether `commit` is now part of the log that every reader finds."""
        if commit.host and commit.is_ordinary:
            commit = proposals.taking(self._inbox, commit, replay, state)
        sealed = records.seal(commit)
        own, created = read_of(sealed, commit), self._backend.create(key_of(commit.number), sealed)
        if created:
            self._own.append((commit.number, time.monotonic()))
            self._inbox.clear()
            self._look_for_proposals()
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
            if created:
                self._snapshot_if_due(commit.number)
            return True
        if replay is self.replay:  # the server took both this commit and another for one number
            self._unsafe = server_check.condemn(self._backend)
            raise self._unsafe
        return False

    def _look_for_proposals(self) -> None:
        """In the background, so that this writer's next commit can take them."""
        now = time.monotonic()
        is_busy = len(self._own) >= _BUSY_COMMITS and now - self._own[-_BUSY_COMMITS][1] < _BUSY_SECONDS
        if is_busy and now - self._inbox_filled > _INBOX_SECONDS:
            self._inbox_filled = math.inf
            filling = run_in_thread(lambda: self._inbox.fill(self.state))
            filling.add_done_callback(lambda _: setattr(self, "_inbox_filled", now))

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

    def _snapshot_if_due(self, own: int) -> None:
        """The maker of each 128th commit makes the snapshot, so that writers need not agree on one.

        So does the maker of a commit that leaves too many chunks outside the snapshot's index.
        """
        busy = self._snapshotter and self._snapshotter.is_alive()
        self._owes_snapshot |= own % SNAPSHOT_EVERY == 0 and self.state.is_chained
        is_due = self._owes_snapshot and time.monotonic() >= self._next_snapshot
        if not busy and (is_due or (self.index.needs_snapshot and self.state.is_chained)):
            self._owes_snapshot = False
            self._snapshotter = threading.Thread(target=self._snapshot, name="snapshot")
            self._snapshotter.start()

    def _snapshot(self) -> None:
        began, replay = time.monotonic(), self.replay
        try:
            if not self.problem:
                self._snapshot_at = replay.write_snapshot(self._backend)
        except (StoreError, Damaged) as error:
            log.info("no snapshot was written: %s", error)
        # A large store's snapshots are spaced out, so that they take a small share of a busy writer's time.
        self._next_snapshot = began + 20 * (time.monotonic() - began)


def _waits(round_trip: float) -> Iterator[float]:
    """Between a proposer's looks at the log. The first is about what a gathering takes."""
    round_trip = min(round_trip, _NEAR)  # the gatherer is likely to be near the store, however far this writer is
    later = (_LATER_WAIT * 1.3 ** min(count, 50) for count in itertools.count())
    for round_trips in itertools.chain([_FIRST_WAIT], later):
        yield min(round_trips * round_trip, _MAX_WAIT) * _jitter.uniform(0.8, 1.2)


@functools.cache
def _host_and_user() -> tuple[str, str]:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return quote(os.fsencode(socket.gethostname())) or "unknown", quote(os.fsencode(user))
