"""The thread that commits the queue, in order, and tries again after a failure."""

import logging
import threading
import time

from ckptfs.errors import CkptfsError, Damaged, StoreError
from ckptfs.mount.vfs.outbox.batch_commit import Unsendable, commit_batch, send_large, uncommitted, unstage
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.journal import Ticket, spool_files
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.store.data.upload import Stale
from ckptfs.store.log.edits import Move
from ckptfs.store.log.entries import File, find
from ckptfs.store.store import Store
from ckptfs.writing.delta_bases import Lineage
from ckptfs.writing.drafts.spool import Spool
from ckptfs.writing.holding import Holders

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Publisher:
    """It knows nothing of inodes or handles, and ends when the queue is closed."""

    def __init__(
        self, store: Store, lineage: Lineage, queue: ChangeQueue, spool: Spool, losses: Losses, holders: Holders
    ) -> None:
        self._store = store
        self._lineage = lineage
        self._queue = queue
        self._spool = spool
        self._losses = losses
        self._holders = holders

    def start(self) -> None:
        threading.Thread(target=self._run, name="publish", daemon=True).start()

    def _run(self) -> None:
        while batch := self._queue.next_batch():
            had_failed = self._queue.failure is not None
            try:
                self._attempt(batch)
            except Exception as error:
                if not isinstance(error, CkptfsError | OSError) and not self._queue.is_closed:
                    log.exception("publishing failed")
                self._queue.fail(error if isinstance(error, CkptfsError) else StoreError(f"publishing failed: {error}"))
                time.sleep(_RETRY_SECONDS)
            del batch  # its spool files go with it
            if had_failed and not self._queue.failure:
                self._spool.schedule_sweep()

    def _attempt(self, batch: list[Ticket]) -> None:
        try:
            self._publish(batch)
        except Stale:
            for ticket in uncommitted(batch, self._store.log.state):
                for save in ticket.saves:
                    save.salvage()
            unstage(batch)
        except Unsendable as problem:
            unstage(batch)
            self._give_up(problem.ticket, problem.cause)

    def _publish(self, batch: list[Ticket]) -> None:
        send_large(self._store, self._lineage, batch, lambda: self._queue.view, self._holders)
        root = commit_batch(self._store, self._lineage, batch).root
        unstage(batch)
        for ticket in batch:
            for change in ticket.changes:
                if change.save or isinstance(change.edit, Move):
                    path = change.destination
                    self._losses.forget(path, by_recovery=self._queue.is_recovered(ticket))
                    if isinstance(file := find(root, path), File):
                        self._lineage.note(path, file.content)
        self._queue.complete(batch)

    def _give_up(self, ticket: Ticket, cause: Exception) -> None:
        """Record a save as lost, keep the bytes that were written, and let the rest of the queue go on."""
        path = ticket.changes[-1].destination
        message = self._losses.add(path, cause, spool_files([ticket]), is_awaited=not ticket.delayed)
        self._queue.drop(ticket, Damaged(message))
        self._spool.schedule_sweep()
