"""Whether a change is allowed at all: by the mount, by the part of the tree, and by the store."""

import errno

from ckptfs.mount.vfs.freshness import Freshness
from ckptfs.mount.vfs.inodes import Inode
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.store.store import Store
from ckptfs.system.waiting import about_to_wait, stop_if_abandoned


class WriteAccess:
    def __init__(self, store: Store, freshness: Freshness, read_only: bool) -> None:
        self._store = store
        self._freshness = freshness
        self._read_only = read_only

    def check(self, inode: Inode, may_wait: bool = True) -> None:
        """Refuse a change now that would otherwise fail when it is committed. The first check asks the store."""
        if inode.derived or self._read_only:
            raise os_error(errno.EROFS)
        # A bucket that ckptfs has never written to may well be read-only, so even an append waits to find out.
        may_wait |= self._freshness.has_external and not self._store.id
        if may_wait and not self._store.prepared and not self._freshness.problem:
            about_to_wait()
            self._store.prepare_to_write()
        stop_if_abandoned()
        self._store.expect_write()
