"""The requests on a file's bytes: create, open, read, write, truncate, close and fsync."""

import errno
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ckptfs.adapters.layout import Source
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.nodes import Blob
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.edited_files import EditedFile, EditedFiles, is_checkpoint
from ckptfs.mount.vfs.flusher import Flusher
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.mount.vfs.open_files import Handle, OpenFiles
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.resolver import Resolver
from ckptfs.mount.vfs.write_access import WriteAccess
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.file_reader import FileReader
from ckptfs.store.log.entries import Content, File, is_external
from ckptfs.store.store import Store
from ckptfs.system.waiting import WouldWait, about_to_change, about_to_wait, run_step
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.delta_bases import Lineage
from ckptfs.writing.drafts.spool import is_full

log = logging.getLogger(__name__)


class Handles:
    def __init__(
        self,
        store: Store,
        contents: StoredContents,
        lineage: Lineage,
        inodes: InodeTable,
        resolver: Resolver,
        edited: EditedFiles,
        open_files: OpenFiles,
        flusher: Flusher,
        queue: ChangeQueue,
        freshness: Freshness,
        access: WriteAccess,
    ) -> None:
        self._store = store
        self._contents = contents
        self._lineage = lineage
        self._inodes = inodes
        self._resolver = resolver
        self._edited = edited
        self._open = open_files
        self._flusher = flusher
        self._queue = queue
        self._freshness = freshness
        self._access = access

    def create(self, parent: int, name: str, mode: int, flags: int) -> Handle:
        """Open a new file, and add a hold for its name as a lookup does. Other machines see it when it is saved."""
        directory, append = self._inodes[parent], bool(flags & os.O_APPEND)
        self._access.check(directory, may_wait=not append)
        with self._inodes.lock:
            self._resolver.check_vacant(directory, name)
            if not append:
                self._queue.check_directory(directory.path)
            directory.touched_ns = now = time.time_ns()
            inode = self._inodes.add(directory, name, File(Content(b"", 0), stat.S_IMODE(mode), now))
            self._edited.start(inode, new=True)
            self._inodes.hold(inode)
            return self._add(inode, flags, None, began_empty=True)

    def open(self, number: int, flags: int, is_retry: bool = False) -> Handle:
        """Open a file. Raises ESTALE if its name now leads to another inode, unless this is the retry after that."""
        inode = self._inodes[number]
        writable = flags & os.O_ACCMODE != os.O_RDONLY
        is_log = bool(flags & os.O_APPEND) and not is_checkpoint(inode)  # opening a log never waits for the store
        if writable or flags & os.O_TRUNC:
            self._access.check(inode, may_wait=not is_log)
        if not (is_log or is_retry or inode.is_control or self._edited.is_unsaved(inode)):
            if isinstance(inode.entry, File) and not writable and not self._freshness.problem:
                self._store.expect_read(inode.entry.content)  # overlaps with the refresh
            self._freshness.refresh_if_reachable()
        if is_external(inode.entry) and inode.parent and not is_retry:
            self._resolver.list_external_for(inode.parent, inode.name)
        if not (is_retry or inode.unlinked or self._resolver.is_current(inode)):
            raise os_error(errno.ESTALE)
        if isinstance(inode.entry, Blob):
            about_to_wait()
            tree = None if inode.is_control else self._queue.view
            return self._open.add(Handle(inode, flags, inode.entry.open(), tree=tree))
        with self._inodes.lock:
            assert isinstance(inode.entry, File) and inode.parent
            if inode.entry.pinned and (writable or flags & os.O_TRUNC):
                raise os_error(errno.EPERM)
            content, is_open = inode.entry.content, inode in self._open
            if flags & os.O_TRUNC:
                may_be_mapped = content.format or content.key
                if may_be_mapped and is_open and not is_retry and not self._open.has_writers(inode):
                    # A loaded checkpoint may be mapped. Its readers keep this inode, and the writer gets another.
                    about_to_change()
                    self._inodes.detach(inode.parent, inode.name)
                    raise os_error(errno.ESTALE)
                if not is_log:
                    self._queue.check_directory(inode.parent.path)
                self._truncate(inode, 0)
            self._lineage.note(inode.path, content)
            stored = None if self._edited.get(inode) else self._contents.open_whole(content)
            if isinstance(stored, FileReader) and content.format not in ("", "safetensors"):
                stored.will_read_all()  # loaders of safetensors often pick single tensors
            return self._add(inode, flags, stored, began_empty=bool(flags & os.O_TRUNC) and not is_open)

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
        with self._inodes.lock:
            edited = self._edited.start(handle.inode)
            edited.set_mtime(time.time_ns())
        if not handle.is_logging(edited):
            edited.save_in_background(False)
        run_step(partial(self._write, handle, edited, offset, data))

    def truncate(self, number: int, size: int, by_handle: bool) -> None:
        inode = self._inodes[number]
        self._access.check(inode)
        if not by_handle:
            self._freshness.refresh_if_reachable()
            about_to_wait()
            if not self._resolver.is_current(inode):
                raise os_error(errno.ESTALE)
            if is_pinned(inode.entry):
                raise os_error(errno.EPERM)
        with self._inodes.lock:
            edited = self._truncate(inode, size, by_handle)
        if not by_handle:  # no close will follow
            try:
                self._flusher.save(edited, unfinished_too=True)
            except (CkptfsError, OSError):
                if not self._open.has_writers(inode):
                    edited.save_in_background(True)  # to try again
                raise
            finally:
                self._flusher.end_if_closed(edited)

    def flush(self, handle: Handle) -> None:
        """Save at a `close`. Each duplicate's close comes here, so more writes may follow."""
        edited = self._edited.get(handle.inode)
        if edited and handle.saves_on_close(edited):
            self._flusher.save(edited, unfinished_too=False)
        elif edited and handle.writable:
            self._flusher.note_close(edited)

    def would_blank(self, handle: Handle) -> bool:
        """Whether a `flush` would replace a file that has bytes by an empty one, which only this handle writes to."""
        edited, entry = self._edited.get(handle.inode), handle.inode.entry
        if not (edited and not edited.draft.size and not edited.draft.failure and handle.saves_on_close(edited)):
            return False
        return isinstance(entry, File) and bool(entry.content.size) and self._open.is_only_writer(handle)

    def fsync(self, handle: Handle) -> None:
        """Return when this file is stored, and every change that came before."""
        about_to_wait()
        if not handle.inode.derived:
            self._flusher.store_all(self._edited.get(handle.inode))

    def fsync_directory(self) -> None:
        """Return when every change so far is stored, in whichever directory."""
        self._flusher.store_all()

    def release(self, handle: Handle) -> None:
        """End a handle whose last duplicate and mapping are gone. No process gets the result, so errors are logged."""
        edited = self._edited.get(handle.inode)
        handle.stop_writing()
        must_save = False
        if edited and not self._open.has_writers(handle.inode):
            edited.save_in_background(True)  # before any wait, so that a flush of the mount does not miss it
            with _logging_failure(edited):
                self._flusher.discard_if_unsafe(edited)
                must_save = edited.dirty and handle.saves_on_close(edited)
        run_step(partial(self._finish_release, handle, edited, must_save))

    def _finish_release(self, handle: Handle, edited: EditedFile | None, must_save: bool) -> None:
        if edited and must_save and not self._open.has_writers(handle.inode):
            with _logging_failure(edited):
                self._flusher.save_if_background(edited, unfinished_too=True)
        self._open.remove(handle)
        if edited:
            self._flusher.end_if_closed(edited)

    def _write(
        self, handle: Handle, edited: EditedFile, offset: int, data: bytes, tries: int = 0, since: float = 0.0
    ) -> None:
        """`tries` have met a full disk, the first of them at the time `since`."""
        try:
            is_last_try = False
            if tries:
                is_last_try = not self._free_disk(edited, spill=tries > 1)
                is_last_try |= tries > 1 and time.monotonic() - since > self._store.backend.deadline
            elif not handle.is_logging(edited):
                self._queue.wait_for_room()
                if edited.spiller:
                    edited.spiller.before_write()
            try:
                edited.draft.write(offset, data, handle.append)
            except OSError as error:
                if is_last_try or not is_full(error):
                    raise
            else:
                if handle.append:
                    edited.detect_checkpoint()
                    edited.save_in_background(handle.is_logging(edited))
                    edited.may_upload_early = False
                if not handle.is_logging(edited):
                    self._flusher.send_ahead(edited, len(data))
                return
        except Exception as error:
            _record_failure(edited, offset, len(data), error)
            raise
        # Part of the bytes may be written, so freeing the disk and trying again is a step of its own.
        run_step(partial(self._write, handle, edited, offset, data, tries + 1, since or time.monotonic()))

    def _free_disk(self, edited: EditedFile, spill: bool) -> bool:
        """Make room, and with `spill` also that of open files. Return whether a further call could make more."""
        about_to_wait()
        may_go_on = self._flusher.spill_all() if spill else not edited.draft.failure
        try:
            if may_go_on or not spill:
                self._queue.drain()
        except CkptfsError:  # which took the deadline
            may_go_on = False
        self._store.cache.clear()
        self._queue.free_unused_files()
        return may_go_on

    def _add(self, inode: Inode, flags: int, source: Source | None, began_empty: bool) -> Handle:
        handle = self._open.add(Handle(inode, flags, source, began_empty))
        if began_empty and (edited := self._edited.get(inode)):
            edited.save_in_background(handle.is_logging(edited))
        return handle

    def _truncate(self, inode: Inode, size: int, by_handle: bool = True) -> EditedFile:
        edited = self._edited.start(inode)
        try:
            edited.truncate(size)
        except Exception as error:
            if by_handle:
                _record_failure(edited, 0, 0, error)
            raise
        return edited


def _record_failure(edited: EditedFile, offset: int, length: int, error: Exception) -> None:
    """Mark a draft whose write has failed, so that it cannot replace a good version."""
    if not isinstance(error, WouldWait):
        edited.draft.write_failed(offset, length, getattr(error, "strerror", None) or str(error) or repr(error))


@contextmanager
def _logging_failure(edited: EditedFile) -> Iterator[None]:
    try:
        yield
    except (CkptfsError, OSError) as error:
        log.error("runs/%r is not saved yet: %s", "/".join(edited.inode.path), error)
