"""Changing the names in runs/."""

import errno
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.edited import EditedFiles
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import Attributes, Inode, InodeTable
from ckptfs.mount.vfs.namespace import Namespace, failure
from ckptfs.mount.vfs.outbox.journal import QueuedChange, Ticket
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.waiting import about_to_wait, stop_if_abandoned
from ckptfs.store.log.edits import Edit, MakeDirectory, Move, Put, Remove, SetAttributes, with_attributes
from ckptfs.store.log.entries import Content, Directory, Entry, File, Symlink, find, is_external, pack_path, version_of
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned, move_problem


class Runs:
    def __init__(
        self,
        lock: threading.RLock,
        inodes: InodeTable,
        names: Namespace,
        store: Store,
        publisher: Publisher,
        edited: EditedFiles,
        freshness: Freshness,
        read_only: bool,
    ) -> None:
        self._lock = lock
        self._inodes = inodes
        self._names = names
        self._store = store
        self._publisher = publisher
        self._edited = edited
        self._freshness = freshness
        self._read_only = read_only

    def check_writable(self, inode: Inode, may_wait: bool = True) -> None:
        """Refuse now what could only fail later."""
        if inode.derived or self._read_only:
            raise failure(errno.EROFS)
        # A bucket that ckptfs has never written to may well be read-only, which an append should hear of too.
        may_wait |= self._store.external.present and not self._store.id
        if may_wait and not self._store.prepared and not self._freshness.problem:
            about_to_wait()
            self._store.prepare_to_write()
        stop_if_abandoned()
        self._store.expect_write()

    def create(self, parent: int, name: str, mode: int, append: bool) -> Inode:
        """A new file, held once. Other machines see it when it is saved."""
        self.check_writable(self._inodes[parent], may_wait=not append)
        with self._lock:
            directory = self._vacant(parent, name)
            if not append:
                self._publisher.check_directory(directory.path)
            directory.touched_ns = now = time.time_ns()
            inode = self._inodes.add(directory, name, File(Content(b"", 0), stat.S_IMODE(mode), now))
            self._edited.start(inode, new=True)
            inode.holds += 1
            return inode

    def mkdir(self, parent: int, name: str, mode: int) -> Attributes:
        """Waits while the store is well: one rank makes a directory, and then ranks on other machines write into it."""
        self.check_writable(self._inodes[parent])
        wait = not (self._edited.write_back or self._freshness.problem or self._publisher.failure)
        if wait:
            about_to_wait()
        with self._lock:
            directory = self._vacant(parent, name)
            ticket = self._submit(MakeDirectory(_path(directory, name), time.time_ns(), stat.S_IMODE(mode)))
            made = self._made(directory, name)
        if wait:
            with suppress(CkptfsError):  # it stays in the queue, and `status` tells of the failure
                self._publisher.wait(ticket)
        return made

    def symlink(self, parent: int, name: str, target: bytes) -> Attributes:
        return self._put(parent, name, Symlink(target, time.time_ns()))

    def link(self, number: int, parent: int, name: str) -> Attributes:
        """An independent copy that shares the stored bytes."""
        inode = self._inodes[number]
        self.check_writable(self._inodes[parent])
        if inode.derived:
            raise failure(errno.EXDEV)
        if edited := self._edited.get(inode):
            self._edited.save(edited, unfinished_too=True, wait=not self._edited.write_back)
        if is_external(inode.entry):
            raise failure(errno.EXDEV)
        assert isinstance(inode.entry, File | Symlink)
        return self._put(parent, name, inode.entry)

    def remove(self, parent: int, name: str) -> None:
        """Both unlink and rmdir: the kernel has checked which of them fits."""
        directory = self._inodes[parent]
        self.check_writable(directory)
        self._list_inside(directory, name)
        with self._lock:
            inode = self._existing(directory, name)
            entry = self._names.entry(inode)
            if isinstance(inode.entry, Directory) and self._has_children(inode, entry):
                raise failure(errno.ENOTEMPTY)
            if is_pinned(entry):
                raise failure(errno.EPERM)
            if entry is not None:
                self._edited.check_none_stuck(but=inode)
                self._submit(Remove(pack_path(inode.path), time.time_ns()), inode.seen)
            directory.touched_ns = time.time_ns()
            self._inodes.unname(directory, name, unlinked=True)
            self._inodes.release(inode, 0)

    def rename(self, parent: int, name: str, new_parent: int, new_name: str, replacing: bool = True) -> None:
        source, target = self._inodes[parent], self._inodes[new_parent]
        self.check_writable(source)
        self.check_writable(target)
        about_to_wait()
        self._list_inside(source, name)
        self._list_inside(target, new_name)
        wait = not self._edited.write_back
        with self._lock:
            inode = self._existing(source, name)
            inode.holds += 1
        try:
            for log in self._edited.unsaved_below(inode):
                if log.lazy:
                    self._edited.save_if_lazy(log, unfinished_too=False)

            self._check_move(inode, target, new_name, replacing)
            move = self._moving(inode, target, new_name, replacing)
            self._edited.save_with(self._edited.get(inode), move, unfinished_too=False, wait=wait)
        finally:
            self._names.forget(inode.number, 1)

    def set_attributes(self, number: int, mode: int | None, mtime_ns: int | None) -> None:
        inode = self._inodes[number]
        self.check_writable(inode)
        with self._lock:
            edit = SetAttributes(pack_path(inode.path), time.time_ns(), mode and stat.S_IMODE(mode), mtime_ns)
            if self._names.is_current(inode) and not self._edited.unsaved(inode):
                self._submit(edit, version_of(self._names.entry(inode)))
            assert isinstance(inode.entry, Entry)
            inode.entry = with_attributes(inode.entry, edit)
            if mtime_ns is not None:
                inode.touched_ns = 0
                if edited := self._edited.get(inode):
                    edited.mtime_ns = mtime_ns

    def _list_inside(self, directory: Inode, name: str) -> None:
        if self._store.external.present and isinstance(find(self._publisher.view, (*directory.path, name)), Directory):
            self._freshness.list_external((*directory.path, name))

    def _check_move(self, inode: Inode, target: Inode, name: str, replacing: bool) -> None:
        with self._lock:
            assert inode.parent and isinstance(inode.entry, Entry)
            self._publisher.check_directory(inode.parent.path)
            self._publisher.check_directory(target.path)
            if not inode.named:
                raise failure(errno.ENOENT)
            if occupant := self._names.child(target, name):
                assert isinstance(occupant.entry, Entry)
                problem = move_problem(inode.entry, occupant.entry) if replacing else errno.EEXIST
                if problem or self._edited.unsaved_below(occupant):
                    raise failure(problem or errno.ENOTEMPTY)
                self._edited.check_may_replace(inode)
            # An external object stays at its key, so it has to be copied, which is what `mv` does on EXDEV.
            entry = self._names.entry(inode)
            if entry is not find(self._publisher.own_view, inode.path) and not _is_placeholder(inode):
                raise failure(errno.EXDEV)

    @contextmanager
    def _moving(self, inode: Inode, target: Inode, name: str, replacing: bool) -> Iterator[list[QueuedChange]]:
        self._check_move(inode, target, name, replacing)
        assert inode.parent
        entry, path, now = self._names.entry(inode), pack_path(inode.path), time.time_ns()
        occupant = version_of(find(self._publisher.view, (*target.path, name)))
        changes, seen = [], inode.seen
        if entry is not None and version_of(entry) == inode.seen and not _is_placeholder(inode):
            changes.append(QueuedChange(Move(path, now, _path(target, name)), inode.seen, occupant))
        else:
            # It was never saved. What it hid under its old name goes; what it hides now stays until it is saved.
            if entry is not None:
                changes.append(QueuedChange(Remove(path, now), inode.seen))
            seen = occupant if isinstance(inode.entry, File) else seen
        inode.parent.touched_ns = target.touched_ns = now
        with self._inodes.moving(inode, target, name, seen):
            yield changes

    def _put(self, parent: int, name: str, entry: File | Symlink) -> Attributes:
        self.check_writable(self._inodes[parent])
        about_to_wait()
        with self._lock:
            directory = self._vacant(parent, name)
            self._publisher.check_directory(directory.path)
            save = None
            if isinstance(entry, File):
                entry = replace(entry, last_whole=None, pinned=False)
                save = self._publisher.pending_save(entry.content)
            change = QueuedChange(Put(_path(directory, name), time.time_ns(), entry), save=save)
            ticket = self._publisher.submit([change], delayed=self._edited.write_back)
        if not self._edited.write_back:
            self._publisher.wait(ticket)
        with self._lock:
            return self._made(directory, name)

    def _submit(self, edit: Edit, seen: bytes = b"") -> Ticket:
        return self._publisher.submit([QueuedChange(edit, seen)], delayed=True)

    def _made(self, directory: Inode, name: str) -> Attributes:
        return self._names.hold(self._existing(directory, name))

    def _vacant(self, parent: int, name: str) -> Inode:
        directory = self._inodes[parent]
        if directory.unlinked:
            raise failure(errno.ENOENT)
        if self._names.child(directory, name):
            raise failure(errno.EEXIST)
        return directory

    def _existing(self, directory: Inode, name: str) -> Inode:
        if inode := self._names.child(directory, name):
            return inode
        raise failure(errno.ENOENT)

    def _has_children(self, inode: Inode, entry: Entry | None) -> bool:
        return bool((isinstance(entry, Directory) and entry.children) or self._edited.unsaved_below(inode))


def _path(directory: Inode, name: str) -> bytes:
    return pack_path((*directory.path, name))


def _is_placeholder(inode: Inode) -> bool:
    """A file that was created here and has never been saved."""
    return isinstance(inode.entry, File) and not inode.entry.content.id
