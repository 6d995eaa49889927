"""Putting a step's files into a local directory together. Only what an earlier pull wrote is ever replaced."""

import ctypes
import errno
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckptfs.adapters.sources import blocks
from ckptfs.catalog.file_names import is_shard_index
from ckptfs.daemon.ledger import Ledger, SyncedFile
from ckptfs.daemon.scanner import FileStatus
from ckptfs.errors import CkptfsError
from ckptfs.operations.copying.tree_writer import OutputFile, check_names, write_tree
from ckptfs.store.log.entries import Path
from ckptfs.system import durable

_MARKERS = (".index", ".metadata", ".weights.json")
_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LocalChange(CkptfsError):
    """A file that was written or changed locally is in the way of a pull."""


@dataclass(frozen=True)
class WantedFile:
    """A file that the local directory should have."""

    copy: OutputFile
    origin: bytes  # equal only for equal bytes


class Placer:
    """Writes files to a staging directory, then renames them into place."""

    def __init__(self, directory: str, ledger: Ledger) -> None:
        self.directory, self.ledger = directory, ledger
        self._staging = os.path.join(directory, f".ckptfs-{ledger.key[:16]}.tmp")
        # The new files; and while a directory is replaced by two renames, the old one and a link to its place.
        self._new, self._old, self._place = (os.path.join(self._staging, name) for name in ("new", "old", "place"))
        self._clear_staging()  # what a killed pull left

    def place(self, files: Mapping[Path, WantedFile], whole: Path, advance: Callable[[int], None]) -> bool:
        """Put the files in place, and return whether any had to be written. `whole` is the step's directory, if any."""
        check_names({path: file.copy for path, file in files.items()})
        needed = {path: file for path, file in files.items() if self._is_needed(path, file)}
        if not needed and not self._surplus(files, whole):
            return False
        self._clear_staging()
        try:
            os.mkdir(self._staging, 0o700)
            os.mkdir(self._new)
            write_tree(self._new, {path: file.copy for path, file in needed.items()}, advance=advance)
            for path, file in needed.items():  # again, since the copy may have taken long
                self._is_needed(path, file)
            staged = {path: FileStatus.of(os.lstat(os.path.join(self._new, *path))) for path in needed}
            surplus = self._surplus(files, whole)
            if whole and os.path.lexists(os.path.join(self.directory, *whole)):
                self._replace(whole, {*needed, *surplus})
            else:
                for path in [whole] if whole else sorted(needed, key=_is_marker):
                    durable.make_directories(os.path.join(self.directory, *path[:-1]))
                    durable.rename(os.path.join(self._new, *path), os.path.join(self.directory, *path))
            self.ledger.write({path: SyncedFile(staged[path], file.origin) for path, file in needed.items()}, surplus)
        finally:
            self._clear_staging()
        return True

    def _replace(self, whole: Path, outdated: set[Path]) -> None:
        """Swap a step's directory for the staged one, after adding its other files, such as the user's own."""
        final, new = os.path.join(self.directory, *whole), os.path.join(self._new, *whole)
        os.makedirs(new, exist_ok=True)
        _add_missing(final, new, whole, outdated)
        if _exchange(new, final):
            os.rename(new, self._old)
        else:
            os.symlink(os.path.join(*whole), self._place)
            durable.sync_directory(self._staging)
            os.rename(final, self._old)
            os.rename(new, final)
        _add_missing(self._old, final, whole, outdated)  # what the user wrote meanwhile
        durable.sync_directory(os.path.dirname(final))

    def _clear_staging(self) -> None:
        """Remove the staging directory. If a pull was killed between its two renames, first put the old step back."""
        if os.path.islink(self._place) and os.path.isdir(self._old):
            final = os.path.join(self.directory, os.readlink(self._place))
            if not os.path.lexists(final):
                durable.make_directories(os.path.dirname(final))
                durable.rename(self._old, final)
            os.unlink(self._place)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _is_needed(self, path: Path, file: WantedFile) -> bool:
        version, record = self._version(path), self.ledger.get(path)
        if version is None:
            return True
        is_alike = stat.S_ISREG(version.mode) and version.stamp == (file.copy.size, file.copy.mtime_ns)
        if record and self._is_ours(path):
            if record.origin != file.origin and not is_alike and self._may_be_last_copy(path, file.copy.mtime_ns):
                place = os.path.join(self.directory, *path)
                raise LocalChange(f"{place} is newer than the store's, which has lost saves; sync it or move it away")
            return record.origin != file.origin
        if is_alike and (version.has_distinct_time or self._holds(path, file.copy)):
            self.ledger.write({path: SyncedFile(version, file.origin)})
            return False
        raise LocalChange(f"{os.path.join(self.directory, *path)} was written or changed here; move it away")

    def _holds(self, path: Path, copy: OutputFile) -> bool:
        with open(os.path.join(self.directory, *path), "rb") as file:
            return all(file.read(len(block)) == block for block in blocks(copy.open()))

    def _surplus(self, files: Mapping[Path, WantedFile], whole: Path) -> list[Path]:
        """Return the files that an earlier pull of this step wrote, and that the step no longer has."""
        found = os.walk(os.path.join(self.directory, *whole)) if whole else ()
        inside = (
            (*os.path.relpath(folder, self.directory).split("/"), name) for folder, _, names in found for name in names
        )
        saved = max((file.copy.mtime_ns for file in files.values()), default=0)
        extra = (path for path in inside if path not in files and self._is_ours(path))
        return [path for path in extra if not self._may_be_last_copy(path, saved)]

    def _may_be_last_copy(self, path: Path, stored_ns: int) -> bool:
        """Whether the store may have lost a pulled file, and has nothing newer than it to put in its place."""
        record = self.ledger.get(path)
        return bool(record and record.doubted and record.version.mtime_ns >= stored_ns)

    def _is_ours(self, path: Path) -> bool:
        record = self.ledger.get(path)
        version = record and self._version(path)
        return bool(record and version and stat.S_ISREG(version.mode) and version.stamp == record.version.stamp)

    def _version(self, path: Path) -> FileStatus | None:
        """Return the status of a local file. Raise LocalChange if one of its parents is a link or a file."""
        with suppress(FileNotFoundError):
            for end in range(1, len(path)):
                if not stat.S_ISDIR(os.lstat(place := os.path.join(self.directory, *path[:end])).st_mode):
                    raise LocalChange(f"{place} is a link or a file, where a directory is needed; move it away")
            return FileStatus.of(os.lstat(os.path.join(self.directory, *path)))
        return None


def _is_marker(path: Path) -> bool:
    return path[-1].endswith(_MARKERS) or is_shard_index(path[-1])


def _add_missing(source: str, target: str, path: Path, left_out: set[Path]) -> None:
    """Hard-link or copy into `target` the files that only `source` has. Both are versions of the directory `path`."""
    for entry in list(os.scandir(source)):
        below, place = (*path, entry.name), os.path.join(target, entry.name)
        if entry.is_dir(follow_symlinks=False):
            os.makedirs(place, exist_ok=True)
            _add_missing(entry.path, place, below, left_out)
        elif below not in left_out and not os.path.lexists(place):
            try:
                os.link(entry.path, place, follow_symlinks=False)
            except OSError:  # another user's file, or a filesystem without hard links
                shutil.copy2(entry.path, place, follow_symlinks=False)
    shutil.copymode(source, target)
    durable.sync_directory(target)


def _exchange(one: str, other: str) -> bool:
    """Swap two names in one step. False where the filesystem cannot, as NFS."""
    if not hasattr(_LIBC, "renameat2"):
        return False
    if _LIBC.renameat2(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), other)
