"""Checking that a pack is really in the store before a save relies on its chunks.

The log can name packs that are gone, as when only part of a backup was restored. Each pack is checked once by a
process, and not at all if that process has written or read it.
"""

from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor

from ckptfs.store.backends.interface import Backend
from ckptfs.store.log.chunk_index import PACKS, ChunkIndex

_WORKERS = 8
_LISTED_FOR_A_REQUEST = 30  # a listing of this many packs costs about as much as asking for one


def missing_packs(backend: Backend, index: ChunkIndex, packs: Set[str]) -> set[str]:
    """Those of `packs` that the store does not have."""
    unseen = set(packs) - index.seen
    if len(unseen) > _WORKERS and len(unseen) * _LISTED_FOR_A_REQUEST > len(index.pack_sizes()):
        index.seen.update(item.key.removeprefix(PACKS) for item in backend.list(PACKS))
        unseen -= index.seen
    with ThreadPoolExecutor(_WORKERS) as pool:
        found = pool.map(lambda pack: backend.get(PACKS + pack, (0, 1)) and pack, unseen)
        index.seen.update(pack for pack in found if isinstance(pack, str))
    return unseen - index.seen
