"""The bytes of a file that is being written through `ckptfs://`: on the cache's disk, as far as that has room."""

import errno
import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptfs.adapters import registry
from ckptfs.api.scratch import with_room
from ckptfs.store.data.codec import MAX_CHUNK
from ckptfs.store.store import Store
from ckptfs.system.threads import run_in_thread
from ckptfs.writing.cutting import Bases, known_from
from ckptfs.writing.drafts.draft import Draft, FrozenDraft
from ckptfs.writing.drafts.spilling import Spiller
from ckptfs.writing.drafts.spool import NamelessSpool, is_full
from ckptfs.writing.holding import Holder
from ckptfs.writing.saver import NewFile

StoreFile = Callable[[NewFile, Holder], None]


class ScratchFile(io.RawIOBase):
    """A nameless file that remembers a failed write, since some writers go on to `close` as if all were well.

    A forked child changes nothing in it, since it would flush its copy of the buffer into the parent's file.
    """

    def __init__(self, store: Store, bases: Bases) -> None:
        self._store, self._pid = store, os.getpid()
        self._position = self._size = 0
        self.failure: OSError | None = None
        spool = NamelessSpool(store.cache_dir)
        self._draft: Draft | None = Draft(spool, FrozenDraft(), None)
        self._spiller: Spiller | None = Spiller(self._draft, spool, Holder(store), bases, is_new=True)

    def contents(self) -> FrozenDraft:
        """What has been written. It stays readable after `close`, and takes its room until it is dropped."""
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror, self.failure.filename)
        if not (self._draft and self._spiller and self._pid == os.getpid()):
            return FrozenDraft()
        self._spiller.wait()
        return self._draft.freeze().data

    def save(self, contents: FrozenDraft, store: StoreFile) -> None:
        """Have `store` publish `contents`, with the chunks that were sent ahead."""
        spiller, self._spiller = self._spiller, None
        assert spiller
        holder, known = spiller.holder, contents.sent_pieces()
        with holder.ending_on_failure():
            if early := spiller.stop_early_upload():
                known |= early.pieces()
                if not early.upload.error:
                    early.upload.finish()
                    holder.secure(early.upload)
            layout = registry.inspect(contents, spiller.likely_format) if spiller.likely_format else None
            store(NewFile(contents, layout=layout, known=known_from(known)), holder)
        holder.end()

    def abandon(self) -> None:
        """Give up what was sent ahead. This never waits for the store, so a finalizer may call it."""
        spiller, self._spiller = self._spiller, None
        if spiller and self._pid == os.getpid() and (spiller.stop_early_upload() or spiller.has_begun):
            with suppress(RuntimeError):  # the interpreter is shutting down
                run_in_thread(spiller.holder.end)

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def truncate(self, size: int | None = None) -> int:
        end = self._position if size is None else size
        if end < self._size and self._spiller and self._pid == os.getpid():
            self._spiller.stop_early_upload()
        self._change(lambda draft: draft.truncate(end))
        self._size = end
        return end

    def write(self, data: Any) -> int:
        part = memoryview(data).cast("B")[:MAX_CHUNK]
        self._change(lambda draft: draft.write(self._position, part), len(part))
        self._position += len(part)
        self._size = max(self._size, self._position)
        return len(part)

    def close(self) -> None:
        self._draft = None
        super().close()

    def _change(self, change: Callable[[Draft], None], length: int = 0) -> None:
        draft, spiller = self._draft, self._spiller
        if not (draft and spiller) or self._pid != os.getpid():
            return
        try:
            spiller.before_write()
            began = time.monotonic()
            while True:
                rounds = spiller.rounds
                try:
                    with_room(self._store, change, draft)
                    break
                except OSError as error:
                    if self.failure or not is_full(error) or time.monotonic() - began > self._store.backend.deadline:
                        raise
                    spiller.start()
                    spiller.wait()
                    if spiller.rounds == rounds:
                        raise
            spiller.after_write(length, early=False)
        except OSError as error:
            # A copy without the traceback, which would keep the caller's data alive.
            self.failure = OSError(error.errno, error.strerror, self._store.cache_dir)
            error.filename = self._store.cache_dir
            raise
