"""The requests that change names and attributes in runs/: mkdir, links, remove, rename, chmod and utime."""

import errno
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.edited_files import EditedFiles
from ckptfs.mount.vfs.flusher import Flusher
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import Attributes, Inode, InodeTable
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.mount.vfs.resolver import Resolver
from ckptfs.mount.vfs.write_access import WriteAccess
from ckptfs.store.log.edits import Edit, MakeDirectory, Move, Put, Remove, SetAttributes, with_attributes
from ckptfs.store.log.entries import Directory, Entry, File, Symlink, find, is_external, pack_path, version_of
from ckptfs.system.waiting import about_to_change, about_to_wait
from ckptfs.writing.conflicts import is_pinned, move_problem


class NameChanges:
    def __init__(
        self,
        inodes: InodeTable,
        resolver: Resolver,
        edited: EditedFiles,
        flusher: Flusher,
        queue: ChangeQueue,
        freshness: Freshness,
        access: WriteAccess,
        write_back: bool,
    ) -> None:
        self._inodes = inodes
        self._resolver = resolver
        self._edited = edited
        self._flusher = flusher
        self._queue = queue
        self._freshness = freshness
        self._access = access
        self._write_back = write_back

    def mkdir(self, parent: int, name: str, mode: int) -> Attributes:
        """Make a directory. Outside an outage, wait for its commit: ranks on other machines will write into it."""
        directory = self._inodes[parent]
        self._access.check(directory)
        wait = not (self._write_back or self._freshness.problem or self._queue.failure)
        if wait:
            about_to_wait()
        with self._inodes.lock:
            self._resolver.check_vacant(directory, name)
            ticket = self._submit(MakeDirectory(_path(directory, name), time.time_ns(), stat.S_IMODE(mode)))
            made = self._resolver.hold(self._existing(directory, name))
        if wait:
            with suppress(CkptfsError):  # it stays in the queue, and `status` tells of the failure
                self._queue.wait(ticket)
        return made

    def symlink(self, parent: int, name: str, target: bytes) -> Attributes:
        return self._put(parent, name, Symlink(target, time.time_ns()))

    def link(self, number: int, parent: int, name: str) -> Attributes:
        """Make an independent copy that shares the stored bytes."""
        inode = self._inodes[number]
        self._access.check(self._inodes[parent])
        if inode.derived:
            raise os_error(errno.EXDEV)
        if edited := self._edited.get(inode):
            self._flusher.save(edited, unfinished_too=True)
        if is_external(inode.entry):
            raise os_error(errno.EXDEV)
        assert isinstance(inode.entry, File | Symlink)
        return self._put(parent, name, inode.entry)

    def remove(self, parent: int, name: str) -> None:
        """Do an unlink or an rmdir. The kernel has checked which of them fits."""
        directory = self._inodes[parent]
        self._access.check(directory)
        self._resolver.list_external_inside(directory, name)
        with self._inodes.lock:
            inode = self._existing(directory, name)
            entry = self._resolver.entry(inode)
            if isinstance(inode.entry, Directory) and self._has_children(inode, entry):
                raise os_error(errno.ENOTEMPTY)
            if is_pinned(entry):
                raise os_error(errno.EPERM)
            if entry is not None:
                self._edited.check_may_delete(inode)
                self._submit(Remove(pack_path(inode.path), time.time_ns()), inode.seen)
            directory.touched_ns = time.time_ns()
            self._inodes.unlink(directory, name)
            self._flusher.update_notes()
            self._inodes.release(inode, 0)

    def rename(self, parent: int, name: str, new_parent: int, new_name: str, replacing: bool = True) -> None:
        """Move a name, in one commit with the file's unsaved writes."""
        source, target = self._inodes[parent], self._inodes[new_parent]
        self._access.check(source)
        self._access.check(target)
        about_to_wait()
        self._resolver.list_external_inside(source, name)
        self._resolver.list_external_inside(target, new_name)
        with self._inodes.lock:
            inode = self._existing(source, name)
            self._inodes.hold(inode)
        try:
            for below in self._edited.unsaved_below(inode):
                if below.in_background:
                    self._flusher.save_if_background(below, unfinished_too=False)
            self._check_move(inode, target, new_name, replacing)
            self._flusher.save_with(self._edited.get(inode), self._moving(inode, target, new_name, replacing))
        finally:
            with self._inodes.lock:
                self._inodes.release(inode)

    def set_attributes(self, number: int, mode: int | None, mtime_ns: int | None) -> None:
        inode = self._inodes[number]
        self._access.check(inode)
        about_to_change()
        with self._inodes.lock:
            edit = SetAttributes(pack_path(inode.path), time.time_ns(), mode and stat.S_IMODE(mode), mtime_ns)
            if self._resolver.is_current(inode) and not self._edited.is_unsaved(inode):
                self._submit(edit, version_of(self._resolver.entry(inode)))
            assert isinstance(inode.entry, Entry)
            inode.entry = with_attributes(inode.entry, edit)
            if mtime_ns is not None:
                inode.touched_ns = 0
                if edited := self._edited.get(inode):
                    edited.set_mtime(mtime_ns)

    def _check_move(self, inode: Inode, target: Inode, name: str, replacing: bool) -> None:
        with self._inodes.lock:
            assert inode.parent and isinstance(inode.entry, Entry)
            self._queue.check_directory(inode.parent.path)
            self._queue.check_directory(target.path)
            if not inode.named:
                raise os_error(errno.ENOENT)
            if occupant := self._resolver.child(target, name):
                assert isinstance(occupant.entry, Entry)
                problem = move_problem(inode.entry, occupant.entry) if replacing else errno.EEXIST
                if problem or self._edited.unsaved_below(occupant):
                    raise os_error(problem or errno.ENOTEMPTY)
                self._flusher.check_may_replace(inode)
            # An external object stays at its key, so it has to be copied, which is what `mv` does on EXDEV.
            if self._queue.shows_external(inode.path) and not _was_never_saved(inode):
                raise os_error(errno.EXDEV)

    @contextmanager
    def _moving(self, inode: Inode, target: Inode, name: str, replacing: bool) -> Iterator[list[QueuedChange]]:
        """Rename the inode, and yield the changes that do the same in the store."""
        self._check_move(inode, target, name, replacing)
        assert inode.parent
        entry, path, now = self._resolver.entry(inode), pack_path(inode.path), time.time_ns()
        occupant = version_of(find(self._queue.view, (*target.path, name)))
        changes, seen = [], inode.seen
        if entry is not None and version_of(entry) == inode.seen and not _was_never_saved(inode):
            changes.append(QueuedChange(Move(path, now, _path(target, name)), inode.seen, occupant))
        else:
            # The store has no version of it to move. A stored file under its old name is removed now, and one under
            # its new name stays until this one is saved.
            if entry is not None:
                changes.append(QueuedChange(Remove(path, now), inode.seen))
            seen = occupant if isinstance(inode.entry, File) else seen
        inode.parent.touched_ns = target.touched_ns = now
        with self._inodes.moving(inode, target, name, seen):
            yield changes

    def _put(self, parent: int, name: str, entry: File | Symlink) -> Attributes:
        directory = self._inodes[parent]
        self._access.check(directory)
        about_to_wait()
        with self._inodes.lock:
            self._resolver.check_vacant(directory, name)
            self._queue.check_directory(directory.path)
            pending = None
            if isinstance(entry, File):
                entry = replace(entry, last_whole=None, pinned=False)
                pending = self._queue.pending_file(entry.content)
            change = QueuedChange(Put(_path(directory, name), time.time_ns(), entry), save=pending)
            ticket = self._queue.submit([change], delayed=self._write_back)
        if not self._write_back:
            self._queue.wait(ticket)
        with self._inodes.lock:
            return self._resolver.hold(self._existing(directory, name))

    def _submit(self, edit: Edit, seen: bytes = b"") -> Ticket:
        return self._queue.submit([QueuedChange(edit, seen)], delayed=True)

    def _existing(self, directory: Inode, name: str) -> Inode:
        if inode := self._resolver.child(directory, name):
            return inode
        raise os_error(errno.ENOENT)

    def _has_children(self, inode: Inode, entry: Entry | None) -> bool:
        return bool((isinstance(entry, Directory) and entry.children) or self._edited.unsaved_below(inode))


def _path(directory: Inode, name: str) -> bytes:
    return pack_path((*directory.path, name))


def _was_never_saved(inode: Inode) -> bool:
    return isinstance(inode.entry, File) and not inode.entry.content.id
