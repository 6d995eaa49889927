"""The queue of local changes: committed in order by one thread, and shown here before they are."""

import errno
import itertools
import logging
import resource
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckptfs.catalog.contents import StoredContents
from ckptfs.errors import CkptfsError, Damaged, StoreError, UsageError
from ckptfs.mount.vfs.outbox.batch_commit import Unsendable, commit_batch, uncommitted, unstage
from ckptfs.mount.vfs.outbox.journal import Journal, QueuedChange, Ticket, spool_files
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.mount.vfs.outbox.pending_file import Save
from ckptfs.mount.vfs.outbox.spool import Spool
from ckptfs.mount.vfs.waiting import about_to_wait
from ckptfs.store.data.upload import Stale
from ckptfs.store.external.overlay import Overlay, with_marks
from ckptfs.store.log.edits import Edit, Mark, Move, Remove, apply
from ckptfs.store.log.entries import Content, Directory, File, Path, find, unpack_path, version_of
from ckptfs.store.log.marks import NO_MARKS, Marks
from ckptfs.store.log.state import State
from ckptfs.writing.conflicts import resolve
from ckptfs.writing.delta_bases import Lineage

log = logging.getLogger(__name__)

_GATHER = 0.2  # seconds that background changes wait for company
_RETRY = 1.0
_BATCH_TICKETS = 2000
_BATCH_BYTES = 64 << 20
_MAX_PENDING_SAVES = 2000


class Publisher:
    def __init__(self, contents: StoredContents, lineage: Lineage, lock: threading.RLock, spool_size: int) -> None:
        self._store = contents.store
        self._contents = contents
        self._lineage = lineage
        self._spool_size = spool_size
        self._changed = threading.Condition(lock)
        self._pending: list[Ticket] = []
        self._pending_saves = 0
        # Each holds a file descriptor.
        self._max_pending_saves = min(_MAX_PENDING_SAVES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._hurry = self._closing = False
        self._failures = 0
        self._view: tuple[State | None, tuple[Directory, Marks]] = (None, (Directory(), NO_MARKS))
        self._overlay = Overlay()
        self.pending_bytes = 0
        self.failure: CkptfsError | None = None  # of the last attempt
        self.losses = Losses(self._store.cache_dir)
        self.sync_error = ""  # why the pending changes are not safe on the local disk
        try:
            self.spool = Spool.create(self._store.cache_dir)
            self._journal = Journal(self.spool, self._store)
        except OSError as error:
            problem = f"cannot use the cache {self._store.cache_dir}: {error.strerror}"
            raise UsageError(f"{problem}; choose another --cache-dir") from error
        self._thread = threading.Thread(target=self._run, name="publish", daemon=True)
        self._thread.start()

    @property
    def view(self) -> Directory:
        """runs/ as it will be when the queue is empty, with the external objects that have been listed."""
        with self._changed:
            root, marks = self._future()
            return self._overlay.merge(root, self._store.external.root, marks)

    @property
    def own_view(self) -> Directory:
        """`view` without the external objects."""
        return self._future()[0]

    @property
    def has_external(self) -> bool:
        return self._store.external.present

    def _future(self) -> tuple[Directory, Marks]:
        with self._changed:
            state = self._store.log.state
            if self._view[0] is not state:
                future = state.root, state.marks
                for ticket in uncommitted(self._pending, state):
                    future = _preview(*future, ticket)
                self._view = (state, future)
            return self._view[1]

    def _with_marks(self, change: QueuedChange) -> list[QueuedChange]:
        """A change touches an external object only if that is the version which it saw."""
        edit, external = change.edit, self._store.external.root
        path, seen = (edit.target, change.seen_target) if isinstance(edit, Move) else (edit.path, change.seen)
        if not self.has_external or version_of(find(self.view, unpack_path(path))) != seen:
            return [change]
        root, marks = self._future()
        return [
            change if each is edit else QueuedChange(each)
            for each in with_marks(root, external, marks, edit, deep=False)
        ]

    def pending(self) -> list[Ticket]:
        with self._changed:
            return list(self._pending)

    def pending_save(self, content: Content) -> Save | None:
        if content.id not in self._contents.unpublished:
            return None
        return next((save for ticket in self.pending() for save in ticket.saves if save.content is content), None)

    def submit(self, changes: list[QueuedChange], delayed: bool) -> Ticket:
        with self._changed:
            ticket = self._journal.accept([each for change in changes for each in self._with_marks(change)], delayed)
            self._enqueue(ticket)
            return ticket

    def recover(self) -> None:
        """Take up what dead daemons left for this store."""
        for spool in self.spool.abandoned():
            with ExitStack() as unlock:  # after a failure, so that the next try can take it
                unlock.callback(spool.close, keep=True)
                journal = Journal(spool, self._store)
                unlock.callback(journal.close, keep=True)
                tickets = journal.recover()
                unlock.pop_all()
            if not tickets:
                journal.close(keep=tickets is None)
                continue
            log.info("publishing %d changes that an earlier run left in the spool", len(tickets))
            with self._changed:
                for ticket in tickets:
                    self._enqueue(ticket)

    def wait(self, ticket: Ticket) -> None:
        """Return when `ticket` is committed. If the store fails first, raise; the ticket stays in the queue."""
        self._wait_until(lambda: ticket.done)
        if ticket.error:
            raise ticket.error

    def drain(self) -> None:
        """Return when all that is in the queue now has left it."""
        if tickets := self.pending():
            about_to_wait()
            self._wait_until(lambda: all(ticket.done for ticket in reversed(tickets)))

    def fail(self, error: CkptfsError) -> None:
        """The store let somebody down: release all who wait, and go on trying in the background."""
        with self._changed:
            if self.failure is None:
                log.error("%s; unpublished changes are kept in %s", error, self.spool.path)
            self.failure = error
            self._failures += 1
            for ticket in self._pending:
                ticket.delayed = True
            self._view = (None, self._view[1])
            self._changed.notify_all()

    def check_directory(self, path: Path) -> None:
        """Some writers ignore errors from `close`. So a failed save also fails the next create or rename beside it."""
        with self._changed:
            if self.failure:
                for change in (change for ticket in self._pending for change in ticket.changes):
                    if change.save and not change.save.revision.appended and _destination(change.edit)[:-1] == path:
                        raise self.failure

    def make_room(self) -> None:
        """Hold a writer back while the spool is full."""

        def has_room() -> bool:
            return self.pending_bytes <= self._spool_size and self._pending_saves < self._max_pending_saves

        if not has_room():
            about_to_wait()
            with suppress(CkptfsError):
                if not self.failure:
                    self._wait_until(has_room)
            if not has_room():
                raise OSError(errno.ENOSPC, "the spool is full, and the store takes nothing")

    def sync_journal(self, tickets: list[Ticket]) -> None:
        problem = ""
        for journal, group in itertools.groupby(tickets, lambda ticket: ticket.journal):
            own = [ticket for ticket in group if not ticket.done]
            try:
                journal.sync(own)
            except OSError as error:
                if not all(ticket.done for ticket in own):  # a recovered journal closes when it is done
                    problem = f"pending changes would not survive a crash: {self.spool.path}: {error.strerror}"
        self.sync_error = problem

    def close(self) -> None:
        """Stop. What is still pending stays in the spool for the next daemon."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            tickets = list(self._pending)
        self.sync_journal(tickets)
        for journal in {self._journal, *(ticket.journal for ticket in tickets)}:
            journal.close(keep=any(ticket.journal is journal for ticket in tickets))

    def _enqueue(self, ticket: Ticket) -> None:
        view = _preview(*self._future(), ticket)
        self._view = (self._view[0], view)
        self._pending.append(ticket)
        for save in ticket.saves:
            self._contents.unpublished[save.content.id] = (save.revision.data, save.layout)
            self.pending_bytes += save.spooled
            self._pending_saves += 1
        self._changed.notify_all()

    def _wait_until(self, reached: Callable[[], bool]) -> None:
        with self._changed:
            failures = self._failures
            while not reached():
                if self.failure and self._failures > failures:
                    raise self.failure
                if not self._hurry:
                    self._hurry = True
                    self._changed.notify_all()
                self._changed.wait()

    def _run(self) -> None:
        while batch := self._next_batch():
            had_failed = self.failure is not None
            try:
                self._attempt(batch)
            except Exception as error:
                if not isinstance(error, CkptfsError | OSError) and not self._closing:
                    log.exception("publishing failed")
                self.fail(error if isinstance(error, CkptfsError) else StoreError(f"publishing failed: {error}"))
                time.sleep(_RETRY)
            del batch  # its spool files go with it
            self.spool.sweep_due |= had_failed and not self.failure

    def _attempt(self, batch: list[Ticket]) -> None:
        try:
            self._publish(batch)
        except Stale:
            unstage(batch)
        except Unsendable as problem:
            unstage(batch)
            self._abandon(problem.ticket, problem.cause)

    def _next_batch(self) -> list[Ticket]:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closing)
            self._changed.wait_for(lambda: self._hurry or self._closing or self.pending_bytes > _BATCH_BYTES, _GATHER)
            self._hurry = False
            batch: list[Ticket] = []
            size = 0
            for ticket in [] if self._closing else self._pending[:_BATCH_TICKETS]:
                size += sum(save.spooled for save in ticket.saves if save.upload is None)
                if batch and (ticket.journal is not batch[0].journal or size > _BATCH_BYTES):
                    break
                batch.append(ticket)
            return batch

    def _publish(self, batch: list[Ticket]) -> None:
        root = commit_batch(self._store, self._lineage, batch).root
        for ticket in batch:
            for change in ticket.changes:
                if change.save:
                    change.save.unstage()
                if change.save or isinstance(change.edit, Move):
                    path = _destination(change.edit)
                    self.losses.forget(path)
                    if isinstance(file := find(root, path), File):
                        self._lineage.note(path, file.content)
        with self._changed:
            if self.failure:
                log.info("the store takes changes again")
            self.failure = None
            self._retire(batch)

    def _abandon(self, ticket: Ticket, cause: Exception) -> None:
        """Keep the new bytes, and publish none of the deletes that counted on this save."""
        path = _destination(ticket.changes[-1].edit)
        message = self.losses.add(path, cause, spool_files([ticket]), is_awaited=not ticket.delayed)
        with self._changed:
            ticket.error = Damaged(message)
            for later in self._pending:
                later.changes = [change for change in later.changes if not _deletes(change.edit)]
            self._view = (None, self._view[1])
            self._retire([ticket])
            if not self._pending:
                self.failure = None
        self.spool.sweep_due = True

    def _retire(self, tickets: list[Ticket]) -> None:
        if self._closing:
            return
        journal = tickets[0].journal
        saves = [save for ticket in tickets for save in ticket.saves]
        for ticket in tickets:
            ticket.done, ticket.changes = True, []
        self._pending = [ticket for ticket in self._pending if not ticket.done]
        wanted = {save.content.id for ticket in self._pending for save in ticket.saves}
        for save in saves:
            self.pending_bytes -= save.spooled
            self._pending_saves -= 1
            if save.content.id not in wanted:
                self._contents.unpublished.pop(save.content.id, None)
        if not any(ticket.journal is journal for ticket in self._pending):
            journal.clear() if journal is self._journal else journal.close(keep=False)
        self._changed.notify_all()


def _preview(root: Directory, marks: Marks, ticket: Ticket) -> tuple[Directory, Marks]:
    for change in ticket.changes:
        with suppress(OSError):
            if edit := resolve(root, change, ticket.delayed):
                root, marks = apply(root, edit), marks.adding(edit) if isinstance(edit, Mark) else marks
    return root, marks


def _deletes(edit: Edit) -> bool:
    return isinstance(edit, Remove) or (isinstance(edit, Mark) and edit.kind == "hidden")


def _destination(edit: Edit) -> Path:
    return unpack_path(edit.target if isinstance(edit, Move) else edit.path)
