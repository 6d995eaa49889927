"""One batch of local files on its way into one commit."""

import logging
import os
import shutil
import stat
import time
from collections.abc import Iterable

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BytesSource
from ckptfs.daemon.local_files import LocalFile, LocalLog, NotReady, is_log, is_pointer
from ckptfs.daemon.push import comparing
from ckptfs.daemon.push.backlog import Backlog
from ckptfs.daemon.push.local_steps import local_entry
from ckptfs.daemon.push.losses import is_damaged
from ckptfs.daemon.scanner import FileStatus, Scanner
from ckptfs.store.log.edits import Edit, Move, Put, Remove
from ckptfs.store.log.entries import Directory, File, Path, Symlink, find, pack_path
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import Change, is_pinned, move_problem, resolve
from ckptfs.writing.saver import NewFile, Saver
from ckptfs.writing.transaction import Transaction

log = logging.getLogger(__name__)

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
        if any(backlog.pending[path].overwritten for path in self.planned):
            self._copy_aside(store.cache_dir)

    @property
    def bytes_read(self) -> int:
        return min(self.size, sum(file.bytes_read for file in self._open))

    def run(self, saver: Saver) -> None:
        saver.save(self._files, self._rename_and_link)

    def _add(self, path: Path, version: FileStatus, before: FileStatus | None) -> None:
        place, grows = self._scanner.place(path), is_log(path[-1])
        file = LocalLog(place, path) if grows else LocalFile(place, path, version)
        if not grows and file.has_writer():
            raise NotReady(path)
        source: Source = file
        if file.size <= _SMALL and (len(self._files) < _MAX_SMALL or is_pointer(path[-1])):
            source = BytesSource(file.read(0, file.size))
            file.confirm()
        else:
            self._open.append(file)
        self.versions[path] = now = file.version
        growing = grows and before is not None and before.inode == now.inode and before.size < now.size
        self._files[path] = NewFile(source, stat.S_IMODE(now.mode), now.mtime_ns, growing=growing)

    def _copy_aside(self, folder: str) -> None:
        """Send copies of files that would not last until their commit. Their writer waits while they are made."""
        files = [file for file in self._open if not isinstance(file, LocalLog)]
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            if shutil.disk_usage(folder).free < 2 * sum(file.size for file in files):  # the job may save to this disk
                raise OSError("that takes twice its size of free room")
            for file in files:
                if file.hold_off_writers() is False:
                    raise NotReady(file.path)
            for file in files:
                file.copy_to(folder)
        except NotReady:
            raise
        except OSError as error:
            name = self._scanner.place(next(iter(self.planned)))
            log.warning("%s is overwritten faster than it is sent, and cannot be copied to %s: %s", name, folder, error)
        finally:
            for file in files:
                file.admit_writers()

    def _rename_and_link(self, transaction: Transaction) -> None:
        """Add the changes that need no upload, after checking that the uploaded files have not changed."""
        for file in self._open:
            file.confirm()
        now = time.time_ns()

        def add(edit: Edit) -> None:
            if resolved := resolve(transaction.own_root, Change(edit), delayed=False):
                transaction.add_own(resolved)

        for path, earlier in self._renamed.items():
            root, entry = transaction.own_root, find(transaction.state.root, earlier)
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
        remove_emptied(transaction, self.moved, self._scanner)


def _earlier_name(store: Store, backlog: Backlog, path: Path) -> Path | None:
    """The path at which the store has this very file."""
    version = backlog.pending[path].version
    for earlier in backlog.ledger.earlier_names(version):
        entry = find(store.log.state.root, earlier)
        if (
            earlier != path
            and version.matches(entry)
            and not is_damaged(store, entry)
            and (version.has_distinct_time or comparing.is_same(store, backlog, path, entry))  # inodes are used again
        ):
            return earlier
    return None


def remove_emptied(transaction: Transaction, removed: Iterable[Path], scanner: Scanner) -> None:
    """Remove the directories above `removed` that are empty now, and that are gone from the local disk too."""
    above = {path[:end] for path in removed for end in range(len(scanner.base) + 1, len(path))}
    for path in sorted(above, key=len, reverse=True):
        entry = find(transaction.own_root, path)
        if isinstance(entry, Directory) and not entry.children and not os.path.lexists(scanner.place(path)):
            transaction.add_own(Remove(pack_path(path), time.time_ns()))
