"""Garbage collection that is safe beside any writer, however long that writer is paused.

A pack is deleted only after a commit says so, and a writer rechecks its chunks against the log when it commits. A pack
that no commit names is deleted only once the epoch in its name is over, and no commit may name a pack of a past epoch.
A hold keeps the chunks that it lists, and the packs that are sent under it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import SCRATCH
from ckptfs.store.chunk_table import ChunkTable, Positions, keys_of, needed_keys
from ckptfs.store.data.chunks import neighbours
from ckptfs.store.data.upload import Stale, Upload
from ckptfs.store.log.chunk_index import PACK_NAME, PACKS, Location, epoch_of
from ckptfs.store.log.entries import Directory, File
from ckptfs.store.log.holds import held_digests, idle, is_held_pack
from ckptfs.store.log.index.rows import Keys, are_deltas
from ckptfs.store.log.index.scan import Overtaken
from ckptfs.store.log.settings import grace_of
from ckptfs.store.log.state import Commit, State, contents_of
from ckptfs.store.store import Store
from ckptfs.system.threads import map_ahead

_TOLERATED_WASTE = 0.1  # dead bytes for each live one
_SCRATCH_AGE = 3600.0
_MAX_MOVED = 100_000  # chunks in one commit, which lists each
_MARKED_TOGETHER = 50_000


@dataclass(frozen=True)
class Collected:
    freed_bytes: int
    stored_bytes: int
    held_until: float = 0.0  # nothing is collected before this time, because the log was repaired


class _LiveCopies:
    """The copy of each chunk that is kept. Marks only grow, so a newer state costs only what is new in it."""

    def __init__(self, store: Store) -> None:
        self._store, self._index = store, store.log.index
        self.table = table = ChunkTable(self._index)
        self.is_kept = np.zeros(len(table.packs), bool)
        self._counts, self._bytes = np.zeros((2, len(table.scan.packs)), np.int64)
        self._numbers = {pack: number for number, pack in enumerate(table.scan.packs)}
        self._later_packs: set[str] = set()
        self._since = -np.inf
        self._marked = State()
        self._contents: set[bytes] = set()

    def count(self, pack: str) -> int:
        return int(self._counts[self._numbers[pack]])

    def live_bytes(self) -> dict[str, int]:
        return dict(zip(self._numbers, self._bytes.tolist(), strict=True))

    def copies_in(self, packs: Iterable[str]) -> Iterator[Location]:
        is_chosen = np.zeros(len(self._numbers), bool)
        is_chosen[[self._numbers[pack] for pack in packs]] = True
        return self.table.locations(self.is_kept, is_chosen) if self._counts[is_chosen].any() else iter(())

    def catch_up(self, state: State, forget_before: float) -> None:
        """Raises Damaged if a file's list of chunks cannot be read: nobody knows then what it needs."""
        if self._index is not self._store.log.index or self._index.losses != self.table.scan.losses:
            raise Overtaken  # the copies that the table chose to keep may be gone
        if state is self._marked:
            return
        since = max(self._since, forget_before)
        retired = itertools.takewhile(lambda retired: retired.until >= since, state.history)
        files = itertools.chain(_new_files(self._marked.root, state.root), (entry.file for entry in retired))
        contents = {c.id: c for file in files for c in contents_of(file) if c.id not in self._contents}
        listed = map_ahead(lambda it: needed_keys(self._store, it), contents.values(), lambda it: it.indirect)
        held = [] if state.holds is self._marked.holds else [keys_of(held_digests(state.holds))]
        for keys in _gathered(itertools.chain(listed, held)):
            self._keep(self.table.kept(keys))
        # Packs that are newer than the table all stay, so their deltas' bases must.
        later = self._index.pack_sizes().keys() - self._numbers.keys() - self._later_packs
        for batch in self._index.scan(later).batches() if later else ():
            self._keep(np.unique(self.table.kept_as_bases(batch["base_key"][are_deltas(batch)].astype(np.uint64))))
        self._later_packs |= later
        self._contents.update(contents)
        self._marked, self._since = state, state.time

    def _keep(self, copies: Positions) -> None:
        copies = copies[~self.is_kept[copies]]
        self.is_kept[copies] = True
        np.add.at(self._counts, self.table.packs[copies], 1)
        np.add.at(self._bytes, self.table.packs[copies], self.table.lengths[copies].astype(np.int64))


def _gathered(parts: Iterable[Keys]) -> Iterator[Keys]:
    """Join the keys of small files, since each search has a cost of its own."""
    waiting, count = [], 0
    for part in parts:
        waiting.append(part)
        if (count := count + len(part) + 1) >= _MARKED_TOGETHER:
            yield np.concatenate(waiting)
            waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)


def collect(store: Store, grace: float | None = None, orphan_age: float = 0.0) -> Collected:
    """`grace` holds for this run in place of the store's. A pack that no commit names stays for `orphan_age` too."""
    store.prepare_to_write()
    freed = 0
    for last in (False, False, True):
        state = store.log.refresh()
        if problem := store.log.problem:
            raise problem
        period = grace_of(state.settings) if grace is None else grace
        # What a lost commit held or relied on may still be wanted back.
        held_until = state.repaired + max(period, grace_of(state.settings))
        if state.repaired and store.backend.now() < held_until:
            return Collected(0, sum(store.log.index.pack_sizes().values()), held_until)
        try:
            _end_idle_holds(store)
            has_more = True
            while has_more:
                dropped, has_more = _drop_dead(store, state, period)
                freed += dropped
            freed += _sweep_orphans(store, state, max(period, orphan_age))
            break
        except (Overtaken, Stale):
            continue
        except Damaged as error:
            if last:  # before that, another collector may just have taken a file that is no longer needed
                raise Damaged(f"nothing was collected, because {error}") from error
    return Collected(freed, sum(store.log.index.pack_sizes().values()))


def _check_rules(first: State, state: State) -> None:
    """The collection began under the rules of `first`."""
    if (state.repaired, grace_of(state.settings)) != (first.repaired, grace_of(first.settings)):
        raise Overtaken


def _end_idle_holds(store: Store) -> None:
    def plan(state: State) -> Commit | None:
        ended = idle(state.holds, store.backend.now())
        return Commit(sequence=1, ended_holds=ended) if ended else None

    if plan(store.log.state):
        store.append(plan)


def _drop_dead(store: Store, first: State, grace: float) -> tuple[int, bool]:
    """Return the bytes that one commit freed, and whether there is more to free than it could take."""
    # The table before the tree: a pack that is committed in between must not look dead.
    marks = _LiveCopies(store)
    sizes, state = marks.table.scan.sizes, store.log.refresh()
    forget_before = store.backend.now() - grace
    marks.catch_up(state, forget_before)
    worth = _worth_dropping(sizes, marks.live_bytes())
    before = itertools.accumulate(map(marks.count, worth), initial=0)
    chosen = [pack for pack, count in zip(worth, before, strict=False) if count < _MAX_MOVED]
    if not chosen and all(retired.until >= forget_before for retired in state.history):
        return 0, False
    upload, moved, moved_bytes = store.upload(), Counter[str](), 0
    for copy in _repack(store, upload, marks.copies_in(chosen)):
        moved[copy.pack] += 1
        moved_bytes += copy.length
    upload.finish()
    dropped: tuple[str, ...] = ()

    def plan(state: State) -> Commit:
        nonlocal dropped
        _check_rules(first, state)
        marks.catch_up(state, forget_before)
        upload.recheck(state)
        dropped = tuple(pack for pack in chosen if marks.count(pack) == moved[pack])
        return Commit(sequence=1, packs=tuple(upload.packs), forget_before=forget_before, dropped_packs=dropped)

    # This process's saves wait while `plan` runs, so it is left only what is committed from here on.
    marks.catch_up(store.log.refresh(), forget_before)
    store.append(plan)
    _delete(store, [PACKS + pack for pack in dropped])
    return sum(sizes[pack] for pack in dropped) - moved_bytes, bool(dropped) and len(chosen) < len(worth)


def _worth_dropping(sizes: dict[str, int], live: dict[str, int]) -> list[str]:
    """The packs that are mostly dead, and the next emptiest for as long as the store wastes too much."""
    excess = sum(sizes.values()) - (1 + _TOLERATED_WASTE) * sum(live.values())
    chosen = []
    for pack in sorted(sizes, key=lambda pack: live[pack] / sizes[pack]):
        if live[pack] == sizes[pack] or (excess <= 0 and 2 * live[pack] > sizes[pack]):
            break
        chosen.append(pack)
        excess -= sizes[pack] - live[pack]
    return chosen


def _repack(store: Store, upload: Upload, copies: Iterable[Location]) -> Iterator[Location]:
    """Copy chunks as they are stored. One that does not check out stays where it is, and so does its pack."""
    for run in neighbours(copies):
        for copy, stored in zip(run, store.chunks.fetch(run), strict=True):
            if store.chunks.decode(copy, stored) is not None:
                upload.add_encoded(copy.digest, stored, copy.base)
                yield copy


def _sweep_orphans(store: Store, first: State, age: float) -> int:
    backend = store.backend
    now = backend.now()
    packs, scratch = list(backend.list(PACKS)), list(backend.list(SCRATCH))
    # No epoch protects a scratch file, so its age is told by the store's own stamps and by no clock of ours.
    newest = min(now, max((item.modified for item in packs + scratch), default=now))
    _delete(store, [item.key for item in scratch if item.modified < newest - _SCRATCH_AGE])
    listed = {item.key.removeprefix(PACKS): item.size for item in packs if item.modified <= now - age + 1}

    orphans: list[str] = []

    def plan(state: State) -> Commit | None:
        _check_rules(first, state)
        known = store.log.index.pack_sizes()
        named = (pack for pack in listed if PACK_NAME.fullmatch(pack) and not is_held_pack(state.holds, pack))
        orphans[:] = [pack for pack in named if pack not in known and epoch_of(pack) <= state.epoch]
        return Commit(sequence=1, raise_epoch=True) if any(epoch_of(pack) == state.epoch for pack in orphans) else None

    store.log.refresh()
    store.append(plan)
    _delete(store, [PACKS + pack for pack in orphans])
    return sum(listed[pack] for pack in orphans)


def _delete(store: Store, keys: list[str]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.backend.delete, keys))


def _new_files(old: Directory, new: Directory) -> Iterator[File]:
    stack: list[tuple[object, Directory]] = [(old, new)]
    while stack:
        before, directory = stack.pop()
        if before is not directory:
            for name, entry in directory.children.items():
                earlier = before.children.get(name) if isinstance(before, Directory) else None
                if isinstance(entry, Directory):
                    stack.append((earlier, entry))
                elif isinstance(entry, File) and entry is not earlier:
                    yield entry
