"""Each FUSE request as a call to the filesystem."""

import errno
import functools
import itertools
import logging
import os
import stat
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, ParamSpec, TypeVar

import cachetools
import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FUSEError, InodeT, ModeT, RequestContext

from ckptfs.errors import CkptfsError
from ckptfs.mount import callers
from ckptfs.mount.errnos import errno_of
from ckptfs.mount.interrupts import Abandoned, WaitingRequests
from ckptfs.mount.sharing import Sharing
from ckptfs.mount.vfs.filesystem import Filesystem
from ckptfs.mount.vfs.inodes import RUNS, Attributes
from ckptfs.mount.vfs.namespace import DirectoryNames
from ckptfs.mount.vfs.open_files import Handle
from ckptfs.store.log.entries import NAME_MAX
from ckptfs.system.waiting import WouldWait, run_step

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

MAX_REQUESTS = 512
_BLOCK = 1 << 20
_ENTRIES_PER_CALL = 200


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, filesystem: Filesystem, sharing: Sharing) -> None:
        super().__init__()
        self._fs = filesystem
        self._numbers = itertools.count(1)
        self._files: dict[int, Handle] = {}
        self._directories: dict[int, int] = {}  # the inode of each handle
        self._listed: dict[int, DirectoryNames] = {}
        # The threads that were just answered ESTALE.
        self._retrying: MutableMapping[int, int] = cachetools.TTLCache(MAX_REQUESTS, 5)
        self._sharing, self._owner = sharing, sharing.owner
        self._root_children: set[int] = set()
        self.waits = WaitingRequests(MAX_REQUESTS, filesystem.sent_bytes)

    async def _call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call_with_undo(None, function, *args, **kwargs)

    async def _call_with_undo(
        self, undo: Callable[[T], object] | None, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Make a call, on a thread if it has to wait. If its caller dies first, `undo` releases its result."""
        try:
            return self._run(function, functools.partial(function, *args, **kwargs))
        except WouldWait as wait:
            rest: Callable[[], T] = functools.partial(self._run, function, wait.step)
        try:
            return await self.waits.run(rest, undo)
        except Abandoned:
            # After EINTR the kernel forgets the names that the request may have changed.
            raise FUSEError(errno.EINTR) from None

    def _run(self, function: Callable[..., object], step: Callable[[], T]) -> T:
        """Run a step of a call to `function`, and turn its errors into errnos."""
        try:
            return run_step(step)
        except WouldWait:
            raise
        except Exception as error:
            code = errno_of(error)
            if code is None:
                log.exception("%s failed", function.__name__)
            elif isinstance(error, CkptfsError) and not self._fs.has_logged(error):
                log.error("%s", error)
            raise FUSEError(code or errno.EIO) from None

    async def _call_for_entry(
        self, function: Callable[P, Attributes], *args: P.args, **kwargs: P.kwargs
    ) -> EntryAttributes:
        return self._entry(await self._call_with_undo(self._forget, function, *args, **kwargs))

    def _forget(self, attributes: Attributes) -> None:
        self._fs.names.forget(attributes.number, 1)

    def _entry(self, attributes: Attributes, parent: int = 0) -> EntryAttributes:
        if parent == pyfuse3.ROOT_INODE:
            self._root_children.add(attributes.number)
        entry = EntryAttributes()
        entry.st_ino, entry.st_mode = InodeT(attributes.number), ModeT(attributes.mode)
        entry.st_size, entry.st_blocks, entry.st_blksize = attributes.size, -(-attributes.size // 512), _BLOCK
        entry.st_atime_ns = entry.st_mtime_ns = entry.st_ctime_ns = attributes.mtime_ns
        if attributes.number in self._root_children:
            entry.st_mode = ModeT(self._sharing.top_mode(attributes.mode, derived=attributes.number != RUNS))
        entry.st_uid, entry.st_gid = self._owner
        entry.entry_timeout = entry.attr_timeout = self._fs.cache_seconds() if attributes.current else 0
        return entry

    def _opened(self, handle: Handle) -> FileInfo:
        number = next(self._numbers)
        self._files[number] = handle
        return FileInfo(FileHandleT(number), direct_io=handle.bypasses_page_cache, keep_cache=True)

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        try:
            found = await self._call_with_undo(self._forget, self._fs.names.lookup, parent_inode, os.fsdecode(name))
        except FUSEError:
            self._retrying.pop(ctx.pid, None)  # no second open will follow
            raise
        return self._entry(found, parent_inode)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, holds in inode_list:
            self._fs.names.forget(number, holds)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        return self._entry(await self._call(self._fs.names.getattr, inode))

    async def setattr(
        self, inode: int, attr: EntryAttributes, fields: pyfuse3.SetattrFields, fh: int | None, ctx: RequestContext
    ) -> EntryAttributes:
        mode = attr.st_mode if fields.update_mode else None
        mtime_ns = attr.st_mtime_ns if fields.update_mtime else None
        if fields.update_size:
            await self._call(self._fs.handles.truncate, inode, attr.st_size, by_handle=fh is not None)
        if not fields.update_size or mode is not None:
            await self._call(self._fs.name_changes.set_attributes, inode, mode, mtime_ns)
        return await self.getattr(inode, ctx)

    async def readlink(self, inode: int, ctx: RequestContext) -> Any:
        return await self._call(self._fs.names.readlink, inode)

    async def mknod(self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext) -> EntryAttributes:
        if not stat.S_ISREG(mode):
            raise FUSEError(errno.EPERM)
        info, entry = await self.create(parent_inode, name, mode, os.O_WRONLY, ctx)
        await self.release(info.fh)
        return entry

    async def mkdir(self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext) -> EntryAttributes:
        mode = self._sharing.new_mode(mode, ctx.uid)
        return await self._call_for_entry(self._fs.name_changes.mkdir, parent_inode, os.fsdecode(name), mode)

    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._call(self._fs.name_changes.remove, parent_inode, os.fsdecode(name))

    rmdir = unlink

    async def symlink(self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext) -> EntryAttributes:
        return await self._call_for_entry(self._fs.name_changes.symlink, parent_inode, os.fsdecode(name), target)

    async def rename(
        self,
        parent_inode_old: int,
        name_old: bytes,
        parent_inode_new: int,
        name_new: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        if flags & ~pyfuse3.RENAME_NOREPLACE:
            raise FUSEError(errno.EINVAL)
        old, new = os.fsdecode(name_old), os.fsdecode(name_new)
        await self._call(
            self._fs.name_changes.rename, parent_inode_old, old, parent_inode_new, new, replacing=not flags
        )

    async def link(self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext) -> EntryAttributes:
        return await self._call_for_entry(self._fs.name_changes.link, inode, new_parent_inode, os.fsdecode(new_name))

    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        def undo(handle: Handle) -> None:
            self._fs.handles.release(handle)
            self._fs.names.forget(handle.inode_number, 1)

        mode = self._sharing.new_mode(mode, ctx.uid)
        try:
            handle = await self._call_with_undo(
                undo, self._fs.handles.create, parent_inode, os.fsdecode(name), mode, flags
            )
        except FUSEError as error:
            # Another machine made it since the lookup. ESTALE has the kernel look again, and open that file.
            raise FUSEError(errno.ESTALE) if error.errno == errno.EEXIST and not flags & os.O_EXCL else error from None
        return self._opened(handle), await self.getattr(handle.inode_number, ctx)

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        # After ESTALE the kernel looks the name up and tries again, but only once: the second answer has to be yes.
        is_retry = self._retrying.pop(ctx.pid, None) is not None
        try:
            return self._opened(
                await self._call_with_undo(self._fs.handles.release, self._fs.handles.open, inode, flags, is_retry)
            )
        except FUSEError as error:
            if error.errno == errno.ESTALE:
                self._retrying[ctx.pid] = inode
            raise

    async def read(self, fh: int, off: int, size: int) -> Any:
        return await self._call(self._fs.handles.read, self._files[fh], off, size)

    async def write(self, fh: int, off: int, buf: bytes) -> int:
        await self._call(self._fs.handles.write, self._files[fh], off, buf)
        return len(buf)

    async def flush(self, fh: int) -> None:
        handle = self._files[fh]
        if self._fs.handles.would_blank(handle):
            # A shell's `>` closes a duplicate before the first write. The close of the other one saves the file.
            caller, ending = await callers.current_caller(), "/".join(("/runs", *handle.inode.path))
            if callers.is_writing_to(caller, handle.inode_number, ending):
                return
        try:
            await self._call(self._fs.handles.flush, handle)
        except FUSEError as error:
            # Python and others take EINTR from close for success, and a debugger can keep a dying caller alive.
            raise FUSEError(errno.EIO) if error.errno == errno.EINTR else error from None

    async def fsync(self, fh: int, datasync: bool) -> None:
        await self._call(self._fs.handles.fsync, self._files[fh])

    async def release(self, fh: int) -> None:
        release = self._fs.handles.release
        try:
            self._run(release, functools.partial(release, self._files.pop(fh)))
        except WouldWait as wait:  # it has no caller that could die, and an unmount must wait for it
            await self.waits.run_to_end(functools.partial(self._run, release, wait.step))

    async def opendir(self, inode: int, ctx: RequestContext) -> FileHandleT:
        await self._call(self._fs.names.open_directory, inode)
        number = next(self._numbers)
        self._directories[number] = inode
        return FileHandleT(number)

    async def readdir(self, fh: int, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        if start_id == 0 and fh in self._listed:  # after rewinddir, a handle shows the present
            await self._call(self._fs.names.open_directory, self._directories[fh])
        if start_id == 0 or fh not in self._listed:
            self._listed[fh] = await self._call(self._fs.names.directory_names, self._directories[fh])
        listed = self._listed[fh]
        if start_id == 0:  # the kernel takes no hold on these two, and reads only their numbers
            for dots, attributes in listed.dots().items():
                pyfuse3.readdir_reply(token, pyfuse3.FileNameT(dots), self._entry(attributes), len(dots))
        full = False

        def undo(found: list[tuple[int, str, Attributes]]) -> None:
            for _, _, attributes in found:
                self._forget(attributes)

        entries = await self._call_with_undo(
            undo, self._fs.names.entries, listed, max(start_id - 2, 0), _ENTRIES_PER_CALL
        )
        for position, text, attributes in entries:
            name = pyfuse3.FileNameT(os.fsencode(text))
            entry = self._entry(attributes, self._directories[fh])
            full = full or not pyfuse3.readdir_reply(token, name, entry, position + 2)
            if full:
                self._forget(attributes)

    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        await self._call(self._fs.handles.fsync_directory)

    async def releasedir(self, fh: int) -> None:
        del self._directories[fh]
        self._listed.pop(fh, None)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        if callers.is_finding_caller:
            raise callers.CallerFound(ctx.pid)
        disk, data = await self._call(self._fs.statfs), pyfuse3.StatvfsData()
        for name in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_files", "f_ffree", "f_favail"):
            setattr(data, name, getattr(disk, name))
        data.f_namemax = NAME_MAX
        return data
