"""Garbage collection that is safe beside any writer, however long that writer is paused.

A pack is deleted only after a commit says so, and a writer rechecks its chunks against the log when it commits. A pack
that no commit names is deleted only once the epoch in its name is over, and no commit may name a pack of a past epoch.
A hold keeps the chunks that it lists, and the packs that are sent under it.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import SCRATCH
from ckptfs.store.data.chunks import neighbours
from ckptfs.store.data.upload import Stale, Upload
from ckptfs.store.log.chunk_index import PACK_NAME, PACKS, Location, epoch_of
from ckptfs.store.log.entries import Content, Directory, File
from ckptfs.store.log.holds import held_digests, idle, is_held_pack
from ckptfs.store.log.settings import grace_of
from ckptfs.store.log.state import Commit, State, contents_of
from ckptfs.store.store import Store

log = logging.getLogger(__name__)

_TOLERATED_WASTE = 0.1  # dead bytes for each live one
_SCRATCH_AGE = 3600.0
_MIN_INTERVAL, _MAX_INTERVAL = 2.0, 3600.0  # between unattended collections
_UNATTENDED_ORPHAN_AGE = 86400.0  # a sweep makes the uploads under way start again, so it should find none


@dataclass(frozen=True)
class Collected:
    freed_bytes: int
    stored_bytes: int
    held_until: float = 0.0  # nothing is collected before this time, because the log was repaired


class _Overtaken(Exception):
    """Another collector, `verify` or a new setting changed what is to be kept."""


class _LiveCopies:
    """The copy of each chunk that is kept. Marks only grow, so a newer state costs only what is new in it."""

    def __init__(self, store: Store, forget_before: float) -> None:
        self._store = store
        self._since = forget_before
        self._root = Directory()
        self._contents: set[bytes] = set()
        self._digests: set[bytes] = set()
        self.kept: defaultdict[str, set[Location]] = defaultdict(set)

    def catch_up(self, state: State) -> None:
        """Raises Damaged if a file's list of chunks cannot be read: nobody knows then what it needs."""
        retired = itertools.takewhile(lambda retired: retired.until >= self._since, state.history)
        files = itertools.chain(_new_files(self._root, state.root), (entry.file for entry in retired))
        contents = {c.id: c for file in files for c in contents_of(file) if c.id not in self._contents}
        with ThreadPoolExecutor(8) as pool:
            listed = pool.map(self._digests_of, [content for content in contents.values() if content.indirect])
            direct = (self._digests_of(content) for content in contents.values() if not content.indirect)
            for digest in itertools.chain.from_iterable(itertools.chain(direct, listed, [held_digests(state.holds)])):
                if digest not in self._digests:
                    self._digests.add(digest)
                    self._keep(digest)
        self._contents.update(contents)
        self._root, self._since = state.root, max(self._since, state.time)

    def _digests_of(self, content: Content) -> list[bytes]:
        return list(self._store.digests(content))

    def _keep(self, digest: bytes, whole: bool = False) -> None:
        index = self._store.log.index
        sound = index.sound(digest, whole)
        for copy in [sound] if sound else [copy for copy in index.copies(digest) if not (whole and copy.base)]:
            self.kept[copy.pack].add(copy)
            if copy.base:
                self._keep(copy.base, whole=True)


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
            freed += _drop_dead(store, state, period)
            freed += _sweep_orphans(store, state, max(period, orphan_age))
            break
        except (_Overtaken, Stale):
            continue
        except Damaged as error:
            if last:  # before that, another collector may just have taken a file that is no longer needed
                raise Damaged(f"nothing was collected, because {error}") from error
    return Collected(freed, sum(store.log.index.pack_sizes().values()))


class UnattendedCollector:
    """Collects from a long-lived daemon: only in a store that it writes to, and not if another machine just has.

    A call costs nothing until a collection is due. A store of format 1 is left as it is.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = float("-inf")

    def __call__(self) -> None:
        store = self._store
        now, state = store.backend.now(), store.log.state
        interval = min(max(grace_of(state.settings), _MIN_INTERVAL), _MAX_INTERVAL)
        if store.prepared and state.is_chained and now - max(self._last, state.collected) >= interval:
            self._last = now
            if freed := collect(store, orphan_age=_UNATTENDED_ORPHAN_AGE).freed_bytes:
                log.info("collected %d bytes", freed)


def _check_rules(first: State, state: State) -> None:
    """The collection began under the rules of `first`."""
    if (state.repaired, grace_of(state.settings)) != (first.repaired, grace_of(first.settings)):
        raise _Overtaken


def _end_idle_holds(store: Store) -> None:
    def plan(state: State) -> Commit | None:
        ended = idle(state.holds, store.backend.now())
        return Commit(sequence=1, ended_holds=ended) if ended else None

    if plan(store.log.state):
        store.append(plan)


def _drop_dead(store: Store, first: State, grace: float) -> int:
    index = store.log.index
    # Sizes before marks: a pack that is committed in between must not look dead.
    sizes, damaged = index.pack_sizes(), index.damaged
    state = store.log.refresh()
    forget_before = store.backend.now() - grace
    marks = _LiveCopies(store, forget_before)
    marks.catch_up(state)
    chosen = _worth_dropping(sizes, {pack: sum(c.length for c in marks.kept.get(pack, ())) for pack in sizes})
    if not chosen and all(retired.until >= forget_before for retired in state.history):
        return 0
    upload = store.upload()
    moved = set(_repack(store, upload, (copy for pack in chosen for copy in marks.kept.get(pack, ()))))
    upload.finish()
    dropped: tuple[str, ...] = ()

    def plan(state: State) -> Commit:
        nonlocal dropped
        _check_rules(first, state)
        marks.catch_up(state)
        present = index.pack_sizes().keys()
        if index is not store.log.index or index.damaged != damaged or not present >= marks.kept.keys() | set(chosen):
            raise _Overtaken
        upload.recheck(state)
        dropped = tuple(pack for pack in chosen if marks.kept.get(pack, set()) <= moved)
        return Commit(sequence=1, packs=tuple(upload.packs), forget_before=forget_before, dropped_packs=dropped)

    store.append(plan)
    _delete(store, [PACKS + pack for pack in dropped])
    return sum(sizes[pack] for pack in dropped) - sum(copy.length for copy in moved)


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
