"""Sending a large file's chunks while the rest of it is still being written."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from ckptfs.adapters import registry
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.entries import Piece
from ckptfs.writing.cutting import Bases, Cut, cut_gap, cut_span, is_literal, send_cut
from ckptfs.writing.drafts.draft import MAX_FILE_SIZE, Backing, Draft, FrozenDraft
from ckptfs.writing.drafts.ranges import RangeMap

log = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


class EarlyUpload:
    """A thread that uploads a draft's chunks as they are written.

    It only saves time: what it missed, or what was overwritten after it, is read again when the file is saved.
    """

    def __init__(self, draft: Draft, file: Backing, upload: Upload, bases: Bases) -> None:
        self.upload = upload
        self._draft = draft
        self._file = file
        self._stopped = False
        self._rewritten = RangeMap[bool]()
        self._sent: dict[tuple[int, int], Piece | Future[Piece]] = {}
        self._thread = threading.Thread(target=self._run, args=(bases,), name="early", daemon=True)
        self._thread.start()

    @classmethod
    def first_file(cls, draft: Draft) -> Backing | None:
        """The spool file that holds the start of `draft`, once there is enough of it to be worth a thread."""
        found = draft.ranges.within(0, MAX_CHUNK)
        return found[0][2] if found and found[0][:2] == (0, MAX_CHUNK) else None

    def stop(self) -> None:
        with self._draft.changed:
            self._stopped = True
            self._rewritten = RangeMap(self._draft.rewritten)
            self._draft.changed.notify_all()

    def pieces(self) -> dict[tuple[int, int], Piece]:
        """The pieces that were sent and not overwritten since, by offset and length. Call `stop` first."""
        self._thread.join()
        return {
            (offset, length): piece.result() if isinstance(piece, Future) else piece
            for (offset, length), piece in self._sent.items()
            if not self._rewritten.within(offset, offset + length)
        }

    def read(self, offset: int, length: int) -> bytes:
        self._wait_for(offset, length)
        return self._file.read(offset, length)

    def _wait_for(self, offset: int, length: int) -> None:
        written = [(offset, offset + length, self._file)] if length else []
        with self._draft.changed:
            self._draft.changed.wait_for(
                lambda: self._stopped or self._draft.ranges.within(offset, offset + length) == written
            )
        if self._stopped:
            raise _Stopped

    def _cuts(self) -> Iterator[Cut]:
        outlined = False
        for span in registry.outline(self):
            outlined = True
            yield from cut_span(span)
        if not outlined and not registry.inspect(FrozenDraft(MAX_CHUNK, RangeMap([(0, MAX_CHUNK, self._file)]))).format:
            yield from cut_gap(0, MAX_FILE_SIZE)

    def _run(self, bases: Bases) -> None:
        try:
            for cut in self._cuts():
                if not is_literal(cut):
                    self._wait_for(cut.offset, cut.length)
                    self._sent[cut.offset, cut.length] = send_cut(self.upload, self._file, cut, bases)
        except _Stopped:
            pass
        except Exception as error:
            log.debug("an early upload ended: %r", error)
