"""Checking every stored byte against its hash, past the cache."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ckptfs.errors import Damaged, Refused
from ckptfs.store.chunk_table import ChunkTable, needed_keys
from ckptfs.store.data.chunks import neighbours
from ckptfs.store.log import records, snapshots
from ckptfs.store.log.chunk_index import ChunkIndex, Location, locations_in
from ckptfs.store.log.entries import Content, File, Path, unpack_path, walk
from ckptfs.store.log.index import rows
from ckptfs.store.log.index.segments import SEGMENTS, Segment
from ckptfs.store.log.replay import Break, Chain, Head, read_log
from ckptfs.store.log.state import Commit, State, contents_of
from ckptfs.store.store import Store
from ckptfs.system.threads import map_ahead

_MAX_ROWS = 1_000_000  # of the index, in memory at a time


@dataclass(frozen=True)
class Findings:
    checked_bytes: int
    files: list[Path]
    earlier: list[Path]  # versions that could otherwise be restored
    breaks: list[Break]  # in the log, and not yet accepted by a repair
    snapshots: list[str]  # and segments of their indexes
    unrecorded: str  # why the damage could not be written to the log

    @property
    def metadata(self) -> list[str]:
        return [*map(str, self.breaks), *self.snapshots]


def verify(store: Store, progress: Callable[[int, int], None] = lambda done, total: None) -> Findings:
    """Damaged copies are recorded in the log, so that no writer relies on them again."""
    bad: set[tuple[bytes, str]] = set()
    checked: set[str] = set()
    done = 0
    # A second round takes in what a collector moved during the first.
    for _ in range(2):
        store.log.refresh()
        sizes = store.log.index.pack_sizes()
        total, packs = max(sum(sizes.values()), 1), _by_pack(store.log.index, sizes.keys() - checked)
        for pack, failed in map_ahead(lambda each: _check_pack(store, *each), packs):
            bad.update((digest, pack) for digest in failed)
            done += sizes[pack]
            progress(min(done, total), total)
        checked.update(sizes)
    unsound = sorted({key for keys in damaged_snapshots(store).values() for key in keys})
    breaks = _breaks(store)
    store.log.refresh()
    index = store.log.index
    present = index.pack_sizes()
    damaged = frozenset(copy for copy in bad if copy[1] in present)
    unrecorded = ""
    if damaged != index.damaged:
        try:
            store.append(lambda _: Commit(sequence=1, damaged=damaged), asked=False)
        except Refused as error:
            store.log.index.damaged = damaged
            unrecorded = f"writers were not told, because {error}"
    return Findings(done, *incomplete_files(store), breaks, unsound, unrecorded)


def incomplete_files(store: Store) -> tuple[list[Path], list[Path]]:
    """The paths whose current version lacks a sound chunk, and those at which an earlier version does."""
    current, earlier = versions_in(store.log.state)
    table = ChunkTable(store.log.index)

    def is_whole(content: Content) -> bool:
        try:
            return bool(table.are_sound(np.sort(needed_keys(store, content))).all())
        except Damaged:
            return False

    def incomplete(versions: list[tuple[Path, Content]]) -> list[Path]:
        found = map_ahead(is_whole, (content for _, content in versions), lambda content: content.indirect)
        return sorted({path for (path, _), whole in zip(versions, found, strict=True) if not whole})

    return incomplete(current), incomplete(earlier)


def damaged_snapshots(store: Store) -> dict[int, list[str]]:
    """For each snapshot that is not sound, the keys of what is damaged or missing: itself, or segments of its index."""
    found: dict[int, list[str]] = {}
    is_sound: dict[Segment, bool] = {}
    for number in snapshots.numbers(store.backend):
        try:
            read = snapshots.read_index(store.backend, snapshots.key_of(number))
        except Damaged:
            found[number] = [snapshots.key_of(number)]
            continue
        named = [segment for level in (read[1].levels if read else ()) for segment in level.segments]
        new = [segment for segment in named if segment not in is_sound]
        is_sound.update(zip(new, map_ahead(store.log.index.segments.is_sound, new), strict=True))
        if lost := [SEGMENTS + segment.name for segment in named if not is_sound[segment]]:
            found[number] = lost
    kept = snapshots.numbers(store.backend) if found else []  # segments go with the last snapshot that names them
    return {number: keys for number, keys in found.items() if number in kept}


def versions_in(state: State) -> tuple[list[tuple[Path, Content]], list[tuple[Path, Content]]]:
    """The current versions of all files, and the earlier ones."""
    files = [(path, entry) for path, entry in walk(state.root) if isinstance(entry, File)]
    earlier = [(unpack_path(old.path), content) for old in state.history for content in contents_of(old.file)]
    earlier += [(path, file.last_whole) for path, file in files if file.last_whole]
    return [(path, file.content) for path, file in files], earlier


def _breaks(store: Store) -> list[Break]:
    """From the first commit on, so also those that a snapshot stands in for."""
    chain, state = Chain(Head(0)), store.log.state
    for read in read_log(store.backend, 0):
        chain.add(read)
    at_end = [Break(chain.head.number + 1, state.number, "missing")] if chain.head.number < state.number else []
    return [each for each in chain.breaks + at_end if not state.accepts(each.numbers)]


def _check(store: Store, run: list[Location]) -> list[Location]:
    for _ in range(records.READ_ATTEMPTS):
        fetched = zip(run, store.chunks.fetch(run), strict=True)
        run = [copy for copy, stored in fetched if store.chunks.decode(copy, stored) is None]
        if not run:
            break
    return run


def _check_pack(store: Store, pack: str, found: rows.Rows) -> tuple[str, list[bytes]]:
    """Return the pack, and the digests of its chunks that are damaged."""
    runs = neighbours(locations_in(found, [pack]))
    return pack, [copy.digest for run in runs for copy in _check(store, run)]


def _by_pack(index: ChunkIndex, packs: Collection[str]) -> Iterator[tuple[str, rows.Rows]]:
    """Yield each pack with its rows. The index is in another order, so it is read once for each group of packs."""
    scan = index.scan(packs)
    counts = np.zeros(len(scan.packs), np.int64)
    for batch in scan.batches() if scan.max_rows > _MAX_ROWS else ():
        np.add.at(counts, batch["pack"], 1)
    groups = itertools.groupby(zip(scan.packs, counts.cumsum() // _MAX_ROWS, strict=True), lambda each: each[1])
    for _, group in groups:
        part = index.scan({pack for pack, _ in group})
        found = rows.joined(part.batches())
        order = found["pack"].argsort()
        ends = np.bincount(found["pack"], minlength=len(part.packs)).cumsum()
        for pack, (start, end) in zip(part.packs, itertools.pairwise([0, *ends]), strict=True):
            own = rows.take(found, order[start:end])
            own["pack"] = 0
            yield pack, own
        del found
