"""Keeping the files readable that are open here and gone from the tree, before the collector can take them.

A mount that may write holds their chunks in the store. Any other copies them to the local disk.
"""

import errno
import logging
import os
import shutil
import tempfile
import weakref
from contextlib import suppress

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BLOCK_BYTES, read_exactly
from ckptfs.errors import Damaged, Refused, StoreError
from ckptfs.mount.vfs.edited_files import EditedFiles
from ckptfs.mount.vfs.inodes import Inode
from ckptfs.mount.vfs.open_files import Handle, OpenFiles
from ckptfs.mount.vfs.os_errors import os_error
from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.resolver import Resolver
from ckptfs.store.log.entries import Content, Directory, Entry, File, find, version_of, walk
from ckptfs.store.store import Store
from ckptfs.writing.drafts.draft import FrozenDraft, StoredVersion
from ckptfs.writing.drafts.spool import Spool, SpoolFile, write_at
from ckptfs.writing.holding import Holder, Holders

log = logging.getLogger(__name__)

_WORTH_HOLDING = 1 << 20  # a smaller file costs less to copy than two commits do

_Key = tuple[Inode, bytes]  # and the id of the version under its draft, if it has one


class _Copy:
    """A source's bytes in a local file. All its room is taken first, so that no download is in vain."""

    def __init__(self, file: SpoolFile | None, size: int) -> None:
        """With no `file`, it goes to a nameless one in the temporary directory."""
        self.size = size
        self._file = file
        self._filled = 0
        if file:
            self._fd = file.fd
        else:
            with tempfile.TemporaryFile() as temporary:
                self._fd = os.dup(temporary.fileno())
            weakref.finalize(self, os.close, self._fd)
        os.posix_fallocate(self._fd, 0, size)

    def fill(self, source: Source) -> None:
        """Download the bytes. After a failure, the next call goes on where this one stopped."""
        while length := min(BLOCK_BYTES, self.size - self._filled):
            os.pwrite(self._fd, b"\0", self._filled)  # a disk that fails does so before the download
            write_at(self._fd, self._filled, read_exactly(source, self._filled, length))
            self._filled += length

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, offset)


class DeletedFiles:
    def __init__(
        self,
        store: Store,
        resolver: Resolver,
        edited: EditedFiles,
        open_files: OpenFiles,
        queue: ChangeQueue,
        spool: Spool,
        holders: Holders | None,
    ) -> None:
        self._store = store
        self._resolver = resolver
        self._open = open_files
        self._edited = edited
        self._queue = queue
        self._spool = spool
        self._holders = holders
        self._held: dict[_Key, tuple[Holder, set[bytes]] | None] = {}  # with the versions; None if the store refused
        self._copies: dict[_Key, _Copy | None] = {}  # None if its chunks were collected first
        self._problems: dict[Inode, str] = {}
        self._versions: tuple[Directory | None, set[bytes]] = (None, set())

    def problems(self) -> list[str]:
        return [problem for inode, problem in self._problems.items() if inode in self._open]

    def has_readers(self) -> bool:
        """Whether any open file needs bytes in the store, and so has to be watched for its deletion elsewhere."""
        return any(self._users(inode, handles) for inode, handles in self._open.all().items() if not inode.is_control)

    def keep_readable(self) -> None:
        """Hold each deleted file that is open, or copy it and have its readers use the copy. One thread calls this."""
        wanted: dict[_Key, list[Handle | StoredVersion]] = {}
        for inode, handles in self._open.all().items():
            if (users := self._users(inode, handles)) and self._is_gone(inode, handles[0].tree):
                for user in users:
                    wanted.setdefault((inode, user.content.id if isinstance(user, StoredVersion) else b""), []).append(
                        user
                    )
        self._copies = {key: copy for key, copy in self._copies.items() if key in wanted}
        self._held = {key: held for key, held in self._held.items() if key in wanted}
        problems, outage = {}, None
        for key, users in wanted.items():
            try:
                if not self._hold(key, users[0]):
                    self._copy(key, users)
            except StoreError as error:
                outage = error
            except OSError as error:
                inode = key[0]
                problems[inode] = (
                    f"{'/'.join(inode.path if inode.derived else ('runs', *inode.path))!r} is open and was deleted, and"
                    f" cannot be copied here ({error.strerror}): it is readable only until it is collected"
                )
                if inode not in self._problems:
                    log.warning("%s", problems[inode])
        self._problems = problems
        if outage:
            raise outage

    def _users(self, inode: Inode, handles: list[Handle]) -> list[Handle | StoredVersion]:
        """The handles, and the versions under drafts, that read this file's bytes from the store."""
        users: list[Handle | StoredVersion] = []
        if edited := self._edited.get(inode):
            users += edited.draft.stored_versions()
        for handle in () if edited else handles:
            if isinstance(handle.source, FrozenDraft):
                users += {backing for _, _, backing in handle.source.ranges if isinstance(backing, StoredVersion)}
            else:
                users.append(handle)
        return [user for user in users if user.source and user.source.size and not isinstance(user.source, _Copy)]

    def _is_gone(self, inode: Inode, tree: Directory | None) -> bool:
        """Whether its bytes have left the tree. Under another name they are as safe as before."""
        if inode.derived:
            if tree is None or self._resolver.is_current(inode):
                return False
            return not _versions(_model_of(inode, tree)).keys() <= self._present()
        return version_of(self._resolver.entry(inode)) != inode.seen and inode.seen not in self._present()

    def _present(self) -> set[bytes]:
        view = self._queue.view
        if self._versions[0] is not view:
            self._versions = (view, set(_versions(view)))
        return self._versions[1]

    def _hold(self, key: _Key, user: Handle | StoredVersion) -> bool:
        """Return whether the store holds all that `user` reads. Reading never upgrades a store of format 1."""
        is_small = not user.source or user.source.size < _WORTH_HOLDING
        if is_small or not (self._holders and self._store.log.state.is_chained) or key in self._copies:
            return False
        needed = self._needed(user)
        if key not in self._held:
            self._held[key] = self._holders.new(), set()
        if not (held := self._held[key]) or any(content.key for content in needed.values()):
            return False
        holder, done = held
        if new := needed.keys() - done:
            try:
                holder.keep(digest for version in new for digest in self._digests(needed[version]))
            except Refused:
                self._held[key] = None
                return False
            done |= new
        return True

    def _needed(self, user: Handle | StoredVersion) -> dict[bytes, Content]:
        """The deleted versions that it may read. For a file of models/, those are all that its model has lost."""
        if isinstance(user, StoredVersion):
            return {user.content.id: user.content}
        if user.tree is None:
            return _versions(user.inode.entry) if isinstance(user.inode.entry, File) else {}
        present = self._present()
        return {key: it for key, it in _versions(_model_of(user.inode, user.tree)).items() if key not in present}

    def _digests(self, content: Content) -> list[bytes]:
        with suppress(Damaged):  # it is collected already, and its reader will get the same error
            return list(self._store.digests(content))
        return []

    def _copy(self, key: _Key, users: list[Handle | StoredVersion]) -> None:
        source = users[0].source
        assert source
        if key not in self._copies:
            self._copies[key] = self._new_copy(source.size)
        if copy := self._copies[key]:
            try:
                copy.fill(source)
            except Damaged:  # its reader will get the same error
                self._copies[key] = None
                return
            for user in users:
                user.source = copy

    def _new_copy(self, size: int) -> _Copy:
        """Reserve a copy in the spool, or else in the temporary directory, leaving room for others on either disk."""
        with suppress(OSError):
            if self._store.cache.make_room(size):
                return _Copy(self._spool.new_file(), size)
        if size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
            raise os_error(errno.ENOSPC)
        return _Copy(None, size)


def _model_of(inode: Inode, tree: Directory) -> Entry:
    """The directory of runs/ that a file of models/ was worked out from."""
    model: Entry = tree
    for depth in range(2, len(inode.path)):
        model = found if isinstance(found := find(tree, inode.path[1:depth]), Directory) else model
    return model


def _versions(top: Entry) -> dict[bytes, Content]:
    return {entry.content.id: entry.content for _, entry in walk(top) if isinstance(entry, File)}
