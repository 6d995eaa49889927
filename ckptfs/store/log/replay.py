"""Reading the log: the state that a snapshot and the commits after it add up to, and where the log is broken."""

import hashlib
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, NamedTuple

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import ROOT, Backend
from ckptfs.store.log import records, snapshots
from ckptfs.store.log.chunk_index import ChunkIndex, IndexImage, Pack
from ckptfs.store.log.index.segments import BlockCache, StoredSegments
from ckptfs.store.log.state import Commit, Outline, State, advance

LOG = f"{ROOT}log/"
MAX_READ_AHEAD = 32
ARRIVALS = 8
_RECENT_STATES = 512


def key_of(number: int) -> str:
    return f"{LOG}{number:012}"


def list_commits(backend: Backend, after: int, deadline: float | None = None) -> dict[int, str]:
    """For each commit after this one, by number: its ETag, or else what changes with its object."""
    items = {item.key.removeprefix(LOG): item for item in backend.list(LOG, key_of(after), deadline)}
    return {int(name): item.etag or str(item.modified) for name, item in items.items() if name.isdecimal()}


class Head(NamedTuple):
    """One commit, and what tells it from another with the same number. Both hashes may be unknown."""

    number: int
    digest: bytes = b""
    md5: str = ""  # most stores list it as the ETag, which spares a request


class Read(NamedTuple):
    """A commit's object. `commit` is None if it is damaged."""

    head: Head
    commit: Commit | None = None


def read_of(sealed: bytes, commit: Commit) -> Read:
    md5 = hashlib.md5(sealed, usedforsecurity=False).hexdigest()
    return Read(Head(commit.number, sealed[: records.DIGEST_SIZE], md5), commit)


def fetch_commit(backend: Backend, number: int, deadline: float | None = None) -> Read | None:
    """None if the store has no such commit."""
    try:
        sealed = records.fetch_sealed(backend, key_of(number), deadline)
    except Damaged:
        return Read(Head(number))
    if sealed is None:
        return None
    commit = records.parse(backend, key_of(number), sealed, Commit)
    return read_of(sealed, commit) if commit.number == number else Read(Head(number))


def fetch_commits(backend: Backend, numbers: Sequence[int], deadline: float | None = None) -> Iterator[Read | None]:
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(numbers), MAX_READ_AHEAD):
            batch = numbers[start : start + MAX_READ_AHEAD]
            yield from (pool.map if len(batch) > 1 else map)(lambda n: fetch_commit(backend, n, deadline), batch)


class Break(NamedTuple):
    """Commits that the log no longer has as they were written."""

    first: int
    last: int
    kind: Literal["missing", "damaged", "replaced"]
    outline: Outline | None = None  # of the last, if the commit after it tells

    @property
    def numbers(self) -> range:
        return range(self.first, self.last + 1)

    def __str__(self) -> str:
        if self.first < self.last:
            return f"{key_of(self.first)} to {self.last:012} are missing"
        what = "was replaced by another commit" if self.kind == "replaced" else f"is {self.kind}"
        return f"{key_of(self.first)} {what}"


class Chain:
    """Checks that each commit follows the one before it."""

    def __init__(self, head: Head, is_chained: bool = False) -> None:
        self.head = head
        self.breaks: list[Break] = []
        self._is_chained = is_chained

    def follows(self, read: Read) -> bool:
        return bool(read.commit) and read.head.number == self.head.number + 1 and not self._forks(read)

    def add(self, read: Read) -> None:
        number, outline = read.head.number, read.commit.parent_outline if read.commit else None
        if number > self.head.number + 1:
            self.breaks.append(Break(self.head.number + 1, number - 1, "missing", outline))
        elif self._forks(read):
            self.breaks.append(Break(number - 1, number - 1, "replaced", outline))
        elif self.breaks and self.breaks[-1].last == number - 1:
            self.breaks[-1] = self.breaks[-1]._replace(outline=outline)
        if read.commit is None:
            self.breaks.append(Break(number, number, "damaged"))
        self.head, self._is_chained = read.head, bool(read.commit and read.commit.host)

    def _forks(self, read: Read) -> bool:
        """A commit of format 1 names no parent, and so cannot come after one that does."""
        if read.commit and not read.commit.host:
            return self._is_chained
        return bool(read.commit and read.commit.parent and self.head.digest not in (b"", read.commit.parent))


def _packs_of(commit: Commit) -> Iterator[Pack]:
    return (pack for each in (commit, *commit.parts) for pack in each.packs)


class _IndexOrigin:
    """The snapshots and the log, as the chunk index reads them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def newest_image(self) -> tuple[int, IndexImage] | None:
        for number in reversed(snapshots.numbers(self._backend)):
            with suppress(Damaged):
                if found := snapshots.read_index(self._backend, snapshots.key_of(number)):
                    return found
        return None

    def packs_back_from(self, commit: int) -> Iterator[Pack]:
        for read in fetch_commits(self._backend, range(commit, 0, -1)):
            yield from _packs_of(read.commit) if read and read.commit else ()


class Replay:
    """A store's state and chunk index, from its newest sound snapshot on."""

    def __init__(self, backend: Backend, cache: BlockCache | None = None) -> None:
        self._lock = threading.Lock()
        self.state, image = snapshots.read_newest(backend)
        self.index = ChunkIndex(self.state.number, image, StoredSegments(backend, cache), _IndexOrigin(backend))
        self.snapshot = self.state.number
        self._chain = Chain(Head(self.state.number, self.state.digest), self.state.is_chained)
        # What proposals are judged by. States share nearly all of their trees, so these cost little.
        self.recent = {self.state.number: self.state}
        self.cleaned = 0  # the last commit that was not ordinary
        self.gathered = 0  # the last that had parts
        self.arrivals: deque[tuple[int, float, int]] = deque(maxlen=ARRIVALS)  # number, time, and how many changes
        self.checked: dict[bytes, float] = {}  # by endpoint, when a writer last saw it pass the race test

    @property
    def head(self) -> Head:
        return self._chain.head

    @property
    def breaks(self) -> list[Break]:
        """Those that no repair has accepted."""
        return [each for each in self._chain.breaks if not self.state.accepts(each.numbers)]

    @property
    def skipped(self) -> frozenset[int]:
        """The commits that this state was made without."""
        return frozenset(n for each in self._chain.breaks if each.kind != "replaced" for n in each.numbers)

    def follows(self, read: Read) -> bool:
        """Whether the commit can simply be applied: the log is unbroken, and a repair saw the same log."""
        return self._chain.follows(read) and not self.wrongly_applied(read)

    def wrongly_applied(self, read: Read) -> frozenset[int]:
        """The commits in this state that the repair `read` went without. They came back too late to count."""
        lost = read.commit.repair.skipped if read.commit and read.commit.repair else frozenset()
        return frozenset(number for number in lost - self.skipped if self.snapshot < number <= self.head.number)

    def apply(self, read: Read) -> None:
        commit = read.commit or Commit(read.head.number, self.state.time)
        with self._lock:
            self.index.apply(commit.number, _packs_of(commit), commit.dropped_packs, commit.damaged)
            self._chain.add(read)
            state = advance(self.state, commit, read.head.digest)
            self._note(commit, state)
            self.state = state

    def _note(self, commit: Commit, state: State) -> None:
        self.recent[state.number] = state
        self.recent.pop(state.number - _RECENT_STATES, None)
        self.cleaned = self.cleaned if commit.is_ordinary else state.number
        self.gathered = state.number if commit.parts else self.gathered
        self.arrivals.append((state.number, commit.time, 1 + len(commit.parts)))
        if commit.checked:
            endpoint, when = commit.checked
            self.checked[endpoint] = max(when, self.checked.get(endpoint, when))

    def write_snapshot(self, backend: Backend) -> int:
        """Gives the number of its commit."""
        index = self.index
        before = None if index.is_small else index.catch_up()  # so that only what is new is written
        with self._lock:
            state, frozen = self.state, index.freeze()
        if frozen.commit > state.number:  # the index has come from a later snapshot
            return state.number
        image = index.image(frozen)
        left = snapshots.write(backend, state, image)
        if image.levels or frozen.levels:
            index.adopt(state.number, image)
        if before and left == [before[0], state.number]:
            index.segments.delete_unnamed(before[0], before[1].segments | image.segments)
        return state.number


def read_log(backend: Backend, after: int) -> Iterator[Read]:
    """Every commit after this one that the store has. A missing one looks like the end, so the log is listed."""
    listed = sorted(list_commits(backend, after))
    for found in filter(None, fetch_commits(backend, listed)):
        # A listing is not of one moment, and may lack a commit that was made during it.
        while after + 1 < found.head.number and (between := fetch_commit(backend, after + 1)):
            yield between
            after += 1
        yield found
        after = found.head.number
    while later := fetch_commit(backend, after := after + 1):
        yield later


def load(backend: Backend, cache: BlockCache | None = None, skipped: Collection[int] = ()) -> Replay:
    """Replay every commit that can be read, past any break."""
    replay = Replay(backend, cache)
    for read in read_log(backend, replay.snapshot):
        if late := replay.wrongly_applied(read):
            return load(backend, cache, {*skipped, *late})
        replay.apply(Read(Head(read.head.number)) if read.head.number in skipped else read)
    replay.arrivals.clear()  # they may be this very program's, of a moment ago
    return replay
