"""Puts the files of a step into a local directory together, over nothing but what an earlier pull wrote."""

import os
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckptfs.daemon.ledger import Ledger, Record
from ckptfs.daemon.scanner import Version
from ckptfs.errors import CkptfsError
from ckptfs.store.entries import Path
from ckptfs.tree.local_copy import Copy, check_names, temporary_name, write_tree
from ckptfs.tree.steps import is_shard_index

_MARKERS = (".index", ".metadata", ".weights.json")


class LocalChange(CkptfsError):
    """Something that no pull wrote is in the way."""


@dataclass(frozen=True)
class Wanted:
    copy: Copy
    origin: bytes  # equal only for equal bytes


class Placer:
    def __init__(self, directory: str, ledger: Ledger) -> None:
        self.directory, self.ledger = directory, ledger
        self._staging = os.path.join(directory, f".ckptfs-{ledger.key[:16]}.tmp")
        shutil.rmtree(self._staging, ignore_errors=True)  # what a killed pull left

    def place(self, files: Mapping[Path, Wanted], whole: Path, advance: Callable[[int], None]) -> bool:
        """`whole` is the directory that the files make up, if any. Says whether any had to be written."""
        check_names({path: file.copy for path, file in files.items()})
        needed = {path: file for path, file in files.items() if self._is_needed(path, file)}
        if not needed and not self._surplus(files, whole):
            return False
        os.mkdir(self._staging, 0o700)
        try:
            write_tree(self._staging, {path: file.copy for path, file in needed.items()}, advance=advance)
            for path, file in needed.items():  # again, since the copy may have taken long
                self._is_needed(path, file)
            staged = {path: Version.of(os.lstat(os.path.join(self._staging, *path))) for path in needed}
            surplus = self._surplus(files, whole)
            self._move_in(list(needed), surplus, whole)
            self.ledger.write({path: Record(staged[path], file.origin) for path, file in needed.items()}, surplus)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        return True

    def _move_in(self, paths: list[Path], surplus: list[Path], whole: Path) -> None:
        final = os.path.join(self.directory, *whole)
        if whole and not os.path.lexists(final):
            os.renames(os.path.join(self._staging, *whole), final)
            return
        # A directory that is there steps aside meanwhile: nobody sees it half new, and the user's files stay in it.
        aside = os.path.join(os.path.dirname(final), temporary_name()) if whole else final
        if whole:
            os.rename(final, aside)
        try:
            for path in surplus:
                os.unlink(os.path.join(aside, *path[len(whole) :]))
            for path in sorted(paths, key=lambda path: path[-1].endswith(_MARKERS) or is_shard_index(path[-1])):
                target = os.path.join(aside, *path[len(whole) :])
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(os.path.join(self._staging, *path), target)
        finally:
            if whole:
                os.rename(aside, final)

    def _is_needed(self, path: Path, file: Wanted) -> bool:
        version, record = self._version(path), self.ledger.get(path)
        if version is None:
            return True
        if record and self._is_ours(path):
            return record.origin != file.origin
        if stat.S_ISREG(version.mode) and version.stamp == (file.copy.size, file.copy.mtime_ns):
            self.ledger.write({path: Record(version, file.origin)})
            return False
        raise LocalChange(f"{os.path.join(self.directory, *path)} was written or changed here; move it away")

    def _surplus(self, files: Mapping[Path, Wanted], whole: Path) -> list[Path]:
        """What an earlier save of the step had, and this one has not."""
        found = os.walk(os.path.join(self.directory, *whole)) if whole else ()
        inside = (
            (*os.path.relpath(folder, self.directory).split("/"), name) for folder, _, names in found for name in names
        )
        return [path for path in inside if path not in files and self._is_ours(path)]

    def _is_ours(self, path: Path) -> bool:
        record = self.ledger.get(path)
        version = record and self._version(path)
        return bool(record and version and stat.S_ISREG(version.mode) and version.stamp == record.version.stamp)

    def _version(self, path: Path) -> Version | None:
        """Raises where a link or a file stands in for one of the directories above."""
        with suppress(FileNotFoundError):
            for end in range(1, len(path)):
                if not stat.S_ISDIR(os.lstat(place := os.path.join(self.directory, *path[:end])).st_mode):
                    raise LocalChange(f"{place} is a link or a file, where a directory is needed; move it away")
            return Version.of(os.lstat(os.path.join(self.directory, *path)))
        return None
