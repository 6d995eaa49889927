"""Open files: reading, writing, and what close and fsync mean."""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from ckptfs.adapters.layout import Source
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.nodes import Blob
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.edited import Edited, EditedFiles, is_checkpoint
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.mount.vfs.namespace import Namespace, failure
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.outbox.spool import is_full
from ckptfs.mount.vfs.runs import Runs
from ckptfs.mount.vfs.waiting import WouldWait, about_to_wait
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.log.entries import Directory, File, is_external
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.delta_bases import Lineage

log = logging.getLogger(__name__)

_LOG_BACKLOG = 30.0  # seconds between a log's saves while the one before is still in the queue


@dataclass(eq=False)
class Handle:
    inode: Inode
    flags: int
    source: Source | None  # None if the file had a draft when it was opened
    fresh: bool = False  # it began with an empty file that nobody else had open
    released: bool = False
    tree: Directory | None = None  # runs/ as it was when a file in models/ was opened

    @property
    def writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY and not self.released

    @property
    def append(self) -> bool:
        return bool(self.flags & os.O_APPEND)

    def is_logging(self, edited: Edited) -> bool:
        """Appends are saved in the background, unless they are a checkpoint's data."""
        return self.append and not edited.is_checkpoint

    def saves_on_close(self, edited: Edited) -> bool:
        """A reader's close is no moment to save, unless opening it made the file."""
        return not self.is_logging(edited) and (self.fresh or self.flags & os.O_ACCMODE != os.O_RDONLY)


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
        writable = flags & os.O_ACCMODE != os.O_RDONLY
        append = bool(flags & os.O_APPEND) and not is_checkpoint(inode)  # to a log, which waits for nothing
        if writable or flags & os.O_TRUNC:
            self._runs.check_writable(inode, may_wait=not append)
        if not (append or insist or inode.is_control or self._edited.unsaved(inode)):
            if isinstance(inode.entry, File) and not writable and not self._freshness.problem:
                self._contents.store.expect_read(inode.entry.content)  # while the log is looked at
            self._freshness.prefer()
        if is_external(inode.entry) and inode.parent and not insist:
            self._names.list_external_for(inode.parent, inode.name)
        if not (insist or inode.unlinked or self._names.is_current(inode)):
            raise failure(errno.ESTALE)
        if isinstance(inode.entry, Blob):
            about_to_wait()
            tree, source = self._publisher.view, inode.entry.open()
            with self._lock:
                handle = self._add(inode, flags, source)
                handle.tree = None if inode.is_control else tree
                return handle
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
            if isinstance(stored, FileReader) and content.format not in ("", "safetensors"):
                stored.will_read_all()  # loaders of safetensors often pick single tensors
            return self._add(inode, flags, stored, fresh=bool(flags & os.O_TRUNC) and not others)

    def read(self, handle: Handle, offset: int, length: int) -> Bytes:
        if edited := self._edited.get(handle.inode):
            return edited.draft.read(offset, length)
        source = handle.source
        assert source
        if isinstance(source, FileReader) and (data := source.view_if_ready(offset, length)) is not None:
            return data
        about_to_wait()
        return source.view(offset, length) if isinstance(source, FileReader) else source.read(offset, length)

    def write(self, handle: Handle, offset: int, data: bytes) -> None:
        with self._lock:
            edited = self._edited.start(handle.inode)
            edited.mtime_ns = time.time_ns()
        with _noting_failure(edited, offset, len(data)):
            if not handle.is_logging(edited):
                edited.lazy = False
                self._publisher.make_room()
            try:
                edited.draft.write(offset, data, handle.append)
            except OSError as error:
                if not is_full(error):
                    raise
                about_to_wait()
                self._free_disk()
                edited.draft.write(offset, data, handle.append)
            if handle.append:
                edited.sniff()
                edited.lazy = handle.is_logging(edited)
            else:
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
            edited = self._truncate(inode, size, by_handle)
        if not by_handle:  # no close will follow
            try:
                self._edited.save(edited, unfinished_too=True, wait=not self._edited.write_back)
            except (CkptfsError, OSError):
                edited.lazy |= not self._has_writers(inode)  # it is tried again in the background
                raise
            finally:
                self._end_if_closed(edited)

    def flush(self, handle: Handle) -> None:
        """Each `close` of each duplicate comes here, so this is not the end of the file."""
        edited = self._edited.get(handle.inode)
        if edited and handle.saves_on_close(edited):
            self._edited.save(edited, unfinished_too=False, wait=not self._edited.write_back)

    def fsync(self, handle: Handle) -> None:
        about_to_wait()
        if not handle.inode.derived:
            self.store_all(self._edited.get(handle.inode))

    def store_all(self, edited: Edited | None = None) -> None:
        """Return when all that was closed, renamed or logged so far is stored, and `edited` as it is now."""
        about_to_wait()
        try:
            self.save_lazy(now=True, but=edited)  # first, so that they share a commit
        finally:
            if edited:
                self._edited.save(edited, unfinished_too=True, wait=True)
        self._publisher.drain()
        self._publisher.losses.raise_unheard()

    def release(self, handle: Handle) -> None:
        """The last duplicate and the last mapping are gone. Nobody hears of an error here."""
        inode = handle.inode
        edited = self._edited.get(inode)
        handle.released = True
        try:
            if edited and not self._has_writers(inode):
                edited.lazy = True  # from here on, a flush does not miss it
                self._edited.discard(edited)
                if edited.dirty and handle.saves_on_close(edited):
                    self._edited.save_if_lazy(edited, unfinished_too=True)
        except (CkptfsError, OSError) as error:
            log.error("runs/%r is not saved yet: %s", "/".join(inode.path), error)
        with self._lock:
            self._open[inode].remove(handle)
            if not self._open[inode]:
                del self._open[inode]
            if edited:
                self._end_if_closed(edited)
            self._inodes.release(inode)

    def save_lazy(self, now: bool = False, but: Edited | None = None) -> None:
        """Queue the logs that have grown, and whatever else no `close` is going to save."""
        failures: list[Exception] = []
        for edited in self._edited.all():
            behind = edited.ticket and not edited.ticket.done and time.monotonic() - edited.saved_at < _LOG_BACKLOG
            try:
                self._edited.rebase(edited)
                with self._lock:
                    if is_closed := edited.lazy and not self._has_writers(edited.inode):
                        self._edited.discard(edited)
                if edited.dirty and edited.lazy and (now or not behind) and edited is not but:
                    self._edited.save_if_lazy(edited, unfinished_too=is_closed)
            except (CkptfsError, OSError) as error:
                failures.append(error)
            self._end_if_closed(edited)
        if failures:
            raise failures[0]

    def being_written(self) -> list[str]:
        return ["/".join(e.inode.path) for e in self._edited.all() if e.dirty and not e.lazy and not e.inode.unlinked]

    def opened(self) -> list[tuple[Inode, list[Handle]]]:
        with self._lock:
            return [(inode, list(handles)) for inode, handles in self._open.items()]

    def _has_writers(self, inode: Inode) -> bool:
        with self._lock:
            return any(handle.writable for handle in self._open.get(inode, ()))

    def _add(self, inode: Inode, flags: int, source: Source | None, fresh: bool = False) -> Handle:
        handle = Handle(inode, flags, source, fresh)
        self._open.setdefault(inode, set()).add(handle)
        inode.holds += 1
        if fresh and (edited := self._edited.get(inode)):
            edited.lazy = handle.is_logging(edited)
        return handle

    def _truncate(self, inode: Inode, size: int, by_handle: bool = True) -> Edited:
        edited = self._edited.start(inode)
        edited.lazy = False
        with _noting_failure(edited, 0, 0) if by_handle else nullcontext():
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
        self._publisher.spool.sweep()


@contextmanager
def _noting_failure(edited: Edited, offset: int, length: int) -> Iterator[None]:
    try:
        yield
    except WouldWait:
        raise
    except Exception as error:
        edited.draft.write_failed(offset, length, getattr(error, "strerror", None) or str(error) or repr(error))
        raise
