"""Following the log, and noticing when it no longer is what this process has read."""

import functools
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ckptfs.errors import BrokenLog, Unavailable
from ckptfs.store.backends.interface import Backend
from ckptfs.store.log import snapshots
from ckptfs.store.log.chunk_index import ChunkIndex
from ckptfs.store.log.index.segments import BlockCache
from ckptfs.store.log.replay import (
    MAX_READ_AHEAD,
    Head,
    Read,
    Replay,
    fetch_commit,
    fetch_commits,
    key_of,
    list_commits,
    load,
)
from ckptfs.store.log.state import State
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

_SHORT_LOG = 2000  # MinIO and directories read all names for any listing, so a longer log is not listed for each commit
_PAUSE = 1.0  # a process that has not looked for this long may have been left behind a gap
_LISTING_SHARE = 50  # of the time, at most one part in this many goes to listings that could wait
_MAX_UNLISTED = 30.0
_MANY = 2  # new commits, from which on a listing finds the rest in fewer round trips
_FAR_BEHIND = 256  # commits
_COMMIT_SECONDS = 0.002  # about what it takes to fetch and apply one of many


class LogFollower:
    replay: Replay
    _anchor: Head  # the newest commit up to which a listing has shown the log unbroken
    _probed: Head  # the head when what was read before was last found to be there
    _snapshot_at: int

    def __init__(self, backend: Backend, cache: BlockCache | None = None) -> None:
        self._backend = backend
        self._cache = cache
        self._reading = threading.Lock()
        self._looked = self._listed = self._audited = time.monotonic()  # when the last that succeeded began
        self._listing_seconds = 0.0
        self._checked = -math.inf  # as `_looked`, for `refresh` alone
        self._trouble: object = None  # the listings with which the log was last found broken
        self._rollback = ""
        self._found = 0  # how many commits the last look brought
        self._withdrawn: set[Head] = set()
        self._adopt(load(backend, cache))
        self._load_seconds = time.monotonic() - self._looked
        self._tell_of_breaks()

    @property
    def state(self) -> State:
        return self.replay.state

    @property
    def index(self) -> ChunkIndex:
        """Another object after the log has been read anew."""
        return self.replay.index

    @property
    def looked(self) -> float:
        """A time.monotonic such that `state` has every commit made before it."""
        return self._looked

    @property
    def problem(self) -> BrokenLog | None:
        """Why nothing can be committed."""
        if self._rollback:
            return BrokenLog(self._rollback)
        if breaks := self.replay.breaks:
            cure = "bring it back from a backup, or run `ckptfs verify --repair`"
            return BrokenLog(f"{self._backend.url}/{breaks[0]}, so saves may be lost and no more are taken: {cure}")
        return None

    def refresh(self, deadline: float | None = None) -> State:
        """A state that has every commit made before this call. Callers that wait together share a request."""
        asked = time.monotonic()
        with self._turn_to_read(deadline or self._backend.deadline) as remaining:
            if self._checked < asked:
                has_paused = asked - self._looked > _PAUSE and self._is_old(self._listed)
                is_busy = self._found >= _MANY and self.state.number < _SHORT_LOG
                self._look(remaining, listing=has_paused or is_busy or asked - self._listed > _MAX_UNLISTED)
        if self._rollback:
            raise BrokenLog(self._rollback)
        return self.state

    def audit(self, own: Read | None = None) -> None:
        """Check, about once a second while writing, that a new reader would start where this process stands."""
        if not self._is_old(self._audited):
            return
        began, replay, first = time.monotonic(), self.replay, self._snapshot_at
        head, listing = replay.head.number, run_in_thread(functools.partial(snapshots.numbers, self._backend))
        listed, snapshot = list_commits(self._backend, first), max(listing.result(), default=0)
        self._snapshot_at = max(first, snapshot if snapshot <= head else 0)
        lacking = [number for number in range(max(first, snapshot) + 1, head + 1) if number not in listed]
        is_whole = replay.state.accepts(lacking)
        if not is_whole or snapshot > head or max(listed, default=0) > self.state.number + 1:
            with self._turn_to_read(self._backend.deadline) as remaining:
                self._look(remaining, listing=True)
                # A snapshot can outlive the commits before it, and readers then pass over new ones with their numbers.
                if snapshot > self.replay.snapshot and snapshot > (own.head.number - 1 if own else self.state.number):
                    self._read_anew({self._anchor})
        if not is_whole and replay is self.replay and replay.state.is_chained and not self.problem:
            self._snapshot_at = replay.write_snapshot(self._backend)
            log.warning("%s/%s is missing; a new snapshot has all that it held", self._backend.url, key_of(lacking[0]))
        self._audited = began

    def confirm(self, own: Read | None = None) -> None:
        """Catch up, and raise BrokenLog unless a new reader would find the same. `own` was just written."""
        self.audit(own)
        with self._turn_to_read(self._backend.deadline) as remaining:
            listing = self.state.number < _SHORT_LOG or self._is_old(self._listed)
            self._look(remaining, listing, own, probing=True)
        if problem := self.problem:
            raise problem

    def keeps(self, head: Head, replay: Replay) -> bool:
        """Whether the store, which `replay` was read from, has this very commit or a snapshot that has passed it."""
        same = self._is_same(head)
        return (head.number <= replay.snapshot or not head.digest) if same is None else same

    def _is_old(self, listed: float) -> bool:
        return time.monotonic() - listed > min(max(_PAUSE, _LISTING_SHARE * self._listing_seconds), _MAX_UNLISTED)

    @contextmanager
    def _turn_to_read(self, deadline: float) -> Iterator[float]:
        while True:
            end, reached = time.monotonic() + deadline, self.state.number
            if self._reading.acquire(timeout=deadline):
                break
            if self.state.number == reached:  # a long way to catch up is no outage
                raise Unavailable(f"{self._backend.endpoint or self._backend.url} does not answer in time")
        try:
            yield max(end - time.monotonic(), 0.1)
        finally:
            self._reading.release()

    def _look(self, deadline: float, listing: bool, own: Read | None = None, probing: bool = False) -> None:
        """Catch up with the log. With `listing` or `probing`, also check that what was read before is still there."""
        began, before = time.monotonic(), self.state.number
        known = {self._anchor, self._probed, self.replay.head}
        problem = self.problem
        if problem:
            first = min(head.number for head in known)
            listed = list_commits(self._backend, max(min(first - 1, self._snapshot_at), 0), deadline)
            found = listed, snapshots.numbers(self._backend, deadline)
            if found != self._trouble:
                self._read_anew(known)
                self._trouble = found
        elif not (
            self._follow_listing(known, own, deadline) if listing else self._follow(known, own, probing, deadline)
        ):
            self._read_anew(known)
        if not problem:
            self._trouble = None
            self._tell_of_breaks()
        self._checked = self._looked = began
        self._found = self.state.number - before

    def _follow_listing(self, known: set[Head], own: Read | None, deadline: float) -> bool:
        """Apply the commits that a listing has. False if the log has to be read anew, or is quicker to."""
        began, replay, anchor = time.monotonic(), self.replay, self._anchor.number
        listed = list_commits(self._backend, max(anchor - 1, 0), deadline)
        self._listing_seconds = time.monotonic() - began
        if not all(self._stands(head, listed, deadline) for head in known):
            return False
        if not replay.state.accepts(n for n in range(anchor + 1, replay.head.number) if n not in listed):
            return False
        if not own and self._is_snapshot_nearer(max(listed, default=0), deadline):
            return False
        if own and listed.get(own.head.number) == own.head.md5 and replay.follows(own):
            replay.apply(own)
        if not self._read_up_to(max([*listed, own.head.number if own else 0]), deadline):
            return False
        self._anchor, self._probed, self._listed = replay.head, replay.head, began
        return True

    def _is_snapshot_nearer(self, last: int, deadline: float) -> bool:
        """Whether a snapshot spares more commits, on the way to `last`, than it takes the time of."""
        far = self.replay.head.number + max(_FAR_BEHIND, self._load_seconds / _COMMIT_SECONDS)
        return last > far and max(snapshots.numbers(self._backend, deadline), default=0) > far

    def _follow(self, known: set[Head], own: Read | None, probing: bool, deadline: float) -> bool:
        """Apply commits until one is absent. False as for `_follow_listing`."""
        probes = [run_in_thread(functools.partial(self._stands, head, {}, deadline)) for head in known if probing]
        began, count, start = time.monotonic(), 2 if own else 1, self.replay.head.number + 1
        while True:
            first = self.replay.head.number + 1
            if start + _MANY <= first < _SHORT_LOG:
                return self._follow_listing(known, None, deadline)
            for read in fetch_commits(self._backend, range(first, first + count), deadline):
                if not all(probe.result() for probe in probes):
                    return False
                if read is None:
                    self._probed = self.replay.head if probing else self._probed
                    return not own or own.head.number <= self.replay.head.number
                if not self.replay.follows(read):
                    return False
                self.replay.apply(read)
            count = 1 if time.monotonic() - began < 0.005 else min(2 * count, MAX_READ_AHEAD)

    def _read_up_to(self, last: int, deadline: float) -> bool:
        for read in fetch_commits(self._backend, range(self.replay.head.number + 1, last + 1), deadline):
            if read is None or not self.replay.follows(read):
                return False
            self.replay.apply(read)
        return True

    def _stands(self, head: Head, listed: Mapping[int, str], deadline: float) -> bool:
        """Whether the store still has this very commit, or a snapshot of it."""
        if not head.number or (head.md5 and listed.get(head.number) == head.md5):
            return True
        if (same := self._is_same(head, deadline)) is not None:
            return same
        return self._backend.get(snapshots.key_of(head.number), (0, 1), deadline) is not None

    def _is_same(self, head: Head, deadline: float | None = None) -> bool | None:
        """Whether the store has this very commit. None if it has none with that number that can be read."""
        read = fetch_commit(self._backend, head.number, deadline)
        return head.digest in (b"", read.head.digest) if read and read.commit else None

    def _read_anew(self, known: set[Head]) -> None:
        """Take the store as a new process finds it, unless it has lost commits that this one has seen."""
        fresh = load(self._backend, self._cache)
        lost = [head.number for head in known - self._withdrawn if not self.keeps(head, fresh)]
        if lost and fresh.state.repaired <= self.state.repaired:
            self._rollback = (
                f"{self._backend.url} no longer has {key_of(min(lost))} as it was read: was a backup restored? Bring "
                "the newer objects back. To go on without them, start the program again; a mount after "
                "`ckptfs unmount --force`, with the same --cache-dir"
            )
        else:
            self._adopt(fresh)

    def _adopt(self, replay: Replay) -> None:
        self.replay, self._anchor, self._snapshot_at, self._rollback = replay, replay.head, replay.snapshot, ""
        self._probed = replay.head

    def _tell_of_breaks(self) -> None:
        """A reader goes on, so it would not hear of them otherwise."""
        if self.replay.breaks:
            log.warning("%s", self.problem)
