"""Which pending files go into one commit, when, and in what order."""

import functools
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckptfs.catalog import file_names
from ckptfs.catalog.scanning import Listing
from ckptfs.catalog.step import Step
from ckptfs.daemon.local_files import NotReady, is_log, is_pointer
from ckptfs.daemon.push.backlog import Backlog
from ckptfs.daemon.push.local_steps import StepFinder
from ckptfs.store.log.entries import File, Path, Symlink, find

PAUSE = 0.3  # a writer that has closed one file of a step opens the next within this
LOG_SECONDS = 3.0
PATIENCE = 12  # times the settling time, for what looks unfinished

_LOG_BYTES_A_SECOND = 50 << 20  # a log is read whole each time, so a huge one is sent less often
_BATCH_FILES, _BATCH_BYTES = 500, 64 << 20
_OPTIMIZER = re.compile(r"optim|(?<![a-z])opt(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Batch:
    """The files that go into one commit, and when."""

    paths: tuple[Path, ...]  # a file that steps share is in the batch of each
    due: float  # by time.monotonic; infinite while one of its files has a problem
    step: Step | None = None


class Schedule:
    """Plans the batches for the backlog as it is now. `finishing` shortens the waits that only save commits."""

    def __init__(self, backlog: Backlog, local: StepFinder, stored: StepFinder, settle: float, finishing: bool) -> None:
        self._backlog, self._pending = backlog, backlog.pending
        self._local, self._stored = local, stored
        self._settle, self._finishing = settle, finishing
        self._unnumbered_save = functools.cache(self._find_unnumbered_save)
        self._begun = functools.cache(self._find_begun)

    def batches(self, now: float) -> list[Batch]:
        """Return the batches in order: some small files that steps may need, then the rest, newest first."""
        by_step, loose = self._sort()
        batches = [self._of_step(listing, paths, now) for listing, paths in by_step.items()]
        begun = defaultdict(list)
        for path in loose:
            begun[() if is_log(path[-1]) else self._begun(path[:-1])].append(path)
        singles = begun.pop((), [])
        batches += [
            Batch(tuple(paths), max(self._due_together(paths), self._last_change(paths, [top]) + self._settle))
            for top, paths in begun.items()
        ]
        bundles = list(self._bundles(singles, now))
        first = [bundle for bundle in bundles[:1] if self._bytes(bundle.paths) <= _BATCH_BYTES]
        return first + sorted(batches + bundles[len(first) :], key=self._recency, reverse=True)

    def logs(self, now: float, busy: Iterable[Path]) -> Batch | None:
        """The logs that are due and belong to no step."""
        waiting = self._pending.keys() - set(busy)
        logs = [path for path in waiting if is_log(path[-1]) and not self._local.owner(path)]
        return next((bundle for bundle in self._bundles(logs, now) if bundle.due <= now), None)

    def _sort(self) -> tuple[dict[Listing, list[Path]], list[Path]]:
        by_step: dict[Listing, list[Path]] = defaultdict(list)
        others: list[Path] = []
        for path, pending in self._pending.items():
            if not pending.apart:
                (by_step[listing] if (listing := self._local.owner(path)) else others).append(path)
        loose = []
        for listing in [each for each, paths in by_step.items() if all(is_log(path[-1]) for path in paths)]:
            loose += by_step.pop(listing)
        shared = set()
        for listing, paths in by_step.items():
            beside = ((*listing.directory, name) for name, _ in listing.shared)
            needed = [path for path in beside if path in self._pending and not self._pending[path].apart]
            paths += needed
            shared.update(needed)
        for path in others:
            if path not in shared:
                named = self._step_named_by(path)
                (by_step[named] if named and named in by_step else loose).append(path)
        for listing in list(by_step):
            if (first := next(each for each in self._saved_with(listing) if each in by_step)) is not listing:
                by_step[first] += [path for path in by_step.pop(listing) if path not in by_step[first]]
        return by_step, loose

    def _saved_with(self, listing: Listing) -> list[Listing]:
        """Return this step, and the others that the same save writes."""
        together = self._unnumbered_save(listing.directory) if listing.number is None else []
        return together if listing in together else [listing]

    def _find_unnumbered_save(self, directory: Path) -> list[Listing]:
        """Return the unnumbered steps that make up one save, such as `model.pt` and `optimizer.pt`."""
        listings = [each for each in self._local.listings(directory) if each.number is None]
        return listings if any(_OPTIMIZER.search(each.name) for each in listings) else []

    def _step_named_by(self, path: Path) -> Listing | None:
        """Return the step that a link or a pointer file names. It must not reach the store before that step."""
        entry = find(self._backlog.root, path)
        if isinstance(entry, Symlink):
            target = posixpath.normpath(posixpath.join(*path[:-1], os.fsdecode(entry.target)))
            return self._local.owner(tuple(target.split("/")))
        if is_pointer(path[-1]):
            written = self._pending[path].version.mtime_ns
            times = {each: self._written(each) for each in self._local.listings(path[:-1])}
            earlier = [each for each in times if times[each] <= written]
            return max(earlier, key=lambda each: (times[each], each.number or 0), default=None)
        return None

    def _written(self, listing: Listing) -> int:
        """Return the mtime of a step's first file. Ranks may add others after its pointer file is written."""
        files = self._backlog.files_below(self._local.step(listing).paths)
        return min((version.mtime_ns for path in files if (version := self._backlog.scanner.version(path))), default=0)

    def _of_step(self, listing: Listing, paths: list[Path], now: float) -> Batch:
        step = self._local.step(listing)
        tops = [path for each in self._saved_with(listing) for path in self._local.step(each).paths]
        last_change = self._last_change(paths, tops)
        due = max(self._due_together(paths), last_change + PAUSE)
        if len(tops) == 1 and (pending := self._pending.get(tops[0])) and pending.overwritten:
            due = max(self._due(path, alone=True) for path in paths)  # its writer may never pause
        if due <= now and (self._is_half_overwritten(tops) or not self._looks_finished(step)):
            # Not for ever: on one node of several, or after a change of format, this is all that there will be.
            due = last_change + self._settle * (1 if self._finishing else PATIENCE)
        return Batch(tuple(paths), due, step)

    def _looks_finished(self, step: Step) -> bool:
        if any(_is_below(directory, step.paths) for directory in self._backlog.thinned):
            return False  # its job is probably deleting it
        try:
            if not step.complete or any(map(self._backlog.scanner.holds_temporary, step.paths)):
                return False
        except NotReady:
            return False
        timelines = (finder.timeline(step.listing.directory) for finder in (self._local, self._stored))
        return not any(timeline.missing_files(step) for timeline in timelines)

    def _is_half_overwritten(self, tops: list[Path]) -> bool:
        """Return whether a save over an earlier one has rewritten its first file, but not yet its last."""
        backlog, times = self._backlog, []
        for path in backlog.files_below(tops):
            record, version, entry = backlog.ledger.get(path), backlog.scanner.version(path), find(backlog.root, path)
            if record and version and isinstance(entry, File) and entry.content.format:
                times.append((record.version.mtime_ns, version.mtime_ns))
        if not times:
            return False
        (began, first), (ended, last) = min(times), max(times)
        return ended - began > PAUSE * 1e9 and last < first

    def _find_begun(self, directory: Path) -> Path:
        """The directory at or above this one that is named as a step, though it holds no checkpoint yet."""
        for end in range(len(self._backlog.scanner.base) + 1, len(directory) + 1):
            if (number := file_names.numbered(directory[end - 1], directory=True)) and number.unit:
                return directory[:end]
        return ()

    def _bundles(self, paths: list[Path], now: float) -> Iterator[Batch]:
        """Yield the files that are due in batches of bounded size, then the rest in one."""
        due = {path: self._due(path, alone=True) for path in paths}
        ready = [path for path in paths if due[path] <= now]
        ready.sort(key=lambda path: self._pending[path].version.mtime_ns, reverse=True)
        bundle: list[Path] = []
        size = 0
        for path in ready:
            if bundle and (len(bundle) == _BATCH_FILES or size + self._bytes([path]) > _BATCH_BYTES):
                yield Batch(tuple(bundle), now)
                bundle, size = [], 0
            bundle.append(path)
            size += self._bytes([path])
        if bundle:
            yield Batch(tuple(bundle), now)
        if later := [path for path in paths if due[path] > now]:
            yield Batch(tuple(later), min(due[path] for path in later))

    def _due(self, path: Path, alone: bool) -> float:
        pending = self._pending[path]
        if pending.problem:
            return math.inf
        if is_log(path[-1]):
            if self._finishing:
                return 0
            periodic = pending.since + LOG_SECONDS + pending.version.size / _LOG_BYTES_A_SECOND
            resent = alone and self._backlog.ledger.get(path)
            return min(pending.changed + PAUSE, periodic) if pending.closed and not resent else periodic
        if pending.closed:
            return min(pending.changed + PAUSE, pending.since + LOG_SECONDS if alone else math.inf)
        return pending.changed + self._settle * (PATIENCE if pending.ends_in_zeros else 1)

    def _due_together(self, paths: list[Path]) -> float:
        return max(self._due(path, alone=False) for path in paths)

    def _last_change(self, paths: list[Path], tops: list[Path]) -> float:
        times = [self._pending[path].changed for path in paths if not is_log(path[-1])]
        stirred = self._backlog.stirred.items()
        return max(times + [when for place, when in stirred if _is_below(place, tops)])

    def _bytes(self, paths: Iterable[Path]) -> int:
        return sum(self._pending[path].version.size for path in paths)

    def _recency(self, batch: Batch) -> tuple[int, int]:
        if batch.step:
            return batch.step.mtime_ns, batch.step.number or 0
        return max(self._pending[path].version.mtime_ns for path in batch.paths), 0


def _is_below(path: Path, tops: list[Path]) -> bool:
    return any(path[: len(top)] == top for top in tops)
