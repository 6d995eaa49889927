"""Choosing whether a chunk is stored whole or as a delta, and what to cache for the next step's deltas."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data import codec
from ckptfs.store.data.cache import Cache
from ckptfs.store.log.chunk_index import ChunkIndex, Location
from ckptfs.store.log.records import digest_of

_MAX_OVERDRAFT = 0.05
_WORTH_A_TRY = 1.1  # of its budget, by an estimate
_HOPELESS = 2.0

LARGER_CACHE = "the cache lacked the step before. A larger --cache-size, on a disk with room for it, may save traffic"


class Candidates(NamedTuple):
    """The possible bases of a delta: chunks that may have held the same tensor a step ago."""

    digests: Sequence[bytes] = ()
    are_guesses: bool = True  # so that a bad delta says nothing of the next step's
    # For weights: the time since which other bases have been in use. A chunk whose own base has gone evicts none of
    # those, or each part of a step that is larger than the cache would push out the next part's bases.
    in_use_since: float = math.inf


NO_CANDIDATES = Candidates()


class Encoded(NamedTuple):
    """A chunk as it will be stored. `base` is empty unless it is a delta."""

    stored: Bytes
    base: bytes
    for_next_step: dict[bytes, Bytes]  # to be cached
    lacked_base: bool = False  # the cache did not have it


class Deltas:
    """Encodes the chunks of one upload.

    A cold read of the upload, bases included, must fetch no more than its raw size. One delta may go slightly over, if
    the other chunks have saved as much.
    """

    def __init__(self, index: ChunkIndex, cache: Cache) -> None:
        self._index = index
        self._cache = cache
        self._lock = threading.Lock()
        self._saved_bytes = 0  # the new chunks' raw size, less what a cold read of them and their bases fetches

    def encode(self, digest: bytes, data: Bytes, width: int, candidates: Candidates) -> Encoded:
        width = codec.guess_width(data) if width == 1 else width
        start = len(data) // (2 * codec.SAMPLE) * codec.SAMPLE
        sample, wanted = data[start : start + codec.SAMPLE], {digest: data}
        lacked_base = False
        for base in filter(None, map(self._base, candidates.digests if width > 1 else ())):
            room = len(data) - base.length
            budget = room + int(_MAX_OVERDRAFT * len(data))
            if base_sample := self._sample(base.digest, start, len(sample)):
                estimate, allowed = len(codec.encode(sample, width, base_sample)), budget * len(sample) / len(data)
                if estimate > _HOPELESS * allowed and not candidates.are_guesses:
                    wanted = {_sample_key(digest): sample}  # as for most fp32: a sample will tell when that changes
                elif estimate <= _WORTH_A_TRY * allowed and estimate <= len(codec.encode(sample, width)):
                    stored = self._delta(data, width, base.digest)
                    if stored and len(stored) < budget and self._spend(room - len(stored)):
                        return Encoded(stored, base.digest, {})
                    break
            else:
                lacked_base = candidates.in_use_since < math.inf
        stored = codec.encode(data, width)
        self._spend(len(data) - len(stored))
        return Encoded(stored, b"", wanted, lacked_base)

    def _base(self, before: bytes) -> Location | None:
        """Return the chunk `before`, or its base if it is a delta: a base is never itself a delta."""
        found = self._index.sound(before)
        return self._index.sound(found.base, whole=True) if found and found.base else found

    def _sample(self, base: bytes, start: int, length: int) -> bytes | None:
        found = self._cache.peek(base, start, length) or self._cache.peek(_sample_key(base))
        return found if found and len(found) == length else None

    def _delta(self, data: Bytes, width: int, base: bytes) -> Bytes | None:
        earlier = self._cache.get(base)
        return codec.encode(data, width, earlier) if earlier and len(earlier) == len(data) else None

    def _spend(self, saved: int) -> bool:
        """Add `saved`, which may be negative, to the upload's savings. Return False if they do not cover it."""
        with self._lock:
            is_covered = self._saved_bytes + saved >= 0
            self._saved_bytes += saved * is_covered
        return is_covered


def _sample_key(digest: bytes) -> bytes:
    return digest_of(b"sample of " + digest)
