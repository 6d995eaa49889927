"""The handles that are open on each inode."""

import os
from dataclasses import dataclass

from ckptfs.adapters.layout import Source
from ckptfs.mount.vfs.edited_files import EditedFile
from ckptfs.mount.vfs.inodes import Inode, InodeTable
from ckptfs.store.log.entries import Directory
from ckptfs.system.waiting import about_to_change


@dataclass(eq=False)
class Handle:
    inode: Inode
    flags: int
    source: Source | None  # None if the file had a draft when it was opened
    began_empty: bool = False  # it created or emptied a file that nobody else had open
    tree: Directory | None = None  # runs/ as it was when a file in models/ was opened
    released: bool = False

    @property
    def inode_number(self) -> int:
        return self.inode.number

    @property
    def writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY and not self.released

    @property
    def append(self) -> bool:
        return bool(self.flags & os.O_APPEND)

    @property
    def bypasses_page_cache(self) -> bool:
        """Bypassing saves a copy, but such a handle cannot be mapped. A write-only one never can."""
        return (self.began_empty and self.flags & os.O_ACCMODE == os.O_WRONLY) or self.inode.is_control

    def is_logging(self, edited: EditedFile) -> bool:
        """Whether it appends to a file that is no checkpoint. Such writes are saved in the background."""
        return self.append and not edited.is_checkpoint

    def saves_on_close(self, edited: EditedFile) -> bool:
        """Whether closing it saves the file. A reader's close does so only if its open made the file."""
        return not self.is_logging(edited) and (self.began_empty or self.flags & os.O_ACCMODE != os.O_RDONLY)

    def stop_writing(self) -> None:
        """Stop counting as a writer. The handle stays in the table until its last save is queued."""
        about_to_change()
        self.released = True


class OpenFiles:
    """The table of handles, by inode. Each handle holds its inode."""

    def __init__(self, inodes: InodeTable) -> None:
        self._inodes = inodes
        self._handles: dict[Inode, set[Handle]] = {}

    def __len__(self) -> int:
        return len(self._handles)

    def __contains__(self, inode: Inode) -> bool:
        return inode in self._handles

    def all(self) -> dict[Inode, list[Handle]]:
        with self._inodes.lock:
            return {inode: list(handles) for inode, handles in self._handles.items()}

    def has_writers(self, inode: Inode) -> bool:
        with self._inodes.lock:
            return any(handle.writable for handle in self._handles.get(inode, ()))

    def is_only_writer(self, handle: Handle) -> bool:
        """Whether the inode has no other handle that may write."""
        with self._inodes.lock:
            return not any(each.writable for each in self._handles.get(handle.inode, ()) if each is not handle)

    def add(self, handle: Handle) -> Handle:
        with self._inodes.lock:
            self._inodes.hold(handle.inode)
            self._handles.setdefault(handle.inode, set()).add(handle)
        return handle

    def remove(self, handle: Handle) -> None:
        with self._inodes.lock:
            self._handles[handle.inode].remove(handle)
            if not self._handles[handle.inode]:
                del self._handles[handle.inode]
            self._inodes.release(handle.inode)
