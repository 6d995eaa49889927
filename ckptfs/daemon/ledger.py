"""Which local files have been synced. It outlives the process, and tells a pruned step from a new one."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from blake3 import blake3

from ckptfs.daemon.scanner import Version
from ckptfs.errors import UsageError
from ckptfs.store.entries import Path, pack_path, unpack_path
from ckptfs.store.store import Store

# In this mode the first transaction takes a lock that lasts until the close.
_SET_UP = """
    pragma locking_mode = exclusive;
    pragma synchronous = normal;
    begin exclusive;
    create table if not exists synced (path blob primary key, inode text, record blob) without rowid;
    create index if not exists inodes on synced (inode);
    commit;
"""


class Record(NamedTuple):
    version: Version
    origin: bytes = b""  # for a pulled file, what it is a copy of


_decode = msgspec.msgpack.Decoder(Record).decode


class Ledger:
    """One for each store, directory, model and direction. It is held by one process at a time."""

    def __init__(self, store: Store, directory: str, base: Path, direction: str) -> None:
        folder = os.path.join(store.cache_dir, "sync")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self.key = blake3(ascii((store.id, directory, base, direction)).encode()).hexdigest(16)
        self._place = os.path.join(folder, f"{self.key}.db")
        try:
            self._database = sqlite3.connect(self._place, timeout=0)
            self._database.executescript(_SET_UP)
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise UsageError(f"another `ckptfs sync` is already at work on {directory}: stop it first") from None
            raise self._unusable(error) from error

    def get(self, path: Path) -> Record | None:
        return next((record for _, record in self._select("where path = ?", pack_path(path))), None)

    def paths(self) -> Iterator[Path]:
        return (unpack_path(path) for path, _ in self._select(""))

    def earlier_names(self, version: Version) -> list[Path]:
        """Where a file of this inode, size and time was synced."""
        found = self._select("where inode = ?", str(version.inode))
        return [unpack_path(path) for path, record in found if record.version.stamp == version.stamp]

    def write(self, records: Mapping[Path, Record], forget: Iterable[Path] = ()) -> None:
        # An inode may need all 64 bits, and SQLite's integers have a sign.
        rows = ((pack_path(path), str(it.version.inode), msgspec.msgpack.encode(it)) for path, it in records.items())
        try:
            with self._database as database:
                database.executemany("delete from synced where path = ?", ([pack_path(path)] for path in forget))
                database.executemany("insert or replace into synced values (?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise OSError(f"cannot record in the cache what was synced: {error}") from error

    def close(self) -> None:
        self._database.close()

    def _select(self, condition: str, *values: object) -> Iterator[tuple[bytes, Record]]:
        try:
            for path, record in self._database.execute(f"select path, record from synced {condition}", values):
                yield path, _decode(record)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> UsageError:
        return UsageError(f"cannot use {self._place} ({error}): delete it, or choose another --cache-dir")
