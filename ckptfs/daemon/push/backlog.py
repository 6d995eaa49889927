"""The local files that are not stored yet, and what is known of each one's writer."""

import math
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

from ckptfs.adapters import registry
from ckptfs.adapters.huggingface import safetensors_file
from ckptfs.catalog.file_names import STRICT_SUFFIXES, is_temporary
from ckptfs.daemon.ledger import Ledger, SyncedFile
from ckptfs.daemon.local_files import BEING_WRITTEN, LocalFile, NotReady, is_log
from ckptfs.daemon.push.local_steps import LocalContent, local_entry
from ckptfs.daemon.push.losses import is_damaged
from ckptfs.daemon.scanner import FileStatus, Scanner
from ckptfs.store.log.edits import Remove, apply
from ckptfs.store.log.entries import Directory, Entry, File, Path, find, pack_path, walk
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned

OUTDATED = "is older than the store's: fetch that with --pull, or touch this to send it"

_READ_AGAIN_AFTER = 5.0
_SAME_SIZE = 1.01  # a file that grows by less than this from close to close is saved anew, and not built up
_TAIL = 4096


@dataclass(slots=True)
class Pending:
    """A local file that is not stored yet. Its times are those of time.monotonic."""

    version: FileStatus
    since: float  # when it began to differ from the store
    changed: float
    examine_at: float = 0.0
    problem: str = ""  # why it cannot be sent
    apart: bool = False  # the rest of its step does not wait for it
    closed: bool = False  # its writer is known to have finished
    ends_in_zeros: bool = False  # as a checkpoint does that was given its size first
    whole: FileStatus | None = None  # the last version that was seen finished
    overwritten: bool = False  # a finished version was lost before it could be stored


class Backlog:
    """Tracks the local tree, and which of its files are pending or were deleted."""

    def __init__(self, store: Store, scanner: Scanner, ledger: Ledger) -> None:
        self.store, self.scanner, self.ledger = store, scanner, ledger
        self.root = Directory()  # every local file, stored or not
        self.pending: dict[Path, Pending] = {}
        self.gone: dict[Path, float] = {}  # synced files that were deleted here, and when
        self.stirred: dict[Path, float] = {}  # directories in which a file went, or a temporary one changed
        self.thinned: set[Path] = set()  # those of them that lost a file before it was stored
        self.revision = 0  # rises when anything but a log changes
        self.cutoff = math.inf  # what changes after this is left for the next run
        self._fresh: set[Path] = set()  # pending files that no earlier look had seen

    def note(self, paths: Iterable[Path], stored: Directory, first: bool) -> None:
        """Update the backlog with the paths that the scanner reports.

        On the `first` scan, files may be long finished.
        """
        now, adopted = time.monotonic(), {}
        lost, arrived, formats = set(), set(), {}
        for path in paths:
            version, log = self.scanner.version(path), is_log(path[-1])
            self.revision += not log
            if version is None or is_temporary(path[-1]):
                if pending := self.pending.get(path):
                    lost.add((path[:-1], pending.version.inode))
                self._drop(path, now)
                continue
            if not first:
                arrived.add((path[:-1], version.inode))
            self.gone.pop(path, None)
            entry, record = find(stored, path), self.ledger.get(path)
            if _is_synced(version, record, entry) and not (version.matches(entry) and is_damaged(self.store, entry)):
                self.pending.pop(path, None)
                formats[path] = entry.content.format if isinstance(entry, File) else ""
                if not record or record.version != version:
                    adopted[path] = SyncedFile(version)
            elif not (log and self.cutoff < math.inf):
                self.add(path, version, now)
                if first:
                    self._fresh.add(path)
                # A new tree costs a new search for steps, which a log that only grew is not worth.
                if not isinstance(find(self.root, path), File):
                    formats[path] = ""
        self._show(formats)
        # A rename loses nothing. But the next step's files get the inodes of those that were just deleted.
        self.thinned.update(directory for directory, _ in lost - arrived)
        if adopted:
            self.ledger.write(adopted)

    def add(self, path: Path, version: FileStatus, now: float) -> None:
        before = self.pending.get(path)
        late = now > self.cutoff
        self.pending[path] = Pending(
            version, before.since if before else now, now, math.inf if late else 0, BEING_WRITTEN * late
        )
        if before:
            self.pending[path].whole, self.pending[path].overwritten = before.whole, before.overwritten
        self._fresh.discard(path)

    def forget_stirs(self, before: float) -> None:
        self.stirred = {directory: when for directory, when in self.stirred.items() if when > before}
        self.thinned &= self.stirred.keys()

    def note_closed(self, closed: Mapping[Path, bool]) -> None:
        """Record whether the last event of each file was a close. `stat` may see a write before its event comes."""
        for path in closed.keys() & self.pending.keys():
            pending = self.pending[path]
            if pending.closed and not closed[path] and not pending.problem:
                pending.examine_at = 0
            pending.closed = closed[path]

    def examine(self) -> None:
        """Check whether the files that changed, or were open at the last check, are finished."""
        now, formats = time.monotonic(), {}
        try:
            for path, pending in self.pending.items():
                if pending.examine_at <= now:
                    try:
                        if (format := self._examine(path, pending)) is not None:
                            formats[path] = format
                    except NotReady as error:
                        self.set_back(error)
        finally:
            self._show(formats)

    def set_back(self, error: NotReady) -> None:
        if pending := self.pending.get(error.path):
            delay = {BEING_WRITTEN: 0, OUTDATED: math.inf}.get(error.reason, _READ_AGAIN_AFTER)
            pending.problem, pending.examine_at = error.reason, time.monotonic() + delay

    def settle(
        self,
        planned: dict[Path, FileStatus],
        sent: dict[Path, FileStatus],
        forget: Iterable[Path] = (),
        committed: bool = False,
    ) -> None:
        """Record that files were `committed`, or need not be. `sent` differs from `planned` for a log that grew."""
        now = time.monotonic()
        for path, version in sent.items():
            pending = self.pending.get(path)
            if pending and pending.version in (planned[path], version):
                del self.pending[path]
            elif pending:
                pending.since = now
            elif not self.scanner.version(path):
                self.gone[path] = now
        forget = list(forget)
        for path in forget:
            self.gone.pop(path, None)
        self.ledger.write({path: SyncedFile(version) for path, version in sent.items()}, forget, committed)

    def files_below(self, paths: Iterable[Path]) -> list[Path]:
        found = ((path, find(self.root, path)) for path in paths)
        entries = (each for path, entry in found if entry for each in walk(entry, path))
        return [path for path, entry in entries if not isinstance(entry, Directory)]

    def _examine(self, path: Path, pending: Pending) -> str | None:
        """Check whether one file is finished. Return its format, or None for a log."""
        pending.problem, pending.examine_at = "", math.inf
        if stat.S_ISLNK(pending.version.mode):
            pending.closed = True
            return ""
        log = is_log(path[-1])
        with closing(LocalFile(self.scanner.place(path), path, None if log else pending.version)) as file:
            writer = file.has_writer()
            if writer and not log:
                raise NotReady(path)
            pending.closed = writer is False or (pending.closed and not writer)
            if path in self._fresh and file.is_local:  # another machine's clock would not do
                self._fresh.discard(path)
                pending.changed = time.monotonic() - max(0, time.time() - file.version.ctime_ns / 1e9)
            if log:
                return None
            layout = registry.inspect(file)
            presized = layout.format == safetensors_file.ADAPTER.format and file.ends_unwritten()
            # A file whose tensors can be read is stored even if it looks unfinished. Its step stays incomplete.
            is_cut = layout.truncated and not layout.tensors
            if is_cut or presized or (not file.size and path[-1].endswith(STRICT_SUFFIXES)):
                pending.problem = "is cut short"
            elif pending.closed:
                if (before := pending.whole) and before.stamp != file.version.stamp:
                    pending.overwritten |= file.size <= _SAME_SIZE * before.size
                pending.whole = file.version
            pending.ends_in_zeros = bool(layout.spans) and not any(file.read(max(0, file.size - _TAIL), _TAIL))
        return layout.format

    def _show(self, formats: Mapping[Path, str]) -> None:
        """Add files to `root`, a directory at a time."""
        entries: dict[Path, dict[str, Entry]] = defaultdict(dict)
        for path, format in formats.items():
            version, shown = self.scanner.version(path), find(self.root, path)
            content = shown.content if isinstance(shown, File) else None
            is_shown = isinstance(content, LocalContent) and (content.version, content.format) == (version, format)
            if version and not is_shown:
                with suppress(NotReady):
                    entries[path[:-1]][path[-1]] = local_entry(self.scanner, path, version, format)
        for directory, children in entries.items():
            self.root = _with_children(self.root, directory, children)

    def _drop(self, path: Path, now: float) -> None:
        is_directory = self.scanner.has_directory(path)
        if self.pending.pop(path, None) or not is_directory:
            self.stirred[path[:-1]] = now
        self._fresh.discard(path)
        if self.ledger.get(path):
            self.gone.setdefault(path, now)
        if not (is_directory and isinstance(find(self.root, path), Directory)):
            self.root = apply(self.root, Remove(pack_path(path), 0))


def _is_synced(version: FileStatus, record: SyncedFile | None, entry: Entry | None) -> bool:
    if record and record.version.stamp == version.stamp:
        # A file that has left the store stays out. One that is there is read again if it may have been rewritten.
        return record.version == version or not version.matches(entry) or is_pinned(entry)
    return version.matches(entry) and version.has_distinct_time


def _with_children(root: Directory, directory: Path, children: Mapping[str, Entry]) -> Directory:
    for end in range(len(directory), -1, -1):
        before = find(root, directory[:end])
        made = Directory(children=(before if isinstance(before, Directory) else Directory()).children.update(children))
        children = dict.fromkeys(directory[:end][-1:], made)
    return made
