"""The record of changes that are accepted and not yet committed, from which the next daemon takes them up."""

import logging
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from ckptfs.adapters.layout import Layout
from ckptfs.mount.vfs.outbox.draft import Frozen, Layer, Origin, Revision
from ckptfs.mount.vfs.outbox.pending_file import Save
from ckptfs.mount.vfs.outbox.ranges import RangeMap
from ckptfs.mount.vfs.outbox.spool import Spool, SpoolFile, is_full, write_at
from ckptfs.store.log import records
from ckptfs.store.log.edits import Edit, Put
from ckptfs.store.log.entries import Content, File
from ckptfs.store.store import Store
from ckptfs.system.durable import sync_directory
from ckptfs.writing.conflicts import Change

log = logging.getLogger(__name__)

_RESERVE = 1 << 20
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class QueuedChange(Change):
    """A change, with the spooled bytes of the file that it puts."""

    save: Save | None = None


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
    def saves(self) -> list[Save]:
        return [change.save for change in self.changes if change.save]


class _Spooled(Struct, array_like=True):
    layers: list[tuple[int, int, str | Content]]  # a spool file's name, or a stored version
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


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


class Journal:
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

    def accept(self, changes: list[QueuedChange], delayed: bool) -> Ticket:
        rows = [(c.edit, c.seen, c.seen_target, _describe(c.save) if c.save else None) for c in changes]
        record = _Accepted(self._sequence + 1, self._address(), self._boot, rows)
        try:
            self._append(record)
        except OSError as error:
            if not is_full(error):
                raise
            self._store.cache.clear()
            with suppress(OSError):
                os.truncate(self._reserve, 0)
            self._append(record)
        self._sequence += 1
        return Ticket(self, self._sequence, changes, delayed)

    def sync(self, tickets: list[Ticket]) -> None:
        """Put these tickets' bytes on the disk. They are all of this journal's that are pending, up to the last."""
        self.restore(tickets)
        tickets = [ticket for ticket in tickets if ticket.sequence > self._synced]
        if tickets:
            for file in spool_files(tickets):
                os.fdatasync(file.fd)
            sync_directory(self.spool.path)
            sync_directory(os.path.dirname(self.spool.path))
            self._append(_Synced(tickets[-1].sequence))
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
        """Forget the records, which are all committed. If the disk refuses, they stay and do no harm."""
        with suppress(OSError), self._lock:
            os.ftruncate(self._fd, 0)
            self._end = 0
        self._fill_reserve()

    def close(self, keep: bool) -> None:
        with self._lock:
            fd, self._fd = self._fd, -1  # a late `sync` must not write to the number's next owner
            self.spool.close(keep)
            with suppress(OSError):
                os.close(fd)

    def recover(self) -> list[Ticket] | None:
        """What a dead daemon left uncommitted. None if it was meant for another store."""
        read = list(self._read())
        accepted = [record for record in read if isinstance(record, _Accepted)]
        identity, address = self._address()
        if any(known != identity if known else at != address for known, at in (r.store for r in accepted)):
            return None
        self._synced = max((record.sequence for record in read if isinstance(record, _Synced)), default=0)
        committed = self._store.log.state.sequence_of(self.writer)
        files: dict[str, SpoolFile] = {}
        saves: dict[bytes, Save] = {}
        tickets = []
        for record in (record for record in accepted if record.sequence > committed):
            try:
                if record.sequence > self._synced and record.boot != self._boot:
                    raise FileNotFoundError
                changes = [self._revive(*row, files, saves) for row in record.changes]
            except FileNotFoundError:
                # Nor may what follows be published: it could be the delete of the save before this one.
                log.error("the last changes before the machine stopped did not reach its disk, and are dropped")
                break
            tickets.append(Ticket(self, record.sequence, changes, delayed=True))
        return tickets

    def _fill_reserve(self) -> None:
        with suppress(OSError):
            if not os.path.exists(self._reserve) or os.path.getsize(self._reserve) < _RESERVE:
                with open(self._reserve, "ab") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE)

    def _address(self) -> tuple[str, str]:
        return self._store.id, f"{self._store.backend.endpoint} {self._store.backend.url}"

    def _append(self, record: _Accepted | _Synced) -> None:
        sealed = records.seal([record])
        data = _LENGTH.pack(len(sealed)) + sealed
        with self._lock:
            self.spool.restore_file(self._path, self._fd)
            write_at(self._fd, self._end, data)  # over what a failed write left, which would hide the later records
            self._end += len(data)

    def _read(self) -> Iterator[_Accepted | _Synced]:
        data = memoryview(os.pread(self._fd, os.fstat(self._fd).st_size, 0))
        position = 0
        with suppress(struct.error):
            while True:
                end = position + _LENGTH.size + _LENGTH.unpack_from(data, position)[0]
                sealed = data[position + _LENGTH.size : end]
                if not records.is_intact(sealed):
                    break
                yield from records.unseal(sealed, list[_Accepted | _Synced])
                position = end
        self._end = position

    def _revive(
        self,
        edit: Edit,
        seen: bytes,
        seen_target: bytes,
        spooled: _Spooled | None,
        files: dict[str, SpoolFile],
        saves: dict[bytes, Save],
    ) -> QueuedChange:
        if spooled is None:
            return QueuedChange(edit, seen, seen_target)
        assert isinstance(edit, Put) and isinstance(edit.entry, File)

        def layer(source: str | Content) -> Layer:
            if isinstance(source, Content):
                return Origin(source, self._store.open(source))
            return files.get(source) or files.setdefault(source, SpoolFile(self.spool, source))

        content = edit.entry.content
        if content.id not in saves:
            data = Frozen(content.size, RangeMap((start, end, layer(source)) for start, end, source in spooled.layers))
            revision = Revision(data, spooled.previous, RangeMap(spooled.changed), spooled.appended)
            saves[content.id] = Save(revision, spooled.layout, content)
        save = saves[content.id]
        return QueuedChange(replace(edit, entry=replace(edit.entry, content=save.content)), seen, seen_target, save)


def spool_files(tickets: list[Ticket]) -> set[SpoolFile]:
    return {file for ticket in tickets for save in ticket.saves for file in save.revision.data.spool_files()}


def _describe(save: Save) -> _Spooled:
    revision = save.revision
    layers: list[tuple[int, int, str | Content]] = [
        (start, end, layer.content if isinstance(layer, Origin) else layer.name)
        for start, end, layer in revision.data.layers
    ]
    return _Spooled(layers, revision.previous, list(revision.changed), revision.appended, save.layout)
