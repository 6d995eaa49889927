"""Every stored chunk in a few arrays, for the jobs that go through all files: collecting, verifying and counting.

It takes 17 bytes for each copy, and 4 more for a delta. Chunks are told apart by their keys, the first 8 bytes of their
digests, so two with one key are both kept if either is needed.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ckptfs.errors import Damaged
from ckptfs.store.log.chunk_index import ChunkIndex, Location, locations_in
from ckptfs.store.log.entries import Content
from ckptfs.store.log.index import rows
from ckptfs.store.log.index.rows import Keys, Rows
from ckptfs.store.store import Store

Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]

_FIRST, _DELTA, _SOUND, _KEPT, _KEPT_AS_BASE = 1, 2, 4, 8, 16  # _FIRST: the best copy of its chunk


def keys_of(digests: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(digests), ">u8")[::4].astype(np.uint64)


def needed_keys(store: Store, content: Content) -> Keys:
    """Return the keys of the chunks that a file needs, without the bases of deltas. Raises Damaged."""
    return keys_of(store.digests(content, once=True))


class ChunkTable:
    """The copies that the index has now, by key, and for each chunk in the order of `ChunkIndex.copies`."""

    def __init__(self, index: ChunkIndex) -> None:
        self.scan = scan = index.scan()
        self._damaged = np.sort(keys_of(digest for digest, _ in scan.damaged))
        # Pages that are never written cost no memory.
        keys, flags = np.empty(scan.max_rows, np.uint64), np.empty(scan.max_rows, np.uint8)
        packs, lengths, self._bases = (np.zeros(scan.max_rows, np.uint32) for _ in range(3))  # a position, plus one
        end, parts, sizes = 0, [], np.zeros(len(scan.packs), np.int64)
        for batch in map(self._best_first, scan.batches()):
            part = slice(end, end := end + len(batch))
            keys[part], packs[part], lengths[part] = batch["key"], batch["pack"], batch["length"]
            np.add.at(sizes, packs[part], lengths[part].astype(np.int64))
            is_first, is_delta = np.ones(len(batch), bool), rows.are_deltas(batch)
            tied = np.flatnonzero(keys[part][1:] == keys[part][:-1]) + 1
            is_first[tied] = (batch["rest"][tied] != batch["rest"][tied - 1]).any(axis=1)
            flags[part] = _FIRST * is_first + _DELTA * is_delta + _SOUND * ~self._are_damaged(batch)
            parts.append((part, batch["base_key"][is_delta].astype(np.uint64)))
        if sizes.tolist() != list(scan.sizes.values()):  # a pack that lacked rows would look dead
            raise Damaged("the index of chunks does not add up to the sizes of the packs")
        self._keys, self._flags = keys[:end], flags[:end]
        self.packs, self.lengths = packs[:end], lengths[:end]  # a pack is its position in `scan.packs`
        while parts:
            self._choose(*parts.pop())

    def kept(self, keys: Keys) -> Positions:
        """Return the copies to keep for these chunks and their bases, each once.

        That is the best sound copy of each, and all copies of one that has none.
        """
        found = self._flagged(keys, _KEPT)
        bases = self._bases[found]
        return _distinct(np.append(found, self.kept_as_bases(self._keys[bases[bases > 0] - 1])))

    def kept_as_bases(self, keys: Keys) -> Positions:
        return self._flagged(keys, _KEPT_AS_BASE)

    def are_sound(self, keys: Keys, whole: bool = False) -> Mask:
        """Return, for each chunk, whether `ChunkIndex.sound` finds a copy."""
        owners, found = self._matches(keys)
        is_sound = np.zeros(len(keys), bool)
        is_sound[owners[self._flags[found] & (_SOUND | _DELTA * whole) == _SOUND]] = True
        return is_sound

    def locations(self, picked: Mask, in_packs: Mask | None = None) -> Iterator[Location]:
        """Yield these copies in full, or those of them that are in these packs. It reads the index again."""
        end = 0
        for batch in map(self._best_first, self.scan.batches()):
            own = picked[end : (end := end + len(batch))]
            own = own if in_packs is None else own & in_packs[batch["pack"]]
            yield from locations_in(rows.take(batch, own), self.scan.packs)

    def _choose(self, part: slice, base_keys: Keys) -> None:
        """Find the bases of one batch's deltas, and then which of its copies are the ones to keep."""
        flags = self._flags[part]
        deltas = np.flatnonzero(flags & _DELTA)
        owners, found = self._matches(base_keys)
        self._bases[part][deltas[owners]] = found + 1
        flags[deltas[~self.are_sound(base_keys, whole=True)]] &= 0xFF ^ _SOUND
        firsts, sound = np.flatnonzero(flags & _FIRST), np.flatnonzero(flags & _SOUND)
        chunk = np.cumsum(flags & _FIRST, dtype=np.intp) - 1
        is_kept = np.ones(len(firsts), bool)
        is_kept[chunk[sound]] = False
        is_kept = is_kept[chunk]
        is_kept[sound[np.diff(chunk[sound], prepend=-1) != 0]] = True
        has_base = (flags[firsts] & (_SOUND | _DELTA) == _SOUND)[chunk]
        flags[is_kept] |= _KEPT
        flags[(flags & _DELTA == 0) & (is_kept | ~has_base)] |= _KEPT_AS_BASE

    def _flagged(self, keys: Keys, flag: int) -> Positions:
        found = self._matches(np.sort(keys))[1]  # a search for sorted keys is several times as fast
        return found.compress(self._flags[found] & flag)

    def _matches(self, keys: Keys) -> tuple[Positions, Positions]:
        """Return all pairs of a position in `keys` and a copy with that key."""
        starts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - starts
        owners = np.repeat(np.arange(len(keys)), counts)
        return owners, np.arange(len(owners)) + (starts - counts.cumsum() + counts)[owners]

    def _best_first(self, batch: Rows) -> Rows:
        keys = rows.keys_of(batch)
        ties = np.flatnonzero(keys[1:] == keys[:-1])
        if not len(ties):
            return batch
        order, places = np.arange(len(batch)), _distinct(np.append(ties, ties + 1))
        tied = rows.take(batch, places)
        by_choice = ~tied["offset"], ~tied["pack"], rows.are_deltas(tied), self._are_damaged(tied)
        order[places] = places[np.lexsort((*by_choice, *tied["rest"].T, keys[places]))]
        return rows.take(batch, order)

    def _are_damaged(self, batch: Rows) -> Mask:
        found = np.zeros(len(batch), bool)
        if len(self._damaged):
            keys = rows.keys_of(batch)
            suspects = self._damaged.take(self._damaged.searchsorted(keys), mode="clip") == keys
            copies = locations_in(rows.take(batch, suspects), self.scan.packs)
            found[suspects] = [(copy.digest, copy.pack) in self.scan.damaged for copy in copies]
        return found


def _distinct(positions: Positions) -> Positions:
    positions.sort()
    return positions.compress(np.diff(positions, prepend=-1) != 0)
