"""A file that is being written: new bytes in the spool, laid over the version that it started from."""

import errno
import threading
from collections import Counter
from dataclasses import dataclass, field

from ckptfs.adapters.layout import Source
from ckptfs.errors import Damaged
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.chunks import ChunkLoader
from ckptfs.store.data.codec import SMALL
from ckptfs.store.log.entries import Content, Piece
from ckptfs.system.waiting import about_to_change, about_to_wait, stop_if_abandoned
from ckptfs.writing.drafts.ranges import RangeMap
from ckptfs.writing.drafts.spool import Spool, SpoolFile

MAX_FILE_SIZE = 4 << 40
_MAX_COMPARED = 1 << 20
_MAX_FILES = 8  # of one draft
_COPIED_AT_ONCE = 1 << 20


@dataclass(eq=False)
class StoredVersion:
    """A stored version of the file, which supplies the bytes that were not written here."""

    content: Content
    source: Source

    def read(self, offset: int, length: int) -> bytes:
        about_to_wait()
        return self.source.read(offset, length)


@dataclass(eq=False, slots=True)
class SentPiece:
    """Bytes that were written here, and are now only in the store, under a hold. A few are kept as a literal."""

    offset: int
    piece: Piece
    chunks: ChunkLoader
    holder: object  # its hold lasts while this is referred to
    ahead: tuple[bytes, ...] = ()  # the chunks that follow it

    def read(self, offset: int, length: int) -> bytes:
        about_to_wait()
        if length >= SMALL:
            self.chunks.prefetch(self.ahead, caching=False)
        data = self.piece.literal or self.chunks.get(self.piece.digest, caching=False)
        return bytes(memoryview(data)[offset - self.offset :][:length])


Backing = SpoolFile | StoredVersion | SentPiece  # where a range of a draft is read from


@dataclass(frozen=True)
class FrozenDraft:
    """A draft's bytes at one moment. Later writes leave them alone. Bytes outside its ranges are zeros."""

    size: int = 0
    ranges: RangeMap[Backing] = field(default_factory=RangeMap)

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        parts = []
        for start, stop, backing in self.ranges.within(offset, end):
            if start > offset:
                parts.append(bytes(start - offset))
            parts.append(backing.read(start, stop - start))
            if len(parts[-1]) != stop - start:
                raise Damaged("a file in the spool is shorter than what was written to it")
            offset = stop
        if end > offset:
            parts.append(bytes(end - offset))
        return b"".join(parts)

    def spool_files(self) -> set[SpoolFile]:
        return {backing for _, _, backing in self.ranges if isinstance(backing, SpoolFile)}

    def sent_pieces(self) -> dict[tuple[int, int], Piece]:
        """The chunks that were sent and not overwritten since, by offset and length."""
        return {
            (start, end - start): backing.piece
            for start, end, backing in self.ranges
            if isinstance(backing, SentPiece) and backing.piece.size == end - start
        }


@dataclass(frozen=True)
class Revision:
    """A frozen draft, and how it differs from the version before."""

    data: FrozenDraft
    previous: Content | None = None
    changed: RangeMap[bool] = field(default_factory=RangeMap)  # since `previous`
    appended: bool = False  # all that changed was appended through O_APPEND
    unfilled: RangeMap[bool] = field(default_factory=RangeMap)  # reserved by truncate, or its write failed
    count: int = 0  # of the draft's changes
    failure: str = ""  # why a write failed
    likely_format: str = ""

    def changes_nothing(self) -> bool:
        """Whether the bytes equal the stored version's.

        HDF5 rewrites a few bytes of a file that it opens for writing, and puts them back when it closes it.
        """
        stored = next((backing for _, _, backing in self.data.ranges if isinstance(backing, StoredVersion)), None)
        return bool(
            stored
            and stored.content is self.previous
            and stored.content.size == self.data.size
            and sum(end - start for start, end, _ in self.changed) <= _MAX_COMPARED
            and all(self.data.read(at, end - at) == stored.read(at, end - at) for at, end, _ in self.changed)
        )


class Draft:
    def __init__(self, spool: Spool, start: FrozenDraft, previous: Content | None) -> None:
        self.changed = threading.Condition()  # guards all that follows
        self.size = start.size
        self.count = 0
        self.ranges = RangeMap(start.ranges)
        self.rewritten = RangeMap[bool]()  # bytes that have had more than one value
        self.failure = ""  # why a write failed, since the file was last emptied
        self.likely_format = ""  # noted before its start is sent, so that other parsers need not fetch that
        self._spool = spool
        self._file: SpoolFile | None = None
        self._frozen = RangeMap[bool]()  # the bytes of `_file` that a FrozenDraft holds
        self._unfilled = RangeMap[bool]()
        self._previous = previous
        self._freezes = 0
        self._stamps = RangeMap[int]()  # what changed since `_previous`, by the number of freezes before the change
        self._last_rewrite = -1  # the stamp of the last change that was no append

    def read(self, offset: int, length: int) -> bytes:
        return self.part(offset, length).read(offset, length)

    def part(self, offset: int, length: int) -> FrozenDraft:
        """Return where these bytes are now. Unlike after `freeze`, a later write may change them."""
        with self.changed:
            return FrozenDraft(self.size, RangeMap(self.ranges.within(offset, offset + length)))

    def is_local(self) -> bool:
        """Whether all of it can be read without the store."""
        with self.changed:
            return all(isinstance(backing, SpoolFile) for _, _, backing in self.ranges)

    def room_taken(self, newest_only: bool = False) -> int:
        """Return the bytes of the local disk that its spool files take, or the one that is being written."""
        with self.changed:
            files = {self._file} if newest_only else FrozenDraft(self.size, self.ranges).spool_files()
        return sum(file.room_taken() for file in files if file)

    def take_files(self) -> FrozenDraft:
        """Capture the bytes in order to send them. All later writes go to a new spool file."""
        with self.changed:
            if self._file:
                self._file.finish_writes()
            self._file = None
            return FrozenDraft(self.size, RangeMap(self.ranges))

    def replace(self, taken: FrozenDraft, sent: SentPiece) -> None:
        """Read from `sent` those of its bytes that have not changed since `take_files` gave `taken`."""
        with self.changed:
            for start, end in self._unchanged(taken, sent.offset, sent.piece.size):
                self.ranges.assign(start, end, sent)

    def copy_forward(self, taken: FrozenDraft, offset: int, length: int) -> bool:
        """Move bytes of `taken` to the spool file that is being written. Return False if the disk refuses."""
        with self.changed:
            try:
                for start, end in self._unchanged(taken, offset, length):
                    file = self._file_for(start, end)
                    file.write(start, taken.read(start, end - start))
                    self.ranges.assign(start, end, file)
            except OSError:
                return False
        return True

    def write(self, offset: int, data: Bytes, append: bool = False) -> None:
        end = _checked_size(offset + len(data))
        with self.changed:
            stop_if_abandoned()
            file = self._file_for(offset, end)
            about_to_change()
            file.write(offset, data)
            self._record_change(offset, end, append and offset == self.size)
            self._unfilled.assign(offset, end, None)
            self.ranges.assign(offset, end, file)
            self.size = max(self.size, end)
            self.changed.notify_all()

    def write_failed(self, offset: int, length: int, reason: str) -> None:
        """Note that these bytes are not what the writer meant.

        A later write there does not undo that: a writer that gives up still flushes its buffer or adds its footer.
        """
        about_to_change()
        with self.changed:
            self.failure = self.failure or reason
            self._unfilled.assign(offset, offset + length, True)
            # Some of it may have replaced earlier bytes, in the spool or in the kernel's cache.
            self._record_change(offset, min(offset + length, self.size), append=offset >= self.size)

    def keeps(self, size: int) -> bool:
        """Whether the first `size` bytes are unchanged since the last save."""
        with self.changed:
            return not self._stamps.within(0, size)

    def stored_versions(self) -> set[StoredVersion]:
        with self.changed:
            return {backing for _, _, backing in self.ranges if isinstance(backing, StoredVersion)}

    def rebase(self, stored: StoredVersion) -> None:
        """Read the bytes that were never written from `stored`, which must be a save of this draft."""
        with self.changed:
            self.ranges = RangeMap[Backing](
                (start, end, stored if isinstance(backing, StoredVersion) else backing)
                for start, end, backing in self.ranges
            )

    def truncate(self, size: int) -> None:
        _checked_size(size)
        about_to_change()
        with self.changed:
            if self.size == 0:
                self._unfilled.assign(0, size, True)
            self._record_change(min(size, self.size), max(size, self.size), append=False)
            self.ranges.assign(size, self.size, None)
            self._unfilled.assign(size, self.size, None)
            self.size = size
            if size == 0:
                self._file, self.rewritten, self.failure, self._unfilled = None, RangeMap(), "", RangeMap()
            self.changed.notify_all()

    def freeze(self) -> Revision:
        """Capture the bytes for a save."""
        with self.changed:
            revision = self.capture()
            self._freezes += 1
            return revision

    def capture(self) -> Revision:
        """Return the bytes as they are now. Later writes over them go to another spool file."""
        about_to_change()
        with self.changed:
            data = FrozenDraft(self.size, RangeMap(self.ranges))
            for file in data.spool_files():
                file.finish_writes()
            for start, end, backing in self.ranges:
                if backing is self._file:
                    self._frozen.assign(start, end, True)
            changed = RangeMap((start, end, True) for start, end, _ in self._stamps)
            appended, unfilled = self._last_rewrite < 0, RangeMap(self._unfilled)
            return Revision(
                data, self._previous, changed, appended, unfilled, self.count, self.failure, self.likely_format
            )

    def mark_saved(self, content: Content) -> None:
        """Record that the last `freeze` was saved as `content`, from which later changes count."""
        with self.changed:
            self._previous = content
            self._stamps = RangeMap(stamp for stamp in self._stamps if stamp[2] == self._freezes)
            if self._last_rewrite < self._freezes:
                self._last_rewrite = -1

    def _unchanged(self, taken: FrozenDraft, offset: int, length: int) -> list[tuple[int, int]]:
        return [
            (left, right)
            for start, end, before in taken.ranges.within(offset, offset + length)
            for left, right, now in self.ranges.within(start, end)
            if now is before
        ]

    def _file_for(self, start: int, end: int) -> SpoolFile:
        if self._file is None or self._frozen.within(start, end):
            self._file, self._frozen = self._next_file(), RangeMap()
        return self._file

    def _next_file(self) -> SpoolFile:
        """Make a file to write to. If there are too many, merge the smallest into it, as each has a descriptor."""
        sizes = Counter[Backing]()
        for start, end, backing in self.ranges:
            if isinstance(backing, SpoolFile):
                sizes[backing] += end - start
        if len(sizes) < _MAX_FILES:
            return self._spool.new_file()
        about_to_wait()
        file, small = self._spool.new_file(), {backing for backing, _ in sizes.most_common()[_MAX_FILES // 2 :]}
        moved = [(start, end) for start, end, backing in self.ranges if backing in small]
        for start, end in moved:
            for offset in range(start, end, _COPIED_AT_ONCE):
                file.write(offset, self.read(offset, min(_COPIED_AT_ONCE, end - offset)))
        for start, end in moved:
            self.ranges.assign(start, end, file)
        return file

    def _record_change(self, start: int, end: int, append: bool) -> None:
        for left, right, _ in self.ranges.within(start, end):
            self.rewritten.assign(left, right, True)
        self._stamps.assign(start, end, self._freezes)
        self.count += 1
        if not append:
            self._last_rewrite = self._freezes


def _checked_size(size: int) -> int:
    if size > MAX_FILE_SIZE:
        raise OSError(errno.EFBIG, "a file may have at most 4 TiB")
    return size
