"""Sending chunks: hashed and encoded on every core, gathered into packs, and stored while more are being made."""

import functools
import itertools
import logging
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ckptfs.errors import Unavailable
from ckptfs.store.backends.interface import Backend, Bytes
from ckptfs.store.data import codec
from ckptfs.store.data.cache import Cache
from ckptfs.store.data.codec import SMALL
from ckptfs.store.data.deltas import LARGER_CACHE, NO_CANDIDATES, Candidates, Deltas
from ckptfs.store.data.peaks import Peaks, peaks_of
from ckptfs.store.data.presence import missing_packs
from ckptfs.store.log.chunk_index import PACKS, Pack, PackedChunk, epoch_of
from ckptfs.store.log.commit_log import CommitLog
from ckptfs.store.log.entries import Piece
from ckptfs.store.log.holds import is_held_pack
from ckptfs.store.log.records import digest_of
from ckptfs.store.log.state import State
from ckptfs.system.cores import CORES
from ckptfs.system.memo import Memo

log = logging.getLogger(__name__)

PACK_SIZE = 8 << 20

_CONNECTIONS = 8
_FAIL_FAST_SECONDS = 0.5
_FIRST_PACK_SIZE = 1 << 20  # also for an idle link. Packs grow from it, so a small save uses several connections
_OPEN_PACK_MEMORY = 32 << 20
_REMEMBERED_PEAKS = 1 << 15


class Stale(Exception):
    """The collector removed something that an upload relies on. Its writer has to send the data again."""


@dataclass
class Sender:
    """The threads and connections that all uploads to a store share, so that their number and memory are bounded."""

    backend: Backend
    log: CommitLog
    cache: Cache
    prepare: Callable[[], None]
    encoders: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(CORES, "encode"))
    connections: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_CONNECTIONS, "send"))
    slots: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_CONNECTIONS))
    filling: "weakref.WeakSet[Upload]" = field(default_factory=weakref.WeakSet)
    peaks: Memo = field(default_factory=lambda: Memo(_REMEMBERED_PEAKS))  # so that frozen weights are measured once
    sent_bytes: int = 0
    missed_delta_bytes: int = 0  # stored whole, because the cache lacked their bases
    outage: tuple[float, str] | None = None  # when a request last gave up, and why


@dataclass(frozen=True)
class Manifest:
    """What another process needs to commit a finished upload."""

    packs: list[Pack]
    reused: set[bytes]
    bases: set[bytes]


@dataclass
class _OpenPack:
    """A pack that is still being filled."""

    chunks: list[PackedChunk] = field(default_factory=list)
    parts: list[Bytes] = field(default_factory=list)
    size: int = 0


class Upload:
    """The chunks that one commit will add. After its first failure it can never be committed."""

    def __init__(self, sender: Sender, hold: Callable[["Upload"], str] = lambda upload: "") -> None:
        """`hold` is called before each pack is sent, and gives the id of the hold to send it under, if there is one."""
        self._sender = sender
        self._hold = hold
        self._is_sealed = False
        self._index = sender.log.index
        self._lock = threading.Condition()
        self._backlog = threading.Semaphore(2 * CORES)
        self._running = {"encode": 0, "send": 0}
        self._added: set[bytes] = set()
        self._reused: set[bytes] = set()
        self._bases: set[bytes] = set()
        self._is_stale = False
        self._checked: set[bytes] = set()  # of those two, the chunks whose packs were found
        self._large, self._small = _OpenPack(), _OpenPack()  # apart, so that a reader gets all small chunks at once
        self._pack_size = _FIRST_PACK_SIZE
        self._deltas = Deltas(self._index, sender.cache)
        self.packs: list[Pack] = []
        self.peaks: dict[tuple[bytes, int], Peaks | None] = {}  # by digest and width
        self.deltas: set[bytes] = set()  # the chunks that are stored so
        self.spare_since = math.inf  # what the cache has used since is worth more than the rest of this upload
        self.error: BaseException | None = None

    def add(
        self, data: Bytes, width: int = 1, bases: Candidates = NO_CANDIDATES, keep: bool = False, measure: bool = False
    ) -> Piece:
        """Store a chunk of numbers `width` bytes wide, as a delta of the first of `bases` with which that pays.

        `keep` caches what a later step's delta would need of it: all of it, if it has no `bases`.
        `measure` adds it to `peaks`.
        """
        digest = digest_of(data)
        if measure:
            key, find = (digest, width), functools.partial(peaks_of, data, width)
            self.peaks[key] = find() if len(data) < SMALL else self._sender.peaks.get(key, find, lambda _: 1)
        self._index.look_ahead(digest)
        with self._lock:
            if is_new := not self.reuse(digest):
                self._added.add(digest)
        try:
            wanted, lacked_base = {digest: data}, False
            if is_new:
                stored, base, wanted, lacked_base = self._deltas.encode(digest, data, width, bases)
                if base:
                    self._bases.add(base)
                    self.deltas.add(digest)
                    self.spare_since = min(self.spare_since, bases.in_use_since)
                if lacked_base:
                    self._note_missed_delta(len(data), bases)
                self.add_encoded(digest, stored, base)
            if keep:
                self._sender.cache.put(wanted, bases.in_use_since if lacked_base or not is_new else math.inf)
        except BaseException as error:  # the chunk counts as added, so the upload must not be committed
            self.error = self.error or error
            raise
        return Piece(len(data), digest)

    def add_later(
        self, read: Callable[[], Bytes], width: int, bases: Candidates, keep: bool, measure: bool = False
    ) -> Future[Piece]:
        """Run `add` on an encoder thread. Blocks while too many of this upload's chunks are queued."""

        def add() -> Piece:
            try:
                return self.add(read(), width, bases, keep, measure)
            finally:
                self._backlog.release()

        self._raise_error()
        self._backlog.acquire()
        future: Future[Piece] = self._sender.encoders.submit(add)
        self._track("encode", future)
        return future

    def add_encoded(self, digest: bytes, stored: Bytes, base: bytes) -> None:
        with self._lock:
            self._sender.filling.add(self)
            pack = self._small if codec.decoded_size(stored) < SMALL else self._large
            pack.chunks.append(PackedChunk(digest, len(stored), base))
            pack.parts.append(stored)
            pack.size += len(stored)
            enough = self._pack_size if self._running["send"] or pack is self._small else _FIRST_PACK_SIZE
            full = pack.size >= min(enough, _OPEN_PACK_MEMORY // (len(self._sender.filling) or 1))
        if full:
            self._send(pack)

    def reuse(self, digest: bytes) -> bool:
        """Return whether the store or this upload has the chunk, and if so note that the commit depends on it."""
        if digest in self._added:
            return True
        if found := self._index.sound(digest) is not None:
            with self._lock:
                self._reused.add(digest)
        return found

    def finish(self) -> None:
        """Return when all that was added is in the store."""
        self._wait_for("encode")
        self._send(self._large, self._small)
        self._sender.filling.discard(self)
        self._disown_missing()
        self._wait_for("send")

    def hand_over(self, even_if_sealed: bool) -> tuple[list[Pack], set[bytes]]:
        """Give up the packs that are stored so far, for a hold to commit, and return them and the chunks to hold.

        From here on their chunks count as reused, so no pack is committed twice, and `recheck` finds any that is lost.
        """
        with self._lock:
            if self._is_sealed and not even_if_sealed:
                return [], set()
            packs, self.packs = self.packs, []
            digests = {chunk.digest for pack in packs for chunk in pack.chunks}
            self._reused |= digests
            self._added -= digests
            return packs, set(self._reused)

    def manifest(self) -> Manifest:
        return Manifest(self.packs, self._reused - self._added, self._bases)

    def adopt(self, manifest: Manifest) -> None:
        """Take on another process's upload, so that `recheck` covers all that it relies on."""
        self.packs += manifest.packs
        self._added.update(chunk.digest for pack in manifest.packs for chunk in pack.chunks)
        self._reused |= manifest.reused
        self._bases |= manifest.bases
        self._checked |= manifest.reused | manifest.bases

    def may_commit(self, pack: Pack, state: State) -> bool:
        """Return whether the collector is sure to have left one of this upload's packs alone."""
        is_safe = epoch_of(pack.name) == state.epoch or is_held_pack(state.holds, pack.name)
        return is_safe and self._index is self._sender.log.index

    def recheck(self, state: State) -> None:
        """Raise Stale unless the upload can be committed on top of `state`. Its packs are sealed for that commit."""
        with self._lock:
            self._is_sealed = True
        if not (
            self._index is self._sender.log.index
            and not self._is_stale
            and all(self.may_commit(pack, state) for pack in self.packs)
            and all(digest in self._added or self._index.sound(digest) for digest in self._reused)
            and all(self._index.sound(digest, whole=True) for digest in self._bases)
        ):
            raise Stale

    def _note_missed_delta(self, size: int, bases: Candidates) -> None:
        with self._lock:
            self.spare_since = min(self.spare_since, bases.in_use_since)
            if not self._sender.missed_delta_bytes:
                log.info("weights are stored whole and not as deltas: %s", LARGER_CACHE)
            self._sender.missed_delta_bytes += size

    def _disown_missing(self) -> None:
        """Stop counting on chunks whose packs are gone. `recheck` then has the writer send them again."""
        with self._lock:
            index, reused = self._index, self._reused - self._added - self._checked
        copies = {copy for digest in reused if (copy := index.sound(digest))}
        bases = {copy.base for copy in copies if copy.base} | (self._bases - self._checked)
        copies.update(filter(None, (index.sound(base, whole=True) for base in bases)))
        if missing := missing_packs(self._sender.backend, index, {copy.pack for copy in copies}):
            index.damaged |= {(copy.digest, copy.pack) for copy in copies if copy.pack in missing}
            self._is_stale = True
        self._checked |= reused | bases

    def _send(self, *packs: _OpenPack) -> None:
        """Upload the chunks of these open packs as one pack, in the background."""
        with self._lock:
            chunks = [chunk for pack in packs for chunk in pack.chunks]
            parts = [part for pack in packs for part in pack.parts]
            for pack in packs:
                pack.chunks, pack.parts, pack.size = [], [], 0
            self._pack_size = min(2 * self._pack_size, PACK_SIZE)
        if not chunks:
            return
        sender = self._sender

        def send() -> None:
            try:
                self._raise_error()
                # It may have waited for its turn behind requests that took a whole deadline to fail.
                if sender.outage and time.monotonic() - sender.outage[0] < _FAIL_FAST_SECONDS:
                    raise Unavailable(sender.outage[1])
                sender.prepare()
                name = (self._hold(self) + secrets.token_hex(16))[:32]
                pack = Pack(f"{sender.log.state.epoch}-{name}", tuple(chunks))
                try:
                    sender.backend.put(PACKS + pack.name, _joined(parts))
                except Unavailable as error:
                    sender.outage = (time.monotonic(), str(error))
                    raise
                sender.sent_bytes += sum(map(len, parts))
                with self._lock:
                    self.packs.append(pack)
                self._index.seen.add(pack.name)
            finally:
                parts.clear()
                sender.slots.release()

        sender.slots.acquire()
        self._track("send", sender.connections.submit(send))

    def _track(self, stage: str, future: "Future[Piece] | Future[None]") -> None:
        def done(ended: "Future[Piece] | Future[None]") -> None:  # not `future`, which would make a cycle
            with self._lock:
                self.error = self.error or ended.exception()
                self._running[stage] -= 1
                self._lock.notify_all()

        with self._lock:
            self._running[stage] += 1
        future.add_done_callback(done)

    def _wait_for(self, stage: str) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self.error or not self._running[stage])
        self._raise_error()

    def _raise_error(self) -> None:
        if self.error:
            raise self.error


def _joined(parts: list[Bytes]) -> list[Bytes]:
    """Join neighbouring small parts, since sending each part costs a system call."""
    groups = itertools.groupby(parts, lambda part: len(part) < SMALL)
    return [part for is_small, group in groups for part in ([b"".join(group)] if is_small else group)]
