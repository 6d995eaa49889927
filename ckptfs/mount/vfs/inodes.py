"""Inodes: the numbers by which the kernel knows names.

The kernel caches a file's pages by inode. So a version that comes from elsewhere gets a new inode, and whoever has the
old one open or mapped keeps its bytes.
"""

import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfs.catalog.nodes import Blob, Folder, Link, Node
from ckptfs.control import CONTROL
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink
from ckptfs.system.waiting import about_to_change

ROOT = 1
RUNS = 2


class Attributes(NamedTuple):
    number: int
    mode: int
    size: int
    mtime_ns: int
    current: bool = True  # False for a name that `readdir` shows as it was, and that has changed since


@dataclass(eq=False)
class Inode:
    number: int
    parent: "Inode | None"
    name: str
    entry: Entry | Node  # as last seen
    derived: bool  # it is outside runs/, and worked out from the files there
    seen: bytes = b""  # the version that this inode expects at its path
    holds: int = 0  # the kernel's lookups, open handles and unsaved changes
    unlinked: bool = False  # it was removed here
    touched_ns: int = 0  # for a directory: when a file that is not saved yet was created in it
    children: dict[str, "Inode"] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """The names from runs/ down, or for a derived inode, from the root down."""
        names = []
        inode = self
        while inode.parent and inode.number != RUNS:
            names.append(inode.name)
            inode = inode.parent
        return tuple(reversed(names))

    @property
    def named(self) -> bool:
        """Whether its name still leads to it."""
        return self.parent is None or self.parent.children.get(self.name) is self

    @property
    def is_control(self) -> bool:
        """Whether it is in the directory through which commands ask the daemon."""
        return self.derived and self.path[:1] == (CONTROL,)

    def attributes(self) -> Attributes:
        match entry := self.entry:
            case File():
                mode, size = stat.S_IFREG | entry.mode, entry.content.size
            case Directory():
                mode, size = stat.S_IFDIR | entry.mode, 0
            case Symlink():
                mode, size = stat.S_IFLNK | 0o777, len(entry.target)
            case Blob():
                mode, size = stat.S_IFREG | 0o644, entry.size
            case Folder():
                # Writable modes, so that a copy can be edited and a write fails with EROFS, which tells the reason.
                mode, size = stat.S_IFDIR | 0o755, 0
            case Link():
                mode, size = stat.S_IFLNK | 0o777, len(entry.target.encode(errors="surrogateescape"))
        return Attributes(self.number, mode, size, self.touched_ns or entry.mtime_ns)


class InodeTable:
    """The inodes by number. Hold `lock` for any call that changes them."""

    def __init__(self, top: Folder) -> None:
        self.lock = threading.RLock()
        self._inodes = {ROOT: Inode(ROOT, None, "", top, derived=True, holds=1)}
        self._last = ROOT
        runs = self.add(self[ROOT], "runs", Directory())
        runs.holds = 1

    def __getitem__(self, number: int) -> Inode:
        return self._inodes[number]

    def add(self, parent: Inode, name: str, entry: Entry | Node, seen: bytes = b"", named: bool = True) -> Inode:
        self._last += 1
        inode = Inode(self._last, parent, name, entry, isinstance(entry, Node), seen)
        self._inodes[inode.number] = inode
        if named:
            parent.children[name] = inode
        return inode

    def detach(self, parent: Inode, name: str) -> None:
        """Have the next lookup of a name make a new inode. The old one stays usable through its handles."""
        parent.children.pop(name, None)

    def unlink(self, parent: Inode, name: str) -> None:
        """Remove a name. What is written to its inode from now on is not saved."""
        about_to_change()
        if inode := parent.children.pop(name, None):
            inode.unlinked = True

    @contextmanager
    def moving(self, inode: Inode, parent: Inode, name: str, seen: bytes) -> Iterator[None]:
        """Rename an inode, and undo that if the block fails."""
        old_parent, old_name, old_seen, occupant = inode.parent, inode.name, inode.seen, parent.children.get(name)
        assert old_parent
        del old_parent.children[old_name]
        self.unlink(parent, name)
        inode.parent, inode.name, inode.seen = parent, name, seen
        parent.children[name] = inode
        try:
            yield
        except BaseException:
            del parent.children[name]
            if occupant:
                parent.children[name], occupant.unlinked = occupant, False
            inode.parent, inode.name, inode.seen = old_parent, old_name, old_seen
            old_parent.children[old_name] = inode
            raise

    def hold(self, inode: Inode) -> None:
        """Keep an inode in the table until `release`."""
        about_to_change()
        inode.holds += 1

    def release(self, inode: Inode, holds: int = 1) -> None:
        """Drop holds. An inode with none goes, once no child needs it for its path."""
        about_to_change()
        inode.holds -= holds
        while inode.parent and inode.holds <= 0 and not inode.children:
            self._inodes.pop(inode.number, None)
            if inode.named:
                del inode.parent.children[inode.name]
            inode = inode.parent
