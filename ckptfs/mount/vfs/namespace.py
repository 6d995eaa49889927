"""Looking up and listing names, in runs/ and outside it."""

import errno
import os
import threading
from dataclasses import dataclass

from ckptfs.catalog.nodes import Blob, Folder, Link, Node
from ckptfs.mount.vfs.edited import EditedFiles
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import ROOT, RUNS, Attributes, Inode, InodeTable
from ckptfs.mount.vfs.outbox.publisher import Publisher
from ckptfs.mount.vfs.waiting import about_to_wait
from ckptfs.store.log.entries import NAME_MAX, Directory, Entry, Symlink, find, version_of


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclass(frozen=True)
class Listing:
    """A directory's names at one moment."""

    inode: Inode
    directory: Directory | Folder
    names: list[str]


class Namespace:
    """Calls that return Attributes for a name add a hold on its inode, which `forget` takes back."""

    def __init__(
        self,
        lock: threading.RLock,
        inodes: InodeTable,
        publisher: Publisher,
        edited: EditedFiles,
        freshness: Freshness,
    ) -> None:
        self._lock = lock
        self._inodes = inodes
        self._publisher = publisher
        self._edited = edited
        self._freshness = freshness

    def lookup(self, parent: int, name: str) -> Attributes:
        if len(os.fsencode(name)) > NAME_MAX:
            raise failure(errno.ENAMETOOLONG)
        self.list_external_for(self._inodes[parent], name)
        found = self._lookup(self._inodes[parent], name)
        if found is None:
            self._freshness.prefer()
            self.list_external_for(self._inodes[parent], name)
            found = self._lookup(self._inodes[parent], name)
        if found is None:
            raise failure(errno.ENOENT)
        return found

    def list_external_for(self, parent: Inode, name: str) -> None:
        """Look at the external objects in a directory, unless `name` is ckptfs's own and so lies over them."""
        if not parent.derived and self._publisher.has_external:
            with self._lock:
                path, known = parent.path, parent.children.get(name)
                is_own = find(self._publisher.own_view, (*path, name)) or (known and self._edited.unsaved(known))
            if not is_own:
                self._freshness.list_external(path)

    def forget(self, number: int, holds: int) -> None:
        with self._lock:
            self._inodes.release(self._inodes[number], holds)

    def getattr(self, number: int) -> Attributes:
        with self._lock:
            inode = self._inodes[number]
            if not inode.derived:
                self.is_current(inode)
            return self._attributes(inode)

    def readlink(self, number: int) -> bytes:
        """Where the link points now, however long the kernel has remembered its name."""
        inode = self._inodes[number]
        if inode.derived and inode.name == "latest":
            self._freshness.require()
        elif not inode.derived:
            self._freshness.prefer()
            self.list_external_for(inode.parent or inode, inode.name)
        link = self._node(inode) if inode.derived else self.entry(inode)
        if isinstance(link, Link):
            return os.fsencode(link.target)
        if isinstance(link, Symlink):
            return link.target
        raise failure(errno.ENOENT if link is None else errno.ESTALE)

    def open_directory(self, number: int) -> None:
        """Bring it up to date for `listing`, or fail if it is gone."""
        self._freshness.prefer()
        inode = self._inodes[number]
        if not isinstance(self._node(inode) if inode.derived else self.entry(inode), Directory | Folder):
            self.listing(number)

    def listing(self, number: int) -> Listing:
        inode = self._inodes[number]
        if inode.derived:
            folder = self._node(inode)
            if not isinstance(folder, Folder):
                raise failure(errno.ENOENT)
            return Listing(inode, folder, [*folder.names(), *(["runs"] if number == ROOT else [])])
        self._freshness.list_external(inode.path)
        with self._lock:
            entry = self.entry(inode)
            unsaved = [name for name, child in inode.children.items() if self._is_unsaved(child, entry)]
            if not isinstance(entry, Directory) and not unsaved:
                raise failure(errno.ENOENT if entry is None else errno.ESTALE)
        directory = entry if isinstance(entry, Directory) else Directory()
        return Listing(inode, directory, sorted({*directory.children, *unsaved}))

    def entries(self, listing: Listing, start: int, count: int) -> list[tuple[int, str, Attributes]]:
        """Up to `count` of a listing's names from `start` on, each with the position after it."""
        parent, directory = listing.inode, listing.directory
        current = self._node(parent) if parent.derived else None
        found_so_far = []
        for position in range(start, len(listing.names)):
            name = listing.names[position]
            if isinstance(directory, Directory) or parent.number == ROOT:
                found = self._lookup(parent, name)
            else:
                found = self._adopt(parent, name, current.child(name) if isinstance(current, Folder) else None)
            if found is None:
                # It has gone since the listing began. To skip it would show half of a rename.
                entry = directory.children.get(name) if isinstance(directory, Directory) else directory.child(name)
                if entry is None:
                    continue
                with self._lock:
                    found = self.hold(self._inodes.add(parent, name, entry, named=False))._replace(current=False)
            found_so_far.append((position + 1, name, found))
            if len(found_so_far) == count:
                break
        return found_so_far

    def is_current(self, inode: Inode) -> bool:
        """Whether the inode is still what its path leads to. If so, its modes and times are brought up to date."""
        if inode.derived:
            node = self._node(inode)
            return node is not None and _same_node(inode.entry, node)
        with self._lock:
            if not inode.named:
                return False
            if self._edited.unsaved(inode):
                return True
            entry = self.entry(inode)
            if entry is None or (inode.number != RUNS and version_of(entry) != inode.seen):
                return False
            if entry.mtime_ns > inode.touched_ns:
                inode.touched_ns = 0
            inode.entry = entry
            return True

    def _is_unsaved(self, child: Inode, siblings: Entry | None) -> bool:
        """Whether it exists for the sake of a draft: its own, or one in a directory that was removed elsewhere."""
        if isinstance(child.entry, Directory):
            listed = isinstance(siblings, Directory) and child.name in siblings.children
            return not listed and bool(self._edited.unsaved_below(child))
        return self._edited.unsaved(child)

    def _lookup(self, parent: Inode, name: str) -> Attributes | None:
        if parent.derived and (parent.number, name) != (ROOT, "runs"):
            folder = self._node(parent)
            return self._adopt(parent, name, folder.child(name) if isinstance(folder, Folder) else None)
        with self._lock:
            inode = self.child(parent, name)
            return self.hold(inode) if inode else None

    def child(self, parent: Inode, name: str) -> Inode | None:
        """The inode that a name in runs/ leads to now."""
        inode = parent.children.get(name)
        if inode and self.is_current(inode):
            return inode
        entry = None if parent.unlinked else find(self._publisher.view, (*parent.path, name))
        if entry is None and inode and self._edited.unsaved_below(inode):
            return inode
        self._inodes.unname(parent, name)
        return None if entry is None else self._inodes.add(parent, name, entry, version_of(entry))

    def _adopt(self, parent: Inode, name: str, node: Node | None) -> Attributes | None:
        """The inode for what a name outside runs/ leads to now."""
        with self._lock:
            inode = parent.children.get(name)
            if node is None:
                self._inodes.unname(parent, name)
                return None
            if inode is None or not _same_node(inode.entry, node):
                inode = self._inodes.add(parent, name, node)
            if not isinstance(node, Blob):
                inode.entry = node
            return self.hold(inode)

    def hold(self, inode: Inode) -> Attributes:
        inode.holds += 1
        return self._attributes(inode)

    def _attributes(self, inode: Inode) -> Attributes:
        attributes = inode.attributes()
        edited = self._edited.get(inode)
        if edited and edited.dirty:
            return attributes._replace(size=edited.draft.size, mtime_ns=edited.mtime_ns)
        return attributes

    def entry(self, inode: Inode) -> Entry | None:
        return None if inode.unlinked else find(self._publisher.view, inode.path)

    def _node(self, inode: Inode) -> Node | None:
        about_to_wait()
        if self._publisher.has_external and inode.path[:1] == ("models",):
            self._freshness.list_model(inode.path[1:])
        node = self._inodes[ROOT].entry
        assert isinstance(node, Folder)
        found: Node | None = node
        for name in inode.path:
            found = found.child(name) if isinstance(found, Folder) else None
        return found


def _same_node(old: Entry | Node, new: Node) -> bool:
    if isinstance(old, Blob) and isinstance(new, Blob):
        return old.version == new.version
    return type(old) is type(new)
