"""Moving a draft's bytes to the store while it is being written, so that a file need not fit the local disk.

It goes in rounds. Each takes the draft's spool files, while the writer goes on in a new one, and commits their bytes
under a hold. The draft then reads those bytes from the store, and the files go once nothing else needs them.
"""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress

from ckptfs.adapters import registry
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.entries import Piece
from ckptfs.system.waiting import about_to_wait
from ckptfs.writing.cutting import Bases, Cut, cut_gap, is_literal, send_cut
from ckptfs.writing.drafts.draft import Draft, FrozenDraft, SentPiece
from ckptfs.writing.drafts.early_upload import EarlyUpload
from ckptfs.writing.drafts.ranges import RangeMap
from ckptfs.writing.drafts.spool import Spool, SpoolFile
from ckptfs.writing.holding import Holder

log = logging.getLogger(__name__)

MIN_SPILLED = 1 << 20
_SHARE_OF_ROOM = 1 / 3  # a round begins when a draft has this much, which leaves as much for the next
_MAX_KEPT = 16 << 20
_PAGE = 4096
_READ_AHEAD = 6  # chunks
_RETRY_SECONDS = 1.0


class Spiller:
    """Sends one draft's bytes before it is saved: early to save time, and in rounds to save room."""

    def __init__(self, draft: Draft, spool: Spool, holder: Holder, bases: Bases, is_new: bool) -> None:
        """A draft that `is_new` began empty, so that its format can be followed from the start."""
        self.holder = holder
        self.rounds = 0  # that have succeeded
        self.failed_at: float | None = None  # when the last round did
        self._draft = draft
        self._spool = spool
        self._bases = bases
        self._may_start_early = is_new
        self._early: EarlyUpload | None = None
        self._round: Future[str | None] | None = None
        self._taken: FrozenDraft | None = None  # until a round has succeeded with it
        self._unchecked = 0
        self._is_due = False

    def before_write(self) -> None:
        """Hold a writer back that is a whole round ahead of the store. In an outage it may fill the disk."""
        if self._is_due and self._is_running and self.failed_at is None:
            about_to_wait()
            self.wait()

    def after_write(self, length: int, early: bool) -> None:
        """Begin a round if room is short, and with `early` begin to upload in any case. This never waits."""
        self._unchecked += length
        if self._unchecked >= MIN_SPILLED:
            self._unchecked, self._is_due = 0, self._is_room_short()
        if self._is_due and time.monotonic() > (self.failed_at or 0) + _RETRY_SECONDS:
            self.start()
        elif early:
            self._start_early()

    def start(self) -> None:
        """Begin a round, unless one is running or there is little to gain."""
        with self._draft.changed:
            if not self._is_running and (self._taken or self._draft.room_taken() >= MIN_SPILLED):
                self._start_early()
                self._is_due, self._round = False, self.holder.start(self._spill)

    def wait(self) -> None:
        """Return when the round that is running has ended, well or badly."""
        if self._round:
            self._round.exception()

    def stop_early_upload(self) -> EarlyUpload | None:
        with self._draft.changed:
            early, self._early, self._may_start_early = self._early, None, False
        if early:
            early.stop()
        return early

    @property
    def likely_format(self) -> str:
        return self._draft.likely_format

    @property
    def has_begun(self) -> bool:
        return self._round is not None

    @property
    def _is_running(self) -> bool:
        return bool(self._round and not self._round.done())

    def _is_room_short(self) -> bool:
        with suppress(OSError):
            disk, taken = self._spool.statfs(), self._draft.room_taken(newest_only=True)
            lacking = taken / _SHARE_OF_ROOM - taken - disk.f_bavail * disk.f_frsize
            is_short = disk.f_blocks > 0 and lacking > 0 and lacking > self.holder.store.cache.size
            return is_short and taken >= 2 * MAX_CHUNK
        return False

    def _start_early(self) -> None:
        with self._draft.changed:
            if self._may_start_early and self._draft.ranges.covers(0, MAX_CHUNK):
                self._may_start_early = False
                self._early = EarlyUpload(self._draft, self.holder.upload(), self._bases)

    def _spill(self) -> str | None:
        """Return why the round failed. An exception that is kept would keep the spool files open."""
        problem = None
        try:
            self._taken = self._taken or self._draft.take_files()
            if not self.rounds and (adapter := registry.claiming(self._taken)):
                self._draft.likely_format = adapter.format
            self._move(self._taken)
            self._taken = None
        except Exception as error:
            problem = str(error)
            log.info("a file that is being written stays in the spool for now: %s", problem)
        if problem is not None or self.failed_at:
            self._spool.schedule_sweep()
        self._spool.wait_for_jobs()  # which close the files
        self.failed_at = None if problem is None else time.monotonic()
        self.rounds += problem is None
        return problem

    def _move(self, data: FrozenDraft) -> None:
        left = RangeMap[bool]()
        for start, end, backing in data.ranges:
            if isinstance(backing, SpoolFile):
                left.assign(start, end, True)
        budget = min(_MAX_KEPT, sum(end - start for start, end, _ in left) // 2)
        upload, early = None, self._early
        cuts: dict[Cut, Piece | None] = {}
        if early:
            upload, outlined = early.hand_over(data, self.holder.upload())
            cuts = {cut: piece for cut, piece in outlined.items() if left.covers(cut.offset, cut.offset + cut.length)}
        for cut in cuts:
            left.assign(cut.offset, cut.offset + cut.length, None)
        guessed = dict.fromkeys(self._keep_or_cut(data, left, budget))
        self._send(data, upload or self.holder.upload(), cuts | guessed)
        if early:
            early.forget(cuts)

    def _keep_or_cut(self, data: FrozenDraft, left: RangeMap[bool], budget: int) -> Iterator[Cut]:
        """Deal with the bytes that are in no known tensor: keep the short runs on the disk, and cut the rest blindly.

        The short ones are headers, which the parser will read, and the start of the chunk that is being written.
        """
        cuts = [cut for start, end, _ in left for cut in cut_gap(start, end)]
        for cut in sorted(cuts, key=lambda cut: cut.length):
            budget -= cut.length + _PAGE
            if cut.length == MAX_CHUNK or budget < 0 or not self._draft.copy_forward(data, cut.offset, cut.length):
                yield cut

    def _send(self, data: FrozenDraft, upload: Upload, cuts: dict[Cut, Piece | None]) -> None:
        """Store and hold these cuts, some of which `upload` has already. What a collector takes first is sent again."""
        store = self.holder.store

        while True:
            started: dict[Cut, Piece | Future[Piece]] = {}
            for cut, known in sorted(cuts.items(), key=lambda item: item[0].offset):
                if is_literal(cut):
                    started[cut] = Piece(cut.length, literal=data.read(cut.offset, cut.length))
                elif known and upload.reuse(known.digest):
                    started[cut] = known
                else:
                    started[cut] = send_cut(upload, data, cut, self._bases)
            pieces = {cut: piece.result() if isinstance(piece, Future) else piece for cut, piece in started.items()}
            upload.finish()
            self.holder.secure(upload)
            cuts = {cut: None for cut, it in pieces.items() if it.digest and not store.log.index.sound(it.digest)}
            held = [(cut.offset, piece) for cut, piece in pieces.items() if cut not in cuts]
            for number, (offset, piece) in enumerate(held):
                ahead = tuple(it.digest for _, it in held[number + 1 : number + 1 + _READ_AHEAD] if it.digest)
                self._draft.replace(data, SentPiece(offset, piece, store.chunks, self.holder, ahead))
            if not cuts:
                return
            upload = self.holder.upload()
