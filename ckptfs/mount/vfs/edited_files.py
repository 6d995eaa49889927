"""The files of runs/ that have a draft, and what is known about each one's last save."""

import threading
import time
from dataclasses import dataclass, field

from ckptfs.adapters import registry
from ckptfs.catalog import file_names
from ckptfs.catalog.contents import StoredContents
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.mount.vfs.outbox.journal import Ticket
from ckptfs.store.log.entries import Content, File, Path
from ckptfs.system.waiting import about_to_change, stop_if_abandoned
from ckptfs.writing.drafts.draft import Backing, Draft, FrozenDraft, Revision, StoredVersion
from ckptfs.writing.drafts.early_upload import EarlyUpload
from ckptfs.writing.drafts.ranges import RangeMap
from ckptfs.writing.drafts.spilling import Spiller
from ckptfs.writing.drafts.spool import Spool

HEADER_BYTES = 4096  # enough of a file to recognize its format


@dataclass(eq=False)
class EditedFile:
    inode: Inode
    draft: Draft
    saved_count: int  # the draft's count at its last save; -1 for a file that has never been saved
    mtime_ns: int
    in_background: bool = False  # no `close` will save it: it is a log, or its last writer is gone
    ticket: Ticket | None = None  # of its last save
    saved_at: float = 0.0
    spiller: Spiller | None = None  # once it is large
    may_upload_early: bool = False
    saving: threading.Lock = field(default_factory=threading.Lock)
    is_checkpoint: bool = False  # as far as is known. Any other file that is appended to counts as a log
    inspected_size: int = 0  # its size at the last `detect_checkpoint`
    before_empty_save: File | None = None  # what its last save replaced, if that save was empty
    noted: tuple[Path, Revision] | None = None  # a log as it was last closed, until that is queued
    discarded: bool = False
    problem: str = ""  # why its last save did not reach the queue

    @property
    def dirty(self) -> bool:
        return self.draft.count != self.saved_count and not self.discarded

    @property
    def is_unsafe_to_save(self) -> bool:
        """Whether a write has failed, so that a save would damage the stored version.

        What is left may still be saved as a new file, or as the end of a log.
        """
        if not (self.draft.failure and self.inode.seen):
            return False
        assert isinstance(self.inode.entry, File)
        content = self.inode.entry.content
        is_whole_checkpoint = (content.format or (self.is_checkpoint and content.size)) and not content.truncated
        replaces = self.before_empty_save or content.id != self.inode.seen or not self.draft.keeps(content.size)
        return bool(is_whole_checkpoint or replaces)

    def set_mtime(self, mtime_ns: int) -> None:
        about_to_change()
        self.mtime_ns = mtime_ns

    def save_in_background(self, enabled: bool) -> None:
        about_to_change()
        self.in_background = enabled

    def truncate(self, size: int) -> None:
        self.save_in_background(False)
        self.draft.truncate(size)
        self.set_mtime(time.time_ns())
        if size == 0:
            self.stop_early_upload()
            self.spiller, self.may_upload_early = None, True

    def detect_checkpoint(self) -> None:
        """Check whether an adapter recognizes the bytes: each time they double, and only if all of them are local."""
        size = self.draft.size
        if not self.is_checkpoint and (self.inspected_size < HEADER_BYTES or size >= 2 * self.inspected_size):
            self.inspected_size = size
            if self.draft.is_local():
                self.is_checkpoint = any(adapter.claims(self.draft) for adapter in registry.all_adapters())

    def stop_early_upload(self) -> EarlyUpload | None:
        self.may_upload_early = False
        return self.spiller.stop_early_upload() if self.spiller else None


class EditedFiles:
    """The table of edited files, by inode. It changes only under the inode lock."""

    def __init__(self, inodes: InodeTable, contents: StoredContents, spool: Spool) -> None:
        self._inodes = inodes
        self._contents = contents
        self._spool = spool
        self._edited: dict[Inode, EditedFile] = {}

    def get(self, inode: Inode) -> EditedFile | None:
        return self._edited.get(inode)

    def all(self) -> list[EditedFile]:
        with self._inodes.lock:
            return list(self._edited.values())

    def is_unsaved(self, inode: Inode) -> bool:
        edited = self._edited.get(inode)
        return bool(edited and edited.dirty)

    def unsaved_below(self, directory: Inode) -> list[EditedFile]:
        def is_below(inode: Inode) -> bool:
            while inode.parent and inode.named:
                inode = inode.parent
                if inode is directory:
                    return True
            return False

        return [edited for edited in self.all() if edited.dirty and is_below(edited.inode)]

    def being_written(self) -> list[str]:
        """The paths of the files that a `close` has still to save."""
        unsaved = (edited for edited in self.all() if edited.dirty and not edited.in_background)
        return ["/".join(edited.inode.path) for edited in unsaved if not edited.inode.unlinked]

    def failed_to_queue(self) -> list[EditedFile]:
        return [edited for edited in self.all() if edited.problem and edited.dirty and not edited.inode.unlinked]

    def check_may_delete(self, inode: Inode) -> None:
        """Refuse a delete while another file, a checkpoint, is closed and not queued: this may be its predecessor."""
        for edited in self.failed_to_queue():
            if edited.is_checkpoint and edited.inode is not inode:
                raise CkptfsError(edited.problem)

    def start(self, inode: Inode, new: bool = False) -> EditedFile:
        """Return a file's entry, and give it a draft if it has none. The caller holds the inode lock."""
        if not new:
            stop_if_abandoned()
        if inode not in self._edited:
            assert isinstance(inode.entry, File)
            content = inode.entry.content
            draft = Draft(self._spool, self._bytes_of(content), None if new else content)
            self._edited[inode] = EditedFile(
                inode, draft, -new, inode.entry.mtime_ns, may_upload_early=new, is_checkpoint=is_checkpoint(inode)
            )
            self._inodes.hold(inode)
        return self._edited[inode]

    def end(self, edited: EditedFile) -> None:
        """Forget a draft that has no handles, unless it still has to be saved. The caller holds the inode lock."""
        if (edited.inode.unlinked or not edited.dirty) and self._edited.get(edited.inode) is edited:
            edited.stop_early_upload()
            del self._edited[edited.inode]
            self._inodes.release(edited.inode)
            if edited.draft.failure or edited.problem or (edited.spiller and edited.spiller.has_begun):
                self._spool.schedule_sweep()

    def _bytes_of(self, content: Content) -> FrozenDraft:
        source = self._contents.open_whole(content)
        if isinstance(source, FrozenDraft):
            return source
        whole = [(0, content.size, StoredVersion(content, source))] if content.size else []
        return FrozenDraft(content.size, RangeMap[Backing](whole))


def is_checkpoint(inode: Inode) -> bool:
    """Whether a file's name, or the format of its last save, shows it to be a checkpoint."""
    return isinstance(inode.entry, File) and bool(
        inode.entry.content.format or file_names.names_a_checkpoint(inode.name)
    )
