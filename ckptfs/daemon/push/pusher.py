"""Mirrors a local directory to a model in the store."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptfs.catalog.models import Models
from ckptfs.catalog.step import Reader, Step
from ckptfs.daemon.ledger import Ledger
from ckptfs.daemon.local_files import BEING_WRITTEN, NotReady
from ckptfs.daemon.push import comparing, deleting
from ckptfs.daemon.push.backlog import OUTDATED, Backlog
from ckptfs.daemon.push.local_steps import MixedContents, StepFinder
from ckptfs.daemon.push.losses import LossFinder
from ckptfs.daemon.push.schedule import PATIENCE, Batch, Schedule
from ckptfs.daemon.push.transfer import Transfer
from ckptfs.daemon.scanner import Scanner
from ckptfs.errors import StoreError
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from ckptfs.operations.upkeep import Upkeep
from ckptfs.store.log.edits import Put, apply
from ckptfs.store.log.entries import Directory, Path, find, pack_path
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.saver import Saver

if TYPE_CHECKING:
    from ckptfs.daemon.push.watching import Watcher

log = logging.getLogger(__name__)

_LONG_OPEN = 600.0
_ONE_SAVE = 600.0  # files that several nodes wrote within this time of each other are of the same save
_GLANCE = 0.25  # how often a long upload is interrupted to see to logs and progress


@dataclass(frozen=True)
class PushOptions:
    """The options of `ckptfs sync` from a directory to the store."""

    delete: bool = False
    policy: Policy = field(default_factory=Policy)
    settle: float = 5.0  # a file whose writer cannot be seen is finished when it has not changed for this long


class Push:
    """Pushes one directory. Call `work` for as long as it is to be watched, and then `finish`."""

    def __init__(self, store: Store, directory: str, base: Path, options: PushOptions) -> None:
        if not store.id:  # the ledger goes by it
            store.prepare_to_write()
        self.store, self.options, self.model = store, options, "/".join(base)
        self.scanner = Scanner(directory, base)
        self.backlog = Backlog(store, self.scanner, Ledger(store, directory, base, "push"))
        self.watcher: Watcher | None = None
        self.progress: Callable[[int, int], None] = lambda done, total: None
        self.stored_files = self.stored_bytes = 0
        self._saver, self._losses = Saver(store), LossFinder(store, self.backlog.ledger)
        contents = MixedContents(self.scanner, self._saver.contents)
        self._models, reader = Models(contents), Reader(contents)
        self._local, self._stored = StepFinder(reader), StepFinder(reader)
        self._upkeep = Upkeep(store, self._models, self.model, options.policy, nested=True)
        self._uploader = futures.ThreadPoolExecutor(1)
        self._started = self._finishing = False
        self._delete_at = 0.0
        self._warned: dict[Path, str] = {}

    @property
    def pending_bytes(self) -> int:
        return sum(pending.version.size for pending in list(self.backlog.pending.values()))

    @property
    def failures(self) -> int:
        return len(self._warned) + bool(self.backlog.ledger.problem)

    def problems(self) -> dict[Path, str]:
        """Why files are not stored, leaving out those that only wait for their turn or for another file."""
        held = {path: pending.problem for path, pending in self.backlog.pending.items() if pending.problem}
        return self.scanner.problems | held

    def left_out(self) -> int:
        """How many local files are not in the store because they were pruned or removed there."""
        root = self.store.log.state.root
        files = self.backlog.files_below([self.scanner.base])
        return sum(path not in self.backlog.pending and not find(root, path) for path in files)

    def work(self) -> float:
        """Store some of what is due. Return the time.monotonic at which more will be."""
        self.backlog.ledger.save()
        self._note_losses()
        self._look()
        deleting.delete_markers(self.store, self.backlog)
        began = time.monotonic()
        self.backlog.examine()
        batches = self._schedule().batches(now := time.monotonic())
        ready = [batch for batch in batches if batch.due <= now]
        # Planning is repeated between uploads, so that a newer step can go ahead, but it gets a fifth of the time.
        plan_again, revision = now + 4 * (now - began), self.backlog.revision
        for batch in ready:
            self._send(batch)
            if time.monotonic() > plan_again or self.backlog.revision != revision:
                break
        if not ready:
            self._warn()
        due = min([0.0 if ready else self._delete(), *(batch.due for batch in batches)])
        if pruned := self._upkeep.prune():
            log.info("pruned from %s: %s", self.model, ", ".join(pruned))
        if not self._finishing:
            self._upkeep.collect(lambda error: log.warning("%s", error))
        return due

    def finish(self) -> None:
        """Store every finished file, including those that finish in the meantime."""
        if self._started:
            self._losses.look()
        self._note_losses()
        if self.watcher:
            self._look()
            self.watcher.close()
            self.watcher = None
        self._look()
        self._finishing = True
        self.backlog.cutoff = time.monotonic() + self.options.settle
        while (due := self.work()) < math.inf:
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
                self._note(self.scanner.look(self.scanner.base))

    def close(self) -> None:
        self._uploader.shutdown(wait=False)
        self._upkeep.close()
        self.backlog.ledger.close()

    def _note_losses(self) -> None:
        """Make pending again what the store has lost. Raises BrokenLog, since such a store tells nothing for sure."""
        if lost := [path for path in self._losses.find() if self.scanner.version(path)]:
            self._note(lost)

    def _look(self) -> None:
        if self.watcher:
            changed, closed = self.watcher.changes()
            self._note(changed)
            self.backlog.note_closed(closed)
        elif not self._finishing:
            self._note(self.scanner.look(self.scanner.base))

    def _note(self, changed: list[Path]) -> None:
        backlog, root, first = self.backlog, self.store.log.state.root, not self._started
        self._started = True
        backlog.note(changed, root, first)
        if first:
            backlog.stirred.clear()
            gone = [path for path in backlog.ledger.records() if not self.scanner.version(path)]
            backlog.gone.update((path, -math.inf) for path in gone if find(root, path))
            if changed and not self.scanner.problems:  # or it may only be unmounted
                backlog.ledger.write({}, set(gone) - backlog.gone.keys())
        backlog.forget_stirs(time.monotonic() - PATIENCE * self.options.settle)

    def _schedule(self) -> Schedule:
        if self.backlog.pending:
            self._find_steps()
        return Schedule(self.backlog, self._local, self._stored, self.options.settle, self._finishing)

    def _find_steps(self) -> None:
        self._local.use(self.backlog.root)
        self._stored.use(self.store.log.state.root)

    def _send(self, batch: Batch) -> None:
        backlog = self.backlog
        # A file that is overwritten again and again is newer than the store's, and may not last for a round trip.
        hurried = any(backlog.pending[path].overwritten for path in batch.paths if path in backlog.pending)
        root = (self.store.log.state if hurried else self.store.log.refresh()).root
        if batch.step and not self._is_as_planned(batch.step, root):
            return
        paths = [path for path in batch.paths if path in backlog.pending]
        if any(backlog.pending[path].examine_at <= time.monotonic() or backlog.pending[path].problem for path in paths):
            return
        try:
            if self._hold_back(paths, batch.step):
                return
            if batch.step and self._would_be_pruned(batch.step, paths, root):
                own = {path: backlog.pending[path].version for path in self._own(batch.step, paths)}
                backlog.settle(own, own)
                log.info("skipped %s, which would be pruned", _name(batch.step))
            elif paths:
                self._transfer(Transfer(self.store, backlog, paths), batch.step, root)
        except NotReady as error:
            if (pending := backlog.pending.get(error.path)) and error.reason == BEING_WRITTEN:
                pending.overwritten = True
            backlog.set_back(error)
            self._note(self.scanner.look(error.path))

    def _is_as_planned(self, step: Step, root: Directory) -> bool:
        """Scan the batch's files again, and return whether the plan still holds.

        Events may be late or lost. And a pruned step of which one file has changed must be sent whole again.
        """
        backlog, revision = self.backlog, self.backlog.revision
        self._note([changed for path in step.paths for changed in self.scanner.look(path)])
        if backlog.revision != revision:
            return False
        absent = [path for path in backlog.files_below(step.paths) if not (path in backlog.pending or find(root, path))]
        for path in absent:
            if version := self.scanner.version(path):
                backlog.add(path, version, time.monotonic())
        return not absent

    def _hold_back(self, paths: Iterable[Path], step: Step | None) -> bool:
        """Whether any is older than another machine's version, and so was taken out of the plan.

        Every node of a job may write a step's small files, and each must still send its own shards. But the rest of a
        step that was saved long before the store's would be mixed into that.
        """
        backlog, root, same = self.backlog, self.store.log.state.root, {}
        behind = {path: lag for path in paths if (lag := comparing.seconds_behind(backlog, path, find(root, path)))}
        own = self._own(step, behind) if step and behind else set()
        for path, lag in behind.items():
            if comparing.is_same(self.store, backlog, path, find(root, path)):
                same[path] = backlog.pending[path].version
            else:
                backlog.set_back(NotReady(path, OUTDATED))
                backlog.pending[path].apart = lag <= _ONE_SAVE or path not in own
        backlog.settle(same, same)
        return bool(behind)

    def _would_be_pruned(self, step: Step, paths: list[Path], root: Directory) -> bool:
        if self.options.policy.keeps_everything or any(find(root, path) for path in step.paths):
            return False
        for path in paths:
            if (entry := find(self.backlog.root, path)) and not isinstance(entry, Directory):
                root = apply(root, Put(pack_path(path), 0, entry))
        verdicts = pruning.plan(root, self._models, self.model, self.options.policy, nested=True)
        return any(not verdict.reason and verdict.step.paths == step.paths for verdict in verdicts)

    def _own(self, step: Step, paths: Iterable[Path]) -> set[Path]:
        return set(self.backlog.files_below(step.paths)).intersection(paths)

    def _transfer(self, transfer: Transfer, step: Step | None, root: Directory) -> None:
        began, total = time.monotonic(), self.stored_bytes + self.pending_bytes
        running = self._uploader.submit(transfer.run, self._saver)
        self.progress(self.stored_bytes, total)
        while not futures.wait([running], _GLANCE).done:
            self.progress(self.stored_bytes + transfer.bytes_read, total)
            if not self._finishing:
                self._send_logs(transfer)
        running.result()
        self._record(transfer)
        for path in transfer.planned:
            if is_pinned(find(root, path)):
                log.warning("%s is pinned, so its new version was stored under a conflict name", "/".join(path))
        if step:
            self._upkeep.step_stored()
            log.info("stored %s: %d bytes in %.1f s", _name(step), transfer.size, time.monotonic() - began)

    def _send_logs(self, busy: Transfer) -> None:
        """Send the logs that are due during a long upload.

        A failure is ignored: it recurs, and is reported, afterwards.
        """
        try:
            self._look()
            batch = self._schedule().logs(time.monotonic(), busy.planned)
            if batch and not self._hold_back(batch.paths, None):
                transfer = Transfer(self.store, self.backlog, batch.paths)
                transfer.run(self._saver)
                self._record(transfer)
        except (OSError, StoreError) as error:
            log.debug("%s", error)

    def _record(self, transfer: Transfer) -> None:
        self.stored_files += len(transfer.planned)
        self.stored_bytes += transfer.size
        self.backlog.settle(transfer.planned, transfer.versions, transfer.moved, committed=True)

    def _delete(self) -> float:
        backlog, now = self.backlog, time.monotonic()
        if not self.options.delete:
            backlog.gone.clear()
        due = max(deleting.deletes_due(backlog, self.options.settle), self._delete_at)
        if due > now:
            return due
        self.store.log.refresh()
        self._note_losses()
        self._find_steps()
        if not deleting.is_safe(backlog, self._local, self._stored, self.store.log.state.root):
            self._delete_at = math.inf if self._finishing else now + self.options.settle
        elif removed := deleting.delete(self.store, backlog, backlog.gone):
            others = f" and {len(removed) - 1:,} more" if removed[1:] else ""
            log.info("deleted %s%s from the store", "/".join(removed[0]), others)
        return math.inf

    def _warn(self) -> None:
        """Log each lasting problem once."""
        if self._finishing:
            return
        now = time.monotonic()
        lasting = self.scanner.problems | {
            path: pending.problem
            for path, pending in self.backlog.pending.items()
            if pending.problem
            and now - pending.changed > (_LONG_OPEN if pending.problem == BEING_WRITTEN else self.options.settle)
        }
        for path, problem in lasting.items() - self._warned.items():
            log.warning("not stored: %s %s", self.scanner.place(path), problem)
        self._warned = lasting


def _name(step: Step) -> str:
    return f"{step.model}/{step.name}"
