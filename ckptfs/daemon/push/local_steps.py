"""The local directory as a tree of runs/, so that models/'s own rules say what its steps are and which are complete."""

import functools
import os
import secrets
import stat
from weakref import WeakKeyDictionary

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout, Source
from ckptfs.adapters.versions import PARSER_VERSION
from ckptfs.catalog import scanning
from ckptfs.catalog.lookup import directory_at
from ckptfs.catalog.nodes import Contents
from ckptfs.catalog.scanning import Listing, Scan
from ckptfs.catalog.step import Reader, Step
from ckptfs.catalog.timeline import Timeline
from ckptfs.daemon.local_files import LocalFile, NotReady
from ckptfs.daemon.scanner import FileStatus, Scanner
from ckptfs.store.log.entries import Content, Directory, File, Path, Symlink


class LocalContent(Content, frozen=True, gc=False, kw_only=True):
    """Stands for a local file in a tree of runs/."""

    path: Path
    version: FileStatus


def local_entry(scanner: Scanner, path: Path, version: FileStatus, format: str = "") -> File | Symlink:
    if stat.S_ISLNK(version.mode):
        try:
            return Symlink(os.fsencode(os.readlink(scanner.place(path))), version.mtime_ns)
        except OSError as error:
            raise NotReady.of(path, error) from error
    content = LocalContent(
        secrets.token_bytes(12), version.size, format, parser=PARSER_VERSION, path=path, version=version
    )
    return File(content, stat.S_IMODE(version.mode), version.mtime_ns)


class MixedContents:
    """The contents of local and of stored files. Raises NotReady for a local one that has changed."""

    def __init__(self, scanner: Scanner, stored: Contents) -> None:
        self._scanner, self._stored = scanner, stored
        self.step_patterns, self.command = stored.step_patterns, stored.command
        self.lost_commits = stored.lost_commits
        self._inspect = functools.lru_cache(8)(lambda content: registry.inspect(self.open(content)))

    def open(self, content: Content) -> Source:
        if isinstance(content, LocalContent):
            return LocalFile(self._scanner.place(content.path), content.path, content.version)
        return self._stored.open(content)

    def layout(self, content: Content) -> Layout:
        return self._inspect(content) if isinstance(content, LocalContent) else self._stored.layout(content)

    def is_damaged(self, content: Content) -> bool:
        return not isinstance(content, LocalContent) and self._stored.is_damaged(content)


class StepFinder:
    """Finds the steps at a path of runs/, in time that does not grow with the rest of the tree."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._top = scanning.scan(Directory())
        self._owners: WeakKeyDictionary[Scan, dict[str, Listing]] = WeakKeyDictionary()

    def use(self, runs: Directory) -> None:
        self._top = scanning.scan(runs, self._top, self._reader.contents.step_patterns())

    def owner(self, path: Path) -> Listing | None:
        """The step that `path` is a file of."""
        scan: Scan | None = self._top
        for name in path:
            if scan is None:
                break
            if scan.steps:
                if scan not in self._owners:
                    self._owners[scan] = {own: each for each in scan.steps.values() for own, _ in each.entries}
                if found := self._owners[scan].get(name):
                    return found
            scan = scan.below.get(name)
        return None

    def listings(self, directory: Path) -> list[Listing]:
        return list(self.timeline(directory).scan.steps.values())

    def timeline(self, directory: Path) -> Timeline:
        scan = directory_at(self._top, directory) or Scan(Directory())
        return Timeline(self._reader, self._top.directory, "/".join(directory), scan)

    def step(self, listing: Listing) -> Step:
        return Step(self._reader, self._top.directory, "/".join(listing.directory), listing)
