"""The record on disk of which local files have been synced. It tells a step that was pruned from a new one."""

import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from blake3 import blake3

from ckptfs.daemon.scanner import FileStatus
from ckptfs.daemon.sightings import Sighting, in_doubt
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.store.log.entries import Path, pack_path, unpack_path
from ckptfs.store.store import Store

log = logging.getLogger(__name__)

# In this mode the first transaction takes a lock that lasts until the close.
_SET_UP = """
    pragma locking_mode = exclusive;
    pragma synchronous = normal;
    begin exclusive;
    create table if not exists synced (path blob primary key, inode text, record blob) without rowid;
    commit;
"""


class SyncedFile(NamedTuple):
    """A local file as it was when it was synced."""

    version: FileStatus
    origin: bytes = b""  # for a pulled file, what it is a copy of
    sighting: Sighting | None = None  # the ledger fills it in; the first release wrote none
    doubted: bool = False  # the store may have lost this version


_decode = msgspec.msgpack.Decoder(SyncedFile).decode


class Ledger:
    """The synced files of one store, directory, model and direction. One process at a time may hold it.

    The records are in memory, so a sync goes on while the cache's disk fails. `save` brings the file up to date again.
    """

    def __init__(self, store: Store, directory: str, base: Path, direction: str) -> None:
        self.key = blake3(ascii((store.id, directory, base, direction)).encode()).hexdigest(16)
        self.problem = ""  # why the file is behind
        self._place = os.path.join(store.cache_dir, "sync", f"{self.key}.db")
        self._records: dict[Path, SyncedFile] = {}
        self._by_inode: dict[int, tuple[Path, ...]] = defaultdict(tuple)
        self._unsaved: set[Path] = set()
        self._log, self._state = store.log, store.log.state  # as of the last `review`
        self._replay: object = None
        try:
            self._database, self._identity = self._open()
            for path, record in self._database.execute("select path, record from synced"):
                self._set(unpack_path(path), _decode(record))
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                raise UsageError(f"another `ckptfs sync` is already at work on {directory}: stop it first") from None
            raise CkptfsError(f"cannot use {self._place} ({error}): free room, or use another --cache-dir") from error
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise UsageError(f"cannot use {self._place} ({error}): delete it, or choose another --cache-dir") from error

    def get(self, path: Path) -> SyncedFile | None:
        return self._records.get(path)

    def records(self) -> dict[Path, SyncedFile]:
        return dict(self._records)

    def earlier_names(self, version: FileStatus) -> list[Path]:
        """Return the paths under which a file of this inode, size and mtime was synced."""
        paths = self._by_inode.get(version.inode, ())
        return [path for path in paths if self._records[path].version.stamp == version.stamp]

    def review(self) -> bool:
        """Mark the records that may rest on a lost commit. Return False if the log has only grown since last time."""
        replay, state = self._log.replay, self._log.state
        if replay is self._replay and state.repaired == self._state.repaired:
            self._state = state
            return False
        doubts = in_doubt(self._log, {record.sighting for record in self._records.values() if record.sighting})
        marked = {}
        for path, record in self._records.items():
            if not record.sighting:  # a store that had a file has a commit which is newer than the file
                is_doubted = bool(state.repaired or replay.breaks) or record.version.mtime_ns > state.time * 1e9
                marked[path] = record._replace(doubted=is_doubted)
            elif record.sighting in doubts:
                marked[path] = record._replace(doubted=True)
        self._replay, self._state = replay, state
        self.write(marked)
        return True

    def write(self, records: Mapping[Path, SyncedFile], forget: Iterable[Path] = (), sent: bool = False) -> None:
        """Record files as synced by now. With `sent`, they were committed since the last `review`."""
        now = self._log.state
        sighting = Sighting(now.number, now.digest, self._state.number if sent else 0, self._state.repaired)
        for path, record in (dict.fromkeys(forget) | dict(records)).items():
            self._set(path, record and record._replace(sighting=sighting))
            self._unsaved.add(path)
        self.save()

    def save(self) -> None:
        """Write the unsaved records, or all if the file was deleted. A failure is logged, and left in `problem`."""
        try:
            if _identity_of(self._place) != self._identity:
                self._database.close()
                self._identity = None, None
                self._database, self._identity = self._open()
                self._unsaved.update(self._records)
            if self._unsaved:
                self._write_unsaved()
        except (OSError, sqlite3.Error) as error:
            if not self.problem:
                log.warning("cannot record in %s what was synced (%s); trying again", self._place, error)
            self.problem = str(error)
        else:
            if self.problem:
                log.info("what was synced is recorded again")
            self.problem = ""

    def close(self) -> None:
        self._database.close()

    def _open(self) -> tuple[sqlite3.Connection, object]:
        folder = os.path.dirname(self._place)
        for each in os.path.dirname(folder), folder:
            os.makedirs(each, mode=0o700, exist_ok=True)
        database = sqlite3.connect(self._place, timeout=0)
        try:
            database.executescript(_SET_UP)
        except sqlite3.Error:
            database.close()
            raise
        return database, _identity_of(self._place)

    def _set(self, path: Path, record: SyncedFile | None) -> None:
        if before := self._records.pop(path, None):
            inode = before.version.inode
            if others := tuple(each for each in self._by_inode.pop(inode) if each != path):
                self._by_inode[inode] = others
        if record:
            self._records[path] = record
            self._by_inode[record.version.inode] += (path,)

    def _write_unsaved(self) -> None:
        kept = ((path, record) for path in self._unsaved if (record := self._records.get(path)))
        # An inode may need all 64 bits, and SQLite's integers have a sign.
        rows = ((pack_path(path), str(it.version.inode), msgspec.msgpack.encode(it)) for path, it in kept)
        with self._database as database:
            database.executemany("delete from synced where path = ?", ([pack_path(path)] for path in self._unsaved))
            database.executemany("insert into synced values (?, ?, ?)", rows)
        self._unsaved.clear()


def _identity_of(place: str) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = os.stat(place)
        return status.st_dev, status.st_ino
    return None
