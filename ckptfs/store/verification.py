"""Checking every stored byte against its hash, past the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.errors import Damaged, Refused
from ckptfs.store import records
from ckptfs.store.chunk_index import Location
from ckptfs.store.chunks import neighbours
from ckptfs.store.commit_log import key_of
from ckptfs.store.entries import File, Path, unpack_path, walk
from ckptfs.store.snapshots import SNAPSHOTS
from ckptfs.store.state import Commit, contents_of
from ckptfs.store.store import Store

_WORKERS = 8


@dataclass(frozen=True)
class Findings:
    checked_bytes: int
    files: list[Path]
    earlier: list[Path]  # versions that could otherwise be restored
    metadata: list[str]
    unrecorded: str  # why the damage could not be written to the log


def verify(store: Store, progress: Callable[[int, int], None] = lambda done, total: None) -> Findings:
    """Damaged copies are recorded in the log, so that no writer relies on them again."""
    index = store.log.index
    bad: set[tuple[bytes, str]] = set()
    checked: set[str] = set()
    done = 0
    with ThreadPoolExecutor(_WORKERS) as pool:
        # A second round takes in what a collector moved during the first.
        for _ in range(2):
            state = store.log.refresh()
            sizes = index.pack_sizes()
            runs = list(neighbours(copy for copy in index.locations() if copy.pack not in checked))
            checked.update(run[0].pack for run in runs)
            total = max(sum(sizes.values()), 1)
            for run, failed in zip(runs, pool.map(lambda run: _check(store, run), runs), strict=True):
                bad.update((copy.digest, copy.pack) for copy in failed)
                done += sum(copy.length for copy in run)
                progress(min(done, total), total)
        keys = [*map(key_of, range(1, state.number + 1)), *(item.key for item in store.backend.list(SNAPSHOTS))]
        metadata = [key for key, ok in zip(keys, pool.map(lambda k: _is_sound(store, k), keys), strict=True) if not ok]
    state = store.log.refresh()
    present = index.pack_sizes()
    damaged = frozenset(copy for copy in bad if copy[1] in present)
    unrecorded = ""
    if damaged != index.damaged:
        try:
            state = store.append(lambda _: Commit(sequence=1, damaged=damaged))
        except Refused as error:
            index.damaged = damaged
            unrecorded = f"writers were not told, because {error}"

    current = [(path, entry) for path, entry in walk(state.root) if isinstance(entry, File)]
    earlier = [(unpack_path(old.path), content) for old in state.history for content in contents_of(old.file)]
    earlier += [(path, file.last_whole) for path, file in current if file.last_whole]
    files = sorted(path for path, file in current if not store.is_whole(file.content))
    lost = sorted({path for path, content in earlier if not store.is_whole(content)})
    return Findings(done, files, lost, metadata, unrecorded)


def _check(store: Store, run: list[Location]) -> list[Location]:
    for _ in range(records.READ_ATTEMPTS):
        fetched = zip(run, store.chunks.fetch(run), strict=True)
        run = [copy for copy, stored in fetched if store.chunks.decode(copy, stored) is None]
        if not run:
            break
    return run


def _is_sound(store: Store, key: str) -> bool:
    try:
        return records.fetch_sealed(store.backend, key) is not None or key.startswith(SNAPSHOTS)
    except Damaged:
        return False
