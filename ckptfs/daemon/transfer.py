"""One batch of local files on its way into one commit."""

import os
import stat
import time
from collections.abc import Iterable

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BytesSource
from ckptfs.daemon import comparing
from ckptfs.daemon.backlog import Backlog
from ckptfs.daemon.local_files import LocalFile, LocalLog, NotReady, is_log, is_pointer
from ckptfs.daemon.local_tree import local_entry
from ckptfs.daemon.scanner import Scanner, Version
from ckptfs.store.edits import Edit, Move, Put, Remove, apply
from ckptfs.store.entries import Directory, File, Path, Symlink, find, pack_path
from ckptfs.store.state import State
from ckptfs.store.store import Store
from ckptfs.tree.conflicts import Change, is_pinned, move_problem, resolve
from ckptfs.tree.saver import NewFile, Saver

_SMALL = 64 << 10  # such files are read at once, so that rewriting a pointer cannot spoil its step's long upload
_MAX_SMALL = 500


class Transfer:
    """Opens every file first: a step that is deleted from then on is still stored whole. Raises NotReady."""

    def __init__(self, store: Store, backlog: Backlog, paths: Iterable[Path]) -> None:
        self._scanner, stored = backlog.scanner, store.log.state.root
        self.planned = {path: backlog.pending[path].version for path in paths}
        self.versions = dict(self.planned)
        self.size = sum(version.size for version in self.planned.values())
        self.moved: set[Path] = set()  # the old names of renamed files
        self._files: dict[Path, NewFile] = {}
        self._links: dict[Path, File | Symlink] = {}
        self._renamed: dict[Path, Path] = {}
        self._open: list[LocalFile] = []
        for path, version in self.planned.items():
            if earlier := _earlier_name(store, backlog, path):
                self._renamed[path] = earlier
                if not self._scanner.version(earlier) and not self._scanner.has_directory(earlier):
                    self.moved.add(earlier)
            elif stat.S_ISLNK(version.mode):
                self._links[path] = local_entry(self._scanner, path, version)
            else:
                record, entry = backlog.ledger.get(path), find(stored, path)
                ours = record.version if record and record.version.matches(entry) else None
                self._add(path, version, None if is_pinned(entry) else ours)

    @property
    def bytes_read(self) -> int:
        return min(self.size, sum(file.bytes_read for file in self._open))

    def run(self, saver: Saver) -> None:
        saver.save(self._files, self._edits)

    def _add(self, path: Path, version: Version, before: Version | None) -> None:
        place, log = self._scanner.place(path), is_log(path[-1])
        file = LocalLog(place, path) if log else LocalFile(place, path, version)
        if not log and file.has_writer():
            raise NotReady(path)
        source: Source = file
        if file.size <= _SMALL and (len(self._files) < _MAX_SMALL or is_pointer(path[-1])):
            source = BytesSource(file.read(0, file.size))
            file.confirm()
        else:
            self._open.append(file)
        self.versions[path] = now = file.version
        growing = log and before is not None and before.inode == now.inode and before.size < now.size
        self._files[path] = NewFile(source, stat.S_IMODE(now.mode), now.mtime_ns, growing=growing)

    def _edits(self, state: State) -> list[Edit]:
        for file in self._open:
            file.confirm()
        edits: list[Edit] = []
        root, now = state.root, time.time_ns()

        def add(edit: Edit) -> None:
            nonlocal root
            if resolved := resolve(root, Change(edit), delayed=False):
                edits.append(resolved)
                root = apply(root, resolved)

        for path, earlier in self._renamed.items():
            entry = find(state.root, earlier)
            if not isinstance(entry, File | Symlink) or not self.planned[path].matches(entry):
                raise NotReady(path)
            movable = earlier in self.moved and find(root, earlier) is entry and not is_pinned(entry)
            if movable and not move_problem(entry, find(root, path)):
                add(Move(pack_path(earlier), now, pack_path(path)))
            else:
                copy = File(entry.content, entry.mode, entry.mtime_ns) if isinstance(entry, File) else entry
                add(Put(pack_path(path), now, copy))
        for path, link in self._links.items():
            add(Put(pack_path(path), now, link))
        return edits + emptied(root, self.moved, self._scanner)


def _earlier_name(store: Store, backlog: Backlog, path: Path) -> Path | None:
    """The path at which the store has this very file."""
    version = backlog.pending[path].version
    # Inodes are used again, and tar and download tools give the same whole second to shards of the same size.
    is_distinct = version.mtime_ns % 10**9
    for earlier in backlog.ledger.earlier_names(version):
        entry = find(store.log.state.root, earlier)
        if (
            earlier != path
            and version.matches(entry)
            and (is_distinct or comparing.is_same(store, backlog, path, entry))
        ):
            return earlier
    return None


def emptied(root: Directory, removed: Iterable[Path], scanner: Scanner) -> list[Edit]:
    """Removes the directories above `removed` that hold nothing now, and that are gone here too."""
    edits: list[Edit] = []
    above = {path[:end] for path in removed for end in range(len(scanner.base) + 1, len(path))}
    for path in sorted(above, key=len, reverse=True):
        entry = find(root, path)
        if isinstance(entry, Directory) and not entry.children and not os.path.lexists(scanner.place(path)):
            edits.append(Remove(pack_path(path), time.time_ns()))
            root = apply(root, edits[-1])
    return edits
