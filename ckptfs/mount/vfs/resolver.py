"""Matching inodes with what their paths lead to now, in runs/ and outside it."""

import errno

from ckptfs.catalog.nodes import Blob, Folder, Node
from ckptfs.mount.vfs.edited_files import EditedFiles
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import ROOT, RUNS, Attributes, Inode, InodeTable
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.store.log.entries import Directory, Entry, find, version_of
from ckptfs.system.waiting import about_to_wait


class Resolver:
    """Paths in runs/ lead to entries of the queue's tree, or to unsaved files. Other paths lead to derived nodes."""

    def __init__(self, inodes: InodeTable, edited: EditedFiles, queue: ChangeQueue, freshness: Freshness) -> None:
        self._inodes = inodes
        self._edited = edited
        self._queue = queue
        self._freshness = freshness

    def entry(self, inode: Inode) -> Entry | None:
        """What is at the path of an inode in runs/."""
        return None if inode.unlinked else find(self._queue.view, inode.path)

    def node(self, inode: Inode) -> Node | None:
        """What is at the path of a derived inode. It may wait."""
        about_to_wait()
        self._freshness.list_model(path := inode.path)
        node = self._inodes[ROOT].entry
        assert isinstance(node, Folder)
        found: Node | None = node
        for name in path:
            found = found.child(name) if isinstance(found, Folder) else None
        return found

    def is_current(self, inode: Inode) -> bool:
        """Whether the inode is still what its path leads to. If so, its modes and times are brought up to date."""
        if inode.derived:
            node = self.node(inode)
            return node is not None and _same_node(inode.entry, node)
        with self._inodes.lock:
            if not inode.named:
                return False
            if self._edited.is_unsaved(inode):
                return True
            entry = self.entry(inode)
            if entry is None or (inode.number != RUNS and version_of(entry) != inode.seen):
                return False
            if entry.mtime_ns > inode.touched_ns:
                inode.touched_ns = 0
            inode.entry = entry
            return True

    def child(self, parent: Inode, name: str) -> Inode | None:
        """The inode that a name in runs/ leads to now. The caller holds the inode lock."""
        inode = parent.children.get(name)
        if inode and self.is_current(inode):
            return inode
        entry = None if parent.unlinked else find(self._queue.view, (*parent.path, name))
        if entry is None and inode and self._edited.unsaved_below(inode):
            return inode
        self._inodes.detach(parent, name)
        return None if entry is None else self._inodes.add(parent, name, entry, version_of(entry))

    def derived_child(self, parent: Inode, name: str, node: Node | None) -> Inode | None:
        """The inode for a name outside runs/ that now leads to `node`. The caller holds the inode lock."""
        inode = parent.children.get(name)
        if node is None:
            self._inodes.detach(parent, name)
            return None
        if inode is None or not _same_node(inode.entry, node):
            inode = self._inodes.add(parent, name, node)
        if not isinstance(node, Blob):
            inode.entry = node
        return inode

    def check_vacant(self, directory: Inode, name: str) -> None:
        """Refuse to create a name that exists, or whose directory was removed. The caller holds the inode lock."""
        if directory.unlinked:
            raise os_error(errno.ENOENT)
        if self.child(directory, name):
            raise os_error(errno.EEXIST)

    def attributes(self, inode: Inode) -> Attributes:
        """An inode's attributes, with the size and time of its unsaved writes."""
        attributes = inode.attributes()
        edited = self._edited.get(inode)
        if edited and edited.dirty:
            return attributes._replace(size=edited.draft.size, mtime_ns=edited.mtime_ns)
        return attributes

    def hold(self, inode: Inode) -> Attributes:
        """Add a hold for the kernel, and return the attributes for its reply. The caller holds the inode lock."""
        self._inodes.hold(inode)
        return self.attributes(inode)

    def list_external_for(self, parent: Inode, name: str) -> None:
        """List a directory's external objects, unless `name` is ckptfs's own and so hides any of that name."""
        if not parent.derived and self._freshness.has_external:
            with self._inodes.lock:
                path, known = parent.path, parent.children.get(name)
                is_own = find(self._queue.own_view, (*path, name)) or (known and self._edited.is_unsaved(known))
            if not is_own:
                self._freshness.list_external(path)

    def list_external_inside(self, parent: Inode, name: str) -> None:
        """If `name` is a directory, list its external objects, which decide whether it is empty."""
        if self._freshness.has_external and isinstance(find(self._queue.view, path := (*parent.path, name)), Directory):
            self._freshness.list_external(path)


def _same_node(old: Entry | Node, new: Node) -> bool:
    if isinstance(old, Blob) and isinstance(new, Blob):
        return old.version == new.version
    return type(old) is type(new)
