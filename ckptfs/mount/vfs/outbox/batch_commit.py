"""Committing a batch of queued changes as one transaction."""

import errno
import logging
import os
import time

from msgspec.structs import replace

from ckptfs.errors import Damaged
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.store.data.upload import Upload
from ckptfs.store.log.edits import Edit, Mark, Put, apply
from ckptfs.store.log.entries import Directory, File, find, unpack_path, version_of
from ckptfs.store.log.state import Commit, State
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import resolve
from ckptfs.writing.delta_bases import Lineage

log = logging.getLogger(__name__)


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


def commit_batch(store: Store, lineage: Lineage, batch: list[Ticket]) -> State:
    """Upload and commit tickets of one journal. Raises Stale and Unsendable."""

    def plan(state: State) -> Commit | None:
        tickets = uncommitted(batch, state)
        if not tickets:
            return None
        root, edits = state.root, list[Edit]()
        shared = store.upload()
        uploads = {shared}
        for ticket in tickets:
            ticket.error = None
            for change in ticket.changes:
                try:
                    edit = resolve(root, change, ticket.delayed)
                except OSError as error:
                    ticket.error, edit = error, None
                if edit and not (ticket.error and isinstance(edit, Mark)):  # a failed rename hides nothing
                    edits.append(_stage(store, lineage, ticket, change, edit, root, shared, uploads))
                    root = apply(root, edits[-1])
        for upload in uploads:
            upload.finish()
        return store.checked_commit(state, edits, list(uploads), tickets[-1].sequence)

    return store.append(plan, batch[0].journal.writer)


def _stage(
    store: Store,
    lineage: Lineage,
    ticket: Ticket,
    change: QueuedChange,
    edit: Edit,
    root: Directory,
    shared: Upload,
    uploads: set[Upload],
) -> Edit:
    """Add the chunks that `edit` needs to `uploads`. An append that was overtaken becomes another edit."""
    if not (isinstance(edit, Put) and isinstance(edit.entry, File)):
        return edit
    path, save = unpack_path(edit.path), change.save
    current = find(root, path)
    if edit.path != change.edit.path:
        log.warning(
            "%r changed elsewhere first, so this save is kept as %r",
            *map(os.fsdecode, (change.edit.path, edit.path)),
        )
    try:
        if save is None:
            if not all(map(shared.reuse, store.digests(edit.entry.content))):
                raise Damaged("the file that it copies was deleted and collected")
        elif edit.appended and isinstance(current, File) and version_of(current) != change.seen:
            content, upload = save.stage_after(store, current.content, shared)
            uploads.add(upload)
            return replace(edit, entry=replace(edit.entry, content=content))
        else:
            uploads.add(save.stage(store, lineage, path, shared))
    except Damaged as error:
        raise Unsendable(ticket, error) from error
    except OSError as error:
        # A local fault passes, and the save waits. But a bad sector must not hold up the queue for ever.
        if error.errno == errno.EIO:
            ticket.unreadable_since = ticket.unreadable_since or time.monotonic()
            if time.monotonic() - ticket.unreadable_since > store.backend.deadline:
                raise Unsendable(ticket, error) from error
        raise
    return edit
