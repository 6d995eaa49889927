"""Saving drafts: deciding whether a draft is fit to save, and putting it into the queue."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from msgspec.structs import replace

from ckptfs.adapters.layout import Layout
from ckptfs.catalog import file_names
from ckptfs.errors import CkptfsError, Damaged, StoreError
from ckptfs.mount.vfs.edited_files import HEADER_BYTES, EditedFile, EditedFiles, is_checkpoint
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.mount.vfs.open_files import OpenFiles
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.journal import Notes, QueuedChange, Ticket
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.mount.vfs.outbox.pending_file import PendingFile, layout_of
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Content, File, find, is_external, pack_path, version_of
from ckptfs.store.store import Store
from ckptfs.system.cores import CORES
from ckptfs.system.waiting import about_to_change, about_to_wait
from ckptfs.writing.cutting import new_content
from ckptfs.writing.delta_bases import Lineage
from ckptfs.writing.drafts.draft import Revision, StoredVersion
from ckptfs.writing.drafts.spilling import MIN_SPILLED, Spiller
from ckptfs.writing.drafts.spool import Spool
from ckptfs.writing.holding import Holders

log = logging.getLogger(__name__)

_CORES_TO_SPARE = 4
_LOG_BACKLOG = 30.0  # seconds between a log's saves while the one before is still in the queue


class Flusher:
    """A save is skipped if the draft is a checkpoint that is cut short, unless `unfinished_too` is given."""

    def __init__(
        self,
        store: Store,
        lineage: Lineage,
        inodes: InodeTable,
        edited: EditedFiles,
        open_files: OpenFiles,
        queue: ChangeQueue,
        losses: Losses,
        spool: Spool,
        holders: Holders,
        write_back: bool,
    ) -> None:
        self._store = store
        self._lineage = lineage
        self._inodes = inodes
        self._edited = edited
        self._open = open_files
        self._queue = queue
        self._losses = losses
        self._spool = spool
        self._holders = holders
        self._write_back = write_back
        self._write_failures: dict[bytes, str] = {}  # for each version that was saved after a failed write, the reason

    def save(self, edited: EditedFile, *, unfinished_too: bool, durable: bool = False) -> None:
        """Queue the draft if it has changed, and wait until it is stored. Write-back waits only if `durable`."""
        about_to_wait()
        wait = durable or not self._write_back
        if (ticket := self._undo_empty_save(edited)) and wait:
            self._queue.wait(ticket)
        self._save(edited, nullcontext([]), unfinished_too, wait)

    def save_with(self, edited: EditedFile | None, first: AbstractContextManager[list[QueuedChange]]) -> None:
        """Save in one commit with the changes that `first` yields, as for a rename.

        `first` is entered under the inode lock, and undoes its work if the changes cannot be queued.
        """
        self._save(edited, first, unfinished_too=False, wait=not self._write_back, renames=True)

    def save_if_background(self, edited: EditedFile, *, unfinished_too: bool) -> None:
        """Queue the draft without waiting, unless a writer has begun whose `close` will save it."""
        self._save(edited, nullcontext([]), unfinished_too, wait=False, if_background=True)

    def note_close(self, edited: EditedFile) -> None:
        """Journal a log as it is, so that it outlives this process. Many closes then share one save."""
        with self._inodes.lock:
            if not (edited.dirty and edited.in_background) or edited.inode.unlinked or edited.is_unsafe_to_save:
                return
            if edited.noted and edited.noted[1].count == edited.draft.count:
                return
            revision = edited.draft.capture()
            for file in revision.data.spool_files():
                file.restore()
            self._note(edited, revision)

    def update_notes(self) -> None:
        """Bring the notes of logs up to date, after a name was removed or moved. The caller holds the inode lock."""
        for edited in self._edited.all():
            self._update_note(edited)

    def save_background_files(self, now: bool = False, but: EditedFile | None = None) -> None:
        """Queue the logs that have grown, and whatever else no `close` is going to save."""
        failures: list[Exception] = []
        for edited in self._edited.all():
            behind = edited.ticket and not edited.ticket.done and time.monotonic() - edited.saved_at < _LOG_BACKLOG
            try:
                self._rebase(edited)
                with self._inodes.lock:
                    if is_closed := edited.in_background and not self._open.has_writers(edited.inode):
                        self.discard_if_unsafe(edited)
                if edited.dirty and edited.in_background and (now or not behind) and edited is not but:
                    self.save_if_background(edited, unfinished_too=is_closed)
            except (CkptfsError, OSError) as error:
                failures.append(error)
            self.end_if_closed(edited)
        if failures:
            raise failures[0]

    def store_all(self, edited: EditedFile | None = None) -> None:
        """Return when all that was closed, renamed or logged so far is stored, and `edited` as it is now."""
        about_to_wait()
        try:
            self.save_background_files(now=True, but=edited)  # first, so that they share a commit
        finally:
            if edited:
                self.save(edited, unfinished_too=True, durable=True)
        self._queue.drain()
        self._losses.raise_unreported()

    def send_ahead(self, edited: EditedFile, written: int) -> None:
        """Start to send a file that is still being written, once it is large enough or room is short."""
        if not edited.spiller and edited.draft.size >= MIN_SPILLED:
            with self._inodes.lock:
                parts = edited.draft, self._spool, self._holders.new(), self._lineage.bases(edited.inode.path)
                edited.spiller = edited.spiller or Spiller(*parts, is_new=edited.may_upload_early)
        if spiller := edited.spiller:
            # With write-back, what counts is how soon the writer goes on. On a small machine uploading takes its core.
            spiller.after_write(written, early=not self._write_back or CORES >= _CORES_TO_SPARE)

    def spill_all(self) -> bool:
        """Move the bytes of all files that are being written or closed to the store. Return whether any have gone."""
        about_to_wait()
        files = self._edited.all()
        closing = [edited for edited in files if edited.saving.locked()]
        rounds = {it.spiller: it.spiller.rounds for it in files if it.spiller and it.dirty and it not in closing}
        for spiller in rounds:
            spiller.start()
        for edited in closing:
            with edited.saving:
                pass
        for spiller in rounds:
            spiller.wait()
        return bool(closing and not self._queue.failure) or any(it.rounds > before for it, before in rounds.items())

    def end_if_closed(self, edited: EditedFile) -> None:
        """Forget a draft that is saved and has no handles."""
        with self._inodes.lock:
            self._update_note(edited)
            if edited.inode not in self._open:
                self._edited.end(edited)

    def discard_if_unsafe(self, edited: EditedFile) -> None:
        """Drop a draft that is unsafe to save, so that its name leads to the stored file again, by a new inode."""
        with self._inodes.lock:
            inode = edited.inode
            if not (edited.is_unsafe_to_save and inode.parent) or inode.unlinked or edited.discarded:
                return
            about_to_change()
            self._undo_empty_save(edited)
            edited.discarded = True
            if inode.named:
                self._inodes.detach(inode.parent, inode.name)
        log.error("%s", _not_replaced(edited))

    def check_may_replace(self, inode: Inode) -> None:
        """Refuse to rename a file over another if a write to it has failed."""
        edited = self._edited.get(inode)
        reason = edited.draft.failure if edited else ""
        if not reason and isinstance(inode.entry, File) and not self._edited.is_unsaved(inode):
            reason = self._write_failures.get(inode.entry.content.id, "")
        if reason:
            raise CkptfsError(f"runs/{'/'.join(inode.path)!r} may replace no file, as a write to it failed: {reason}")

    def _note(self, edited: EditedFile, revision: Revision | None) -> None:
        self._queue.note({edited.inode.number: _note_of(edited, revision) if revision else None})
        edited.noted = (edited.inode.path, revision) if revision else None

    def _update_note(self, edited: EditedFile) -> None:
        """A failure is ignored, since the change that the note should follow is made already."""
        with suppress(OSError):
            if edited.noted and (edited.inode.unlinked or not edited.dirty):
                self._note(edited, None)
            elif edited.noted and edited.noted[0] != edited.inode.path:
                self._note(edited, edited.noted[1])

    def _undo_empty_save(self, edited: EditedFile) -> Ticket | None:
        """Put back the version that an empty save replaced, if the writes that were to follow have failed."""
        with self._inodes.lock:
            inode, file = edited.inode, edited.before_empty_save
            if not (file and edited.draft.failure) or inode.unlinked or inode.seen == file.content.id:
                return None
            put, pending = Put(pack_path(inode.path), time.time_ns(), file), self._queue.pending_file(file.content)
            ticket = self._queue.submit([QueuedChange(put, inode.seen, save=pending)], delayed=True)
            inode.entry, inode.seen = file, file.content.id
            return ticket

    def _rebase(self, edited: EditedFile) -> None:
        """Lay a draft over its last save once that is stored, since the collector will take the version before."""
        with self._inodes.lock:
            entry = edited.inode.entry
            assert isinstance(entry, File)
            if any(stored.content.id != entry.content.id for stored in edited.draft.stored_versions()) and (
                version_of(find(self._store.log.state.root, edited.inode.path)) == entry.content.id
            ):
                edited.draft.rebase(StoredVersion(entry.content, self._store.open(entry.content)))

    def _save(
        self,
        edited: EditedFile | None,
        first: AbstractContextManager[list[QueuedChange]],
        unfinished_too: bool,
        wait: bool,
        if_background: bool = False,
        renames: bool = False,
    ) -> None:
        about_to_wait()
        with edited.saving if edited else nullcontext(), _recording_problem(edited):
            pending = _prepare(edited, unfinished_too, wait, if_background) if edited else None
            failure = self._upload(pending, edited.inode) if edited and pending and wait else None
            with self._inodes.lock, first as changes:
                notes: Notes = {}
                if edited and pending and not (edited.inode.unlinked or edited.discarded):
                    changes.append(_put(edited, pending))
                    if edited.noted:
                        later = _closed_since(edited, pending)
                        notes = {edited.inode.number: _note_of(edited, later, pending.content) if later else None}
                # A file with a failed write replaces nothing that has come from elsewhere meanwhile, either.
                delayed = not wait or bool(pending and pending.revision.failure)
                ticket = self._queue.submit(changes, delayed, notes) if changes else None
                if edited and pending:
                    self._record_save(edited, pending, ticket)
                    if notes:
                        edited.noted = (edited.inode.path, later) if later else None
                if renames:
                    self.update_notes()
        if failure:
            self._queue.fail(failure)
            raise failure
        if wait and (ticket := ticket or (edited.ticket if edited else None)):
            self._queue.wait(ticket)

    def _upload(self, pending: PendingFile, inode: Inode) -> StoreError | None:
        """Send the chunks on the caller's thread, so that a large save holds up no other in the queue.

        A failure is returned, since the file is queued all the same.
        """
        if not pending.revision.appended:
            try:
                pending.send(self._store, self._lineage, inode.path, lambda: self._queue.view, self._holders)
            except StoreError as error:
                return error
        return None

    def _record_save(self, edited: EditedFile, pending: PendingFile, ticket: Ticket | None) -> None:
        inode, content = edited.inode, pending.content
        assert isinstance(inode.entry, File)
        # A child that exits before the first write closes its duplicate, which saves the file empty.
        if content.size:
            edited.before_empty_save = None
        elif inode.entry.content.size and not is_external(inode.entry):
            edited.before_empty_save = replace(inode.entry, last_whole=None)
        if pending.revision.failure:
            self._write_failures.pop(inode.entry.content.id, None)
            self._write_failures[content.id] = pending.revision.failure
        inode.entry = replace(inode.entry, content=content, mtime_ns=edited.mtime_ns)
        inode.seen = content.id
        edited.draft.mark_saved(content)
        edited.saved_count, edited.ticket, edited.saved_at = pending.revision.count, ticket, time.monotonic()


def _prepare(edited: EditedFile, unfinished_too: bool, wait: bool, if_background: bool) -> PendingFile | None:
    """Freeze and index a draft. Returns None if there is nothing to save yet."""
    if not edited.dirty or edited.inode.unlinked:
        return None
    with edited.draft.changed:
        if if_background and (not edited.in_background or edited.is_unsafe_to_save):
            return None
        if edited.is_unsafe_to_save:
            raise CkptfsError(_not_replaced(edited))
        revision = edited.draft.freeze()
    try:
        if revision.changes_nothing():
            edited.saved_count = revision.count
            return None
        layout = _layout(revision)
    except Damaged:
        if wait or not unfinished_too:
            raise
        layout = Layout()  # no later try would do better, and the publisher rescues what it cannot send
    if revision.failure and list(revision.unfilled) and not layout.truncated and _may_be_a_step(edited):
        layout = Layout(layout.format, problem=f"is cut short: {revision.failure}", truncated=True)
    empty_checkpoint = not revision.data.size and is_checkpoint(edited.inode)
    if (layout.truncated or empty_checkpoint) and not unfinished_too:
        return None
    edited.is_checkpoint |= bool(layout.format)
    if edited.is_checkpoint:
        revision = dataclasses.replace(revision, appended=False)
    if not wait:
        for file in revision.data.spool_files():
            file.restore()
    spiller, early = edited.spiller, edited.stop_early_upload()
    holder = spiller.holder if spiller and (early or spiller.has_begun) else None
    return PendingFile(revision, layout, new_content(revision.data.size, layout), early, holder)


def _put(edited: EditedFile, pending: PendingFile) -> QueuedChange:
    inode = edited.inode
    assert isinstance(inode.entry, File) and inode.parent
    file = replace(inode.entry, content=pending.content, mtime_ns=edited.mtime_ns, last_whole=None)
    created_ns = inode.parent.attributes().mtime_ns  # the directory changed when the name appeared, not now
    put = Put(pack_path(inode.path), created_ns, file, pending.revision.appended)
    return QueuedChange(put, inode.seen, save=pending)


def _closed_since(edited: EditedFile, pending: PendingFile) -> Revision | None:
    """The log as it was last closed, if that was after `pending` was frozen. It then follows that save."""
    if edited.noted and edited.noted[1].count > pending.revision.count:
        return dataclasses.replace(edited.noted[1], previous=pending.content)
    return None


def _note_of(edited: EditedFile, revision: Revision, after: Content | None = None) -> QueuedChange:
    put = _put(edited, PendingFile(revision, Layout(), new_content(revision.data.size, Layout())))
    return dataclasses.replace(put, seen=after.id) if after else put


def _may_be_a_step(edited: EditedFile) -> bool:
    """Whether a file could be a checkpoint, even in a format that no adapter reads, or under a temporary name."""
    name = edited.inode.name
    return edited.is_checkpoint or file_names.suggests_a_checkpoint(name) or file_names.is_temporary(name)


def _not_replaced(edited: EditedFile) -> str:
    path = "/".join(edited.inode.path)
    return f"runs/{path!r} keeps its stored version, as a write to it failed: {edited.draft.failure}"


@contextmanager
def _recording_problem(edited: EditedFile | None) -> Iterator[None]:
    """Keep the reason why a save failed, for `status`, until one succeeds."""
    try:
        yield
    except (CkptfsError, OSError) as error:
        if edited and not edited.is_unsafe_to_save:
            edited.problem = f"runs/{'/'.join(edited.inode.path)!r} is not saved yet: {error}"
        raise
    if edited:
        edited.problem = ""


def _layout(revision: Revision) -> Layout:
    """Index a revision. An append cannot turn another file into a checkpoint, so its start is not fetched to see."""
    previous = revision.previous
    if revision.appended and previous and previous.size > HEADER_BYTES and not previous.format:
        return Layout()
    return layout_of(revision)
