"""Making a store writable again after its log has lost commits. It deletes no data."""

import functools
import itertools
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ckptfs.errors import Damaged, Unavailable
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.chunk_table import ChunkTable, keys_of
from ckptfs.store.data import codec
from ckptfs.store.data.upload import Upload
from ckptfs.store.log import snapshots
from ckptfs.store.log.chunk_index import PACK_NAME, PACKS, Location, epoch_of
from ckptfs.store.log.index.segments import SEGMENTS
from ckptfs.store.log.records import digest_of
from ckptfs.store.log.replay import Break, key_of
from ckptfs.store.log.state import Commit, Repair
from ckptfs.store.store import Store
from ckptfs.store.verification import damaged_snapshots, versions_in

_WORKERS = 8
_MAX_GAP = 10_000_000


def repair(store: Store, breaks: Sequence[Break]) -> None:
    """Accept the `breaks` that `verify` has just found, and take back the chunks that later files need of them."""
    if vast := [each for each in breaks if len(each.numbers) > _MAX_GAP]:
        stray = f"{store.backend.url}/{key_of(vast[0].last + 1)}"
        raise Damaged(f"{stray} lies far beyond the rest of the log: move it away if it is no commit of this store")
    store.prepare_to_write()
    store.upgrade()
    replay = store.log.replay
    broken = frozenset(number for each in (*breaks, *replay.breaks) for number in each.numbers)
    packs = [item.key.removeprefix(PACKS) for item in store.backend.list(PACKS)]
    packs = [pack for pack in packs if PACK_NAME.fullmatch(pack)]
    state = replay.state
    epoch = max([state.epoch + len(broken), *map(epoch_of, packs)]) + 1
    # Salvaged in the same commit, so that a repair that is cut off can be run again.
    upload = _salvage(store, sorted(set(packs) - replay.index.pack_sizes().keys()) if replay.breaks else [])
    commit = Commit(
        writer=secrets.token_bytes(12),
        sequence=1,
        packs=tuple(upload.packs),
        damaged=replay.index.damaged,
        repair=Repair(broken, replay.skipped, epoch),
    )
    if not store.log.append_repair(replay, state, commit):
        raise Unavailable(f"{store.backend.url} changed while it was repaired: run the repair again")


def repair_index(store: Store) -> list[str]:
    """Replace the snapshots that name lost segments with one made from the log. Return the keys of those segments."""
    lost = {number: keys for number, keys in damaged_snapshots(store).items() if keys[0].startswith(SEGMENTS)}
    keys = sorted({key for each in lost.values() for key in each})
    if lost:
        store.prepare_to_write()
        store.log.refresh()
        if problem := store.log.problem:
            raise problem
        for key in keys:
            store.log.index.recover(key.removeprefix(SEGMENTS))
        new = store.log.replay.write_snapshot(store.backend)
        for number in (number for number in lost if number < new):
            store.backend.delete(snapshots.key_of(number))
    return keys


def _salvage(store: Store, unnamed: Sequence[str]) -> Upload:
    """Copy what files need out of packs that no commit names. A lost commit held the only list of their chunks."""
    upload, index = store.upload(), store.log.index
    # A collector's lost commit may have moved deltas, which only their old entries can explain.
    deltas = defaultdict[int, list[Location]](list)
    for copy in (copy for digest, _ in index.damaged for copy in index.copies(digest) if copy.base):
        deltas[copy.length].append(copy)
    found: set[bytes] = set()
    table = ChunkTable(index) if unnamed else None
    # A list of chunks, or the base of a delta, may come back in one round and make more of use in the next.
    while table and (wanted := _lacking(store, table) - found):
        before = len(found)
        with ThreadPoolExecutor(_WORKERS) as pool:
            for taken in pool.map(functools.partial(_take, store, upload, wanted, deltas), unnamed):
                found |= taken
        if len(found) == before:
            break
    upload.finish()
    return upload


def _take(store: Store, upload: Upload, wanted: set[bytes], deltas: dict[int, list[Location]], pack: str) -> set[bytes]:
    taken = set()
    for stored in codec.frames(store.backend.get(PACKS + pack) or b""):
        for data in _readings(store, stored, deltas.get(len(stored), ())):
            if (digest := digest_of(data)) in wanted:
                upload.add(data)
                store.chunks.remember(digest, data)
                taken.add(digest)
    return taken


def _readings(store: Store, stored: Bytes, deltas: Sequence[Location]) -> Iterator[Bytes]:
    with suppress(ValueError):
        yield codec.decode(stored)
    yield from filter(None, (store.chunks.decode(copy, stored) for copy in deltas))


def _lacking(store: Store, table: ChunkTable) -> set[bytes]:
    """The chunks and bases that files need, as far as their lists of chunks can be read, and that the log lacks."""
    lacking: set[bytes] = set()
    for versions in versions_in(store.log.state):
        for _, content in versions:
            needed = [piece.digest for piece in (*content.pieces, *content.layout) if piece.digest]
            with suppress(Damaged):
                needed = list(store.digests(content, once=True))
            lacking.update(itertools.compress(needed, ~table.are_sound(keys_of(needed))))
    index = store.log.index
    bases = {copy.base for digest in lacking for copy in index.copies(digest) if copy.base}
    return lacking | {base for base in bases if not index.sound(base, whole=True)}
