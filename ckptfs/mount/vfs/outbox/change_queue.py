"""The queue of changes that are accepted and not yet committed, and the tree as it will be after them."""

import errno
import itertools
import logging
import resource
import threading
from collections.abc import Callable
from contextlib import suppress

from ckptfs.catalog.contents import StoredContents
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.outbox.journal import Journal, Notes, QueuedChange, Ticket
from ckptfs.mount.vfs.outbox.pending_file import PendingFile
from ckptfs.mount.vfs.outbox.pending_tree import PendingTree
from ckptfs.store.log.edits import Edit, Mark, Remove
from ckptfs.store.log.entries import Content, Directory, Path
from ckptfs.store.store import Store
from ckptfs.system.waiting import about_to_change, about_to_wait
from ckptfs.writing.drafts.spool import Spool

log = logging.getLogger(__name__)

_BATCH_DELAY = 0.2  # seconds that background changes wait for others to share their commit
_BATCH_TICKETS = 2000
_BATCH_BYTES = 64 << 20
_MAX_PENDING_FILES = 2000


class ChangeQueue:
    """Requests submit changes and wait for them. The publisher takes batches, and reports how each one ended."""

    def __init__(self, store: Store, contents: StoredContents, spool: Spool, spool_size: int) -> None:
        self._contents = contents
        self._spool = spool
        self._spool_size = spool_size
        self._journal = Journal(spool, store)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._pending: list[Ticket] = []
        self._tree = PendingTree(store, lambda: self._pending)
        self._pending_files = 0
        # Each holds a file descriptor.
        self._max_pending_files = min(_MAX_PENDING_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._is_awaited = False
        self._failures = 0
        self.is_closed = False
        self.pending_bytes = 0
        self.failure: CkptfsError | None = None  # of the last attempt to commit
        self.sync_error = ""  # why the pending changes are not safe on the local disk

    @property
    def view(self) -> Directory:
        """runs/ as it will be when the queue is empty, with the external objects that have been listed."""
        with self._lock:
            return self._tree.view()

    @property
    def own_view(self) -> Directory:
        """`view` without the external objects."""
        with self._lock:
            return self._tree.own_view()

    def shows_external(self, path: Path) -> bool:
        """Whether `view` has an external object at or below `path`."""
        with self._lock:
            return self._tree.shows_external(path)

    def pending(self) -> list[Ticket]:
        with self._lock:
            return list(self._pending)

    def pending_file(self, content: Content) -> PendingFile | None:
        """The queued file that has this content, if it is not committed yet."""
        if content.id not in self._contents.unpublished:
            return None
        return next((file for ticket in self.pending() for file in ticket.saves if file.content is content), None)

    def submit(self, changes: list[QueuedChange], delayed: bool, notes: Notes | None = None) -> Ticket:
        """Journal and queue changes that belong in one commit. They are `delayed` if nobody will wait for them."""
        about_to_change()
        with self._lock:
            marked = [each for change in changes for each in self._tree.with_marks(change)]
            ticket = self._journal.accept(marked, delayed, notes)
            self._enqueue(ticket)
            return ticket

    def note(self, notes: Notes) -> None:
        """Journal saves that only the next daemon is to make."""
        about_to_change()
        with self._lock:
            self._journal.note(notes)

    def add_recovered(self, tickets: list[Ticket]) -> None:
        """Queue the tickets of a dead daemon's journal."""
        with self._lock:
            for ticket in tickets:
                self._enqueue(ticket)

    def is_recovered(self, ticket: Ticket) -> bool:
        return ticket.journal is not self._journal

    def wait(self, ticket: Ticket) -> None:
        """Return when `ticket` is committed. If the store fails first, raise; the ticket stays in the queue."""
        self._wait_until(lambda: ticket.done)
        if ticket.error:
            raise ticket.error

    def drain(self) -> None:
        """Return when all that is in the queue now has left it."""
        if tickets := self.pending():
            self._wait_until(lambda: all(ticket.done for ticket in reversed(tickets)))

    def wait_for_room(self) -> None:
        """Hold a writer back while the spool is full. Raises ENOSPC if the store is failing too."""
        if not self._has_room():
            about_to_wait()
            with suppress(CkptfsError):
                if not self.failure:
                    self._wait_until(self._has_room)
            if not self._has_room():
                raise OSError(errno.ENOSPC, "the spool is full, and the store takes nothing")

    def free_unused_files(self) -> None:
        """Return when the disk has the room back that committed changes took in the spool."""
        self._spool.sweep()

    def check_directory(self, path: Path) -> None:
        """Raise the store's error if a save in this directory is stuck on it.

        Some writers ignore errors from `close`, so a failed save also fails the next create or rename beside it.
        """
        with self._lock:
            if self.failure:
                for change in (change for ticket in self._pending for change in ticket.changes):
                    if change.save and not change.save.revision.appended and change.destination[:-1] == path:
                        raise self.failure

    def next_batch(self) -> list[Ticket]:
        """Wait for the tickets of the next commit, which are all from one journal. After `close` there are none."""
        with self._lock:
            self._changed.wait_for(lambda: self._pending or self.is_closed)
            self._changed.wait_for(
                lambda: self._is_awaited or self.is_closed or self.pending_bytes > _BATCH_BYTES, _BATCH_DELAY
            )
            self._is_awaited = False
            batch: list[Ticket] = []
            size = 0
            for ticket in [] if self.is_closed else self._pending[:_BATCH_TICKETS]:
                size += sum(file.spooled for file in ticket.saves if file.upload is None)
                if batch and (ticket.journal is not batch[0].journal or size > _BATCH_BYTES):
                    break
                batch.append(ticket)
            return batch

    def complete(self, batch: list[Ticket]) -> None:
        """Remove a batch that is committed."""
        with self._lock:
            if self.failure:
                log.info("the store takes changes again")
            self.failure = None
            self._remove(batch)

    def fail(self, error: CkptfsError) -> None:
        """Raise the store's error in all who wait. Their changes stay queued, as delayed ones."""
        with self._lock:
            if self.failure is None:
                log.error("%s; unpublished changes are kept in %s", error, self._spool.path)
            self.failure = error
            self._failures += 1
            for ticket in self._pending:
                ticket.delayed = True
            self._tree.invalidate()
            self._changed.notify_all()

    def drop(self, ticket: Ticket, error: CkptfsError) -> None:
        """Remove a ticket that can never be committed, and all queued deletes, which may have counted on it."""
        with self._lock:
            ticket.error = error
            for later in self._pending:
                later.changes = [change for change in later.changes if not _deletes(change.edit)]
            self._tree.invalidate()
            self._remove([ticket])
            if not self._pending:
                self.failure = None

    def sync_journal(self) -> None:
        """Put the pending changes on the local disk, so that they survive a power cut."""
        problem = ""
        for journal, group in itertools.groupby(self.pending(), lambda ticket: ticket.journal):
            own = [ticket for ticket in group if not ticket.done]
            try:
                journal.sync(own)
            except OSError as error:
                if not all(ticket.done for ticket in own):  # a recovered journal closes when it is done
                    problem = f"pending changes would not survive a crash: {self._spool.path}: {error.strerror}"
        self.sync_error = problem

    def close(self) -> None:
        """Stop. What is still pending stays in the spool for the next daemon."""
        with self._lock:
            self.is_closed = True
            self._changed.notify_all()
            tickets = list(self._pending)
        self.sync_journal()
        for journal in {self._journal, *(ticket.journal for ticket in tickets)}:
            journal.close(keep=journal.has_notes or any(ticket.journal is journal for ticket in tickets))

    def _has_room(self) -> bool:
        return self.pending_bytes <= self._spool_size and self._pending_files < self._max_pending_files

    def _wait_until(self, reached: Callable[[], bool]) -> None:
        about_to_wait()
        with self._lock:
            failures = self._failures
            while not reached():
                if self.failure and self._failures > failures:
                    raise self.failure
                if not self._is_awaited:
                    self._is_awaited = True
                    self._changed.notify_all()
                self._changed.wait()

    def _enqueue(self, ticket: Ticket) -> None:
        self._tree.add(ticket)
        self._pending.append(ticket)
        for file in ticket.saves:
            self._contents.unpublished[file.content.id] = (file.revision.data, file.layout)
            self.pending_bytes += file.spooled
            self._pending_files += 1
        self._changed.notify_all()

    def _remove(self, tickets: list[Ticket]) -> None:
        if self.is_closed:
            return
        journal = tickets[0].journal
        files = [file for ticket in tickets for file in ticket.saves]
        for ticket in tickets:
            ticket.done, ticket.changes = True, []
        self._pending = [ticket for ticket in self._pending if not ticket.done]
        wanted = {file.content.id for ticket in self._pending for file in ticket.saves}
        for file in files:
            self.pending_bytes -= file.spooled
            self._pending_files -= 1
            if file.content.id not in wanted:
                self._contents.unpublished.pop(file.content.id, None)
        if not any(ticket.journal is journal for ticket in self._pending):
            journal.clear() if journal is self._journal else journal.close(keep=False)
        self._changed.notify_all()


def _deletes(edit: Edit) -> bool:
    return isinstance(edit, Remove) or (isinstance(edit, Mark) and edit.kind == "hidden")
