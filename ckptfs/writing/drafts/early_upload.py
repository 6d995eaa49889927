"""Sending a large file's chunks while the rest of it is still being written."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress

from ckptfs.adapters import registry
from ckptfs.errors import CkptfsError
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.entries import Piece
from ckptfs.writing.cutting import Bases, Cut, cut_gap, cut_span, is_literal, send_cut
from ckptfs.writing.drafts.draft import MAX_FILE_SIZE, Draft, FrozenDraft
from ckptfs.writing.drafts.ranges import RangeMap

log = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


class EarlyUpload:
    """A thread that uploads a draft's chunks as they are written.

    It only saves time: what it missed, or what was overwritten after it, is read again when the file is saved.
    """

    def __init__(self, draft: Draft, upload: Upload, bases: Bases) -> None:
        """The draft must have begun empty, and have its first chunk."""
        self.upload = upload
        self._draft = draft
        self._stopped = self._has_ended = False
        self._wanted = (0, 0)  # the range that it last asked for
        self._rewritten = RangeMap[bool]()
        self._sending = threading.Lock()  # guards `upload` and `_sent`
        self._sent: dict[Cut, Piece | Future[Piece] | None] = {}
        self._thread = threading.Thread(target=self._run, args=(bases,), name="early", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._draft.changed:
            self._stopped = True
            self._rewritten = RangeMap(self._draft.rewritten)
            self._draft.changed.notify_all()

    def pieces(self) -> dict[tuple[int, int], Piece]:
        """The pieces that were sent and not overwritten since, by offset and length. Call `stop` first."""
        self._thread.join()
        with self._sending:
            sent = self._sent.copy()
        return {cut[:2]: piece for cut, piece in _finished(sent, self._rewritten).items() if piece}

    def hand_over(self, data: FrozenDraft, fresh: Upload) -> tuple[Upload | None, dict[Cut, Piece | None]]:
        """Wait until it has got to the end of `data`, and have it go on with the `fresh` upload.

        Return the upload so far, unless it has failed or belongs to a save, and the cuts with their pieces.
        """
        draft = self._draft

        def has_caught_up() -> bool:
            is_there = data.ranges.covers(*self._wanted) and draft.ranges.covers(*self._wanted)
            return self._stopped or self._has_ended or not is_there

        with draft.changed:
            draft.changed.wait_for(has_caught_up)
        with self._sending, draft.changed:
            upload, sent, rewritten = None, self._sent.copy(), RangeMap(draft.rewritten)
            if not self._stopped:
                upload, self.upload = self.upload, fresh
        cuts = _finished(sent, rewritten)
        return None if upload is None or upload.error else upload, cuts

    def forget(self, cuts: Iterable[Cut]) -> None:
        with self._sending:
            for cut in cuts:
                self._sent.pop(cut, None)

    def read(self, offset: int, length: int) -> bytes:
        return self._wait_for(offset, length).read(offset, length)

    def _wait_for(self, offset: int, length: int) -> FrozenDraft:
        draft = self._draft
        with draft.changed:
            self._wanted = (offset, offset + length)
            draft.changed.notify_all()
            draft.changed.wait_for(lambda: self._stopped or draft.ranges.covers(*self._wanted))
            if self._stopped:
                raise _Stopped
            return draft.part(offset, length)

    def _cuts(self) -> Iterator[Cut]:
        outlined = False
        for span in registry.outline(self):
            outlined = True
            yield from cut_span(span)
        if not outlined and not registry.inspect(FrozenDraft(MAX_CHUNK, self._wait_for(0, MAX_CHUNK).ranges)).format:
            yield from cut_gap(0, MAX_FILE_SIZE)

    def _send(self, cut: Cut, bases: Bases) -> None:
        """After a failure it only notes the cuts, so that they are known when the store is back."""
        data = self._wait_for(cut.offset, cut.length)
        with self._sending:
            self._sent[cut] = None
            with suppress(CkptfsError):
                if not self.upload.error:
                    self._sent[cut] = send_cut(self.upload, data, cut, bases)

    def _run(self, bases: Bases) -> None:
        try:
            for cut in self._cuts():
                if not is_literal(cut):
                    self._send(cut, bases)
        except _Stopped:
            pass
        except Exception as error:
            log.debug("an early upload ended: %r", error)
        with self._draft.changed:
            self._has_ended = True
            self._draft.changed.notify_all()


def _finished(sent: dict[Cut, Piece | Future[Piece] | None], rewritten: RangeMap[bool]) -> dict[Cut, Piece | None]:
    """Wait for the pieces. One that failed, or whose bytes were overwritten, is None."""

    def result(cut: Cut, piece: Piece | Future[Piece] | None) -> Piece | None:
        if isinstance(piece, Future):
            piece = None if piece.exception() else piece.result()
        return None if rewritten.within(cut.offset, cut.offset + cut.length) else piece

    return {cut: result(cut, piece) for cut, piece in sent.items()}
