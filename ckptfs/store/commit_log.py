"""The commit log, the only truth about a store. Commit N+1 belongs to whoever creates its object first."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from msgspec.structs import replace

from ckptfs.errors import Damaged, StoreError, Unavailable
from ckptfs.store import records, snapshots
from ckptfs.store.backend import ROOT, Backend
from ckptfs.store.chunk_index import ChunkIndex
from ckptfs.store.state import Commit, State, advance

log = logging.getLogger(__name__)

LOG = f"{ROOT}log/"
SNAPSHOT_EVERY = 128
_MAX_READ_AHEAD = 32


def key_of(number: int) -> str:
    return f"{LOG}{number:012}"


class CommitLog:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reading = threading.Lock()
        self._writing = threading.Lock()
        self._applying = threading.Lock()
        self._checked = float("-inf")  # when the last successful look at the head began
        self._snapshotter: threading.Thread | None = None
        self._next_snapshot = 0.0
        self.state, image = snapshots.read_newest(backend)
        self.index = ChunkIndex(image)
        self._snapshot_at = self.state.number
        self._read_listed()

    def refresh(self, deadline: float | None = None) -> State:
        """A state that has every commit made before this call. Callers that wait together share a request."""
        asked = time.monotonic()
        with self._turn_to_read(deadline or self._backend.deadline) as remaining:
            if self._checked < asked:
                began = time.monotonic()
                count = 1
                while self._read_next(count, remaining):
                    count = 1 if time.monotonic() - began < 0.005 else min(2 * count, _MAX_READ_AHEAD)
                self._checked = began
        return self.state

    def append(self, writer: bytes, plan: Callable[[State], Commit | None]) -> State:
        """Commit what `plan` makes of the head. It is asked again after each lost race, and may return None."""
        with self._writing:
            while (planned := plan(state := self.state)) is not None:
                now = max(self._backend.now(), state.time)
                commit = replace(planned, number=state.number + 1, time=now, writer=writer)
                if self._backend.create(key_of(commit.number), records.seal(commit)):
                    self._apply(commit)
                elif self.refresh().number < commit.number:
                    raise Unavailable(f"{self._backend.url} has commit {commit.number} and does not return it")
                if self.state.sequence_of(writer) >= commit.sequence:
                    self._snapshot_if_due()
                    break
            return self.state

    def close(self) -> None:
        """Leave the store quick to open."""
        if self._snapshotter:
            self._snapshotter.join()
            if self.state.number - self._snapshot_at >= SNAPSHOT_EVERY:
                self._snapshot()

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

    def _read_next(self, count: int, deadline: float) -> bool:
        """Apply up to `count` more commits, and say whether there were that many."""

        def fetch(number: int) -> Commit | None:
            commit = records.fetch(self._backend, key_of(number), Commit, deadline)
            if commit and commit.number != number:
                raise Damaged(f"{self._backend.url}/{key_of(number)} holds another commit: restore it from a backup")
            return commit

        first = self.state.number + 1
        with ThreadPoolExecutor(min(count, 16)) as pool:
            for commit in (pool.map if count > 1 else map)(fetch, range(first, first + count)):
                if commit is None:
                    return False
                self._apply(commit)
        return True

    def _apply(self, commit: Commit) -> None:
        with self._applying:
            if commit.number != self.state.number + 1:  # a reader and the writer can both bring one's own commit
                return
            for pack in commit.packs:
                self.index.add(pack)
            if commit.dropped_packs:
                self.index.drop(commit.dropped_packs)
            if commit.damaged is not None:
                self.index.damaged = commit.damaged
            self.state = advance(self.state, commit)

    def _read_listed(self) -> None:
        """A missing commit looks like the end of the log, and writing there would fork the history."""
        names = (listed.key.removeprefix(LOG) for listed in self._backend.list(LOG, after=key_of(self.state.number)))
        numbers = [int(name) for name in names if name.isdigit()]
        while self._read_next(min(len(numbers) + 1, _MAX_READ_AHEAD), self._backend.deadline):
            pass
        if any(number > self.state.number and self._backend.get(key_of(number)) for number in numbers):
            missing = f"{self._backend.url}/{key_of(self.state.number + 1)}"
            raise Damaged(f"{missing} is missing: restore it from a backup or an earlier version of the object")

    def _snapshot_if_due(self) -> None:
        busy = self._snapshotter and self._snapshotter.is_alive()
        due = self.state.number - self._snapshot_at >= SNAPSHOT_EVERY and time.monotonic() >= self._next_snapshot
        if due and not busy:
            self._snapshotter = threading.Thread(target=self._snapshot, name="snapshot")
            self._snapshotter.start()

    def _snapshot(self) -> None:
        began = time.monotonic()
        with self._applying:
            state, image = self.state, self.index.image()
        self._snapshot_at = state.number
        try:
            snapshots.write(self._backend, state, image)
        except StoreError as error:
            log.info("no snapshot was written: %s", error)
        # A large store's snapshots are spaced out, so that they take a small share of a busy writer's time.
        self._next_snapshot = began + 20 * (time.monotonic() - began)
