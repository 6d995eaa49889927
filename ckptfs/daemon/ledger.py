"""Which local files have been synced. It outlives the process, and tells a pruned step from a new one."""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from blake3 import blake3

from ckptfs.daemon.scanner import Version
from ckptfs.errors import UsageError
from ckptfs.store.entries import Path, pack_path, unpack_path
from ckptfs.store.store import Store


class Record(NamedTuple):
    version: Version
    origin: bytes = b""  # for a pulled file, what it is a copy of


class Ledger:
    """One for each store, directory, model and direction. It is held by one process at a time."""

    def __init__(self, store: Store, directory: str, base: Path, direction: str) -> None:
        folder = os.path.join(store.cache_dir, "sync")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self.key = key = blake3(ascii((store.id, directory, base, direction)).encode()).hexdigest(16)
        self._lock = os.open(os.path.join(folder, f"{key}.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise UsageError(f"another `ckptfs sync` is already at work on {directory}: stop it first") from None
        place = os.path.join(folder, f"{key}.db")
        try:
            self._database = sqlite3.connect(place)
            self._database.execute("pragma synchronous = normal")
            self._database.execute("create table if not exists files (path blob primary key, record blob)")
            rows = self._database.execute("select path, record from files")
            decode = msgspec.msgpack.Decoder(Record).decode
            self.records = {unpack_path(path): decode(record) for path, record in rows}
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise UsageError(f"cannot use {place} ({error}): delete it, or choose another --cache-dir") from error
        self._by_inode = {record.version.inode: path for path, record in self.records.items()}

    def earlier_name(self, version: Version) -> Path | None:
        """The path at which this very file was last synced."""
        path = self._by_inode.get(version.inode)
        record = self.records.get(path or ())
        return path if record and record.version[:3] == version[:3] else None

    def write(self, records: Mapping[Path, Record], forget: Iterable[Path] = ()) -> None:
        dropped = {path: self.records.pop(path) for path in {*forget, *records} if path in self.records}
        for path, record in dropped.items():
            if self._by_inode.get(record.version.inode) == path:
                del self._by_inode[record.version.inode]
        self.records.update(records)
        self._by_inode.update((record.version.inode, path) for path, record in records.items())
        try:
            with self._database as database:
                database.executemany("delete from files where path = ?", ([pack_path(path)] for path in dropped))
                rows = ((pack_path(path), msgspec.msgpack.encode(record)) for path, record in records.items())
                database.executemany("insert or replace into files values (?, ?)", rows)
        except sqlite3.Error as error:
            raise OSError(f"cannot record in the cache what was synced: {error}") from error

    def close(self) -> None:
        self._database.close()
        os.close(self._lock)
