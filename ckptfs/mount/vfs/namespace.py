"""The requests that read names: lookup, getattr, readlink and readdir, in runs/ and outside it."""

import errno
import os
from dataclasses import dataclass

from ckptfs.catalog.nodes import Folder, Link, Node
from ckptfs.control import CONTROL
from ckptfs.mount.vfs.edited_files import EditedFiles
from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import ROOT, Attributes, Inode, InodeTable
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.mount.vfs.resolver import Resolver
from ckptfs.store.log.entries import NAME_MAX, Directory, Entry, Symlink


@dataclass(frozen=True)
class DirectoryNames:
    """A directory's names at one moment, which `readdir` goes through."""

    inode: Inode
    directory: Directory | Folder
    names: list[str]

    def dots(self) -> dict[bytes, Attributes]:
        return {b".": self.inode.attributes(), b"..": (self.inode.parent or self.inode).attributes()}


class Namespace:
    """Calls that return Attributes for a name add a hold on its inode, which `forget` takes back."""

    def __init__(self, inodes: InodeTable, resolver: Resolver, edited: EditedFiles, freshness: Freshness) -> None:
        self._inodes = inodes
        self._resolver = resolver
        self._edited = edited
        self._freshness = freshness

    def lookup(self, parent: int, name: str) -> Attributes:
        if len(os.fsencode(name)) > NAME_MAX:
            raise os_error(errno.ENAMETOOLONG)
        directory = self._inodes[parent]
        has_looked = not self._is_local(directory, name) and self._freshness.refresh_if_old()
        self._resolver.list_external_for(directory, name)
        found = self._lookup(directory, name)
        if found is None and not has_looked:
            self._freshness.refresh_if_reachable()
            self._resolver.list_external_for(directory, name)
            found = self._lookup(directory, name)
        if found is None:
            raise os_error(errno.ENOENT)
        return found

    def forget(self, number: int, holds: int) -> None:
        with self._inodes.lock:
            self._inodes.release(self._inodes[number], holds)

    def getattr(self, number: int) -> Attributes:
        inode = self._inodes[number]
        if isinstance(inode.entry, Directory):  # a file is reached by a lookup, or is open and so watched
            self._freshness.refresh_if_old()
        with self._inodes.lock:
            if not inode.derived:
                self._resolver.is_current(inode)
            return self._resolver.attributes(inode)

    def readlink(self, number: int) -> bytes:
        """Where the link points now, however long the kernel has remembered its name."""
        inode = self._inodes[number]
        if inode.derived and inode.name == "latest":
            self._freshness.refresh()
        elif not inode.derived:
            self._freshness.refresh_if_reachable()
            self._resolver.list_external_for(inode.parent or inode, inode.name)
        link = self._at_path_of(inode)
        if isinstance(link, Link):
            return os.fsencode(link.target)
        if isinstance(link, Symlink):
            return link.target
        raise os_error(errno.ENOENT if link is None else errno.ESTALE)

    def open_directory(self, number: int) -> None:
        """Bring a directory up to date for `directory_names`, or fail if it is gone."""
        self._freshness.refresh_if_reachable()
        if not isinstance(self._at_path_of(self._inodes[number]), Directory | Folder):
            self.directory_names(number)

    def directory_names(self, number: int) -> DirectoryNames:
        inode = self._inodes[number]
        if inode.derived:
            folder = self._resolver.node(inode)
            if not isinstance(folder, Folder):
                raise os_error(errno.ENOENT)
            return DirectoryNames(inode, folder, [*folder.names(), *(["runs"] if number == ROOT else [])])
        self._freshness.list_external(inode.path)
        with self._inodes.lock:
            entry = self._resolver.entry(inode)
            unsaved = [name for name, child in inode.children.items() if self._is_unsaved(child, entry)]
            if not isinstance(entry, Directory) and not unsaved:
                raise os_error(errno.ENOENT if entry is None else errno.ESTALE)
        directory = entry if isinstance(entry, Directory) else Directory()
        return DirectoryNames(inode, directory, sorted({*directory.children, *unsaved}))

    def entries(self, listed: DirectoryNames, start: int, count: int) -> list[tuple[int, str, Attributes]]:
        """Look up at most `count` names from `start` on. Each comes with the position after it."""
        self._freshness.refresh_if_old()
        parent, directory = listed.inode, listed.directory
        current = self._resolver.node(parent) if parent.derived else None
        found_so_far = []
        for position in range(start, len(listed.names)):
            name = listed.names[position]
            if isinstance(directory, Directory) or parent.number == ROOT:
                found = self._lookup(parent, name)
            else:
                found = self._lookup_derived(parent, current, name)
            if found is None:
                # It has gone since the names were read. To skip it would show half of a rename.
                entry = directory.children.get(name) if isinstance(directory, Directory) else directory.child(name)
                if entry is None:
                    continue
                with self._inodes.lock:
                    gone = self._inodes.add(parent, name, entry, named=False)
                    found = self._resolver.hold(gone)._replace(current=False)
            found_so_far.append((position + 1, name, found))
            if len(found_so_far) == count:
                break
        return found_so_far

    def _is_local(self, directory: Inode, name: str) -> bool:
        """Whether no other machine can change what the name leads to."""
        if directory.derived:
            return directory.is_control or (directory.number, name) == (ROOT, CONTROL)
        known = directory.children.get(name)
        return known is not None and self._edited.is_unsaved(known)

    def _at_path_of(self, inode: Inode) -> Entry | Node | None:
        return self._resolver.node(inode) if inode.derived else self._resolver.entry(inode)

    def _is_unsaved(self, child: Inode, siblings: Entry | None) -> bool:
        """Whether it is an unsaved file, or a directory that was removed elsewhere and still holds one."""
        if isinstance(child.entry, Directory):
            listed = isinstance(siblings, Directory) and child.name in siblings.children
            return not listed and bool(self._edited.unsaved_below(child))
        return self._edited.is_unsaved(child)

    def _lookup(self, parent: Inode, name: str) -> Attributes | None:
        if parent.derived and (parent.number, name) != (ROOT, "runs"):
            return self._lookup_derived(parent, self._resolver.node(parent), name)
        with self._inodes.lock:
            inode = self._resolver.child(parent, name)
            return self._resolver.hold(inode) if inode else None

    def _lookup_derived(self, parent: Inode, folder: Node | None, name: str) -> Attributes | None:
        node = folder.child(name) if isinstance(folder, Folder) else None
        with self._inodes.lock:
            inode = self._resolver.derived_child(parent, name, node)
            return self._resolver.hold(inode) if inode else None
