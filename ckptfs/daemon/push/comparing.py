"""Comparing a local file with the stored one: which is older, and whether they differ."""

import stat
from contextlib import closing

from ckptfs.adapters.sources import Slice, blocks
from ckptfs.catalog.members import follow
from ckptfs.daemon.local_files import LocalFile
from ckptfs.daemon.push.backlog import Backlog
from ckptfs.daemon.push.local_steps import local_entry
from ckptfs.store.log.entries import Entry, File, Path, Piece, Symlink
from ckptfs.store.log.records import digest_of
from ckptfs.store.store import Store


def seconds_behind(backlog: Backlog, path: Path, entry: Entry | None) -> float:
    """By how much a pending file is older than what another machine stored at its path, or 0."""
    behind = entry.mtime_ns - backlog.pending[path].version.mtime_ns if isinstance(entry, File | Symlink) else 0
    if behind <= 0 or ((record := backlog.ledger.get(path)) and record.version.matches(entry)):
        return 0
    return behind / 1e9


def is_same(store: Store, backlog: Backlog, path: Path, entry: Entry | None) -> bool:
    """Compare a local file with the hashes of the stored chunks, without fetching them. Raises NotReady."""
    scanner, version = backlog.scanner, backlog.pending[path].version
    if stat.S_ISLNK(version.mode):
        link = local_entry(scanner, path, version)
        return isinstance(entry, Symlink) and isinstance(link, Symlink) and link.target == entry.target
    if isinstance(entry, Symlink):  # a pull brings the file that a link leads to
        entry = follow(store.log.state.root, path)
    if not isinstance(entry, File) or entry.content.size != version.size:
        return False
    listed = store.pieces(entry.content)
    with closing(LocalFile(scanner.place(path), path, version)) as file:
        return all(_holds(file, start, piece) for start, piece in zip(listed.starts, listed.pieces, strict=False))


def _holds(file: LocalFile, start: int, piece: Piece) -> bool:
    if piece.digest:
        return digest_of(file.read(start, piece.size)) == piece.digest
    if piece.literal:
        return file.read(start, piece.size) == piece.literal
    return all(block == bytes(len(block)) for block in blocks(Slice(file, start, piece.size)))
