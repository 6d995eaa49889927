"""Open files: reading, writing, and what close and fsync mean."""

import errno
import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import blocks
from ckptfs.errors import CkptfsError
from ckptfs.store.backend import Bytes
from ckptfs.store.entries import File, is_plain, version_of
from ckptfs.store.plain_blocks import Changed
from ckptfs.store.reader import Reader
from ckptfs.tree.conflicts import is_pinned
from ckptfs.tree.contents import StoredContents
from ckptfs.tree.derived import Blob
from ckptfs.tree.draft import Frozen, Layer, Origin
from ckptfs.tree.edited import Edited, EditedFiles
from ckptfs.tree.freshness import Freshness
from ckptfs.tree.inodes import Inode, InodeTable
from ckptfs.tree.lineage import Lineage
from ckptfs.tree.namespace import Namespace, failure
from ckptfs.tree.publisher import Publisher
from ckptfs.tree.ranges import RangeMap
from ckptfs.tree.runs import Runs
from ckptfs.tree.waiting import about_to_wait

log = logging.getLogger(__name__)

_LOG_BACKLOG = 30.0  # seconds between a log's saves while the one before is still in the queue


@dataclass(eq=False)
class Handle:
    inode: Inode
    flags: int
    source: Source | None  # None if the file had a draft when it was opened
    fresh: bool = False  # it began with an empty file that nobody else had open
    released: bool = False

    @property
    def writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY and not self.released

    @property
    def append(self) -> bool:
        return bool(self.flags & os.O_APPEND)

    @property
    def saves_on_close(self) -> bool:
        """A reader's close is no moment to save, unless opening it made the file."""
        return not self.append and (self.fresh or self.flags & os.O_ACCMODE != os.O_RDONLY)


class Handles:
    def __init__(
        self,
        lock: threading.RLock,
        inodes: InodeTable,
        names: Namespace,
        runs: Runs,
        contents: StoredContents,
        lineage: Lineage,
        publisher: Publisher,
        edited: EditedFiles,
        freshness: Freshness,
    ) -> None:
        self._lock = lock
        self._inodes = inodes
        self._names = names
        self._runs = runs
        self._contents = contents
        self._lineage = lineage
        self._publisher = publisher
        self._edited = edited
        self._freshness = freshness
        self._open: dict[Inode, set[Handle]] = {}

    def create(self, parent: int, name: str, mode: int, flags: int) -> Handle:
        """Adds a hold for the name, as a lookup does."""
        inode = self._runs.create(parent, name, mode, append=bool(flags & os.O_APPEND))
        with self._lock:
            return self._add(inode, flags, None, fresh=True)

    def open(self, number: int, flags: int, insist: bool = False) -> Handle:
        """Raises ESTALE if the name now leads to another inode, unless the caller has just looked and `insist`s."""
        inode = self._inodes[number]
        writable, append = flags & os.O_ACCMODE != os.O_RDONLY, bool(flags & os.O_APPEND)
        if writable or flags & os.O_TRUNC:
            self._runs.check_writable(inode, may_wait=not append)
        if not (append or insist or inode.is_control or self._edited.unsaved(inode)):
            if isinstance(inode.entry, File) and not writable and not self._freshness.problem:
                self._contents.store.expect_read(inode.entry.content)  # while the log is looked at
            self._freshness.prefer()
        if is_plain(inode.entry) and inode.parent and not insist:
            self._names.list_plain_for(inode.parent, inode.name)
        if not (insist or inode.unlinked or self._names.is_current(inode)):
            raise failure(errno.ESTALE)
        if isinstance(inode.entry, Blob):
            about_to_wait()
            source = inode.entry.open()
            with self._lock:
                return self._add(inode, flags, source)
        with self._lock:
            assert isinstance(inode.entry, File) and inode.parent
            if inode.entry.pinned and (writable or flags & os.O_TRUNC):
                raise failure(errno.EPERM)
            content, others = inode.entry.content, self._open.get(inode, ())
            if flags & os.O_TRUNC:
                may_be_mapped = content.format or content.key
                if may_be_mapped and others and not insist and not any(handle.writable for handle in others):
                    # A loaded checkpoint may be mapped. Its readers keep this inode, and the writer gets another.
                    self._inodes.unname(inode.parent, inode.name)
                    raise failure(errno.ESTALE)
                if not append:
                    self._publisher.check_directory(inode.parent.path)
                self._truncate(inode, 0)
            self._lineage.note(inode.path, content)
            stored = None if self._edited.get(inode) else self._contents.open_whole(content)
            if isinstance(stored, Reader):
                stored.reads_all = content.format not in ("", "safetensors")  # whose loaders often pick single tensors
            return self._add(inode, flags, stored, fresh=bool(flags & os.O_TRUNC) and not others)

    def read(self, handle: Handle, offset: int, length: int) -> Bytes:
        if edited := self._edited.get(handle.inode):
            return edited.draft.read(offset, length)
        source = handle.source
        assert source
        if isinstance(source, Reader) and (data := source.view_if_ready(offset, length)) is not None:
            return data
        about_to_wait()
        return source.view(offset, length) if isinstance(source, Reader) else source.read(offset, length)

    def write(self, handle: Handle, offset: int, data: bytes) -> None:
        if not handle.append:
            self._publisher.make_room()
        with self._lock:
            edited = self._edited.start(handle.inode)
            edited.mtime_ns, edited.lazy = time.time_ns(), handle.append
        try:
            edited.draft.write(offset, data, handle.append)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            about_to_wait()
            self._free_disk()
            edited.draft.write(offset, data, handle.append)
        if not handle.append:
            self._edited.upload_early(edited)

    def truncate(self, number: int, size: int, by_handle: bool) -> None:
        inode = self._inodes[number]
        self._runs.check_writable(inode)
        if not by_handle:
            self._freshness.prefer()
            about_to_wait()
            if not self._names.is_current(inode):
                raise failure(errno.ESTALE)
            if is_pinned(inode.entry):
                raise failure(errno.EPERM)
        with self._lock:
            edited = self._truncate(inode, size)
        if not by_handle:  # no close will follow
            try:
                self._edited.save(edited, unfinished_too=True, wait=not self._edited.write_back)
            finally:
                self._end_if_closed(edited)

    def flush(self, handle: Handle) -> None:
        """Each `close` of each duplicate comes here, so this is not the end of the file."""
        edited = self._edited.get(handle.inode)
        if edited and handle.saves_on_close:
            self._edited.save(edited, unfinished_too=False, wait=not self._edited.write_back)

    def fsync(self, handle: Handle) -> None:
        about_to_wait()
        if edited := self._edited.get(handle.inode):
            self._edited.save(edited, unfinished_too=True, wait=True)
        elif not handle.inode.derived:
            self._publisher.drain()

    def release(self, handle: Handle) -> None:
        """The last duplicate and the last mapping are gone. Nobody hears of an error here."""
        inode = handle.inode
        edited = self._edited.get(inode)
        handle.released = True
        try:
            if edited and edited.dirty and not self._has_writers(inode):
                edited.lazy = True  # from here on, a flush does not miss it
                if handle.saves_on_close:
                    self._edited.save(edited, unfinished_too=True, wait=False)
        except (CkptfsError, OSError) as error:
            log.error("runs/%r is not saved yet: %s", "/".join(inode.path), error)
        with self._lock:
            self._open[inode].remove(handle)
            if not self._open[inode]:
                del self._open[inode]
            if edited:
                self._end_if_closed(edited)
            self._inodes.release(inode)

    def save_lazy(self, now: bool = False) -> None:
        """Queue the logs that have grown, and whatever else no `close` is going to save."""
        failures: list[Exception] = []
        for edited in self._edited.all():
            behind = edited.ticket and not edited.ticket.done and time.monotonic() - edited.saved_at < _LOG_BACKLOG
            try:
                if edited.dirty and edited.lazy and (now or not behind):
                    self._edited.save(edited, unfinished_too=not self._has_writers(edited.inode), wait=False)
            except (CkptfsError, OSError) as error:
                failures.append(error)
            self._end_if_closed(edited)
        if failures:
            raise failures[0]

    def being_written(self) -> list[str]:
        return ["/".join(e.inode.path) for e in self._edited.all() if e.dirty and not e.lazy and not e.inode.unlinked]

    def hold_deleted(self) -> None:
        """Copy to the spool what is open here and no longer in the tree, before the collector can take it."""
        with self._lock:
            opened = [(inode, list(handles)) for inode, handles in self._open.items()]
        for inode, handles in opened:
            edited = self._edited.get(inode)
            layers = list(edited.draft.layers) if edited else []
            users = [*(() if edited else handles), *{layer for _, _, layer in layers if isinstance(layer, Origin)}]
            users = [user for user in users if user.source and not isinstance(user.source, Frozen)]
            if users and self._is_gone(inode):
                assert users[0].source
                with suppress(Changed):  # it is too late, as its reader will hear
                    copy = self._copy(users[0].source)
                    for user in users:
                        user.source = copy

    def _has_writers(self, inode: Inode) -> bool:
        with self._lock:
            return any(handle.writable for handle in self._open.get(inode, ()))

    def _is_gone(self, inode: Inode) -> bool:
        if inode.derived or not self._edited.unsaved(inode):
            return not self._names.is_current(inode)
        return version_of(self._names.entry(inode)) != inode.seen

    def _copy(self, source: Source) -> Frozen:
        file, size = self._publisher.spool.new_file(), 0
        for block in blocks(source):
            file.write(size, block)
            size += len(block)
        return Frozen(size, RangeMap[Layer]([(0, size, file)]))

    def _add(self, inode: Inode, flags: int, source: Source | None, fresh: bool = False) -> Handle:
        handle = Handle(inode, flags, source, fresh)
        self._open.setdefault(inode, set()).add(handle)
        inode.holds += 1
        if fresh and (edited := self._edited.get(inode)):
            edited.lazy = handle.append
        return handle

    def _truncate(self, inode: Inode, size: int) -> Edited:
        edited = self._edited.start(inode)
        edited.draft.truncate(size)
        edited.mtime_ns = time.time_ns()
        if size == 0:
            edited.stop_early_upload()
            edited.may_upload_early = True
        return edited

    def _end_if_closed(self, edited: Edited) -> None:
        with self._lock:
            if edited.inode not in self._open:
                self._edited.end(edited)

    def _free_disk(self) -> None:
        with suppress(CkptfsError):
            self._publisher.drain()
        self._contents.store.cache.clear()
        self._publisher.spool.wait_for_jobs()  # files that were released may still hold their room
