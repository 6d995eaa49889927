"""Checking every stored byte against its hash, past the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.errors import Damaged, Refused
from ckptfs.store.data.chunks import neighbours
from ckptfs.store.log import records
from ckptfs.store.log.chunk_index import Location
from ckptfs.store.log.entries import Content, File, Path, unpack_path, walk
from ckptfs.store.log.replay import Break, Chain, Head, read_log
from ckptfs.store.log.snapshots import SNAPSHOTS
from ckptfs.store.log.state import Commit, State, contents_of
from ckptfs.store.store import Store

_WORKERS = 8


@dataclass(frozen=True)
class Findings:
    checked_bytes: int
    files: list[Path]
    earlier: list[Path]  # versions that could otherwise be restored
    breaks: list[Break]  # in the log, and not yet accepted by a repair
    snapshots: list[str]
    unrecorded: str  # why the damage could not be written to the log

    @property
    def metadata(self) -> list[str]:
        return [*map(str, self.breaks), *self.snapshots]


def verify(store: Store, progress: Callable[[int, int], None] = lambda done, total: None) -> Findings:
    """Damaged copies are recorded in the log, so that no writer relies on them again."""
    bad: set[tuple[bytes, str]] = set()
    checked: set[str] = set()
    done = 0
    with ThreadPoolExecutor(_WORKERS) as pool:
        # A second round takes in what a collector moved during the first.
        for _ in range(2):
            store.log.refresh()
            index = store.log.index
            sizes = index.pack_sizes()
            runs = list(neighbours(copy for copy in index.locations() if copy.pack not in checked))
            checked.update(run[0].pack for run in runs)
            total = max(sum(sizes.values()), 1)
            for run, failed in zip(runs, pool.map(lambda run: _check(store, run), runs), strict=True):
                bad.update((copy.digest, copy.pack) for copy in failed)
                done += sum(copy.length for copy in run)
                progress(min(done, total), total)
    snapshots = [item.key for item in store.backend.list(SNAPSHOTS) if not _is_sound(store, item.key)]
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
    return Findings(done, *incomplete_files(store), breaks, snapshots, unrecorded)


def incomplete_files(store: Store) -> tuple[list[Path], list[Path]]:
    """The paths whose current version lacks a sound chunk, and those at which an earlier version does."""
    current, earlier = versions_in(store.log.state)
    files = sorted(path for path, content in current if not store.is_whole(content))
    return files, sorted({path for path, content in earlier if not store.is_whole(content)})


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


def _is_sound(store: Store, key: str) -> bool:
    try:
        records.fetch_sealed(store.backend, key)
    except Damaged:
        return False
    return True
