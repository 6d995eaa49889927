"""The record of changes that are accepted and not yet committed, from which the next daemon takes them up."""

import logging
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from ckptfs.adapters.layout import Layout
from ckptfs.mount.vfs.outbox import stranded
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.mount.vfs.outbox.pending_file import PendingFile
from ckptfs.store.data.provisional import ProvisionalVersions
from ckptfs.store.log import records
from ckptfs.store.log.edits import Edit, Move, Put
from ckptfs.store.log.entries import Content, File, Path, Piece, unpack_path
from ckptfs.store.store import Store
from ckptfs.system.durable import sync_directory
from ckptfs.writing.conflicts import Change
from ckptfs.writing.drafts.draft import Backing, FrozenDraft, Revision, SentPiece, StoredVersion
from ckptfs.writing.drafts.ranges import RangeMap
from ckptfs.writing.drafts.spool import Spool, SpoolFile, is_full, write_at

log = logging.getLogger(__name__)

_RESERVE = 1 << 20
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class QueuedChange(Change):
    """A change, with the spooled bytes of the file that it puts."""

    save: PendingFile | None = None

    @property
    def destination(self) -> Path:
        return _destination(self.edit)


# By inode number, the save to make of a log if the daemon dies before it is queued. None withdraws a note.
Notes = Mapping[int, QueuedChange | None]


@dataclass(eq=False)
class Ticket:
    """Changes that go into one commit together."""

    journal: "Journal"
    sequence: int
    changes: list[QueuedChange]
    delayed: bool  # nobody is waiting for it
    done: bool = False
    error: Exception | None = field(default=None, repr=False)
    unreadable_since: float | None = None  # when the disk first failed to give its bytes back

    @property
    def saves(self) -> list[PendingFile]:
        return [change.save for change in self.changes if change.save]


class _Spooled(Struct, array_like=True):
    """Where a pending file's bytes are. Its fields are stored by position."""

    ranges: list[tuple[int, int, str | Content]]  # see `_name_of`
    previous: Content | None
    changed: list[tuple[int, int, bool]]
    appended: bool
    layout: Layout


class _Accepted(Struct, tag="accepted"):
    sequence: int
    store: tuple[str, str]  # its identity, which is empty before its first write, and its address
    boot: str
    changes: list[tuple[Edit, bytes, bytes, _Spooled | None]]


class _Synced(Struct, tag="synced"):
    """All up to `sequence` is on the disk, and so is whole even after a power cut."""

    sequence: int


class _Noted(Struct, tag="noted"):
    """Replaces the earlier note with this key. The next daemon takes those that stand as accepted, after the rest."""

    key: int
    record: _Accepted | None  # its sequence is that of the last accepted record


_Record = _Accepted | _Synced | _Noted


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


class Journal:
    """One spool's journal: a file of records that is emptied whenever all of them are committed."""

    def __init__(self, spool: Spool, store: Store) -> None:
        self.spool = spool
        self.writer = spool.name.encode()
        self._store = store
        self._boot = _boot_id()
        self._path = os.path.join(spool.path, "journal")
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._end = 0  # of the last whole record
        # Room that is given up when the disk is full, so that a close or a delete can still be recorded.
        self._reserve = os.path.join(spool.path, "reserve")
        self._fill_reserve()
        self._lock = threading.RLock()
        self._sequence = self._synced = 0
        self._notes: dict[int, QueuedChange] = {}  # they keep their spool files

    @property
    def has_notes(self) -> bool:
        return bool(self._notes)

    def accept(self, changes: list[QueuedChange], delayed: bool, notes: Notes | None = None) -> Ticket:
        """Record changes, so that they outlive this process, and return their ticket. `notes` count with them."""
        self._record([self._accepted(self._sequence + 1, changes)], notes or {})
        self._sequence += 1
        return Ticket(self, self._sequence, changes, delayed)

    def note(self, notes: Notes) -> None:
        self._record([], notes)

    def _accepted(self, sequence: int, changes: list[QueuedChange]) -> _Accepted:
        known = self._store.provisional  # the next daemon can read a stored version only by its pieces
        rows = [
            (known.resolve_edit(c.edit), c.seen, c.seen_target, _describe(c.save, known) if c.save else None)
            for c in changes
        ]
        return _Accepted(sequence, self._address(), self._boot, rows)

    def _noted(self, notes: Notes) -> list[_Record]:
        return [_Noted(key, self._accepted(self._sequence, [it]) if it else None) for key, it in notes.items()]

    def _record(self, accepted: list[_Record], notes: Notes) -> None:
        together = accepted + self._noted(notes)
        try:
            self._append(together)
        except OSError as error:
            if not is_full(error):
                raise
            self._store.cache.clear()
            with suppress(OSError):
                os.truncate(self._reserve, 0)
            self._append(together)
        self._notes = {key: change for key, change in {**self._notes, **notes}.items() if change}

    def sync(self, tickets: list[Ticket]) -> None:
        """Put these tickets' bytes on the disk. They are all of this journal's that are pending, up to the last."""
        self.restore(tickets)
        tickets = [ticket for ticket in tickets if ticket.sequence > self._synced]
        if tickets:
            for file in spool_files(tickets):
                os.fdatasync(file.fd)
            sync_directory(self.spool.path)
            sync_directory(os.path.dirname(self.spool.path))
            self._append([_Synced(tickets[-1].sequence)])
            os.fdatasync(self._fd)
            self._synced = tickets[-1].sequence

    def restore(self, tickets: list[Ticket]) -> None:
        """Put back what these tickets need of a spool that was removed."""
        for file in spool_files(tickets):
            file.restore()
        if tickets:
            with self._lock:
                self.spool.restore_file(self._path, self._fd)

    def clear(self) -> None:
        """Forget all but the notes, as the rest is committed. If the disk refuses, it stays and does no harm."""
        with suppress(OSError), self._lock:
            if self._notes:
                self.spool.replace_file(self._path, self._fd, data := _framed(self._noted(self._notes)))
                self._end = len(data)
            else:
                os.ftruncate(self._fd, 0)
                self._end = 0
        self._fill_reserve()

    def close(self, keep: bool) -> None:
        with self._lock:
            fd, self._fd = self._fd, -1  # a late `sync` must not write to the number's next owner
            self.spool.close(keep)
            with suppress(OSError):
                os.close(fd)

    def recover(self, losses: Losses) -> list[Ticket] | None:
        """Return the tickets that a dead daemon left uncommitted, or None if they are for another store.

        From the first that is not whole, all are dropped: a later one could be the delete of the checkpoint before.
        """
        read = list(self._read())
        accepted = _in_order(read)
        identity, address = self._address()
        if any(known != identity if known else at != address for known, at in (r.store for r in accepted)):
            return None
        self._synced = max((record.sequence for record in read if isinstance(record, _Synced)), default=0)
        if not all(map(self._has_files, self._uncommitted(accepted))):
            self._store.log.refresh()  # a file goes when it is committed, which this process may not have seen yet
        uncommitted = self._uncommitted(accepted)
        files: dict[str, SpoolFile] = {}
        saves: dict[bytes, PendingFile] = {}
        tickets = []
        for index, record in enumerate(uncommitted):
            if self._is_torn(record):
                log.error("the last changes before the machine stopped did not reach its disk, and are dropped")
                break
            try:
                changes = [self._load_change(*row, files, saves) for row in record.changes]
            except FileNotFoundError:
                self._report_dropped(uncommitted[index:], files, losses)
                break
            tickets.append(Ticket(self, record.sequence, changes, delayed=True))
        return tickets

    def lay_out_stranded(self) -> str | None:
        """Return a folder with the files of another store's journal, if that store was at this one's address."""
        accepted, (_, address) = _in_order(list(self._read())), self._address()
        if any(record.store[1] != address for record in accepted):
            return None
        changes = (change for record in accepted for change in record.changes)
        return stranded.lay_out(
            self.spool.path, ((edit, _ranges(spooled) if spooled else None) for edit, *_, spooled in changes)
        )

    def _uncommitted(self, accepted: list[_Accepted]) -> list[_Accepted]:
        committed = self._store.log.state.sequence_of(self.writer)
        return [record for record in accepted if record.sequence > committed]

    def _is_torn(self, record: _Accepted) -> bool:
        """Whether the machine stopped before this record's files were known to be on the disk."""
        return record.sequence > self._synced and record.boot != self._boot

    def _has_files(self, record: _Accepted) -> bool:
        return all(self._exists(name) for *_, spooled in record.changes for name in _file_names(spooled))

    def _exists(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.spool.path, name))

    def _open_file(self, name: str, files: dict[str, SpoolFile]) -> SpoolFile:
        return files.get(name) or files.setdefault(name, SpoolFile(self.spool, name))

    def _report_dropped(self, dropped: list[_Accepted], files: dict[str, SpoolFile], losses: Losses) -> None:
        """Report each save and rename as lost, and have the files that are left rescued."""
        for record in dropped:
            for edit, _, _, spooled in record.changes:
                if isinstance(edit, Put | Move):
                    names = _file_names(spooled)
                    left = [self._open_file(name, files) for name in filter(self._exists, names)]
                    cause = "its file" if len(left) < len(names) else "the file of an earlier save"
                    cause += " was missing from the spool, so the changes from there on were dropped"
                    losses.add_dropped(_destination(edit), cause, [] if self._is_torn(record) else left)

    def _fill_reserve(self) -> None:
        with suppress(OSError):
            if not os.path.exists(self._reserve) or os.path.getsize(self._reserve) < _RESERVE:
                with open(self._reserve, "ab") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE)

    def _address(self) -> tuple[str, str]:
        return self._store.id, f"{self._store.backend.endpoint} {self._store.backend.url}"

    def _append(self, together: list[_Record]) -> None:
        data = _framed(together)
        with self._lock:
            self.spool.restore_file(self._path, self._fd)
            write_at(self._fd, self._end, data)  # over what a failed write left, which would hide the later records
            self._end += len(data)

    def _read(self) -> Iterator[_Record]:
        data = memoryview(os.pread(self._fd, os.fstat(self._fd).st_size, 0))
        position = 0
        with suppress(struct.error):
            while True:
                end = position + _LENGTH.size + _LENGTH.unpack_from(data, position)[0]
                sealed = data[position + _LENGTH.size : end]
                if not records.is_intact(sealed):
                    break
                yield from records.unseal(sealed, list[_Record])
                position = end
        self._end = position

    def _load_change(
        self,
        edit: Edit,
        seen: bytes,
        seen_target: bytes,
        spooled: _Spooled | None,
        files: dict[str, SpoolFile],
        saves: dict[bytes, PendingFile],
    ) -> QueuedChange:
        if spooled is None:
            return QueuedChange(edit, seen, seen_target)
        assert isinstance(edit, Put) and isinstance(edit.entry, File)

        def backing(source: str | Content) -> Backing:
            if isinstance(source, Content) and not source.id:
                return SentPiece(source.pieces[0].size, source.pieces[1], self._store.chunks, holder=self)
            if isinstance(source, Content):
                return StoredVersion(source, self._store.open(source))
            return self._open_file(source, files)

        content = edit.entry.content
        if content.id not in saves:
            data = FrozenDraft(
                content.size, RangeMap((start, end, backing(source)) for start, end, source in spooled.ranges)
            )
            revision = Revision(data, spooled.previous, RangeMap(spooled.changed), spooled.appended)
            saves[content.id] = PendingFile(revision, spooled.layout, content)
        save = saves[content.id]
        return QueuedChange(replace(edit, entry=replace(edit.entry, content=save.content)), seen, seen_target, save)


def spool_files(tickets: list[Ticket]) -> set[SpoolFile]:
    return {file for ticket in tickets for save in ticket.saves for file in save.revision.data.spool_files()}


def _framed(together: list[_Record]) -> bytes:
    sealed = records.seal(together)
    return _LENGTH.pack(len(sealed)) + sealed


def _in_order(read: list[_Record]) -> list[_Accepted]:
    """The accepted records, and then the notes that stand, with the same numbers at every recovery."""
    accepted = [record for record in read if isinstance(record, _Accepted)]
    noted = list(filter(None, {each.key: each.record for each in read if isinstance(each, _Noted)}.values()))
    last = max((record.sequence for record in accepted + noted), default=0)
    return accepted + [replace(record, sequence=number) for number, record in enumerate(noted, last + 1)]


def _ranges(spooled: _Spooled) -> stranded.Ranges:
    return [(start, end, source if isinstance(source, str) else None) for start, end, source in spooled.ranges]


def _destination(edit: Edit) -> Path:
    return unpack_path(edit.target if isinstance(edit, Move) else edit.path)


def _file_names(spooled: _Spooled | None) -> set[str]:
    return {source for _, _, source in spooled.ranges if isinstance(source, str)} if spooled else set()


def _name_of(backing: Backing, provisional: ProvisionalVersions) -> str | Content:
    """Return a spool file's name, a stored version, or for a sent piece a version with no id that ends with it."""
    if isinstance(backing, SentPiece):
        return Content(b"", backing.offset + backing.piece.size, pieces=(Piece(backing.offset), backing.piece))
    return provisional.resolve(backing.content) if isinstance(backing, StoredVersion) else backing.name


def _describe(save: PendingFile, provisional: ProvisionalVersions) -> _Spooled:
    revision = save.revision
    ranges = [(start, end, _name_of(backing, provisional)) for start, end, backing in revision.data.ranges]
    previous = revision.previous and provisional.resolve(revision.previous)
    return _Spooled(ranges, previous, list(revision.changed), revision.appended, save.layout)
