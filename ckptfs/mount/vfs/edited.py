"""The files of runs/ that have drafts, and when a draft becomes a save."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptfs.adapters import registry
from ckptfs.adapters.layout import Layout
from ckptfs.catalog import file_names
from ckptfs.catalog.contents import StoredContents
from ckptfs.errors import CkptfsError, Damaged, StoreError
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.mount.vfs.outbox.draft import Draft, Frozen, Layer, Origin, Revision
from ckptfs.mount.vfs.outbox.early_upload import EarlyUpload
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.mount.vfs.outbox.pending_file import Save, layout_of
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.outbox.ranges import RangeMap
from ckptfs.mount.vfs.waiting import about_to_wait, stop_if_abandoned
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Content, File, find, is_external, pack_path, version_of
from ckptfs.system.cores import CORES
from ckptfs.writing.cutting import new_content
from ckptfs.writing.delta_bases import Lineage

log = logging.getLogger(__name__)

_CORES_TO_SPARE = 4
_HEAD = 4096  # a format shows within so many bytes


@dataclass(eq=False)
class Edited:
    inode: Inode
    draft: Draft
    saved_count: int  # the draft's count at its last save; -1 for a file that has never been saved
    mtime_ns: int
    lazy: bool = False  # saved in the background: a log, or a file whose last handle is gone
    ticket: Ticket | None = None
    saved_at: float = 0.0
    early: EarlyUpload | None = None
    may_upload_early: bool = False
    saving: threading.Lock = field(default_factory=threading.Lock)
    is_checkpoint: bool = False  # as far as is known. Appends to any other file are a log's
    sniffed_size: int = 0
    emptied: File | None = None  # what its last save replaced, if that save was empty
    discarded: bool = False
    problem: str = ""  # why its last save did not reach the queue

    @property
    def dirty(self) -> bool:
        return self.draft.count != self.saved_count and not self.discarded

    @property
    def would_harm(self) -> bool:
        """Whether a write has failed, and saving the rest would do more than start a file or lengthen a log."""
        if not (self.draft.failure and self.inode.seen):
            return False
        assert isinstance(self.inode.entry, File)
        content = self.inode.entry.content
        is_whole_checkpoint = (content.format or (self.is_checkpoint and content.size)) and not content.truncated
        replaces = self.emptied or content.id != self.inode.seen or not self.draft.keeps(content.size)
        return bool(is_whole_checkpoint or replaces)

    def sniff(self) -> None:
        """See whether the bytes have become a checkpoint's. It is done seldom, and never needs the store."""
        size = self.draft.size
        if not self.is_checkpoint and (self.sniffed_size < _HEAD or size >= 2 * self.sniffed_size):
            self.sniffed_size = size
            if not self.draft.origins():
                self.is_checkpoint = any(adapter.claims(self.draft) for adapter in registry.all_adapters())

    def stop_early_upload(self) -> EarlyUpload | None:
        early, self.early, self.may_upload_early = self.early, None, False
        if early:
            early.stop()
        return early


@dataclass(frozen=True)
class Sealed:
    """A save that is ready for the queue."""

    save: Save
    failure: StoreError | None


class EditedFiles:
    def __init__(
        self,
        lock: threading.RLock,
        inodes: InodeTable,
        contents: StoredContents,
        lineage: Lineage,
        publisher: Publisher,
        write_back: bool,
    ) -> None:
        self._lock = lock
        self._inodes = inodes
        self._contents = contents
        self._lineage = lineage
        self._publisher = publisher
        self._edited: dict[Inode, Edited] = {}
        self._spoiled: dict[bytes, str] = {}  # the versions that were saved after a write had failed, and its reason
        self.write_back = write_back

    def get(self, inode: Inode) -> Edited | None:
        return self._edited.get(inode)

    def all(self) -> list[Edited]:
        with self._lock:
            return list(self._edited.values())

    def unsaved(self, inode: Inode) -> bool:
        edited = self._edited.get(inode)
        return bool(edited and edited.dirty)

    def unsaved_below(self, directory: Inode) -> list[Edited]:
        def below(inode: Inode) -> bool:
            while inode.parent and inode.named:
                inode = inode.parent
                if inode is directory:
                    return True
            return False

        return [edited for edited in self.all() if edited.dirty and below(edited.inode)]

    def start(self, inode: Inode, new: bool = False) -> Edited:
        """The draft of a file, made if it has none. The caller holds the lock."""
        if not new:
            stop_if_abandoned()
        if inode not in self._edited:
            assert isinstance(inode.entry, File)
            content = inode.entry.content
            draft = Draft(self._publisher.spool, self._bytes_of(content), None if new else content)
            self._edited[inode] = Edited(inode, draft, -new, inode.entry.mtime_ns, may_upload_early=new)
            self._edited[inode].is_checkpoint = is_checkpoint(inode)
            inode.holds += 1
        return self._edited[inode]

    def end(self, edited: Edited) -> None:
        """Forget a draft that has no handles, unless it still has to be saved. The caller holds the lock."""
        if (edited.inode.unlinked or not edited.dirty) and self._edited.get(edited.inode) is edited:
            edited.stop_early_upload()
            del self._edited[edited.inode]
            self._inodes.release(edited.inode)
            self._publisher.spool.sweep_due |= bool(edited.draft.failure or edited.problem)

    def discard(self, edited: Edited) -> None:
        """Drop a draft that `would_harm`, so that its name leads to the stored file again, by a new inode."""
        with self._lock:
            inode = edited.inode
            if not (edited.would_harm and inode.parent) or inode.unlinked or edited.discarded:
                return
            self.undo_emptying(edited, wait=False)
            edited.discarded = True
            if inode.named:
                self._inodes.unname(inode.parent, inode.name)
        log.error("%s", _not_replaced(inode, edited.draft.failure))

    def undo_emptying(self, edited: Edited, wait: bool) -> None:
        """Put back the version that a draft's empty save replaced, if the writes that were to follow have failed."""
        with self._lock:
            inode, file = edited.inode, edited.emptied
            if not (file and edited.draft.failure) or inode.unlinked or inode.seen == file.content.id:
                return
            put, save = Put(pack_path(inode.path), time.time_ns(), file), self._publisher.pending_save(file.content)
            ticket = self._publisher.submit([QueuedChange(put, inode.seen, save=save)], delayed=True)
            inode.entry, inode.seen = file, file.content.id
        if wait:
            self._publisher.wait(ticket)

    def check_may_replace(self, inode: Inode) -> None:
        """Refuse to rename a file over another if a write to it has failed."""
        edited = self._edited.get(inode)
        reason = edited.draft.failure if edited else ""
        if not reason and isinstance(inode.entry, File) and not self.unsaved(inode):
            reason = self._spoiled.get(inode.entry.content.id, "")
        if reason:
            raise CkptfsError(f"runs/{'/'.join(inode.path)!r} may replace no file, as a write to it failed: {reason}")

    def check_none_stuck(self, but: Inode) -> None:
        """Refuse a delete that would overtake a checkpoint that was closed and could not be queued."""
        for edited in self.stuck():
            if edited.is_checkpoint and edited.inode is not but:
                raise CkptfsError(edited.problem)

    def stuck(self) -> list[Edited]:
        return [edited for edited in self.all() if edited.problem and edited.dirty and not edited.inode.unlinked]

    def rebase(self, edited: Edited) -> None:
        """Lay a draft over its last save once that is stored, since the collector will take the version before."""
        store = self._contents.store
        with self._lock:
            entry = edited.inode.entry
            assert isinstance(entry, File)
            if any(origin.content.id != entry.content.id for origin in edited.draft.origins()) and (
                version_of(find(store.log.state.root, edited.inode.path)) == entry.content.id
            ):
                edited.draft.rebase(Origin(entry.content, store.open(entry.content)))

    def upload_early(self, edited: Edited) -> None:
        # With write-back, what counts is how soon the writer goes on, and on a small machine uploading takes its core.
        if self.write_back and CORES < _CORES_TO_SPARE:
            return
        if edited.may_upload_early and (file := EarlyUpload.first_file(edited.draft)):
            edited.may_upload_early = False
            upload = self._contents.store.upload()
            edited.early = EarlyUpload(edited.draft, file, upload, self._lineage.bases(edited.inode.path))

    def save(self, edited: Edited, *, unfinished_too: bool, wait: bool) -> None:
        """Queue the draft if it has changed, and with `wait`, return when it is stored."""
        about_to_wait()
        self.undo_emptying(edited, wait)
        self.save_with(edited, nullcontext([]), unfinished_too=unfinished_too, wait=wait)

    def save_if_lazy(self, edited: Edited, *, unfinished_too: bool) -> None:
        """As `save` with no wait, unless a writer whose `close` will save it has begun meanwhile."""
        about_to_wait()
        self.save_with(edited, nullcontext([]), unfinished_too=unfinished_too, wait=False, if_lazy=True)

    def save_with(
        self,
        edited: Edited | None,
        first: AbstractContextManager[list[QueuedChange]],
        *,
        unfinished_too: bool,
        wait: bool,
        if_lazy: bool = False,
    ) -> None:
        """As `save`, in one commit with the changes that `first` makes under the lock, and undoes after a failure."""
        with edited.saving if edited else threading.Lock(), _noting_problem(edited):
            sealed = self._seal(edited, unfinished_too, wait, if_lazy) if edited else None
            with self._lock, first as changes:
                if edited and sealed and not (edited.inode.unlinked or edited.discarded):
                    changes.append(self._change(edited.inode, edited.mtime_ns, sealed.save))
                # A file with a failed write replaces nothing that has come from elsewhere meanwhile, either.
                delayed = not wait or bool(sealed and sealed.save.revision.failure)
                ticket = self._publisher.submit(changes, delayed) if changes else None
                if edited and sealed:
                    self._saved(edited, sealed.save, ticket)
        if sealed and sealed.failure:
            self._publisher.fail(sealed.failure)
            raise sealed.failure
        if wait and (ticket := ticket or (edited.ticket if edited else None)):
            self._publisher.wait(ticket)

    def _seal(self, edited: Edited, unfinished_too: bool, upload_now: bool, if_lazy: bool) -> Sealed | None:
        if not edited.dirty or edited.inode.unlinked:
            return None
        with edited.draft.changed:
            if if_lazy and (not edited.lazy or edited.would_harm):
                return None
            if edited.would_harm:
                raise CkptfsError(_not_replaced(edited.inode, edited.draft.failure))
            revision = edited.draft.freeze()
        try:
            if revision.changes_nothing():
                edited.saved_count = revision.count
                return None
            layout = _layout(revision)
        except Damaged:
            if upload_now or not unfinished_too:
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
        if not upload_now:
            for file in revision.data.spool_files():
                file.restore()
        save = Save(revision, layout, new_content(revision.data.size, layout), edited.stop_early_upload())
        # The caller's own thread sends the chunks, so that a large save holds up no other in the queue.
        if upload_now and not revision.appended:
            store = self._contents.store
            try:
                save.stage(store, self._lineage, edited.inode.path, store.upload()).finish()
            except StoreError as error:
                return Sealed(save, error)
        return Sealed(save, None)

    @staticmethod
    def _change(inode: Inode, mtime_ns: int, save: Save) -> QueuedChange:
        assert isinstance(inode.entry, File) and inode.parent
        file = replace(inode.entry, content=save.content, mtime_ns=mtime_ns, last_whole=None)
        created_ns = inode.parent.attributes().mtime_ns  # the directory changed when the name appeared, not now
        return QueuedChange(Put(pack_path(inode.path), created_ns, file, save.revision.appended), inode.seen, save=save)

    def _saved(self, edited: Edited, save: Save, ticket: Ticket | None) -> None:
        inode = edited.inode
        assert isinstance(inode.entry, File)
        # A shell's `>` closes a duplicate before the first write, which saves the file empty.
        if save.content.size:
            edited.emptied = None
        elif inode.entry.content.size and not is_external(inode.entry):
            edited.emptied = replace(inode.entry, last_whole=None)
        if save.revision.failure:
            self._spoiled.pop(inode.entry.content.id, None)
            self._spoiled[save.content.id] = save.revision.failure
        inode.entry = replace(inode.entry, content=save.content, mtime_ns=edited.mtime_ns)
        inode.seen = save.content.id
        edited.draft.became(save.content)
        edited.saved_count, edited.ticket, edited.saved_at = save.revision.count, ticket, time.monotonic()

    def _bytes_of(self, content: Content) -> Frozen:
        source = self._contents.open_whole(content)
        if isinstance(source, Frozen):
            return source
        return Frozen(
            content.size, RangeMap[Layer]([(0, content.size, Origin(content, source))] if content.size else [])
        )


def is_checkpoint(inode: Inode) -> bool:
    """By its name or its last save."""
    return isinstance(inode.entry, File) and bool(
        inode.entry.content.format or file_names.names_a_checkpoint(inode.name)
    )


def _may_be_a_step(edited: Edited) -> bool:
    """Even in a format that no adapter reads, or under the name that it has before a rename."""
    name = edited.inode.name
    return edited.is_checkpoint or file_names.suggests_a_checkpoint(name) or file_names.is_temporary(name)


def _not_replaced(inode: Inode, reason: str) -> str:
    return f"runs/{'/'.join(inode.path)!r} keeps its stored version, as a write to it failed: {reason}"


@contextmanager
def _noting_problem(edited: Edited | None) -> Iterator[None]:
    try:
        yield
    except (CkptfsError, OSError) as error:
        if edited and not edited.would_harm:
            edited.problem = f"runs/{'/'.join(edited.inode.path)!r} is not saved yet: {error}"
        raise
    if edited:
        edited.problem = ""


def _layout(revision: Revision) -> Layout:
    """An append to a file that was no checkpoint leaves it none, and so needs nothing from the store."""
    previous = revision.previous
    if revision.appended and previous and previous.size > _HEAD and not previous.format:
        return Layout()
    return layout_of(revision)
