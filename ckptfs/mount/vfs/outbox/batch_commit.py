"""Committing a batch of queued changes as one transaction."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from msgspec.structs import replace

from ckptfs.errors import Damaged
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.mount.vfs.outbox.pending_file import PendingFile
from ckptfs.store.log.edits import Edit, MakeDirectory, Mark, Put
from ckptfs.store.log.entries import Directory, File, find, unpack_path, version_of
from ckptfs.store.log.state import State
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import resolve
from ckptfs.writing.delta_bases import Lineage
from ckptfs.writing.holding import Holders
from ckptfs.writing.transaction import Transaction, commit

log = logging.getLogger(__name__)

_SENT_AT_ONCE = 4  # files


class Unsendable(Exception):
    """A save needs bytes that are gone for good."""

    def __init__(self, ticket: Ticket, cause: Exception) -> None:
        self.ticket, self.cause = ticket, cause


def uncommitted(tickets: list[Ticket], state: State) -> list[Ticket]:
    return [ticket for ticket in tickets if ticket.sequence > state.sequence_of(ticket.journal.writer)]


def unstage(tickets: list[Ticket]) -> None:
    """Forget what was uploaded for these tickets, so that the next attempt starts again."""
    for ticket in tickets:
        for save in ticket.saves:
            save.unstage()


def send_large(
    store: Store, lineage: Lineage, batch: list[Ticket], runs: Callable[[], Directory], holders: Holders
) -> None:
    """Upload the large files that no caller has. Raises Unsendable."""
    wanted = {
        save: (ticket, change.destination)
        for ticket in reversed(uncommitted(batch, store.log.state))
        for change in ticket.changes
        if (save := change.save) and save.is_large and (save.upload is None or save.upload.error)
    }

    def send(save: PendingFile) -> None:
        ticket, path = wanted[save]
        with _reading(store, ticket):
            save.send(store, lineage, path, runs, holders)

    with ThreadPoolExecutor(_SENT_AT_ONCE) as pool:
        list((pool.map if len(wanted) > 1 else map)(send, reversed(wanted)))


def commit_batch(store: Store, lineage: Lineage, batch: list[Ticket]) -> State:
    """Upload and commit tickets of one journal. Raises Stale and Unsendable."""

    def build(transaction: Transaction) -> None:
        tickets = uncommitted(batch, transaction.state)
        # Every rank makes the step's directory, and only the first needs a commit.
        if all(_makes_existing_directory(change, transaction) for ticket in tickets for change in ticket.changes):
            return
        for ticket in tickets:
            ticket.error, transaction.sequence = None, ticket.sequence
            for change in ticket.changes:
                try:
                    edit = resolve(transaction.own_root, change, ticket.delayed)
                except OSError as error:
                    ticket.error, edit = error, None
                if edit and not (ticket.error and isinstance(edit, Mark)):  # a failed rename hides nothing
                    transaction.add_own(_stage(store, lineage, transaction, ticket, change, edit))

    commit(store, build, writer=batch[0].journal.writer)
    return store.log.state


def _makes_existing_directory(change: QueuedChange, transaction: Transaction) -> bool:
    edit = change.edit
    return isinstance(edit, MakeDirectory) and isinstance(find(transaction.own_root, unpack_path(edit.path)), Directory)


def _stage(
    store: Store, lineage: Lineage, transaction: Transaction, ticket: Ticket, change: QueuedChange, edit: Edit
) -> Edit:
    """Add the chunks that `edit` needs, and return it. An append to a file that has changed becomes a new edit."""
    if not (isinstance(edit, Put) and isinstance(edit.entry, File)):
        return edit
    path, save = unpack_path(edit.path), change.save
    current = find(transaction.own_root, path)
    if edit.path != change.edit.path:
        log.warning(
            "%r changed elsewhere first, so this save is kept as %r",
            *map(os.fsdecode, (change.edit.path, edit.path)),
        )
    with _reading(store, ticket):
        if save is None:
            if not transaction.reuse(edit.entry.content):
                raise Damaged("the file that it copies was deleted and collected")
        elif edit.appended and isinstance(current, File) and version_of(current) != change.seen:
            content, upload = save.stage_after(store, current.content, transaction.upload)
            transaction.include(upload)
            return replace(edit, entry=replace(edit.entry, content=content))
        else:
            transaction.include(save.stage(store, lineage, path, transaction.upload, lambda: transaction.own_root))
    return edit


@contextmanager
def _reading(store: Store, ticket: Ticket) -> Iterator[None]:
    """Raise Unsendable in place of an error which shows that the ticket's bytes are gone."""
    try:
        yield
    except Damaged as error:
        raise Unsendable(ticket, error) from error
    except OSError as error:
        # A local fault passes, and the save waits. But a bad sector must not hold up the queue for ever.
        if error.errno == errno.EIO:
            ticket.unreadable_since = ticket.unreadable_since or time.monotonic()
            if time.monotonic() - ticket.unreadable_since > store.backend.deadline:
                raise Unsendable(ticket, error) from error
        raise
