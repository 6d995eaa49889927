"""What a local directory holds, by `stat` alone, and what changed since the last look."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ckptfs.catalog.file_names import is_temporary
from ckptfs.store.log.entries import Entry, File, Path, Symlink


class FileStatus(NamedTuple):
    """The fields of `stat` that tell one version of a local file from another."""

    size: int
    mtime_ns: int
    inode: int
    ctime_ns: int
    mode: int

    @staticmethod
    def of(status: os.stat_result) -> "FileStatus":
        if stat.S_ISDIR(status.st_mode):
            return _DIRECTORY
        return FileStatus(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, status.st_mode)

    @property
    def stamp(self) -> tuple[int, int]:
        """The size and the mtime, which survive a rename, a chmod and a copy."""
        return self.size, self.mtime_ns

    @property
    def has_distinct_time(self) -> bool:
        """Whether its stamp tells it from other files: tar and download tools give many the same whole second."""
        return bool(self.mtime_ns % 10**9)

    def matches(self, entry: Entry | None) -> bool:
        if isinstance(entry, File):
            return stat.S_ISREG(self.mode) and self.stamp == (entry.content.size, entry.mtime_ns)
        return (
            isinstance(entry, Symlink) and stat.S_ISLNK(self.mode) and self.stamp == (len(entry.target), entry.mtime_ns)
        )


_DIRECTORY = FileStatus(0, 0, 0, 0, stat.S_IFDIR)
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


class Scanner:
    """Keeps the listing of a local directory, without following links. Paths are the store's: `base` is `directory`."""

    def __init__(self, directory: str, base: Path) -> None:
        self.directory, self.base = directory, base
        self.problems: dict[Path, str] = {}  # directories that cannot be listed, and so keep their last listing
        self._listings: dict[Path, dict[str, FileStatus]] = {}

    def place(self, path: Path) -> str:
        return os.path.join(self.directory, *path[len(self.base) :])

    def version(self, path: Path) -> FileStatus | None:
        """Return the status of a file or a link, as it was last seen."""
        version = self._listings.get(path[:-1], {}).get(path[-1])
        return None if version is _DIRECTORY else version

    def has_directory(self, path: Path) -> bool:
        return path in self._listings

    def holds_temporary(self, path: Path) -> bool:
        listing = self._listings.get(path, {})
        below = ((*path, name) for name, version in listing.items() if version is _DIRECTORY)
        return any(map(is_temporary, listing)) or any(map(self.holds_temporary, below))

    def look(self, path: Path) -> list[Path]:
        """Scan `path` and all below it again.

        Return the paths that were added, changed or removed, temporary ones too.
        """
        while len(path) > len(self.base) and path[:-1] not in self._listings:
            path = path[:-1]
        if len(path) <= len(self.base):
            return list(self._list(self.base))
        try:
            version: FileStatus | None = FileStatus.of(os.lstat(self.place(path)))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                return self.look(path[:-1])
            version = None
        changes, below = list(self._set(path, version)), version is _DIRECTORY and not is_temporary(path[-1])
        return changes + list(self._list(path)) if below else changes

    def _list(self, top: Path) -> Iterator[Path]:
        waiting = [top]
        while waiting:
            path = waiting.pop()
            try:
                found = _read_directory(self.place(path))
                self.problems.pop(path, None)
            except OSError as error:
                self.problems[path] = f"cannot be listed: {error.strerror}"
                continue
            known = self._listings.setdefault(path, {})
            if found != known:
                for name in known.keys() | found.keys():
                    yield from self._set((*path, name), found.get(name))
            waiting += [(*path, name) for name, each in found.items() if each is _DIRECTORY and not is_temporary(name)]

    def _set(self, path: Path, version: FileStatus | None) -> Iterator[Path]:
        listing = self._listings[path[:-1]]
        version = version if version and stat.S_IFMT(version.mode) in _KINDS else None
        before = listing.get(path[-1])
        if before == version:
            return
        if version:
            listing[path[-1]] = version
        else:
            del listing[path[-1]]
        dropped = [path] if before is _DIRECTORY else []
        for directory in dropped:
            self.problems.pop(directory, None)
            for name, each in self._listings.pop(directory, {}).items():
                if each is _DIRECTORY:
                    dropped.append((*directory, name))
                else:
                    yield (*directory, name)
        yield path


def _read_directory(place: str) -> dict[str, FileStatus]:
    try:
        fd = os.open(place, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    try:
        for name in os.listdir(fd):
            try:
                found[name] = FileStatus.of(os.lstat(name, dir_fd=fd))
            except FileNotFoundError:
                continue
    finally:
        os.close(fd)
    return found
