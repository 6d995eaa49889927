"""The files of runs/ that have drafts, and when a draft becomes a save."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptfs.adapters.layout import Layout
from ckptfs.errors import StoreError
from ckptfs.store.chunks import CORES
from ckptfs.store.edits import Put
from ckptfs.store.entries import Content, File, pack_path
from ckptfs.tree import steps
from ckptfs.tree.conflicts import Change
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.draft import Draft, Frozen, Layer, Origin, Revision
from ckptfs.tree.early_upload import EarlyUpload
from ckptfs.tree.ingest import new_content
from ckptfs.tree.inodes import Inode, InodeTable
from ckptfs.tree.journal import Ticket
from ckptfs.tree.lineage import Lineage
from ckptfs.tree.publisher import Publisher
from ckptfs.tree.ranges import RangeMap
from ckptfs.tree.save import Save, layout_of
from ckptfs.tree.waiting import about_to_wait, stop_if_abandoned

_CORES_TO_SPARE = 4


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

    @property
    def dirty(self) -> bool:
        return self.draft.count != self.saved_count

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
            inode.holds += 1
        return self._edited[inode]

    def end(self, edited: Edited) -> None:
        """Forget a draft that has no handles, unless it still has to be saved. The caller holds the lock."""
        if (edited.inode.unlinked or not edited.dirty) and self._edited.get(edited.inode) is edited:
            edited.stop_early_upload()
            del self._edited[edited.inode]
            self._inodes.release(edited.inode)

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
        self.save_with(edited, list, unfinished_too=unfinished_too, wait=wait)

    def save_with(
        self, edited: Edited | None, first: Callable[[], list[Change]], *, unfinished_too: bool, wait: bool
    ) -> None:
        """As `save`, in one commit with the changes that `first` makes under the lock."""
        with edited.saving if edited else threading.Lock():
            sealed = self._seal(edited, unfinished_too, wait) if edited else None
            with self._lock:
                changes = first()
                if edited and sealed and not edited.inode.unlinked:
                    changes.append(self._change(edited.inode, edited.mtime_ns, sealed.save))
                ticket = self._publisher.submit(changes, delayed=not wait) if changes else None
                if edited and sealed:
                    self._saved(edited, sealed.save, ticket)
        if sealed and sealed.failure:
            self._publisher.fail(sealed.failure)
            raise sealed.failure
        if wait and (ticket := ticket or (edited.ticket if edited else None)):
            self._publisher.wait(ticket)

    def _seal(self, edited: Edited, unfinished_too: bool, upload_now: bool) -> Sealed | None:
        if not edited.dirty or edited.inode.unlinked:
            return None
        revision = edited.draft.freeze()
        if revision.changes_nothing():
            edited.saved_count = revision.count
            return None
        layout = _layout(revision)
        empty_checkpoint = not revision.data.size and steps.names_a_checkpoint(edited.inode.name)
        if (layout.truncated or empty_checkpoint) and not unfinished_too:
            return None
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
    def _change(inode: Inode, mtime_ns: int, save: Save) -> Change:
        assert isinstance(inode.entry, File) and inode.parent
        file = replace(inode.entry, content=save.content, mtime_ns=mtime_ns, last_whole=None)
        appended = save.revision.appended and not save.layout.format
        created_ns = inode.parent.attributes().mtime_ns  # the directory changed when the name appeared, not now
        return Change(Put(pack_path(inode.path), created_ns, file, appended), inode.seen, save=save)

    @staticmethod
    def _saved(edited: Edited, save: Save, ticket: Ticket | None) -> None:
        inode = edited.inode
        assert isinstance(inode.entry, File)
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


def _layout(revision: Revision) -> Layout:
    """An append to a file that was no checkpoint leaves it none, and so needs nothing from the store."""
    previous = revision.previous
    if revision.appended and previous and previous.size > 4096 and not previous.format:
        return Layout()
    return layout_of(revision)
